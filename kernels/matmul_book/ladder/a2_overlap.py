"""A2, overlap: the tensor cores go on multiplying while the threads work out a softmax.

Both ways of overlapping are FlashAttention-3's (Shah and others, 2024).
"""

from numba import cuda

from matmul_book.layouts.strides import Strided
from matmul_book.parts import (
    Heads,
    Launch,
    Mask,
    PersistentAttentionTiling,
    Pipeline,
    QuerySchedule,
    RoundRobin,
    Scale,
    as_operand,
    finish_stores,
    grow_registers,
    leads_warpgroup,
    mask_for,
    shared_tiles,
    shrink_registers,
    start_softmax,
    start_stores,
    tma_load,
    warpgroup_index,
    warpgroup_mma_registers,
    warpgroup_product,
    warpgroup_wait,
    zero_accumulator,
)


@cuda.jit
def kernel(
    g_q: Heads,
    g_k: Heads,
    g_v: Heads,
    g_out: Heads,
    schedule: QuerySchedule,
    mask: Mask,
    scale: Scale,
    cfg: PersistentAttentionTiling,
) -> None:
    s_q = shared_tiles(g_q, cfg.query_stages)
    s_k = shared_tiles(g_k, cfg.stages)
    s_v = shared_tiles(g_v, cfg.stages)
    s_out = shared_tiles(g_out, cfg.slice_buffers)
    queries = Pipeline(cfg.query_stages, cfg.consumers)
    keys = Pipeline(cfg.stages, cfg.consumers)
    values = Pipeline(cfg.stages, cfg.consumers)
    cuda.syncthreads()  # the barriers exist before anyone uses them

    done = 0  # the steps of earlier tiles: the rings run on from one tile into the next
    warpgroup = warpgroup_index()

    if warpgroup == cfg.consumers:  # the last warpgroup is the producer
        shrink_registers(cfg.producer_registers)
        if leads_warpgroup():
            for tile in range(schedule.count(cuda.blockIdx.x)):
                head, row = schedule.tile_of(cuda.blockIdx.x, tile)
                steps = mask.steps(row, cfg)
                stage, full = queries.acquire(tile, g_q.layout.nbytes)
                tma_load(s_q[stage], g_q[head], row, 0, full)
                for step in range(steps + 1):  # values are wanted a step later than their keys
                    if step < steps:
                        stage, full = keys.acquire(done + step, g_k.layout.nbytes)
                        tma_load(s_k[stage], g_k[head], 0, step * cfg.tile_n, full)
                    if step > 0:
                        stage, full = values.acquire(done + step - 1, g_v.layout.nbytes)
                        tma_load(s_v[stage], g_v[head], (step - 1) * cfg.tile_n, 0, full)
                done += steps
    else:
        grow_registers(cfg.consumer_registers)
        ping_pong = RoundRobin(warpgroup, cfg.consumers)
        for tile in range(schedule.count(cuda.blockIdx.x)):
            head, row = schedule.tile_of(cuda.blockIdx.x, tile)
            steps, my_row = mask.steps(row, cfg), row + warpgroup * cfg.strip
            s_my_q = s_q[queries.wait(tile)].strip(warpgroup, cfg.strip)

            r_scores = warpgroup_product(s_my_q, s_k[keys.wait(done)])
            r_scores = warpgroup_wait(r_scores)
            keys.release(done)
            if mask.cuts(my_row, 0, cfg):
                r_scores = mask.apply(r_scores, my_row, 0)
            r_out = zero_accumulator(cfg.strip, cfg.depth)
            softmax, r_weights = start_softmax(r_out).weigh(r_scores, scale)
            r_rounded = as_operand(r_weights, g_v.layout.dtype)
            if steps > 1:
                keys.wait(done + 1)

            for step in range(1, steps):
                stage, col = (done + step) % cfg.stages, step * cfg.tile_n
                ping_pong.wait_for_turn()
                r_scores = warpgroup_product(s_my_q, s_k[stage])
                r_out = warpgroup_mma_registers(r_out, r_rounded, s_v[values.wait(done + step - 1)])
                ping_pong.end_turn()
                r_scores = warpgroup_wait(r_scores, pending=1)  # the second product runs on
                keys.release(done + step)
                if mask.cuts(my_row, col, cfg):
                    r_scores = mask.apply(r_scores, my_row, col)
                softmax, r_weights = softmax.weigh(r_scores, scale)
                if step + 1 < steps:  # with no branch here, ptxas puts the softmax after the wait
                    keys.wait(done + step + 1)
                r_out = warpgroup_wait(r_out)
                values.release(done + step - 1)
                r_out = softmax.rescale(r_out)
                r_rounded = as_operand(r_weights, g_v.layout.dtype)

            done += steps
            r_out = warpgroup_mma_registers(r_out, r_rounded, s_v[values.wait(done - 1)])
            queries.release(tile)
            r_out = warpgroup_wait(r_out)
            values.release(done - 1)
            start_stores(g_out[head], my_row, 0, softmax.finish(r_out), s_out, warpgroup)
        finish_stores()


def launch(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    causal: bool | str,
    scale: float,
    cfg: PersistentAttentionTiling,
) -> Launch:
    g_q = Heads(q, tile=(cfg.tile_m, cfg.depth))
    g_k = Heads(k, tile=(cfg.depth, cfg.tile_n), transposed=True)
    g_v = Heads(v, tile=(cfg.tile_n, cfg.depth))
    g_out = Heads(out, tile=cfg.slice_shape)
    schedule, mask = QuerySchedule(q, bool(causal), cfg), mask_for(causal, q.shape[-2], k.shape[-2])
    args = g_q, g_k, g_v, g_out, schedule, mask, Scale(scale), cfg
    return Launch(kernel, schedule.blocks, cfg.threads, args)

"""A1, online softmax: two products in one kernel, and the scores between them stay in registers.

The idea is FlashAttention's (Dao and others, 2022), with the order of loops of its second paper.
"""

from numba import cuda

from matmul_book.layouts.strides import Strided
from matmul_book.parts import (
    AttentionTiling,
    Heads,
    Launch,
    Mask,
    Pipeline,
    QuerySchedule,
    Scale,
    as_operand,
    grow_registers,
    leads_warpgroup,
    mask_for,
    shared_barrier,
    shared_tile,
    shared_tiles,
    shrink_registers,
    start_softmax,
    store_staged,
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
    cfg: AttentionTiling,
) -> None:
    s_q = shared_tile(g_q)
    s_k = shared_tiles(g_k, cfg.stages)
    s_v = shared_tiles(g_v, cfg.stages)
    s_out = shared_tiles(g_out, cfg.slice_buffers)
    q_landed = shared_barrier(arrivals=1)
    pipe = Pipeline(cfg.stages, cfg.consumers)
    cuda.syncthreads()  # the barriers exist before anyone uses them

    head, row = schedule.tile(cuda.blockIdx.x)
    steps = (mask.keys - 1) // cfg.tile_n + 1
    warpgroup = warpgroup_index()

    if warpgroup == cfg.consumers:  # the last warpgroup is the producer
        shrink_registers(cfg.producer_registers)
        if leads_warpgroup():
            q_landed.arrive_and_expect(s_q.nbytes)
            tma_load(s_q, g_q[head], row, 0, q_landed)
            for step in range(steps):
                stage, full = pipe.acquire(step, g_k.layout.nbytes + g_v.layout.nbytes)
                tma_load(s_k[stage], g_k[head], 0, step * cfg.tile_n, full)
                tma_load(s_v[stage], g_v[head], step * cfg.tile_n, 0, full)
    else:
        grow_registers(cfg.consumer_registers)
        my_row, s_my_q = row + warpgroup * cfg.strip, s_q.strip(warpgroup, cfg.strip)
        r_out = zero_accumulator(cfg.strip, cfg.depth)
        softmax = start_softmax(r_out)
        q_landed.wait(0)
        for step in range(steps):
            stage, col = pipe.wait(step), step * cfg.tile_n
            r_scores = warpgroup_product(s_my_q, s_k[stage])
            r_scores = warpgroup_wait(r_scores)
            if mask.cuts(my_row, col, cfg):
                r_scores = mask.apply(r_scores, my_row, col)
            softmax, r_weights = softmax.weigh(r_scores, scale)
            r_out = softmax.rescale(r_out)
            r_rounded = as_operand(r_weights, g_v.layout.dtype)
            r_out = warpgroup_mma_registers(r_out, r_rounded, s_v[stage])
            r_out = warpgroup_wait(r_out)
            pipe.release(step)
        store_staged(g_out[head], my_row, 0, softmax.finish(r_out), s_out, warpgroup)


def launch(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    causal: bool | str,
    scale: float,
    cfg: AttentionTiling,
) -> Launch:
    g_q = Heads(q, tile=(cfg.tile_m, cfg.depth))
    g_k = Heads(k, tile=(cfg.depth, cfg.tile_n), transposed=True)
    g_v = Heads(v, tile=(cfg.tile_n, cfg.depth))
    g_out = Heads(out, tile=cfg.slice_shape)
    schedule, mask = QuerySchedule(q, bool(causal), cfg), mask_for(causal, q.shape[-2], k.shape[-2])
    args = g_q, g_k, g_v, g_out, schedule, mask, Scale(scale), cfg
    return Launch(kernel, schedule.tiles, cfg.threads, args)

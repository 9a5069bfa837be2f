"""B5, persistent blocks: the tensor cores fill one accumulator while the other is stored.

Assembled and simulated, never run.
"""

from numba import cuda

from matmul_book.layouts.strides import Strided
from matmul_book.parts import (
    Launch,
    Pipeline,
    Raster,
    TensorMap,
    TmemPersistentTiling,
    TmemPipeline,
    commit_products,
    finish_stores,
    leads_warp,
    shared_tiles,
    start_stores,
    tma_load,
    tmem_accumulator,
    tmem_mma,
    warp_index,
)


@cuda.jit
def kernel(
    g_a: TensorMap,
    g_b: TensorMap,
    g_c: TensorMap,
    raster: Raster,
    tiles: int,
    cfg: TmemPersistentTiling,
) -> None:
    s_a = shared_tiles(g_a, cfg.stages)
    s_b = shared_tiles(g_b, cfg.stages)
    s_c = shared_tiles(g_c, cfg.slice_buffers)
    pipe = Pipeline(cfg.stages, cfg.consumers)
    sums = TmemPipeline(cfg.accumulators, cfg.consumers)
    t_acc = tmem_accumulator(cfg.tile_m, cfg.tile_n, cfg.accumulators)
    cuda.syncthreads()  # the barriers and the accumulator exist before anyone uses them

    my_tiles = range(cuda.blockIdx.x, tiles, cuda.gridDim.x)
    steps = cfg.steps(g_a.shape[1])
    warp, leader = warp_index(), leads_warp()

    if warp == cfg.producer_warp and leader:
        for nth, tile in enumerate(my_tiles):
            tile_row, tile_col = raster.tile(tile)
            row, col = tile_row * cfg.tile_m, tile_col * cfg.tile_n
            for step in range(steps):
                stage, full = pipe.acquire(nth * steps + step, cfg.step_bytes)
                tma_load(s_b[stage], g_b, step * cfg.tile_k, col, full)
                tma_load(s_a[stage], g_a, row, step * cfg.tile_k, full)
    elif warp == cfg.issuer_warp and leader:
        for nth, _ in enumerate(my_tiles):
            which, done = sums.claim(nth)
            for step in range(steps):
                stage = pipe.wait(nth * steps + step)
                tmem_mma(t_acc[which], s_a[stage], s_b[stage], accumulate=step > 0)
                commit_products(pipe.empty[stage])  # the tensor cores release the stage
            commit_products(done)
    elif warp >= cfg.first_epilogue_warp:
        for nth, tile in enumerate(my_tiles):
            tile_row, tile_col = raster.tile(tile)
            row, col = tile_row * cfg.tile_m, tile_col * cfg.tile_n
            which = sums.wait(nth)
            start_stores(g_c, row, col, t_acc[which], s_c)
            sums.release(nth)  # the last slice's barrier has heard from all four warps
        finish_stores()
    cuda.syncthreads()  # every warp has read its rows
    t_acc.free()


def launch(a: Strided, b: Strided, c: Strided, cfg: TmemPersistentTiling) -> Launch:
    g_a = TensorMap(a, tile=(cfg.tile_m, cfg.tile_k))
    g_b = TensorMap(b, tile=(cfg.tile_k, cfg.tile_n))
    g_c = TensorMap(c, tile=cfg.slice_shape)
    rows, cols = cfg.tiles(c.shape)
    raster = Raster(rows, cols, cfg.group)
    args = g_a, g_b, g_c, raster, rows * cols, cfg
    return Launch(kernel, cfg.grid(rows * cols, a.shape[1]), cfg.threads, args)

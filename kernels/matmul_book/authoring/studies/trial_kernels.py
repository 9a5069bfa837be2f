"""Kernels of the sort that readers write, on which to try the estimate. No chapter has them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from matmul_book import parts
from matmul_book.layouts.hardware import WARP
from matmul_book.parts import Raster, TensorMap
from matmul_book.ptx.tma import commit_stores, wait_for_stores


@dataclass(frozen=True)
class Ring:
    """A block's tile is 64 rows for each of its `consumers`."""

    consumers: int
    tile_n: int
    tile_k: int
    stages: int
    lag: int = 0


@cuda.jit
def prefetching(g_a: TensorMap, g_b: TensorMap, g_c: Any, cfg: Ring) -> None:
    """A ring with no producer: one of the multiplying threads refills each stage."""
    s_a, s_b = parts.shared_tiles(g_a, cfg.stages), parts.shared_tiles(g_b, cfg.stages)
    full = parts.shared_barriers(cfg.stages, arrivals=1)
    cuda.syncthreads()
    row, col = cuda.blockIdx.y * 64 * cfg.consumers, cuda.blockIdx.x * cfg.tile_n
    steps = (g_a.shape[1] + cfg.tile_k - 1) // cfg.tile_k
    warpgroup, leader = parts.warpgroup_index(), parts.leads_block()
    r_acc = parts.zero_accumulator(64, cfg.tile_n)
    for ahead in range(steps + cfg.stages - 1):
        if leader and ahead < steps:
            free = ahead % cfg.stages
            full[free].arrive_and_expect(s_a[0].nbytes + s_b[0].nbytes)
            parts.tma_load(s_a[free], g_a, row, ahead * cfg.tile_k, full[free])
            parts.tma_load(s_b[free], g_b, ahead * cfg.tile_k, col, full[free])
        step = ahead - (cfg.stages - 1)
        if step >= 0:
            stage = step % cfg.stages
            full[stage].wait(step // cfg.stages % 2)
            r_acc = parts.warpgroup_mma(r_acc, s_a[stage].strip(warpgroup, 64), s_b[stage])
            r_acc = parts.warpgroup_wait(r_acc)
            cuda.syncthreads()
    parts.store_direct(g_c, row + 64 * warpgroup, col, r_acc)


@parts.part
def _silu(x: float) -> float:
    return x / (1 + parts.exp(-x))


@cuda.jit
def gated(g_a: TensorMap, g_gate: TensorMap, g_up: TensorMap, g_c: TensorMap, cfg: Ring) -> None:
    """`silu(a @ gate) * (a @ up)`. The producer is a lone warp, and no registers change hands."""
    s_a, s_c = parts.shared_tiles(g_a, cfg.stages), parts.shared_tiles(g_c, 2 * cfg.consumers)
    s_gate, s_up = parts.shared_tiles(g_gate, cfg.stages), parts.shared_tiles(g_up, cfg.stages)
    pipe = parts.Pipeline(cfg.stages, cfg.consumers)
    cuda.syncthreads()
    row, col = cuda.blockIdx.x * 64 * cfg.consumers, cuda.blockIdx.y * cfg.tile_n
    steps, warpgroup = (g_a.shape[1] + cfg.tile_k - 1) // cfg.tile_k, parts.warpgroup_index()
    if warpgroup == cfg.consumers:
        if parts.leads_warp():
            for step in range(steps):
                stage, full = pipe.acquire(step, s_a[0].nbytes + 2 * s_up[0].nbytes)
                parts.tma_load(s_a[stage], g_a, row, step * cfg.tile_k, full)
                parts.tma_load(s_gate[stage], g_gate, step * cfg.tile_k, col, full)
                parts.tma_load(s_up[stage], g_up, step * cfg.tile_k, col, full)
    else:
        r_gate = parts.zero_accumulator(64, cfg.tile_n)
        r_up = parts.zero_accumulator(64, cfg.tile_n)
        for step in range(steps):
            stage = pipe.wait(step)
            s_mine = s_a[stage].strip(warpgroup, 64)
            r_gate = parts.warpgroup_mma(r_gate, s_mine, s_gate[stage])
            r_up = parts.warpgroup_mma(r_up, s_mine, s_up[stage])
            r_up = parts.warpgroup_wait(r_up, pending=2 * cfg.lag)
            if step >= cfg.lag:
                pipe.release(step - cfg.lag)
        r_gate, r_up = parts.warpgroup_wait(r_gate), parts.warpgroup_wait(r_up)
        r_c = r_gate.map(_silu) * r_up
        parts.store_staged(g_c, row + 64 * warpgroup, col, r_c, s_c, warpgroup)


@cuda.jit
def alternating(
    g_a: TensorMap, g_b: TensorMap, g_c: TensorMap, raster: Raster, tiles: int, cfg: Ring
) -> None:
    """Persistent. Two consumers take tiles by turns, so one stores while the other multiplies."""
    s_a, s_b = parts.shared_tiles(g_a, cfg.stages), parts.shared_tiles(g_b, cfg.stages)
    s_c, pipe = parts.shared_tiles(g_c, 4), parts.Pipeline(cfg.stages, 1)
    cuda.syncthreads()
    steps, warpgroup = (g_a.shape[1] + cfg.tile_k - 1) // cfg.tile_k, parts.warpgroup_index()
    count = (tiles - cuda.blockIdx.x + cuda.gridDim.x - 1) // cuda.gridDim.x
    if warpgroup == 2:
        parts.shrink_registers(40)
        if parts.leads_warpgroup():
            for i in range(count):
                row, col = raster.tile(cuda.blockIdx.x + i * cuda.gridDim.x)
                for step in range(steps):
                    stage, full = pipe.acquire(i * steps + step, s_a[0].nbytes + s_b[0].nbytes)
                    k = step * cfg.tile_k
                    parts.tma_load(s_a[stage], g_a, row * 64 * cfg.consumers, k, full)
                    parts.tma_load(s_b[stage], g_b, k, col * cfg.tile_n, full)
    else:
        parts.grow_registers(232)
        turns = parts.RoundRobin(warpgroup, 2)
        for i in range(warpgroup, count, 2):
            row, col = raster.tile(cuda.blockIdx.x + i * cuda.gridDim.x)
            r_acc = parts.zero_accumulator(64 * cfg.consumers, cfg.tile_n)
            turns.wait_for_turn()
            for step in range(i * steps, (i + 1) * steps):
                stage = pipe.wait(step)
                r_acc = parts.warpgroup_mma(r_acc, s_a[stage], s_b[stage])
                r_acc = parts.warpgroup_wait(r_acc, pending=1)
                if step > i * steps:
                    pipe.release(step - 1)
            turns.end_turn()
            r_acc = parts.warpgroup_wait(r_acc)
            pipe.release((i + 1) * steps - 1)
            row, col = row * 64 * cfg.consumers, col * cfg.tile_n
            parts.start_stores(g_c, row, col, r_acc, s_c, warpgroup)
        parts.finish_stores()


@cuda.jit
def grouped(g_a: TensorMap, g_b: TensorMap, g_c: Any, g_starts: Any, cfg: Ring) -> None:
    """Each group of A's rows has a B of its own. A block goes through its group's tiles."""
    s_a, s_b = parts.shared_tiles(g_a, cfg.stages), parts.shared_tiles(g_b, cfg.stages)
    pipe = parts.Pipeline(cfg.stages, cfg.consumers)
    cuda.syncthreads()
    group, col, done = cuda.blockIdx.y, cuda.blockIdx.x * cfg.tile_n, 0
    rows = range(int(g_starts[group]), int(g_starts[group + 1]), 64 * cfg.consumers)
    steps, warpgroup = (g_a.shape[1] + cfg.tile_k - 1) // cfg.tile_k, parts.warpgroup_index()
    if warpgroup == cfg.consumers:
        if parts.leads_warp():
            for row in rows:
                for step in range(steps):
                    stage, full = pipe.acquire(done + step, s_a[0].nbytes + s_b[0].nbytes)
                    parts.tma_load(s_a[stage], g_a, row, step * cfg.tile_k, full)
                    parts.tma_load(s_b[stage], g_b, step * cfg.tile_k, col, full, group)
                done += steps
    else:
        for row in rows:
            r_acc = parts.zero_accumulator(64, cfg.tile_n)
            for step in range(done, done + steps):
                stage = pipe.wait(step)
                r_acc = parts.warpgroup_mma(r_acc, s_a[stage].strip(warpgroup, 64), s_b[stage])
                r_acc = parts.warpgroup_wait(r_acc)
                pipe.release(step)
            done += steps
            parts.store_direct(g_c, row + 64 * warpgroup, col, r_acc)


@cuda.jit
def chained(g_x: TensorMap, g_up: TensorMap, g_down: TensorMap, g_y: TensorMap, cfg: Ring) -> None:
    """`silu(x @ up) @ down`, whose hidden layer stays in registers, `tile_k` columns at a time."""
    s_x, s_y = parts.shared_tile(g_x), parts.shared_tiles(g_y, 2 * cfg.consumers)
    s_up, s_down = parts.shared_tiles(g_up, cfg.stages), parts.shared_tiles(g_down, cfg.stages)
    landed, pipe = parts.shared_barrier(arrivals=1), parts.Pipeline(cfg.stages, cfg.consumers)
    cuda.syncthreads()
    row, warpgroup = cuda.blockIdx.x * 64 * cfg.consumers, parts.warpgroup_index()
    steps = (g_up.shape[1] + cfg.tile_k - 1) // cfg.tile_k
    if warpgroup == cfg.consumers:
        if parts.leads_warp():
            landed.arrive_and_expect(s_x.nbytes)
            parts.tma_load(s_x, g_x, row, 0, landed)
            for step in range(steps):
                stage, full = pipe.acquire(step, s_up[0].nbytes + s_down[0].nbytes)
                parts.tma_load(s_up[stage], g_up, 0, step * cfg.tile_k, full)
                parts.tma_load(s_down[stage], g_down, step * cfg.tile_k, 0, full)
    else:
        r_y = parts.zero_accumulator(64, cfg.tile_n)
        landed.wait(0)
        for step in range(steps):
            stage = pipe.wait(step)
            r_hidden = parts.warpgroup_product(s_x.strip(warpgroup, 64), s_up[stage])
            r_hidden = parts.warpgroup_wait(r_hidden).map(_silu)
            r_a = parts.as_operand(r_hidden, g_x.layout.dtype)
            r_y = parts.warpgroup_wait(parts.warpgroup_mma_registers(r_y, r_a, s_down[stage]))
            pipe.release(step)
        parts.store_staged(g_y, row + 64 * warpgroup, 0, r_y, s_y, warpgroup)


@cuda.jit
def tma_copy(g_x: TensorMap, g_y: TensorMap, cfg: Ring) -> None:
    """One thread of each block copies `stages` tiles that lie side by side."""
    s_x, full = parts.shared_tiles(g_x, cfg.stages), parts.shared_barriers(cfg.stages, arrivals=1)
    cuda.syncthreads()
    row, col = cuda.blockIdx.y * cfg.tile_k, cuda.blockIdx.x * cfg.stages * cfg.tile_n
    if parts.leads_block():
        for i in range(cfg.stages):
            full[i].arrive_and_expect(s_x[i].nbytes)
            parts.tma_load(s_x[i], g_x, row, col + i * cfg.tile_n, full[i])
        for i in range(cfg.stages):
            full[i].wait(0)
            parts.tma_store(g_y, row, col + i * cfg.tile_n, s_x[i])
        commit_stores()
        wait_for_stores(0)


@cuda.jit
def copy(g_x: Any, g_y: Any, read_stride: int, write_stride: int) -> None:
    i = cuda.grid(1)
    if i * write_stride < len(g_y):
        g_y[i * write_stride] = g_x[i * read_stride]


@cuda.jit
def add_vectors(g_x: Any, g_y: Any, g_sum: Any) -> None:
    for i in range(8 * cuda.grid(1), len(g_x), 8 * cuda.gridsize(1)):
        parts.store_vector(g_sum, i, parts.load_vector(g_x, i) + parts.load_vector(g_y, i))


@cuda.jit
def transpose(g_x: Any, g_y: Any) -> None:
    col, row = cuda.grid(2)
    if row < g_x.shape[0] and col < g_x.shape[1]:
        g_y[col, row] = g_x[row, col]


@dataclass(frozen=True)
class Padding:
    words: int


@cuda.jit
def transpose_tiles(g_x: Any, g_y: Any, padding: Padding) -> None:
    """With no padding, a warp's reads of a column of the tile all fall in one bank."""
    s_x = cuda.shared.array((WARP, WARP + padding.words), np.float32)
    x, row, col = cuda.threadIdx.x, cuda.blockIdx.y * WARP, cuda.blockIdx.x * WARP
    for y in range(cuda.threadIdx.y, WARP, cuda.blockDim.y):
        s_x[y, x] = g_x[row + y, col + x]
    cuda.syncthreads()
    for y in range(cuda.threadIdx.y, WARP, cuda.blockDim.y):
        g_y[col + y, row + x] = s_x[x, y]


@cuda.jit
def sum_alone(g_x: Any, g_sums: Any) -> None:
    """A thread for each row. The loads coalesce only if `g_x` is column-major."""
    row, total = cuda.grid(1), np.float32(0)
    if row < g_x.shape[0]:
        for col in range(g_x.shape[1]):
            total += g_x[row, col]
        g_sums[row] = total


@cuda.jit
def sum_by_tree(g_x: Any, g_sums: Any) -> None:
    """A block for each row, which halves its partial sums in shared memory."""
    s_sums = cuda.shared.array(1024, np.float32)
    row, thread, total = cuda.blockIdx.x, cuda.threadIdx.x, np.float32(0)
    for col in range(thread, g_x.shape[1], cuda.blockDim.x):
        total += g_x[row, col]
    s_sums[thread] = total
    half = cuda.blockDim.x // 2
    while half:
        cuda.syncthreads()
        if thread < half:
            s_sums[thread] += s_sums[thread + half]
        half //= 2
    if thread == 0:
        g_sums[row] = s_sums[0]


@cuda.jit(device=True)
def _warp_sum(x: Any) -> Any:
    for mask in 16, 8, 4, 2, 1:
        x += cuda.shfl_xor_sync(0xFFFFFFFF, x, mask)
    return x


@cuda.jit(device=True)
def _block_sum(x: Any) -> Any:
    s_sums = cuda.shared.array(WARP, np.float32)
    x, lane = _warp_sum(x), cuda.threadIdx.x % WARP
    if lane == 0:
        s_sums[cuda.threadIdx.x // WARP] = x
    cuda.syncthreads()
    return _warp_sum(s_sums[lane] if lane < cuda.blockDim.x // WARP else np.float32(0))


@cuda.jit
def rms_norm(g_x: Any, g_y: Any) -> None:
    """A block for each row, with loads of one number."""
    row, length, total = cuda.blockIdx.x, g_x.shape[1], np.float32(0)
    for col in range(cuda.threadIdx.x, length, cuda.blockDim.x):
        x = np.float32(g_x[row, col])
        total += x * x
    scale = np.float32(1) / math.sqrt(_block_sum(total) / np.float32(length))
    for col in range(cuda.threadIdx.x, length, cuda.blockDim.x):
        g_y[row, col] = np.float32(g_x[row, col]) * scale


@cuda.jit
def rms_norm_vectors(g_x: Any, g_y: Any) -> None:
    """The same, with loads of 16 bytes."""
    row, length, total = cuda.blockIdx.x, g_x.shape[1], np.float32(0)
    for col in range(8 * cuda.threadIdx.x, length, 8 * cuda.blockDim.x):
        r_x = parts.load_vector(g_x, (row, col))
        total += (r_x * r_x).sum()
    scale = np.float32(1) / math.sqrt(_block_sum(total) / np.float32(length))
    for col in range(8 * cuda.threadIdx.x, length, 8 * cuda.blockDim.x):
        parts.store_vector(g_y, (row, col), parts.load_vector(g_x, (row, col)) * scale)


@cuda.jit
def softmax(g_x: Any, g_y: Any) -> None:
    """A warp for each row."""
    row, lane, total = cuda.grid(1) // WARP, cuda.threadIdx.x % WARP, np.float32(0)
    for col in range(lane, g_x.shape[1], WARP):
        total += math.exp(g_x[row, col])
    total = _warp_sum(total)
    for col in range(lane, g_x.shape[1], WARP):
        g_y[row, col] = math.exp(g_x[row, col]) / total


@cuda.jit
def matvec(g_a: Any, g_x: Any, g_y: Any) -> None:
    """A warp for each row."""
    row, total = cuda.grid(1) // WARP, np.float32(0)
    for col in range(8 * (cuda.threadIdx.x % WARP), len(g_x), 8 * WARP):
        total += (parts.load_vector(g_a, (row, col)) * parts.load_vector(g_x, col)).sum()
    total = _warp_sum(total)
    if cuda.threadIdx.x % WARP == 0:
        g_y[row] = total


@cuda.jit
def stencil(g_x: Any, g_y: Any) -> None:
    """Each element is the sum of four neighbours, most of which a cache has."""
    col, row = cuda.grid(2)
    if row < g_y.shape[0] and col < g_y.shape[1]:
        upright = g_x[row, col + 1] + g_x[row + 2, col + 1]
        g_y[row, col] = upright + g_x[row + 1, col] + g_x[row + 1, col + 2]

"""A few rows times int4 weights. 64 rows of weights are wgmma's A, and `x` is its narrow B.

A step is one group of 128 columns. The consumers take the steps in rotation, and add up at the end.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.ptx import memory, threads, tma


@dataclass(frozen=True)
class Ring:
    consumers: int
    stages: int  # a multiple of `consumers`, so that a stage always has the same one
    ahead: int = 16  # steps whose weights are asked into L2 at the start


def pack(weights: Any, scales: Any) -> Any:
    """Once, on the host. A step's tile is 32 lines of nibbles, by thread, and one of scales."""
    blocks, groups = weights.shape[0] // 64, weights.shape[1] // 128
    # Rows are (warp, upper, lane // 4), and columns (load, word, right, lane % 4, odd).
    split = (weights + 8).astype(np.uint8).reshape(blocks, 4, 2, 8, groups, 2, 4, 2, 4, 2)
    nibbles = split.transpose(0, 4, 5, 1, 3, 8, 6, 9, 7, 2).reshape(blocks, groups, 32, 128, 2)
    lines = np.ascontiguousarray(nibbles[..., 0] | nibbles[..., 1] << 4).view(scales.dtype)
    last = scales.reshape(blocks, 64, groups, 1).transpose(0, 2, 3, 1)
    return np.concatenate([lines, last], axis=2).reshape(blocks, -1, 64)


@parts.part
def add_group(r_acc: Any, s_w: Any, s_x: Any) -> Any:
    """Multiply whole numbers, which is exact, and scale their sums."""
    dtype, mine, pairs = s_x.layout.dtype, s_w.address + 16 * parts.thread_in_warpgroup(), []
    base = 0x64006400 if dtype == np.float16 else 0x43004300  # 1024 or 128: the last bit is 1
    for word in memory.load_shared_chunk(mine) + memory.load_shared_chunk(mine + 2048):
        for shift in 0, 4, 8, 12:
            biased = parts.lop3(word >> shift, 0x000F000F, base, 0xF0 & 0xCC | 0xAA)
            pairs.append(parts.packed_subtract(biased, base + 0x00080008, dtype))
    r_w, r_zero = parts.words_as_operand(tuple(pairs), dtype), parts.zero_accumulator(64, 16)
    r_group = parts.warpgroup_mma_registers(r_zero, r_w, s_x)
    scales = parts.RowValues(tuple(s_w.read(32, row) for row in r_acc.row_indices().values()))
    return r_acc + parts.warpgroup_wait(r_group) * scales


@parts.part
def hand_in(s_sums: Any, consumer: int, r_acc: Any) -> None:
    for i, x in enumerate(r_acc.values()):
        feature, row = r_acc.position(i)
        address = parts.shared_address(s_sums, 16 * consumer + row, feature)
        memory.store_shared(address, parts.float_as_word(x))


@cuda.jit
def kernel(g_x: Any, g_w: Any, g_y: Any, cfg: Ring) -> None:
    s_x, s_w = parts.shared_tiles(g_x, cfg.stages), parts.shared_tiles(g_w, cfg.stages)
    s_sums = cuda.shared.array((16 * cfg.consumers, 64 + 4), np.float32)  # 4 avoids bank conflicts
    pipe, steps = parts.Pipeline(cfg.stages, consumers=1), g_x.shape[0] // 128
    cuda.syncthreads()
    threads.let_next_kernel_start()
    block, warpgroup = cuda.blockIdx.x, parts.warpgroup_index()
    if cuda.threadIdx.x < min(cfg.ahead, steps):  # HBM need not idle while the last kernel ends
        tma.prefetch_layer_box(g_w.fields, 0, 33 * cuda.threadIdx.x, block)
    threads.wait_for_previous_kernel()

    if warpgroup < cfg.consumers:
        r_acc = parts.zero_accumulator(64, 16)
        for step in range(warpgroup, steps, cfg.consumers):
            stage = pipe.wait(step)
            r_acc = add_group(r_acc, s_w[stage], s_x[stage])
            parts.sync_warpgroup()  # each warp has read its weights and scales
            pipe.release(step)
        hand_in(s_sums, warpgroup, r_acc)
    elif parts.leads_warp():  # steps are so short that each consumer has a producer warp
        for step in range(cuda.threadIdx.x // 32 - 4 * cfg.consumers, steps, cfg.consumers):
            stage, full = pipe.acquire(step, g_w.layout.nbytes + g_x.layout.nbytes)
            parts.tma_load(s_w[stage], g_w, 33 * step, 0, full, block)
            parts.tma_load(s_x[stage], g_x, 128 * step, 0, full)
    cuda.syncthreads()
    for i in range(cuda.threadIdx.x, 64 * g_y.shape[0], cuda.blockDim.x):
        total = np.float32(0)
        for consumer in range(cfg.consumers):
            total += s_sums[16 * consumer + i // 64, i % 64]
        g_y[i // 64, 64 * block + i % 64] = total


@mb.operator(writes="y", configs=[Ring(4, 8), Ring(4, 20), Ring(3, 9), Ring(6, 18)])
def product(x: Any, packed: Any, y: Any, cfg: Ring) -> mb.Launch:
    (m, k), n = x.shape, y.shape[1]
    if m > 16 or m != y.shape[0] or tuple(packed.shape) != (n / 64, 33 * k / 128, 64):
        raise ValueError("x must have at most 16 rows, and x and y must fit the weights")
    g_x = parts.TensorMap(x.T, tile=(128, 16), order="F")
    g_w = parts.TensorMap(packed, tile=(33, 64), swizzle=0)
    return mb.Launch(kernel, n // 64, 160 * cfg.consumers, (g_x, g_w, y, cfg), overlap=True)

"""A few rows times int4 weights. 64 rows of weights are wgmma's A, and `x` is its narrow B.

A step is a few groups of 128 columns. The consumers take steps in rotation, and add up at the end.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.layouts.tiles import TileLayout
from matmul_book.ptx import memory, threads, tma
from matmul_book.ptx.global_memory import store_element
from matmul_book.ptx.part import changed

PITCH = 64 + 4  # of the consumers' sums in shared memory: the 4 avoids bank conflicts


@dataclass(frozen=True)
class Ring:
    consumers: int
    stages: int  # a multiple of `consumers`, so that a stage always has the same one
    groups: int  # in a step


def pack(weights: Any, scales: Any) -> Any:
    """Once, on the host. A group's tile is 32 lines of nibbles, by thread, and one of scales."""
    blocks, groups = weights.shape[0] // 64, weights.shape[1] // 128
    # Rows are (warp, upper, lane // 4), and columns (load, word, right, lane % 4, odd).
    split = (weights + 8).astype(np.uint8).reshape(blocks, 4, 2, 8, groups, 2, 4, 2, 4, 2)
    nibbles = split.transpose(0, 4, 5, 1, 3, 8, 6, 9, 7, 2).reshape(blocks, groups, 32, 128, 2)
    lines = np.ascontiguousarray(nibbles[..., 0] | nibbles[..., 1] << 4).view(scales.dtype)
    last = scales.reshape(blocks, 64, groups, 1).transpose(0, 2, 3, 1)
    return np.concatenate([lines, last], axis=2).reshape(blocks, -1, 64)


@parts.part
def unpacked(word: int, dtype: Any) -> tuple[int, ...]:
    """Eight weights over 512, as A's four registers, for one shift, four masks and four `fma`s.

    A nibble left by itself in a float is a subnormal number, in proportion to its value.
    """
    # Twice each: the factors for a low nibble and a high one, and -8 / 512.
    half = dtype == np.float16
    low, high, eight = (0x7800, 0x6800, 0xA400) if half else (0x7D80, 0x7B80, 0xBC80)
    return tuple(
        parts.packed_fma(x & 0x10001 * mask, 0x10001 * factor, 0x10001 * eight - 2**32, dtype)
        for x in (word, word >> 8)
        for mask, factor in ((0x0F, low), (0xF0, high))
    )


@parts.part
def add_step(r_acc: Any, s_w: Any, s_x: Any) -> Any:
    """The products are exact, and each group's sums are scaled, not its weights."""
    dtype, rows = s_x.layout.dtype, r_acc.row_indices().values()
    for group in range(s_x.layout.shape[0] // 128):
        mine = s_w.address_of(33 * group, 0) + 16 * parts.thread_in_warpgroup()
        words = memory.load_shared_chunk(mine) + memory.load_shared_chunk(mine + 2048)
        fours = tuple(unpacked(word, dtype) for word in words)
        r_w = parts.RegisterOperand((fours,), TileLayout.of((64, 128), dtype))
        r_zero = parts.zero_accumulator(*r_acc.shape)
        r_group = parts.warpgroup_mma_registers(r_zero, r_w, s_x.strip(group, 128))
        scales = parts.RowValues(tuple(s_w.read(33 * group + 32, row) for row in rows))
        r_acc += parts.warpgroup_wait(r_group) * scales
    return r_acc


@parts.part
def take_steps(consumer: int, g_x: Any, cfg: Ring, step: Any, state: Any) -> Any:
    """`state = step(number, state)` for each of a consumer's steps. Parts count in 32 bits."""
    count = ((g_x.shape[0] - 1) // (128 * cfg.groups) - consumer) // cfg.consumers + 1

    def turn(carried: tuple[int, Any]) -> tuple[int, Any]:
        return carried[0] + cfg.consumers, step(*carried)

    return parts.repeat(count, turn, (consumer, state))[1] if count > 0 else state


@parts.part
def produce(consumer: int, block: int, g_x: Any, g_w: Any, ring: Any, cfg: Ring) -> None:
    def load(step: int, _: Any) -> Any:
        stage, full = pipe.acquire(step, g_w.layout.nbytes + 256 * cfg.groups * g_x.shape[1])
        parts.tma_load(s_w[stage], g_w, 33 * cfg.groups * step, 0, full, block)
        parts.tma_load(s_x[stage], g_x, 128 * cfg.groups * step, 0, full)
        return ()

    pipe, s_w, s_x = ring
    tma.prefetch_tensor_map(g_x.fields)  # a prefetch reads no value, so it need not wait
    tma.prefetch_layer_box(g_w.fields, 0, 33 * cfg.groups * consumer, block)
    threads.wait_for_previous_kernel()
    take_steps(consumer, g_x, cfg, load, ())


@parts.part
def consume(consumer: int, g_x: Any, ring: Any, s_sums: Any, cfg: Ring) -> None:
    def add(step: int, r_acc: Any) -> Any:
        stage = pipe.wait(step)
        r_acc = add_step(r_acc, s_w[stage], s_x[stage])
        parts.sync_warpgroup()  # each warp has read its weights and scales
        pipe.release(step)
        return r_acc

    (pipe, s_w, s_x), rows, row = ring, g_x.layout.shape[1], parts.thread_in_warpgroup() // 8
    if (g_x.shape[1] <= row) & (row < rows):  # TMA would be slow to fill these rows with zeros
        for stage in range(0, cfg.stages, cfg.consumers):
            for k in range(0, 128 * cfg.groups, 64):
                first = s_x[stage + consumer].address_of(k, 0) + 16 * parts.thread_in_warpgroup()
                memory.store_shared_chunk(first, (0, 0, 0, 0))
    memory.fence_proxy_async()
    parts.sync_warpgroup()
    r_acc = take_steps(consumer, g_x, cfg, add, parts.zero_accumulator(64, rows))
    feature, row = r_acc.position(0)
    first = parts.shared_address(s_sums, 16 * consumer + row, feature)
    for x, (down, right) in zip(r_acc.values(), r_acc.offsets(), strict=True):
        memory.store_shared(first + 4 * (PITCH * right + down), parts.float_as_word(x))


@parts.part
def add_up(s_sums: Any, g_y: Any, block: int, cfg: Ring) -> None:
    """Each of the first 256 threads writes four numbers. The whole launch waits for this."""
    row, col = divmod(threads.thread_index(), 16)
    if row < g_y.shape[0]:
        first = parts.shared_address(s_sums, row, 4 * col)
        sums = [memory.load_shared_chunk(first + 64 * PITCH * i) for i in range(cfg.consumers)]
        for i, words in enumerate(zip(*sums, strict=True)):
            total = 512 * sum(map(parts.word_as_float, words))
            store_element(g_y.address_of(row, 64 * block + 4 * col + i), total, g_y.dtype)


@cuda.jit
def kernel(g_x: Any, g_w: Any, g_y: Any, cfg: Ring) -> None:
    s_x, s_w = parts.shared_tiles(g_x, cfg.stages), parts.shared_tiles(g_w, cfg.stages)
    s_sums = cuda.shared.array((16 * cfg.consumers, PITCH), np.float32, alignment=16)
    ring = parts.Pipeline(cfg.stages, consumers=1), s_w, s_x
    cuda.syncthreads()
    threads.let_next_kernel_start()
    if (warp := parts.warp_index()) < 4 * cfg.consumers:
        consume(parts.warpgroup_index(), g_x, ring, s_sums, cfg)
    elif parts.leads_warp():  # steps are so short that each consumer has a producer warp
        produce(warp - 4 * cfg.consumers, cuda.blockIdx.x, g_x, g_w, ring, cfg)
    cuda.syncthreads()
    add_up(s_sums, g_y, cuda.blockIdx.x, cfg)


@mb.operator(writes="y", configs=[Ring(4, 12, 2), Ring(4, 24, 1), Ring(3, 12, 2)])
def product(x: Any, packed: Any, y: Any, cfg: Ring) -> mb.Launch:
    (m, k), n = x.shape, y.shape[1]
    if m > 16 or m != y.shape[0] or tuple(packed.shape) != (n / 64, 33 * k / 128, 64):
        raise ValueError("x must have at most 16 rows, and x and y must fit the weights")
    g_x = parts.TensorMap(x.T, tile=(128 * cfg.groups, 8 if m <= 8 else 16), order="F")
    g_x = changed(g_x, fields=replace(g_x.fields, box=(64, m)))  # load only the rows that exist
    g_w = parts.TensorMap(packed, tile=(33 * cfg.groups, 64), swizzle=0, promotion=128)
    return mb.Launch(kernel, n // 64, 160 * cfg.consumers, (g_x, g_w, y, cfg), overlap=True)


# The specification: arguments to try, the size at which speed is judged, and the right answer.
LARGE = {"m": 16, "n": 8192, "k": 8192}


def inputs(m: int = 11, n: int = 64, k: int = 384, dtype: Any = np.float16) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    x, scales = rng.normal(size=(m, k)), rng.uniform(0.005, 0.02, (n, k // 128))
    weights = rng.integers(-8, 8, (n, k), np.int8)
    return x.astype(dtype), weights, scales.astype(dtype), np.zeros((m, n), dtype)


def launch(x: Any, weights: Any, scales: Any, y: Any) -> list[mb.Launch]:
    return product.launches(x, pack(weights, scales), y)


def reference(x: Any, weights: Any, scales: Any, *_: Any) -> Any:
    groups = zip(*(np.hsplit(each, scales.shape[1]) for each in (x, weights, scales)), strict=True)
    return sum(a.astype(np.float32) @ w.T * scale.T for a, w, scale in groups)

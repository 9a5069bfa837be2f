"""float32 on the tensor cores: three bfloat16 terms for each number, and six of their products.

One kernel writes an operand's terms. The other is V3, with three tiles of each operand in a stage.
The idea is Ootomo and Yokota's (2022).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from matmul_book import parts
from matmul_book.general import split_k
from matmul_book.general.problem import Problem
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import BFLOAT16, DType
from matmul_book.layouts.strides import Strided, roomy
from matmul_book.parts import Accumulator, Divisor, Launch, Raster, TensorMap, part
from matmul_book.parts.batches import Batched
from matmul_book.parts.fusion import Fusion
from matmul_book.parts.tiling import GroupedTiling
from matmul_book.ptx.arithmetic import fma, pack
from matmul_book.ptx.packed import float_as_word, unpack

SHORTEST_K = 512  # a shorter sum rounds so seldom that float32 itself can be the more accurate
_SHORTEST_SPLIT = 256
_TERMS = range(3)  # from the largest to the smallest
# Tensor cores truncate as they add, so the largest product comes last, and loses least.
_PAIRS = [(of_a, size - of_a) for size in (2, 1, 0) for of_a in range(size + 1)]
_SCALE = 2.0**16  # of the terms, so that bfloat16 reaches the last bit of the least float32

Empty = Callable[[tuple[int, ...], DType], Strided]


@dataclass(frozen=True)
class TermTiling(GroupedTiling):
    tile_n: int = 128
    stages: int = 2

    @property
    def itemsize(self) -> int:
        return len(_TERMS) * BFLOAT16.itemsize


TILING = TermTiling()


@cuda.jit
def cut(g_x: Batched, g_terms: Any) -> None:
    """Each matrix of `g_x` fills three layers of `g_terms`."""
    col, batch_index = 4 * cuda.grid(2)[0], cuda.blockIdx.z
    while 3 * batch_index < g_terms.shape[0] and col < g_terms.shape[2]:
        for row in range(cuda.grid(2)[1], g_terms.shape[1], cuda.gridsize(2)[1]):
            _cut_four(g_x, g_terms, batch_index, row, col)
        batch_index += cuda.gridDim.z


@part
def _cut_four(g_x: Batched, g_terms: Any, batch_index: int, row: int, col: int) -> None:
    """The terms are exact, unless the number is not finite once scaled. Then one is a NaN."""
    (four,) = g_x.read(batch_index, [row], [col + i for i in range(4)])
    rest = [x * np.float32(_SCALE) for x in four]
    for term in _TERMS:
        words = pack(rest[0], rest[1], BFLOAT16), pack(rest[2], rest[3], BFLOAT16)
        parts.store_words(g_terms, (3 * batch_index + term, row, col), words)
        rounded = (x for word in words for x in unpack(word, BFLOAT16))
        rest = [x - y for x, y in zip(rest, rounded, strict=True)]


@cuda.jit
def kernel(
    g_a: TensorMap,
    g_b: TensorMap,
    g_whole: tuple[Batched, Batched],
    g_out: Batched,
    fusion: Fusion,
    tiles: Divisor,
    splits: Divisor,
    raster: Raster,
    cfg: TermTiling,
) -> None:
    s_a, s_b = parts.shared_tiles(g_a, 3 * cfg.stages), parts.shared_tiles(g_b, 3 * cfg.stages)
    pipe = parts.Pipeline(cfg.stages, cfg.consumers)
    cuda.syncthreads()

    out_index, tile = parts.fast_divmod(cuda.blockIdx.x, tiles)
    batch_index, split = parts.fast_divmod(out_index, splits)
    tile_row, tile_col = raster.tile(tile)
    row, col, warpgroup = tile_row * cfg.tile_m, tile_col * cfg.tile_n, parts.warpgroup_index()
    steps, longer_splits = parts.fast_divmod(cfg.steps(g_a.shape[2]), splits)
    first, steps = split_k.first_step(split, steps, longer_splits), steps + (split < longer_splits)

    if warpgroup == cfg.consumers:
        parts.shrink_registers(cfg.producer_registers)
        if parts.leads_warpgroup():
            for step in range(steps):
                stage, full = pipe.acquire(step, cfg.step_bytes)
                for term in range(3):
                    k, layer = (first + step) * cfg.tile_k, 3 * batch_index + term
                    parts.tma_load(s_a[3 * stage + term], g_a, row, k, full, layer)
                    parts.tma_load(s_b[3 * stage + term], g_b, k, col, full, layer)
    else:
        parts.grow_registers(cfg.consumer_registers)
        r_acc, row = parts.zero_accumulator(cfg.strip, cfg.tile_n), row + warpgroup * cfg.strip
        r_step = parts.zero_accumulator(cfg.strip, cfg.tile_n)
        ping_pong = parts.RoundRobin(warpgroup, cfg.consumers)
        for step in range(steps):
            first_tile = 3 * pipe.wait(step)
            ping_pong.wait_for_turn()  # so that one consumer adds while the other multiplies
            r_step = _start_six_products(r_step, s_a, s_b, first_tile, warpgroup, cfg)
            ping_pong.end_turn()
            r_step = parts.warpgroup_wait(r_step)
            pipe.release(step)
            # Kahan's sum: the next step starts from what this addition rounds away.
            r_sum = r_acc + r_step
            r_acc, r_step = r_sum, r_step - (r_sum - r_acc)
        r_acc *= np.float32(_SCALE**-2)
        if not _all_finite(r_acc):  # then this thread's sums are redone as float32 would do them
            r_acc = _zeroed(r_acc)
            for k in range(first * cfg.tile_k, min((first + steps) * cfg.tile_k, g_a.shape[2])):
                r_acc = _add_plainly(r_acc, g_whole, batch_index, row, col, k)
        _finish(g_out, out_index, row, col, r_acc, fusion)


@part
def _start_six_products(
    r_step: Accumulator, s_a: Any, s_b: Any, first: int, warpgroup: int, cfg: TermTiling
) -> Accumulator:
    s_strips = [s_a[first + term].strip(warpgroup, cfg.strip) for term in _TERMS]
    for of_a, of_b in _PAIRS:
        r_step = parts.warpgroup_mma(r_step, s_strips[of_a], s_b[first + of_b])
    return r_step


@part
def _all_finite(r_acc: Accumulator) -> bool:
    return sum(x - x for x in r_acc.values()) == 0


@part
def _zeroed(r_acc: Accumulator) -> Accumulator:
    return r_acc.map(lambda _: 0.0)


def _crossing(r_acc: Accumulator, row: int, col: int) -> tuple[list[int], list[int], list[Any]]:
    """This thread's rows and columns; and for each register, which of them cross there."""
    (top, left), offsets = r_acc.position(0), r_acc.offsets()
    downs, rights = (sorted(set(each)) for each in zip(*offsets, strict=True))
    places = [(downs.index(down), rights.index(right)) for down, right in offsets]
    return [row + top + x for x in downs], [col + left + x for x in rights], places


@part
def _add_plainly(
    r_acc: Accumulator, g_whole: Any, batch_index: int, row: int, col: int, k: int
) -> Accumulator:
    rows, cols, places = _crossing(r_acc, row, col)
    a, (b,) = g_whole[0].read(batch_index, rows, [k]), g_whole[1].read(batch_index, [k], cols)
    return r_acc.holding([fma(a[i][0], b[j], r_acc[n]) for n, (i, j) in enumerate(places)])


@part
def _finish(
    g_out: Batched, index: int, row: int, col: int, r_acc: Accumulator, fusion: Fusion
) -> None:
    (rows, cols, places), out = _crossing(r_acc, row, col), g_out.matrices
    for j in range(0, len(cols), 2):
        sums = [[r_acc[places.index((i, x))] for x in (j, j + 1)] for i in range(len(rows))]
        for at, pair in zip(rows, fusion.apply(index, rows, cols[j : j + 2], sums), strict=True):
            if (at < out.shape[1]) & (cols[j] < out.shape[2]):
                words = tuple(map(float_as_word, pair))
                parts.store_words(out, (g_out.layers.of(index), at, cols[j]), words)


def splits_for(problem: Problem, multiprocessors: int) -> int:
    """More than one if the tiles are too few to fill the card, or the sums too long."""
    (m, n, k), tiles = problem.shape, problem.count * math.prod(TILING.tiles(problem.shape))
    room = split_k.WORKSPACE_BYTES // (4 * problem.count * m * (n + 3))
    filling = split_k.splits_at_most(min(multiprocessors // tiles, k // _SHORTEST_SPLIT, room))
    return int(max(filling, split_k.fewest_splits(k, problem.longest_sum, BFLOAT16, room)))


def launches(problem: Problem, splits: int, empty: Empty) -> Iterator[Launch]:
    """Cut A, cut B, and multiply. `empty` makes the arrays in between."""
    cfg, maps = TILING, []
    boxes = (cfg.tile_m, cfg.tile_k), (cfg.tile_k, cfg.tile_n)
    for x, order, box in zip((problem.a, problem.b), problem.orders, boxes, strict=True):
        lines = x if order == "C" else x.mT
        count, length = lines.shape[-2:]
        terms = empty(roomy((3 * problem.count, count, length), BFLOAT16), BFLOAT16)
        grid = split_k.grid(ceil_div(count, 2), length, problem.count)
        yield Launch(cut, grid, split_k.BLOCK, (Batched.of(lines), terms))
        terms = terms[..., :length]
        maps.append(TensorMap(terms if order == "C" else terms.mT, box, order=order))

    def product(x: Problem) -> Launch:
        rows, cols = cfg.tiles(problem.shape)
        order = Divisor(rows * cols), Divisor(splits), Raster(rows, cols, cfg.group)
        args = *maps, (Batched.of(x.a), Batched.of(x.b)), Batched.of(x.out), x.fusion(), *order, cfg
        return Launch(kernel, problem.count * splits * rows * cols, cfg.threads, args)

    yield from split_k.launches(problem, splits, product, empty)

"""Attention for a few queries and many keys, as when a model makes one token at a time.

Reading the keys and values is all the work, so every multiprocessor must take a share. Each block
runs A1 on one split of a head's keys, and a second kernel combines the splits, always in the same
order. The idea is Flash-Decoding's (Dao and others, 2023). It also serves any other call that would
leave A2's tiles mostly empty, or the card mostly idle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numba import cuda

from matmul_book import parts
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import FLOAT32, DType
from matmul_book.layouts.hardware import LINE_BYTES, WARP, WARPGROUP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.strides import GlobalArray, Strided
from matmul_book.parts import Accumulator, AttentionTiling, Heads, Launch, Mask, OnlineSoftmax, part
from matmul_book.parts.batches import Batched
from matmul_book.parts.vectors import Vector, load_vector
from matmul_book.ptx.global_memory import load_element, store_element, store_global_words
from matmul_book.ptx.threads import let_next_kernel_start, wait_for_previous_kernel

TILE_N = 64  # keys in a step
FEW_ROWS = 8  # with no more than these, a thread has just one
AT_ONCE = 16  # splits that `combine` takes in for one wait
_BLOCK_LOADS = 1024  # of 16 bytes, that a block of `combine` waits for together

Softmaxes = tuple[GlobalArray, ...]  # each split's shifts and totals; empty if there is one split


@dataclass(frozen=True)
class _Tiling(AttentionTiling):
    """A1's parameters, and how many `rows` of a tile can hold a query."""

    rows: int = WGMMA_M


@dataclass(frozen=True)
class _Combining:
    at_once: int  # splits whose loads are in flight together

    @property
    def threads(self) -> int:
        """Blocks start one at a time, so they are as large as their loads allow."""
        return _BLOCK_LOADS // self.at_once


class StackedMask(Mask):
    """A mask for rows that hold one head's `queries`, then the next head's, and so on."""

    def __init__(self, causal: bool | str, queries: int, keys: int) -> None:
        self.mask = parts.mask_for(causal, queries, keys)
        self.queries, self.keys = queries, self.mask.keys

    def seen_by(self, query: int) -> int:
        return self.mask.seen_by(query % self.queries)


@cuda.jit
def attend(
    g_q: Heads,
    g_k: Heads,
    g_v: Heads,
    g_out: Batched,
    g_softmax: Softmaxes,
    schedule: parts.QuerySchedule,
    mask: StackedMask,
    scale: parts.Scale,
    cfg: _Tiling,
) -> None:
    s_q = parts.shared_tile(g_q)
    s_k, s_v = parts.shared_tiles(g_k, cfg.stages), parts.shared_tiles(g_v, cfg.stages)
    q_landed, pipe = parts.shared_barrier(arrivals=1), parts.Pipeline(cfg.stages, consumers=1)
    cuda.syncthreads()  # the barriers exist before anyone uses them
    let_next_kernel_start()
    wait_for_previous_kernel()

    head, row = schedule.tile(cuda.blockIdx.x)
    split, splits = cuda.blockIdx.y, cuda.gridDim.y
    all_steps = (mask.keys - 1) // cfg.tile_n + 1
    first = all_steps * split // splits
    steps = all_steps * (split + 1) // splits - first

    if parts.warpgroup_index() == 0:
        r_out = parts.zero_accumulator(cfg.strip, cfg.depth)
        softmax = parts.start_softmax(r_out)
        q_landed.wait(0)
        for step in range(steps):
            stage, col = pipe.wait(step), (first + step) * cfg.tile_n
            r_scores = parts.warpgroup_wait(parts.warpgroup_product(s_q, s_k[stage]))
            if mask.cuts(0, col, cfg):  # the first query sees the fewest keys
                r_scores = mask.apply(r_scores, row, col)
            softmax, r_weights = softmax.weigh(_of_queries(r_scores, cfg), scale)
            r_rounded = parts.as_operand(r_weights, g_v.layout.dtype)
            r_out = parts.warpgroup_mma_registers(softmax.rescale(r_out), r_rounded, s_v[stage])
            r_out = parts.warpgroup_wait(r_out)
            pipe.release(step)
        _store(g_out, g_softmax, head * splits + split, row, softmax.finish(r_out), softmax)
    elif parts.leads_warpgroup():  # the producer is one more warp
        q_landed.arrive_and_expect(s_q.nbytes)
        parts.tma_load(s_q, g_q[head], row, 0, q_landed)
        for step in range(steps):
            stage, full = pipe.acquire(step, g_k.layout.nbytes + g_v.layout.nbytes)
            parts.tma_load(s_k[stage], g_k[head], 0, (first + step) * cfg.tile_n, full)
            parts.tma_load(s_v[stage], g_v[head], (first + step) * cfg.tile_n, 0, full)


@part
def _of_queries(r_scores: Accumulator, cfg: _Tiling) -> Accumulator:
    """A thread's second row is 8 below its first. As a constant, it costs the softmax nothing."""
    each = zip(r_scores.values(), r_scores.offsets(), strict=True)
    return r_scores.holding([x if down < cfg.rows else 0.0 for x, (down, _) in each])


@part
def _store(
    g_out: Batched,
    g_softmax: Softmaxes,
    index: int,
    first_row: int,
    r_out: Accumulator,
    softmax: OnlineSoftmax,
) -> None:
    """Write the rows that exist; and, if the keys are split, each one's shift and total."""
    out, layer, left = g_out.matrices, g_out.layers.of(index), r_out.position(0)[1]
    rows, totals = (r_out.row_indices() + first_row).rows, softmax.totals().rows
    for i, row in enumerate(rows):
        if row < out.shape[1]:
            first, values = out.address_of(layer, row, left), r_out.values()
            for at, (down, right) in list(enumerate(r_out.offsets()))[::2]:
                if down == 8 * i and right < out.shape[2]:  # which is a multiple of 8
                    _store_numbers(
                        first + right * out.dtype.itemsize, values[at : at + 2], out.dtype
                    )
            for array, x in zip(g_softmax, (softmax.shift[i], totals[i]), strict=False):
                if left == 0:
                    store_element(array.address_of(index, row), x, FLOAT32)


def _store_numbers(address: Any, numbers: list[float], dtype: DType) -> None:
    store_global_words(address, Vector(tuple(numbers)).as_words(dtype))


@cuda.jit
def combine(
    g_splits: GlobalArray, g_softmax: Softmaxes, g_out: Batched, splits: int, cfg: _Combining
) -> None:
    """The online softmax again, over splits. A thread has four elements of the result."""
    _, rows, depth = g_splits.shape
    first = 4 * (cuda.blockIdx.y * cfg.threads + cuda.threadIdx.x)
    place = cuda.blockIdx.x, first // depth, first % depth
    wait_for_previous_kernel()
    let_next_kernel_start()
    if first < rows * depth:
        _combine(g_splits, g_softmax, g_out, splits, cfg, place)


@part
def _combine(
    g_splits: GlobalArray,
    g_softmax: Softmaxes,
    g_out: Batched,
    splits: int,
    cfg: _Combining,
    place: tuple[int, ...],
) -> None:
    head, row, col = place

    def load(split: int) -> tuple[float, float, Vector]:
        """Past the last split, it gives that one again with no weight."""
        at = head * splits + min(split, splits - 1), row
        shift, total = (load_element(array.address_of(*at), FLOAT32) for array in g_softmax)
        return shift, parts.select(split < splits, total, 0.0), load_vector(g_splits, (*at, col))

    def take_in(state: tuple[int, float, float, Vector]) -> tuple[int, float, float, Vector]:
        first, shift, total, out = state
        for its_shift, its_total, x in [load(first + i) for i in range(cfg.at_once)]:
            before, shift = shift, parts.maximum(shift, its_shift)
            shrink, weight = parts.exp2(before - shift), its_total * parts.exp2(its_shift - shift)
            total, out = total * shrink + weight, out * shrink + weight * x
        return first + cfg.at_once, shift, total, out

    turns = (splits - 1) // cfg.at_once + 1
    *_, total, out = parts.repeat(turns, take_in, (0, -math.inf, 0.0, Vector((0.0,) * 4)))
    result, numbers = g_out.matrices, (out * (1 / total)).values()
    _store_numbers(result.address_of(g_out.layers.of(head), row, col), numbers, result.dtype)


def launches(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    mask: StackedMask,
    scale: float,
    splits: int,
    multiprocessors: int,
    empty: Callable[[tuple[int, ...], DType], Strided],
) -> list[Launch]:
    """The rows of `q` and `out` are the queries of all the heads that share a head of `k`."""
    (rows, depth), heads = q.shape[-2:], math.prod(q.shape[:-2])
    used = FEW_ROWS if rows <= FEW_ROWS else WGMMA_M
    cfg = _Tiling(WGMMA_M, TILE_N, stages=3, rows=used).fitted(depth)
    schedule = parts.QuerySchedule(q, False, cfg)
    if depth > 64 and schedule.tiles > multiprocessors:
        cfg = replace(cfg, stages=2)  # which leaves room for the next kernel's blocks to start

    def first(target: Strided, g_softmax: tuple[Strided, ...]) -> Launch:
        g_k = Heads(k, (cfg.depth, cfg.tile_n), transposed=True, promotion=LINE_BYTES)
        g_v = Heads(v, (cfg.tile_n, cfg.depth), promotion=LINE_BYTES)
        maps = Heads(q, (cfg.tile_m, cfg.depth)), g_k, g_v
        args = *maps, Batched.of(target), g_softmax, schedule, mask, parts.Scale(scale), cfg
        return Launch(attend, (schedule.tiles, splits), WARPGROUP + WARP, args, overlap=True)

    if splits == 1:
        return [first(out, ())]
    g_splits = empty((heads * splits, rows, depth), FLOAT32)
    g_softmax = tuple(empty((heads * splits, rows), FLOAT32) for _ in ("shifts", "totals"))
    second = _Combining(4 if splits <= 8 else AT_ONCE)
    grid = heads, ceil_div(rows * depth, 4 * second.threads)
    args = g_splits, g_softmax, Batched.of(out), splits, second
    return [first(g_splits, g_softmax), Launch(combine, grid, second.threads, args, overlap=True)]

"""Split products: how many splits there may be, and the kernel that adds up their partial sums.

It adds them in order, so the bits never vary, and then applies the epilogue. With no splits at all,
it is the product for K = 0.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.general.problem import Problem
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import BYTES, FLOAT64, DType, accumulator_dtype
from matmul_book.layouts.hardware import MAX_GRID, WARP
from matmul_book.layouts.strides import Strided, padded
from matmul_book.parts.batches import Batched
from matmul_book.parts.fusion import Fusion
from matmul_book.ptx.arithmetic import to_float32
from matmul_book.ptx.global_memory import load_element, load_four, store_element
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.part import Part, part
from matmul_book.ptx.threads import let_next_kernel_start, wait_for_previous_kernel

WORKSPACE_BYTES = 2**25  # the most that partial sums may take, unless int32 would overflow
MOST_SPLITS = 32  # that one launch adds up
_FOLD = 16  # any more are first added up this many at a time, as often as it takes
SPLITS = np.unique([n * _FOLD**folds for n in range(1, MOST_SPLITS + 1) for folds in range(5)])

_ROWS = 4  # in a block
BLOCK = WARP, _ROWS
_AT_ONCE = 8  # layers


def splits_at_most(limit: Any) -> Any:
    """The largest of `SPLITS` within a limit, or within each of an array of them; at least 1."""
    return SPLITS[np.searchsorted(SPLITS[1:], limit, "right")]


def fewest_splits(k: int, longest_sum: int, dtype: DType, room: Any) -> Any:
    """Enough that no sum is too long. Sums of floats make do with the `room` that there is."""
    enough = SPLITS[np.searchsorted(SPLITS, ceil_div(k, longest_sum))]
    return enough if dtype in BYTES else np.minimum(enough, splits_at_most(room))


@part
def first_step(split: int, steps: int, longer_splits: int) -> int:
    """Where a contiguous split starts. Each has `steps`, and the first few have one more."""
    return split * steps + min(split, longer_splits)


@dataclass(frozen=True)
class _Settings:
    overlap: bool
    terms: DType | None  # of the partial sums; None for K = 0
    sums: DType
    # A next product's small blocks, let in early, would crowd the multiprocessors that are idle.
    crowds: bool

    @property
    def each(self) -> int:
        """Columns for a thread: 16 bytes of sums."""
        return 2 if self.sums == FLOAT64 else 4


class Sums(Part):
    """A thread's running sums. Bare numbers would reach a part as float32, whatever their type."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values


@cuda.jit
def kernel(
    g_partial: Batched, g_out: Batched, count: int, splits: int, fusion: Fusion, cfg: _Settings
) -> None:
    _begin(cfg)
    col, batch_index = (cuda.blockIdx.x * WARP + cuda.threadIdx.x) * cfg.each, cuda.blockIdx.z
    while batch_index < count and col < g_out.matrices.shape[2]:
        row = cuda.blockIdx.y * _ROWS + cuda.threadIdx.y
        while row < g_out.matrices.shape[1]:
            sums, end = _zeros(cfg), (batch_index + 1) * splits
            for layer in range(batch_index * splits, end, _AT_ONCE):
                sums = _add(sums, g_partial, layer, end, row, col, cfg)
            finish(sums, g_out, batch_index, row, col, fusion)
            row += cuda.gridDim.y * _ROWS
        batch_index += cuda.gridDim.z


@part
def _begin(cfg: _Settings) -> None:
    if cfg.overlap and not cfg.crowds:
        let_next_kernel_start()
    if cfg.overlap:
        wait_for_previous_kernel()


@part
def _zeros(cfg: _Settings) -> Sums:
    return Sums((cfg.sums.type(0),) * cfg.each)


@part
def _add(
    sums: Sums, g_partial: Batched, first: int, end: int, row: int, col: int, cfg: _Settings
) -> Sums:
    """Add a few layers, in order. All their loads start before the first is waited for."""
    if cfg.terms is None:
        return sums
    layers = [
        _load(g_partial, first + i, row, col, cfg) if first + i < end else _zeros(cfg).values
        for i in range(_AT_ONCE)
    ]
    for terms in layers:
        sums = Sums(tuple(x + y for x, y in zip(sums.values, terms, strict=True)))
    return sums


@part
def _load(g_partial: Batched, layer: int, row: int, col: int, cfg: _Settings) -> tuple[Any, ...]:
    address = g_partial.matrices.address_of
    if cfg.terms == FLOAT64:
        return tuple(load_element(address(layer, row, col + i), FLOAT64) for i in range(cfg.each))
    terms = load_four(address(layer, row, col), g_partial.matrices.dtype)
    return terms if cfg.terms == cfg.sums else tuple(map(to_float32, terms))


@part
def finish(
    sums: Sums, g_out: Batched, batch_index: int, row: int, col: int, fusion: Fusion
) -> None:
    """Apply the epilogue to the sums of the columns from `col` on, and write those that exist."""
    out, cols = g_out.matrices, [col + i for i in range(len(sums.values))]
    (finished,) = fusion.apply(batch_index, [row], cols, [sums.values])
    for at, value in zip(cols, finished, strict=True):
        if at < out.shape[2]:
            store_element(out.address_of(g_out.layers.of(batch_index), row, at), value, out.dtype)


def grid(m: int, n: int, count: int, each: int = 4) -> tuple[int, ...]:
    return tuple(map(min, (ceil_div(n, WARP * each), ceil_div(m, _ROWS), count), MAX_GRID))


def launches(
    problem: Problem,
    splits: int,
    product: Callable[[Problem], Launch],
    empty: Callable[[tuple[int, ...], DType], Strided],
    small_blocks: bool = False,
) -> Iterator[Launch]:
    """All of a problem's launches. `product` makes the first, and `empty` the workspaces.

    With several splits, the `out` that `product` is given has a layer for each of every product's.
    `small_blocks` says that several of the product's blocks fit on one multiprocessor.
    """
    if splits == 1:
        yield product(problem)
        return
    sides, sums = padded(problem.out.shape[-2:], problem.sums_dtype), problem.sums_dtype
    partial = empty((problem.count * splits, *sides), accumulator_dtype(problem.a.dtype))
    yield (first := product(Problem(problem.a, problem.b, partial, precision=problem.precision)))
    after = first.overlap, small_blocks
    while partial.shape[0] > problem.count * MOST_SPLITS:
        folded = empty((partial.shape[0] // _FOLD, *sides), sums)
        yield launch(partial, folded, Fusion(sums), sums, *after)
        partial = folded
    yield launch(partial, problem.out, problem.fusion(), sums, *after)


def launch(
    partial: Strided | None,
    out: Strided,
    fusion: Fusion,
    sums: DType,
    overlap: bool = False,
    crowds: bool = False,
) -> Launch:
    """`partial` has the same number of layers for each matrix of `out`."""
    g_out, count = Batched.of(out), math.prod(out.shape[:-2])
    g_partial, layers = (g_out, 0) if partial is None else (Batched.of(partial), partial.shape[0])
    cfg = _Settings(overlap, None if partial is None else partial.dtype, sums, crowds)
    args = g_partial, g_out, count, layers // count, fusion, cfg
    blocks = grid(out.shape[-2], out.shape[-1], count, cfg.each)
    return Launch(kernel, blocks, BLOCK, args, overlap=overlap)

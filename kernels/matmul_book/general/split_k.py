"""The second kernel of a split product: adds up the splits' partial sums in order.

Then it applies the epilogue. With no splits at all, it is the product for K = 0.
"""

from dataclasses import dataclass
from typing import Any

from numba import cuda

from matmul_book.general.problem import Problem
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import DType, accumulator_dtype
from matmul_book.layouts.hardware import MAX_GRID, WARP
from matmul_book.layouts.strides import Strided
from matmul_book.parts.batches import Batched
from matmul_book.parts.fusion import Fusion
from matmul_book.ptx.global_memory import load_four, store_element
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.part import part
from matmul_book.ptx.threads import let_next_kernel_start, wait_for_previous_kernel

_ROWS = 4  # in a block
_EACH = 4  # columns for a thread
_AT_ONCE = 8  # layers


@dataclass(frozen=True)
class _Settings:
    overlap: bool
    sums: DType
    adds: bool  # False for K = 0, where the sums may be float64


@cuda.jit
def kernel(
    g_partial: Batched, g_out: Batched, count: int, splits: int, fusion: Fusion, cfg: _Settings
) -> None:
    _begin(cfg)
    col, batch_index = (cuda.blockIdx.x * WARP + cuda.threadIdx.x) * _EACH, cuda.blockIdx.z
    while batch_index < count and col < g_out.matrices.shape[2]:
        row = cuda.blockIdx.y * _ROWS + cuda.threadIdx.y
        while row < g_out.matrices.shape[1]:
            sums, end = _zeros(cfg), (batch_index + 1) * splits
            for layer in range(batch_index * splits, end, _AT_ONCE):
                sums = _add(sums, g_partial, layer, end, row, col, cfg)
            _finish(sums, g_out, batch_index, row, col, fusion)
            row += cuda.gridDim.y * _ROWS
        batch_index += cuda.gridDim.z


@part
def _begin(cfg: _Settings) -> None:
    if cfg.overlap:
        let_next_kernel_start()
        wait_for_previous_kernel()


@part
def _zeros(cfg: _Settings) -> tuple[Any, ...]:
    return (cfg.sums.type(0),) * _EACH


@part
def _add(
    sums: Any, g_partial: Batched, first: int, end: int, row: int, col: int, cfg: _Settings
) -> tuple[Any, ...]:
    """Add a few layers, in order. All their loads start before the first is waited for."""
    if not cfg.adds:
        return sums
    address = g_partial.matrices.address_of
    layers = [
        load_four(address(first + i, row, col), cfg.sums) if first + i < end else _zeros(cfg)
        for i in range(_AT_ONCE)
    ]
    for terms in layers:
        sums = tuple(x + y for x, y in zip(sums, terms, strict=True))
    return sums


@part
def _finish(
    sums: Any, g_out: Batched, batch_index: int, row: int, col: int, fusion: Fusion
) -> None:
    out, cols = g_out.matrices, [col + i for i in range(_EACH)]
    (finished,) = fusion.apply(batch_index, [row], cols, [sums])
    for at, value in zip(cols, finished, strict=True):
        if at < out.shape[2]:
            store_element(out.address_of(g_out.layers.of(batch_index), row, at), value, out.dtype)


def grid(m: int, n: int, count: int) -> tuple[int, ...]:
    return tuple(map(min, (ceil_div(n, WARP * _EACH), ceil_div(m, _ROWS), count), MAX_GRID))


def launch(partial: Strided | None, problem: Problem, overlap: bool = False) -> Launch:
    """`partial` has a layer for each split of each product."""
    out, count, (m, n) = Batched.of(problem.out), problem.count, problem.out.shape[-2:]
    g_partial, splits = (out, 0) if partial is None else (Batched.of(partial), partial.shape[0])
    cfg = _Settings(overlap, accumulator_dtype(problem.a.dtype), partial is not None)
    args = g_partial, out, count, splits // count, problem.fusion(), cfg
    return Launch(kernel, grid(m, n, count), (WARP, _ROWS), args, overlap=overlap)

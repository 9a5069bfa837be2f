"""A batch of products as the cost model sees it, and how a `Choice` cuts it up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from matmul_book.general.problem import Problem
from matmul_book.general.tuning import LINE_BYTES, Choice, Tuning
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.layouts.dtypes import BFLOAT16, DType
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS
from matmul_book.layouts.strides import row_pitch


@dataclass(frozen=True)
class Work:
    """All that the model knows about a batch of products."""

    shape: tuple[int, int, int]
    count: int = 1
    dtype: DType = BFLOAT16
    orders: str = "CC"  # of A and of B
    out_dtype: DType = BFLOAT16
    fused: bool = False
    multiprocessors: int = H100_MULTIPROCESSORS
    straddling: tuple[int, int] = 0, 0  # for A and B: see `straddle_of`
    reads_c: bool = False

    @classmethod
    def of(cls, problem: Problem, multiprocessors: int) -> "Work":
        a, b, out, fusion = problem.a.matrices, problem.b.matrices, problem.out, problem.fusion
        orders = problem.orders
        reads_c = fusion.c is not None
        fused = reads_c or fusion.activation is not None
        types = a.dtype, orders, out.matrices.dtype
        lines = a if orders[0] == "C" else a.mT, b if orders[1] == "C" else b.mT
        straddling = straddle_of(row_pitch(lines[0])), straddle_of(row_pitch(lines[1]))
        return cls(
            problem.shape, problem.count, *types, fused, multiprocessors, straddling, reads_c
        )

    @classmethod
    def dense(cls, shape: Sequence[int], b_order: str = "C", **others: Any) -> "Work":
        """A product of contiguous bfloat16 matrices, with A row-major."""
        m, n, k = (whole_number("a side of a shape", side) for side in shape)
        if b_order not in ("C", "F"):
            raise ValueError(f"b_order must be 'C' or 'F', not {b_order!r}")
        a, b = (straddle_of(2 * length) for length in (k, n if b_order == "C" else k))
        return cls((m, n, k), orders="C" + b_order, straddling=(a, b), **others)

    def as_tiled(self, choice: Choice) -> "Work":
        """The product that the kernel tiles: this one, or its transpose."""
        return _transposed(self) if choice.swap else self


@lru_cache(maxsize=16)
def _transposed(work: Work) -> Work:
    (m, n, k), orders = work.shape, work.orders[::-1].translate(str.maketrans("CF", "FC"))
    return replace(work, shape=(n, m, k), orders=orders, straddling=work.straddling[::-1])


def tiles_of(work: Work, choice: Choice) -> tuple[int, int]:
    """Rows and columns of tiles, in whole clusters."""
    (m, n, _), (down, across) = work.as_tiled(choice).shape, tuning_of(work, choice).cluster_shape
    return down * ceil_div(m, down * choice.tile_m), across * ceil_div(n, across * choice.tile_n)


def jobs_of(work: Work, choice: Choice) -> int:
    return work.count * choice.splits * math.prod(tiles_of(work, choice))


def held_of(work: Work, choice: Choice) -> int:
    """How many slices of a tile are stored late, one in each of the next tile's first steps."""
    cfg = tuning_of(work, choice)
    one_wave = jobs_of(work, choice) <= max(work.multiprocessors, cfg.cluster)
    if one_wave or not choice.late or (work.reads_c and choice.splits == 1):
        return 0  # reading c would take the spare registers
    return min(cfg.room_to_hold, ceil_div(work.shape[2], cfg.tile_k) // choice.splits)


def straddle_of(pitch: int) -> int:
    """0 if lines this many bytes apart all start on a cache line, 1 if on a sector, or else 2."""
    return (pitch % LINE_BYTES != 0) + (pitch % 32 != 0)


def tuning_of(work: Work, choice: Choice) -> Tuning:
    tiled = work.as_tiled(choice)
    rows = min(tiled.shape[0], choice.tile_m) if tiled.orders[0] == "C" else None
    return _tuning_for(choice, work.dtype, work.out_dtype, rows)


_tuning_for = lru_cache(maxsize=4096)(Choice.tuning)

"""The product of two whole tiles on the tensor cores, and the registers that it adds to."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from matmul_book.layouts.descriptors import address_field
from matmul_book.layouts.dtypes import FLOAT8S, FLOAT32, HALVES, INT32, DType
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import WARPGROUP
from matmul_book.layouts.mma_plan import WGMMA_M, MmaPlan, plan_mma, verify_accumulator
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts.register_tiles import RegisterTile
from matmul_book.parts.tiles import Tile
from matmul_book.parts.warpgroups import thread_in_warpgroup
from matmul_book.ptx.part import Part, collective, part, require
from matmul_book.ptx.wgmma import (
    pin,
    pin_operand,
    round_operand,
    wgmma,
    wgmma_commit,
    wgmma_fence,
    wgmma_from_registers,
    wgmma_wait,
)

__tracebackhide__ = True


class Accumulator(RegisterTile):
    """This thread's share of a matrix that is spread over a warpgroup's registers.

    `bands[i]` is its registers for rows 64i to 64i + 63. `r_acc[j]` is register j of them all.
    """

    def __init__(self, bands: tuple[Any, ...], dtype: DType = FLOAT32) -> None:
        self.bands, self.dtype = bands, dtype

    @property
    def shape(self) -> tuple[int, int]:
        return WGMMA_M * len(self.bands), len(self.bands[0]) * WARPGROUP // WGMMA_M

    def __getitem__(self, register: int) -> float:
        band, inside = divmod(register, len(self.bands[0]))
        return self.bands[band][inside]

    def position(self, register: int) -> tuple[int, int]:
        """The (row, column) of the element that this thread holds in a register."""
        band, inside = divmod(register, len(self.bands[0]))
        row, col = accumulator_position(thread_in_warpgroup(), inside)
        return band * WGMMA_M + row, col

    def offsets(self) -> list[tuple[int, int]]:
        return _offsets(*self.shape)

    def holding(self, values: Sequence[Any]) -> "Accumulator":
        size = len(self.bands[0])
        bands = tuple(tuple(values[i : i + size]) for i in range(0, len(values), size))
        return Accumulator(bands, self.dtype)

    def columns(self, index: int, cols: int) -> "Accumulator":
        """Slice number `index`, when the matrix is cut into slices of `cols` columns. No copy."""
        if cols < 1 or cols % 8 or self.shape[1] % cols:
            raise ValueError(
                f"cannot cut an accumulator of {self.shape[1]} columns into slices of {cols}: "
                "a slice must divide it and be a multiple of 8 columns"
            )
        mine = range(len(self.bands[0]))[index * cols // 2 :][: cols // 2]
        if index < 0 or not mine:
            raise IndexError(f"{self.shape[1] // cols} such slices, and so no number {index}")
        return Accumulator(tuple(tuple(x[i] for i in mine) for x in self.bands), self.dtype)

    def pinned(self) -> "Accumulator":
        """The same numbers. The compiler may not put off computing them past this point."""
        return _pinned(self)


class RegisterOperand(Part):
    """A 16-bit matrix in a warpgroup's registers, to be wgmma's A.

    `as_operand` and `words_as_operand` make one. So can a part of yours, which saves a copy of
    each word, if it works them out only after the last product was waited for.
    `blocks[i][j]` is the four registers for rows 64i to 64i + 63 and columns 16j to 16j + 15.
    """

    def __init__(self, blocks: tuple[Any, ...], layout: TileLayout) -> None:
        self.blocks, self.layout = blocks, layout


@cache
def _offsets(rows: int, cols: int) -> list[tuple[int, int]]:
    band = [accumulator_position(0, i) for i in range(WGMMA_M * cols // WARPGROUP)]
    return [(top + down, right) for top in range(0, rows, WGMMA_M) for down, right in band]


@part
def zero_accumulator(rows: int, cols: int, dtype: DType = FLOAT32) -> Accumulator:
    """A matrix of zeros in this warpgroup's registers: float32, or int32 for integer tiles."""
    verify_accumulator(rows, cols)
    if dtype not in (FLOAT32, INT32):
        raise TypeError(f"an accumulator is float32 or int32, not {dtype}")
    zeros = (dtype.type(0).item(),) * (WGMMA_M * cols // WARPGROUP)
    # Unpinned, the zeros may be written again after the loop, and ptxas then serialises the wgmmas.
    return _pinned(Accumulator((zeros,) * (rows // WGMMA_M), dtype))


@collective(WARPGROUP)
def warpgroup_mma(r_acc: Accumulator, s_a: Tile, s_b: Tile) -> Accumulator:
    """Start `r_acc + s_a @ s_b`. All 128 threads call it; `warpgroup_wait` gets the result."""
    plan = _plan(r_acc, s_a, s_b)  # raises if wgmma cannot do it
    a, b = address_field(s_a.address), address_field(s_b.address)
    bands = list(_pinned(r_acc).bands)
    wgmma_fence()  # the threads may have touched the registers, if only to zero them
    for step in plan.steps:
        bands[step.band] = wgmma(
            bands[step.band], a + step.a, b + step.b, plan.shape, *plan.transposed
        )
    wgmma_commit()
    return Accumulator(tuple(bands), r_acc.dtype)


@collective(WARPGROUP)
def warpgroup_product(s_a: Tile, s_b: Tile) -> Accumulator:
    """Start `s_a @ s_b` in a new float32 accumulator, which no thread has to zero."""
    require(Tile, s_a=s_a, s_b=s_b)
    rows, cols = s_a.layout.shape[0], s_b.layout.shape[1]
    plan = plan_mma((rows, cols), FLOAT32, s_a.layout, s_b.layout)
    at_a, at_b = address_field(s_a.address), address_field(s_b.address)
    sums = [(0.0,) * (WGMMA_M * cols // WARPGROUP)] * (rows // WGMMA_M)
    wgmma_fence()
    for band, k, a, b in plan.steps:
        sums[band] = wgmma(sums[band], at_a + a, at_b + b, plan.shape, *plan.transposed, k > 0)
    wgmma_commit()
    return Accumulator(tuple(sums))


@collective(WARPGROUP)
def as_operand(r_acc: Accumulator, dtype: DType) -> RegisterOperand:
    """Round a finished accumulator to float16 or bfloat16, for `warpgroup_mma_registers`.

    Each thread already holds the very elements that wgmma wants from it, so nothing moves.
    """
    require(Accumulator, r_acc=r_acc)
    if r_acc.dtype != FLOAT32 or np.dtype(dtype) not in HALVES:
        raise TypeError(
            f"an operand is float32 rounded to float16 or bfloat16, not {r_acc.dtype} to "
            f"{np.dtype(dtype)}"
        )
    if r_acc.shape[1] % 16:
        raise ValueError(f"wgmma takes 16 columns of A at a time, and this has {r_acc.shape[1]}")
    blocks = tuple(
        tuple(round_operand(tuple(x[i + j] for j in range(8)), dtype) for i in range(0, len(x), 8))
        for x in r_acc.bands
    )
    return RegisterOperand(blocks, TileLayout.of(r_acc.shape, dtype))


@part
def words_as_operand(words: tuple[int, ...], dtype: DType) -> RegisterOperand:
    """64 rows of float16 or bfloat16 for `warpgroup_mma_registers`, from each thread's own words.

    Word i holds the two numbers that an accumulator would have in registers 2i and 2i + 1, so
    there are four words for each 16 columns. All 128 threads call it.
    """
    if np.dtype(dtype) not in HALVES:
        raise TypeError(f"an operand is float16 or bfloat16, not {np.dtype(dtype)}")
    if not words or len(words) % 4:
        raise ValueError(f"wgmma takes 4 words of A at a time, and this has {len(words)}")
    blocks = tuple(pin_operand(tuple(words[i : i + 4])) for i in range(0, len(words), 4))
    return RegisterOperand((blocks,), TileLayout.of((WGMMA_M, 4 * len(words)), dtype))


@collective(WARPGROUP)
def warpgroup_mma_registers(r_acc: Accumulator, r_a: RegisterOperand, s_b: Tile) -> Accumulator:
    """Start `r_acc + r_a @ s_b`: `warpgroup_mma`, with A in registers."""
    require(Accumulator, r_acc=r_acc)
    require(RegisterOperand, r_a=r_a)
    require(Tile, s_b=s_b)
    plan = plan_mma(r_acc.shape, r_acc.dtype, r_a.layout, s_b.layout)
    at_b, sums = address_field(s_b.address), list(r_acc.pinned().bands)
    wgmma_fence()  # this one covers A's registers too
    for band, k, _, b in plan.steps:
        four = r_a.blocks[band][k // plan.shape.k]
        sums[band] = wgmma_from_registers(
            sums[band], four, at_b + b, plan.shape, plan.transposed[1]
        )
    wgmma_commit()
    return Accumulator(tuple(sums), r_acc.dtype)


@part
def warpgroup_wait(r_acc: Accumulator, pending: int = 0) -> Accumulator:
    """Wait until all but the `pending` newest calls of `warpgroup_mma` have finished.

    Only then may their tiles be overwritten. To read the accumulator, wait for them all.
    """
    wgmma_wait(pending)
    return _pinned(r_acc)


@part
def warpgroup_mma_promoted(r_acc: Accumulator, s_a: Tile, s_b: Tile) -> Accumulator:
    """`r_acc + s_a @ s_b` for fp8, finished: the tensor cores multiply, and the threads add.

    The tensor cores keep fewer bits than float32 has when they sum fp8 products. Starting them
    afresh for each tile keeps that error from growing with K.
    """
    if s_a.layout.dtype not in FLOAT8S:
        raise TypeError(f"only fp8 needs its sums promoted, and A is {s_a.layout.dtype}")
    return _afresh(r_acc, s_a, s_b)


@part
def warpgroup_popcount(r_acc: Accumulator, s_a: Tile, s_b: Tile) -> Accumulator:
    """`r_acc + s_a @ s_b` for one-bit numbers, finished. It counts where both have a 1.

    The tiles are uint8, packed along K as by `np.packbits`, and the accumulator is int32.
    """
    return _afresh(r_acc, s_a, s_b, bits=True)


def _plan(r_acc: Accumulator, s_a: Tile, s_b: Tile, bits: bool = False) -> MmaPlan:
    require(Accumulator, r_acc=r_acc)
    require(Tile, s_a=s_a, s_b=s_b)
    return plan_mma(r_acc.shape, r_acc.dtype, s_a.layout, s_b.layout, bits)


def _pinned(r_acc: Accumulator) -> Accumulator:
    return Accumulator(tuple(pin(registers, r_acc.dtype) for registers in r_acc.bands), r_acc.dtype)


def _afresh(r_acc: Accumulator, s_a: Tile, s_b: Tile, bits: bool = False) -> Accumulator:
    """Adds each band's product to `r_acc` once it is finished, so one spare band serves all."""
    plan, dtype = _plan(r_acc, s_a, s_b, bits), r_acc.dtype
    a, b = address_field(s_a.address), address_field(s_b.address)
    bands: list[Any] = []
    fresh = (dtype.type(0).item(),) * len(r_acc.bands[0])
    for band, so_far in enumerate(r_acc.bands):
        wgmma_fence()
        for step in plan.steps[band :: len(r_acc.bands)]:
            fresh = wgmma(fresh, a + step.a, b + step.b, plan.shape, accumulate=step.k > 0)
        wgmma_commit()
        (fresh,) = warpgroup_wait(Accumulator((fresh,), dtype)).bands
        sums = tuple(x + y for x, y in zip(so_far, fresh, strict=True))
        bands += _pinned(Accumulator((sums,), dtype)).bands
    return Accumulator(tuple(bands), dtype)

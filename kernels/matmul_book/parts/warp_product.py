"""The product of two whole tiles by a block's warps, each on its own rectangle of C."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from matmul_book.layouts.dtypes import FLOAT64, INT32, accumulator_dtype
from matmul_book.layouts.hardware import LINE_BYTES, WARP
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_plan import (
    BAND,
    SLICE_REGISTERS,
    WarpGrid,
    WarpMma,
    displacement,
    warp_mma_for,
)
from matmul_book.parts.register_tiles import RegisterTile
from matmul_book.parts.tiles import Tile, Tiled
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.backend import target
from matmul_book.ptx.memory import load_shared_numbers
from matmul_book.ptx.mma import fma_run, ldmatrix, ldmatrix_four_transposed, mma_run, widen_run
from matmul_book.ptx.part import Part, part, require
from matmul_book.ptx.threads import thread_index

__tracebackhide__ = True

_SLICE_BYTES = 2 * CHUNK


class WarpAccumulator(RegisterTile):
    """This thread's share of a tile of C that is spread over a block's registers.

    `r_acc[j]` is its register j.
    """

    def __init__(self, warps: WarpGrid, registers: Any) -> None:
        self.warps, self.registers = warps, registers

    def __getitem__(self, register: int) -> Any:
        return self.registers[register]

    def band(self, down: int) -> Any:
        """Its registers for the 8 rows from row `down` of its warp's rectangle, left to right."""
        width = 2 * self.warps.bands[1]
        return self.registers[down // BAND * width :][:width]

    def position(self, register: int) -> tuple[int, int]:
        """The (row, column) in the tile of the element that this thread holds in a register."""
        return self.warps.position(thread_index(), register)

    def offsets(self) -> list[tuple[int, int]]:
        return [self.warps.position(0, i) for i in range(self.warps.registers)]

    def holding(self, values: Sequence[Any]) -> "WarpAccumulator":
        return WarpAccumulator(self.warps, tuple(values))

    def require_whole_rows(self) -> None:
        if self.warps.warp_n != self.warps.tile_n:
            raise ValueError(
                f"a row of {self.warps.tile_n} columns is spread over several warps, which share "
                f"no registers: make warp_n {self.warps.tile_n}, not {self.warps.warp_n}"
            )


class Slice(Part):
    """A lane's fragments of A and B for one k-block, and the instruction for them."""

    def __init__(self, mma: WarpMma, a: tuple[Any, ...], b: tuple[Any, ...]) -> None:
        self.mma, self.a, self.b = mma, a, b


@part
def zero_warp_accumulator(warps: WarpGrid, dtype: Any = np.float32) -> WarpAccumulator:
    """A tile of zeros, in the type that sums products of `dtype`."""
    zero = accumulator_dtype(np.dtype(dtype)).type(0)
    return WarpAccumulator(warps, (zero,) * warps.registers)


@part
def warp_mma(r_acc: WarpAccumulator, s_a: Tile, s_b: Tile) -> WarpAccumulator:
    """`r_acc + s_a @ s_b` on the tensor cores. Every thread of the block calls it."""
    for index in range(_slices(r_acc, s_a, s_b)):
        r_acc = multiply_slice(r_acc, load_slice(r_acc.warps, s_a, s_b, index))
    return r_acc


@part
def widening_mma(r_acc: WarpAccumulator, s_a: Tile, s_b: Tile) -> WarpAccumulator:
    """`warp_mma` of float32 tiles with every bit kept: the fragments and the sums are float64."""
    mma = warp_mma_for(FLOAT64, FLOAT64, target())
    for index in range(_slices(r_acc, s_a, s_b)):
        r_narrow = load_slice(r_acc.warps, s_a, s_b, index)
        a, b = (widen_run(len(words))(words) for words in (r_narrow.a, r_narrow.b))
        r_acc = multiply_slice(r_acc, Slice(mma, a, b))
    return r_acc


@part
def staggered_mma(
    r_acc: WarpAccumulator, r_held: Slice, s_a: Tile, s_b: Tile
) -> tuple[WarpAccumulator, Slice]:
    """`warp_mma`, one k-block behind: each is loaded while the one before it is multiplied.

    It starts with `r_held`, and returns these tiles' last k-block, loaded but not multiplied.
    """
    require(Slice, r_held=r_held)
    for index in range(_slices(r_acc, s_a, s_b)):
        r_loaded = load_slice(r_acc.warps, s_a, s_b, index)
        r_acc, r_held = multiply_slice(r_acc, r_held), r_loaded
    return r_acc, r_held


@part
def zero_slice(warps: WarpGrid, g_a: Tiled, g_b: Tiled) -> Slice:
    """A k-block that adds nothing, for `staggered_mma` to start with."""
    mma = warp_mma_for(g_a.layout.dtype, g_b.layout.dtype, target())
    zero = np.float64(0) if mma.a == FLOAT64 else 0
    rows, cols = warps.bands
    return Slice(mma, (zero,) * SLICE_REGISTERS * rows, (zero,) * SLICE_REGISTERS * cols)


@part
def load_slice(warps: WarpGrid, s_a: Tile, s_b: Tile, index: int) -> Slice:
    """This lane's fragments of k-block number `index` of each tile."""
    warp, lane = divmod(thread_index(), WARP)
    top, left = warps.corner(warp)
    a = _loader(s_a.layout, "a")(s_a, "a", top, warps.warp_m, lane, index)
    b = _loader(s_b.layout, "b")(s_b, "b", left, warps.warp_n, lane, index)
    return Slice(warp_mma_for(s_a.layout.dtype, s_b.layout.dtype, target()), a, b)


@part
def load_whole_slice(s_a: Tile, s_b: Tile, index: int) -> Slice:
    """The same, from all of A's rows and B's columns. Here, each warp may have its own `index`."""
    (rows, _), (_, cols), lane = s_a.layout.shape, s_b.layout.shape, thread_index() % WARP
    a = _loader(s_a.layout, "a")(s_a, "a", 0, rows, lane, 0, index)
    b = _loader(s_b.layout, "b")(s_b, "b", 0, cols, lane, 0, index)
    return Slice(warp_mma_for(s_a.layout.dtype, s_b.layout.dtype, target()), a, b)


@part
def multiply_slice(r_acc: WarpAccumulator, r_slice: Slice) -> WarpAccumulator:
    """Add a k-block's product: one `mma.sync` for each piece of the warp's rectangle."""
    run = mma_run(r_slice.mma, *r_acc.warps.bands)
    return WarpAccumulator(r_acc.warps, run(r_slice.a, r_slice.b, r_acc.registers))


def _slices(r_acc: WarpAccumulator, s_a: Tile, s_b: Tile, plain: bool = False) -> int:
    require(WarpAccumulator, r_acc=r_acc)
    require(Tile, s_a=s_a, s_b=s_b)
    # A float64 tile holds whole lines, each of which makes two k-blocks.
    unit = LINE_BYTES if s_a.layout.dtype == FLOAT64 and not plain else _SLICE_BYTES
    return _verified_slices(r_acc.warps, s_a.layout, s_b.layout, unit, plain)


@cache
def _verified_slices(warps: WarpGrid, a: TileLayout, b: TileLayout, unit: int, plain: bool) -> int:
    (m, k), (depth, n) = a.shape, b.shape
    if (m, n, k) != (warps.tile_m, warps.tile_n, depth):
        raise ValueError(
            f"tiles of {m}×{k} and {depth}×{n} do not make the accumulator's "
            f"{warps.tile_m}×{warps.tile_n}"
        )
    if not plain and a.dtype.itemsize == 1 and (a.order, b.order) != ("C", "F"):
        raise ValueError(f"ldmatrix transposes only 16-bit numbers: {a.dtype} must run along K")
    if k * a.dtype.itemsize % unit or any(side.bit_count() != 1 for side in (m, n, k)):
        raise ValueError(
            f"the tiles' sides must be powers of two, with {unit} bytes or more along K, "
            f"not {m}×{n}×{k}"
        )
    return k // 8 if a.dtype == FLOAT64 else k * a.dtype.itemsize // _SLICE_BYTES


def _place(role: str, outer: Any, k: Any) -> tuple[Any, Any]:
    return (outer, k) if role == "a" else (k, outer)


def _runs_along_k(layout: TileLayout, role: str) -> bool:
    return layout.order == ("C" if role == "a" else "F")


@cache
def _moves(
    layout: TileLayout, role: str, outers: Sequence[int], ks: Sequence[int]
) -> list[tuple[int, int]]:
    return [displacement(layout, *_place(role, outer, k)) for outer in outers for k in ks]


def _loader(layout: TileLayout, role: str) -> Callable[..., Any]:
    """It loads k-block `index`, known when compiling, after any `skipped`, which need not be."""
    if layout.dtype == FLOAT64:
        return _doubles
    transposes = layout.dtype.itemsize == 4 and not _runs_along_k(layout, role)
    return transposed_words if transposes else _matrices


def _matrices(
    tile: Tile, role: str, corner: int, side: int, lane: int, index: int, skipped: int = 0
) -> Any:
    """One `ldmatrix` loads two bands. Its matrices come in the order that `mma.sync` wants."""
    layout, depth = tile.layout, CHUNK // tile.layout.dtype.itemsize
    matrix, line = divmod(lane, 8)
    half, band = divmod(matrix, 2) if role == "a" else divmod(matrix, 2)[::-1]
    along_k = _runs_along_k(layout, role)
    outer, k = corner + BAND * band, depth * (half + 2 * skipped)
    first = layout.offset(*_place(role, *((outer + line, k) if along_k else (outer, k + line))))
    load = ldmatrix if along_k else ldmatrix_four_transposed
    registers: list[int] = []
    for flip, add in _moves(layout, role, range(0, side, 2 * BAND), (2 * depth * index,)):
        w, x, y, z = load(tile.address + (first ^ flip) + add)
        registers += (w, y, x, z) if role == "a" else (w, x, y, z)
    return tuple(registers)


def transposed_words(
    tile: Tile, role: str, corner: int, side: int, lane: int, index: int, skipped: int = 0
) -> Any:
    """What `ldmatrix` would give, if it could transpose 32-bit numbers: two for each band.

    Odd lanes load theirs the other way round, so that no two meet in a bank.
    """
    layout, odd, load = tile.layout, lane % 2, load_shared_numbers(INT32, 1)
    ks = lane % 4 + 4 * odd, lane % 4 + 4 - 4 * odd
    firsts = [layout.offset(*_place(role, corner + lane // 4, k + 8 * skipped)) for k in ks]
    words: list[Any] = []
    for flip, add in _moves(layout, role, range(0, side, BAND), (8 * index,)):
        (x,), (y,) = (load(tile.address + (first ^ flip) + add) for first in firsts)
        words += select(odd == 1, y, x), select(odd == 1, x, y)
    return tuple(words)


def _doubles(tile: Tile, role: str, corner: int, side: int, lane: int, index: int) -> Any:
    """Any order along K will do if A and B agree.

    Four neighbouring lanes start at 0, 3, 12 and 15. So they meet in no bank, whichever way the
    tile's lines run.
    """
    layout, my_k = tile.layout, 12 * (lane // 2 % 2) + 3 * (lane % 2)
    moves = _moves(layout, role, range(0, side, BAND), (16 * (index // 2),))
    ks = my_k ^ 4 * (index % 2), my_k ^ 4 * (index % 2) + 2
    firsts = (layout.offset(*_place(role, corner + lane // 4, k)) for k in ks)
    return _interleaved([_numbers(tile, first, moves, 1) for first in firsts])


def _interleaved(runs: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    return tuple(x for firsts in zip(*runs, strict=True) for x in firsts)


def _numbers(tile: Tile, first: int, moves: list[tuple[int, int]], count: int) -> tuple[Any, ...]:
    load = load_shared_numbers(tile.layout.dtype, count)
    return tuple(x for flip, add in moves for x in load(tile.address + (first ^ flip) + add))


@part
def warp_fma(r_acc: WarpAccumulator, s_a: Tile, s_b: Tile) -> WarpAccumulator:
    """`warp_mma` without the tensor cores: float32 or float64, with every bit kept."""
    _slices(r_acc, s_a, s_b, plain=True)
    warps, dtype, registers = r_acc.warps, s_a.layout.dtype, r_acc.registers
    depth, (row, col) = CHUNK // dtype.itemsize, r_acc.position(0)
    rows = range(0, warps.warp_m, BAND)
    cols = tuple(block + i for block in range(0, warps.warp_n, BAND) for i in (0, 1))
    for k in range(0, s_a.layout.shape[1], depth):
        a = _chunks(s_a, "a", row, rows, range(k, k + depth))
        b = _chunks(s_b, "b", col, cols, range(k, k + depth))
        registers = fma_run(dtype, len(rows), len(cols), depth)(a, b, registers)
    return WarpAccumulator(warps, registers)


def _chunks(tile: Tile, role: str, mine: int, outers: Sequence[int], ks: range) -> tuple[Any, ...]:
    """The numbers at `ks` of each of a thread's rows of A, or of its columns of B."""
    layout, first = tile.layout, tile.layout.offset(*_place(role, mine, 0))
    if _runs_along_k(layout, role):
        return _numbers(tile, first, _moves(layout, role, outers, ks[:1]), len(ks))
    width = 1 if role == "a" else 2  # a thread's columns come in pairs
    moves = (_moves(layout, role, outers[::width], (k,)) for k in ks)
    return _interleaved([_numbers(tile, first, some, width) for some in moves])

"""How a warp multiplies its part of a tile: with which instruction, from which registers.

All types follow one pattern. A and B are cut into *bands* of 8 rows (columns, for B), and lane // 4
picks one of the 8. Along K they are cut into k-blocks, of which a lane holds two registers a band.
C is cut into 8×8 blocks, of which a lane holds two neighbouring elements each.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from matmul_book.layouts.dtypes import (
    BFLOAT16,
    BYTES,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    PTX_NAMES,
    DType,
    accumulator_dtype,
)
from matmul_book.layouts.hardware import LINE_BYTES, SM_75, SM_80, SM_89, SM_90, WARP, Architecture
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout

BAND = 8
SLICE_REGISTERS = 2

# Each family's (m, k) and the first GPU to have it, best first. n is always 8.
_SHAPES = {
    (FLOAT16,): ((16, 16, SM_80), (16, 8, SM_75)),
    (BFLOAT16,): ((16, 16, SM_80),),
    (FLOAT32,): ((16, 8, SM_80),),
    (FLOAT64,): ((16, 8, SM_90), (8, 4, SM_80)),
    FLOAT8S: ((16, 32, SM_89),),
    BYTES: ((16, 32, SM_80), (8, 16, SM_75)),
}


@dataclass(frozen=True)
class WarpMma:
    """One form of `mma.sync`: (m×k) @ (k×8). float32 inputs are multiplied as tf32."""

    m: int
    k: int
    a: DType
    b: DType
    needs: Architecture

    def __str__(self) -> str:
        a, b = ("tf32" if x == FLOAT32 else PTX_NAMES[x] for x in (self.a, self.b))
        sums = PTX_NAMES[accumulator_dtype(self.a)]
        return f"mma.sync.aligned.m{self.m}n8k{self.k}.row.col.{sums}.{a}.{b}.{sums}"

    @property
    def depth(self) -> int:
        """How many of a k-block's registers it takes from each band."""
        return self.k * self.a.itemsize // (4 * max(4, self.a.itemsize))


@cache
def warp_mma_for(a: DType, b: DType, arch: Architecture) -> WarpMma:
    """The best form that `arch` has for these types; failing that, the oldest of any GPU's."""
    for family, shapes in _SHAPES.items():
        if a in family and b in family:
            m, k, needs = next((s for s in shapes if arch.includes(s[2])), shapes[-1])
            return WarpMma(m, k, a, b, needs)
    raise TypeError(f"mma.sync cannot multiply {a} by {b}")


@dataclass(frozen=True)
class WarpGrid:
    """A tile of C, shared out among a block's warps in rectangles of `warp_m` × `warp_n`."""

    tile_m: int
    tile_n: int
    warp_m: int
    warp_n: int

    @cached_property
    def warps(self) -> int:
        return (self.tile_m // self.warp_m) * (self.tile_n // self.warp_n)

    @cached_property
    def bands(self) -> tuple[int, int]:
        """How many bands of A and of B a warp needs."""
        return self.warp_m // BAND, self.warp_n // BAND

    @cached_property
    def registers(self) -> int:
        """Elements of C a thread."""
        return self.warp_m * self.warp_n // WARP

    def corner(self, warp: Any) -> tuple[Any, Any]:
        """Where in the tile a warp's rectangle begins."""
        row, col = divmod(warp, self.tile_n // self.warp_n)
        return row * self.warp_m, col * self.warp_n

    def position(self, thread: Any, register: Any) -> tuple[Any, Any]:
        """The (row, column) in the tile of one register of one of the block's threads."""
        warp, lane = divmod(thread, WARP)
        (top, left), (band, block) = self.corner(warp), divmod(register // 2, self.bands[1])
        return top + BAND * band + lane // 4, left + BAND * block + 2 * (lane % 4) + register % 2


@cache
def displacement(layout: TileLayout, row: int, col: int) -> tuple[int, int]:
    """`(flip, add)`, with `layout.offset(r + row, c + col) == (layout.offset(r, c) ^ flip) + add`.

    That holds when r shares no bit with `row`, nor c with `col`. A thread then swizzles only its
    first address, and reaches all the others from the few that `flip` makes of it.
    """
    offset = layout.offset(row, col)
    return offset % LINE_BYTES, offset - offset % LINE_BYTES


@cache
def copy_passes(layout: TileLayout, threads: int, piece: int = CHUNK) -> tuple[int, range]:
    """How a block shares out a tile's chunks: how many a line has, and each pass's first line.

    In each pass, thread t takes chunk `t % width` of the line `t // width` further on. With pieces
    smaller than a chunk, the width is a warp at most, and a line may take several passes.
    """
    length, lines = layout.along_across(*layout.shape)
    width = length * layout.dtype.itemsize // piece
    width = width if piece == CHUNK else min(width, WARP)
    powers = all(n.bit_count() == 1 for n in (width, lines, threads))
    if not powers or not width <= threads <= width * lines:
        raise ValueError(
            f"{threads} threads cannot share out {lines} lines of {width} chunks: all three must "
            "be powers of two, with threads enough for one line and chunks enough for every thread"
        )
    return width, range(0, lines, threads // width)

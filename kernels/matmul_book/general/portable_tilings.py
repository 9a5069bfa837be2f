"""The portable kernel's settings: how each card multiplies each type, and in which tiles."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from matmul_book.layouts.dtypes import FLOAT8S, FLOAT32, FLOAT64, DType
from matmul_book.layouts.hardware import LINE_BYTES, SM_75, SM_80, Architecture
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.warp_plan import WarpGrid, warp_mma_for
from matmul_book.parts import GroupedCopyTiling

# A tile's sides and a warp's, for results that would leave a larger tile mostly empty.
_SKINNY = (32, 128, 32, 32), (32, 32, 16, 16), (16, 64, 16, 16), (64, 16, 16, 16), (16, 16, 16, 16)
# The same, with steps of one k-block, for a very short K.
_SHALLOW = (64, 128, 32, 64), (64, 64, 32, 32), (16, 16, 16, 16), (16, 64, 16, 64), (64, 16, 64, 16)
# The same, and then the stages, for a `StreamingTiling`.
_STREAMING = [
    (128, 64, 64, 32, 4),
    *((64, cols, 32, cols // 2, 6) for cols in (64, 32)),
    (32, 64, 16, 32, 8),
    *((rows, cols, 16, 16, 8) for rows, cols in ((32, 32), (16, 32), (32, 16))),
]
_K_BLOCK_BYTES = 32
# Such a step may ask for only a quarter of each cache line, which DRAM serves slowly.
_MOST_SHALLOW_STEPS = 32


@dataclass(frozen=True)
class TypedTiling(GroupedCopyTiling):
    """P3's parameters, for elements of any size."""

    element_bytes: int = 2

    @property
    def itemsize(self) -> int:
        return self.element_bytes

    @property
    def k_blocks(self) -> int:
        """In a step."""
        return self.tile_k * self.itemsize // _K_BLOCK_BYTES

    @property
    def is_shallow(self) -> bool:
        return self.k_blocks == 1

    @property
    def is_brief(self) -> bool:
        """Whether a block is one warp, with shallow steps."""
        return self.is_shallow and self.warps.warps == 1

    @property
    def is_sliced(self) -> bool:
        """Whether it uses sliced-K. A warp's rectangle is then only its share of the epilogue."""
        return False

    @cached_property
    def summing(self) -> WarpGrid:
        """What each warp has sums for, in the loop."""
        whole = WarpGrid(self.tile_m, self.tile_n, self.tile_m, self.tile_n)
        return whole if self.is_sliced else self.warps

    def is_for(self, m: int, n: int, k: int) -> bool:
        """Shallow steps need a short K. Where a brief tile's side is 16, the result's must fit."""
        if self.is_shallow and self.steps(k) > _MOST_SHALLOW_STEPS:
            return False
        sides = (self.tile_m, m), (self.tile_n, n)
        return not self.is_brief or all(tile > 16 or side <= 16 for tile, side in sides)

    def suits(self, pieces: tuple[int, ...]) -> bool:
        """16-bit pieces wait in a register each, for which large, deep tiles have no room."""
        return 2 not in pieces or self.warps.registers <= 32 or self.is_shallow


@dataclass(frozen=True)
class StreamingTiling(TypedTiling):
    """The same, for a thin product on a card whose launches do not overlap.

    There, a split of K costs a whole launch. A long ring keeps DRAM as busy with fewer blocks.
    """

    @property
    def is_sliced(self) -> bool:
        """In a larger tile, adding up the warps' sums takes as long as slicing saves."""
        return self.tile_m * self.tile_n <= 64 * 32

    def suits(self, pieces: tuple[int, ...]) -> bool:
        return min(pieces) == CHUNK


@dataclass(frozen=True)
class PlainTiling(TypedTiling):
    """The same, for a product that the tensor cores take no part in."""


@dataclass(frozen=True)
class WideningTiling(TypedTiling):
    """The same, for float32 that is multiplied as float64: quicker on a Hopper, and more exact."""


def needs(dtype: DType, tf32: bool) -> Architecture:
    """The first architecture on which this kernel takes `dtype`."""
    return SM_75 if _is_plain(dtype, tf32, SM_75) else warp_mma_for(dtype, dtype, SM_75).needs


def _is_plain(dtype: DType, tf32: bool, arch: Architecture) -> bool:
    return (dtype == FLOAT32 and not tf32) or (dtype == FLOAT64 and not arch.includes(SM_80))


def tilings(dtype: DType, tf32: bool, arch: Architecture) -> tuple[TypedTiling, ...]:
    """Those that fit the card, largest first."""
    if not _is_plain(dtype, tf32, arch):
        return _tilings(TypedTiling, dtype, arch)
    return _tilings(WideningTiling if arch.has_fast_float64 else PlainTiling, dtype, arch)


@cache
def _tilings(kind: type[TypedTiling], dtype: DType, arch: Architecture) -> tuple[TypedTiling, ...]:
    plain, size = kind is PlainTiling, dtype.itemsize

    def tiling(sides: tuple[int, ...], stages: int, line: int = LINE_BYTES) -> TypedTiling:
        tile_m, tile_n, warp_m, warp_n = sides
        cfg = kind(tile_m, tile_n, line // size, warp_m, warp_n, stages, element_bytes=size)
        if min(tile_m, tile_n) >= 64:
            return cfg.shrunk_for(arch)
        return cfg if arch.includes(SM_80) else replace(cfg, stages=2)

    small = tiling((64, 64, 32, 32), 3), *(tiling(sides, 4) for sides in _SKINNY)
    if size in (2, 4) and arch.includes(SM_80):
        small = *(tiling(sides, 4, _K_BLOCK_BYTES) for sides in _SHALLOW), *small
    if dtype == FLOAT64 and not plain:  # its products are slow, so half-empty tiles cost more
        small = small[0], tiling((32, 64, 32, 16), 4), tiling((64, 32, 16, 32), 3), *small[1:]
    if dtype == FLOAT64 or kind is WideningTiling:  # plain float64 has too few units for big tiles
        return small if plain else (tiling((64, 128, 32, 64), 4), *small)
    if plain:  # with short steps, the loop is short, and more blocks fit
        return tiling((128, 128, 64, 32), 3), tiling((64, 128, 64, 32), 4, LINE_BYTES // 2), *small
    if arch.includes(SM_80) and not arch.has_wgmma:
        step = LINE_BYTES // size
        long = (StreamingTiling(*x[:2], step, *x[2:], element_bytes=size) for x in _STREAMING)
        small = *long, *small
    if dtype in FLOAT8S:  # promoting their sums takes registers too
        return tiling((128, 128, 64, 32), 3), *small
    large = tiling((128, 256, 64, 64), 3), tiling((128, 128, 64, 64), 4, LINE_BYTES // 2)
    return *large, tiling((64, 128, 32, 64), 4), *small

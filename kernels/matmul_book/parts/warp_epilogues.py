"""The portable kernels' epilogues: the ways to get a `WarpAccumulator` into C."""

from functools import cache
from itertools import product
from typing import Any, NamedTuple

from matmul_book.layouts.batches import stacked
from matmul_book.layouts.dtypes import HALVES, DType
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.strides import GlobalArray, Strided, tma_can_write, widest_piece
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_plan import BAND, WarpGrid, displacement
from matmul_book.parts.batches import Batched, Patch
from matmul_book.parts.epilogues import require_16_bits
from matmul_book.parts.fusion import Fusion
from matmul_book.parts.tiles import Tiles
from matmul_book.parts.warp_product import WarpAccumulator
from matmul_book.parts.warp_tiling import STAGED_ROWS
from matmul_book.ptx.arithmetic import pack, widen
from matmul_book.ptx.global_memory import store_element, store_global_words
from matmul_book.ptx.memory import (
    load_shared_chunk,
    load_shared_numbers,
    store,
    store_global,
    store_shared,
    sync_warp,
)
from matmul_book.ptx.part import part
from matmul_book.ptx.threads import thread_index

MOST_IN_A_PATCH = 32  # of a thread's sums: with more, their terms would spill


class Unaligned(Batched):
    """A result whose rows are not whole, aligned chunks, and so are written a number at a time."""


class InPairs(Unaligned):
    """The same, for 16-bit numbers in rows that are whole, aligned words."""


def as_result(out: Strided) -> Batched:
    """A row-major array of any pitch, as `finish_and_store` takes it."""
    stack = stacked(out)[0]
    in_pairs = out.dtype in HALVES and widest_piece(stack) > 2 and out.shape[-1] % 2 == 0
    return (Batched if tma_can_write(stack) else InPairs if in_pairs else Unaligned).of(out)


@part
def store_pairs(g_c: GlobalArray, row: int, col: int, r_acc: WarpAccumulator) -> None:
    """Each thread writes its own elements of the tile at `g_c[row, col]`, two at a time.

    `g_c` is a row-major float16 or bfloat16 array with an even number of columns.
    """
    require_16_bits(dtype := g_c.dtype)
    my_row, my_col = r_acc.position(0)
    height, width = g_c.shape
    for i in range(0, r_acc.warps.registers, 2):
        down, right = r_acc.warps.position(0, i)
        r, c = row + my_row + down, col + my_col + right
        word = pack(r_acc.registers[i], r_acc.registers[i + 1], dtype)
        if (r < height) & (c < width):
            store_global(g_c.address_of(r, c), word)


@part
def store_chunks(
    g_c: GlobalArray, row: int, col: int, r_acc: WarpAccumulator, s_spare: Tiles
) -> None:
    """Each warp puts its rows in order in shared memory, and writes them 16 bytes a lane.

    It borrows `s_spare`, with which all must have finished. C's rows are whole chunks of 16 bytes.
    """
    for start in range(0, r_acc.warps.warp_m, STAGED_ROWS):
        bands = [r_acc.band(down) for down in range(start, start + STAGED_ROWS, BAND)]
        store_rows(g_c, (), row, col, r_acc.warps, start, bands, s_spare)


@part
def store_rows(
    g_c: GlobalArray,
    layer: tuple[int, ...],
    row: int,
    col: int,
    warps: WarpGrid,
    start: int,
    bands: Any,
    s_spare: Tiles,
) -> None:
    """One round of `store_chunks`: the bands from row `start` of each warp's rectangle."""
    require_16_bits(dtype := g_c.dtype)
    layout, most = _staging(warps.warp_n, dtype), CHUNK // dtype.itemsize
    warp, lane = divmod(thread_index(), WARP)
    s_mine, (top, left) = s_spare.address + warp * layout.nbytes, warps.corner(warp)

    first = layout.offset(*warps.position(lane, 0))
    for (i, band), block in product(enumerate(bands), range(warps.bands[1])):
        flip, add = displacement(layout, BAND * i, BAND * block)
        word = pack(band[2 * block], band[2 * block + 1], dtype)
        store_shared(s_mine + (first ^ flip) + add, word)
    sync_warp()  # the rows are whole

    my_line, my_chunk = divmod(lane, warps.warp_n // most)
    first, c = layout.offset(my_line, most * my_chunk), col + left + most * my_chunk
    for down in range(0, STAGED_ROWS, WARP * most // warps.warp_n):
        flip, add = displacement(layout, down, 0)
        words = load_shared_chunk(s_mine + (first ^ flip) + add)
        r = row + top + start + down + my_line
        if (r < g_c.shape[-2]) & (c < g_c.shape[-1]):
            store_global_words(g_c.address_of(*layer, r, c), words)
    sync_warp()  # every lane has read them


@cache
def _staging(cols: int, dtype: DType, rows: int = STAGED_ROWS) -> TileLayout:
    return TileLayout.of((rows, cols), dtype)


@part
def finish_and_store(
    g_out: Batched,
    batch_index: int,
    row: int,
    col: int,
    r_acc: WarpAccumulator,
    fusion: Fusion,
    s_spare: Tiles,
) -> None:
    """Apply `fusion` to the tile at (row, col) of one product, and write it, a patch at a time.

    Results of 16 bits go through `s_spare`. Of wider ones, four lanes' pairs fill a sector anyway.
    """
    warps, array, layer = r_acc.warps, g_out.matrices, g_out.layers.of(batch_index)
    is_staged = array.dtype in HALVES and not isinstance(g_out, Unaligned)
    # No load of c can pass a store, which might change it. So where registers allow, a patch is
    # all that the warp has. Otherwise it is as few rows, or columns, as can be stored.
    height, width = warps.warp_m, warps.warp_n
    if warps.registers > MOST_IN_A_PATCH:
        by_rows = STAGED_ROWS if is_staged else BAND if isinstance(g_out, Unaligned) else 0
        height, width = (by_rows, width) if by_rows else (height, BAND)
    downs, rights = range(0, height, BAND), range(0, width, BAND)
    for top, left in product(range(0, warps.warp_m, height), range(0, warps.warp_n, width)):
        sums: Patch = [r_acc.band(top + x)[left // 4 : (left + width) // 4] for x in downs]
        places = _Places(*r_acc.position(0), downs, rights, 2)
        if isinstance(g_out, Unaligned):
            each = 2 if isinstance(g_out, InPairs) else 1
            places, sums = _side_by_side(warps, sums, each, fusion.dtype, s_spare)
        places = places._replace(row=row + top + places.row, col=col + left + places.col)
        values = fusion.apply(batch_index, *places.indices(), sums)
        if is_staged:
            for down in range(0, height, STAGED_ROWS):
                some = values[down // BAND : (down + STAGED_ROWS) // BAND]
                store_rows(array, (layer,), row, col, warps, top + down, some, s_spare)
        else:
            _store_numbers(array, layer, places, values)


class _Places(NamedTuple):
    """A lane's elements: `each` in a row, at all these `downs` and `rights` from (row, col)."""

    row: int
    col: int
    downs: range
    rights: range
    each: int

    def indices(self) -> tuple[list[int], list[int]]:
        cols = [self.col + x + i for x in self.rights for i in range(self.each)]
        return [self.row + x for x in self.downs], cols


@part
def _side_by_side(
    warps: WarpGrid, bands: Any, each: int, dtype: DType, s_spare: Tiles
) -> tuple[_Places, Patch]:
    """The sums go through shared memory, so that neighbouring lanes have neighbouring ones."""
    layout, (warp, lane) = _staging(warps.warp_n, dtype, BAND), divmod(thread_index(), WARP)
    s_mine, (top, left) = s_spare.address + warp * layout.nbytes, warps.corner(warp)
    width, load = min(warps.warp_n // each, WARP), load_shared_numbers(dtype, each)
    step, rights = WARP // width, range(0, warps.warp_n, width * each)
    my_row, my_col = lane // width, lane % width * each
    written, read = layout.offset(*warps.position(lane, 0)), layout.offset(my_row, my_col)

    def place(first: int, down: int, right: int) -> int:
        flip, add = displacement(layout, down, right)
        return s_mine + (first ^ flip) + add

    sums = []
    for band in bands:
        for block in range(warps.bands[1]):
            pair = band[2 * block], band[2 * block + 1]
            store("shared", dtype, 2)(place(written, 0, BAND * block), pair)
        sync_warp()  # the rows are whole
        for down in range(0, BAND, step):
            sums += [[x for right in rights for x in load(place(read, down, right))]]
        sync_warp()  # every lane has read them
    downs = range(0, BAND * len(bands), step)
    return _Places(top + my_row, left + my_col, downs, rights, each), sums


@part
def _store_numbers(g_c: GlobalArray, layer: int, places: _Places, values: Patch) -> None:
    row, col, downs, rights, each = places
    # In 64 bits, each pointer comes by adding to the last. A product would need a branch round it.
    wide_row, wide_col, room = widen(row), widen(col), g_c.shape[1] - row
    for (down, line), (i, right) in product(zip(downs, values, strict=True), enumerate(rights)):
        address = g_c.address_of(layer, wide_row + down, wide_col + right)
        if (down < room) & (col + right < g_c.shape[2]):
            if each == 1:
                store_element(address, line[i], g_c.dtype)
            elif g_c.dtype in HALVES:
                store_global(address, pack(line[2 * i], line[2 * i + 1], g_c.dtype))
            else:
                store("global", g_c.dtype, 2)(address, (line[2 * i], line[2 * i + 1]))

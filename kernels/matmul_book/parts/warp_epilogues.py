"""The portable kernels' epilogues: the ways to get a `WarpAccumulator` into C."""

from functools import cache
from itertools import product
from typing import Any

from matmul_book.layouts.dtypes import HALVES, DType
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.strides import GlobalArray
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_plan import BAND, WarpGrid, displacement
from matmul_book.parts.batches import Batched
from matmul_book.parts.epilogues import require_16_bits
from matmul_book.parts.fusion import Fusion
from matmul_book.parts.tiles import Tiles
from matmul_book.parts.warp_product import WarpAccumulator
from matmul_book.parts.warp_tiling import STAGED_ROWS
from matmul_book.ptx.arithmetic import pack
from matmul_book.ptx.global_memory import store_element, store_global_words
from matmul_book.ptx.memory import load_shared_chunk, store, store_global, store_shared, sync_warp
from matmul_book.ptx.part import part
from matmul_book.ptx.threads import thread_index


class Unaligned(Batched):
    """A result whose rows are not whole, aligned chunks, and so are written a number at a time."""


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
def _staging(cols: int, dtype: DType) -> TileLayout:
    return TileLayout.of((STAGED_ROWS, cols), dtype)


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
    (my_row, my_col), downs = r_acc.position(0), range(0, warps.warp_m, BAND)
    rows, bands = [row + my_row + down for down in downs], [r_acc.band(down) for down in downs]
    cols = [col + my_col + warps.position(0, i)[1] for i in range(len(bands[0]))]
    in_chunks = not isinstance(g_out, Unaligned)
    if in_chunks and array.dtype in HALVES:
        for start in range(0, warps.warp_m, STAGED_ROWS):
            some = slice(start // BAND, (start + STAGED_ROWS) // BAND)
            values = fusion.apply(batch_index, rows[some], cols, bands[some])
            store_rows(array, (layer,), row, col, warps, start, values, s_spare)
    else:
        for i in range(0, len(cols), 2):
            pairs = fusion.apply(batch_index, rows, cols[i : i + 2], [x[i : i + 2] for x in bands])
            for r, pair in zip(rows, pairs, strict=True):
                if not in_chunks:
                    for c, x in zip(cols[i : i + 2], pair, strict=True):
                        if (r < array.shape[1]) & (c < array.shape[2]):
                            store_element(array.address_of(layer, r, c), x, array.dtype)
                elif (r < array.shape[1]) & (cols[i] < array.shape[2]):
                    store("global", array.dtype, 2)(array.address_of(layer, r, cols[i]), pair)

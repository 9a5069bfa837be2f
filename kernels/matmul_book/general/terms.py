"""What the tuned kernel's epilogue reads besides the sums: the scales, the bias and c.

A consumer's few warps cannot hide a load's delay behind one another. So all of these are asked for
before the mainloop, and a warp reads them in as few loads as it can.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

from matmul_book.general.scheduler import WorkTile
from matmul_book.general.tuning import KernelConfig
from matmul_book.layouts.batches import stacked
from matmul_book.layouts.dtypes import FLOAT32, HALVES, INT32
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import SECTOR_BYTES, WARP, WARPGROUP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.strides import Strided, tma_can_write
from matmul_book.parts.batches import Batched, Patch, clamped
from matmul_book.parts.fusion import Fusion, Scales
from matmul_book.parts.warpgroups import thread_in_warpgroup
from matmul_book.ptx.global_memory import load_element, prefetch_to_l2
from matmul_book.ptx.packed import unpack
from matmul_book.ptx.part import Part, part
from matmul_book.ptx.threads import read_lane

_SPAN = 2 * WARP  # columns that fill two registers of each lane
_SECTORS = 4  # that neighbouring threads ask for: a cache line


class StripScales(Part):
    """One warpgroup's scales for its strip of a tile. A side that has none is None.

    They are loaded before the mainloop, so that the epilogue need not wait. A thread's sums lie in
    a quarter of the tile's columns, and it has no registers for so many scales. So a warp holds
    each column's scale just once, and hands them round by shuffles at the end.

    `rows` has this thread's two rows of each band. In `cols`, lane i has columns 2i and 2i + 1 of
    every 64; or there is one number, which serves all the columns.
    """

    def __init__(self, rows: tuple[Any, ...] | None, cols: tuple[Any, ...] | None) -> None:
        self.rows, self.cols = rows, cols

    def of_rows(self, down: int) -> tuple[Any, ...] | None:
        """For this thread's rows of the band that starts at row `down`."""
        first = 2 * (down // WGMMA_M)
        return None if self.rows is None else self.rows[first : first + 2]

    def of_cols(self, right: int, width: int) -> tuple[Any, ...] | None:
        """For this thread's columns of a slice. All of a warp's lanes call it together."""
        if self.cols is None:
            return None
        if len(self.cols) == 1:
            return self.cols * (width // 4)
        return _handed_round(self.cols, right, width)


def _handed_round(held: Sequence[Any], right: int, width: int) -> tuple[Any, ...]:
    """This thread's columns of a slice. Lane i has `held` columns 2i and 2i + 1 of every 64."""
    my_pair = thread_in_warpgroup() % 4
    return tuple(
        read_lane(held[col // _SPAN * 2 + i], col % _SPAN // 2 + my_pair)
        for col in range(right, right + width, 8)
        for i in range(2)
    )


@part
def load_strip_scales(
    scales: Scales, batch_index: int, top: int, left: int, cfg: KernelConfig
) -> StripScales:
    thread = thread_in_warpgroup()
    my_row, my_col = top + accumulator_position(thread, 0)[0], left + thread % WARP * 2
    rows = [my_row + down + i for down in range(0, cfg.strip, WGMMA_M) for i in (0, 8)]
    cols = [my_col + right + i for right in range(0, cfg.widest, _SPAN) for i in (0, 1)]
    if scales.b is not None and scales.b.matrices.broadcast_sides[1]:
        cols = cols[:1]
    return StripScales(scales.of_rows(batch_index, rows), scales.of_cols(batch_index, cols))


@part
def bias_of_cols(fusion: Fusion, tile: WorkTile, right: int, width: int) -> Patch | None:
    """A slice's bias, if every row has the same: a warp then reads each number only once."""
    bias = fusion.bias
    if bias is None or fusion.dtype != FLOAT32 or bias.matrices.broadcast_sides != (True, False):
        return None
    mine = tile.col + right + thread_in_warpgroup() % WARP * 2
    (held,) = bias.read(tile.batch_index, [0], [mine, mine + 1])
    return [_handed_round(held, 0, width)] * 2


class InWords(Batched):
    """A c of 16-bit numbers, whose rows are whole, aligned words."""


def as_c(c: Strided) -> Batched:
    return (InWords if c.dtype in HALVES and tma_can_write(stacked(c)[0]) else Batched).of(c)


class StripOfC(Part):
    """A thread's share of c, as it was loaded: for each of its rows, a word for every 8 columns.

    In the epilogue, these loads would queue behind the stores. So they too precede the mainloop.
    """

    def __init__(self, c: Batched, tile: WorkTile, top: int, cfg: KernelConfig) -> None:
        array, layer = c.matrices, c.layers.of(tile.batch_index)
        my_row, my_col = accumulator_position(thread_in_warpgroup(), 0)
        rows = [top + my_row + down + i for down in range(0, cfg.strip, WGMMA_M) for i in (0, 8)]
        # Past the tile's edge, another block may be writing. There the last word stands in.
        end = min(tile.col + tile.width, array.shape[2])
        cols = clamped([tile.col + my_col + x for x in range(0, cfg.widest, 8)], end - 1)
        self.dtype, self.words = (
            array.dtype,
            tuple(
                tuple(
                    load_element(array.address_of(layer, r, x), INT32, used & too)
                    for x, too in cols
                )
                for r, used in clamped(rows, array.shape[1])
            ),
        )

    def of_slice(self, down: int, right: int, width: int) -> Patch:
        first, some = 2 * (down // WGMMA_M), slice(right // 8, (right + width) // 8)
        rows = self.words[first : first + 2]
        return [[x for word in row[some] for x in unpack(word, self.dtype)] for row in rows]


class Terms(Part):
    """What a warpgroup has loaded before the mainloop. `c` is None if it is to be read after."""

    def __init__(self, scales: StripScales, c: StripOfC | None) -> None:
        self.scales, self.c = scales, c


@part
def prefetch_c(c: Batched, tile: WorkTile, top: int, cfg: KernelConfig) -> None:
    """A warpgroup asks L2 for each sector of its strip, if c's lines run as the result's do."""
    turn, sector = -1 if cfg.swap else 1, SECTOR_BYTES // c.matrices.dtype.itemsize
    (lines, length), layer = (cfg.strip, cfg.widest)[::turn], c.layers.of(tile.batch_index)
    my_line, my_sector = divmod(thread_in_warpgroup(), _SECTORS)
    firsts = range(0, lines, WARPGROUP // _SECTORS), range(0, length, _SECTORS * sector)
    for line, along in product(*firsts):
        down, right = (line + my_line, along + my_sector * sector)[::turn]
        row, col = top + down, tile.col + min(right, tile.width - 1)
        _, height, width = c.matrices.shape
        prefetch_to_l2(c.matrices.address_of(layer, min(row, height - 1), min(col, width - 1)))

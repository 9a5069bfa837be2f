"""The tuned kernel's scales: loaded before a tile's mainloop, so the epilogue need not wait.

A thread's sums lie in a quarter of the tile's columns, and it has no registers for so many scales.
So a warp holds each column's scale just once, and hands them round by shuffles at the end.
"""

from typing import Any

from matmul_book.general.tuning import KernelConfig
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.parts.fusion import Scales
from matmul_book.parts.warpgroups import thread_in_warpgroup
from matmul_book.ptx.part import Part, part
from matmul_book.ptx.threads import read_lane

_SPAN = 2 * WARP  # columns whose scales fill two registers of each lane


class StripScales(Part):
    """One warpgroup's scales for its strip of a tile. A side that has none is None.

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
        my_pair = thread_in_warpgroup() % 4
        return tuple(
            read_lane(self.cols[col // _SPAN * 2 + i], col % _SPAN // 2 + my_pair)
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

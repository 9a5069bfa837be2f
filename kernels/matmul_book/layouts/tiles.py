"""How a tile of a matrix is laid out in shared memory."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.swizzle import CHUNK, SWIZZLES, swizzled


@dataclass(frozen=True)
class TileLayout:
    """A tile is a row of *panels*, and a panel is a stack of *lines*.

    A line is a run of elements that are neighbours in global memory: part of a row when `order`
    is "C", part of a column when it is "F". A line is as long as the swizzle, so a tile that is
    wider than that is cut into several panels, stored one after another.
    """

    shape: tuple[int, int]
    dtype: DType
    order: str
    swizzle: int
    line_bytes: int
    panel_bytes: int

    @classmethod
    def of(
        cls, shape: tuple[int, int], dtype: Any, order: str = "C", swizzle: int | None = None
    ) -> "TileLayout":
        """With no `swizzle` given, the widest that fits. `swizzle=0` keeps lines whole."""
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise TypeError(f"a tile's shape is (rows, columns), not {shape!r}")
        rows, cols = (whole_number("a tile's side", side) for side in shape)
        if order not in ("C", "F"):
            raise ValueError(f"order must be 'C' (row-major) or 'F' (column-major), not {order!r}")
        if swizzle is not None and swizzle not in SWIZZLES:
            raise ValueError(f"swizzle must be 128, 64, 32 or 0 bytes, not {swizzle!r}")
        dtype = np.dtype(dtype)
        lines, length = (rows, cols) if order == "C" else (cols, rows)
        width = length * dtype.itemsize
        if width % (swizzle or CHUNK):
            raise ValueError(
                f"a tile's {'rows' if order == 'C' else 'columns'} must be a multiple of "
                f"{swizzle or CHUNK} bytes long, and {length} {dtype} elements are {width} bytes"
            )
        if swizzle is None:
            swizzle = next((s for s in SWIZZLES if s and width % s == 0), 0)
            line_bytes = swizzle or CHUNK
        else:
            line_bytes = swizzle or width
        if width > line_bytes and lines % 8:
            raise ValueError(f"a tile of several panels needs a multiple of 8 lines, not {lines}")
        return cls((rows, cols), dtype, order, swizzle, line_bytes, lines * line_bytes)

    def along_across(self, row: Any, col: Any) -> tuple[Any, Any]:
        """(row, col) as (position along a line, which line): the order in which TMA counts."""
        return (col, row) if self.order == "C" else (row, col)

    @cached_property
    def box(self) -> tuple[int, int]:
        """One panel, which is what one TMA instruction moves: (elements in a line, lines)."""
        return self.line_bytes // self.dtype.itemsize, self.along_across(*self.shape)[1]

    @cached_property
    def panels(self) -> int:
        """How many there are. Each starts `panel_bytes` after the one before."""
        return int(self.along_across(*self.shape)[0] // self.box[0])

    @cached_property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def unswizzled_offset(self, row: Any, col: Any) -> Any:
        along, across = self.along_across(row, col)
        panel, inside = divmod(along * self.dtype.itemsize, self.line_bytes)
        return panel * self.panel_bytes + across * self.line_bytes + inside

    def offset(self, row: Any, col: Any) -> Any:
        """The byte at which element (row, col) is stored, from the start of the tile."""
        return swizzled(self.unswizzled_offset(row, col), self.swizzle)


@cache
def strip_of(layout: TileLayout, size: int, axis: int = 0) -> tuple[TileLayout, int]:
    """The layout of `size` rows (axis 0) or columns of a tile, and the bytes to the next such."""
    noun, whole = ("rows", "columns")[axis], layout.shape[axis]
    cuts_lines = layout.along_across(0, 1)[0] == axis
    unit = layout.box[0] if cuts_lines else 8
    if size < 1 or whole % size or size % unit:
        advice = ". A narrower swizzle allows narrower ones" if cuts_lines and unit > size else ""
        raise ValueError(
            f"cannot cut a tile of {whole} {noun} into strips of {size}: "
            f"a strip must divide the tile and be a multiple of {unit} {noun}{advice}"
        )
    if axis == 0:
        return replace(layout, shape=(size, layout.shape[1])), layout.unswizzled_offset(size, 0)
    return replace(layout, shape=(layout.shape[0], size)), layout.unswizzled_offset(0, size)

"""Tiles in shared memory."""

from typing import Protocol

from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.swizzle import alignment
from matmul_book.layouts.tiles import TileLayout, strip_of
from matmul_book.ptx.memory import allocate_shared, load_shared_half, require_piece
from matmul_book.ptx.part import Part, part

__tracebackhide__ = True


class Tile(Part):
    """A tile in shared memory. It has an `address` there, and a `layout`."""

    def __init__(self, address: int, layout: TileLayout) -> None:
        self.address = address
        self.layout = layout

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def strip(self, index: int, rows: int) -> "Tile":
        """Strip number `index`, when the tile is cut into strips of `rows` rows. No copy."""
        return self._cut(index, rows, axis=0)

    def columns(self, index: int, cols: int) -> "Tile":
        """The same for strips of `cols` columns. In a row-major tile, each is whole panels."""
        return self._cut(index, cols, axis=1)

    def _cut(self, index: int, size: int, axis: int) -> "Tile":
        layout, stride = strip_of(self.layout, size, axis)
        require_piece(index, self.layout.shape[axis] // size, "such strips", self.address)
        return Tile(self.address + index * stride, layout)

    def address_of(self, row: int, col: int) -> int:
        """Where an element is, swizzle and all."""
        return self.address + self.layout.offset(row, col)

    def read(self, row: int, col: int) -> float:
        """One element of a float16 or bfloat16 tile, as a float32."""
        if self.layout.dtype.itemsize != 2:
            raise TypeError(f"Tile.read takes float16 or bfloat16 tiles, not {self.layout.dtype}")
        return load_shared_half(self.address_of(row, col), self.layout.dtype)


class Tiles(Part):
    """Several tiles of one layout, side by side: `tiles[i]` is a `Tile`."""

    def __init__(self, address: int, layout: TileLayout, count: int) -> None:
        self.address, self.layout, self.count = address, layout, count

    def __getitem__(self, index: int) -> Tile:
        require_piece(index, self.count, "tiles", self.address)
        return Tile(self.address + index * _footprint(self.layout), self.layout)


class Tiled(Protocol):
    """A `TensorMap` or a `TiledMatrix`."""

    layout: TileLayout


def _footprint(layout: TileLayout) -> int:
    return round_up(layout.nbytes, alignment(layout.swizzle))


@part
def shared_tiles(tensor_map: Tiled, count: int) -> Tiles:
    """Set aside shared memory for `count` of a tensor map's tiles."""
    layout = tensor_map.layout
    address = allocate_shared(_footprint(layout), count, alignment(layout.swizzle), layout.dtype)
    return Tiles(address, layout, count)


@part
def shared_tile(tensor_map: Tiled) -> Tile:
    """Set aside shared memory for one of a tensor map's tiles."""
    return shared_tiles(tensor_map, 1)[0]

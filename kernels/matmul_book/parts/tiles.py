"""Tiles in shared memory, and the TMA copies that fill and drain them."""

from typing import Any

from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.strides import nearest_order, tma_order
from matmul_book.layouts.swizzle import alignment
from matmul_book.layouts.tiles import TileLayout, strip_of
from matmul_book.parts.barriers import Barrier
from matmul_book.ptx.memory import allocate_shared, load_shared_half, require_piece
from matmul_book.ptx.part import Part, part, require
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.ptx.tma import load_box, store_box

__tracebackhide__ = True


class TensorMap(Part):
    """A matrix in global memory, described to TMA. Make it on the host and pass it to a kernel.

    Args:
        matrix: A 2-D NumPy array, row-major or column-major.
        tile: The (rows, columns) that one `tma_load` or `tma_store` moves.
        swizzle: 128, 64, 32 or 0. The default is the widest that fits the tile.
    """

    def __init__(self, matrix: Any, tile: tuple[int, int], swizzle: int | None = None) -> None:
        if not hasattr(matrix, "strides") or len(matrix.shape) != 2:
            raise TypeError("a tensor map describes a NumPy array of two dimensions")
        order = tma_order(matrix) or nearest_order(matrix)
        self.shape = tuple(matrix.shape)
        self.layout = TileLayout.of(tile, matrix.dtype, order, swizzle)
        lines = matrix if order == "C" else matrix.T
        self.fields = MapFields(lines, self.layout.box, self.layout.swizzle)


class Tile(Part):
    """A tile in shared memory."""

    def __init__(self, address: int, layout: TileLayout) -> None:
        self.address = address
        self.layout = layout

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def strip(self, index: int, rows: int) -> "Tile":
        """Strip number `index`, when the tile is cut into strips of `rows` rows. No copy."""
        layout, stride = strip_of(self.layout, rows)
        require_piece(index, self.layout.shape[0] // rows, "such strips", self.address)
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


def _footprint(layout: TileLayout) -> int:
    return round_up(layout.nbytes, alignment(layout.swizzle))


@part
def shared_tiles(tensor_map: TensorMap, count: int) -> Tiles:
    """Set aside shared memory for `count` of a tensor map's tiles."""
    layout = tensor_map.layout
    address = allocate_shared(_footprint(layout), count, alignment(layout.swizzle), layout.dtype)
    return Tiles(address, layout, count)


@part
def shared_tile(tensor_map: TensorMap) -> Tile:
    """Set aside shared memory for one of a tensor map's tiles."""
    return shared_tiles(tensor_map, 1)[0]


@part
def tma_load(tile: Tile, source: TensorMap, row: int, col: int, barrier: Barrier) -> None:
    """Start copying the tile whose corner is `source[row, col]`. Call it from one thread.

    What lies outside the matrix arrives as zeros. All `tile.nbytes` count on `barrier`.
    The corner must be a multiple of 16 bytes along the matrix's contiguous side.
    """
    require(Barrier, barrier=barrier)
    for address, along, across in _panels(tile, source, row, col):
        load_box(address, source.fields, along, across, barrier.address)


@part
def tma_store(destination: TensorMap, row: int, col: int, tile: Tile) -> None:
    """Start copying a tile to `destination[row, col]`. Call it from one thread.

    What lies outside the matrix is dropped, in units of 16 bytes.
    """
    for address, along, across in _panels(tile, destination, row, col):
        store_box(destination.fields, along, across, address)


def _panels(tile: Tile, tensor_map: TensorMap, row: int, col: int) -> list[tuple[int, int, int]]:
    """Each panel's address, and its corner in the matrix."""
    require(Tile, tile=tile)
    require(TensorMap, tensor_map=tensor_map)
    layout = tensor_map.layout
    if (tile.layout.shape, tile.layout.dtype) != (layout.shape, layout.dtype):
        raise ValueError(
            f"the tensor map moves {layout.dtype} tiles of shape {layout.shape}, "
            f"but this tile is {tile.layout.dtype} of shape {tile.layout.shape}"
        )
    if tile.layout.order != layout.order:
        raise ValueError("one of the tile and the tensor map is row-major, and the other is not")
    along, across = layout.along_across(row, col)
    return [
        (tile.address + panel * tile.layout.panel_bytes, along + panel * layout.box[0], across)
        for panel in range(layout.panels)
    ]

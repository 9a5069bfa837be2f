"""Tensor maps, and the TMA copies that fill and drain tiles."""

from collections.abc import Iterator
from typing import Any

from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.padding import ends_in_padding
from matmul_book.layouts.strides import Strided, matrix_or_stack, nearest_order, tma_order
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts.barriers import Barrier
from matmul_book.parts.tiles import Tile
from matmul_book.ptx.cluster import cluster_ctarank
from matmul_book.ptx.part import Part, changed, part, require
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.ptx.tma import load_box, multicast_box, prefetch_layer_box, store_box

__tracebackhide__ = True


class TensorMap(Part):
    """A matrix in global memory, described to TMA. Make it on the host and pass it to a kernel.

    Args:
        matrix: A 2-D array, row-major or column-major; or a 3-D stack of such matrices. It is from
            NumPy, PyTorch, CuPy or Numba, and is not copied. `mb.padded` aligns one for TMA.
        tile: The (rows, columns) that one `tma_load` or `tma_store` moves.
        swizzle: 128, 64, 32 or 0. The default is the widest that fits the tile.
        tf32: Round float32 elements to tf32 as they are loaded.
        shared_by: For `tma_multicast`: how many blocks each fetch a share of a tile.
        order: "C" or "F", for a matrix so thin that it could be read either way.
        promotion: How many bytes L2 fetches at a time from DRAM: 256 or 128.
        evict: For a stack: hint to L2 that what these copies move will not be wanted again.

    Attributes:
        shape: The matrix's.
        layout: The `TileLayout` of one tile in shared memory.
        fields: The map itself, as the instructions `load_box` and `store_box` take it.
    """

    def __init__(
        self,
        matrix: Strided,
        tile: tuple[int, int],
        swizzle: int | None = None,
        *,
        tf32: bool = False,
        shared_by: int = 1,
        order: str | None = None,
        promotion: int = 256,
        evict: bool = False,
    ) -> None:
        matrix = matrix_or_stack(matrix)
        order = order or tma_order(matrix) or nearest_order(matrix)
        self.shape = tuple(matrix.shape)
        self.layout = TileLayout.of(tile, matrix.dtype, order, swizzle)
        lines = matrix if order == "C" else matrix.mT
        # The compiler passes a part's numbers in registers, but takes a range as a constant.
        self.sharers = range(whole_number("shared_by", shared_by))
        box, padded = _share(self.layout, shared_by), ends_in_padding(lines)
        self.fields = MapFields(lines, box, self.layout.swizzle, tf32, promotion, padded)
        self.hint = "evict_first" if evict else None

    def of_layer(self, layer: int) -> "TensorMap":
        """A stack's map, whose copies all go to this layer. Call it in a kernel."""
        return changed(self, layer=layer)

    def evicting(self) -> "TensorMap":
        """A stack's map, as if made with `evict=True`. Call it in a kernel."""
        return changed(self, hint="evict_first")


def _share(layout: TileLayout, blocks: int) -> tuple[int, int]:
    """The box that one of `blocks` fetches: an equal number of each panel's lines."""
    length, lines = layout.box
    if blocks > 1 and lines % (8 * blocks):
        raise ValueError(
            f"{blocks} blocks cannot share a tile of {lines} "
            f"{'rows' if layout.order == 'C' else 'columns'}: each fetches a multiple of 8"
        )
    return length, lines // blocks


@part
def tma_load(
    tile: Tile, source: TensorMap, row: int, col: int, barrier: Barrier, layer: int = 0
) -> None:
    """Start copying the tile whose corner is `source[row, col]`. Call it from one thread.

    What lies outside the matrix arrives as zeros. All `tile.nbytes` count on `barrier`.
    The corner must be a multiple of 16 bytes along the matrix's contiguous side.
    `layer` picks a matrix of a stack.
    """
    require(Barrier, barrier=barrier)
    for address, along, across in _panels(tile, source, row, col):
        load_box(address, source.fields, along, across, barrier.address, *_form(source, layer))


@part
def tma_multicast(
    tile: Tile, source: TensorMap, row: int, col: int, barrier: Barrier, layer: int = 0
) -> None:
    """`tma_load` for a whole cluster: this block fetches its share, and every block receives it.

    One thread of each block calls it, with the same arguments. Then each has the whole tile, and
    counts all `tile.nbytes` on its own `barrier`. `source` is `shared_by` the cluster's blocks;
    if that is one, this is `tma_load`.
    """
    require(TensorMap, source=source)
    require(Barrier, barrier=barrier)
    blocks = len(source.sharers)
    if blocks == 1:
        return tma_load(tile, source, row, col, barrier, layer)
    first, everyone = cluster_ctarank() * _share(source.layout, blocks)[1], 2**blocks - 1
    for address, along, across in _panels(tile, source, row, col, blocks):
        box = address + first * source.layout.line_bytes, source.fields, along, across + first
        multicast_box(*box, barrier.address, everyone, *_form(source, layer))
    return None


@part
def tma_store(destination: TensorMap, row: int, col: int, tile: Tile, layer: int = 0) -> None:
    """Start copying a tile to `destination[row, col]`. Call it from one thread.

    What lies outside the matrix is dropped, in units of 16 bytes. So its lines must be a multiple
    of 16 bytes long, or come from `mb.padded`.
    """
    for address, along, across in _panels(tile, destination, row, col):
        store_box(destination.fields, along, across, address, *_form(destination, layer))


@part
def tma_prefetch(source: TensorMap, row: int, col: int, layer: int) -> None:
    """Start bringing into L2 the tile that `tma_load` would copy from a stack."""
    for along, across in _corners(source.layout, row, col):
        prefetch_layer_box(source.fields, along, across, layer)


def _form(tensor_map: TensorMap, layer: int) -> tuple[Any, ...]:
    """The further arguments of a copy to or from a stack."""
    layer = vars(tensor_map).get("layer", layer)
    return (layer, tensor_map.hint) if len(tensor_map.shape) == 3 else ()


def _panels(
    tile: Tile, tensor_map: TensorMap, row: int, col: int, blocks: int = 1
) -> list[tuple[int, int, int]]:
    """Each panel's address, and its corner in the matrix."""
    require(Tile, tile=tile)
    require(TensorMap, tensor_map=tensor_map)
    layout = tensor_map.layout
    if len(tensor_map.sharers) != blocks:
        raise ValueError(
            f"this tensor map is shared by {len(tensor_map.sharers)} blocks, so one copy moves "
            "only a share of a tile: use tma_multicast"
        )
    if (tile.layout.shape, tile.layout.dtype) != (layout.shape, layout.dtype):
        raise ValueError(
            f"the tensor map moves {layout.dtype} tiles of shape {layout.shape}, "
            f"but this tile is {tile.layout.dtype} of shape {tile.layout.shape}"
        )
    if tile.layout.order != layout.order:
        raise ValueError("one of the tile and the tensor map is row-major, and the other is not")
    addresses = (tile.address + panel * tile.layout.panel_bytes for panel in range(layout.panels))
    return [(x, *corner) for x, corner in zip(addresses, _corners(layout, row, col), strict=True)]


def _corners(layout: TileLayout, row: int, col: int) -> Iterator[tuple[int, int]]:
    along, across = layout.along_across(row, col)
    return ((along + panel * layout.box[0], across) for panel in range(layout.panels))

"""Batches: a stack of matrices, and which of its layers each product of a batch uses."""

from collections.abc import Sequence
from typing import Any

from matmul_book.layouts.batches import stacked
from matmul_book.layouts.strides import Strided
from matmul_book.parts.raster import Divisor, fast_divmod
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.global_memory import load_element, prefetch
from matmul_book.ptx.part import Part

Patch = Sequence[Sequence[Any]]


class BatchIndex(Part):
    """Maps a product's index in its batch to a layer. Make it on the host.

    The batch has the shape `sizes`. One step along its dimension i moves `steps[i]` layers, which
    is 0 where the operand is broadcast.
    """

    def __init__(self, sizes: tuple[int, ...], steps: tuple[int, ...], first: int = 0) -> None:
        self.inner_sizes = tuple(Divisor(size) for size in sizes[1:])
        self.steps, self.first = steps, first

    def of(self, batch_index: int) -> int:
        layer = self.first
        for size, step in zip(self.inner_sizes[::-1], self.steps[::-1], strict=False):
            batch_index, index = fast_divmod(batch_index, size)
            layer += index * step
        return layer + batch_index * self.steps[0]


class Batched(Part):
    """A 3-D array, or its tensor map, as `matrices`; and the `layers` that a batch takes of it."""

    def __init__(self, matrices: Any, layers: BatchIndex) -> None:
        self.matrices, self.layers = matrices, layers

    @classmethod
    def of(cls, array: Strided) -> "Batched":
        """Any array whose last two dimensions are a matrix, with no copy."""
        matrices, steps, first = stacked(array)
        return cls(matrices, BatchIndex(array.shape[:-2], steps, first))

    def read(self, batch_index: int, rows: Sequence[int], cols: Sequence[int]) -> Patch:
        """The elements where `rows` and `cols` cross. Past an edge, those on the edge stand in.

        What is broadcast along a side is loaded once for that side.
        """
        array, layer = self.matrices, self.layers.of(batch_index)
        same_down, same_across = array.broadcast_sides
        down = [(0, True)] if same_down else _clamped(rows, array.shape[1])
        across = [(0, True)] if same_across else _clamped(cols, array.shape[2])
        loaded = [
            [
                load_element(array.address_of(layer, r, c), array.dtype, row_used & col_used)
                for c, col_used in across
            ]
            for r, row_used in down
        ]
        return [line * (len(cols) // len(across)) for line in loaded] * (len(rows) // len(down))

    def prefetch(self, batch_index: int, row: int, col: int) -> None:
        """Ask for an element's cache line ahead of a `read`."""
        array, layer = self.matrices, self.layers.of(batch_index)
        prefetch(
            array.address_of(layer, min(row, array.shape[1] - 1), min(col, array.shape[2] - 1))
        )


def _clamped(indices: Sequence[int], size: int) -> list[tuple[int, bool]]:
    """The nearest indices that exist, and whether each is the one that was asked for."""
    return [(select(index < size, index, size - 1), index < size) for index in indices]

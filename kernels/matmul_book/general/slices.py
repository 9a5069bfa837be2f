"""A slice of the tuned kernel's result, or of c, on its way between registers and global memory.

It passes through shared memory. TMA moves it in one copy, or in pieces if its tile ends inside it.
"""

from dataclasses import replace
from typing import Any

from matmul_book.general.tuning import KernelConfig
from matmul_book.layouts.fragments import accumulator_position, stmatrix_position
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.strides import Strided
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts.epilogues import write_pairs
from matmul_book.parts.tiles import Tile
from matmul_book.parts.tma import TensorMap
from matmul_book.parts.warpgroups import thread_in_warpgroup
from matmul_book.ptx.memory import load_shared_numbers, stmatrix, store
from matmul_book.ptx.mma import ldmatrix, ldmatrix_transposed
from matmul_book.ptx.part import Part
from matmul_book.ptx.tensor_map import MapFields

Registers = tuple[Any, ...]  # a thread's share of a slice. Numbers of 16 bits go two to each
Slices = tuple[Registers, ...]  # those of one place, for each band

_PIECE_BYTES = 32  # of each row, in a piece of a row-major slice


class SliceMaps(Part):
    """A stack's tensor maps, for slices of `width` columns and for pieces. Make it on the host."""

    def __init__(self, stack: Strided, width: int, cfg: KernelConfig) -> None:
        order = "F" if cfg.swap else "C"
        piece = cfg.unit if cfg.swap else _PIECE_BYTES // stack.dtype.itemsize
        self.whole = TensorMap(stack, (WGMMA_M, width), order=order)
        self.pieces = TensorMap(stack, (WGMMA_M, piece), order=order)

    def fields(self) -> list[MapFields]:
        return [self.whole.fields, self.pieces.fields]

    def in_pieces(self, address: int, width: int) -> Tile:
        """A slice that is laid out to be moved in pieces."""
        piece = self.pieces.layout
        layout = TileLayout.of((WGMMA_M, width), piece.dtype, piece.order, piece.swizzle)
        return Tile(address, layout)

    def piece_starts(self, s_slice: Tile) -> range:
        return range(0, s_slice.layout.shape[1], self.pieces.layout.shape[1])

    def piece(self, s_slice: Tile, right: int) -> Tile:
        """The one whose first column is `right`."""
        layout = replace(s_slice.layout, shape=self.pieces.layout.shape)
        return Tile(s_slice.address + s_slice.layout.unswizzled_offset(0, right), layout)


def zeros(width: int, cfg: KernelConfig) -> Slices:
    zero = cfg.out_dtype.type(0).item() if cfg.out_dtype.itemsize == 4 else 0
    return ((zero,) * cfg.slice_registers(width),) * cfg.bands


def write(s_slice: Tile, registers: Registers) -> None:
    dtype, swapped = s_slice.layout.dtype, s_slice.layout.order == "F"
    thread = thread_in_warpgroup()
    if dtype.itemsize == 2 and not swapped:
        write_pairs(s_slice, iter(registers))
    elif dtype.itemsize == 2:
        row, col = _transposed_position(thread)
        for i in range(0, len(registers), 4):
            stmatrix(s_slice.address_of(row, col + 4 * i), *registers[i : i + 4], transposed=True)
    else:
        for i in range(0, len(registers), 1 if swapped else 2):
            address = s_slice.address_of(*accumulator_position(thread, i))
            if swapped:
                store("shared", dtype)(address, registers[i])
            else:
                store("shared", dtype, 2)(address, registers[i : i + 2])


def read(s_slice: Tile, right: int, width: int) -> Registers:
    """The reverse of `write`, for `width` of the columns."""
    layout, thread = s_slice.layout, thread_in_warpgroup()
    swapped, step = layout.order == "F", 8  # `places` cover this many columns
    if layout.dtype.itemsize == 4:
        load = load_shared_numbers(layout.dtype, 1 if swapped else 2)
        places = [accumulator_position(thread, i) for i in range(0, 4, 1 if swapped else 2)]
    elif swapped:
        load, places = ldmatrix_transposed, [_transposed_position(thread & ~16)]
    else:
        load, places, step = ldmatrix, [stmatrix_position(thread)], 16

    def address(row: int, col: int, x: int) -> int:
        if swapped:  # the swizzle repeats every 8 lines, which the compiler would not notice
            return s_slice.address_of(row, col) + int(layout.unswizzled_offset(0, x))
        return s_slice.address_of(row, col + x)

    addresses = (address(*place, x) for x in range(right, right + width, step) for place in places)
    return tuple(register for each in addresses for register in load(each))


def _transposed_position(thread: int) -> tuple[int, int]:
    """The start of the column of eight that a thread names, for a transposing `stmatrix`."""
    warp, lane = divmod(thread, WARP)
    return 16 * warp + (lane & 8), lane // 16 * 8 + lane % 8

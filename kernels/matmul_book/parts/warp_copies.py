"""Tiles copied by all of a block's threads, 16 bytes at a time: what a GPU without TMA does."""

from functools import cache
from typing import Any, cast

from matmul_book.layouts.hardware import SM_80
from matmul_book.layouts.strides import (
    HOW_TO_PAD,
    GlobalArray,
    Strided,
    matrix_or_stack,
    nearest_order,
    tma_obstacle,
    tma_order,
)
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_plan import copy_passes, displacement
from matmul_book.parts.tiles import Tile
from matmul_book.ptx.arithmetic import select, widen
from matmul_book.ptx.backend import target
from matmul_book.ptx.cp_async import (
    cp_async,
    cp_async_commit,
    cp_async_wait,
    cp_async_whole,
    load_whole,
    load_zero_filled,
)
from matmul_book.ptx.memory import store_shared_chunk
from matmul_book.ptx.part import Part, changed, part, require
from matmul_book.ptx.threads import thread_index

__tracebackhide__ = True

_RAGGED, _WHOLE = "ragged", "whole"  # whether a matrix's lines end in the middle of a chunk

Fetched = tuple[tuple[int, ...], ...]  # four words for each chunk


class TiledMatrix(Part):
    """A matrix in global memory, and the layout of its tiles. Make it on the host.

    It is to the threads' copies what a `TensorMap` is to TMA's, and takes the same arguments.
    `order` says whether its lines are rows ("C") or columns ("F"), if either would do.
    """

    def __init__(
        self,
        matrix: Strided,
        tile: tuple[int, int],
        swizzle: int | None = None,
        order: str | None = None,
    ) -> None:
        matrix = matrix_or_stack(matrix)
        order = order or tma_order(matrix) or nearest_order(matrix)
        if why := tma_obstacle(matrix if order == "C" else matrix.mT):
            raise ValueError(
                f"this matrix cannot be copied {CHUNK} bytes at a time: {why}. {HOW_TO_PAD}"
            )
        self.array = cast(GlobalArray, matrix)  # which is how a kernel will see it
        self.shape, self.outer = tuple(matrix.shape[-2:]), ()
        self.layout = TileLayout.of(tile, matrix.dtype, order, swizzle)
        length = self.layout.along_across(*self.shape)[0]
        self.ends = _RAGGED if length * matrix.dtype.itemsize % CHUNK else _WHOLE

    def layer(self, index: int) -> "TiledMatrix":
        """One matrix of a stack."""
        return changed(self, outer=(index,))


@part
def copy_tile(tile: Tile, source: TiledMatrix, row: int, col: int, threads: int) -> None:
    """All `threads` threads copy the tile at `source[row, col]`, through their registers.

    What lies outside the matrix arrives as zeros. The corner must be a multiple of 16 bytes along
    the matrix's contiguous side.
    """
    _require_match(tile, source)
    deposit(tile, fetch(source, row, col, threads), threads)


@part
def start_copy(tile: Tile, source: TiledMatrix, row: int, col: int, threads: int) -> None:
    """`copy_tile` by `cp.async`: it takes no registers, and the threads go on without waiting."""
    _require_match(tile, source)
    start = cp_async if source.ends == _RAGGED else cp_async_whole
    pairs = zip(_targets(tile, threads), _sources(source, row, col, threads), strict=True)
    for address, chunk in pairs:
        start(address, *chunk)


@part
def commit_copies() -> None:
    """Close a group round the copies that this thread has started since its last commit."""
    cp_async_commit()


@part
def wait_for_copies(pending: int) -> None:
    """Wait until this thread's share of all but the `pending` newest groups has landed."""
    if target().includes(SM_80):  # earlier GPUs have no such copies to wait for
        cp_async_wait(pending)


@part
def fetch(source: TiledMatrix, row: int, col: int, threads: int) -> Fetched:
    """The first half of `copy_tile`: this thread's chunks, in registers."""
    load = load_zero_filled if source.ends == _RAGGED else load_whole
    return tuple(load(*chunk) for chunk in _sources(source, row, col, threads))


@part
def deposit(tile: Tile, chunks: Fetched, threads: int) -> None:
    """The second half."""
    for address, words in zip(_targets(tile, threads), chunks, strict=True):
        store_shared_chunk(address, words)


def _require_match(tile: Tile, source: TiledMatrix) -> None:
    require(Tile, tile=tile)
    require(TiledMatrix, source=source)
    if tile.layout != source.layout:
        raise ValueError("the tile is not laid out for this matrix: make it with shared_tile")


def _my_first_chunk(layout: TileLayout, threads: int) -> tuple[int, int]:
    """(position along a line, line). Neighbours take neighbouring chunks, as memory likes."""
    line, chunk = divmod(thread_index(), copy_passes(layout, threads)[0])
    return chunk * (CHUNK // layout.dtype.itemsize), line


@cache
def _moves(layout: TileLayout, threads: int) -> list[tuple[int, int]]:
    firsts = copy_passes(layout, threads)[1]
    return [displacement(layout, *layout.along_across(0, line)) for line in firsts]


def _targets(tile: Tile, threads: int) -> list[int]:
    """Where each of this thread's chunks goes."""
    layout = tile.layout
    first = layout.offset(*layout.along_across(*_my_first_chunk(layout, threads)))
    return [tile.address + (first ^ flip) + add for flip, add in _moves(layout, threads)]


def _sources(source: TiledMatrix, row: int, col: int, threads: int) -> list[tuple[Any, ...]]:
    """Where each comes from, and how much of it is inside the matrix."""
    layout, itemsize = source.layout, source.layout.dtype.itemsize
    turn, most = layout.along_across, CHUNK // itemsize
    (along, across), (length, lines) = turn(row, col), turn(*source.shape)
    my_place, my_line = _my_first_chunk(layout, threads)
    along, across = along + my_place, across + my_line
    left = length - along
    room = (lines - across) * (left > 0)
    nbytes = itemsize * select(left < most, left, most) if source.ends == _RAGGED else None
    wide = widen(across)  # in 64 bits, the compiler gets each pointer by adding to the last
    return [
        (
            source.array.address_of(*source.outer, *turn(along, wide + line)),
            *((line, room) if nbytes is None else (select(line < room, nbytes, 0),)),
        )
        for line in copy_passes(layout, threads)[1]
    ]

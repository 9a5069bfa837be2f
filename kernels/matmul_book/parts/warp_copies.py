"""Tiles copied by all of a block's threads, 16 bytes at a time: what a GPU without TMA does."""

from functools import cache, partial
from typing import Any, cast

import numpy as np

from matmul_book.layouts.hardware import SM_80
from matmul_book.layouts.strides import (
    HOW_TO_PAD,
    GlobalArray,
    Strided,
    matrix_or_stack,
    nearest_order,
    tma_obstacle,
    tma_order,
    widest_piece,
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
    cp_async_piece,
    cp_async_wait,
    cp_async_whole,
    load_16_bits,
    load_whole,
    load_zero_filled,
)
from matmul_book.ptx.memory import store_shared_16_bits, store_shared_chunk
from matmul_book.ptx.part import Part, changed, part, require
from matmul_book.ptx.threads import thread_index

__tracebackhide__ = True

_RAGGED, _WHOLE = "ragged", "whole"  # whether a matrix's lines end in the middle of a chunk
_L1, _L2 = "L1", "L2"  # the nearest cache that its copies go through

Fetched = tuple[Any, ...]  # four words for each chunk, or one for each 16-bit piece


class TiledMatrix(Part):
    """A matrix in global memory, and the layout of its tiles. Make it on the host.

    It is to the threads' copies what a `TensorMap` is to TMA's, and takes the same arguments.
    `order` says whether its lines are rows ("C") or columns ("F"), if either would do.

    With `any_pitch`, lines need not start on multiples of 16 bytes. If they do not, the threads
    copy smaller pieces, which is slower, and takes sm_80 and elements of 16 bits or more.

    With `by_l1`, `cp.async` goes through L1, which asks L2 for several short lines at once.
    Otherwise each is a request of its own, and blocks that all want the same ones queue for them.
    """

    def __init__(
        self,
        matrix: Strided,
        tile: tuple[int, int],
        swizzle: int | None = None,
        order: str | None = None,
        any_pitch: bool = False,
        by_l1: bool = False,
    ) -> None:
        matrix = matrix_or_stack(matrix)
        order = order or tma_order(matrix) or nearest_order(matrix)
        lines = matrix if order == "C" else matrix.mT
        if (why := tma_obstacle(lines)) and not (any_pitch and matrix.dtype.itemsize > 1):
            raise ValueError(
                f"this matrix cannot be copied {CHUNK} bytes at a time: {why}. {HOW_TO_PAD}"
            )
        self.array = cast(GlobalArray, matrix)  # which is how a kernel will see it
        self.shape, self.outer = tuple(matrix.shape[-2:]), ()
        self.layout = TileLayout.of(tile, matrix.dtype, order, swizzle)
        self.piece = np.dtype(f"V{widest_piece(lines)}")  # as a type, it is fixed when compiled
        cut_short = lines.shape[-1] * matrix.dtype.itemsize % self.piece.itemsize
        self.ends = _RAGGED if cut_short else _WHOLE
        self.cache = _L1 if (by_l1 and not cut_short) or self.piece.itemsize < CHUNK else _L2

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
    deposit(tile, fetch(source, row, col, threads), threads, source.piece.itemsize)


@part
def start_copy(tile: Tile, source: TiledMatrix, row: int, col: int, threads: int) -> None:
    """`copy_tile` by `cp.async`: it takes no registers, and the threads go on without waiting."""
    _require_match(tile, source)
    start, piece = cp_async if source.ends == _RAGGED else cp_async_whole, source.piece.itemsize
    if piece < 4:
        raise ValueError("cp.async moves 4 bytes or more, and these lines allow 2: use copy_tile")
    if source.cache == _L1:
        start = partial(cp_async_piece, size=piece)
    pairs = zip(_targets(tile, threads, piece), _sources(source, row, col, threads), strict=True)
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
    if source.piece.itemsize not in (2, CHUNK):
        raise ValueError(f"pieces of {source.piece.itemsize} bytes go by cp.async: use start_copy")
    if source.piece.itemsize == 2:
        load = load_16_bits
    return tuple(load(*chunk) for chunk in _sources(source, row, col, threads))


@part
def deposit(tile: Tile, chunks: Fetched, threads: int, piece: int = CHUNK) -> None:
    """The second half."""
    for address, words in zip(_targets(tile, threads, piece), chunks, strict=True):
        (store_shared_chunk if piece == CHUNK else store_shared_16_bits)(address, words)


def _require_match(tile: Tile, source: TiledMatrix) -> None:
    require(Tile, tile=tile)
    require(TiledMatrix, source=source)
    if tile.layout != source.layout:
        raise ValueError("the tile is not laid out for this matrix: make it with shared_tile")


def _my_first_piece(layout: TileLayout, threads: int, piece: int) -> tuple[int, int]:
    """(position along a line, line). Neighbours take neighbouring pieces, as memory likes."""
    line, index = divmod(thread_index(), copy_passes(layout, threads, piece)[0])
    return index * (piece // layout.dtype.itemsize), line


@cache
def _passes(layout: TileLayout, threads: int, piece: int) -> list[tuple[int, int]]:
    """The same for each of a thread's pieces, counted from its first."""
    width, firsts = copy_passes(layout, threads, piece)
    alongs = range(0, layout.along_across(*layout.shape)[0], width * piece // layout.dtype.itemsize)
    return [(along, line) for line in firsts for along in alongs]


@cache
def _moves(layout: TileLayout, threads: int, piece: int) -> list[tuple[int, int]]:
    return [displacement(layout, *layout.along_across(*x)) for x in _passes(layout, threads, piece)]


def _targets(tile: Tile, threads: int, piece: int) -> list[int]:
    """Where each of this thread's pieces goes."""
    layout = tile.layout
    first = layout.offset(*layout.along_across(*_my_first_piece(layout, threads, piece)))
    return [tile.address + (first ^ flip) + add for flip, add in _moves(layout, threads, piece)]


def _sources(source: TiledMatrix, row: int, col: int, threads: int) -> list[tuple[Any, ...]]:
    """Where each comes from, and how much of it is inside the matrix."""
    layout, itemsize, piece = source.layout, source.layout.dtype.itemsize, source.piece.itemsize
    turn, most, passes = layout.along_across, CHUNK // itemsize, _passes(layout, threads, piece)
    (along, across), (length, lines) = turn(row, col), turn(*source.shape)
    my_place, my_line = _my_first_piece(layout, threads, piece)
    along, across = along + my_place, across + my_line
    left = length - along
    rooms = {on: (lines - across) * (left > on) for on, line in passes if not line}
    nbytes = itemsize * select(left < most, left, most) if source.ends == _RAGGED else None
    wide = widen(across)  # in 64 bits, the compiler gets each pointer by adding to the last
    alongs = {on: widen(along) + on if on else along for on in rooms}
    return [
        (
            source.array.address_of(*source.outer, *turn(alongs[on], wide + line)),
            *((line, rooms[on]) if nbytes is None else (select(line < rooms[on], nbytes, 0),)),
        )
        for on, line in passes
    ]

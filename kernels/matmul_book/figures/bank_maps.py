"""Where a tile's chunks lie among shared memory's banks."""

from collections import Counter
from typing import Any

import numpy as np

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, counted, live
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.layouts.swizzle import (
    BANK_BYTES,
    BANKS,
    CHUNK,
    SWIZZLES,
    describe,
    swizzled,
    turns,
)
from matmul_book.layouts.tiles import TileLayout

__all__ = ["bank_explorer", "banks", "panel_explorer"]

_SWEEP = BANKS * BANK_BYTES
_ELEMENTS = CHUNK // FLOAT16.itemsize


def banks(swizzle: int = 128, chunk: int = 0, cols: int = 64) -> Figure:
    """Eight rows of a float16 tile in shared memory, with one chunk of each row being read.

    The rows keep their length whatever the swizzle, which shows why it must be as wide as they are.
    """
    layout = TileLayout.of((8, cols), FLOAT16)
    swizzle = TileLayout.of((8, cols), FLOAT16, "C", swizzle).swizzle

    def offset(row: Any, col: Any) -> Any:
        return swizzled(layout.unswizzled_offset(row, col), swizzle)

    if not 0 <= chunk < cols // _ELEMENTS:
        raise ValueError(f"chunk must be from 0 to {cols // _ELEMENTS - 1}, not {chunk}")
    sweeps, places = layout.nbytes // _SWEEP, _SWEEP // CHUNK
    read = offset(*np.indices((8, _ELEMENTS)) + np.array([0, chunk * _ELEMENTS])[:, None, None])
    asked = Counter((read[:, 0] % _SWEEP // CHUNK).tolist())

    def draw(canvas: Canvas) -> None:
        left, top, height, size = canvas.fit((92, 36, 27, 12), (40, 42, 27, 11))
        width = (canvas.right - left) / places
        for row, piece in np.ndindex(8, cols // _ELEMENTS):
            line, place = divmod(offset(row, piece * _ELEMENTS), _SWEEP)
            fill = ink.tint(ink.CYCLE[piece % 8], 1 if piece == chunk else 0.22)
            x, y = left + place // CHUNK * width, top + line * height
            canvas.box(x, y, width, height, fill, ink.PAPER, f"r{row} c{piece}", size, piece)
        for line in range(sweeps):
            words = canvas.fit("byte ", "") + str(line * _SWEEP)
            canvas.text(left - 6, top + (line + 0.5) * height, words, size, "end", ink.MUTED)
        names = {left + (i + 0.5) * width: f"{4 * i}–{4 * i + 3}" for i in range(places)}
        canvas.ticks(top - 12, names, size)
        y = top + sweeps * height + canvas.fit(14, 28)
        if canvas.narrow:
            canvas.text(MARGIN, top - 12, "byte", size, fill=ink.MUTED)
            for level, words in (12, "banks"), (y - 11, "requests"):
                canvas.text(left + places * width / 2, level, words, 12, "middle", ink.MUTED)
        else:
            for level, words in (top - 12, "banks"), (y + 14, "requests"):
                canvas.text(left - 6, level, words, 12, "end", ink.MUTED)
        for place in range(places):
            colour = ink.FAINT if not asked[place] else ink.GREEN if asked[place] == 1 else ink.RED
            canvas.box(left + place * width, y, width, 28, colour, ink.PAPER, asked[place], 14)
        canvas.height = y + 40

    taken = turns(read.ravel().tolist())
    caption = (
        f"With {describe(swizzle)}, reading chunk {chunk} of eight rows takes "
        f'{counted(taken, "turn")}. "r2 c5" is the 16-byte chunk 5 of row 2.'
    )
    alt = f"Map of a tile's chunks over the 32 banks. {caption}"
    return Figure(both_layouts(draw), caption, alt)


def bank_explorer(cols: int = 64) -> Figure:
    """`banks`, live: choose the chunk to read, and the swizzle."""
    modes = [mode for mode in sorted(SWIZZLES) if not mode or cols * FLOAT16.itemsize % mode == 0]
    return live(
        lambda chunk, swizzle: banks(swizzle, chunk, cols),
        Control("chunk", range(cols // _ELEMENTS), 0),
        Control("swizzle", modes, 0, [f"{mode} bytes" if mode else "none" for mode in modes]),
    )


def panel_explorer() -> Figure:
    """A 16×128 float16 tile and its bytes in shared memory: choose an 8×8 matrix and a swizzle."""
    modes = [mode for mode in SWIZZLES if mode]
    return live(
        _panels,
        Control("8×8 matrix", range(32), 10),
        Control("swizzle", modes, 128, [f"{mode} bytes" for mode in modes]),
    )


def _panels(chosen: int, swizzle: int) -> Figure:
    layout = TileLayout.of((16, 128), FLOAT16, "C", swizzle)
    chunks, places = layout.shape[1] // _ELEMENTS, _SWEEP // CHUNK
    half, first_row, first_col = layout.nbytes // 2, chosen // chunks * 8, chosen % chunks * 8

    def fill(number: int) -> str:
        panel = number % chunks * _ELEMENTS // layout.box[0]
        shade = ink.tint(ink.CYCLE[panel], 0.25 if number < chunks else 0.5)
        return ink.INK if number == chosen else shade

    def draw(canvas: Canvas) -> None:
        left, gap = canvas.fit((48, 56), (36, 38))
        width, height = (canvas.right - left) / chunks, canvas.fit(34, 24)
        canvas.text(left, 14, "The tile, in 8×8 matrices", 12, bold=True)
        for number in range(2 * chunks):
            place = left + number % chunks * width, 44 + number // chunks * height, width, height
            canvas.box(*place, fill(number), ink.PAPER, number, 11, number)
        for row in 0, 8:
            canvas.text(left - 4, 50 + row / 8 * height, row, 10, "end", ink.MUTED)
        canvas.ticks(35, {left + i * width: str(8 * i) for i in range(0, chunks, 2)}, 10, "start")
        top = 44 + 2 * height + 38
        canvas.text(left, top - 14, "Shared memory, 128 bytes across", 12, bold=True)
        width = (canvas.right - left - gap) / chunks

        def corner(offset: int) -> tuple[float, float]:
            column, inside = divmod(offset, half)
            x = left + column * (places * width + gap) + inside % _SWEEP // CHUNK * width
            return x, top + inside // _SWEEP * 14

        for row, piece in np.ndindex(layout.shape[0], chunks):
            number = row // 8 * chunks + piece
            x, y = corner(layout.offset(row, piece * _ELEMENTS))
            label = f"{canvas.fit('r', '')}{row}" if number == chosen else ""
            canvas.box(x, y, width, 14, fill(number), ink.PAPER, label, 10, number)
        for offset in range(0, layout.nbytes, 4 * _SWEEP):
            x, y = corner(offset)
            canvas.text(x - 4, y + 7, offset, 10, "end", ink.MUTED)
        canvas.height = top + half // _SWEEP * 14 + 8

    caption = (
        f"With {describe(swizzle)} the tile is {layout.panels} panels, a colour each, of "
        f"{layout.panel_bytes:,} bytes. Matrix {chosen} starts at ({first_row}, {first_col}), "
        f"which is byte {layout.offset(first_row, first_col):,}. Its chunks show their rows."
    )
    return Figure(both_layouts(draw), caption, f"A tile, and where its chunks lie. {caption}")

"""Which thread and which register hold each element."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.figures.shapes import LEADING, text_width, wrap
from matmul_book.layouts.fragments import matrix_source, stmatrix_position
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.warp_fragments import MMA_C, FragmentLayout

__all__ = [
    "fragment_explorer",
    "fragments",
    "ldmatrix_explorer",
    "register_explorer",
    "stmatrix_explorer",
]

_GUTTER = 22  # left of a matrix, for the numbers of its rows
_MOST_COLUMNS = 16  # of a matrix that has its registers listed beside it
_LEAST_BOX = 18.5  # in which a thread's number can be read


def fragments(*layouts: FragmentLayout, thread: int = 5) -> Figure:
    """Matrices side by side, each element labelled with the thread that holds it."""
    if not layouts or not all(isinstance(layout, FragmentLayout) for layout in layouts):
        raise TypeError("fragments takes one or more FragmentLayouts")
    threads = min(layout.threads for layout in layouts)
    if not 0 <= thread < threads:
        raise ValueError(f"thread must be from 0 to {threads - 1}, not {thread}")
    noun = "lane" if threads == WARP else "thread"
    facts = []
    for layout in layouts:
        held = [str(tuple(map(int, layout.position(thread, i)))) for i in range(layout.count)]
        more = " and so on" if len(held) > 8 else ""
        facts.append(f"{', '.join(held[:8])}{more} of {layout.name}")
    canvas = both_layouts(lambda canvas: _draw_fragments(canvas, layouts, thread, threads))
    box = (
        "Each box shows its lane."
        if threads == WARP
        else "Each box is two elements, and shows their thread."
    )
    caption = f"{box} {noun.title()} {thread} holds {'; '.join(facts)}."
    return Figure(canvas, caption, f"Map of which {noun} holds each element. {caption}")


def _draw_fragments(
    canvas: Canvas, layouts: Sequence[FragmentLayout], thread: int, threads: int
) -> None:
    """As many matrices abreast as leave their numbers legible, and the rest below them."""
    span = 1 if threads == WARP else 2  # a warpgroup's neighbouring pairs share a box
    gutter = _GUTTER + canvas.fit(16, 0)

    def box_width(abreast: Sequence[FragmentLayout]) -> float:
        room = canvas.width - 4 - gutter * len(abreast)
        return room * span / sum(layout.shape[1] for layout in abreast)

    shelves: list[list[FragmentLayout]] = []
    for layout in layouts:
        if shelves and box_width([*shelves[-1], layout]) >= _LEAST_BOX:
            shelves[-1].append(layout)
        else:
            shelves.append([layout])
    width = min(32.0 * span, *map(box_width, shelves)) / span
    tallest = sum(max(layout.shape[0] for layout in shelf) for shelf in shelves)
    height = max(11.0, min(width, canvas.fit(340, 480) / tallest))
    for shelf in shelves:
        sides = [layout.shape[1] * width for layout in shelf]
        left = gutter + (canvas.width - 4 - math.fsum(sides) - gutter * len(shelf)) / 2
        names = [wrap(x.name, side, 12, bold=True) for x, side in zip(shelf, sides, strict=True)]
        top = canvas.height + 29 + 12 * LEADING * max(map(len, names))
        for layout, side, name in zip(shelf, sides, names, strict=True):
            canvas.lines(left, top - 21 - 6 * LEADING * len(name), name, 12, bold=True)
            owners = layout.gather(np.indices((layout.threads, layout.count))[0])
            for (row, col), owner in np.ndenumerate(owners[:, ::span]):
                team = owner // (4 if threads == WARP else WARP)
                fill = ink.INK if owner == thread else ink.tint(ink.CYCLE[team % 8], 0.32)
                place = left + col * span * width, top + row * height, span * width, height
                canvas.box(*place, fill, ink.PAPER, owner, 11 if height > 11 else 10, int(owner))
            rows, cols = layout.shape
            _number_sides(canvas, left, top, width, height, range(rows), cols)
            canvas.height = max(canvas.height, top + rows * height + 8)
            left += side + gutter


def fragment_explorer(*layouts: FragmentLayout) -> Figure:
    """`fragments`, live: point at a cell, or move the slider, to light up that thread's share."""
    fragments(*layouts)
    threads = min(layout.threads for layout in layouts)
    control = Control("lane" if threads == WARP else "thread", range(threads), 5)
    return live(lambda thread: fragments(*layouts, thread=thread), control)


def register_explorer(layout: FragmentLayout = MMA_C, dtype: Any = np.float32) -> Figure:
    """Which register holds each element of one warp's rows: choose a lane, and a warp.

    Elements of a 16-bit `dtype` go two to a register, as in `register_explorer(MMA_A, np.float16)`.
    """
    if not isinstance(layout, FragmentLayout):
        raise TypeError(f"register_explorer takes a FragmentLayout, not {type(layout).__name__}")
    if layout.shape[1] > _MOST_COLUMNS:
        raise ValueError(f"at most {_MOST_COLUMNS} columns can be drawn, not {layout.shape[1]}")
    packed = max(1, 4 // np.dtype(dtype).itemsize)
    controls = [Control("lane", range(WARP), 5)]
    if layout.threads > WARP:
        controls.append(Control("warp", range(layout.threads // WARP), 1))
    return live(lambda lane, warp=0: _registers(layout, packed, lane, warp), *controls)


def _registers(layout: FragmentLayout, packed: int, lane: int, warp: int) -> Figure:
    lanes, elements = np.indices((WARP, layout.count))
    rows, cols = (x.tolist() for x in layout.position(WARP * warp + lanes, elements))
    first, last = min(map(min, rows)), max(map(max, rows))
    places = [f"({row}, {col})" for row, col in zip(rows[lane], cols[lane], strict=True)]
    held = [" ".join(places[i : i + packed]) for i in range(0, layout.count, packed)]
    who = f"Thread {WARP * warp + lane}" if layout.threads > WARP else f"Lane {lane}"

    def draw(canvas: Canvas) -> None:
        width = min(26, (canvas.right - _GUTTER - MARGIN) / layout.shape[1])
        left, top, height = _GUTTER + MARGIN, 44, 17
        canvas.paragraph(left, 14, layout.name, canvas.right - left, 12, bold=True)
        for owner, i in np.ndindex(WARP, layout.count):
            fill = ink.tint(ink.CYCLE[i // packed % 8], 0.25)
            place = left + cols[owner][i] * width, top + (rows[owner][i] - first) * height
            fill = ink.INK if owner == lane else fill
            canvas.box(*place, width, height, fill, ink.PAPER, i // packed, 11, owner)
        _number_sides(canvas, left, top, width, height, range(first, last + 1), layout.shape[1])
        canvas.height = top + (last + 1 - first) * height + 8
        corner = left + layout.shape[1] * width + 30, 14
        cells = [(f"r{i}: {words}", ink.tint(ink.CYCLE[i % 8])) for i, words in enumerate(held)]
        _list_registers(canvas, *canvas.fit(corner, (left, canvas.height + 12)), who, cells)

    caption = f"Each box shows the register that holds it. {who}'s are solid."
    alt = f"Map of which register holds each element of {layout.name}. {who} holds "
    return Figure(both_layouts(draw), caption, f"{alt}{', '.join(held)}, in that order.")


def _number_sides(
    canvas: Canvas, left: float, top: float, width: float, height: float, rows: range, cols: int
) -> None:
    for i in range(0, len(rows), 4 if len(rows) <= 16 else 8):
        canvas.text(left - 4, top + (i + 0.5) * height, rows[i], 10, "end", ink.MUTED)
    canvas.ticks(top - 9, {left + (col + 0.5) * width: str(col) for col in range(0, cols, 4)}, 10)


def _list_registers(
    canvas: Canvas, left: float, top: float, who: str, cells: Sequence[tuple[str, str]]
) -> None:
    """A box for each register, given its words and colour, in as many columns as fit."""
    canvas.text(left, top, f"{who}'s registers", 12, bold=True)
    room = canvas.right - left
    columns = max(1, int(room // max(text_width(words, 12) + 12 for words, _ in cells)))
    columns = 2 ** (min(columns, len(cells), 4).bit_length() - 1)
    for i, (words, fill) in enumerate(cells):
        x, y = left + i % columns * room / columns, top + 12 + 26 * (i // columns)
        canvas.box(x, y, room / columns, 26, fill, ink.PAPER, words)
        canvas.height = max(canvas.height, y + 34)


def ldmatrix_explorer(transposed: bool = False, matrices: int = 4) -> Figure:
    """Which lane names each row of an `ldmatrix` of 2 or 4 matrices, and which lanes get it."""
    if matrices not in (2, 4):
        raise ValueError(f"matrices must be 2 or 4, not {matrices!r}")
    control = Control("lane", range(WARP), 5)
    return live(lambda lane: _matrix_move(lane, matrices, transposed, False), control)


def stmatrix_explorer() -> Figure:
    """Which lane names each row of a `stmatrix`, and from which lanes its elements come."""
    return live(lambda lane: _matrix_move(lane, 4, False, True), Control("lane", range(WARP), 5))


def _matrix_move(lane: int, matrices: int, transposed: bool, store: bool) -> Figure:
    """The tile has 16 rows, and lane l names the chunk at row l % 16 and column 8 * (l // 16)."""

    def element(holder: int, register: int, half: int) -> tuple[int, int]:
        namer, along = matrix_source(holder, register, half, transposed)
        row, col = stmatrix_position(namer)
        return row, col + along

    names_one, (my_row, my_col) = lane < 8 * matrices, stmatrix_position(lane)
    cols, verb = 4 * matrices, "gives" if store else "gets"
    pairs = [f"{element(lane, r, 0)} {element(lane, r, 1)}" for r in range(matrices)]

    def draw(canvas: Canvas) -> None:
        left, top, height = _GUTTER + MARGIN, canvas.fit(44, 56), 17
        chunk, gap, width = canvas.fit((120, 60, 24), (40, 10, 57 / matrices))
        right = left + 2 * chunk + gap
        canvas.paragraph(left, 14, "Who names each row", 2 * chunk + 4, 12, bold=True)
        canvas.text(right, 14, f"Who {verb} each pair", 12, bold=True)
        for namer in range(8 * matrices):
            row, col = stmatrix_position(namer)
            fill = ink.INK if namer == lane else ink.tint(ink.CYCLE[namer // 8])
            place = left + col // 8 * chunk, top + row * height, chunk, height
            canvas.box(*place, fill, ink.PAPER, canvas.fit(f"lane {namer}", namer), 11, namer)
        for holder, register in np.ndindex(WARP, matrices):
            (row, col), (down, across) = element(holder, register, 0), element(holder, register, 1)
            fill = ink.INK if holder == lane else ink.tint(ink.CYCLE[register])
            size = (across - col + 1) * width, (down - row + 1) * height
            pair = right + col * width, top + row * height, *size
            canvas.box(*pair, fill, ink.PAPER, holder, canvas.fit(11, 10), holder)
        if names_one:
            tall = 1 + transposed  # the rows that a pair takes
            corner = right + my_col * width, top + my_row // tall * tall * height
            canvas.box(*corner, 8 * width, tall * height, stroke=ink.INK)
        _number_sides(canvas, left, top, chunk / 8, height, range(16), cols)
        _number_sides(canvas, right, top, width, height, range(canvas.fit(16, 0)), cols)
        cells = [(f"r{i}: {words}", ink.tint(ink.CYCLE[i])) for i, words in enumerate(pairs)]
        _list_registers(canvas, left, top + 16 * height + 20, f"Lane {lane}", cells)

    users = {
        holder
        for holder, register, half in np.ndindex(WARP, matrices, 2)
        if matrix_source(holder, register, half, transposed)[0] == lane
    }
    named = f"Lane {lane}'s address is not used."
    if names_one:
        named = (
            f"Lane {lane} names the 8 elements from ({my_row}, {my_col}) on, which "
            f"{'come from' if store else 'go to'} lanes {', '.join(map(str, sorted(users)))}."
        )
    caption = f"One 16×{cols} tile, drawn twice, with a colour for each 8×8 matrix. {named}"
    name = f"{'stmatrix' if store else 'ldmatrix'}.x{matrices}{'.trans' if transposed else ''}"
    return Figure(both_layouts(draw), caption, f"{name}. {caption} It {verb} {', '.join(pairs)}.")

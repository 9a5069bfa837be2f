"""A list of shapes that becomes SVG, the same to the byte on every machine, and a PNG.

A figure is a function that draws on a canvas and sets its height. `both_layouts` calls it twice,
for a page and for a phone. It places things by `canvas.width`, and `canvas.fit` gives it one
value for each layout. Legends, ticks, labels in boxes and paragraphs fit themselves to the room.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

from matmul_book.figures.palette import INK, MUTED, PAPER, in_dark, ink_on
from matmul_book.figures.shapes import (
    FONT,
    LEADING,
    Box,
    Dot,
    Path,
    Point,
    Shape,
    Text,
    label_lines,
    number,
    printable,
    text_width,
    wrap,
)

WIDTH, NARROW_WIDTH = 720, 350
MARGIN = 6
_KEY, _KEY_GAP, _KEY_ROW = 17, 18, 19  # in a legend: a swatch's room, the gap after, a row
_MATRIX_GAP = 12

T = TypeVar("T")


@dataclass
class Canvas:
    """Coordinates are pixels from the top left."""

    height: float
    width: float = WIDTH
    shapes: list[Shape] = field(default_factory=list)
    narrow: bool = False
    narrow_layout: "Canvas | None" = None  # the same drawing, for a phone

    @property
    def layouts(self) -> "list[Canvas]":
        return [self, self.narrow_layout] if self.narrow_layout else [self]

    @property
    def right(self) -> float:
        """How far right a drawing may reach."""
        return self.width - self.fit(14, MARGIN)

    def fit(self, wide: T, narrow: T) -> T:
        return narrow if self.narrow else wide

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        fill: str = "none",
        stroke: str = "none",
        label: object = "",
        size: float = 12,
        pick: int | None = None,
    ) -> None:
        """A rectangle, with its label in the middle if that can be made to fit."""
        if stroke == PAPER and min(width, height) < 3:  # the gap would leave nothing of the box
            stroke = "none"
        self.shapes.append(Box(x, y, width, height, fill, stroke, pick))
        if words := str(label):
            lines, size = label_lines(words, width - 0.5, height, size)
            ink = INK if fill == "none" else ink_on(fill)
            self.lines(x + width / 2, y + height / 2, lines, size, "middle", ink)

    def text(
        self,
        x: float,
        y: float,
        text: object,
        size: float = 13,
        anchor: str = "start",
        fill: str = INK,
        bold: bool = False,
    ) -> None:
        self.shapes.append(Text(x, y, printable(text), size, anchor, fill, bold))

    def lines(
        self,
        x: float,
        middle: float,
        lines: Sequence[str],
        size: float = 13,
        anchor: str = "start",
        fill: str = INK,
        bold: bool = False,
    ) -> None:
        """Lines of text, as many above `middle` as below."""
        for i, line in enumerate(lines):
            y = middle + (i - (len(lines) - 1) / 2) * size * LEADING
            self.text(x, y, line, size, anchor, fill, bold)

    def paragraph(
        self,
        x: float,
        y: float,
        text: str,
        room: float,
        size: float = 13,
        anchor: str = "start",
        bold: bool = False,
    ) -> float:
        """Text wrapped to a width of `room`, from `y` down. Returns the y of its last line."""
        lines = wrap(text, room, size, bold)
        depth = (len(lines) - 1) * size * LEADING
        self.lines(x, y + depth / 2, lines, size, anchor, bold=bold)
        return y + depth

    def ticks(
        self,
        y: float,
        labels: dict[float, str],
        size: float = 12,
        anchor: str = "middle",
        gap: float = 3,
    ) -> None:
        """Labels at their x, or as regular a choice of them as leaves `gap` between neighbours."""
        texts = []
        for x, label in sorted(labels.items()):
            left, right = Text(x, y, label, size, anchor, MUTED, False).span
            inside = x + max(0, 1 - left) - max(0, right + 1 - self.width)
            texts.append(Text(inside, y, label, size, anchor, MUTED, False))
        for stride in range(1, len(texts) + 1):
            if all(a.span[1] + gap <= b.span[0] for a, b in pairwise(texts[::stride])):
                self.shapes += texts[::stride]
                return

    def line(
        self, points: Iterable[Point], stroke: str = INK, width: float = 1, dashed: bool = False
    ) -> None:
        self.shapes.append(Path(tuple(points), stroke, width, "none", dashed))

    def polygon(self, points: Sequence[Point], fill: str) -> None:
        self.shapes.append(Path((*points, points[0]), fill, 1, fill, False))

    def dot(self, x: float, y: float, fill: str, radius: float = 4) -> None:
        self.shapes.append(Dot(x, y, radius + 0.4, fill))

    def arrow(self, start: Point, end: Point, stroke: str = INK) -> None:
        heading = math.atan2(end[1] - start[1], end[0] - start[0])
        barbs = [
            (end[0] - 8 * math.cos(heading + turn), end[1] - 8 * math.sin(heading + turn))
            for turn in (-0.4, 0.4)
        ]
        self.line([start, end], stroke, 1.5)
        self.polygon([end, *barbs], stroke)

    def legend(self, x: float, y: float, entries: Mapping[str, str]) -> float:
        """Swatches with their labels, in as many rows as they need. Returns the last row's y.

        It starts at `x`, or further left if that saves a row.
        """
        x = left = max(MARGIN, min(x, self.right - legend_width(entries)))
        for label, colour in entries.items():
            length = _KEY + text_width(label, 12)
            if x > left and x + length > self.right + 0.5:
                x, y = left, y + _KEY_ROW
            self.box(x, y - 6, 12, 12, colour)
            y = self.paragraph(x + _KEY, y, label, self.right + 1 - x - _KEY, 12)
            x += length + _KEY_GAP
        return y

    def svg(self, themed: bool = False) -> str:
        """A `themed` picture turns dark with the page that shows it, except in print."""
        size = f'width="{number(self.width)}" height="{number(self.height)}"'
        scheme = ' class="mb-svg" style="color-scheme:light dark"' if themed else ""
        style = f"<style>{dark_theme(self.shapes)}</style>" if themed else ""
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{FONT}" '
            f'viewBox="0 0 {number(self.width)} {number(self.height)}"{scheme}>{style}'
            f'<rect {size} fill="{PAPER}"/><g>{"".join(x.svg() for x in self.shapes)}</g></svg>'
        )

    def png(self) -> bytes:
        from matmul_book.figures.png import rasterise  # late, as it imports matplotlib

        paper = Box(0, 0, self.width, self.height, PAPER, "none", None)
        return rasterise([paper, *self.shapes], self.width, self.height)


def both_layouts(draw: Callable[[Canvas], object]) -> Canvas:
    """What `draw` makes of a wide canvas, with what it makes of a narrow one."""
    wide, narrow = Canvas(0), Canvas(0, NARROW_WIDTH, narrow=True)
    draw(wide)
    draw(narrow)
    wide.narrow_layout = narrow
    return wide


def legend_width(entries: Iterable[str]) -> float:
    """The width of a legend in one row."""
    return math.fsum(_KEY + text_width(label, 12) + _KEY_GAP for label in entries) - _KEY_GAP


def dark_theme(shapes: Sequence[Shape]) -> str:
    """CSS that gives these shapes' colours their dark counterparts, where the page is dark."""
    paints = {
        "fill": {PAPER, *(shape.fill for shape in shapes)},
        "stroke": {shape.stroke for shape in shapes if isinstance(shape, Box | Path)},
    }
    rules = (
        f".mb-svg [{paint}='{colour}']{{{paint}:light-dark({colour},{in_dark(colour)})}}"
        for paint, colours in paints.items()
        for colour in sorted(colours)
        if in_dark(colour) != colour
    )
    return f"@media screen{{{''.join(rules)}}}"


class Product:
    """Three matrices with their `names`, placed so that A and B meet C along the side they share.

    A unit of `shape` is as long as `tallest` and the canvas's width allow. It sets the height.
    """

    def __init__(
        self,
        canvas: Canvas,
        shape: tuple[float, float, float],
        names: tuple[str, str, str],
        tallest: float = 330,
    ) -> None:
        m, n, k = shape
        room = canvas.fit(500, canvas.width - 2 * MARGIN - _MATRIX_GAP)
        self.scale = scale = min(tallest / (m + k), room / (n + k))
        left, top = (canvas.width - (n + k) * scale - _MATRIX_GAP) / 2, canvas.fit(12, 26)
        inner, lower = left + k * scale + _MATRIX_GAP, top + k * scale + _MATRIX_GAP
        right, bottom = inner + n * scale, lower + m * scale
        self.corners = {"A": (left, lower), "B": (inner, top), "C": (inner, lower)}
        self.sizes = {"A": (m, k), "B": (k, n), "C": (m, n)}
        if canvas.narrow:
            canvas.text(right, top - 12, names[1], 13, "end")
            canvas.text(min(left, 50), bottom + 14, names[0], 13)
            canvas.text(max(right, canvas.width - 50), bottom + 14, names[2], 13, "end")
        else:
            canvas.text(left - 10, (lower + bottom) / 2, names[0], 13, "end")
            canvas.text(right + 10, top + k * scale / 2, names[1], 13)
            canvas.text(right + 10, (lower + bottom) / 2, names[2], 13)
        canvas.height = bottom + canvas.fit(14, 28)

    def area(
        self, matrix: str, row: float, col: float, rows: float, cols: float
    ) -> tuple[float, float, float, float]:
        """The x, y, width and height of a piece of "A", "B" or "C", cut off at its edge."""
        (x, y), (height, width), scale = self.corners[matrix], self.sizes[matrix], self.scale
        rows, cols = min(rows, height - row), min(cols, width - col)
        return x + col * scale, y + row * scale, cols * scale, rows * scale

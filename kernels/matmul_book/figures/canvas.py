"""A list of shapes that becomes SVG, the same to the byte on every machine, and a PNG."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

from matmul_book.figures.palette import INK, PAPER, ink_on

WIDTH = 720
FONT = "system-ui,-apple-system,'Segoe UI',Roboto,Helvetica,Arial,sans-serif"
CHARACTER = 0.6  # the width of a character, in font sizes, in the widest of those fonts

Point = tuple[float, float]


def _number(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str
    stroke: str
    pick: int | None  # in a live figure, pointing at the box moves the first control here

    def svg(self) -> str:
        x, y, width, height = map(_number, self[:4])
        stroke = f' stroke="{self.stroke}"' * (self.stroke != "none")
        pick = f' data-pick="{self.pick}"' * (self.pick is not None)
        place = f'x="{x}" y="{y}" width="{width}" height="{height}"'
        return f'<rect {place} fill="{self.fill}"{stroke}{pick}/>'


class Text(NamedTuple):
    x: float
    y: float  # of the middle of the line
    text: str
    size: float
    anchor: str
    fill: str
    bold: bool

    def svg(self) -> str:
        style = f' text-anchor="{self.anchor}"' * (self.anchor != "start")
        style += ' font-weight="600"' * self.bold
        return (
            f'<text x="{_number(self.x)}" y="{_number(self.y + 0.35 * self.size)}" '
            f'font-size="{_number(self.size)}" fill="{self.fill}"{style}>{escape(self.text)}</text>'
        )


class Path(NamedTuple):
    points: tuple[Point, ...]
    stroke: str
    width: float
    fill: str
    dashed: bool

    def svg(self) -> str:
        points = " ".join(f"{_number(x)},{_number(y)}" for x, y in self.points)
        dashes = ' stroke-dasharray="5 4"' * self.dashed
        return (
            f'<polyline points="{points}" fill="{self.fill}" stroke="{self.stroke}" '
            f'stroke-width="{_number(self.width)}" stroke-linejoin="round"{dashes}/>'
        )


@dataclass
class Canvas:
    """Coordinates are pixels from the top left."""

    height: float
    width: float = WIDTH
    shapes: list[Box | Text | Path] = field(default_factory=list)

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
        """A rectangle, with its label in the middle if that fits."""
        self.shapes.append(Box(x, y, width, height, fill, stroke, pick))
        if (words := str(label)) and len(words) * size * CHARACTER <= width and size <= height:
            ink = INK if fill == "none" else ink_on(fill)
            self.text(x + width / 2, y + height / 2, words, size, "middle", ink)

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
        self.shapes.append(Text(x, y, str(text), size, anchor, fill, bold))

    def line(
        self, points: Iterable[Point], stroke: str = INK, width: float = 1, dashed: bool = False
    ) -> None:
        self.shapes.append(Path(tuple(points), stroke, width, "none", dashed))

    def polygon(self, points: Sequence[Point], fill: str) -> None:
        self.shapes.append(Path((*points, points[0]), fill, 1, fill, False))

    def dot(self, x: float, y: float, fill: str, radius: float = 4) -> None:
        angles = (i * math.pi / 6 for i in range(12))
        self.polygon([(x + radius * math.cos(a), y + radius * math.sin(a)) for a in angles], fill)

    def arrow(self, start: Point, end: Point, stroke: str = INK) -> None:
        heading = math.atan2(end[1] - start[1], end[0] - start[0])
        barbs = [
            (end[0] - 8 * math.cos(heading + turn), end[1] - 8 * math.sin(heading + turn))
            for turn in (-0.4, 0.4)
        ]
        self.line([start, end], stroke, 1.5)
        self.polygon([end, *barbs], stroke)

    def legend(self, x: float, y: float, entries: dict[str, str]) -> None:
        for label, colour in entries.items():
            self.box(x, y - 6, 12, 12, colour)
            self.text(x + 17, y, label, 12)
            x += 40 + len(label) * 12 * CHARACTER

    def svg(self) -> str:
        size = f'width="{_number(self.width)}" height="{_number(self.height)}"'
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{FONT}" '
            f'viewBox="0 0 {_number(self.width)} {_number(self.height)}">'
            f'<rect {size} fill="{PAPER}"/><g>{"".join(x.svg() for x in self.shapes)}</g></svg>'
        )

    def png(self) -> bytes:
        """Drawn straight on matplotlib's rasteriser, at one and a half pixels to the unit."""
        from matplotlib import colors, font_manager, image, path, transforms
        from matplotlib.backends.backend_agg import RendererAgg

        scale = 1.5
        size = round(self.width * scale), round(self.height * scale)
        renderer: Any = RendererAgg(*size, 72 * scale)  # type: ignore[no-untyped-call]
        flip = transforms.Affine2D().scale(scale, -scale).translate(0, renderer.height)
        for shape in (Box(0, 0, self.width, self.height, PAPER, "none", None), *self.shapes):
            pen = renderer.new_gc()
            if isinstance(shape, Text):
                font = font_manager.FontProperties(
                    size=shape.size, weight=700 if shape.bold else 400
                )
                length = renderer.get_text_width_height_descent(shape.text, font, False)[0]
                x = shape.x * scale - length * ("start", "middle", "end").index(shape.anchor) / 2
                pen.set_foreground(shape.fill)
                renderer.draw_text(
                    pen, x, (shape.y + 0.35 * shape.size) * scale, shape.text, font, 0
                )
                continue
            if isinstance(shape, Box):
                x, y, right, bottom = *shape[:2], shape.x + shape.width, shape.y + shape.height
                corners = (x, y), (right, y), (right, bottom), (x, bottom), (x, y)
                shape = Path(corners, shape.stroke, shape.stroke != "none", shape.fill, False)
            pen.set_foreground(shape.stroke)
            pen.set_linewidth(shape.width)
            if shape.dashed:
                pen.set_dashes(0, [5, 4])
            fill = None if shape.fill == "none" else colors.to_rgba(shape.fill)
            renderer.draw_path(pen, path.Path(shape.points), flip, fill)
        file = io.BytesIO()
        image.imsave(file, renderer.buffer_rgba(), format="png", metadata={"Software": ""})
        return file.getvalue()

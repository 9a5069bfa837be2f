"""Axes on a canvas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matmul_book.figures.canvas import Canvas, Point
from matmul_book.figures.palette import FAINT, MUTED


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]  # the first and the last are the axis's ends
    log: bool = False

    @classmethod
    def up_to(cls, title: str, largest: float) -> "Axis":
        """From zero, in about five round steps."""
        unit = 10.0 ** math.floor(math.log10(largest / 5))
        step = next(unit * m for m in (1, 2, 2.5, 5, 10) if unit * m * 6 >= largest)
        return cls(title, [round(i * step, 10) for i in range(math.ceil(largest / step) + 1)])

    def share(self, value: float) -> float:
        scale = math.log if self.log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)


@dataclass(frozen=True)
class Plot:
    canvas: Canvas
    x: Axis
    y: Axis
    left: float = 60
    right: float = 690
    top: float = 40

    def __post_init__(self) -> None:
        canvas = self.canvas
        for tick in self.y.ticks:
            y = self.at(self.x.ticks[0], tick)[1]
            canvas.line([(self.left, y), (self.right, y)], FAINT)
            canvas.text(self.left - 8, y, f"{tick:,g}", 12, "end", MUTED)
        for tick in self.x.ticks:
            x, y = self.at(tick, self.y.ticks[0])
            canvas.line([(x, y), (x, y + 4)], MUTED)
            canvas.text(x, y + 15, f"{tick:g}", 12, "middle", MUTED)
        canvas.text((self.left + self.right) / 2, canvas.height - 14, self.x.title, 13, "middle")
        canvas.text(self.left - 45, self.top - 22, self.y.title, 13)

    def at(self, x: float, y: float) -> Point:
        bottom = self.canvas.height - 52
        return (
            self.left + self.x.share(x) * (self.right - self.left),
            bottom - self.y.share(y) * (bottom - self.top),
        )

    def series(self, data: Sequence[Point], colour: str, dots: bool = True) -> None:
        points = [self.at(*point) for point in data]
        self.canvas.line(points, colour, 2)
        for point in points if dots else ():
            self.canvas.dot(*point, colour, 3.5)


def bars(rows: Sequence[tuple[str, float, str, str]], end: float | None = None) -> Canvas:
    """A bar for each (label, value, colour, note), to a scale that ends at `end`."""
    left, room = 20 + 7.4 * max(len(row[0]) for row in rows), 250
    notes = 16 + 7.2 * max(len(row[3]) for row in rows)
    canvas = Canvas(20 + 32 * len(rows), round(left + room + notes))
    end = end or max(row[1] for row in rows) or 1
    for i, (label, value, colour, note) in enumerate(rows):
        y, length = 26 + 32 * i, max(1.5, room * value / end)
        canvas.text(left - 10, y, label, 13, "end")
        canvas.box(left, y - 11, length, 22, colour)
        canvas.text(left + length + 8, y, note, 12)
    return canvas

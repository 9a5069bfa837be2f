"""Axes on a canvas, and the usual charts: lines, bars and schedules."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from matmul_book.figures.canvas import MARGIN, WIDTH, Canvas, both_layouts, legend_width
from matmul_book.figures.palette import FAINT, INK, MUTED, PAPER, tint
from matmul_book.figures.shapes import LEADING, SMALLEST, Dot, Path, Point, Text, text_width, wrap

Bar = tuple[str, float, str, str]  # label, value, colour, note
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_LONGEST_BAR = 250
_MOST_DOTS = 16  # a line through more points than this has no dots
# Where a point's name may go, best first: across, down, and its anchor.
_AROUND = (
    *((11, 0, "start"), (-11, 0, "end"), (0, -16, "middle"), (0, 18, "middle")),
    *((9, -13, "start"), (-9, -13, "end"), (9, 15, "start"), (-9, 15, "end")),
)
_BEARINGS = [i * math.tau / 12 for i in range(12)]
_CLEAR = 9  # from the middle of a name of one letter to the end of its line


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

    def labels(self, style: str = "g") -> list[str]:
        """The ticks as text: as powers of ten, where they are those and some are very small."""
        if self.log and self.ticks[0] < 1e-4:
            powers = [round(math.log10(tick), 6) for tick in self.ticks]
            if all(power.is_integer() for power in powers):
                return [
                    "10" + f"{power:g}".translate(_RAISED) if power else "1" for power in powers
                ]
        return [format(tick, style) for tick in self.ticks]

    def share(self, value: float) -> float:
        scale = math.log if self.log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)


class Plot:
    """Axes with their titles and legend, from `top` down. The canvas grows to hold them.

    `height` is that of the area inside the axes. `across` is the part of the canvas's width that
    the whole takes, where that is not all of it.
    """

    def __init__(
        self,
        canvas: Canvas,
        x: Axis,
        y: Axis,
        legend: Mapping[str, str] | None = None,
        height: float = 208,
        top: float = 0,
        across: tuple[float, float] | None = None,
    ) -> None:
        self.canvas, self.x, self.y = canvas, x, y
        start, end = across or (0, canvas.width)
        start, labels = start + canvas.fit(15, MARGIN), y.labels(",g")
        self.left = start + 8 + max(text_width(label, 12) for label in labels)
        self.right, line = end - canvas.fit(30, 18), top + 16
        if legend:
            beside = self.right - legend_width(legend)
            if beside > start + text_width(y.title, 13) + 24:
                canvas.legend(beside, line, legend)
            else:
                line = canvas.legend(start, line, legend) + 25
        canvas.text(start, line, y.title)
        self.top, self.bottom = line + 24, line + 24 + height
        for tick, label in zip(y.ticks, labels, strict=True):
            level = self.at(x.ticks[0], tick)[1]
            canvas.line([(self.left, level), (self.right, level)], FAINT)
            canvas.text(self.left - 8, level, label, 12, "end", MUTED)
        places = dict(
            zip((self.at(tick, y.ticks[0])[0] for tick in x.ticks), x.labels(), strict=True)
        )
        for place in places:
            canvas.line([(place, self.bottom), (place, self.bottom + 4)], MUTED)
        canvas.ticks(self.bottom + 16, places, gap=6)
        middle, room = (self.left + self.right) / 2, self.right - self.left + 24
        last = canvas.paragraph(middle, self.bottom + 38, x.title, room, 13, "middle")
        canvas.height = max(canvas.height, last + 14)

    def at(self, x: float, y: float) -> Point:
        return (
            self.left + self.x.share(x) * (self.right - self.left),
            self.bottom - self.y.share(y) * (self.bottom - self.top),
        )

    def series(self, data: Sequence[Point], colour: str, dots: bool = True) -> None:
        points = [self.at(*point) for point in data]
        self.canvas.line(points, colour, 2)
        for point in points if dots else ():
            self.canvas.dot(*point, colour, 3.5)

    def guide(self, data: Sequence[Point]) -> None:
        """A dashed line to compare the series with."""
        self.canvas.line([self.at(*point) for point in data], INK, 1.2, dashed=True)

    def label(self, point: Point, words: str, away: float = 0) -> None:
        """Name a point, where the name covers the least and seems to name no other dot.

        In a crowd, put it so far `away`, at the end of a line, which passes the fewest dots.
        """
        shapes, (x, y) = self.canvas.shapes, point
        taken = [(*s.span, s.y, s.size / 2) for s in shapes if isinstance(s, Text)]
        dots = [s for s in shapes if isinstance(s, Dot)]
        taken += [(s.x - s.radius, s.x + s.radius, s.y, s.radius) for s in dots]
        others = [s[:2] for s in dots if math.dist(s[:2], point) > 2 * s.radius]
        lines = (s.points for s in shapes if isinstance(s, Path) and s.stroke != FAINT)
        for (x0, y0), (x1, y1) in (segment for line in lines for segment in pairwise(line)):
            count = math.ceil(math.dist((x0, y0), (x1, y1)) / 4) or 1
            for share in (i / count for i in range(count)):
                along = x0 + share * (x1 - x0)
                taken.append((along, along, y0 + share * (y1 - y0), 0))

        def clashes(text: Text) -> float:
            left, right = text.span
            outside = left < self.left or right > self.canvas.right or text.y > self.bottom - 6
            centre = (left + right) / 2, text.y
            astray = any(math.dist(centre, dot) < math.dist(centre, point) for dot in others)
            covered = sum(
                left < end and start < right and abs(text.y - middle) < half + 7
                for start, end, middle, half in taken
            )
            if not away:
                return outside + astray + covered
            line = [(x + i / 8 * (text.x - x), y + i / 8 * (text.y - y)) for i in range(2, 9)]
            passed = sum(1 / (1 + math.dist(a, b)) ** 2 for a in line for b in others)
            return outside + covered + passed

        ring = [(away * math.sin(x), away * math.cos(x), "middle") for x in _BEARINGS]
        places = [
            Text(x + across, y + down, words, 12, anchor, INK, False)
            for across, down, anchor in (ring if away else _AROUND)
        ]
        shapes.append(best := min(places, key=clashes))
        if away:
            across = (text_width(words, 12) - 7) / 2 * abs(best.x - x) / away
            share = 1 - (_CLEAR + across) / away
            self.canvas.line([point, (x + share * (best.x - x), y + share * (best.y - y))])


def line_chart(
    x: Axis, y: Axis, lines: Mapping[str, tuple[Sequence[Point], str]], guide: Sequence[Point] = ()
) -> Canvas:
    """A line through each name's points in its colour, and a legend of the names."""

    def draw(canvas: Canvas) -> None:
        plot = Plot(canvas, x, y, {name: colour for name, (_, colour) in lines.items()})
        if guide:
            plot.guide(guide)
        for points, colour in lines.values():
            plot.series(points, colour, dots=len(points) <= _MOST_DOTS)

    return both_layouts(draw)


def bars(rows: Sequence[Bar], end: float | None = None) -> Canvas:
    """A bar for each (label, value, colour, note), to a scale that ends at `end`."""
    end = end or max(row[1] for row in rows) or 1
    shares = [(label, value / end, colour, note) for label, value, colour, note in rows]
    return both_layouts(lambda canvas: canvas.fit(_bars_beside, _bars_below)(canvas, shares))


def _length(share: float, room: float) -> float:
    """The least bar can be seen, but zero has none."""
    return max(1.5, share * room) if share else 0


def _bars_beside(canvas: Canvas, rows: Sequence[Bar]) -> None:
    notes = 20 + max(text_width(row[3], 12) for row in rows)
    labels = min(max(text_width(row[0], 13) for row in rows), WIDTH - _LONGEST_BAR - notes - 24)
    left, top = labels + 24, 10.0
    for label, share, colour, note in rows:
        lines, length = wrap(label, labels, 13), _length(share, _LONGEST_BAR)
        top -= 7 * (not label)  # it goes with the bar above
        height = 32 + (len(lines) - 1) * 13 * LEADING
        y, top = top + height / 2, top + height
        canvas.lines(left - 10, y, lines, 13, "end")
        canvas.box(left, y - 11, length, 22, colour)
        canvas.text(left + length + 8, y, note, 12)
    canvas.width, canvas.height = round(left + _LONGEST_BAR + notes), top + 10


def _bars_below(canvas: Canvas, rows: Sequence[Bar]) -> None:
    """Each bar has the whole width, below its label and its note."""
    room, y = canvas.right - MARGIN, 14.0
    for label, share, colour, note in rows:
        y -= 6 * (not label)  # it goes with the bar above
        y = canvas.paragraph(MARGIN, y, label, room - text_width(note, 12) - 10, 12)
        canvas.text(canvas.right, y, note, 12, "end", MUTED)
        canvas.box(MARGIN, y + 10, room, 13, tint(FAINT, 0.5))
        canvas.box(MARGIN, y + 10, _length(share, room), 13, colour)
        y += 40
    canvas.height = y - 8


def in_words(rows: Sequence[Bar]) -> str:
    """For those who cannot see the bars."""
    return "; ".join(f"{label}: {note}" for label, *_, note in rows)


class Job(NamedTuple):
    start: float
    length: float
    fill: str
    label: str = ""  # where it does not fit, its last word stands for it


Schedule = Mapping[str, Sequence[Job]]  # by track


def schedules(
    plans: Mapping[str, Schedule], legend: Mapping[str, str], axis: str = "time"
) -> Canvas:
    """Plans by title, one below the other and on one scale, which has no numbers."""
    ends = {
        title: max(job.start + job.length for jobs in plan.values() for job in jobs)
        for title, plan in plans.items()
    }

    def draw(canvas: Canvas) -> None:
        left, size = canvas.fit((104, 12), (82, 11))
        scale = (canvas.right - left) / max(ends.values())
        y = canvas.legend(canvas.fit(left, MARGIN), 16, legend) + 8
        for title, plan in plans.items():
            y = canvas.paragraph(MARGIN, y + 18, title, canvas.right - MARGIN, 13, bold=True) + 14
            for track, jobs in plan.items():
                canvas.text(left - 8, y + 11, track, size, "end")
                canvas.box(left, y, scale * ends[title], 22, FAINT, PAPER)
                for start, length, fill, label in jobs:
                    if text_width(label, SMALLEST) >= scale * length - 0.5:
                        label = label.rpartition(" ")[2]
                    canvas.box(
                        left + scale * start, y, scale * length, 22, fill, PAPER, label, size
                    )
                y += 24
        canvas.text(canvas.right, y + 12, f"{axis} →", 12, "end", MUTED)
        canvas.height = y + 28

    return both_layouts(draw)

"""What a drawing is made of: each shape's SVG, and the room that text takes."""

import math
import re
import unicodedata
from functools import lru_cache
from html import escape
from typing import NamedTuple

Point = tuple[float, float]
ANCHORS = {"start": 0.0, "middle": 0.5, "end": 1.0}  # the share of a text that lies left of its x
BASELINE = 0.35  # how far below the middle of a line its letters stand, in font sizes
_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
FONT = "system-ui,-apple-system,'Segoe UI',Roboto,Helvetica,Arial,sans-serif"
SMALLEST = 10  # the least font size that a figure uses
LEADING = 1.25  # from one line to the next, in font sizes

# Widths in font sizes, rounded up from DejaVu Sans, the widest font that FONT commonly leads to.
_WIDTHS = {
    character: width
    for width, characters in {
        0.28: "ijl'",
        0.33: " .,:;/|IJ",
        0.40: "ft()[]-!",
        0.42: "r‹›⁰¹²³⁴⁵⁶⁷⁸⁹",
        0.55: 'csz_–"⁻',
        0.62: "aeokvxyFLPT",
        0.64: "bdghnpqu0123456789ESY",
        0.70: "ABCKRVXZ",
        0.84: "DGHNOQUw+=×<>&#←→↑",
    }.items()
    for character in characters
}
_BOLD = 1.16


def number(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")


def printable(text: object) -> str:
    """One control character would make a browser refuse the whole SVG."""
    return _NOT_XML.sub(" ", str(text))


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str
    stroke: str
    pick: int | None  # in a live figure, pointing at the box moves the first control here

    def svg(self) -> str:
        x, y, width, height = map(number, self[:4])
        stroke = f' stroke="{self.stroke}"' if self.stroke != "none" else ""
        pick = f' data-pick="{self.pick}"' if self.pick is not None else ""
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

    @property
    def span(self) -> tuple[float, float]:
        """Its left and right ends."""
        width = text_width(self.text, self.size, self.bold)
        left = self.x - width * ANCHORS[self.anchor]
        return left, left + width

    def svg(self) -> str:
        style = f' text-anchor="{self.anchor}"' if self.anchor != "start" else ""
        style += ' font-weight="600"' if self.bold else ""
        return (
            f'<text x="{number(self.x)}" y="{number(self.y + BASELINE * self.size)}" '
            f'font-size="{number(self.size)}" fill="{self.fill}"{style}>{escape(self.text)}</text>'
        )


class Path(NamedTuple):
    points: tuple[Point, ...]
    stroke: str
    width: float
    fill: str
    dashed: bool

    def svg(self) -> str:
        points = " ".join(f"{number(x)},{number(y)}" for x, y in self.points)
        style = f' stroke-width="{number(self.width)}"' if self.width != 1 else ""
        style += ' stroke-linejoin="round"' if len(self.points) > 2 else ""
        style += ' stroke-dasharray="5 4"' if self.dashed else ""
        return f'<polyline points="{points}" fill="{self.fill}" stroke="{self.stroke}"{style}/>'


class Dot(NamedTuple):
    x: float
    y: float
    radius: float
    fill: str

    def svg(self) -> str:
        x, y, radius = map(number, self[:3])
        return f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{self.fill}"/>'


Shape = Box | Text | Path | Dot


@lru_cache(4096)
def text_width(text: str, size: float, bold: bool = False) -> float:
    """It is worked out with no font at hand, so that every machine agrees."""
    letters = (letter for letter in text if not unicodedata.combining(letter))
    # Python's own sum rounds differently from 3.12 on, which can move a shape.
    return math.fsum(_WIDTHS.get(x, 1.0) for x in letters) * size * (_BOLD if bold else 1)


def wrap(text: str, width: float, size: float, bold: bool = False) -> list[str]:
    """`text` in lines that fit `width`. A word is cut only if it is longer than a line."""
    lines = [""]
    for word in text.split():
        joined = f"{lines[-1]} {word}".lstrip()
        if text_width(joined, size, bold) <= width:
            lines[-1] = joined
            continue
        lines += [""] if lines[-1] else []
        for letter in word:
            if lines[-1] and text_width(lines[-1] + letter, size, bold) > width:
                lines.append("")
            lines[-1] += letter
    return lines


def label_lines(text: str, width: float, height: float, size: float) -> tuple[list[str], float]:
    """The lines and font size of a label in a box: shrunk, or else wrapped, or else left out."""
    sizes = [size - less for less in range(int(max(0, size - SMALLEST)) + 1)]
    for trial in sizes:
        if text_width(text, trial) <= width and trial <= height:
            return [text], trial
    for trial in sizes:
        lines = wrap(text, width, trial)
        whole_words = " ".join(lines) == text and len(lines) > 1
        if whole_words and len(lines) * trial * LEADING <= height:
            return lines, trial
    return [], size

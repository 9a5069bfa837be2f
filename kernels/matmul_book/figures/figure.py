"""A drawing with its caption, as a notebook and the book show it."""

import base64
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib import resources
from itertools import product
from pathlib import Path
from typing import Any

from matmul_book.benchmark.files import write_whole
from matmul_book.figures.canvas import WIDTH, Canvas, dark_theme
from matmul_book.figures.shapes import Shape, printable

RESULTS_ATTRIBUTE = "data-results"  # by which the book finds out what results a page shows
_LEAST_SCALE = 0.9  # where the wide layout would shrink further, the narrow one is shown
_PAGE_MARGINS = 40  # what a window has beyond a figure's room, for want of a script to measure it


@dataclass(frozen=True)
class Control:
    """A slider over some values. `still` is for paper, where `start` would show little."""

    name: str
    values: Sequence[Any]
    start: Any
    labels: Sequence[str] | None = None
    still: Any = None


@dataclass(frozen=True, repr=False)
class Figure:
    """Shows itself as the last line of a notebook cell. `save` writes it to a file."""

    canvas: Canvas
    caption: str
    alt: str
    measured: bool = False
    warning: str | None = None
    live: dict[str, Any] | None = None
    sources: dict[str, list[str]] | None = None  # for each card, the results that are drawn

    def __repr__(self) -> str:
        return f"<Figure: {self.alt}>"

    def save(self, path: str | Path) -> None:
        """Write a new .svg or .png file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".svg", ".png"):
            raise ValueError(f"a figure is saved as .svg or .png, not {str(path)!r}")
        data = self.canvas.svg().encode() if suffix == ".svg" else self.canvas.png()
        write_whole(Path(path), data, replace=False)

    def _repr_html_(self) -> str:
        """The still picture, which a script replaces where the figure is live and scripts run."""
        least = round(_LEAST_SCALE * self.canvas.width)
        narrow = "".join(
            f'<source media="(max-width:{least + _PAGE_MARGINS}px)" srcset="{_address(layout)}">'
            for layout in self.canvas.layouts[1:]
        )
        kinds = "mb-figure mb-measured" if self.measured else "mb-figure"
        parts = [
            f'<figure class="{kinds}"{results_attribute(self.sources)} style="margin:0.5em 0">',
            f'<div class="mb-picture" data-narrow-below="{least}"><picture>{narrow}',
            f'<img class="dark-light" alt="{escape(printable(self.alt))}" '
            f'style="max-width:100%;height:auto" src="{_address(self.canvas)}"></picture></div>',
            f'<figcaption style="max-width:{WIDTH}px">',
            f"{escape(printable(self.caption))}</figcaption>",
            _stale_notice(self.warning),
        ]
        if self.live:
            data = json.dumps(self.live, separators=(",", ":")).replace("<", "\\u003c")
            parts.append(
                f'<script type="application/json">{data}</script><script>{script()}</script>'
            )
        return "".join(parts) + "</figure>"

    def _repr_png_(self) -> bytes:
        return self.canvas.png()


def script() -> str:
    """The JavaScript that brings a page's figures to life."""
    return resources.files(__package__).joinpath("live.js").read_text(encoding="utf-8")


def _address(canvas: Canvas) -> str:
    """An image is all of a drawing that an untrusted notebook will show."""
    return "data:image/svg+xml;base64," + base64.b64encode(canvas.svg(True).encode()).decode()


def results_attribute(sources: dict[str, list[str]] | None) -> str:
    return f' {RESULTS_ATTRIBUTE}="{escape(json.dumps(sources))}"' if sources else ""


def _stale_notice(warning: str | None) -> str:
    return f'<p class="mb-stale"><strong>{escape(warning)}</strong></p>' if warning else ""


def live(draw: Callable[..., Figure], *controls: Control) -> Figure:
    """`draw` as a still picture, with a frame ready for every setting of its controls.

    Frames share most shapes, so each shape is stored once and a frame lists runs of them,
    for each layout.
    """
    pool: dict[Shape, int] = {}
    frames = []
    for setting in product(*(control.values for control in controls)):
        figure = draw(*setting)
        runs = [_runs(layout.shapes, pool) for layout in figure.canvas.layouts]
        frames.append({"runs": runs, "caption": figure.caption, "alt": figure.alt})
    stills = [x.start if x.still is None else x.still for x in controls]
    sliders = [
        {
            "name": control.name,
            "labels": list(map(str, control.labels or control.values)),
            "start": list(control.values).index(control.start),
            "still": list(control.values).index(value),
        }
        for control, value in zip(controls, stills, strict=True)
    ]
    still = draw(*stills)
    shapes = [shape.svg().replace('"', "'") for shape in pool]  # JSON would escape each quote
    data = {"shapes": shapes, "style": dark_theme(list(pool)), "frames": frames}
    return replace(still, live=data | {"controls": sliders})


def _runs(shapes: Sequence[Shape], pool: dict[Shape, int]) -> list[int]:
    """The start and end of each run of `shapes` in `pool`, which gains those that it lacks."""
    runs: list[int] = []
    for shape in shapes:
        index = pool.setdefault(shape, len(pool))
        if runs and runs[-1] == index:
            runs[-1] += 1
        else:
            runs += [index, index + 1]
    return runs


def counted(count: int, noun: str) -> str:
    """For a caption: "1 warp", or "2 warps"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"

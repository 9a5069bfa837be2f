"""Estimated timelines, which are drawn in outline so that nobody takes them for measured ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import dist, prod
from pathlib import Path

from matmul_book import running
from matmul_book.benchmark import accuracy
from matmul_book.benchmark.bench import checked_shape
from matmul_book.benchmark.estimating import launches_of, multiplying, named_arguments, rounded
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import Shape, name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import Canvas, both_layouts
from matmul_book.figures.figure import Figure
from matmul_book.figures.plot import Axis, Plot
from matmul_book.figures.shapes import Point
from matmul_book.figures.timeline import draw_panels, legend_for, matmul_version, tracks_between
from matmul_book.gpu.readings import Span, Tracks
from matmul_book.ladder.versions import Version
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.timing.estimate import Estimate

__all__ = ["estimate_accuracy", "estimates"]


class EstimatedTimeline(Estimate):
    """An `Estimate` that shows itself as a figure, at the end of a notebook's cell."""

    @cached_property
    def figure(self) -> Figure:
        return estimates(self)

    def between(self, start: float, end: float) -> "EstimatedTimeline":
        """A closer look at these cycles."""
        return replace(self, tracks=tracks_between(_tracks(self), start, end))

    def save(self, path: str | Path) -> None:
        """Write the figure to a new .svg or .png file."""
        self.figure.save(path)

    def _repr_html_(self) -> str:
        return self.figure._repr_html_()

    def _repr_png_(self) -> bytes:
        return self.figure._repr_png_()


def estimate(
    launch: Launch | Sequence[Launch] | str | Version | None,
    card: str = "H100",
    *,
    shape: Shape | None = None,
    flop: float | None = None,
    registers: int | None = None,
) -> EstimatedTimeline:
    """Estimate how long a kernel takes, and what limits it. It needs no GPU.

    It changes no array, and does not check the result. The arrays may come from `np.empty`, unless
    their numbers steer the kernel. What the model does not cover raises `CannotEstimate`.

    Args:
        launch: Any `Launch` on NumPy arrays, or several, whose times add up; or a version of
            matmul; or None for what `matmul` picks.
        card: "H100" or "H200".
        shape: For a version or None, (M, N, K). The default is 4096³.
        flop: The useful operations, for `.tflops`. The default is 2MNK for a version, and otherwise
            all that the kernel does.
        registers: Each thread's, as in `mb.compile_report(launch).registers`. The default is a
            guess, from the numbers that a thread holds.
    """
    if launch is None or isinstance(launch, str | Version):
        size = checked_shape((4096,) * 3 if shape is None else shape)
        version = matmul_version(launch)
        flop = 2 * prod(size) if flop is None else flop
        launches = launches_of(multiplying(version), named_arguments(None, size))
        found = running.estimate(launches, card, flop=flop, registers=registers)
        found = replace(found, name=f"{version.label if version else TUNED}, {name_shape(size)}")
    elif shape is None:
        found = running.estimate(launch, card, flop=flop, registers=registers)
    else:
        raise TypeError("shape is for a version of matmul: a Launch has its arrays already")
    return EstimatedTimeline(**vars(found))


def estimates(*shown: Estimate, names: Sequence[str] | None = None) -> Figure:
    """Estimated timelines on one scale, such as those of a kernel before and after a change.

    Args:
        shown: What `mb.estimate` returned.
        names: A title for each, in place of its kernel's name.
    """
    if not shown or not all(isinstance(x, Estimate) for x in shown):
        raise TypeError("estimates takes one or more results of mb.estimate")
    if names is not None and (isinstance(names, str) or len(names) != len(shown)):
        raise ValueError(f"names must be a list of {len(shown)}, one for each estimate")
    names = list(names or (x.name for x in shown))
    if len(set(names)) < len(names):
        names = [f"{i}. {name}" for i, name in enumerate(names, 1)]
    pairs = list(zip(names, shown, strict=True))
    panels = {f"{name}: {_speed(x)} on an {x.card}": _tracks(x) for name, x in pairs}
    error = max(x.usual_error for x in shown)
    banner = f"Estimated, not measured. Such times are usually within {error:.0%}."
    canvas = draw_panels(panels, legend_for(panels.values()), estimated=banner)
    facts = (
        [f"{name}: {x.sentence}" for name, x in pairs] if len(pairs) > 1 else [shown[0].sentence]
    )
    if len(pairs) == 2:
        ratio = shown[0].microseconds / shown[1].microseconds
        facts.insert(0, _compared(names[0], names[1], ratio, error))
    caption = f"An estimate, drawn for one block. {' '.join(facts)}"
    return Figure(canvas, caption, f"{banner} Timeline of {'; '.join(panels)}.")


def _tracks(found: Estimate) -> Tracks:
    return {name: [Span(*x) for x in spans] for name, spans in found.tracks.items()}


def _speed(found: Estimate) -> str:
    return f"about {rounded(found.microseconds)} µs" + (
        f", or {rounded(found.tflops)} TFLOP/s," if found.tflops >= 1 else ""
    )


def _compared(first: str, second: str, ratio: float, error: float) -> str:
    if 1 / (1 + error) < ratio < 1 + error:
        return "The two are closer than the estimate can tell apart."
    return f"{second} has about {ratio:.2f} times the speed of {first}."


def estimate_accuracy() -> Figure:
    """Estimated against measured times, for launches that the estimate was not fitted to."""
    rows = accuracy.load()
    colours = dict(zip(accuracy.GROUPS, (ink.BLUE, ink.ORANGE, ink.GREEN), strict=True))
    ends = 3, 10_000
    times, ratios = [ends[0], 10, 100, 1000, ends[1]], [0.4, 0.5, 0.7, 1, 1.4, 2]

    def draw(canvas: Canvas) -> None:
        across = Axis("measured, µs", times, log=True)
        whole = Plot(canvas, across, Axis("estimated, µs", times, log=True), colours, 260)
        up = Axis("estimated / measured", ratios, log=True)
        close = Plot(canvas, across, up, height=280, top=canvas.height)
        whole.series([(x, x) for x in ends], ink.GREY, dots=False)
        close.series([(x, 1) for x in ends], ink.GREY, dots=False)
        for x in sorted(rows, key=lambda x: -accuracy.GROUPS.index(x.group)):
            canvas.dot(*whole.at(x.measured, x.estimated), colours[x.group], 1.8)
            canvas.dot(*close.at(x.measured, 1 + x.error), colours[x.group], 1.8)
        worst = [(close.at(x.measured, 1 + x.error), colours[x.group]) for x in accuracy.worst()]
        names = defaultdict[Point, list[str]](list)  # dots that cannot be told apart share a line
        for number, (point, _) in enumerate(worst, 1):
            names[next((x for x in names if dist(x, point) < 4), point)].append(str(number))
        for point, numbers in names.items():
            close.label(point, ", ".join(numbers), away=40)
        for point, colour in worst:
            canvas.dot(*point, ink.INK, 3.4)
            canvas.dot(*point, colour, 2.2)

    cards = " and an ".join(dict.fromkeys(x.card for x in rows))
    caption = (
        f"{len(rows)} launches, timed on an {cards}. A perfect estimate would lie on the grey "
        "line. The lower chart is a closer look, and numbers the worst misses."
    )
    medians = (f"{x}: {accuracy.errors([y for y in rows if y.group == x])[0]:.0%}" for x in colours)
    return Figure(
        both_layouts(draw), caption, f"Scatter plot. Median errors: {'; '.join(medians)}."
    )

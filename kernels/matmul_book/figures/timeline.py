"""When one block loaded, multiplied and stored, by the GPU's own clock."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from matmul_book.benchmark.bench import checked_shape
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import Rows, Shape, name_shape
from matmul_book.benchmark.timeline import SHAPE, launch_of, random_product, read_clocks
from matmul_book.errors import Unavailable
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Figure
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import Axis
from matmul_book.gpu.readings import Span, Tracks, within
from matmul_book.ladder.versions import AttentionVersion, Version, configure
from matmul_book.ptx.launch import Launch

__all__ = ["draw_timelines", "timelines"]

_COLOURS = {
    "load": ink.LOAD,
    "multiply": ink.MULTIPLY,
    "store": ink.STORE,
    "compute": ink.ORANGE,
    "wait": ink.tint(ink.GREY, 0.45),
}
_LADDER_LEGEND = {"load": "load in flight", "multiply": "wgmma", "store": "epilogue"}
_ROW = 15
_LEAST_NUMBERED = 8.5  # a track of shorter spans would be numbered in patches, and so is left bare


@dataclass(frozen=True, repr=False, kw_only=True)
class Timeline(Figure):
    """What one block did when: a figure, with its data.

    Attributes:
        name: The kernel's.
        tracks: For each track's name, a list of `(kind, label, start, end)`, in clock cycles. The
            kinds are "load", "multiply", "store", "wait" and "compute".
        microseconds: The time of the whole launch, with L2 cold and no clock readings in it.
        slowdown: How many times as long it takes with them.
    """

    name: str
    tracks: Tracks
    microseconds: float
    slowdown: float

    @classmethod
    def of(
        cls, name: str, tracks: Tracks, caption: str, microseconds: float, slowdown: float = 1.0
    ) -> "Timeline":
        figure = _draw_alone(name, tracks), caption, f"Timeline of {name}. {caption}"
        return cls(*figure, name=name, tracks=tracks, microseconds=microseconds, slowdown=slowdown)

    def between(self, start: float, end: float) -> "Timeline":
        """A closer look at these cycles."""
        tracks = tracks_between(self.tracks, start, end)
        return replace(self, canvas=_draw_alone(self.name, tracks), tracks=tracks)


def tracks_between(tracks: Tracks, start: float, end: float) -> Tracks:
    tracks = {name: within(spans, start, end) for name, spans in tracks.items()}
    if start >= end or not any(tracks.values()):
        raise ValueError(f"nothing happened between cycles {start} and {end}")
    return tracks


def timeline(launch: Launch | str | Version | None, *, shape: Shape = SHAPE) -> Timeline:
    """Run a kernel on the GPU, and show what a block of median length did when.

    The compiler puts in the clock readings. The kernel runs several times, and its arrays end as
    one run would leave them. With no GPU it raises `Unavailable`.

    Args:
        launch: Any `Launch`; or a version of matmul; or None for the kernel that `matmul` picks.
        shape: For those two, (M, N, K) of a product of random matrices.
    """
    try:
        if isinstance(launch, Launch):
            name = launch.kernel.py_func.__name__
        else:
            version = matmul_version(launch)
            name = f"{version.label if version else TUNED}, {name_shape(checked_shape(shape))}"
            launch = launch_of(version, *random_product(shape))
        readings = read_clocks(launch)
    except Unavailable as error:
        raise Unavailable(f"a timeline needs a GPU's clock, and {error.cause}", error.fix) from None
    blocks = sorted(readings.blocks, key=lambda block: block.cycles)
    typical, slowdown = blocks[len(blocks) // 2], readings.with_clocks / readings.microseconds
    caption = (
        f"One block, {'whose readings fill their log after' if typical.cut_short else 'of'} "
        f"{typical.cycles:,} cycles. On the {readings.card}, the launch takes "
        f"{readings.microseconds:,.1f} µs, and {slowdown:.2f} times that with the clock readings."
    )
    return Timeline.of(name, typical.tracks(), caption, readings.microseconds, slowdown)


def matmul_version(given: str | Version | None) -> Version | None:
    version = None if given is None else configure(given)
    if isinstance(version, AttentionVersion):
        raise TypeError(f"for attention, pass mb.configure({given!r}).launch(q, k, v, out)")
    return version


def _draw_alone(name: str, tracks: Tracks) -> Canvas:
    return draw_panels({name: tracks}, legend_for([tracks]))


def legend_for(panels: Iterable[Tracks]) -> dict[str, str]:
    kinds = {span.kind for tracks in panels for spans in tracks.values() for span in spans}
    return {kind: kind for kind in _COLOURS if kind in kinds}


def rows_of(versions: Sequence[str], rows: Rows, name: str) -> Rows:
    """Of the study called `name`: these versions' rows, or with no versions all of them."""
    recorded = list(dict.fromkeys(row["version"] for row in rows))
    if unknown := set(versions) - set(recorded):
        raise ValueError(f"{name} were recorded for {recorded}, not for {sorted(unknown)}")
    return [row for row in rows if row["version"] in (versions or recorded)]


def panels_of(rows: Rows) -> dict[str, Tracks]:
    """Each version's tracks, from a study's rows, in which a track's key is `lane`."""
    panels: dict[str, Tracks] = {}
    for row in rows:
        label = "" if row["kind"] == "store" else row["step"]
        spans = panels.setdefault(row["version"].upper(), {}).setdefault(row["lane"], [])
        spans.append(Span(row["kind"], label, row["start"], row["end"]))
    return panels


def timelines(*versions: str, results: Source = None) -> Figure:
    """The recorded timelines of these versions: by default, V1, V2 and V4."""
    rows, figure = study(results, "timelines")
    drawn = draw_timelines(rows_of(versions, rows, "timelines"))
    return figure(drawn.canvas, drawn.caption, drawn.alt)


def draw_timelines(rows: Rows) -> Figure:
    """Rows from `matmul_book.benchmark.timeline.measure`, for one version or several."""
    panels, facts = panels_of(rows), []
    for name, tracks in panels.items():
        spans = [span for track in tracks.values() for span in track]
        total = max(span.end for span in spans)
        store = max(span.end - span.start for span in spans if span.kind == "store")
        facts.append(f"{name} takes {total:,} cycles, {store:,} of them in its epilogue")
    caption = (
        f"One block of a {name_shape(tuple(rows[0]['shape']))} product, from clock readings inside "
        f"the kernel; numbers are steps. {'; '.join(facts)}. The readings themselves cost a little "
        "time."
    )
    canvas = draw_panels(panels, _LADDER_LEGEND)
    return Figure(canvas, caption, "Timeline of loads, products and stores. " + caption)


def draw_panels(
    panels: Mapping[str, Tracks], legend: Mapping[str, str], estimated: str = ""
) -> Canvas:
    """Timelines on one scale, by title. `legend` has the words for each kind of span.

    With words for `estimated`, they head the drawing, and its bars are outlines.
    """
    spans = [span for tracks in panels.values() for track in tracks.values() for span in track]
    first, last = min((x.start for x in spans), default=0), max((x.end for x in spans), default=1)
    first = 0 if first < last / 10 else first

    def draw(canvas: Canvas) -> None:
        margin = canvas.fit(10, MARGIN)
        left, right = canvas.fit(104, MARGIN), canvas.right - canvas.fit(6, 0)

        def x(time: float) -> float:
            return left + (time - first) / (last - first) * (right - left)

        y = _draw_banner(canvas, margin, right, estimated) if estimated else 16
        y = canvas.legend(left, y, {words: _COLOURS[kind] for kind, words in legend.items()}) + 18
        for title, tracks in panels.items():
            canvas.line([(margin, y), (right, y)], ink.FAINT)
            y = canvas.paragraph(margin, y + 13, title, right - margin, 14, bold=True) + 11
            for name, track in tracks.items():
                if canvas.narrow:
                    canvas.text(left, y + 6, name, 11, fill=ink.MUTED)
                    y += _ROW
                else:
                    canvas.text(left - 8, y + _ROW / 2, name, 12, "end")
                in_pixels = [s._replace(start=x(s.start), end=x(s.end)) for s in track]
                y = _draw_track(canvas, in_pixels, y, bool(estimated))
            y += 8
        step = Axis.up_to("", (last - first) / 1e3).ticks[1]
        ticks = (i * step for i in range(-int(-first / 1e3 // step), int(last / 1e3 / step) + 1))
        _draw_axis(canvas, left, right, y, {x(1e3 * tick): f"{tick:g}" for tick in ticks})

    return both_layouts(draw)


def _draw_banner(canvas: Canvas, left: float, right: float, words: str) -> float:
    """In a dashed frame. Returns the y of the next line."""
    low = canvas.paragraph(left + 8, 19, words, right - left - 16, 13, bold=True) + 13
    canvas.line([(left, 6), (right, 6), (right, low), (left, low), (left, 6)], ink.MUTED, 1, True)
    return low + 18


def _draw_track(canvas: Canvas, spans: list[Span], top: float, outlined: bool) -> float:
    """Spans in pixels, in as many rows as their overlaps need. Returns the next track's top."""
    widths = [span.end - span.start for span in spans if span.label != ""]
    numbered = statistics.median(widths or [0]) >= _LEAST_NUMBERED
    ends: list[float] = []
    for kind, label, start, end in sorted(spans, key=lambda span: span.start):
        if kind in ("wait", "compute") and end - start < 1:
            continue
        row = next((i for i, x in enumerate(ends) if x <= start + 1e-6), len(ends))
        ends[row : row + 1] = [end]
        y, colour, number = top + row * _ROW, _COLOURS[kind], label if numbered else ""
        if outlined:
            canvas.box(
                start, y + 1, end - start, _ROW - 2, ink.tint(colour, 0.2), colour, number, 10
            )
        else:
            canvas.box(start, y, end - start, _ROW, colour, ink.PAPER, number, 10)
    return top + _ROW * max(1, len(ends)) + 4


def _draw_axis(
    canvas: Canvas, left: float, right: float, y: float, ticks: dict[float, str]
) -> None:
    canvas.line([(left, y), (right, y)], ink.MUTED)
    for x in ticks:
        canvas.line([(x, y), (x, y + 4)], ink.MUTED)
    canvas.ticks(y + 14, ticks)
    canvas.text((left + right) / 2, y + 34, "thousands of clock cycles", 13, "middle")
    canvas.height = y + 48

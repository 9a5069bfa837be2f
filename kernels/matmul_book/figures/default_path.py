"""Recorded results of the default path: the suite, layers, each idea, and the model's fit."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping
from itertools import product
from typing import Any, NamedTuple

from matmul_book.benchmark.cases import stored_choice
from matmul_book.benchmark.fingerprint import SUITE, TUNED
from matmul_book.benchmark.results import (
    SUITE_SHAPES,
    TRITON,
    UNALIGNED_SHAPES,
    name_order,
    name_shape,
)
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Figure
from matmul_book.figures.measured import Source, chart, opened, study
from matmul_book.figures.plot import Axis, Plot
from matmul_book.figures.shapes import Point, text_width
from matmul_book.general.choosing import choose
from matmul_book.general.cost import predict
from matmul_book.general.work import Work

__all__ = ["layer_sweep", "leads", "predictions", "suite"]

_ROW = 24
_SHARES = [0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.4]


class _Ratio(NamedTuple):
    label: str
    value: float
    colour: str
    written: str  # the value, as text
    note: str


def _draw_ratios(
    canvas: Canvas,
    rows: list[_Ratio],
    ticks: list[float],
    legend: Mapping[str, str],
    notes: str = "",
) -> Callable[[int, float], Point]:
    """A stem from 1 to each ratio. Returns a function from (row, ratio) to a point on the chart.

    A label and a note stand at the ends of their row or, where that is narrow, above it.
    """
    axis, pitch = Axis("", ticks, log=True), canvas.fit(_ROW, 38)
    left = canvas.fit(26 + max(text_width(row.label, 12) for row in rows), 16)
    right = (
        canvas.right
        - canvas.fit(62, 56)
        - canvas.fit(max(text_width(row.note, 11) for row in rows), 0)
    )
    y = canvas.legend(canvas.fit(left, MARGIN), 16, legend)
    first = y + canvas.fit(30, 58 if notes else 44)
    if notes:
        place = canvas.fit((right + 62, y), (canvas.right, y + 20))
        canvas.text(*place, notes, 12, canvas.fit("start", "end"), ink.MUTED)

    def at(row: int, ratio: float) -> Point:
        return left + axis.share(ratio) * (right - left), first + pitch * row

    for i, row in enumerate(rows):
        y = at(i, 1)[1]
        if canvas.narrow:
            canvas.line([(left, y), (right, y)], ink.FAINT)
            canvas.text(MARGIN, y - 16, row.label, 11)
            canvas.text(canvas.right, y - 16, row.note, 11, "end", ink.MUTED)
            canvas.text(canvas.right, y, row.written, 12, "end", bold=True)
        else:
            canvas.text(left - 12, y, row.label, 12, "end")
            canvas.text(right + 12, y, row.written, 12, bold=True)
            canvas.text(right + 62, y, row.note, 11, fill=ink.MUTED)
    last = at(len(rows) - 1, 1)[1]
    spans = [(y - 6, y + 6) for y in (at(i, 1)[1] for i in range(len(rows)))]
    for tick, (top, bottom) in product(ticks, canvas.fit([(first - 12, last + 12)], spans)):
        x = at(0, tick)[0]
        canvas.box(x - 0.5, top, 1, bottom - top, ink.MUTED if tick == 1 else ink.FAINT)
    canvas.ticks(last + canvas.fit(26, 20), {at(0, tick)[0]: f"{tick:g}" for tick in ticks})
    for i, row in enumerate(rows):
        canvas.line([at(i, 1), at(i, row.value)], row.colour, 3)
        canvas.dot(*at(i, row.value), row.colour, 4.5)
    canvas.height = last + 42
    return at


def _spanning(values: list[float], ticks: list[float]) -> list[float]:
    """Those ticks that it takes to span the values, and 1."""
    low, high = min(1, *values), max(1, *values)
    first = max((tick for tick in ticks if tick < low), default=round(low - 0.01, 2))
    last = min((tick for tick in ticks if tick > high), default=round(high + 0.01, 2))
    return [first, *(tick for tick in ticks if first < tick < last), last]


def suite(b_order: str = "C", results: Source = None) -> Figure:
    """The default path and Triton on each shape of the suite, as a share of cuBLAS."""
    found = opened(results)
    ours, timed = found.suite_ratios(b_order), found.of_suite()
    with_triton = TRITON in timed.on(SUITE_SHAPES[0], b_order)
    triton = found.suite_ratios(b_order, TRITON) if with_triton else {}
    ticks = _spanning([*ours.values(), *(max(0.71, x) for x in triton.values())], _SHARES)
    rows = [
        _Ratio(
            name_shape(shape),
            ratio,
            ink.BLUE if ratio >= 1 else ink.RED,
            f"{ratio:.3f}",
            str(choose(Work.dense(shape, b_order))),
        )
        for shape, ratio in ours.items()
    ]
    legend = {"ahead": ink.BLUE, "behind": ink.RED} | ({TRITON: ink.GREY} if triton else {})

    def draw(canvas: Canvas) -> None:
        at = _draw_ratios(canvas, rows, ticks, legend, "the model's choice")
        for row, ratio in enumerate(triton[shape] for shape in ours if triton):
            x, y = at(row, max(ticks[0], ratio))
            canvas.dot(x, y, ink.GREY, 3)
            if ratio < ticks[0]:
                canvas.box(x + 5, y - 7, 44, 14, ink.PAPER)
                canvas.text(x + 7, y, f"← {ratio:.2f}", 11, fill=ink.MUTED)

    worst = min(ours, key=ours.__getitem__)
    caption = (
        f"Share of cuBLAS in short bursts, with {name_order(b_order)}. The geometric mean is "
        f"{found.suite_mean(b_order):.3f}"
        + (f", and Triton's {found.suite_mean(b_order, TRITON):.3f}" if triton else "")
        + f". Our worst is {ours[worst]:.3f}, at {name_shape(worst)}. Not drawn, as their rows "
        "must be repacked: "
        + " and ".join(
            f"{name_shape(x)} at {timed.ratio(TUNED, x, b_order):.1f}" for x in UNALIGNED_SHAPES
        )
        + "."
    )
    return chart(
        both_layouts(draw), found, [SUITE], caption, "Dot chart, a row for each shape. " + caption
    )


def layer_sweep(results: Source = None) -> Figure:
    """The default path on two language models' layers, against M: back to back, and alone."""
    found = opened(results)
    shares = {"back to back": found.layer_ratios(), "alone": found.layer_ratios(alone=True)}
    lengths = sorted({m for m, _, _ in shares["alone"]})
    every = [x for some in shares.values() for x in some.values()]
    ticks = _spanning(every, [x / 10 for x in range(5, 16)])
    x = Axis("M, the number of tokens", [1, 8, 64, 512, 2048], log=True)
    legend = {"geometric mean": ink.BLUE, "worst to best layer": ink.tint(ink.BLUE, 0.25)}

    def draw(canvas: Canvas) -> None:
        top = canvas.legend(canvas.fit(15, MARGIN), 16, legend) + 14
        for i, (way, some) in enumerate(shares.items()):
            across = canvas.fit((i * canvas.width / 2, (i + 1) * canvas.width / 2), None)
            top = canvas.height if i and canvas.narrow else top
            plot = Plot(canvas, x, Axis(f"share of cuBLAS, {way}", ticks), None, 200, top, across)
            at = {m: [some[shape] for shape in some if shape[0] == m] for m in lengths}
            best, worst = ([plot.at(m, end(at[m])) for m in lengths] for end in (max, min))
            canvas.polygon(best + worst[::-1], legend["worst to best layer"])
            plot.guide([(1, 1), (2048, 1)])
            plot.series([(m, statistics.geometric_mean(at[m])) for m in lengths], ink.BLUE)

    models = " and ".join(dict.fromkeys(row["model"] for row in found.study("layers")))
    count = len({shape[1:] for shape in shares["alone"]})
    caption = f"{count} layers of {models}, in bfloat16 with B stored (N, K)." + "".join(
        f" {way.capitalize()}, the geometric mean is "
        f"{statistics.geometric_mean(some.values()):.3f} and the worst {min(some.values()):.2f}."
        for way, some in shares.items()
    )
    return chart(both_layouts(draw), found, ["layers"], caption, f"Line charts. {caption}")


def leads(results: Source = None, *, only: Collection[str] = ()) -> Figure:
    """What each of the tuned kernel's ideas gains by itself, on a shape that it is meant for.

    `only` names the rows to draw, where that is not all of them.
    """
    timed, figure = study(results, "leads")
    rows = sorted(timed, key=lambda row: -row["after"] / row["before"])
    if unknown := set(only) - set(names := [row["lead"] for row in rows]):
        raise ValueError(f"these results have no row {min(unknown)!r}; they have {names}")
    rows = [row for row in rows if row["lead"] in (only or names)]
    gains = [row["after"] / row["before"] for row in rows]
    ticks = _spanning(gains, [0.5, 0.7, 1, 1.5, 2, 3, 5, 8])
    legend = {"pays": ink.BLUE, "within 1%": ink.GREY, "costs": ink.RED}
    ratios = [
        _Ratio(
            row["lead"],
            gain,
            ink.BLUE if gain > 1.01 else ink.RED if gain < 0.99 else ink.GREY,
            f"×{gain:.2f}",
            name_shape(tuple(row["shape"])),
        )
        for row, gain in zip(rows, gains, strict=True)
    ]
    canvas = both_layouts(lambda canvas: _draw_ratios(canvas, ratios, ticks, legend))
    caption = (
        "Speed with one setting changed, over speed without, in short bursts with B column-major. "
        "The scale is logarithmic."
    )
    alt = "; ".join(f"{row.label}: {row.value:.2f}" for row in ratios)
    return figure(canvas, caption, f"Dot chart of gains. {alt}.")


def _timing(row: dict[str, Any]) -> tuple[dict[str, Any], float, float]:
    """A row of the study, with its predicted and its measured microseconds."""
    predicted = predict(Work.dense(row["shape"], row["b_order"]), stored_choice(row))
    return row, 1e6 * predicted, 2 * math.prod(row["shape"]) / row["tflops"] / 1e6


def regrets(results: Source = None) -> dict[tuple[int, ...], tuple[float, float]]:
    """For each unseen shape: the pick's speed over the best tried, and over cuBLAS's."""
    rows = opened(results).study("choices")
    return {
        tuple(pick["shape"]): (
            pick["tflops"] / max(row["tflops"] for row in rows if row["shape"] == pick["shape"]),
            pick["tflops"] / pick["cublas"],
        )
        for pick in rows
        if pick["picked"]
    }


def predictions(results: Source = None) -> Figure:
    """The cost model against measurements, on shapes that it was not fitted to."""
    rows, figure = study(results, "choices")
    timings, picks = list(map(_timing, rows)), regrets(results)
    times = [time for _, *pair in timings for time in pair]
    ticks = [5, 10, 20, 50, 100, 200, 500, 1000]
    ticks = [x for x in ticks if min(times) / 2.5 < x < max(times) * 2.5]
    x, y = (Axis(f"{title} microseconds", ticks, True) for title in ("predicted", "measured"))
    colours = dict(zip(picks, ink.CYCLE, strict=False))

    def draw(canvas: Canvas) -> None:
        plot = Plot(canvas, x, y, height=canvas.fit(308, 270), across=canvas.fit((0, 420), None))
        ends = [plot.at(tick, tick) for tick in (ticks[0], ticks[-1])]
        canvas.line(ends, ink.GREY, dashed=True)
        for row, *point in sorted(timings, key=lambda timing: timing[0]["picked"]):
            if row["picked"]:
                canvas.dot(*plot.at(*point), ink.INK, 5.5)
            canvas.dot(*plot.at(*point), colours[tuple(row["shape"])], 3.5)
        left, top, pitch = canvas.fit((414, 64, 26), (20, canvas.height + 16, 21))
        columns = left + 216, left + 292
        canvas.text(left + 232, top, "the pick's share", 12, "middle", ink.MUTED)
        for column, heading in zip(columns, ("of best", "of cuBLAS"), strict=True):
            canvas.text(column, top + 18, heading, 12, "end", ink.MUTED)
        for i, ((m, n, k), shares) in enumerate(picks.items(), 1):
            line = canvas.legend(
                left, top + 18 + pitch * i, {name_shape((m, n, k)): colours[m, n, k]}
            )
            for column, share in zip(columns, shares, strict=True):
                canvas.text(column, line, f"{share:.2f}", 12, "end")
            canvas.height = max(canvas.height, line + 16)

    error = statistics.median(abs(guess / time - 1) for _, guess, time in timings)
    caption = (
        f"{len(timings)} settings on {len(picks)} shapes that the model was not fitted to; its "
        f"picks are ringed, and a perfect prediction lies on the dashed line. Half of its "
        f"predictions are within {error:.0%}. The picks' geometric "
        f"mean is {statistics.geometric_mean(x for _, x in picks.values()):.2f} of cuBLAS."
    )
    return figure(both_layouts(draw), caption, "Scatter chart on logarithmic axes. " + caption)

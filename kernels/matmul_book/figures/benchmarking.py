"""Measuring a kernel: ways to go wrong, and what the profiler counts."""

import math
import statistics
from collections.abc import Sequence

from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import CUBLAS, SUITE_SHAPES, Shape, name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, NARROW_WIDTH, Canvas, both_layouts
from matmul_book.figures.figure import Figure
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import Axis, bars, in_words, line_chart
from matmul_book.figures.shapes import wrap

__all__ = ["cache_effect", "power", "profile", "stopwatches"]


def stopwatches(results: Source = None) -> Figure:
    """The speed that each way of timing would have reported for one and the same kernel."""
    (ways, figure), rows = study(results, "warm_up"), []
    for row in ways:
        (m, n, k), took = row["shape"], row["seconds"]
        speed = 2 * m * n * k / took / 1e12
        colour = ink.BLUE if row["way"] == "GPU events" else ink.RED
        rows.append((row["way"], speed, colour, f"{speed:,.1f} TFLOP/s ({took * 1e3:.3g} ms)"))
    caption = f"One call of V4 at {name_shape((m, n, k))}, timed in four ways."
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")


def cache_effect(results: Source = None) -> Figure:
    """One problem, timed on the same inputs again and again, and on inputs taken in turn."""
    (same, rotated), figure = study(results, "cache")
    rows = [
        (f"{name}, {row['inputs']} inputs", row[key], colour, f"{row[key]:.0f} TFLOP/s")
        for name, key in (("V4", "tflops"), (CUBLAS, "cublas"))
        for row, colour in ((same, ink.RED), (rotated, ink.BLUE))
    ]
    caption = (
        f"At {name_shape(tuple(same['shape']))}, reusing one set of inputs flatters V4 by "
        f"{same['tflops'] / rotated['tflops'] - 1:.0%}."
    )
    return figure(bars(rows), caption, "Bar chart. " + caption)


def power(results: Source = None) -> Figure:
    """V4's speed from a standing start, on zeros and on random numbers."""
    rows, figure = study(results, "power")
    x = Axis.up_to("seconds without a break", max(row["seconds"][-1] for row in rows))
    y = Axis.up_to("TFLOP/s", max(max(row["tflops"]) for row in rows))
    lines, facts = {}, []
    for row, colour in zip(rows, (ink.RED, ink.BLUE), strict=True):
        name = "zeros" if row["data"] == "zeros" else "random numbers"
        lines[name] = list(zip(row["seconds"], row["tflops"], strict=True)), colour
        facts.append(
            f"On {name} it starts at {row['tflops'][0]:.0f} and has a median of "
            f"{statistics.median(row['tflops']):.0f} TFLOP/s; one reading showed "
            f"{row['watts']:.0f} W and {row['mhz']:.0f} MHz."
        )
    canvas = line_chart(x, y, lines)
    facts.append(f"The card's limit is {row['limit_watts']:.0f} W.")
    caption = f"V4 at {name_shape(tuple(row['shape']))}. {' '.join(facts)}"
    return figure(canvas, caption, "Line chart of speed against time. " + caption)


def profile(results: Source = None, *, shapes: Sequence[Shape] = SUITE_SHAPES) -> Figure:
    """What Nsight Compute counts on shapes of the suite, for the default path and cuBLAS."""
    if not shapes or not set(shapes) <= set(SUITE_SHAPES):
        raise ValueError(f"choose shapes from the suite, {SUITE_SHAPES}, not {shapes!r}")
    counted, figure = study(results, "profile")
    rows = {(tuple(x["shape"]), x["contender"]): x for x in counted}
    if not rows:
        canvas = Canvas(40, NARROW_WIDTH)
        canvas.text(20, 20, "The counters were not measured.", 13)
        return Figure(canvas, "To read them, `record` needs Nsight Compute.", "Not measured.")
    shapes = sorted(shapes, key=lambda shape: -rows[shape, TUNED]["tensor_cores"])
    clocks = [row["ghz"] for row in rows.values()]
    slowest, fastest = math.floor(10 * min(clocks)) / 10, math.floor(10 * max(clocks) + 1) / 10
    panels = {
        "tensor_cores": ("tensor cores busy", [0, 0.5, 1], "{:.0%}"),
        "l2": ("L2 busy", [0, 0.5, 1], "{:.0%}"),
        "dram": ("DRAM busy", [0, 0.5, 1], "{:.0%}"),
        "ghz": ("clock, GHz", [slowest, fastest], "{:.1f}"),
    }

    def draw(canvas: Canvas) -> None:
        abreast, start, gap, size, pitch = canvas.fit((4, 152, 36, 12, 24), (2, 132, 34, 11, 18))
        width = (canvas.right - 10 - start + gap) / abreast - gap
        canvas.legend(
            canvas.fit(start, MARGIN), 16, {"the tuned kernel": ink.BLUE, CUBLAS: ink.GREY}
        )
        for i, (key, (heading, ticks, label)) in enumerate(panels.items()):
            axis, left = Axis(heading, ticks), start + (width + gap) * (i % abreast)
            top = canvas.fit(62, 70) + (pitch * len(shapes) + 66) * (i // abreast)
            bottom, lines = top + pitch * len(shapes), wrap(heading, width + 24, 12, bold=True)
            canvas.lines(
                left + width / 2, top - 4 - 7.5 * len(lines), lines, 12, "middle", bold=True
            )
            places = {left + width * axis.share(tick): label.format(tick) for tick in ticks}
            for x in places:
                canvas.line([(x, top), (x, bottom)], ink.FAINT)
            canvas.ticks(bottom + 12, places, canvas.fit(11, 10))
            for row, shape in enumerate(shapes):
                y = top + pitch * (row + 0.5)
                if left == start:
                    canvas.text(left - 10, y, name_shape(shape), size, "end")
                canvas.line([(left, y), (left + width, y)], ink.FAINT)
                for name, colour, radius in (CUBLAS, ink.GREY, 5.5), (TUNED, ink.BLUE, 3.5):
                    canvas.dot(left + width * axis.share(rows[shape, name][key]), y, colour, radius)
            canvas.height = bottom + 28

    busiest, idlest = rows[shapes[0], TUNED], rows[shapes[-1], TUNED]
    caption = (
        "Nsight Compute's counters for one call with B row-major, alone and from an empty L2. At "
        f"{name_shape(shapes[0])} our tensor cores are busy {busiest['tensor_cores']:.0%} of the "
        f"time, at {busiest['ghz']:.2f} GHz; at {name_shape(shapes[-1])}, "
        f"{idlest['tensor_cores']:.0%} at {idlest['ghz']:.2f} GHz."
    )
    return figure(both_layouts(draw), caption, "Dot chart, a row for each shape. " + caption)

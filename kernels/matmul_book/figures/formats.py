"""Number formats: their bits, where their numbers lie, and what they cost in speed and error."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from matmul_book.benchmark.results import CUBLAS, name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import Axis, Plot, bars, in_words
from matmul_book.layouts.dtypes import (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    round_to_fp8,
    round_to_tf32,
)

__all__ = [
    "byte_values",
    "float32_speed",
    "format_bits",
    "format_explorer",
    "fp8_sum_error",
    "number_formats",
    "scaling_speed",
    "speed_against_error",
]

_FLOATS = {
    "float64": FLOAT64,
    "float32": FLOAT32,
    "tf32": FLOAT32,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "e5m2": E5M2,
    "e4m3": E4M3,
}
_TF32_FRACTION = 10
_finfo: Any = ml_dtypes.finfo


def _stored(value: float, name: str) -> tuple[float, str, str, str]:
    """What a format makes of a number; and the bits of its sign, exponent and fraction."""
    dtype, given = _FLOATS[name], np.array([value], FLOAT64)
    with np.errstate(all="ignore"):
        number = round_to_fp8(given, dtype) if dtype in FLOAT8S else given.astype(dtype)
    number = round_to_tf32(number) if name == "tf32" else number
    bits = f"{int(number.view(f'u{dtype.itemsize}')[0]):0{8 * dtype.itemsize}b}"
    point = 1 + _finfo(dtype).nexp
    fraction = bits[point:][: _TF32_FRACTION if name == "tf32" else None]
    return float(number[0]), bits[0], bits[1:point], fraction


def format_bits(value: float = math.pi) -> Figure:
    """One number, bit by bit, in each float that `gemm` multiplies."""
    stored = {name: _stored(value, name) for name in _FLOATS}
    kept = {name: f"{number:.10g}" for name, (number, *_) in stored.items()}
    colours = {"sign": ink.GREY, "exponent": ink.ORANGE, "fraction": ink.BLUE}

    def draw(canvas: Canvas) -> None:
        left, cell, height, pitch, top = canvas.fit((88, 7.5, 22, 32, 36), (8, 5.2, 16, 44, 50))
        canvas.legend(left, 16, colours)
        if not canvas.narrow:
            canvas.text(580, 16, "becomes", 12, fill=ink.MUTED)
        for i, (name, (number, *fields)) in enumerate(stored.items()):
            x, y = left + cell * (11 - len(fields[1])), top + pitch * i  # the fractions line up
            for bits, colour in zip(fields, colours.values(), strict=True):
                for bit in bits:
                    fill = colour if bit == "1" else ink.tint(colour)
                    canvas.box(x, y, cell, height, fill, ink.PAPER)
                    x += cell
            widths = " + ".join(str(len(bits)) for bits in fields)
            too_large = abs(value) > float(_finfo(_FLOATS[name]).max)
            lost = too_large or not math.isfinite(number) or (number == 0 and value != 0)
            colour = ink.RED if lost else ink.INK
            if canvas.narrow:
                canvas.text(left, y - 10, name, 12, bold=True)
                canvas.text(left + 72, y - 10, widths, 11, fill=ink.MUTED)
                canvas.text(canvas.right, y - 10, kept[name], 12, "end", colour, lost)
                continue
            canvas.text(left - 12, y + 11, name, 13, "end")
            place, anchor = ((x + 8, y + 11), "start") if x < 480 else ((x, y + 32), "end")
            canvas.text(*place, widths, 11, anchor, ink.MUTED)
            canvas.text(580, y + 11, kept[name], 13, fill=colour, bold=lost)
        canvas.height = y + height + 36
        key = "A solid cell is a 1, and a faint one a 0."
        canvas.text(left, canvas.height - 16, key, 12, fill=ink.MUTED)

    caption = f"{value:.10g} in seven formats. In e4m3 it becomes {kept['e4m3']}."
    alt = f"The bits of {value:.10g}. " + "; ".join(f"{name}: {x}" for name, x in kept.items())
    return Figure(both_layouts(draw), caption, alt)


def format_explorer() -> Figure:
    """`format_bits`, with a slider for the number."""
    values = 1e-9, 1e-4, 0.1, 1.0, math.pi, 300.0, 1000.0, 1e5
    return live(format_bits, Control("number", values, math.pi, [f"{x:.6g}" for x in values]))


def byte_values() -> Figure:
    """Every number from zero up that each 8-bit format holds, as a share of its largest."""
    formats = ("int8", INT8, ink.GREEN), ("e4m3", E4M3, ink.BLUE), ("e5m2", E5M2, ink.ORANGE)
    held, small = {}, {}
    for name, dtype, _ in formats:
        with np.errstate(invalid="ignore"):
            values = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float64)
        held[name] = values = values[np.isfinite(values)]
        small[name] = int(((values > 0) & (values < values.max() / 100)).sum())

    def draw(canvas: Canvas) -> None:
        left, right, canvas.height = canvas.fit(70, 54), canvas.right - canvas.fit(16, 4), 180
        for i, (name, _, colour) in enumerate(formats):
            y, largest = 18 + 54 * i, held[name].max()
            canvas.text(left - 10, y + 12, name, 13, "end")
            for x in np.unique(np.round(left + (right - left) * held[name] / largest, 1)):
                canvas.box(x - 0.5, y, 1, 24, colour)
            canvas.ticks(y + 35, {left: "0", right: f"{largest:,.0f}"}, 11)

    caption = (
        "Each mark is a number that one byte can hold. Between zero and a hundredth of its "
        f"largest, int8 has {small['int8']}, e4m3 has {small['e4m3']} and e5m2 has {small['e5m2']}."
    )
    return Figure(both_layouts(draw), caption, "Three number lines. " + caption)


def _decades(title: str, values: list[float], step: int = 1) -> Axis:
    low = step * math.floor(math.log10(min(values)) / step)
    high = max(low + step, step * math.ceil(math.log10(max(values)) / step))
    return Axis(title, [10.0**power for power in range(low, high + 1, step)], log=True)


def speed_against_error(results: Source = None) -> Figure:
    """`gemm` in each format: how fast it is, and how far from the unrounded numbers' product."""
    rows, figure = study(results, "number_formats")
    least = float(np.finfo(np.float64).eps)
    errors = [max(row["error"], least) for row in rows]
    top = 1.05 * max(max(row["tflops"], row["cublas"]) for row in rows)
    x = _decades("error, as a share of a typical element", errors, step=2)
    y = Axis.up_to("trillions of operations a second", top)

    def draw(canvas: Canvas) -> None:
        plot, names = Plot(canvas, x, y, {"gemm": ink.BLUE, CUBLAS: ink.GREY}, height=268), []
        for row, error in zip(rows, errors, strict=True):
            ours, theirs = plot.at(error, row["tflops"]), plot.at(error, row["cublas"])
            canvas.line([ours, theirs], ink.GREY)
            canvas.dot(*theirs, ink.GREY, 6.5)
            canvas.dot(*ours, ink.BLUE, 4.5)
            names.append((ours, row["format"]))
        for point, name in names:
            plot.label(point, name)

    shape = name_shape(tuple(rows[0]["shape"]))
    caption = (
        f"Normal random numbers at {shape}, with B stored (N, K). The error is gemm's, against the "
        "float64 product of the numbers before they were rounded, and includes rounding the result."
    )
    alt = "Scatter chart of speed against error. " + "; ".join(
        f"{row['format']}: {row['tflops']:.0f}, error {row['error']:.1g}" for row in rows
    )
    return figure(both_layouts(draw), caption, alt)


def fp8_sum_error(results: Source = None) -> Figure:
    """The error of summing alone, against K, with and without promotion."""
    rows, figure = study(results, "fp8_sums")
    ways = {
        "cublas_fast": ("cuBLAS, not promoted", ink.RED),
        "cublas": ("cuBLAS, promoted", ink.GREY),
        "gemm": ("gemm", ink.BLUE),
    }
    least = float(np.finfo(np.float32).eps)
    series = {way: [(row["k"], max(row[way], least)) for row in rows] for way in ways}
    y = _decades("relative error", [error for points in series.values() for _, error in points])
    x = Axis("K", [row["k"] for row in rows], log=True)

    def draw(canvas: Canvas) -> None:
        plot = Plot(canvas, x, y, dict(ways.values()), height=228)
        for way, (_, colour) in ways.items():
            if way == "cublas":  # wide, so that it shows where gemm's lies on top of it
                canvas.line([plot.at(*point) for point in series[way]], colour, 6)
            else:
                plot.series(series[way], colour)

    last = rows[-1]
    caption = (
        f"Positive e4m3 numbers, with a float32 result. At K = {last['k']:,}, sums that stay in "
        f"the tensor cores are out by {last['cublas_fast']:.0%}, gemm's by {last['gemm']:.2%}, "
        f"and cuBLAS's promoted ones by {last['cublas']:.2%}."
    )
    return figure(both_layouts(draw), caption, "Line chart of error against K. " + caption)


def float32_speed(results: Source = None) -> Figure:
    """float32 by six products of bfloat16 terms, beside cuBLAS's plain float32."""
    timed, figure = study(results, "bf16x6")
    (row,) = (x for x in timed if x["shape"] == [4096] * 3)
    styles = {
        CUBLAS: ("cuBLAS, float32", ink.GREY),
        "Triton": ("Triton, bf16x6", ink.SKY),
        "gemm": ("gemm, bf16x6", ink.BLUE),
    }
    rows = [
        (label, speed, colour, f"{speed:.0f}, error {row['errors'][name]['normal']:.0e}")
        for name, (label, colour) in styles.items()
        if (speed := row["tflops"].get(name))
    ]
    caption = (
        f"TFLOP/s at {name_shape(row['shape'])}, making the terms included, and the relative "
        "error on normal numbers."
    )
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")


def scaling_speed(results: Source = None) -> Figure:
    """A product with a scale for each row of A and column of B, three ways."""
    (row,), figure = study(results, "scales")
    speeds = [
        ("gemm, no scales", row["product_alone"], ink.SKY),
        ("gemm, scaled inside", row["tflops"], ink.BLUE),
        ("gemm, scaled after", row["afterwards"], ink.ORANGE),
        ("torch._scaled_mm", row["scaled_mm"], ink.GREY),
    ]
    rows = [(*speed, f"{speed[1]:.0f} TFLOP/s") for speed in speeds]
    caption = (
        f"e4m3 at {name_shape(tuple(row['shape']))}, with a scale for each row of A and column of "
        "B, and a bfloat16 result. Scaling afterwards takes two of PyTorch's multiplications."
    )
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")


def number_formats() -> Figure:
    """The bits of the four formats that the chapters use."""
    single, half, brain = map(_finfo, (FLOAT32, FLOAT16, BFLOAT16))
    formats = {
        "float32": (single.nexp, single.nmant),
        "tf32": (single.nexp, half.nmant),
        "float16": (half.nexp, half.nmant),
        "bfloat16": (brain.nexp, brain.nmant),
    }
    key = {"sign": ink.GREY, "exponent: range": ink.ORANGE, "fraction: precision": ink.BLUE}

    def draw(canvas: Canvas) -> None:
        start, cell = canvas.fit((100, 18.0), (72, 8.5))
        top = canvas.legend(start, 16, key) + 20
        for i, (name, (exponent, fraction)) in enumerate(formats.items()):
            y, left = top + 34 * i, start + (8 - exponent) * cell
            canvas.text(start - 9, y + 12, name, 13, "end")
            for bits, colour in zip((1, exponent, fraction), key.values(), strict=True):
                label = f"{bits} bits" if bits > 1 else ""
                canvas.box(left, y, bits * cell, 24, colour, ink.PAPER, label)
                left += bits * cell
        canvas.height = top + 34 * len(formats) + 4

    caption = (
        "Each exponent bit squares the range, and each fraction bit halves the rounding error."
    )
    alt = "; ".join(f"{n}: {e} exponent and {f} fraction bits" for n, (e, f) in formats.items())
    return Figure(both_layouts(draw), caption, alt)

"""Fused epilogues: what they save, and how `gemm` does inside a model."""

from itertools import accumulate

import numpy as np

from matmul_book.benchmark.results import Shape, name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Figure
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import Axis, bars, line_chart
from matmul_book.layouts.arithmetic import whole_number

__all__ = [
    "fusion_speed",
    "fusion_traffic",
    "model_prompts",
    "model_speed",
]

_WAYS = {
    "two_kernels": ("PyTorch, two kernels", ink.ORANGE),
    "cublaslt": ("cuBLASLt", ink.GREY),
    "tflops": ("gemm", ink.BLUE),
    "relu": ("gemm, with ReLU", ink.SKY),
}
_MODELS = {"pytorch": ("PyTorch's layers", ink.GREY), "ours": ("ours", ink.BLUE)}
_JOBS = {
    "known_prompts": "a prompt, on average",
    "token": "a decoding step",
    "token_in_a_graph": "the same, in a graph",
    "step": "a training step",
}


def fusion_traffic(shape: Shape = (8192, 8192, 2048), itemsize: int = 2) -> Figure:
    """The least that must cross to and from global memory, in three kernels and in one."""
    m, n, k = (whole_number("a side of the shape", side) for side in shape)
    operands, result = (m + n) * k * itemsize, m * n * itemsize
    plans = {
        "Three kernels": [("A @ B", operands), ("+ bias", result), ("activation", result)],
        "One kernel": [("A @ B + bias, activation", operands)],
    }
    totals = [sum(read + result for _, read in kernels) for kernels in plans.values()]

    def draw(canvas: Canvas) -> None:
        start, gap, drop = canvas.fit((14, 16, 0), (MARGIN, 8, 22))
        span, canvas.height = canvas.right - start, 2 * (160 + drop)
        for row, (title, kernels) in enumerate(plans.items()):
            top, third = 14 + (160 + drop) * row, (span - 2 * gap) / 3
            canvas.text(start, top + 8, title, 13, bold=True)
            canvas.text(canvas.right, top + 8, f"{_megabytes(totals[row])} in all", 13, "end")
            canvas.box(start, top + 112 + drop, span, 26, ink.FAINT, label="global memory")
            for i, (name, read) in enumerate(kernels):
                left = start + (third + gap) * i
                width = max(third, 220) if len(kernels) == 1 else third
                canvas.box(
                    left, top + 24, width, 30, ink.tint(ink.MULTIPLY), ink.MULTIPLY, name, 13
                )
                ends = top + 110 + drop, top + 56
                for share, way, colour, words, nbytes in (
                    (canvas.fit(0.11, 0.25), ends, ink.LOAD, "C" if i else "A, B", read),
                    (canvas.fit(0.61, 0.75), ends[::-1], ink.STORE, "C", result),
                ):
                    thickness = nbytes / max(operands, result)
                    _flow(canvas, left + share * width, *way, thickness, colour, words, nbytes)

    caption = (
        f"At {name_shape((m, n, k))}, with {itemsize} bytes an element, three kernels move "
        f"{totals[0] / totals[1]:.1f} times the bytes of one. Each matrix is counted once for each "
        "kernel that reads or writes it, and the bias is too small to show."
    )
    alt = "Kernels above memory, with arrows between them. " + caption
    return Figure(both_layouts(draw), caption, alt)


def _megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.0f} MB" if nbytes >= 1e7 else f"{nbytes / 1e6:.2g} MB"


def _flow(
    canvas: Canvas,
    x: float,
    start: float,
    end: float,
    share: float,
    colour: str,
    name: str,
    nbytes: int,
) -> None:
    """An upright arrow, as wide as its share of the largest."""
    words_x, words_y, anchor = x + 24, (start + end) / 2, "start"
    if canvas.narrow:  # the words go above a shorter arrow
        words_x, words_y, anchor = x, min(start, end) + 18, "middle"
        start, end = (max(y, words_y + 20) for y in (start, end))
    half, neck = max(1, 13 * share), end + (14 if start > end else -14)
    side = [(half, start), (half, neck), (half + 6, neck)]
    outline = [*side, (0, end), *((-dx, y) for dx, y in reversed(side))]
    canvas.polygon([(x + dx, y) for dx, y in outline], colour)
    canvas.text(words_x, words_y - 8, name, 12, anchor)
    canvas.text(words_x, words_y + 8, _megabytes(nbytes), canvas.fit(12, 11), anchor, ink.MUTED)


def fusion_speed(results: Source = None) -> Figure:
    """Bias and GELU against K: in two kernels, fused by cuBLASLt, and fused by `gemm`."""
    rows, figure = study(results, "fusion")
    depths = [row["shape"][2] for row in rows]
    points = {
        key: [(row["shape"][2], row[key]) for row in rows] for key in (*_WAYS, "product_alone")
    }
    y = Axis.up_to("TFLOP/s", max(speed for some in points.values() for _, speed in some))
    lines = {name: (points[key], colour) for key, (name, colour) in _WAYS.items()}
    canvas = line_chart(Axis("K", depths, log=True), y, lines, guide=points["product_alone"])
    gains = (f"{row['tflops'] / row['two_kernels']:.2f} at K = {row['shape'][2]}" for row in rows)
    caption = (
        f"Bias and GELU (or ReLU, where it says so) in bfloat16, with M = N = "
        f"{rows[0]['shape'][0]}. The dashed line is gemm with neither. "
        f"The fused gemm's speed over the two kernels' is {', '.join(gains)}."
    )
    return figure(canvas, caption, "Line chart of speed against K. " + caption)


def model_prompts(results: Source = None) -> Figure:
    """A Llama-shaped model on prompts of many lengths, none of which it has had before."""
    timed, figure = study(results, "model")
    runs = {row["contender"]: row for row in timed}
    x = Axis("prompts so far", [0, 10, 20, 30, 40])
    totals = {
        name: [0, *accumulate(1e3 * x for x in runs[name]["new_prompts"])] for name in _MODELS
    }
    y = Axis.up_to("milliseconds so far", max(total[-1] for total in totals.values()))
    again = [0, *accumulate(1e3 * x for x in runs["pytorch"]["known_prompts"])]
    lines = {name: ([*enumerate(totals[key])], colour) for key, (name, colour) in _MODELS.items()}
    canvas = line_chart(x, y, lines, guide=[*enumerate(again)])
    lengths = runs["ours"]["lengths"]
    caption = (
        f"A new process's first {len(lengths)} prompts, of {min(lengths)} to {max(lengths):,} "
        f"tokens. They take {totals['ours'][-1]:.0f} ms with our layers and "
        f"{totals['pytorch'][-1]:.0f} ms with PyTorch's. The dashed line is PyTorch on the same "
        f"prompts a second time. Compiling came first, and took {runs['ours']['precompile']:.0f} s."
    )
    return figure(canvas, caption, f"Line chart. {caption}")


def model_speed(results: Source = None) -> Figure:
    """The same model once it is warm: each job's time, with our layers and with PyTorch's."""
    timed, figure = study(results, "model")
    runs, rows, facts = {row["contender"]: row for row in timed}, [], []
    for key, label in _JOBS.items():
        theirs, ours = (1e3 * float(np.mean(runs[name][key])) for name in _MODELS)
        rows += [(label, theirs, _MODELS["pytorch"][1], f"{theirs:.2f} ms")]
        rows += [("", ours, _MODELS["ours"][1], f"{ours:.2f} ms")]
        facts += [f"{label}: {theirs:.2f} and {ours:.2f} ms"]
    first = {name: f"{1e3 * runs[name]['first_step']:.0f} ms" for name in _MODELS}
    caption = (
        "Time by the host's clock, with PyTorch's layers (grey) and ours (blue). "
        f"The first training step took {first['pytorch']} with PyTorch's, and "
        f"{first['ours']} with ours after {runs['ours']['precompile_backward']:.0f} s more of "
        "compiling."
    )
    return figure(bars(rows), caption, f"Bar chart. {'; '.join(facts)}.")

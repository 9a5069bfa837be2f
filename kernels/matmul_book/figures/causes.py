"""Why V0 to V4 have the speeds that they have: one change at a time, and the card's counters."""

import re
from itertools import groupby, pairwise

from matmul_book.benchmark.results import Shape, name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Figure, counted
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import bars, in_words

__all__ = ["busy_units", "nsight_details", "nsight_source", "resident_blocks", "v2_steps"]

_UNITS = {
    "tensor_cores": "tensor cores",
    "schedulers": "warp schedulers",
    "l1": "L1 and shared",
    "l2": "L2",
    "dram": "DRAM",
}
_DETAILS = {"Duration", "Compute (SM) Throughput", "Memory Throughput", "Achieved Occupancy"}
_DETAILS |= {
    "Warp Cycles Per Issued Instruction",
    "Block Limit Registers",
    "Block Limit Shared Mem",
}


def busy_units(*versions: str, shape: Shape = (4096, 4096, 4096), results: Source = None) -> Figure:
    """How busy each unit is under these versions, by Nsight Compute. The default is V1 to V4."""
    rows, figure = study(results, "ladder_counters")
    found = {row["version"]: row for row in rows if tuple(row["shape"]) == tuple(shape)}
    versions = versions or ("v1", "v2", "v3", "v4")
    if missing := [name for name in versions if name not in found]:
        raise ValueError(f"these results have no counters for {missing[0]} at {name_shape(shape)}")

    def draw(canvas: Canvas) -> None:
        left, size = canvas.fit((130, 12), (106, 11))
        pitch = min(260, (canvas.right + 8 - left) / len(versions))
        for i, name in enumerate(versions):
            row, x = found[name], left + pitch * i
            canvas.text(x, 16, name, size)
            for j, unit in enumerate(_UNITS):
                y, busiest = 44 + 34 * j, row[unit] == max(row[other] for other in _UNITS)
                canvas.text(x, y - 2, f"{row[unit]:.0%}", size)
                canvas.box(x, y + 7, pitch - 8, 11, ink.FAINT)
                canvas.box(x, y + 7, (pitch - 8) * row[unit], 11, ink.BLUE if busiest else ink.SKY)
        for j, words in enumerate(_UNITS.values()):
            canvas.text(MARGIN, 52 + 34 * j, words, size)
        canvas.height = 44 + 34 * len(_UNITS)

    runs = "; ".join(
        f"{name} took {found[name]['cycles']:,} cycles at "
        f"{found[name]['cycles'] / found[name]['nanoseconds']:.2f} GHz"
        for name in versions
    )
    caption = (
        f"How busy each unit is at {name_shape(shape)}, as a share of its peak, by Nsight "
        f"Compute's counters: {runs}."
    )
    alt = "; ".join(
        f"{name}: {', '.join(f'{words} {found[name][unit]:.0%}' for unit, words in _UNITS.items())}"
        for name in versions
    )
    return figure(both_layouts(draw), caption, f"Bar chart. {alt}")


def nsight_details(results: Source = None) -> Figure:
    """A few rows from the Details page of Nsight Compute's report on V1."""
    found, figure = study(results, "v1_report")
    rows = [x for x in found if x.get("metric") in _DETAILS]

    def draw(canvas: Canvas) -> None:
        y, right = 0.0, min(canvas.right, 420)
        for section, some in groupby(rows, lambda x: x["section"]):
            canvas.text(MARGIN, y := y + 24, section, 13, bold=True)
            for row in some:
                canvas.text(MARGIN + 12, y := y + 20, row["metric"], 12)
                canvas.text(right - 44, y, row["value"], 12, "end")
                canvas.text(right - 38, y, row["unit"], 12, fill=ink.MUTED)
        canvas.width, canvas.height = round(right + MARGIN), y + 16

    alt = "; ".join(f"{x['metric']}: {x['value']} {x['unit']}" for x in rows)
    return figure(both_layouts(draw), "From the Details page, for V1 at 4096³.", f"Table. {alt}")


def nsight_source(results: Source = None) -> Figure:
    """From the same report's Source page: where in V1's mainloop its warps are found."""
    found, figure = study(results, "v1_report")
    lines = [x for x in found if "sass" in x]
    rows = []
    for name, some in groupby(lines, lambda x: re.match(r"(@\S+ )?\S+", x["sass"])[0]):  # type: ignore[index]
        shares = [x["samples"] for x in some]
        label = f"{name}, {len(shares)} times" if len(shares) > 1 else name
        colour = ink.MULTIPLY if "HGMMA" in name else ink.GREY
        rows.append((label, sum(shares), colour, f"{sum(shares):.0%}"))
    caption = "From the Source page: V1's mainloop in order, with each line's share of all samples."
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")


def resident_blocks(results: Source = None) -> Figure:
    """V1's speed with several tiles, and how many blocks of each share a multiprocessor."""
    timed, figure = study(results, "resident_blocks")
    rows = [
        (
            f"{x['name']}: {counted(x['blocks'], 'block')}",
            x["tflops"],
            ink.BLUE if x["blocks"] == 1 else ink.GREEN,
            f"{x['tflops']:.0f} TFLOP/s",
        )
        for x in timed
    ]
    caption = f"V1 at {name_shape(timed[0]['shape'])}, by its tile's M×N×K and its resident blocks."
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")


def v2_steps(results: Source = None) -> Figure:
    """The way from V1 to V2, one change at a time."""
    timed, figure = study(results, "v2_steps")
    rows = [(timed[0]["name"], timed[0]["tflops"], ink.GREY, f"{timed[0]['tflops']:.0f}")]
    for before, row in pairwise(timed):
        note = f"{row['tflops']:.0f} ({row['tflops'] / before['tflops'] - 1:+.1%})"
        rows.append((f"+ {row['name']}", row["tflops"], ink.BLUE, note))
    caption = (
        f"TFLOP/s at {name_shape(timed[0]['shape'])}, and the gain on the bar above. "
        "The last bar is V2."
    )
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")

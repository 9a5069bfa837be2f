"""The figures of the attention chapter."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import Axis, Job, Plot, Schedule, schedules
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import WARP

__all__ = [
    "attention_speed",
    "operand_registers",
    "score_tiles",
    "softmax_explorer",
    "softmax_overlap",
]

_CONTENDERS = {
    "a1": ("A1", ink.SKY),
    "a2": ("A2", ink.BLUE),
    "cudnn": ("cuDNN", ink.GREY),
    "flash": ("PyTorch's flash kernel", ink.PINK),
}
_MOST_TILES = 16


def score_tiles(length: int = 1024, tile: int = 128) -> Figure:
    """The matrix of scores under a causal mask, in square tiles."""
    count = ceil_div(whole_number("length", length), whole_number("tile", tile))
    if count > _MOST_TILES:
        raise ValueError(f"at most {_MOST_TILES} tiles a side can be drawn, not {count}")
    seen, hidden = ink.tint(ink.BLUE, 0.6), ink.FAINT

    def draw(canvas: Canvas) -> None:
        size = 256 / count
        left = (canvas.width - 256) / 2 + 14
        top = canvas.legend(left, 16, {"seen": seen, "masked": hidden}) + 40
        canvas.text(left + 128, top - 14, "keys: a tile each step", 12, "middle")
        canvas.text(left - 6, top + size / 2, "queries", 12, "end")
        for row, col in product(range(count), repeat=2):
            x, y = left + col * size, top + row * size
            canvas.box(x, y, size, size, seen if col < row else hidden, ink.PAPER)
            if row == col:
                canvas.polygon(
                    [(x + 1, y + 2), (x + 1, y + size - 1), (x + size - 2, y + size - 1)], seen
                )
        canvas.height = top + 266

    caption = (
        f"The scores of {length:,} queries and keys, in tiles of {tile}. A block takes one row of "
        f"tiles. Of the {count**2} tiles, the mask cuts {count} and hides "
        f"{count * (count - 1) // 2} altogether."
    )
    return Figure(both_layouts(draw), caption, f"A lower triangle of tiles. {caption}")


def softmax_explorer(
    scores: Sequence[float] = (1, 2, 0, 3, 1, 2, 0, 2, 1), piece: int = 3
) -> Figure:
    """An online softmax in powers of 2, on one row of scores, `piece` at a time."""
    if not 1 <= len(scores) <= 12 or not all(map(math.isfinite, scores)):
        raise ValueError("scores must be from 1 to 12 finite numbers")
    steps = ceil_div(len(scores), whole_number("piece", piece))

    def frame(step: int) -> Figure:
        first, seen = step * piece, scores[: (step + 1) * piece]
        peak, old = max(seen), max(scores[:first], default=max(seen))
        weights, shrink = [2.0 ** (x - peak) for x in seen], 2.0 ** (old - peak)

        def draw(canvas: Canvas) -> None:
            left, floor = canvas.fit(130, 50), 150
            width = (canvas.width - left - canvas.fit(110, MARGIN)) / len(scores)
            gone = ink.tint(ink.BLUE, 0.25)
            canvas.legend(
                left, 16, {"this step": ink.ORANGE, "earlier": ink.BLUE, "shrunk away": gone}
            )
            canvas.text(left - 6, floor + 14, "weight", 12, "end")
            canvas.text(left - 6, floor + 39, "score", 12, "end")
            for i, score in enumerate(scores):
                x, colour = left + i * width, ink.ORANGE if i >= first else ink.BLUE
                fill = ink.tint(colour) if i < len(seen) else ink.FAINT
                canvas.box(x, floor + 27, width, 24, fill, ink.PAPER, f"{score:g}")
                if i < len(seen):
                    before = 2.0 ** (score - old) if i < first else weights[i]
                    for share, paint in (before, gone), (weights[i], colour):
                        canvas.box(x + 3, floor - 110 * share, width - 6, 110 * share, paint)
                    words = f"{weights[i]:.3f}".rstrip("0").rstrip(".")
                    canvas.text(x + width / 2, floor + 14, words, 10, "middle")
            canvas.line([(left, floor), (left + width * len(scores), floor)], ink.MUTED)
            canvas.height = floor + 62

        change = f"The maximum is {peak:g}."
        if first and peak > old:
            change = f"The maximum rises to {peak:g}, so earlier weights shrink by ×{shrink:g}."
        elif first:
            change = f"The maximum stays at {peak:g}, so nothing shrinks."
        caption = f"Step {step}. {change} The weights so far total {sum(weights):g}."
        return Figure(both_layouts(draw), caption, f"Bars of weights over scores. {caption}")

    return live(frame, Control("step", range(steps), min(1, steps - 1)))


def operand_registers(lane: int = 5) -> Figure:
    """One lane's registers of an accumulator, and the same elements as wgmma's A."""
    if not 0 <= lane < WARP:
        raise ValueError(f"lane must be from 0 to {WARP - 1}, not {lane}")

    def draw(canvas: Canvas) -> None:
        width, height = 19, 14
        panels = ("an accumulator: float32", 1), ("as A: two 16-bit numbers each", 2)
        for panel, (title, span) in enumerate(panels):
            left = canvas.fit(24 + 360 * panel, 23)
            top = 34 + canvas.fit(0, panel * (16 * height + 40))
            canvas.text(left, top - 16, title, 13, bold=True)
            for row, col in product(range(16), range(0, 16, span)):
                place = left + col * width, top + row * height, span * width, height
                canvas.box(*place, ink.FAINT, ink.PAPER)
            for register in range(0, 8, span):
                row, col = accumulator_position(lane, register)
                place = left + col * width, top + row * height, span * width, height
                name = f"{'da'[panel]}{register // span}"
                canvas.box(*place, ink.CYCLE[register // 2], ink.PAPER, name, 11)
        canvas.height = top + 16 * height + 10

    caption = (
        f"A warp's 16 rows, and 16 columns. Lane {lane} holds eight sums, d0 to d7. wgmma wants "
        "the same eight elements from it, in pairs, as a0 to a3."
    )
    return Figure(both_layouts(draw), caption, f"Two grids with the same cells marked. {caption}")


def softmax_overlap() -> Figure:
    """A sketch of one warpgroup in turn, one that overlaps, and two that also ping-pong."""
    product_time, softmax_time, steps = 1.0, 1.6, range(3)
    legend = {"q @ k.T": ink.BLUE, "softmax": ink.ORANGE, "weights @ v": ink.GREEN}

    def plan(period: float, delay: float, warpgroups: int) -> Schedule:
        """A step's second product starts `delay` after its first."""
        tracks = defaultdict[str, list[Job]](list)
        for warpgroup, step in product(range(warpgroups), steps):
            start = step * period + warpgroup * 2 * product_time
            tracks["tensor cores"] += [
                Job(start, product_time, ink.BLUE, str(step)),
                Job(start + delay, product_time, ink.GREEN, str(step)),
            ]
            softmax = Job(start + product_time, softmax_time, ink.ORANGE, str(step))
            tracks[f"warpgroup {warpgroup}"].append(softmax)
        return tracks

    alone, both = product_time + softmax_time, 4 * product_time
    panels = {
        "One thing at a time": plan(alone + product_time, alone, 1),
        "The second product a step late": plan(alone, alone + product_time, 1),
        "Two warpgroups: twice the work": plan(both, both + product_time, 2),
    }
    caption = (
        "A sketch, not a measurement; numbers are steps. The tensor cores' track is the one to "
        "fill. Once the steps are under way, its gaps shrink in the second panel and close in "
        "the third."
    )
    canvas = schedules(panels, legend)
    return Figure(canvas, caption, f"Three timelines of products and softmaxes. {caption}")


def attention_speed(results: Source = None) -> Figure:
    """A1 and A2 against the length, beside cuDNN and PyTorch's flash kernel."""
    rows, figure = study(results, "attention")
    timed = {key: x for key, x in _CONTENDERS.items() if all(key in row for row in rows)}
    x = Axis("length", sorted({row["length"] for row in rows}), log=True)
    y = Axis.up_to("", max(row[key] for row in rows for key in timed))

    def draw(canvas: Canvas) -> None:
        top, columns = canvas.legend(60, 16, dict(timed.values())) + 14, canvas.fit(2, 1)
        for i, case in enumerate(dict.fromkeys((row["depth"], row["causal"]) for row in rows)):
            top = canvas.height if i and i % columns == 0 else top
            column, width = i % columns, canvas.width / columns
            across = column * width, (column + 1) * width
            title = f"TFLOP/s, head dimension {case[0]}{', causal' if case[1] else ''}"
            plot = Plot(canvas, x, Axis(title, y.ticks), None, 130, top, across)
            mine = [row for row in rows if (row["depth"], row["causal"]) == case]
            for key, (_, colour) in timed.items():
                plot.series([(row["length"], row[key]) for row in mine], colour)

    caption = "In bfloat16, with causal work counted as half."
    for key in ("a1", "a2") if "cudnn" in timed else ():
        shares = [row[key] / row["cudnn"] for row in rows]
        caption += (
            f" {key.upper()} has {min(shares):.0%} to {max(shares):.0%} of cuDNN's speed, with a "
            f"geometric mean of {statistics.geometric_mean(shares):.0%}."
        )
    return figure(both_layouts(draw), caption, f"Line charts. {caption}")

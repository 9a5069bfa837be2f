"""Which thread holds which element, and what the number formats keep."""

from typing import Any

import ml_dtypes
import numpy as np

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import WIDTH, Canvas
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.warp_fragments import FragmentLayout

_GAP = 42


def fragments(*layouts: FragmentLayout, thread: int = 5) -> Figure:
    """Matrices side by side, each element labelled with the thread that holds it."""
    if not layouts or not all(isinstance(layout, FragmentLayout) for layout in layouts):
        raise TypeError("fragments takes one or more FragmentLayouts")
    threads = min(layout.threads for layout in layouts)
    if not 0 <= thread < threads:
        raise ValueError(f"thread must be from 0 to {threads - 1}, not {thread}")
    noun = "lane" if threads == WARP else "thread"
    across = (WIDTH - _GAP * len(layouts) - 10) / sum(layout.shape[1] for layout in layouts)
    width = min(32.0, across)
    height = max(11.0, min(width, 340 / max(layout.shape[0] for layout in layouts)))
    canvas = Canvas(58 + height * max(layout.shape[0] for layout in layouts))
    left = _GAP - 10 + (across - width) * sum(layout.shape[1] for layout in layouts) / 2
    facts = []
    for layout in layouts:
        owners = layout.gather(np.indices((layout.threads, layout.count))[0])
        canvas.text(left, 14, layout.name, 12, bold=True)
        span = 1 if threads == WARP else 2  # a warpgroup's neighbouring pairs share a box
        for (row, col), owner in np.ndenumerate(owners[:, ::span]):
            team = owner // (4 if threads == WARP else WARP)
            fill = ink.INK if owner == thread else ink.tint(ink.CYCLE[team % 8], 0.32)
            x, y, size = left + col * span * width, 46 + row * height, min(11, height - 1)
            canvas.box(x, y, span * width, height, fill, ink.PAPER, owner, size, int(owner))
        for row in range(0, layout.shape[0], 4 if layout.shape[0] <= 16 else 8):
            canvas.text(left - 5, 46 + (row + 0.5) * height, row, 10, "end", ink.MUTED)
        for col in range(0, layout.shape[1], 4):
            canvas.text(left + (col + 0.5) * width, 37, col, 10, "middle", ink.MUTED)
        held = [str(tuple(map(int, layout.position(thread, i)))) for i in range(layout.count)]
        facts.append(f"{', '.join(held[:8])}{' and so on' * (len(held) > 8)} of {layout.name}")
        left += layout.shape[1] * width + _GAP
    caption = f"Each box shows its {noun}. {noun.title()} {thread} holds {'; '.join(facts)}."
    return Figure(canvas, caption, f"Map of which {noun} holds each element. {caption}")


def fragment_explorer(*layouts: FragmentLayout) -> Figure:
    """`fragments`, live: point at a cell, or move the slider, to light up that thread's share."""
    fragments(*layouts)
    threads = min(layout.threads for layout in layouts)
    control = Control("lane" if threads == WARP else "thread", range(threads), 5)
    return live(lambda thread: fragments(*layouts, thread=thread), control)


def number_formats() -> Figure:
    """The bits of the four formats that the chapters use."""
    finfo: Any = ml_dtypes.finfo
    single, half, brain = map(finfo, (np.float32, np.float16, ml_dtypes.bfloat16))
    formats = {
        "float32": (single.nexp, single.nmant),
        "tf32": (single.nexp, half.nmant),
        "float16": (half.nexp, half.nmant),
        "bfloat16": (brain.nexp, brain.nmant),
    }
    canvas, cell = Canvas(40 + 34 * len(formats)), 18
    canvas.legend(
        100, 16, {"sign": ink.GREY, "exponent: range": ink.ORANGE, "fraction: precision": ink.BLUE}
    )
    for i, (name, (exponent, fraction)) in enumerate(formats.items()):
        y, left = 36 + 34 * i, 100 + (8 - exponent) * cell
        canvas.text(88, y + 12, name, 13, "end")
        for bits, colour in (1, ink.GREY), (exponent, ink.ORANGE), (fraction, ink.BLUE):
            canvas.box(left, y, bits * cell, 24, colour, ink.PAPER, f"{bits} bits" * (bits > 1))
            left += bits * cell
    caption = (
        "Each exponent bit squares the range, and each fraction bit halves the rounding error."
    )
    alt = "; ".join(f"{n}: {e} exponent and {f} fraction bits" for n, (e, f) in formats.items())
    return Figure(canvas, caption, alt)

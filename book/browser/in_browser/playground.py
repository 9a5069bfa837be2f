"""Runs a version whose file the reader has edited, and draws what happened."""

import re
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

import matmul_book as mb
from in_browser.cells import describe, run_cell
from matmul_book import figures
from matmul_book.layouts.hardware import HOPPER
from matmul_book.simulator.run import run_blocks
from matmul_book.simulator.trace import Trace

_LONGEST_SIDE = 2048
_EVENTS_IN_A_FRAME = 20
_MOST_FRAMES = 200


def run(
    name: str, text: str, shape: list[int], parameters: dict[str, int | None], seed: int
) -> dict[str, Any]:
    if not all(isinstance(side, int) and 1 <= side <= _LONGEST_SIDE for side in shape):
        raise ValueError(f"M, N and K must be whole numbers from 1 to {_LONGEST_SIDE}")
    module = ModuleType("__main__")
    run_cell(text, vars(module))
    if "launch" not in vars(module):
        raise NameError("the playground calls launch(a, b, c, cfg), which this text must define")
    version = replace(mb.configure(name, **parameters), module=module)
    m, n, k = shape
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, sides).astype(np.float16) for sides in ((m, k), (k, n)))
    c = np.full((m, n), np.nan, np.float16)
    launch = version.launch(a, b, c)
    if not isinstance(launch, mb.Launch):
        raise TypeError(f"launch must return a Launch, not {launch!r}")
    trace = Trace()  # not `mb.simulate`'s, which is lost when the kernel fails
    arch, stopped = HOPPER if HOPPER.includes(version.needs) else version.needs, True
    try:
        run_blocks(launch, arch, seed, True, trace)
        stopped = False
        passed, words = True, repr(mb.check(c, a, b))
    except Exception as error:
        passed, words = False, describe(error)
    block = trace.events[-1].block if trace.events and stopped else 0
    drawings = []
    for subject, draw in {"ring": _ring, "trace": _events}.items():
        title = f"The {subject} of block {block}"
        try:
            drawings.append({"title": title} | draw(trace, block, stopped))
        except Exception as error:  # a broken kernel may leave anything, and the verdict stands
            drawings.append({"title": title, "note": f"It cannot be drawn. {describe(error)}"})
    return {"passed": passed, "text": words, "drawings": drawings}


def _ring(trace: Trace, block: int, stopped: bool) -> dict[str, Any]:
    fills = (x.target for x in trace.events if (x.block, x.kind) == (block, "expect"))
    name = next((found[1] for x in fills if (found := re.match(r"(.+)\.full\[", x))), None)
    if name is None:
        return {"note": "This run filled no ring of mbarriers."}
    moments = range(len(trace.ring(name, block)))
    return _drawing("moment", moments, lambda x: figures.ring(trace, x, name, block), stopped)


def _events(trace: Trace, block: int, stopped: bool) -> dict[str, Any]:
    count = sum(event.block == block for event in trace.events)
    if not count:
        return {"note": "This run had no copies, barriers or tensor-core instructions."}
    spare = -count % _EVENTS_IN_A_FRAME if stopped else 0  # so that the last page is full

    def page(start: int) -> figures.Figure:
        first, end = max(0, start), min(count, start + _EVENTS_IN_A_FRAME)
        caption = f"Events {first + 1} to {end} of {count}, in order from the top."
        return replace(figures.sequence(trace, first, end - first, block), caption=caption)

    return _drawing("page", range(-spare, count, _EVENTS_IN_A_FRAME), page, stopped)


def _drawing(
    step: str, steps: range, draw: Callable[[int], figures.Figure], stopped: bool
) -> dict[str, Any]:
    """A run that a diagnosis stopped opens at its end. Any other opens at its start."""
    end, shown = ("last", steps[-_MOST_FRAMES:]) if stopped else ("first", steps[:_MOST_FRAMES])
    return {
        "note": f"These are the {end} {_MOST_FRAMES} {step}s." if shown != steps else "",
        "step": step,
        "start": len(shown) - 1 if stopped else 0,
        "frames": [_frame(draw(x)) for x in shown],
    }


def _frame(figure: figures.Figure) -> dict[str, Any]:
    layouts = [layout.svg(True) for layout in figure.canvas.layouts]  # wide, then narrow
    return {"layouts": layouts, "alt": figure.alt, "caption": figure.caption}

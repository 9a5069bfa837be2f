"""The playground's pictures of a run: its ring, its events page by page, and its traffic."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from in_browser.cells import describe
from matmul_book import figures
from matmul_book.simulator.trace import Trace

_EVENTS_IN_A_FRAME = 20
_MOST_FRAMES = 200


def drawings_of(trace: Trace, stopped: bool) -> list[dict[str, Any]]:
    """Of the block in which a diagnosis `stopped` the run, or else of block 0."""
    block = trace.events[-1].block if trace.events and stopped else 0
    drawings = []
    subjects = {f"The ring of block {block}": _ring, f"The trace of block {block}": _events}
    for title, draw in (subjects | ({} if stopped else {"The traffic": _report})).items():
        try:
            drawings.append({"title": title} | draw(trace, block, stopped))
        except Exception as error:  # a broken kernel may leave anything, and the verdict stands
            drawings.append({"title": title, "note": f"It cannot be drawn. {describe(error)}"})
    return drawings


def _ring(trace: Trace, block: int, stopped: bool) -> dict[str, Any]:
    fills = (x.target for x in trace.events if (x.block, x.kind) == (block, "expect"))
    name = next((found[1] for x in fills if (found := re.match(r"(.+)\.full\b", x))), None)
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
        figure = figures.sequence(trace, first, end - first, block)
        return replace(figure, caption=caption, alt=figure.alt.replace(figure.caption, caption))

    return _drawing("page", range(-spare, count, _EVENTS_IN_A_FRAME), page, stopped)


def _report(trace: Trace, block: int, stopped: bool) -> dict[str, Any]:
    return {"text": repr(trace.report())}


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

"""The ring of stages, and a simulated run's events: in one legal order, and with no times."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from matmul_book.benchmark.results import name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, counted, live
from matmul_book.figures.measured import SHARE, Source, study
from matmul_book.figures.plot import Axis, bars, line_chart
from matmul_book.figures.shapes import LEADING, text_width, wrap
from matmul_book.ptx.part import require
from matmul_book.simulator.trace import EMPTY, FULL, IN_USE, LOADING, Event, Stage, Trace

__all__ = ["ring", "ring_explorer", "sequence", "speed_by_stages", "traffic"]

_STATES = {EMPTY: ink.FAINT, LOADING: ink.LOAD, FULL: ink.BLUE, IN_USE: ink.MULTIPLY}
_CHANGES = {
    LOADING: "The producer acquires stage {stage} and starts to load step {step}.",
    FULL: "Step {step} has landed: stage {stage}'s full barrier ends a phase.",
    IN_USE: "A consumer gets past its wait, and multiplies step {step} from stage {stage}.",
    EMPTY: "All consumers have released stage {stage}: its empty barrier ends a phase.",
}
_CHANGES_WITH_TCGEN05 = _CHANGES | {
    IN_USE: "The issuer gets past its wait, and starts step {step}'s product from stage {stage}.",
    EMPTY: "The product has ended, and the tensor cores arrive on stage {stage}'s empty barrier.",
}
_WORDS = {
    "expect": "expect bytes on {}",
    "arrive": "arrive on {}",
    "wait": "pass {}",
    "sync": "{}",
    "load": "start load to {}",
    "multicast": "multicast to {}",
    "multicast done": "{} lands",
    "store": "start store of {}",
    "wgmma": "start wgmma",
    "load done": "{} lands",
    "store done": "{} has been read",
    "wgmma done": "wgmma ends",
    "phase": "{} ends a phase",
    "alloc": "allocate {}",
    "dealloc": "free {}",
    "tcgen05.mma": "start product",
    "tcgen05.mma done": "product ends",
    "commit": "commit to {}",
    "tcgen05.ld": "a warp reads {}",
    "race": "Race: {}",
}
_WIDEST, _NARROWEST = 242, 108  # a box; each has a row to itself, so it may overhang its column


def ring(trace: Trace, moment: int | None = None, name: str = "pipe", block: int = 0) -> Figure:
    """A ring of stages at one moment of a run: by default, one with stages in most states."""
    states = _checked(trace).ring(name, block)
    return _ring(states, _busiest(states) if moment is None else moment, _changes(trace))


def ring_explorer(trace: Trace, name: str = "pipe", block: int = 0) -> Figure:
    """`ring`, live: step through the run."""
    states = _checked(trace).ring(name, block)
    draw = partial(_ring, states, changes=_changes(trace))
    return live(draw, Control("moment", range(len(states)), 0, still=_busiest(states)))


def _changes(trace: Trace) -> dict[str, str]:
    return _CHANGES_WITH_TCGEN05 if any(x.kind == "commit" for x in trace.events) else _CHANGES


def _checked(trace: Trace) -> Trace:
    require(Trace, trace=trace)
    return trace


def _busiest(states: list[tuple[Stage, ...]]) -> int:
    def interest(moment: int) -> tuple[int, bool]:
        lapped = any((stage.step or 0) >= len(states[0]) for stage in states[moment])
        return len({stage.state for stage in states[moment]}), lapped

    return max(range(len(states)), key=interest)


def _ring(states: list[tuple[Stage, ...]], moment: int, changes: dict[str, str]) -> Figure:
    if not 0 <= moment < len(states):
        raise ValueError(f"this run has moments 0 to {len(states) - 1}, not {moment}")
    now = states[moment]
    caption = "Every stage starts empty."
    for i, stage in enumerate(now):
        if moment and stage != states[moment - 1][i]:
            caption = changes[stage.state].format(stage=i, step=stage.step)
    alt = f"A ring of {len(now)} stages: " + ", ".join(stage.state for stage in now)

    def draw(canvas: Canvas) -> None:
        _draw_ring(canvas, now, *canvas.fit((165, 150, 125), (canvas.width / 2, 128, 104)))
        bottom = _draw_stages(canvas, now, *canvas.fit((350, 50), (10, 282)))
        canvas.height = max(300, bottom)

    return Figure(both_layouts(draw), f"Moment {moment} of a simulated run. {caption}", alt)


def _draw_ring(canvas: Canvas, now: tuple[Stage, ...], x: float, y: float, outer: float) -> None:
    count, inner = len(now), 0.42 * outer

    def point(turn: float, radius: float) -> tuple[float, float]:
        angle = 2 * math.pi * turn / count
        return x + radius * math.sin(angle), y - radius * math.cos(angle)

    room = 2 * math.pi * 0.72 * outer / count  # along the middle of a stage
    for i, (state, step) in enumerate(now):
        arc = [i + 0.02 + 0.96 * t / 16 for t in range(17)]
        outline = [point(t, outer) for t in arc] + [point(t, inner) for t in arc[::-1]]
        canvas.polygon(outline, _STATES[state])
        canvas.text(*point(i + 0.5, outer + 13), i, 12, "middle", ink.MUTED)
        if step is not None:
            words = f"step {step}" if room > text_width("step 000", 13) else step
            size = canvas.fit(13, 12)
            canvas.text(
                *point(i + 0.5, 0.72 * outer), words, size, "middle", ink.ink_on(_STATES[state])
            )
    turning = [point(count * t / 24, 0.24 * outer) for t in range(2, 22)]
    canvas.line(turning[:-2], ink.MUTED, 1.5)
    canvas.arrow(turning[-3], turning[-1], ink.MUTED)


def _draw_stages(canvas: Canvas, now: tuple[Stage, ...], left: float, top: float) -> float:
    """A table with a row for each stage. Returns where it ends."""
    columns = [left + x for x in (20, 92, 164, 214, 286)]
    headings = ["stage"], ["state"], ["step"], ["lap"], ["consumer's", "wait parity"]
    for x, lines in zip(columns, headings, strict=True):
        canvas.lines(x, top - 7.5 * (len(lines) - 1), lines, 12, "middle", ink.MUTED)
    for i, (state, step) in enumerate(now):
        y = top + 26 * (i + 1)
        canvas.text(columns[0], y, i, 13, "middle")
        canvas.box(columns[1] - 38, y - 11, 76, 22, _STATES[state], label=state)
        if step is not None:
            lap = step // len(now)
            for x, value in zip(columns[2:], (step, lap, lap % 2), strict=True):
                canvas.text(x, y, value, 13, "middle")
    return top + 26 * len(now) + 20


def sequence(trace: Trace, first: int = 0, count: int = 24, block: int = 0) -> Figure:
    """Events from top to bottom, in a column for each warpgroup and one for the hardware.

    It shows `count` events, from number `first`. A run that a race stopped ends with its accesses.
    """
    return events_by_actor(trace, first, count, block, lambda x: f"warpgroup {x.warpgroup}")


def events_by_actor(
    trace: Trace,
    first: int,
    count: int,
    block: int,
    name: Callable[[Event], str],
    order: Sequence[str] = (),
    background: str = "in the background",
) -> Figure:
    """`name` gives the column of an event that threads cause. Columns in `order` come first."""
    every = [event for event in _checked(trace).events if event.block == block]
    if not trace.events:
        nothing = "This run had no copies, barriers or tensor-core instructions to show."
        canvas = lifelines(["threads"], [Step(None, "no events", ink.FAINT)])
        return Figure(canvas, nothing, nothing)
    if not (numbers := range(len(every))[first:][:count]):
        raise ValueError(f"block {block} has no events from number {first} on")
    events = [every[i] for i in numbers]

    def actor(event: Event) -> str:
        unattended = event.warpgroup is None or event.kind.endswith("done")
        return background if unattended else name(event)

    others = {actor(event) for event in events if event.kind != "race"} - {*order}
    actors = [*order, *sorted(others, key=lambda x: (x == background, x))] or ["threads"]
    colours = {"load": ink.LOAD, "multicast": ink.LOAD, "wgmma": ink.MULTIPLY, "store": ink.STORE}
    colours |= {"tcgen05.mma": ink.MULTIPLY, "tcgen05.ld": ink.STORE, "race": ink.RED}
    steps = []
    for event in events:
        colour = colours.get(event.kind.split()[0], ink.GREY)
        words = _WORDS[event.kind].format(event.target)
        who = None if words == "syncthreads" or event.kind == "race" else actor(event)
        steps.append(Step(who, words, ink.tint(colour, 0.4 if "done" in event.kind else 0.25)))
    caption = f"{counted(len(events), 'event')} of a simulated run, in order from the top."
    if len(events) < len(every):
        caption = (
            f"Events {numbers[0] + 1} to {numbers[-1] + 1} of {len(every)} in a simulated run, "
            "in order from the top. Set first= and count= to see the rest."
        )
    told = "; ".join(step.words for step in steps)
    return Figure(lifelines(actors, steps), caption, f"{caption} {told}.")


def traffic(traces: dict[str, Trace]) -> Figure:
    """The bytes that each of several runs read from global and from shared memory."""
    if not isinstance(traces, dict) or not traces:
        raise TypeError('traffic takes traces by name, such as {"mine": mb.simulate(launch)}')
    rows = [
        (f"{name}: {level}", count, colour, f"{count:,} bytes")
        for name, trace in traces.items()
        for level, colour in (("global", ink.RED), ("shared", ink.SKY))
        for count in [_checked(trace).bytes[f"{level}_read"]]
    ]
    caption = "Bytes read from each kind of memory, counted by the simulator."
    return Figure(bars(rows), caption, f"{caption} " + "; ".join(f"{r[0]} {r[3]}" for r in rows))


class Step(NamedTuple):
    actor: str | None  # None for what all of them do together
    words: str
    fill: str
    to: str | None = None  # the actor that an arrow leads to


def lifelines(actors: Sequence[str], steps: Sequence[Step]) -> Canvas:
    """A sequence diagram: a column for each actor, and a row for each event, from the top."""
    return both_layouts(lambda canvas: _draw_lifelines(canvas, actors, steps))


def _draw_lifelines(canvas: Canvas, actors: Sequence[str], steps: Sequence[Step]) -> None:
    column = min(canvas.width / 2, (canvas.width - 2 * MARGIN) / len(actors))
    left, size = (canvas.width - column * len(actors)) / 2, canvas.fit(12, 11)
    middles = {actor: left + (i + 0.5) * column for i, actor in enumerate(actors)}
    top = 14 + max(
        canvas.paragraph(x, 16, actor, column - 3, canvas.fit(13, 11), "middle", bold=True)
        for actor, x in middles.items()
    )
    behind, y = len(canvas.shapes), top + 6
    for step in steps:
        x, width = canvas.width / 2, column * len(actors) - 6
        if step.actor is not None:
            width = max(_NARROWEST, min(_WIDEST, column - 6))
            x = min(max(middles[step.actor], width / 2 + 2), canvas.width - width / 2 - 2)
        lines = wrap(step.words, width - 4, size)
        height = 19 + (len(lines) - 1) * size * LEADING
        canvas.box(x - width / 2, y, width, height, step.fill)
        canvas.lines(x, y + height / 2, lines, size, "middle")
        if step.to in middles:
            edge = x + (width if middles[step.to] > x else -width) / 2
            canvas.arrow((edge, y + height / 2), (middles[step.to], y + height / 2), ink.MUTED)
        y += height + 3
    in_front, canvas.shapes = canvas.shapes[behind:], canvas.shapes[:behind]
    for x in middles.values():
        canvas.line([(x, top), (x, y + 4)], ink.FAINT, 2)
    canvas.shapes += in_front
    canvas.height = y + 10


def speed_by_stages(results: Source = None) -> Figure:
    """V2's speed against the length of its ring."""
    rows, figure = study(results, "stages")
    x = Axis("stages", range(1, 1 + max(row["stages"] for row in rows)))
    lines, bests = {}, []
    for width, colour in (256, ink.BLUE), (128, ink.ORANGE):
        points = [(r["stages"], r["tflops"] / r["cublas"]) for r in rows if r["tile_n"] == width]
        lines[f"128×{width} tiles"] = points, colour
        stages, best = max(points, key=lambda point: point[1])
        bests.append(f"128×{width} goes from {points[0][1]:.2f} to {best:.2f} at {stages} stages")
    canvas = line_chart(x, SHARE, lines)
    caption = f"V2 at {name_shape(tuple(rows[0]['shape']))}: {', and '.join(bests)}."
    return figure(canvas, caption, "Line chart of speed against stages. " + caption)

"""Blackwell's tensor memory, and the roles around it. Nothing here is drawn from a real card."""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, counted, live
from matmul_book.figures.plot import Job, Schedule, schedules
from matmul_book.figures.shapes import wrap
from matmul_book.figures.traces import events_by_actor
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.descriptors import InstructionDescriptor
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.tensor_memory import (
    COLUMNS,
    LANES,
    LOAD_REGISTERS,
    columns_to_allocate,
    load_position,
)
from matmul_book.ptx.part import require
from matmul_book.running import simulate
from matmul_book.simulator.trace import Event, Trace

__all__ = [
    "accumulator_turns",
    "instruction_descriptor",
    "roles",
    "tensor_memory",
    "tmem_epilogue_explorer",
    "tmem_load",
    "tmem_load_explorer",
]

_SHOWN_COLUMNS = 8  # of a load: the fewest that all four shapes can cover
_ACCUMULATORS = [ink.tint(colour, 0.45) for colour in ink.CYCLE]


def tensor_memory(n: int = 256, count: int = 2) -> Figure:
    """Accumulators of 128 × `n` in one allocation of tensor memory, and the warps that read it."""
    if n < 1 or count < 1 or n * count > COLUMNS:
        raise ValueError(f"{count} accumulators of {n} columns do not fit in {COLUMNS} columns")
    allocated = columns_to_allocate(n * count)
    spare = ink.tint(ink.RED, 0.3)
    key = {"allocated but unused": spare} if allocated > n * count else {}
    key |= {"free for other blocks": ink.FAINT} if allocated < COLUMNS else {}

    def draw(canvas: Canvas) -> None:
        left, down, size = canvas.fit((104, 1.25, 12), (80, 1.1, 10))
        across, top, height = (canvas.right - left) / COLUMNS, 32, LANES * down
        canvas.box(left, top, COLUMNS * across, height, ink.FAINT)
        canvas.box(left, top, allocated * across, height, spare)
        for i in range(count):
            place, fill = (left + i * n * across, top, n * across), ink.tint(ink.CYCLE[i % 3], 0.4)
            canvas.box(*place, height, fill, ink.PAPER)
            name = f"accumulator {i}" if n * across > 100 else f"acc. {i}"
            canvas.box(*place, WARP * down, label=name, size=size + 1)
        names = {left + column * across: f"column {column}" for column in range(0, COLUMNS, 128)}
        canvas.ticks(20, names, size, "start")
        for lane in range(0, LANES, WARP):
            y = top + lane * down
            canvas.line([(left, y), (canvas.right, y)], ink.PAPER)
            middle = y + WARP * down / 2
            canvas.text(left - 6, middle - 7, f"warp {lane // WARP}", size, "end", bold=True)
            canvas.text(left - 6, middle + 7, f"lanes {lane}–{lane + 31}", size, "end", ink.MUTED)
        canvas.height = canvas.legend(left, top + height + 18, key) + 14

    caption = (
        f"Tensor memory is {LANES} lanes by {COLUMNS} columns of 4 bytes. Here "
        f"{counted(count, 'float32 tile')} of {LANES}×{n} {'takes' if count == 1 else 'take'} an "
        f"allocation of {allocated} columns. Each warp of a warpgroup can read only its own lanes."
    )
    return Figure(both_layouts(draw), caption, caption)


def tmem_load(thread: int = 5, shape: str = "32x32b") -> Figure:
    """Which thread of a warp gets each cell from one `tcgen05.ld`, over the first 8 columns."""
    if not 0 <= thread < WARP:
        raise ValueError(f"thread must be from 0 to {WARP - 1}, not {thread}")
    load_position(shape, 0, 0)  # raises for an unknown shape
    lanes = int(shape.partition("x")[0])
    count = lanes * _SHOWN_COLUMNS // WARP
    cells = {load_position(shape, *x): x for x in product(range(WARP), range(count))}

    def draw(canvas: Canvas) -> None:
        left, top, height = canvas.fit(150, 58), 30, 13
        width = (canvas.fit(600, canvas.right) - left) / _SHOWN_COLUMNS
        for lane, column in product(range(WARP), range(_SHOWN_COLUMNS)):
            place = left + column * width, top + lane * height, width, height
            if (lane, column) not in cells:
                canvas.box(*place, ink.FAINT, ink.PAPER)
                continue
            owner, register = cells[lane, column]
            fill = ink.INK if owner == thread else ink.tint(ink.CYCLE[owner // 4], 0.32)
            label = f"r{register}" if owner == thread else owner
            canvas.box(*place, fill, ink.PAPER, label, 11, owner)
        for lane in range(0, WARP, 4):
            canvas.text(left - 6, top + (lane + 0.5) * height, f"lane {lane}", 11, "end", ink.MUTED)
        columns = {left + (x + 0.5) * width: str(x) for x in range(_SHOWN_COLUMNS)}
        canvas.ticks(top - 11, columns, 11)
        canvas.text(left - 6, top - 11, "column", 11, "end", ink.MUTED)
        canvas.height = top + WARP * height + 8

    mine = ", ".join(str(load_position(shape, thread, i)) for i in range(count))
    caption = (
        f"One warp's load of shape {shape}.x{count // LOAD_REGISTERS[shape]}. Each cell shows the "
        f"thread that gets it. Thread {thread}'s {count} registers get, as (lane, column): {mine}."
    )
    return Figure(both_layouts(draw), caption, f"A warp's lanes of tensor memory. {caption}")


def tmem_load_explorer() -> Figure:
    """`tmem_load`, live: point at a cell, or move the sliders."""
    shapes = Control("shape", list(LOAD_REGISTERS), "32x32b")
    return live(tmem_load, Control("thread", range(WARP), 5), shapes)


def instruction_descriptor(bits: int = 0x08410490) -> Figure:
    """The 32 bits that tell `tcgen05.mma` its shape and types, field by field."""
    form = InstructionDescriptor.decode(bits)
    spans = (  # the lowest bit, how many, a colour, and the meaning
        (24, 5, ink.BLUE, f"M: {form.m // 16} × 16 = {form.m}"),
        (17, 6, ink.ORANGE, f"N: {form.n // 8} × 8 = {form.n}"),
        (16, 1, ink.GREEN, f"B is {'K' if form.b_k_major else 'N'}-major"),
        (15, 1, ink.PINK, f"A is {'K' if form.a_k_major else 'M'}-major"),
        (10, 3, ink.SKY, f"B is {form.dtype}"),
        (7, 3, ink.RED, f"A is {form.dtype}"),
        (4, 2, ink.YELLOW, "the sums are float32"),
    )

    def draw(canvas: Canvas) -> None:
        cell = (canvas.width - 2 * MARGIN) / 32
        for bit in range(32):
            colour = next((c for low, count, c, _ in spans if low <= bit < low + count), ink.GREY)
            fill, x = ink.tint(colour, 0.25 + 0.75 * (bits >> bit & 1)), MARGIN + (31 - bit) * cell
            canvas.box(x, 26, cell, 26, fill, ink.PAPER, bits >> bit & 1, 11)
        numbers = {MARGIN + (31.5 - bit) * cell: str(bit) for bit in (*range(0, 32, 8), 31)}
        canvas.ticks(15, numbers, 11)
        rows = canvas.fit(4, len(spans))
        for i, (low, count, colour, meaning) in enumerate(spans):
            x, y = MARGIN + i // rows * canvas.width / 2, 74 + 21 * (i % rows)
            canvas.box(x, y - 6, 12, 12, colour)
            where = f"bits {low + count - 1}–{low}" if count > 1 else f"bit {low}"
            canvas.text(x + 18, y, where, 12, fill=ink.MUTED)
            canvas.text(x + 98, y, meaning)
        canvas.height = 68 + 21 * rows

    caption = f"The instruction descriptor {bits:#010x}. The other bits are 0 for a plain product."
    return Figure(both_layouts(draw), caption, f"{caption} {'; '.join(x[3] for x in spans)}.")


def roles(trace: Trace, first: int = 0, count: int = 30, block: int = 0) -> Figure:
    """`sequence` for B2 to B5, whose first warpgroup holds two roles: a column for each."""

    def actor(event: Event) -> str:
        if event.warpgroup:
            return "epilogue"
        loading = event.kind in ("load", "expect", "arrive", "alloc", "dealloc")
        waiting = event.kind == "wait" and event.target.startswith("pipe.empty")
        return "producer" if loading or waiting else "issuer"

    order = "producer", "issuer", "epilogue"
    return events_by_actor(trace, first, count, block, actor, order, background="hardware")


def accumulator_turns(traces: dict[str, Trace], name: str = "sums") -> Figure:
    """For runs of B5: when each tile is in the hands of the tensor cores, and of the epilogue."""
    if not isinstance(traces, dict) or not traces:
        raise TypeError('this takes traces by name, such as {"mine": mb.simulate(launch)}')
    runs = {title: _turns(trace, name) for title, trace in traces.items()}
    used = {job.fill for turns in runs.values() for job in turns["tensor cores"]}
    key = {f"accumulator {i}": x for i, x in enumerate(_ACCUMULATORS) if x in used}

    def overlaps(turns: Schedule) -> int:
        return sum(
            any(
                x.start < y.start + y.length and y.start < x.start + x.length
                for y in turns["tensor cores"]
            )
            for x in turns["epilogue"]
        )

    told = "; ".join(f"{overlaps(x)} with {title}" for title, x in runs.items())
    caption = f"Simulated runs. Epilogues that overlap another tile's products: {told}."
    canvas = schedules(runs, key, "order of events, not time")
    return Figure(canvas, caption, f"Two rows of bars for each run. {caption}")


def _turns(trace: Trace, name: str) -> Schedule:
    """A turn lasts from a wait on one of an accumulator's barriers to a phase of the other.

    A role may get past its next wait sooner, but the work itself is done in order.
    """
    require(Trace, trace=trace)
    starts, turns = {}, {"tensor cores": list[Job](), "epilogue": list[Job]()}
    ours = (x for x in trace.events if x.block == 0 and x.target.startswith(f"{name}."))
    for end, event in enumerate((x for x in ours if x.kind in ("wait", "phase")), 1):
        which = int(event.target.rstrip("]").partition("[")[2] or 0)
        full = event.target.startswith(f"{name}.full")
        if event.kind == "wait":
            starts[which, full] = end - 1
        elif (which, not full) in starts:
            jobs = turns["tensor cores" if full else "epilogue"]
            start = max([starts.pop((which, not full)), *(x.start + x.length for x in jobs)])
            jobs.append(Job(start, end - start, _ACCUMULATORS[which % 8], f"tile {len(jobs)}"))
    if not any(turns.values()):
        raise ValueError(f"block 0 used no barriers called {name}.full and {name}.empty")
    return turns


class _Moment(NamedTuple):
    """Where each slice is, just after one of them has moved down from the `level` above."""

    caption: str
    slice: int
    level: int
    buffers: dict[int, int]  # the slice in each that is in use
    stored: int


def tmem_epilogue_explorer(version: str | Version = "b4") -> Figure:
    """Step through an epilogue, from tensor memory to C. A simulated run gives each slice's way."""
    chosen = configure(version)
    if not (chosen.needs.has_tcgen05 and hasattr(chosen.cfg, "slice_shape")):
        raise ValueError(f"{chosen.name} makes no TMA stores from tensor memory: try b4")
    m, n, _ = chosen.cfg.tile_shape
    trace = simulate(chosen.launch(*(np.zeros(s, FLOAT16) for s in ((m, 8), (8, n), (m, n)))))
    route = [event.target for event in trace.events if event.kind == "store"]
    names = list(dict.fromkeys(route))
    homes = [names.index(name) for name in route]
    moments = _moments(homes, names, n // len(route))

    def frame(step: int) -> Figure:
        caption = f"Step {step} of the epilogue. {moments[step].caption}"
        draw = partial(_draw_moment, moments[step], names, homes)
        return Figure(both_layouts(draw), caption, f"Four levels of memory. {caption}")

    return live(frame, Control("step", range(len(moments)), 0, still=len(moments) // 2))


def _moments(homes: list[int], names: list[str], width: int) -> list[_Moment]:
    """Each store ends as late as it may: when its buffer is wanted again, or at the end."""
    moments, buffers, stored = list[_Moment](), dict[int, int](), 0

    def note(caption: str, piece: int, level: int) -> None:
        moments.append(_Moment(caption, piece, level, dict(buffers), stored))

    def drain(buffer: int) -> None:
        nonlocal stored
        piece, stored = buffers.pop(buffer), stored + 1
        note(f"The leader waits until TMA has read slice {piece} from {names[buffer]}.", piece, 3)

    for piece, buffer in enumerate(homes):
        if buffer in buffers:
            drain(buffer)
        columns = f"columns {piece * width} to {(piece + 1) * width - 1}"
        note(f"With tcgen05.ld, each thread reads {columns} of its own row.", piece, 1)
        buffers[buffer] = piece
        rest = "After a proxy fence and a barrier, the leader starts TMA's store."
        note(f"Each thread rounds its row, and writes it to {names[buffer]}. {rest}", piece, 2)
    for buffer in list(buffers):
        drain(buffer)
    return moments


def _draw_moment(now: _Moment, names: list[str], homes: list[int], canvas: Canvas) -> None:
    left, size = canvas.fit((130, 13), (72, 11))
    span, tops = canvas.right - left, (10, 84, 158, 232)
    width, room = span / len(homes), span / len(names)
    levels = "tensor memory", "registers", "shared memory", "C, global memory"
    for y, words in zip(tops, levels, strict=True):
        canvas.lines(left - 8, y + 20, wrap(words, left - 10, size, True), size, "end", bold=True)

    def put(level: int, x: float, piece: int | None, otherwise: str = "") -> None:
        moving = (level, piece) == (now.level, now.slice)
        side = min(width, 130) if level in (1, 2) else width
        fill = ink.FAINT if piece is None else ink.CYCLE[piece % 4]
        fill = fill if moving or piece is None else ink.tint(fill, 0.35)
        label = otherwise if piece is None else f"slice {piece}"
        canvas.box(x - side / 2, tops[level], side, 40, fill, ink.PAPER, label, size)

    def middle(level: int, piece: int) -> float:
        places = (piece + 0.5) * width, span / 2, (homes[piece] + 0.5) * room
        return left + places[level % 3]

    for piece in range(len(homes)):
        put(0, middle(0, piece), piece)
        put(3, middle(3, piece), piece if piece < now.stored else None)
    put(1, left + span / 2, now.slice if now.level == 1 else None)
    for i, name in enumerate(names):
        put(2, left + (i + 0.5) * room, now.buffers.get(i), name)
    start = middle(now.level - 1, now.slice), tops[now.level - 1] + 42
    canvas.arrow(start, (middle(now.level, now.slice), tops[now.level] - 2))
    canvas.height = tops[-1] + 50

"""What passes between the blocks of a cluster, from simulated runs; and what it gains."""

from matmul_book.benchmark.results import name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import bars, in_words
from matmul_book.figures.traces import Step, lifelines
from matmul_book.ptx.part import require
from matmul_book.simulator.trace import Event, Trace

__all__ = ["between_blocks", "multicast", "speed_by_cluster"]

_SHARES = ink.ORANGE, ink.PINK, ink.SKY, ink.YELLOW


def multicast(trace: Trace) -> Figure:
    """The first tile that a run multicasts, live: step through the shares as they go and land."""
    require(Trace, trace=trace)
    tile = next((event.target for event in trace.events if event.kind == "multicast"), None)
    if tile is None:
        raise ValueError("this run has no multicast")
    moments: dict[tuple[int, int | None], None] = {}  # (sender, receiver), or None for the sending
    for event in trace.events:
        target, _, sender = event.target.partition(" from block ")
        if target == tile and event.kind == "multicast":
            moments[event.block, None] = None
        elif target == tile and event.kind == "multicast done":
            if not sender.isdigit():
                raise ValueError("this figure takes a run whose grid has one dimension")
            moments[int(sender), event.block] = None
    first = next(iter(moments))[0]
    blocks = sorted(block for sender, block in moments if sender == first and block is not None)
    story = [moment for moment in moments if moment[0] in blocks]
    steps = Control("moment", range(len(story) + 1), len(story) - 1)
    return live(lambda moment: _multicast(tile, blocks, story[:moment]), steps)


def _multicast(tile: str, blocks: list[int], past: list[tuple[int, int | None]]) -> Figure:
    news = "Each block is to fetch one share."
    if past:
        sender, to = past[-1]
        news = f"Block {sender}'s share lands in block {to}."
        news = f"Block {sender} starts the multicast of its share." if to is None else news
    if any((sender, to) not in past for sender, _ in past for to in blocks):
        news += " A dashed copy is still on its way."
    caption = f"Moment {len(past)} of a simulated run. {news}"
    canvas = both_layouts(lambda canvas: _draw_multicast(canvas, tile, blocks, past))
    return Figure(canvas, caption, f"A tile is multicast to {len(blocks)} blocks. {caption}")


def _draw_multicast(
    canvas: Canvas, tile: str, blocks: list[int], past: list[tuple[int, int | None]]
) -> None:
    count, centre = len(blocks), canvas.width / 2
    line, room = 64 / count, (canvas.width - 2 * MARGIN) / count
    padding, size = canvas.fit((18, 12), (4, 11))
    width = min(170, room - 2 * padding - 6)
    middles = {block: MARGIN + room * (i + 0.5) for i, block in enumerate(blocks)}
    colours = {block: _SHARES[i % len(_SHARES)] for i, block in enumerate(blocks)}
    canvas.text(centre, 16, "the tile in global memory", 13, "middle", bold=True)
    for i, block in enumerate(blocks):
        fill = ink.tint(colours[block], 1 if (block, None) in past else 0.2)
        canvas.box(centre - 85, 30 + line * i, 170, line, fill, ink.PAPER, f"block {block}'s share")
    for receiver, x in middles.items():
        name = f"{tile} in block {receiver}"
        y = canvas.paragraph(x, 286, name, width + padding, size, "middle", bold=True) + 18
        landed = sum((sender, receiver) in past for sender in blocks)
        words = "whole" if landed == count else f"{landed} of {count} shares"
        canvas.text(x, y, words, size, "middle", ink.MUTED)
        canvas.box(x - width / 2 - padding, 192, width + 2 * padding, y - 178, stroke=ink.MUTED)
        canvas.height = max(canvas.height, y + 26)
        for i, sender in enumerate(blocks):
            here = (sender, receiver) in past
            fill, label = (colours[sender], f"from block {sender}") if here else (ink.FAINT, "")
            canvas.box(x - width / 2, 206 + line * i, width, line, fill, ink.PAPER, label)
    for i, (sender, colour) in enumerate(colours.items()):
        if (sender, None) not in past:
            continue
        offset = i - (count - 1) / 2
        x, y = centre + 36 * offset, 126 + 40 * i / count
        canvas.line([(x, 94), (x, y)], colour, 3)
        canvas.dot(x, y, colour, 5)
        for receiver, middle in middles.items():
            end = middle + min(24, width / count) * offset
            canvas.line([(x, y), (end, y), (end, 188)], colour, 2, (sender, receiver) not in past)
            canvas.arrow((end, 184), (end, 191), colour)


def between_blocks(trace: Trace, barrier: str) -> Figure:
    """All that happens to one barrier, such as "pipe.empty[0]", in a column for each block."""
    require(Trace, trace=trace)
    events = [event for event in trace.events if event.target.partition(" of ")[0] == barrier]
    blocks = sorted({event.block for event in events})
    if not events or len(blocks) > 4 or len(events) > 40:
        raise ValueError(
            f"this figure takes 1 to 40 events in up to 4 blocks, and {barrier} has "
            f"{len(events)} in {len(blocks)}"
        )
    steps = list(map(_step, events))
    caption = f"{barrier} in a simulated run, from the top."
    caption += " An arrow is an arrival at a peer." if any(step.to for step in steps) else ""
    told = "; ".join(f"{step.actor}: {step.words}" for step in steps)
    canvas = lifelines([f"block {block}" for block in blocks], steps)
    return Figure(canvas, caption, f"{caption} {told}.")


def _step(event: Event) -> Step:
    actor, peer = f"block {event.block}", event.target.partition(" of ")[2] or None
    if event.kind == "phase":
        return Step(actor, "the phase ends", ink.tint(ink.GREY, 0.35))
    verb = {"arrive": "arrives", "wait": "gets past its wait", "expect": "expects bytes"}
    fill = ink.tint(ink.MULTIPLY if event.kind == "arrive" else ink.LOAD, 0.35)
    return Step(actor, f"warpgroup {event.warpgroup} {verb[event.kind]}", fill, peer)


def speed_by_cluster(results: Source = None) -> Figure:
    """V6 with and without sharing, for two sizes of tile."""
    rows, figure = study(results, "cluster_sizes")
    lines = [
        (
            f"{row['tile_m']}×{row['tile_n']} tiles, "
            + ("alone" if row["cluster"] == 1 else f"clusters of {row['cluster']}"),
            row["tflops"],
            ink.SKY if row["cluster"] == 1 else ink.BLUE,
            f"{row['tflops']:.0f} ({row['tflops'] / row['cublas']:.0%})",
        )
        for row in rows
    ]
    caption = f"V6 at {name_shape(tuple(rows[0]['shape']))}: TFLOP/s, and share of cuBLAS."
    return figure(bars(lines), caption, f"Bar chart. {in_words(lines)}")

"""Blocks that stay: which tiles each one takes, and what happens between two of them."""

from itertools import pairwise
from typing import Any

from matmul_book.benchmark.results import name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts, legend_width
from matmul_book.figures.figure import Figure, counted
from matmul_book.figures.measured import Source, study
from matmul_book.figures.order import tiles_in_order
from matmul_book.figures.plot import Axis, line_chart
from matmul_book.figures.timeline import draw_timelines, rows_of
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.arithmetic import ceil_div, whole_number

__all__ = ["handovers", "share_by_k", "tile_owners"]

_MOST_TILES = 400
_COLOURS = {"v4": ink.ORANGE, "v5": ink.BLUE, "v6": ink.GREEN}


def tile_owners(version: str | Version, rows: int, cols: int) -> Figure:
    """The block of V5 or V6 that takes each of `rows` × `cols` tiles, and in which round."""
    cfg: Any = configure(version).cfg
    if not hasattr(cfg, "blocks"):
        raise ValueError(f"{configure(version).name} has a block for every tile: choose v5 or v6")
    if whole_number("rows", rows) * whole_number("cols", cols) > _MOST_TILES:
        raise ValueError(f"at most {_MOST_TILES} tiles can be drawn, not {rows}×{cols}")
    size = cfg.blocks_per_cluster
    tall = ceil_div(rows, size)
    order = tiles_in_order(tall, cols, max(1, cfg.group // size), tall * cols)
    blocks = cfg.grid(len(order), k=1)
    rounds = ceil_div(len(order) * size, blocks)

    def colour(turn: int) -> str:
        return ink.tint(ink.CYCLE[turn % len(ink.CYCLE)], 0.42)

    legend: dict[str, str] = {f"round {turn}": colour(turn) for turn in range(min(rounds, 5))}
    legend |= {"no tile": ink.FAINT} if rows % size else {}

    def draw(canvas: Canvas) -> None:
        height = min(32, 300 / (tall * size), 300 / cols)
        width = min(2 * height, (canvas.width - 2 * MARGIN) / cols)
        left = (canvas.width - width * cols) / 2
        top = canvas.legend((canvas.width - legend_width(legend)) / 2, 18, legend) + 22
        for number, (row, col) in enumerate(order):
            turn, first = divmod(number * size, blocks)
            x, y = left + width * col, top + height * row * size
            for rank in range(size):
                fill = colour(turn) if row * size + rank < rows else ink.FAINT
                canvas.box(x, y + height * rank, width, height, fill, ink.PAPER, first + rank)
            if size > 1:
                canvas.box(x + 1, y + 1, width - 2, height * size - 2, stroke=ink.MUTED)
        canvas.height = top + height * tall * size + 14

    final = order[(rounds - 1) * blocks // size :]
    last = sum(min(size, rows - row * size) for row, _ in final)
    caption = (
        f"{rows * cols} tiles of C on {blocks} blocks; the number in a tile is its block. They "
        f"take {counted(rounds, 'round')}, and the last has tiles for {last} of the blocks."
    )
    caption += " A frame is one cluster's stack." if size > 1 else ""
    return Figure(both_layouts(draw), caption, f"A grid of {rows}×{cols} tiles. {caption}")


def idle_between_tiles(rows: list[dict[str, Any]]) -> list[int]:
    """For one version's timeline: the cycles from each tile's last wgmma to the next's first."""
    tiles: dict[int, list[dict[str, Any]]] = {}
    for row in rows:
        if row["kind"] == "multiply":
            tiles.setdefault(row["tile"], []).append(row)
    return [
        min(row["start"] for row in after) - max(row["end"] for row in before)
        for before, after in pairwise(tiles.values())
    ]


def handovers(*versions: str, results: Source = None) -> Figure:
    """One multiprocessor's recorded timeline over several tiles: by default, V4's and V5's."""
    recorded, figure = study(results, "handovers")
    rows, facts = rows_of(versions, recorded, "handovers"), []
    for name in versions or dict.fromkeys(row["version"] for row in rows):
        gaps = idle_between_tiles([row for row in rows if row["version"] == name])
        facts.append(f"{' and '.join(f'{gap:,}' for gap in gaps)} cycles in {name.upper()}")
    caption = (
        f"One multiprocessor's first {1 + rows[-1]['tile']} tiles of a "
        f"{name_shape(tuple(rows[0]['shape']))} product, from clock readings inside the kernel; "
        f"numbers are steps. Between tiles, the tensor cores wait {', and '.join(facts)}."
    )
    canvas = draw_timelines(rows).canvas
    return figure(canvas, caption, "Timeline of loads, products, stores. " + caption)


def share_by_k(*versions: str, results: Source = None) -> Figure:
    """The speed of these versions, from V4 to V6, as a share of cuBLAS's, against K."""
    shown = list(versions or _COLOURS)
    if unknown := set(shown) - set(_COLOURS):
        raise ValueError(f"this was measured for {list(_COLOURS)}, not for {sorted(unknown)}")
    rows, figure = study(results, "persistence")
    shares = {
        name: [(r["shape"][2], r["tflops"] / r["cublas"]) for r in rows if r["version"] == name]
        for name in shown
    }
    depths, twentieths = [k for k, _ in shares[shown[0]]], [20.0]
    twentieths += [20 * share for points in shares.values() for _, share in points]
    ticks = [i / 20 for i in range(int(min(twentieths)), int(max(twentieths)) + 2)]
    x, y = Axis("K", depths, log=True), Axis("share of cuBLAS", ticks)
    lines = {name: (points, _COLOURS[name]) for name, points in shares.items()}
    canvas = line_chart(x, y, lines, guide=[(depths[0], 1), (depths[-1], 1)])
    facts = [f"{name.upper()} {p[0][1]:.2f} and {p[-1][1]:.2f}" for name, p in shares.items()]
    caption = (
        f"Short bursts with M = N = {rows[0]['shape'][0]}; the scale does not start at zero. At "
        f"K = {depths[0]} and {depths[-1]}: {'; '.join(facts)}."
    )
    return figure(canvas, caption, "Line chart of speed against K. " + caption)

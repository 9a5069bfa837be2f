"""The portable ladder: who copies what, who multiplies what, and how near the ceiling it comes."""

from itertools import product

import numpy as np

from matmul_book.benchmark.results import BARE, CUBLAS, FED, name_shape
from matmul_book.benchmark.tables import title
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import Canvas, Product, both_layouts
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import bars, in_words
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.layouts.hardware import SM_80, WARP
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_plan import BAND, copy_passes, warp_mma_for
from matmul_book.parts import CopyRingTiling, WarpTiling

__all__ = ["copy_schedule", "copy_shares", "mma_ceiling", "warp_work"]

_PORTABLE = ("p1", "p2", "p3")


def _tiling(version: str | Version) -> WarpTiling:
    chosen = configure(version)
    if not isinstance(chosen.cfg, WarpTiling):
        raise ValueError(f"{chosen.name} does not share its tile among warps: choose p1 to p3")
    return chosen.cfg


def warp_work(version: str | Version = "p1") -> Figure:
    """What each warp of a block multiplies, one k-block at a time. It is live."""
    cfg = _tiling(version)
    k_blocks = cfg.tile_k // warp_mma_for(FLOAT16, FLOAT16, SM_80).k
    controls = Control("warp", range(cfg.warps.warps), 0), Control("k-block", range(k_blocks), 0)
    return live(lambda warp, index: _warp_work(cfg, warp, index), *controls)


def _warp_work(cfg: WarpTiling, warp: int, index: int) -> Figure:
    (m, n, k), depth = cfg.tile_shape, index * warp_mma_for(FLOAT16, FLOAT16, SM_80).k
    (top, left), side = cfg.warps.corner(warp), 2 * BAND
    rows, cols = range(top, top + cfg.warp_m, side), range(left, left + cfg.warp_n, side)
    blocks = list(product(rows, range(left, left + cfg.warp_n, BAND)))

    def draw(canvas: Canvas) -> None:
        area = Product(canvas, cfg.tile_shape, ("s_a", "s_b", "r_acc")).area
        canvas.box(*area("A", 0, 0, m, k), ink.tint(ink.A, 0.2))
        canvas.box(*area("B", 0, 0, k, n), ink.tint(ink.B, 0.2))
        for other in range(cfg.warps.warps):
            place = area("C", *cfg.warps.corner(other), cfg.warp_m, cfg.warp_n)
            label = "" if other == warp else f"warp {other}"
            canvas.box(*place, ink.tint(ink.C, 0.2), ink.PAPER, label, 13, other)
        for row in rows:
            canvas.box(*area("A", row, depth, side, side), ink.A, ink.PAPER)
        for col in cols:
            canvas.box(*area("B", depth, col, side, side), ink.B, ink.PAPER)
        for row, col in blocks:
            canvas.box(*area("C", row, col, side, BAND), ink.C, ink.PAPER)

    caption = (
        f"For k-block {index}, warp {warp} loads each solid square of A and B with one ldmatrix, "
        f"{len(rows) + len(cols)} in all. Then it adds to each of its {len(blocks)} solid pieces "
        "of C with one mma.sync."
    )
    alt = f"A {m}×{n} tile among {cfg.warps.warps} warps. {caption}"
    return Figure(both_layouts(draw), caption, alt)


def copy_shares(
    tile: tuple[int, int] = (8, 64), inside: tuple[int, int] = (6, 43), threads: int = WARP
) -> Figure:
    """Which thread copies each chunk of a row-major float16 tile, and how many bytes it reads.

    `inside` is how many of the tile's rows and columns lie in the matrix.
    """
    layout, most = TileLayout.of(tile, FLOAT16), CHUNK // FLOAT16.itemsize
    width, firsts = copy_passes(layout, whole_number("threads", threads))
    rows, cols = (whole_number("a side", side, least=0) for side in inside)
    copies = []  # each one's thread, row and chunk, and how many elements it reads
    for first, thread in product(firsts, range(threads)):
        line, chunk = divmod(thread, width)
        count = int(np.clip(cols - chunk * most, 0, most)) * (first + line < rows)
        copies.append((thread, first + line, chunk, count))
    key = {"read from the matrix": ink.tint(ink.LOAD, 0.5), "filled with zeros": ink.FAINT}

    def draw(canvas: Canvas) -> None:
        left, size, unit = canvas.fit((70, 12, "column "), (50, 11, ""))
        cell, top = (canvas.right - left) / width, canvas.legend(left, 14, key) + 40
        names = {left + chunk * cell + 2: f"{unit}{chunk * most}" for chunk in range(width)}
        canvas.ticks(top - 12, names, 11, "start")
        if canvas.narrow:
            canvas.text(left - 6, top - 12, "column", 11, "end", ink.MUTED)
        for thread, row, chunk, count in copies:
            x, y = left + chunk * cell, top + 26 * row
            canvas.box(x, y, cell, 26, ink.FAINT)
            canvas.box(x, y, cell * count / most, 26, key["read from the matrix"])
            canvas.box(x, y, cell, 26, stroke=ink.PAPER, label=thread)
            if not chunk:
                canvas.text(left - 6, y + 13, f"row {row}", size, "end", ink.MUTED)
        canvas.height = top + 26 * tile[0] + 14

    sizes = {count * FLOAT16.itemsize for *_, count in copies}
    *others, least = map(str, sorted(sizes, reverse=True))
    reads = " or ".join(filter(None, (", ".join(others), least)))
    caption = (
        f"{threads} threads copy a tile of {tile[0]}×{tile[1]}, of which {rows}×{cols} is inside "
        f"the matrix. Each box is a chunk of {CHUNK} bytes, and shows its thread. A copy reads "
        f"{reads} bytes, and always writes {CHUNK}."
    )
    return Figure(both_layouts(draw), caption, f"A grid of chunks. {caption}")


def copy_schedule(version: str | Version = "p2", steps: int = 7) -> Figure:
    """What each stage of the ring is doing in each iteration of the loop."""
    cfg, steps = _tiling(version), whole_number("steps", steps)
    if not isinstance(cfg, CopyRingTiling):
        raise ValueError("p1 has no ring: choose p2 or p3")
    colours = {"copy starts": ink.LOAD, "may be on its way": ink.tint(ink.LOAD)}
    colours["multiplied"] = ink.MULTIPLY

    def draw(canvas: Canvas) -> None:
        left, size = canvas.fit((76, 12), (50, 11))
        cell, top = (canvas.right - left) / (steps + 1), canvas.legend(left, 14, colours) + 58
        names = {left + (now + 1.5) * cell: str(now) for now in range(steps)}
        canvas.text(left + cell * (1 + steps / 2), top - 32, "iteration", 12, "middle", ink.MUTED)
        canvas.ticks(top - 14, {left + cell / 2: "before"} | names, canvas.fit(12, 10))
        for now in range(-1, steps):
            for step in range(max(now, 0), now + cfg.ahead + 1):
                starts = now < 0 or step == now + cfg.ahead
                state = "copy starts" if starts else "may be on its way"
                colour = colours["multiplied" if step == now else state]
                x, y = left + (now + 1) * cell, top + 36 * (step % cfg.stages)
                canvas.box(x + 1, y, cell - 2, 33, colour, label=f"step {step}")
        for stage in range(cfg.stages):
            canvas.text(left - 5, top + 16 + 36 * stage, f"stage {stage}", size, "end", ink.MUTED)
        canvas.height = top + 36 * cfg.stages + 12

    caption = (
        f"A ring of {cfg.stages}. Each iteration multiplies one stage, and starts to refill the "
        f"stage that the one before it multiplied, with the step {cfg.ahead} further on."
    )
    return Figure(both_layouts(draw), caption, f"Stages against iterations of the loop. {caption}")


def mma_ceiling(path: str | None = None, results: Source = None) -> Figure:
    """P1 to P3 under the speed of `mma.sync` itself.

    `path` is "sm_80" or "sm_75" for those cards' code, run on the card that was measured.
    """
    timed, figure = study(results, "mma_ceiling")
    paths = list(dict.fromkeys(row["path"] for row in timed))
    if path not in (None, *paths):
        raise ValueError(f"these results have the paths {', '.join(paths)}, not {path!r}")
    speeds = {row["kernel"]: row["tflops"] for row in timed if row["path"] == (path or paths[0])}
    speeds[CUBLAS] = timed[0]["cublas"]
    names = {name: (title(name), ink.BLUE) for name in _PORTABLE}
    names |= {FED: ("loop of ldmatrix and mma.sync", ink.GREEN)}
    names |= {BARE: ("loop of mma.sync alone", ink.GREEN), CUBLAS: (CUBLAS, ink.GREY)}
    rows = []
    for name, (words, colour) in names.items():
        share = "" if name == CUBLAS else f" ({speeds[name] / speeds[CUBLAS]:.0%})"
        rows.append((words, speeds[name], colour, f"{speeds[name]:.0f}{share}"))
    code = "" if path in (None, paths[0]) else f", with the instructions and tiles of {path}"
    caption = (
        f"TFLOP/s, and share of cuBLAS, at {name_shape(tuple(timed[0]['shape']))} in float16"
        f"{code}. P3 reaches {speeds['p3'] / speeds[BARE]:.0%} of the speed of mma.sync alone."
    )
    return figure(bars(rows), caption, f"Bar chart of TFLOP/s. {in_words(rows)}")

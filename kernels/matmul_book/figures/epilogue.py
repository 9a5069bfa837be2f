"""How an accumulator reaches C."""

from itertools import product

import numpy as np

from matmul_book.benchmark.results import CUBLAS
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Figure
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import Axis, bars, line_chart
from matmul_book.figures.shapes import wrap
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import HOPPER, LINE_BYTES, SECTOR_BYTES, WARP
from matmul_book.running import simulate

__all__ = ["direct_store", "epilogue_flow", "gain_by_k", "shared_memory"]

_SECTOR, _LINE = SECTOR_BYTES, LINE_BYTES


def direct_store(register: int = 0) -> Figure:
    """The bytes of C that one warp writes with one direct store."""
    if register % 2 or not 0 <= register < 32:
        raise ValueError(f"a store starts at an even register from 0 to 30, not {register}")
    places = [accumulator_position(lane, register) for lane in range(WARP)]

    def draw(canvas: Canvas) -> None:
        left, top, height, size = canvas.fit((76, 36, 15, 12), (48, 28, 16, 11))
        scale, sectors = (canvas.right - left) / _LINE, range(0, _LINE, _SECTOR)
        for row, start in product(range(16), sectors):
            place = left + start * scale, top + height * row, _SECTOR * scale, height
            canvas.box(*place, ink.FAINT, ink.PAPER)
        for row in range(0, 16, 4):
            canvas.text(left - 5, top + height * (row + 0.5), f"row {row}", size, "end", ink.MUTED)
        unit = canvas.fit("bytes ", "")
        names = {left + (x + _SECTOR / 2) * scale: f"{unit}{x}–{x + _SECTOR - 1}" for x in sectors}
        canvas.ticks(top - 12, names, size)
        for lane, (row, col) in enumerate(places):
            place = left + 2 * col * scale, top + height * row, 4 * scale, height
            canvas.box(*place, ink.STORE, ink.PAPER, canvas.fit(str(lane), ""), 10)
        if canvas.narrow:  # a lane's four bytes are too small to hold its number
            canvas.text(left - 5, top - 12, "bytes", size, "end", ink.MUTED)
            for lane, (row, col) in list(enumerate(places))[::4]:
                start = 2 * col // _SECTOR * _SECTOR
                words, beside = f"‹ lanes {lane}–{lane + 3}", start + _SECTOR
                if beside == _LINE:
                    words, beside = f"lanes {lane}–{lane + 3} ›", start - _SECTOR
                place = left + beside * scale, top + height * row, _SECTOR * scale, height
                canvas.box(*place, label=words, size=10)
        canvas.height = top + 16 * height + 12

    lines = len({row for row, _ in places})
    caption = (
        f"One direct store by the 32 lanes of a warp. Its {4 * WARP} bytes would fill one cache "
        f"line, but land in {lines}, and fill half of one {_SECTOR}-byte sector in each."
    )
    return Figure(both_layouts(draw), caption, f"Sixteen rows of C. {caption}")


def epilogue_flow(version: str | Version = "v4") -> Figure:
    """Which slice of a warpgroup's accumulator goes through which buffer, from a simulated run."""
    chosen = configure(version)
    if chosen.needs.has_tcgen05:
        raise ValueError(
            f"{chosen.name} keeps its sums in tensor memory: see tmem_epilogue_explorer"
        )
    m, n, k = chosen.cfg.tile_shape
    trace = simulate(chosen.launch(*(np.zeros(s, FLOAT16) for s in ((m, k), (k, n), (m, n)))))
    route = [event.target for event in trace.of(0) if event.kind == "store"]
    if not route:
        raise ValueError(f"{chosen.name} makes no TMA stores")
    buffers = list(dict.fromkeys(route))

    def draw(canvas: Canvas) -> None:
        left, gap, size = canvas.fit((160, 14, 13), (74, 8, 12))
        span, canvas.height = canvas.right - left, 296
        width, room = span / len(route), span / len(buffers)
        for y, words in (38, "registers"), (150, "shared memory"), (262, "C, global memory"):
            lines = wrap(words, left - gap - 2, size, bold=True)
            canvas.lines(left - gap, y, lines, size, "end", bold=True)
        for y, words in (94, "stmatrix, fence"), (206, "TMA store"):
            canvas.lines(left - gap, y, wrap(words, left - gap - MARGIN, 12), 12, "end", ink.MUTED)
        for j, name in enumerate(buffers):
            side, x = min(room - 8, 140), left + (j + 0.5) * room
            canvas.box(x - side / 2, 128, side, 44, ink.CYCLE[j], label=name, size=size)
        for i, name in enumerate(route):
            j, x = buffers.index(name), left + (i + 0.5) * width
            middle = left + (j + 0.5) * room + (x - left - span / 2) / 8
            fill = ink.tint(ink.CYCLE[j])
            for y in 16, 240:
                canvas.box(x - width / 2, y, width, 44, fill, ink.PAPER, f"slice {i}", size)
            canvas.arrow((x, 62), (middle, 126), ink.CYCLE[j])
            canvas.arrow((middle, 174), (x, 238), ink.CYCLE[j])

    caption = (
        f"One warpgroup's accumulator leaves in {len(route)} slices, through {len(buffers)} "
        "buffers in turn: the threads fill one while TMA drains another."
    )
    return Figure(
        both_layouts(draw), caption, f"Data flow from registers to global memory. {caption}"
    )


def shared_memory(version: str | Version = "v4") -> Figure:
    """What a block keeps in shared memory, against what it may have."""
    chosen = configure(version)
    if not hasattr(chosen.cfg, "shared_memory"):
        raise ValueError(f"{chosen.name} has no budget to show: choose v1 to v4")
    uses, (m, n, _) = chosen.cfg.shared_memory(), chosen.cfg.tile_shape
    rows = [(name, size, ink.BLUE) for name, size in uses.items()]
    rows += [("left over", HOPPER.shared_bytes - sum(uses.values()), ink.GREEN)]
    canvas = bars([(*row, f"{row[1]:,} bytes") for row in rows], HOPPER.shared_bytes)
    tile, beside = 2 * m * n, rows[-1][1] + uses.get("slices of C", 0)
    caption = (
        f"How {chosen.name.upper()} spends its {HOPPER.shared_bytes:,} bytes of shared memory. A "
        f"whole tile of C would take {tile:,}, and A, B and the barriers leave "
        f"{'only ' if beside < tile else ''}{beside:,}."
    )
    return Figure(canvas, caption, f"{caption} " + "; ".join(f"{r[0]}: {r[1]:,}" for r in rows))


def gain_by_k(results: Source = None) -> Figure:
    """V3 and V4 against K."""
    rows, figure = study(results, "epilogue")
    depths = sorted({row["shape"][2] for row in rows})
    speeds = {v: [r["tflops"] for r in rows if r["version"] == v] for v in ("v3", "v4")}
    speeds[CUBLAS] = [r["cublas"] for r in rows if r["version"] == "v4"]
    colours = {CUBLAS: ink.GREY, "v3": ink.ORANGE, "v4": ink.BLUE}
    canvas = line_chart(
        Axis("K", depths, log=True),
        Axis.up_to("TFLOP/s", max(row["cublas"] for row in rows)),
        {name: (list(zip(depths, speeds[name], strict=True)), colours[name]) for name in colours},
    )
    first, last = (speeds["v4"][i] / speeds["v3"][i] - 1 for i in (0, -1))
    caption = (
        f"With M = N = {rows[0]['shape'][0]}, V4 is {first:.0%} faster than V3 at K = {depths[0]} "
        f"and {last:.0%} faster at K = {depths[-1]}."
    )
    return figure(canvas, caption, "Line chart of speed against K. " + caption)

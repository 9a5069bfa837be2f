"""How an accumulator reaches C."""

import numpy as np

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import Canvas
from matmul_book.figures.figure import Figure
from matmul_book.figures.plot import bars
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import HOPPER, WARP
from matmul_book.running import simulate

_SECTOR, _LINE = 32, 128  # bytes: the least that L2 moves, and a cache line


def direct_store(register: int = 0) -> Figure:
    """The bytes of C that one warp writes with one direct store."""
    if register % 2 or not 0 <= register < 32:
        raise ValueError(f"a store starts at an even register from 0 to 30, not {register}")
    canvas, scale, left = Canvas(60 + 16 * 15), 4.8, 76
    for row, sector in np.ndindex(16, _LINE // _SECTOR):
        x = left + sector * _SECTOR * scale
        canvas.box(x, 44 + 15 * row, _SECTOR * scale, 15, ink.FAINT, ink.PAPER)
    for row in range(0, 16, 4):
        canvas.text(left - 8, 51 + 15 * row, f"row {row}", 12, "end", ink.MUTED)
    for sector in range(_LINE // _SECTOR):
        x = left + (sector + 0.5) * _SECTOR * scale
        canvas.text(
            x, 30, f"bytes {sector * _SECTOR}–{(sector + 1) * _SECTOR - 1}", 12, "middle", ink.MUTED
        )
    places = [accumulator_position(lane, register) for lane in range(WARP)]
    for lane, (row, col) in enumerate(places):
        canvas.box(
            left + 2 * col * scale, 44 + 15 * row, 4 * scale, 15, ink.STORE, ink.PAPER, lane, 10
        )
    lines = len({row for row, _ in places})
    caption = (
        f"One direct store by the 32 lanes of a warp. Its {4 * WARP} bytes would fill one cache "
        f"line, but land in {lines}, and fill half of one {_SECTOR}-byte sector in each."
    )
    return Figure(canvas, caption, f"Sixteen rows of C. {caption}")


def epilogue_flow(version: str | Version = "v4") -> Figure:
    """Which slice of a warpgroup's accumulator goes through which buffer, from a simulated run."""
    chosen = configure(version)
    m, n, k = chosen.cfg.tile_shape
    trace = simulate(chosen.launch(*(np.zeros(s, FLOAT16) for s in ((m, k), (k, n), (m, n)))))
    route = [event.target for event in trace.of(0) if event.kind == "store"]
    if not route:
        raise ValueError(f"{chosen.name} makes no TMA stores")
    buffers, canvas, left, span = list(dict.fromkeys(route)), Canvas(300), 150, 550
    width, room = span / len(route), span / len(buffers)
    for y, words in (38, "registers"), (150, "shared memory"), (262, "C, global memory"):
        canvas.text(left - 14, y, words, 13, "end", bold=True)
    for y, words in (94, "stmatrix, fence"), (206, "TMA store"):
        canvas.text(left - 14, y, words, 12, "end", ink.MUTED)
    for j, name in enumerate(buffers):
        size = min(room - 8, 140)
        canvas.box(
            left + (j + 0.5) * room - size / 2, 128, size, 44, ink.CYCLE[j], label=name, size=13
        )
    for i, name in enumerate(route):
        j, x = buffers.index(name), left + (i + 0.5) * width
        middle = left + (j + 0.5) * room + (x - left - span / 2) / 8
        for y in 16, 240:
            canvas.box(
                x - width / 2, y, width, 44, ink.tint(ink.CYCLE[j]), ink.PAPER, f"slice {i}", 13
            )
        canvas.arrow((x, 62), (middle, 126), ink.CYCLE[j])
        canvas.arrow((middle, 174), (x, 238), ink.CYCLE[j])
    caption = (
        f"One warpgroup's accumulator leaves in {len(route)} slices, through {len(buffers)} "
        "buffers in turn: the threads fill one while TMA drains another."
    )
    return Figure(canvas, caption, f"Data flow from registers to global memory. {caption}")


def shared_memory(version: str | Version = "v4") -> Figure:
    """What a block keeps in shared memory, against what it may have."""
    chosen = configure(version)
    if not hasattr(chosen.cfg, "shared_memory"):
        raise ValueError(f"{chosen.name} has no budget to show: choose v1 to v4")
    uses, (m, n, _) = chosen.cfg.shared_memory(), chosen.cfg.tile_shape
    rows = [(name, size, ink.BLUE) for name, size in uses.items()]
    rows += [("left over", HOPPER.shared_bytes - sum(uses.values()), ink.GREEN)]
    rows += [("a whole tile of C", 2 * m * n, ink.RED)]
    canvas = bars([(*row, f"{row[1]:,} bytes") for row in rows], HOPPER.shared_bytes)
    caption = (
        f"How {chosen.name.upper()} spends its {HOPPER.shared_bytes:,} bytes of shared memory."
    )
    return Figure(canvas, caption, f"{caption} " + "; ".join(f"{r[0]}: {r[1]:,}" for r in rows))

"""The order in which blocks take tiles, and what a wave of them reads."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.benchmark.results import Shape, name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import Canvas, Product, both_layouts
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.figures.measured import SHARE, Source, study
from matmul_book.figures.plot import Axis, Plot
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.parts import Launch, Raster
from matmul_book.simulator.run import run_blocks

__all__ = ["order_explorer", "speed_by_group", "tile_order"]

_MOST_NUMBERED = 400


@cuda.jit
def _ask(g_tiles: Any, raster: Raster) -> None:
    for block in range(len(g_tiles)):
        g_tiles[block, 0], g_tiles[block, 1] = raster.tile(block)


@cache
def tiles_in_order(rows: int, cols: int, group: int, count: int) -> list[tuple[int, int]]:
    """The (row, column) of the first `count` blocks, from V3's own `Raster` in the simulator."""
    tiles = np.zeros((count, 2), np.int32)
    run_blocks(Launch(_ask, 1, 1, (tiles, Raster(rows, cols, group))))
    return [(row, col) for row, col in tiles.tolist()]


def tile_order(
    rows: int = 8,
    cols: int = 8,
    group: int = 4,
    wave: int = 16,
    tile: tuple[int, int, int] | None = None,
) -> Figure:
    """The first `wave` blocks, and the tile rows of A and tile columns of B that they read.

    With `tile` as (tile_m, tile_n, K), the caption adds their size at 2 bytes an element.
    """
    wave, numbered = min(whole_number("wave", wave), rows * cols), rows * cols <= _MOST_NUMBERED
    order = tiles_in_order(rows, cols, group, rows * cols if numbered else wave)
    read = [{position[axis] for position in order[:wave]} for axis in (0, 1)]
    aspect = tile[1] / tile[0] if tile else 1
    names = f"A: {len(read[0])} of {rows}", f"B: {len(read[1])} of {cols}", "tiles of C"
    depth, edge = max(rows, cols * aspect) / 7, ink.PAPER if numbered else "none"

    def draw(canvas: Canvas) -> None:
        tallest = min(334, 36 * (rows + depth))
        area = Product(canvas, (rows, cols * aspect, depth), names, tallest).area
        canvas.box(*area("C", 0, 0, rows, cols * aspect), ink.tint(ink.C, 0.13))
        if not numbered:  # its tile rows are too thin to be told apart
            canvas.box(*area("A", 0, 0, rows, depth), ink.tint(ink.A, 0.15))
            canvas.box(*area("B", 0, 0, depth, cols * aspect), ink.tint(ink.B, 0.15))
        for row in range(rows) if numbered else sorted(read[0]):
            fill = ink.tint(ink.A, 1 if row in read[0] else 0.15)
            canvas.box(*area("A", row, 0, 1, depth), fill, edge)
        for col in range(cols) if numbered else sorted(read[1]):
            fill = ink.tint(ink.B, 1 if col in read[1] else 0.15)
            canvas.box(*area("B", 0, col * aspect, depth, aspect), fill, edge)
        for block, (row, col) in enumerate(order):
            taken = ink.C if block < wave else "none"
            canvas.box(*area("C", row, col * aspect, 1, aspect), taken, edge, block)

    caption = (
        f"In groups of {min(group, rows)}, the first {wave} blocks read {len(read[0])} + "
        f"{len(read[1])} = {len(read[0]) + len(read[1])} tile rows and columns"
    )
    if tile:
        elements = tile[2] * (len(read[0]) * tile[0] + len(read[1]) * tile[1])
        caption += f", or {2 * elements / 2**20:.0f} MiB"
    return Figure(both_layouts(draw), f"{caption}.", f"A grid of {rows}×{cols} tiles. {caption}.")


def order_explorer(rows: int = 8, cols: int = 8) -> Figure:
    """`tile_order`, live: slide the group width and the wave size."""
    waves = sorted({max(1, rows * cols * sixteenths // 16) for sixteenths in (1, 2, 3, 4, 6, 8)})
    return live(
        lambda group, wave: tile_order(rows, cols, group, wave),
        Control("group", range(1, rows + 1), ceil_div(rows, 2)),
        Control("wave", waves, max(1, rows * cols // 4)),
    )


def speed_by_group(shape: Shape = (16384, 16384, 8192), results: Source = None) -> Figure:
    """V3's speed, and the bytes that it reads from DRAM, against its group width."""
    timed, figure = study(results, "groups")
    rows = [row for row in timed if tuple(row["shape"]) == tuple(shape)]
    if not rows:
        raise ValueError(f"group widths were not measured at {name_shape(shape)}")
    x = Axis("group (rows of tiles)", [row["group"] for row in rows], log=True)
    speeds = [(row["group"], row["tflops"] / row["cublas"]) for row in rows]
    best = max(speed for _, speed in speeds)
    caption = (
        f"V3 at {name_shape(shape)}. Row order (left end) gives {speeds[0][1]:.2f} of cuBLAS, "
        f"V2's column order (right end) {speeds[-1][1]:.2f}, and the best group {best:.2f}."
    )
    counted = all(row["dram_bytes"] for row in rows)
    if counted:
        caption += f" A and B together are {2 * (shape[0] + shape[1]) * shape[2] / 1e9:.2g} GB."

    def draw(canvas: Canvas) -> None:
        height, half = canvas.fit(200, 140), canvas.width / 2
        first, second = canvas.fit(((0, half), (half, canvas.width)), (None, None))
        Plot(canvas, x, SHARE, height=height, across=first).series(speeds, ink.BLUE)
        top = canvas.fit(0, canvas.height)
        if counted:
            read = [(row["group"], row["dram_bytes"] / 1e9) for row in rows]
            y = Axis.up_to("GB read from DRAM", max(gb for _, gb in read))
            Plot(canvas, x, y, height=height, top=top, across=second).series(read, ink.RED)
        else:
            place = canvas.fit((1.5 * half, 140), (half, top + 12))
            canvas.text(*place, "DRAM traffic was not measured", 13, "middle", ink.MUTED)
            canvas.height += canvas.fit(0, 28)

    return figure(both_layouts(draw), caption, "Speed and traffic against group. " + caption)

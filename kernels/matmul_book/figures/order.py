"""The order in which blocks take tiles, and what a wave of them reads."""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import WIDTH, Canvas
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.parts import Launch, Raster
from matmul_book.simulator.run import run_blocks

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
    """The first `wave` blocks, and the strips of A and B that they read.

    With `tile` as (tile_m, tile_n, K), the caption adds their size at 2 bytes an element.
    """
    wave, numbered = min(whole_number("wave", wave), rows * cols), rows * cols <= _MOST_NUMBERED
    order = tiles_in_order(rows, cols, group, rows * cols if numbered else wave)
    strips = [{position[axis] for position in order[:wave]} for axis in (0, 1)]
    aspect = tile[1] / tile[0] if tile else 1
    height = min(36, 290 / rows, 520 / cols / aspect)
    width, band = height * aspect, 44
    left, top = (WIDTH - cols * width + band) / 2, 22 + band
    canvas, edge = Canvas(top + rows * height + 14), ink.PAPER if numbered else "none"
    canvas.box(left, top, cols * width, rows * height, ink.tint(ink.C, 0.13))
    for row in range(rows):
        fill = ink.tint(ink.A, 1 if row in strips[0] else 0.15)
        canvas.box(left - band - 10, top + row * height, band, height, fill, edge)
    for col in range(cols):
        fill = ink.tint(ink.B, 1 if col in strips[1] else 0.15)
        canvas.box(left + col * width, 12, width, band, fill, edge)
    for block, (row, col) in enumerate(order):
        fill = ink.C if block < wave else "none"
        canvas.box(left + col * width, top + row * height, width, height, fill, edge, block)
    right, middle = left + cols * width + 10, top + rows * height / 2
    canvas.text(left - band - 20, middle, f"A: {len(strips[0])} of {rows}", 13, "end")
    canvas.text(right, 12 + band / 2, f"B: {len(strips[1])} of {cols}", 13)
    canvas.text(right, middle, "tiles of C", 13)
    caption = (
        f"In groups of {min(group, rows)}, the first {wave} blocks read {len(strips[0])} + "
        f"{len(strips[1])} = {len(strips[0]) + len(strips[1])} strips of A and B"
    )
    if tile:
        elements = tile[2] * (len(strips[0]) * tile[0] + len(strips[1]) * tile[1])
        caption += f", or {2 * elements / 2**20:.0f} MiB"
    return Figure(canvas, f"{caption}.", f"A grid of {rows}×{cols} tiles. {caption}.")


def order_explorer(rows: int = 8, cols: int = 8) -> Figure:
    """`tile_order`, live: slide the group width and the wave size."""
    waves = sorted({max(1, rows * cols * sixteenths // 16) for sixteenths in (1, 2, 3, 4, 6, 8)})
    return live(
        lambda group, wave: tile_order(rows, cols, group, wave),
        Control("group", range(1, rows + 1), ceil_div(rows, 2)),
        Control("wave", waves, max(1, rows * cols // 4)),
    )

"""Tiles of matrices: what one block reads, what one copy moves, and what each wgmma multiplies."""

from typing import Any

import numpy as np

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import WIDTH, Canvas
from matmul_book.figures.figure import Figure
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.layouts.descriptors import Descriptor
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32
from matmul_book.layouts.mma_plan import WGMMA_M, plan_mma
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts import TensorMap
from matmul_book.ptx.part import require

Three = tuple[int, int, int]


class _Product:
    """A on the left and B on top, so that each meets C along the side that they share."""

    def __init__(self, shape: Three, height: float = 330) -> None:
        m, n, k = self.shape = shape
        self.scale = scale = min(height / (m + k), 520 / (n + k))
        self.canvas = Canvas((m + k) * scale + 44)
        left = (WIDTH - (n + k) * scale - 14) / 2
        inner, lower = left + k * scale + 14, 12 + k * scale + 14
        self.corners = {"A": (left, lower), "B": (inner, 12), "C": (inner, lower)}
        self.canvas.text(left - 10, lower + m * scale / 2, f"A: {m}×{k}", 13, "end")
        self.canvas.text(inner + n * scale + 10, 12 + k * scale / 2, f"B: {k}×{n}", 13)
        self.canvas.text(inner + n * scale + 10, lower + m * scale / 2, f"C: {m}×{n}", 13)

    def cell(
        self, name: str, row: int, col: int, rows: int, cols: int, fill: str, label: Any
    ) -> None:
        (x, y), (m, n, k), s = self.corners[name], self.shape, self.scale
        height, width = {"A": (m, k), "B": (k, n), "C": (m, n)}[name]
        size = min(cols, width - col) * s, min(rows, height - row) * s
        self.canvas.box(x + col * s, y + row * s, *size, fill, ink.PAPER, label)


def block_work(
    shape: Three = (64, 80, 48), tile: Three = (16, 16, 16), block: tuple[int, int] = (1, 2)
) -> Figure:
    """The tiles of A and B that one block reads, step by step, for its tile of C."""
    for side in (*shape, *tile):
        whole_number("a side", side)
    (m, n, k), (tile_m, tile_n, tile_k), picture = shape, tile, _Product(shape)
    rows, cols, steps = map(ceil_div, shape, tile)
    if not (0 <= block[0] < rows and 0 <= block[1] < cols):
        raise ValueError(f"block {block} is outside a grid of {rows}×{cols}")
    for row, step in np.ndindex(rows, steps):
        fill, label = (ink.A, step) if row == block[0] else (ink.tint(ink.A, 0.18), "")
        picture.cell("A", row * tile_m, step * tile_k, tile_m, tile_k, fill, label)
    for step, col in np.ndindex(steps, cols):
        fill, label = (ink.B, step) if col == block[1] else (ink.tint(ink.B, 0.18), "")
        picture.cell("B", step * tile_k, col * tile_n, tile_k, tile_n, fill, label)
    for row, col in np.ndindex(rows, cols):
        fill = ink.tint(ink.C, 1 if (row, col) == tuple(block) else 0.18)
        picture.cell("C", row * tile_m, col * tile_n, tile_m, tile_n, fill, "")
    loaded, products = (tile_m + tile_n) * k, tile_m * tile_n * k
    caption = (
        f"This {tile_m}×{tile_n} piece of C takes the {steps} numbered steps along K. It reads "
        f"{loaded:,} elements and does {products:,} multiply-adds: {products / loaded:.3g} for "
        "each element read."
    )
    alt = f"A {m}×{n} product, with one row of A's tiles and one column of B's lit. {caption}"
    return Figure(picture.canvas, caption, alt)


def mma_steps(tile: Three = (128, 128, 64), dtype: Any = FLOAT16) -> Figure:
    """How `warpgroup_mma` cuts a product of tiles into instructions."""
    (m, n, k), picture = tile, _Product(tile)
    plan = plan_mma((m, n), FLOAT32, TileLayout.of((m, k), dtype), TileLayout.of((k, n), dtype))
    depth, numbered = plan.shape.k, list(enumerate(plan.steps))
    for i, step in numbered:
        fill = ink.tint(ink.A, 0.35 + 0.3 * (step.k // depth % 2))
        picture.cell("A", step.band * WGMMA_M, step.k, WGMMA_M, depth, fill, i)
    for start in range(0, k, depth):
        users = ", ".join(str(i) for i, step in numbered if step.k == start)
        picture.cell(
            "B", start, 0, depth, n, ink.tint(ink.B, 0.35 + 0.3 * (start // depth % 2)), users
        )
    for band in range(m // WGMMA_M):
        users = " + ".join(str(i) for i, step in numbered if step.band == band)
        picture.cell("C", band * WGMMA_M, 0, WGMMA_M, n, ink.tint(ink.C, 0.45), users)
    caption = (
        f"{m}×{n}×{k} is {len(plan.steps)} instructions of shape {plan.shape}. Each piece carries "
        "the numbers of the instructions that use it."
    )
    return Figure(picture.canvas, caption, f"A, B and C cut into strips. {caption}")


def box(tensor_map: TensorMap, row: int, col: int) -> Figure:
    """The tile that `tma_load` would fetch from (row, col), and the part of it that is zeros."""
    require(TensorMap, tensor_map=tensor_map)
    (rows, cols), (height, width) = tensor_map.shape, tensor_map.layout.shape
    top, left = min(row, 0), min(col, 0)
    down, across = max(rows, row + height) - top, max(cols, col + width) - left
    scale = min(220 / down, 560 / across)
    canvas = Canvas(down * scale + 56)

    def area(
        r: int, c: int, h: int, w: int, fill: str, stroke: str = "none", label: str = ""
    ) -> None:
        x = (WIDTH - across * scale) / 2 + (c - left) * scale
        canvas.box(x, 40 + (r - top) * scale, w * scale, h * scale, fill, stroke, label)

    inside = (
        max(0, min(rows, row + height) - max(row, 0)),
        max(0, min(cols, col + width) - max(col, 0)),
    )
    area(0, 0, rows, cols, ink.tint(ink.A, 0.2))
    area(row, col, height, width, ink.FAINT)
    area(max(row, 0), max(col, 0), *inside, ink.A, label=f"{inside[0]}×{inside[1]}")
    area(row, col, height, width, "none", ink.INK)
    canvas.legend(
        200, 16, {"the matrix": ink.tint(ink.A, 0.2), "copied": ink.A, "zeros": ink.FAINT}
    )
    caption = (
        f"The {height}×{width} tile at ({row}, {col}) of a {rows}×{cols} matrix. "
        f"{inside[0] * inside[1]:,} elements are copied, and the rest become zeros."
    )
    return Figure(canvas, caption, f"A tile over a matrix. {caption}")


def tensor_memory(n: int = 256, count: int = 2) -> Figure:
    """Accumulators of 128 × `n` in Blackwell's tensor memory, as its documents describe it."""
    lanes, columns, scale = 128, 512, 1.2
    if n < 1 or count < 1 or n * count > columns:
        raise ValueError(f"{count} accumulators of {n} columns do not fit in {columns} columns")
    canvas = Canvas(lanes * scale + 52)
    canvas.box(90, 36, columns * scale, lanes * scale, ink.FAINT)
    for i in range(count):
        x, fill = 90 + i * n * scale, ink.tint(ink.CYCLE[i % 8], 0.4)
        canvas.box(x, 36, n * scale, lanes * scale, fill, ink.PAPER, f"accumulator {i}", 13)
    for column in range(0, columns, 128):
        canvas.text(90 + column * scale, 22, f"column {column}", 12, fill=ink.MUTED)
    for lane in range(0, lanes, 32):
        canvas.text(82, 44 + lane * scale, f"lane {lane}", 12, "end", ink.MUTED)
    caption = (
        f"Tensor memory is {lanes} lanes by {columns} columns of 4 bytes. Here it holds {count} "
        f"float32 tiles of {lanes}×{n}. Drawn from the documentation, not from a run."
    )
    return Figure(canvas, caption, caption)


def descriptor(bits: int) -> Figure:
    """A descriptor's 64 bits, field by field."""
    if not 0 <= bits < 2**64:
        raise ValueError(f"a descriptor has 64 bits, and {bits:#x} does not")
    fields, cell, canvas = Descriptor.decode(bits), 10.7, Canvas(128)
    spans = (
        ("address", 0, 14, ink.BLUE, f"{fields.address // 16} × 16 = {fields.address:,}"),
        ("leading offset", 16, 14, ink.ORANGE, f"{fields.leading // 16} × 16 = {fields.leading:,}"),
        ("stride offset", 32, 14, ink.GREEN, f"{fields.stride // 16} × 16 = {fields.stride:,}"),
        ("swizzle", 62, 2, ink.PINK, f"{bits >> 62} means {fields.swizzle or 'none'}"),
    )
    for bit in range(64):
        colour = next((c for _, low, count, c, _ in spans if low <= bit < low + count), ink.GREY)
        value = bits >> bit & 1
        canvas.box(
            18 + (63 - bit) * cell,
            44,
            cell,
            26,
            ink.tint(colour, 0.25 + 0.75 * value),
            ink.PAPER,
            value,
            11,
        )
    for name, low, count, _, meaning in spans:
        left = 18 + (64 - low - count) * cell
        x, anchor = (left, "start") if count < 4 else (left + count * cell / 2, "middle")
        canvas.text(x, 30, f"bits {low + count - 1}–{low}", 11, anchor, ink.MUTED)
        canvas.text(x, 86, name, 13, anchor, bold=True)
        canvas.text(x, 106, meaning, 12, anchor)
    caption = f"The descriptor {bits:#018x}. Addresses and offsets are stored in units of 16 bytes."
    return Figure(canvas, caption, f"{caption} It decodes to {fields}.")

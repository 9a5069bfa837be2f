"""Tiles of matrices: what one block reads, what one copy moves, and what each wgmma multiplies."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, Product, both_layouts, legend_width
from matmul_book.figures.figure import Control, Figure, live
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.layouts.descriptors import TCGEN05_BIT, Descriptor
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32
from matmul_book.layouts.mma_plan import WGMMA_M, MmaShape, plan_mma
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts import TensorMap, Tiling
from matmul_book.ptx.part import require

__all__ = ["block_work", "box", "descriptor", "descriptor_explorer", "mma_steps", "tile_names"]

Three = tuple[int, int, int]


def _product(canvas: Canvas, shape: Three) -> Callable[..., None]:
    """Name A, B and C. Returns a function that fills and labels a piece of one of them."""
    m, n, k = shape
    area = Product(canvas, shape, (f"A: {m}×{k}", f"B: {k}×{n}", f"C: {m}×{n}")).area

    def cell(name: str, row: int, col: int, rows: int, cols: int, fill: str, label: Any) -> None:
        canvas.box(*area(name, row, col, rows, cols), fill, ink.PAPER, label)

    return cell


def block_work(
    shape: Three = (64, 80, 48), tile: Three = (16, 16, 16), block: tuple[int, int] = (1, 2)
) -> Figure:
    """The tiles of A and B that one block reads, step by step, for its tile of C."""
    for side in (*shape, *tile):
        whole_number("a side", side)
    (m, n, k), (tile_m, tile_n, tile_k) = shape, tile
    rows, cols, steps = map(ceil_div, shape, tile)
    if not (0 <= block[0] < rows and 0 <= block[1] < cols):
        raise ValueError(f"block {block} is outside a grid of {rows}×{cols}")

    def draw(canvas: Canvas) -> None:
        cell = _product(canvas, shape)
        for row, step in np.ndindex(rows, steps):
            fill, label = (ink.A, step) if row == block[0] else (ink.tint(ink.A, 0.18), "")
            cell("A", row * tile_m, step * tile_k, tile_m, tile_k, fill, label)
        for step, col in np.ndindex(steps, cols):
            fill, label = (ink.B, step) if col == block[1] else (ink.tint(ink.B, 0.18), "")
            cell("B", step * tile_k, col * tile_n, tile_k, tile_n, fill, label)
        for row, col in np.ndindex(rows, cols):
            fill = ink.tint(ink.C, 1 if (row, col) == tuple(block) else 0.18)
            cell("C", row * tile_m, col * tile_n, tile_m, tile_n, fill, "")

    loaded, products = (tile_m + tile_n) * k, tile_m * tile_n * k
    caption = (
        f"This {tile_m}×{tile_n} piece of C takes the {steps} numbered steps along K. It reads "
        f"{loaded:,} elements and does {products:,} multiply-adds: {products / loaded:.3g} for "
        "each element read."
    )
    alt = f"A {m}×{n} product, with one row of A's tiles and one column of B's lit. {caption}"
    return Figure(both_layouts(draw), caption, alt)


def tile_names() -> Figure:
    """V1's tile of A, with a name on each kind of piece."""
    cfg = Tiling(tile_k=128)
    layout = TileLayout.of((cfg.tile_m, cfg.tile_k), FLOAT16)
    (rows, cols), line, chunk = layout.shape, layout.box[0], CHUNK // FLOAT16.itemsize
    depth = MmaShape(cfg.tile_n, FLOAT16).k
    pieces = (  # the corner and the size of one example, with its colour
        ("panel", "as wide as the swizzle; one TMA copy", (0, line, rows, line), ink.ORANGE),
        ("line", "one row of a panel", (20, line, 3, line), ink.RED),
        ("chunk", "16 bytes of a line; what a swizzle moves", (46, line + 24, 3, chunk), ink.PINK),
        ("strip", "one warpgroup's rows", (cfg.strip, 0, cfg.strip, cols), ink.BLUE),
        ("k-block", "what one wgmma takes along K", (cfg.strip, 16, cfg.strip, depth), ink.GREEN),
    )

    def draw(canvas: Canvas) -> None:
        left, top, scale = canvas.fit(60, 47), 44, 2
        right, bottom = left + scale * cols, top + scale * rows
        canvas.text(left + cols, 18, f"K: {cols} elements", 12, "middle", ink.MUTED)
        canvas.text(left - 8, top + rows, "M", 12, "end", ink.MUTED)
        canvas.box(left, top, scale * cols, scale * rows, ink.tint(ink.GREY, 0.15))
        x, y = canvas.fit((right + 44, top + 12), (MARGIN + 14, bottom + 34))
        for name, meaning, (row, col, down, across), colour in pieces:
            corner = left + scale * col, top + scale * row
            if across * down > line * depth:  # a large piece is outlined, so the rest show through
                inset = 6 * (name == "panel")
                x0, y0, x1, y1 = corner[0], corner[1] - inset, corner[0], corner[1] + inset
                x1, y1 = x1 + scale * across, y1 + scale * down
                canvas.line([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], colour, 3)
            else:
                canvas.box(*corner, scale * across, scale * down, colour)
            beside = {"panel": (44, 8), "line": (4, 17), "chunk": (22, 3), "strip": (76, 16)}
            across, down = beside.get(name, (36, 100))
            canvas.text(corner[0] + across, corner[1] + down, name, 13, bold=True)
            canvas.box(x, y - 6, 12, 12, colour)
            canvas.text(x + 20, y, name, 13, bold=True)
            canvas.text(x + 20, y + 17, meaning, 12)
            y += canvas.fit(52, 42)
        canvas.height = max(bottom + 18, y - 10)

    caption = (
        f"V1's {rows}×{cols} tile of A is {layout.panels} panels, {cfg.consumers} strips and "
        f"{cols // depth} k-blocks. In a column-major tile, a line is a column of a panel."
    )
    named = "; ".join(f"{name}: {meaning}" for name, meaning, *_ in pieces)
    return Figure(both_layouts(draw), caption, f"A tile with its pieces named. {named}. {caption}")


def mma_steps(tile: Three = (128, 128, 64), dtype: Any = FLOAT16) -> Figure:
    """How `warpgroup_mma` cuts a product of tiles into instructions."""
    m, n, k = tile
    plan = plan_mma((m, n), FLOAT32, TileLayout.of((m, k), dtype), TileLayout.of((k, n), dtype))
    depth, numbered = plan.shape.k, list(enumerate(plan.steps))

    def draw(canvas: Canvas) -> None:
        cell = _product(canvas, tile)
        for i, step in numbered:
            fill = ink.tint(ink.A, 0.25 + 0.25 * (step.k // depth % 2))
            cell("A", step.band * WGMMA_M, step.k, WGMMA_M, depth, fill, i)
        for start in range(0, k, depth):
            users = ", ".join(str(i) for i, step in numbered if step.k == start)
            cell(
                "B", start, 0, depth, n, ink.tint(ink.B, 0.25 + 0.25 * (start // depth % 2)), users
            )
        for band in range(m // WGMMA_M):
            users = " + ".join(str(i) for i, step in numbered if step.band == band)
            cell("C", band * WGMMA_M, 0, WGMMA_M, n, ink.tint(ink.C, 0.4), users)

    caption = (
        f"{m}×{n}×{k} is {len(plan.steps)} instructions of shape {plan.shape}. Each piece carries "
        "the numbers of the instructions that use it."
    )
    return Figure(both_layouts(draw), caption, f"A, B and C cut into each wgmma's share. {caption}")


def box(tensor_map: TensorMap, row: int, col: int) -> Figure:
    """The tile that `tma_load` would fetch from (row, col), and the part of it that is zeros."""
    require(TensorMap, tensor_map=tensor_map)
    (rows, cols), (height, width) = tensor_map.shape, tensor_map.layout.shape
    top, left = min(row, 0), min(col, 0)
    down, across = max(rows, row + height) - top, max(cols, col + width) - left
    inside = (
        max(0, min(rows, row + height) - max(row, 0)),
        max(0, min(cols, col + width) - max(col, 0)),
    )
    key = {"the matrix": ink.tint(ink.A, 0.2), "copied": ink.A, "zeros": ink.FAINT}

    def draw(canvas: Canvas) -> None:
        scale = min(220 / down, canvas.fit(560, canvas.right - MARGIN) / across)
        x, canvas.height = (canvas.width - across * scale) / 2, down * scale + 52

        def area(r: int, c: int, h: int, w: int) -> tuple[float, float, float, float]:
            return x + (c - left) * scale, 38 + (r - top) * scale, w * scale, h * scale

        canvas.box(*area(0, 0, rows, cols), key["the matrix"])
        canvas.box(*area(row, col, height, width), ink.FAINT)
        canvas.box(
            *area(max(row, 0), max(col, 0), *inside), ink.A, label=f"{inside[0]}×{inside[1]}"
        )
        canvas.box(*area(row, col, height, width), stroke=ink.INK)
        canvas.legend((canvas.width - legend_width(key)) / 2, 16, key)

    rest = ", and the rest become zeros" if inside != (height, width) else ""
    caption = (
        f"The {height}×{width} tile at ({row}, {col}) of a {rows}×{cols} matrix. "
        f"{inside[0] * inside[1]:,} elements are copied{rest}."
    )
    return Figure(both_layouts(draw), caption, f"A tile over a matrix. {caption}")


def descriptor(bits: int) -> Figure:
    """A descriptor's 64 bits, field by field."""
    if not 0 <= bits < 2**64:
        raise ValueError(f"a descriptor has 64 bits, and {bits:#x} does not")
    fields = Descriptor.decode(bits)
    spans = (
        ("address", 0, 14, ink.BLUE, f"{fields.address // 16} × 16 = {fields.address:,}"),
        ("leading offset", 16, 14, ink.ORANGE, f"{fields.leading // 16} × 16 = {fields.leading:,}"),
        ("stride offset", 32, 14, ink.GREEN, f"{fields.stride // 16} × 16 = {fields.stride:,}"),
        ("swizzle", 62, 2, ink.PINK, f"{bits >> 62} means {fields.swizzle or 'none'}"),
    )
    mark = {"bit 46: it is for tcgen05": ink.RED} if bits & TCGEN05_BIT else {}

    def draw(canvas: Canvas) -> None:
        abreast, start = canvas.fit((64, 18), (32, MARGIN))
        cell, canvas.height = (canvas.width - 2 * start) / abreast, 104 * 64 // abreast + 8

        def corner(bit: int) -> tuple[float, float]:
            row, place = divmod(63 - bit, abreast)
            return start + place * cell, 32 + 104 * row

        for bit in range(64):
            colour = next(
                (c for _, low, count, c, _ in spans if low <= bit < low + count),
                ink.RED if mark and 1 << bit == TCGEN05_BIT else ink.GREY,
            )
            value = bits >> bit & 1
            fill = ink.tint(colour, 0.25 + 0.75 * value)
            canvas.box(*corner(bit), cell, 26, fill, ink.PAPER, value, 11)
        for name, low, count, _, meaning in spans:
            left, y = corner(low + count - 1)
            x, anchor = (left, "start") if count < 4 else (left + count * cell / 2, "middle")
            canvas.text(x, y - 13, f"bits {low + count - 1}–{low}", 11, anchor, ink.MUTED)
            canvas.text(x, y + 41, name, 13, anchor, bold=True)
            canvas.text(x, y + 59, meaning, 12, anchor)
        if mark:
            canvas.height = canvas.legend(start, canvas.height + 6, mark) + 14

    caption = f"The descriptor {bits:#018x}. Addresses and offsets are stored in units of 16 bytes."
    return Figure(both_layouts(draw), caption, f"{caption} It decodes to {fields}.")


def descriptor_explorer() -> Figure:
    """What a descriptor's offsets measure in a 64×128 tile of B, for each k-block and layout."""
    modes = 128, 64, 32
    return live(
        _offsets,
        Control("k-block", range(4), 0),
        Control("major", "CF", "C", ["N-major", "K-major"]),
        Control("swizzle", modes, 128, [f"{mode} bytes" for mode in modes]),
    )


def _offsets(k_block: int, order: str, swizzle: int) -> Figure:
    layout, k_major = TileLayout.of((64, 128), FLOAT16, order, swizzle), order == "F"
    plan = plan_mma((WGMMA_M, 128), FLOAT32, TileLayout.of((WGMMA_M, 64), FLOAT16), layout)
    step, (rows, cols) = plan.steps[k_block], layout.shape
    fields, length = Descriptor.decode(step.b), layout.box[0]
    next_eight = (step.k, 8) if k_major else (step.k + 8, 0)
    marks = {(step.k, 0): ink.BLUE, next_eight: ink.GREEN}
    key = {
        f"address: {fields.address:,}": ink.BLUE,
        f"stride offset, to the next 8 lines: {fields.stride:,}": ink.GREEN,
    }
    if not k_major:
        marks[step.k, length] = ink.ORANGE
        key[f"leading offset, to the next panel: {fields.leading:,}"] = ink.ORANGE

    def draw_columns(canvas: Canvas, left: float, top: float, shown: range) -> float:
        """Some columns of the tile, as wide as the canvas. Returns where they end."""
        width, height = (canvas.right - left) / len(shown), canvas.fit(28, 20) / 8

        def corner(row: float, col: float) -> tuple[float, float]:
            return left + (col - shown.start) * width, top + row * height

        for row, col in product(range(0, rows, 8), shown[::8]):
            read = step.k <= row < step.k + plan.shape.k
            fill = marks.get((row, col), ink.tint(ink.GREY, 0.45 if read else 0.1))
            label, pick = layout.offset(row, col), row // plan.shape.k
            canvas.box(*corner(row, col), 8 * width, 8 * height, fill, ink.PAPER, label, 10, pick)
        down, across = (length, len(shown)) if k_major else (rows, length)
        for row, col in product(range(0, rows, down), shown[::across]):
            canvas.box(*corner(row, col), across * width, down * height, stroke=ink.INK)
        for row in range(0, rows, 16):
            canvas.text(left - 20, corner(row + 4, 0)[1], row, 10, "end", ink.MUTED)
        canvas.ticks(top - 28, {corner(0, col + 4)[0]: str(col) for col in shown[::32]}, 10)
        for (row, col), colour in list(marks.items())[1:]:
            (x, y), (to_x, to_y) = corner(step.k + 4, 4), corner(row + 4, col + 4)
            if col and col >= shown.start:  # it may run on from the columns above
                canvas.arrow((max(x, left), top - 10), (min(to_x, canvas.right), top - 10), colour)
            elif col in shown:
                canvas.arrow((left - 9, y), (left - 9, to_y), colour)
        return corner(rows, 0)[1]

    def draw(canvas: Canvas) -> None:
        left, abreast = canvas.fit((52, cols), (42, cols // 2))
        way, y = "down, along K" if k_major else "across, along N", 14.0
        canvas.text(left, y, f"B, whose lines run {way}", 12, bold=True)
        for first in range(0, cols, abreast):
            y = draw_columns(canvas, left, y + 48, range(first, first + abreast))
        for i, (words, colour) in enumerate(key.items()):
            canvas.legend(left, y + 18 + 19 * i, {words: colour})
        canvas.height = y + 70

    reach = "stays in one panel, and has no use for the leading offset"
    caption = (
        "Boxes are 8×8 matrices, outlines panels, and numbers bytes into the tile. The wgmma "
        f"for the shaded rows, {step.k} to {step.k + plan.shape.k - 1}, "
        f"{reach if k_major else f'crosses {layout.panels} panels'}."
    )
    return Figure(both_layouts(draw), caption, f"A tile of B. {caption} {'; '.join(key)}.")

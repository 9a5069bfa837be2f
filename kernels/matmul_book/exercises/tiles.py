"""The exercises on swizzled tiles, and on loading them with TMA."""

from typing import Any

import numpy as np
from numba import cuda

from matmul_book import parts
from matmul_book.exercises.borrowing import do_without, require_own_part
from matmul_book.exercises.judging import (
    Simulated,
    Wrong,
    as_numbers,
    demand,
    launcher,
    produces,
    shuffled,
)
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32
from matmul_book.layouts.swizzle import BANK_BYTES, turns
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts import Launch, TensorMap


def own_swizzle(answer: Any) -> str:
    cells = np.ndindex(32, 32)
    words = np.array([as_numbers(answer(*cell), 1) for cell in cells]).reshape(32, 32)
    owners: dict[float, Any] = {}
    for cell, word in np.ndenumerate(words):
        if word not in range(words.size):
            raise Wrong(f"Element {cell} goes to word {word:g}, and the words are 0 to 1,023.")
        if owners.setdefault(word, cell) != cell:
            raise Wrong(f"Elements {owners[word]} and {cell} both go to word {word:g}.")
    for noun, lines in ("row", words), ("column", words.T):
        for i, line in enumerate(lines):
            if (taken := turns(BANK_BYTES * int(word) for word in line)) > 1:
                raise Wrong(f"Every element has a word, but {noun} {i} takes {taken} turns.")
    return "Every row and every column visits all 32 banks, and no word is wasted."


def element_offset(answer: Any) -> str:
    do_without(answer, "offset")
    for rows, cols in (8, 64), (24, 64), (16, 192), (40, 128):
        layout = TileLayout.of((rows, cols), FLOAT16)
        for row, col in np.ndindex(rows, cols):
            (got,), want = as_numbers(answer(row, col, rows), 1), layout.offset(row, col)
            if got == want:
                continue
            if col >= layout.box[0]:
                reason = "That element is past the first panel. How many bytes has a panel?"
            elif got == layout.unswizzled_offset(row, col):
                reason = "That is where it would be with no swizzle."
            elif row >= 8:
                reason = "The first eight rows are right, and then the pattern starts again."
            else:
                reason = "A row has 128 bytes, a chunk 16 and an element 2. Only chunks move."
            raise Wrong(
                f"In a tile of {rows} rows, ({row}, {col}) is at byte {want}, and yours gives "
                f"{got:g}. {reason}"
            )
    return "Panel, line, chunk, element: that is all of `TileLayout.offset`."


def two_tiles(kernel: Any) -> Simulated:
    x = shuffled(16, 64).astype(FLOAT16)
    run = produces((x[:8] + x[8:]).astype(FLOAT32), launcher(kernel, 1, 64, (8, 64)), x)
    demand(len(run.targets("load")) == 1, "both tiles should go through the one buffer")
    return Simulated("Every thread saw both loads land, and none was overtaken by a load.", run)


def own_load(load: Any) -> Simulated:
    require_own_part(load, parts.tma_load, parts.tma_multicast)

    @cuda.jit
    def kernel(g_x: Any, row: int, col: int, g_out: Any) -> None:
        s_x, full = parts.shared_tile(g_x), parts.shared_barrier(1)
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            load(s_x, g_x, row, col, full)
        full.wait(0)
        for i in range(len(g_out)):
            g_out[i, cuda.threadIdx.x] = s_x.read(i, cuda.threadIdx.x)

    x = (shuffled(24, 208) % 2048).astype(FLOAT16)
    for rows, cols, row, col in (8, 64, 3, 24), (16, 128, 5, 72), (8, 192, 16, 8):

        def launch_of(x: Any, out: Any, corner: Any = (row, col)) -> Launch:
            return Launch(kernel, 1, out.shape[1], (TensorMap(x, out.shape), *corner, out))

        want = x[row : row + rows, col : col + cols].astype(FLOAT32)
        run = produces(want, launch_of, x, seeds=[row])
    return Simulated("One arrival, and a copy for each panel: you have written a part.", run)

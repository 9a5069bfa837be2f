"""The exercises on fragments: NVIDIA's, and Apple's."""

from typing import Any

import numpy as np

from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import (
    Simulated,
    Wrong,
    as_numbers,
    demand,
    integers,
    launcher,
    produces,
    written,
)
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.layouts.warp_fragments import APPLE_8X8, MMA_C

_APPLE_LANES = APPLE_8X8.gather(np.indices((APPLE_8X8.threads, APPLE_8X8.count))[0])


def fragment_owner(function: Any) -> str:
    do_without(function, "gather")
    lanes, registers = map(MMA_C.gather, np.indices((MMA_C.threads, MMA_C.count)))
    for row, col in np.ndindex(MMA_C.shape):
        got = as_numbers(function(row, col), 2)
        want = float(lanes[row, col]), float(registers[row, col])
        if got != want:
            which = "lane" if got[0] != want[0] else "register"
            raise Wrong(f"For C[{row}, {col}] you give {written(got)}, and the {which} is wrong.")
    return "All 128 elements are with the right lane, in the right register."


def wmma_loop(kernel: Any) -> Simulated:
    a, b = integers((16, 64)), integers((64, 16))
    run = produces(a.astype(FLOAT32) @ b, launcher(kernel, 1, 32), a, b)
    run.require_tensor_cores()
    once = run.trace.bytes["global_written"] == 16 * 16 * FLOAT32.itemsize
    demand(once, "C should be stored just once, after the last product")
    return Simulated("The accumulator stayed in registers for all four steps, as in V1.", run)


def apple_owner(function: Any) -> str:
    do_without(function, "gather")
    for row, col in np.ndindex(8, 8):
        (got,), want = as_numbers(function(row, col), 1), _APPLE_LANES[row, col]
        if got != want:
            raise Wrong(f"For row {row}, column {col} it gives {got:g}, and that is lane {want}'s.")
    return "It is the chapter's formula backwards: each bit of a lane is one of the row or column."

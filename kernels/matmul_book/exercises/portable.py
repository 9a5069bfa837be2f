"""The exercises of the portable ladder."""

from typing import Any

import numpy as np

from matmul_book import parts
from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import (
    Simulated,
    Wrong,
    demand,
    expect,
    integers,
    produces,
    shuffled,
)
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32
from matmul_book.layouts.warp_plan import WarpGrid
from matmul_book.parts import Launch, TiledMatrix
from matmul_book.running import simulate


def fragment_loads(answer: Any) -> str:
    mistakes = {
        8: "The loads follow the rectangle's sides, not its area.",
        16: "A's loads and B's add up. It is the mma.syncs that multiply.",
        18: "One ldmatrix brings 16 columns of B, which is enough for two mma.syncs.",
        32: "That counts the mma.syncs, and many of them share each load.",
    }
    right = sum(WarpGrid(32, 128, 32, 128).bands) // 2
    expect(answer, right, mistakes, "Count the loads for A's rows, then those for B's columns.")
    return "Two for A and eight for B, where a square needs eight in all for the same 32 mma.syncs."


def ldmatrix_rows(kernel: Any) -> Simulated:
    do_without(kernel, parts.warp_mma, parts.staggered_mma, parts.multiply_slice)

    def launch_of(a: Any, b: Any, c: Any) -> Launch:
        g_a, g_b = TiledMatrix(a, (16, 16)), TiledMatrix(np.asfortranarray(b), (16, 16))
        return Launch(kernel, 1, 32, (g_a, g_b, c))

    # With the identity for A, the product is B as the tensor cores saw it.
    b, seen = shuffled(16, 16).astype(FLOAT16), np.full((16, 16), np.nan, FLOAT32)
    simulate(launch_of(np.eye(16, dtype=FLOAT16), b, seen))
    if np.isin(seen, b).all() and (seen != b).any():
        place = np.argwhere(seen != b)[0]
        found = np.argwhere(b == seen[tuple(place)])[0]
        if np.array_equal(seen[:8, :8], b[:8, :8].T):
            why = "Each 8×8 matrix is transposed. This B's lines already run along K."
        elif (place % 8 == found % 8).all():
            why = "That is the right place in the wrong 8×8 matrix. Which lanes name which?"
        else:
            why = "Eight lanes in a row name the eight lines of one matrix, in order."
        raise Wrong(f"For B{place.tolist()}, the tensor cores got B{found.tolist()}. {why}")
    a, b = integers((16, 16)), integers((16, 16)).T
    run = produces(a.astype(FLOAT32) @ b, launch_of, a, b, seeds=[0])
    run.require_tensor_cores()
    once = run.trace.bytes["shared_read"] == a.nbytes + b.nbytes
    demand(once, "one ldmatrix for each of A and B should read all of it, once")
    return Simulated("Four matrices, in the order in which two mma.syncs want them.", run)


def copy_by_chunks(kernel: Any) -> Simulated:
    do_without(kernel, parts.start_copy, parts.copy_tile, parts.CopyRing)
    for rows, cols in (6, 43), (3, 16), (8, 64):

        def launch_of(whole: Any, out: Any, rows: int = rows, cols: int = cols) -> Launch:
            return Launch(kernel, 1, 32, (TiledMatrix(whole[:rows, :cols], (8, 64)), out))

        whole, want = shuffled(8, 64), np.zeros((8, 64), FLOAT32)
        want[:rows, :cols] = whole[:rows, :cols]
        run = produces(want, launch_of, whole.astype(FLOAT16), seeds=[rows])
        demand(run.events("load"), "they must come by cp.async")
        through = run.trace.bytes["shared_read"] >= want.size * FLOAT16.itemsize
        demand(through, "every element, the zeros too, should be read from `s_x`")
    return Simulated("Every chunk was written, and only the bytes that exist were read.", run)

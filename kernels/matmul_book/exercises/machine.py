"""Exercises on threads and memory, before any tensor core. Most are graded on a trace's counts."""

from typing import Any

import numpy as np

from matmul_book.exercises.judging import (
    Run,
    Simulated,
    demand,
    expect,
    integers,
    launcher,
    produces,
    shuffled,
)
from matmul_book.ladder.versions import configure
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.cards import DATA_SHEETS
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32
from matmul_book.parts import Launch
from matmul_book.running import simulate


def operations(answer: Any) -> str:
    mistakes = {
        6_000_000: "That counts the multiplications. Each product is also added to a sum.",
        11_980_000: "The custom is to count K additions, since each sum starts from zero.",
        20_000: "That counts the elements of C, and each of them takes a whole sum along K.",
    }
    otherwise = "Count the elements of C, and then the operations that each one takes."
    expect(answer, 2 * 100 * 200 * 300, mistakes, otherwise)
    return "100 × 200 elements, each 300 multiplications and 300 additions."


def double(kernel: Any) -> Simulated:
    x = shuffled(100)
    run = produces(2 * x, launcher(kernel, 4, 32), x)
    return Simulated("All 128 threads ran, and none reached past the 100 numbers.", run)


def outer_sum(kernel: Any) -> Simulated:
    for m, n in (5, 11), (10, 3):
        x, y = 100 * shuffled(m), shuffled(n)
        run = produces(x[:, None] + y, launcher(kernel, (3, 3), (4, 4)), x, y)
        writes = (cost for (_, what), cost in run.trace.sectors().items() if "write" in what)
        once = all(cost.requests <= run.launch.blocks for cost in writes)  # a block is one warp
        demand(once, "each thread should take one element, with no loop")
    return Simulated("One thread for each element of a matrix: V0 starts in the same way.", run)


def _require_coalesced(run: Run) -> None:
    """Every request is for 32 different float32s, in four whole sectors."""
    for (line, what), (requests, taken, fewest) in run.trace.sectors().items():
        request = f"a request to {what} in `{line.text}`" if line.text else f"a request to {what}"
        demand(
            taken == fewest,
            f"{request} moves {taken / requests:.3g} sectors, where {fewest / requests:.3g} "
            "would do",
        )
        # Or one thread could do it all, with never a sector too many.
        demand(fewest >= 4 * requests, f"all 32 lanes should have an element each in {request}")


def coalesce_loop(kernel: Any) -> Simulated:
    x = shuffled(512)
    run = produces(2 * x, launcher(kernel, 2, 32), x, seeds=[0])
    _require_coalesced(run)
    return Simulated("Every request is four whole sectors, with no byte that is not wanted.", run)


def coalesce_transpose(kernel: Any) -> Simulated:
    x = shuffled(32, 48)
    run = produces(x.T.copy(), launcher(kernel, (3, 2), (16, 16)), x, seeds=[0])
    _require_coalesced(run)
    return Simulated("Reads and writes both run along rows, in whole sectors.", run)


def transpose(kernel: Any) -> Simulated:
    x = shuffled(32, 32)
    run = produces(x.T.copy(), launcher(kernel, 1, 32), x)
    demand(run.trace.bytes["shared_read"] >= x.nbytes, "they must go through shared memory")
    for line, use in run.trace.banks().items():
        demand(not use.conflicts, f"`{line.text}` takes {use.turns} turns, not {use.fewest}")
    _require_coalesced(run)
    return Simulated("No bank conflict is left, and the rest is still coalesced.", run)


def occupancy(answer: Any) -> str:
    mistakes = {
        3: "That is the number of blocks. How many warps are in each?",
        32: "That many would fit by shared memory. Do their registers fit too?",
        64: "That is the most that a multiprocessor can hold. Something runs out first.",
        25: "That many warps have room in the registers, but a block comes whole or not at all.",
        768: "That is the number of threads.",
        8: "That is one block. How many blocks fit?",
    }
    otherwise = "Find how many blocks each resource has room for, and take the least."
    expect(answer, DATA_SHEETS["H200"].occupancy(256, 48 * 1024, 80).warps, mistakes, otherwise)
    return "Shared memory has room for 4 blocks and the registers for 3, which is 24 warps."


def tiled_traffic(answer: Any) -> str:
    launch = configure("v0_tiled", tile=8).launch(*np.zeros((3, 16, 16), FLOAT16))
    mistakes = {
        1024: "In each step, every block loads its own tiles of A and B, at two bytes an element.",
        512: "Count bytes, and count them for every block and every step.",
        2560: "That includes the writes of C.",
        4096: "A float16 has two bytes, and a block loads only its own row and column of tiles.",
        16_384: "That is plain V0. Here a block loads each element of a tile just once.",
    }
    otherwise = "Multiply the blocks, the steps in a block, and the bytes in a step."
    expect(answer, simulate(launch).bytes["global_read"], mistakes, otherwise)
    return "4 blocks × 2 steps × 2 tiles × 64 elements × 2 bytes: an eighth of plain V0's."


def two_by_two(kernel: Any) -> Simulated:
    for m, n, k in (6, 14, 5), (12, 10, 7):
        a, b = integers((m, k), FLOAT32), integers((k, n), FLOAT32)
        run = produces(a @ b, launcher(kernel, (2, 2), (4, 4)), a, b, seeds=[m])
    each = run.trace.bytes["global_read"] / (m * n * k * FLOAT32.itemsize)
    demand(each <= 1, f"they take {each:.3g} loads for each multiply-add, and 1 would do")
    return Simulated("No more than one load for each multiply-add: half of V0's traffic.", run)


def grid_sum(kernel: Any) -> Simulated:
    def launch_of(x: Any, out: Any) -> Launch:
        out[:] = 0
        return Launch(kernel, ceil_div(len(x), 64), 64, (x, out))

    for count in 256, 170:
        x = shuffled(count)
        run = produces(x.sum(keepdims=True), launch_of, x)
    return Simulated("No two accesses race, within a block or between blocks.", run)

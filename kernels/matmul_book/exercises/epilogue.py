"""The exercises on the TMA epilogue, and V4 as a whole."""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from matmul_book import parts
from matmul_book.exercises.borrowing import require_own_part
from matmul_book.exercises.judging import (
    Simulated,
    demand,
    expect,
    integers,
    multiplies,
    produces,
    unwritten,
)
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.parts import Launch, TensorMap, epilogues
from matmul_book.running import simulate

_BUFFERS = 3


def most_stages(answer: Any) -> str:
    def fits(stages: int) -> bool:
        try:
            return bool(configure("v4", tile_n=128, stages=stages))
        except ValueError:
            return False

    mistakes = {
        7: "That is V3's. V4 also needs room to stage the slices of C.",
        4: "That is the most for tiles of 128×256, and these are narrower.",
        5: "That sets too much aside for the slices of C. Count their bytes again.",
        12: "A stage has a tile of A and a tile of B, at two bytes an element.",
    }
    otherwise = "Take away the staging buffers, and divide what is left by a stage."
    expect(answer, max(filter(fits, range(1, 16))), mistakes, otherwise)
    return "The slices of C take as much as one stage, so V4 has room for one fewer than V3."


def staged_store(store: Any) -> Simulated:
    require_own_part(store, epilogues)

    @cuda.jit
    def kernel(g_a: Any, g_b: Any, g_c: Any) -> None:
        s_a, s_b = parts.shared_tile(g_a), parts.shared_tile(g_b)
        s_c, full = parts.shared_tiles(g_c, _BUFFERS), parts.shared_barrier(1)
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            full.arrive_and_expect(s_a.nbytes + s_b.nbytes)
            parts.tma_load(s_a, g_a, 0, 0, full)
            parts.tma_load(s_b, g_b, 0, 0, full)
        full.wait(0)
        r_acc = parts.warpgroup_mma(parts.zero_accumulator(64, 80), s_a, s_b)
        store(g_c, parts.warpgroup_wait(r_acc), s_c)

    def launch_of(a: Any, b: Any, c: Any) -> Launch:
        maps = TensorMap(a, a.shape), TensorMap(b, b.shape), TensorMap(c, (64, 16))
        return Launch(kernel, 1, 128, maps)

    a, b = integers((64, 16)), integers((16, 80))
    run = produces(a @ b, launch_of, a, b, seeds=range(2))
    order = [event.target for event in run.events("store")]
    in_turn = len(set(order)) == _BUFFERS and order[_BUFFERS:] == order[:-_BUFFERS]
    demand(in_turn, f"the slices should take the {_BUFFERS} buffers in turn")
    return Simulated("Wait, write, fence, barrier, store, commit: that is V4's epilogue.", run)


def whole_v4(kernel: Any) -> Simulated:
    """`g_a`, `g_b` and `g_c` are tensor maps, so right numbers have come and gone by TMA."""
    version = configure("v4", tile_n=48, tile_k=16, stages=3, group=2)
    run = multiplies(kernel, version, (120, 40, 104))
    multiplies(kernel, configure(version, tile_n=32), (264, 40, 8))
    loaders, multipliers = ({x.warpgroup for x in run.events(kind)} for kind in ("load", "wgmma"))
    demand(not loaders & multipliers, "a warpgroup of its own should do the loading")
    demand(len(multipliers) == 2, "each of the two consumers should multiply a strip of the tile")
    run.require_ring(3)
    grouped = _takes_tiles_in_groups(kernel, configure(version, tile_n=16, group=3))
    demand(grouped, "each block must take one tile, in the raster's order")
    reason = "A producer that runs ahead, tiles in groups, and stores by TMA"
    # A step is one wgmma here, so a consumer that releases a step late starts with two of them.
    consumer = multipliers.pop()
    kinds = [x.kind for x in run.events("wgmma", "arrive") if x.warpgroup == consumer]
    if kinds[kinds.index("wgmma") + 1] == "wgmma":
        return Simulated(f"{reason}: you have written V4.", run)
    return Simulated(
        f"{reason}. V4 has one thing more, since your tensor cores rest between steps: it waits "
        "with `pending=1`, releases the step before, and waits once more after the loop.",
        run,
    )


def _takes_tiles_in_groups(kernel: Any, version: Version) -> bool:
    """Any order gives the same product, so start only four blocks and see which tiles they take."""
    tile_m, tile_n, tile_k = version.cfg.tile_shape
    a, b = integers((4 * tile_m, tile_k)), integers((tile_k, 2 * tile_n))
    c = unwritten((len(a), b.shape[1]), FLOAT16)
    simulate(replace(version.launch(a, b, c), kernel=kernel, grid=4))
    taken = np.argwhere(~np.isnan(c[::tile_m, ::tile_n])).tolist()
    return taken == [[0, 0], [0, 1], [1, 0], [2, 0]]  # a column of three, and the top of the next

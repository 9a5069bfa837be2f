"""The exercises on the TMA epilogue."""

from typing import Any

from numba import cuda

from matmul_book import parts
from matmul_book.exercises.borrowing import do_without, require_own_part
from matmul_book.exercises.judging import (
    Simulated,
    demand,
    expect,
    integers,
    launcher,
    launches_product,
    produces,
)
from matmul_book.exercises.speed import reaches
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.layouts.hardware import SECTOR_BYTES
from matmul_book.parts import epilogues

_BUFFERS = 3


def epilogue_cycles(answer: Any) -> str:
    whole = 128 * 256 * FLOAT16.itemsize // SECTOR_BYTES
    mistakes = {
        (whole, whole): "A direct store fills only part of each sector that it sends.",
        (whole // 4, whole // 4): "That counts a warp's stores, and each sends several sectors.",
        (whole, whole // 2): "The tile has two warpgroups' rows, at two bytes an element.",
    }
    otherwise = "Divide the tile's bytes by those that each sector carries."
    expect(answer, (2 * whole, whole), mistakes, otherwise)
    return "Direct stores send every sector twice, half full. Compare that with a step's 1,024."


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

    a, b = integers((64, 16)), integers((16, 80))
    launch_of = launcher(kernel, 1, 128, a.shape, b.shape, (64, 16))
    run = produces(a @ b, launch_of, a, b, seeds=range(2))
    order = [event.target for event in run.events("store")]
    in_turn = len(set(order)) == _BUFFERS and order[_BUFFERS:] == order[:-_BUFFERS]
    demand(in_turn, f"the slices should take the {_BUFFERS} buffers in turn")
    return Simulated("Wait, write, fence, barrier, store, commit: that is V4's epilogue.", run)


def faster_epilogue(launch_of: Any) -> Simulated:
    do_without(launch_of, parts.store_staged, parts.start_stores)
    run = launches_product(launch_of, (136, 264, 120))
    return reaches(165, launch_of, run, "C now leaves in whole sectors.", (8192, 8192, 128))

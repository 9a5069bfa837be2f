"""Exercises whose answer is a number or a plain function. Each returns why it is right, or raises.

The right answers are worked out by the same layouts and simulator that the kernels use.
"""

import statistics
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.figures.order import tiles_in_order
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32
from matmul_book.layouts.mma_plan import plan_mma
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_fragments import APPLE_8X8, MMA_C, FragmentLayout
from matmul_book.parts import Launch
from matmul_book.running import simulate


def _expect(answer: Any, right: Any) -> None:
    if not np.array_equal(answer, right):
        raise AssertionError(f"It is not {answer!r}.")


def _owner(layout: FragmentLayout, row: int, col: int) -> int:
    return int(layout.gather(np.indices((layout.threads, layout.count))[0])[row, col])


def operations(answer: Any) -> str:
    _expect(answer, 2 * 100 * 200 * 300)
    return "100 × 200 elements, each 300 multiplications and 300 additions."


def tiled_traffic(answer: Any) -> str:
    launch = configure("v0_tiled", tile=8).launch(*np.zeros((3, 16, 16), FLOAT16))
    _expect(answer, simulate(launch).bytes["global_read"])
    return "4 blocks × 2 steps × 2 tiles × 64 elements × 2 bytes: an eighth of plain V0's."


def narrow_store(answer: Any) -> str:
    @cuda.jit
    def kernel(g_x: Any) -> None:
        g_x[2] = g_x[0] * g_x[1] // 2

    x = np.array([30, 20, 0], np.uint8)
    simulate(Launch(kernel, 1, 1, (x,)))
    _expect(answer, x[2])
    return "The product is 600 in a wide register, half is 300, and the store keeps 300 - 256."


def whose_element(answer: Any) -> str:
    _expect(answer, _owner(MMA_C, 11, 5))
    return "Row 11 is 8 below row 3, which lanes 12 to 15 share, and column 5 is in the third pair."


def swizzled_offset(answer: Any) -> str:
    _expect(answer, TileLayout.of((8, 64), FLOAT16).offset(3, 16))
    return "Row 3 starts at byte 384, and chunk 2 of it moves to place 2 ^ 3 = 1."


def count_wgmmas(answer: Any) -> str:
    a, b = TileLayout.of((64, 128), FLOAT16), TileLayout.of((128, 256), FLOAT16)
    _expect(answer, len(plan_mma((64, 256), FLOAT32, a, b).steps))
    return "One instruction covers all 64×256, and 16 of the 128 along K."


def stage_and_parity(answer: Any) -> str:
    lap, stage = divmod(13, 5)
    _expect(answer, (stage, lap % 2))
    return "13 is two laps and three stages, and lap 2 is even."


def count_strips(answer: Any) -> str:
    rows, cols = zip(*tiles_in_order(16, 16, 8, 32), strict=True)
    _expect(answer, len(set(rows)) + len(set(cols)))
    return "The wave is 8 tiles tall and 4 wide. Column order would read 16 + 2."


def grouped_order(answer: Any) -> str:
    for rows, cols, group in (8, 8, 4), (7, 3, 3), (3, 5, 8):
        for block, tile in enumerate(tiles_in_order(rows, cols, group, rows * cols)):
            if (got := answer(block, rows, cols, group)) != tile:
                raise AssertionError(
                    f"With {rows}×{cols} tiles in groups of {group}, block {block} takes tile "
                    f"{tile}, and yours gives {got}."
                )
    return "It agrees with V3's Raster, short last groups included."


def most_stages(answer: Any) -> str:
    def fits(stages: int) -> bool:
        try:
            return bool(configure("v4", tile_n=128, stages=stages))
        except ValueError:
            return False

    _expect(answer, max(filter(fits, range(1, 16))))
    return "The slices of C take as much as one stage, so V4 has room for one fewer than V3."


def input_sets(answer: Any) -> str:
    _expect(answer, -(-4 * 50 * 2**20 // (3 * 1024**2 * 2)))
    return "A set is 6 MiB, and 33 of them fall just short of 200 MiB."


def honest_speed(answer: Any) -> str:
    seconds = [0.9, 2.1e-4, 1.7e-4, 2.0e-4, 6.0e-4, 1.9e-4]
    right = 2 * 4096**3 / statistics.median(seconds[1:]) / 1e12
    if not np.isclose(got := answer(4096, 4096, 4096, seconds), right):
        raise AssertionError(f"For the times {seconds} at 4096³, yours gives {got:.1f}.")
    return "Drop the call that compiled, take the median, and count two operations a multiply-add."


def apple_lane(answer: Any) -> str:
    _expect(answer, _owner(APPLE_8X8, 5, 6))
    return "Rows 4 to 7 add 16, columns 4 to 7 add 8, row 5 adds 2, and the second pair adds 1."


def accumulators_in_tensor_memory(answer: Any) -> str:
    _expect(answer, 512 // 96)
    return "Each takes 96 of the 512 columns."

"""Picks the portable kernel's tiles and its number of splits, by a small cost model.

Its rates, in nanoseconds, were fitted to timings on an H200. Only their ratios decide anything.
"""

import math
from functools import partial

from matmul_book.general.portable import Pick, PlainTiling, pieces, tilings
from matmul_book.general.problem import Problem
from matmul_book.general.split_k import MOST_SPLITS, WORKSPACE_BYTES, fewest_splits, splits_at_most
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.batches import without_repeats
from matmul_book.layouts.dtypes import FLOAT64
from matmul_book.layouts.hardware import WARP, Architecture
from matmul_book.layouts.strides import Strided

_MULTIPLY = 0.0045  # a multiply-add of float64 or of plain float32, on one multiprocessor
_TENSOR_MULTIPLY = 0.000225  # any other, for each byte of an element
_PLAIN_READS = 8.5  # multiply-adds that a warp loses to each number that it reads for `fma`
_LOAD = 0.0073  # a byte, into a multiprocessor
_FEW_WARPS = 1.2  # the share more for a step, over the number of warps that can hide its waits
_LEAST_STEP = 230
_START = 1100  # from a block's start to its first product, and from its last to its end
_DRAM = 0.00024  # a byte
_SECOND_SUM = 2200.0  # a launch that adds up partial sums
_COPY = 1500.0
_PARTIAL_SUM = 0.00022  # a byte of them


def choose(
    problem: Problem, arch: Architecture, multiprocessors: int, repacked: bool = False
) -> Pick:
    """The quickest of the `candidates`."""
    time = partial(nanoseconds, problem, arch, multiprocessors, repacked=repacked)
    return min(candidates(problem, arch, multiprocessors, repacked), key=time)


def candidates(
    problem: Problem, arch: Architecture, multiprocessors: int, repacked: bool = False
) -> list[Pick]:
    """Each tiling, with K whole or split to give each multiprocessor up to eight blocks."""
    (m, n, k), dtype = problem.shape, problem.a.dtype
    # A plain float32 sum drifts soonest, so it may take up to a quarter of its operands' bytes.
    allowed = max(WORKSPACE_BYTES, (m + n) * k if problem.is_full_width else 0)
    fewest = fewest_splits(k, problem.longest_sum, dtype, allowed // _sum_bytes(problem))
    room, picks, copied = WORKSPACE_BYTES // _sum_bytes(problem), [], pieces(problem)
    for cfg in tilings(dtype, problem.tf32, arch):
        tiles, most = problem.count * math.prod(cfg.tiles(problem.shape)), cfg.steps(k) // 2
        wanted = (min(most, room, x * multiprocessors // tiles) for x in (0, 1, 2, 4, 8))
        if repacked or cfg.suits(copied):
            picks += [Pick(cfg, int(max(fewest, splits_at_most(x)))) for x in wanted]
    return list(dict.fromkeys(picks))


def once_repacked(problem: Problem, arch: Architecture, multiprocessors: int) -> float:
    """The best time, if the arrays were first copied to ones with aligned lines."""
    pick = choose(problem, arch, multiprocessors, repacked=True)
    return nanoseconds(problem, arch, multiprocessors, pick, repacked=True)


def repack(array: Strided) -> float:
    """The time for such a copy."""
    return _COPY + 2 * _DRAM * math.prod(without_repeats(array).shape) * array.dtype.itemsize


def _sum_bytes(problem: Problem) -> int:
    """Those of one split's partial sums."""
    return problem.count * math.prod(problem.out.shape[-2:]) * problem.sums_dtype.itemsize


def nanoseconds(
    problem: Problem, arch: Architecture, multiprocessors: int, pick: Pick, repacked: bool = False
) -> float:
    """The busiest multiprocessor sets the pace, unless DRAM does."""
    (cfg, splits), (m, n, k), size = pick, problem.shape, problem.a.dtype.itemsize
    blocks = ceil_div(problem.count * splits * math.prod(cfg.tiles(problem.shape)), multiprocessors)
    resident = min(blocks, max(1, arch.shared_bytes // (cfg.stages * cfg.step_bytes + 1024)))
    multiply = _MULTIPLY if problem.a.dtype == FLOAT64 else _TENSOR_MULTIPLY * size
    if isinstance(cfg, PlainTiling):
        multiply = _MULTIPLY * (1 + _PLAIN_READS * (1 / cfg.warp_m + 1 / cfg.warp_n))
    step = multiply * math.prod(cfg.tile_shape) + _LOAD * cfg.step_bytes
    step *= 1 + _FEW_WARPS * WARP / (resident * cfg.threads)
    waves, steps = ceil_div(blocks, resident), ceil_div(cfg.steps(k), splits)
    kernel = steps * max(blocks * step, waves * _LEAST_STEP) + waves * _START
    dram = _DRAM * problem.count * ((m + n) * k + m * n) * size
    second = _SECOND_SUM * (1 + (splits > MOST_SPLITS))
    second += _PARTIAL_SUM * splits * _sum_bytes(problem)
    return (kernel**3 + dram**3) ** (1 / 3) + (second if splits > 1 else 0)

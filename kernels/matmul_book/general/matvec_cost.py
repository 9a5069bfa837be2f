"""Picks the teams and splits for a vector times a matrix, by a small cost model.

Its rates, in nanoseconds, were fitted to timings on an H100 and an H200.
"""

import math

from matmul_book.general import matvec, portable_cost
from matmul_book.general.matvec import Pick
from matmul_book.general.problem import Problem
from matmul_book.general.split_k import WORKSPACE_BYTES, fewest_splits, splits_at_most
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.hardware import LINE_BYTES, WARP, Architecture

_LAUNCH = 970.0
# A block's delays, which other blocks can hide.
_TURN = 135.0
_EACH_LOAD = 14.5
_SHARED_SUM = 55.8  # each of a thread's sums, if a team has several warps
# A warp's work, on one multiprocessor.
_WARP = 8.34
_SHUFFLE = 0.0968
_LOAD = 0.332
_LINE = 0.233  # each cache line that a load touches
# Memory.
_DRAM = 0.000191  # a byte
_SCATTERED = 10.4  # as many bytes more for each run of them that a block reads

_BY_ROWS = 1.33  # the time of products that are taken row by row, over what the model predicts
_LARGE = 2**21  # elements
_MANY, _TINY = 256, 2**12  # products, and the multiply-adds in one


def choose(problem: Problem, arch: Architecture, multiprocessors: int) -> Pick | None:
    """None if tiles are quicker. They read a large matrix better if its aligned lines cross K."""
    is_vector = 1 in problem.shape[:2]
    are_tiny = problem.count >= _MANY and math.prod(problem.shape) <= _TINY
    if not ((is_vector or are_tiny) and matvec.takes(problem)):
        return None
    _, n, k = (row := matvec.with_one_row(problem)).shape
    is_large = not row.is_full_width and n >= 64 and n * k >= _LARGE
    if is_vector and is_large and matvec.settings(row)[0].cols > 1:
        return None
    time, pick = Model(row, multiprocessors).best()
    if is_vector or _BY_ROWS * time < portable_cost.Model(problem, arch, multiprocessors).best()[0]:
        return pick
    return None


class Model:
    """The times of one problem, with one row, on one card."""

    def __init__(self, problem: Problem, multiprocessors: int) -> None:
        self.problem, self.multiprocessors = problem, multiprocessors
        self.along_k, (_, self.n, self.k) = matvec.runs_along_k(problem), problem.shape
        self.count, self.itemsize = problem.count, problem.a.dtype.itemsize
        self.line_bytes = (self.k if self.along_k else self.n) * self.itemsize
        self.sum_bytes = self.count * self.n * problem.sums_dtype.itemsize  # of one split

    def candidates(self) -> list[Pick]:
        """Each size of team, with K whole or split to give each multiprocessor up to 4 blocks."""
        problem, room, picks = self.problem, WORKSPACE_BYTES // self.sum_bytes, []
        for cfg in matvec.settings(problem):
            for members in (2**i for i in range(cfg.threads.bit_length())):
                blocks, turns = self._blocks_and_turns(Pick(cfg, members, 1))
                longest = members * problem.longest_sum
                least = fewest_splits(self.k, longest, problem.a.dtype, room)
                wanted = (min(turns, room, x * self.multiprocessors // blocks) for x in (0, 1, 4))
                picks += [Pick(cfg, members, int(max(least, splits_at_most(x)))) for x in wanted]
        return list(dict.fromkeys(picks))

    def _blocks_and_turns(self, pick: Pick) -> tuple[int, int]:
        cfg, members, splits = pick
        blocks = ceil_div(self.count * self.n // cfg.cols * members, cfg.threads) * splits
        return blocks, ceil_div(self.k, members * cfg.rows * cfg.depth * splits)

    def nanoseconds(self, pick: Pick) -> float:
        """The busiest multiprocessor's work and its delays; and DRAM."""
        (cfg, members, splits), (blocks, turns) = pick, self._blocks_and_turns(pick)
        blocks, piece = ceil_div(blocks, self.multiprocessors), cfg.rows * cfg.cols * self.itemsize
        side_by_side = members if self.along_k else cfg.threads // members
        lanes, length = min(side_by_side, WARP), self.line_bytes
        run = min(length, side_by_side * piece * (cfg.depth if self.along_k else 1))
        lines = WARP / lanes * min(length / LINE_BYTES, max(1, lanes * piece / LINE_BYTES))
        shuffles = math.log2(lanes if self.along_k else WARP / lanes) * cfg.cols
        warp = _WARP + _SHUFFLE * shuffles + turns * cfg.depth * (_LOAD + _LINE * lines)
        in_shared = members > (WARP if self.along_k else 1)
        alone = turns * (_TURN + _EACH_LOAD * cfg.depth * math.sqrt(cfg.rows * cfg.cols))
        alone += _SHARED_SUM * cfg.cols * in_shared
        resident = (512 if cfg.depth * max(piece, 8) > 64 else 1024) // cfg.threads
        dram = _DRAM * self.count * self.n * self.k * self.itemsize
        dram *= 1 + _SCATTERED / run * (max(run, LINE_BYTES) < length)
        work, delays = blocks * cfg.threads / WARP * warp, ceil_div(blocks, resident) * alone
        return _LAUNCH + work + delays + dram + portable_cost.second_sum(splits, self.sum_bytes)

    def best(self) -> tuple[float, Pick]:
        return min(((self.nanoseconds(x), x) for x in self.candidates()), key=lambda x: x[0])

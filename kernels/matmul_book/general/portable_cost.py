"""Picks the portable kernel's tiles and its number of splits, by a small cost model.

Its rates, in nanoseconds, were fitted to timings on an H100 and an H200. Those for c and for
float64's activations and lone copies rest on only a few. For `_STREAMING`, both ran as sm_80,
and the H100's times with sliced-K are estimates: those without it, less 3% to 7%.
"""

import math
from typing import NamedTuple

from matmul_book.general import portable, portable_tilings
from matmul_book.general.activations import takes_time
from matmul_book.general.portable import Pick
from matmul_book.general.portable_tilings import (
    PlainTiling,
    StreamingTiling,
    TypedTiling,
    WideningTiling,
)
from matmul_book.general.problem import Problem, line_lengths
from matmul_book.general.split_k import MOST_SPLITS, WORKSPACE_BYTES, fewest_splits, splits_at_most
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.batches import without_repeats
from matmul_book.layouts.dtypes import FLOAT64
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.strides import Strided, nearest_order
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.parts.warp_epilogues import MOST_IN_A_PATCH

# A block's work, on one multiprocessor.
_PLAIN_MULTIPLY = 0.00289  # a multiply-add without the tensor cores
_DOUBLE_MULTIPLY = 0.00279  # one of float64 with them
_BESIDE_DOUBLES = 1.45  # the share of its usual time that the rest of such a step takes
_WIDENED_MULTIPLY = 0.00237  # one of float32 that has become float64
_TENSOR_MULTIPLY = 0.000111  # any other, for each byte of an element
_PLAIN_READ = 0.0333  # a number that a warp reads for `fma`
_READ = 0.000156  # a byte that it reads for `mma.sync`
_WIDEN = 0.000397  # more, for a float32 that becomes a float64
_WORD_READ = 0.005  # more, for a 32-bit number that `ldmatrix` cannot read
_CHUNK = 0.0761  # to copy one
_PIECE = 0.0465  # to copy a smaller piece
_WARP_STEP = 2.86  # a warp's barrier and addresses
_AHEAD = 0.442  # steps' worth of filling the ring and draining it
_TILE = 0.0498  # an element of the tile, in the epilogue
_STORE = 0.00385  # a byte of the result
_UNALIGNED_STORE = 0.00678  # more for an element, if rows are not whole chunks
_UNALIGNED_ROW = 1.88  # and for each warp's share of such a row
_DOUBLE_ACTIVATION = 0.35  # an element of the tile, for an activation in float64
# Its delays, which other blocks can hide.
_STEP = 9.01
_REGISTER_STEP = 115.0  # more, if the next step waits in registers
_FROM_DRAM = 845.0  # the slowest load of a step of float64, shared among the steps on their way
_DOUBLE_ACTIVATION_DELAY = 70.0  # each of a thread's
_C_DELAY = 40.0  # each of a thread's elements of c, if it cannot ask for all of them at once
_START = 39.4
# Memory.
_CROOKED = 2.88  # the share more, for lines that start anywhere
_LONE_DOUBLE = 9000.0  # a float64 copied alone, over the bytes of L1, in which it waits
_CROWD = 26.0  # each block that reads the same tile, if its lines were one byte long
# Launches.
_BLOCK = 161.0  # the least from one block's start to the next's, on one multiprocessor
_LAUNCH = 1100.0
_SECOND_SUM = 1330.0  # one that adds up partial sums
_EACH_SPLIT = 40.5
_PARTIAL_SUM = 0.000441  # a byte of them
_COPY = 1410.0  # one that repacks an array
_COPY_BYTE = 0.000588
_COPY_LINE = 0.18

_BLOCKS_EACH = *range(9), 12, 16  # that splits are to give each multiprocessor
_LEAST_L1, _L1_STEP = 28 * 1024, 32 * 1024
_MOST_BLOCKS = 32  # on a multiprocessor
_THIN, _LONG = 64, 2**20  # the most lines in a thin operand, and the fewest bytes in a long one


class _Rates(NamedTuple):
    """Those that weigh work, delays and memory against one another."""

    work: float = 1.0  # the share of the times above that a block's work takes
    full_warps: float = 3.49  # with fewer than this, a block cannot keep a multiprocessor busy
    in_flight: float = 158.0  # for a load, shared among the steps that are on their way
    load: float = 0.00171  # a byte, into a multiprocessor
    dram: float = 0.000228  # a byte
    sharpness: float = 1.53  # how nearly the slowest of these alone sets the pace
    gap: float = 0.0  # more, before the launch that adds up partial sums


# A thin operand times a long one, where launches do not overlap: it mostly waits for DRAM.
_STREAMING = _Rates(1.54, 0.36, 685.0, 0.00775, 0.000373, 2.69, 860.0)


class _Arrays(NamedTuple):
    """How the kernel finds them. By default, as after a repack."""

    pieces: tuple[int, ...] = CHUNK, CHUNK
    orders: str = "CF"
    writes_chunks: bool = True
    by_l1: tuple[bool, ...] = False, False

    @classmethod
    def of(cls, problem: Problem, pieces: tuple[int, ...], thin: str) -> "_Arrays":
        by_l1 = portable.needs_l1(problem, thin)
        return cls(pieces, portable.orders(problem), portable.writes_chunks(problem), by_l1)


class Model:
    """The times of one problem on one card: with its arrays as they lie, or once `repacked`."""

    def __init__(
        self, problem: Problem, arch: Architecture, multiprocessors: int, repacked: bool = False
    ) -> None:
        self.problem, self.multiprocessors = problem, multiprocessors
        self.shared_bytes = (arch.assembled_for or arch).shared_bytes  # a stand-in has all its own
        self.tilings = portable_tilings.tilings(problem.a.dtype, problem.tf32, arch)
        self.thin = thin_operand(problem, self.tilings, problem.shape[0])
        pieces = portable.pieces(problem)
        self.arrays = _Arrays() if repacked else _Arrays.of(problem, pieces, self.thin)
        sums = problem.count * math.prod(problem.out.shape[-2:])
        self.sum_bytes = sums * problem.sums_dtype.itemsize  # of one split
        dtype = problem.epilogue_dtype
        self.activates_doubles = dtype == FLOAT64 and takes_time(problem.activation, dtype)
        is_long = max(problem.shape[:2]) * problem.shape[2] * problem.a.dtype.itemsize >= _LONG
        streams = self.thin and is_long and min(pieces) == CHUNK
        self.rates = _STREAMING if streams else _Rates()

    def candidates(self) -> list[Pick]:
        """Each tiling, with K whole or split to give each multiprocessor some blocks."""
        problem, (m, n, k), dtype = self.problem, self.problem.shape, self.problem.a.dtype
        # These types are slow enough to pay for partial sums in proportion to their operands.
        allowed = max(WORKSPACE_BYTES, (m + n) * k if problem.is_full_width else 0)
        room, picks = allowed // self.sum_bytes, []
        fewest = fewest_splits(k, problem.longest_sum, dtype, room)
        for cfg in self.tilings:
            tiles, most = problem.count * math.prod(cfg.tiles(problem.shape)), cfg.steps(k) // 2
            wanted = (min(most, room, x * self.multiprocessors // tiles) for x in _BLOCKS_EACH)
            least = 1 if isinstance(cfg, WideningTiling) else fewest  # float64 sums do not drift
            if cfg.suits(self.arrays.pieces) and cfg.is_for(m, n, k):
                picks += [Pick(cfg, int(max(least, splits_at_most(x))), self.thin) for x in wanted]
        return list(filter(self._is_apt, dict.fromkeys(picks)))

    def _is_apt(self, pick: Pick) -> bool:
        """A long ring leaves room for few blocks, and a second wave of them would starve DRAM."""
        if not isinstance(pick.cfg, StreamingTiling):
            return True
        return self.rates is _STREAMING and self._blocks(pick) <= self.resident(pick.cfg)

    def _blocks(self, pick: Pick) -> int:
        """On the busiest multiprocessor."""
        tiles = self.problem.count * math.prod(pick.cfg.tiles(self.problem.shape))
        return ceil_div(tiles * pick.splits, self.multiprocessors)

    def nanoseconds(self, pick: Pick) -> float:
        """The busiest multiprocessor's work, its delays and its loads; and DRAM."""
        (cfg, splits, _), (m, n, k), count = pick, self.problem.shape, self.problem.count
        blocks, rates = self._blocks(pick), self.rates
        steps, rows, cols = ceil_div(cfg.steps(k), splits), min(m, cfg.tile_m), min(n, cfg.tile_n)
        stored = self.problem.sums_dtype if splits > 1 else self.problem.out.dtype
        store = _STORE * stored.itemsize
        if splits == 1 and not self.arrays.writes_chunks:
            store += _UNALIGNED_STORE + _UNALIGNED_ROW / cfg.warp_n
        work = (steps + _AHEAD) * self._step(cfg)
        work = rates.work * (work + store * rows * cols + _TILE * cfg.tile_m * cfg.tile_n)

        delay = _STEP + rates.in_flight / cfg.ahead + _REGISTER_STEP * (2 in self.arrays.pieces)
        alone = _START + steps * delay + work * rates.full_warps / cfg.warps.warps
        if splits == 1 and self.activates_doubles:
            work += _DOUBLE_ACTIVATION * cfg.tile_m * cfg.tile_n
            alone += _DOUBLE_ACTIVATION_DELAY * cfg.warps.registers
        if splits == 1 and self.problem.c is not None and cfg.warps.registers > MOST_IN_A_PATCH:
            alone += _C_DELAY * cfg.warps.registers
        waves = ceil_div(blocks, self.resident(cfg))
        loads = rates.load * blocks * steps * (rows + cols) * cfg.tile_k * cfg.itemsize
        loads *= 1 + _CROOKED * (min(self.arrays.pieces) < CHUNK)
        lines = rows * (self.arrays.pieces[0] == 8) + cols * (self.arrays.pieces[1] == 8)
        loads += _LONE_DOUBLE * blocks * steps * lines * cfg.tile_k / self._l1_bytes(cfg)
        dram = rates.dram * count * ((m + n) * k + m * n) * cfg.itemsize
        times = blocks * work, waves * alone, loads, dram, self._crowding(cfg)
        kernel: float = sum(x**rates.sharpness for x in times) ** (1 / rates.sharpness)
        if cfg.itemsize == 8:  # the last k-block is held back, so no work hides a late step
            kernel = max(kernel, waves * (steps / cfg.ahead - 1) * _FROM_DRAM)
        after = second_sum(splits, self.sum_bytes) + rates.gap * (splits > 1)
        return _LAUNCH + max(kernel, blocks * _BLOCK) + after

    def _crowding(self, cfg: TypedTiling) -> float:
        """Blocks queue for an operand that they all read past L1, most if its lines are short."""
        lengths = line_lengths(self.problem.shape, self.arrays.orders)
        readers = cfg.tiles(self.problem.shape)[::-1]
        each = zip(readers, lengths, self.arrays.pieces, self.arrays.by_l1, strict=True)
        return sum(
            _CROWD * count / math.sqrt(length * cfg.itemsize)
            for count, length, piece, by_l1 in each
            if piece == CHUNK and not (cfg.is_shallow or by_l1)
        )

    def _step(self, cfg: TypedTiling) -> float:
        multiply = _WIDENED_MULTIPLY if _is_double(cfg) else _TENSOR_MULTIPLY * cfg.itemsize
        read = _READ * cfg.itemsize + _WIDEN * isinstance(cfg, WideningTiling)
        time = _WARP_STEP * cfg.warps.warps
        if isinstance(cfg, PlainTiling):
            multiply, read = _PLAIN_MULTIPLY, _PLAIN_READ
        sides = (cfg.tile_m, cfg.summing.warp_n, "F"), (cfg.tile_n, cfg.summing.warp_m, "C")
        for (side, reuse, across_k), piece, order in zip(sides, *self.arrays[:2], strict=True):
            by_words = cfg.itemsize == 4 and order == across_k and not isinstance(cfg, PlainTiling)
            time += math.prod(cfg.tile_shape) / reuse * (read + _WORD_READ * by_words)
            time += (
                side * cfg.tile_k * cfg.itemsize / piece * (_CHUNK if piece == CHUNK else _PIECE)
            )
        if cfg.itemsize == 8 and not isinstance(cfg, PlainTiling):  # the rest hides behind these
            return math.hypot(_BESIDE_DOUBLES * time, _DOUBLE_MULTIPLY * math.prod(cfg.tile_shape))
        return time + multiply * math.prod(cfg.tile_shape)

    def _l1_bytes(self, cfg: TypedTiling) -> int:
        """L1 has what shared memory leaves. That is set aside, in steps, for all that could fit."""
        spare = self.shared_bytes + 1024 - self.resident(cfg) * _shared_bytes(cfg)
        return _LEAST_L1 + max(0, spare) // _L1_STEP * _L1_STEP

    def resident(self, cfg: TypedTiling) -> int:
        """How many blocks fit a multiprocessor, by a guess at their registers."""
        sides = zip(cfg.tile_shape, self.arrays.pieces, strict=False)
        waiting = sum(side for side, piece in sides if piece == 2) * cfg.tile_k // cfg.threads
        sums = cfg.summing.registers * (1 + _is_double(cfg))
        fuses_doubles = cfg.itemsize == 8 and (self.activates_doubles or self.problem.c is not None)
        each = 3 if isinstance(cfg, PlainTiling) else 2.5 if fuses_doubles else 2
        others = 40 if cfg.itemsize == 8 else 32
        registers = min(255, int(others + 2 * waiting + each * sums))
        by_registers = 2**16 // (registers * cfg.threads)
        by_memory = self.shared_bytes // _shared_bytes(cfg)
        return max(1, min(by_registers, by_memory, _MOST_BLOCKS))

    def best(self) -> tuple[float, Pick]:
        return min(((self.nanoseconds(x), x) for x in self.candidates()), key=lambda x: x[0])


def thin_operand(problem: Problem, tilings: tuple[TypedTiling, ...], m: int) -> str:
    """`Pick.thin`, with M of `m`. There is none unless `tilings` has some that stream."""
    n = problem.shape[1]
    can_stream = problem.count == 1 and any(isinstance(x, StreamingTiling) for x in tilings)
    return "ab"[n < m] if can_stream and min(m, n) <= _THIN else ""


def second_sum(splits: int, sum_bytes: int) -> float:
    """The time to add up splits of `sum_bytes` each. Many are first added 16 at a time."""
    launches, in_a_row = (2, 16 + splits / 16) if splits > MOST_SPLITS else (1, splits)
    time = launches * _SECOND_SUM + in_a_row * _EACH_SPLIT + splits * _PARTIAL_SUM * sum_bytes
    return time * (splits > 1)


def _shared_bytes(cfg: TypedTiling) -> int:
    return cfg.stages * cfg.step_bytes + 1024  # the last are the system's


def _is_double(cfg: TypedTiling) -> bool:
    return cfg.itemsize == 8 or isinstance(cfg, WideningTiling)


def choose(problem: Problem, arch: Architecture, multiprocessors: int) -> Pick:
    return Model(problem, arch, multiprocessors).best()[1]


def repack(array: Strided) -> float:
    """The time to copy an array to one with aligned lines."""
    size = math.prod(without_repeats(array).shape)
    lines = size / array.shape[-1 if nearest_order(array) == "C" else -2]
    return _COPY + _COPY_LINE * lines + _COPY_BYTE * size * array.dtype.itemsize

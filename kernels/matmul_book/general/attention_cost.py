"""Picks attention's kernel, and A2's tiles or the decoding kernel's splits, by a small cost model.

Its rates, in nanoseconds, were fitted to timings on an H200.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from matmul_book.general import decoding
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.parts import AttentionTiling, mask_for


class _Steps(NamedTuple):
    """A step's time at one depth of tile."""

    a2: float  # with two consumers
    alone: float  # the decoding kernel's, with a multiprocessor to itself
    shared: float  # the same, for each block of a multiprocessor that they keep busy
    resident: int  # how many of those blocks fit


_STEPS = {
    32: _Steps(1120, 503, 210, 4),
    64: _Steps(1260, 558, 255, 3),
    96: _Steps(1360, 614, 345, 2),
    128: _Steps(1400, 670, 439, 2),
}
_DRAM = 0.000266  # a byte of keys or values
_SHARPNESS = 4  # how nearly the slower of DRAM and the steps alone sets the pace
# A2.
_A2_LAUNCH = 2610.0
_THIRD_CONSUMER = 1.19  # a step's time with it, over that without
# The decoding kernel.
_LAUNCH = 1710.0
_ENDS = 2.28  # steps' worth of starting a block and storing its result
_FEW_ROWS = 0.685  # the share of a step's time, if each thread has just one row
_TURN = 1080.0  # of the loop that combines the splits
_PARTIAL_RESULT = 0.000219  # a byte of them

_MOST_SPLITS, _MOST_BLOCKS_EACH = 128, 6  # the second is for each multiprocessor


class Pick(NamedTuple):
    """A2 with this `tile_m`; or, if that is None, the decoding kernel with so many `splits`."""

    tile_m: int | None
    splits: int = 1


@dataclass(frozen=True)
class Model:
    """The times of one call on one card."""

    groups: int  # heads of keys, in the whole batch
    heads: int  # of queries, in each group
    queries: int
    keys: int  # that any query sees
    depth: int
    causal: bool | str
    multiprocessors: int

    @classmethod
    def of(cls, q: tuple[int, ...], keys: int, causal: bool | str, multiprocessors: int) -> "Model":
        """`q` is the queries' shape: (..., groups, heads in a group, queries, depth)."""
        *batch, heads, queries, depth = q
        seen = mask_for(causal, queries, keys).keys
        return cls(math.prod(batch), heads, queries, seen, depth, causal, multiprocessors)

    def choose(self, stacking: float = 0) -> Pick:
        """`stacking` is the time of the copies that only the decoding kernel would need."""
        tallest = AttentionTiling().fitted(self.depth)
        times = {Pick(x): self._a2(tallest, x) for x in range(tallest.tile_m, WGMMA_M, -WGMMA_M)}
        splits, time = self._decoding(_STEPS[tallest.depth])
        times[Pick(None, splits)] = stacking + time
        return min(times, key=times.__getitem__)

    def _a2(self, cfg: AttentionTiling, tile_m: int) -> float:
        """A third consumer makes a row quicker, but its taller tile wastes more rows."""
        ends: Any = np.arange(tile_m, self.queries + tile_m, tile_m)
        offset = {False: self.keys, True: 0, "lower_right": self.keys - self.queries}[self.causal]
        steps = (np.clip(ends + offset, 1, self.keys) - 1) // cfg.tile_n + 2  # one is for the ends
        tiles = self.groups * self.heads * len(ends)
        at_a_time = 2 if self.causal and len(ends) > 1 else 1
        most = at_a_time * ceil_div(tiles, at_a_time * self.multiprocessors)
        busiest = steps.max() if tiles <= self.multiprocessors else most * steps.mean()
        step = _STEPS[cfg.depth].a2 * (_THIRD_CONSUMER if tile_m > 2 * WGMMA_M else 1.0)
        return _A2_LAUNCH + float(self._with_dram(busiest * step))

    def _decoding(self, rates: _Steps) -> tuple[int, float]:
        """The best number of splits, and its time. It multiplies masked tiles like any others."""
        rows = self.heads * self.queries
        tiles = self.groups * ceil_div(rows, WGMMA_M)
        room = _MOST_BLOCKS_EACH * self.multiprocessors // tiles
        splits = 1 + np.arange(max(1, min(_MOST_SPLITS, room, self.keys // decoding.TILE_N)))
        steps = np.ceil(self.keys / decoding.TILE_N / splits) + _ENDS
        steps *= _FEW_ROWS if rows <= decoding.FEW_ROWS else 1
        waves, others = np.divmod(
            np.ceil(splits * (tiles / self.multiprocessors)) - 1, rates.resident
        )
        full, last = (np.hypot(rates.alone, rates.shared * x) for x in (rates.resident, others + 1))
        partial_bytes = 4.0 * self.groups * rows * self.depth * splits
        combine = _TURN * np.ceil(splits / decoding.AT_ONCE) + _PARTIAL_RESULT * partial_bytes
        times = _LAUNCH + self._with_dram(steps * (waves * full + last)) + combine * (splits > 1)
        best = times.round().argmin()  # rounded, so that no machine's last bits decide
        return int(splits[best]), float(times[best])

    def _with_dram(self, time: Any) -> Any:
        dram = _DRAM * 4 * self.groups * self.keys * self.depth
        return (time**_SHARPNESS + dram**_SHARPNESS) ** (1 / _SHARPNESS)

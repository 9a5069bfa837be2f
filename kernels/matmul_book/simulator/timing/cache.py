"""L2: how much of what the blocks load has to come from DRAM, and how many loads wait for it.

A panel that was read before is still there unless too many other bytes have been used since. The
blocks of a wave start together, and so read a panel together. Wave after wave they drift apart,
until they are as far apart in time as in their numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matmul_book.simulator.timing.cards import Rates

_USUAL_PANEL = 2**19  # bytes. Blocks with shorter ones fall out of step in fewer waves


class Panel(NamedTuple):
    """All that one load in a block's loop reads, known by where it starts."""

    block: int
    round: int  # which of the block's loops, or tiles
    start: int
    nbytes: float
    array: int = 0


class Reads(NamedTuple):
    """The panels in their order, each compared with the last read of the same one."""

    waves: float
    wave: int
    arrays: Any
    nbytes: Any
    earlier: Any  # which that last read was
    gaps: Any  # how many blocks ago
    new: Any  # the share of the panel that no block has read
    between: Any  # the bytes that have been used since, each counted once
    together: Any  # the same, if the blocks of each wave keep in step


class Misses(NamedTuple):
    """Shares of the bytes that are loaded from one array."""

    missed: float = 1  # that come from DRAM
    cold: float = 1  # that are slow to come, if only because another block is just fetching them
    merged: float = 0  # that a block close by asks for too, so that L2 serves both at once


def reads_of(panels: Sequence[Panel], blocks: int, wave: int, written: float) -> Reads:
    """`wave` blocks run at once, and for each byte that they load they write `written`."""
    one_wave, wave = blocks <= wave, min(wave, blocks)
    panels = sorted(panels, key=lambda x: x.round) if one_wave else panels
    orders = [x.round * blocks + x.block if one_wave else x.block for x in panels]
    wave_starts = np.searchsorted(orders, np.subtract(orders, wave), "right")
    used, latest, rows = np.zeros(len(panels)), dict[int, tuple[int, float]](), []
    for i, (block, _, start, nbytes, array) in enumerate(panels):
        last, known = latest.get(start, (i, 0))
        gap = orders[i] - orders[last] if last < i else np.inf
        between = together = used[last:i].sum()
        if last < i and panels[last].block == block and not one_wave:
            between = together = nbytes * wave  # meanwhile the whole wave has read as much
        elif gap < wave:
            same_wave = orders[i] // wave == orders[last] // wave
            together = 0 if same_wave else used[wave_starts[i] : i].sum()
        used[last], used[i] = panels[last].nbytes * written, nbytes * (1 + written)
        latest[start] = i, max(known, nbytes)
        new = max(0, 1 - known / (nbytes or 1))
        rows.append((array, nbytes, last, gap, new, between, together))
    return Reads(blocks / wave, wave, *np.reshape(rows, (-1, 7)).T)


def _gone(between: Any, capacity: float, edge: float) -> Any:
    return 1 - 1 / (1 + (between / capacity) ** edge)


def misses(reads: Reads, rates: Rates, seen: float = 1) -> dict[int, Misses]:
    """By array. The reads may be only a share `seen`. Their later half stands for the rest."""
    waves, wave, arrays, nbytes, earlier, gaps, new, between, together = reads
    if not nbytes.any():
        return {}
    close, drift = gaps < wave, min(1, waves / rates.waves_to_drift)
    others = close & ((gaps > 0) | (waves == 1))
    in_step = np.where(others, together * rates.wave_crowding, together)
    between = drift * between + (1 - drift) * in_step
    missed = new + (1 - new) * _gone(between, rates.l2_capacity, rates.l2_edge)

    # A block that fetches a panel is slow, so those close behind catch up, and wait with it.
    cold = np.maximum(new, _gone(between, rates.near_capacity, rates.near_edge)).tolist()
    apart = 1 - 1 / (1 + (waves - 1) / rates.waves_in_step * _USUAL_PANEL / (nbytes + 1))
    spared = (gaps / wave * (rates.first_apart + apart) / rates.catching_up).tolist()
    for i in np.flatnonzero(close).tolist():
        cold[i] = max(cold[i], cold[int(earlier[i])] - spared[i])

    merging = rates.merging if waves == 1 else rates.later_merging
    merged = others * merging / (1 + np.maximum(1, gaps) / rates.merging_distance)
    later = np.cumsum(nbytes) > nbytes.sum() / 2
    weights = nbytes * (seen / nbytes.sum() + later * (1 - seen) / nbytes[later].sum())
    shares = np.array([missed, cold, merged])
    each = {int(x): weights * (arrays == x) for x in np.unique(arrays[weights > 0])}
    return {i: Misses(*(shares @ x / x.sum()).tolist()) for i, x in each.items()}

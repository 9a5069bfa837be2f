"""L2: how much of what the blocks load has to come from DRAM.

A panel that was read before is still there unless too much has come in since. Blocks that start
together read it together. Wave after wave they drift apart, until they are as far apart in time as
in their numbers.
"""

from collections.abc import Sequence
from typing import NamedTuple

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


class Misses(NamedTuple):
    """Shares of the bytes that are loaded from one array."""

    missed: float = 1
    cold: float = 1  # those too that another block is just then fetching: both wait for DRAM
    merged: float = 0  # that a block close by asks for too, so that L2 serves both at once


def misses(
    panels: Sequence[Panel], blocks: int, wave: int, written: float, rates: Rates, seen: float = 1
) -> dict[int, Misses]:
    """By array. `wave` blocks run at once, and for each byte that they load they write `written`.

    The panels may be only the first, a share `seen`. Then their later half stands for the rest.
    """
    one_wave, drift = blocks <= wave, min(1, blocks / wave / rates.waves_to_drift)
    latest: dict[int, tuple[int, float, float, int, int]] = {}
    filled, history, later_waves = 0.0, [], max(0, blocks / wave - 1)
    in_order = sorted(panels, key=lambda x: x.round) if one_wave else panels
    for block, turn, start, nbytes, array in in_order:
        order = turn * blocks + block if one_wave else block
        miss, merged, fetched, known = 1.0, 0.0, order, 0.0
        if start in latest:
            then, filled_then, known, fetched, reader = latest[start]
            between = filled - filled_then
            if reader == block and not one_wave:  # meanwhile the whole wave has read as much
                between = nbytes * wave
            elif order - then < min(wave, blocks):
                between *= drift
                merged = rates.merging / (1 + max(1, order - then) / rates.merging_distance)
            miss = 1 - 1 / (1 + (between / rates.l2_capacity) ** rates.l2_edge)
            miss += (1 - miss) * max(0, 1 - known / (nbytes or 1))
            fetched = order if miss > 0.5 else fetched
        in_step = 1 / (1 + later_waves / rates.waves_in_step * (_USUAL_PANEL / (nbytes + 1)) ** 1.5)
        filled += nbytes * (miss + written)
        latest[start] = order, filled, max(known, nbytes), fetched, block
        history.append((array, nbytes, miss, max(miss, (order - fetched < wave) * in_step), merged))
    if not any(x.nbytes for x in panels):
        return {}
    arrays, weights, *shares = np.array(history).T
    later = np.cumsum(weights) > weights.sum() / 2
    weights *= seen / weights.sum() + later * (1 - seen) / weights[later].sum()
    each = {int(x): weights * (arrays == x) for x in {*arrays[weights > 0]}}
    return {i: Misses(*(np.array(shares) @ x / x.sum()).tolist()) for i, x in each.items()}

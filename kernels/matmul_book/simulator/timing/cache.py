"""L2: how much of what the blocks load has to come from DRAM.

A panel that was read before is still there unless too much has come in since. Blocks that start
together read it together. Wave after wave they drift apart, until they are as far apart in time as
in their numbers.
"""

from collections.abc import Sequence
from typing import NamedTuple

from matmul_book.simulator.timing.cards import Rates


class Panel(NamedTuple):
    """All that one load in a block's loop reads, known by where it starts."""

    block: int
    round: int  # which of the block's loops, or tiles
    start: int
    nbytes: float
    array: int = 0


class Misses(NamedTuple):
    """Shares of the bytes that are loaded."""

    missed: float
    cold: float  # those too that another block is just then fetching, so that both wait for DRAM


def misses(panels: Sequence[Panel], blocks: int, wave: int, written: float, rates: Rates) -> Misses:
    """`wave` blocks run at once, and for each byte that they load they write `written`.

    The panels may be those of the first blocks alone. Then the later half stands for the rest.
    """
    one_wave = blocks <= wave
    drift = min(1, blocks / wave / rates.drift)
    latest: dict[int, tuple[int, float, float, int, int]] = {}
    filled, history = 0.0, []
    for block, turn, start, nbytes, _ in (
        sorted(panels, key=lambda x: x.round) if one_wave else panels
    ):
        order = turn * blocks + block if one_wave else block
        miss, fetched, known = 1.0, order, 0.0
        if start in latest:
            then, filled_then, known, fetched, reader = latest[start]
            between = (filled - filled_then) * (drift if order - then < min(wave, blocks) else 1)
            if reader == block and not one_wave:  # meanwhile the whole wave has read as much
                between = nbytes * wave
            miss = 1 - 1 / (1 + (between / rates.l2_capacity) ** 2.5)
            miss += (1 - miss) * max(0, 1 - known / (nbytes or 1))
            fetched = order if miss > 0.5 else fetched
        filled += nbytes * (miss + written)
        latest[start] = order, filled, max(known, nbytes), fetched, block
        history.append((nbytes, nbytes * miss, nbytes * max(miss, order - fetched < wave)))
    if not (total := sum(x[0] for x in history)):
        return Misses(1, 1)
    seen, later = (panels[-1].block + 1) / blocks, history[len(history) // 2 :]
    rest = (1 - seen) / (sum(x[0] for x in later) or 1)
    return Misses(
        *(
            seen * sum(x[i] for x in history) / total + rest * sum(x[i] for x in later)
            for i in (1, 2)
        )
    )

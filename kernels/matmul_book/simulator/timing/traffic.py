"""What a whole launch does: its operations, and the bytes that it moves to and from DRAM."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from matmul_book.layouts.hardware import SECTOR_BYTES, WARP, WARPGROUP
from matmul_book.simulator.timing.cache import Misses, misses
from matmul_book.simulator.timing.cards import Rates
from matmul_book.simulator.timing.dry_run import DryRun, Sample, counted

_KEPT = 0.4  # of L2's capacity: an array so small stays there, in whatever order it is read


class Traffic(NamedTuple):
    flop: float  # the tensor cores', or if they are not used the threads'
    asked: float  # bytes, of L2
    read: float  # and of DRAM
    written: float
    misses: dict[int, Misses]  # by array


def traffic(run: DryRun, rates: Rates) -> Traffic:
    """Each block lies between the shortest and the longest, as its size does."""
    ends = [_totals(run, x) for x in (run.samples[0], run.samples[-1])]
    long = 1.0
    if len(run.samples) > 1:
        long = float(np.interp(run.sizes, [x.size for x in run.samples[::-1]], (0, 1)).mean())
    whole = {
        key: (long * ends[0][key] + (1 - long) * ends[1][key]) * run.blocks / run.cluster
        for key in ends[0] | ends[1]
    }
    loaded = {i: x for (what, i), x in whole.items() if what == "loaded"}
    written = sum(min(x, run.array_bytes[i]) for (what, i), x in whole.items() if what == "stored")
    asked, panels, seen = sum(loaded.values()), run.panels, 1.0
    if run.blocks > run.wave:
        each = defaultdict[int, float](float)
        for panel in panels:
            each[panel.block] += panel.nbytes
        own = sum(x for (what, _), x in ends[0].items() if what == "loaded") / run.cluster
        if (scale := own / (max(each.values(), default=0) or 1)) > 2:  # it has a `while` loop
            panels = [x._replace(nbytes=x.nbytes * scale) for x in panels]
        seen = min(1, sum(x.nbytes for x in panels) / (asked or 1))
    found = misses(panels, run.blocks, run.wave, written / (asked or 1), rates, seen)
    read = 0.0
    for i, nbytes in loaded.items():
        once = min(nbytes, size := run.array_bytes[i])
        most = once + (nbytes - once) * max(0, 1 - _KEPT * rates.l2_capacity / size)
        missed, cold, merged = found.get(i, Misses())
        kept = min(1, most / (nbytes * missed or 1))
        found[i] = Misses(missed * kept, cold * kept, merged)
        read += nbytes * missed * kept
    flop = whole.get(("tensor", 0)) or whole.get(("ordinary", 0), 0)
    return Traffic(flop, asked, read, written, found)


def _totals(run: DryRun, sample: Sample) -> dict[tuple[str, int], float]:
    """One cluster's operations, and the bytes of each array that it loads and stores."""
    found = defaultdict[tuple[str, int], float](float)
    for block in sample.blocks:
        for role, ops in zip(run.roles, block, strict=True):
            for op, times in counted(ops):
                match op:
                    case "load" | "store" as kind, place, lines, length, array, *_:
                        nbytes = role.use(op).threads * run.boxes.get(place, [lines * length])[0]
                        found["loaded" if kind == "load" else "stored", array] += times * nbytes
                    case "read", _, _, array, _:
                        found["loaded", array] += times * role.use(op).fresh
                    case "write" | "atomic", _, _, array, _:
                        found["stored", array] += times * role.use(op).sectors * SECTOR_BYTES
                    case "wgmma", _, _, _, flop:
                        found["tensor", 0] += times * flop * role.threads / WARPGROUP
                    case "mma", _, flop, _:
                        found["tensor", 0] += times * flop * role.use(op).requests
                    case "work", *_, flop:
                        found["ordinary", 0] += times * flop * min(role.threads, role.warps * WARP)
    return found

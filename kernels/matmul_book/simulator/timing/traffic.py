"""What a whole launch does: its operations, and the bytes that it moves to and from DRAM."""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np

from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.hardware import SECTOR_BYTES, WARP, WARPGROUP
from matmul_book.simulator.timing.cache import Misses, Panel, Reads, misses, reads_of
from matmul_book.simulator.timing.cards import Rates
from matmul_book.simulator.timing.dry_run import DryRun, Sample, counted
from matmul_book.simulator.timing.launch import APART

_ENOUGH_BLOCKS, _ENOUGH_WAVES = 1024, 3  # to show how often a panel is read again


class Demand(NamedTuple):
    """What a launch asks for, on any card."""

    flop: float
    loaded: dict[int, float]  # bytes, by array
    written: float
    reads: Reads
    seen: float  # the share of the loads that those stand for


class Traffic(NamedTuple):
    flop: float  # the tensor cores', or if they are not used the threads'
    asked: float  # bytes, of L2
    read: float  # and of DRAM
    written: float
    misses: dict[int, Misses]  # by array


def demand_of(run: DryRun) -> Demand:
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
    asked, panels = sum(loaded.values()) or 1, run.panels
    if run.blocks > run.wave and panels:
        each = defaultdict[int, float](float)
        for panel in panels:
            each[panel.block] += panel.nbytes
        own = sum(x for (what, _), x in ends[0].items() if what == "loaded") / run.cluster
        if (scale := own / (max(each.values()) or 1)) > 2:  # it has a `while` loop
            panels = [x._replace(nbytes=x.nbytes * scale) for x in panels]
        panels = _continued(panels, run)
    reads = reads_of(panels, run.blocks, run.wave, written / asked)
    flop = whole.get(("tensor", 0)) or whole.get(("ordinary", 0), 0)
    return Demand(flop, loaded, written, reads, min(1, reads.nbytes.sum() / asked))


def _continued(panels: list[Panel], run: DryRun) -> list[Panel]:
    """Later blocks are taken to do as the first do, further on in each array, round and round.

    They go on where the first left off, if those were still finding new panels. If not, they move
    just fast enough for the launch to cover the array.
    """
    seen = panels[-1].block + 1
    wanted = min(run.blocks, max(_ENOUGH_BLOCKS, _ENOUGH_WAVES * run.wave))
    if seen >= wanted:
        return panels
    found = []
    for array in dict.fromkeys(x.array for x in panels):
        own = [x for x in panels if x.array == array]
        numbers = {start: i for i, start in enumerate(dict.fromkeys(x.start for x in own))}
        count = max(len(numbers), round(run.array_bytes[array] / max(1, *(x.nbytes for x in own))))
        finding = len({x.start for x in own if 2 * x.block <= seen}) < len(numbers)
        step = numbers[own[-1].start] + 1 if finding else seen * count / run.blocks
        for i, (block, turn, start, nbytes, _) in product(range(ceil_div(wanted, seen)), own):
            number = (numbers[start] + int(i * step)) % count
            found.append(Panel(block + i * seen, turn, array * APART + number, nbytes, array))
    return sorted((x for x in found if x.block < run.blocks), key=lambda x: x[:2])


def traffic(run: DryRun, demand: Demand, rates: Rates) -> Traffic:
    """A small array stays in L2, in whatever order it is read."""
    found, read = misses(demand.reads, rates, demand.seen), 0.0
    for i, nbytes in demand.loaded.items():
        once = min(nbytes, size := run.array_bytes[i])
        most = once + (nbytes - once) * max(0, 1 - rates.kept * rates.near_capacity / size)
        missed, cold, merged = found.get(i, Misses())
        kept = min(1, most / (nbytes * missed or 1))
        found[i] = Misses(missed * kept, cold * kept, merged)
        read += nbytes * missed * kept
    return Traffic(demand.flop, sum(demand.loaded.values()), read, demand.written, found)


def _totals(run: DryRun, sample: Sample) -> dict[tuple[str, int], float]:
    """One cluster's operations, and the bytes of each array that it loads and stores."""
    found = defaultdict[tuple[str, int], float](float)
    for block in sample.blocks:
        for role, ops in zip(run.roles, block, strict=True):
            for op, times in counted(ops):
                match op:
                    case "load" | "store" as kind, place, lines, length, array, *_:
                        nbytes = role.use(op).threads * run.inside.get(place, lines * length)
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

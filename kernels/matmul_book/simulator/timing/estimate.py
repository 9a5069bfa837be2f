"""From one multiprocessor's replay to the time of a whole launch."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from matmul_book.layouts.hardware import WARP, WARPGROUP
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.source import Line
from matmul_book.simulator.timing import limits
from matmul_book.simulator.timing.cache import misses
from matmul_book.simulator.timing.cards import Rates, rates_of
from matmul_book.simulator.timing.dry_run import DryRun, counted, dry_run
from matmul_book.simulator.timing.programs import Program, Surroundings
from matmul_book.simulator.timing.replay import Replay, Stuck

USUAL_ERRORS = {"wgmma": 0.06, "coarse": 0.25}
_FOR_LARGE_CLUSTERS = 120  # multiprocessors: a cluster lies within one group of them
_MOST_DRAWN = 32  # loads or products on one track

Tracks = dict[str, list[tuple[str, int | str, float, float]]]


@dataclass(frozen=True, repr=False, kw_only=True)
class Estimate:
    """How long a launch would take, by a model. It says nothing of whether the result is right.

    Attributes:
        name: The kernel's.
        card: "H100" or "H200".
        microseconds: For the whole launch, with L2 cold, on normal random numbers.
        flop: The operations that it does, on padding too.
        tracks: What one block does when, as in a measured timeline.
        limit: What holds it back most: one of the keys of `shares`.
        sentence: That, in words.
        line: The kernel's line that the sentence is about, if any.
        shares: How the time divides between "tensor cores", "loads", "epilogue", "arithmetic",
            "barriers", "shared memory", "L2", "DRAM", "last wave" and "launch".
        family: "wgmma", or "coarse" for a kernel that has none.
        blocks: In the grid.
        resident: Blocks on one multiprocessor.
        waves: How many times the blocks fill the card.
        ghz: The clock, which falls as the card draws power.
        dram_read: Bytes.
        dram_bytes: Those, and the bytes written.
    """

    name: str
    card: str
    microseconds: float
    flop: float
    tracks: Tracks
    limit: str
    sentence: str
    line: Line | None
    shares: dict[str, float]
    family: str
    blocks: int
    resident: int
    waves: float
    ghz: float
    dram_read: float
    dram_bytes: float

    @property
    def tflops(self) -> float:
        return self.flop / self.microseconds / 1e6

    @property
    def usual_error(self) -> float:
        """Half of all estimates for such kernels are closer than this to the card's time."""
        return USUAL_ERRORS[self.family]

    def __repr__(self) -> str:
        time, rate = (f"{float(f'{x:.3g}'):,g}" for x in (self.microseconds, self.tflops))
        speed = f", {rate} TFLOP/s" if self.flop else ""
        error = f"usually within {self.usual_error:.0%}"
        return f"Estimated for an {self.card}: {time} µs{speed} ({error}). {self.sentence}"


def estimate_launches(launches: Sequence[Launch], card: str, registers: int | None) -> Estimate:
    """Several launches add up. The timeline and the sentence are then the longest one's."""
    rates, each, changed = rates_of(card), list[Estimate](), set[int]()
    for launch in launches:
        before = set(changed)
        try:
            each.append(predict(dry_run(launch, registers, changed), rates))
        except Stuck:  # the lane or the turn that it waits for may have been left out
            each.append(predict(dry_run(launch, registers, before, thorough=True), rates))
    longest = max(each, key=lambda x: x.microseconds)
    if len(each) == 1:
        return longest
    names = "microseconds", "flop", "dram_read", "dram_bytes"
    totals = {name: sum(getattr(x, name) for x in each) for name in names}
    shares: dict[str, float] = Counter()  # type: ignore[assignment]
    for one in each:
        for cause, share in one.shares.items():
            shares[cause] += share * one.microseconds / totals["microseconds"]
    share = longest.microseconds / totals["microseconds"]
    which = f"Launch {each.index(longest) + 1} of {len(each)} takes {share:.0%} of the time."
    return replace(longest, **totals, shares=dict(shares), sentence=f"{which} {longest.sentence}")


def predict(run: DryRun, rates: Rates) -> Estimate:
    usable = rates.multiprocessors if run.cluster <= 2 else _FOR_LARGE_CLUSTERS
    places, clusters = usable // run.cluster, run.blocks // run.cluster
    longest, sample = run.samples[0]
    # In blocks as long as the longest: the whole launch, and the busiest multiprocessor's share.
    sizes = [x / longest if longest else 1 for x in run.sizes]
    work = run.blocks * sum(sizes) / len(sizes)
    busy = min(usable, work / _busiest(sizes, clusters, places))

    loaded, stored = _traffic(run, work)
    asked, written = sum(loaded.values()), sum(stored.values())
    found = misses(
        _to_scale(run, asked, usable),
        run.blocks,
        usable * run.resident,
        written / (asked or 1),
        rates,
    )
    read = asked * found.missed
    if (whole := sum(min(x, run.array_bytes[i]) for i, x in loaded.items())) < rates.l2_capacity:
        read = min(read, whole)
    around = Surroundings(busy, rates.l2 / busy, found.cold)

    def played(blocks: list[list[list[tuple]]], around: Surroundings) -> tuple[Replay, float]:  # type: ignore[type-arg]
        """The first blocks' replay, and the cycles that each further block adds."""
        programs = [
            [Program(ops, role, run, around, rates) for ops, role in zip(x, run.roles, strict=True)]
            for x in blocks
        ]
        replay = Replay(run, programs, few, around, rates)
        if few == 1 or few <= run.resident:
            return replay, replay.cycles / few
        fewer = Replay(run, programs, few - run.resident, around, rates)
        return replay, (replay.cycles - fewer.cycles) / run.resident

    count = math.ceil(_busiest(sizes, clusters, places) - 0.1)
    few = 1 if run.resident == 1 else min(count, 2 * run.resident + count % run.resident)
    replay, each = played(sample, around)
    if len(run.samples) > 1:  # a short block too has to start and end
        shortest, short = run.samples[1][0], played(run.samples[1][1], around)[1]
        sizes = np.interp(run.sizes, (shortest, longest), (min(1, short / each), 1)).tolist()
    count = _busiest(sizes, clusters, places)
    cycles = replay.cycles + max(0, count - few) * each
    cycles = max(cycles, math.ceil(clusters / places) * rates.block_rate)

    demands = sum((x.demands for x in replay.programs[0]), Counter[tuple[str, int]]())
    totals = Counter[str]()
    for (unit, _), amount in demands.items():
        totals[unit] += amount
    in_use = totals["tensor"] * work / rates.multiprocessors / cycles
    ghz = rates.tensor_ghz if totals["tensor"] else rates.ghz
    dram = (read + written) / rates.dram / 1e3
    for _ in range(2):  # the slower it goes, the less power it draws
        on_chip = cycles / ghz / 1e3
        both = (on_chip**rates.sharpness + dram**rates.sharpness) ** (1 / rates.sharpness)
        if totals["tensor"]:
            power = rates.power * in_use**2 + rates.l2_power * asked / cycles / rates.l2
            ghz = rates.tensor_ghz * (1 - power * on_chip / both)
    launch = 0 if run.overlap else rates.launch
    microseconds = launch + both

    idle = 1 - run.blocks * sum(sizes) / len(sizes) / max(count, 1) / rates.multiprocessors
    causes = limits.causes(run, replay, demands, few)
    waves = run.blocks / (usable * run.resident)
    shares, limit, sentence, line = limits.verdict(
        run, causes, launch / microseconds, dram / both, on_chip / both, idle, waves, read + written
    )
    if limit == "DRAM" and asked:  # show the loads as slow as DRAM makes them
        slowed = (asked + written) / busy / (both * ghz * 1e3)
        replay, _ = played(sample, around._replace(l2=min(around.l2, slowed)))
    return Estimate(
        name=run.name,
        card=rates.name,
        microseconds=microseconds,
        flop=work * (totals["flop"] or totals["ordinary flop"]),
        tracks=_tracks(run, replay),
        limit=limit,
        sentence=sentence,
        line=line,
        shares=shares,
        family="wgmma" if replay.busy else "coarse",
        blocks=run.blocks,
        resident=run.resident,
        waves=waves,
        ghz=ghz,
        dram_read=read,
        dram_bytes=read + written,
    )


def _busiest(sizes: list[float], count: int, places: int) -> float:
    """Each block in turn goes to the place that is free first. `sizes` may be a sample."""
    if min(sizes) > 0.98 * max(sizes):
        return math.ceil(count / places)
    free = [0.0] * places
    for size in sizes:
        heapq.heapreplace(free, free[0] + size)
    return max(max(free) + sum(sizes) / places * (count / len(sizes) - 1), 1)


def _traffic(run: DryRun, work: float) -> tuple[Counter[int], Counter[int]]:
    """By array: the bytes that all the blocks ask L2 for, and those that DRAM must take."""
    loaded, stored = Counter[int](), Counter[int]()
    for block in run.samples[0][1]:
        for role, ops in zip(run.roles, block, strict=True):
            for op, times in counted(ops):
                blocks = times * work / run.cluster
                if op[0] in ("load", "store"):
                    nbytes = role.use(op).threads * run.inside.get(op[1], op[2] * op[3])
                    (loaded if op[0] == "load" else stored)[op[4]] += blocks * nbytes
                elif op[0] == "read":
                    loaded[op[3]] += blocks * role.use(op).fresh
                elif op[0] in ("write", "atomic"):
                    stored[op[3]] += blocks * role.use(op).sectors * 32
    return loaded, Counter({i: min(x, run.array_bytes[i]) for i, x in stored.items()})


def _to_scale(run: DryRun, asked: float, usable: int) -> list:  # type: ignore[type-arg]
    """A glance does not see how long a `while` loop is."""
    if run.blocks <= usable * run.resident or not (seen := sum(x.nbytes for x in run.panels)):
        return run.panels
    scale = asked / run.blocks * (run.panels[-1].block + 1) / seen
    return (
        run.panels if 0.5 < scale < 2 else [x._replace(nbytes=x.nbytes * scale) for x in run.panels]
    )


def _tracks(run: DryRun, replay: Replay) -> Tracks:
    """The first block's, up to where they would become too many to see."""
    cuts = [x[_MOST_DRAWN - 1][1] for x in replay.products if len(x) > 4 * _MOST_DRAWN]
    cuts += [
        x[4 * _MOST_DRAWN][3] for x in replay.spans if len(x) > 40 * _MOST_DRAWN and not replay.busy
    ]
    end = min([replay.first_end, *cuts])
    tracks: Tracks = {"TMA": [("load", i, *span) for i, span in enumerate(replay.loads)]}
    kinds = {"loads": "wait" if replay.loads else "load", "commit": "compute"}
    epilogue = limits.epilogue_lines(run)
    for role, spans, products in zip(run.roles, replay.spans, replay.products, strict=True):
        name = (
            f"warpgroup {role.thread // WARPGROUP}"
            if replay.busy
            else f"warp {role.thread // WARP}"
        )
        if name in tracks and not products:
            continue
        track = tracks[name] = []
        for kind, place, start, stop in spans:
            kind = (
                "store"
                if run.lines[place] in epilogue and kind != "wgmma"
                else kinds.get(kind, kind)
            )
            if track and track[-1][0] == kind and track[-1][3] >= start:
                start = track.pop()[2]
            track += [(kind, "", start, stop)] if kind != "wgmma" else []
        before = 0.0
        for i, (start, stop) in enumerate(products):
            track.append(("multiply", i, max(start, before), before := stop))
        track.sort(key=lambda span: span[2])
    return {
        name: kept
        for name, spans in tracks.items()
        if (kept := [(k, i, round(a), round(min(b, end))) for k, i, a, b in spans if a < end])
    }

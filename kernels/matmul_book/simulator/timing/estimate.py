"""From one multiprocessor's replay to the time of a whole launch."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from matmul_book.errors import CannotEstimate
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.source import Line
from matmul_book.simulator.timing import limits
from matmul_book.simulator.timing.cards import Rates, rates_of
from matmul_book.simulator.timing.dry_run import DryRun, Sample, dry_run
from matmul_book.simulator.timing.programs import Program, Surroundings
from matmul_book.simulator.timing.replay import Replay, Stuck
from matmul_book.simulator.timing.traffic import Traffic, demand_of, traffic

USUAL_ERRORS = {"wgmma": 0.06, "coarse": 0.25}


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
    tracks: limits.Tracks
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
        time, rate = (f"{float(f'{x:.3g}'):,.12g}" for x in (self.microseconds, self.tflops))
        speed = f", {rate} TFLOP/s" if self.flop else ""
        error = f"usually within {self.usual_error:.0%}"
        return f"Estimated for an {self.card}: {time} µs{speed} ({error}). {self.sentence}"


def estimate_launches(launches: Sequence[Launch], card: str, registers: int | None) -> Estimate:
    """Several launches add up. The timeline and the sentence are then the longest one's."""
    rates, each, changed = rates_of(card), list[Estimate](), set[int]()
    for launch in launches:
        before = set(changed)
        for thorough in False, True:  # a lane or a turn that is waited for may have been left out
            changed = set(before)
            try:
                each.append(predict(dry_run(launch, registers, changed, thorough), rates))
                break
            except Stuck as error:
                if thorough:
                    raise CannotEstimate(str(error)) from None
    longest = max(each, key=lambda x: x.microseconds)
    if len(each) == 1:
        return longest
    names = "microseconds", "flop", "dram_read", "dram_bytes"
    totals: dict[str, Any] = {name: sum(getattr(x, name) for x in each) for name in names}
    shares: dict[str, float] = defaultdict(float)
    for one in each:
        for cause, share in one.shares.items():
            shares[cause] += share * one.microseconds / totals["microseconds"]
    share = longest.microseconds / totals["microseconds"]
    which = f"Launch {each.index(longest) + 1} of {len(each)} takes {share:.0%} of the time."
    return replace(longest, **totals, shares=dict(shares), sentence=f"{which} {longest.sentence}")


class Timing(NamedTuple):
    """The first four are in microseconds. `on_chip` and `dram` are what each would take alone."""

    launch: float
    on_chip: float
    dram: float
    both: float
    ghz: float
    filled: float  # the share of the multiprocessors' time in which they have a block
    queueing: float  # how many times as long it takes, for loads that meet in L2
    replay: Replay


def timing(run: DryRun, moved: Traffic, rates: Rates) -> Timing:
    """TMA's loads take longer while DRAM is busy. A first timing says how busy it is."""
    first = _timing(run, moved, rates, 0)
    return _timing(run, moved, rates, first.dram / first.both) if run.barriers else first


def _timing(run: DryRun, moved: Traffic, rates: Rates, dram_busy: float) -> Timing:
    places, clusters = run.multiprocessors // run.cluster, run.blocks // run.cluster
    longest = run.samples[0].size or 1
    sizes = [x / longest if run.samples[1:] else 1 for x in run.sizes]  # 1 is the longest's
    count = _busiest(sizes, clusters, places)
    busy = min(run.multiprocessors, run.blocks * sum(sizes) / len(sizes) / count)
    reads, writes = rates.l2_reads / busy, rates.l2_writes / busy
    around = Surroundings(busy, reads, writes, moved.misses, dram_busy)

    # One multiprocessor's first few blocks are played. Each further one adds the same.
    count = math.ceil(count - 0.1)
    few = 1 if run.resident == 1 else min(count, 2 * run.resident + count % run.resident)
    replay, each = _played(run, run.samples[0], few, around, rates)
    for short in run.samples[1:]:  # it too has to start and end
        least = min(1, _played(run, short, few, around, rates)[1] / each)
        sizes = np.interp(run.sizes, (short.size, longest), (least, 1)).tolist()
    count = _busiest(sizes, clusters, places)
    work = run.blocks * sum(sizes) / len(sizes)
    filled = work / count / rates.multiprocessors
    last_wave = max(0, work / run.multiprocessors - count + run.resident) * (count > run.resident)
    alone = replay.cycles + (max(0, count - few) + rates.straggling * last_wave) * each
    alone = max(alone, math.ceil(clusters / places) * rates.block_rate)

    # L2 and DRAM are shared by all. Requests queue for them well before they are full.
    l2, tensor = (
        sum(x for (unit, _), x in replay.demands.items() if unit == name) * count
        for name in ("l2", "tensor")
    )
    cycles = _slower(alone, l2, rates.l2_sharpness)
    dram = (moved.read + moved.written) / rates.dram / 1e3
    steady = run.barriers and run.blocks <= run.wave
    sharpness = rates.one_wave_sharpness if steady else rates.sharpness
    ghz = top = rates.tensor_ghz if tensor else rates.ghz
    for _ in range(3):  # the clock falls as the card draws more power
        on_chip = cycles / ghz / 1e3
        both = _slower(on_chip, dram, sharpness)
        power = tensor * filled / cycles * on_chip / both
        ghz = top * (1 - rates.throttle * power**2)
    launch = 0 if run.overlap else rates.launch
    return Timing(launch, on_chip, dram, both, ghz, filled, cycles / alone, replay)


def _slower(one: float, other: float, sharpness: float) -> float:
    """The longer of two times, or somewhat more if they are close."""
    return float((one**sharpness + other**sharpness) ** (1 / sharpness))


def predict(run: DryRun, rates: Rates) -> Estimate:
    moved = traffic(run, demand_of(run), rates)
    launch, on_chip, dram, both, ghz, filled, queueing, replay = timing(run, moved, rates)
    waves, nbytes = run.blocks / run.wave, moved.read + moved.written
    found = limits.causes(run, replay, queueing)
    shares = limits.shares_of(found, launch, on_chip, dram, both, 1 - filled)
    limit, sentence, line = limits.verdict(run, found, shares, waves, nbytes)
    if limit == "DRAM" and moved.asked:  # show the loads as slow as DRAM makes them
        around = replay.around
        around = around._replace(
            reads=min(around.reads, moved.asked / around.busy / both / ghz / 1e3)
        )
        replay, _ = _played(run, run.samples[0], min(replay.count, run.resident), around, rates)
    return Estimate(
        name=run.name,
        card=rates.name,
        microseconds=launch + both,
        flop=moved.flop,
        tracks=limits.tracks(run, replay),
        limit=limit,
        sentence=sentence,
        line=line,
        shares=shares,
        family="wgmma" if replay.busy else "coarse",
        blocks=run.blocks,
        resident=run.resident,
        waves=waves,
        ghz=ghz,
        dram_read=moved.read,
        dram_bytes=nbytes,
    )


def _played(
    run: DryRun, sample: Sample, count: int, around: Surroundings, rates: Rates
) -> tuple[Replay, float]:
    """A replay of so many such blocks, and the cycles that each further one would add."""
    programs = [
        [Program(ops, role, run, around, rates) for ops, role in zip(x, run.roles, strict=True)]
        for x in sample.blocks
    ]
    replay = Replay(run, programs, count, around, rates)
    if count <= run.resident:
        return replay, (replay.cycles - replay.setup) / count
    fewer = Replay(run, programs, count - run.resident, around, rates)
    return replay, (replay.cycles - fewer.cycles) / run.resident


def _busiest(sizes: list[float], count: int, places: int) -> float:
    """Each block in turn goes to the place that is free first. `sizes` may be a sample."""
    if min(sizes) == 1:
        return math.ceil(count / places)
    free = [0.0] * places
    for size in sizes:
        heapq.heapreplace(free, free[0] + size)
    return max(max(free) + sum(sizes) / places * (count / len(sizes) - 1), 1)

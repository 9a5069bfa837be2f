"""Where the time goes: as shares, as a sentence about the greatest loss, and as a timeline."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from matmul_book.layouts.hardware import WARP, WARPGROUP
from matmul_book.simulator.source import Line
from matmul_book.simulator.timing.dry_run import DryRun, counted
from matmul_book.simulator.timing.replay import Replay

Bar = tuple[str, int | str, float, float]  # its kind, label, start and end
Tracks = Mapping[str, Sequence[Bar]]
Causes = dict[tuple[str, Line | None], float]  # shares of a replay's time

_OF_UNITS = {"tensor": "tensor cores", "issue": "arithmetic", "special": "arithmetic"}
_OF_UNITS |= {"shared": "shared memory", "port": "L2", "l2": "L2", "writes": "L2"}
_OF_SPANS = {"loads": "loads", "load": "loads", "wait": "barriers", "wgmma": "barriers"}
_MOST_DRAWN = 32  # products on a track that is cut short
_BRIEFEST = 100  # cycles: beside products, anything briefer is not drawn
_WORTH_NAMING = 0.07  # of the time: with no loss as large, it is the tensor cores that limit it
_SENTENCES = {
    "tensor cores": "The tensor cores limit it: they are busy {share} of the time",
    "loads": "It waits for loads {share} of the time",
    "epilogue": "The epilogue takes {share} of the time, in which the tensor cores are idle",
    "arithmetic": "The threads' own instructions take {share} of the time",
    "barriers": "Threads wait for one another, or for a wgmma to drain, {share} of the time",
    "shared memory": "Shared memory and L1 are busy {share} of the time",
    "L2": "The way to and from L2 is busy {share} of the time",
    "DRAM": "DRAM limits it: moving {megabytes:,.0f} MB takes {share} of the time",
    "last wave": "Multiprocessors with no block stand idle for {share} of the time: {waves}",
    "launch": "It is so brief that starting it and its blocks takes {share} of the time",
}


def epilogue_lines(run: DryRun) -> set[Line | None]:
    """In a kernel with wgmma, the lines that send results away."""
    if not run.has_wgmma:
        return set()
    ops = [op for each in run.samples[0].blocks[0] for op, _ in counted(each)]
    stores = "write", "atomic", "store", "matrix store", "finish stores"
    others = {run.lines[op[1]] for op in ops if op[0] in ("wgmma", "load")}
    return {run.lines[op[1]] for op in ops if op[0] in stores} - others


def causes(run: DryRun, replay: Replay, queueing: float) -> Causes:
    """`queueing` is how many times as long as in the replay it takes, for waits in L2."""
    found: Causes = defaultdict(float)
    demands = replay.demands
    if replay.busy:  # whenever the tensor cores are idle, ask what a consumer is doing
        times = np.ravel(replay.busy)
        worked = np.cumsum(np.diff(times, prepend=times[0]) * (np.arange(len(times)) % 2))
        roles = [i for i, x in enumerate(replay.products) if x]
        end, epilogue = max(replay.spans[i][-1][3] for i in roles), epilogue_lines(run)
        for role in roles:
            spans = replay.spans[role]
            edges = np.array([span[2:] for span in spans])
            idle = np.diff(edges - np.interp(edges, times, worked))[:, 0] / end / len(roles)
            for (kind, place, _, _), share in zip(spans, idle.tolist(), strict=True):
                line = run.lines[place]
                cause = "epilogue" if line in epilogue else _OF_SPANS.get(kind, "arithmetic")
                found[cause, line] += share
        place = max((x for x in demands if x[0] == "tensor"), key=demands.__getitem__)[1]
        found["tensor cores", run.lines[place]] = float(np.interp(end, times, worked)) / end
    else:  # the busiest unit; and for the rest of the time, what the threads wait for
        units = defaultdict[str, float](float)
        for (unit, _), cycles in demands.items():
            units[unit] += cycles * (unit in _OF_UNITS)
        busiest = max(units, key=units.__getitem__, default=None)
        for (unit, place), cycles in demands.items():
            if unit == busiest and unit in _OF_UNITS:
                found[_OF_UNITS[unit], run.lines[place]] += cycles * replay.count / replay.cycles
        spans = max(replay.spans, key=lambda x: sum(b - a for k, _, a, b in x if k != "wait"))
        rest = max(0, 1 - sum(found.values())) / (spans[-1][3] if spans else 1)
        for kind, place, start, end in spans:
            found[_OF_SPANS.get(kind, "arithmetic"), run.lines[place]] += rest * (end - start)
    found["launch", None] = max(0, 1 - sum(found.values()))
    waits = [x for x in found if x[0] == "loads"]
    found[max(waits, key=found.__getitem__, default=("loads", None))] += queueing - 1
    return found


def shares_of(
    found: Causes, launch: float, on_chip: float, dram: float, both: float, idle: float
) -> dict[str, float]:
    """Of the whole time. `on_chip` and `dram` are what each would take alone, in microseconds."""
    kept = both - dram if dram > on_chip else on_chip
    times = defaultdict(float, {"launch": launch, "DRAM": both - kept, "last wave": kept * idle})
    for (cause, _), share in found.items():
        times[cause] += share / sum(found.values()) * kept * (1 - idle)
    longest_first = sorted(times.items(), key=lambda x: -x[1])
    return {x: float(time / (launch + both)) for x, time in longest_first if time > 0}


def verdict(
    run: DryRun, found: Causes, shares: dict[str, float], waves: float, nbytes: float
) -> tuple[str, str, Line | None]:
    """The limit, its sentence and its line."""
    limit = next(x for x in shares if x != "tensor cores")
    if shares.get("tensor cores", 0) > 0.5 and shares[limit] < _WORTH_NAMING:
        limit = "tensor cores"
    about = ("loads", "L2") if limit == "DRAM" else (limit,)
    lines = [x for x in found if x[0] in about]
    line = max(lines, key=found.__getitem__)[1] if lines else None
    fill = f"its {run.blocks:,} blocks make {waves:.2f} waves" if run.blocks > 1 else "it has one"
    if len(run.samples) > 1:
        fill += ", and some take longer than others"
    share = f"{shares[limit]:.0%}"
    sentence = _SENTENCES[limit].format(share=share, megabytes=nbytes / 1e6, waves=fill)
    sentence += f", above all at {line}: “{line.text}”" if line and line.text else ""
    return limit, sentence + ".", line


def tracks(run: DryRun, replay: Replay) -> Tracks:
    """The first block's, up to where they would become too many to see.

    As in a measured timeline, a product lasts from its start, or the last one's end, until it has
    been waited for.
    """
    ends = [x[_MOST_DRAWN - 1][1] for x in replay.products if len(x) > 4 * _MOST_DRAWN]
    if not replay.busy:
        ends += [x[4 * _MOST_DRAWN][3] for x in replay.spans if len(x) > 8 * _MOST_DRAWN]
    end, epilogue = min([replay.first_end, *ends]), epilogue_lines(run)
    found: dict[str, list[Bar]] = {
        "TMA": [("load", i, *span) for i, span in enumerate(replay.loads)]
    }
    kinds = {"loads": "wait" if replay.loads else "load", "commit": "compute"}
    for role, spans, products in zip(run.roles, replay.spans, replay.products, strict=True):
        warp = role.thread // WARP
        name = f"warpgroup {role.thread // WARPGROUP}" if replay.busy else f"warp {warp}"
        if name in found and not products:
            continue
        track = found[name] = []
        for kind, place, start, stop in spans:
            if kind != "wgmma" and stop - start > _BRIEFEST * bool(products):
                kind = "store" if run.lines[place] in epilogue else kinds.get(kind, kind)
                joins = track and track[-1][0] == kind and start - track[-1][3] <= 2 * _BRIEFEST
                track.append((kind, "", track.pop()[2] if joins else start, stop))
        before = 0.0
        for i, (start, stop) in enumerate(products):
            track.append(("multiply", i, max(start, before), before := stop))
        track.sort(key=lambda span: span[2])
    return {
        name: kept
        for name, spans in found.items()
        if (kept := [(k, i, round(a), round(min(b, end))) for k, i, a, b in spans if a < end])
    }

"""A dry run: a few threads of a few blocks, from which what the whole launch does is inferred.

Threads that do the same things make one *role*, and one of them is run for all.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from matmul_book.layouts.arithmetic import ceil_div, round_up
from matmul_book.layouts.cards import card_named
from matmul_book.layouts.hardware import (
    LINE_BYTES,
    SECTOR_BYTES,
    WARP,
    WARPGROUP,
    registers_at_launch,
)
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.machine.fibers import Fiber
from matmul_book.simulator.machine.ordering import ATOMIC, READ, WRITE
from matmul_book.simulator.requests import covered_bytes, in_turns
from matmul_book.simulator.source import Line
from matmul_book.simulator.timing.cache import Panel
from matmul_book.simulator.timing.launch import DryLaunch
from matmul_book.simulator.timing.loops import Mode
from matmul_book.simulator.timing.thread import LoneThread, Op

DRAM_UNIT = 64  # bytes: DRAM sends two sectors at a time
_SIGNALS = {"expect", "arrive", "wait", "meet", "init", "fence"}
_WINDOW = 32  # visits to a place, over which L1 is taken to keep what it has fetched
_GLANCES, _PROBES = 40_000, 30_000  # the effort that each kind of survey may take
_HOPPER = card_named("H100")


class Use(NamedTuple):
    """What all the threads of a role do at a place, each time that the one which is run comes."""

    threads: int
    requests: float  # by warps
    turns: float = 0  # of shared memory, or of L1, which takes a cache line at a turn
    sectors: float = 0  # that go to or from L2
    partial: float = 0  # of those, the ones that a store does not fill
    fresh: float = 0  # bytes, in DRAM's units, that the block has not just had
    stalls: float = 0  # the share of loads that miss L1


class Role(NamedTuple):
    thread: int
    threads: int
    warps: float  # that do its arithmetic
    uses: dict[int, Use]

    def use(self, op: Op) -> Use:
        """At a place that no sketch reached, its accesses are taken to be neighbours."""
        if found := self.uses.get(op[1]):
            return found
        if op[0] in ("expect", "arrive", "load", "store"):
            return Use(1, 1)
        nbytes = op[2] * self.threads if op[0] not in ("meet", "mma") else 0
        warps, sectors = ceil_div(self.threads, WARP), nbytes / SECTOR_BYTES
        return Use(self.threads, warps, max(warps, nbytes / LINE_BYTES), sectors, 0, nbytes, 1)


@dataclass
class DryRun:
    name: str
    blocks: int
    cluster: int
    threads: int
    registers: int
    shared_bytes: int
    resident: int  # blocks on a multiprocessor
    overlap: bool
    lines: list[Line | None]  # of each place
    barriers: dict[int, int]
    array_bytes: list[int]
    roles: list[Role]
    # The longest cluster and, unless all are alike, the shortest: its size, and what each role of
    # each of its blocks does.
    samples: list[tuple[float, list[list[list[Op]]]]]
    sizes: list[float]  # of the clusters in their order, or of evenly spaced ones
    panels: list[Panel]  # of the first blocks
    inside: dict[int, float]  # the bytes of a TMA box that lie inside its matrix, by place


def counted(ops: Iterable[Op], times: int = 1) -> Iterator[tuple[Op, int]]:
    """Each operation, with how often it is done."""
    for op, count in Counter(ops).items():
        yield from (
            counted(op[3], times * count * op[2]) if op[0] == "repeat" else [(op, times * count)]
        )


def dry_run(
    launch: Launch,
    registers: int | None = None,
    changed: set[int] | None = None,
    thorough: bool = False,
) -> DryRun:
    """`changed` gathers the arrays that a series of launches writes. `thorough` runs every lane."""
    found: list[DryRun] = []
    dry = DryLaunch(launch, changed or set(), thorough)

    def work() -> None:
        with np.errstate(all="ignore"):
            found.append(_survey(dry, launch, registers))

    Fiber(work).switch()  # a kernel's call stack must start with it, as a simulated thread's does
    if changed is not None:
        changed.update(dry.origins[i] for i in dry.written)
    return found[0]


def _survey(dry: DryLaunch, launch: Launch, registers: int | None) -> DryRun:
    size, clusters = dry.cluster, dry.blocks // dry.cluster
    scouts = {x: _size(dry.run(x * size, 0, Mode.SIZE).ops) for x in _spread(clusters, 3)}
    for cluster in _spread(clusters, 256) if max(scouts.values()) < 8 else ():  # all ended at once
        scouts[cluster] = _size(dry.run(cluster * size, 0, Mode.SIZE).ops)
    typical = max(scouts, key=scouts.__getitem__)
    roles = _roles(dry, typical * size)

    def whole(cluster: int) -> list[list[list[Op]]]:
        blocks = range(cluster * size, (cluster + 1) * size)
        return [[dry.run(x, role.thread, Mode.WHOLE).ops for role in roles] for x in blocks]

    first = whole(typical)
    ops = [op for each in first[0] for op, _ in counted(each)]
    registers = registers or _registers(dry, {op[0] for op in ops})
    shared = dry.block.shared.nbytes
    resident = max(1, _HOPPER.occupancy(dry.threads, shared, registers).blocks)
    slots = resident * _HOPPER.multiprocessors
    dry.one_wave = dry.blocks <= slots

    distinct = {frozenset(x.uses): x for x in reversed(roles)}.values()
    panels, glanced, inside = _glance(dry, roles, first[0], slots)
    sizes, probed = _sizes(dry, [x.thread for x in distinct], typical, glanced)
    longest, shortest = (pick(probed, key=probed.__getitem__) for pick in (max, min))
    alike = probed[shortest] > 0.9 * probed[longest]
    longest = typical if probed[typical] > 0.98 * probed[longest] else longest
    samples = [(probed[longest], first if longest == typical else whole(longest))]
    samples += [] if alike else [(probed[shortest], whole(shortest))]
    return DryRun(
        *(dry.name, dry.blocks, size, dry.threads, registers, shared, resident, launch.overlap),
        *(dry.lines, dry.barriers, [end - start for start, end in dry.spans], roles, samples),
        *(sizes, panels, inside),
    )


def _spread(count: int, most: int) -> list[int]:
    """The first, the last, and others that fall in step with no period."""
    golden = (int(i * 0.6180339887 % 1 * count) for i in range(1, most - 1))
    return list(dict.fromkeys([0, count - 1, *(range(count) if count <= most else golden)]))


def _size(ops: list[Op]) -> float:
    """A rough measure of a thread's work, to compare blocks by."""
    weights = {"work": lambda op: op[2] / 8, "wgmma": lambda op: op[2] / 32}
    return sum(times * weights.get(op[0], lambda _: 1)(op) for op, times in counted(ops))


def _registers(dry: DryLaunch, kinds: set[str]) -> int:
    """A guess, since there may be no compiler: its floats, and some to work with."""
    most = min(255, registers_at_launch(dry.threads))
    if "registers" in kinds:  # a kernel that hands registers round starts with all there are
        return most
    local = {key[1:]: x.nbytes // 4 for key, x in dry.block.arrays.items() if type(x) is np.ndarray}
    floats = max(dry.floats, sum(local.values()))
    if "wgmma" in kinds:
        return min(most, round_up(floats + 24, 8))
    return min(most, max(32, round_up(floats * 3 // 2 + (40 if "mma" in kinds else 16), 8)))


# Which threads do the same things, and what their accesses cost.


def _signature(thread: LoneThread) -> frozenset[Op]:
    return frozenset(op for op in thread.ops if op[0] != "work")


def _sketch(dry: DryLaunch, block: int) -> list[list[tuple[LoneThread, LoneThread, LoneThread]]]:
    """For each lane of each warp: a thread that does as it does, that one's lane 0, and its own.

    A warp is not run whole if three of its lanes do as an earlier warp's did.
    """
    warps, models = [], dict[Any, list[LoneThread]]()
    for first in range(0, dry.threads, WARP):
        lanes = range(first, min(first + WARP, dry.threads))
        some = {i: dry.run(block, i, Mode.SKETCH) for i in (*lanes[:2], lanes[-1])}
        key = first if dry.thorough else (len(lanes), *map(_signature, some.values()))
        if key not in models:
            uniform = not dry.thorough and len({*map(_signature, some.values())}) == 1
            if uniform and not some[first].addresses:
                models[key] = [some[first]] * len(lanes)
            else:
                models[key] = [some.get(i) or dry.run(block, i, Mode.SKETCH) for i in lanes]
        warps.append([(lane, models[key][0], some[first]) for lane in models[key]])
    return warps


def _roles(dry: DryLaunch, block: int) -> list[Role]:
    scouts = [dry.run(block, i, Mode.SIZE) for i in range(0, dry.threads, WARPGROUP)]
    team = WARPGROUP if any(op[0] == "wgmma" for x in scouts for op in x.ops) else dry.threads
    warps = _sketch(dry, block)
    lanes = [lane for warp in warps for lane, _, _ in warp]
    signatures = {id(lane): _signature(lane) for lane in lanes}
    kinds: dict[tuple[int, frozenset[Op]], list[int]] = defaultdict(list)
    for index, lane in enumerate(lanes):
        kinds[index // team, signatures[id(lane)]].append(index)
    # Threads that do only some of what another does are counted with it.
    members: dict[tuple[int, frozenset[Op]], list[int]] = {}
    for kind in sorted(kinds, key=lambda kind: -len(kind[1])):
        host = next((x for x in members if x[0] == kind[0] and kind[1] <= x[1]), kind)
        members.setdefault(host, []).extend(kinds[kind])

    roles, charged = [], set[tuple[int, int]]()
    for kind in sorted(members, key=lambda kind: kinds[kind][0]):
        longest: dict[int, int] = {}  # a warp takes as long as its longest lane
        for index in kinds[kind]:
            other = longest.setdefault(index // WARP, index)
            if lanes[index].length > lanes[other].length:
                longest[index // WARP] = index
        chosen = sorted(longest.values(), key=lambda i: lanes[i].length)[(len(longest) - 1) // 2]
        if len({lanes[i].length for i in kinds[kind]}) == 1:
            chosen = kinds[kind][0]
        roles.append(_role(dry, warps, chosen, sorted(members[kind]), kind[1], charged))
        _require_no_guess_matters(dry, block, dry.run(block, chosen, Mode.SIZE))
    return roles


def _require_no_guess_matters(dry: DryLaunch, block: int, thread: LoneThread) -> None:
    """With other made-up numbers, it must do much the same."""

    def steps(ops: list[Op]) -> int:
        return sum(n for op, n in counted(ops) if op[0] != "work" and "shared" not in op[0])

    if thread.has_guessed:
        other = dry.run(block, thread.index, Mode.SIZE, doubting=True)
        fewer, more = sorted((steps(thread.ops), steps(other.ops)))
        if more > 1.25 * fewer + 2 and not other.faulted:
            dry.depends(thread)


def _role(
    dry: DryLaunch,
    warps: list[Any],
    chosen: int,
    members: list[int],
    signature: frozenset[Op],
    charged: set[tuple[int, int]],
) -> Role:
    """`charged` has the (warp, place) of requests that earlier roles have been given."""
    lanes = [lane for warp in warps for lane, _, _ in warp]
    visits = {id(x): Counter(op[1] for op in x.ops if op[0] != "work") for x in {*lanes}}
    work = {id(x): sum(op[2] + op[3] for op in x.ops if op[0] == "work") for x in {*lanes}}
    mine, own = sorted({i // WARP for i in members}), visits[id(lanes[chosen])]
    ops = {op[1]: op for op in lanes[chosen].ops if op[0] != "work"}
    # A role that differs from its warp's others only in its signals adds no arithmetic.
    extra = {op[1] for op in signature if op[0] not in _SIGNALS}
    adding = [w for w in mine if any((w, x) not in charged for x in extra) or (w, 0) not in charged]
    most = (max(work[id(lanes[i])] for i in members if i // WARP == w) for w in adding)
    arithmetic = sum(most) / (work[id(lanes[chosen])] or 1)
    uses, had = {}, defaultdict[Any, set[int]](set)
    for place, op in ops.items():
        new = [w for w in mine if (w, place) not in charged]
        requests = sum(max(visits[id(x)][place] for x, _, _ in warps[w]) for w in new) / own[place]
        uses[place] = Use(sum(place in visits[id(lanes[i])] for i in members), requests)
        if requests and place in lanes[chosen].addresses:
            recent = had[dry.loop_of.get(place)]
            uses[place] = _accesses(uses[place], op, [warps[w] for w in new], lanes[chosen], recent)
    charged.update((w, place) for w in mine for place in (0, *ops))
    return Role(chosen, len(members), arithmetic if work[id(lanes[chosen])] else len(adding), uses)


def _accesses(use: Use, op: Op, warps: list[Any], chosen: LoneThread, recent: set[int]) -> Use:
    """`recent` has the sectors that the same loop's earlier loads bring."""
    kind, place, nbytes = op[:3]
    requests = []  # each warp's first
    for warp in warps:
        _, model, own = warp[0]
        shift = own.addresses.get(place, [0])[0] - model.addresses.get(place, [0])[0]
        if starts := [x.addresses[place][0] + shift for x, _, _ in warp if place in x.addresses]:
            requests.append(starts)
    if not requests:
        return use
    some, scale = [[(x, nbytes) for x in each] for each in requests[:2]], use.requests
    if kind not in (READ, WRITE, ATOMIC):
        if kind == "shared atomic":  # lanes that share a word take turns too
            turns = [2 * max(Counter(x // 4 % WARP for x, _ in each).values()) for each in some]
        else:
            step = 8 if kind.startswith("matrix") else WARP
            parts = [[each[i : i + step] for i in range(0, len(each), step)] for each in some]
            turns = [sum(in_turns(x).taken for x in each) for each in parts]
        return use._replace(turns=scale * sum(turns) / len(some))

    def units(starts: Any, size: int) -> set[int]:
        return {*(np.asarray(starts).ravel() // size).tolist()}

    lines = sum(max(len(units(x, LINE_BYTES)), len(x) * nbytes / LINE_BYTES) for x in requests[:2])
    use, everyone = use._replace(turns=scale * lines / len(some)), np.concatenate(requests)
    if kind != READ:
        sectors = sum(len(units(x, SECTOR_BYTES)) for x in requests[:2]) / len(some)
        filled = sum(map(covered_bytes, some)) / len(some) / SECTOR_BYTES
        partial = sectors * (filled < 0.75 * sectors)
        return use._replace(sectors=scale * sectors, partial=scale * partial)
    path = np.array(chosen.addresses[place][:_WINDOW], np.int64)
    if len(path) > 1 and chosen.length > _WINDOW:  # the loop goes on as it has begun
        onward = (path[-1] - path[-2]) * np.arange(1, _WINDOW + 1 - len(path))
        path = np.concatenate([path, path[-1] + onward])
    window = everyone.astype(np.int64) + (path - path[0])[:, None]
    wanted = units(window, SECTOR_BYTES)
    new = len(wanted - recent) / len(wanted)
    recent |= wanted
    share = new * scale / len(requests) / len(path)
    fresh = share * DRAM_UNIT * len(units(window, DRAM_UNIT))
    stalls = min(1, new * len(wanted) / len(path) / len(units(window[0], SECTOR_BYTES)) * 4)
    return use._replace(sectors=share * len(wanted), fresh=fresh, stalls=stalls)


# What the other blocks do.


def _glance(
    dry: DryLaunch, roles: list[Role], ops: list[list[Op]], slots: int
) -> tuple[list[Panel], dict[int, float], dict[int, float]]:
    """The first blocks' panels, the bytes that some clusters load, and `DryRun.inside`."""
    fresh: dict[int, float] = defaultdict(float)  # for ordinary loads
    loaders: dict[frozenset[int], int] = {}
    for role, own in zip(roles, ops, strict=True):
        loads = {op[1]: op for op, _ in counted(own) if op[0] in ("load", READ)}
        loaders.setdefault(frozenset(loads), role.thread)
        for place, op in loads.items():
            fresh[place] += role.use(op).fresh if op[0] == READ else 0
    loaders.pop(frozenset(), None)
    totals: dict[int, list[float]] = defaultdict(lambda: [0, 0])
    glanced: dict[int, float] = {}

    def panels_of(block: int) -> list[Panel]:
        found = []
        for thread in loaders.values():
            for i, loads in enumerate(dry.run(block, thread, Mode.GLANCE).rounds):
                for place, (start, visits, nbytes) in loads.items():
                    totals[place][:] = totals[place][0] + nbytes, totals[place][1] + visits
                    nbytes = fresh[place] * visits if fresh[place] else nbytes
                    found.append(Panel(block, i, start // DRAM_UNIT, nbytes))
        if block % dry.cluster == 0:
            glanced[block // dry.cluster] = sum(x.nbytes for x in found)
        return found

    panels, limit = [], dry.effort + _GLANCES
    for block in range(min(dry.blocks, max(1024, 2 * slots))):
        panels += panels_of(block)
        if (dry.effort > limit and block >= _HOPPER.multiprocessors) or dry.effort > 4 * limit:
            break
    limit = dry.effort + _GLANCES / 4
    for cluster in _spread(dry.blocks // dry.cluster, 256):
        if cluster not in glanced and dry.effort < limit:
            panels_of(cluster * dry.cluster)
    return panels, glanced, {place: nbytes / visits for place, (nbytes, visits) in totals.items()}


def _sizes(
    dry: DryLaunch, threads: list[int], typical: int, glanced: dict[int, float]
) -> tuple[list[float], dict[int, float]]:
    """`DryRun.sizes`, and the sizes of the clusters that were run to find them."""
    clusters, limit, probed = dry.blocks // dry.cluster, dry.effort + _PROBES, dict[int, float]()
    extremes = [pick(glanced, key=glanced.__getitem__) for pick in (max, min)]
    for i, cluster in enumerate([typical, *extremes, *_spread(clusters, 256)]):
        alike = i >= 9 and min(probed.values()) > 0.98 * max(probed.values())
        if len(probed) >= 3 and (alike or dry.effort > limit):
            break
        if cluster not in probed:
            runs = (dry.run(cluster * dry.cluster, x, Mode.SIZE) for x in threads)
            probed[cluster] = sum(_size(x.ops) for x in runs)
    known = dict(probed)
    loads, sizes = zip(
        *sorted((glanced.get(x, 0), y) for x, y in probed.items() if x in glanced), strict=True
    )
    if loads[-1] > 1.2 * loads[0] and sizes[-1] > 1.2 * sizes[0]:  # then a glance tells the size
        known = (
            dict(zip(glanced, np.interp([*glanced.values()], loads, sizes), strict=True)) | probed
        )
    order = np.array(sorted(known))
    wanted = np.linspace(0, clusters - 1, min(clusters, 4096)).round()
    nearest = order[np.searchsorted((order[1:] + order[:-1]) / 2, wanted)]
    return [float(known[x]) for x in nearest.tolist()], probed

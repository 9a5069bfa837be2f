"""Which of a block's threads do the same things, and what their accesses cost together.

Such threads make one *role*. One of them is run at length for all.
"""

from collections import Counter, defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.hardware import LINE_BYTES, SECTOR_BYTES, WARP, WARPGROUP
from matmul_book.layouts.swizzle import BANK_BYTES, BANKS
from matmul_book.simulator.machine.ordering import ATOMIC, READ, WRITE
from matmul_book.simulator.requests import covered_bytes, in_turns
from matmul_book.simulator.timing.launch import DryLaunch
from matmul_book.simulator.timing.loops import Mode
from matmul_book.simulator.timing.thread import LoneThread, Op

DRAM_UNIT = 64  # bytes: DRAM sends two sectors at a time
_SIGNALS = {"expect", "arrive", "wait", "meet", "init", "fence"}
_WINDOW = 32  # visits to a place, over which L1 is taken to keep what it has fetched


class Use(NamedTuple):
    """What all the threads of a role do at a place, each time that the one which is run comes."""

    threads: int
    requests: float  # by warps
    turns: float = 0  # of shared memory, or of L1, which takes a cache line at a turn
    sectors: float = 0  # that go to or from L2
    partial: float = 0  # of those, the ones that a store does not fill
    fresh: float = 0  # bytes, in DRAM's units, that the block has not just had
    stalls: float = 0  # the share of loads that miss L1
    clashes: float = 1  # lanes of a warp whose atomics go to one number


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


class _Warp(NamedTuple):
    lanes: list[LoneThread]  # for each lane, a thread that does as it does
    model: list[LoneThread]  # a warp that was run whole, whose addresses lie as this one's do

    def starts(self, place: int) -> list[int]:
        """The addresses of its first request there."""
        own, other = (x[0].addresses.get(place, [0])[0] for x in self)
        pairs = zip(self.lanes, self.model, strict=True)
        return [x.addresses[place][0] + own - other for y, x in pairs if place in x.seen & y.seen]


def _signature(thread: LoneThread) -> frozenset[Op]:
    return frozenset(op for op in thread.ops if op[0] != "work")


def _sketch(dry: DryLaunch, block: int) -> list[_Warp]:
    """A warp is not run whole if its lanes 0, 1 and 31 go where those of an earlier one did."""
    warps: list[_Warp] = []
    for first in range(0, dry.threads, WARP):
        lanes = range(first, min(first + WARP, dry.threads))
        some = {i - first: dry.run(block, i, Mode.SKETCH) for i in (*lanes[:2], lanes[-1])}
        alike = len({*map(_signature, some.values())}) == 1
        for model in [] if dry.thorough else [x.model for x in warps if len(x.model) == len(lanes)]:
            if alike and all(some[0].seen <= x.seen for x in model):
                warps.append(_Warp([some[0]] * len(lanes), model))
                break
            if all(x.seen <= model[i].seen for i, x in some.items()):
                twins = {_signature(model[i]): x for i, x in some.items()}
                each = [
                    some.get(i) or twins.get(_signature(x)) or dry.run(block, first + i, x.mode)
                    for i, x in enumerate(model)
                ]
                warps.append(_Warp(each, model))
                break
        else:
            whole = [dry.run(block, i, Mode.SKETCH) for i in lanes]
            warps.append(_Warp(whole, whole))
    return warps


def roles_of(dry: DryLaunch, block: int) -> list[Role]:
    scouts = [dry.run(block, i, Mode.SIZE) for i in range(0, dry.threads, WARPGROUP)[:4]]
    team = WARPGROUP if any(op[0] == "wgmma" for x in scouts for op in x.ops) else dry.threads
    warps = _sketch(dry, block)
    lanes, signature = [lane for warp in warps for lane in warp.lanes], cache(_signature)
    kinds: dict[tuple[int, frozenset[Op]], list[int]] = defaultdict(list)
    for index, lane in enumerate(lanes):
        kinds[index // team, signature(lane)].append(index)
    # Threads that do only some of what another does are counted with it.
    members: dict[tuple[int, frozenset[Op]], list[int]] = {}
    for kind in sorted(kinds, key=lambda kind: -len(kind[1])):
        host = next((x for x in members if x[0] == kind[0] and kind[1] <= x[1]), kind)
        members.setdefault(host, []).extend(kinds[kind])

    roles, charged = [], set[tuple[int, int]]()
    for kind in sorted(members, key=lambda kind: kinds[kind][0]):
        # A warp takes as long as its longest lane. The one to run is that of a middling warp.
        ranked = sorted(kinds[kind], key=lambda i: (lanes[i].length, -i))
        longest = sorted({i // WARP: i for i in ranked}.values(), key=lambda i: lanes[i].length)
        length = lanes[longest[len(longest) // 2]].length
        chosen = min(i for i in longest if lanes[i].length == length)
        roles.append(_role(dry, warps, chosen, members[kind], charged))
    return roles


def _role(
    dry: DryLaunch,
    warps: list[_Warp],
    chosen: int,
    members: list[int],
    charged: set[tuple[int, int]],
) -> Role:
    """`charged` has the (warp, place) of requests that earlier roles have been given."""
    lanes = [lane for warp in warps for lane in warp.lanes]
    visits = {x: Counter(op[1] for op in x.ops if op[0] != "work") for x in {*lanes}}
    work = {x: sum(op[2] + op[3] for op in x.ops if op[0] == "work") for x in {*lanes}}
    mine, thread = sorted({i // WARP for i in members}), lanes[chosen]
    ops = {op[1]: op for op in thread.ops if op[0] != "work"}
    # A role that differs from its warp's others only in its signals adds no arithmetic.
    own = [0, *(place for place, op in ops.items() if op[0] not in _SIGNALS)]
    adding = [w for w in mine if any((w, place) not in charged for place in own)]
    most = sum(max(work[lanes[i]] for i in members if i // WARP == w) for w in adding)
    uses, had = {}, defaultdict[Any, set[int]](set)
    for place, op in ops.items():
        new = [warps[w] for w in mine if (w, place) not in charged]
        requests = sum(max(visits[x][place] for x in warp.lanes) for warp in new)
        threads = sum(place in visits[lanes[i]] for i in members)
        uses[place] = Use(threads, requests / visits[thread][place])
        if place in thread.addresses and (starts := [y for x in new if (y := x.starts(place))]):
            uses[place] = _accesses(uses[place], op, starts, thread, had[dry.loop_of.get(place)])
    charged.update((w, place) for w in mine for place in (0, *ops))
    return Role(chosen, len(members), most / work[thread] if work[thread] else len(adding), uses)


def _units(starts: Any, size: int) -> set[int]:
    return {*(np.asarray(starts, np.int64).ravel() // size).tolist()}


def _accesses(
    use: Use, op: Op, requests: list[list[int]], thread: LoneThread, recent: set[int]
) -> Use:
    """`requests` has each warp's first. `recent` has the sectors of the loop's earlier loads."""
    kind, place, nbytes = op[:3]
    first = requests[0]
    spans = [(x, nbytes) for x in first]
    if kind == "shared atomic":  # lanes that share a word take turns too
        turns = 2 * max(Counter(x // BANK_BYTES % BANKS for x in first).values())
        return use._replace(turns=use.requests * turns)
    if kind not in (READ, WRITE, ATOMIC):
        step = 8 if kind.startswith("matrix") else WARP
        turns = sum(in_turns(spans[i : i + step]).taken for i in range(0, len(spans), step))
        return use._replace(turns=use.requests * turns)
    lines = max(len(_units(first, LINE_BYTES)), covered_bytes(spans) / LINE_BYTES)
    use = use._replace(turns=use.requests * lines, clashes=len(first) / len({*first}))
    if kind != READ:
        sectors = len(_units(first, SECTOR_BYTES))
        partial = sectors if covered_bytes(spans) < 0.75 * sectors * SECTOR_BYTES else 0
        return use._replace(sectors=use.requests * sectors, partial=use.requests * partial)
    path = np.array(thread.addresses[place][:_WINDOW], np.int64)
    if len(path) > 1 and thread.length > _WINDOW:  # the loop goes on as it has begun
        onward = (path[-1] - path[-2]) * np.arange(1, _WINDOW + 1 - len(path))
        path = np.concatenate([path, path[-1] + onward])
    window = np.array([x for each in requests for x in each], np.int64) + (path - path[0])[:, None]
    wanted = _units(window, SECTOR_BYTES)
    new = len(wanted - recent) / len(wanted) / len(path)
    recent |= wanted
    share = new * use.requests / len(requests)
    return use._replace(
        sectors=share * len(wanted),
        fresh=share * DRAM_UNIT * len(_units(window, DRAM_UNIT)),
        stalls=min(1, 4 * new * len(wanted) / len(_units(window[0], SECTOR_BYTES))),
    )

"""Order through `threadfence` and atomics, as in a flag, a lock or a count of finished blocks.

By PTX's memory model an atomic orders only its own element. For other memory it takes four steps:
a fence, an atomic, a later atomic on the same element whose result is used, and a second fence.
Each fence must have the other's thread in its scope. Numba's fences are sequentially consistent,
so a barrier may lie between a fence and its atomic. This is the only way between clusters.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from matmul_book.simulator.machine.ordering import (
    ATOMIC,
    WRITE,
    Access,
    Times,
    VectorClock,
    release,
)
from matmul_book.simulator.source import Site, is_discarded

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

Known = dict[int, Times]  # by the number of the cluster whose agents they count
Released = dict[Hashable, Known]  # by element


def _merged(first: Known, second: Known) -> Known:
    both = first | second
    for number in first.keys() & second.keys():
        if first[number] is not second[number]:
            both[number] = np.maximum(first[number], second[number])
    return both


def _covers(known: Known, access: Access) -> bool:
    return access.cluster in known and known[access.cluster][access.agent] >= access.time


class _Notes:
    """What a cluster's threads have noted. Whoever has heard from one since knows its notes."""

    def __init__(self) -> None:
        self._notes: dict[int, dict[int, Known]] = {}  # by agent and time: all of its own so far
        self._heard: tuple[Times | None, Known] = None, {}  # threads take turns, so one will do

    def add(self, clock: VectorClock, more: Known) -> None:
        so_far = _merged(self._latest(clock.agent, clock.time), more)
        self._notes.setdefault(clock.agent, {})[clock.time] = so_far

    def _latest(self, agent: int, time: int) -> Known:
        notes = self._notes.get(agent, {})
        return next((notes[then] for then in reversed(notes) if then <= time), {})

    def known_to(self, clock: VectorClock) -> Known:
        if not self._notes:
            return {}
        if self._heard[0] is not clock.others:
            each = (self._latest(agent, clock.others[agent]) for agent in self._notes)
            self._heard = clock.others, reduce(_merged, filter(None, each), {})
        return _merged(self._heard[1], self._latest(clock.agent, clock.time))


class _Scope:
    """The fences of the whole device, or of one block."""

    def __init__(self, released: Released) -> None:
        self.fenced = _Notes()  # what each fence follows
        self.released = released  # what atomics have left of that
        self.observed = _Notes()  # what atomics have found, for the next fence to take in


class Fences:
    """One cluster's. `released` is the whole launch's, and each block has so many `agents`."""

    def __init__(self, number: int, released: Released, agents: int) -> None:
        self.number, self._device, self._agents = number, _Scope(released), agents
        self.synced: Known = {}  # at the last cluster barrier that orders memory
        self._blocks: dict[int, _Scope] = defaultdict(lambda: _Scope({}))
        self._acquired = _Notes()  # what fences have taken in from other blocks
        self._signals: dict[tuple[int, Site], int] = {}  # atomics whose result is used: first when

    def fence(self, thread: "Thread", whole_device: bool) -> None:
        clock, block = thread.clock, self._blocks[thread.block.number]
        scopes = [block, self._device] if whole_device else [block]
        found = dict(reduce(_merged, (scope.observed.known_to(clock) for scope in scopes)))
        if (ours := found.pop(self.number, None)) is not None:
            clock.others = np.maximum(clock.others, ours)
        if whole_device and len(thread.block.cluster.blocks) > 1:
            found[self.number] = clock.others
        if found:
            self._acquired.add(clock, found)
        known = self._acquired.known_to(clock) | {self.number: release([clock])}
        for scope in scopes:
            scope.fenced.add(clock, known)

    def atomic(self, thread: "Thread", element: Hashable, site: Site) -> None:
        clock, is_used = thread.clock, not is_discarded(site)
        if is_used:
            self._signals.setdefault((clock.agent, site), clock.time)
        for scope in self._blocks[thread.block.number], self._device:
            found = scope.released.get(element, {})
            if found and is_used:
                scope.observed.add(clock, found)
            if fenced := scope.fenced.known_to(clock):
                scope.released[element] = _merged(found, fenced)

    def follows(self, clock: VectorClock, access: Access) -> bool:
        """An mbarrier's wait has only its block's scope, so it does not show a peer's writes."""
        in_block = access.agent // self._agents == clock.agent // self._agents
        if access.cluster == self.number and (in_block or access.kind not in (WRITE, ATOMIC)):
            return bool(clock.covers(access.agent, access.time))
        return _covers(self.synced, access) or _covers(self._acquired.known_to(clock), access)

    def follows_all(self, clock: VectorClock, newest: Access, kind: str) -> bool:
        """Whether an access of this kind follows all the atomics on its element, by the `newest`.

        That one saw the rest, so the last block to count itself may reset the count. A read needs
        a fence too: with none, it is more likely to be last by the luck of this run.
        """
        if newest.kind != ATOMIC or is_discarded(newest.site) or not self.follows(clock, newest):
            return False
        return kind == WRITE or any(x.fenced.known_to(clock) for x in self._blocks.values())

    def lacks_only_a_fence(self, clock: VectorClock, access: Access, block: int) -> bool:
        """Whether one more `threadfence` would put this clock after the access."""
        scopes = self._blocks[block], self._device
        return any(_covers(scope.observed.known_to(clock), access) for scope in scopes)

    def last_signal(self, clock: VectorClock) -> Site:
        """Where an atomic that came before this clock had its result used, if any did."""
        found = [site for (agent, site), time in self._signals.items() if clock.covers(agent, time)]
        return found[-1] if found else ()

"""Who knows what: the model of ordering behind every race diagnosis.

Each *agent* (a thread, a warpgroup's tensor cores, an mbarrier) counts its own time. A thread's
*clock* holds the latest time that it knows each agent to have reached. Clocks spread only where
the hardware promises an order: through barriers and waits. An access is safely in the past for a
thread only if the thread's clock has reached its stamp, whatever order the simulator ran them in.
This is Lamport's "happened before", kept with vector clocks. The blocks of a cluster share one
numbering of agents, so order passes between them as it does between threads.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmul_book.simulator.source import Site, name_threads

Times = NDArray[np.int32]  # never changed once made, so that threads can share one

NEVER = 2**31 - 1

# The kinds of access: a thread's own, and those that go on without it.
ORDINARY = READ, WRITE, ATOMIC = "read", "write", "atomic"
LOAD, STORE, COPY, MMA, TMEM_MMA = "TMA load", "TMA store", "cp.async", "wgmma", "tcgen05.mma"


class NextFence:
    """A thread's time at its next fence of some kind, once it gets there."""

    time = NEVER


_NO_FENCE = NextFence()


@dataclass(slots=True, eq=False)
class Access:
    """One read or write of memory. It is over once `agent` has reached `time`."""

    kind: str
    threads: Sequence[int]
    site: Site
    agent: int
    time: int
    fence: NextFence = _NO_FENCE  # for an ordinary write: the writer's next proxy fence
    swizzle: int | None = None  # for a TMA load: how it laid the bytes out
    source: Any = None  # and its tensor map
    origin: str | None = None  # the block that it came from, if that is another one
    cluster: int = 0  # whose agent `agent` is

    @property
    def published(self) -> int:
        return self.fence.time

    @property
    def doer(self) -> str:
        return "another thread" if self.kind in ORDINARY else f"a {self.kind}"

    def actor(self) -> tuple[str, Site]:
        origin = f" of block {self.origin}" if self.origin else ""
        return f"the {self.kind} by {name_threads(self.threads)}{origin}", self.site


class VectorClock:
    """What one thread knows. Its own time is kept apart, so that threads can share the rest."""

    __slots__ = ("agent", "others", "time")

    def __init__(self, agent: int, others: Times) -> None:
        self.agent, self.others, self.time = agent, others, 1

    def covers(self, agent: int, time: int) -> Any:
        return time <= (self.time if agent == self.agent else self.others[agent])


def _distinct(members: Iterable[VectorClock]) -> Iterable[Times]:
    return {id(member.others): member.others for member in members}.values()


def release(members: Sequence[VectorClock], into: Times | None = None) -> Times:
    """All that `members` know and have done. What they do next is later than it."""
    each = [*_distinct(members), *([] if into is None else [into])]
    times: Times = functools.reduce(np.maximum, each).copy()
    for member in members:
        times[member.agent] = member.time
        member.time += 1
    return times


def common(members: Sequence[VectorClock]) -> VectorClock:
    """What all of `members` know: all that an instruction they issue together may rely on."""
    return VectorClock(-1, functools.reduce(np.minimum, _distinct(members)))


def reaching(times: Times, agent: int, time: int) -> Times:
    """`times`, with `agent` known to have reached `time`."""
    later = times.copy()
    later[agent] = max(later[agent], time)
    return later


class ClockUpdate:
    """Times that many clocks will take in. Those that shared their times before still do after."""

    def __init__(self, times: Times) -> None:
        self.times = times
        self._merged: dict[int, tuple[Times, Times]] = {}

    def apply(self, clock: VectorClock) -> None:
        old = clock.others
        if (merged := self._merged.get(id(old))) is None:  # holding `old` keeps its id from reuse
            merged = self._merged[id(old)] = old, np.maximum(old, self.times)
        clock.others = merged[1]


class Accesses:
    """A linked list, newest first, so that all the elements with one history share it."""

    __slots__ = ("earlier", "latest")

    def __init__(self, latest: Access, earlier: "Accesses | None") -> None:
        self.latest, self.earlier = latest, earlier

    def __iter__(self) -> Iterator[Access]:
        node: Accesses | None = self
        while node is not None:
            yield node.latest
            node = node.earlier


def after(access: Access, clock: VectorClock, before: Accesses | None) -> Accesses:
    """`before` and `access`, less the newest that it follows: what follows it follows them too."""
    while before is not None:
        last = before.latest
        if last.cluster != access.cluster:  # one access from the clusters that have ended will do
            before = before if before.earlier is None else Accesses(last, None)
            break
        in_turn = last.agent == access.agent and last.time <= access.time != NEVER
        if not (in_turn or clock.covers(last.agent, last.time)):
            break
        before = before.earlier
    return Accesses(access, before)

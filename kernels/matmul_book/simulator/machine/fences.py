"""Order through `threadfence` and atomics, as in a lock or a count of finished blocks.

A fence notes all that its thread clock. The thread's later atomics leave that knowledge on their
element, and any atomic on that element picks it up. This is the only way between clusters.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from matmul_book.simulator.machine.ordering import Access, Times, VectorClock, release

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

Clocks = dict[int, Times]  # by the number of the cluster whose agents they count
Released = dict[Hashable, Clocks]  # by element, and by who may pick it up


def _merge(into: Clocks, more: Clocks) -> None:
    for number, times in more.items():
        known = into.get(number)
        into[number] = times if known is None or known is times else np.maximum(known, times)


class Fences:
    """One cluster's. `released` is the whole launch's."""

    def __init__(self, number: int, released: Released) -> None:
        self.number, self._released = number, released
        self._fenced: dict[Thread, dict[int | None, Clocks]] = defaultdict(dict)
        # What a thread has picked up about other clusters, and its own time when it did.
        self._acquired: dict[tuple[int, int], Clocks] = defaultdict(dict)

    def follows(self, clock: VectorClock, access: Access) -> bool:
        if access.cluster == self.number:
            return bool(clock.covers(access.agent, access.time))
        return any(
            access.cluster in clocks and clocks[access.cluster][access.agent] >= access.time
            for when, clocks in self._acquired.items()
            if clock.covers(*when)
        )

    def fence(self, thread: "Thread", whole_device: bool) -> None:
        known: Clocks = {}
        for when, clocks in self._acquired.items():
            if thread.clock.covers(*when):
                _merge(known, clocks)
        known[self.number] = release([thread.clock])
        self._fenced[thread][None if whole_device else thread.block.number] = known

    def atomic(self, thread: "Thread", element: Hashable) -> None:
        for scope in None, thread.block.number:
            if found := dict(self._released.get((element, scope), ())):
                if (ours := found.pop(self.number, None)) is not None:
                    thread.clock.others = np.maximum(thread.clock.others, ours)
                if found:
                    _merge(self._acquired[thread.agent, thread.clock.time], found)
        for scope, known in self._fenced.get(thread, {}).items():
            _merge(self._released.setdefault((element, scope), {}), known)

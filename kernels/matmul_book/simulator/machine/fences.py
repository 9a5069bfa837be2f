"""Order through `threadfence` and atomics, as in a lock or a count of finished blocks.

A fence notes all that its thread knows. The thread's later atomics leave that knowledge on their
element, and any atomic on that element picks it up. This is the only way between clusters.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from matmul_book.simulator.machine.ordering import Access, Clock, VectorClock, release

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

Clocks = dict[int, Clock]  # by the number of the cluster whose agents they count
Released = dict[Hashable, Clocks]  # by element, and by who may pick it up


def _merge(into: Clocks, more: Clocks) -> None:
    for number, clock in more.items():
        known = into.get(number)
        into[number] = clock if known is None or known is clock else np.maximum(known, clock)


class Fences:
    """One cluster's. `released` is the whole launch's."""

    def __init__(self, number: int, released: Released) -> None:
        self.number, self._released = number, released
        self._fenced: dict[Thread, dict[int | None, Clocks]] = defaultdict(dict)
        # What a thread has picked up about other clusters, and its own time when it did.
        self._acquired: dict[tuple[int, int], Clocks] = defaultdict(dict)

    def follows(self, knows: VectorClock, access: Access) -> bool:
        if access.cluster == self.number:
            return bool(knows.covers(access.agent, access.time))
        return any(
            access.cluster in clocks and clocks[access.cluster][access.agent] >= access.time
            for when, clocks in self._acquired.items()
            if knows.covers(*when)
        )

    def fence(self, thread: "Thread", whole_device: bool) -> None:
        known: Clocks = {}
        for when, clocks in self._acquired.items():
            if thread.knows.covers(*when):
                _merge(known, clocks)
        known[self.number] = release([thread.knows])
        self._fenced[thread][None if whole_device else thread.block.number] = known

    def atomic(self, thread: "Thread", element: Hashable) -> None:
        for scope in None, thread.block.number:
            if found := dict(self._released.get((element, scope), ())):
                if (ours := found.pop(self.number, None)) is not None:
                    thread.knows.clock = np.maximum(thread.knows.clock, ours)
                if found:
                    _merge(self._acquired[thread.agent, thread.knows.time], found)
        for scope, known in self._fenced.get(thread, {}).items():
            _merge(self._released.setdefault((element, scope), {}), known)

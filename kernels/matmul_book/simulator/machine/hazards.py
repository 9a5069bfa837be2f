"""Checks each access to shared memory against the accesses before it."""

import math
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from matmul_book.errors import BadAccess, Race
from matmul_book.layouts.swizzle import CHUNK, describe
from matmul_book.simulator.machine import advice
from matmul_book.simulator.machine.ordering import (
    ATOMIC,
    COPY,
    READ,
    WRITE,
    Access,
    Accesses,
    VectorClock,
    after,
)

if TYPE_CHECKING:
    from matmul_book.simulator.machine.shared import Buffer

_ACROSS_BLOCKS = (
    "a multicast writes to every block, so its sender must first hear from the readers in all of "
    "them: release each stage to the whole cluster, as ClusterPipeline does"
)


class UnwrittenRead(Exception):
    """Its diagnosis depends on whether another thread, let run on, writes the element."""

    def __init__(self, history: "History", index: int, read: Access) -> None:
        self._history, self._offset, self._read = history, index * history.unit, read

    @property
    def write(self) -> Access | None:
        found: Access | None = self._history.writer[self._offset // self._history.unit]
        return found

    def fail(self) -> NoReturn:
        buffer, read, write = self._history.buffer, self._read, self.write
        fix = write and advice.for_early_read(buffer.block, read, write)
        buffer.block.fail(
            BadAccess,
            f"{buffer.name_of(self._offset)} is read, but nothing has written it yet",
            [read.actor(), *([write.actor()] if write and fix else [])],
            fix
            or "shared memory starts as garbage: first fill every element that is read, with zeros "
            "where there is no data, and have each reader pass a barrier after the fill",
        )


def _distinct(objects: Any) -> Any:
    """The different objects in an array. Nearly always there is one, and its bytes show that."""
    pointers = objects.tobytes()
    if pointers == pointers[: objects.itemsize] * len(objects):
        return [objects[0]]
    return dict.fromkeys(objects.tolist())


class History:
    """For each part of a buffer: its last write, and the reads and the atomics since.

    It keeps one entry for each `unit` bytes: a whole chunk, until an access is smaller than that.
    """

    def __init__(self, buffer: "Buffer") -> None:
        self.buffer, self.unit = buffer, math.gcd(CHUNK, buffer.start, len(buffer.bytes))
        self.writer: Any = np.full(len(buffer.bytes) // self.unit, None, object)
        self.readers: Any = np.full(len(buffer.bytes) // self.unit, None, object)
        self.atomics: dict[int, Accesses] = {}

    def _fit(self, nbytes: int) -> None:
        """Make room for accesses of this size, which are aligned to it."""
        if (times := self.unit // math.gcd(self.unit, nbytes)) > 1:
            self.unit //= times
            self.writer, self.readers = self.writer.repeat(times), self.readers.repeat(times)
            self.atomics = {
                times * at + i: x for at, x in self.atomics.items() for i in range(times)
            }

    def entries(self, offset: int, nbytes: int) -> range:
        if (offset | nbytes) % self.unit:
            self._fit(offset | nbytes)
        return range(offset // self.unit, (offset + nbytes) // self.unit)

    def entries_of_rows(self, offsets: Any, nbytes: int) -> Any:
        """For rows of `nbytes`, each aligned to that."""
        self._fit(nbytes)
        return (offsets[:, None] + np.arange(0, nbytes, self.unit)).ravel() // self.unit

    def _name(self, index: int) -> str:
        return self.buffer.name_of(index * self.unit)

    def writes(self, indices: Any) -> list[Access]:
        return [write for write in _distinct(self.writer[indices]) if write]

    def write_if_safe(self, indices: Any, writes: list[Access], clock: VectorClock) -> bool:
        """An equal share by each of `writes`. If one would be a mistake, nothing is noted."""
        earlier = [x for readers in _distinct(self.readers[indices]) for x in readers or ()]
        earlier += filter(None, _distinct(self.writer[indices]))
        if self.atomics or not all(clock.covers(x.agent, x.time) for x in earlier):
            return False
        self.writer[indices] = np.array(writes).repeat(len(indices) // len(writes))
        self.readers[indices] = None
        return True

    def read_one(self, index: int, access: Access, clock: VectorClock) -> None:
        write = self.writer[index]
        if write is None or not clock.covers(write.agent, write.time):
            self._check_read(index, write, access, clock, None)
        if self.atomics:
            self._follow_atomics([index], access, clock)
        self.readers[index] = after(access, clock, self.readers[index])

    def write_one(self, index: int, access: Access, clock: VectorClock) -> None:
        self._check_write(index, self.writer[index], self.readers[index], access, clock)
        if self.atomics:
            self._follow_atomics([index], access, clock)
        self.writer[index], self.readers[index] = access, None

    def update_one(self, index: int, access: Access, clock: VectorClock) -> None:
        """Atomics need no order among themselves, but they do with every other access."""
        self._check_read(index, self.writer[index], access, clock, None)
        self._check_write(index, None, self.readers[index], access, clock)
        self.atomics[index] = after(access, clock, self.atomics.get(index))

    def _follow_atomics(self, indices: Any, access: Access, clock: VectorClock) -> None:
        for index in self.atomics.keys() & set(indices):
            atomics, fences = self.atomics[index], self.buffer.block.cluster.fences
            if fences.follows_all(clock, atomics.latest, access.kind):
                continue
            for atomic in atomics:
                if not clock.covers(atomic.agent, atomic.time):
                    self._race(
                        index, "is used while an atomic may still change it", atomic, access, clock
                    )

    def read(self, indices: Any, access: Access, clock: VectorClock, swizzle: int | None) -> None:
        writes = _distinct(self.writer[indices])
        for write in filter(None, writes):
            self._check_read(int(indices[0]), write, access, clock, swizzle)
        if None in writes:
            raise UnwrittenRead(self, next(i for i in indices if not self.writer[i]), access)
        if self.atomics:
            self._follow_atomics(indices.tolist(), access, clock)
        self._note_readers(indices, access, clock)

    def read_if_safe(self, indices: Any, access: Access, clock: VectorClock) -> bool:
        """An ordinary read, unless it would be a mistake: then nothing is noted."""
        writes = set(self.writer[indices].tolist())
        if (
            self.atomics
            or None in writes
            or not all(clock.covers(write.agent, write.time) for write in writes)
        ):
            return False
        self._note_readers(indices, access, clock)
        return True

    def _note_readers(self, indices: Any, access: Access, clock: VectorClock) -> None:
        before = self.readers[indices]
        now = {earlier: after(access, clock, earlier) for earlier in _distinct(before)}
        if len(now) > 1:
            self.readers[indices] = np.fromiter(map(now.get, before), object, len(before))
        else:
            self.readers[indices] = np.fromiter(now.values(), object, 1)

    def write(self, indices: Any, access: Access, clock: VectorClock) -> None:
        first = int(indices[0])
        for readers in _distinct(self.readers[indices]):
            self._check_write(first, None, readers, access, clock)
        for write in _distinct(self.writer[indices]):
            self._check_write(first, write, None, access, clock)
        if self.atomics:
            self._follow_atomics(indices.tolist(), access, clock)
        self.writer[indices], self.readers[indices] = access, None

    def _check_read(
        self,
        index: int,
        write: Access | None,
        read: Access,
        clock: VectorClock,
        swizzle: int | None,
    ) -> None:
        block = self.buffer.block
        if write is None:
            raise UnwrittenRead(self, index, read)
        if swizzle is not None and write.swizzle not in (None, swizzle):
            block.fail(
                BadAccess,
                f"{self._name(index)} was written with {describe(write.swizzle or 0)} "
                f"but is read with {describe(swizzle)}",
                [write.actor(), read.actor()],
                "give the tile the layout of the tensor map that fills it",
            )
        if not clock.covers(write.agent, write.time):
            self._race(
                index, f"is read while {write.doer} may still be writing it", write, read, clock
            )
        needs_fence = read.kind not in (READ, ATOMIC) and write.kind in (WRITE, COPY)
        if needs_fence and not clock.covers(write.agent, write.published):
            block.fail(
                Race,
                f"a {read.kind} reads {self._name(index)}, but may not see an ordinary write to it",
                [write.actor(), read.actor()],
                "each thread that writes must call fence_proxy_async() after its writes and "
                "before the barrier",
            )

    def _check_write(
        self, index: int, last: Access | None, readers: Any, write: Access, clock: VectorClock
    ) -> None:
        while readers is not None:
            read = readers.latest
            if not clock.covers(read.agent, read.time):
                problem = f"is overwritten while {read.doer} may still be reading it"
                self._race(index, problem, read, write, clock)
            readers = readers.earlier
        if last is not None and not clock.covers(last.agent, last.time):
            problem = f"is overwritten while {last.doer} may still be writing it"
            self._race(index, problem, last, write, clock)

    def _race(
        self, index: int, problem: str, first: Access, second: Access, clock: VectorClock
    ) -> NoReturn:
        block = self.buffer.block
        fix = _ACROSS_BLOCKS if second.origin else advice.for_race(block, first, second, clock)
        block.fail(Race, f"{self._name(index)} {problem}", [first.actor(), second.actor()], fix)

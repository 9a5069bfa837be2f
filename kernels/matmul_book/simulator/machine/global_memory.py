"""Checks each access to global memory against those before it, by any block of the launch.

Clusters mostly run one after another here, and on a GPU at once. So nothing orders one cluster's
accesses after another's, unless a fence and an atomic do: see `fences.py`.
"""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self

import numpy as np

from matmul_book.errors import BadAccess, Race
from matmul_book.layouts.strides import Strided, address_of, allocation_of, restrided, span
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.ptx.machine import Array
from matmul_book.simulator.machine import advice
from matmul_book.simulator.machine.ordering import (
    ATOMIC,
    LOAD,
    READ,
    STORE,
    WRITE,
    Access,
    Accesses,
    VectorClock,
    after,
)

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block

_AS = {READ: READ, LOAD: READ, WRITE: WRITE, STORE: WRITE, ATOMIC: ATOMIC}
_CONFLICTS = {READ: (WRITE, ATOMIC), ATOMIC: (READ, WRITE), WRITE: (READ, ATOMIC, WRITE)}
_LONGEST_LOG = 2**19
_LATE_STORE = (
    "a TMA store is sure to have landed only when the kernel ends: give each store its own "
    "elements, and read them in a later launch"
)
_UNFENCED = (
    "TMA reaches memory by its own path, and fence_proxy_async() covers only shared memory: write "
    "this element in an earlier launch, or after waiting for the load"
)
FILL_FIRST = (
    "a device_array starts as garbage: write each element before it is read, or make the array "
    "with cuda.to_device(np.zeros(...))"
)


class Allocation(np.ndarray):
    """The bytes of a device array. It knows which have been written, from launch to launch."""

    written: bytearray

    def __new__(cls, nbytes: int) -> Self:
        memory = super().__new__(cls, (nbytes,), np.uint8)
        memory.fill(0xFF)  # which is a NaN in every type of float
        memory.written = bytearray(nbytes)
        return memory


class Argument(Protocol):
    """An array that the kernel was given, or a view of one."""

    name: str
    data: Array
    address: int

    def reach(self, pointer: Any, nbytes: int, kind: str) -> Array:
        """The bytes that one load or store touches."""


class GlobalAddress(Protocol):
    @property
    def array(self) -> Argument: ...


class Region:
    """The memory of arguments that overlap. Its history is kept in units of `unit` bytes.

    Most arrays are only read. So until the first write, reads are merely logged.
    """

    def __init__(self, start: int, end: int, arrays: list[tuple[str, Strided]]) -> None:
        self.start, self.end, self.arrays, self.unit = start, end, arrays, CHUNK
        self.history: dict[str, dict[int, Accesses]] = {READ: {}, WRITE: {}, ATOMIC: {}}
        self.log: list[tuple[Any, int, Access]] | None = []
        array = arrays[0][1]
        self.bytes: Any = restrided(
            array, (end - start,), (1,), start - address_of(array), np.dtype("u1")
        )
        self.written = memoryview(b"")  # a mark for each byte; empty if all have been written
        if isinstance(whole := allocation_of(array), Allocation):
            first = start - address_of(whole)
            if whole.written.find(0, first, first + end - start) >= 0:
                self.written = memoryview(whole.written)[first:]

    def note_written(self, address: Any, nbytes: int, writes: bool) -> int | None:
        """Mark a write. For a read, give an address that nothing has written, if there is one."""
        for at in (address,) if type(address) is int else address.ravel().tolist():
            marks = self.written[at - self.start : at - self.start + nbytes]
            if 0 in marks:
                if not writes:
                    return at + bytes(marks).index(0)
                marks[:] = b"\1" * len(marks)
        return None

    def units(self, address: Any, nbytes: int) -> Iterable[int]:
        """The address of each unit in `nbytes` at an address, or at each of an array of them."""
        one = type(address) is int
        if (
            bits := nbytes | (address if one else int(np.bitwise_or.reduce(address, None)))
        ) % self.unit:
            self._split(math.gcd(bits, self.unit))
        if one:
            return range(address, address + nbytes, self.unit)
        return (address.reshape(-1, 1) + np.arange(0, nbytes, self.unit)).ravel().tolist()

    def _split(self, unit: int) -> None:
        for kind, found in self.history.items():
            steps = range(0, self.unit, unit)
            self.history[kind] = {at + i: x for at, x in found.items() for i in steps}
        self.unit = unit

    def sum_up_log(self) -> None:
        """A cluster has ended. To later ones, one of an element's readers is like another."""
        for address, nbytes, read in self.log or ():
            units = self.units(address, nbytes)
            self.history[READ].update(dict.fromkeys(units, Accesses(read, None)))
        self.log = self.log and []

    def stop_logging(self, nothing: VectorClock) -> None:
        for address, nbytes, read in self.log or ():
            for at in self.units(address, nbytes):
                self.history[READ][at] = after(read, nothing, self.history[READ].get(at))
        self.log = None

    def name_at(self, address: int) -> str:
        """The element at an address, as one of the kernel's arguments has it."""
        for name, array in self.arrays:
            index, rest = [0] * len(array.shape), address - span(array)[0]
            for axis in np.argsort(np.abs(array.strides))[::-1]:
                if (stride := array.strides[axis]) and array.shape[axis] > 1:
                    steps, rest = divmod(rest, abs(stride))
                    index[axis] = steps if stride > 0 else array.shape[axis] - 1 - steps
            if rest < array.dtype.itemsize and all(
                0 <= i < n for i, n in zip(index, array.shape, strict=True)
            ):
                return f"{name}[{', '.join(map(str, index))}]"
        return self.arrays[0][0]


class GlobalMemory:
    def __init__(self, arrays: list[tuple[str, Strided]]) -> None:
        groups: list[Any] = []
        for name, array in sorted(arrays, key=lambda item: span(item[1])):
            start, end = span(array)
            if groups and start < groups[-1][1]:
                groups[-1][1] = max(groups[-1][1], end)
                groups[-1][2].append((name, array))
            elif start < end:
                groups.append([start, end, [(name, array)]])
        self._regions = [Region(*group) for group in groups]
        self._starts = [region.start for region in self._regions]
        self._unchanged: list[Callable[[], None]] = []

    def region_at(self, address: int) -> Region | None:
        """None for an array that is no argument: it is a constant."""
        i = bisect.bisect(self._starts, address) - 1
        return self._regions[i] if i >= 0 and address < self._regions[i].end else None

    def touch(
        self, block: "Block", access: Access, clock: VectorClock, address: Any, nbytes: int
    ) -> None:
        """Call it just before the access is made."""
        if self._unchanged:
            self.check_writes()
        region = self.region_at(address if type(address) is int else int(address.flat[0]))
        if region is None:
            return
        kind, access.cluster, access.origin = _AS[access.kind], block.cluster.number, block.name
        if region.written and (at := region.note_written(address, nbytes, kind == WRITE)):
            problem = f"{region.name_at(at)} is read, but nothing has written it yet"
            block.fail(BadAccess, problem, [replace(access, origin=None).actor()], FILL_FIRST)
        if region.log is not None:
            if kind == READ and len(region.log) < _LONGEST_LOG:
                region.log.append((address, nbytes, access))
                return
            region.stop_logging(VectorClock(-1, block.blank_clock))
        units, alone = region.units(address, nbytes), Accesses(access, None)
        for other in _CONFLICTS[kind]:
            if found := region.history[other]:
                for at in filter(found.__contains__, units):
                    self._check(block, region, at, found[at], access, clock)
        mine = region.history[kind]
        for at in units:
            mine[at] = after(access, clock, mine[at]) if at in mine else alone

    def _check(
        self,
        block: "Block",
        region: Region,
        at: int,
        earlier: Accesses,
        access: Access,
        clock: VectorClock,
    ) -> None:
        if access.kind == LOAD and earlier.latest.kind != STORE:
            actors = [earlier.latest.actor(), access.actor()]
            problem = (
                f"a TMA load reads {region.name_at(at)}, but may not see an ordinary write to it"
            )
            block.fail(Race, problem, actors, _UNFENCED)
        fences = block.cluster.fences
        if fences.follows_all(clock, earlier.latest, access.kind):
            return
        follows = (fences.follows(clock, x) for x in earlier)
        if _AS[earlier.latest.kind] == WRITE and _AS[access.kind] != WRITE and any(follows):
            return  # writes that have no order among themselves wrote the same value
        for first in earlier:
            if fences.follows(clock, first):
                continue
            if _AS[first.kind] == _AS[access.kind]:
                return self._require_same_value(block, region, at, first, access, clock)
            _race(block, region.name_at(at), first, access, clock)

    def _require_same_value(
        self,
        block: "Block",
        region: Region,
        at: int,
        first: Access,
        second: Access,
        clock: VectorClock,
    ) -> None:
        """Two writes of the same bits need no order. That shows once the second is made."""
        unit = region.bytes[at - region.start :][: region.unit]
        before = unit.tobytes()

        def check() -> None:
            if unit.tobytes() != before:
                _race(block, region.name_at(at), first, second, clock)

        self._unchanged.append(check)

    def check_writes(self) -> None:
        checks, self._unchanged = self._unchanged, []
        for check in checks:
            check()

    def end_cluster(self) -> None:
        for region in self._regions:
            region.sum_up_log()


def _race(block: "Block", name: str, first: Access, second: Access, clock: VectorClock) -> NoReturn:
    across = first.origin != second.origin
    late = first.kind == STORE and not across
    fix = _LATE_STORE if late else advice.for_race(block, first, second, clock)
    doing = {READ: "reading", WRITE: "writing", ATOMIC: "changing"}[_AS[first.kind]]
    done = {READ: "read", WRITE: "overwritten", ATOMIC: "changed"}[_AS[second.kind]]
    who = f"block {first.origin}" if across else first.doer
    actors = [(x if across else replace(x, origin=None)).actor() for x in (first, second)]
    block.fail(Race, f"{name} is {done} while {who} may still be {doing} it", actors, fix)

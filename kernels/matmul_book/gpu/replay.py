"""The allocations and launches of one call, kept to be done again with other values."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from matmul_book.gpu import driver
from matmul_book.gpu.launch import Prepared
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.ptx.part import Part
from matmul_book.ptx.reach import Reach

Numbers = Sequence[np.generic | None]  # of a call. None stands for one that its kernels leave out.


@dataclass
class Tape:
    """What a workspace did, in order."""

    scratch: list[DeviceArray] = field(default_factory=list)
    launches: list[Prepared] = field(default_factory=list)
    reaches: list[Reach] | None = None  # what their kernels read, if that is to be watched


class Holes(NamedTuple):
    """The parameters of a launch that a replay fills in, each by its place in the launch."""

    addresses: list[tuple[int, int, int]]  # place, which array, and how many bytes into it
    scalars: list[tuple[int, int]]  # place, and which of the call's numbers
    sizes: list[tuple[int, int]]  # place, and the size that it was planned for


class Shape(NamedTuple):
    """What a launch needs at another size, beside the sizes themselves."""

    grid: tuple[int, ...]
    cluster: int = 1
    last: Any = (ctypes.c_uint64 * 0)()  # its last parameters: see `packed`
    boxes: Sequence[tuple[int, int]] = ()  # for its first tensor maps
    promotion: int | None = None  # for the same


def packed(part: Part) -> Any:
    """The parameters of a part that holds only integers. The narrow ones are read in part."""
    numbers = _integers(vars(part).values(), [])
    return (ctypes.c_uint64 * len(numbers))(*numbers)


def _integers(values: Iterable[object], found: list[int]) -> list[int]:
    """The leaves that `structure.flatten` would give, without the time for their structure."""
    for value in values:
        if isinstance(value, int):
            found.append(value)
        elif isinstance(value, tuple | Part):
            _integers(value if isinstance(value, tuple) else vars(value).values(), found)
    return found


class Replay:
    """Launches with holes in them. It keeps no array alive.

    Its arrays are the call's own, and then scratch arrays of these many bytes.
    """

    def __init__(
        self, launches: list[Prepared], holes: list[Holes], arrays: int, scratch: list[int]
    ) -> None:
        self._launches, self._holes, self._arrays, self._scratch = launches, holes, arrays, scratch
        self._nowhere = [-1] * (arrays + len(scratch))
        self._addresses = self._nowhere  # those that the last run wrote
        self._numbers: Numbers | None = None  # likewise
        self._lock = threading.Lock()  # the parameters are changed in place
        self._pointers: list[tuple[Callable[[int], None], int, int]] = []
        self._scalars: list[tuple[Any, int]] = []
        for launch, (addresses, scalars, _) in zip(launches, holes, strict=True):
            for place, array, offset in addresses:
                self._pointers.append((launch.parameters[place].point_at, array, offset))
            for place, which in scalars:
                self._scalars.append((launch.parameters[place], which))

    @classmethod
    def of(
        cls,
        tape: Tape,
        arrays: Sequence[DeviceArray],
        numbers: Numbers = (),
        sizes: Sequence[int] = (),
    ) -> "Replay":
        """It takes the tape's launches over.

        Args:
            arrays: Each array in a launch has the owner of one of these, or of a scratch array.
            numbers: The very NumPy scalars that the launches were given.
            sizes: Those that `resized` will change. No other parameter may equal one of them.
        """
        bases = {x.owner: (i, x.pointer) for i, x in enumerate((*arrays, *tape.scratch))}
        which = {id(x): i for i, x in enumerate(numbers) if x is not None}
        holes = [Holes([], [], []) for _ in tape.launches]
        for launch, found in zip(tape.launches, holes, strict=True):
            for place, source in enumerate(launch.sources):
                if isinstance(source, DeviceArray):
                    array, start = bases[source.owner]
                    found.addresses.append((place, array, source.pointer - start))
                elif id(source) in which:
                    found.scalars.append((place, which[id(source)]))
                elif sizes and isinstance(source, int | np.integer) and source in sizes:
                    found.sizes.append((place, int(source)))
            launch.sources = ()
        assert len({i for found in holes for _, i in found.scalars}) == len(which)
        scratch = [array.size * array.dtype.itemsize for array in tape.scratch]
        return cls(tape.launches, holes, len(arrays), scratch)

    def resized(
        self, sizes: Mapping[int, int], shapes: Sequence[Shape], scratch: list[int]
    ) -> "Replay":
        """A copy, with `sizes[x]` for each size x. That is much quicker than planning it."""
        launches = [
            _resized(launch, holes, sizes, shape)
            for launch, holes, shape in zip(self._launches, self._holes, shapes, strict=False)
        ]
        return Replay(launches, self._holes, self._arrays, scratch)

    def run(
        self,
        addresses: list[int],
        numbers: Numbers,
        stream: int,
        scratch: Callable[[Any, int], tuple[int, object]],
        like: object,
    ) -> None:
        """`scratch(like, nbytes)` gives an address, and what keeps it until this returns.

        It takes the list of `addresses` over.
        """
        kept = []
        for nbytes in self._scratch:
            address, memory = scratch(like, nbytes)
            addresses.append(address)
            kept.append(memory)
        with self._lock:
            if addresses != (before := self._addresses):
                self._addresses = self._nowhere  # until all the pointers agree
                for point_at, i, offset in self._pointers:
                    if addresses[i] != before[i]:
                        point_at(addresses[i] + offset)
                self._addresses = addresses
            if numbers is not self._numbers:
                self._set(numbers)
            for launch in self._launches:
                launch.start(stream)

    def _set(self, numbers: Any) -> None:
        self._numbers = None  # until all the parameters agree
        for parameter, i in self._scalars:
            raw = isinstance(parameter, ctypes.Array)  # a kernel's own argument, and not a part's
            parameter.value = numbers[i].tobytes() if raw else numbers[i].item()
        self._numbers = numbers


def _resized(old: Prepared, holes: Holes, sizes: Mapping[int, int], shape: Shape) -> Prepared:
    """It shares the parameters that are no holes with `old`."""
    parameters, table = old.parameters.copy(), type(old.table).from_buffer_copy(old.table)
    boxes = list(shape.boxes)
    new: driver.Pointer | driver.TensorMap
    for place, _, _ in holes.addresses:
        if isinstance(pointer := parameters[place], driver.TensorMap):
            new = pointer.resized(sizes, boxes.pop(0) if boxes else None, shape.promotion)
        else:
            new = driver.Pointer()
        parameters[place], table[place] = new, driver.address_of_parameter(new)
    for place, value in (*holes.scalars, *[(place, sizes[x]) for place, x in holes.sizes]):
        parameters[place] = type(parameters[place])(value)  # a scalar's is written at each run
        table[place] = ctypes.addressof(parameters[place])
    start = ctypes.addressof(shape.last)
    table[len(table) - len(shape.last) :] = range(start, start + ctypes.sizeof(shape.last), 8)
    table.keeps = shape.last
    sides, shared = shape.grid + old.sides[3:], old.dynamic_shared
    return Prepared(
        old.ordinal, old.function, sides, shared, shape.cluster, old.overlap, parameters, table
    )

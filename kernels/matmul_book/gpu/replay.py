"""The allocations and launches of one call, kept to be done again at new addresses."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from matmul_book.gpu import driver
from matmul_book.gpu.launch import Pointer, Prepared, Scalar
from matmul_book.gpu.matrix import DeviceArray


@dataclass
class Tape:
    """What a workspace did, in order."""

    scratch: list[DeviceArray] = field(default_factory=list)
    launches: list[Prepared] = field(default_factory=list)
    pointers: list[Pointer] = field(default_factory=list)
    scalars: list[Scalar] = field(default_factory=list)


Uses = list[list[tuple[Any, int]]]  # for each array: the parameters that point into it, and how far


class Replay:
    """Launches, with each address expressed as an offset into one of the call's arrays.

    The call's own arrays come first, and then its workspaces, which have these `sizes`. `scalars`
    has the parameters that hold the call's numbers, each with that number's place.
    """

    def __init__(
        self,
        launches: list[Prepared],
        uses: Uses,
        sizes: list[int],
        scalars: list[tuple[Any, int]],
        ordinal: int,
    ) -> None:
        self._launches, self._uses, self._sizes, self._scalars = launches, uses, sizes, scalars
        self._addresses, self._ordinal = [-1] * len(uses), ordinal
        self._numbers: tuple[Any, ...] | None = None  # those that the last run wrote
        self._lock = threading.Lock()  # the parameters are changed in place

    @classmethod
    def of(
        cls, tape: Tape, arrays: list[DeviceArray], numbers: tuple[Any, ...], ordinal: int
    ) -> "Replay":
        """`numbers` are the very NumPy scalars that the launches got, or None for one they lack."""
        uses = [
            [(p, x.pointer - base.pointer) for p, x in tape.pointers if x.owner is base.owner]
            for base in (*arrays, *tape.scratch)
        ]
        assert sum(map(len, uses)) == len(tape.pointers)
        scalars = [(p, i) for p, x in tape.scalars for i, y in enumerate(numbers) if x is y]
        assert len({i for _, i in scalars}) == sum(x is not None for x in numbers)
        sizes = [array.size * array.dtype.itemsize for array in tape.scratch]
        return cls(tape.launches, uses, sizes, scalars, ordinal)

    def run(
        self,
        addresses: list[int],
        numbers: tuple[Any, ...],
        stream: int,
        scratch: Callable[..., Any],
        like: Any,
    ) -> None:
        """`scratch(like, nbytes)` gives an address, and what keeps it until this returns."""
        if self._sizes:
            kept = [scratch(like, nbytes) for nbytes in self._sizes]
            addresses += [address for address, _ in kept]
        with self._lock:
            if addresses != self._addresses:
                self._move_to(addresses)
            if numbers is not self._numbers:
                self._numbers = None  # until all the parameters agree
                for parameter, i in self._scalars:
                    parameter.value = numbers[i].item()
                self._numbers = numbers
            for launch in self._launches:
                launch.start(stream)

    def _move_to(self, addresses: list[int]) -> None:
        for i, address in enumerate(addresses):
            if address != self._addresses[i]:
                self._addresses[i] = -1  # until all its uses agree
                for parameter, offset in self._uses[i]:
                    driver.repoint(self._ordinal, parameter, address + offset)
                self._addresses[i] = address

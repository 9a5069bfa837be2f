"""A block's shared memory: real bytes, in buffers that carry the kernel's names."""

import bisect
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.errors import BadAccess
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.swizzle import CHUNK, alignment, describe
from matmul_book.ptx.machine import Array
from matmul_book.simulator.machine.hazards import History
from matmul_book.simulator.machine.ordering import Access, VectorClock
from matmul_book.simulator.source import Site, here, name_of

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block

_FIRST_ADDRESS = 1024  # the hardware keeps the first KiB for itself
_GARBAGE = 0xFF  # NaN in every float type


class Buffer:
    """One allocation: `count` pieces of `nbytes`."""

    def __init__(
        self, block: "Block", name: str, start: int, nbytes: int, count: int, itemsize: int
    ) -> None:
        self.block, self.name, self.start, self.end = block, name, start, start + nbytes * count
        self.piece_bytes, self.count, self.itemsize = nbytes, count, itemsize
        self.bytes = np.full(nbytes * count, _GARBAGE, np.uint8)
        self.shape: tuple[int, ...] | None = None  # if the kernel indexes it as an array
        self.history = History(self) if block.checks else None

    def name_at(self, address: int) -> str:
        piece = (address - self.start) // self.piece_bytes
        return f"{self.name}[{piece}]" if self.count > 1 else self.name

    def name_of(self, offset: int) -> str:
        """An array's element, or else the piece that this byte is in."""
        if self.shape and (index := offset // self.itemsize) < math.prod(self.shape):
            return f"{self.name}[{', '.join(map(str, np.unravel_index(index, self.shape)))}]"
        return self.name_at(self.start + offset)


class Cells:
    """Some elements of one buffer, in any arrangement."""

    def __init__(self, buffer: Buffer, addresses: Array, dtype: DType, swizzle: int | None) -> None:
        self.buffer, self.dtype, self.swizzle = buffer, dtype, swizzle
        self.nbytes = addresses.size * dtype.itemsize
        self.name = buffer.name_at(int(addresses.flat[0]))
        self._offsets = addresses - buffer.start
        self._index = self._offsets >> dtype.itemsize.bit_length() - 1

    def _elements(self) -> Array:
        whole = len(self.buffer.bytes) // self.dtype.itemsize * self.dtype.itemsize
        return self.buffer.bytes[:whole].view(self.dtype)

    def get(self) -> Array:
        return self._elements()[self._index]

    def set(self, values: Array) -> None:
        self._elements()[self._index] = values

    def _tracked(self, history: History) -> Array:
        """TMA and wgmma always take whole chunks."""
        return history.entries_of_rows(self._offsets[self._offsets & CHUNK - 1 == 0], CHUNK)

    def note_read(self, access: Access, clock: VectorClock) -> None:
        if self.buffer.history:
            self.buffer.history.read(
                self._tracked(self.buffer.history), access, clock, self.swizzle
            )

    def writes(self) -> list[Access]:
        """The accesses that last wrote these cells."""
        history = self.buffer.history
        return history.writes(self._tracked(history)) if history else []

    def note_write(self, access: Access, clock: VectorClock) -> None:
        if self.buffer.history:
            self.buffer.history.write(self._tracked(self.buffer.history), access, clock)


class SharedMemory:
    def __init__(self, block: "Block") -> None:
        self.block = block
        self._buffers: list[Buffer] = []
        self._by_site: dict[Any, Buffer] = {}
        self._end = _FIRST_ADDRESS
        self.has_parts = False  # whether a part has set any aside
        nbytes = block.grid.shared_bytes
        self.dynamic = self._add("dynamic shared memory", nbytes, 1, CHUNK, 1) if nbytes else None

    @property
    def nbytes(self) -> int:
        return self._end - _FIRST_ADDRESS

    def allocate(
        self, key: Any, site: Site, nbytes: int, count: int, align: int, dtype: DType
    ) -> Buffer:
        """The first thread to come with `key` makes the buffer, and the rest get the same one."""
        if key not in self._by_site:
            self._by_site[key] = self._add(name_of(site), nbytes, count, align, dtype.itemsize)
        return self._by_site[key]

    def _add(self, name: str, nbytes: int, count: int, align: int, itemsize: int) -> Buffer:
        start = round_up(self._end, align)
        self._end = start + nbytes * count
        if self.nbytes > self.block.arch.shared_bytes:
            raise ValueError(self.block.arch.too_much_shared(self.nbytes))
        self._buffers.append(Buffer(self.block, name, start, nbytes, count, itemsize))
        return self._buffers[-1]

    def find(self, who: str, first: int, end: int, align: int) -> Buffer:
        """The buffer that holds the bytes from `first` up to `end`."""
        position = bisect.bisect(self._buffers, first, key=lambda buffer: buffer.start) - 1
        buffer = self._buffers[position] if position >= 0 else None
        if buffer is None or end > buffer.end:
            where = f"{end - buffer.end:,} bytes past the end of {buffer.name}" if buffer else ""
            self.block.fail(
                BadAccess,
                f"an access reaches {where or 'outside all shared memory'}",
                [(who, here())],
                "check the index, and that the tile is no larger than its buffer",
            )
        if first % align:
            self.block.fail(
                BadAccess,
                f"an access to {buffer.name_at(first)} is {first % align} bytes past a multiple "
                f"of {align}",
                [(who, here())],
                f"this instruction's address must be a multiple of {align}",
            )
        return buffer

    def tile(self, who: str, start: int, addresses: Array, dtype: DType, swizzle: int) -> Cells:
        """Cells that TMA or wgmma reach through a swizzle whose pattern begins at `start`."""
        self.require_aligned(who, start, swizzle)
        return self.cells(who, addresses, dtype, swizzle)

    def require_aligned(self, who: str, start: int, swizzle: int) -> None:
        if start % alignment(swizzle):
            name = self.find(who, start, start + 1, 1).name_at(start)
            self.block.fail(
                BadAccess,
                f"a tile in {name} starts {start % alignment(swizzle)} bytes past a multiple of "
                f"{alignment(swizzle)}",
                [(who, here())],
                f"a tile with {describe(swizzle)} must start on a multiple of "
                f"{alignment(swizzle)} bytes, as those from shared_tile do",
            )

    def cells(self, who: str, addresses: Array, dtype: DType, swizzle: int | None = None) -> Cells:
        first, last = int(addresses.min()), int(addresses.max())
        buffer = self.find(who, first, last + dtype.itemsize, dtype.itemsize)
        return Cells(buffer, addresses, dtype, swizzle)

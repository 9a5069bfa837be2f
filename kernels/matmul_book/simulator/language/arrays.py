"""The arrays that a simulated kernel indexes: global, shared and local, all bounds-checked."""

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from matmul_book.errors import BadAccess
from matmul_book.layouts.dtypes import FLOAT8S, DType, round_to_fp8
from matmul_book.layouts.strides import address_of, allocation_of, dense_order
from matmul_book.ptx.machine import Array
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.array_methods import ArrayMethods, Record, copy_record
from matmul_book.simulator.language.number_types import (
    F64,
    INTEGERS,
    OF_DTYPE,
    ScalarType,
    cast_to,
    kind_of,
    type_name,
)
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.ordering import READ, WRITE
from matmul_book.simulator.machine.shared import Buffer
from matmul_book.simulator.source import Site, name_of

WHOLE_INDEX = (
    "divide with // and not /, or convert with int(). A variable that is a float on any path is "
    "one on all of them"
)
_WMMA_ALIGNMENT = 32
_PYTHON_KINDS = frozenset({*INTEGERS, F64, bool})


def _is_field(index: tuple[Any, ...]) -> bool:
    return len(index) == 1 and type(index[0]) is str


class LocalArray(ArrayMethods):
    """One thread's own array, and the base of the other two kinds."""

    def __init__(self, name: str, data: Array) -> None:
        self.name, self.data = name, data
        self.shape, self.strides, self.dtype = data.shape, data.strides, data.dtype
        self.size, self.ndim, self.itemsize = data.size, data.ndim, data.itemsize
        self._kind: ScalarType = OF_DTYPE.get(data.dtype)
        self._records = data.dtype.names is not None
        self._plain = self._kind in _PYTHON_KINDS

    @staticmethod
    def declared(site: Site, shape: tuple[int, ...], dtype: DType) -> "LocalArray":
        """A declaration is one piece of memory, however often its thread comes to it."""
        thread, name = running(), name_of(site)
        key, arrays = (thread.index, site, shape, dtype), thread.block.arrays
        data = np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)
        if not thread.block.checks:
            return LocalArray(name, arrays.setdefault(key, data))
        arrays.get(key, bytearray()).clear()  # which tells the earlier array that it is replaced
        arrays[key] = bytearray(data.nbytes)
        return _WatchedArray(name, data, data, arrays[key])

    def __getitem__(self, index: Any) -> Any:
        index = index if type(index) is tuple else (index,)
        if not self._is_element(index):
            index = self.checked(index)
            if not self._is_element(index):
                return self._like(self.data[index[0] if _is_field(index) else index])
        if self._records:
            return Record(self, index)
        self.note(index, READ)
        return self._kind(self.data.item(index)) if self._plain else self.data[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        index = index if type(index) is tuple else (index,)
        if not self._is_element(index):
            index = self.checked(index)
            if not self._is_element(index):
                if isinstance(value, LocalArray):  # Numba would copy it first, to new memory
                    problem = f"a kernel cannot assign the array {value.name} to a slice"
                    refuse(NotImplementedError, problem, "copy the elements in a `for` loop")
                self[index].set_each(lambda x: x, value)
                return
        if self._records:
            copy_record(value, Record(self, index))
            return
        if self._kind and type(value) is not self._kind:
            value = cast_to(self._kind)(value)
        elif self.itemsize == 1 and self.dtype in FLOAT8S and type(value) is not self.dtype.type:
            value = round_to_fp8(value, self.dtype)
        self.note(index, WRITE)
        self.data[index] = value

    def _is_element(self, index: tuple[Any, ...]) -> bool:
        """Whether it is plain integers, one for each dimension, and all in bounds."""
        for i, size in zip(index, self.shape):  # noqa: B905 (an index may be partial)
            if type(i) not in INTEGERS or not -size <= i < size:
                return False
        return len(index) == self.ndim

    def checked(self, index: tuple[Any, ...]) -> tuple[Any, ...]:
        """Any index that a kernel may use, with plain integers in it."""
        if _is_field(index) and index[0] in (self.dtype.names or ()):
            return index
        index = tuple(map(self._index_part, index))
        sides = [i for i in index if i is not ...]
        if len(sides) > self.ndim:
            self.out_of_bounds(index)
        if ... in index:
            before = index.index(...)
            sides[before:before] = [slice(None)] * (self.ndim - len(sides))
        for i, size in zip(sides, self.shape, strict=False):
            if type(i) is int and not -size <= i < size:
                self.out_of_bounds(index)
        return index

    def _index_part(self, part: Any) -> Any:
        if type(part) is slice:
            ends = part.start, part.stop, part.step
            return slice(*(None if x is None else self._index_part(x) for x in ends))
        if part is ...:
            return part
        if kind_of(part) not in INTEGERS:
            problem = f"an index of {self.name} must be an integer, not {type_name(part)}"
            fix = WHOLE_INDEX if kind_of(part) else "give an integer or a slice for each dimension"
            refuse(TypeError, problem, fix)
        return int(part)

    def _like(self, view: Array) -> Self:
        return type(self)(self.name, view)

    def note(self, index: tuple[int, ...], kind: str) -> None:
        pass

    def out_of_bounds(self, index: tuple[Any, ...]) -> NoReturn:
        refuse(
            BadAccess,
            f"{self.name}[{', '.join(map(str, index))}] is outside its shape {self.shape}",
            "test the index against the shape first: a GPU checks nothing, and would touch "
            "whatever lies there",
        )


class _WatchedArray(LocalArray):
    """A local array, or a view of one, that knows which bytes of the whole have been written."""

    def __init__(self, name: str, data: Array, whole: Array, written: bytearray) -> None:
        super().__init__(name, data)
        self._whole, self._written = whole, written
        self._offset = 0 if data is whole else address_of(data) - address_of(whole)

    def _like(self, view: Array) -> Self:
        return type(self)(self.name, view, self._whole, self._written)

    def note(self, index: tuple[int, ...], kind: str) -> None:
        if not self._written:
            refuse(
                BadAccess,
                f"{self.name} is used as an earlier iteration of the loop left it, but on a GPU "
                "its declaration gives the same memory in every iteration",
                "declare two arrays before the loop, and swap them at the end of each iteration",
            )
        start = self._offset
        for i, size, stride in zip(index, self.shape, self.strides):  # noqa: B905 (hot)
            start += int(i) % size * stride
        end = start + self.itemsize
        if kind == WRITE:
            self._written[start:end] = b"\1" * self.itemsize
        elif 0 in self._written[start:end]:
            element = np.unravel_index(start // self._whole.itemsize, self._whole.shape)
            name = f"{self.name}[{', '.join(map(str, element))}]"
            fix = "a local array starts with whatever its memory held: set each element first"
            refuse(BadAccess, f"{name} is read, but nothing has written it", fix)


@dataclass(frozen=True)
class Pointer:
    """An address in global memory that remembers its array."""

    array: "ArgumentArray"
    index: tuple[int, ...]
    extra_bytes: int = 0

    def __add__(self, nbytes: int) -> "Pointer":
        return replace(self, extra_bytes=self.extra_bytes + nbytes)

    def gather(self, offsets: Array) -> Array:
        """The tile whose elements lie these many places further on in memory."""
        return self.array.data[self._tile(offsets, READ)]

    def scatter(self, offsets: Array, values: Array) -> None:
        self.array.data[self._tile(offsets, WRITE)] = values

    def _tile(self, offsets: Array, kind: str) -> Any:
        array, thread = self.array, running()
        corner = tuple(i + side - 1 for i, side in zip(self.index, offsets.shape, strict=True))
        if min(self.index) < 0 or any(map(operator.ge, corner, array.shape)):
            array.out_of_bounds(self.index if min(self.index) < 0 else corner)
        start = int(np.dot(self.index, array.strides)) + self.extra_bytes
        if (start | max(array.strides)) % _WMMA_ALIGNMENT:
            refuse(
                BadAccess,
                f"the tile at {array.name}{list(self.index)} has lines that do not start on "
                f"multiples of {_WMMA_ALIGNMENT} bytes",
                "WMMA needs that of the tile's corner and of the array's line length",
            )
        thread.touch_global(
            kind, array, array.address + start + offsets * array.itemsize, array.itemsize
        )
        return np.unravel_index(start // array.itemsize + offsets, array.shape, array.order)


class ArgumentArray(LocalArray):
    def __init__(self, name: str, data: Array) -> None:
        super().__init__(name, data)
        self.address = address_of(data)

    @cached_property
    def origin(self) -> int:
        """The address of the array that this is a view of, or its own."""
        return address_of(allocation_of(self.data))

    @property
    def order(self) -> Any:
        return dense_order(self.data)

    def note(self, index: tuple[int, ...], kind: str) -> None:
        address = self.address
        for i, size, stride in zip(index, self.shape, self.strides):  # noqa: B905 (hot)
            address += i % size * stride
        running().touch_global(kind, self, address, self.itemsize)

    def address_of(self, *index: int) -> Pointer:
        return Pointer(self, index)

    @property
    def broadcast_sides(self) -> tuple[bool, ...]:
        return tuple(stride == 0 for stride in self.strides[-2:])

    def reach(self, pointer: Pointer, nbytes: int, kind: str) -> Array:
        """The bytes that one load or store touches: neighbours along a contiguous dimension."""
        index, count = list(pointer.index), max(1, nbytes // self.itemsize)
        sides = (i for i in reversed(range(self.ndim)) if self.shape[i] > 1)
        axis = next((i for i in sides if self.strides[i] == self.itemsize), self.ndim - 1)
        onward, inside = divmod(pointer.extra_bytes, self.itemsize)
        first = index[axis] + onward
        for index[axis] in first + count - 1, first:
            if min(index) < 0 or not self._is_element(tuple(map(int, index))):
                self.out_of_bounds(tuple(index))
        line: Any = *index[:axis], slice(first, first + count), *index[axis + 1 :]
        target = self.data[line]
        if (address_of(target) + inside) % nbytes or not target.flags.c_contiguous:
            refuse(
                BadAccess,
                f"a {nbytes}-byte {'load from' if kind == READ else 'store to'} {self.name}{index} "
                f"is not on {nbytes} contiguous, aligned bytes of it",
                f"use a row-major array whose rows start on multiples of {nbytes} bytes",
            )
        running().touch_global(kind, self, address_of(target) + inside, nbytes)
        return target.view(np.uint8)[inside : inside + nbytes]


class SharedArray(LocalArray):
    def __init__(self, buffer: Buffer, data: Array) -> None:
        super().__init__(buffer.name, data)
        self._buffer = buffer
        self._offset = address_of(data) - address_of(buffer.bytes)

    def address_of(self, *index: int) -> int:
        return self._buffer.start + self._offset + int(np.dot(index, self.strides))

    def _like(self, view: Array) -> Self:
        return type(self)(self._buffer, view)

    def note(self, index: tuple[int, ...], kind: str) -> None:
        offset = self._offset
        for i, size, stride in zip(index, self.shape, self.strides):  # noqa: B905 (hot)
            offset += i % size * stride
        running().touch_shared(kind, self._buffer, offset, self.itemsize)

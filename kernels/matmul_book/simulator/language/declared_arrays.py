"""The arrays that a kernel declares: `cuda.shared.array`, `local.array` and `const.array_like`."""

import math
import operator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from matmul_book.errors import BadAccess
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import STATIC_SHARED_BYTES
from matmul_book.layouts.strides import address_of
from matmul_book.ptx.dynamic_shared import NO_BYTES, WITH_PARTS
from matmul_book.ptx.machine import Array
from matmul_book.simulator.diagnosis import not_simulated, refuse
from matmul_book.simulator.language.arrays import LocalArray, SharedArray
from matmul_book.simulator.language.functions import FUNCTIONS
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.ordering import READ, WRITE
from matmul_book.simulator.machine.shared import Buffer
from matmul_book.simulator.source import Site, here, name_of

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

_POINTER_BYTES = 8
# The most bytes that a kernel may declare in each kind of memory, and where more can go.
_LIMITS = {
    "shared": (STATIC_SHARED_BYTES, "dynamic shared memory and shared_tiles can take more"),
    "local": (512 * 1024, "pass a larger array as an argument, with a row for each thread"),
    "constant": (64 * 1024, "pass a larger array as an argument"),
}


def _checked(name: str, shape: Any, dtype: Any, alignment: Any) -> tuple[tuple[int, ...], DType]:
    sides = shape if isinstance(shape, tuple) else (shape,)
    if not all(isinstance(side, int | np.integer) for side in sides):
        fix = "give a whole number, or a tuple of them; divide with //"
        refuse(TypeError, f"a {name} cannot have the shape {shape}", fix)
    sides = tuple(map(int, sides))
    if min(sides, default=1) < 1 and (name, sides) != ("cuda.shared.array", (0,)):
        refuse(ValueError, f"a {name} cannot have the shape {sides}", "make each side at least 1")
    if alignment is not None and (alignment < _POINTER_BYTES or alignment & (alignment - 1)):
        fix = f"give a power of two, from {_POINTER_BYTES} up"
        refuse(ValueError, f"a {name} cannot have the alignment {alignment}", fix)
    if any(dtype is FUNCTIONS[x] for x in (bool, int, float, complex)):
        fix = "name a type with its size, such as np.float32, np.int32 or np.bool_"
        refuse(TypeError, f"a {name} cannot hold one of Python's own types", fix)
    try:
        return sides, np.dtype(dtype)
    except (TypeError, ValueError):
        not_simulated(f"{name} of anything but numbers and records")


def _require_fits(memory: str, nbytes: int) -> None:
    limit, fix = _LIMITS[memory]
    if nbytes > limit:
        problem = f"a kernel's {memory} arrays hold at most {limit:,} bytes in all, not {nbytes:,}"
        refuse(ValueError, problem, fix)


def require_numbas_launch_fits(nbytes: int) -> None:
    """It never asks the driver for more, so static and dynamic shared memory have one limit."""
    if nbytes > STATIC_SHARED_BYTES:
        problem = f"Numba's launch has at most {STATIC_SHARED_BYTES:,} shared bytes, not {nbytes:,}"
        refuse(ValueError, problem, "use fewer, or mb.Launch(..., shared_bytes=n)")


def local_array(shape: Any, dtype: Any, alignment: int | None = None) -> LocalArray:
    shape, dtype = _checked("cuda.local.array", shape, dtype, alignment)
    _require_fits("local", math.prod(shape) * dtype.itemsize)
    return LocalArray.declared(here(), shape, dtype)


def shared_array(shape: Any, dtype: Any, alignment: int | None = None) -> SharedArray:
    shape, dtype = _checked("cuda.shared.array", shape, dtype, alignment)
    thread = running()
    if shape == (0,):
        return _dynamic_array(thread, dtype)
    arrays, site = thread.block.arrays, here()
    if site not in arrays:
        _require_fits("shared", nbytes := math.prod(shape) * dtype.itemsize)
        buffer = thread.buffer(nbytes, 1, alignment or dtype.alignment, dtype)
        buffer.shape, writers = shape, arrays.setdefault(buffer, {})
        _require_fits("shared", sum(len(x.bytes) for x in arrays if isinstance(x, Buffer)))
        if thread.block.grid.by_numba:
            require_numbas_launch_fits(thread.block.shared.nbytes)
        data = buffer.bytes.view(dtype).reshape(shape)
        if len(site) > 1 and thread.block.checks:
            arrays[site] = _OfOneCall(buffer, data, site, writers)
        else:
            arrays[site] = SharedArray(buffer, data)
    array: SharedArray = arrays[site]
    if (array.shape, array.dtype) != (shape, dtype):
        refuse(
            TypeError,
            f"{array.name} is both {array.shape} of {array.dtype} and {shape} of {dtype}",
            "the shape and type of a cuda.shared.array must be constants",
        )
    return array


class _OfOneCall(SharedArray):
    """A device function's shared array, as the call at `site` has it.

    Numba lets two calls share it unless it inlines them, or their types or literals differ. So
    here they race as if they shared it, and neither may read what the other wrote.
    """

    def __init__(self, buffer: Buffer, data: Array, site: Site, writers: dict[int, Site]) -> None:
        super().__init__(buffer, data)
        self._site, self._writers = site, writers

    def _like(self, view: Array) -> Self:
        return type(self)(self._buffer, view, self._site, self._writers)

    def note(self, index: tuple[int, ...], kind: str) -> None:
        super().note(index, kind)
        address = self.address_of(*map(operator.mod, index, self.shape))
        if kind != WRITE and (writer := self._writers.get(address, self._site)) != self._site:
            thread = running()
            thread.block.fail(
                BadAccess,
                f"{self.name} is read in one call of a device function and was written in "
                "another, but on a GPU each call may have an array of its own",
                [("the call that wrote it", writer), (thread.name, here())],
                "declare the array in the kernel, and pass it to the function",
            )
        if kind != READ:
            self._writers[address] = self._site


def _dynamic_array(thread: "Thread", dtype: DType) -> SharedArray:
    """All such arrays start at the same byte, whatever their types."""
    shared, name = thread.block.shared, name_of(here())
    if shared.has_parts or not shared.dynamic:
        refuse(ValueError, *(WITH_PARTS if shared.has_parts else NO_BYTES))
    buffer = shared.dynamic
    shape = (len(buffer.bytes) // dtype.itemsize,)
    if not buffer.shape:  # diagnoses name its elements as the first such array has them
        buffer.name, buffer.shape, buffer.itemsize = name, shape, dtype.itemsize
    array = SharedArray(buffer, buffer.bytes[: shape[0] * dtype.itemsize].view(dtype))
    array.name = name
    return array


class ConstantArray(LocalArray):
    def note(self, index: tuple[int, ...], kind: str) -> None:
        if kind != READ:
            problem = f"{self.name} is in constant memory, which a kernel cannot write"
            fix = "pass the array as an argument, or copy it to a local or shared array"
            refuse(BadAccess, problem, fix)


def constant_array(array: Any) -> LocalArray:
    data = array.data if isinstance(array, LocalArray) else array
    if not isinstance(data, np.ndarray):
        problem = f"cuda.const.array_like takes a NumPy array, not {type(array).__name__}"
        refuse(TypeError, problem, "make the array outside the kernel, as a global")
    sizes = running().block.arrays.setdefault("constant", {})
    sizes[address_of(data)] = data.nbytes
    _require_fits("constant", sum(sizes.values()))
    return ConstantArray(name_of(here()), data)

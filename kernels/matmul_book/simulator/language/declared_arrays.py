"""The arrays that a kernel declares: `cuda.shared.array`, `local.array` and `const.array_like`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.errors import BadAccess
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import address_of
from matmul_book.ptx.dynamic_shared import NO_BYTES, WITH_PARTS
from matmul_book.simulator.diagnosis import not_simulated, refuse
from matmul_book.simulator.language.arrays import LocalArray, SharedArray
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.hazards import READ
from matmul_book.simulator.machine.shared import Buffer
from matmul_book.simulator.source import here, name_of

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

_POINTER_BYTES = 8
# The most bytes that a kernel may declare in each kind of memory, and where more can go.
_LIMITS = {
    "shared": (48 * 1024, "dynamic shared memory and shared_tiles can take more"),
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
    try:
        return sides, np.dtype(dtype)
    except (TypeError, ValueError):
        not_simulated(f"{name} of anything but numbers and records")


def _require_fits(memory: str, nbytes: int) -> None:
    limit, fix = _LIMITS[memory]
    if nbytes > limit:
        problem = f"a kernel's {memory} arrays hold at most {limit:,} bytes in all, not {nbytes:,}"
        refuse(ValueError, problem, fix)


def local_array(shape: Any, dtype: Any, alignment: int | None = None) -> LocalArray:
    shape, dtype = _checked("cuda.local.array", shape, dtype, alignment)
    _require_fits("local", math.prod(shape) * dtype.itemsize)
    return LocalArray.uninitialised(name_of(here()), shape, dtype)


def shared_array(shape: Any, dtype: Any, alignment: int | None = None) -> SharedArray:
    shape, dtype = _checked("cuda.shared.array", shape, dtype, alignment)
    thread = running()
    if shape == (0,):
        return _dynamic_array(thread, dtype)
    arrays, nbytes = thread.block.arrays, math.prod(shape) * dtype.itemsize
    _require_fits("shared", nbytes)
    buffer = thread.buffer(nbytes, 1, alignment or dtype.alignment, dtype)
    if buffer not in arrays:
        buffer.shape, arrays[buffer] = shape, SharedArray.of(buffer, shape, dtype)
        _require_fits("shared", sum(len(x.bytes) for x in arrays if isinstance(x, Buffer)))
    array: SharedArray = arrays[buffer]
    if (array.shape, array.dtype) != (shape, dtype):
        refuse(
            TypeError,
            f"{array.name} is both {array.shape} of {array.dtype} and {shape} of {dtype}",
            "the shape and type of a cuda.shared.array must be constants",
        )
    return array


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
            thread = running()
            thread.block.fail(
                BadAccess,
                f"{self.name} is in constant memory, which a kernel cannot write",
                [(thread.name, here())],
                "pass the array as an argument, or copy it to a local or shared array",
            )


def constant_array(array: Any) -> LocalArray:
    data = array.data if isinstance(array, LocalArray) else array
    if not isinstance(data, np.ndarray):
        problem = f"cuda.const.array_like takes a NumPy array, not {type(array).__name__}"
        refuse(TypeError, problem, "make the array outside the kernel, as a global")
    sizes = running().block.arrays.setdefault("constant", {})
    sizes[address_of(data)] = data.nbytes
    _require_fits("constant", sum(sizes.values()))
    return ConstantArray(name_of(here()), data)

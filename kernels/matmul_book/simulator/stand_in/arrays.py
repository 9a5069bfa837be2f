"""Device, pinned and mapped arrays, and the copies between them and the host's."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from matmul_book.errors import BadAccess
from matmul_book.layouts.strides import address_of, allocation_of
from matmul_book.ptx.machine import Array
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.machine.global_memory import FILL_FIRST, Allocation
from matmul_book.simulator.stand_in.device import require_stream

__all__ = [
    *("In", "InOut", "Out", "device_array", "device_array_like", "is_cuda_array", "managed_array"),
    *("mapped", "mapped_array", "mapped_array_like", "pinned", "pinned_array", "pinned_array_like"),
    "to_device",
]


class DeviceNDArray:
    """As with Numba's, the host can index it and copy it, but not compute with it."""

    def __init__(
        self, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None
    ) -> None:
        """Here `gpu_data` is a NumPy array of that shape."""
        require_stream(stream)
        data: Array = _allocated(shape, dtype, strides) if gpu_data is None else gpu_data
        self._data, self.stream = data, stream
        self.shape, self.strides, self.dtype = data.shape, data.strides, data.dtype
        self.size, self.ndim, self.nbytes = data.size, data.ndim, data.nbytes
        self.alloc_size = data.nbytes
        self.flags = {name: data.flags[name] for name in ("C_CONTIGUOUS", "F_CONTIGUOUS")}

    def __getattr__(self, name: str) -> Any:
        if name in (
            "gpu_data",
            "device_ctypes_pointer",
            "get_ipc_handle",
            "__cuda_array_interface__",
        ):
            raise AttributeError(f"the simulator has no {name}: its arrays are on no GPU")
        raise AttributeError(f"a device array has no {name!r}: call copy_to_host() for NumPy's")

    def _written(self) -> Array:
        """For each byte of each element, whether anything has written it. It can be set."""
        whole, shape = allocation_of(self._data), (*self.shape, self.dtype.itemsize)
        if not isinstance(whole, Allocation) or not self.size:
            return np.ones(shape, bool)
        offset = address_of(self._data) - address_of(whole)
        return np.ndarray(shape, bool, whole.written, offset, (*self.strides, 1))

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        require_stream(stream)
        if ary is not None:
            _require_alike(self._data, np.asarray(ary))
        if not (written := self._written()).all():
            _report_unwritten(written.any(axis=-1))
        if ary is None:
            return self._data.copy("K")
        np.asarray(ary)[...] = self._data.reshape(ary.shape)
        return ary

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        require_stream(stream)
        order: Any = "C" if self.flags["C_CONTIGUOUS"] else "F"
        source = ary if is_cuda_array(ary) else np.asarray(ary, order=order)
        source = source if isinstance(source, DeviceNDArray) else _over(source)
        _require_alike(_contiguous(self._data), _contiguous(source._data))
        self[...] = _over(source._data.reshape(self.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a device array cannot become a NumPy array without a copy")
        return np.asarray(self.copy_to_host(), dtype)

    def __len__(self) -> int:
        return len(self._data)

    def _part(self, index: Any) -> "DeviceNDArray":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(x is ... or isinstance(x, int | np.integer | slice | str) for x in parts):
            raise TypeError("a device array takes integers and slices: call copy_to_host() first")
        is_view = isinstance(index, str) or ... in parts
        return _over(self._data[index if is_view else (*parts, ...)], self.stream)

    def __getitem__(self, index: Any, stream: Any = 0) -> Any:
        part = self._part(index)
        return part if part.ndim or part.dtype.names else part.copy_to_host()[()]

    def __setitem__(self, index: Any, value: Any, stream: Any = 0) -> None:
        part, on_device = self._part(index), isinstance(value, DeviceNDArray)
        part._data[...] = value._data if on_device else value
        alike = on_device and value.dtype == part.dtype
        part._written()[...] = value._written() if alike else True

    getitem, setitem = __getitem__, __setitem__

    def reshape(self, *shape: Any, order: Any = "C") -> "DeviceNDArray":
        view = self._data.reshape(*shape, order=order)
        if self.size and not np.may_share_memory(view, self._data):
            raise NotImplementedError("a device array cannot take that shape without a copy")
        return _over(view, self.stream)

    def ravel(self, order: str = "C", stream: Any = 0) -> "DeviceNDArray":
        return self.reshape(self.size, order=order)

    def squeeze(self, axis: Any = None, stream: Any = 0) -> "DeviceNDArray":
        return _over(self._data.squeeze(axis), stream or self.stream)

    def view(self, dtype: Any) -> "DeviceNDArray":
        return _over(self._data.view(dtype), self.stream)

    def bind(self, stream: Any = 0) -> "DeviceNDArray":
        return _over(self._data, stream)

    def split(self, section: int, stream: Any = 0) -> Iterator["DeviceNDArray"]:
        return (self[start : start + section] for start in range(0, len(self), section))

    def transpose(self, axes: Any = None) -> "DeviceNDArray":
        """Numba's is a copy."""
        if axes is not None and tuple(axes) == tuple(range(self.ndim)):
            return self
        if self.ndim != 2:
            raise NotImplementedError("only a device array of two dimensions can be transposed")
        result = device_array(self.shape[::-1], self.dtype, stream=self.stream)
        result[...] = _over(self._data.transpose(axes))
        return result

    T = property(transpose)

    def is_c_contiguous(self) -> bool:
        return self.flags["C_CONTIGUOUS"]

    def is_f_contiguous(self) -> bool:
        return self.flags["F_CONTIGUOUS"]


def _over(data: Array, stream: Any = 0) -> DeviceNDArray:
    return DeviceNDArray(data.shape, data.strides, data.dtype, stream, data)


def _report_unwritten(written: Any) -> None:
    """A program may never look at the rest of a buffer that it has partly filled."""
    if not written.any():
        refuse(BadAccess, "the host reads device memory that nothing has written", FILL_FIRST)
    if not written.all():
        frames = traceback.walk_stack(sys._getframe())
        frame, line = next(x for x in frames if x[0].f_code.co_filename != __file__)
        _say_once(
            f"{frame.f_code.co_filename}:{line}: nothing has written {np.sum(~written):,} of the "
            f"{written.size:,} elements that are copied to the host, the first at "
            f"{np.argwhere(~written)[0].tolist()}. On a GPU they hold garbage."
        )


@cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr)


def _contiguous(array: Any) -> Any:
    stored = array[(*(slice(None if step else 1) for step in array.strides), ...)]  # if broadcast
    if not stored.flags.forc:
        problem = f"an array with the strides {array.strides} is a non-contiguous buffer"
        refuse(ValueError, f"{problem}, which Numba cannot copy", "use np.ascontiguousarray")
    return array


def _require_alike(first: Any, second: Any) -> None:
    if first.dtype != second.dtype:
        raise TypeError(f"incompatible dtype: {first.dtype} and {second.dtype}")
    if first.squeeze().shape != second.squeeze().shape:
        raise ValueError(f"incompatible shape: {first.shape} and {second.shape}")
    if first.size and first.squeeze().strides != second.squeeze().strides:
        raise ValueError(f"incompatible strides: {first.strides} and {second.strides}")


def _allocated(shape: Any, dtype: Any, strides: Any, order: Any = "C") -> Array:
    dense = np.empty(shape, dtype, order)  # NumPy checks the arguments, and touches no memory
    if dense.dtype.hasobject:
        raise TypeError("a GPU cannot hold Python objects: give the array a type of number")
    reaches = ((side - 1) * step for side, step in zip(dense.shape, strides or (), strict=False))
    memory = Allocation(max(dense.nbytes, sum(reaches) + dense.itemsize))
    return np.ndarray(dense.shape, dense.dtype, memory, 0, strides, order)


def device_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C", stream: Any = 0
) -> DeviceNDArray:
    return _over(_allocated(shape, dtype, strides, order), stream)


class MappedNDArray(np.ndarray):
    """Memory that the host and kernels both use. What the host writes to it cannot be followed."""

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        return _over(np.asarray(self)).copy_to_host(ary, stream)

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        _over(np.asarray(self)).copy_to_device(ary, stream)


def pinned_array(shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C") -> Any:
    return lent("", device_array(shape, dtype, strides, order))


def mapped_array(*args: Any, stream: Any = 0, **options: Any) -> Any:
    hints = "portable", "wc", "attach_global"
    layout = {name: x for name, x in options.items() if name not in hints}
    return pinned_array(*args[:4], **layout).view(MappedNDArray)


def _like(make: Callable[..., Any], ary: Any, *args: Any, **options: Any) -> Any:
    by_columns = not ary.flags["C_CONTIGUOUS"] and 0 < ary.strides[0] < ary.strides[-1]
    return make(ary.shape, ary.dtype, None, "F" if by_columns else "C", *args, **options)


managed_array = mapped_array
device_array_like = partial(_like, device_array)
pinned_array_like = partial(_like, pinned_array)
mapped_array_like = partial(_like, mapped_array)


def is_cuda_array(obj: Any) -> bool:
    return isinstance(obj, DeviceNDArray | MappedNDArray)


def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    if to is not None:
        if copy:
            to.copy_to_device(obj, stream)
        return to
    if is_cuda_array(obj):
        return obj
    host = _contiguous(np.asarray(obj))
    array = device_array_like(host, stream)
    if copy:
        array[...] = host
    return array


def pinned(*arylist: Any) -> AbstractContextManager[None]:
    return nullcontext()


def mapped(*arylist: Any, stream: Any = 0) -> AbstractContextManager[Any]:
    arrays = [_over(np.asarray(_contiguous(x)), stream) for x in arylist]
    return nullcontext(arrays[0] if len(arrays) == 1 else arrays)


@dataclass
class InOut:
    """Says which ways a host array is copied at a launch. This, both ways, is the default."""

    value: Any


class In(InOut):
    pass


class Out(InOut):
    pass


def for_kernel(given: Any, afterwards: list[Callable[[], Any]]) -> Any:
    """An argument as the simulator takes it. Each host array is copied, and later copied back."""
    value = given.value if isinstance(given, InOut) else given
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [for_kernel(x, afterwards) for x in value])
    if isinstance(value, DeviceNDArray):
        return value._data
    if isinstance(value, MappedNDArray):
        return np.asarray(value)
    if hasattr(value, "__cuda_array_interface__"):
        kind = f"{type(value).__module__}.{type(value).__name__}"
        refuse(TypeError, f"the simulator cannot reach a {kind} on a GPU", "pass a NumPy array")
    if not isinstance(value, np.ndarray | np.void):
        return value
    value = np.asarray(value)
    array = to_device(value, copy=not isinstance(given, Out))
    if value.flags.writeable and not isinstance(given, In):
        afterwards.append(partial(array.copy_to_host, value))
    return array._data


def lent(name: str, value: Any) -> Any:
    """A device array's memory, for code that may write it unseen. So it all counts as written."""
    if not isinstance(value, DeviceNDArray):
        return None
    value._written()[...] = True
    return value._data

"""The array libraries whose GPU arrays kernels take. None is imported unless the caller has."""

import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from matmul_book.gpu.matrix import DeviceArray, Owner
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import VIEWERS, span

_FARTHEST_OFFSET = 2**40  # more bytes than any GPU has


def __getattr__(name: str) -> Any:
    """`libraries.torch` is PyTorch if the caller has imported it, or else None.

    torch.compile can read that, where it would walk the whole of `sys.modules`, and may fail to.
    """
    if name != "torch":
        raise AttributeError(name)
    if torch := sys.modules.get(name):
        globals()[name] = torch
    return torch


class Library(Protocol):
    name: str
    to_numpy: str  # the call that copies one of its arrays to the host

    def owns(self, array: Any) -> bool: ...
    def view(self, name: str, array: Any) -> DeviceArray:
        return _view(array, self.pointer(array), array.strides, array.dtype)

    def device(self, array: Any) -> int: ...
    def pointer(self, array: Any) -> int:
        """Its first element's address, or 0 if it has no storage."""

    def signature(self, array: Any) -> Hashable:
        """All that `view` and `device` look at but the address, quickly. Shape and strides lead."""

    def stream(self, array: Any) -> int:
        """The stream on which this library would work on `array` now."""

    def maker(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], Any]:
        """A function that makes a row-major array on `like`'s device and its argument's stream."""

    def restrided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """This library's own view of an array that `maker` made. Strides are in bytes."""

    def scratch(self, like: Any, nbytes: int) -> tuple[int, Any]:
        """An address, and what keeps it. Work on the stream may still use it once that is gone."""
        from matmul_book.gpu.driver import Allocation

        memory = Allocation(self.device(like), nbytes, self.stream(like))
        return memory.pointer, memory

    def note_write(self, array: Any) -> None:
        """Tell the library that `array` has been changed behind its back, if it keeps count."""
        return


def numpy_dtype(dtype: Any) -> DType:
    """PyTorch's types go by name: the CUDA array interface shows bfloat16 as two blank bytes."""
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        return np.dtype(name)
    except TypeError:
        raise TypeError(f"{dtype!r} is not a type of number that the kernels know") from None


def _view(array: Any, pointer: int, strides: Any, dtype: DType) -> DeviceArray:
    return DeviceArray(pointer, tuple(array.shape), tuple(strides), dtype, Owner(array, pointer))


class _PyTorch(Library):
    name = "PyTorch"
    to_numpy = ".cpu().numpy()"

    def owns(self, array: Any) -> bool:
        if not (torch := sys.modules.get("torch")):
            return False
        self._torch, self._forward = torch, torch.autograd.forward_ad  # each call looks at these
        return isinstance(array, torch.Tensor)

    def view(self, name: str, array: Any) -> DeviceArray:
        lazy = array.is_neg() or array.is_conj()
        if array.layout != sys.modules["torch"].strided or array.is_nested or lazy:
            raise TypeError(f"{name} is sparse, nested or lazily negated: make it a plain tensor")
        if lack := self._lack_of_storage(array):
            raise TypeError(f"{name} has no storage for a kernel to use: {lack}")
        if not self.is_on_gpu(array):
            raise TypeError(f"{name} is on {array.device}: move it with .cuda(), or use .numpy()")
        if self._has_gradients(array):
            raise ValueError(
                f"{name} requires gradients, which these kernels do not track: call them under "
                "torch.no_grad() or in a torch.autograd.Function, or use matmul_book.nn"
            )
        strides = tuple(stride * array.element_size() for stride in array.stride())
        view = _view(array, array.data_ptr(), strides, numpy_dtype(array.dtype))
        storage = array.untyped_storage()
        if view.size and span(view)[1] > storage.data_ptr() + storage.nbytes():
            raise ValueError(f"{name} reaches past the end of its storage, which has been shrunk")
        return view

    def is_on_gpu(self, array: Any) -> bool:
        return bool(array.is_cuda)

    def _lack_of_storage(self, array: Any) -> str | None:
        """Such a tensor's `data_ptr` need not be 0: a view adds its offset."""
        kind = type(array).__name__
        try:
            storage = array.untyped_storage()
            if storage.device.type == "meta":
                return f"it is a {'meta tensor' if array.is_meta else kind}, with no numbers in it"
            return None if storage.data_ptr() or not array.numel() else "its storage has been freed"
        except RuntimeError:
            if kind == "Tensor":
                return "it stands in for a tensor, as under torch.vmap or torch.func"
            inner = "its .to_local()" if hasattr(array, "to_local") else "the plain tensor inside"
            return f"it is a {kind}, which wraps other tensors; pass {inner}"

    def _has_gradients(self, array: Any) -> bool:
        return (array.requires_grad and self._torch.is_grad_enabled()) or (
            self._forward._current_level >= 0
            and self._forward.unpack_dual(array).tangent is not None
        )

    def device(self, array: Any) -> int:
        return int(array.get_device())

    def pointer(self, array: Any) -> int:
        address = array.data_ptr()  # with no storage it is a view's offset, so only then ask
        return address if address > _FARTHEST_OFFSET or array.untyped_storage().data_ptr() else 0

    def signature(self, array: Any) -> Hashable:
        suspect = array.requires_grad or self._forward._current_level >= 0
        unfit = array.is_neg() or (suspect and self._has_gradients(array))
        return array.shape, array.stride(), array.dtype, array.get_device(), unfit

    def stream(self, array: Any) -> int:
        return self._torch._C._cuda_getCurrentRawStream(array.get_device())

    def maker(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], Any]:
        theirs = getattr(sys.modules["torch"], dtype.name)

        def make(like: Any) -> Any:
            if shape and like.dtype is theirs:  # PyTorch reads bare numbers in half the time
                return like.new_empty(*shape)
            return like.new_empty(shape, dtype=theirs)

        return make

    def restrided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return array.as_strided(shape, [stride // array.element_size() for stride in strides])

    def scratch(self, like: Any, nbytes: int) -> tuple[int, Any]:
        memory = like.new_empty(ceil_div(nbytes, like.element_size()))
        if not (address := memory.data_ptr()) and nbytes:
            raise TypeError(f"the call's workspace has no storage: {self._lack_of_storage(memory)}")
        return address, memory

    def note_write(self, array: Any) -> None:
        if not array.is_inference():  # so that a backward pass that saved it refuses to run
            self._torch.autograd.graph.increment_version(array)


class _CuPy(Library):
    name = "CuPy"
    to_numpy = ".get()"

    def owns(self, array: Any) -> bool:
        return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)

    def device(self, array: Any) -> int:
        return int(array.device.id)

    def pointer(self, array: Any) -> int:
        return array.data.ptr

    def signature(self, array: Any) -> Hashable:
        return array.shape, array.strides, array.dtype, array.device.id

    def stream(self, array: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr)

    def maker(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], Any]:
        def make(like: Any) -> Any:
            with like.device:
                return sys.modules["cupy"].empty(shape, dtype)

        return make

    def restrided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        with array.device:
            return sys.modules["cupy"].ndarray(shape, array.dtype, array.data, strides)

    def scratch(self, like: Any, nbytes: int) -> tuple[int, Any]:
        if sys.modules["cupy"].cuda.get_current_stream(like.device.id).is_capturing():
            return super().scratch(like, nbytes)  # CuPy's pool would reuse what a graph keeps
        memory = self.maker(like, (nbytes,), np.dtype(np.uint8))(like)
        return memory.data.ptr, memory


class _Numba(Library):
    """Its scratch arrays come from the driver: freeing Numba's own would wait for the GPU."""

    name = "Numba"
    to_numpy = ".copy_to_host()"

    def owns(self, array: Any) -> bool:
        return bool(getattr(array, "__cuda_ndarray__", False))

    def device(self, array: Any) -> int:
        from matmul_book.gpu import driver

        return driver.device_of(self.pointer(array)) if array.size else driver.current_device()

    def pointer(self, array: Any) -> int:
        return int(array.__cuda_array_interface__["data"][0] or 0)

    def signature(self, array: Any) -> Hashable:
        return array.shape, array.strides, array.dtype, self.device(array), self.stream(array)

    def stream(self, array: Any) -> int:
        """Numba has no current stream: each array has its own."""
        return int(array.__cuda_array_interface__.get("stream") or 0)

    def maker(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], Any]:
        from numba import cuda

        from matmul_book.gpu.driver import allowing_allocation

        ordinal = self.device(like)

        def make(like: Any) -> Any:
            with cuda.gpus[ordinal], allowing_allocation():
                return cuda.device_array(shape, dtype, stream=like.stream)

        return make

    def restrided(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return type(array)(shape, strides, array.dtype, array.stream, array.gpu_data)


LIBRARIES: tuple[Library, ...] = (_PyTorch(), _CuPy(), _Numba())
# True while a part, such as a tensor map, looks at where an array is. A replay can follow that.
viewing = ContextVar("viewing", default=False)
_BY_CLASS: dict[type, Library | None] = {}


def library_of(array: Any) -> Library | None:
    try:
        return _BY_CLASS[type(array)]
    except KeyError:
        if type(array).__module__.startswith("numba.cuda.simulator"):
            raise TypeError(
                "this array is from Numba's own simulator, since NUMBA_ENABLE_CUDASIM is set: "
                "unset it and restart Python, and with no GPU pass NumPy arrays"
            ) from None
        owner = next((library for library in LIBRARIES if library.owns(array)), None)
        return _BY_CLASS.setdefault(type(array), owner)


def _view_if_known(name: str, value: Any) -> DeviceArray | None:
    if not (library := library_of(value)):
        return None
    token = viewing.set(True)
    try:
        return library.view(name, value)
    finally:
        viewing.reset(token)


VIEWERS.append(_view_if_known)

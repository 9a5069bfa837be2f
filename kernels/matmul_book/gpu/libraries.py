"""The array libraries whose GPU arrays `matmul` takes. None is imported unless the caller has."""

import sys
from typing import Any, Protocol

import numpy as np

from matmul_book.gpu.matrix import DeviceArray
from matmul_book.layouts.dtypes import BFLOAT16, DType


class Library(Protocol):
    name: str

    def owns(self, array: Any) -> bool: ...
    def view(self, array: Any) -> DeviceArray: ...
    def device(self, array: Any) -> int: ...
    def stream(self, array: Any) -> int:
        """The stream on which this library would work on `array` now."""

    def empty(self, like: Any, shape: tuple[int, int]) -> Any:
        """A new row-major array with the type, device and stream of `like`."""

    def note_write(self, array: Any) -> None:
        """Tell the library that `array` has been changed behind its back."""


class _PyTorch:
    name = "PyTorch"

    def owns(self, array: Any) -> bool:
        return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)

    def view(self, array: Any) -> DeviceArray:
        torch = sys.modules["torch"]
        if not array.is_cuda:
            raise TypeError(f"this PyTorch tensor is on {array.device}: move it with .cuda()")
        if array.layout != torch.strided or array.is_neg():
            raise TypeError("this PyTorch tensor is sparse or lazily negated: make it a plain one")
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError("this PyTorch tensor requires gradients, which matmul does not track")
        strides = tuple(stride * array.element_size() for stride in array.stride())
        return DeviceArray(array.data_ptr(), tuple(array.shape), strides, _dtype(array), array)

    def device(self, array: Any) -> int:
        return int(array.device.index)

    def stream(self, array: Any) -> int:
        return int(sys.modules["torch"].cuda.current_stream(array.device).cuda_stream)

    def empty(self, like: Any, shape: tuple[int, int]) -> Any:
        return like.new_empty(shape)

    def note_write(self, array: Any) -> None:
        if not array.is_inference():  # so that a backward pass that saved it refuses to run
            sys.modules["torch"].autograd.graph.increment_version(array)


def _dtype(tensor: Any) -> DType:
    """By name: the CUDA array interface would show bfloat16 as two bytes of nothing."""
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        return BFLOAT16 if name == "bfloat16" else np.dtype(name)
    except TypeError:
        raise TypeError(f"matmul does not take {tensor.dtype}") from None


class _CuPy:
    name = "CuPy"

    def owns(self, array: Any) -> bool:
        return "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray)

    def view(self, array: Any) -> DeviceArray:
        return DeviceArray(array.data.ptr, array.shape, array.strides, array.dtype, array)

    def device(self, array: Any) -> int:
        return int(array.device.id)

    def stream(self, array: Any) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr)

    def empty(self, like: Any, shape: tuple[int, int]) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, like.dtype)

    def note_write(self, array: Any) -> None:
        pass


class _Numba:
    name = "Numba"

    def owns(self, array: Any) -> bool:
        return bool(getattr(array, "__cuda_ndarray__", False))

    def view(self, array: Any) -> DeviceArray:
        pointer = array.__cuda_array_interface__["data"][0] or 0
        return DeviceArray(
            int(pointer), tuple(array.shape), tuple(array.strides), array.dtype, array
        )

    def device(self, array: Any) -> int:
        from matmul_book.gpu import driver

        return driver.device_of(self.view(array).pointer) if array.size else driver.current_device()

    def stream(self, array: Any) -> int:
        return int(array.__cuda_array_interface__.get("stream") or 0)

    def empty(self, like: Any, shape: tuple[int, int]) -> Any:
        from numba import cuda

        with cuda.gpus[self.device(like)]:
            return cuda.device_array(shape, like.dtype, stream=like.stream)

    def note_write(self, array: Any) -> None:
        pass


LIBRARIES: tuple[Library, ...] = (_PyTorch(), _CuPy(), _Numba())

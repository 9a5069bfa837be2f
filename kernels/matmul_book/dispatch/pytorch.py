"""What the package needs of PyTorch beyond its arrays: defining operators, and watching calls.

This module imports PyTorch, so it is imported only by callers that already have.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from matmul_book.dispatch.recording import Origins, Unrepeatable
from matmul_book.gpu.libraries import numpy_dtype, viewing
from matmul_book.gpu.matrix import DeviceArray, Owner

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes

# What an operator's function may do to tensors, and still be replayed.
_QUESTIONS = {
    *("shape", "size", "stride", "dim", "ndim", "numel", "nelement", "__len__", "is_contiguous"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point"),
    *("device", "is_cuda", "get_device"),
}
_VIEWS = {
    *("T", "mT", "t", "transpose", "swapaxes", "permute", "movedim"),
    *("view", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *("__getitem__", "narrow", "select", "split", "chunk", "unbind", "diagonal"),
    *("expand", "broadcast_to", "detach", "contiguous", "to"),
}
_NEW = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}


def define(schema: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator, which torch.compile records without looking inside. It calls `fake` instead.

    `torch.library.custom_op` is shorter, but adds checks to each call, and loads torch.compile.
    """
    name, bracket, rest = schema.partition("(")
    full_name = f"matmul_book::{name}"
    torch.library.define(full_name, bracket + rest, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(full_name, ("cpu", "cuda"), compute)
    torch.library.register_fake(full_name, fake)
    return getattr(torch.ops.matmul_book, name).default


def as_array(tensor: torch.Tensor | None) -> Any:
    """What a call takes: a tensor on the CPU becomes NumPy's view of it."""
    if tensor is None or tensor.is_cuda:
        return tensor
    dtype = numpy_dtype(tensor.dtype)  # `.numpy()` knows neither bfloat16 nor fp8
    bits = _INTEGERS.get(dtype.itemsize, tensor.dtype)
    return tensor.detach().view(bits).numpy().view(dtype)


def has_tangent(tensor: Any) -> bool:
    """Whether it has a forward-mode gradient, which an operator would drop in silence."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


class OnlyViews(TorchFunctionMode):
    """Notes where each tensor comes from, and stops whatever a replay could not do again.

    A tensor that it has not seen made has no origin, so the call is then not replayed.
    """

    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self.origins = origins

    def __enter__(self) -> "OnlyViews":
        self._enabled = torch._C._EnableTorchFunction()  # a compiled graph may have turned it off
        self._enabled.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._enabled.__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        kwargs = kwargs or {}
        if viewing.get() or name == "device":
            return func(*args, **kwargs)
        known = name == "zero_" or name in _QUESTIONS | _VIEWS | _NEW | _ZEROS
        if not known or _has_tensor((args[1:], [*kwargs.values()])):
            raise Unrepeatable(f"it calls PyTorch's {name}: do that outside, or in a kernel")
        if name == "zero_":
            self.origins.zeroed.append(args[0])
            return args[0]
        if name in _NEW | _ZEROS:
            return self._scratch(func, name, args, kwargs)
        owner, result = self.origins.owner_of(args[0]), func(*args, **kwargs)
        for view in () if name in _QUESTIONS else result if type(result) is tuple else [result]:
            if view.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr():
                raise Unrepeatable(f"PyTorch's {name} makes a copy here: do that outside")
            if view is not args[0]:
                self.origins.add(view, owner)
        return result

    def _scratch(self, func: Any, name: str, args: Any, kwargs: Any) -> torch.Tensor:
        if _has_tensor(args) and not name.startswith("new_") and not name.endswith("_like"):
            raise Unrepeatable(f"it gives PyTorch's {name} a size that is in a tensor")
        made = func(*args, **kwargs)
        nbytes = made.untyped_storage().nbytes()
        whole = DeviceArray(made.data_ptr(), (nbytes,), (1,), np.dtype(np.uint8), Owner(made))
        self.origins.add(made, whole.owner)
        self.origins.scratch.append(whole)
        if name in _ZEROS:
            self.origins.zeroed.append(made)
        return made


def _has_tensor(value: object) -> bool:
    """As an index or a size, it would be read on the host."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return (
        any(map(_has_tensor, value)) if isinstance(value, tuple | list) else torch.is_tensor(value)
    )

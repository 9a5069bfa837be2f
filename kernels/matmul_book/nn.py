"""PyTorch's linear layer, with its product and both of its gradients' products done by `gemm`."""

import math
import warnings
from typing import Any, TypeVar

from matmul_book.gpu.probe import INSTALL_PYTORCH

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        f"matmul_book.nn needs PyTorch: run {INSTALL_PYTORCH}", name="torch"
    ) from None

from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function_variadic
from torch.utils import flop_counter
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from matmul_book.dispatch import pytorch, replay
from matmul_book.dispatch.gemm import api, lengths
from matmul_book.dispatch.gemm.request import Request

__all__ = ["Linear", "linear", "replace_linears"]

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLAIN = torch.Tensor, torch.nn.Parameter
_Optional = TypeVar("_Optional", torch.Tensor, torch.Tensor | None)
_Model = TypeVar("_Model", bound=torch.nn.Module)


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`input @ weight.T + bias`, as `torch.nn.functional.linear`.

    Args:
        input: Of shape (..., K), in float16, bfloat16, float32 or float64.
        weight: Of shape (N, K), and the same type and device. Under autocast the types may differ.
        bias: Of shape (N,), likewise.
    """
    given = input, weight, bias
    if has_torch_function_variadic(*given):  # as under torch.fx, which then makes it one node
        return handle_torch_function(linear, given, *given)
    plain = (
        type(input) in _PLAIN and type(weight) in _PLAIN and (bias is None or type(bias) in _PLAIN)
    )
    if not plain or forward_ad._current_level >= 0:
        _require_tensors(given)
    device = "cuda" if input.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        input, weight, bias = _cast(input, dtype), _cast(weight, dtype), _cast(bias, dtype)
    product = _linear
    if plain and _is_unwatched(input):
        tracked = (
            input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        )
        if not (tracked and torch.is_grad_enabled()) and input.is_contiguous():
            return _forward(input, weight, bias)
        product = _Tracked.apply
    if input.dim() == 2:
        return product(input, weight, bias)
    # One tall product fills the card's tiles better than a batch of short ones.
    *leading, k = _shape_of(input)
    result = product(input.reshape(math.prod(leading), k), weight, bias)
    return result.view(*leading, weight.shape[0])


def _require_tensors(given: tuple[object, ...]) -> None:
    for name, x in zip(("input", "weight", "bias"), given, strict=True):
        if x is None and name == "bias":
            continue
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if pytorch.has_tangent(x):
            raise NotImplementedError(f"{name} has a forward-mode gradient, which would be lost")


def _is_unwatched(x: torch.Tensor) -> bool:
    """Whether nothing would miss the operator, which takes as long to reach as the rest does."""
    return (
        not torch.compiler.is_compiling()
        and x.is_cuda
        and not is_in_torch_dispatch_mode()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and not torch.autograd.profiler._is_profiler_enabled
    )


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same arguments, parameters and state dict."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)

    def _get_name(self) -> str:
        return "matmul_book.nn.Linear"  # so that a printed model shows which layers are ours


def replace_linears(model: _Model) -> _Model:
    """Turn each `torch.nn.Linear` in `model` into a `Linear`, in place, and return the model.

    Only the layers' class changes, so their parameters, hooks and sharing stay. A layer with a
    class or a `forward` of its own is left as it is, and a warning names it.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    left = []
    for name, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and "forward" not in vars(layer):
            layer.__class__ = Linear
        elif isinstance(layer, torch.nn.Linear) and not isinstance(layer, Linear):
            left.append(f"{name or 'the model itself'} ({type(layer).__name__})")
    if left:
        warnings.warn(
            f"these layers have a class or a forward of their own, so PyTorch still computes "
            f"them: {', '.join(left)}",
            stacklevel=2,
        )
    return model


def _cast(tensor: _Optional, dtype: torch.dtype) -> _Optional:
    """As autocast does, which leaves float64 and the integers alone."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def _shape_of(x: torch.Tensor) -> torch.Size:
    if x.dim() == 0:
        raise ValueError("input is a single number, and must have a dimension")
    return x.shape


def _new_result(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """All that runs while torch.compile traces."""
    return x.new_empty(_checked_shape(x, weight, bias))


def _checked_shape(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[int, ...]:
    if x.dtype not in _TYPES:
        raise TypeError(
            f"input is {x.dtype}, and linear takes float16, bfloat16, float32 or float64"
        )
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"input is {x.dtype} but {name} is {tensor.dtype}")
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"input is on {x.device} but {name} is on {tensor.device}")
    (*leading, k), shape = _shape_of(x), tuple(weight.shape)
    if len(shape) != 2 or shape[1] != k:
        raise ValueError(f"input has {k} features, so weight must have shape (N, {k}), not {shape}")
    if bias is not None and bias.shape != shape[:1]:
        raise ValueError(f"bias must have shape {shape[:1]}, not {tuple(bias.shape)}")
    return *leading, shape[0]


def _forward(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """It is described as it is given, so a warm call neither checks nor transposes anything."""
    precision = "tf32" if x.dtype is torch.float32 and _allows_tf32(x) else None
    call = replay.describe((x, weight, bias), ("linear", precision)) if x.is_cuda else None
    if call and (out := replay.repeat(call, lengths.plan_for)) is not None:
        return out
    shape = _checked_shape(x, weight, bias)
    out = None if x.is_cuda else x.new_empty(shape)  # the call would make a NumPy array
    a, b, target, added = map(pytorch.as_array, (x, weight.t(), out, bias))
    result = api.compute(Request.of(a, b, target, bias=added, precision=precision), call=call)
    return result if out is None else out


def _allows_tf32(x: torch.Tensor) -> bool:
    """PyTorch's own setting. As there, it has no effect on a card with no tf32."""
    flags = torch.backends.cuda.matmul
    precision = getattr(flags, "fp32_precision", None)  # PyTorch 2.9's name for it
    allowed = precision == "tf32" if precision else flags.allow_tf32
    return allowed and (not x.is_cuda or torch.cuda.get_device_capability(x.device) >= (8, 0))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    """Each factor's gradient needs only the other factor, so a frozen layer keeps no input."""
    (x, weight, _), (wants_x, wants_weight, *_) = inputs, ctx.needs_input_grad
    ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)


def _backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Both products are the layer again, on transposed views, so they have gradients too."""
    (x, weight), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
    plain = all(each is None or type(each) in _PLAIN for each in (dy, x, weight))
    product = _forward if plain and _is_unwatched(dy) and not torch.is_grad_enabled() else _linear
    return (
        product(dy, weight.t(), None) if wants_x else None,
        product(dy.t(), x.t(), None) if wants_weight else None,
        dy.sum(0) if wants_bias else None,
    )


class _Tracked(torch.autograd.Function):
    """The operator's gradients, without the operator."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        _save(ctx, inputs, None)
        return _forward(*inputs)

    backward = staticmethod(_backward)


def _flops(x: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * x[0] * weight.numel()


_linear = pytorch.define(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _forward, _new_result
)
torch.library.register_autograd(_linear, _backward, setup_context=_save)
flop_counter.register_flop_formula(_linear.overloadpacket)(_flops)

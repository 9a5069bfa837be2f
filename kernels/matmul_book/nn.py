"""PyTorch's linear layer, with its product and both of its gradients' products done by `gemm`."""

import math
import warnings
from typing import Any, TypeVar

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "matmul_book.nn needs PyTorch: pip install torch", name="torch"
    ) from None

from matmul_book.dispatch import operators
from matmul_book.dispatch.gemm import api

__all__ = ["Linear", "linear", "replace_linears"]

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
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
    given = (input, weight) if bias is None else (input, weight, bias)
    for name, tensor in zip(("input", "weight", "bias"), given, strict=False):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if operators.has_tangent(tensor):
            raise NotImplementedError(f"{name} has a forward-mode gradient, which would be lost")
    device = "cuda" if input.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        input, weight, bias = _cast(input, dtype), _cast(weight, dtype), _cast(bias, dtype)
    if input.dim() == 2:
        return _linear(input, weight, bias)
    if input.dim() == 0:
        raise ValueError("input is a single number, and must have a dimension")
    # One tall product fills the card's tiles better than a batch of short ones.
    *leading, k = input.shape
    result = _linear(input.reshape(math.prod(leading), k), weight, bias)
    return result.view(*leading, weight.shape[0])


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


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    """As autocast does, which leaves float64 and the integers alone."""
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def _new_result(x: Any, weight: Any, bias: Any) -> Any:
    """Checks the operator's arguments. It is also all that runs while torch.compile traces."""
    if x.dtype not in _TYPES:
        raise TypeError(
            f"input is {x.dtype}, and linear takes float16, bfloat16, float32 or float64"
        )
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.dtype != x.dtype:
            raise TypeError(f"input is {x.dtype} but {name} is {tensor.dtype}")
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"input is on {x.device} but {name} is on {tensor.device}")
    (m, k), shape = x.shape, tuple(weight.shape)
    if len(shape) != 2 or shape[1] != k:
        raise ValueError(f"input has {k} features, so weight must have shape (N, {k}), not {shape}")
    if bias is not None and bias.shape != shape[:1]:
        raise ValueError(f"bias must have shape {shape[:1]}, not {tuple(bias.shape)}")
    return x.new_empty((m, shape[0]))


def _forward(x: Any, weight: Any, bias: Any) -> Any:
    out = _new_result(x, weight, bias)
    precision = "tf32" if x.dtype == torch.float32 and _allows_tf32(x) else None
    a, b, bias, target = operators.arrays(x, weight.t(), bias, out)
    api.gemm(a, b, bias=bias, out=target, precision=precision)
    return out


def _allows_tf32(x: Any) -> bool:
    """PyTorch's own setting. As there, it has no effect on a card with no tf32."""
    flags = torch.backends.cuda.matmul
    precision = getattr(flags, "fp32_precision", None)  # PyTorch 2.9's name for it
    allowed = precision == "tf32" if precision else flags.allow_tf32
    return allowed and (not x.is_cuda or torch.cuda.get_device_capability(x.device) >= (8, 0))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    """Each factor's gradient needs only the other factor, so a frozen layer keeps no input."""
    (x, weight, _), (wants_x, wants_weight, *_) = inputs, ctx.needs_input_grad
    ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)


def _backward(ctx: Any, dy: Any) -> tuple[Any, Any, Any]:
    """Both products are the operator again, on transposed views, so they have gradients too."""
    (x, weight), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _linear(dy, weight.t(), None) if wants_x else None,
        _linear(dy.t(), x.t(), None) if wants_weight else None,
        dy.sum(0) if wants_bias else None,
    )


_linear = operators.define("linear(Tensor x, Tensor weight, Tensor? bias)", _forward, _new_result)
torch.library.register_autograd(_linear, _backward, setup_context=_save)

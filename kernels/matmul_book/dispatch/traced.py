"""`matmul` and `gemm` as torch.compile sees them: each is one operator in its graph.

A call that no operator can express ends the graph instead, and runs as it does when not compiled.
"""

from typing import Any

import torch

from matmul_book.dispatch import operators
from matmul_book.dispatch.gemm import api
from matmul_book.dispatch.gemm.request import RESULTS

_USUAL_RESULT = {
    getattr(torch, given.name): getattr(torch, results[0].name)
    for given, results in RESULTS.items()
}


def matmul(a: Any, b: Any, out: Any, version: Any, backend: Any, debug: Any) -> Any:
    if not (
        _fit(a, b, out)
        and _are(str, version, backend)
        and (out is None or out.dtype == _USUAL_RESULT[a.dtype])
    ):
        return _uncompiled(api.matmul, a, b, out=out, version=version, backend=backend, debug=debug)
    result = _matmul(a, b, version, backend, bool(debug))
    return result if out is None else out.copy_(result)


def gemm(
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any,
    activation: Any,
    out: Any,
    out_dtype: Any,
    precision: Any,
    backend: Any,
) -> Any:
    arrays = [x if isinstance(x, torch.Tensor) else None for x in (scale_a, scale_b)]
    numbers = [None if isinstance(x, torch.Tensor) else x for x in (scale_a, scale_b)]
    if not (
        _fit(a, b, out, c, bias, *arrays)
        and _are((int, float), alpha, beta, *numbers)
        and _are(str, activation, precision, backend)
        and _are(torch.dtype, out_dtype)
        and (out is None or out_dtype is None or out.dtype == out_dtype)
    ):
        terms = dict(alpha=alpha, beta=beta, scale_a=scale_a, scale_b=scale_b, bias=bias)
        rest = dict(activation=activation, out_dtype=out_dtype, precision=precision)
        return _uncompiled(api.gemm, a, b, c, **terms, **rest, out=out, backend=backend)
    usual = _USUAL_RESULT[a.dtype]
    if usual == torch.int32 and (scale_a is not None or scale_b is not None):
        usual = torch.float32
    dtype = out.dtype if out is not None else usual if out_dtype is None else out_dtype
    words = activation, precision, backend
    result = _gemm(a, b, c, bias, *arrays, alpha, beta, *numbers, *words, dtype)
    return result if out is None else out.copy_(result)


def _are(kind: Any, *values: Any) -> bool:
    return all(value is None or isinstance(value, kind) for value in values)


def _fit(a: Any, b: Any, out: Any, *others: Any) -> bool:
    """Whether an operator can take these arrays. If not, the plain call takes or refuses them."""
    given = [a, b, *(x for x in (out, *others) if x is not None)]
    return (
        all(isinstance(x, torch.Tensor) and not operators.has_tangent(x) for x in given)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in given))
        and a.dtype in _USUAL_RESULT
        and (out is None or (out.device == a.device and out.shape == _result_shape(a, b)))
    )


@torch.compiler.disable(
    reason="matmul_book: a graph holds only calls on tensors that need no gradients (for those, "
    "use matmul_book.nn), with plain numbers, PyTorch's types, and activations and versions by name"
)
def _uncompiled(function: Any, *args: Any, **options: Any) -> Any:
    return function(*args, **options)


def _result_shape(a: Any, b: Any) -> tuple[Any, ...]:
    """Sides that do not match are left for the call itself to refuse."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.dim() > 2 else a.shape[:-2]
    return *batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())


def _new_for_matmul(a: Any, b: Any, *_: Any) -> Any:
    return a.new_empty(_result_shape(a, b), dtype=_USUAL_RESULT[a.dtype])


def _new_for_gemm(a: Any, b: Any, *rest: Any) -> Any:
    return a.new_empty(_result_shape(a, b), dtype=rest[-1])


def _run_matmul(a: Any, b: Any, version: Any, backend: Any, debug: Any) -> Any:
    out = _new_for_matmul(a, b)
    a, b, target = operators.arrays(a, b, out)
    api.matmul(a, b, out=target, version=version, backend=backend, debug=debug)
    return out


def _run_gemm(*args: Any) -> Any:
    *tensors, alpha, beta, number_a, number_b, activation, precision, backend, _ = args
    out = _new_for_gemm(*args)
    a, b, c, bias, scale_a, scale_b, target = operators.arrays(*tensors, out)
    api.gemm(
        a,
        b,
        c,
        alpha=alpha,
        beta=beta,
        scale_a=number_a if scale_a is None else scale_a,
        scale_b=number_b if scale_b is None else scale_b,
        bias=bias,
        activation=activation,
        out=target,
        precision=precision,
        backend=backend,
    )
    return out


_matmul = operators.define(
    "matmul(Tensor a, Tensor b, str? version, str backend, bool debug)",
    _run_matmul,
    _new_for_matmul,
)
_gemm = operators.define(
    "gemm(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? scale_a, Tensor? scale_b, "
    "Scalar alpha, Scalar? beta, Scalar? number_a, Scalar? number_b, "
    "str? activation, str? precision, str backend, ScalarType out_dtype)",
    _run_gemm,
    _new_for_gemm,
)

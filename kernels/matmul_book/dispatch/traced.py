"""A call as torch.compile sees it: one operator in its graph.

A call that no operator can express ends the graph instead, and runs as it does when not compiled.
"""

import ast
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from matmul_book.dispatch import attention as attention_module
from matmul_book.dispatch import pytorch
from matmul_book.dispatch.gemm import api
from matmul_book.dispatch.gemm.request import RESULTS
from matmul_book.dispatch.operator import Arguments, Operator, by_key

Shape = tuple[int, ...]

_USUAL_RESULT = {
    getattr(torch, given.name): getattr(torch, results[0].name)
    for given, results in RESULTS.items()
}


def matmul(**given: Any) -> Any:
    a, b = given["a"], given["b"]
    if not _are_tensors(a, b) or a.dtype not in _USUAL_RESULT:
        return _uncompiled(api.matmul, **given)
    return _with_result(api.matmul, _matmul, given, _product_shape(a, b), _USUAL_RESULT[a.dtype])


def gemm(**given: Any) -> Any:
    a, b, out, dtype = given["a"], given["b"], given["out"], given["out_dtype"]
    if not _are_tensors(a, b) or a.dtype not in _USUAL_RESULT:
        return _uncompiled(api.gemm, **given)
    if dtype is None:
        scaled = given["scale_a"] is not None or given["scale_b"] is not None
        dtype = out.dtype if _are_tensors(out) else _USUAL_RESULT[a.dtype]
        dtype = torch.float32 if dtype == torch.int32 and scaled and out is None else dtype
    return _with_result(api.gemm, _gemm, given, _product_shape(a, b), dtype)


def attention(**given: Any) -> Any:
    q, k, v = given["q"], given["k"], given["v"]
    if not _are_tensors(q, k, v):
        return _uncompiled(attention_module.attention, **given)
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    lone_head = (1,) if q.dim() == 2 and max(k.dim(), v.dim()) > 2 else ()
    shape = *batch, *lone_head, *q.shape[-3:]
    return _with_result(attention_module.attention, _attention, given, shape, q.dtype)


def operator(called: Operator, args: tuple[Any, ...], kwargs: Arguments) -> None:
    given = dict(zip(called.names, args, strict=False)) | kwargs
    written = [given.get(name) for name in called.writes]
    rest = _packed({name: x for name, x in given.items() if name not in called.writes})
    if rest and len(given) == len(args) + len(kwargs) and _are_tensors(*written):
        _operator(*rest, called.key, written)
    else:
        _uncompiled(called, *args, **kwargs)


def _with_result(
    plain: Callable[..., Any], node: Callable[..., Any], given: Arguments, shape: Shape, dtype: Any
) -> Any:
    """The `node` makes a new tensor. What it cannot take, the `plain` call takes or refuses."""
    first, out = next(iter(given.values())), given["out"]
    rest = _packed({name: x for name, x in given.items() if name not in ("out", "out_dtype")})
    fits = out is None or (
        _are_tensors(out)
        and (out.device, out.dtype) == (first.device, dtype)
        and out.shape == shape
    )
    if not (rest and fits and isinstance(dtype, torch.dtype)):
        return _uncompiled(plain, **given)
    result = node(*rest, shape, dtype)
    return result if out is None else out.copy_(result)


def _are_tensors(*values: object) -> bool:
    """And need no gradients."""
    return all(
        isinstance(x, torch.Tensor)
        and not (pytorch.has_tangent(x) or (x.requires_grad and torch.is_grad_enabled()))
        for x in values
    )


def _packed(given: Arguments) -> tuple[list[torch.Tensor], list[float], str] | None:
    """Arguments as an operator takes them: tensors, numbers, and a text with the names and rest."""
    tensors, numbers, constants = {}, {}, {}
    for name, x in given.items():
        if x is None or isinstance(x, bool | str):
            constants[name] = x
        elif isinstance(x, int | float):
            numbers[name] = x
        elif _are_tensors(x):
            tensors[name] = x
        else:
            return None
    text = f"{[*tensors, *numbers]!r}, {[(name, x) for name, x in constants.items()]!r}"
    return list(tensors.values()), list(numbers.values()), text


def _unpacked(tensors: list[torch.Tensor], numbers: list[float], text: str) -> Arguments:
    names, constants = _parsed(text)
    return dict(
        zip(names, (*map(pytorch.as_array, tensors), *numbers), strict=True), **dict(constants)
    )


_parsed = lru_cache(maxsize=256)(ast.literal_eval)


@torch.compiler.disable(
    reason="matmul_book: a graph holds only calls on tensors that need no gradients (for those, "
    "use matmul_book.nn), with plain numbers, PyTorch's types, and activations and versions by name"
)
def _uncompiled(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return function(*args, **options)


def _product_shape(a: torch.Tensor, b: torch.Tensor) -> Shape:
    """Sides that do not match are left for the call itself to refuse."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.dim() > 2 else a.shape[:-2]
    return *batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())


def _new_result(tensors: Any, numbers: Any, text: str, shape: Shape, dtype: Any) -> torch.Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)


def _run(plain: Callable[..., Any], *args: Any) -> torch.Tensor:
    out = _new_result(*args)
    plain(**_unpacked(*args[:3]), out=pytorch.as_array(out))
    return out


def _run_operator(tensors: Any, numbers: Any, text: str, key: str, written: Any) -> None:
    called = by_key[key]
    if name := called.captured():
        raise TypeError(
            f"{called.__name__} uses the array {name}, of which torch.compile would know nothing: "
            "pass it as an argument"
        )
    results = dict(zip(called.writes, map(pytorch.as_array, written), strict=True))
    called(**_unpacked(tensors, numbers, text), **results)


_PACKED = "Tensor[] tensors, Scalar[] numbers, str text"
_matmul, _gemm, _attention = (
    pytorch.define(
        f"{plain.__name__}({_PACKED}, SymInt[] shape, ScalarType dtype) -> Tensor",
        partial(_run, plain),
        _new_result,
    )
    for plain in (api.matmul, api.gemm, attention_module.attention)
)
_operator = pytorch.define(
    f"operator({_PACKED}, str key, Tensor(a!)[] written) -> ()", _run_operator, lambda *_: None
)

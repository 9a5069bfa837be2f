"""One call of `matmul` or `gemm`: all its arguments, checked before anything is written."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from matmul_book.dispatch.gemm.shapes import Shapes
from matmul_book.dispatch.operands import Array, Operand, take
from matmul_book.general.activations import named_activation
from matmul_book.general.problem import Problem
from matmul_book.gpu.libraries import numpy_dtype
from matmul_book.layouts.dtypes import (
    BFLOAT16,
    BYTES,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    DType,
    accumulator_dtype,
    go_together,
)
from matmul_book.ptx.user_function import UserFunction

# For each type of input, the types of result. The first is the default.
RESULTS: dict[DType, tuple[DType, ...]] = {
    **{half: (half, FLOAT32) for half in HALVES},
    FLOAT32: (FLOAT32,),
    FLOAT64: (FLOAT64,),
    **dict.fromkeys(FLOAT8S, (BFLOAT16, FLOAT16, FLOAT32)),
    **dict.fromkeys(BYTES, (INT32,)),
}
_SCALED_INTEGERS = FLOAT32, BFLOAT16, FLOAT16
_TERMS = {FLOAT32: (*HALVES, FLOAT32), FLOAT64: (*HALVES, FLOAT32, FLOAT64), INT32: (INT32,)}
_USUAL = frozenset({float, int})
_SURELY_FITS = 1e38  # in float32


@dataclass(frozen=True)
class Request:
    """A `Problem`, and the caller's arrays that it is made of."""

    problem: Problem  # with no `out` given, its own has the right shape and type but no memory
    shapes: Shapes
    inputs: list[Operand]  # a, b, c, bias and the scales, if they are arrays and are not `out`
    out: Operand | None

    @classmethod
    def of(
        cls,
        a: Array,
        b: Array,
        out: Array | None = None,
        c: Array | None = None,
        bias: Array | None = None,
        alpha: Any = 1,
        beta: Any = 0,
        activation: Any = None,
        out_dtype: Any = None,
        precision: Any = None,
        scale_a: Array | float | None = None,
        scale_b: Array | float | None = None,
    ) -> "Request":
        first, second = take("a", a), take("b", b)
        scales: dict[str, Any] = {"scale_a": scale_a, "scale_b": scale_b}
        numbers = {name: x if is_number(x) else None for name, x in scales.items()}
        given = {"out": out, "c": c, "bias": bias}
        given |= {name: x for name, x in scales.items() if numbers[name] is None}
        others = {name: take(name, array) for name, array in given.items() if array is not None}
        for other in second, *others.values():
            first.require_beside(other)
        dtype = input_type(first, second)
        shapes, result = Shapes.of(first, second), others.pop("out", None)
        if result:
            if (shape := result.view.shape) != shapes.result:
                raise ValueError(f"a @ b has shape {shapes.result} but out has shape {shape}")
            result.require_writable()
        inputs = [first, second, *(x for x in others.values() if x.name != "c" or c is not out)]
        if result and c is out:
            others["c"] = replace(result, name="c")
        scaled = scale_a is not None or scale_b is not None
        results = _SCALED_INTEGERS if scaled and dtype in BYTES else RESULTS[dtype]
        products = f"{'scaled ' if scaled else ''}products of {dtype}"
        sums, terms = accumulator_dtype(results[0]), {}
        for term in others.values():
            is_scale = term.name in scales
            terms[term.name] = (shapes.like_scale if is_scale else shapes.like_result)(term)
            if term.view.dtype not in _TERMS[sums]:
                role = f"a scale for {dtype}" if is_scale else f"what is added to {products}"
                raise TypeError(
                    f"{term.name} is {term.view.dtype}, and {role} must be {_listed(_TERMS[sums])}"
                )
        for name, value in ("alpha", alpha), ("beta", beta):
            if not is_number(value):
                raise TypeError(f"{name} must be a real number, not {type(value).__name__}")
        rounded = factors(sums, alpha, beta, *numbers.values())
        if beta != 0 and c is None:
            raise ValueError(f"beta is {beta}, but there is no c for it to scale")
        function = _activation(activation, sums)
        out_dtype = _result_type(products, results, result, out_dtype)
        left, right = shapes.operands(first, second)
        if alpha == 0:  # as in BLAS, a and b are not read, so their NaNs stay out; nor are scales
            left, right = left[..., :0], right[..., :0, :]
            terms = {name: term for name, term in terms.items() if name not in scales}
        problem = Problem(
            left,
            right,
            shapes.like_result(result or take("out", np.empty((), out_dtype))),
            None if beta == 0 else terms["c"],  # it is not read, so its NaNs stay out
            terms.get("bias"),
            rounded.alpha,
            rounded.beta,
            function,
            checked_precision(precision, dtype),
            terms.get("scale_a"),
            terms.get("scale_b"),
        )
        return cls(problem, shapes, inputs, result)

    def with_result(self) -> tuple[Problem, Operand]:
        """The problem and its `out`, which is allocated now if the caller gave none."""
        out = self.out or self.inputs[0].new(self.shapes.result, self.problem.out.dtype)
        return replace(self.problem, out=self.shapes.like_result(out)), out


class Factors(NamedTuple):
    """`alpha` and `beta`, as a kernel takes them. New values need no new plan.

    The exceptions are 0 and 1, for which the kernel leaves something out. Then they are None.
    """

    alpha: np.generic | None  # times the scales that are numbers
    beta: np.generic | None


def is_number(value: Any) -> bool:
    return type(value) in _USUAL or isinstance(value, Real | BFLOAT16.type)


@lru_cache(maxsize=256, typed=True)
def factors(dtype: DType, alpha: Any, beta: Any, scale_a: Any, scale_b: Any) -> Factors:
    """Numbers, checked and rounded to the epilogue's type. A scale that is not one is None."""
    product = _checked("alpha", alpha, dtype)
    unused = alpha == 0 or (alpha == 1 and scale_a is None and scale_b is None)
    if scale_a is not None or scale_b is not None:
        given = {"alpha": alpha, "scale_a": scale_a, "scale_b": scale_b}
        terms = {name: _checked(name, x, dtype) for name, x in given.items() if x is not None}
        product = _checked(" * ".join(terms), math.prod(terms.values()), dtype)
    beta = _checked("beta", beta, dtype)
    return Factors(
        None if unused else dtype.type(product + 0),  # adding 0 turns -0.0 into 0.0, its equal
        None if beta in (0, 1) else dtype.type(beta),
    )


def _checked(name: str, value: Any, dtype: DType) -> int | float:
    if type(value) in _USUAL and dtype.kind == "f" and -_SURELY_FITS < value < _SURELY_FITS:
        return float(value)
    number = int(value) if isinstance(value, Integral) else float(value)
    if dtype == INT32 and not (-(2**31) <= number < 2**31 and number == int(number)):
        raise ValueError(f"the product of integers is int32, so {name} must be one too: {value}")
    if dtype != INT32 and float(np.finfo(dtype).max) < abs(number) < math.inf:
        raise ValueError(f"{name} is {value}, which is too large for the {dtype} sums")
    return number if dtype == INT32 else float(number)


def input_type(a: Operand, b: Operand) -> DType:
    if a.view.dtype not in RESULTS:
        raise TypeError(
            f"a is {a.view.dtype}, and the kernels take {_listed(tuple(RESULTS))}: convert it first"
        )
    if not go_together(a.view.dtype, b.view.dtype):
        raise TypeError(f"a is {a.view.dtype} but b is {b.view.dtype}")
    return a.view.dtype


def checked_precision(precision: Any, dtype: DType) -> str | None:
    if precision is None:
        return None
    if not isinstance(precision, str) or precision not in ("tf32", "bf16x6"):
        raise ValueError(f"precision must be None, 'tf32' or 'bf16x6', not {precision!r}")
    if dtype != FLOAT32:
        raise TypeError(f"precision={precision!r} is for float32, and a is {dtype}")
    return precision


def _listed(dtypes: tuple[DType, ...]) -> str:
    *most, last = map(str, dtypes)
    return f"{', '.join(most)} or {last}" if most else last


def _result_type(
    products: str, results: tuple[DType, ...], out: Operand | None, out_dtype: Any
) -> DType:
    if out_dtype is not None:
        name, wanted = "out_dtype", numpy_dtype(out_dtype)
        if out and out.view.dtype != wanted:
            raise TypeError(f"out_dtype is {wanted} but out is {out.view.dtype}")
    else:
        name, wanted = "out", out.view.dtype if out else results[0]
    if wanted not in results:
        hint = ": with scale_a or scale_b, they give floats" if results == (INT32,) else ""
        raise TypeError(f"{name} is {wanted}, and {products} give {_listed(results)}{hint}")
    return wanted


def _activation(activation: Any, sums: DType) -> UserFunction | None:
    if activation is None or isinstance(activation, UserFunction):
        return activation
    if isinstance(activation, str):
        return named_activation(activation, sums)
    return UserFunction.of(activation)

"""The plain numbers of a call of `gemm`: `alpha`, `beta`, and any scale that is not an array.

They are a kernel's arguments, so new values need no new plan. The exceptions are an `alpha` or a
`beta` of 0 or 1, for which a term or a multiplication is left out of the kernel.
"""

import math
import numbers
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from matmul_book.layouts.dtypes import BFLOAT16, INT32, DType

_USUAL = frozenset({float, int})
_SURELY_FITS = 1e38  # in float32


class Factors(NamedTuple):
    """As a kernel takes them. One that the kernel leaves out is None."""

    alpha: np.generic | None  # times the scales that are numbers
    beta: np.generic | None


def is_number(value: Any) -> bool:
    return type(value) in _USUAL or isinstance(value, numbers.Real | BFLOAT16.type)


@lru_cache(maxsize=256, typed=True)
def rounded(dtype: DType, alpha: Any, beta: Any, scale_a: Any, scale_b: Any) -> Factors:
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
    number = int(value) if isinstance(value, numbers.Integral) else float(value)
    if dtype == INT32 and not (-(2**31) <= number < 2**31 and number == int(number)):
        raise ValueError(f"the product of integers is int32, so {name} must be one too: {value}")
    if dtype != INT32 and float(np.finfo(dtype).max) < abs(number) < math.inf:
        raise ValueError(f"{name} is {value}, which is too large for the {dtype} sums")
    return number if dtype == INT32 else float(number)

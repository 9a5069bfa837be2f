"""The activations that `gemm` knows by name. They are compiled just as a reader's own is."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from matmul_book.layouts.dtypes import FLOAT32, INT32, DType
from matmul_book.ptx.arithmetic import exp2, maximum, reciprocal
from matmul_book.ptx.user_function import UserFunction

NAMES = ("relu", "gelu", "silu", "gelu_tanh")


@cache
def named_activation(name: str, dtype: DType) -> UserFunction:
    """The function for numbers of type `dtype`."""
    if name not in NAMES:
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(NAMES)}")
    if dtype == INT32 and name != "relu":
        raise TypeError(
            f"{name} gives fractions, and with no scale the product of integers is int32"
        )
    # A bare 0.5 is a float64 to Numba, and would make the rest of the line one too.
    zero, one, half, root_half = map(dtype.type, (0, 1, 0.5, math.sqrt(0.5)))
    linear, cubic = (dtype.type(2 * math.sqrt(2 / math.pi) * x) for x in (1, 0.044715))
    lowest = np.float32(-math.inf)  # there GELU and SiLU tend to 0, but their formulas give NaN

    def relu(x: Any) -> Any:
        return zero if x <= zero else x  # a NaN stays a NaN

    def gelu(x: Any) -> Any:
        return zero if x == lowest else half * x * (one + math.erf(root_half * x))

    def silu(x: Any) -> Any:
        return zero if x == lowest else x / (one + math.exp(-x))

    def gelu_tanh(x: Any) -> Any:
        # (1 + tanh(y)) / 2 is the sigmoid of 2y, which takes fewer instructions.
        return zero if x == lowest else x / (one + math.exp(-x * (linear + cubic * x * x)))

    if (name, dtype) == ("gelu", FLOAT32):
        return UserFunction.of(_quick_gelu())
    if dtype == FLOAT32 and name != "relu":
        return UserFunction.of(_gated(1) if name == "silu" else _gated(linear, cubic))
    return UserFunction.of({"relu": relu, "gelu": gelu, "silu": silu, "gelu_tanh": gelu_tanh}[name])


def takes_time(activation: UserFunction | None, dtype: DType) -> bool:
    """ReLU takes none: it becomes a part of the instruction that rounds."""
    return activation not in (None, named_activation("relu", dtype))


def _quick_gelu() -> Callable[[Any], Any]:
    """The same GELU to within 5e-7, in half the instructions that `erf` takes.

    GELU is relu(x), less |x| times the chance that a normal number exceeds |x|. The logarithm of
    that chance is nearly a parabola, so a short polynomial fits it.
    """
    sizes = np.linspace(0, 9, 2000)
    chances = np.array([math.erfc(size / math.sqrt(2)) / 2 for size in sizes])
    fitted = np.polyfit(sizes, np.log2(chances), 7, w=chances**0.25)
    highest, *rest = fitted.astype(np.float32)
    terms, zero, far = tuple(rest), np.float32(0), np.float32(16)  # by then the chance is 0

    def gelu(x: Any) -> Any:
        size, power = min(abs(x), far), highest
        for term in terms:
            power = power * size + term
        return (zero if x < zero else x) - size * exp2(power)

    return gelu


def _gated(linear: float, cubic: float = 0) -> Callable[[Any], Any]:
    """`x * sigmoid(linear * x + cubic * x**3)`, which both SiLU and the tanh form of GELU are.

    It has no division, whose branch would keep an epilogue's many calls from overlapping.
    """
    slope, curve = (np.float32(-math.log2(math.e) * float(x)) for x in (linear, cubic))
    one, far = np.float32(1), np.float32(-128)  # by then the sigmoid is 0

    def gated(x: Any) -> Any:
        sigmoid = reciprocal(one + exp2(x * (slope + curve * (x * x) if curve else slope)))
        return maximum(x, far) * sigmoid

    return gated

"""The activations that `gemm` knows by name. They are compiled just as a reader's own is."""

import math
from collections.abc import Callable
from decimal import Decimal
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
    lowest = np.float32(-math.inf)  # there GELU tends to 0, but its formula gives NaN

    def relu(x: Any) -> Any:
        return zero if x <= zero else x  # a NaN stays a NaN

    def gelu(x: Any) -> Any:
        return zero if x == lowest else half * x * (one + math.erf(root_half * x))

    if name in ("silu", "gelu_tanh"):
        # (1 + tanh(y)) / 2 is the sigmoid of 2y, which takes fewer instructions.
        slope, gated = math.sqrt(8 / math.pi), _gated if dtype == FLOAT32 else _wide_gated
        return UserFunction.of(gated(1) if name == "silu" else gated(slope, 0.044715 * slope))
    if (name, dtype) == ("gelu", FLOAT32):
        return UserFunction.of(_quick_gelu())
    return UserFunction.of(relu if name == "relu" else gelu)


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
    slope, curve = (np.float32(-math.log2(math.e) * x) for x in (linear, cubic))
    one, far = np.float32(1), np.float32(-128)  # by then the sigmoid is 0

    def gated(x: Any) -> Any:
        sigmoid = reciprocal(one + exp2(x * (slope + curve * (x * x) if curve else slope)))
        return maximum(x, far) * sigmoid

    return gated


def _wide_gated(linear: float, cubic: float = 0) -> Callable[[Any], Any]:
    """`_gated` for float64, whose `exp` has branches too.

    `e ** y` is `2 ** n` for the nearest whole n, times a Taylor series in what is left of y.
    """
    highest, *rest = (1 / math.factorial(i) for i in range(13, -1, -1))
    terms, log2_e, far = tuple(rest), math.log2(math.e), 708.0  # e**-far is still a normal number
    # A sum with this has no fraction, and its low bits are the exponent's bits of `2 ** n`.
    rounder = 1.5 * 2**52 + 1023
    high = round(math.log(2) * 2**32) / 2**32  # so few bits that n times it is exact
    low = float(Decimal(2).ln() - Decimal(high))

    def gated(x: Any) -> Any:
        gate = x * (linear + cubic * (x * x) if cubic else linear)
        y = -min(far, abs(gate))
        rounded = np.float64(y * log2_e + rounder)
        n, series = rounded - rounder, highest
        left = (y - n * high) - n * low
        for term in terms:
            series = series * left + term
        power = series * np.int64(rounded.view(np.int64) << 52).view(np.float64)
        inverse = np.float64(reciprocal(np.float32(1 + power)))
        error = 1 - (1 + power) * inverse
        inverse += inverse * (error + error * error)  # that over 1 - error, to the third order
        return (0.0 if gate < -far else x) * (power if gate < 0 else 1.0) * inverse

    return gated

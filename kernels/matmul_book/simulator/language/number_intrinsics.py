"""The intrinsics that only work on numbers: bits, `fma`, `cuda.fp16` and `cuda.libdevice`."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.number_types import DTYPES, NumberType, kind_of
from matmul_book.simulator.trace import count_operations

_Function = Callable[..., Any]
_F16, _F32, _F64 = map(np.dtype, ("f2", "f4", "f8"))
_I32, _I64, _U32, _U64 = map(np.dtype, ("i4", "i8", "u4", "u8"))
_SELECTED = "f4", "f8", "i2", "i4", "i8", "u2", "u4", "u8"
_caster = cache(NumberType)


def cast(value: Any, dtype: DType) -> Any:
    return _caster(dtype)(value)


def _bits(value: Any) -> tuple[str, DType]:
    """An integer's bits, the highest first, and its type."""
    dtype = dtype_of(integer("counting or reversing bits", value))
    width = 8 * dtype.itemsize
    return f"{int(value) % 2**width:0{width}b}", dtype


def dtype_of(value: Any) -> DType:
    return DTYPES.get(kind_of(value), np.dtype(object))


def popc(value: Any) -> Any:
    bits, dtype = _bits(value)
    return cast(bits.count("1"), dtype)


def clz(value: Any) -> Any:
    bits, dtype = _bits(value)
    return cast(len(bits) - len(bits.lstrip("0")), dtype)


def ffs(value: Any) -> Any:
    return cast(_bits(value)[0][::-1].find("1") + 1, _U32)


def brev(value: Any) -> Any:
    dtype = _U64 if _bits(value)[1].itemsize == 8 else _U32
    return cast(int(_bits(dtype.type(cast(value, dtype)))[0][::-1], 2), dtype)


def selp(test: Any, a: Any, b: Any) -> Any:
    dtype = dtype_of(a)
    if kind_of(test) is not bool or dtype != dtype_of(b) or dtype.str[1:] not in _SELECTED:
        problem = "cuda.selp takes a comparison and two numbers of one type, but no 16-bit floats"
        refuse(TypeError, problem, "write `a if test else b`")
    return a if test else b


def integer(name: str, value: Any, kinds: str = "iub") -> Any:
    """`value`, which Numba does not convert for `name`."""
    if dtype_of(value).kind not in kinds:
        fix = "convert it with int(), or compare it with 0"
        refuse(TypeError, f"{name} needs an integer here, not a {dtype_of(value)}", fix)
    return value


def _fused_to_odd(a: float, b: float, c: float) -> float:
    """a × b + c, for floats of 32 bits at most, whose product a float64 holds exactly.

    An inexact sum is rounded to an odd last bit, so that a second rounding comes out as one would.
    """
    total = a * b + c
    error = math.isfinite(total) and math.fsum((a * b, c, -total))
    if error and total / math.ulp(total) % 2 == 0:
        return math.nextafter(total, math.copysign(math.inf, error))
    return total


def fused(a: float, b: float, c: float, dtype: DType) -> Any:
    """a × b + c, rounded just once."""
    if dtype != _F64 or not (math.isfinite(a) and math.isfinite(b)):
        return dtype.type(_fused_to_odd(a, b, c))
    if not math.isfinite(c):
        return dtype.type(c)
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return dtype.type(float(exact) if exact else a * b + c)  # a Fraction has no -0.0
    except OverflowError:
        return dtype.type(math.inf if exact > 0 else -math.inf)


def fmax(a: Any, b: Any) -> Any:
    """PTX's `max`: a NaN loses, and so does -0 against +0."""
    return b if a != a or b > a or (a == b and math.copysign(1, a) < 0) else a


def fmin(a: Any, b: Any) -> Any:
    return -fmax(-a, -b)


def _saturate(value: Any) -> Any:
    """Clamped to the range from 0 to 1. A NaN gives 0."""
    return fmin(fmax(value, 0.0), 1.0)


def _float_type(*values: Any) -> DType:
    return _F32 if all(type(x) in (np.float32, np.float16) for x in values) else _F64


def fma(a: Any, b: Any, c: Any) -> Any:
    count_operations(2)
    return fused(float(a), float(b), float(c), _float_type(a, b, c))


def _cube_root(value: Any) -> Any:
    """A step of Newton's method makes that of a cube exact, which the C library's may not be."""
    root = np.cbrt(value)
    return root - (root - value / root**2) / 3 if 0 < abs(root) < math.inf else root


def cbrt(value: Any) -> Any:
    return cast(_cube_root(float(value)), _float_type(value))


def _on(dtype: DType, function: _Function) -> _Function:
    """`function` with C's conversions. It computes floats in float64, and rounds at the end."""
    wide = np.float64 if dtype.kind == "f" else int
    return lambda *values: cast(function(*(wide(cast(x, dtype)) for x in values)), dtype)


def _reinterpret(source: DType, target: DType) -> _Function:
    return lambda x: cast(source.type(cast(x, source)).view(target), target)


def _pair(dtype: DType, function: _Function, second: DType) -> _Function:
    def call(x: Any) -> tuple[Any, Any]:
        results = function(np.float64(cast(x, dtype)))
        return cast(results[0], dtype), cast(results[1], second)

    return call


_IN_NUMPY = (
    "cos cosh sin sinh tan tanh sqrt hypot exp exp2 expm1 log log2 log10 log1p "
    "ceil floor trunc rint fabs copysign fmod"
)
_INVERSES = "cos cosh sin sinh tan tan2 tanh"
_FAST = "cos sin tan exp exp10 pow log log2 log10"

# C's functions of floats, computed in float64.
_REAL: dict[str, _Function] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _INVERSES.split()},
    "cbrt": _cube_root,
    "erf": math.erf,
    "erfc": math.erfc,
    "exp10": lambda x: 10**x,
    "fmax": fmax,
    "fmin": fmin,
    "nearbyint": np.rint,
    "normcdf": lambda x: math.erfc(-x / math.sqrt(2)) / 2,
    "pow": np.power,
    "rcbrt": lambda x: 1 / _cube_root(x),
    "round": lambda x: np.trunc(x) + np.copysign(abs(np.modf(x)[0]) >= 0.5, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _saturating(function: _Function) -> _Function:
    return lambda *values: _saturate(function(*values))


def _comparison(name: str, with_nan: bool) -> _Function:
    compare = getattr(operator, name)
    return lambda a, b: with_nan if a != a or b != b else bool(compare(a, b))


_SUMS: dict[str, _Function] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS = "eq", "ne", "ge", "gt", "le", "lt"
_OF_A_HALF = "cos sin tanh sqrt rsqrt exp exp2 exp10 log log2 log10 ceil floor trunc rint"

FP16: dict[str, _Function] = {
    **{x: _on(_F16, _SUMS[name]) for name in _SUMS for x in (f"h{name}", f"__h{name}_rn")},
    **{f"__h{name}_sat": _on(_F16, _saturating(_SUMS[name])) for name in _SUMS},
    **{f"h{name}": _on(_F16, _REAL[name]) for name in _OF_A_HALF.split()},
    **{f"h{name}": _comparison(name, with_nan=False) for name in _COMPARISONS},
    **{f"__h{name}u": _comparison(name, with_nan=True) for name in _COMPARISONS},
    "habs": _on(_F16, abs),
    "hneg": _on(_F16, operator.neg),
    "hdiv": _on(_F16, operator.truediv),
    "hrcp": _on(_F16, np.reciprocal),
    "hfma": _on(_F16, _fused_to_odd),
    "__hfma_sat": _on(_F16, _saturating(_fused_to_odd)),
    "hmax": _on(_F16, fmax),
    "hmin": _on(_F16, fmin),
    "htanh_approx": _on(_F16, np.tanh),
    "float2half": lambda x: np.float16(np.float32(x)),
    "double2half": np.float16,
    "half2float": np.float32,
}


def _library(dtype: DType) -> dict[str, _Function]:
    """The functions that libdevice has for both float32 and float64."""
    return {
        **{name: _on(dtype, function) for name, function in _REAL.items()},
        "fma": _on(dtype, lambda a, b, c: fused(float(a), float(b), float(c), dtype)),
        "frexp": _pair(dtype, np.frexp, _I32),
        "ldexp": lambda x, power: np.ldexp(dtype.type(x), np.int32(cast(power, _I32))),
        "modf": _pair(dtype, np.modf, dtype),
        "sincos": _pair(dtype, lambda x: (np.sin(x), np.cos(x)), dtype),
    }


LIBDEVICE: dict[str, _Function] = {
    **_library(_F64),
    **{f"{name}f": function for name, function in _library(_F32).items()},
    **{f"fast_{name}f": _on(_F32, _REAL[name]) for name in _FAST.split()},
    **{f"f{x}_rn": _on(_F32, getattr(operator, x)) for x in ["add", "sub", "mul"]},
    "fast_fdividef": _on(_F32, operator.truediv),
    "saturatef": _on(_F32, _saturate),
    "float_as_int": _reinterpret(_F32, _I32),
    "int_as_float": _reinterpret(_I32, _F32),
    "double_as_longlong": _reinterpret(_F64, _I64),
    "longlong_as_double": _reinterpret(_I64, _F64),
    "mulhi": _on(_I32, lambda a, b: a * b >> 32),
    "mul64hi": _on(_I64, lambda a, b: a * b >> 64),
    "sad": _on(_I32, lambda a, b, c: abs(a - b) + c),
}

"""The built-in, `math` and `cmath` functions, as numba-cuda compiles them."""

import cmath
import math
from collections.abc import Iterable, Iterator
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.number_intrinsics import fmax, fmin
from matmul_book.simulator.language.number_types import (
    C64,
    C128,
    COMPLEX,
    DTYPES,
    F16,
    F32,
    F64,
    I32,
    I64,
    REAL,
    SIGNED,
    U64,
    UNSIGNED,
    NumberType,
    ScalarType,
    best_match,
    cast_to,
    kind_of,
    type_name,
    unify,
)
from matmul_book.simulator.language.operators import (
    FOR_OPERATOR_MODULE,
    OPERATORS,
    Cases,
    Function,
    alike,
    giving,
    overloaded,
    pure,
)
from matmul_book.simulator.trace import count_special

_WITH_FLOAT16 = "sin cos ceil floor trunc sqrt log log2 log10 exp exp2 fabs"
_OF_ONE = "acos acosh asin asinh atan atanh cosh sinh tan tanh erf erfc expm1 log1p gamma lgamma"
_OF_COMPLEX = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh exp log log10 sqrt"
_DIGITS_IN_A_FLOAT = 22  # 1e22 is the largest power of ten that a float64 holds exactly

# Where Python's `math` raises, C's gives an infinity or a NaN. NumPy has the rest.
_AT_FAULTS: dict[str, Function] = {
    "lgamma": lambda x: math.inf,
    "gamma": lambda x: math.copysign(math.inf, x) if x > -1 else math.nan,
    "remainder": lambda x, y: math.nan,
}


def _as_in_c(module: Any, name: str) -> Function:
    """In double precision, and never raising."""
    if name in ("ceil", "floor", "trunc"):  # these keep the sign of a zero
        return lambda x: getattr(np, name)(F64(x))

    def call(*args: Any) -> Any:
        if name not in ("fabs", "copysign"):
            count_special()
        try:
            return getattr(module, name)(*args)
        except (OverflowError, ValueError):
            return (_AT_FAULTS.get(name) or getattr(np, name))(*args)

    return call


def _each(kinds: Iterable[ScalarType], count: int, function: Function) -> Cases:
    """Arguments and a result of one kind, but that integers give a float64."""
    return {(k,) * count: giving(F64 if k in (I64, U64) else k, function) for k in kinds}


def _times(factor: float, x: Any) -> Any:
    return x * (F32(factor) if type(x) is F32 else factor)


def _overloads(module: Any, cases: dict[str, Cases]) -> dict[Any, Function]:
    return {getattr(module, x): overloaded(getattr(module, x), cases[x]) for x in cases}


def _math() -> dict[Any, Function]:
    numbers = I64, U64, *REAL
    cases: dict[str, Cases] = {}
    for names, kinds, count in (
        (_WITH_FLOAT16, (*numbers, F16), 1),
        (_OF_ONE, numbers, 1),
        ("atan2 hypot", numbers, 2),
        ("copysign fmod remainder pow", REAL, 2),
    ):
        cases |= {name: _each(kinds, count, _as_in_c(math, name)) for name in names.split()}
    for name in "isnan", "isinf", "isfinite":
        cases[name] = alike(numbers, 1, getattr(math, name))
    cases["pow"] |= {(kind, I32): giving(kind, _as_in_c(math, "pow")) for kind in REAL}
    cases["ldexp"] = {(kind, I32): giving(kind, _as_in_c(math, "ldexp")) for kind in REAL}
    cases["nextafter"] = _each(REAL, 2, np.nextafter)
    cases["modf"] = alike(REAL[::-1], 1, np.modf)
    cases["frexp"] = alike(REAL, 1, lambda x: (type(x)(math.frexp(x)[0]), I32(math.frexp(x)[1])))
    for name, factor in ("degrees", 180 / math.pi), ("radians", math.pi / 180):
        cases[name] = _each(numbers, 1, partial(_times, factor))
    return _overloads(math, cases)


def _cmath() -> dict[Any, Function]:
    cases = {name: _each(COMPLEX, 1, _as_in_c(cmath, name)) for name in _OF_COMPLEX.split()}
    for name in "isnan", "isinf", "isfinite":
        cases[name] = alike(COMPLEX, 1, getattr(cmath, name))
    cases["log"] |= alike(COMPLEX, 2, lambda z, base: np.log(z) / np.log(base))
    cases["phase"] = alike(COMPLEX, 1, np.angle)
    cases["polar"] = alike(COMPLEX, 1, lambda z: (np.hypot(z.real, z.imag), np.angle(z)))
    cases["rect"] = {(F64, F64): giving(C128, _rect)}
    return _overloads(cmath, cases)


def _rect(radius: Any, angle: Any) -> complex:
    undefined = math.isinf(angle) and radius
    return complex(math.nan, math.nan) if undefined else cmath.rect(radius, angle)


def _round_to_digits(x: Any, digits: int) -> Any:
    power, wide = OPERATORS["**"], np.float64(x)
    rest = 10.0**_DIGITS_IN_A_FLOAT if digits > _DIGITS_IN_A_FLOAT else 1.0
    scale = power(10.0, digits - _DIGITS_IN_A_FLOAT if rest > 1 else abs(digits))
    scaled = wide * scale * rest if digits >= 0 else wide / scale
    if not math.isfinite(scaled):
        return x
    whole = np.float64(cast_to(I64)(np.rint(scaled)))
    return type(x)(whole / rest / scale if digits >= 0 else whole * scale)


def _extreme(original: Function, of_floats: Function) -> Function:
    """Two floats go to CUDA's fmin or fmax, which drops a NaN. The rest compare as in Python."""

    def of_two(a: Any, b: Any) -> Any:
        if type(a) is int is type(b) or not all(kinds := [kind_of(a), kind_of(b)]):
            return original(a, b)
        return original(*map(cast_to(unify(kinds)), (a, b)))

    def extreme(*args: Any) -> Any:
        if len(args) == 2 and {*map(kind_of, args)} <= {*REAL}:
            return of_floats(*map(cast_to(unify(map(kind_of, args))), args))
        return reduce(of_two, args if len(args) > 1 else args[0])

    return pure(extreme)


def _int(value: Any) -> Any:
    return value if kind_of(value) in SIGNED + UNSIGNED else cast_to(I64)(value)


def _float(value: Any) -> Any:
    if isinstance(value, str):
        return float(value)
    return value if type(value) in (F16, F32) else cast_to(F64)(value)


def _complex(*parts: Any) -> Any:
    return (C64 if {*map(type, parts)} == {F32} else C128)(
        complex(*(x.item() if type(x) in COMPLEX else x for x in parts))
    )


class _BuiltinType(NumberType):
    """`int`, `float` or `complex`, whose result's width depends on what it is given."""

    def __init__(self, kind: ScalarType, convert: Function) -> None:
        super().__init__(DTYPES[kind])
        self._convert = convert

    def __call__(self, *values: Any) -> Any:
        return self._convert(*values)


@cache
def counter_kind(kinds: tuple[ScalarType, ...]) -> ScalarType:
    """The type of the numbers that `range` counts with, given arguments of these."""
    wanted = best_match(kinds, [(kind,) * len(kinds) for kind in (I32, I64, U64)])
    return wanted and wanted[0]


class _SizedRange:
    """A range of integers that are not int64s."""

    def __init__(self, kind: ScalarType, steps: range) -> None:
        self._kind, self._steps = kind, steps
        self.start, self.stop, self.step = map(kind, (steps.start, steps.stop, steps.step))

    def __iter__(self) -> Iterator[Any]:
        return map(self._kind, self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Any:
        return self._kind(self._steps[index])


def numba_range(*args: Any) -> Any:
    kinds = tuple(map(kind_of, args))
    if not (kind := all(kinds) and counter_kind(kinds)):
        given = " and ".join(map(type_name, args))
        refuse(TypeError, f"`range` cannot take {given}", "give it one to three integers")
    steps = range(*map(cast_to(kind), args))
    return steps if kind is I64 else _SizedRange(kind, steps)


def _printed(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_printed, value))}{',' if len(value) == 1 else ''})"
    if not isinstance(value, int | str | np.bool_) and kind_of(value) not in (F16, *REAL):
        fix = "print numbers one at a time, converted with float() if need be"
        refuse(TypeError, f"a kernel cannot print {type_name(value)}", fix)
    return f"{float(value):f}" if kind_of(value) in (F16, *REAL) else str(value)


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return OPERATORS["//"](a, b), OPERATORS["%"](a, b)


_absolute = {(kind,): giving(kind, abs) for kind in (*SIGNED, *UNSIGNED, F16, *REAL)}

# What a kernel gets in place of each function.
FUNCTIONS: dict[Any, Any] = {
    **_math(),
    **_cmath(),
    **FOR_OPERATOR_MODULE,
    abs: overloaded(abs, _absolute | alike(COMPLEX, 1, lambda z: np.hypot(z.real, z.imag))),
    round: overloaded(
        round,
        alike(REAL, 1, giving(I64, np.rint)) | {(kind, I64): _round_to_digits for kind in REAL},
    ),
    divmod: overloaded(divmod, alike((I64, U64, *REAL), 2, _divmod)),
    pow: OPERATORS["**"],
    min: _extreme(min, fmin),
    max: _extreme(max, fmax),
    sum: pure(lambda values, start=0: reduce(OPERATORS["+"], values, start)),
    **{x: pure(partial(x)) for x in (math.gcd, math.isqrt, math.prod)},  # of constants
    bool: NumberType(DTYPES[bool]),
    int: _BuiltinType(I64, _int),
    float: _BuiltinType(F64, _float),
    complex: _BuiltinType(C128, _complex),
    range: numba_range,
    print: lambda *values: print(*map(_printed, values)),
}

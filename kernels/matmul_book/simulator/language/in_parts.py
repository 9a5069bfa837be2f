"""Numbers on their way into a part, inside it and out again, as the compiler traces them.

There a float that only the GPU will know is a float32, and a Python float is a constant.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.bytecode import with_operators
from matmul_book.simulator.language.functions import FUNCTIONS
from matmul_book.simulator.language.number_types import (
    BF16,
    F16,
    F32,
    F64,
    I32,
    U64,
    NumberType,
    SizedInt,
    as_number,
    cast_to,
)

_ELSEWHERE = "do that in the kernel, and pass the result in"


def to_part(value: Any) -> Any:
    """A number type becomes a dtype, a float a float32, and all integers but a uint64 an int."""
    kind = type(value)
    if kind is int:
        return value
    if isinstance(value, SizedInt):
        return np.uint64(value) if kind is U64 else int(value)
    if kind in (F16, BF16, F64):
        return F32(value)
    if kind is tuple:
        return tuple(map(to_part, value))
    numpy_type = kind is type and issubclass(value, np.generic)
    return np.dtype(value) if numpy_type or kind is NumberType else value


def from_part(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return tuple(map(from_part, value))
    if kind in (F16, BF16, F64):
        return F32(value)
    if kind is int or (isinstance(value, np.integer) and kind is not np.uint64):
        return I32(value) if _fits(value) else int(value)
    return as_number(value)


def _fits(value: Any) -> bool:
    return bool(-(2**31) <= value < 2**31)


def _by_numba(usual: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if not any(isinstance(x, F32) for x in args):
            with suppress(OverflowError, ValueError):
                return usual(*args)
        if len(args) > 1 or usual not in FUNCTIONS:
            refuse(TypeError, f"a part has no math.{usual.__name__} of these values", _ELSEWHERE)
        kind = type(args[0]) if isinstance(args[0], F32) else F32  # a trace's subclass counts
        return kind(FUNCTIONS[usual](F32(*args)))

    return function


def _dividing(usual: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def divide(a: Any, b: Any) -> Any:
        if isinstance(a, F32) or isinstance(b, F32) or (type(a) is type(b) is int and b <= 0):
            problem = f"in a part, // and % take an integer and a positive one, not {a} and {b}"
            refuse(ValueError, problem, _ELSEWHERE)
        return usual(a, b)

    return divide


def _power(a: Any, b: Any) -> Any:
    if (isinstance(a, F32) or isinstance(b, F32)) and not (isinstance(b, int) and b > 0):
        refuse(TypeError, "in a part, an exponent is a constant positive integer", _ELSEWHERE)
    return math.prod([a] * b) if isinstance(a, F32) else a**b


class _Shifted(int):
    """What `<<` made of 32 bits. It is a negative number if `>>` then finds the sign bit set."""


def _shift_left(a: Any, b: Any) -> Any:
    overflows = type(a) is type(b) is int and _fits(a) and not _fits(a << b)
    return _Shifted(a << b) if overflows else a << b


_OPERATORS = {
    "/": lambda a, b: F32(a) / F32(b) if type(b) in (int, float) and not b else a / b,
    "//": _dividing(operator.floordiv),
    "%": _dividing(operator.mod),
    "**": _power,
    "<<": _shift_left,
    ">>": lambda a, b: (cast_to(I32)(a) if type(a) is _Shifted else a) >> b,
}
_MATH = {name: _by_numba(x) for name, x in vars(math).items() if type(x) is type(math.exp)}
_BY_ID = {id(getattr(math, name)): function for name, function in _MATH.items()}
_BY_ID[id(math)] = SimpleNamespace(**vars(math) | _MATH)  # type: ignore[assignment]


def bind_part(function: Any) -> Callable[..., Any]:
    """A copy of a reader's part, whose operators and `math` mean what they do on the GPU."""
    scope = {name: _BY_ID.get(id(x), x) for name, x in function.__globals__.items()}
    code = with_operators(function.__code__, _OPERATORS)
    copy = FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

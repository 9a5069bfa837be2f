"""A reader's own function of one number, as something that a part can call."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.ptx.backend import current
from matmul_book.ptx.origins import package_of
from matmul_book.ptx.part import is_part
from matmul_book.ptx.reach import Reach

_COPIED = (tuple, ModuleType, np.ndarray, np.generic, np.dtype, np.ufunc)
_KNOWN_MODULES = ("math", "numpy", "numba", "builtins", "operator", "_operator")

_AS_IN_MATH = "exp exp2 expm1 log log2 log10 log1p sqrt hypot fabs copysign floor ceil isnan isinf"
_TRIGONOMETRY = "sin cos tan sinh cosh tanh"

# numba-cuda lacks most of NumPy's functions for single numbers. These take their place.
FOR_NUMBERS: dict[Any, Any] = {
    **{getattr(np, x): getattr(math, x) for x in f"{_AS_IN_MATH} {_TRIGONOMETRY}".split()},
    **{getattr(np, f"arc{x}"): getattr(math, f"a{x}") for x in _TRIGONOMETRY.split()},
    np.absolute: abs,
    np.negative: operator.neg,
    np.power: operator.pow,
    np.remainder: operator.mod,
    np.square: lambda x: x * x,
    np.sign: lambda x: np.float32(1 if x > 0 else -1) if x > 0 or x < 0 else x,
    np.maximum: lambda x, y: x if x > y or x != x else y,
    np.minimum: lambda x, y: x if x < y or x != x else y,
    np.clip: lambda x, low, high: low if x < low else high if x > high else x,
    np.where: lambda condition, x, y: x if condition else y,
}


@dataclass(frozen=True)
class UserFunction:
    """Numba compiles it, and the simulator calls it.

    It holds a copy of the function, with the values that it read when this was made. Two are equal
    when their code and those values are, so a lambda that is made afresh for each call is compiled
    once, and one whose constants change is compiled again.
    """

    function: FunctionType = field(compare=False, repr=False)
    digest: str

    @classmethod
    def of(cls, given: Callable[..., Any]) -> "UserFunction":
        function = getattr(given, "py_func", given)
        if not isinstance(function, FunctionType):
            function = _in_python(given)
        held, latest = _held_by(function), _latest(function.__code__)
        for then, reach, made in latest:
            if len(held) == len(then) and all(map(operator.is_, held, then)) and reach.is_current():
                return made
        _require_one_argument(function)
        reach = Reach(function)
        for name, value in reach.values:
            if value is not function:
                _require_usable(name, value)
        made = cls(reach.frozen[0], reach.digest)
        latest[:] = [(held, reach, made)]
        return made

    def __call__(self, value: Any, dtype: DType) -> Any:
        """The function of a value of type `dtype`, converted back to that type."""
        return current.get().apply(self, value, dtype)


@lru_cache(maxsize=256)
def _latest(code: CodeType) -> list[tuple[list[Any], Reach, UserFunction]]:
    """Room for the last one made from this code, so that a warm call needs no walk."""
    return []


def _held_by(function: FunctionType) -> list[Any]:
    """What tells two functions with the same code apart."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__globals__, *cells, *(function.__defaults__ or ())]


def _in_python(given: Any) -> Any:
    if not (
        isinstance(given, np.ufunc) or getattr(given, "__self__", None) is math or given is abs
    ):
        raise TypeError(f"{given!r} is not a plain Python function, so it cannot be compiled")
    function = lambda x: given(x)  # noqa: E731
    function.__name__ = given.__name__
    return function


def _require_one_argument(function: FunctionType) -> None:
    code, optional = function.__code__, len(function.__defaults__ or ())
    if not code.co_argcount - optional <= 1 <= code.co_argcount or code.co_kwonlyargcount:
        raise TypeError(f"{function.__name__} must take one number, by position")


def _require_usable(name: str, value: Any) -> None:
    known = package_of(value) in _KNOWN_MODULES and not isinstance(value, list | dict | set)
    if not (known or isinstance(value, _COPIED) or hasattr(value, "py_func") or is_part(value)):
        raise TypeError(
            f"the function uses `{name}`, a {type(value).__name__}, which a GPU cannot: use "
            "numbers, tuples, NumPy arrays, `math`, and helpers marked @cuda.jit(device=True)"
        )

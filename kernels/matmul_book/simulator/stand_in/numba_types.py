"""Where there is no Numba: its types, as far as kernels and their signatures name them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Declared(NamedTuple):
    """A signature, with the fields that Numba's has."""

    args: tuple[Any, ...]
    return_type: Any = None


class _Type:
    __module__ = "numba"  # by which the simulator knows a type

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        if all(isinstance(x, _Type) for x in args):
            return Declared(args, self)
        return np.dtype(self.name).type(*args)


class _Array(_Type):
    __module__ = "numba"

    def __init__(self, dtype: _Type, ndim: int, layout: str) -> None:
        super().__init__(f"array({dtype}, {ndim}d, {layout})")
        self.dtype, self.ndim, self.layout = dtype, ndim, layout


class _Number(_Type):
    __module__ = "numba"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.dtype = np.dtype(name)
        self.bitwidth = 8 * self.dtype.itemsize

    def __getitem__(self, sides: Any) -> _Array:
        """`float32[:, ::1]` is a row-major matrix, and `float32[:, :]` any matrix."""
        sides = sides if isinstance(sides, tuple) else (sides,)
        layout = "C" if sides[-1].step == 1 else "F" if sides[0].step == 1 else "A"
        return _Array(self, len(sides), layout)


_CODES = "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
TYPES: dict[str, Any] = {code: _Number(np.dtype(code).name) for code in _CODES.split()}
TYPES |= {number.name: number for number in TYPES.values()}
_ALIASES = {"boolean": "b1", "bool_": "b1", "byte": "u1", "intc": "i4", "uintc": "u4"}
_ALIASES |= {"int_": "i8", "intp": "i8", "uint": "u8", "uintp": "u8", "double": "f8"}
TYPES |= {alias: TYPES[code] for alias, code in _ALIASES.items()}
TYPES |= dict.fromkeys(("void", "none"), _Type("none")) | {"Array": _Array}
del TYPES["bool"]  # `from numba import *` must not hide Python's


def _as_plain_python(function: Any = None, *args: Any, **options: Any) -> Callable[..., Any]:
    is_function = callable(function) and not isinstance(function, _Type)
    return function if is_function else _as_plain_python


# A program often checks its kernel against a function that it compiles for the CPU.
FOR_THE_CPU = {"jit": _as_plain_python, "njit": _as_plain_python, "prange": range}


class NumbaPerformanceWarning(Warning):
    """Programs import it to turn it off."""

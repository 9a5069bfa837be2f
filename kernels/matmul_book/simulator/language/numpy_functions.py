"""The NumPy functions that numba-cuda compiles."""

from functools import cache
from operator import methodcaller
from typing import Any

import numpy as np

from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.array_methods import REDUCTIONS, ArrayMethods
from matmul_book.simulator.language.number_types import (
    BF16,
    DTYPES,
    F16,
    OF_DTYPE,
    ScalarType,
    as_number,
    cast_to,
    kind_of,
    type_name,
)
from matmul_book.simulator.language.operators import Function, pure

_UFUNCS = """
    sin cos tan arcsin arccos arctan arctan2 hypot sinh cosh tanh arcsinh arccosh arctanh
    deg2rad radians rad2deg degrees log log2 log10 isnan conjugate divide
    greater greater_equal less less_equal not_equal equal maximum minimum fmax fmin
    logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
"""
_EXTREMES = np.maximum, np.minimum, np.fmax, np.fmin


@cache
def _loop(ufunc: np.ufunc, kinds: tuple[ScalarType, ...]) -> list[ScalarType]:
    """NumPy's first loop that fits, but that an integer beside a float fits any float."""
    given = [DTYPES[kind] for kind in kinds]
    if {F16, BF16} & {*kinds}:
        return []
    mixed = any(dtype.kind in "fc" for dtype in given)
    for signature in ufunc.types:
        wanted = [np.dtype(code) for code in signature[: ufunc.nin]]
        if all(
            to in OF_DTYPE
            and to != F16
            and (np.can_cast(dtype, to) or (mixed and dtype.kind in "iu" and to.kind in "fc"))
            for dtype, to in zip(given, wanted, strict=True)
        ):
            return [OF_DTYPE[dtype] for dtype in wanted]
    return []


def _for_ufunc(ufunc: np.ufunc) -> Function:
    def of_numbers(*args: Any) -> Any:
        if any(isinstance(x, np.datetime64 | np.timedelta64) for x in args):
            return ufunc(*args)
        kinds = tuple(map(kind_of, args))
        if len(args) != ufunc.nin or not all(kinds) or not (wanted := _loop(ufunc, kinds)):
            refuse(
                NotImplementedError,
                f"a kernel has no np.{ufunc.__name__} of {' and '.join(map(type_name, args))}",
                "give it single numbers, with np.float32() round a 16-bit float; or pass an array "
                "for the result as a last argument",
            )
        pairs = zip(wanted, args, strict=True)
        numbers = [DTYPES[kind].type(cast_to(kind)(x)) for kind, x in pairs]
        ties = ufunc in _EXTREMES and numbers[0] == numbers[1]  # NumPy's zero varies with the CPU
        return as_number(numbers[0] if ties else ufunc(*numbers))

    def call(*args: Any) -> Any:
        if len(args) == ufunc.nin + 1 and isinstance(args[-1], ArrayMethods):
            return args[-1].set_each(of_numbers, *args[:-1])
        return of_numbers(*args)

    return pure(call)


def _as_method(name: str) -> Function:
    def call(array: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(array, ArrayMethods):
            refuse(
                NotImplementedError,
                f"a kernel has no np.{name} of {type_name(array)}",
                "give it an array",
            )
        return methodcaller(name, *args, **options)(array)

    return call


# What a kernel gets in place of each function.
NUMPY_FUNCTIONS: dict[Any, Function] = {
    **{getattr(np, name): _for_ufunc(getattr(np, name)) for name in _UFUNCS.split()},
    **{getattr(np, x): _as_method(x) for x in (*REDUCTIONS, "ravel")},
    np.amin: _as_method("min"),
    np.amax: _as_method("max"),
    np.size: lambda array: array.size,
    np.shape: lambda array: array.shape,
    np.ndenumerate: lambda array: ((at, array[at]) for at in np.ndindex(array.shape)),
}

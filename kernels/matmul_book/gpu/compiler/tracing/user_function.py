"""Compiles a user's function as a device function, and calls it from a part."""

from functools import cache, lru_cache
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.decorators import jit  # use_simulator() replaces cuda.jit

from matmul_book.gpu.compiler.passes.bfloat16 import numba_scalar
from matmul_book.gpu.compiler.tracing.symbols import Symbol, builder, convert
from matmul_book.layouts.dtypes import DType
from matmul_book.ptx.bytecode import names_in
from matmul_book.ptx.reach import Jitted
from matmul_book.ptx.user_function import FOR_NUMBERS, UserFunction


@cache
def _stand_in(function: Any) -> Any:
    found = FOR_NUMBERS[function]
    return jit(device=True)(found) if isinstance(found, FunctionType) else found


def _for_numbers(function: FunctionType, made: dict[Any, Any]) -> Any:
    """A copy that sees our stand-ins for NumPy's functions, as do the helpers that it calls."""
    if function not in made:
        names, scope = names_in(function.__code__), dict(function.__globals__)
        cells = tuple(CellType() for _ in function.__closure__ or ())
        made[function] = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        scope |= {name: _seen_as(scope[name], names, made) for name in names & scope.keys()}
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = _seen_as(original.cell_contents, names, made)
    return made[function]


def _seen_as(value: Any, names: set[str], made: dict[Any, Any]) -> Any:
    if isinstance(value, ModuleType) and value.__name__.split(".")[0] not in ("math", "numba"):
        module = ModuleType(f"{value.__name__}_for_numbers")
        for name in names & vars(value).keys():
            member = vars(value)[name]
            unfit = value is np and callable(member) and not isinstance(member, type)
            if member is not value and (not unfit or member in FOR_NUMBERS):
                setattr(module, name, _seen_as(member, names - {name}, made))
        return module
    if isinstance(helper := getattr(value, "py_func", None), FunctionType):
        return Jitted(value, _for_numbers(helper, made))
    return _stand_in(value) if callable(value) and value in FOR_NUMBERS else value


@lru_cache(maxsize=64)
def _device_function(given: UserFunction) -> Any:
    inner = jit(device=True)(_for_numbers(given.function, {}))
    return jit(device=True)(lambda x: inner(x))  # so that defaults are filled in


def call_user_function(context: Any, given: UserFunction, value: Any, dtype: DType) -> Symbol:
    b, kind = builder.get(), numba_scalar(dtype)
    callee = types.Dispatcher(_device_function(given))
    name = given.function.__name__
    try:
        signature = callee.get_call_type(context.typing_context, (kind,), {})
    except Exception as error:  # Numba has two families of errors, and lets others through too
        raise TypeError(
            f"Numba cannot compile the activation {name} for one {dtype}: write it with "
            f"arithmetic, `if` and `math`. It said: {error}"
        ) from None
    if not isinstance(signature.return_type, types.Integer | types.Float | types.Boolean):
        raise TypeError(f"{name} must return one real number, not {signature.return_type}")
    argument = convert(value, context.get_value_type(kind))
    if b.function.name == "scratch":  # only the result's type is wanted
        return Symbol(argument)
    result = context.get_function(callee, signature)(b, [argument])
    return Symbol(context.cast(b, result, signature.return_type, kind))

"""Counts the arithmetic that parts do, for a trace.

A part is plain Python, so the numbers count for it. Each float that a traced part gets from its
kernel or from an instruction is of a subclass whose operators count, and give another of its sort.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from matmul_book.simulator.machine.fibers import running

_OPERATIONS = {operator.add, operator.sub, operator.mul, np.add, np.subtract, np.multiply}


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    result = counted(function(*map(plain, operands)))
    if function in _OPERATIONS and type(result) in _PLAIN:  # if it is a tile, that has counted
        running().count_operations(1)
    elif function is operator.truediv and type(result) in _PLAIN:
        running().count_special()
    return result


def _operator(name: str, order: int = 1) -> Callable[..., Any]:
    function = getattr(operator, name)
    return lambda *operands: _apply(function, *operands[::order])


def _ufunc(self: Any, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    function = partial(getattr(ufunc, method), **options)
    return _apply(function if options or method != "__call__" else ufunc, *operands)


def _counting(kind: type, **more: Any) -> type:
    """No mixin, since NumPy crashes on a scalar whose first base class is not its own."""
    methods = {f"__{name}__": _operator(name) for name in ("neg", "abs")}
    for name in "add", "sub", "mul", "truediv", "pow":
        methods[f"__{name}__"] = methods[f"__i{name}__"] = _operator(name)
        methods[f"__r{name}__"] = _operator(name, order=-1)
    # The priority makes NumPy's own numbers defer to the reflected methods.
    return type(
        kind.__name__, (kind,), {**methods, **more, "__array_priority__": 1, "__slots__": ()}
    )


class Registers(tuple[Any, ...]):
    """Floats that become counted as they are read, since most registers are only handed on."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        return counted(super().__getitem__(index))

    def __iter__(self) -> Iterator[Any]:
        return map(counted, super().__iter__())

    def __add__(self, others: Any) -> Any:
        return counted(plain(self) + plain(others))


_SCALARS = {kind: _counting(kind) for kind in (float, np.float16, np.float32, np.float64)}
_Lanes = _counting(np.ndarray, __array_ufunc__=_ufunc)  # in a collective: one for each thread
_PLAIN: dict[type, Callable[[Any], Any]] = {
    **{subclass: kind for kind, subclass in _SCALARS.items()},
    _Lanes: np.asarray,
    Registers: lambda x: tuple.__getitem__(x, slice(None)),
}
COUNTED = frozenset(_PLAIN)


def counted(value: Any) -> Any:
    """A float, or an array or a tuple of floats, made to count. Anything else is left alone."""
    kind = type(value)
    if kind in _SCALARS:
        return _SCALARS[kind](value)
    if kind is tuple and value and type(counted(value[0])) in _PLAIN:
        return Registers(value)
    return value.view(_Lanes) if kind is np.ndarray and value.dtype.kind == "f" else value


def plain(value: Any) -> Any:
    return _PLAIN[type(value)](value) if type(value) in _PLAIN else value


def any_counted(values: Iterable[Any]) -> bool:
    return not COUNTED.isdisjoint(map(type, values))


def all_plain(value: Any) -> Any:
    """A part's result as its kernel gets it. What a `Part` holds stays counted."""
    value = plain(value)
    return tuple(map(all_plain, value)) if type(value) is tuple else value

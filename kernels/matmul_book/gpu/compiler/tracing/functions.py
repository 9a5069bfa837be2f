"""Python's `max` and `min`, and `math`'s functions of one number, for a part's run-time values."""

import builtins
import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from types import SimpleNamespace
from typing import Any

from matmul_book.gpu.compiler.tracing.symbols import Symbol, choose
from matmul_book.layouts.dtypes import FLOAT32, FLOAT64
from matmul_book.ptx.user_function import UserFunction, names_in

_OF_MATH = "exp exp2 expm1 log log2 log10 log1p sqrt fabs sin cos tan sinh cosh tanh erf"


def _extreme(usual: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        items = tuple(args[0]) if len(args) == 1 else args
        if options or not any(isinstance(x, Symbol) for x in items):
            return usual(items, **options)
        return reduce(lambda best, x: choose(beats(x, best), x, best), items)

    return extreme


def _by_numba(usual: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Any, *more: Any) -> Any:
        if more or not isinstance(x, Symbol):
            return usual(x, *more)
        return UserFunction.of(usual)(x, FLOAT64 if x.is_double else FLOAT32)

    return function


_MATH = {name: _by_numba(getattr(math, name)) for name in _OF_MATH.split()}
_BY_ID = {
    id(max): _extreme(max, operator.gt),
    id(min): _extreme(min, operator.lt),
    id(math): SimpleNamespace(**vars(math) | _MATH),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}
_names_in = cache(names_in)


def stand_ins(function: Any) -> dict[str, Any]:
    """What takes the place of each such global that `function` mentions."""
    scope, usual = function.__globals__, vars(builtins)
    meant = {name: id(scope.get(name, usual.get(name))) for name in _names_in(function.__code__)}
    return {name: _BY_ID[key] for name, key in meant.items() if key in _BY_ID}

"""Python's operators as Numba compiles them: its signatures for each, and what each computes."""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from itertools import product
from typing import Any

import numpy as np

from matmul_book.ptx.backend import current
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.number_intrinsics import fused
from matmul_book.simulator.language.number_types import (
    COMPLEX,
    DTYPES,
    F16,
    F32,
    F64,
    HIGHEST,
    I32,
    I64,
    LOWEST,
    REAL,
    SIGNED,
    U64,
    UNSIGNED,
    Indexed,
    ScalarType,
    best_match,
    cast_to,
    kind_of,
    type_name,
    widening,
)
from matmul_book.simulator.trace import count_operations, count_special

Function = Callable[..., Any]
Cases = dict[tuple[ScalarType, ...], Function]  # for each signature, what to do with its arguments

_LONGEST_POWER = 0x10000  # above this exponent, Numba stops multiplying and calls pow
_wrap = cast_to(I64)

PURE: set[Function] = set()  # whose results' types follow from their arguments' types


def pure(function: Function) -> Function:
    PURE.add(function)
    return function


def giving(kind: ScalarType, function: Function) -> Function:
    cast = cast_to(kind)
    return lambda *args: cast(function(*args))


def alike(kinds: Iterable[ScalarType], count: int, function: Function) -> Cases:
    """For each kind, a signature of `count` arguments of that kind."""
    return {(kind,) * count: function for kind in kinds}


def _as_python_does(original: Function) -> Function:
    """For arguments that fit none of Numba's signatures for numbers: tuples, say, or mistakes."""

    def call(*args: Any) -> Any:
        of_math = original.__module__ == "math" and all(map(kind_of, args))
        if not of_math and not any(isinstance(x, Indexed) for x in args):
            with suppress(TypeError):
                return original(*args)
        name = _SYMBOLS.get(original.__name__, original.__name__)
        problem = f"a kernel has no `{name}` for {' and '.join(map(type_name, args))}"
        if any(isinstance(x, Indexed) for x in args):
            refuse(
                NotImplementedError, problem, "loop over the elements, and work on one at a time"
            )
        refuse(TypeError, problem, "check their number, and convert them to types that it takes")

    return call


def _plan(original: Function, cases: Cases, args: tuple[Any, ...], unsafe: bool = True) -> Function:
    """What to call for arguments of the same classes as these."""
    kinds = [*map(kind_of, args)]
    wanted = best_match(kinds, cases, unsafe) if all(kinds) else None
    if wanted is None:
        return _as_python_does(original)
    function, casts = cases[wanted], [*map(widening, kinds, wanted)]
    if wanted == tuple(map(type, args)):
        return function
    if len(casts) == 2:
        first, second = casts
        return lambda a, b: function(first(a), second(b))
    return lambda *args: function(*map(operator.call, casts, args))


def overloaded(original: Function, cases: Cases, unsafe: bool = True) -> Function:
    plans: dict[tuple[type, ...], Function] = {}

    def apply(*args: Any) -> Any:
        classes = tuple(map(type, args))
        if classes not in plans:
            plans[classes] = _plan(original, cases, args, unsafe)
        return plans[classes](*args)

    return pure(apply)


def _binary(original: Function, cases: Cases, unsafe: bool = True) -> Function:
    """`overloaded`, made quick, since a kernel spends its time here."""
    plans: dict[tuple[type, ...], Function] = {}

    def apply(a: Any, b: Any) -> Any:
        try:
            plan = plans[type(a), type(b)]
        except KeyError:
            plan = plans[type(a), type(b)] = _plan(original, cases, (a, b), unsafe)
        return plan(a, b)

    return pure(apply)


def _on_integers(function: Function) -> Cases:
    """Integers widen to 64 bits, and the result is unsigned only if both are."""

    def signed(a: int, b: int) -> Any:
        result = function(a, b)
        return result if LOWEST <= result <= HIGHEST else _wrap(result)

    def mixed(a: int, b: int) -> Any:
        return signed(_wrap(a), _wrap(b))

    return {
        (I64, I64): signed,
        (I64, U64): mixed,
        (U64, I64): mixed,
        (U64, U64): giving(U64, function),
    }


def _arithmetic(original: Function) -> Function:
    def on_floats(a: Any, b: Any) -> Any:
        count_operations(1)
        return original(a, b)

    return _binary(original, _on_integers(original) | alike((F16, *REAL, *COMPLEX), 2, on_floats))


def _never_raising(original: Function) -> Function:
    """For two float64s, where Python's would raise and a GPU gives an infinity or a NaN."""
    return lambda a, b: float(original(np.float64(a), b))


def _quotient(a: int, b: int) -> int:
    return a // b if b and (a, b) != (LOWEST, -1) else 0


def _remainder(a: int, b: int) -> int:
    return a % b if b else 0


def _divide(original: Function) -> Function:
    def on_floats(a: Any, b: Any) -> Any:
        count_special()
        return original(a, b)

    def divide(a: Any, b: Any) -> Any:
        count_special()
        return float(a) / float(b) if b else float(np.float64(a) / b)

    integers: Cases = dict.fromkeys(product((I64, U64), repeat=2), divide)
    floats = alike((F16, *REAL, *COMPLEX), 2, on_floats) | {(F64, F64): divide}
    return _binary(original, integers | floats)


def _float_divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """Python's, but from the card's remainder, which is exact only while `a / b` is small."""
    kind, real = type(a), DTYPES[type(a)]
    a, b = real.type(a), real.type(b)
    left = fused(-float(np.floor(abs(a) / abs(b))), abs(float(b)), abs(float(a)), real)
    left = -left if a < 0 else left
    whole = (a - left) / b
    if not left:
        left = real.type(-0.0 if b < 0 else 0.0)
    elif (b < 0) != (left < 0):
        whole, left = whole - 1, left + b
    if whole < 0 or whole > 0:
        return kind(np.floor(whole) + (whole - np.floor(whole) > 0.5)), kind(left)
    return kind(whole * whole * a / b), kind(left)  # a zero with the right sign, or a NaN


def _floored(of_integers: Function, place: int, original: Function) -> Function:
    def of_floats(a: Any, b: Any) -> Any:
        return _float_divmod(a, b)[place] if b else type(a)(original(np.float64(a), b))

    floats = alike(REAL, 2, of_floats)
    return _binary(original, _on_integers(of_integers) | floats)


def _integer_power(base: int, exponent: int) -> int:
    if exponent < 0:
        return LOWEST if base == 0 else base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 2**64)


def _whole_power(base: Any, exponent: int) -> Any:
    """By repeated squaring, which rounds at each step."""
    kind, left = type(base), abs(exponent)
    if left > _LONGEST_POWER:
        return kind(np.float64(base) ** float(exponent))
    result = kind(1)
    while left:
        result, base, left = result * base if left & 1 else result, base * base, left >> 1
    return kind(np.float64(1) / result) if exponent < 0 else result


def _power(original: Function) -> Function:
    """A float32 goes by way of a float64, since NumPy's own power varies with the CPU."""
    return _binary(
        original,
        _on_integers(_integer_power)
        | {(I64, U64): giving(I64, _integer_power)}
        | dict.fromkeys(product(REAL, (I32, I64, U64)), _whole_power)
        | {(F32, F32): lambda a, b: F32(np.float64(a) ** float(b))}
        | {(F64, F64): _never_raising(operator.pow)}
        | alike(COMPLEX, 2, operator.pow),
    )


def _shift(original: Function) -> Function:
    def shift(value: int, places: int) -> Any:
        return original(value, min(places % 2**32, 64))  # as PTX clamps it

    cases: Cases = {
        (kind, places): giving(I64 if kind in SIGNED else U64, shift)
        for kind, places in product(SIGNED + UNSIGNED, (U64, I64))
    }
    return _binary(original, cases, unsafe=False)


def _bitwise(original: Function) -> Function:
    return _binary(original, {(bool, bool): original} | _on_integers(original), unsafe=False)


def _comparison(original: Function) -> Function:
    @wraps(original)
    def compare(a: Any, b: Any) -> bool:
        return bool(original(a, b))  # the jump that follows takes nothing else

    def of_integers(a: int, b: int) -> Any:
        if (gaps := getattr(current.get(), "gaps", None)) is not None:
            gaps.append(a - b)  # so that a dry run can foresee when the answer will change
        return original(a, b)

    inexact = (*REAL, *COMPLEX) if original in (operator.eq, operator.ne) else REAL
    cases = alike((bool, *SIGNED, *UNSIGNED), 2, of_integers) | alike(inexact, 2, compare)
    return _binary(compare, cases)


def _unary(original: Function, others: Cases) -> Function:
    """An integer is negated or inverted at its own width, and only then widened."""
    integers: Cases = {
        (kind,): giving(I64 if kind in SIGNED else U64, giving(kind, original))
        for kind in UNSIGNED + SIGNED
    }
    return overloaded(original, integers | others, unsafe=original is not operator.invert)


_FAMILIES: dict[str, tuple[str, Callable[[Function], Function]]] = {
    "+": ("add", _arithmetic),
    "-": ("sub", _arithmetic),
    "*": ("mul", _arithmetic),
    "/": ("truediv", _divide),
    "//": ("floordiv", partial(_floored, _quotient, 0)),
    "%": ("mod", partial(_floored, _remainder, 1)),
    "**": ("pow", _power),
    "<<": ("lshift", _shift),
    ">>": ("rshift", _shift),
    "@": ("matmul", lambda original: _binary(original, {})),
    "&": ("and", _bitwise),
    "|": ("or", _bitwise),
    "^": ("xor", _bitwise),
}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">=": "ge", ">": "gt"}
_UNARY = {
    "neg": alike((F16, *REAL, *COMPLEX, bool), 1, operator.neg),
    "pos": alike((F16, *REAL, *COMPLEX, bool), 1, operator.pos),
    "invert": alike([bool], 1, operator.not_),
}

OPERATORS: dict[str, Function] = {}
FOR_OPERATOR_MODULE: dict[Any, Function] = {}
_SYMBOLS: dict[str, str] = {}


def _define(symbol: str, name: str, make: Callable[[Function], Function]) -> None:
    original = getattr(operator, f"__{name}__")
    OPERATORS[symbol] = FOR_OPERATOR_MODULE[original] = make(original)
    _SYMBOLS[original.__name__] = symbol


for _symbol, (_name, _make) in _FAMILIES.items():
    _define(_symbol, _name, _make)
    _define(f"{_symbol}=", f"i{_name}", _make)
for _symbol, _name in _COMPARISONS.items():
    _define(_symbol, _name, _comparison)
for _name in _UNARY:
    _define(_name, _name, lambda original: _unary(original, _UNARY[original.__name__]))

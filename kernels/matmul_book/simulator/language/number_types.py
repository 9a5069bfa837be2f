"""Numba's number types: how the simulator holds each, and how one is converted to another.

A number's kind is its class. An int64 is a plain `int` and the other integers are subclasses of it,
so that parts can use them all alike. A float64 is a plain `float`, and the rest are NumPy's.
"""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import cache, reduce
from typing import Any, ClassVar, cast

import numpy as np

from matmul_book.layouts.dtypes import BFLOAT16, DType
from matmul_book.simulator.diagnosis import refuse

ScalarType = Any
Cast = Callable[[Any], Any]
LOWEST, HIGHEST = -(2**63), 2**63 - 1


class SizedInt(int):
    """An integer that is not an int64."""

    __slots__ = ()
    dtype: ClassVar[DType]


class Indexed:
    """An array of a kernel's, as far as its type goes."""

    name: str
    data: Any
    dtype: DType
    ndim: int
    shape: tuple[int, ...]


def _sized(name: str) -> ScalarType:
    return type(name, (SizedInt,), {"dtype": np.dtype(name), "__slots__": ()})


I8, I16, I32 = map(_sized, ("int8", "int16", "int32"))
U8, U16, U32, U64 = map(_sized, ("uint8", "uint16", "uint32", "uint64"))
I64: ScalarType = int
F16, F32, F64, C64, C128 = np.float16, np.float32, float, np.complex64, np.complex128
BF16 = BFLOAT16.type
SIGNED, UNSIGNED = (I8, I16, I32, I64), (U8, U16, U32, U64)
INTEGERS = frozenset(SIGNED + UNSIGNED)
REAL: tuple[ScalarType, ...] = F32, F64
COMPLEX: tuple[ScalarType, ...] = C64, C128

DTYPES: dict[ScalarType, DType] = {
    kind: np.dtype(cast(ScalarType, kind))
    for kind in (bool, *SIGNED, *UNSIGNED, F16, BF16, *REAL, *COMPLEX)
} | {I64: np.dtype(np.int64)}  # in a browser, NumPy's `int` has 32 bits
OF_DTYPE: dict[DType, ScalarType] = {dtype: kind for kind, dtype in DTYPES.items()}


@cache
def _kind_of_class(cls: type) -> ScalarType:
    if cls in DTYPES:
        return cls
    if issubclass(cls, np.bool_ | np.number) and not issubclass(cls, np.timedelta64):
        return OF_DTYPE.get(np.dtype(cls))
    return next((x for x in (I64, F64) if issubclass(cls, x)), C128 if cls is complex else None)


def kind_of(value: Any) -> ScalarType:
    """The kind of a number, whoever made it. None for anything else."""
    cls: type = type(value)
    return _kind_of_class(cls)


def type_name(value: Any) -> str:
    if isinstance(value, Indexed):
        return f"the array {value.name}"
    kind = kind_of(value)
    return DTYPES[kind].name if kind else type(value).__name__


def _require_real(value: Any, kind: ScalarType) -> Any:
    if kind_of(value) in COMPLEX or not hasattr(value, "__float__"):
        problem = f"{type_name(value)} cannot be converted to {DTYPES[kind]}"
        refuse(TypeError, problem, "give it one real number")
    return value


def _to_integer(kind: ScalarType) -> Cast:
    limits = np.iinfo(DTYPES[kind])
    low, span = int(limits.min), 2**limits.bits
    register = np.iinfo(f"{DTYPES[kind].kind}{max(2, limits.bits // 8)}")  # none has 8 bits

    def of_float(value: Any) -> Any:
        """As PTX's cvt does it, which saturates."""
        real = float(_require_real(value, kind))
        if real != real:
            return 1 << register.bits - 1 if limits.bits == 64 or kind_of(value) is F64 else 0
        if type(value) is F16:  # numba-cuda rounds this one type, and cuts the others short
            return round(min(max(real, limits.min), limits.max))
        return min(max(real, register.min), register.max)

    def convert(value: Any) -> Any:
        if not isinstance(value, (int, np.integer, np.bool_)):  # a tuple is faster than a union
            value = of_float(value)
        return kind((int(value) - low) % span + low)

    return convert


def _to_inexact(kind: ScalarType) -> Cast:
    def convert(value: Any) -> Any:
        if type(value) is kind:
            return value
        if type(value) is F16 and kind is F32:
            return F32(float(value))  # the same, and quicker
        if isinstance(value, int) and abs(value) > 2**53:  # by way of a float64, it rounds twice
            value = np.uint64(value % 2**64) if value > 0 else np.int64(value)
        elif kind not in COMPLEX or not kind_of(value):
            value = _require_real(value, kind)
        return kind(F32(value) if kind is BF16 or type(value) is BF16 else value)

    return convert


@cache
def cast_to(kind: ScalarType) -> Cast:
    """Numba's cast. An integer keeps its low bits, and a float too large for one saturates."""
    if kind is bool:
        return bool
    return _to_integer(kind) if issubclass(kind, int) else _to_inexact(kind)


def as_number(value: Any) -> Any:
    """A number from outside a kernel, as the kernel holds it. Anything else is left alone."""
    if type(value) is int:
        return cast_to(U64)(value) if value > HIGHEST else value
    return (
        cast_to(kind)(value)
        if isinstance(value, np.generic) and (kind := kind_of(value))
        else value
    )


def unify(kinds: Iterable[ScalarType]) -> ScalarType:
    """The type that Numba gives a variable which may hold any of these."""
    return _unify(frozenset(kinds))


@cache
def _unify(kinds: frozenset[ScalarType]) -> ScalarType:
    if len(kinds) == 1:
        return next(iter(kinds))
    dtypes = {DTYPES[F32 if kind is BF16 else kind] for kind in kinds}
    return OF_DTYPE[reduce(np.promote_types, sorted(dtypes, key=lambda x: (x.itemsize, x.kind)))]


class _Conversion(IntEnum):
    """From worst to best."""

    NONE, UNSAFE, SAFE, PROMOTION, EXACT = range(5)


_UNSAFE_TO_NUMBA = (U8, F16), (U16, F32), (U16, C64)  # though NumPy calls them safe


@cache
def _conversion(given: ScalarType, wanted: ScalarType) -> _Conversion:
    if given is wanted:
        return _Conversion.EXACT
    if given is BF16:
        return _Conversion.SAFE if wanted in REAL else _Conversion.NONE
    if given in COMPLEX and wanted not in COMPLEX:
        return _Conversion.NONE
    if not np.can_cast(DTYPES[given], DTYPES[wanted]) or (given, wanted) in _UNSAFE_TO_NUMBA:
        return _Conversion.UNSAFE
    return _Conversion.PROMOTION if DTYPES[given].kind == DTYPES[wanted].kind else _Conversion.SAFE


def best_match(
    given: Sequence[ScalarType], signatures: Iterable[tuple[ScalarType, ...]], unsafe: bool = True
) -> tuple[ScalarType, ...] | None:
    """Numba's choice: the first signature with the fewest bad conversions of the arguments."""
    ratings = {
        wanted: [[*map(_conversion, given, wanted)].count(grade) for grade in _Conversion]
        for wanted in signatures
        if len(wanted) == len(given)
    }
    worst = _Conversion.UNSAFE if unsafe else _Conversion.SAFE
    allowed = [wanted for wanted, rating in ratings.items() if not any(rating[:worst])]
    return min(allowed, key=ratings.__getitem__, default=None)


def widening(given: ScalarType, wanted: ScalarType) -> Cast:
    """`cast_to(wanted)` for values of one kind. Where Python's own will do, that is quicker."""
    safe = _conversion(given, wanted) >= _Conversion.SAFE
    return wanted if safe and (wanted is F64 or wanted in INTEGERS) else cast_to(wanted)


class NumberType:
    """`numba.uint32`, `np.float32` and their kin: a cast, which also stands for its dtype."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.kind = dtype, OF_DTYPE[dtype]
        self._cast = cast_to(self.kind)

    def __call__(self, value: Any) -> Any:
        return self._cast(value)

    def __eq__(self, other: object) -> bool:
        return bool(self.dtype == other)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __instancecheck__(self, value: Any) -> bool:
        return kind_of(value) is self.kind

    def __repr__(self) -> str:
        return self.dtype.name

"""What can be known of a kernel's values before it runs, and of what is made from them.

A value's type is the kind of a number, a tuple of types, one of the classes here, or None where
it is not known. Nothing is known of what a part or most of `cuda` gives.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.ptx.part import Part
from matmul_book.simulator.language.functions import counter_kind, numba_range
from matmul_book.simulator.language.numba_api import INTRINSICS, Cuda
from matmul_book.simulator.language.number_types import (
    DTYPES,
    I32,
    I64,
    OF_DTYPE,
    Indexed,
    NumberType,
    ScalarType,
    kind_of,
    unify,
)
from matmul_book.simulator.language.operators import PURE

Type = Any
DECLARATIONS = {INTRINSICS[name]: f"cuda.{name}" for name in ("shared.array", "local.array")}
GRIDS = INTRINSICS["grid"], INTRINSICS["gridsize"]


class Constant:
    """A value that is fixed when the kernel is compiled."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), repr(value)) if kind_of(value) else id(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True)
class ArrayOf:
    dtype: DType
    ndim: int
    name: str = field(default="the array", compare=False)
    shape: tuple[int, ...] | None = None  # of an array from outside the kernel, a constant


@dataclass(frozen=True)
class IteratorOf:
    item: Type


class _Dim3(NamedTuple):
    x: Type = I32
    y: Type = I32
    z: Type = I32


DIM3 = _Dim3()
_CUDA_VARIABLES = dict.fromkeys(("threadIdx", "blockIdx", "blockDim", "gridDim"), DIM3)


def type_of(value: Any) -> Type:
    """Of a value that only a running kernel has."""
    if isinstance(value, Indexed):
        return ArrayOf(value.dtype, value.ndim, value.name)
    if type(value) is tuple:
        return tuple(map(type_of, value))
    return Constant(None) if value is None else kind_of(value)


def constant(value: Any) -> Type:
    if type(value) is tuple:
        return tuple(map(constant, value))
    if isinstance(value, Indexed):
        return replace(type_of(value), shape=value.shape)
    if isinstance(value, Part):
        return None
    return slice if type(value) is slice else Constant(value)


def kind_in(of: Type) -> ScalarType:
    """None, unless it is a number."""
    return kind_of(of.value) if isinstance(of, Constant) else of if of in DTYPES else None


def join(first: Type, second: Type) -> Type:
    """The type of what may be either."""
    if first == second:
        return first
    if kind_in(first) and kind_in(second):
        return unify((kind_in(first), kind_in(second)))
    if type(first) is tuple is type(second) and len(first) == len(second):
        return tuple(map(join, first, second))
    if isinstance(first, ArrayOf) and isinstance(second, ArrayOf) and (first.shape or second.shape):
        return join(replace(first, shape=None), replace(second, shape=None))
    return None


def attribute(owner: Type, name: str) -> Type:
    if isinstance(owner, ArrayOf):
        sides = (I64,) * owner.ndim
        found = {"shape": sides, "strides": sides, "size": I64, "T": replace(owner, shape=None)}
        if owner.shape is not None:
            found |= {"shape": constant(owner.shape), "size": Constant(math.prod(owner.shape))}
        return (found | {"ndim": Constant(owner.ndim), "dtype": Constant(owner.dtype)}).get(name)
    if isinstance(owner, _Dim3):
        return owner._asdict().get(name)
    if not isinstance(owner, Constant):
        return None
    if type(owner.value) is Cuda and isinstance(vars(Cuda).get(name), property):
        return _CUDA_VARIABLES.get(name, I32)
    try:
        return constant(getattr(owner.value, name))
    except Exception:  # the thread that gets here will say so
        return None


def element(owner: Type, index: Type) -> Type:
    if isinstance(owner, ArrayOf):
        parts = index if type(index) is tuple else (index,)
        if not all(part is slice or part is None or kind_in(part) for part in parts):
            return None
        if index is None and owner.ndim > 1:  # it may be a number or a tuple
            return None
        ndim = owner.ndim - sum(part is not slice for part in parts)
        return ArrayOf(owner.dtype, ndim, owner.name) if ndim > 0 else OF_DTYPE.get(owner.dtype)
    if type(owner) is not tuple or not kind_in(index):
        return None
    if isinstance(index, Constant) and index.value in range(-len(owner), len(owner)):
        return owner[int(index.value)]
    return item_of(owner)


def item_of(iterable: Type) -> Type:
    if isinstance(iterable, ArrayOf):
        return element(iterable, I64)
    if type(iterable) is tuple and len(kinds := {kind_in(x) or x for x in iterable}) == 1:
        return kinds.pop()
    return iterable.item if isinstance(iterable, IteratorOf) else None


def _sample(of: Type) -> Any:
    if type(of) is tuple:
        return tuple(map(_sample, of))
    return of.value if isinstance(of, Constant) else of(1)


def _leaves(of: Type) -> list[Type]:
    return [leaf for x in of for leaf in _leaves(x)] if type(of) is tuple else [of]


def result_of_pure(function: Any, args: Sequence[Type]) -> Type:
    """Found by trying it, on ones in place of the numbers that are not constants."""
    leaves = _leaves(tuple(args))
    if not all(kind_in(x) or isinstance(x, Constant) for x in leaves):
        return None
    try:
        with np.errstate(all="ignore"):
            result = function(*_sample(tuple(args)))
    except Exception:  # the thread that gets here will say so
        return None
    return constant(result) if all(isinstance(x, Constant) for x in leaves) else type_of(result)


def result_of(function: Any, args: Sequence[Type], named: dict[str, Type]) -> Type:
    """Of a call of anything but a device function."""
    first: Type = args[0] if args else named.get("shape")
    if type(function) is NumberType and not kind_in(first):
        return function.kind
    if isinstance(function, NumberType) or function in PURE:
        return result_of_pure(function, args)
    if function is numba_range:
        return IteratorOf(counter_kind(tuple(kind_in(x) or I64 for x in args)))
    if function is len:
        if isinstance(first, Constant):
            return result_of_pure(len, args)
        return Constant(len(first)) if type(first) is tuple else first and I64
    if function is enumerate:
        return IteratorOf((I64, item_of(first)))
    if function is zip:
        return IteratorOf(tuple(map(item_of, args)))
    if function in GRIDS:
        return {Constant(1): I64, Constant(2): (I64,) * 2, Constant(3): (I64,) * 3}.get(first)
    if function in DECLARATIONS:
        given = args[1] if len(args) > 1 else named.get("dtype")
        dtype = isinstance(given, Constant) and getattr(given.value, "dtype", given.value)
        if first is not None and isinstance(dtype, np.dtype):
            return ArrayOf(dtype, len(first) if type(first) is tuple else 1)
    return None


def is_run_time_number(of: Type) -> bool:
    """Whether it is certainly not a constant, or is a tuple that holds such a number."""
    return any(leaf in DTYPES for leaf in _leaves(of))

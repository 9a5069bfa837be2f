"""Splits a value into what is fixed at compile time and the numbers that travel in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from types import MethodType
from typing import Any

import numpy as np
from llvmlite import ir

from matmul_book.gpu.compiler.tracing.symbols import (
    BOOL,
    I32,
    I64,
    NUMBERS,
    Symbol,
    builder,
    convert,
    type_of,
)
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import is_array
from matmul_book.ptx.origins import is_readers
from matmul_book.ptx.part import Part
from matmul_book.ptx.reach import is_frozen
from matmul_book.ptx.tensor_map import MapFields

TENSOR_MAP = ir.ArrayType(I64, 16).as_pointer()


@dataclass(frozen=True)
class Leaf:
    type: ir.Type


@dataclass(frozen=True)
class Fixed:
    """A constant. Numba takes equal types for one, so equal constants must compile alike."""

    value: Any = field(compare=False)
    key: Any = field(init=False, repr=False)

    def __post_init__(self) -> None:
        vars(self)["key"] = _exactly(self.value)


def _exactly(value: Any) -> Any:
    """To `==`, 1 is 1.0 and 0.0 is -0.0, and a reader's class may leave out what it likes."""
    kind = type(value)
    if isinstance(value, tuple):
        return kind, *map(_exactly, value)
    if isinstance(value, NUMBERS):
        return kind, repr(value)
    if is_readers(kind) and is_frozen(kind):
        return kind, *(_exactly(getattr(value, x.name, None)) for x in fields(kind))
    return id(value) if is_readers(kind) or kind.__hash__ is None else (kind, value)


@dataclass(frozen=True)
class Branch:
    """A tuple, a part or a bound method."""

    kind: type
    names: tuple[str, ...]
    children: tuple["Structure", ...]


Structure = Leaf | Fixed | Branch
_INT = Leaf(I32)


class ArraySymbol(Part):
    """An array, as a part sees it.

    `sides` has a letter for each of the last dimensions whose stride is fixed when the kernel is
    compiled: "1" for neighbouring elements, "0" for a broadcast, and "n" for any other.
    """

    def __init__(
        self, pointer: Any, shape: Any, strides: Any, dtype: DType, order: Any, sides: str = ""
    ) -> None:
        self.pointer, self.shape, self.strides = pointer, shape, strides
        self.dtype, self.order, self.sides = dtype, order, sides

    @property
    def broadcast_sides(self) -> tuple[bool, ...]:
        return tuple(side == "0" for side in self.sides)

    def address_of(self, *index: Any) -> Any:
        fixed = {"0": 0, "1": self.dtype.itemsize}
        terms = zip(index, self.sides.rjust(len(index)), self.strides, strict=True)
        return self.pointer + sum(
            Symbol(convert(i, I64)) * fixed.get(side, stride) for i, side, stride in terms
        )


@dataclass(frozen=True, eq=False)
class Address:
    """The leaf that says where an array starts."""

    array: Any


def _as_part(array: Any) -> ArraySymbol:
    letters = {0: "0", array.dtype.itemsize: "1"}
    sides = "".join(letters.get(stride, "n") for stride in array.strides[-2:])
    strides = tuple(np.uint64(stride % 2**64) for stride in array.strides)
    return ArraySymbol(Address(array), array.shape, strides, array.dtype, None, sides)


def flatten(value: Any, leaves: list[Any]) -> Structure:
    """The structure of `value`. Its numbers, addresses and tensor maps go into `leaves`."""
    if type(value) is int and abs(value) < 2**31:  # most are, and every launch comes this way
        leaves.append(value)
        return _INT
    if is_array(value):
        value = _as_part(value)
    if isinstance(value, Address):
        leaves.append(value)
        return Leaf(I64)
    if isinstance(value, (Symbol, MapFields, *NUMBERS)):
        leaves.append(value)
        return Leaf(TENSOR_MAP if isinstance(value, MapFields) else type_of(value))
    kind: type
    names: tuple[str, ...] = ()
    if isinstance(value, Part):
        kind, names, children = type(value), tuple(vars(value)), tuple(vars(value).values())
    elif isinstance(value, MethodType):
        kind, children = MethodType, (value.__func__, value.__self__)
    elif isinstance(value, tuple):
        kind, children = type(value) if hasattr(value, "_fields") else tuple, value
    else:
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"a {type(value).__name__} cannot pass between a kernel and a part: use numbers, "
                "tuples, parts and frozen dataclasses"
            ) from None
        return Fixed(value)
    return Branch(kind, names, tuple(flatten(child, leaves) for child in children))


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    if isinstance(structure, Leaf):
        return next(leaves)
    if isinstance(structure, Fixed):
        return structure.value
    children = [rebuild(child, leaves) for child in structure.children]
    if structure.kind is tuple:
        return _RegisterTuple(children)
    if not issubclass(structure.kind, Part):
        return structure.kind(*children)
    instance = object.__new__(structure.kind)
    vars(instance).update(zip(structure.names, children, strict=True))
    return instance


def leaf_types(structure: Structure) -> list[ir.Type]:
    if isinstance(structure, Branch):
        return [leaf for child in structure.children for leaf in leaf_types(child)]
    return [structure.type] if isinstance(structure, Leaf) else []


def as_tuples(structure: Structure) -> Any:
    """A structure as strings, classes and constants alone."""
    if isinstance(structure, Branch):
        return structure.kind, structure.names, *map(as_tuples, structure.children)
    return (structure.value,) if isinstance(structure, Fixed) else str(structure.type)


class _RegisterTuple(tuple[Any, ...]):
    """Registers have no addresses, so a run-time index becomes a chain of selects."""

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, Symbol):
            return super().__getitem__(index)
        chosen: list[Any] = []
        structure = flatten(self[0], chosen)
        for position, item in enumerate(self[1:], 1):
            leaves: list[Any] = []
            if flatten(item, leaves) != structure:
                raise TypeError("a tuple of different kinds of thing needs a constant index")
            here = convert((index == position) | (index == position - len(self)), BOOL)
            chosen = [
                Symbol(builder.get().select(here, new.value, old.value))
                for new, old in zip(leaves, chosen, strict=True)
            ]
        return rebuild(structure, iter(chosen))

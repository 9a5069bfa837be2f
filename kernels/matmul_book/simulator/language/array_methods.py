"""What a kernel can do with an array besides index it. It all goes through checked accesses."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NoReturn, Self

import numpy as np

from matmul_book.ptx.machine import Array
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.number_types import (
    BF16,
    F16,
    F64,
    I64,
    INTEGERS,
    OF_DTYPE,
    U64,
    UNSIGNED,
    Indexed,
    ScalarType,
    cast_to,
    kind_of,
    type_name,
)
from matmul_book.simulator.language.operators import OPERATORS

_LACKING = {F16: ("argmin", "argmax"), BF16: ("sum", "prod", "mean", "var", "std")}  # in Numba


def _fold(symbol: str, start: int, kind: ScalarType, values: list[Any]) -> Any:
    cast = cast_to(U64 if kind in UNSIGNED else I64 if kind in (*INTEGERS, bool) else kind)
    return reduce(lambda total, x: cast(OPERATORS[symbol](total, x)), values, cast(start))


def _mean(kind: ScalarType, values: list[Any]) -> Any:
    total = _fold("+", 0, F64 if kind in (*INTEGERS, bool) else kind, values)
    return OPERATORS["/"](total, len(values))


def _variance(kind: ScalarType, values: list[Any]) -> Any:
    mean = _mean(kind, values)
    return _mean(F64, [abs(OPERATORS["-"](x, mean)) ** 2 for x in values])


# Each takes the kind of the elements, and their values.
REDUCTIONS: dict[str, Callable[[ScalarType, list[Any]], Any]] = {
    "sum": partial(_fold, "+", 0),
    "prod": partial(_fold, "*", 1),
    "mean": _mean,
    "var": _variance,
    "std": lambda kind, values: math.sqrt(_variance(kind, values)),
    "any": lambda kind, values: any(values),
    "all": lambda kind, values: all(values),
    "argmin": lambda kind, values: int(np.argmin(values)),
    "argmax": lambda kind, values: int(np.argmax(values)),
    "min": lambda kind, values: values[np.argmin(values)],
    "max": lambda kind, values: values[np.argmax(values)],
}


class ArrayMethods(Indexed):
    data: Array

    def _like(self, view: Array) -> Self:
        """The array of the same kind for a view of this one's data."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def __setitem__(self, index: Any, value: Any) -> None:
        raise NotImplementedError

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        refuse(TypeError, f"the array {self.name} is neither true nor false", "test an element")

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return any(OPERATORS["=="](x, value) for x in self.flat)

    @property
    def flat(self) -> "_Flat":
        return _Flat(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("data", "dtype"):
            raise AttributeError(name)
        if name in (self.dtype.names or ()):
            return self._like(self.data[name])
        if name in ("T", "real", "imag") and (name == "T" or self.dtype.kind == "c"):
            return self._like(getattr(self.data, name))
        if name in ("nbytes", "flags"):
            return getattr(self.data, name)
        if name in ("reshape", "ravel", "transpose", "view"):
            return partial(self._another_view, name)
        if name in REDUCTIONS:
            return partial(self._reduce, name)
        if not hasattr(self.data, name):
            raise AttributeError(f"the array {self.name} has no attribute `{name}`")
        problem = f"a kernel has no `{name}` for the array {self.name}, and cannot allocate another"
        refuse(NotImplementedError, problem, "loop over the elements, and work on one at a time")

    def _refuse_new_array(self, name: str) -> NoReturn:
        refuse(
            NotImplementedError,
            f"{self.name}.{name} would make a new array here, and a kernel cannot allocate one",
            "index the array as it is, or copy its elements into a cuda.local.array",
        )

    def _another_view(self, name: str, *args: Any) -> Self:
        if name in ("reshape", "ravel") and not self.data.flags.c_contiguous:
            self._refuse_new_array(name)
        if name == "transpose" and args:
            refuse(NotImplementedError, "in a kernel, transpose takes no axes", "write .T")
        try:
            view = getattr(self.data, name)(*args)
        except (TypeError, ValueError) as error:
            problem = f"{self.name}.{name} fails: {str(error).rstrip('.')}"
            refuse(type(error), problem, f"its shape is {self.shape}, of {self.dtype}")
        return self._like(view)

    def _reduce(self, name: str, *args: Any, **options: Any) -> Any:
        if args or options:
            self._refuse_new_array(name)
        if name in _LACKING.get(OF_DTYPE[self.dtype], ()):
            problem = f"a kernel has no `{name}` for an array of {self.dtype}"
            refuse(NotImplementedError, problem, "write it as a loop")
        return REDUCTIONS[name](OF_DTYPE[self.dtype], list(self.flat))

    def item(self) -> Any:
        if self.data.size != 1:
            refuse(ValueError, f"{self.name} has {self.data.size} elements, not one", "index it")
        return self.flat[0]

    def fill(self, value: Any) -> None:
        self.set_each(lambda: value)

    def set_each(self, function: Callable[..., Any], *inputs: Any) -> Self:
        """Set each element to a function of the inputs' elements, broadcast as in NumPy."""
        readers = [self._reader(x) for x in inputs]
        places = list(np.ndindex(self.shape))
        values = [function(*(read(at) for read in readers)) for at in places]  # they may overlap
        for at, value in zip(places, values, strict=True):
            self[at] = value
        return self

    def _reader(self, source: Any) -> Callable[[tuple[int, ...]], Any]:
        if isinstance(source, tuple) and self.shape == (len(source),):
            if len({*map(kind_of, source)}) > 1:
                problem = f"a slice of {self.name} is given values of different types"
                refuse(TypeError, problem, "give them all one type, as in (1.0, 0.5)")
            return lambda at: source[at[0]]
        if isinstance(source, ArrayMethods):
            sides = zip(source.shape[::-1], self.shape[::-1], strict=False)
            if source.ndim <= self.ndim and all(theirs in (1, mine) for theirs, mine in sides):
                extra = self.ndim - source.ndim
                return lambda at: source[tuple(map(operator.mod, at[extra:], source.shape))]
        elif not isinstance(source, tuple):
            return lambda at: source
        shape = (len(source),) if isinstance(source, tuple) else source.shape
        problem = f"values of shape {shape} do not fit a piece of {self.name} of shape {self.shape}"
        refuse(ValueError, problem, "make the shapes agree")


class _Flat:
    def __init__(self, array: ArrayMethods) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.data.size

    def __iter__(self) -> Iterator[Any]:
        return map(self._array.__getitem__, np.ndindex(self._array.shape))

    def _place(self, number: int) -> tuple[int, ...]:
        """A number past either end gives a first index that is too, for the array to report."""
        place: list[int] = []
        for side in self._array.shape[:0:-1]:
            number, rest = divmod(number, max(side, 1))
            place.insert(0, rest)
        return (number, *place)[: self._array.ndim]

    def __getitem__(self, number: int) -> Any:
        return self._array[self._place(number)]

    def __setitem__(self, number: int, value: Any) -> None:
        self._array[self._place(number)] = value


class Record:
    """An element of an array of records. As in Numba, it is a reference and not a copy."""

    __slots__ = "_array", "_index"
    _array: ArrayMethods
    _index: tuple[int, ...]

    def __init__(self, array: ArrayMethods, index: tuple[int, ...]) -> None:
        object.__setattr__(self, "_array", array)
        object.__setattr__(self, "_index", index)

    def _field(self, key: str | int) -> Any:
        names = self._array.dtype.names or ()
        if key not in (*names, *range(len(names))):
            problem = f"the records of {self._array.name} have no field {key!r}"
            refuse(AttributeError, problem, f"use one of {', '.join(names)}")
        return self._array[key if isinstance(key, str) else names[key]]

    def __getitem__(self, key: str | int) -> Any:
        return self._field(key)[self._index]

    def __setitem__(self, key: str | int, value: Any) -> None:
        self._field(key)[self._index] = value

    __getattr__, __setattr__ = __getitem__, __setitem__


def copy_record(source: Any, target: Record) -> None:
    names = target._array.dtype.names or ()
    if not isinstance(source, Record) or source._array.dtype.names != names:
        problem = f"{type_name(source)} cannot be stored as a record of {target._array.name}"
        refuse(TypeError, problem, "set its fields one by one")
    for name in names:
        if isinstance(value := source[name], ArrayMethods):
            target[name].set_each(lambda x: x, value)
        else:
            target[name] = value

"""`cuda.atomic`: each operation replaces one element in a single step, and returns the old one."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import address_of
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.arrays import ArgumentArray, LocalArray, SharedArray
from matmul_book.simulator.language.number_intrinsics import cast
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.ordering import ATOMIC
from matmul_book.simulator.source import here, is_discarded

_UNSIGNED = np.dtype(np.uint32), np.dtype(np.uint64)
_INTEGERS = np.dtype(np.int32), np.dtype(np.int64), *_UNSIGNED
_NUMBERS = np.dtype(np.float32), np.dtype(np.float64), *_INTEGERS
_LEAST_NORMAL = np.finfo(np.float32).smallest_normal


@dataclass(frozen=True)
class _Atomic:
    name: str
    dtypes: tuple[DType, ...]  # of the arrays that Numba compiles it for
    update: Callable[..., Any]  # the new element, from the old one and the operands
    operands: tuple[str, ...] = ("value",)

    def __call__(self, *args: Any) -> Any:
        if len(args) != 2 + len(self.operands) or not isinstance(args[0], LocalArray):
            refuse(
                TypeError,
                f"cuda.atomic.{self.name} takes an array and an index, each by itself",
                f"write cuda.atomic.{self.name}(array, index, {', '.join(self.operands)})",
            )
        array, index, *operands = args
        if type(index) is tuple and len(index) == 1:
            refuse(TypeError, "an atomic cannot take a tuple of one index", "pass the index alone")
        index = index if type(index) is tuple else (index,)
        self._require_element(array, index)
        index = array.checked(index)
        dtype, update = array.dtype, self.update
        values = [dtype.type(cast(x, dtype)) for x in operands]
        if self.name == "add" and dtype == np.float32 and isinstance(array, ArgumentArray):
            update = _add_flushing
        if self.name == "exch" and isinstance(array, ArgumentArray) and is_discarded(here()):
            address = address_of(array.data[(*index, ...)])  # it only writes
            if region := running().block.grid.memory.region_at(address):
                region.note_written(address, dtype.itemsize, writes=True)
        array.note(index, ATOMIC)
        old = array.data[index]
        array.data[index] = update(old, *values)
        return cast(old, dtype)

    def _require_element(self, array: Any, index: tuple[Any, ...]) -> None:
        name = f"cuda.atomic.{self.name}"
        if not isinstance(array, ArgumentArray | SharedArray):
            refuse(
                TypeError,
                f"{name} takes an array in global or shared memory, not {array.name}",
                "no other thread can write that array: pass an argument or a cuda.shared.array",
            )
        if array.dtype not in self.dtypes:
            fix = f"it takes an array of {', '.join(map(str, self.dtypes))}"
            refuse(TypeError, f"{name} cannot change {array.name}, which is {array.dtype}", fix)
        if len(index) != array.ndim or slice in map(type, index):
            refuse(
                TypeError,
                f"{array.name} has {array.ndim} dimensions, and {name} is given {len(index)}",
                "pass a tuple with an index for each",
            )


def _add_flushing(old: Any, value: Any) -> Any:
    """In global memory, the float32 adder takes subnormal numbers for zero."""

    def flushed(x: Any) -> Any:
        return np.copysign(np.float32(0), x) if abs(x) < _LEAST_NORMAL else x

    return flushed(flushed(old) + flushed(value))


ATOMICS: dict[str, Callable[..., Any]] = {
    atomic.name: atomic
    for atomic in (
        _Atomic("add", _NUMBERS, operator.add),
        _Atomic("sub", _NUMBERS, operator.sub),
        _Atomic("max", _NUMBERS, lambda old, x: x if x > old else old),
        _Atomic("min", _NUMBERS, lambda old, x: x if x < old else old),
        _Atomic("nanmax", _NUMBERS, lambda old, x: old if x != x or old >= x else x),
        _Atomic("nanmin", _NUMBERS, lambda old, x: old if x != x or old <= x else x),
        _Atomic("and_", _INTEGERS, operator.and_),
        _Atomic("or_", _INTEGERS, operator.or_),
        _Atomic("xor", _INTEGERS, operator.xor),
        _Atomic("exch", _INTEGERS, lambda old, x: x),
        _Atomic("cas", _INTEGERS, lambda old, guess, x: x if old == guess else old, ("old", "new")),
        _Atomic("inc", _UNSIGNED, lambda old, top: 0 if old >= top else int(old) + 1),
        _Atomic("dec", _UNSIGNED, lambda old, top: int(old) - 1 if 0 < old <= top else top),
    )
}
ATOMICS["compare_and_swap"] = lambda array, old, x: ATOMICS["cas"](array, 0, old, x)

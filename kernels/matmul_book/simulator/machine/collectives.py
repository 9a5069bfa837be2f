"""A collective part runs once for its whole group, and not once in each thread.

A number that differs between the threads is then an array, with an element for each. This saves
most of a kernel's calls and switches. The instructions' models see no difference.
"""

from collections.abc import Callable, Sequence
from functools import cache
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.layouts.hardware import ANY_GPU
from matmul_book.ptx.instruction import Constraint, Instruction
from matmul_book.ptx.part import Part
from matmul_book.simulator.machine.counting import Registers, any_counted, counted, plain
from matmul_book.simulator.machine.fibers import running

if TYPE_CHECKING:
    from matmul_book.simulator.machine.groups import Group


class _TooDifferent(Exception):
    """The threads' values differ in more than their numbers."""


@cache
def as_instruction(function: Callable[..., Any], size: int) -> Instruction:
    """Its result is the part's, in a tuple; or None, if each thread must run the part itself."""

    def model(group: "Group", everyone: list[tuple[Any, ...]]) -> Any:
        try:
            args = _gathered(everyone)
        except _TooDifferent:
            return None
        thread = running()
        thread.acting_for = group
        try:
            return [(own,) for own in _scattered(function(*args), size)]
        finally:
            thread.acting_for = None

    operands: dict[str, Constraint | None] = {"args": Constraint("", per_thread=True)}
    return Instruction(function.__name__, "", model, operands, None, ANY_GPU, size, False, None)


def issue_for_all(group: "Group", instruction: Instruction, args: tuple[Any, ...]) -> Any:
    if instruction.pure and args:  # arithmetic, whose models take arrays as well as numbers
        result = instruction.model(running(), *args)
        return np.array(result) if type(result) is list else result
    everyone = list(zip(*(_spread(x, group.size) for x in args), strict=True)) or [()] * group.size
    if (size := instruction.together) == 1:
        pairs, runner = zip(group.threads, everyone, strict=True), running()
        runner.acting_for = None  # here each thread counts its own arithmetic
        each = [instruction.model(thread, *own) for thread, own in pairs]
        runner.acting_for = group
        return _gathered(each)
    results: list[Any] = []
    for first in range(0, group.size, size):
        part = group.block.group(group.indices[first], size)
        results += part.run(instruction, everyone[first : first + size]) or [None]
    return _gathered(results)


def _gathered(values: Sequence[Any]) -> Any:
    """One value for the group, from one for each thread."""
    first = values[0]
    if values.count(first) == len(values):
        return first
    if any_counted(values):
        return counted(_gathered([*map(plain, values)]))
    if all(issubclass(kind, Number) for kind in set(map(type, values))):
        return np.array(values)
    if len(set(map(type, values))) > 1:
        raise _TooDifferent
    if isinstance(first, Part):
        whole = object.__new__(type(first))
        fields = _gathered([tuple(vars(x).values()) for x in values])
        vars(whole).update(zip(vars(first), fields, strict=True))
        return whole
    if type(first) is not tuple or any(len(x) != len(first) for x in values):
        raise _TooDifferent
    if (
        isinstance(first[0], np.generic)
        and len({*map(type, first)}) == 1
        and not any_counted(first)
    ):
        return tuple(np.array(values).T)  # an accumulator's registers
    return tuple(map(_gathered, zip(*values, strict=True)))


def _differs(value: Any) -> bool:
    """Whether any number in it is not the same in all the threads."""
    if isinstance(value, Part):
        return any(map(_differs, vars(value).values()))
    if type(value) in (tuple, Registers):
        return any(map(_differs, plain(value)))
    return isinstance(value, np.ndarray)


def _scattered(value: Any, size: int) -> list[Any]:
    """The reverse, for a part's result."""
    if not _differs(value):
        return [value] * size
    if any_counted([value]):
        return [*map(counted, _scattered(plain(value), size))]
    if type(value) is np.ndarray:
        return list(value) if value.dtype.kind == "f" else value.tolist()
    if type(value) is tuple:
        return list(zip(*(_scattered(item, size) for item in value), strict=True))
    each = [object.__new__(type(value)) for _ in range(size)]
    for own, fields in zip(each, _scattered(tuple(vars(value).values()), size), strict=True):
        vars(own).update(zip(vars(value), fields, strict=True))
    return each


def _spread(value: Any, size: int) -> list[Any]:
    """The same, for an instruction's argument."""
    if type(value) is np.ndarray:
        return value.tolist()
    if type(value) is tuple and any(isinstance(x, np.ndarray) for x in value):
        return list(map(tuple, np.array(np.broadcast_arrays(*value)).T))
    return [value] * size

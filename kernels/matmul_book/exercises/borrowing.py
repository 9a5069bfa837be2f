"""Does an answer hand the work back to the book? That goes by where code is from, not its looks."""

import dis
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from matmul_book.exercises.judging import Wrong

_LIBRARIES = {"matmul_book", "ml_dtypes", "numba", "numpy", *sys.stdlib_module_names}
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"


def require_own_kernel(answer: Any) -> None:
    """It may not be one of the book's kernels or an edited copy of one, nor call either."""
    for found in _reached(getattr(answer, "kernel", answer)):  # a version or a launch has one
        if isinstance(found, FunctionType) and _is_the_books_kernel(found):
            raise Wrong(
                f"That runs the book's own kernel, from {os.path.basename(inspect.getfile(found))}"
                ". This exercise is for one that you write, however like ours it turns out."
            )


def do_without(answer: Any, *ready_made: ModuleType | Callable[..., Any] | str) -> None:
    """It may not use these functions, classes or modules, nor attributes of these names."""
    banned = tuple(f"{_path(x)}." for x in ready_made)
    for found in _reached(answer):
        if f"{_path(found)}.".startswith(banned):
            name = _path(found).rpartition(".")[2]
            raise Wrong(f"It uses `{name}`, and the exercise is to do without that.")


def _is_the_books_kernel(function: FunctionType) -> bool:
    jitted: Any = function.__globals__.get(function.__name__)
    is_kernel = hasattr(jitted, "py_func") and not jitted.targetoptions.get("device")
    return is_kernel and _path(function).startswith("matmul_book.")


def _path(x: Any) -> str:
    """A dotted name, which a copy from `mb.edit` shares with its original."""
    if isinstance(x, str):
        return f".{x}"
    return x.__name__ if isinstance(x, ModuleType) else f"{x.__module__}.{x.__qualname__}"


def _reached(answer: Any) -> Iterator[FunctionType | type | str]:
    """The functions and classes that the reader's code refers to, and the attributes it names."""
    waiting, seen = [(answer, frozenset[str]())], set()
    while waiting:
        value, attributes = waiting.pop()
        if (id(value), attributes) in seen:
            continue
        seen.add((id(value), attributes))
        if isinstance(value, FunctionType):
            value = inspect.unwrap(value)
        if isinstance(value, FunctionType | type):
            yield value
            if _path(value).partition(".")[0] in _LIBRARIES:
                continue
        if isinstance(value, FunctionType):
            attributes = frozenset(_operands(value.__code__, *_ATTRIBUTE_LOADS))
            yield from sorted(attributes)
        waiting += [(x, attributes) for x in _held(value, attributes)]


def _held(value: Any, attributes: frozenset[str]) -> list[Any]:
    """What code gets at through `value`, if it names these attributes."""
    match value:
        case FunctionType():
            return [
                *map(value.__globals__.get, _operands(value.__code__, "LOAD_GLOBAL")),
                *map(sys.modules.get, _operands(value.__code__, "IMPORT_NAME")),
                *(cell.cell_contents for cell in value.__closure__ or ()),
                *(value.__defaults__ or ()),
            ]
        case type():
            return [*value.__bases__, *vars(value).values()]
        case MethodType() | staticmethod():
            return [value.__func__]
        case partial():
            return [value.func, value.args, value.keywords]
        case np.dtype():
            return [value.type]
        case tuple() | list():
            return list(value)
        case dict():
            return list(value.values())
    fields = getattr(value, "__dict__", {})
    return [type(value), *map(fields.get, sorted(attributes | {"py_func"}))]


def _operands(code: CodeType, *opnames: str) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in opnames:
            yield step.argval
        elif isinstance(step.argval, CodeType):
            yield from _operands(step.argval, *opnames)

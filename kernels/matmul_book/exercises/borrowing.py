"""Does an answer hand the work back to the book? That goes by where code is from, not its looks."""

import inspect
import os
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from matmul_book.exercises.judging import Wrong
from matmul_book.ptx.bytecode import names_read
from matmul_book.ptx.origins import OURS, is_readers, package_of
from matmul_book.ptx.part import is_part
from matmul_book.ptx.reach import Reach

_ReadyMade = ModuleType | Callable[..., Any] | str


def require_own_kernel(answer: Any) -> None:
    """It may not be one of the book's kernels or an edited copy of one, nor call either."""
    for _, value in Reach(getattr(answer, "kernel", answer)).values:  # a version has a kernel
        function = getattr(value, "py_func", value)
        if isinstance(function, FunctionType) and _is_the_books_kernel(function):
            file = os.path.basename(inspect.getfile(function))
            raise Wrong(
                f"That runs the book's own kernel, from {file}. This exercise is for one that you "
                "write, however like ours it turns out."
            )


def require_own_part(answer: Any, *ready_made: _ReadyMade) -> None:
    if not is_part(answer):
        raise Wrong("The answer should be a function with @parts.part above it.")
    do_without(answer, *ready_made)


def do_without(answer: Any, *ready_made: _ReadyMade) -> None:
    """It may not use these functions, classes or modules, nor attributes of these names."""
    reach = Reach(answer)
    values = (x.type if isinstance(x, np.dtype) else x for _, x in reach.values)
    paths = [_path(x) for x in (*values, *reach.functions) if isinstance(x, FunctionType | type)]
    for function in filter(is_readers, reach.functions):
        paths += map(_path, sorted(names_read(function.__code__).attributes))
    for path in paths:
        if any(path[: len(banned)] == banned for banned in map(_path, ready_made)):
            raise Wrong(f"It uses `{path[-1]}`, and the exercise is to do without that.")


def _is_the_books_kernel(function: FunctionType) -> bool:
    jitted: Any = function.__globals__.get(function.__name__)
    is_kernel = hasattr(jitted, "py_func") and not jitted.targetoptions.get("device")
    return is_kernel and package_of(function) == OURS


def _path(x: _ReadyMade) -> list[str]:
    """Its dotted name, which a copy from `mb.edit` shares. A method goes by its class's."""
    if isinstance(x, str):
        return ["", x]
    if isinstance(x, ModuleType):
        return x.__name__.split(".")
    return [*str(x.__module__).split("."), x.__qualname__.partition(".")[0]]

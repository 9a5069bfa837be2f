"""What a part raised while a kernel was compiled, and the call that it raised it for."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir

from matmul_book.gpu.compiler.tracing.symbols import WrongValue

MARKER = "a part's refusal, number"  # in Numba's message, before an index into the refusals


@dataclass
class Refusal:
    error: Exception
    callee: str = ""
    given: dict[str, Any] = field(default_factory=dict)  # Numba's type for each argument, by name
    at_fault: list[str] = field(default_factory=list)

    def note_call(
        self,
        function: Callable[..., Any],
        keywords: Sequence[str],
        kinds: Sequence[Any],
        values: Sequence[ir.Value],
    ) -> None:
        """`keywords` are the names of the last arguments."""
        self.callee = getattr(function, "__name__", type(function).__name__)
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):  # it cannot be called at all
            names += inspect.signature(function).parameters
        count = len(kinds) - len(keywords)
        if len(names) < count:
            return
        names[count:] = keywords
        self.given = dict(zip(names, kinds, strict=True))
        if isinstance(self.error, WrongValue):
            sources = _sources(getattr(self.error.number, "value", None))
            self.at_fault = [n for n, x in zip(names, values, strict=True) if id(x) in sources]


def _sources(value: ir.Value) -> set[int]:
    """The ids of all that `value` was computed from."""
    found, pending = set(), [value]
    while pending:
        if id(source := pending.pop()) not in found:
            found.add(id(source))
            pending += getattr(source, "operands", ())
    return found

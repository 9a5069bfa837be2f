"""Which of a chapter's variables a cell reads and assigns. The site's build uses this too."""

import ast
import dis
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from types import CodeType

_LOADS = "LOAD_NAME", "LOAD_GLOBAL"
_STORES = "STORE_NAME", "STORE_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL"
_SURE_TO_ASSIGN = ast.Assign, ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom


@dataclass(frozen=True)
class Names:
    read: set[str] = field(default_factory=set)  # before the cell's text assigns them
    assigned: set[str] = field(default_factory=set)
    # Those whose earlier value may matter, since a branch or a loop can skip an assignment.
    needed: set[str] = field(default_factory=set)
    # Those that its functions look up whenever they are called, which may be in a later cell.
    late: set[str] = field(default_factory=set)


@cache
def names_in(text: str) -> Names:
    """Text that is not Python has none."""
    try:
        statements = [(x, compile(ast.Module([x], []), "", "exec")) for x in ast.parse(text).body]
    except (SyntaxError, ValueError):
        return Names()
    names, sure = Names(), set[str]()
    for statement, code in statements:
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
            with suppress(Exception):  # the cell will meet the same error
                exec(code, {}, imported := dict[str, object]())
                names.assigned.update(imported)
        for name, is_store, is_nested in _uses(code, False):
            if is_store and not is_nested and isinstance(statement, _SURE_TO_ASSIGN):
                sure.add(name)
            if name not in sure:
                names.needed.add(name)
            if is_store:
                names.assigned.add(name)
            elif name not in names.assigned:
                names.read.add(name)
            if is_nested:
                names.late.add(name)
    return names


def _uses(code: CodeType, is_nested: bool) -> Iterator[tuple[str, bool, bool]]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _uses(step.argval, True)
        elif step.opname in _LOADS:
            yield step.argval, False, is_nested
        elif step.opname in _STORES and not (is_nested and step.opname.endswith("NAME")):
            yield step.argval, True, is_nested  # the others are a class's attributes

"""Finds the answers in a student's file: a notebook, or answers exported from the page."""

import ast
import json
import re
import symtable
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from matmul_book.commands.chapters import EXERCISES, cells_of, checked_in, source_of, tags_of

MOST_MEGABYTES = 50
MOST_CODE = 500_000  # characters in one notebook
MOST_ATTEMPTS = 3  # at one exercise in one notebook
_FOR_ALL = re.compile(r"\bimport \*|\buse_simulator\(")  # any later cell may need these
_TIME_MAGIC = re.compile(r"(?m)^([ \t]*)%time[ \t]+")
_MAGIC = re.compile(r"(?m)^([ \t]*)(%%?[a-z]|![a-z]|\?).*|^[\w.]+\?+$")


class Answer(NamedTuple):
    """Cells to run in order. The last should check the exercise."""

    exercise: str
    cells: tuple[str, ...]


@cache
def imports_by_exercise() -> dict[str, str]:
    """In the book's order."""
    chapters = filter(None, json.loads(EXERCISES.read_bytes()).values())
    return {name: chapter["imports"] for chapter in chapters for name in chapter["exercises"]}


def answers_in(path: Path) -> list[Answer]:
    """It goes by what the file holds, whatever its name. ValueError says why it holds none."""
    if not path.is_file():
        raise ValueError("it is a link or a device, and no ordinary file")
    if not 0 < (size := path.stat().st_size) <= MOST_MEGABYTES * 10**6:
        raise ValueError(f"it is over {MOST_MEGABYTES} MB" if size else "it is empty")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged, or no notebook or exported answers ({error})") from None
    exported = isinstance(data, dict) and data.get("book") == "matmul-book"
    if not (found := list(_exported(data) if exported else _in_notebook(cells_of(data)))):
        raise ValueError("it has no answer to an exercise")
    return found


def _exported(data: dict[str, Any]) -> Iterator[Answer]:
    """An id is a chapter and an exercise. Only the exercise counts, since it may have moved."""
    if data.get("format") != 1 or not isinstance(data.get("answers"), dict):
        raise ValueError("these answers are damaged, or from a newer edition of the book")
    for key, saved in data["answers"].items():
        if not isinstance(saved, dict) or not isinstance(saved.get("text", 0), str | None):
            raise ValueError(f"its answer to {key!r} is damaged")
        name, text = key.rpartition("/")[2], saved["text"]
        if text is not None and (name in imports_by_exercise() or name in checked_in(text)):
            yield Answer(name, (imports_by_exercise().get(name, ""), text))


def _in_notebook(cells: list[Any]) -> Iterator[Answer]:
    """Any cell that checks an exercise is an attempt. The book's own cell for it is tried first."""
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    if sum(len(source_of(cell)) for cell in code) > MOST_CODE:
        raise ValueError(f"it has over {MOST_CODE:,} characters of code")
    sources = [_as_python(source_of(cell)) for cell in code]
    attempts: dict[str, list[int]] = {}
    for i in sorted(range(len(code)), key=lambda i: ("exercise" not in tags_of(code[i]), -i)):
        for name in dict.fromkeys(checked_in(sources[i])):
            attempts.setdefault(name, []).append(i)
    for name, places in attempts.items():
        for i in places[:MOST_ATTEMPTS]:
            yield Answer(name, _needed(sources[: i + 1]) if name in imports_by_exercise() else ())


def _as_python(source: str) -> str:
    """Less what only Jupyter understands: magics, shell commands and calls for help."""
    return source if _names(source) else _MAGIC.sub(r"\1pass", _TIME_MAGIC.sub(r"\1", source))


def _needed(sources: list[str]) -> tuple[str, ...]:
    """The last cell, after those above that set a name which it needs, or may change its value."""
    names = [_names(source) or _Names() for source in sources]
    variables = set[str]().union(*(x.variables for x in names))
    in_functions = set[str]()  # wanted as they are at the end, wherever the function is defined
    while True:
        needed, wanted = list[int](), in_functions.copy()
        for i, cell in reversed(list(enumerate(names))):
            touched = cell.sets | cell.reads & variables
            if not needed or wanted & touched or _FOR_ALL.search(sources[i]):
                needed.append(i)
                wanted = wanted - cell.sets | cell.reads
        if (more := in_functions.union(*(names[i].in_functions for i in needed))) == in_functions:
            return tuple(sources[i] for i in reversed(needed))
        in_functions = more


@dataclass
class _Names:
    """A cell's globals. It `reads` those that it uses before it sets them."""

    sets: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # set, but not by import, def or class
    reads: set[str] = field(default_factory=set)
    in_functions: set[str] = field(default_factory=set)


@cache
def _names(source: str) -> _Names | None:
    """None if it is not Python."""
    found = _Names()
    try:
        for statement in ast.parse(source).body:
            scopes = [top := symtable.symtable(ast.unparse(statement), "cell", "exec")]
            updated = (x.target for x in ast.walk(statement) if isinstance(x, ast.AugAssign))
            found.reads |= set(map(ast.unparse, updated)) - found.sets
            for scope in scopes:
                scopes += scope.get_children()
                symbols = scope.get_symbols()
                used = {x.get_name() for x in symbols if x.is_global() and x.is_referenced()}
                found.reads |= used - found.sets
                found.in_functions |= set() if scope is top else used
            for symbol in (x for x in top.get_symbols() if x.is_local()):
                found.sets.add(symbol.get_name())
                if not (symbol.is_imported() or symbol.is_namespace()):
                    found.variables.add(symbol.get_name())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return found

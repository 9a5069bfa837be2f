"""Runs the reader's text as Jupyter runs a cell."""

import ast
import itertools
import linecache
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from in_browser import ADVICE, page
from matmul_book import exercises
from matmul_book.errors import KernelError, described
from matmul_book.exercises import Verdict
from matmul_book.simulator.source import readers_lines

_CELL = "<ipython-input-"  # a diagnosis calls a file with such a name "cell"
_serial = itertools.count(1)


def run_cell(text: str, scope: dict[str, Any]) -> Any:
    """The value of the last line, if that is an expression."""
    name = f"{_CELL}{next(_serial)}>"
    linecache.cache[name] = len(text), None, f"{text}\n".splitlines(keepends=True), name
    tree = ast.parse(text, name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec"), scope)
    if isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), name, "eval"), scope)
    return None


def run_exercise(name: str, imports: str, text: str) -> dict[str, Any]:
    """The text's last check of this exercise decides, wherever it stands."""
    scope = {"__name__": "__main__", "display": page.display}
    with page.unseen():
        exec(imports, scope)
    with _verdicts() as verdicts:
        value = run_cell(text, scope)
    if not isinstance(value, Verdict):
        page.display_last(value, text)
    if verdict := [x for x in verdicts if x.exercise == name][-1:]:
        words, _, fix = repr(verdict[0]).partition("\nFix: ")
        return {"passed": bool(verdict[0]), "text": words, "fix": fix}
    other = verdicts or isinstance(value, Verdict)
    problem = "That checks another exercise." if other else "Nothing was checked."
    reminder = f'For a verdict on this exercise, call exercises.check("{name}", your_answer).'
    return {"passed": False, "text": f"{problem} {reminder}"}


@contextmanager
def _verdicts() -> Iterator[list[Verdict]]:
    """Those that `exercises.check` gives meanwhile."""
    check, verdicts = exercises.check, list[Verdict]()

    @wraps(check)
    def noting(*args: Any, **kwargs: Any) -> Verdict:
        verdicts.append(verdict := check(*args, **kwargs))
        return verdict

    exercises.check = noting
    try:
        yield verdicts
    finally:
        exercises.check = check


def describe(error: BaseException) -> str:
    """An error, with the reader's own lines that led to it, in the form of a diagnosis."""
    kind = type(error).__name__
    if isinstance(error, KernelError):
        return described(error)
    if isinstance(error, SyntaxError) and error.filename and error.filename != "<string>":
        file = "cell" if error.filename.startswith(_CELL) else os.path.basename(error.filename)
        return f"{kind}: {error.msg}\n  {file}:{error.lineno or 1}  {(error.text or '').strip()}"
    notes = [
        *getattr(error, "__notes__", ()),
        *([ADVICE] if isinstance(error, ImportError) else []),
    ]
    return "\n".join([f"{kind}: {error}", *readers_lines(error), *notes])

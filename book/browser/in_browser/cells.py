"""Runs the reader's text as Jupyter runs a cell."""

import ast
import itertools
import linecache
import traceback
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from in_browser import ADVICE
from matmul_book.errors import KernelError, described
from matmul_book.exercises import Verdict

_CELL = "<ipython-input-"  # a diagnosis calls a file with such a name "cell"
_MOST_LINES = 8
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
    """Only a verdict on the exercise of this name can solve it."""
    scope = {"__name__": "__main__"}
    with redirect_stdout(StringIO()):
        exec(imports, scope)
    value = run_cell(text, scope)
    if isinstance(value, Verdict) and value.exercise == name:
        words, _, fix = repr(value).partition("\nFix: ")
        return {"passed": bool(value), "text": words, "fix": fix}
    shown = "" if value is None else f"{value!r}\n"
    reminder = f'For a verdict on this exercise, end with exercises.check("{name}", your_answer).'
    if isinstance(value, Verdict):
        return {"passed": False, "text": f"That checks another exercise. {reminder}"}
    return {"passed": False, "text": f"{shown}Nothing was checked. {reminder}"}


def describe(error: BaseException) -> str:
    """An error, with the reader's own lines that led to it, in the form of a diagnosis."""
    kind = type(error).__name__
    if isinstance(error, KernelError):
        return described(error)
    if isinstance(error, SyntaxError) and str(error.filename).startswith(_CELL):
        return f"{kind}: {error.msg}\n  cell:{error.lineno or 1}  {(error.text or '').strip()}"
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename.startswith(_CELL)]
    lines = dict.fromkeys(f"  cell:{frame.lineno}  {frame.line}" for frame in frames)
    notes = [
        *getattr(error, "__notes__", ()),
        *([ADVICE] if isinstance(error, ImportError) else []),
    ]
    return "\n".join([f"{kind}: {error}", *list(lines)[-_MOST_LINES:], *notes])

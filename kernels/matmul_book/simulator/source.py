"""Where in the reader's source something happened, and what the reader called it."""

import ast
import dis
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = tuple(os.path.join(_PACKAGE, name, "") for name in ("simulator", "ptx"))
_MOST_LINES = 8

# A call stack from the kernel inwards, as (code, instruction offset): cheap to take.
Site = tuple[tuple[CodeType, int], ...]


class Line(NamedTuple):
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


_kinds: dict[str, int] = {}
_SKIP, _THIN, _SHOWN = range(1, 4)


def _classify(frame: FrameType) -> int:
    """A module that sets `__tracebackhide__` only wraps instructions: its lines explain nothing."""
    file = frame.f_code.co_filename
    thin = frame.f_globals.get("__tracebackhide__")
    _kinds[file] = _SKIP if file.startswith(_MACHINERY) else _THIN if thin else _SHOWN
    return _kinds[file]


def site_of(frame: FrameType | None) -> Site:
    """A thread's stack ends at its kernel, since each thread is a coroutine of its own."""
    site: Site = ()
    while frame is not None:
        code = frame.f_code
        if (_kinds.get(code.co_filename) or _classify(frame)) != _SKIP:
            site = ((code, frame.f_lasti), *site)
        frame = frame.f_back
    return site


def site_at(code: CodeType, line: int) -> Site:
    """A line of a kernel that is not running."""
    _kinds.setdefault(code.co_filename, _SHOWN)
    return ((code, next(start for start, _, number in code.co_lines() if number == line)),)


def here() -> Site:
    return site_of(sys._getframe(2))


def shown(site: Site) -> Site:
    return tuple((code, offset) for code, offset in site if _kinds[code.co_filename] == _SHOWN)


def position(code: CodeType, offset: int) -> tuple[int, ...]:
    """An instruction's first and last line, and its first and last column."""
    return _positions(code, code.co_filename)[offset // 2]


@cache
def _positions(code: CodeType, file: str) -> list[tuple[int, ...]]:
    """Code objects compare equal across files, so the file is part of the key."""
    return [tuple(x or 0 for x in four) for four in code.co_positions()]


def tree_of(code: CodeType) -> ast.Module:
    """The syntax of the file or the cell that it is in. With no source, that is empty."""
    return _parsed("".join(linecache.getlines(code.co_filename)))


@cache
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.parse("")


def file_name(code: CodeType) -> str:
    name = os.path.basename(code.co_filename)
    return "cell" if "ipykernel" in code.co_filename or name.startswith("<ipython") else name


def lines_of(site: Site) -> list[Line]:
    """The kernel's line, then the lines of the parts that it called."""
    lines = []
    for code, offset in shown(site):
        number = position(code, offset)[0]
        text = linecache.getline(code.co_filename, number).split("  #")[0].strip()
        lines.append(Line(file_name(code), number, text))
    return lines


def expression_at(site: Site) -> bytes:
    """The text of the innermost expression that is being run, such as `s_x[t]`."""
    code, offset = site[-1]
    line, _, start, end = position(code, offset)
    return linecache.getline(code.co_filename, line).encode()[start:end]


def is_discarded(site: Site) -> bool:
    """Whether the call that is being made is a statement by itself, whose result nothing gets."""
    return _is_discarded(*site[-1])


@cache
def _is_discarded(code: CodeType, offset: int) -> bool:
    after = (x.opname for x in dis.get_instructions(code) if x.offset > offset)
    return next(name for name in after if name != "CALL") == "POP_TOP"


def name_of(site: Site) -> str:
    """What the value being made at `site` is assigned to: `s_a`, or `pipe.full` in a part."""
    names = (_target(tree_of(code), position(code, offset)[1::2]) for code, offset in shown(site))
    return ".".join(filter(None, names)) or f"(the memory from {lines_of(site)[0]})"


@cache
def _target(tree: ast.Module, end: tuple[int, ...]) -> str | None:
    """`end` is the line and column at which the value's expression ends."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
            pairs = [(target, value)]
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                pairs = list(zip(target.elts, value.elts, strict=False))
            for name, call in pairs:
                if (call.end_lineno, call.end_col_offset) == end:
                    return ast.unparse(name).removeprefix("self.")
    return None


def name_threads(indices: Iterable[int]) -> str:
    """For example "thread 5" or "threads 0-127, 256"."""
    ordered = sorted(set(indices))
    runs: list[list[int]] = []
    for index in ordered:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    words = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    if len(words) > 4:
        words[3:] = [f"... ({len(ordered)} in all)"]
    return f"thread{'s' if len(ordered) > 1 else ''} {', '.join(words)}"


def raised_at(error: Exception) -> Site:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return site_of(frame)


def readers_lines(error: BaseException) -> list[str]:
    """The lines of the reader's own that led to an error, innermost last, as in a diagnosis."""
    lines = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        is_copy = "__sources__" in frame.f_globals  # from `mb.edit`
        if is_copy or not _is_installed(code.co_filename):
            text = linecache.getline(code.co_filename, number).strip()
            lines += [f"  {file_name(code)}:{number}  {text}"] if text else []
    return list(dict.fromkeys(lines))[-_MOST_LINES:]


def _is_installed(file: str) -> bool:
    return file.startswith((_PACKAGE, os.path.dirname(os.__file__))) or "-packages" in file

"""Turns whatever stopped a compilation into a few lines: the cause, the reader's line, the fix."""

import linecache
import os
import re
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

import llvmlite
import numba
import numba_cuda  # type: ignore[import-untyped]
import numpy as np
from numba.cuda.cudadrv.nvvm import CompilationUnit

from matmul_book.errors import (
    CompileError,
    CompileTypeError,
    CompileValueError,
    UnsupportedInstruction,
)
from matmul_book.gpu.assemble import Refused, TooMuchShared
from matmul_book.gpu.compiler import causes
from matmul_book.gpu.compiler.causes import MARKER, Refusal

Place = tuple[str, int]  # a file and a line

_WIDTH = 88
_PACKAGE = Path(__file__).parents[2]
_OURS = [_PACKAGE / name for name in ("gpu/compiler", "gpu/assemble.py", "layouts", "parts", "ptx")]
_NUMBAS = [Path(str(x.__file__)).parent for x in (numba, numba_cuda, llvmlite, np)]


def explain(error: Exception, kernel: CodeType, refusals: list[Refusal]) -> Exception:
    """The error to show in the place of `error`. It is still a TypeError or a ValueError."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)) or type(error).__name__
    places, inside = [*_in_message(text), *_being_compiled(error)][:1], []
    refusal = next((x for x in refusals if x.error is error), None)
    if marked := re.search(rf"{MARKER} (\d+)", text):
        refusal = refusals[int(marked[1])]
    if refusal:
        error, inside = refusal.error, _readers_parts(refusal.error)
        cause, fix = causes.from_part(refusal, readers_own=bool(inside))
    elif isinstance(error, Refused):
        cause, fix, places = str(error), error.fix, error.places
    elif log := _nvvm_log(error):
        cause = f"NVVM, which writes the PTX, refused it: {textwrap.shorten(log, 3 * _WIDTH)}"
        fix = "look for an unusual type or intrinsic, by removing lines until it compiles"
    else:
        cause, fix = causes.from_numba(text)
    if isinstance(error, TooMuchShared) and not refusal:
        places = _lines_matching(kernel, r"shared\.array\(")
    elif cause == causes.RETURNS:
        places = _lines_matching(kernel, r"\breturn +[^\s#]")
    places = (places or _lines_matching(kernel, r"\b(def|lambda)\b")[:1]) + inside
    if isinstance(error, UnsupportedInstruction):
        return UnsupportedInstruction(_message(cause, places, fix), error.needs, cause)
    kinds = {TypeError: CompileTypeError, ValueError: CompileValueError}
    kind = next((kinds[x] for x in kinds if isinstance(error, x)), CompileError)
    first, newline, details = cause.partition("\n")
    sentence = f"in {kernel.co_name}, {first.rstrip('.')}."
    return kind(_message(sentence + newline + details, places, fix))


def _message(cause: str, places: list[Place], fix: str) -> str:
    first, *details = cause.splitlines()
    rows = [first]  # on one line, so that it can be searched for
    for path, number in places[:4]:
        name = os.path.basename(path)
        name = "cell" if "ipykernel" in path or name.startswith("<ipython") else name
        rows.append(f"    {name}:{number}  {linecache.getline(path, number).strip()}".rstrip())
    rows += [f"  {textwrap.shorten(detail, 2 * _WIDTH)}" for detail in details[:3]]
    return "\n".join([*rows, textwrap.fill(f"Fix: {fix}.", _WIDTH)])


def _is_readers_file(path: str) -> bool:
    """True also for the book's kernels."""
    in_python = Path(path).parent == Path(os.__file__).parent or path.startswith("<frozen")
    return not in_python and not any(map(Path(path).is_relative_to, _OURS + _NUMBAS))


def _lines_matching(kernel: CodeType, pattern: str) -> list[Place]:
    path, last = kernel.co_filename, max(number or 0 for _, _, number in kernel.co_lines())
    numbers = range(kernel.co_firstlineno, last + 1)
    return [(path, n) for n in numbers if re.search(pattern, linecache.getline(path, n))]


def _in_message(text: str) -> Iterator[Place]:
    """The places that Numba names. Those in device functions come first."""
    pattern = r'File "([^"\n]+)", line (\d+)|(?:\bat|Raised from) ([^\n]+?) \((\d+)(?::\d+)?\)'
    for found in re.finditer(pattern, text):
        path, number = found[1] or found[3], int(found[2] or found[4])
        path = os.path.abspath(path) if os.path.exists(path) else path
        if _is_readers_file(path):
            yield path, number


def _being_compiled(error: Exception) -> Iterator[Place]:
    """The statements that Numba's frames were working on, innermost first."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for name in "inst", "constraint", "stmt":
            place = getattr(frame.f_locals.get(name), "loc", None)
            if place is not None and _is_readers_file(place.filename):
                yield place.filename, place.line


def _nvvm_log(error: Exception) -> str | None:
    """If NVVM failed, its reason, which Numba leaves out of the error."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(unit := frame.f_locals.get("self"), CompilationUnit):
            return re.sub(
                r"[Ee]rror: |: Function `\S+'|Basic Block `\S+'", "", f"{unit.get_log()} {error}"
            )
    return None


def _readers_parts(error: Exception) -> list[Place]:
    """The lines of the reader's own parts that were running."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, number) for frame, number in frames]
    return [x for x in places if _is_readers_file(x[0]) and linecache.getline(*x)][-2:]

"""Listings for notebooks: the real source, the difference between two versions, and errors."""

import contextlib
import difflib
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from typing import Any

from matmul_book.ladder.versions import Version, configure

_TINTS = {"+": "rgba(0,158,115,0.2)", "-": "rgba(213,94,0,0.2)", " ": "transparent"}


@dataclass(frozen=True, repr=False)
class Listing:
    text: str
    language: str = "python"

    def __repr__(self) -> str:
        return self.text

    def _repr_markdown_(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        return f"{fence}{self.language}\n{self.text}\n{fence}"


@dataclass(frozen=True, repr=False)
class Diff:
    lines: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join(self.lines)

    def _repr_html_(self) -> str:
        rows = (
            f'<span style="display:block;background:{_TINTS[line[0]]}">{escape(line)}</span>'
            for line in self.lines
        )
        body = f'<span style="display:inline-block;min-width:100%">{"".join(rows)}</span>'
        return f'<pre class="mb-diff" style="overflow-x:auto;white-space:pre">{body}</pre>'


def _text(thing: Any) -> str:
    if isinstance(thing, str | Version):
        module = configure(thing).module
        return "\n\n\n".join(map(_text, (module.kernel, module.launch)))
    return textwrap.dedent(inspect.getsource(getattr(thing, "py_func", thing))).strip()


def source(*things: Any) -> Listing:
    """The source of functions, classes or instructions; or a version's kernel and its launch."""
    return Listing("\n\n\n".join(map(_text, things)))


def diff(old: Any, new: Any, context: int = 2) -> Diff:
    """What changes from one version or function to another."""
    lines = list(difflib.unified_diff(_text(old).splitlines(), _text(new).splitlines(), n=context))
    return Diff(tuple(" ..." if line.startswith("@@") else line for line in lines[3:]))


def ptx(report: Any, *patterns: str) -> Listing:
    """The instructions of a compile report; with `patterns`, just the lines that match one."""
    body = report.ptx[
        report.ptx.index("{", report.ptx.index(".entry")) + 1 : report.ptx.rindex("}")
    ]
    lines = (" ".join(line.split("//")[0].split()) for line in body.splitlines())
    kept = [line for line in lines if line and not line.startswith((".reg", ".loc", ".pragma"))]
    return Listing("\n".join(x for x in kept if re.search("|".join(patterns), x)), "text")


@contextlib.contextmanager
def error() -> Iterator[None]:
    """Print the error that the block raises, and carry on. It is an error if there is none."""
    try:
        yield
    except Exception as caught:
        plain = re.sub(r"\x1b\[[0-9;]*m", "", f"{type(caught).__name__}: {caught}")
        print(plain if "\n" in plain else textwrap.fill(plain, 88))
    else:
        raise AssertionError("this was meant to fail, and did not")

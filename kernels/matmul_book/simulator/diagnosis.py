"""The one shape that every diagnosis has: what went wrong, who did it and where, and the fix."""

import textwrap
from collections.abc import Iterable
from typing import Any, NoReturn

from matmul_book.ptx.backend import current
from matmul_book.simulator.source import Site, here, lines_of

_WIDTH = 88


def diagnosis(block: str | None, problem: str, actors: Iterable[tuple[str, Site]], fix: str) -> str:
    where = f"in block {block}, " if block else ""
    rows = [textwrap.fill(f"{where}{problem}.", _WIDTH - len("BadAccess: "))]
    for who, site in actors:
        rows.append(textwrap.fill(f"{who}:", _WIDTH, initial_indent="  ", subsequent_indent="  "))
        for depth, line in enumerate(lines_of(site)):
            rows.append(f"    {'  ' * depth}{line}  {line.text}".rstrip())
    rows.append(textwrap.fill(f"Fix: {fix}.", _WIDTH))
    return "\n".join(rows)


def refuse(kind: type[Exception], problem: str, fix: str, site: Site = ()) -> NoReturn:
    """For what a kernel may not ask. `site` is for a fault found before any thread runs."""
    if thread := current.get(None):
        running: Any = thread
        error = kind(diagnosis(running.block.name, problem, [(running.name, here())], fix))
    else:
        error = kind(diagnosis(None, problem, [("the kernel", site)] if site else [], fix))
    # A notebook shows these lines in place of the simulator's own call stack.
    vars(error)["_render_traceback_"] = [f"{kind.__name__}: {error}"].copy
    raise error from None


def not_simulated(what: str) -> NoReturn:
    refuse(NotImplementedError, f"the simulator has no {what}", "run this kernel on a GPU")

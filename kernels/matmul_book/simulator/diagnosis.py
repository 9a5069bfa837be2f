"""The one shape that every diagnosis has: what went wrong, who did it and where, and the fix."""

import textwrap
from collections.abc import Iterable

from matmul_book.simulator.source import Site, lines_of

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

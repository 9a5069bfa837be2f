"""What every chapter has in common. Running a chapter with `outputs` or `record` applies it."""

import re
import textwrap
from typing import Any

_WHERE = "mb.where()"
_ADVICE = f"""except ModuleNotFoundError:
    print("First download the wheel from the book's site, and run: %pip install PATH_TO_THE_WHEEL")
else:
    {_WHERE}"""
_BETWEEN_FOLDS = re.compile(r"(?<=</details>)\s+(?=<details>)")


def with_advice(source: str) -> str:
    """A first cell that says how to install the package, where its imports would fail."""
    imports, where, rest = source.rpartition(f"\n\n{_WHERE}")
    if not where or rest.strip():
        return source
    return f"try:\n{textwrap.indent(imports, '    ')}\n{_ADVICE}"


def without_advice(source: str) -> str:
    """The reverse of `with_advice`. Any other cell stays as it is."""
    if not (source.startswith("try:\n") and source.endswith(_ADVICE)):
        return source
    imports = source.removeprefix("try:\n").removesuffix(_ADVICE)
    return f"{textwrap.dedent(imports)}\n{_WHERE}"


def apply(notebook: Any) -> bool:
    """Add the advice, and put each hint and each solution in a cell of its own. True if it had to.

    In JupyterLab a double click shows a cell's whole source, folded parts included.
    """
    before = [cell.source for cell in notebook.cells]
    if first := next((cell for cell in notebook.cells if cell.cell_type == "code"), None):
        first.source = with_advice(first.source)
    cells = []
    for cell in notebook.cells:
        cells.append(cell)
        if cell.cell_type == "markdown":
            cell.source, *others = _BETWEEN_FOLDS.split(cell.source)
            for i, source in enumerate(others, 1):
                cells.append(type(cell)(cell, source=source, id=f"{cell.id}-{i}"))
    notebook.cells = cells
    return before != [cell.source for cell in cells]

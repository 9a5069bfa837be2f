"""What every chapter has in common. Running a chapter with `outputs` or `record` applies it."""

import re
from copy import deepcopy
from typing import Any

from matmul_book.commands.chapters import FOLD, checked_in, tags_of

_WHERE = "mb.where()"
_ADVICE = """\
try:
    import matmul_book
except ModuleNotFoundError as error:
    advice = "Download the wheel from the book's site, and run: %pip install PATH_TO_THE_WHEEL"
    raise ModuleNotFoundError(f"{error}. {advice}") from None

"""
_BETWEEN_FOLDS = re.compile(r"(?<=</details>)\s+(?=<details>)")


def with_advice(source: str) -> str:
    """A first cell that stops where the package is missing, and says how to install it.

    The package is imported first, since it supplies `numba.cuda` to a Numba that has none.
    """
    plain = without_advice(source)
    return _ADVICE + plain if plain.rstrip().endswith(f"\n\n{_WHERE}") else source


def without_advice(source: str) -> str:
    """The reverse of `with_advice`. Any other cell stays as it is."""
    return source.removeprefix(_ADVICE)


def apply(notebook: Any) -> bool:
    """Add the advice, and give each hint and each solution a tagged cell. True if it had to.

    In JupyterLab a double click shows a cell's whole source, folded parts included.
    """
    before = [(cell.source, tags_of(cell)) for cell in notebook.cells]
    if first := next((cell for cell in notebook.cells if cell.cell_type == "code"), None):
        first.source = with_advice(first.source)
    cells = []
    for cell in notebook.cells:
        cells.append(cell)
        if cell.cell_type == "markdown":
            cell.source, *others = _BETWEEN_FOLDS.split(cell.source)
            for i, source in enumerate(others, 1):
                cells.append(type(cell)(deepcopy(cell), source=source, id=f"{cell.id}-{i}"))
    for cell in (x for x in cells if x.cell_type == "markdown"):
        tags = [tag for tag in tags_of(cell) if tag not in ("hint", "solution")]
        tags += [kind.lower() for kind in FOLD.findall(cell.source)]
        if tags != tags_of(cell):
            cell.metadata["tags"] = tags
    notebook.cells = cells
    return before != [(cell.source, tags_of(cell)) for cell in cells]


def exercises_of(notebook: Any) -> dict[str, Any]:
    """What `grade` must know of a chapter, to run an answer as the chapter's page does."""
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    names = [checked_in(cell.source)[-1] for cell in code if "exercise" in tags_of(cell)]
    return {"imports": without_advice(code[0].source) if code else "", "exercises": names}

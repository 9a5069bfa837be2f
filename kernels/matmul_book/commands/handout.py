"""`handout`: writes chapters without their solutions."""

import json
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from matmul_book.benchmark.files import write_whole
from matmul_book.commands.chapters import cells_of, checked_in, relink, source_of, tags_of

_SOLUTION = re.compile(r"(?s)<details>\s*<summary>Solution</summary>(.*</details>|.*)")
_PASSED = re.compile(r'"Right\. ')


def handout(notebooks: Sequence[Path], out: Path) -> None:
    """If one cannot be read, or its name is taken in `out`, none is written."""
    names, texts = [path.name for path in notebooks], {}
    for path in notebooks:
        if names.count(path.name) > 1:
            raise ValueError(f"two of the notebooks are called {path.name}")
        if (out / path.name).exists():
            raise FileExistsError(f"{out / path.name} exists; name another folder with --out")
        try:
            notebook = _without_solutions(json.loads(path.read_bytes()), names)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}: it is not a notebook, or is cut short: {error}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}: {error}") from None
        texts[out / path.name] = json.dumps(notebook, indent=1)
    out.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        write_whole(path, f"{text}\n".encode(), replace=False)
        print(path)


def _without_solutions(notebook: Any, beside: Container[str]) -> Any:
    kept = []
    for cell in (x for x in cells_of(notebook) if "solution" not in tags_of(x)):
        source = source_of(cell)
        if checked_in(source) and _PASSED.search(json.dumps(cell.get("outputs"))):
            raise ValueError(
                f"its exercise {checked_in(source)[-1]!r} is solved; "
                "start from the book's own file, or give that cell the tag `solution`"
            )
        if cell["cell_type"] == "markdown" and _SOLUTION.search(source):  # one with no tag
            cell["source"] = _SOLUTION.sub("", source).strip()
            cell.get("metadata", {}).pop("plain", None)
            if not cell["source"]:
                continue
        kept.append(cell)
    notebook["cells"] = kept
    relink(notebook, beside)
    return notebook

"""Finding the book's folder, and writing a file so that an interruption loses nothing."""

import json
import os
import shutil
import textwrap
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent.parent


def find_checkout() -> Path:
    """The tree that the working directory is in, or else the one that this package runs from."""
    for start in Path.cwd(), PACKAGE.resolve():
        for folder in start, *start.parents:
            if (folder / "_toc.yml").is_file() and (folder / "kernels" / "matmul_book").is_dir():
                return folder
    raise FileNotFoundError("this needs the book's files: run it inside a checkout of the book")


def in_checkout(root: Path, file: Path) -> Path:
    """A checkout's copy of a file of the running package, which may be installed elsewhere."""
    return root / "kernels" / file.relative_to(PACKAGE.parent)


def write_whole(path: Path, data: bytes, replace: bool = True) -> None:
    """Write all of `data` or nothing. Without `replace`, an existing file is an error."""
    path = path.resolve()  # so that a link stays a link
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with ExitStack() as on_failure:
        on_failure.callback(draft.unlink, missing_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            path.touch(exist_ok=False)  # claims the name
            on_failure.callback(path.unlink)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
        on_failure.pop_all()


def write_json(path: Path, value: Any, replace: bool = True) -> None:
    write_whole(path, f"{_row_to_a_line(value)}\n".encode(), replace)


def _row_to_a_line(value: Any) -> str:
    """JSON in which each entry of a dict, and each item of a list, starts a line."""
    if isinstance(value, dict) and value:
        ends, lines = "{}", [f"{json.dumps(str(x))}: {_row_to_a_line(value[x])}" for x in value]
    elif isinstance(value, list | tuple) and value:
        ends, lines = "[]", [json.dumps(row) for row in value]
    else:
        return json.dumps(value)
    return "\n".join([ends[0], textwrap.indent(",\n".join(lines), " "), ends[1]])

"""Finding the book's folder, and writing a file so that an interruption loses nothing."""

import os
import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path


def find_checkout() -> Path:
    """The tree that the working directory is in, or else the one that this package runs from."""
    for start in Path.cwd(), Path(__file__).resolve():
        for folder in start, *start.parents:
            if (folder / "_toc.yml").is_file() and (folder / "kernels" / "matmul_book").is_dir():
                return folder
    raise FileNotFoundError("this needs the book's files: run it inside a checkout of the book")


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

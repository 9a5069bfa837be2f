"""Finds the book's source tree, for the commands and figures that read or write files in it."""

from pathlib import Path


def find_checkout() -> Path:
    """The tree that the working directory is in, or else the one that this package runs from."""
    for start in Path.cwd(), Path(__file__).resolve():
        for folder in start, *start.parents:
            if (folder / "_toc.yml").is_file() and (folder / "kernels" / "matmul_book").is_dir():
                return folder
    raise FileNotFoundError("this needs the book's files: run it inside a checkout of the book")

"""The figure at the top of the README."""

from pathlib import Path

from matmul_book.benchmark.results import RECORDED
from matmul_book.figures import timelines

PICTURE = Path("book/results/timelines.svg")


def picture(root: Path) -> str:
    return timelines("v1", "v2", "v4", results=root / RECORDED).canvas.svg(themed=True) + "\n"


def refresh_picture(root: Path) -> None:
    (root / PICTURE).write_text(picture(root), "utf-8", newline="\n")

"""What the README shows of the results: its figure and its table."""

from pathlib import Path

from matmul_book.benchmark.files import write_whole
from matmul_book.benchmark.results import RECORDED, Results
from matmul_book.benchmark.tables import with_headline
from matmul_book.figures import timelines

PICTURE = Path("book/results/timelines.svg")


def picture(root: Path) -> str:
    return timelines("v1", "v2", "v4", results=root / RECORDED).canvas.svg(themed=True) + "\n"


def refresh_picture(root: Path) -> None:
    write_whole(root / PICTURE, picture(root).encode())


def refresh_headline(root: Path, results: Results) -> None:
    path = root / "README.md"
    write_whole(path, with_headline(path.read_text("utf-8"), results).encode())

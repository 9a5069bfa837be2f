"""The figures of the closing projects."""

from matmul_book.figures import palette as ink
from matmul_book.figures.figure import Figure
from matmul_book.figures.measured import Source, study
from matmul_book.figures.plot import bars, in_words

__all__ = ["project_times"]


def project_times(project: str, results: Source = None) -> Figure:
    """The book's solution to "RMSNorm" or to "int4", beside PyTorch."""
    timed, figure = study(results, "projects")
    rows = [
        (
            f"{'×'.join(map(str, row['shape']))}, {name}",
            took,
            ink.BLUE if name == "ours" else ink.GREY,
            f"{took:.1f} µs",
        )
        for row in timed
        if row["project"] == project
        for name, took in row["microseconds"].items()
    ]
    if not rows:
        raise ValueError(f'the projects are "RMSNorm" and "int4", not {project!r}')
    caption = "The time of one call in bfloat16, so shorter is better. Calls run back to back."
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")

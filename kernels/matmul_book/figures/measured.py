"""What charts of recorded results have in common, and the ladder's own chart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from matmul_book.benchmark import results as files
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import CUBLAS, Results, Rows, Shape, name_order, name_shape
from matmul_book.benchmark.tables import title
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas
from matmul_book.figures.figure import Figure
from matmul_book.figures.plot import Axis, bars, in_words
from matmul_book.ladder.versions import VERSIONS, configure

__all__ = ["ladder", "languages"]

Source = Results | str | Path | None  # None is the book's results
SHARE = Axis("share of cuBLAS", [0, 0.25, 0.5, 0.75, 1])


def opened(results: Source) -> Results:
    return results if isinstance(results, Results) else files.load(results)


def chart(canvas: Canvas, found: Results, shown: list[str], caption: str, alt: str) -> Figure:
    """`shown` is the versions and studies whose results are drawn."""
    caption = f"{caption} Measured on {_card(found)}."
    sources = {found.card: shown}
    return Figure(canvas, caption, alt, True, found.warning(shown), sources=sources)


def study(results: Source, name: str) -> tuple[Rows, Callable[[Canvas, str, str], Figure]]:
    """A study's rows, and a function that makes their `chart` from a canvas, a caption and alt."""
    found = opened(results)
    rows = found.study(name)
    return rows, lambda canvas, caption, alt: chart(canvas, found, [name], caption, alt)


def _card(found: Results) -> str:
    return f"{'an' if found.card.startswith('NVIDIA') else 'the'} {found.card}"


def ladder(
    upto: str | None = None,
    shape: Shape = (4096, 4096, 4096),
    b_order: str = "C",
    results: Source = None,
    *,
    versions: Sequence[str] | None = None,
    beside: Source = None,
) -> Figure:
    """Each version's speed, beside cuBLAS's.

    Args:
        upto: The last rung to show, of its own ladder. The default is all that was measured.
        versions: Just these, in this order. "tuned" is the default path.
        beside: More results to draw on the same chart, such as a file that `bench` saved.
    """
    runs = [opened(results), *([] if beside is None else [opened(beside)])]
    timed = [run.on(shape, b_order) for run in runs]
    shown = _shown([name for some in timed for name in some if name != CUBLAS], upto, versions)
    rows = []
    for name in *shown, CUBLAS:
        heading = title(name)
        for i, (run, some) in enumerate(zip(runs, timed, strict=True)):
            if name in some:
                speed, ratio = some[name].median(), run.ratio(name, shape, b_order)
                share = "" if name == CUBLAS else f" ({ratio:.{1 if ratio < 0.1 else 0}%})"
                ours = ink.GREY if name == CUBLAS else ink.BLUE if name == upto else ink.SKY
                colour = ink.ORANGE if i else ink.BLUE if beside is not None else ours
                rows.append((heading, speed, colour, f"{speed:.{1 if speed < 10 else 0}f}{share}"))
                heading = ""
    canvas = bars(rows)
    caption = (
        f"TFLOP/s, and share of cuBLAS, at {name_shape(shape)} in {timed[0][CUBLAS].dtype} with "
        f"{name_order(b_order)}: medians of short bursts."
    )
    alt = "Bar chart of TFLOP/s. " + "; ".join(f"{x[0] or 'beside it'}: {x[3]}" for x in rows)
    if beside is None:
        return chart(canvas, runs[0], shown, caption, alt)
    for layout in canvas.layouts:
        for run, colour in zip(runs, (ink.BLUE, ink.ORANGE), strict=True):
            left = layout.fit(20, MARGIN)
            layout.height = layout.legend(left, layout.height + 4, {run.card: colour}) + 16
    figure = chart(canvas, runs[0], shown, caption, alt)
    caption = (
        f"{figure.caption} The orange bars are from {_card(runs[1])}, in "
        f"{timed[1][CUBLAS].dtype}, and their shares are of that card's own cuBLAS."
    )
    warning, sources = figure.warning or runs[1].warning(shown), {x.card: shown for x in runs}
    return replace(figure, caption=caption, warning=warning, sources=sources)


def _shown(measured: list[str], upto: str | None, versions: Sequence[str] | None) -> list[str]:
    if versions is not None:
        if upto is not None or isinstance(versions, str):
            raise TypeError("versions is a list of names, and takes the place of upto")
        if missing := [name for name in versions if name not in measured]:
            raise ValueError(f"these results have no {missing[0]!r} on this problem")
        return list(versions)
    known = [*VERSIONS, TUNED]
    wanted = known
    if upto is not None:
        last = configure(upto).name
        wanted = [name for name in known[: known.index(last) + 1] if name[0] == last[0]]
    custom = [name for name in dict.fromkeys(measured) if name not in known]
    return [name for name in wanted if name in measured] + custom


def languages(results: Source = None) -> Figure:
    """V1 in Numba, in CUDA C++ and in Triton, all with one tile."""
    timed, figure = study(results, "languages")
    shape, other = dict.fromkeys(tuple(row["shape"]) for row in timed)
    rows = [
        (name, x["tflops"], ink.GREY if name == CUBLAS else ink.BLUE, f"{x['tflops']:.0f} TFLOP/s")
        for x in timed
        if tuple(x["shape"]) == shape and (name := x["language"])
    ]
    caption = (
        f"At {name_shape(shape)} in bfloat16. Each was first checked against a float64 product, "
        f"there and at {name_shape(other)}, which hangs over every edge of its tiles."
    )
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")

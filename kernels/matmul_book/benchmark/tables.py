"""Results as text, for the command line and the README."""

import re
from itertools import product

from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import (
    CUBLAS,
    REGIMES,
    SUITE_SHAPES,
    TRITON,
    Measurement,
    Results,
    Shape,
    name_order,
    name_shape,
)
from matmul_book.ladder.versions import VERSIONS

ABSENT = "–"


def speed_cells(m: Measurement, peer: Measurement) -> list[str]:
    """For each regime: the median with its spread, and the ratio to cuBLAS."""
    cells: list[str] = []
    for r in REGIMES:
        if getattr(m, r):
            cells += f"{m.median(r):.1f} ±{m.spread(r):.1%}", f"{m.median(r) / peer.median(r):.3f}"
        else:
            cells += ABSENT, ABSENT
    return cells


def title(contender: str) -> str:
    """What tables and charts call a contender."""
    if contender in VERSIONS:
        return f"{contender[:2].upper()} {VERSIONS[contender].idea}"
    return "Tuned, the default" if contender == TUNED else contender


def problem_table(measurements: list[Measurement]) -> str:
    """One problem: each contender's median TFLOP/s, its spread, and its ratio to cuBLAS."""
    first = measurements[0]
    peer = next(m for m in measurements if m.contender == CUBLAS)
    width = max(len(m.contender) for m in measurements) + 2
    rows = [
        f"{name_shape(first.shape)}, {first.dtype}, {name_order(first.b_order)}",
        " " * width + "".join(f"{f'{regime} TFLOP/s':>20}{'ratio':>7}" for regime in REGIMES),
    ]
    for m in measurements:
        rows.append(
            f"{m.contender:{width}}" + "{:>20}{:>7}{:>20}{:>7}".format(*speed_cells(m, peer))
        )
    return "\n".join(rows)


def print_problem(measurements: list[Measurement]) -> None:
    print(problem_table(measurements), end="\n\n", flush=True)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\`*_<>|\[\]&])", r"\\\1", x) for x in cells) + " |"

    return "\n".join([line(header), "|" + " --- |" * len(header), *map(line, rows)])


def headline_markdown(results: Results) -> str:
    """The README's table: burst speed as a share of cuBLAS's, with B row-major."""
    shapes = [shape for shape, order in results.problems() if order == "C"]
    names = [name for name in results.on(shapes[0]) if name != CUBLAS]

    def cell(name: str, shape: Shape) -> str:
        return f"{results.ratio(name, shape):.3f}" if name in results.on(shape) else ABSENT

    rows = [[title(n), *(cell(n, s) for s in shapes)] for n in names]
    rows.append(["cuBLAS, TFLOP/s", *(f"{results.on(s)[CUBLAS].median():.0f}" for s in shapes)])
    return markdown([results.card, *map(name_shape, shapes)], rows)


def suite_summary_markdown(results: Results) -> str:
    """For each order of B that has the whole suite: the geometric mean, and the worst shape."""
    timed = {(m.contender, m.b_order, m.shape) for m in results.suite}
    rows = []
    for name, order in product((TUNED, TRITON), "CF"):
        if all((name, order, shape) in timed for shape in SUITE_SHAPES):
            shape, worst = min(results.suite_ratios(order, name).items(), key=lambda x: x[1])
            mean = f"{results.suite_mean(order, name):.3f}"
            rows.append([title(name), name_order(order), mean, f"{worst:.3f}", name_shape(shape)])
    header = ["Share of cuBLAS", "Layout", "Geometric mean", "Worst", "Worst shape"]
    return markdown(header, rows) if rows else "The whole suite was not measured."


def with_headline(readme: str, results: Results) -> str:
    """The README's text, with the table between its two markers brought up to date."""
    before, start, rest = readme.partition("<!-- results -->\n")
    _, end, after = rest.partition("\n<!-- /results -->")
    if not end:
        raise ValueError("the README has lost its <!-- results --> and <!-- /results --> markers")
    return before + start + headline_markdown(results) + end + after

"""Results as text."""

import re

from matmul_book.benchmark.results import (
    CUBLAS,
    REGIMES,
    Measurement,
    Results,
    Shape,
    name_order,
    name_shape,
)
from matmul_book.ladder.versions import VERSIONS


def _cells(m: Measurement, peer: Measurement) -> list[str]:
    """For each regime: the median with its spread, and the ratio to cuBLAS."""
    return [
        cell
        for r in REGIMES
        for cell in (f"{m.median(r):.1f} ±{m.spread(r):.1%}", f"{m.median(r) / peer.median(r):.3f}")
    ]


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
        rows.append(f"{m.contender:{width}}" + "{:>20}{:>7}{:>20}{:>7}".format(*_cells(m, peer)))
    return "\n".join(rows)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\`*_<>|\[\]&])", r"\\\1", x) for x in cells) + " |"

    return "\n".join([line(header), "|" + " --- |" * len(header), *map(line, rows)])


def headline_markdown(results: Results) -> str:
    """The README's table: burst speed as a share of cuBLAS's, with B row-major."""
    shapes = [shape for shape, order in results.problems() if order == "C"]
    names = [name for name in results.on(shapes[0]) if name != CUBLAS]

    def cell(name: str, shape: Shape) -> str:
        return f"{results.ratio(name, shape):.3f}" if name in results.on(shape) else "–"

    rows = [[f"{n[:2].upper()} {VERSIONS[n].idea}", *(cell(n, s) for s in shapes)] for n in names]
    rows.append(["cuBLAS, TFLOP/s", *(f"{results.on(s)[CUBLAS].median():.0f}" for s in shapes)])
    return _markdown([results.card, *map(name_shape, shapes)], rows)


def speeds_markdown(results: Results) -> str:
    """Every measurement, a table for each problem."""
    header = ["", "Burst, TFLOP/s", "Ratio", "Sustained, TFLOP/s", "Ratio"]
    sections = []
    for shape, order in results.problems():
        found = results.on(shape, order)
        rows = [[name, *_cells(m, found[CUBLAS])] for name, m in found.items()]
        sections += [f"**{name_shape(shape)}, {name_order(order)}**", _markdown(header, rows)]
    return "\n\n".join(sections)


def machine_markdown(results: Results) -> str:
    rows = [["Date", results.date[:10]], *map(list, results.libraries.items())]
    return _markdown(["Card", results.card], rows)


def method_markdown(results: Results) -> str:
    rows = [
        [
            name,
            f"{x['sample_seconds'] * 1e3:g} ms",
            f"{x['rest_seconds'] * 1e3:g} ms",
            str(x["samples"]),
        ]
        for name, x in results.method.items()
    ]
    return _markdown(["Regime", "A sample lasts about", "Rest before it", "Samples"], rows)


def with_headline(readme: str, results: Results) -> str:
    """The README's text, with the table between its two markers brought up to date."""
    before, start, rest = readme.partition("<!-- results -->\n")
    _, end, after = rest.partition("\n<!-- /results -->")
    if not end:
        raise ValueError("the README has lost its <!-- results --> and <!-- /results --> markers")
    return before + start + headline_markdown(results) + end + after

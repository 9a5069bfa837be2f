"""Results as text."""

import re
from itertools import product
from statistics import geometric_mean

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

_ABSENT = "–"
_SPEEDS = ["Burst, TFLOP/s", "Ratio", "Sustained, TFLOP/s", "Ratio"]


def _cells(m: Measurement, peer: Measurement) -> list[str]:
    """For each regime: the median with its spread, and the ratio to cuBLAS."""
    cells: list[str] = []
    for r in REGIMES:
        if getattr(m, r):
            cells += f"{m.median(r):.1f} ±{m.spread(r):.1%}", f"{m.median(r) / peer.median(r):.3f}"
        else:
            cells += _ABSENT, _ABSENT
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
        rows.append(f"{m.contender:{width}}" + "{:>20}{:>7}{:>20}{:>7}".format(*_cells(m, peer)))
    return "\n".join(rows)


def print_problem(measurements: list[Measurement]) -> None:
    print(problem_table(measurements), end="\n\n", flush=True)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\`*_<>|\[\]&])", r"\\\1", x) for x in cells) + " |"

    return "\n".join([line(header), "|" + " --- |" * len(header), *map(line, rows)])


def headline_markdown(results: Results) -> str:
    """The README's table: burst speed as a share of cuBLAS's, with B row-major."""
    shapes = [shape for shape, order in results.problems() if order == "C"]
    names = [name for name in results.on(shapes[0]) if name != CUBLAS]

    def cell(name: str, shape: Shape) -> str:
        return f"{results.ratio(name, shape):.3f}" if name in results.on(shape) else _ABSENT

    rows = [[title(n), *(cell(n, s) for s in shapes)] for n in names]
    rows.append(["cuBLAS, TFLOP/s", *(f"{results.on(s)[CUBLAS].median():.0f}" for s in shapes)])
    return _markdown([results.card, *map(name_shape, shapes)], rows)


def cards_markdown(*cards: Results) -> str:
    """Burst speed over cuBLAS's on each card: the Hopper ladder, the suite and the layers."""
    shapes = [shape for shape, order in cards[0].problems() if order == "C"]
    rows = [
        [
            title(name) if card is cards[0] else "",
            card.card,
            *(f"{card.ratio(name, x):.3f}" for x in shapes),
        ]
        for name in cards[0].on(shapes[-1])
        if name != CUBLAS
        for card in cards
    ]
    means = [
        [
            card.card,
            *(f"{card.suite_mean(order):.3f}" for order in "CF"),
            f"{min(min(card.suite_ratios(order).values()) for order in 'CF'):.3f}",
        ]
        for card in cards
    ]
    header = ["The suite", *(f"Mean, {name_order(order)}" for order in "CF"), "Worst"]
    found = [_markdown(["", "Card", *map(name_shape, shapes)], rows), _markdown(header, means)]
    if layers := [_of_layers(card) for card in cards if "layers" in card.studies]:
        found += [_markdown(["Layers", "Mean", "Worst", "Mean, alone", "Worst, alone"], layers)]
    return "\n\n".join(found)


def _of_layers(card: Results) -> list[str]:
    shares = (card.layer_ratios(alone).values() for alone in (False, True))
    return [card.card, *(f"{how(some):.3f}" for some in shares for how in (geometric_mean, min))]


def speeds_markdown(results: Results) -> str:
    """Every measurement, a table for each problem."""
    header = ["", *_SPEEDS]
    sections = []
    for shape, order in results.problems():
        found = results.on(shape, order)
        rows = [[name, *_cells(m, found[CUBLAS])] for name, m in found.items()]
        sections += [f"**{name_shape(shape)}, {name_order(order)}**", _markdown(header, rows)]
    return "\n\n".join(sections)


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
    return _markdown(header, rows) if rows else "The whole suite was not measured."


def suite_markdown(results: Results) -> str:
    """Each shape's burst speeds, a table for each order of B; then the sustained ones."""
    by_order: dict[str, list[list[str]]] = {}
    sustained = []
    for shape, order in dict.fromkeys((m.shape, m.b_order) for m in results.suite):
        found = results.of_suite().on(shape, order)
        cells = {name: _cells(m, found[CUBLAS]) for name, m in found.items()}
        ours, theirs, triton = cells[TUNED], cells[CUBLAS], cells.get(TRITON, [_ABSENT] * 2)
        row = [name_shape(shape), theirs[0], *ours[:2], *triton[:2]]
        by_order.setdefault(order, []).append(row)
        if found[TUNED].sustained:
            sustained.append([name_shape(shape), name_order(order), theirs[2], *ours[2:]])
    header = ["cuBLAS, TFLOP/s", "Tuned, TFLOP/s", "Ratio", "Triton, TFLOP/s", "Ratio"]
    tables = [_markdown([name_order(order), *header], rows) for order, rows in by_order.items()]
    tables += [_markdown(["Sustained", "Layout", *header[:3]], sustained)] if sustained else []
    return "\n\n".join(tables) or "The suite was not measured."


def calls_markdown(results: Results) -> str:
    """What a call costs on the host."""
    rows = [
        [
            f"{kind}, {x['call']}",
            *(f"{x[key] * 1e6:.1f} µs" for key in ("seconds", "torch_seconds")),
        ]
        for kind, study in (("Warm", "host_time"), ("Compiled", "new_length"))
        for x in results.studies.get(study, ())
    ]
    rows += [
        [f"First in a process, {x['cache']} disk cache", f"{x['seconds']:.2f} s", _ABSENT]
        for x in results.studies.get("first_call", ())
    ]
    return _markdown(["Call", "Ours", "PyTorch"], rows) if rows else "Not measured."


def gemm_markdown(results: Results) -> str:
    """The studies of `gemm`: each beside what PyTorch offers for the same work."""
    cases = [(x["format"], x, "cublas", CUBLAS) for x in results.studies.get("number_formats", ())]
    cases += [
        (f"batch of {x['count']}", x, "cublas", CUBLAS) for x in results.studies.get("batch", ())
    ]
    for x in results.studies.get("fusion", ()):
        cases += [("bias and GELU", x, "two_kernels", "PyTorch, two kernels")]
        cases += [("bias and GELU", x, "cublaslt", "cuBLASLt, fused")]
    rows = [
        [
            *(name, name_shape(x["shape"]), f"{x['tflops']:.1f}"),
            *(peer, f"{x[key]:.1f}", f"{x['tflops'] / x[key]:.3f}"),
        ]
        for name, x, key, peer in cases
    ]
    header = ["Work", "Shape", "mb.gemm, TFLOP/s", "Beside", "TFLOP/s", "Ratio"]
    return _markdown(header, rows) if rows else "Not measured."


def machine_markdown(*cards: Results) -> str:
    rows = [["Last recorded", *(x.date[:10] for x in cards)]]
    rows += [
        [name, *(x.libraries.get(name, _ABSENT) for x in cards)] for name in cards[0].libraries
    ]
    return _markdown(["Card", *(x.card for x in cards)], rows)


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

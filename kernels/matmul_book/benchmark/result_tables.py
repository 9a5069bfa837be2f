"""The tables of recorded results in the reference pages, as Markdown."""

from collections.abc import Callable
from statistics import geometric_mean

from matmul_book.benchmark import random_sweep
from matmul_book.benchmark.accuracy import accuracy_markdown, misses_markdown
from matmul_book.benchmark.fingerprint import SUITE, TUNED
from matmul_book.benchmark.results import (
    CUBLAS,
    TRITON,
    Results,
    name_order,
    name_shape,
    recorded,
)
from matmul_book.benchmark.tables import (
    ABSENT,
    markdown,
    speed_cells,
    suite_summary_markdown,
    title,
)
from matmul_book.ladder.versions import VERSIONS

_SPEEDS = ["Burst, TFLOP/s", "Ratio", "Sustained, TFLOP/s", "Ratio"]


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
    found = [markdown(["", "Card", *map(name_shape, shapes)], rows), markdown(header, means)]
    if layers := [_of_layers(card) for card in cards if "layers" in card.studies]:
        found += [markdown(["Layers", "Mean", "Worst", "Mean, alone", "Worst, alone"], layers)]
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
        rows = [[name, *speed_cells(m, found[CUBLAS])] for name, m in found.items()]
        sections += [f"**{name_shape(shape)}, {name_order(order)}**", markdown(header, rows)]
    return "\n\n".join(sections)


def suite_markdown(results: Results) -> str:
    """Each shape's burst speeds, a table for each order of B; then the sustained ones."""
    by_order: dict[str, list[list[str]]] = {}
    sustained = []
    for shape, order in dict.fromkeys((m.shape, m.b_order) for m in results.suite):
        found = results.of_suite().on(shape, order)
        cells = {name: speed_cells(m, found[CUBLAS]) for name, m in found.items()}
        ours, theirs, triton = cells[TUNED], cells[CUBLAS], cells.get(TRITON, [ABSENT] * 2)
        row = [name_shape(shape), theirs[0], *ours[:2], *triton[:2]]
        by_order.setdefault(order, []).append(row)
        if found[TUNED].sustained:
            sustained.append([name_shape(shape), name_order(order), theirs[2], *ours[2:]])
    header = ["cuBLAS, TFLOP/s", "Tuned, TFLOP/s", "Ratio", "Triton, TFLOP/s", "Ratio"]
    tables = [markdown([name_order(order), *header], rows) for order, rows in by_order.items()]
    tables += [markdown(["Sustained", "Layout", *header[:3]], sustained)] if sustained else []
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
        [f"First in a process, {x['cache']} disk cache", f"{x['seconds']:.2f} s", ABSENT]
        for x in results.studies.get("first_call", ())
    ]
    return markdown(["Call", "Ours", "PyTorch"], rows) if rows else "Not measured."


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
    return markdown(header, rows) if rows else "Not measured."


def float32_markdown(results: Results) -> str:
    rows = [
        [
            *(name_shape(x["shape"]), name, f"{tflops:.1f}", f"{tflops / x['tflops'][CUBLAS]:.2f}"),
            *(f"{1e7 * error:.1f}" for error in x["errors"][name].values()),
        ]
        for x in results.study("bf16x6")
        for name, tflops in x["tflops"].items()
    ]
    return markdown(
        ["Shape", "By", "TFLOP/s", "Ratio", "Normal", "Positive", "Widely scaled"], rows
    )


def sweep_markdown(*cards: Results) -> str:
    tables = []
    for found in (x for x in cards if "sweep" in x.studies):
        spread, calls = random_sweep.report(found.study("sweep")).split("\n\n")
        folded = "<details><summary>Every call, the worst first</summary>", calls, "</details>"
        tables += [f"On the {found.card}:", spread, *folded]
    return "\n\n".join(tables) or "Not measured."


def machine_markdown(*cards: Results) -> str:
    rows = [["Last recorded", *(x.date[:10] for x in cards)]]
    rows += [[name, *(x.libraries.get(name, ABSENT) for x in cards)] for name in cards[0].libraries]
    return markdown(["Card", *(x.card for x in cards)], rows)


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
    return markdown(["Regime", "A sample lasts about", "Rest before it", "Samples"], rows)


_LADDER = [*VERSIONS, TUNED]
# Each table, and the results that it shows.
TABLES: dict[str, tuple[Callable[..., str], list[str]]] = {
    "speeds": (speeds_markdown, _LADDER),
    "suite-summary": (suite_summary_markdown, [SUITE]),
    "suite": (suite_markdown, [SUITE]),
    "gemm": (gemm_markdown, ["number_formats", "batch", "fusion"]),
    "float32": (float32_markdown, ["bf16x6"]),
    "calls": (calls_markdown, ["host_time", "new_length", "first_call"]),
    "sweep": (sweep_markdown, ["sweep"]),
    "method": (method_markdown, []),
    "machine": (machine_markdown, []),
    "cards": (cards_markdown, [*_LADDER, SUITE, "layers"]),
    "accuracy": (accuracy_markdown, ["held_out_launches"]),
    "misses": (misses_markdown, ["held_out_launches"]),
}
_OF_EVERY_CARD = "machine", "cards", "sweep"


def recorded_table(name: str) -> tuple[str, dict[str, list[str]]]:
    """One of `TABLES` from the book's own results, and for each card the results that it shows."""
    table, shown = TABLES[name]
    cards = list(recorded().values())[: None if name in _OF_EVERY_CARD else 1]
    return table(*cards), {x.card: shown for x in cards}

"""How close the estimate comes to the clock, on launches that it was not fitted to."""

import json
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from matmul_book.benchmark.results import FOLDER, home
from matmul_book.benchmark.tables import markdown

FILE = FOLDER / "estimates.json"
LADDER, OTHERS, COARSE = "V1 to V5", "Other TMA and wgmma kernels", "Plain and mma.sync kernels"
_KERNELS = {
    LADDER: {"v1", "v2", "v3", "v4", "v5"},
    OTHERS: {"v6", "a1", "a2", "prefetching", "gated", "alternating", "tma_copy"}
    | {"grouped", "chained"},
}
GROUPS = LADDER, OTHERS, COARSE
APART = 1.1  # two launches differ if one takes this many times as long


def group_of(kernel: str) -> str:
    return next((name for name, kernels in _KERNELS.items() if kernel in kernels), COARSE)


class Compared(NamedTuple):
    """One launch. `limit` is the estimate's, and the times are in microseconds."""

    card: str
    kernel: str
    settings: dict[str, Any]
    shape: list[int]
    measured: float
    estimated: float
    limit: str

    @property
    def error(self) -> float:
        return self.estimated / self.measured - 1

    @property
    def group(self) -> str:
        return group_of(self.kernel)

    @property
    def label(self) -> str:
        settings = (f"{name}={value}" for name, value in self.settings.items())
        return " ".join([self.kernel, *settings])


def load(card: str | None = None) -> list[Compared]:
    """What `python -m matmul_book accuracy` last found, for one card or for all."""
    rows = [Compared(*row) for row in json.loads((home() / FILE).read_bytes())]
    return [row for row in rows if card in (None, row.card)]


def errors(rows: Sequence[Compared]) -> tuple[float, float]:
    """The median size of the error, and the size that nine in ten are within."""
    median, most = np.quantile([abs(row.error) for row in rows], [0.5, 0.9])
    return float(median), float(most)


def in_order(rows: Sequence[Compared]) -> list[bool]:
    """For each two launches of a card and a shape whose times differ: does the estimate agree?"""
    return [
        x.estimated < y.estimated
        for x, y in combinations(sorted(rows, key=lambda row: row.measured), 2)
        if (x.card, x.shape) == (y.card, y.shape) and y.measured >= APART * x.measured
    ]


def accuracy_markdown(*_: Any) -> str:
    """The errors of each group of kernels on each card."""
    everything, table = load(), []
    for card in dict.fromkeys(row.card for row in everything):
        for group in GROUPS:
            if rows := [x for x in everything if (x.card, x.group) == (card, group)]:
                pairs, shares = in_order(rows), (f"{x:.1%}" for x in errors(rows))
                table += [[card, group, str(len(rows)), *shares, f"{sum(pairs)} of {len(pairs)}"]]
    header = ["Card", "Kernels", "Launches", "Median error", "Nine in ten within", "Pairs in order"]
    return markdown(header, table)


def worst() -> list[Compared]:
    """The two largest misses of each group."""
    rows = sorted(load(), key=lambda row: -abs(np.log1p(row.error)))
    return [x for group in GROUPS for x in [row for row in rows if row.group == group][:2]]


def misses_markdown(*_: Any) -> str:
    table = []
    for number, x in enumerate(worst(), 1):
        launch = [f"{number}. {x.label}", "×".join(map(str, x.shape)), x.card]
        table.append([*launch, f"{x.measured:,.0f}", f"{x.error:+.0%}", x.limit])
    return markdown(["Kernel", "Shape", "Card", "Measured, µs", "Error", "Estimated limit"], table)

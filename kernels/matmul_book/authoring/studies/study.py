"""What a study is, and the commonest kind."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from matmul_book.benchmark import timeline
from matmul_book.benchmark.cases import Bare, Case, Shape
from matmul_book.benchmark.results import CUBLAS, Rows
from matmul_book.benchmark.timing import BURST, Regime, compare, make_inputs, medians
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import BFLOAT16


@dataclass(frozen=True)
class Study:
    """`measure` is given the list that `runs` makes, so the fingerprint covers what it times."""

    runs: Callable[[], Sequence[Any]]
    measure: Callable[[Any], Rows]


def study(runs: Callable[[], Sequence[Any]]) -> Callable[[Callable[[Any], Rows]], Study]:
    return lambda measure: Study(runs, measure)


def sweep(cases: Sequence[Case], method: Mapping[str, Regime] = BURST) -> Rows:
    """A row for each case. Neighbours of one shape take turns with one another."""
    groups = groupby(cases, lambda case: (case.shape, case.b_order, case.dtype))
    return [
        row for problem, some in groups for row in bursts(list(some), make_inputs(*problem), method)
    ]


def bursts(cases: Sequence[Case], inputs: list[Any], method: Mapping[str, Regime] = BURST) -> Rows:
    """Each case's median, beside cuBLAS's from the same turns."""
    speeds = medians(compare({str(i): x.version for i, x in enumerate(cases)}, inputs, method))
    return [
        {**x.labels, "shape": list(x.shape), "tflops": speeds[str(i)], "cublas": speeds[CUBLAS]}
        for i, x in enumerate(cases)
    ]


def timeline_study(versions: Sequence[str], shape: Shape, tiles: int = 1) -> Study:
    """Clock readings from inside each version, over one multiprocessor's first `tiles`."""
    (m, n, k), empty = shape, partial(np.empty, dtype=BFLOAT16)

    def runs() -> list[Bare]:
        arrays = empty((m, k)), empty((k, n)), empty((m, n))
        return [Bare(configure(name).launch(*arrays)) for name in versions]

    def measure(_: Any) -> Rows:
        return [row for name in versions for row in timeline.measure(name, shape, tiles=tiles)]

    return Study(runs, measure)

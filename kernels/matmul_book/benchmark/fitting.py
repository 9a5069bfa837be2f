"""Fits the cost model's rates to timings."""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, astuple
from functools import partial
from itertools import groupby, pairwise, product
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.results import FOLDER, SUITE_SHAPES, Results, Rows, Shape
from matmul_book.benchmark.studies.choices import UNSEEN, ranked
from matmul_book.benchmark.studies.study import sweep
from matmul_book.benchmark.timing import Regime
from matmul_book.general.cost import RATES, Rates, nanoseconds, predict
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Form, Partition, Work, config_of, partition_of
from matmul_book.layouts.arithmetic import round_up

TIMINGS = FOLDER / "cost_model.json"
METHOD = {"burst": Regime(0.001, 0.005, 3)}
_PULL = 0.25  # with less, the errors barely shrink and the picks among these timings get slower
_ROUNDS = 20
_BEST, _OTHERS = 6, 4  # choices timed on each problem
_FAIR = 1.5  # times the best prediction
_LAYERS = 14  # for each range of M
_LENGTHS = list(pairwise([1, 16, 64, 128, 256, 400, 700, 1200, 2048]))


def problems() -> list[tuple[Shape, str]]:
    """The suite, seeded shapes (square, ragged, short in K, skinny and deep) and layers."""
    rng = random.Random(0)

    def side(least: int, most: int, unit: int) -> int:
        return round_up(round(least * (most / least) ** rng.random()), unit)

    shapes: list[Shape] = []
    for _ in range(6):
        shapes += [
            (side(768, 4096, 128),) * 3,
            (side(1000, 6000, 8), side(1000, 6000, 8), side(1000, 4000, 8)),
            (side(2048, 8192, 256), side(4096, 16384, 128), side(256, 1024, 64)),
            (side(4, 64, 4), side(4096, 16384, 256), side(4096, 8192, 256)),
            (side(64, 512, 8), side(4096, 16384, 256), side(2048, 8192, 256)),
            (side(128, 768, 64), side(128, 1024, 64), side(8192, 32768, 1024)),
        ]
    seeded = [(shape, "CF"[(i + i // 6) % 2]) for i, shape in enumerate(shapes)]
    for i, (shortest, longest) in enumerate(_LENGTHS * _LAYERS):
        n, k = (side(1536, 8192, 256), side(1024, 28672, 256))[:: rng.choice([1, -1])]
        seeded += [((side(shortest, longest, 1), n, k), "FFFFFFC"[i % 7])]
    return [*product(SUITE_SHAPES, "CF"), *(x for x in seeded if x[0] not in UNSEEN)]


def to_time(work: Work) -> list[Choice]:
    """The present model's best choices, and its best with other kernels and other clusters."""
    best = ranked(work)
    fair = [x for x in best if predict(work, x) < _FAIR * predict(work, best[0])]
    timed = best[:_BEST]
    for kind in partial(config_of, work), attrgetter("shares"):
        of_each = {kind(x): x for x in reversed(fair)}.values()
        timed += [x for x in fair if x in of_each and x not in timed][:_OTHERS]
    return timed


def time_problem(shape: Shape, b_order: str) -> Rows:
    usual, cases = asdict(Choice()), []
    for choice in to_time(Work.dense(shape, b_order)):
        settings = {name: x for name, x in asdict(choice).items() if x != usual[name]}
        cases.append(Case(choice, shape, b_order, labels={"b_order": b_order, "choice": settings}))
    return sweep(cases, METHOD)


def timings_in(found: Results) -> list[tuple[Work, Choice, float]]:
    return [
        (
            Work.dense(x["shape"], x["b_order"]),
            Choice(**x["choice"]),
            2e-12 * math.prod(x["shape"]) / x["tflops"],
        )
        for x in found.study("timings")
    ]


def rates_of(found: Results) -> Rates:
    """The fit to a file's timings. It starts from the rates that picked what to time."""
    return fit_rates(timings_in(found), _ROUNDS, _PULL, Rates(**found.study("start")[0]))


def fit_rates(
    timings: Sequence[tuple[Work, Choice, float]],
    rounds: int = 40,
    pull: float = 0.01,
    start: Rates = RATES,
) -> Rates:
    """The rates that best explain these seconds, by least squares on logarithms.

    Only the ranking within a problem decides anything. So an error that all its choices share
    counts for less, and so does an error in a slow choice. Include some poor choices all the same:
    good ones seldom wait for DRAM, and leave `cold` and `reuse` loose. `pull` draws each rate
    towards `start`: with timings of mostly good choices, about 0.25 keeps them sensible.
    """
    measured = np.log([seconds for *_, seconds in timings])
    problem = np.array([hash(work) for work, *_ in timings])
    same = problem[:, None] == problem
    weights = np.exp(3 * (np.where(same, measured, np.inf).min(1) - measured))
    first = logs = np.log(astuple(start))

    columns = [
        _as_columns(work, [x[1] for x in some]) for work, some in groupby(timings, itemgetter(0))
    ]

    def errors(logs: Any) -> Any:
        rates = Rates(*np.exp(logs))
        raw = np.log(np.concatenate([nanoseconds(*x, rates) for x in columns]) / 1e9) - measured
        shared = same @ (weights * raw) / (same @ weights)
        return np.concatenate([weights * (raw - 0.7 * shared), pull * (logs - first)])

    for _ in range(rounds):
        now = errors(logs)
        slopes = np.array([errors(logs + nudge) - now for nudge in 1e-4 * np.eye(len(logs))]) / 1e-4
        trust = (1 + (now / 0.02) ** 2) ** -0.25  # so that an outlier does not pull too hard
        logs = logs - np.clip(np.linalg.lstsq((slopes * trust).T, now * trust)[0], -0.5, 0.5) / 2
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def _as_columns(work: Work, choices: list[Choice]) -> tuple[Work, Form, Partition]:
    forms, cuts = (np.array([of(work, x) for x in choices]).T for of in (Form.of, partition_of))
    return work, Form(*forms), Partition(*cuts)

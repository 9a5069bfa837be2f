"""`fit`: the cost model's rates, from the timings in the book's results."""

import math
import random
from collections.abc import Callable
from dataclasses import asdict, astuple, replace
from functools import partial
from itertools import groupby, pairwise, product
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from matmul_book.authoring import workers
from matmul_book.authoring.studies.choices import UNSEEN, ranked
from matmul_book.authoring.studies.study import sweep
from matmul_book.benchmark import bench
from matmul_book.benchmark.cases import Case, stored_choice
from matmul_book.benchmark.files import find_checkout
from matmul_book.benchmark.fingerprint import fingerprint
from matmul_book.benchmark.results import (
    FOLDER,
    SUITE_SHAPES,
    Results,
    Shape,
    file_for,
    name_shape,
    of_each_card,
)
from matmul_book.benchmark.timing import Regime
from matmul_book.dispatch import backends
from matmul_book.general.cost import RATES, Rates, nanoseconds, predict
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Partition, TileConfig, Work, config_of, partition_of
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.hardware import HOPPER

Timing = tuple[Work, Choice, float]  # in seconds

TIMINGS = FOLDER / "cost_model.json"
METHOD = {"burst": Regime(0.001, 0.005, 2)}
_PULL = 0.25  # with less, the errors barely shrink and the picks among these timings get slower
_ROUNDS = 20
_WEIGHT_EXPONENT = 3  # a choice that takes twice the best time counts for 2**-3
_SHARED = 0.85  # how much is forgiven of an error that all a problem's choices share
_LOSS = 10  # what the picks lose against the best choices counts this many times
_PICK_TEMPERATURE = 0.008  # a choice predicted this much slower than the pick counts for 1/e of it
_BEST, _OTHERS = 6, 4  # choices timed on each problem
_LARGE = 2**36  # multiply-adds: half as many are timed on a larger one
_FAIR = 1.5  # times the best prediction
_LAYERS = 14  # for each range of M
_LENGTHS = list(pairwise([1, 16, 64, 128, 256, 400, 700, 1200, 2048]))


def fit(measure: bool = False) -> None:
    """Print the rates. With `measure`, first time the problems on this card."""
    root = find_checkout()
    if measure:
        _measure(root)
    found = recorded(root)
    counts = (f"{len(x.study('timings'))} timings on the {x.card}" for x in found)
    print(f"Fitted to {' and '.join(counts)}:")
    for name, rate in asdict(rates_of(*found)).items():
        present = getattr(RATES, name)
        note = f"  # general/cost.py has {present:g}" if rate != present else ""
        print(f"    {name}: float = {rate:g}{note}")


def problems() -> list[tuple[Shape, str]]:
    """The suite, seeded shapes (square, ragged, short in K, skinny and deep) and layers."""
    rng = random.Random(0)

    def side(low: int, high: int, unit: int) -> int:
        return round_up(round(low * (high / low) ** rng.random()), unit)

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
    """The present model's best choices, and its best with other kernels, clusters and placings."""
    best = ranked(work)
    fair = [x for x in best if predict(work, x) < _FAIR * predict(work, best[0])]
    few = math.prod(work.shape) > _LARGE
    timed = best[: _BEST >> few]
    for kind in partial(config_of, work), attrgetter("shares", "by_gpc"):
        of_each = {kind(x): x for x in reversed(fair)}.values()
        timed += [x for x in fair if x in of_each and x not in timed][: _OTHERS >> few]
    return timed


def cases_of(shape: Shape, b_order: str) -> list[Case]:
    usual, cases = asdict(Choice()), []
    for choice in to_time(Work.dense(shape, b_order)):
        settings = {name: x for name, x in asdict(choice).items() if x != usual[name]}
        cases.append(Case(choice, shape, b_order, labels={"b_order": b_order, "choice": settings}))
    return cases


def _measure(root: Path) -> None:
    """Replace this card's timings by new ones."""
    backends.gpu_with(HOPPER)
    blank, cases, rows = bench.blank_results(), [cases_of(*x) for x in problems()], []
    path = file_for(root / TIMINGS, blank.card)
    workers.compile_ahead(fingerprint, cases)
    tasks = (workers.Task(name_shape(x[0].shape), partial(sweep, x, METHOD)) for x in cases)
    for task, value, failure in workers.one_by_one(tasks):
        if failure:
            raise RuntimeError(f"{task.name} failed, so nothing is saved: {failure}")
        print(task.name, flush=True)
        rows += value
    method = {name: asdict(regime) for name, regime in METHOD.items()}
    studies = {"start": [asdict(RATES)], "timings": rows}
    replace(blank, method=method, studies=studies).save(path, replace=True)


def timings_in(found: Results) -> list[Timing]:
    return [
        (
            Work.dense(x["shape"], x["b_order"]),
            stored_choice(x),
            2e-12 * math.prod(x["shape"]) / x["tflops"],
        )
        for x in found.study("timings")
    ]


def recorded(root: Path) -> list[Results]:
    """Each card's timings, oldest first."""
    return sorted(of_each_card(root / TIMINGS).values(), key=attrgetter("date"))


def rates_of(*found: Results) -> Rates:
    """The fit to these files' timings. It starts from the last file's `start` rates."""
    timed = [list(x) for one in found for _, x in groupby(timings_in(one), itemgetter(0))]
    return best_rates(timed, Rates(*found[-1].study("start")[0].values()))


def best_rates(
    timed: list[list[Timing]], start: Rates, rounds: int = _ROUNDS, pull: float = _PULL
) -> Rates:
    """The rates that best explain these seconds, by least squares on logarithms.

    Each list has the timings of one problem on one card, and only the ranking within it decides
    anything. So an error that all its choices share counts for less, and so does an error in a slow
    choice, unless it makes that one look quick. `pull` draws each rate towards `start`.
    """
    measured, sizes = np.log([x[2] for some in timed for x in some]), list(map(len, timed))
    columns = [_as_columns(some[0][0], [x[1] for x in some]) for some in timed]
    starts = np.cumsum([0, *sizes[:-1]])

    def by_problem(how: Any, values: Any) -> Any:
        return how.reduceat(values, starts, -1).repeat(sizes, -1)

    behind = measured - by_problem(np.minimum, measured)
    weights = np.exp(-_WEIGHT_EXPONENT * behind)
    first = np.log(astuple(start))

    def errors(trials: Any) -> Any:
        """A row for each row of `trials`, which are the rates' logarithms."""
        rates = Rates(*np.exp(trials.T[..., None]))
        predicted = np.log(np.hstack([nanoseconds(*x, rates) for x in columns]) / 1e9)
        odds = np.exp((by_problem(np.minimum, predicted) - predicted) / _PICK_TEMPERATURE)
        loss = np.add.reduceat(odds * behind, starts, -1) / np.add.reduceat(odds, starts, -1)
        raw = predicted - measured
        raw -= _SHARED * by_problem(np.add, weights * raw) / by_problem(np.add, weights)
        tempting = np.minimum(1, weights * np.exp(-_WEIGHT_EXPONENT * raw))
        misses = np.maximum(weights, tempting) * raw
        return np.hstack([misses, _LOSS * loss, pull * (trials - first)])

    return Rates(*least_squares(errors, first, rounds, nudge=1e-4, outlier=0.02, stride=0.5))


def least_squares(
    errors: Callable[[Any], Any],
    logs: Any,
    rounds: int,
    nudge: float,
    outlier: float,
    stride: float,
) -> list[float]:
    """Positive numbers that make `errors` small, by Gauss-Newton steps from their logarithms.

    `errors` gives a row for each row of logarithms. An error past `outlier` pulls less hard.
    """
    for _ in range(rounds):
        now, *nudged = errors(logs + nudge * np.eye(len(logs) + 1, len(logs), -1))
        slopes = (np.array(nudged) - now) / nudge
        trust = (1 + (now / outlier) ** 2) ** -0.25
        step = np.linalg.lstsq((slopes * trust).T, now * trust)[0]
        logs = logs - np.clip(step, -0.5, 0.5) * stride
    return [float(f"{x:.3g}") for x in np.exp(logs)]


def _as_columns(work: Work, choices: list[Choice]) -> tuple[Work, TileConfig, Partition]:
    tiles, partitions = (
        np.array([of(work, x) for x in choices]).T for of in (TileConfig.of, partition_of)
    )
    return work, TileConfig(*tiles), Partition(*partitions)

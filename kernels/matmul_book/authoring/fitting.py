"""`fit`: the cost model's rates, from the timings in the book's results."""

from collections.abc import Callable
from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from matmul_book.authoring import choice_timings
from matmul_book.authoring.choice_timings import Timing, shares_of_cublas, timings_in
from matmul_book.benchmark.files import find_checkout
from matmul_book.benchmark.results import SUITE_SHAPES, Results
from matmul_book.general.cost import RATES, Rates, nanoseconds
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Partition, TileConfig, Work, partition_of

_PULL = 0.25  # with less, the errors barely shrink and the picks among these timings get slower
_ROUNDS = 20
_WEIGHT_EXPONENT = 3  # a choice that takes twice the best time counts for 2**-3
_SHARED = 0.85  # how much is forgiven of an error that all a problem's choices share
_LOSS = 60  # what a pick loses against the best choice counts this many times, if that ties cuBLAS
_STAKES_EXPONENT = 4  # and if that takes half of cuBLAS's time, for 2**-4 of it
_SUITE_REPEATS = 30  # its problems are few and large, and each hundredth shows
_PICK_TEMPERATURE = 0.008  # a choice predicted this much slower than the pick counts for 1/e of it


def fit(measure: bool = False) -> None:
    """Print the rates. With `measure`, first time the problems on this card."""
    root = find_checkout()
    if measure:
        choice_timings.measure(root)
    found = choice_timings.recorded(root)
    counts = (f"{len(x.study('timings'))} timings on the {x.card}" for x in found)
    print(f"Fitted to {' and '.join(counts)}:")
    for name, rate in asdict(rates_of(*found)).items():
        present = getattr(RATES, name)
        note = f"  # general/cost.py has {present:g}" if rate != present else ""
        print(f"    {name}: float = {rate:g}{note}")


def rates_of(*found: Results) -> Rates:
    """The fit to these files' timings. It starts from the last file's `start` rates."""
    timed, stakes = [], []
    for one in found:
        for some, share in zip(timings_in(one), shares_of_cublas(one), strict=True):
            repeats = _SUITE_REPEATS if some[0][0].shape in SUITE_SHAPES else 1
            timed += [some] * repeats
            stakes += [share**-_STAKES_EXPONENT] * repeats
    return best_rates(timed, Rates(**found[-1].study("start")[0]), stakes=np.array(stakes))


def best_rates(
    timed: list[list[Timing]],
    start: Rates,
    rounds: int = _ROUNDS,
    pull: float = _PULL,
    stakes: Any = 1,
) -> Rates:
    """The rates that best explain these seconds, by least squares on logarithms.

    Each list has the timings of one problem on one card, and only the ranking within it decides
    anything. So an error that all its choices share counts for less, and so does an error in a slow
    choice, unless it makes that one look quick. `pull` draws each rate towards `start`.
    `stakes` says, for each problem, how much a bad pick matters.
    """
    measured, sizes = np.log([x[2] for some in timed for x in some]), list(map(len, timed))
    columns = {id(some): _as_columns(some[0][0], [x[1] for x in some]) for some in timed}
    starts = np.cumsum([0, *sizes[:-1]])

    def by_problem(how: Any, values: Any) -> Any:
        return how.reduceat(values, starts, -1).repeat(sizes, -1)

    behind = measured - by_problem(np.minimum, measured)
    weights = np.exp(-_WEIGHT_EXPONENT * behind)
    first = np.log(astuple(start))

    def errors(trials: Any) -> Any:
        """A row for each row of `trials`, which are the rates' logarithms."""
        rates = Rates(*np.exp(trials.T[..., None]))
        each = {key: nanoseconds(*x, rates) for key, x in columns.items()}  # once, if repeated
        predicted = np.log(np.hstack([each[id(some)] for some in timed]) / 1e9)
        odds = np.exp((by_problem(np.minimum, predicted) - predicted) / _PICK_TEMPERATURE)
        loss = np.add.reduceat(odds * behind, starts, -1) / np.add.reduceat(odds, starts, -1)
        raw = predicted - measured
        raw -= _SHARED * by_problem(np.add, weights * raw) / by_problem(np.add, weights)
        tempting = np.minimum(1, weights * np.exp(-_WEIGHT_EXPONENT * raw))
        misses = np.maximum(weights, tempting) * raw
        return np.hstack([misses, _LOSS * stakes * loss, pull * (trials - first)])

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

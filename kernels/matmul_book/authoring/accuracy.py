"""`accuracy`: fits the estimate to some timed launches, and judges it on the others."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from matmul_book.authoring import workers
from matmul_book.authoring.fitting import least_squares
from matmul_book.authoring.studies.launches import lessons
from matmul_book.authoring.studies.trials import trial_of
from matmul_book.benchmark import accuracy
from matmul_book.benchmark.accuracy import Compared
from matmul_book.benchmark.files import find_checkout, write_json
from matmul_book.benchmark.results import Rows, of_card
from matmul_book.dispatch.launches import checked
from matmul_book.running import estimate
from matmul_book.simulator.timing.cards import CARDS, Fitted
from matmul_book.simulator.timing.dry_run import DryRun, dry_run
from matmul_book.simulator.timing.estimate import timing
from matmul_book.simulator.timing.traffic import traffic

_ROUNDS = 3
_PULL = 0.1  # of each constant towards its present value
_GAINS = 4  # how much the error of a gain from one of the book's ideas counts
_COUNTERS = 0.5  # and that of DRAM's traffic
_COARSE = 0.45  # how much the error of a kernel with no wgmma counts


def held_out() -> Rows:
    """Each has its `card`, its `microseconds`, and what `trial_of` takes."""
    return [x | {"card": card} for card in CARDS for x in of_card(card).study("held_out_launches")]


def compare(row: Mapping[str, Any]) -> Compared:
    """The estimate is given the launch and nothing else, as a reader's is."""
    found = estimate(trial_of(row).launch, row["card"])
    facts = (row[key] for key in ("card", "kernel", "settings", "shape", "microseconds"))
    return Compared._make([*facts, float(f"{found.microseconds:.4g}"), found.limit])


def _dry_run(row: Mapping[str, Any]) -> DryRun:
    return dry_run(checked(trial_of(row).launch)[0])


def _predicted(trials: Any, run: DryRun) -> list[tuple[float, float]]:
    """Microseconds, and bytes from DRAM, for each row of the fitted constants' logarithms."""
    found = []
    for values in np.exp(trials).tolist():
        rates = replace(CARDS["H200"], **dict(zip(asdict(Fitted()), values, strict=True)))
        parts = timing(run, moved := traffic(run, rates), rates)
        found.append((parts.launch + parts.both, moved.read))
    return found


def _print_fit() -> None:
    """To the launches' times, to the gains between the book's versions, and to DRAM's counters."""
    rows, present = of_card("H200").study("fitted_launches"), asdict(Fitted())
    cubes = [x for x in lessons() if x["shape"] == [4096] * 3]
    taught = [{key: x[key] for key in ("kernel", "settings", "shape")} in cubes for x in rows]
    counted = [x for x in of_card("H200").study("groups") if x["dram_bytes"] > 1e9]
    orders = [x | {"kernel": "v3", "settings": {"group": x["group"]}} for x in counted]
    measured, first = np.log([x["microseconds"] for x in rows]), np.log([*present.values()])
    with workers.pool() as pool:
        runs = list(pool.map(_dry_run, rows + orders))
        weights = np.array([1 if run.has_wgmma else _COARSE for run in runs[: len(rows)]])

        def errors(trials: Any) -> Any:
            times, reads = np.log([*pool.map(partial(_predicted, trials), runs)]).T
            late = times[:, : len(rows)] - measured
            more = reads[:, len(rows) :] - np.log([x["dram_bytes"] for x in counted])
            gains = _GAINS * np.diff(late[:, taught])
            return np.hstack([weights * late, gains, _COUNTERS * more, _PULL * (trials - first)])

        found = least_squares(errors, first, _ROUNDS, nudge=0.06, outlier=0.08, stride=0.8)
    for name, value in zip(present, found, strict=True):
        print(f"    {name}: float = {value:g}")


def refresh(fit: bool = False) -> None:
    """With `fit`, print better constants instead, which takes some minutes."""
    if fit:
        return _print_fit()
    with workers.pool() as pool:
        write_json(find_checkout() / accuracy.FILE, list(pool.map(compare, held_out())))
    print(accuracy.accuracy_markdown(), accuracy.misses_markdown(), sep="\n\n")

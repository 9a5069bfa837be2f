"""`accuracy`: fits the estimate to some timed launches, and judges it on the others."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from matmul_book.authoring import workers
from matmul_book.authoring.fitting import least_squares
from matmul_book.authoring.studies.bursts import RESTED, UNRESTED
from matmul_book.authoring.studies.launches import lessons, more_to_fit, time_rows
from matmul_book.authoring.studies.trials import trial_of
from matmul_book.benchmark import accuracy, bench
from matmul_book.benchmark.accuracy import Compared
from matmul_book.benchmark.files import find_checkout, write_json
from matmul_book.benchmark.results import FOLDER, Rows, file_for, of_card, of_each_card
from matmul_book.dispatch import backends
from matmul_book.dispatch.launches import checked
from matmul_book.errors import Unavailable
from matmul_book.layouts.hardware import HOPPER
from matmul_book.running import estimate
from matmul_book.simulator.timing.cards import CARDS, Fitted, Rates, of_each
from matmul_book.simulator.timing.dry_run import dry_run
from matmul_book.simulator.timing.estimate import timing
from matmul_book.simulator.timing.traffic import demand_of, traffic

LAUNCHES = FOLDER / "launches.json"  # only the fit needs these, so the package has no copy
_COMPARED_ON = [4096, 4096, 4096], [33, 4096, 64], [33, 4096, 128]  # the book's ideas
_ROUNDS = 2
_PULL = 0.3  # of each constant towards its present value
# How much an error counts, beside that of the time of a kernel with TMA.
_COARSE = 0.45  # of one with none
_LESSON = 2  # of one of the book's own launches
_GAINS = 8  # of a gain from one of the book's ideas
_COUNTERS = 3  # of DRAM's traffic
_CLOCK = 0.5  # of the clock's rate


def _name_of(card: str) -> str:
    if not (names := [name for name in CARDS if name in card]):
        raise Unavailable(f"the estimate is for an {' or '.join(CARDS)}, and this is an {card}")
    return names[0]


def fitted(root: Path) -> Rows:
    """The launches that the constants are fitted to. They are as those of `held_out`."""
    rows = [x | {"card": "H200"} for x in of_card("H200").study("fitted_launches")]
    for card, found in of_each_card(root / LAUNCHES).items():
        rows += [x | {"card": _name_of(card)} for x in found.study("launches")]
    return rows


def held_out() -> Rows:
    """Each has its `card`, its `microseconds`, and what `trial_of` takes."""
    return [x | {"card": card} for card in CARDS for x in of_card(card).study("held_out_launches")]


def compare(row: Mapping[str, Any]) -> Compared:
    """The estimate is given the launch and nothing else, as a reader's is."""
    found = estimate(trial_of(row).launch, row["card"])
    facts = (row[key] for key in ("card", "kernel", "settings", "shape", "microseconds"))
    return Compared._make([*facts, float(f"{found.microseconds:.4g}"), found.limit])


def _predicted(trials: Any, row: Mapping[str, Any]) -> list[tuple[float, float, float]]:
    """Microseconds, bytes from DRAM and GHz, for each row of the fitted constants' logarithms."""
    found, demand = [], demand_of(run := dry_run(checked(trial_of(row).launch)[0]))
    for values in np.exp(trials).tolist():
        rates = of_each(Rates(**dict(zip(asdict(Fitted()), values, strict=True))))[row["card"]]
        parts = timing(run, moved := traffic(run, demand, rates), rates)
        found.append((parts.launch + parts.both, moved.read, parts.ghz))
    return found


def best_constants(rows: Rows, rounds: int = _ROUNDS) -> dict[str, float]:
    """For the launches' times and clocks, the gains between the book's versions, and counters."""
    present, own = asdict(Fitted()), lessons()
    taught = np.array([{key: x[key] for key in own[0]} in own for x in rows])
    series = [taught & [x["shape"] == shape for x in rows] for shape in _COMPARED_ON]
    fine = np.array([accuracy.group_of(x["kernel"]) != accuracy.COARSE for x in rows])
    weights = np.where(taught, _LESSON, np.where(fine, 1, _COARSE))
    clocked = np.flatnonzero(fine & ["ghz" in x for x in rows])
    counted = [x for x in of_card("H200").study("groups") if x["dram_bytes"] > 1e9]
    v3 = {"card": "H200", "kernel": "v3"}
    every = rows + [x | v3 | {"settings": {"group": x["group"]}} for x in counted]
    first = np.log([*present.values()])
    with workers.pool() as pool:

        def errors(trials: Any) -> Any:
            times, reads, ghz = np.log([*pool.map(partial(_predicted, trials), every)]).T
            late = times[:, : len(rows)] - np.log([x["microseconds"] for x in rows])
            more = reads[:, len(rows) :] - np.log([x["dram_bytes"] for x in counted])
            faster = ghz[:, clocked] - np.log([rows[i]["ghz"] for i in clocked])
            gains = [_GAINS * np.diff(late[:, x]) for x in series]
            moved = _PULL * (trials - first)
            return np.hstack([weights * late, *gains, _COUNTERS * more, _CLOCK * faster, moved])

        found = least_squares(errors, first, rounds, nudge=0.1, outlier=0.12, stride=0.8)
    return dict(zip(present, found, strict=True))


def _measure(root: Path) -> None:
    """Replace this card's launches by new ones."""
    backends.gpu_with(HOPPER)
    blank, method = bench.blank_results(), {"rested": asdict(RESTED), "unrested": asdict(UNRESTED)}
    studies = {"launches": time_rows(more_to_fit(_name_of(blank.card)))}
    path = file_for(root / LAUNCHES, blank.card)
    replace(blank, method=method, studies=studies).save(path, replace=True)


def refresh(fit: bool = False, measure: bool = False) -> None:
    """With `measure`, time launches to fit to instead. With `fit`, print constants for them."""
    root = find_checkout()
    if measure:
        _measure(root)
    if fit:
        for name, value in best_constants(fitted(root)).items():
            print(f"    {name}: float = {value:g}")
    if not (fit or measure):
        with workers.pool() as pool:
            write_json(root / accuracy.FILE, list(pool.map(compare, held_out())))
        print(accuracy.accuracy_markdown(), accuracy.misses_markdown(), sep="\n\n")

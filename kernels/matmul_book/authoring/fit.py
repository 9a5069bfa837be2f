"""`fit`: the cost model's rates, from the timings in the book's results."""

from dataclasses import asdict, replace
from functools import partial

from matmul_book.authoring import fitting, workers
from matmul_book.authoring.workers import Task
from matmul_book.benchmark import bench
from matmul_book.benchmark.files import find_checkout
from matmul_book.benchmark.results import file_for, name_shape
from matmul_book.dispatch import backends
from matmul_book.general.cost import RATES
from matmul_book.layouts.hardware import HOPPER


def fit(measure: bool = False) -> None:
    """Print the rates. With `measure`, first replace this card's timings by new ones."""
    root = find_checkout()
    if measure:
        backends.gpu_with(HOPPER)
        tasks = [
            Task(name_shape(x[0]), partial(fitting.time_problem, *x)) for x in fitting.problems()
        ]
        workers.rehearse(tasks)
        rows = []
        for outcome in workers.one_by_one(tasks):
            if outcome.failure:
                raise RuntimeError(
                    f"{outcome.task.name} failed, so nothing is saved: {outcome.failure}"
                )
            print(outcome.task.name, flush=True)
            rows += outcome.value
        studies = {"start": [asdict(RATES)], "timings": rows}
        method = {name: asdict(regime) for name, regime in fitting.METHOD.items()}
        new = replace(bench.blank_results(), method=method, studies=studies)
        new.save(file_for(root / fitting.TIMINGS, new.card), replace=True)
    found = fitting.recorded(root)
    counts = (f"{len(x.study('timings'))} timings on the {x.card}" for x in found)
    print(f"Fitted to {' and '.join(counts)}:")
    for name, rate in asdict(fitting.rates_of(*found)).items():
        present = getattr(RATES, name)
        print(
            f"    {name}: float = {rate:g}"
            + f"  # general/cost.py has {present:g}" * (rate != present)
        )

"""The timings that the cost model is fitted to: many choices, on each of many problems."""

import math
import random
from dataclasses import asdict, replace
from functools import partial
from itertools import groupby, pairwise, product
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from matmul_book.authoring import workers
from matmul_book.authoring.studies.choices import UNSEEN, ranked
from matmul_book.benchmark import bench, cublas, random_sweep
from matmul_book.benchmark.cases import stored_choice
from matmul_book.benchmark.fingerprint import fingerprint
from matmul_book.benchmark.random_sweep import Product, between
from matmul_book.benchmark.results import (
    FOLDER,
    SUITE_SHAPES,
    Results,
    Rows,
    Shape,
    file_for,
    of_each_card,
)
from matmul_book.benchmark.timing import Regime, import_torch
from matmul_book.dispatch import backends
from matmul_book.general.cost import RATES, predict
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work, config_of
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, HOPPER

Timing = tuple[Work, Choice, float]  # in seconds

TIMINGS = FOLDER / "cost_model.json"
# A brief problem is over before the card warms up, so it needs no rest.
METHOD = {"burst": Regime(0.001, 0.005, 2), "brief": Regime(0.0003, 0, 3)}
_BEST, _OTHERS = 8, 5  # choices timed on each problem
_LARGE = 2**36  # multiply-adds: half as many are timed on a larger one
_FAIR = 1.5  # times the best prediction
_LAYERS = 14  # for each range of M
_LENGTHS = list(pairwise([1, 16, 64, 128, 256, 400, 700, 1200, 2048]))
# Brief problems: how many of each sort, and the ranges of M, N, K and the batch.
_BRIEF = [
    (60, (700, 12000), (700, 12000), (16, 700), (1, 1)),
    (110, (2, 600), (200, 16384), (32, 1024), (1, 1)),
    (70, (600, 16384), (16, 600), (32, 2048), (1, 1)),
    (50, (100, 4000), (100, 4000), (64, 4096), (1, 1)),
    (40, (2, 256), (1000, 16384), (1000, 8192), (1, 1)),
    (30, (16, 600), (32, 600), (1000, 32768), (1, 1)),
    (40, (32, 600), (64, 800), (32, 1024), (2, 1000)),
    (130, (200, 3000), (200, 3000), (1000, 16384), (1, 1)),
    (50, (48, 600), (2000, 16384), (1000, 16384), (1, 1)),
    (40, (2000, 16384), (16, 600), (300, 8192), (1, 1)),
]
_BRIEF_KINDS = 6 * ["bfloat16"] + ["int8", "float8_e4m3fn", cublas.TF32]
_MOST_BRIEF_WORK, _MOST_BRIEF_ELEMENTS = 2e10, 7e7


def problems() -> list[tuple[Product, Regime]]:
    """Each, and how it is timed."""
    sorts = {"burst": long_problems(), "brief": brief_problems()}
    return [(call, METHOD[name]) for name, calls in sorts.items() for call in calls]


def long_problems() -> list[Product]:
    """The suite, seeded shapes (square, ragged, short in K, skinny and deep) and layers."""
    rng = random.Random(0)

    def side(low: int, high: int, unit: int) -> int:
        return round_up(between(rng, low, high), unit)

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
    every = *product(SUITE_SHAPES, "CF"), *(x for x in seeded if x[0] not in UNSEEN)
    return [Product.of("bfloat16", shape, "C" + order, 1, "") for shape, order in every]


def brief_problems() -> list[Product]:
    """Those in which starting, fusing and storing take much of the time."""
    rng = random.Random(0)
    drawn = [_brief(rng, ranges) for count, *ranges in _BRIEF for _ in range(count)]
    # Some again with c, and others with A column-major.
    relu, gelu = ([x.case for x in drawn if x.epilogue == name] for name in ("relu", "gelu_tanh"))
    again = [(x.shape, "C" + x.b_order, 1, "c") for x in relu[::2]]
    again += [((round_up(x.shape[0], 8), *x.shape[1:]), "F" + x.b_order, 1, "") for x in gelu[::2]]
    return drawn + [Product.of("bfloat16", *x) for x in again]


def _brief(rng: random.Random, ranges: list[Any]) -> Product:
    kind, (m, n, k, count) = rng.choice(_BRIEF_KINDS), (between(rng, *x) for x in ranges)
    is_byte = np.dtype(cublas.FORMATS[kind].given).itemsize == 1
    n, k = (round_up(x, rng.choice((8, 8, 64)) << is_byte) for x in (n, k))
    too_large = count * max(m * k, k * n, m * n) > _MOST_BRIEF_ELEMENTS
    if too_large or count * m * n * k > _MOST_BRIEF_WORK or (is_byte and (count > 1 or m < 17)):
        return _brief(rng, ranges)
    fuses = kind == "bfloat16" and count == 1
    epilogue = rng.choice(("", "relu", "gelu_tanh")) if fuses else ""
    return Product.of(kind, (m, n, k), "CF" if is_byte else "C" + rng.choice("CF"), count, epilogue)


def _work(call: Product) -> Work:
    return Work.of(call.case.problem().merged(), H100_MULTIPROCESSORS)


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


def time_choices(call: Product, choices: list[Choice], regime: Regime) -> Rows:
    """A row for each choice. It leaves out the settings that are as usual."""
    x, usual, contest = call.case, asdict(Choice()), call.contest(import_torch(), choices)
    took = random_sweep.seconds_of(call, contest, {"burst": regime})
    speeds = {name: float(f"{2e-12 * _size(call) / each:.4g}") for name, each in took.items()}
    unusual = {"kind": call.kind != "bfloat16" and call.kind, "count": x.batch and x.batch[0]}
    unusual |= {"epilogue": call.epilogue, "a_order": x.a_order != "C" and x.a_order}
    labels = {"b_order": x.b_order, "shape": list(x.shape)} | {
        k: v for k, v in unusual.items() if v
    }
    settings = [{k: v for k, v in asdict(each).items() if v != usual[k]} for each in choices]
    return [
        labels | {"choice": each, "tflops": speeds[str(i)], "cublas": speeds["cuBLAS"]}
        for i, each in enumerate(settings)
    ]


def _size(call: Product) -> int:
    return math.prod((*call.case.batch, *call.case.shape))


def measure(root: Path) -> None:
    """Replace this card's timings by new ones."""
    backends.gpu_with(HOPPER)
    blank, cases, tasks, rows = bench.blank_results(), [], [], []
    for call, regime in problems():
        choices = to_time(_work(call))
        cases += [[replace(call.case, version=choice) for choice in choices]]
        tasks += [workers.Task(str(call), partial(time_choices, call, choices, regime))]
    workers.compile_ahead(fingerprint, cases)
    for task, value, failure in workers.one_by_one(tasks):
        if failure:
            raise RuntimeError(f"{task.name} failed, so nothing is saved: {failure}")
        print(task.name, flush=True)
        rows += value
    method = {name: asdict(regime) for name, regime in METHOD.items()}
    studies = {"start": [asdict(RATES)], "timings": rows}
    path = file_for(root / TIMINGS, blank.card)
    replace(blank, method=method, studies=studies).save(path, replace=True)


def problem_in(row: dict[str, Any]) -> Product:
    others = row.get("a_order", "C") + row["b_order"], row.get("count", 1), row.get("epilogue", "")
    return Product.of(row.get("kind", "bfloat16"), tuple(row["shape"]), *others)


def timings_in(found: Results) -> list[list[Timing]]:
    """A list for each problem."""
    timed = []
    for call, rows in groupby(found.study("timings"), problem_in):
        work, tera = _work(call), 2e-12 * _size(call)
        timed += [[(work, stored_choice(x), tera / x["tflops"]) for x in rows]]
    return timed


def shares_of_cublas(found: Results) -> list[float]:
    """For each problem, its best choice's speed over cuBLAS's."""
    problems = groupby(found.study("timings"), problem_in)
    return [max(x["tflops"] / x["cublas"] for x in rows) for _, rows in problems]


def recorded(root: Path) -> list[Results]:
    """Each card's timings, oldest first."""
    return sorted(of_each_card(root / TIMINGS).values(), key=attrgetter("date"))

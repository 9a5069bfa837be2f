"""The experiments behind "Choosing a kernel": the tuned kernel's settings, and the cost model."""

import random
from collections.abc import Sequence
from dataclasses import asdict, astuple, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from matmul_book.benchmark import counters
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import CUBLAS, SUITE_SHAPES, Rows, Shape
from matmul_book.benchmark.timing import Regime, compare, make_inputs, medians, rehearsing
from matmul_book.errors import Unavailable
from matmul_book.general.choosing import candidates, choose, with_hints
from matmul_book.general.cost import RATES, Rates, predict
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work
from matmul_book.gpu.probe import find_gpu

_QUICK = {"burst": Regime(0.001, 0.012, 5)}

# Of the suite's kinds, but neither in the suite nor among the shapes that the rates were fitted to.
UNSEEN: tuple[Shape, ...] = (
    (1152, 1152, 1152),
    (3584, 3584, 3584),
    (5600, 2600, 1400),
    (6144, 12288, 384),
    (12, 11264, 7168),
    (104, 12800, 4608),
    (384, 768, 24576),
    (2304, 5120, 8192),
)

_SMALL, _SHORT, _DEEP = (1024, 1024, 1024), (8192, 8192, 512), (512, 512, 32768)
_SKINNY, _STREAMING = (16, 8192, 8192), Choice(64, 64, promotion=128)
_LEADS: tuple[tuple[str, Shape, Choice, dict[str, Any]], ...] = (
    ("128×64 tiles", _SMALL, Choice(), {"tile_n": 64}),
    ("tiles 112 wide", (128, 14336, 4096), Choice(), {"tile_n": 112}),
    ("tiles 144 wide", (1536, 1536, 1536), Choice(128, 192), {"tile_n": 144}),
    ("tiles 192 wide", (3072, 3072, 3072), Choice(), {"tile_n": 192}),
    ("K in 8 pieces", _DEEP, Choice(128, 128), {"splits": 8}),
    ("swapped operands", _SKINNY, Choice(64, 64), {"swap": True, "tile_n": 16}),
    ("no zeros at the edge", (96, 10240, 5120), Choice(128, 80, shift=False), {"shift": True}),
    ("prefetch all along", _SKINNY, Choice(64, 64), {"ahead": True}),
    ("tiles in turns", _SHORT, Choice(128, 192), {"alternate": True}),
    ("late stores", (5000, 3000, 2000), Choice(256, 160, "b", late=False), {"late": True}),
    ("clusters", (8192, 8192, 8192), Choice(), {"shares": "b"}),
    (
        "short tiles that share B",
        (128, 8192, 8192),
        Choice(128, 64, promotion=128),
        {"tile_m": 64, "tile_n": 128, "shares": "b"},
    ),
    ("overlapping launches", _SMALL, Choice(128, 64, overlap=False), {"overlap": True}),
    ("early start, small", _SMALL, Choice(128, 64, early=False), {"early": True}),
    ("early start, skinny", _SKINNY, replace(_STREAMING, early=False), {"early": True}),
    ("tensor-map prefetch", _SMALL, Choice(128, 64, prefetch=False), {"prefetch": True}),
    ("L2 hint on stores", _SHORT, Choice(128, 192, alternate=True), {"evict_out": True}),
    ("L2 hint on loads", _DEEP, Choice(128, 128, "a", splits=8), {"evict_in": True}),
    ("128-byte fetches", _SKINNY, Choice(64, 16, swap=True), {"promotion": 128}),
    ("32-bit counters", _SMALL, Choice(128, 64, narrow=False), {"narrow": True}),
)

_TIME, _CYCLES = "gpu__time_duration.sum", "sm__cycles_elapsed.max"
_UNITS = {
    "tensor_cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "l2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
}


def leads() -> Rows:
    """Each idea alone, on a shape that it is meant for, with B column-major."""
    rows = []
    for lead, shape, before, change in _LEADS:
        pair = {"before": before, "after": replace(before, **change)}
        speeds = medians(compare(pair, make_inputs(shape, "F"), _QUICK))
        rows.append({"lead": lead, "shape": shape, "cublas": speeds.pop(CUBLAS)} | speeds)
    return rows


def false_gain() -> Rows:
    """The hint on a skinny product's loads, on only two sets of inputs and then on all of them."""
    pair = {"before": _STREAMING, "after": replace(_STREAMING, evict_in=True)}
    inputs, rows = make_inputs(_SKINNY, "F"), []
    for sets in 2, len(inputs):
        speeds = medians(compare(pair, inputs[:sets], _QUICK))
        rows.append({"sets": sets, "shape": _SKINNY, "cublas": speeds.pop(CUBLAS)} | speeds)
    return rows


def choices(shapes: Sequence[Shape] = UNSEEN) -> Rows:
    """For each shape: the model's pick, its runners-up, and a few others that it thinks fair."""
    rows, rng = [], random.Random(0)
    for i, shape in enumerate(shapes):
        order = "CF"[i % 2]
        work = Work.dense(shape, order, multiprocessors=find_gpu().multiprocessors)
        others = sorted(candidates(work), key=partial(predict, work))
        ranked = list(dict.fromkeys([choose(work), *map(partial(with_hints, work), others)]))
        fair = [x for x in ranked[4:] if predict(work, x) < 1.6 * predict(work, ranked[0])]
        tried = {repr(x): x for x in ranked[:4] + rng.sample(fair, min(5, len(fair)))}
        speeds = medians(compare(tried, make_inputs(shape, order), _QUICK))
        problem = {"shape": shape, "b_order": order, "cublas": speeds[CUBLAS]}
        rows += [
            problem | {"choice": asdict(x), "picked": x == choose(work), "tflops": speeds[name]}
            for name, x in tried.items()
        ]
    return rows


def profile() -> Rows:
    """How busy each unit is on the suite, as a share of its peak, and how fast the clock runs."""
    if rehearsing.get():
        return []
    pairs = list(product(SUITE_SHAPES, (TUNED, CUBLAS)))
    cases = [counters.Case(name, shape) for shape, name in pairs]
    try:
        found = counters.count(cases, [_TIME, _CYCLES, *_UNITS.values()])
    except Unavailable as error:
        print(f"The profile is left out: {error}")
        return []
    return [
        {"shape": shape, "contender": name} | _over_all(kernels)
        for (shape, name), kernels in zip(pairs, found, strict=True)
    ]


def _over_all(kernels: list[counters.Counts]) -> dict[str, float]:
    """Where a product takes two kernels, each counts for as long as it runs."""
    nanoseconds = sum(x[_TIME] for x in kernels)
    busy = {
        unit: round(sum(x[metric] * x[_TIME] for x in kernels) / nanoseconds / 100, 3)
        for unit, metric in _UNITS.items()
    }
    return busy | {"ghz": round(sum(x[_CYCLES] for x in kernels) / nanoseconds, 3)}


def fit_rates(
    timings: Sequence[tuple[Work, Choice, float]], rounds: int = 40, pull: float = 0.01
) -> Rates:
    """The rates that best explain these seconds, by least squares on logarithms.

    Only the ranking within a problem decides anything. So an error that all its choices share
    counts for less, and so does an error in a slow choice. Include some poor choices all the same:
    good ones seldom wait for DRAM, and leave `cold` and `reuse` loose. `pull` draws each rate
    towards its present value: with timings of mostly good choices, about 0.15 keeps them sensible.
    """
    measured = np.log([seconds for *_, seconds in timings])
    same = np.array([[x == y for y, *_ in timings] for x, *_ in timings])
    weights = np.exp(3 * (np.where(same, measured, np.inf).min(1) - measured))
    start = logs = np.log(astuple(RATES))

    def errors(logs: Any) -> Any:
        rates = Rates(*np.exp(logs))
        raw = np.log([predict(work, choice, rates) for work, choice, _ in timings]) - measured
        shared = same @ (weights * raw) / (same @ weights)
        return np.concatenate([weights * (raw - 0.7 * shared), pull * (logs - start)])

    for _ in range(rounds):
        now = errors(logs)
        slopes = np.array([errors(logs + nudge) - now for nudge in 1e-4 * np.eye(len(logs))]) / 1e-4
        trust = (1 + (now / 0.02) ** 2) ** -0.25  # so that an outlier does not pull too hard
        logs = logs - np.clip(np.linalg.lstsq((slopes * trust).T, now * trust)[0], -0.5, 0.5) / 2
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


STUDIES = leads, false_gain, choices, profile

"""The experiments behind "Choosing a kernel": the tuned kernel's settings, and the cost model."""

import random
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any

from matmul_book.authoring import counters
from matmul_book.authoring.studies.study import study, sweep
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import CUBLAS, SUITE_SHAPES, Rows, Shape
from matmul_book.benchmark.timing import QUICK, compare, make_inputs, medians
from matmul_book.errors import Unavailable
from matmul_book.general.choosing import candidates, choose, with_hints
from matmul_book.general.cost import predict
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work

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
    ("ping-pong", _SHORT, Choice(128, 192), {"alternate": True}),
    ("deferred stores", (5000, 3000, 2000), Choice(256, 160, "b", late=False), {"late": True}),
    ("clusters of four", (1028, 1280, 7168), Choice(128, 88, "a", swap=True), {"shares": "aa"}),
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
    ("neighbours in a GPC", (620, 3328, 4096), Choice(128, 128), {"by_gpc": True}),
    (
        "borrowed buffers",
        (200, 14336, 4096),
        Choice(128, 200, swap=True, borrow=False),
        {"borrow": True},
    ),
    ("double steps", (16, 2048, 8192), Choice(64, 16, promotion=128), {"depth": 2}),
    ("no division", _SMALL, Choice(128, 64, narrow=False), {"narrow": True}),
)

_TIME, _CYCLES = "gpu__time_duration.sum", "sm__cycles_elapsed.max"
_UNITS = {
    "tensor_cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "l2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram": "dram__throughput.avg.pct_of_peak_sustained_elapsed",
}


def _leads() -> list[Case]:
    return [
        Case(choice, shape, "F", labels={"lead": lead})
        for lead, shape, before, change in _LEADS
        for choice in (before, replace(before, **change))
    ]


def _before_and_after(before: Case, after: Case, inputs: list[Any]) -> dict[str, Any]:
    speeds = medians(compare({"before": before.version, "after": after.version}, inputs, QUICK))
    return {"shape": before.shape, "cublas": speeds.pop(CUBLAS)} | speeds


@study(_leads)
def leads(cases: list[Case]) -> Rows:
    """Ablations: each idea alone, on a shape that it is meant for, with B column-major."""
    return [
        {**before.labels} | _before_and_after(before, after, make_inputs(before.shape, "F"))
        for before, after in zip(cases[::2], cases[1::2], strict=True)
    ]


@study(lambda: [Case(replace(_STREAMING, evict_in=x), _SKINNY, "F") for x in (False, True)])
def false_gain(cases: list[Case]) -> Rows:
    """The hint on a skinny product's loads, on only two sets of inputs and then on all of them."""
    (before, after), inputs = cases, make_inputs(_SKINNY, "F")
    return [{"sets": n} | _before_and_after(before, after, inputs[:n]) for n in (2, len(inputs))]


def ranked(work: Work) -> list[Choice]:
    """The model's pick, and then its other candidates, quickest first."""
    others = sorted(candidates(work), key=partial(predict, work))
    return list(dict.fromkeys([choose(work), *map(partial(with_hints, work), others)]))


def _choices() -> list[Case]:
    """For each shape: the model's pick, its runners-up, and a few others that it thinks fair."""
    cases, rng = [], random.Random(0)
    for i, shape in enumerate(UNSEEN):
        work = Work.dense(shape, order := "CF"[i % 2])
        best = ranked(work)
        fair = [x for x in best[4:] if predict(work, x) < 1.6 * predict(work, best[0])]
        cases += [
            Case(x, shape, order, labels={"choice": asdict(x), "picked": x == best[0]})
            for x in best[:4] + rng.sample(fair, min(5, len(fair)))
        ]
    return cases


@study(_choices)
def choices(cases: list[Case]) -> Rows:
    rows = sweep(cases, QUICK)
    return [row | {"b_order": case.b_order} for row, case in zip(rows, cases, strict=True)]


@study(lambda: [Case(None, shape) for shape in SUITE_SHAPES])
def profile(cases: list[Case]) -> Rows:
    """How busy each unit is on the suite, as a share of its peak, and how fast the clock runs."""
    pairs = list(product((case.shape for case in cases), (TUNED, CUBLAS)))
    calls = [counters.Call(name, shape) for shape, name in pairs]
    try:
        found = counters.count(calls, [_TIME, _CYCLES, *_UNITS.values()])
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

"""Times seeded draws of kernels, settings and shapes, to fit the estimate and then to judge it."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matmul_book.authoring.studies.bursts import RESTED, UNRESTED, Pool, graph_for, time_graph
from matmul_book.authoring.studies.study import Study
from matmul_book.authoring.studies.trials import Trial, trial_of
from matmul_book.benchmark.cases import Bare
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import BRIEF_CALLS, count_sets, spoil
from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.running import compile_report

Choices = Mapping[str, Sequence[Any]]

_MOST_ERROR = 0.02  # of the result's norm
_BRIEF_OPERATIONS = 2**36
_VARIED_SEEDS = {"H200": range(10, 14), "H100": range(14, 17)}


def _side(rng: random.Random, low: int, high: int, multiple: int) -> int:
    size = math.exp(rng.uniform(math.log(low), math.log(high)))
    return multiple * max(1, round(size / multiple))


def _product(rng: random.Random, least: float = 5e9, most: float = 6e11) -> list[int]:
    """Half are whole tiles. The rest are ragged, with rows of any multiple of 16 or 128 bytes."""
    multiple, skinny = rng.choice((256, 256, 256, 64, 64, 8)), rng.random() < 0.12
    while True:
        m = _side(rng, 16, 256, 16) if skinny else _side(rng, 256, 16384, multiple)
        n, k = (_side(rng, 256, 16384, max(multiple, 8)) for _ in range(2))
        if least <= 2 * max(m, 128) * n * k <= most:
            return [m, n, k]


def _heads(rng: random.Random) -> list[int]:
    length = _side(rng, 512, 8192, rng.choice((512, 512, 8)))
    return [_side(rng, 16384, 131072, 1) // length, length]


def _matrix(rng: random.Random) -> list[int]:
    cols = _side(rng, 512, 8192, rng.choice((256, 32)))
    return [_side(rng, 2**23 // cols, 2**25 // cols, 32), cols]


_SHAPES: dict[str, tuple[int, Callable[[random.Random], list[int]]]] = {  # how many, and of what
    "product": (14, _product),
    "small product": (3, lambda rng: _product(rng, 1e9, 4e9)),
    "heads": (5, _heads),
    "matrix": (5, _matrix),
}
_TILES: Choices = {
    "tile_m": (64, 128, 128, 128, 192, 256),
    "tile_n": (32, 64, 96, 128, 128, 192, 256, 256),
    "tile_k": (32, 64, 64, 64, 128),
    "b_order": "CCF",
}
_RING = {**_TILES, "stages": (1, 2, 3, 3, 4, 4, 5, 6)}
_GROUPS = {**_RING, "group": (1, 2, 4, 8, 16, 16, 64)}
_WARPS = {"tile_m": (64, 128, 256), "tile_n": (64, 128, 256), "tile_k": (32, 64)}
_WARPS |= {"warp_m": (32, 64), "warp_n": (32, 64)}
_ATTENTION = {"tile_m": (64, 128, 192), "tile_n": (64, 96, 128, 128), "stages": (2, 2, 3)}
_OWN = {"consumers": (1, 2), "tile_n": (64, 128), "tile_k": (64,), "stages": (2, 3, 4)}
_THREADS = {"threads": (64, 128, 256, 256, 512, 1024)}
_COPY = {**_THREADS, "dtype": ("bfloat16", "float32")}
_STRIDES = 2, 4, 8, 16

# A kernel, how many settings to draw, from what, and how many shapes of which sort each gets.
Draws = list[tuple[str, int, Choices, int, str]]
_WITH_TMA: Draws = [
    ("v1", 6, _TILES, 5, "product"),
    ("v2", 4, _RING, 5, "product"),
    ("v3", 4, _GROUPS, 5, "product"),
    ("v4", 4, _GROUPS, 5, "product"),
    ("v5", 4, {**_GROUPS, "blocks": (132, 132, 132, 96)}, 5, "product"),
    ("v6", 3, {**_GROUPS, "cluster": (2,)}, 4, "product"),
    ("v6", 1, {**_GROUPS, "cluster": (4,), "blocks": (120,)}, 3, "product"),
    ("a1", 3, {**_ATTENTION, "causal": (False, True)}, 3, "heads"),
    ("a2", 3, {**_ATTENTION, "causal": (False, True)}, 3, "heads"),
    ("prefetching", 2, {**_OWN, "tile_n": (64, 128, 256), "dtype": ("bfloat16",)}, 3, "product"),
    ("prefetching", 1, {**_OWN, "tile_k": (128,), "dtype": ("float8_e4m3fn",)}, 3, "product"),
    ("gated", 2, {**_OWN, "lag": (0, 1)}, 3, "product"),
    ("alternating", 2, {**_OWN, "tile_n": (128,), "stages": (3, 4, 6)}, 3, "product"),
    ("tma_copy", 2, {"rows": (16, 64, 128), "stages": (1, 2, 4)}, 2, "matrix"),
]
_DRAWS: Draws = [
    *_WITH_TMA,
    ("v0", 1, {"tile": (8, 16, 32)}, 2, "small product"),
    ("v0_tiled", 1, {"tile": (8, 16, 32)}, 2, "small product"),
    ("v0_registers", 2, {"tile": (8, 16), "patch": (2, 4, 8)}, 2, "small product"),
    ("p1", 2, _WARPS, 3, "product"),
    ("p2", 1, {**_WARPS, "stages": (2, 3, 4)}, 3, "product"),
    ("p3", 1, {**_WARPS, "stages": (2, 3, 4)}, 3, "product"),
    ("copy", 2, _COPY, 2, "matrix"),
    ("copy", 2, {**_COPY, "reads": _STRIDES}, 2, "matrix"),
    ("copy", 2, {**_COPY, "writes": _STRIDES}, 1, "matrix"),
    ("add_vectors", 2, {**_THREADS, "blocks": (132, 528, 4096)}, 2, "matrix"),
    *(("transpose", 1, {"rows": (4, 8, 32), "padding": (x,)}, 2, "matrix") for x in (None, 0, 1)),
    *(("sum_alone", 1, {"threads": (64, 256), "order": x}, 2, "matrix") for x in "CF"),
    ("sum_by_tree", 2, _THREADS, 2, "matrix"),
    *(("rms_norm", 2, {**_THREADS, "vectors": (x,)}, 2, "matrix") for x in (False, True)),
    ("softmax", 1, _THREADS, 2, "matrix"),
    ("stencil", 2, {"cols": (8, 32, 128)}, 1, "matrix"),
]
_UNSEEN: Draws = [  # no launch of these kernels is fitted to
    ("grouped", 2, {**_OWN, "tile_n": (128, 256), "groups": (4, 6)}, 3, "product"),
    ("chained", 2, {**_OWN, "tile_k": (64, 128), "stages": (2,)}, 3, "heads"),
    ("matvec", 2, _THREADS, 2, "matrix"),
]


def draw(seed: int, draws: Draws = _DRAWS, variety: int = 1) -> Rows:
    """Several kernels get each shape, so that they can be ranked on it. With `variety`, fewer."""
    rng, rows = random.Random(seed), []
    shapes = {sort: [one(rng) for _ in range(n * variety)] for sort, (n, one) in _SHAPES.items()}
    for kernel, count, choices, each, sort in draws:
        drawn: list[Rows] = []
        while len(drawn) < count:
            settings = {name: rng.choice(values) for name, values in choices.items()}
            depth = [rng.choice((64, 128))] if sort == "heads" else []
            chosen = [shape + depth for shape in rng.sample(shapes[sort], each)]
            if settings.get("dtype") == "float8_e4m3fn":  # TMA wants rows of 16 bytes
                chosen = [[m, n, k + k % 16] for m, n, k in chosen]
            some = [{"kernel": kernel, "settings": settings, "shape": shape} for shape in chosen]
            if _can_run(some[0]) and all(settings != x[0]["settings"] for x in drawn):
                drawn.append(some)
        rows += [row for some in drawn for row in some]
    return rows


def more_to_fit(card: str) -> Rows:
    """A draw for both cards, and others of kernels with TMA, on shapes that seldom repeat."""
    draws = [(name, 2 * count, choices, 3, sort) for name, count, choices, _, sort in _WITH_TMA]
    return draw(3) + [x for seed in _VARIED_SEEDS[card] for x in draw(seed, draws, variety=50)]


def _can_run(row: Mapping[str, Any]) -> bool:
    try:
        trial_of(row)
    except ValueError:
        return False
    return True


def lessons() -> Rows:
    """The book's own versions, and pairs of launches that differ by one of its ideas."""
    prompt, narrow = {"without": "late release"}, {"tile_m": 64, "tile_n": 256}
    small = {"tile_m": 64, "tile_n": 128, "stages": 6}
    products: list[tuple[str, dict[str, Any]]] = [(f"v{i}", {}) for i in range(1, 7)]
    products += [("v4", prompt), ("v4", narrow), ("v4", narrow | prompt)]
    products += [("v6", small | {"cluster": size}) for size in (1, 2)]
    cubes = [4096] * 3, [2048, 2048, 1024]
    odd = [1024] * 3, [2304, 2304, 4096], [128, 14336, 4096], [512, 512, 16384], [5000, 3000, 2000]
    found = [(*form, shape) for form in products for shape in cubes]
    found += [("v4", {}, shape) for shape in odd]
    for changes in {}, {"without": "ping-pong"}:
        found += [("a2", {"causal": False} | changes, [33, 4096, depth]) for depth in (64, 128)]
    return [dict(zip(("kernel", "settings", "shape"), x, strict=True)) for x in found]


def time_row(row: Mapping[str, Any], inputs: Pool, results: Pool) -> dict[str, Any]:
    """Checked, and then timed on enough sets of arrays in turn that none stays in L2."""
    inputs.at = results.at = 0
    first = trial_of(row, inputs.take, results.take)
    sets = count_sets(inputs.at, results.at, first.operations)
    launches = [first.launch]
    launches += [trial_of(row, inputs.take, results.take).launch for _ in range(sets - 1)]
    launches *= ceil_div(BRIEF_CALLS, sets) if 0 < first.operations < _BRIEF_OPERATIONS else 1
    graph = graph_for(launches)
    spoil(first.result)
    graph.replay()
    _require_right(row, first)
    timed = time_graph(graph, len(launches), RESTED if first.operations else UNRESTED)
    return {**row, "registers": compile_report(first.launch).registers, **timed}


def _require_right(row: Mapping[str, Any], trial: Trial) -> None:
    want = trial.right(*(x.float() for x in trial.inputs))
    if not (error := ((trial.result - want).norm() / want.norm()).item()) < _MOST_ERROR:
        raise AssertionError(f"{row} is wrong by {error:.2g} of its norm, so it was not timed")


def time_rows(rows: Rows) -> Rows:
    from matmul_book.gpu.compiler.compile import compile_all

    compile_all([trial_of(row).launch for row in rows], find_gpu().arch)
    inputs, results = Pool(), Pool()
    return [time_row(row, inputs, results) for row in rows]


def _timing(rows: Callable[[], Rows]) -> Study:
    """The fingerprint covers a launch of each kernel, since compiling them all takes minutes."""

    def runs() -> list[Bare]:
        return [Bare(trial_of(x).launch) for x in {x["kernel"]: x for x in rows()}.values()]

    return Study(runs, lambda _: time_rows(rows()))


fitted_launches = _timing(lambda: draw(2) + draw(0) + draw(1) + lessons())
held_out_launches = _timing(lambda: [x for seed in (20, 21) for x in draw(seed, _DRAWS + _UNSEEN)])

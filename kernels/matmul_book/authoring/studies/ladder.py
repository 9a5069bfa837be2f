"""The experiments behind the charts of V0 to V6. All use bfloat16, row-major."""

import itertools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

from matmul_book.authoring import counters
from matmul_book.authoring.studies.study import Study, bursts, study, sweep, timeline_study
from matmul_book.benchmark import timeline, twins
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import (
    BURST,
    Contender,
    capture,
    compare,
    import_torch,
    make_inputs,
    medians,
    rate,
    seconds,
)
from matmul_book.dispatch.gemm.api import matmul
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.errors import Unavailable
from matmul_book.gpu.compiler.cache import VARIABLE as CACHE_VARIABLE
from matmul_book.ladder.editing import sources_of, with_sources
from matmul_book.ladder.versions import configure


@study(list)
def ceilings(_: Any) -> Rows:
    """The roofline's three roofs: a copy, and cuBLAS with and without the tensor cores."""
    torch = import_torch()
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    half = make_inputs((8192, 8192, 8192), sets=1)
    single = [tuple(matrix.float() for matrix in half[0])]

    def median_seconds(work: Callable[[], Any]) -> float:
        return statistics.median(time.sleep(0.03) or seconds(work) for _ in range(7))  # type: ignore[func-returns-value]

    def speed(inputs: list[Any]) -> float:
        a, b, c = inputs[0]
        return rate(inputs, median_seconds(lambda: torch.matmul(a, b, out=c)))

    moved = 2 * source.nbytes / median_seconds(lambda: target.copy_(source))
    return [{"tb_per_s": round(moved / 1e12, 3), "float32": speed(single), "bfloat16": speed(half)}]


def _stages() -> list[Case]:
    settings = [{"tile_n": 256, "stages": s} for s in range(1, 5)]
    settings += [{"tile_n": 128, "stages": s} for s in range(1, 8)]
    return [Case(configure("v2", **x), (4096, 4096, 4096), labels=x) for x in settings]


stages = Study(_stages, sweep)


def _groups() -> list[Case]:
    """A group as tall as the grid is V2's column order."""
    return [
        Case(configure("v3", group=2**i), shape, labels={"group": 2**i})
        for shape in ((16384, 16384, 8192), (8192, 8192, 1024))
        for i in range((shape[0] // 128).bit_length())
    ]


@study(_groups)
def groups(cases: list[Case]) -> Rows:
    rows, read = sweep(cases), "dram__bytes_read.sum"
    calls = [counters.Call("v3", case.shape, dict(case.labels)) for case in cases]
    try:
        counts: list[Any] = [int(kernel[read]) for (kernel,) in counters.count(calls, [read])]
    except Unavailable as error:
        print(f"DRAM traffic is left out: {error}")
        counts = [None] * len(rows)
    return [row | {"dram_bytes": count} for row, count in zip(rows, counts, strict=True)]


def _against_k(versions: Sequence[str], depths: Sequence[int]) -> Study:
    pairs = list(itertools.product(depths, versions))
    return Study(lambda: [Case(x, (8192, 8192, k), labels={"version": x}) for k, x in pairs], sweep)


epilogue = _against_k(("v3", "v4"), [2**i for i in range(8, 14)])


def _twins() -> list[Any]:
    """The second shape hangs over every edge of its tiles."""
    cases = [Case(twins.OURS, shape, "F") for shape in ((4096, 4096, 4096), (1000, 1208, 1096))]
    return [*cases, "benchmark/twins/v1.cu", "benchmark/twins/v1_triton.py"]


@study(_twins)
def languages(runs: list[Any]) -> Rows:
    """V1 with one tile in three languages, each checked and then timed."""
    from matmul_book.benchmark.twins import v1_cuda, v1_triton

    in_triton = partial(v1_triton.multiply, tile=twins.OURS.cfg.tile_shape)
    contenders: dict[str, Contender] = {
        "Numba": twins.OURS,
        "CUDA C++": v1_cuda.multiply,
        "Triton": in_triton,
        "Triton, 3 stages": partial(in_triton, stages=3),
    }
    rows = []
    for shape in (x.shape for x in runs if isinstance(x, Case)):
        speeds = medians(compare(contenders, make_inputs(shape, "F"), BURST))
        rows += [{"language": x, "shape": list(shape), "tflops": speeds[x]} for x in speeds]
    return rows


timelines = timeline_study(("v1", "v2", "v4"), timeline.SHAPE)


@study(lambda: [Case("v4", (4096, 4096, 4096))])
def warm_up(cases: list[Case]) -> Rows:
    """One call of V4, timed in four ways."""
    torch, shape = import_torch(), cases[0].shape
    ((a, b, c),) = make_inputs(shape, sets=1)
    fresh = Unpoisoned(with_sources(configure("v4"), sources_of(configure("v4"))))  # not compiled
    call = partial(matmul, a, b, out=c, version=fresh, backend="gpu")

    def on_the_host(wait: bool) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        if wait:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, {CACHE_VARIABLE: empty}):
        took = {"first call": on_the_host(True)}
    took["host clock, no wait"] = statistics.median(on_the_host(False) for _ in range(15))
    took["host clock"] = statistics.median(on_the_host(True) for _ in range(15))
    graph = capture(partial(matmul, version=fresh), [(a, b, c)])
    took["GPU events"] = statistics.median(seconds(graph.replay, 4) for _ in range(5))
    return [{"way": way, "shape": shape, "seconds": float(f"{t:.4g}")} for way, t in took.items()]


@study(lambda: [Case("v4", (256, 16384, 512), labels={"inputs": x}) for x in ("same", "rotated")])
def cache(cases: list[Case]) -> Rows:
    """A skinny product that fits in L2, on one set of inputs and on many."""
    (same, rotated), inputs = cases, make_inputs(cases[0].shape)
    return bursts([same], [inputs[0]] * len(inputs)) + bursts([rotated], inputs)


@study(lambda: [Case("v4", (8192, 8192, 8192))])
def power(cases: list[Case]) -> Rows:
    """V4 from rest, without a break, on zeros and on random numbers."""
    torch, shape, rows = import_torch(), cases[0].shape, []
    for data in "zeros", "normal":
        inputs = make_inputs(shape)
        for matrix in (x for operands in inputs for x in operands if data == "zeros"):
            matrix.zero_()
        graph = capture(partial(matmul, version="v4", backend="gpu"), inputs * 4)
        torch.cuda.synchronize()
        time.sleep(2)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(241)]
        for event in events:
            event.record()
            graph.replay()
        events[160].synchronize()
        card = _card_state()  # while it is still busy
        torch.cuda.synchronize()
        ends = [events[0].elapsed_time(event) / 1e3 for event in events]
        speeds = [rate(inputs * 4, end - start) for start, end in itertools.pairwise(ends)]
        series = {"seconds": [round(end, 4) for end in ends[1:]], "tflops": speeds}
        rows.append({"data": data, "shape": shape} | card | series)
    return rows


def _card_state() -> dict[str, float]:
    query = "--query-gpu=power.draw.instant,power.limit,clocks.sm"
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    busiest = max(tuple(map(float, line.split(","))) for line in lines)
    return dict(zip(("watts", "limit_watts", "mhz"), busiest, strict=True))


def _cluster_sizes() -> list[Case]:
    """V6 with its own tiles, and with smaller ones, which ask L2 for more."""
    tiles = {"tile_m": 128, "tile_n": 256}, {"tile_m": 128, "tile_n": 128, "stages": 6}
    settings = [tile | {"cluster": size} for tile, size in itertools.product(tiles, (1, 2))]
    return [Case(configure("v6", **x), (4096, 4096, 4096), labels=x) for x in settings]


handovers = timeline_study(("v4", "v5"), (4096, 4096, 512), tiles=3)
persistence = _against_k(("v4", "v5", "v6"), (256, 512, 1024, 2048, 8192))
cluster_sizes = Study(_cluster_sizes, sweep)

"""Checks each contender, then times it. PyTorch supplies cuBLAS, the random data and the graphs."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from typing import Any

from matmul_book import backends
from matmul_book.benchmark.fingerprint import fingerprint
from matmul_book.benchmark.results import CUBLAS, Measurement, Results, Shape, name_shape
from matmul_book.checking import Reference
from matmul_book.errors import Unavailable
from matmul_book.gpu.probe import Gpu, find_gpu
from matmul_book.ladder.versions import VERSIONS, Version, configure
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.product import matmul

SHAPES: tuple[Shape, ...] = (
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (16384, 16384, 8192),
    (8192, 8192, 1024),
)
_LARGEST_FOR_V0 = 4096**3  # beyond it, V0 is timed only when asked for by name
_TIMES_L2 = 4  # the inputs that are taken in turn add up to this many L2 caches
_MOST_SETS = 2048
_LIBRARIES = ("numpy", "numba", "numba-cuda", "torch", "nvidia-cublas", "nvidia-cublas-cu12")


@dataclass(frozen=True)
class Regime:
    sample_seconds: float
    rest_seconds: float
    samples: int


METHOD = {"burst": Regime(0.003, 0.03, 21), "sustained": Regime(0.25, 0.0, 5)}

Contender = Callable[..., Any]


def bench(
    versions: Sequence[str | Version] | None = None,
    shapes: Sequence[Shape] = SHAPES,
    b_orders: Sequence[str] = ("C", "F"),
    dtype: str = "bfloat16",
    each: Callable[[list[Measurement]], None] = lambda measurements: None,
) -> Results:
    """Time versions beside cuBLAS on this machine's GPU. `each` gets each problem's results."""
    problems = [(_shape(shape), order) for shape in shapes for order in b_orders]
    if dtype not in ("bfloat16", "float16") or not set(b_orders) <= {"C", "F"}:
        raise ValueError("dtype is 'bfloat16' or 'float16', and each order of B is 'C' or 'F'")
    chosen = _by_label(versions or ())
    gpu, torch = find_gpu(), _torch()
    for version in chosen.values():
        backends.gpu_with(version.needs)
    chosen = chosen or {name: v for name, v in VERSIONS.items() if gpu.arch.includes(v.needs)}
    measurements: list[Measurement] = []
    for shape, order in problems:
        slow_too = bool(versions) or shape[0] * shape[1] * shape[2] <= _LARGEST_FOR_V0
        contenders: dict[str, Contender] = {CUBLAS: torch.matmul} | {
            label: partial(matmul, version=version, backend="gpu")
            for label, version in chosen.items()
            if version.uses_tma or slow_too
        }
        with _sums_in_float32(torch):
            samples = _compare(torch, contenders, _inputs(torch, gpu, shape, order, dtype))
        new = [Measurement(name, shape, dtype, order, **found) for name, found in samples.items()]
        measurements += new
        each(new)
    return Results(
        datetime.now(UTC).isoformat(timespec="seconds"),
        gpu.name,
        _libraries(),
        {name: asdict(regime) for name, regime in METHOD.items()},
        {name: fingerprint(name) for name in chosen if name in VERSIONS},
        tuple(measurements),
    )


def _shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) != 3:
        raise ValueError(f"a shape is (M, N, K), not {shape!r}")
    m, n, k = (whole_number("a side of a shape", side) for side in shape)
    return m, n, k


def _by_label(versions: Sequence[str | Version]) -> dict[str, Version]:
    labelled: dict[str, Version] = {}
    for version in dict.fromkeys(map(configure, versions)):
        label = version.label
        labelled[f"{label} #{len(labelled) + 1}" if label in labelled else label] = version
    return labelled


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise Unavailable(
            "the benchmark reaches cuBLAS through PyTorch; pip install torch"
        ) from None
    if not torch.cuda.is_available():
        raise Unavailable("this PyTorch cannot use the GPU; install a CUDA build of torch")
    return torch


@contextlib.contextmanager
def _sums_in_float32(torch: Any) -> Iterator[None]:
    """Hold cuBLAS to the same accumulator as the kernels."""
    flags = torch.backends.cuda.matmul
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    before = [getattr(flags, name) for name in names]
    try:
        for name in names:
            setattr(flags, name, False)
        yield
    finally:
        for name, value in zip(names, before, strict=True):
            setattr(flags, name, value)


def _inputs(torch: Any, gpu: Gpu, shape: Shape, b_order: str, dtype: str) -> list[Any]:
    """Sets of (a, b, c): enough that each has left L2 before its turn comes again."""
    m, n, k = shape
    count = max(2, ceil_div(_TIMES_L2 * gpu.l2_bytes, 2 * (m * k + k * n + m * n)))
    if count > _MOST_SETS:
        raise ValueError(f"{name_shape(shape)} is too small to rotate past L2: try 256³ or more")
    generator = torch.Generator("cuda").manual_seed(0)
    normal = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype), generator=generator)
    return [
        (normal(m, k), normal(k, n) if b_order == "C" else normal(n, k).T, normal(m, n))
        for _ in range(count)
    ]


def _compare(
    torch: Any, contenders: dict[str, Contender], inputs: list[Any]
) -> dict[str, dict[str, tuple[float, ...]]]:
    a, b, c = inputs[0]
    reference = Reference(a, b)
    graphs = {}
    for name, run in contenders.items():
        run(a, b, out=c.fill_(float("nan")))
        try:
            reference.check(c)
        except AssertionError as error:
            raise AssertionError(f"{name} is wrong, so it was not timed: {error}") from None
        graphs[name] = torch.cuda.CUDAGraph()  # a replay leaves Python's time out
        with torch.cuda.graph(graphs[name]):
            for x, y, z in inputs:
                run(x, y, out=z)
    del reference

    def seconds(name: str, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graphs[name].replay()  # warms up, and keeps the GPU busy while the rest is queued
        start.record()
        for _ in range(replays):
            graphs[name].replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays

    teraflop = 2 * a.shape[0] * a.shape[1] * b.shape[1] * len(inputs) / 1e12
    estimate = {name: seconds(name, 1) for name in graphs}
    samples: dict[str, dict[str, tuple[float, ...]]] = {
        n: dict.fromkeys(METHOD, ()) for n in graphs
    }
    turns = random.Random(0)
    for regime, rule in METHOD.items():
        for _ in range(rule.samples):
            for name in turns.sample(list(graphs), len(graphs)):
                time.sleep(rule.rest_seconds)
                took = seconds(name, max(1, int(rule.sample_seconds / estimate[name])))
                samples[name][regime] += (float(f"{teraflop / took:.4g}"),)
    return samples


def _libraries() -> dict[str, str]:
    from matmul_book.gpu import assemble, driver

    versions = {"driver CUDA": f"{driver.version() // 1000}.{driver.version() % 1000 // 10}"}
    versions["ptxas"] = assemble.ptxas_version()
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions

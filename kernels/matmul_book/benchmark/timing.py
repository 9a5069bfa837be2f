"""Checks each contender, then times it. PyTorch supplies cuBLAS, the random data and the graphs."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from matmul_book.benchmark.results import CUBLAS, Shape, name_shape
from matmul_book.checking import Reference
from matmul_book.errors import Unavailable
from matmul_book.gpu.probe import find_gpu
from matmul_book.ladder.versions import Version
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.product import matmul

_TIMES_L2 = 4  # the inputs that are taken in turn add up to this many L2 caches
_MOST_SETS = 2048


@dataclass(frozen=True)
class Regime:
    sample_seconds: float
    rest_seconds: float
    samples: int


METHOD = {"burst": Regime(0.003, 0.03, 15), "sustained": Regime(0.25, 0.0, 5)}

Samples = dict[str, dict[str, tuple[float, ...]]]  # TFLOP/s, by contender and by regime


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise Unavailable(
            "the benchmark reaches cuBLAS through PyTorch; pip install torch"
        ) from None
    if not torch.cuda.is_available():
        raise Unavailable("this PyTorch cannot use the GPU; install a CUDA build of torch")
    return torch


def make_inputs(shape: Shape, b_order: str = "C", dtype: str = "bfloat16") -> list[Any]:
    """Sets of normal (a, b, c): enough that each has left L2 before its turn comes again."""
    (m, n, k), torch = shape, import_torch()
    count = max(2, ceil_div(_TIMES_L2 * find_gpu().l2_bytes, 2 * (m * k + k * n + m * n)))
    if count > _MOST_SETS:
        raise ValueError(f"{name_shape(shape)} is too small to rotate past L2: try 256³ or more")
    generator = torch.Generator("cuda").manual_seed(0)
    normal = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype), generator=generator)
    return [
        (normal(m, k), normal(k, n) if b_order == "C" else normal(n, k).T, normal(m, n))
        for _ in range(count)
    ]


def capture(run: Callable[..., Any], inputs: list[Any]) -> Any:
    """A CUDA graph of one call on each set. Replaying it leaves Python's time out."""
    torch = import_torch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for a, b, c in inputs:
            run(a, b, out=c)
    return graph


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """The GPU's time for `work`, from events on the stream."""
    start, end = (import_torch().cuda.Event(enable_timing=True) for _ in range(2))
    work()  # warms up, and keeps the GPU busy while the rest is queued
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def rate(inputs: list[Any], took: float) -> float:
    """TFLOP/s, for one call on each set in `took` seconds."""
    a, b, _ = inputs[0]
    return float(f"{2 * a.shape[0] * a.shape[1] * b.shape[1] * len(inputs) / took / 1e12:.4g}")


def compare(
    versions: dict[str, Version], inputs: list[Any], method: dict[str, Regime] = METHOD
) -> Samples:
    """Check cuBLAS and each version, then time them by turns, in shuffled order."""
    torch = import_torch()
    contenders = {CUBLAS: torch.matmul} | {
        label: partial(matmul, version=version, backend="gpu")
        for label, version in versions.items()
    }
    a, b, c = inputs[0]
    reference, graphs = Reference(a, b), {}
    for name, run in contenders.items():
        with _sums_in_float32(torch):
            run(a, b, out=c.fill_(float("nan")))
            graphs[name] = capture(run, inputs)
        try:
            reference.check(c)
        except AssertionError as error:
            raise AssertionError(f"{name} is wrong, so it was not timed: {error}") from None
    del reference
    estimate = {name: seconds(graph.replay) for name, graph in graphs.items()}
    samples: Samples = {name: dict.fromkeys(method, ()) for name in graphs}
    turns = random.Random(0)
    for regime, rule in method.items():
        for _ in range(rule.samples):
            for name in turns.sample(list(graphs), len(graphs)):
                time.sleep(rule.rest_seconds)
                replays = max(1, int(rule.sample_seconds / estimate[name]))
                samples[name][regime] += (rate(inputs, seconds(graphs[name].replay, replays)),)
    return samples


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

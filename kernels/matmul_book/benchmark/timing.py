"""Checks each contender, then times it. PyTorch supplies cuBLAS, the random data and the graphs."""

import contextlib
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from matmul_book.benchmark.cublas import FORMATS, peer
from matmul_book.benchmark.results import CUBLAS, Shape, name_shape
from matmul_book.checking import Reference
from matmul_book.dispatch.gemm.api import gemm, matmul
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.errors import Unavailable
from matmul_book.general.tuning import Choice
from matmul_book.gpu.probe import find_gpu
from matmul_book.ladder.versions import Version
from matmul_book.layouts.arithmetic import ceil_div

_TIMES_L2 = 4  # the inputs that are taken in turn add up to this many L2 caches
_MOST_TIMES_L2 = 64  # with their results, they take no more memory than this many
_MOST_SETS = 2048
_BRIEF_FLOP = 2**36  # a product this small is over about as soon as a graph has started
_BRIEF_CALLS = 24


@dataclass(frozen=True)
class Regime:
    sample_seconds: float
    rest_seconds: float
    samples: int


METHOD = {"burst": Regime(0.003, 0.025, 9), "sustained": Regime(0.15, 0.0, 7)}
BURST = {"burst": METHOD["burst"]}
QUICK = {"burst": Regime(0.001, 0.012, 5)}  # for sweeps over many choices

rehearsing = ContextVar("rehearsing", default=False)  # the aim is to compile, and times are dropped

Contender = str | Version | Choice | Callable[..., Any] | None
Samples = dict[str, dict[str, tuple[float, ...]]]  # TFLOP/s, by contender and by regime


@dataclass(frozen=True)
class Uncaptured:
    """A contender that no graph can hold. Its time includes Python's, and that of every stream."""

    run: Callable[..., Any]

    def __call__(self, a: Any, b: Any, out: Any) -> None:
        self.run(a, b, out=out)


def import_torch() -> Any:
    find_gpu()  # with none, PyTorch would not help
    try:
        import torch
    except ImportError:
        raise Unavailable("timing needs PyTorch", "pip install torch") from None
    if not torch.cuda.is_available():
        raise Unavailable("this PyTorch cannot use the GPU", "install a CUDA build of torch")
    return torch


def wake() -> None:
    """Load PyTorch and cuBLAS now, which takes seconds, so that the first timing need not."""
    torch = import_torch()
    for dtype in torch.bfloat16, torch.float64:
        x = torch.randn(256, 256, device="cuda", dtype=dtype)
        (x @ x).abs().max().item()


def release_memory() -> None:
    """Give back what PyTorch keeps for later, which it cannot do in the midst of a capture."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def count_sets(read: int, written: int, operations: int) -> int:
    """How many sets it takes for each to have left L2 when its turn comes again.

    A set's product reads and writes this many bytes. Hints let a kernel choose what L2 keeps. So
    what it writes is not counted on to push anything out, and a brief product, which may be waiting
    for DRAM, gets so many sets that what L2 could keep of them is too little to matter.
    """
    l2 = find_gpu().l2_bytes
    wanted = max(ceil_div(_TIMES_L2 * l2, read), _BRIEF_CALLS * (operations < _BRIEF_FLOP))
    return max(2, min(wanted, _MOST_TIMES_L2 * l2 // (read + written)))


def make_inputs(
    shape: Shape, b_order: str | None = None, dtype: str = "bfloat16", sets: int | None = None
) -> list[Any]:
    """Sets of normal (a, b, c), to be taken in turn: by default, enough to keep them out of L2.

    `dtype` is a key of FORMATS, which also has the default order of B.
    """
    (m, n, k), torch, form = shape, import_torch(), FORMATS[dtype]
    given, result = getattr(torch, form.given), getattr(torch, form.result)
    count = sets or count_sets(given.itemsize * (m + n) * k, result.itemsize * m * n, 2 * m * n * k)
    if count > _MOST_SETS:
        raise ValueError(f"{name_shape(shape)} is too small to rotate past L2: try 256³ or more")
    generator = torch.Generator("cuda").manual_seed(0)

    def normal(rows: int, cols: int, kind: Any = given) -> Any:
        draw = partial(torch.randn, rows, cols, device="cuda", generator=generator)
        if not kind.is_floating_point:
            return (32 * draw()).round().clamp(-127, 127).to(kind)
        return draw(dtype=kind) if kind.itemsize > 1 else draw().to(kind)

    by_rows = (b_order or form.b_order) == "C"
    return [
        (normal(m, k), normal(k, n) if by_rows else normal(n, k).T, normal(m, n, result))
        for _ in range(count)
    ]


def capture(run: Callable[..., Any], inputs: list[Any]) -> Any:
    """A CUDA graph of one call on each set. Replaying it leaves Python's time out."""
    torch = import_torch()
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        a, b, c = inputs[0]
        run(a, b, out=c)  # so that compiling, and the stream's workspace, precede the capture
        with keeping_garbage():  # torch.cuda.graph would collect it first, which is slow
            graph.capture_begin()
            try:
                for a, b, c in inputs:
                    run(a, b, out=c)
            finally:
                graph.capture_end()
    stream.synchronize()
    return graph


@contextlib.contextmanager
def keeping_garbage() -> Iterator[None]:
    """Freeing an old graph, or an old array of Numba's, would end a capture that is under way."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _directly(run: Callable[..., Any], inputs: list[Any]) -> None:
    """One call on each set. Waiting for all streams, before and after, lets events time it."""
    wait = import_torch().cuda.synchronize
    wait()
    with sums_in_float32():
        for a, b, c in inputs:
            run(a, b, out=c)
    wait()


@cache
def _capture_stream(device: int) -> Any:
    return import_torch().cuda.Stream(device)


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
    return float(f"{_operations(inputs) * len(inputs) / took / 1e12:.4g}")


def _operations(inputs: list[Any]) -> int:
    a, _, c = inputs[0]
    return int(2 * c.numel() * a.shape[-1])


def medians(samples: Samples) -> dict[str, float]:
    """Each contender's median burst."""
    return {name: statistics.median(found["burst"]) for name, found in samples.items()}


def spoil(c: Any) -> Any:
    """Fill a result with what no product gives, so that an element left unwritten is wrong."""
    return c.fill_(float("nan") if c.is_floating_point() else import_torch().iinfo(c.dtype).min)


def require_right(name: str, verify: Callable[[Any], Any], c: Any) -> None:
    try:
        verify(c)
    except AssertionError as error:
        raise AssertionError(f"{name} is wrong, so it was not timed: {error}") from None


def runnable(contender: Contender, precision: str | None = None) -> Callable[..., Any]:
    if contender is None and precision:
        return partial(gemm, precision=precision, backend="gpu")
    return (
        contender
        if callable(contender)
        else partial(matmul, version=Unpoisoned(contender), backend="gpu")
    )


def compare(
    contenders: Mapping[str, Contender],
    inputs: list[Any],
    method: Mapping[str, Regime] = METHOD,
    check: Callable[[Any], Any] | None = None,
    precision: str | None = None,
) -> Samples:
    """Check cuBLAS and each contender, then time them by turns, in shuffled order.

    A contender is a version, None for the default path, or anything that can be called as
    `run(a, b, out=c)`. cuBLAS is the inputs' `peer`, unless a contender has its name. `check(c)`
    raises AssertionError for a wrong result on the first set; the default expects `a @ b`.
    `precision` is as for `gemm`.
    """
    torch = import_torch()
    if _operations(inputs) < _BRIEF_FLOP:
        inputs = inputs * ceil_div(_BRIEF_CALLS, len(inputs))
    a, b, c = inputs[0]
    runs = {CUBLAS: peer(torch, a.dtype, bool(precision))}
    runs |= {name: runnable(x, precision) for name, x in contenders.items()}
    verify, works = check or Reference(a, b, precision).check, dict[str, Callable[[], Any]]()
    for name, run in runs.items():
        with sums_in_float32():
            if isinstance(run, Uncaptured):
                works[name] = partial(_directly, run, inputs)
            else:
                works[name] = capture(run, inputs).replay
        spoil(c)
        works[name]()  # what is checked is what is timed
        require_right(name, verify, c)
    del verify
    estimate = {name: seconds(work) for name, work in works.items()}
    samples: Samples = {name: dict.fromkeys(method, ()) for name in works}
    turns = random.Random(0)
    for regime, rule in method.items():
        for _ in range(rule.samples):
            for name in turns.sample(list(works), len(works)):
                time.sleep(rule.rest_seconds)
                replays = max(1, int(rule.sample_seconds / estimate[name]))
                samples[name][regime] += (rate(inputs, seconds(works[name], replays)),)
    return samples


@contextlib.contextmanager
def sums_in_float32() -> Iterator[None]:
    """Hold cuBLAS to the same accumulator as the kernels."""
    flags = import_torch().backends.cuda.matmul
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    before = [getattr(flags, name) for name in names]
    try:
        for name in names:
            setattr(flags, name, False)
        yield
    finally:
        for name, value in zip(names, before, strict=True):
            setattr(flags, name, value)

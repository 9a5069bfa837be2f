"""Checks each contender, then times it. PyTorch supplies cuBLAS, the random data and the graphs."""

import contextlib
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from matmul_book.gpu.probe import INSTALL_PYTORCH, find_gpu
from matmul_book.ladder.versions import Version
from matmul_book.layouts.arithmetic import ceil_div

TIMES_L2 = 4  # the inputs that are taken in turn add up to this many L2 caches
_MOST_TIMES_L2 = 64  # with their results, they take no more memory than this many
MOST_SETS = 2048
_BRIEF_FLOP = 2**36  # a product this small is over about as soon as a graph has started
BRIEF_CALLS = 24


@dataclass(frozen=True)
class Regime:
    sample_seconds: float
    rest_seconds: float
    samples: int


METHOD = {"burst": Regime(0.003, 0.025, 9), "sustained": Regime(0.15, 0.0, 7)}
BURST = {"burst": METHOD["burst"]}
QUICK = {"burst": Regime(0.001, 0.012, 5)}  # for sweeps over many choices

Contender = str | Version | Choice | Callable[..., Any] | None
Samples = dict[str, dict[str, tuple[float, ...]]]  # by contender and by regime
Work = Callable[[], Any]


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
        raise Unavailable("timing needs PyTorch", f"run {INSTALL_PYTORCH}") from None
    if not torch.cuda.is_available():
        cause = "this PyTorch is for no GPU, or for a newer CUDA than the driver runs"
        raise Unavailable(cause, f"run pip uninstall torch, {INSTALL_PYTORCH}")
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
    wanted = max(ceil_div(TIMES_L2 * l2, read), BRIEF_CALLS * (operations < _BRIEF_FLOP))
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
    if count > MOST_SETS:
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
    return graph_of([partial(run, a, b, out=c) for a, b, c in inputs])


def graph_of(calls: Sequence[Work]) -> Any:
    torch = import_torch()
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()  # so that compiling, and the stream's workspace, precede the capture
        with keeping_garbage():  # torch.cuda.graph would collect it first, which is slow
            graph.capture_begin()
            try:
                results = [call() for call in calls]  # kept, so that each has memory of its own
            finally:
                graph.capture_end()
    del results
    stream.synchronize()
    return graph


def as_work(calls: Sequence[Work], capturable: bool) -> Work:
    """What `seconds` can time: a graph of these calls, or else the calls themselves."""
    wait = import_torch().cuda.synchronize

    def directly() -> None:  # waiting for all streams, before and after, lets events time it
        wait()
        with sums_in_float32():
            for call in calls:
                call()
        wait()

    with sums_in_float32():
        return graph_of(calls).replay if capturable else directly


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


def near(want: Any, share: float) -> Callable[[Any], None]:
    """A check that no element is further from `want` than this share of its largest."""
    limit = share * float(want.abs().max())

    def check(got: Any) -> None:
        if not (worst := float((got.double() - want).abs().max())) <= limit:
            raise AssertionError(f"an element is out by {worst:.3g}, and {limit:.3g} is allowed")

    return check


def require_right(
    name: str, verify: Callable[[Any], Any], c: Any, kind: type[Exception] = AssertionError
) -> None:
    try:
        verify(c)
    except AssertionError as error:
        raise kind(f"{name} is wrong, so it was not timed: {error}") from None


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
    """Check cuBLAS and each contender, then time them by turns. The samples are in TFLOP/s.

    A contender is a version, None for the default path, or anything that can be called as
    `run(a, b, out=c)`. cuBLAS is the inputs' `peer`, unless a contender has its name. `check(c)`
    raises AssertionError for a wrong result on the first set; the default expects `a @ b`.
    `precision` is as for `gemm`.
    """
    torch = import_torch()
    if _operations(inputs) < _BRIEF_FLOP:
        inputs = inputs * ceil_div(BRIEF_CALLS, len(inputs))
    a, b, c = inputs[0]
    runs = {CUBLAS: peer(torch, a.dtype, bool(precision))}
    runs |= {name: runnable(x, precision) for name, x in contenders.items()}
    verify, works = check or Reference(a, b, precision).check, dict[str, Work]()
    for name, run in runs.items():
        calls = [partial(run, a, b, out=c) for a, b, c in inputs]
        works[name] = as_work(calls, not isinstance(run, Uncaptured))
        spoil(c)
        works[name]()  # what is checked is what is timed
        require_right(name, verify, c)
    del verify
    return {
        name: {regime: tuple(rate(inputs, x) for x in times) for regime, times in found.items()}
        for name, found in by_turns(works, method).items()
    }


def by_turns(works: Mapping[str, Work], method: Mapping[str, Regime]) -> Samples:
    """Each one's times in seconds, taken in shuffled order."""
    estimate = {name: seconds(work) for name, work in works.items()}
    samples: Samples = {name: dict.fromkeys(method, ()) for name in works}
    turns = random.Random(0)
    for regime, rule in method.items():
        for _ in range(rule.samples):
            for name in turns.sample(list(works), len(works)):
                time.sleep(rule.rest_seconds)
                replays = max(1, int(rule.sample_seconds / estimate[name]))
                samples[name][regime] += (seconds(works[name], replays),)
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

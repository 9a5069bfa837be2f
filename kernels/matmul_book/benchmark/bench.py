"""`bench`: the ladder beside cuBLAS on a few large problems, or the default path on many."""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from itertools import product
from typing import Any

import numpy as np

from matmul_book.benchmark import estimating
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.cublas import FORMATS, TF32, format_named
from matmul_book.benchmark.fingerprint import SUITE, TUNED, stamp
from matmul_book.benchmark.functions import Function, contender, name_of
from matmul_book.benchmark.own_task import require_own_task, time_own_task
from matmul_book.benchmark.results import (
    CUBLAS,
    SUITE_SHAPES,
    TRITON,
    UNALIGNED_SHAPES,
    Measurement,
    Results,
    Rows,
    Shape,
    name_shape,
)
from matmul_book.benchmark.timing import (
    BURST,
    METHOD,
    Contender,
    Regime,
    Uncaptured,
    compare,
    make_inputs,
    medians,
)
from matmul_book.dispatch import backends
from matmul_book.errors import CannotEstimate, Unavailable, UnsupportedInstruction
from matmul_book.general import portable_tilings
from matmul_book.gpu.probe import find_gpu
from matmul_book.ladder.versions import VERSIONS, Version, configure
from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.hardware import HOPPER, SM_80
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.timing.estimate import Estimate

SHAPES: tuple[Shape, ...] = (
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (16384, 16384, 8192),
    (8192, 8192, 1024),
)
ALL_SUITE_SHAPES = SUITE_SHAPES + UNALIGNED_SHAPES
B_ORDERS = ("C", "F")

_LONGEST_FOR_SLOW = 4096  # past this side, versions meant for lesser cards must be asked for
_SUSTAINED_IN_SUITE = SHAPES[:2]
_LONG_RUN = Regime(0.15, 0.0, 26)
_TRIAL = {"burst": Regime(0.002, 0.01, 3)}
_NO_GRAPH = " (with Python's time: it waits for the GPU or uses another stream, so has no graph)"
_LIBRARIES = (
    *("numpy", "numba", "numba-cuda", "torch", "triton"),
    *("nvidia-cublas", "nvidia-cublas-cu12"),
)

Chosen = Sequence[str | Version | None]
Each = Callable[[list[Measurement]], None]


def bench(
    versions: Chosen | None = None,
    shapes: Sequence[Shape] = SHAPES,
    b_orders: Sequence[str] = B_ORDERS,
    dtype: str = "bfloat16",
    each: Each = lambda measurements: None,
) -> Results:
    """Time versions beside cuBLAS on this machine's GPU. `each` gets each problem's results."""
    problems = _problems(shapes, b_orders, dtype)
    _require_able(_by_label(versions or ()), dtype)
    measurements: list[Measurement] = []
    for shape, order in problems:
        measurements += (new := time_ladder(shape, order, dtype, versions))
        each(new)
    return with_ladder(blank_results(), measurements)


def bench_suite(
    shapes: Sequence[Shape] = ALL_SUITE_SHAPES,
    b_orders: Sequence[str] = B_ORDERS,
    dtype: str = "bfloat16",
    each: Each = lambda measurements: None,
) -> Results:
    """Time the default path beside cuBLAS and, where it is installed, Triton."""
    measurements: list[Measurement] = []
    for shape, order in _problems(shapes, b_orders, dtype):
        measurements += (new := time_suite(shape, order, dtype))
        each(new)
    return with_suite(blank_results(), measurements)


def time_ladder(
    shape: Shape, b_order: str, dtype: str = "bfloat16", versions: Chosen | None = None
) -> list[Measurement]:
    """One problem. With no versions given: those that run here, and the default path."""
    arch, kind = find_gpu().arch, np.dtype(dtype)
    able = [v for v in VERSIONS.values() if arch.includes(v.needs_for(kind)) and not v.never_run]
    usual: list[Version | None] = [v for v in able if _is_usual(v, shape)]
    usual += [None] if arch.includes(portable_tilings.needs(kind, False)) else []
    samples = compare(_by_label(versions or usual), make_inputs(shape, b_order, dtype))
    return [Measurement(name, shape, dtype, b_order, **found) for name, found in samples.items()]


def time_suite(shape: Shape, b_order: str, dtype: str = "bfloat16") -> list[Measurement]:
    """One problem in bursts, and for the two large cubes under sustained load too."""
    inputs = make_inputs(shape, b_order, dtype)
    samples = compare({TUNED: None} | _best_triton(inputs), inputs, BURST)
    if shape in _SUSTAINED_IN_SUITE:
        for name, found in compare({TUNED: None}, inputs, {"sustained": _LONG_RUN}).items():
            samples[name] |= found
    return [
        Measurement(name, shape, dtype, b_order, found["burst"], found.get("sustained", ()))
        for name, found in samples.items()
    ]


def _best_triton(inputs: list[Any]) -> dict[str, Contender]:
    """Its fastest configuration in a short trial. It sits out where TMA cannot serve."""
    unaligned = any(max(x.stride()) * x.element_size() % 16 for x in inputs[0])
    if unaligned or not find_gpu().arch.has_wgmma:
        return {}
    try:
        from matmul_book.benchmark.triton_matmul import CONFIGURATIONS
    except ImportError as error:
        if error.name != "triton":
            print(f"Triton is left out, as this one is too old: {error}")
        return {}
    candidates = {str(x): x for x in CONFIGURATIONS}
    speeds = medians(compare(candidates, inputs, _TRIAL, check=lambda c: None))
    return {TRITON: candidates[max(candidates, key=speeds.__getitem__)]}


def blank_results() -> Results:
    """The card, the libraries and the method, with nothing measured yet."""
    method = METHOD | {"sustained, in the suite": _LONG_RUN}
    return Results(
        datetime.now(UTC).isoformat(timespec="seconds"),
        find_gpu().name,
        _libraries(),
        {name: asdict(regime) for name, regime in method.items()},
        {},
        (),
    )


def cases_of(name: str) -> list[Case]:
    """What a fingerprint of a version, of `TUNED` or of `SUITE` covers: what `record` times."""
    version = VERSIONS.get(name)
    arch = version.needs if version and version.needs.specific else HOPPER
    shapes = ALL_SUITE_SHAPES if name == SUITE else SHAPES
    return [
        Case(version, shape, order, arch=arch)
        for shape, order in product(shapes, B_ORDERS)
        if version is None or _is_usual(version, shape)
    ]


def _is_usual(version: Version, shape: Shape) -> bool:
    return max(shape) <= _LONGEST_FOR_SLOW or version.uses_tma


@cache
def _stamp(name: str) -> str:
    return stamp(name, cases_of(name))


def with_ladder(results: Results, measurements: Sequence[Measurement]) -> Results:
    """`results`, with these in place of its ladder, and the fingerprints that go with them."""
    known = *VERSIONS, TUNED
    new = {m.contender: _stamp(m.contender) for m in measurements if m.contender in known}
    kept = {name: x for name, x in results.fingerprints.items() if name not in known}
    return replace(results, measurements=tuple(measurements), fingerprints=new | kept)


def with_suite(results: Results, measurements: Sequence[Measurement]) -> Results:
    fingerprints = results.fingerprints | {SUITE: _stamp(SUITE)}
    return replace(results, suite=tuple(measurements), fingerprints=fingerprints)


class Timings(list[dict[str, Any]]):
    """Rows are always measurements. What could only be estimated is in `estimates`, by name."""

    def __init__(self, rows: Iterable[Any] = (), estimates: dict[str, Estimate] | None = None):
        super().__init__(rows)
        self.estimates = estimates or {}

    def _ipython_display_(self) -> None:
        """A notebook shows nothing more, since `timeit` has printed these rows."""


def timeit(
    *versions: str | Version | Function | None,
    shape: Shape = (4096, 4096, 4096),
    dtype: Any = None,
    args: Sequence[Any] | None = None,
    reference: Function | None = None,
    rival: Function | None = None,
    tolerance: float | None = None,
) -> Timings:
    """Check these kernels on this machine's GPU, and print their speed beside a rival's.

    It uses the benchmark's burst method. With no GPU for them, it says so, and prints estimates
    for an H100, which check no result. Functions then get NumPy's arrays.

    Args:
        versions: Versions; None for the default path, which it calls "tuned"; and operators and
            functions of your own, which "tuned" joins if they are alone. `f(a, b, c)` gets PyTorch
            tensors, and either returns a `Launch` that sets `c` to `a @ b`, or does so itself. It
            is captured in a CUDA graph, which leaves Python's time out. If it waits for the GPU,
            or strays from PyTorch's current stream, it is timed with no graph, and its line says
            so.
        shape: (M, N, K).
        dtype: The type of `a` and `b`: bfloat16, float16, float32, float64, float8_e4m3fn, int8, or
            "tf32". With the last three, `b` is column-major. `c` has the type that `matmul` gives.
            The default is bfloat16 (float16 on a T4).
        args: Arguments in place of `(a, b, c)`. Each function gets copies of the arrays, as
            PyTorch tensors. Its results are the arrays that it returns; or else those that an
            operator among them writes; or else the last array.
        reference: In place of `a @ b`: a function of the same arguments, whose results are right.
            If yours are NumPy's, so are its. It gives None for an array that is only scratch.
        rival: In place of cuBLAS: a function of the same arguments. It is the default reference.
        tolerance: How far an element may be from the reference's, as a share of that one's size
            plus the mean size. The default is 0.03 for bfloat16, 0.008 for float16, 1.4e-5 for
            float32 and 0 for integers.

    Returns:
        A row for each line: `name`, `microseconds`, `speedup` over any rival, whether it was timed
        in a `graph`, and for `a @ b` its `tflops`. An estimate is never a row: the list's
        `estimates` has those, by name.
    """
    size = checked_shape(shape)
    asked = None if dtype is None else format_named(dtype, size)
    ours, yours = _entrants(versions, asked)
    own_task = args is not None or reference is not None or rival is not None
    if own_task:
        require_own_task(versions, args, reference or rival, tolerance)
    elif tolerance is not None:
        raise TypeError("tolerance is for a reference of your own: `a @ b` has a proven bound")
    title = f"{name_shape(size)}{f' in {asked}' if asked else ''}"
    title = title if args is None else "Your arguments"
    try:
        gpu, kind = find_gpu(), asked or usual_type()
        if own_task:
            given = make_inputs(size, dtype=kind, sets=1)[0] if args is None else args
            rows = time_own_task(yours, given, reference, rival, tolerance)
        else:
            rows = _time_products(ours, yours, size, kind, bool(asked))
    except (Unavailable, UnsupportedInstruction) as error:
        print(f"Nothing was timed: {error if isinstance(error, Unavailable) else error.cause}.")
        print(f"{title}, estimated for an {estimating.CARD}, with no result checked:")
        kind = asked or estimating.USUAL_TYPE
        functions = {name: estimating.multiplying(x, kind) for name, x in ours.items()}
        if own_task:
            functions = {"rival": rival} if rival else {}
        return Timings((), _estimates(functions | yours, args, size, kind, own_task))
    print(f"{title}, timed on: {gpu.name}")
    for row in rows:
        line = f"{row['microseconds']:,.1f} µs" if own_task else f"{row['tflops']:.1f} TFLOP/s"
        if rival or not own_task:
            row["speedup"] = rows[0]["microseconds"] / row["microseconds"]
            line += f", {row['speedup']:.3f} {'times the speed of' if rival else 'of'} "
            line += rows[0]["name"]
        print(f"  {row['name']}: {line}{'' if row['graph'] else _NO_GRAPH}")
    return Timings(rows)


def _estimates(
    functions: dict[str, Function], args: Sequence[Any] | None, shape: Shape, kind: str, own: bool
) -> dict[str, Estimate]:
    try:
        given = estimating.named_arguments(args, shape, kind)
    except CannotEstimate as error:
        print(f"  Not estimated: {error}")
        return {}
    return estimating.print_estimates(functions, given, None if own else 2 * math.prod(shape))


def _time_products(
    ours: dict[str, Version | None],
    yours: dict[str, Function],
    shape: Shape,
    kind: str,
    asked: bool,
) -> Rows:
    """cuBLAS's row comes first."""
    _require_able(ours, FORMATS[kind].given)
    if asked:
        backends.gpu_with(portable_tilings.needs(np.dtype(FORMATS[kind].given), kind == TF32))
    inputs = make_inputs(shape, dtype=kind)
    options: dict[str, Any] = {"precision": TF32} if kind == TF32 else {}
    ready = {name: contender(name, x, inputs[0], **options) for name, x in yours.items()}
    return [
        {
            "name": name,
            "microseconds": 2e-6 * math.prod(shape) / speed,
            "tflops": speed,
            "graph": not isinstance(ready.get(name), Uncaptured),
        }
        for name, speed in medians(compare({**ours, **ready}, inputs, BURST, **options)).items()
    ]


def _entrants(
    given: Sequence[Any], kind: str | None
) -> tuple[dict[str, Version | None], dict[str, Function]]:
    """Our versions and the caller's functions, by label."""
    if any(isinstance(x, Launch) or hasattr(x, "py_func") for x in given):
        raise TypeError(
            "timeit needs several sets of arrays, so it takes neither a kernel nor a Launch: pass "
            "a function of the arrays that returns mb.Launch(kernel, grid, block, args)"
        )
    usual = "v4" if not given and kind in (None, "bfloat16", "float16") else None
    ours = _by_label([x for x in given if not callable(x)] or [usual])
    for version in filter(None, ours.values()):
        if kind and np.dtype(FORMATS[kind].given) not in version.dtypes:
            raise TypeError(
                f"{version.name} takes {' or '.join(map(str, version.dtypes))}, not {kind}; "
                "None is the default path, which takes every type"
            )
    yours: dict[str, Function] = {}
    for function in filter(callable, given):
        label, taken = name_of(function), [CUBLAS, *ours, *yours]
        yours[f"{label} #{len(taken)}" if label in taken else label] = function
    return ours, yours


def usual_type() -> str:
    """bfloat16, unless this GPU's tensor cores take only float16."""
    return "bfloat16" if find_gpu().arch.includes(SM_80) else "float16"


def _require_able(chosen: dict[str, Version | None], dtype: str) -> None:
    for version in filter(None, chosen.values()):
        backends.gpu_with(version.needs_for(np.dtype(dtype)))


def _problems(shapes: Sequence[Shape], b_orders: Sequence[str], dtype: str) -> list[Any]:
    if dtype not in ("bfloat16", "float16") or not set(b_orders) <= {*B_ORDERS}:
        raise ValueError("dtype is 'bfloat16' or 'float16', and each order of B is 'C' or 'F'")
    return [(checked_shape(shape), order) for shape in shapes for order in b_orders]


def checked_shape(shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or len(shape) != 3:
        raise ValueError(f"a shape is (M, N, K), not {shape!r}")
    m, n, k = (whole_number("a side of a shape", side) for side in shape)
    return m, n, k


def _by_label(versions: Chosen) -> dict[str, Version | None]:
    labelled: dict[str, Version | None] = {}
    for version in dict.fromkeys(None if x is None else configure(x) for x in versions):
        label = version.label if version else TUNED
        labelled[f"{label} #{len(labelled) + 1}" if label in labelled else label] = version
    return labelled


def _libraries() -> dict[str, str]:
    from matmul_book.gpu import assemble, driver

    versions = {"driver CUDA": f"{driver.version() // 1000}.{driver.version() % 1000 // 10}"}
    versions["ptxas"] = assemble.ptxas_version()
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions

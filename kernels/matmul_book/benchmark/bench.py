"""`bench`: the ladder beside cuBLAS, on a few large problems."""

import contextlib
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from matmul_book import backends
from matmul_book.benchmark.fingerprint import fingerprint
from matmul_book.benchmark.results import CUBLAS, Measurement, Results, Shape, name_shape
from matmul_book.benchmark.timing import METHOD, compare, make_inputs
from matmul_book.errors import Unavailable
from matmul_book.gpu.probe import find_gpu
from matmul_book.ladder.versions import VERSIONS, Version, configure
from matmul_book.layouts.arithmetic import whole_number

SHAPES: tuple[Shape, ...] = (
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (16384, 16384, 8192),
    (8192, 8192, 1024),
)
_LONGEST_FOR_V0 = 4096  # past this side, V0 is timed only when asked for by name
_LIBRARIES = ("numpy", "numba", "numba-cuda", "torch", "nvidia-cublas", "nvidia-cublas-cu12")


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
    gpu = find_gpu()
    for version in chosen.values():
        backends.gpu_with(version.needs)
    chosen = chosen or {name: v for name, v in VERSIONS.items() if gpu.arch.includes(v.needs)}
    measurements: list[Measurement] = []
    for shape, order in problems:
        slow_too = bool(versions) or max(shape) <= _LONGEST_FOR_V0
        timed = {label: v for label, v in chosen.items() if v.uses_tma or slow_too}
        if not timed:
            continue
        samples = compare(timed, make_inputs(shape, order, dtype))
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


def timeit(*versions: str | Version, shape: Shape = (4096, 4096, 4096)) -> None:
    """Check these versions on this machine's GPU, and print their speed beside cuBLAS's.

    It uses the benchmark's burst method, in bfloat16. With no GPU for them, it says so.
    """
    chosen, size = _by_label(versions or ("v4",)), _shape(shape)
    try:
        for version in chosen.values():
            gpu = backends.gpu_with(version.needs)
        samples = compare(chosen, make_inputs(size), {"burst": METHOD["burst"]})
    except Unavailable as error:
        print(f"Nothing was timed: {error}.")
        return
    speeds = {name: statistics.median(found["burst"]) for name, found in samples.items()}
    print(f"{name_shape(size)}, timed on: {gpu.name}")
    for name, speed in speeds.items():
        print(f"  {name}: {speed:.1f} TFLOP/s, {speed / speeds[CUBLAS]:.3f} of cuBLAS")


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


def _libraries() -> dict[str, str]:
    from matmul_book.gpu import assemble, driver

    versions = {"driver CUDA": f"{driver.version() // 1000}.{driver.version() % 1000 // 10}"}
    versions["ptxas"] = assemble.ptxas_version()
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions

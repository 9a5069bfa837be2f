"""How long the simulator takes with all its checks on, and the estimate. Run it as a module."""

import time

import numpy as np

from matmul_book.benchmark.estimating import launches_of, multiplying, named_arguments
from matmul_book.checking import check
from matmul_book.dispatch.gemm.api import matmul
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import BFLOAT16
from matmul_book.running import estimate

_TRIES = 3


def seconds(version: str | None, side: int) -> float:
    """The least processor time of a few tries at a cube of this side."""
    a, b = np.random.default_rng(0).normal(size=(2, side, side)).astype(BFLOAT16)
    times = []
    for _ in range(_TRIES):
        start = time.process_time()
        c = matmul(a, b, version=version, backend="simulator")
        times.append(time.process_time() - start)
        check(c, a, b)
    return min(times)


def seconds_to_estimate(version: str | None) -> float:
    """The processor time of a first estimate at 4096³."""
    start, multiply = time.process_time(), multiplying(configure(version) if version else None)
    estimate(launches_of(multiply, named_arguments(None, (4096, 4096, 4096))))
    return time.process_time() - start


if __name__ == "__main__":
    for version, side in ("v4", 512), (None, 512), ("p3", 256), ("v0", 32):
        print(f"{version or 'default'} at {side}³: {seconds(version, side):.1f} s", flush=True)
    for version in "v0", "v0_registers", "v1", "v4", "v6", "p3", None:
        print(f"{version or 'default'}, estimated at 4096³: {seconds_to_estimate(version):.1f} s")

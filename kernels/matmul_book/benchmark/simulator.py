"""How long the simulator takes, on one core with all its checks on. Run it as a module."""

import time

import numpy as np

from matmul_book.checking import check
from matmul_book.dispatch.gemm.api import matmul
from matmul_book.layouts.dtypes import BFLOAT16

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


if __name__ == "__main__":
    for version, side in ("v4", 512), (None, 512), ("p3", 256), ("v0", 32):
        print(f"{version or 'default'} at {side}³: {seconds(version, side):.1f} s", flush=True)

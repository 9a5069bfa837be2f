"""Exercises that ask for a kernel in another language to be written in ours."""

from typing import Any

import numpy as np

from matmul_book.exercises.judging import Simulated, demand, integers, launcher, produces
from matmul_book.layouts.dtypes import FLOAT32


def from_cuda(kernel: Any) -> Simulated:
    for shape in (3, 70), (2, 20):
        x = integers(shape, FLOAT32) - np.arange(shape[0], dtype=FLOAT32)[:, None]
        run = produces(x.sum(1), launcher(kernel, len(x), 32), x)
    reads = [cost for (_, what), cost in run.trace.sectors().items() if what.startswith("read")]
    shared = any(cost.fewest > cost.requests for cost in reads)  # one lane's read is one sector
    demand(shared, "the lanes should share the row between them")
    return Simulated("A warp sums a row. Softmax and layer norm are built on this.", run)


def from_triton(kernel: Any) -> Simulated:
    (a, x), (b, y) = integers((2, 64, 32)), integers((2, 32, 48))
    launch_of = launcher(kernel, 1, 128, a.shape, b.shape, x.shape, y.shape)
    run = produces(a @ b + x @ y, launch_of, a, b, x, y)
    run.require_tensor_cores()
    return Simulated("The buffers, the barrier and the waits are what Triton writes for you.", run)

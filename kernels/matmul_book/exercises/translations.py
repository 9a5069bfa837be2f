"""Exercises that ask for a kernel in another language to be written in ours."""

from typing import Any

import numpy as np

from matmul_book.exercises.judging import Simulated, demand, integers, produces
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.parts import Launch, TensorMap


def from_cuda(kernel: Any) -> Simulated:
    for shape in (3, 70), (2, 20):
        x = integers(shape, FLOAT32) - np.arange(shape[0], dtype=FLOAT32)[:, None]
        run = produces(x.sum(1), lambda *arrays: Launch(kernel, len(arrays[0]), 32, arrays), x)
    reads = [cost for (_, what), cost in run.trace.sectors().items() if what.startswith("read")]
    shared = any(cost.fewest > cost.requests for cost in reads)  # one lane's read is one sector
    demand(shared, "the lanes should share the row between them")
    return Simulated("A warp sums a row. Softmax and layer norm are built on this.", run)


def from_triton(kernel: Any) -> Simulated:
    def launch_of(*arrays: Any) -> Launch:
        return Launch(kernel, 1, 128, (*(TensorMap(x, x.shape) for x in arrays[:4]), arrays[4]))

    (a, x), (b, y) = integers((2, 64, 32)), integers((2, 32, 48))
    run = produces(a @ b + x @ y, launch_of, a, b, x, y)
    run.require_tensor_cores()
    return Simulated("The buffers, the barrier and the waits are what Triton writes for you.", run)

"""A trace counts a part's arithmetic on floats as it does a kernel's, however it is done."""

import operator

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.ptx.arithmetic import exp, fma, maximum, select
from matmul_book.ptx.global_memory import load_element, load_four
from matmul_book.ptx.part import collective, repeat
from matmul_book.ptx.threads import exchange, thread_index

THREADS = 128


def counted(kernel):
    """The operations of each thread, and what thread 0 stored. Its number is 3."""
    x = np.full(4 * THREADS, 3, np.float32)
    out = np.zeros(THREADS, np.float32)
    trace = mb.simulate(mb.Launch(cuda.jit(kernel), 1, THREADS, (x, out)))
    return trace.operations["ordinary"] / THREADS, out[0]


def helper(x):
    return x * x


def accumulates(x):
    total = 0.0
    for _ in range(3):
        total += x
    return total


@pytest.mark.parametrize(
    ("function", "count", "want"),
    [
        (lambda x: x * x + x, 2, 12),
        (lambda x: 1 - np.float32(2) * x, 2, -5),
        (lambda x: abs(-x / 3) * 2, 1, 2),
        (lambda x: helper(helper(x)), 2, 81),
        (lambda x: sum([x, x]) + operator.mul(x, x), 4, 15),
        (accumulates, 3, 9),
        (lambda x: repeat(2, helper, x), 2, 81),
        (lambda x: fma(x, x, x) - 1, 3, 11),
        (lambda x: maximum(x, 4.0) * select(x > 0, x, 0.0), 1, 12),
        (lambda x: exp(x - 3), 2, 1),
        (lambda x: exchange(exchange(x, 1), 1) * 2, 1, 6),
        (lambda x: thread_index() * 2 + 1, 0, 1),
    ],
)
@pytest.mark.parametrize("way", ["given", "loaded", "collective", "collective and the same"])
def test_arithmetic_on_a_number(function, count, want, way):
    def body(g_x, x):
        return function(x if way != "loaded" else load_element(g_x.address_of(0), g_x.dtype))

    made = collective(THREADS)(body) if way.startswith("collective") else parts.part(body)
    differ = way == "collective"

    def kernel(g_x, g_out):
        t = cuda.threadIdx.x
        g_out[t] = made(g_x, np.float32(3 + t) if differ else g_x[t])

    assert counted(kernel) == (count, want)


class Pair(parts.Part):
    def __init__(self, low, high):
        self.low, self.high = low, high

    def product(self):
        return self.low * self.high


@parts.part
def dot(four, g_x):
    others = load_four(g_x.address_of(0), g_x.dtype)
    return four[0] * others[0], sum(x * x for x in others[1:] + four[1:])


def test_tuples_and_fields_count_and_a_kernel_counts_each_once():
    def kernel(g_x, g_out):
        x = g_x[0]
        first, rest = dot((x, x, x, x), g_x)
        pair = Pair(first, rest)
        g_out[cuda.threadIdx.x] = pair.product() + pair.low * pair.high + pair.low

    assert counted(kernel) == (1 + 12 + 1 + 3, 2 * 9 * 54 + 9)


@parts.part
def doubled_and_raised(r_tile):
    return (2 * r_tile + 1).map(helper)


@collective(THREADS)
def the_same_together(r_tile):
    return doubled_and_raised(r_tile)


@pytest.mark.parametrize("made", [doubled_and_raised, the_same_together])
def test_a_register_tile_counts_for_each_of_its_elements(made):
    def kernel(g_x, g_out):
        r_tile = parts.zero_accumulator(64, 8) + np.float32(1 + cuda.threadIdx.x // 64)
        g_out[cuda.threadIdx.x] = (made(made(r_tile)) - 1.0).row_sum()[0]

    # A thread has two numbers of each of two rows, and shares each row with three other lanes.
    assert counted(kernel) == (4 * (1 + 3 + 3 + 1) + 2 * (1 + 2), 8 * 360)

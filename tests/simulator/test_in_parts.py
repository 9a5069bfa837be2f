"""Arithmetic in a reader's part is the GPU's, and what the compiler refuses is refused."""

import linecache
import math

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts


def launch_of(expression, x):
    source = f"(lambda x: x if x < 1 else 7, lambda x: {expression})[1]"
    name = f"<{source}>"
    linecache.cache[name] = len(source), None, [source], name
    inner = parts.part(eval(compile(source, name, "eval"), {"math": math}))
    outer = parts.part(lambda x: inner(x))

    def kernel(g_x, g_out):
        g_out[0] = outer(g_x[0])

    return mb.Launch(cuda.jit(kernel), 1, 1, (np.array([x]), np.zeros(1)))


CASES = [
    ("x * x", np.float16(300), 90000),
    ("x", 0.1, float(np.float32(0.1))),
    ("x if x > 1 else 0.1", np.float32(0), float(np.float32(0.1))),
    ("1 / (1 + math.exp(-x))", np.float32(-1000), 0),
    ("math.log(x)", np.float32(0), -math.inf),
    ("1 / x", np.int32(0), math.inf),
    ("(x << 24) >> 24", np.int32(200), -56),
    ("~x + x**2", np.int32(3), 5),
]


@pytest.mark.parametrize("backend", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("expression", "x", "want"), CASES)
def test_it_gives_what_the_card_does(expression, x, want, backend):
    mb.run(launch := launch_of(expression, x), backend=backend)
    assert launch.args[1][0] == want


@pytest.mark.compiler
def test_a_lambda_may_choose_and_is_told_from_another_on_its_line():
    ptx = mb.compile_report(launch_of("x if x > 1 else 0.25", np.float32(0))).ptx
    assert "0f3E800000" in ptx or "0d3FD0000000000000" in ptx


@pytest.mark.parametrize(
    ("expression", "x"),
    [("7 // x", -2), ("7 % x", 0), ("x // 2", 1.0), ("x**0.5", 4.0), ("math.atan2(x, 1)", 1.0)],
)
def test_what_the_card_would_get_wrong_or_the_compiler_refuse(expression, x):
    with pytest.raises((TypeError, ValueError), match=r"a part(?s:.*)Fix: do that in the kernel"):
        mb.simulate(launch_of(expression, x))

"""How the tuned kernel reads the bias and c, in each kind of tile."""

import numpy as np
import pytest

import matmul_book as mb
from general.test_choosing import planned
from matmul_book.dispatch.gemm import api
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general.tuning import Choice
from support import on_both

TILES = [
    Choice(64, 80),
    Choice(128, 48, alternate=True),
    Choice(64, 40, swap=True),
    pytest.param(Choice(256, 144), marks=pytest.mark.not_quick),
]


@on_both
@pytest.mark.parametrize("choice", TILES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "order"), [("f2", "f2", "C"), (mb.bfloat16, "f4", "F")]
)
def test_each_element_gets_its_own_bias_and_c(dtype, out_dtype, order, choice, backend):
    rng = np.random.default_rng(0)
    a, b, c, bias = (rng.integers(-4, 5, x) for x in [(72, 16), (16, 152), (72, 152), 152])
    want = np.maximum(a @ b + 2 * c + 8 * bias, 0)
    a, b, c, bias = (x.astype(dtype, order) for x in (a, b, c, 8 * bias))
    request = Request.of(a, b, None, c, bias, beta=2, activation="relu", out_dtype=out_dtype)
    np.testing.assert_array_equal(api.compute(request, choice, backend), want)


@pytest.mark.compiler
def test_a_thread_loads_two_biases_a_slice_and_c_by_the_word():
    c, bias = np.empty((512, 512), "f2"), np.empty(512, "f2")
    (launch,), _ = planned((512,) * 3, "f2", choice=Choice(), c=c, beta=1, bias=bias)
    ptx = mb.compile_report(launch).ptx
    slices, sums = 256 // 64, 128
    assert (ptx.count("ld.global.b16"), ptx.count("ld.global.s32")) == (2 * slices, sums // 2)
    assert ptx.count("prefetch.global.L2") == 2 * (sums * 2 // 32)  # the first tile's, and the next

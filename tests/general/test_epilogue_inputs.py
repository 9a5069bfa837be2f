"""How the tuned kernel reads the bias and c, in each kind of tile."""

import numpy as np
import pytest

import matmul_book as mb
from general.test_choosing import planned
from matmul_book.dispatch import repacking
from matmul_book.dispatch.gemm import api, plan
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general.tuning import Choice
from matmul_book.simulator.workspace import Workspace
from support import on_both

TILES = [
    Choice(64, 80),
    Choice(128, 48, alternate=True),
    Choice(64, 40, swap=True),
    pytest.param(Choice(256, 144), marks=pytest.mark.not_quick),
]
# The tiles of these clusters differ in how many steps of c they need.
IN_TURN = [
    (Choice(64, 80, "ab"), "f2"),
    (Choice(64, 80, "abb"), "f2"),
    (Choice(64, 80, "aab"), "f2"),
    (Choice(128, 256, "b"), "f2"),
    (Choice(128, 72, "aa", swap=True), "f2"),
    (Choice(64, 80, "a", depth=2), "f2"),
    (Choice(256, 144), "f4"),  # it loads more of B's columns than its accumulator has
]


def small_integers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape) for shape in shapes]


@on_both
@pytest.mark.parametrize("choice", TILES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "c_dtype", "order"), [("f2", "f2", "C"), ("f2", "f4", "C"), (mb.bfloat16, "f4", "F")]
)
def test_each_element_gets_its_own_bias_and_c(dtype, c_dtype, order, choice, backend):
    a, b, c, bias = small_integers((72, 16), (16, 152), (72, 152), 152)
    want = np.maximum(a @ b + 2 * c + 8 * bias, 0)
    a, b, bias = (x.astype(dtype, order) for x in (a, b, 8 * bias))
    c = c.astype(c_dtype, order)
    request = Request.of(a, b, None, c, bias, beta=2, activation="relu", out_dtype=c_dtype)
    np.testing.assert_array_equal(api.compute(request, choice, backend), want)


@on_both
@pytest.mark.not_quick
@pytest.mark.parametrize(("choice", "c_dtype"), IN_TURN, ids=str)
def test_c_is_updated_in_place_by_blocks_with_several_tiles(choice, c_dtype, backend):
    count = 150 if backend == "gpu" else 2
    a, b, c = small_integers((count, 136, 136), (count, 136, 272), (count, 136, 272))
    want = a.astype(float) @ b - c
    a, b, c = a.astype("f2"), b.astype("f2"), c.astype(c_dtype)
    request = Request.of(a, b, c, c, beta=-1)
    if backend == "gpu":
        api.compute(request, choice, backend)
    else:  # a card with room for one cluster
        problem = request.problem
        space = Workspace(multiprocessors=2 ** len(choice.shares))
        repacking.multiply(space, plan.family_on(space.arch, problem, choice), problem)
    np.testing.assert_array_equal(c, want)


@pytest.mark.compiler
def test_a_thread_loads_two_biases_a_slice_and_none_of_c():
    c, bias = np.empty((512, 512), "f2"), np.empty(512, "f2")
    (launch,), _ = planned((512,) * 3, "f2", choice=Choice(), c=c, beta=1, bias=bias)
    report, slices = mb.compile_report(launch), 256 // 64
    assert report.ptx.count("ld.global") == 2 * slices
    assert (report.spill_bytes, report.warnings) == (0, ())

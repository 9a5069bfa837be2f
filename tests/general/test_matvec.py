"""Products in which A has one row, or B one column."""

import random

import numpy as np
import pytest

import matmul_book as mb
from general.test_any_pitch import TF32, among_nans, launches_of, run_all
from general.test_choosing import planned
from general.test_portable_gemm import simulate_as, whole
from matmul_book.dispatch.gemm import plan
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general import hopper, matvec, matvec_cost
from matmul_book.layouts.hardware import HOPPER
from support import assert_same, on_both

# A type, the order of the matrix, the elements between its lines, and what one load reads of it.
CASES = [
    ("f2", "F", 0, (8, 1)),
    ("f2", "C", 0, (1, 8)),
    (mb.bfloat16, "C", 1, (1, 1)),
    ("f4", "F", 0, (4, 1)),
    ("f4", "F", 3, (1, 1)),
    ("f4", "C", 0, (1, 4)),
    ("f8", "F", 1, (1, 1)),
    ("f8", "C", 0, (1, 1)),
]
each_case = pytest.mark.parametrize(("dtype", "order", "gap", "load"), CASES)


def multiply(a, b, out, members, splits, backend, long=0, **options):
    """Returns the kernel's settings."""
    problem = Request.of(a, b, out, **options).with_result()[0].merged()
    cfg = matvec.settings(matvec.with_one_row(problem))[long]
    family = plan.as_vector(matvec.Pick(cfg, min(members, cfg.threads), splits))
    run_all(launches_of(family, a, b, out, **options)[1], backend)
    return cfg


def check(case, n, k, members, splits, backend, long=0):
    dtype, order, gap, load = case
    a, b = among_nans((1, k), dtype, "C", 0)[0], among_nans((k, n), dtype, order, gap)[0]
    (out, memory), bias = among_nans((1, n), dtype, "C", 1), np.arange(n).astype(dtype)
    cfg = multiply(a, b, out, members, splits, backend, long, bias=bias)
    assert (cfg.rows, cfg.cols) == load
    assert_same(out, (a.astype(float) @ b.astype(float) + bias.astype(float)).astype(dtype))
    assert np.isnan(memory).sum() == memory.size - out.size


@each_case
def test_nothing_outside_the_arrays_is_used(dtype, order, gap, load):
    members = 64 if gap else 4
    check((dtype, order, gap, load), 8, 136, members, 1 + (order == "C"), "simulator")


@pytest.mark.gpu
@each_case
def test_each_team_on_the_card(dtype, order, gap, load):
    for i in range(18):
        splits = (1, 3, 1, 48)[i % 4]
        check((dtype, order, gap, load), 328, 2408, 2 ** (i % 9), splits, "gpu", long=i // 9)


@on_both
@pytest.mark.parametrize(("n", "splits"), [(1, 1), (1, 2), (3, 1), (4, 2)])
def test_a_batch_with_any_strides_and_the_whole_epilogue(n, splits, backend):
    a, b = whole((3, 10, 40), "f4")[:, ::2, ::-2], whole((3, 20, 4), "f4")[..., :n]
    c, bias = whole((3, 5, n), "f4"), np.arange(n, dtype="f4")
    scale = np.float32([[1], [2], [3], [4], [5]])
    want = np.maximum(2 * (scale * a) @ b + 3 * c + bias, 0)
    options = {"alpha": 2, "beta": 3, "scale_a": scale, "bias": bias, "activation": "relu"}
    multiply(a, b, c, 2, splits, backend, c=c, **options)
    assert_same(c, want)


@on_both
def test_the_loads_past_the_end_of_k_add_nothing_even_to_an_infinity(backend):
    a, b, out = np.ones((1, 5), "f4"), np.ones((5, 3), "f4"), np.zeros((1, 3), "f4")
    b[-1, 0] = np.inf
    multiply(a, b, out, 4, 1, backend)
    assert out.tolist() == [[np.inf, 5, 5]]


@on_both
def test_float64_keeps_every_bit_from_thread_to_thread(backend):
    (a, b), out = np.random.default_rng(0).normal(size=(2, 1, 300)), np.zeros((1, 1))
    multiply(a, b.T, out, 128, 1, backend)
    np.testing.assert_allclose(out, a @ b.T, rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("shape", "dtype", "orders", "count", "options"),
    [
        ((1, 1954, 6995), "f4", "FF", 1, TF32),
        ((1, 4096, 4096), "f2", "CF", 1, {}),
        ((4659, 1, 5213), "f4", "CC", 1, {}),
        ((1, 1, 99), "f4", "CF", 14582, {}),
        ((4, 8, 8), "f4", "CF", 10193, {}),
        ((1, 256, 192), "f8", "CF", 1, {}),
    ],
)
def test_one_launch_is_enough_and_nothing_is_copied(shape, dtype, orders, count, options):
    launches, scratch = planned(shape, dtype, orders, count, **options)
    assert ([x.kernel for x in launches], scratch) == ([matvec.kernel], [])


@pytest.mark.parametrize(("dtype", "orders"), [("f2", "CC"), ("i1", "CF")])
def test_what_stays_with_tiles(dtype, orders):
    assert planned((1, 4096, 4096), dtype, orders)[0][0].kernel is hopper.kernel


@pytest.mark.parametrize("seed", range(20))
def test_no_thread_has_a_long_sum(seed):
    rng = random.Random(seed)
    n, k = int(2 ** rng.uniform(0, 12)), int(2 ** rng.uniform(12, 22))
    a, b = np.empty((1, k), "f4"), np.broadcast_to(np.empty(n, "f4"), (k, n))
    problem = Request.of(a, b).with_result()[0].merged()
    _, members, splits = matvec_cost.choose(problem, HOPPER, 132)
    assert k <= members * splits * problem.longest_sum


@pytest.mark.compiler
@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", "f2"), ("sm_75", "f8"), ("sm_120", "f4")])
def test_it_compiles_for_other_cards(arch, dtype, monkeypatch):
    simulate_as(arch, monkeypatch)
    (launch,), _ = planned((1, 512, 512), dtype)
    assert launch.kernel is matvec.kernel
    assert mb.compile_report(launch, arch).spill_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_through_matmul(seed):
    rng = random.Random(seed)
    n, k = (int(2 ** rng.uniform(0, 12)) for _ in range(2))
    dtype = rng.choice(["f2", "f4", "f8"])
    x, w = (np.random.default_rng(seed).normal(size=size).astype(dtype) for size in (k, (k, n)))
    w = np.asarray(w, order=rng.choice("CF"))
    mb.check(mb.matmul(x[None], w, backend="gpu"), x[None], w)
    mb.check(mb.matmul(w.T, x, backend="gpu")[:, None], w.T, x[:, None])

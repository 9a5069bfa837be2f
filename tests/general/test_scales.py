"""`scale_a` and `scale_b`, in the tuned kernel, the portable one, and the one that adds splits."""

import numpy as np
import pytest

import matmul_book as mb
from dispatch.test_gemm import few_multiprocessors, whole
from general.test_choosing import planned
from general.test_portable_gemm import simulate_as
from matmul_book.dispatch.gemm import api, plan
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general.tuning import Choice
from matmul_book.gpu.probe import ARCH_VARIABLE
from matmul_book.layouts.hardware import SM_75, SM_80
from matmul_book.simulator.workspace import Workspace
from support import assert_same, on_both

E4M3 = mb.float8_e4m3fn


def scales(shape, seed=0, dtype="f4"):
    """Eighths, so that each product is exact, and a scale from the wrong place shows."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(1, 32, shape) / 8, dtype)


def exact(a, b, scale_a=1, scale_b=1):
    return (scale_a * a.astype("f8")) @ (scale_b * b.astype("f8"))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize(
    ("choice", "dtype", "out_dtype"),
    [
        (Choice(64, 80), "i1", "f4"),  # some stores are deferred
        (Choice(64, 16, "b"), "u1", mb.bfloat16),
        (Choice(256, 16), E4M3, mb.bfloat16),
        (Choice(64, 80, swap=True), E4M3, "f2"),
        (Choice(64, 16, alternate=True), "f2", "f4"),
        (Choice(64, 16, splits=2), "i1", "f2"),
        (Choice(64, 16, swap=True, splits=2), E4M3, "f4"),
    ],
    ids=str,
)
def test_each_row_and_column_gets_its_own(choice, dtype, out_dtype, backend, monkeypatch):
    monkeypatch.setattr(Workspace, "__init__", few_multiprocessors)
    m, n = (min(choice.tile_m + 5, 250), choice.tile_n + 3)[:: -1 if choice.swap else 1]
    a, b = whole((m, 144), dtype), whole((144, n), dtype)
    given = {"scale_a": scales((m, 1)), "scale_b": scales((n,))}
    got = api.compute(Request.of(a, b, out_dtype=out_dtype, **given), choice, backend)
    assert_same(got, exact(a, b, **given).astype(out_dtype))


@on_both
@pytest.mark.parametrize(
    ("first", "second", "of_a", "of_b"),
    [
        ((9, 16), (16, 8), (), ()),
        ((9, 16), (16, 8), (9, 1), None),
        ((9, 16), (16, 8), None, (1, 8)),
        ((9, 16), (16, 8), (1,), 0.75),
        ((9, 16), (16, 8), 0.5, -3),
        ((2, 9, 16), (16, 8), (2, 9, 1), (8,)),
        ((2, 9, 16), (2, 16, 8), (9, 1), (2, 1, 8)),
        ((2, 1, 16), (16, 8), (2, 1, 1), (2, 1, 8)),  # one B, but not one tall product
        ((16,), (16, 8), (), (8,)),
        ((9, 16), (16,), (9, 1), ()),
        ((9, 0), (0, 8), (9, 1), (8,)),
    ],
    ids=str,
)
def test_each_form_of_scale(first, second, of_a, of_b, backend):
    a, b = whole(first, "i1"), whole(second, "i1", 1)
    pairs = enumerate({"scale_a": of_a, "scale_b": of_b}.items())
    given = {k: scales(x, i) if type(x) is tuple else x for i, (k, x) in pairs if x is not None}
    assert_same(mb.gemm(a, b, backend=backend, **given), exact(a, b, **given).astype("f4"))


def whole_formula(dtype, out_dtype, shape, backend):
    (m, n, k), kind = shape, "f8" if dtype == "f8" else "f4"
    a, b, c = whole((m, k), dtype), whole((k, n), dtype), whole((m, n), "f2")
    given = {"scale_a": scales((m, 2), dtype="f2")[::-1, :1], "scale_b": scales((n,), dtype=kind)}
    out = np.empty((n, m), out_dtype).T
    mb.gemm(
        a, b, c, alpha=0.5, beta=-2, bias=c[0], activation="relu", out=out, backend=backend, **given
    )
    want = exact(a, b, **given) / 2 - 2 * c + c[0]
    assert_same(out, np.maximum(want, 0).astype(out_dtype))


each_card = pytest.mark.parametrize(
    ("arch", "dtype", "out_dtype"),
    [
        ("sm_75", "i1", "f4"),
        ("sm_75", "i1", "f2"),
        ("sm_89", E4M3, mb.bfloat16),
        ("sm_90a", "f8", "f8"),
        ("sm_90a", "i1", "f4"),
    ],
)


@each_card
def test_the_scales_come_before_the_other_terms(arch, dtype, out_dtype, monkeypatch):
    simulate_as(arch, monkeypatch)
    whole_formula(dtype, out_dtype, (16, 13, 19), "simulator")


@pytest.mark.gpu
@each_card
def test_the_same_on_the_card(arch, dtype, out_dtype, monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, arch)
    whole_formula(dtype, out_dtype, (1504, 1701, 200), "gpu")


@on_both
def test_integers_are_summed_exactly_and_then_rounded(backend):
    a = np.full((1, 2064), 127, "i1")
    b = np.where(np.arange(2064) < 1032, 127, -127).astype("i1")[:, None]
    b[-1] = -126
    assert mb.gemm(a, b, scale_a=1, backend=backend).tolist() == [[127.0]]


@on_both
def test_a_scale_may_lie_in_out(backend):
    a, b, out = whole((72, 16), "i1"), whole((16, 8), "i1"), scales((72, 8))
    want = exact(a, b, out[:, :1], out[0]).astype("f4")
    assert_same(mb.gemm(a, b, scale_a=out[:, :1], scale_b=out[0], out=out, backend=backend), want)


def test_with_alpha_0_the_scales_are_not_read():
    a, nan = whole((8, 8), "i1"), np.full((), np.nan, "f4")
    assert_same(mb.gemm(a, a, alpha=0, scale_a=nan, scale_b=np.inf), np.zeros((8, 8), "f4"))


def test_a_bfloat16_result_needs_a_card_that_has_it():
    a = whole((8, 8), "i1")
    problems = [Request.of(a, a, scale_a=2, out_dtype=x).problem for x in (None, mb.bfloat16)]
    assert [plan.needs(problem, None) for problem in problems] == [SM_75, SM_80]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"scale_a": scales((8,))}, ValueError, r"each row of a has shape \(8, 1\)"),
        ({"scale_a": scales((8, 24))}, ValueError, "cannot vary along K"),
        ({"scale_b": scales((16, 1))}, ValueError, r"each column of b has shape \(1, 16\)"),
        ({"scale_b": scales((2, 1, 16))}, ValueError, r"scale_b has shape \(2, 1, 16\)"),
        ({"scale_b": np.ones(16)}, TypeError, "scale_b is float64, and a scale for int8 must be"),
        ({"scale_a": [1.0]}, TypeError, "scale_a must be a NumPy"),
        ({"scale_a": 1e39}, ValueError, "scale_a is 1e.39, which is too large"),
        ({"scale_a": 1e30, "scale_b": 1e30}, ValueError, r"alpha \* scale_a \* scale_b is"),
        ({"scale_a": 2, "bias": np.ones(16, "i4")}, TypeError, "added to scaled products of int8"),
        ({"scale_a": 2, "out": np.ones((8, 16), "i4")}, TypeError, "of int8 give float32, b"),
        ({}, TypeError, "with scale_a or scale_b, they give floats"),
    ],
)
def test_a_bad_scale_is_refused_before_anything_is_written(change, error, words):
    out = np.full((8, 16), 7, "f4")
    with pytest.raises(error, match=words):
        mb.gemm(whole((8, 24), "i1"), whole((24, 16), "i1"), **{"out": out} | change)
    assert (out == 7).all()


@pytest.mark.compiler
@pytest.mark.parametrize(("dtype", "activation"), [(E4M3, None), ("i1", "gelu")])
def test_the_scales_are_loaded_before_the_mainloop_and_nothing_spills(dtype, activation):
    given = {"scale_a": np.empty((4096, 1), "f4"), "scale_b": np.empty(4096, "f4")}
    (launch,), _ = planned(
        (4096,) * 3, dtype, out_dtype=mb.bfloat16, activation=activation, **given
    )
    report = mb.compile_report(launch)
    assert (report.spill_bytes, report.warnings) == (0, ())
    assert 0 < report.ptx.rindex("ld.global") < report.ptx.index("wgmma.mma_async")

"""float32 from three bfloat16 terms."""

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.benchmark.cases import Case
from matmul_book.general import bf16x6, portable, split_k
from support import assert_same, on_both

BF16X6 = {"precision": "bf16x6"}


@pytest.fixture(autouse=True)
def short_sums(monkeypatch):
    """They are quicker to simulate."""
    monkeypatch.setattr(bf16x6, "SHORTEST_K", 256)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def in_float32(a, b):
    """One term after another, as a plain kernel adds them."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for x, y in zip(a.T.astype(float), b.astype(float), strict=True):
            total = (total + np.outer(x, y)).astype(np.float32)
    return total


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize(
    ("orders", "kind"), [("CC", np.positive), ("CF", abs), ("FC", lambda x: x**9)]
)
def test_it_is_more_accurate_than_plain_float32(orders, kind, backend):
    sides = zip((normal(9, 1021), normal(1021, 13)), orders, strict=True)
    a, b = (kind(x).copy(order) for x, order in sides)
    exact, got = a.astype(float) @ b, mb.gemm(a, b, **BF16X6, backend=backend)
    assert np.linalg.norm(got - exact) < np.linalg.norm(in_float32(a, b) - exact)
    mb.check(got, a, b, **BF16X6)


@on_both
def test_all_24_bits_are_kept(backend):
    a, ones = normal(5, 256), np.eye(256, 8, -100, np.float32)
    assert_same(mb.gemm(a, ones, **BF16X6, backend=backend), a[:, 100:108])
    assert_same(mb.gemm(ones.T, a.T, **BF16X6, backend=backend), a[:, 100:108].T)


@pytest.mark.not_quick
@on_both
def test_the_ends_of_the_range_come_out_as_in_float32(backend):
    a, b, limits = normal(7, 256), normal(256, 6), np.finfo(np.float32)
    a[0, 3], a[1, 4], a[2, 5], a[3, 6] = np.inf, -np.inf, np.nan, limits.max
    a[4] *= 2.0**-130  # subnormal
    a[5] *= 2.0**-118  # normal, but its third term is not
    b[3, 0], b[4, 1], b[:, 2] = 0, 1, b[:, 2] * 2.0**100
    got, want = mb.gemm(a, b, **BF16X6, backend=backend), in_float32(a, b)
    assert 0 < np.isinf(want[3]).sum() < 6
    np.testing.assert_array_equal(got[:4], want[:4])
    exact = a[4:].astype(float) @ b
    np.testing.assert_allclose(got[4:], exact, rtol=2e-6, atol=limits.smallest_subnormal)


@pytest.mark.not_quick
@on_both
def test_batches_splits_and_the_epilogue(backend, monkeypatch):
    a, b, c, bias = (np.round(4 * normal(*x)) for x in ((2, 3, 280), (2, 280, 5), (2, 3, 5), (5,)))
    terms = {"alpha": 2, "beta": -3, "bias": bias, "activation": "relu"}
    for splits in 1, 2:
        monkeypatch.setattr(bf16x6, "splits_for", lambda *_, splits=splits: splits)
        got = mb.gemm(a, b, c, **terms, **BF16X6, backend=backend)
        assert_same(got, np.maximum(2 * a @ b - 3 * c + bias, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(300, 515, 777), (1, 1, 4099), (64, 64, 10**6), (2050, 1, 256)])
def test_larger_shapes(shape):
    a, b = abs(normal(shape[0], shape[2])), abs(normal(shape[2], shape[1]))
    np.testing.assert_allclose(mb.gemm(a, b, **BF16X6, backend="gpu"), a.astype(float) @ b, 1e-6)


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((4096, 4096, 4096), [bf16x6.cut, bf16x6.cut, bf16x6.kernel]),
        ((128, 128, 4096), [bf16x6.cut, bf16x6.cut, bf16x6.kernel, split_k.kernel]),
        ((4096, 4096, 252), [portable.kernel]),
    ],
)
def test_what_is_launched(shape, kernels):
    launches = Case(None, shape, dtype="float32", options=BF16X6).launches()
    assert [x.kernel for x in launches] == kernels


@pytest.mark.compiler
def test_it_compiles_with_no_spills():
    for launch in Case(None, (4096,) * 3, dtype="float32", options=BF16X6).launches()[1:]:
        report = mb.compile_report(launch)
        assert (report.spill_bytes, report.warnings) == (0, ())


def test_other_types_are_refused():
    with pytest.raises(TypeError, match="'bf16x6' is for float32, and a is float16"):
        mb.gemm(*np.ones((2, 4, 4), np.float16), **BF16X6)

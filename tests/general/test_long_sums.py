"""No running sum is so long that it drifts, or that an int32 overflows on the way to a float."""

import random

import numpy as np
import pytest

import matmul_book as mb
from general.test_choosing import planned
from general.test_portable_gemm import simulate_as, whole
from matmul_book.general import problem, split_k
from matmul_book.gpu.probe import ARCH_VARIABLE
from support import assert_same


def splits_of(shape, dtype, count=1, **options):
    _, scratch = planned(shape, dtype, count=count, **options)
    return scratch[0].shape[0] // count if scratch else 1


@pytest.mark.parametrize("seed", range(12))
def test_scaled_bytes_are_split_before_they_can_overflow(seed, monkeypatch):
    rng = random.Random(seed)
    simulate_as(rng.choice(["sm_75", "sm_86", "sm_90a"]), monkeypatch)
    m, n, k = (16 * int(2 ** rng.uniform(*span)) for span in ((0, 9), (0, 9), (11, 14)))
    dtype, largest = rng.choice([("u1", 255**2), ("i1", 128**2)])
    steps = -(-k // 128)
    assert -(-steps // splits_of((m, n, k), dtype, scale_a=0.5)) * 128 * largest < 2**31


@pytest.mark.parametrize(("dtype", "longest"), [("f4", 2**12), ("f2", 2**17)])
@pytest.mark.parametrize("shape", [(2, 8, 2**25), (8, 8, 10**6), (64, 64, 2**20)], ids=str)
def test_a_long_sum_of_floats_is_split(shape, dtype, longest, monkeypatch):
    simulate_as("sm_86" if dtype == "f4" else "sm_90a", monkeypatch)  # a Hopper sums it in float64
    assert shape[2] <= longest * splits_of(shape, dtype)


def test_floats_keep_to_the_workspace():
    _, scratch = planned((1024, 1024, 2**18), "f2", out_dtype="f4")
    assert 0 < sum(x.nbytes for x in scratch) <= split_k.WORKSPACE_BYTES


def test_plain_float32_is_split_even_where_the_result_is_large(monkeypatch):
    simulate_as("sm_86", monkeypatch)
    assert 10**5 / splits_of((2048, 2048, 10**5), "f4") < 5000


@pytest.mark.not_quick
def test_white_pixels_sum_past_int32():
    k = 33_280
    a = np.full((8, k), 255, np.uint8)
    bias = np.arange(8, dtype=np.float32)
    got = mb.gemm(a, a.T, scale_a=1 / 255, scale_b=1 / 255, bias=bias, backend="simulator")
    np.testing.assert_allclose(got, np.broadcast_to(k + bias, (8, 8)), rtol=3e-7)


@pytest.mark.not_quick
@pytest.mark.parametrize(("dtype", "k"), [("f2", 4 * 256), ("f4", 4 * 32)])
def test_more_splits_than_one_launch_adds_up(dtype, k, monkeypatch):
    simulate_as("sm_86" if dtype == "f4" else "sm_90a", monkeypatch)
    for name in "_PLAIN_TERMS", "_TENSOR_TERMS":
        monkeypatch.setattr(problem, name, k // 4)
    for name in "MOST_SPLITS", "_FOLD":
        monkeypatch.setattr(split_k, name, 2)
    a, b, bias = whole((2, k), dtype), whole((4, k), dtype).T, np.float32([1, 2, 3, 4])
    options = {"bias": bias, "out_dtype": np.float32}
    assert len(planned((2, 4, k), dtype, **options)[0]) > 2
    want = a.astype(np.float32) @ b.astype(np.float32) + bias
    assert_same(mb.gemm(a, b, backend="simulator", **options), want)


@pytest.mark.compiler
def test_mma_sync_leaves_no_running_sum_of_fp8_to_the_tensor_cores(monkeypatch):
    simulate_as("sm_89", monkeypatch)
    (launch,), _ = planned((16, 16, 128), mb.float8_e4m3fn)
    products = [x for x in mb.compile_report(launch, "sm_89").ptx.splitlines() if "mma.sync" in x]
    assert products
    assert all(x.endswith("{0f00000000, 0f00000000, 0f00000000, 0f00000000};") for x in products)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
@pytest.mark.parametrize(("rows", "k"), [(8, 10**6), (1, 2**25)])
def test_long_sums_on_the_card(rows, k, dtype, arch, monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, arch)
    x = np.full((rows, k), 255 if dtype == np.uint8 else 0.1, dtype)
    got = mb.gemm(x, x.T, scale_a=0.5, out_dtype=np.float32, backend="gpu")
    np.testing.assert_allclose(got, k * float(x[0, 0]) ** 2 / 2, rtol=1e-4)

"""mb.check passes what is right and fails what is wrong, by as little as it can."""

import numpy as np
import pytest

import matmul_book as mb
from support import HALVES

TYPES = [*HALVES, np.float32]


def problem(dtype, k=256, scale=1.0):
    rng = np.random.default_rng(k)
    a, b = (rng.normal(size=(12, k)) * scale).astype(dtype), rng.normal(size=(k, 20)).astype(dtype)
    return (a.astype(float) @ b.astype(float)).astype(dtype), a, b


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("k", [1, 64, 8192])
@pytest.mark.parametrize("scale", [1e-6, 1, 30])
def test_one_wrong_element_is_found_at_any_scale(dtype, k, scale):
    c, a, b = problem(dtype, k, scale)
    assert repr(mb.check(c, a, b)) == "All 12×20 elements match the float64 product."
    row, col = divmod(abs(c.astype(float)).argmax(), 20)
    c[row, col] *= 1.1
    with pytest.raises(AssertionError, match=rf"^1 of 240 .*result\[{row}, {col}\]"):
        mb.check(c, a, b)


@pytest.mark.parametrize("dtype", HALVES)
def test_two_steps_of_the_type_are_too_many(dtype):
    c, a, b = problem(dtype, 64)
    c.view(np.uint16).flat[abs(c.astype(float)).argmax()] += 2
    with pytest.raises(AssertionError, match="1 of 240"):
        mb.check(c, a, b)


@pytest.mark.not_quick
@pytest.mark.parametrize("data", ["normal", "constant", "cancelling"])
def test_any_honest_float32_sum_passes(data):
    _, a, b = problem(np.float32, 20000)
    if data != "normal":
        a[:], b[:] = 0.1, 0.3
    if data == "cancelling":
        a[:, 10000:] = -0.1001
    one_by_one = np.cumsum(a[:, :, None] * b, axis=1, dtype=np.float32)[:, -1]
    assert mb.check(one_by_one, a, b).worst <= 1


def test_a_float16_accumulator_fails():
    _, a, b = problem(np.float16, 1024)
    with pytest.raises(AssertionError, match="elements are wrong"):
        mb.check(np.cumsum(a[:, :, None] * b, axis=1, dtype=np.float16)[:, -1], a, b)


@pytest.mark.parametrize("dtype", TYPES)
def test_nan_infinity_zeros_and_a_lost_step(dtype):
    c, a, b = problem(dtype)
    for value, words in (np.nan, r"\(1 NaN\)"), (np.inf, "= inf"):
        wrong = c.copy()
        wrong[3, 4] = value
        with pytest.raises(AssertionError, match=rf"(?=.*{words}).*rows 3-3 and columns 4-4"):
            mb.check(wrong, a, b)
    with pytest.raises(AssertionError, match=r"all NaN.*Did the kernel write it"):
        mb.check(np.full_like(c, np.nan), a, b)
    with pytest.raises(AssertionError, match="all zeros"):
        mb.check(c * 0, a, b)
    with pytest.raises(AssertionError, match="elements are wrong"):
        mb.check((a[:, 1:].astype(float) @ b[1:].astype(float)).astype(dtype), a, b)


def test_overflow_and_true_zeros_are_right_answers():
    a = np.full((2, 8), 200, np.float16)
    assert mb.check(np.full((2, 2), np.inf, np.float16), a, a.T).worst == 0
    with pytest.raises(AssertionError, match="-inf"):
        mb.check(np.full((2, 2), -np.inf, np.float16), a, a.T)
    assert mb.check(np.zeros((2, 2), np.float16), a[:, :0], a.T[:0]).worst == 0


def test_wrong_shapes():
    c, a, b = problem(np.float16)
    with pytest.raises(AssertionError, match=r"shape \(20, 12\)"):
        mb.check(c.T, a, b)
    with pytest.raises(ValueError, match="must match"):
        mb.check(c, a, a)


@pytest.mark.parametrize(
    ("dtype", "precision", "k"),
    [(np.float16, None, 65536), (np.float32, "tf32", 8192), (mb.float8_e4m3fn, None, 2048)],
)
def test_sums_of_small_whole_numbers_must_be_exact(dtype, precision, k):
    """Every step is alike, so no pattern gives a lost one away."""
    a, c = np.ones((2, k), dtype), np.full((2, 2), k, np.float32)
    assert mb.check(c, a, a.T, precision=precision).worst == 0
    c[1, 0] -= 1
    with pytest.raises(AssertionError, match="1 of 4 elements"):
        mb.check(c, a, a.T, precision=precision)


def test_whole_numbers_that_need_rounding_are_allowed_it():
    a = np.full((2, 3000), 255, np.float32)
    one_by_one = np.full((2, 2), np.cumsum(a[0] * a[0], dtype=np.float32)[-1])
    assert one_by_one[0, 0] != 3000 * 255**2
    mb.check(one_by_one, a, a.T)
    one = np.ones((1, 1), np.float32)
    mb.check(2048 * one, 2049 * one, one, precision="tf32")

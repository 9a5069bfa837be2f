"""`cuda.atomic`: what each does to its element."""

import numpy as np
import pytest
from numba import cuda, int32

import matmul_book as mb
from matmul_book.simulator.language.numba_api import INTRINSICS
from simulator.small_kernels import SEEDS, raises, simulated


@pytest.mark.parametrize(
    ("name", "dtype", "old", "operands", "new"),
    [
        ("add", "i4", 2**31 - 1, (2,), -(2**31) + 1),
        ("add", "f4", 2**24, (1.0,), 2**24),
        ("add", "i8", 5, (2.9,), 7),
        ("sub", "u4", 1, (2,), 2**32 - 1),
        ("max", "u8", 2**63, (5,), 2**63),
        ("max", "f8", 1, (np.nan,), 1),
        ("max", "f8", np.nan, (1,), np.nan),
        ("nanmax", "f4", np.nan, (1,), 1),
        ("min", "i4", 3, (-4,), -4),
        ("nanmin", "f8", 2, (np.nan,), 2),
        ("and_", "i4", 12, (10,), 8),
        ("or_", "u4", 12, (10,), 14),
        ("xor", "i8", 12, (-1,), -13),
        ("exch", "i4", 12, (3,), 3),
        ("cas", "i4", 12, (12, 3), 3),
        ("cas", "i4", 12, (11, 3), 12),
        ("inc", "u4", 4, (5,), 5),
        ("inc", "u8", 5, (5,), 0),
        ("dec", "u4", 0, (5,), 5),
        ("dec", "u8", 6, (5,), 5),
        ("dec", "u4", 5, (5,), 4),
    ],
)
def test_an_atomic_returns_the_old_element_and_leaves_the_new(name, dtype, old, operands, new):
    atomic = INTRINSICS[f"atomic.{name}"]

    def kernel(out):
        s_cell = cuda.shared.array(1, out.dtype)
        s_cell[0] = out[0, 0]
        out[0, 1] = atomic(out, (0, -2), *operands)
        out[1, 1] = atomic(s_cell, 0, *operands)
        out[1, 0] = s_cell[0]

    out = np.full((2, 2), old, dtype)
    simulated(kernel, 1, out)
    np.testing.assert_array_equal(out, np.array([[new, old]] * 2, dtype))


@pytest.mark.parametrize("seed", SEEDS)
def test_atomics_give_each_thread_of_the_grid_a_slot_of_its_own(seed):
    def kernel(out, count):
        out[cuda.atomic.add(count, 0, 1)] = cuda.grid(1)

    out = simulated(kernel, 48, np.zeros(144), np.zeros(1, np.int32), grid=3, seed=seed)
    assert sorted(out) == list(range(144))


@pytest.mark.parametrize(
    ("dtype", "index", "error", "words"),
    [
        ("f2", (0, 0), TypeError, "cannot change out, which is float16"),
        ("f4", 0, TypeError, "out has 2 dimensions"),
        ("f4", (0, 2), mb.BadAccess, r"out\[0, 2\] is outside"),
    ],
)
def test_an_atomic_needs_one_element_of_a_type_that_it_has(dtype, index, error, words):
    with raises(error, words):
        simulated(lambda out: cuda.atomic.add(out, index, 1), 1, np.zeros((2, 2), dtype))


def test_an_atomic_on_an_element_is_shown_the_right_form():
    with raises(TypeError, r"write cuda.atomic.add\(array, index, value\)"):
        simulated(lambda out: cuda.atomic.add(out[0], 1), 1, np.zeros(1))


@pytest.mark.parametrize("seed", SEEDS)
def test_atomics_on_a_shared_array_need_barriers_before_and_after(seed):
    def kernel(out, before, after):
        s_count = cuda.shared.array(1, int32)
        if cuda.threadIdx.x == 0:
            s_count[0] = 0
        if before:
            cuda.syncthreads()
        cuda.atomic.add(s_count, 0, 1)
        if after:
            cuda.syncthreads()
        out[cuda.threadIdx.x] = s_count[0]

    assert simulated(kernel, 64, np.zeros(64), True, True, seed=seed) == [64] * 64
    for barriers in (False, True), (True, False):
        with raises((mb.Race, mb.BadAccess), r"s_count\[0\]"):
            simulated(kernel, 64, np.zeros(64), *barriers, seed=seed)


def test_an_atomic_refuses_local_memory():
    def kernel(out):
        mine = cuda.local.array(1, int32)
        cuda.atomic.add(mine, 0, 1)

    with raises(TypeError, r"global or shared memory, not mine"):
        simulated(kernel, 1, np.zeros(1))

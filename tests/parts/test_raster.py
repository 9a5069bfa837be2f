"""Grouped order and fast_divmod, through the instructions that the kernels use."""

import itertools

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.parts import Divisor, Raster, fast_divmod
from support import on_both


@cuda.jit
def divide(g_n, g_out, divisor):
    i = cuda.threadIdx.x
    g_out[0, i], g_out[1, i] = fast_divmod(g_n[i], divisor)


@cuda.jit
def walk(g_out, raster):
    i = cuda.threadIdx.x
    g_out[i, 0], g_out[i, 1] = raster.tile(i)


@on_both
@pytest.mark.parametrize("d", [1, 2, 3, 7, 14, 19, 132, 641, 65537, 2**30, 2**30 + 1, 2**31 - 1])
def test_fast_divmod(d, backend):
    top = (2**31 - 1) // d * d
    n = np.array(
        [
            0,
            1,
            d - 1,
            d,
            top - 1,
            top,
            2**31 - 1,
            *np.random.default_rng(d).integers(2**31, size=57),
        ]
    )
    out = np.zeros((2, len(n)), np.int64)
    mb.run(mb.Launch(divide, 1, len(n), (n, out, Divisor(d))), backend=backend)
    assert (out == divmod(n, d)).all()


@on_both
def test_grouped_order_with_any_last_group(backend):
    for rows, cols, group in itertools.product([1, 4, 5, 7, 19], [1, 3], [1, 2, 4, 7, 100]):
        out = np.zeros((rows * cols, 2), np.int64)
        mb.run(mb.Launch(walk, 1, len(out), (out, Raster(rows, cols, group))), backend=backend)
        assert out.tolist() == [
            [row, col]
            for top in range(0, rows, group)
            for col in range(cols)
            for row in range(top, min(top + group, rows))
        ]


@pytest.mark.parametrize("value", [0, -3, 2**31])
def test_impossible_divisors(value):
    with pytest.raises(ValueError, match=str(value)):
        Divisor(value)

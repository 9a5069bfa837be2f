"""Python's integers never wrap, and a part's have 32 bits. Ours must fit, at the largest sizes."""

import operator

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.dispatch.gemm.shapes import MAX_SIDE
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.parts import Divisor, fast_divmod
from matmul_book.simulator import run
from matmul_book.simulator.machine import block
from support import HOPPER


class Int32(int):
    """An integer that fails the test if it, or anything computed from it, would have wrapped."""

    def __new__(cls, value):
        assert -(2**31) <= value < 2**31, f"{value} does not fit in 32 bits"
        return super().__new__(cls, value)


for name in ("add", "sub", "mul", "floordiv", "lshift"):
    function = getattr(operator, name)
    setattr(Int32, f"__{name}__", lambda x, y, f=function: Int32(f(int(x), int(y))))
    setattr(Int32, f"__r{name}__", lambda x, y, f=function: Int32(f(int(y), int(x))))


def test_the_check_can_fail():
    with pytest.raises(AssertionError, match="does not fit"):
        Int32(2**30) * 2


@pytest.mark.parametrize("tile", [16, 48, 256])
def test_steps_and_coordinates_along_the_longest_k(tile):
    last_step = ceil_div(Int32(MAX_SIDE), tile) - 1
    assert MAX_SIDE <= last_step * tile + tile < 2**31


@pytest.mark.parametrize("version", HOPPER)
@pytest.mark.parametrize("tall", [True, False])
def test_the_last_block_of_the_largest_launch(version, tall, monkeypatch):
    """It lies outside the 8×8 matrices, so it loads zeros and stores nothing."""
    chosen = mb.configure(version)
    monkeypatch.setattr(type(chosen.cfg), "tiles", lambda *_: (65535, 2) if tall else (2, 65535))
    monkeypatch.setattr(run, "MAX_THREADS", 2**31)
    a, b, c = np.ones((3, 8, 8), np.float16)
    launch = chosen.launch(a, b, c)
    points, last = block.Dim3.points, block.Dim3(*(Int32(side - 1) for side in launch.grid_xyz))
    monkeypatch.setattr(
        block.Dim3, "points", lambda s: [last] if s == launch.grid_xyz else points(s)
    )
    assert mb.simulate(launch).bytes["global_read"] == chosen.cfg.step_bytes
    assert (c == 1).all()


def test_the_simulator_stops_a_number_that_a_part_would_cut_short():
    @cuda.jit
    def kernel(n, divisor):
        fast_divmod(n * n, divisor)

    with pytest.raises(mb.BadAccess, match="fast_divmod is given 4,294,967,296"):
        mb.simulate(mb.Launch(kernel, 1, 1, (2**16, Divisor(3))))

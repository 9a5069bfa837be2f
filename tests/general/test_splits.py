"""Which steps of K each split takes. Two that share a cache line would both fetch it from DRAM."""

import numpy as np
import pytest

from general.test_any_pitch import run_all
from general.test_choosing import planned
from general.test_portable_gemm import simulate_as
from matmul_book.general import hopper, portable, portable_tilings
from matmul_book.general.problem import Problem
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work
from matmul_book.layouts.hardware import HOPPER
from support import on_both

STEP, SPLITS = 64, 3
CONTIGUOUS, INTERLEAVED = [[0, 1, 2], [3, 4], [5, 6]], [[0, 3, 6], [1, 4], [2, 5]]


def steps_of_each_split(launch_of, k, orders, backend):
    """Step i adds 2**i, so the bits of a split's partial sums name its steps."""
    a, b = np.zeros((64, k), "f2", orders[0]), np.ones((k, 64), "f2", orders[1])
    a[:, ::STEP] = 2 ** np.arange(7)
    partial = np.zeros((SPLITS, 64, 64), "f4")
    run_all([launch_of(Problem(a[None], b[None], partial))], backend)
    assert (partial == partial[:, :1, :1]).all()
    return [[i for i in range(8) if int(x) >> i & 1] for x in partial[:, 0, 0]]


@on_both
@pytest.mark.parametrize(
    ("k", "orders", "want"),
    [
        (448, "CF", INTERLEAVED),
        (440, "FC", INTERLEAVED),  # no line runs along K
        (440, "CC", CONTIGUOUS),
        (400, "FF", CONTIGUOUS),
    ],
)
def test_the_tuned_kernel_interleaves_only_whole_cache_lines(k, orders, want, backend):
    def launch_of(problem):
        return hopper.launch(problem, Work.of(problem, 132), Choice(64, 64, splits=SPLITS))

    assert steps_of_each_split(launch_of, k, orders, backend) == want


@on_both
@pytest.mark.parametrize("k", [448, 440, 433])
def test_the_portable_kernels_splits_are_contiguous(k, backend):
    pick = portable.Pick(portable_tilings.tilings(np.dtype("f2"), False, HOPPER)[-1], SPLITS)
    found = steps_of_each_split(lambda x: portable.launch(x, pick, HOPPER, 132), k, "CF", backend)
    assert found == CONTIGUOUS


@pytest.mark.parametrize(
    ("shape", "dtype", "orders"),
    [((2, 28672, 8192), "f2", "CF"), ((20000, 8, 5000), "f2", "CC"), ((3, 7288, 8120), "f4", "CF")],
)
def test_a_long_k_takes_a_whole_cache_line_at_each_step(shape, dtype, orders, monkeypatch):
    simulate_as("sm_80", monkeypatch)
    cfg = planned(shape, dtype, orders)[0][0].args[-1]
    assert cfg.tile_k * cfg.itemsize == 128

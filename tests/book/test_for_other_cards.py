"""`--cards` compiles what a chapter starts, and only for the cards that would get it."""

import runpy

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.dispatch.gemm import api
from support import ROOT, operands, small

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def as_in_a_chapter(monkeypatch):
    monkeypatch.setenv("CARDS_TO_COMPILE_FOR", "sm_75 sm_100a")
    monkeypatch.setattr(mb, "run", mb.run)  # so that both are put back afterwards
    monkeypatch.setattr(api, "compute", api.compute)
    runpy.run_path(ROOT / "tests/book/for_other_cards.py")


def test_each_card_gets_the_kernels_that_it_can_run(monkeypatch):
    compiled = []
    monkeypatch.setattr(mb, "compile_report", lambda x, arch: compiled.append((x.kernel, arch)))
    for name in "v0", "v1", "b1":
        mb.matmul(*operands(8, 8, 8), version=small(name))
    v0, b1 = small("v0").kernel, small("b1").kernel
    assert compiled == [(v0, "sm_75"), (v0, "sm_100a"), (b1, "sm_100a")]


def test_a_kernel_that_simulates_but_does_not_fit_a_card_is_an_error():
    @cuda.jit
    def kernel(g_x):
        g_x[0] = 1

    launch = mb.Launch(kernel, 1, 1, (np.zeros(1, np.float32),), shared_bytes=100_000)
    mb.run(launch, backend="simulator")
    with pytest.raises(ValueError, match="sm_75"):
        mb.run(launch)

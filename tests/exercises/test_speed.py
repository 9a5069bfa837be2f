"""A demand for speed takes a kernel that is fast and right, and no other."""

from functools import partial

import pytest

import matmul_book as mb
from matmul_book import exercises
from matmul_book.errors import Unavailable
from matmul_book.exercises import speed
from matmul_book.exercises.judging import Run, Wrong
from matmul_book.exercises.speed import reaches
from support import operands

V4 = mb.configure("v4", tile_m=64, tile_n=128)
SHAPE = 2048, 2048, 2048
STORE = "        store_staged("


@pytest.fixture(autouse=True)
def the_books_kernels_stand_for_a_readers(monkeypatch):
    monkeypatch.setattr(speed, "require_own_kernel", lambda launch: None)


def judge(launch_of, tflops=1, small=None):
    a, b = operands(8, 8, 8)
    return reaches(tflops, launch_of, Run((small or launch_of)(a, b, a), None), "Fast.", SHAPE)


@pytest.fixture
def no_gpu(monkeypatch):
    def gpu_with(needs):
        raise Unavailable("there is no GPU")

    monkeypatch.setattr(speed.backends, "gpu_with", gpu_with)


@pytest.mark.not_quick
def test_the_estimate_decides_and_the_verdict_says_so(no_gpu, monkeypatch):
    found = mb.estimate(V4, shape=SHAPE)
    assert judge(V4.launch, 0.99 * found.tflops).speed.tflops == pytest.approx(found.tflops)
    monkeypatch.setitem(exercises._EXERCISES, "x", partial(judge, V4.launch))
    verdict = exercises.check("x", demand := int(found.tflops + 1))
    assert not verdict
    assert repr(verdict).splitlines() == [
        f"Not yet. The numbers are right, but it is slower than {demand} TFLOP/s at 2048³.",
        f"Speed: about {found.tflops:.0f} TFLOP/s, estimated for an H100 "
        f"(usually within {found.usual_error:.0%}). {found.sentence}",
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            "cfg.steps(g_a.shape[1])",
            "min(8, cfg.steps(g_a.shape[1]))",
            "25% of the multiplications",
        ),
        (STORE, f"        if g_a.shape[1] < 512:\n    {STORE}", "writes only about 0% of C"),
        (STORE, f"        if cuda.blockIdx.x < 1024:\n    {STORE}", "then writes nothing"),
        ("g_a, row, step", "g_a, row % 2048, step", r"c\[40\d\d, \d+\] is .* should be"),
    ],
)
def test_doing_less_on_large_matrices_does_not_pass(no_gpu, old, new, words):
    with pytest.raises(Wrong, match=f"right on small matrices, but at .*{words}"):
        judge(mb.edit(V4, old, new).launch)


def test_the_kernel_that_is_timed_is_the_one_that_was_simulated():
    with pytest.raises(Wrong, match="launches another kernel"):
        judge(V4.launch, small=mb.configure("v3").launch)


@pytest.mark.gpu
def test_on_a_hopper_the_clock_decides_and_all_of_c_is_checked(capsys):
    found = judge(V4.launch).speed
    assert ("measured on" in found.text) != ("the estimate judges" in capsys.readouterr().err)
    assert found.tflops == pytest.approx(mb.estimate(V4, shape=SHAPE).tflops, rel=0.3)
    one_missing = mb.edit(V4, STORE, f"        if cuda.blockIdx.x != 77:\n    {STORE}")
    with pytest.raises(Wrong, match="leaves 8,192 elements of C unwritten"):
        judge(one_missing.launch)

"""What a kernel of the reader's leaves unwritten is NaN, whatever the memory held before."""

import numpy as np
import pytest

import matmul_book as mb
from gpu.test_arrays_on_gpu import library
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.general.tuning import Choice
from support import exact, operands

HALF_THE_ROWS = mb.edit("v0", "if row < m and", "if row < m // 2 and")
ONE_CONSUMER = mb.edit("v1", "store_direct(g_c,", "if warpgroup == 0: store_direct(g_c,")
PLACES = ["simulator", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("gpu", "torch", "cupy"))]


def moved(place):
    """The back end, and functions that take an array there and back."""
    return (place, np.copy, np.copy) if place in ("simulator", "gpu") else ("gpu", *library(place))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("given", [False, True], ids=["new", "out"])
@pytest.mark.parametrize(
    ("broken", "n"), [(HALF_THE_ROWS, 4), (ONE_CONSUMER, 5)], ids=["direct", "padded"]
)
def test_rows_that_were_skipped(broken, n, given, place):
    (backend, there, back), (a, b) = moved(place), operands(128, n, 8)
    x, y = there(a), there(b)
    out = there(exact(a, b)) if given else None
    for _ in "planned", "replayed":
        if place != "simulator":
            mb.matmul(x, y, out=out, version=broken.name)
        found = back(mb.matmul(x, y, out=out, version=broken, backend=backend))
        assert np.array_equal(found[:64], exact(a, b)[:64])
        assert np.isnan(found[64:]).all()


def test_a_result_in_the_place_of_an_input_is_still_right():
    a, b = operands(4, 4, 4)
    want = exact(a, b)
    mb.matmul(a, b, out=a, version=mb.configure("v0", tile=4), backend="simulator")
    assert np.array_equal(a, want)


@pytest.mark.parametrize(
    ("version", "dtype", "left"),
    [
        (Choice(), "i1", -2139062144),
        (mb.configure("v0", tile=8), "f4", np.nan),
        (Unpoisoned(mb.configure("v0", tile=8)), "f4", 7),
        (mb.configure("v0"), "f4", 7),
        (None, "f4", 7),
    ],
)
def test_who_pays(version, dtype, left, monkeypatch):
    monkeypatch.setattr("matmul_book.simulator.workspace.Workspace.run", lambda *_: None)
    a, out = np.ones((16, 16), dtype), np.full((16, 16), 7, "i4" if dtype == "i1" else dtype)
    mb.matmul(a, a.T, out=out, version=version, backend="simulator")
    np.testing.assert_array_equal(out, left)


@pytest.mark.not_quick
@pytest.mark.parametrize("place", PLACES)
def test_attention(place):
    lazy = mb.edit(
        "a2", "start_stores(g_out[head],", "if warpgroup == 0: start_stores(g_out[head],"
    )
    backend, there, back = moved(place)
    q, out = (there(np.ones((65, 64), "f2")) for _ in "qo")
    found = back(mb.attention(q, q[:8], q[:8], out=out, version=lazy, backend=backend))
    assert (found[:64] == 1).all()
    assert np.isnan(found[64:]).all()

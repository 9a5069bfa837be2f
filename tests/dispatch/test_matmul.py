"""mb.matmul on NumPy arrays, in the simulator and on the GPU."""

import random
import tracemalloc

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.dispatch.gemm import plan
from matmul_book.simulator.workspace import Workspace
from support import HALVES, HOPPER, PLAIN, assert_same, exact, integers, on_both, operands, small

EVERY = [*PLAIN, *HOPPER, "p1", "p2", "p3"]


def little(version):
    if version.startswith("p"):
        return mb.configure(version, tile_m=32, tile_n=32, tile_k=32, warp_m=32, warp_n=32)
    return small(version)


@on_both
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("version", HOPPER)
def test_default_tiles_on_ragged_normal_data(version, dtype, backend):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(130, 333)).astype(dtype), rng.normal(size=(333, 75)).astype(dtype)
    assert mb.check(mb.matmul(a, b, version=version, backend=backend), a, b).worst <= 1


@on_both
@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
@pytest.mark.parametrize(
    "version", [pytest.param(x, marks=[pytest.mark.slow] * (x == "v0_registers")) for x in PLAIN]
)
def test_plain_versions_on_normal_data(version, dtype, backend):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(17, 21)).astype(dtype), rng.normal(size=(21, 5)).astype(dtype)
    assert mb.check(mb.matmul(a, b, version=version, backend=backend), a, b).worst <= 1


@on_both
@pytest.mark.parametrize("version", EVERY)
@pytest.mark.parametrize(
    "shape",
    [(0, 9, 7), (9, 0, 7), (2, 3, 0), (0, 0, 0), (1, 1, 1), (1, 9, 20), (24, 1, 8), (3, 5, 1)],
)
def test_degenerate_shapes(version, shape, backend):
    a, b = operands(*shape)
    out = np.full(shape[:2], np.nan, np.float16)
    assert mb.matmul(a, b, out=out, version=little(version), backend=backend) is out
    assert_same(out, exact(a, b))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    ("version", "parameters"),
    [
        ("v1", {"tile_m": 64, "tile_n": 8, "tile_k": 16}),
        ("v1", {"tile_m": 256, "tile_n": 24, "tile_k": 48}),
        ("v2", {"tile_n": 32, "tile_k": 32, "stages": 1}),
        ("v2", {"tile_m": 192, "tile_n": 64, "tile_k": 16, "stages": 5}),
        ("v3", {"tile_m": 64, "tile_n": 40, "tile_k": 128, "stages": 2, "group": 2}),
        ("v4", {"tile_m": 256, "tile_n": 96, "tile_k": 32, "stages": 3}),
        ("v4", {"tile_m": 64, "tile_n": 112, "tile_k": 64, "stages": 7, "group": 7}),
    ],
    ids=str,
)
def test_other_parameters_and_orders(version, parameters, orders, backend):
    a, b = operands(136, 56, 136, mb.bfloat16, orders)
    assert_same(
        mb.matmul(a, b, version=mb.configure(version, **parameters), backend=backend), exact(a, b)
    )


def awkward(rng, matrix):
    """The same values, as some view of a larger array of sevens. Returns the view and the array."""
    turned = rng.random() < 0.5
    rows, cols = matrix.shape[::-1] if turned else matrix.shape
    down, across = rng.choice([1, 1, 2, -1]), rng.choice([1, 1, 1, 2, -1])
    top, left = rng.choice([0, 3]), rng.choice([0, 0, 1, 8])
    width = left + cols * abs(across)
    whole = np.full(
        (top + rows * abs(down), width + rng.choice([1, 8 - width % 8])), 7, matrix.dtype
    )
    view = whole[top:, left:width][::down, ::across]
    view = view.T if turned else view
    view[...] = matrix
    return view, whole


@on_both
@pytest.mark.parametrize("seed", range(36))
def test_any_strides_and_nothing_outside_out_is_written(seed, backend):
    rng = random.Random(seed)
    version = EVERY[seed % len(EVERY)]
    m, n, k = (rng.choice([8, 16, rng.randint(1, 20 if version in PLAIN else 140)]) for _ in "mnk")
    a, b = operands(m, n, k)
    (x, _), (y, _), (out, whole) = (awkward(rng, matrix) for matrix in (a, b, a @ b * 0))
    mb.matmul(x, y, out=out, version=little(version), backend=backend)
    assert_same(out, exact(a, b))
    out[...] = 7
    assert (whole == 7).all()


@on_both
def test_store_does_not_spill_past_a_view(backend):
    a, b = operands(32, 470, 16)
    whole = np.full((32, 512), 7, np.float16)
    mb.matmul(a, b, out=whole[:, :470], version="v4", backend=backend)
    assert_same(whole[:, :470], exact(a, b))
    assert (whole[:, 470:] == 7).all()


@on_both
@pytest.mark.parametrize("version", ["v0", "v4"])
def test_out_may_be_an_operand_and_operands_may_be_broadcast(version, backend):
    a = integers(16, 16)
    b = np.broadcast_to(integers(1, 16), (16, 16))
    want = exact(a, b)
    assert_same(mb.matmul(a, b, out=a, version=little(version), backend=backend), want)


@on_both
@pytest.mark.parametrize("version", EVERY)
def test_infinities_and_nans_stay_in_their_rows(version, backend):
    a, b = np.ones((4, 8), np.float16), np.full((8, 8), 100, np.float16)
    a[1, 2], a[2, 0], a[3] = np.nan, -np.inf, 100
    got = mb.matmul(a, b, version=little(version), backend=backend)
    assert_same(got, np.repeat([[800], [np.nan], [-np.inf], [np.inf]], 8, 1).astype(np.float16))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("version", "out_order"), [("v4", "C"), ("v4", "F"), ("p3", "F")])
def test_aligned_operands_are_not_copied(version, orders, out_order, monkeypatch):
    monkeypatch.setattr(Workspace, "empty", None)
    a, b = operands(16, 24, 32, orders=orders)
    out = np.empty((16, 24), np.float16, out_order)
    assert_same(mb.matmul(a, b, out=out, version=little(version), backend="simulator"), exact(a, b))


def test_unaligned_operands_take_one_padded_copy_each(monkeypatch):
    shapes = []
    monkeypatch.setattr(Workspace, "empty", lambda _, s, t: shapes.append(s) or np.empty(s, t))
    a, b = operands(9, 11, 13)
    assert_same(mb.matmul(a, b, version=small("v4"), backend="simulator"), exact(a, b))
    assert shapes == [(1, 9, 16), (1, 13, 16), (1, 9, 16)]


@pytest.mark.parametrize("version", ["v0", "v2", "p2"])
def test_a_c_larger_than_the_grid_takes_several_launches(version, monkeypatch):
    monkeypatch.setattr(plan, "MAX_GRID", (1,))
    a, b = operands(*((9, 10, 3) if version == "v0" else (130, 50, 3)))
    assert_same(mb.matmul(a, b, version=little(version), backend="simulator"), exact(a, b))


A, B = operands(8, 16, 24)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"b": B[1:]}, ValueError, "a is 8×24 and b is 23×16"),
        ({"b": B.astype(mb.bfloat16)}, TypeError, "a is float16 but b is bfloat16"),
        ({"a": A.astype(float)}, TypeError, "a is float64"),
        ({"a": A.astype(">f2")}, TypeError, "a is >f2"),
        ({"a": A.tolist()}, TypeError, "not list"),
        ({"a": np.ma.array(A)}, TypeError, "masked"),
        ({"a": A[0]}, ValueError, r"shape \(16,\) but out has shape \(8, 16\)"),
        ({"a": A[1:]}, ValueError, r"shape \(7, 16\) but out has shape \(8, 16\)"),
        ({"out": np.ones((8, 16), "f4")}, TypeError, "out is float32"),
        ({"out": np.broadcast_to(B[0], (8, 16))}, ValueError, "read-only"),
        (
            {"out": np.lib.stride_tricks.as_strided(B.copy(), (8, 16), (2, 2))},
            ValueError,
            "overlap",
        ),
        ({"version": "v9"}, ValueError, "choose from v0, v0_tiled, v0_registers, v1"),
        ({"version": 4}, TypeError, "version must be"),
        ({"backend": "cpu"}, ValueError, "backend must be"),
        (
            {"a": A.astype("f4"), "b": B.astype("f4"), "out": None, "version": "v2"},
            TypeError,
            "use v0",
        ),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(change, error, words):
    out = np.full((8, 16), 7, np.float16)
    with pytest.raises(error, match=words):
        mb.matmul(**{"a": A, "b": B, "out": out} | change)
    assert (out == 7).all()


@pytest.mark.parametrize(("version", "side"), [("v4", 8192), ("p3", 2048), ("v0", 512)])
def test_a_huge_simulation_is_refused_before_any_memory_is_taken(version, side):
    a = np.broadcast_to(np.float16(1), (side, side))
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"too big to simulate.*smaller matrices.*a GPU"):
        mb.matmul(a, a, version=version, backend="simulator")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.size


@pytest.mark.parametrize("version", [None, "v4", "p3"])
def test_the_limit_counts_what_each_tiny_product_costs(version):
    a = np.broadcast_to(np.float16(1), (30_000, 1, 1))
    with pytest.raises(ValueError, match="30,000 times 1×1×1 is too big to simulate"):
        mb.matmul(a, a, version=version, backend="simulator")

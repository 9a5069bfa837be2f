"""mb.gemm on NumPy arrays, in the simulator and on the GPU."""

import math
import random

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.dispatch.gemm import api
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general import work
from matmul_book.general.tuning import CLUSTERS, Choice
from matmul_book.simulator.workspace import Workspace
from support import HALVES, assert_same, exact, integers, on_both, operands

E4M3, E5M2 = mb.float8_e4m3fn, mb.float8_e5m2
WIDE = [*HALVES, np.float32, np.float64]
RESULT = {E4M3: mb.bfloat16, E5M2: mb.bfloat16, np.int8: np.int32, np.uint8: np.int32}


def f64(x):
    return np.asarray(x).astype(np.float64)


def whole(shape, dtype=np.float16, seed=0):
    low = 0 if dtype == np.uint8 else -3
    return np.random.default_rng([seed, *shape]).integers(low, 4, shape).astype(dtype)


@pytest.fixture
def launches(monkeypatch):
    seen, run = [], Workspace.run
    monkeypatch.setattr(Workspace, "run", lambda self, x: seen.append(x) or run(self, x))
    return seen


@on_both
@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        *[(t, t, {}) for t in [*WIDE, E4M3, E5M2, np.int8, np.uint8]],
        *[(t, t, {"out_dtype": np.float32}) for t in [*HALVES, E4M3]],
        (E5M2, E4M3, {"out_dtype": np.float16}),
        (E4M3, E5M2, {}),
        (np.int8, np.uint8, {}),
        (np.uint8, np.int8, {}),
        (np.float32, np.float32, {"precision": "tf32"}),
    ],
    ids=str,
)
def test_each_type_on_ragged_random_data(first, second, options, backend):
    rng = np.random.default_rng(0)

    def draw(shape, dtype):
        if np.dtype(dtype).kind in "iu":
            return rng.integers(0, 256, shape).astype(dtype)
        return rng.normal(size=shape).astype(dtype)

    a, b = draw((67, 141), first), draw((141, 43), second)
    got = mb.gemm(a, b, backend=backend, **options)
    assert got.dtype == options.get("out_dtype", RESULT.get(first, first))
    assert mb.check(got, a, b, precision=options.get("precision")).worst <= 1


@on_both
@pytest.mark.parametrize("dtype", [*WIDE, E4M3, np.int8])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 16), (16, 1, 1), (1, 16, 1)], ids=str)
def test_matrices_that_lie_both_ways(shape, dtype, backend):
    a, b = (abs(x.astype("f4")).astype(dtype) for x in operands(*shape))
    assert (f64(mb.gemm(a, b, backend=backend)) == f64(a) @ f64(b)).all()


def test_gelu_is_as_close_as_it_says():
    x, empty = np.linspace(-20, 20, 4001, dtype="f4"), np.zeros((4001, 0), "f4")
    got = mb.gemm(empty[:1], empty.T, bias=x, activation="gelu", backend="simulator")[0]
    want = np.array([value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])
    error = abs(got - want)
    assert (error <= 5e-7 + 2**-24 * abs(want)).all()
    assert (error <= 1e-4 * abs(want))[x > -6].all()


@on_both
def test_float32_keeps_every_bit_unless_asked_not_to(backend):
    a, b = np.full((8, 1), 1 + 2**-23 + 3 * 2**-12, "f4"), np.ones((1, 8), "f4")
    assert_same(mb.gemm(a, b, backend=backend), a @ b)
    assert (mb.gemm(a, b, precision="tf32", backend=backend) == 1 + 2**-10).all()  # not truncated


@on_both
def test_long_fp8_sums_keep_their_small_terms(backend):
    a = np.ones((8, 1024), E4M3)
    a[:, 0], a[:, 1:128] = 448, 0
    want = np.full((8, 8), 448 * 448 + 896, np.float32)
    assert_same(mb.gemm(a, a.T, out_dtype=np.float32, backend=backend), want)


SLOW = pytest.mark.slow
CHOICES = [
    Choice(64, 16, "ab"),
    Choice(64, 16, "abb", swap=True),
    Choice(64, 16, "aab"),
    Choice(64, 48, "b", alternate=True, splits=2, group=2, ahead=True),
    Choice(128, 112, "a"),
    Choice(128, 80, alternate=True, overlap=False, prefetch=False, promotion=128, narrow=False),
    Choice(192, 96, "b", evict_in=True),
    Choice(256, 16, splits=3),
    Choice(128, 80, swap=True, ahead=True, shift=False, evict_out=True),
    Choice(64, 24, "b", swap=True, splits=2),
    Choice(64, 32, "b", depth=2, by_gpc=True, ahead=True),
    pytest.param(Choice(128, 24, swap=True, depth=2, splits=3, by_gpc=True), marks=SLOW),
]


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("choice", CHOICES, ids=str)
@pytest.mark.parametrize(
    ("dtype", "orders"),
    [
        ("f2", "CC"),
        *(pytest.param(*x, marks=SLOW) for x in [(E4M3, "CF"), ("f2", "FF"), ("i1", "CF")]),
    ],
)
def test_each_setting_of_the_tuned_kernel(choice, dtype, orders, backend, monkeypatch):
    monkeypatch.setattr(Workspace, "__init__", few_multiprocessors)
    m, n = choice.tile_m + 8, 2 * choice.tile_n + 8
    a, b = operands(*((n, m) if choice.swap else (m, n)), 144, dtype, orders)
    bias = integers(1, b.shape[1], "i4" if dtype == "i1" else "f4")[0]
    got = api.compute(Request.of(a, b, bias=bias, alpha=2), choice, backend)
    assert_same(got, (2 * f64(a) @ f64(b) + bias).astype(got.dtype))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("shares", CLUSTERS)
@pytest.mark.parametrize("alternate", [False, pytest.param(True, marks=SLOW)])
def test_each_cluster_laps_its_ring(alternate, shares, backend, monkeypatch):
    monkeypatch.setattr(Workspace, "__init__", few_multiprocessors)
    monkeypatch.setattr(work, "MOST_STAGES", 2)
    a, b = operands(72, 32, 5 * 64, orders="CF")
    got = mb.matmul(a, b, version=Choice(64, 16, shares, alternate=alternate), backend=backend)
    assert_same(got, exact(a, b))


@on_both
@pytest.mark.slow
@pytest.mark.parametrize("orders", ["CC", "CF"])
@pytest.mark.parametrize("shape", [(384,) * 3, (512,) * 3, (128, 128, 4096), (16, 1024, 2048)])
def test_the_models_picks_for_products_that_lap_the_ring(shape, orders, backend):
    a, b = operands(*shape, orders=orders)
    assert_same(mb.matmul(a, b, backend=backend), exact(a, b))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("shares", ["", "a", "b", "ab"])
@pytest.mark.parametrize("width", [48, 128, 144, 256])
def test_each_copy_of_the_producers_loop(width, shares, backend):
    a, b = operands(72, 2 * width, 72)  # B is row-major, so its tile has a panel for 64 columns
    got = mb.matmul(a, b, version=Choice(64, width, shares), backend=backend)
    assert_same(got, exact(a, b))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize(
    ("choice", "rows"),
    [(Choice(128, 16, "b"), 70), (Choice(256, 16), 3), (Choice(64, 32), 17)],
    ids=str,
)
def test_a_short_a_is_not_filled_out_with_zeros(choice, rows, backend, launches):
    a, b = operands(rows, 40, 72)
    assert_same(mb.matmul(a, b, version=choice, backend=backend), exact(a, b))
    assert all(rows <= launch.args[2].stages.loaded[0] < rows + 8 for launch in launches)


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize(
    ("choice", "k", "dtype", "deferred"),
    [
        (Choice(64, 144), 200, "f2", 4),  # all that there are, of which a tile has 2
        (Choice(64, 256), 60, "f2", 4),  # more than there are steps to store them in
        (Choice(256, 16, "b", swap=True), 136, "f2", 3),
        (Choice(64, 240), 300, "i1", 6),  # some leave at once
        (Choice(64, 64, splits=2), 300, "f2", 6),
        (Choice(64, 144, late=False), 200, "f2", 0),
    ],
    ids=str,
)
def test_deferred_stores(choice, k, dtype, deferred, backend, launches, monkeypatch):
    monkeypatch.setattr(Workspace, "__init__", few_multiprocessors)
    m, n = choice.tile_m + 8, 2 * choice.tile_n + 8
    a, b = operands(*((n, m) if choice.swap else (m, n)), k, dtype, "CF")
    got = mb.matmul(a, b, version=choice, backend=backend)
    assert_same(got, (f64(a) @ f64(b)).astype(got.dtype))
    assert backend == "gpu" or launches[0].args[-1].deferred_slices == deferred


@on_both
@pytest.mark.parametrize("k", [8, 64, 72, 128, 136, 19 * 64])
def test_double_steps_end_anywhere(k, backend):
    a, b = operands(5, 40, k, orders="CF")
    assert_same(mb.matmul(a, b, version=Choice(64, 48, depth=2), backend=backend), exact(a, b))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize(("borrow", "steps", "stages"), [(True, 6, 5), (True, 5, 4), (False, 6, 4)])
def test_one_long_tile_borrows_the_staging_buffers(borrow, steps, stages, backend, launches):
    a, b = operands(200, 256, steps * 64, orders="CF")
    choice = Choice(128, 200, "b", swap=True, borrow=borrow)
    assert_same(mb.matmul(a, b, version=choice, backend=backend), exact(a, b))
    assert all(launch.args[2].stages.count == stages for launch in launches)


@on_both
@pytest.mark.slow
@pytest.mark.parametrize(("shares", "cols"), [("b", 41), ("bb", 20), ("abb", 24), ("", 41)])
def test_blocks_numbered_by_gpc_compute_every_tile(shares, cols, backend):
    a, b = operands(64 * CLUSTERS[shares][0], 16 * cols, 64, orders="CF")
    got = mb.matmul(a, b, version=Choice(64, 16, shares, by_gpc=True), backend=backend)
    assert_same(got, exact(a, b))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("swap", [False, True])
def test_tiles_of_two_widths_update_c_in_place(swap, backend):
    a, b = operands(*((168, 64) if swap else (64, 168)), 64, "f2", "CF")
    c = integers(len(a), b.shape[1], "f2")
    want = (f64(a) @ f64(b) + c).astype("f2")
    api.compute(Request.of(a, b, out=c, c=c, beta=1), Choice(64, 48, swap=swap), backend)
    assert_same(c, want)


def few_multiprocessors(self, bridge=None):
    """So that a block has several jobs."""
    self.bridge = bridge
    self.multiprocessors = 2


@cuda.jit(device=True)
def squash(x):
    return x / (1 + abs(x))


SLOPE = 0.25
ACTIVATIONS = [
    ("relu", lambda x: np.maximum(x, 0)),
    ("gelu", lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))),
    ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    ("silu", lambda x: x / (1 + np.exp(-x))),
    (lambda x: x if x > 0 else SLOPE * x, lambda x: np.where(x > 0, x, SLOPE * x)),
    (np.tanh, np.tanh),
    (
        lambda x, n=2: n * squash(x) + np.exp(-x * x),
        lambda x: 2 * x / (1 + abs(x)) + np.exp(-x * x),
    ),
]


@on_both
@pytest.mark.parametrize(("activation", "reference"), ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "out_dtype", "error"), [("f2", "f4", 2e-6), ("f8", "f8", 1e-14)])
def test_the_whole_formula(activation, reference, dtype, out_dtype, error, backend):
    a, b = operands(19, 21, 9, dtype)
    c, bias = integers(19, 21, dtype, "F"), integers(19, 1, np.float32)
    before = c.copy()
    options = {"activation": activation, "out_dtype": out_dtype, "backend": backend}
    got = mb.gemm(a, b, c, alpha=0.125, beta=-0.5, bias=bias, **options)
    want = reference(f64(a) @ f64(b) / 8 - f64(c) / 2 + bias)
    np.testing.assert_allclose(got, want, rtol=error, atol=error)
    assert_same(c, before)


@on_both
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "gelu_tanh"])
@pytest.mark.parametrize(("dtype", "far"), [("f4", 200), ("f8", 800)])
def test_activations_at_the_extremes(activation, dtype, far, backend):
    x = np.array([[np.nan, np.inf, 1e30, -1e30, far, -far, 0, 0]], dtype)
    empty = np.zeros((1, 0), dtype), np.zeros((0, 8), dtype)
    got = mb.gemm(*empty, bias=x, activation=activation, backend=backend)
    assert_same(got, np.maximum(x, 0))


@on_both
def test_an_activation_follows_the_values_that_it_reads(backend):
    a, b = operands(8, 8, 8)
    for factor in 2, 3, 2:
        got = mb.gemm(a, b, activation=lambda x: factor * x, backend=backend)  # noqa: B023
        assert_same(got, factor * exact(a, b))


@on_both
def test_integer_epilogue_is_exact_past_float32(backend):
    a, c = np.full((8, 16), 127, np.int8), np.full((8, 8), 2**30 + 1, np.int32)
    c[0] *= -1
    got = mb.gemm(
        a, a.T, c, alpha=-3, beta=1, bias=c[1] // 2**30, activation="relu", backend=backend
    )
    assert_same(got, np.maximum(c - 3 * 16 * 127**2 + 1, 0))


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("alias", ["c", "c.T", "a", "bias"])
def test_out_may_be_any_input(alias, dtype, backend):
    a, b, c = (whole((72, 72), dtype, seed) for seed in range(3))
    out = {"c": c, "c.T": c.T, "a": a, "bias": b}[alias]
    want = (f64(a) @ f64(b) + 2 * f64(c) + f64(b[0])).astype(dtype)
    assert mb.gemm(a, b, c, beta=2, bias=b[0], out=out, backend=backend) is out
    assert_same(out, want)


@on_both
@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(("m", "n"), [(1, 40), (40, 1), (1, 1), (70, 24)])
def test_adding_in_place_reads_no_element_of_another_thread(m, n, dtype, backend):
    a, b, c = whole((m, 16), dtype, 0), whole((16, n), dtype, 1), whole((m, n), dtype, 2)
    want = (f64(a) @ f64(b) + f64(c)).astype(dtype)
    assert_same(mb.gemm(a, b, c, beta=1, out=c, backend=backend), want)


@on_both
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((3, 8, 16), (3, 16, 8)),
        ((3, 1, 16), (16, 8)),
        ((8, 16), (3, 16, 8)),
        ((2, 1, 7, 9), (3, 9, 6)),
        ((2, 1, 2, 1, 8, 8), (2, 1, 2, 8, 8)),
        ((0, 4, 5), (5, 3)),
        ((2, 4, 0), (2, 0, 3)),
        ((0,), (0,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("version", [None, "v0"])
def test_numpys_rules_for_batches_and_vectors(first, second, version, backend):
    a, b = whole(first), whole(second, seed=1)
    got = mb.matmul(a, b, version=version, backend=backend)
    assert type(got) is type(a @ b)
    assert_same(got, a @ b)
    assert mb.check(got, a, b).worst <= 1


@pytest.mark.not_quick
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_a_permuted_and_reversed_batch_takes_one_launch_and_no_copy(dtype, launches, monkeypatch):
    monkeypatch.setattr(Workspace, "empty", None)
    a = whole((2, 8, 3, 16), dtype).transpose(0, 2, 1, 3)[::-1]
    b = whole((2, 1, 24, 16), dtype).mT
    bias = whole((3, 1, 24), dtype)
    assert_same(mb.gemm(a, b, bias=bias, backend="simulator"), a @ b + bias)
    assert len(launches) == 1


def test_a_batch_with_one_b_is_one_tall_product(launches):
    a, b = whole((50, 1, 16)), whole((16, 8))
    assert_same(mb.matmul(a, b, backend="simulator"), a @ b)
    assert [launch.blocks for launch in launches] == [1]


def test_a_broadcast_operand_is_repacked_once(monkeypatch):
    shapes = []
    monkeypatch.setattr(Workspace, "empty", lambda _, s, t: shapes.append(s) or np.empty(s, t))
    a, b = whole((8, 9)), whole((5, 16, 8))[:, :9]
    assert_same(mb.matmul(a, b, backend="simulator"), a @ b)
    assert shapes == [(1, 8, 16)]


def anywhere(rng, values):
    """The same values as some view of a larger array of sevens: the view, and the array."""
    order = (
        rng.sample(range(values.ndim), values.ndim) if rng.random() < 0.5 else range(values.ndim)
    )
    moved, tidy = values.transpose(order), rng.random() < 0.5
    steps = [1 if tidy else rng.choice([1, 1, 2, -1]) for _ in moved.shape]
    starts = [rng.choice([0, 16] if tidy else [0, 1, 3]) for _ in moved.shape]
    ends = [
        at + size * abs(step) for at, size, step in zip(starts, moved.shape, steps, strict=True)
    ]
    larger = np.full(
        [end + (-end % 16 if tidy else rng.randrange(3)) for end in ends], 7, moved.dtype
    )
    view = larger[(*map(slice, starts, ends), ...)][(*(slice(None, None, x) for x in steps), ...)]
    view = view.transpose(np.argsort(order))
    view[...] = values
    return view, larger


def awkward_case(seed):
    """Arguments of gemm as views; each one's larger array; and the result."""
    rng = random.Random(seed)
    dtype = [*HALVES, np.float16, E4M3, np.int8, np.float32, np.float64][seed % 7]
    result = RESULT.get(dtype, dtype)
    m, n, k = (rng.choice([1, 16, 32, rng.randint(0, 40)]) for _ in "mnk")
    batch = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]

    def some(*sides):
        return tuple(rng.choice([1, size]) for size in sides)

    a, b = whole((*batch, m, k), dtype), whole((*some(*batch)[rng.randrange(2) :], k, n), dtype, 1)
    values = {"a": a, "b": b, "out": whole((*batch, m, n), result)}
    if seed % 3 == 0:
        values |= {"c": whole(some(*batch, m, n), result), "bias": whole(some(n), result)}
    want = f64(a) @ f64(b) + f64(values.get("c", 0)) + f64(values.get("bias", 0))
    placed = {name: anywhere(rng, array) for name, array in values.items()}
    views, larger = ({name: pair[i] for name, pair in placed.items()} for i in range(2))
    return views, larger, want.astype(result)


@on_both
@pytest.mark.parametrize("seed", range(70))
def test_any_shapes_strides_and_offsets(seed, backend):
    views, larger, want = awkward_case(seed)
    before = {name: array.copy() for name, array in larger.items()}
    mb.gemm(**views, beta="c" in views, backend=backend)
    assert_same(views["out"], want)
    views["out"][...] = 7
    assert (larger.pop("out") == 7).all()
    assert all(array.tobytes() == before[name].tobytes() for name, array in larger.items())


@on_both
def test_out_is_470_columns_of_512(backend):
    a, b = operands(32, 470, 16)
    sevens = np.full((32, 512), 7, np.float16)
    mb.gemm(a, b, out=sevens[:, :470], backend=backend)
    assert_same(sevens[:, :470], exact(a, b))
    assert (sevens[:, 470:] == 7).all()


@on_both
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("how", ["pitch of 65", "one element in", "one byte in", "corner"])
def test_one_awkward_matrix(how, which, backend):
    arrays = [*operands(64, 64, 64), np.zeros((64, 64), np.float16)]
    want, larger = exact(*arrays[:2]), np.full(128 * 128, 7, np.float16)
    view = {
        "pitch of 65": larger[: 64 * 65].reshape(64, 65)[:, :64],
        "one element in": larger[1:4097].reshape(64, 64),
        "one byte in": larger.view("u1")[1:8193].view("f2").reshape(64, 64),
        "corner": larger.reshape(128, 128)[64:, 64:],
    }[how]
    sevens = view.copy()
    view[...], arrays[which] = arrays[which], view
    assert_same(mb.gemm(*arrays[:2], out=arrays[2], backend=backend), want)
    view[...] = sevens
    assert (larger == 7).all()


@on_both
@pytest.mark.parametrize("k", [8, 64])
def test_ones(k, backend):
    a = np.ones((128, k), np.float16)
    assert (mb.gemm(a, a.T.copy(), backend=backend) == k).all()


@on_both
def test_empty_sides(backend):
    out = np.full((2, 3), np.nan, np.float16)
    assert (mb.gemm(*operands(2, 3, 0), out=out, backend=backend) == 0).all()
    assert (mb.gemm(*operands(2, 3, 0), out + 1, beta=3, backend=backend) == 3).all()
    assert mb.gemm(*operands(0, 9, 7), backend=backend).shape == (0, 9)


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_beta_zero_ignores_the_nans_in_c(dtype, backend):
    a, b = operands(65, 72, 64, dtype)
    c = np.full((65, 72), np.nan, dtype)
    assert_same(mb.gemm(a, b, c, beta=0, backend=backend), exact(a, b))
    assert_same(mb.gemm(a, b, c, beta=0, out=c, backend=backend), exact(a, b))


@pytest.mark.parametrize("function", [mb.gemm, mb.precompile])
def test_c_without_beta_is_refused_and_kept(function):
    (a, b), c = operands(8, 8, 8), np.full((8, 8), 100, "f2")
    with pytest.raises(TypeError, match="c needs a beta: pass beta=1"):
        function(a, b, c, out=c)
    assert (c == 100).all()


@on_both
@pytest.mark.parametrize("dtype", WIDE)
def test_a_product_worked_by_hand(dtype, backend):
    a, b = np.arange(6).reshape(2, 3).astype(dtype), np.arange(12).reshape(3, 4).astype(dtype)
    assert f64(mb.gemm(a, b, backend=backend)).tolist() == [[20, 23, 26, 29], [56, 68, 80, 92]]


def ordinary_helper(x):
    return x


A, B = operands(8, 16, 24)
BYTES = {"a": A.astype("i1"), "b": B.astype("i1"), "out": None}
HUGE = np.broadcast_to(np.float16(1), (2**21, 2**21))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"a": A.astype("c8")}, TypeError, "a is complex64, and the kernels take float16"),
        ({"a": A.astype(int), "b": B.astype(int)}, TypeError, "a is int64"),
        ({"a": A.astype("i1"), "b": B.astype(E4M3)}, TypeError, "a is int8 but b is float8"),
        ({"a": A[0, 0]}, ValueError, "a is a single number"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "do not broadcast"),
        ({"bias": A[:, 0]}, ValueError, r"each row has shape \(8, 1\)"),
        ({"bias": np.ones(16)}, TypeError, "bias is float64.*float16, bfloat16 or float32"),
        ({"bias": 1.0}, TypeError, "bias must be a NumPy"),
        ({"c": np.ones((2, 8, 16), "f2"), "beta": 0}, ValueError, r"c has shape \(2, 8, 16\)"),
        ({"beta": 1}, ValueError, "there is no c"),
        ({"alpha": "2"}, TypeError, "alpha must be a real number"),
        ({"alpha": 1j}, TypeError, "alpha must be a real number"),
        ({"alpha": 10**400}, ValueError, "alpha is 1000.*too large"),
        (BYTES | {"alpha": np.nan}, ValueError, "alpha must be one too"),
        ({"alpha": 1e39}, ValueError, "too large for the float32 sums"),
        (BYTES | {"alpha": 0.5}, ValueError, "alpha must be one too"),
        (BYTES | {"activation": "gelu"}, TypeError, "gelu gives fractions"),
        (BYTES | {"out_dtype": "f4"}, TypeError, "products of int8 give int32"),
        ({"out_dtype": "f4"}, TypeError, "out_dtype is float32 but out is float16"),
        ({"out_dtype": "half a float"}, TypeError, "not a type of number"),
        ({"precision": "tf32"}, TypeError, "is for float32"),
        ({"precision": "high"}, ValueError, "precision must be"),
        ({"activation": "swish"}, ValueError, "choose from relu, gelu, silu"),
        ({"activation": 3}, TypeError, "not a plain Python function"),
        ({"activation": lambda x, y: x}, TypeError, "must take one number"),
        ({"activation": lambda x: ordinary_helper(x)}, TypeError, "`ordinary_helper`.*cuda.jit"),
        ({"activation": lambda x: (x, x)}, TypeError, "must return one real number"),
        ({"a": HUGE, "b": HUGE, "out": None}, ValueError, "268,435,456 fit one call"),
        ({"a": HUGE[:4096, :4096], "b": HUGE[:4096, :4096], "out": None}, ValueError, "simulate"),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(change, error, words):
    out = np.full((8, 16), 7, np.float16)
    with pytest.raises(error, match=words):
        mb.gemm(**{"a": A, "b": B, "out": out, "backend": "simulator"} | change)
    assert (out == 7).all()


@on_both
@pytest.mark.parametrize("dtype", [np.float16, np.float64, mb.float8_e5m2])
@pytest.mark.parametrize("sides", [((3, 5), (5, 4)), ((2, 3, 5), (5, 4)), ((5,), (5, 4))], ids=str)
def test_with_alpha_0_a_and_b_are_not_read(dtype, sides, backend):
    a, b = np.full(sides[0], np.nan, dtype), np.full(sides[1], np.inf, dtype)
    c, bias = np.float16([1, -2, 3, 4]), np.float16(0.5)
    out = mb.gemm(a, b, c, alpha=-0.0, beta=2, bias=bias, activation="relu", backend=backend)
    assert out.shape == (*sides[0][:-1], 4)
    assert (out.astype("f8") == [2.5, 0, 6.5, 8.5]).all()
    assert (mb.gemm(a, b, alpha=0, backend=backend).astype("f8") == 0).all()

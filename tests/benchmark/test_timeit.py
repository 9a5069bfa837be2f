"""`timeit` on functions of the caller's own."""

import re

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.benchmark import bench

SHAPE = 1024, 1024, 1024
v4 = mb.configure("v4").launch


def timed(capsys, *functions, **options):
    """Each line that `timeit` prints, by its label."""
    mb.timeit(*functions, shape=SHAPE, **options)
    _, *lines = capsys.readouterr().out.splitlines()
    return dict(line.strip().split(": ", 1) for line in lines)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def my_launch(a, b, c):
    return mb.configure("v4", group=4).launch(a, b, c)


@pytest.mark.parametrize(
    ("given", "options", "error", "words"),
    [
        (mb.configure("v4").kernel, {}, TypeError, "neither a kernel nor a Launch"),
        (v4(*np.zeros((3, 8, 8), "f2")), {}, TypeError, "neither a kernel nor a Launch"),
        (v4, {"dtype": np.int64}, TypeError, "int64 cannot be timed"),
        (v4, {"dtype": "half and half"}, TypeError, "is not a type of number"),
        (v4, {"dtype": np.int8, "shape": (64, 64, 24)}, ValueError, "multiples of 16"),
        ("v4", {"dtype": np.float32}, TypeError, "v4 takes .*, not float32"),
    ],
)
def test_bad_arguments_are_refused_with_or_without_a_gpu(given, options, error, words):
    with pytest.raises(error, match=words):
        mb.timeit(given, **options)


def test_who_is_timed():
    def labels(*given, kind=None):
        return [label for group in bench._entrants(given, kind) for label in group]

    assert labels() == labels(kind="float16") == ["v4"]
    assert labels(kind="int8") == ["tuned"]
    assert labels(timed) == ["tuned", "timed"]
    assert labels(timed, "v3", timed) == ["v3", "timed", "timed #3"]


@pytest.fixture
def no_gpu(monkeypatch):
    def find_gpu():
        raise mb.Unavailable("there is no GPU")

    monkeypatch.setattr(bench, "find_gpu", find_gpu)


def test_with_no_gpu_it_gives_labelled_estimates_and_no_rows(no_gpu, capsys):
    small = mb.configure("v4", tile_m=64, tile_n=32)

    def through_matmul(a, b, c):
        mb.matmul(a, b, out=c, version=small, backend="simulator")

    operator = mb.operator(writes="c")(lambda a, b, c: small.launch(a, b, c))
    rows = mb.timeit(small, small.launch, through_matmul, operator, shape=(64, 64, 2**20))
    why, title, *lines = capsys.readouterr().out.splitlines()
    assert why == "Nothing was timed: there is no GPU."
    assert title == "64×64×1048576, estimated for an H100, with no result checked:"
    assert rows == []
    alone = mb.estimate(small, shape=(64, 64, 2**20))
    assert [x.microseconds for x in rows.estimates.values()] == [alone.microseconds] * 4
    for name, line in zip(rows.estimates, lines[::2], strict=True):
        speed = f"{alone.tflops:.3g} TFLOP/s"
        assert (
            line == f"  {name}: about {speed} (estimated, usually within {alone.usual_error:.0%})"
        )
    assert lines[1::2] == [f"    {alone.sentence}"] * 4


def by_numpy(a, b, c):
    c[:] = a @ b


@pytest.mark.parametrize(
    ("given", "shape", "words"),
    [
        ("b1", SHAPE, "Blackwell"),
        ("v4", (64, 64, 63), "a copy of `a`"),
        (by_numpy, (8192,) * 3, "outside any kernel"),
        (lambda a, b, c: c.copy_(a), SHAPE, "'ndarray' object has no attribute 'copy_'"),
        (lambda a, b, c: None, SHAPE, "returns no Launch"),
    ],
)
def test_what_cannot_be_estimated_is_named(no_gpu, capsys, given, shape, words):
    assert mb.timeit("b2", given, shape=shape).estimates == {}
    assert re.search(f"\n  \\S+: not estimated: .*{words}", capsys.readouterr().out.split("b2:")[1])


def test_an_estimate_of_your_own_task_changes_no_argument(no_gpu, capsys):
    @cuda.jit
    def double(g_x):
        g_x[cuda.grid(1)] *= 2

    x = np.ones(2**20, np.float32)
    found = mb.timeit(lambda x: mb.Launch(double, 2**12, 256, (x,)), args=(x,), reference=np.copy)
    assert (x == 1).all()
    assert (
        f"about {found.estimates['<lambda>'].microseconds:.3g} µs (est" in capsys.readouterr().out
    )


@pytest.mark.gpu
def test_a_launch_is_timed_as_ours_is(torch, capsys):
    found = timed(capsys, my_launch, v4, "v4")
    assert list(found) == ["cuBLAS", "v4", "my_launch", "launch"]
    assert all(line.endswith("of cuBLAS") for line in found.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype", [np.float16, np.float32, "tf32", np.float64, mb.float8_e4m3fn, np.int8], ids=str
)
def test_a_function_that_writes_c_in_each_type(torch, dtype, capsys):
    def mine(a, b, c):
        mb.gemm(a, b, out=c, precision="tf32" if dtype == "tf32" else None)

    found = timed(capsys, mine, dtype=dtype)
    assert list(found) == ["cuBLAS", "tuned", "mine"]
    assert found["mine"].endswith("of cuBLAS")


@pytest.mark.gpu
def test_what_no_graph_can_hold_is_timed_without_one(torch, capsys):
    stream = torch.cuda.Stream()

    def waits(a, b, c):
        torch.matmul(a, b, out=c)
        torch.cuda.synchronize()

    def strays(a, b, c):
        with torch.cuda.stream(stream):
            torch.matmul(a, b, out=c)

    @cuda.jit
    def plain(g_a, g_b, g_c):
        col, row = cuda.grid(2)
        total = np.float32(0)
        for k in range(g_a.shape[1]):
            total += g_a[row, k] * g_b[k, col]
        g_c[row, col] = total

    def through_numba(a, b, c):
        plain[(64, 64), (16, 16)](*map(cuda.as_cuda_array, (a, b, c)))

    def allocates(a, b, c):
        c.copy_(a @ b)

    found = timed(capsys, waits, strays, through_numba, allocates, dtype=np.float32)
    without = [name for name, line in found.items() if "no graph" in line]
    assert without == ["waits", "strays", "through_numba"]


@pytest.mark.gpu
def test_wrong_functions_are_not_timed(torch, capsys):
    answers = []

    def remembers(a, b, c):
        answers.append(answers[0] if answers else a @ b)
        c.copy_(answers[0])

    for function, why in [
        (lambda a, b, c: v4(a[:, :-64], b[:-64], c), "elements are wrong"),
        (lambda a, b, c: v4(a[:-1], b, c[:-1]), "within rows 1023-1023"),
        (lambda a, b, c: a @ b, "leaves c as it was"),
        (lambda a, b, c: torch.matmul(a.zero_(), b, out=c), "changes a or b"),
        (remembers, "elements are wrong"),
    ]:
        with pytest.raises(AssertionError, match=f"is wrong, so it was not timed: .*{why}"):
            timed(capsys, function)
    assert not capsys.readouterr().out


def double(x, out):
    out[...] = 2 * x


ONES = np.ones(4), np.ones(4)


@pytest.mark.parametrize(
    ("given", "options", "error", "words"),
    [
        (double, {"args": ONES}, TypeError, "checks before it times"),
        ("v4", {"rival": double}, TypeError, "not versions"),
        (double, {"args": ONES[0], "rival": double}, TypeError, "a tuple of the arguments"),
        (double, {"args": (ONES[0], [*ONES]), "rival": double}, TypeError, r"inside args\[1\]"),
        (double, {"rival": double, "tolerance": np.nan}, ValueError, "from 0 to 1"),
        (double, {"tolerance": 0.1}, TypeError, "a reference of your own"),
    ],
)
def test_a_task_of_ones_own_is_checked_with_or_without_a_gpu(given, options, error, words):
    with pytest.raises(error, match=words):
        mb.timeit(given, **options)


@cuda.jit
def scale_kernel(x, out, n):
    if (i := cuda.grid(1)) < n:
        out[i] = 2 * x[i]


def scaling(short_by=0):
    @mb.operator(writes="out")
    def scale(out, x):
        return mb.Launch(scale_kernel, len(x) // 256, 256, (x, out, len(x) - short_by))

    return scale


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_operator_is_timed_on_copies_beside_its_rival(torch, library, capsys):
    x, out = np.arange(2**21, dtype=np.float32), np.zeros(2**21, np.float32)
    args = (out, x) if library == "numpy" else [torch.tensor(y, device="cuda") for y in (out, x)]

    def reference(out, x):
        assert type(x) is type(args[1])
        return x + x

    rows = mb.timeit(scaling(), args=args, reference=reference, rival=lambda out, x: 2 * x)
    assert [(row["name"], row["graph"]) for row in rows] == [("rival", True), ("scale", True)]
    assert rows[1]["speedup"] == rows[0]["microseconds"] / rows[1]["microseconds"]
    assert f"scale: {rows[1]['microseconds']:,.1f} µs" in capsys.readouterr().out
    assert not args[0].any()
    assert args[1][-1] == 2**21 - 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int32])
@pytest.mark.parametrize("value", [0, 1])
def test_what_was_not_written_is_wrong_though_the_array_held_the_answer(torch, dtype, value):
    x = np.full(2**21, value, dtype)
    with pytest.raises(AssertionError, match=r"scale is wrong.* 1 of 2,097,152 elements"):
        mb.timeit(scaling(short_by=1), args=(2 * x, x), reference=lambda out, x: 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_nor_does_a_new_array_pass_for_what_its_memory_last_held(torch, waits):
    def half(x):
        out = torch.empty_like(x)
        torch.mul(x[::2], 2, out=out[::2])
        if waits:
            torch.cuda.synchronize()
        return out

    with pytest.raises(AssertionError, match="half is wrong"):
        mb.timeit(half, args=(torch.randn(2**21, device="cuda"),), rival=lambda x: 2 * x)


@pytest.mark.gpu
def test_a_result_may_be_an_input_too(torch):
    x, y = torch.randn(2, 2048, 1024, device="cuda", dtype=torch.bfloat16).mT
    add = {"args": (x, 3, y), "reference": lambda x, n, y: y.double() + n * x.double()}
    (row,) = mb.timeit(lambda x, n, y: y.add_(x, alpha=n), **add)
    assert list(row) == ["name", "microseconds", "graph"]
    with pytest.raises(AssertionError, match="elements of its result are wrong"):
        mb.timeit(lambda x, n, y: torch.mul(x, n, out=y), **add)
    with pytest.raises(AssertionError, match=r"changes args\[0\]"):
        mb.timeit(lambda x, n, y: y.add_(x.mul_(n)), **add)


@pytest.mark.gpu
def test_a_reference_alone_takes_the_usual_arrays(torch):
    def fused(a, b, c):
        mb.gemm(a, b, out=c, activation="relu")

    rows = mb.timeit(fused, shape=SHAPE, rival=lambda a, b, c: (a @ b).relu())
    assert [row["name"] for row in rows] == ["rival", "fused"]

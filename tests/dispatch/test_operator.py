"""`mb.operator` in the simulator, and on a stand-in for CuPy's arrays."""

import copy
import itertools
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from dispatch.stand_in import There, install
from matmul_book.dispatch import autotune
from support import ROOT

OFFSET = 0
TICKS = itertools.count()


@cuda.jit
def scaled(g_x, g_y, factor):
    g_y[cuda.threadIdx.x] = factor * g_x[cuda.threadIdx.x] + OFFSET


@cuda.jit
def added(g_x, g_y):
    g_y[cuda.threadIdx.x] += g_x[cuda.threadIdx.x]


def scaling(x, y, factor=1.0):
    return mb.Launch(scaled, 1, x.shape[0], (x, y, float(factor)))


scale = mb.operator(writes="y")(scaling)


def counting(size=4):
    return np.arange(1, size + 1, dtype="f4")


@pytest.fixture
def gpu(monkeypatch):
    card = install(monkeypatch)
    card.runs = True
    return card


def results(operator, *rest, **options):
    """Of three calls, each on new arrays."""
    arrays = [(There(counting() * i), There(np.zeros(4, "f4"))) for i in (1, 2, 3)]
    return [operator(x, y, *rest, **options).numbers.tolist() for x, y in arrays]


def multiples(*factors):
    return [(counting() * factor).tolist() for factor in factors]


def test_on_numpy_arrays_with_several_launches_and_results():
    @mb.operator(writes=["y", "z"])
    def both(x, y, *, z):
        between = np.empty_like(x)
        yield from (scaling(x, between, 2), scaling(between, y, 3), scaling(y, z, -1))

    y, z = np.zeros((2, 4), "f4")
    first, second = both(counting(), z=z, y=y)
    assert (first is y, second is z) == (True, True)
    assert [y.tolist(), z.tolist()] == multiples(6, -6)
    assert len(both.launches(counting(), y, z=z)) == 3


def test_a_model_that_holds_one_can_be_copied():
    assert copy.deepcopy([scale])[0] is scale


def test_with_no_gpu_the_first_config_is_taken(monkeypatch):
    monkeypatch.setattr("matmul_book.dispatch.backends.choose", lambda *_: None)
    tuned = mb.operator(writes="y", configs=[2, 3])(lambda x, cfg, y: scaling(x, y, cfg))
    x, y = counting(), counting()
    assert (tuned.pick(x, y), tuned(x, y)[0], tuned(x, y, cfg=5)[0]) == (2, 2, 5)


def test_a_write_that_is_not_declared_is_refused_and_undone():
    x, y = counting(), np.zeros(4, "f4")
    with pytest.raises(ValueError, match=r"writes to x, .* say writes=\['y', 'x'\]"):
        mb.operator(writes="y")(lambda x, y: scaling(y, x))(x, y)
    assert [x.tolist()] == multiples(1)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: mb.operator(writes="c")(scaling), ValueError, "no argument 'c'; it has x, y, f"),
        (lambda: mb.operator(writes="y", configs=[1])(scaling), ValueError, "no argument 'cfg'"),
        (lambda: mb.operator(writes=())(scaling), ValueError, "writes must name"),
        (lambda: mb.operator(writes="g_y")(scaled), TypeError, "function that returns launches"),
        (lambda: mb.operator(writes="x")(lambda *x: ()), TypeError, "one value with a name"),
        (lambda: mb.operator(writes="x")(lambda x: None)(counting()), TypeError, "not NoneType"),
        (lambda: scale(counting()), TypeError, "missing a required argument: 'y'"),
        (lambda: scale(counting(), [0.0]), TypeError, "y must be a NumPy, Numba, CuPy or"),
        (lambda: scale(counting(), np.broadcast_to(counting(), 4)), ValueError, "y is read-only"),
    ],
)
def test_bad_input(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.compiler
class TestOnAGpu:
    def test_views_are_replayed_at_new_addresses(self, gpu):
        @mb.operator(writes="y")
        def swap(x, y):
            return scaling(x[:2], y[2:]), scaling(x[2:], y[:2])

        results(swap)
        plans = gpu.plans
        assert results(swap) == [[3 * i, 4 * i, i, 2 * i] for i in (1, 2, 3)]
        assert gpu.plans == plans

    def test_each_number_has_its_own_plan(self, gpu):
        for factor in 2, 2.5, np.float32(3), 2:
            assert results(scale, factor) == multiples(factor, 2 * factor, 3 * factor)
        plans = gpu.plans
        assert results(scale, 2.5)[0] == multiples(2.5)[0]
        assert gpu.plans == plans

    def test_arguments_that_are_one_array_and_then_two(self, gpu):
        x = There(counting())
        for _ in range(3):
            scale(x, x, 2)
        assert [x.numbers.tolist()] == multiples(8)
        assert results(scale, 2) == multiples(2, 4, 6)

    @pytest.mark.filterwarnings("ignore:.*runs anew")
    def test_with_arrays_alone_the_function_still_sees_which_are_one(self, gpu):
        mine = mb.operator(writes="y")(lambda x, y: scaling(x, y, 3 if x is y else 2))
        for _ in range(3):
            assert results(mine) == multiples(2, 4, 6)
            x = There(counting())
            assert [mine(x, x).numbers.tolist()] == multiples(3)
            assert [mine(x, x[:]).numbers.tolist()] == multiples(6)

    def test_whatever_changes_is_seen(self, gpu, monkeypatch):
        @dataclass(eq=False)
        class Settings:
            factor: int

        closed, listed, given = 1, [1], Settings(1)

        @mb.operator(writes="y")
        def mine(x, y, settings):
            return scaling(x, y, closed * listed[0] * settings.factor)

        assert results(mine, given) == multiples(1, 2, 3)
        closed = 2
        assert results(mine, given) == multiples(2, 4, 6)
        listed[0] = 3
        assert results(mine, given) == multiples(6, 12, 18)
        given.factor = -1
        assert results(mine, given) == multiples(-6, -12, -18)
        before = gpu.plans
        monkeypatch.setitem(globals(), "OFFSET", 1)
        assert results(mine, given)[0] == [-5, -11, -17, -23]
        assert gpu.plans > before

    def test_a_function_that_counts_its_calls(self, gpu):
        state = SimpleNamespace(step=0)

        @mb.operator(writes="y")
        def mine(x, y):
            state.step += 1
            return scaling(x, y, state.step)

        with pytest.warns(UserWarning, match="changes a value that it reads"):
            assert results(mine) == multiples(1, 4, 9)

    @pytest.mark.parametrize(
        ("function", "factors", "reason"),
        [
            (lambda x, y: scaling(x, y, x.numbers[0]), (1, 4, 9), "needs more than its arrays'"),
            (
                lambda x, y: scaling(There(np.ones(4, "f4").cumsum()), y),
                (1, 1, 1),
                "not an argument",
            ),
            (
                lambda x, y: scaling(x, y, 1 + random.random() / 1e9),
                (1, 2, 3),
                "random may give a new",
            ),
            (lambda x, y: scaling(x, y, 1 + next(TICKS) / 1e12), (1, 2, 3), "launches differ"),
            (lambda x, y: mb.run(scaling(x, y)) or scaling(y, y, 2), (2, 4, 6), "needs more than"),
            (lambda x, y: scaling(x, y, 2 if x[:1] else 0), (2, 4, 6), "the host cannot test"),
        ],
    )
    def test_what_cannot_be_replayed_is_right_and_named_once(self, function, factors, reason, gpu):
        with pytest.warns(UserWarning, match=f"runs anew at every call.*{reason}") as caught:
            assert results(mb.operator(writes="y")(function)) == multiples(*factors)
        assert [warning.filename for warning in caught] == [__file__]

    def test_arrays_inside_an_argument(self, gpu):
        mine = mb.operator(writes="y")(lambda xs, y: scaling(xs[1], y))
        with pytest.warns(UserWarning, match="an argument by itself"):
            assert results(lambda x, y: mine([y, x], y)) == multiples(1, 2, 3)

    def test_a_captured_array_is_read_at_every_call(self, gpu):
        table = There(counting())
        mine = mb.operator(writes="y")(lambda x, y: scaling(x, y, table.numbers[1]))
        with pytest.warns(UserWarning, match="uses the array table: pass that as an argument"):
            assert results(mine) == multiples(2, 4, 6)
        table.numbers[1] = 5
        assert results(mine) == multiples(5, 10, 15)

    def test_a_write_that_is_not_declared_never_starts(self, gpu):
        with pytest.raises(ValueError, match="writes to x, which it does not declare"):
            results(mb.operator(writes="y")(lambda x, y: scaling(y, x[1:])))
        assert not gpu.launches

    def test_the_fastest_config_that_runs_is_picked_once(self, gpu, monkeypatch, tmp_path):
        from matmul_book.gpu import driver, stopwatch

        def tuned(x, y, cfg):
            if not cfg:
                raise ValueError("none at all")
            return [scaling(x, y, cfg)] * cfg

        def launches_made(work):
            gpu.launches.clear(), work()
            return len(gpu.launches)

        monkeypatch.setenv("MATMUL_BOOK_CACHE", str(tmp_path))
        monkeypatch.setattr(autotune, "_picks", {})
        monkeypatch.setattr(driver, "is_capturing", lambda _: False)
        monkeypatch.setattr(stopwatch, "saved", lambda *_: lambda: None)
        monkeypatch.setattr(stopwatch, "microseconds", lambda x, *_: [*map(launches_made, x)])
        declare = mb.operator(writes="y", configs=[4, 0, 2, 3])
        with pytest.warns(UserWarning, match="0 is left out of the tuning: none at all"):
            assert results(declare(tuned)) == multiples(2, 4, 6)
        autotune._picks.clear()  # as in another process
        monkeypatch.setattr(driver, "is_capturing", lambda _: True)
        assert results(declare(tuned)) == multiples(2, 4, 6)
        with pytest.raises(RuntimeError, match="while a graph is captured"):
            declare(tuned)(There(counting(2)), There(counting(2)))

    def test_run_replays_with_new_arrays_and_numbers(self, gpu, monkeypatch):
        def run(x, y):
            mb.run(scaling(x, y, next(factors)))
            return y

        factors = itertools.count(1)
        assert (results(run), gpu.plans) == (multiples(1, 4, 9), 1)
        monkeypatch.setitem(globals(), "OFFSET", 1)
        assert (results(run)[0], gpu.plans) == ([5, 9, 13, 17], 2)


@pytest.mark.parametrize("name", ["gemm", "operator"])
def test_the_examples_in_the_reference(name):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "book/reference/api.md").read_text("utf-8"), re.DOTALL
    )
    (block,) = (x for x in blocks if f"mb.{name}(" in x)
    assert re.search(r"assert|mb\.check", block)
    exec(compile(block, "api.md", "exec"), {})

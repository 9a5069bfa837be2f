"""The host's fast path, with a driver that only notes what it is asked to launch."""

import contextlib
import ctypes
import gc
import itertools
import re
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import matmul_book as mb
from dispatch import stand_in
from matmul_book.dispatch import backends, replay
from matmul_book.dispatch.gemm import api
from matmul_book.gpu import libraries
from matmul_book.gpu.matrix import DeviceArray, Owner
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import HOPPER

pytestmark = pytest.mark.compiler


@dataclass(eq=False)
class Fake:
    shape: tuple
    address: int
    dtype: str = "f2"
    strides: tuple = ()


class Library:
    name = "fake"
    free = None

    def view(self, name, x):
        strides = x.strides or np.empty(x.shape, x.dtype).strides
        return DeviceArray(x.address, x.shape, strides, np.dtype(x.dtype), Owner(x))

    def pointer(self, x):
        return x.address

    def signature(self, x):
        return x.shape, self.view("", x).strides, x.dtype

    def maker(self, like, shape, dtype):
        return lambda like: Fake(shape, next(self.free), dtype)

    def scratch(self, like, nbytes):
        return next(self.free), None

    device = stream = note_write = lambda self, x: 0


@pytest.fixture
def call(really_call, monkeypatch):
    """The same, with an empty stand-in for each kernel, since compiling takes seconds."""
    from matmul_book.gpu.compiler import compile as compiling

    report = SimpleNamespace(ptx="", shared_bytes=0)
    monkeypatch.setattr(compiling, "_load_or_compile", lambda _: compiling.Compiled("", 0, report))
    monkeypatch.setattr(compiling, "_latest", {})
    monkeypatch.setattr(compiling, "_by_values", {})
    return really_call


@pytest.fixture
def really_call(monkeypatch):
    """Runs gemm, with new memory from `free` on. Returns its launches, and if it was planned."""
    from matmul_book.gpu import driver, launch

    library, launches, plans, compute = Library(), [], [], api.compute

    def start(prepared, stream):
        """Reads the parameters as the driver would, through their table."""
        maps = [x for x in prepared.parameters if isinstance(x, driver.TensorMap)]
        rest = [repr([*x.arguments[:2], *x.arguments[3:]]) for x in maps]
        words = stand_in.words_of(prepared) + rest
        launches.append(((prepared.function, prepared.sides, prepared.cluster), words))

    monkeypatch.setitem(libraries._BY_CLASS, Fake, library)
    monkeypatch.setattr(replay, "known", {})
    monkeypatch.setattr(backends, "find_gpu", lambda _: Gpu(0, "H100", HOPPER, 132, 50 << 20))
    monkeypatch.setattr(driver, "using", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(driver.TensorMap, "_write", stand_in.write_address)
    monkeypatch.setattr(launch, "_loaded", lambda compiled, _: compiled)
    monkeypatch.setattr(launch.Prepared, "start", start)
    monkeypatch.setattr(api, "compute", lambda *x, **y: plans.append(1) or compute(*x, **y))

    def run(free, *args, function=mb.gemm, **kwargs):
        library.free = itertools.count(free << 32, 1 << 28)
        launches.clear(), plans.clear()
        function(*args, **kwargs)
        return list(launches), bool(plans)

    return run


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [((256, 256, 64), 1), ((64, 64, 16384), 2), ((65, 33, 17), 1), ((2049, 2049, 2049), 4)],
    ids=str,
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_replay_launches_just_what_planning_would(shape, kernels, in_place, call):
    (m, n, k), found = shape, []
    for base, forget in (1, False), (3, False), (3, True):
        sides = (m, k), (k, n), (m, n), (n,)
        a, b, c, bias = (Fake(side, (base << 32) + (i << 28)) for i, side in enumerate(sides))
        if forget:
            replay.forget()
        found.append(call(base + 1, a, b, c, beta=2, bias=bias, out=c if in_place else None))
    (first, _), (replayed, planned_again), (planned, _) = found
    assert not planned_again
    assert first != replayed == planned
    assert len(planned) == kernels


def test_what_changes_a_decision_is_planned_again(call):
    x, y, z = (Fake((64, 64), i << 32) for i in (1, 2, 3))
    assert call(9, x, x, out=z)[1]
    assert call(9, x, y, out=z) == (call(9, x, y, out=z, precision=None)[0], False)
    assert {x.address, y.address} <= {*call(9, x, y, out=z)[0][0][1]}
    assert call(9, x, y, out=z, alpha=2)[1]
    assert call(9, Fake((64, 64), x.address + 2), y, out=z)[1]
    for gap, overlaps in (8192, False), (8176, True), (-8176, True), (-8192, False):
        assert call(9, x, y, out=Fake((64, 64), y.address + gap))[1] == overlaps


@pytest.mark.parametrize("shape", [(256, 256, 64), (64, 64, 16384)], ids=str)
def test_new_numbers_are_replayed_and_launch_what_planning_would(shape, call):
    m, n, k = shape
    a, b, c = (Fake(side, i << 32) for i, side in enumerate([(m, k), (k, n), (m, n)], 1))
    bias = Fake((n,), 4 << 32)
    numbers = [(2, 2), (0.1, -7), (np.float32(3), 1 + 1e-12), (1e-60, 2), (2, 2)]
    replayed = [call(9, a, b, c, alpha=x, beta=y, bias=bias) for x, y in numbers]
    assert [planned for _, planned in replayed] == [True, False, False, False, False]
    for (alpha, beta), (launches, _) in zip(numbers, replayed, strict=True):
        replay.forget()
        assert call(9, a, b, c, alpha=alpha, beta=beta, bias=bias) == (launches, True)
        assert {float(np.float32(alpha)), float(np.float32(beta))} <= {*launches[-1][1]}
    with pytest.raises(ValueError, match="too large"):
        call(9, a, b, c, alpha=1e39, beta=2, bias=bias)
    with pytest.raises(TypeError, match="must be a real number"):
        call(9, a, b, c, alpha=2 + 0j, beta=2, bias=bias)
    assert [call(9, a, b, c, beta=0)[1] for _ in range(2)] == [True, False]
    with pytest.raises(TypeError, match="c needs a beta"):
        call(9, a, b, c)


def test_a_new_integer_is_checked_and_replayed(call):
    a, b = Fake((64, 0), 1 << 32, "i1"), Fake((0, 64), 2 << 32, "i1")
    call(9, a, b, alpha=2)
    ((_, words),), planned = call(9, a, b, alpha=-3.0)
    assert not planned
    assert 2**32 - 3 in words
    with pytest.raises(ValueError, match="alpha must be one too"):
        call(9, a, b, alpha=0.5)


@pytest.mark.parametrize("shape", [(256, 256, 64), (64, 64, 16384)], ids=str)
@pytest.mark.parametrize("form", ["each", "one", "number"])
def test_a_replay_sees_new_scales(shape, form, call):
    (m, n, k), found = shape, []
    for base, forget in (1, False), (3, False), (3, True):
        sides = (m, k), (k, n), (m, 1), (n,) if form == "each" else ()
        a, b, of_a, of_b = (Fake(x, (base << 32) + (i << 28)) for i, x in enumerate(sides))
        if forget:
            replay.forget()
        found.append(call(9, a, b, scale_a=of_a, scale_b=base if form == "number" else of_b))
    _, (replayed, planned_again), (planned, _) = found
    assert not planned_again
    assert replayed == planned
    assert {of_a.address, 3.0 if form == "number" else of_b.address} <= {*planned[-1][1]}


def test_with_alpha_0_neither_a_nor_b_reaches_a_kernel(call):
    for base, planned in (1, True), (3, False):
        a, b, c = (Fake((64, 64), (base << 32) + (i << 28)) for i in range(3))
        ((_, words),), was_planned = call(9, a, b, c, alpha=0, beta=2)
        assert was_planned == planned
        assert {a.address, b.address, c.address} & {*words} == {c.address}


def test_address_0_is_refused_after_a_call_just_like_it(call):
    x = Fake((64, 64), 1 << 32)
    call(9, x, x)
    with pytest.raises(TypeError, match="b has no storage"):
        call(9, x, Fake((64, 64), 0))


def test_a_map_asks_the_driver_once_for_an_address_that_recurs(monkeypatch):
    from matmul_book.gpu import driver

    asked, many = [], range(4096, 4096 + 16 * driver._MOST_ADDRESSES, 16)

    def words(address):
        return np.arange(address, address + 16, dtype=np.uint64).tobytes()

    def write(tensor_map, address):
        asked.append(address)
        ctypes.memmove(tensor_map.address, words(address), 128)
        return (0,)

    monkeypatch.setattr(driver.TensorMap, "_write", write)
    tensor_map = driver.TensorMap(0, ())
    for address in 1024, 2048, 1024, 2048, *many, 1024:
        tensor_map.point_at(address)
        assert ctypes.string_at(tensor_map.address, 128) == words(address)
    assert asked == [1024, 2048, *many, 1024]  # it does not remember without end


def test_workspaces_are_freed_before_a_call_that_compiles_returns(really_call, monkeypatch):
    """A graph that has captured an allocation, and not its free, can be launched only once."""
    alive, taken = weakref.WeakSet(), []

    def scratch(library, like, nbytes):
        alive.add(memory := Fake((nbytes,), next(library.free)))
        taken.append(nbytes)
        return memory.address, memory

    monkeypatch.setattr(Library, "scratch", scratch)
    a, b = Fake((2049, 2049), 1 << 32), Fake((2049, 2049), 2 << 32)
    gc.disable()
    try:
        really_call(9, a, b, activation=lambda x: x + 1)
        assert (len(taken), len(alive)) == (3, 0)
    finally:
        gc.enable()


def test_attention_replays_as_it_would_plan(call):
    def launches(first, **options):
        shapes = (4, 200, 128), (2, 300, 128), (2, 300, 128)
        arrays = [Fake(shape, i << 32, "bfloat16") for i, shape in enumerate(shapes, first)]
        return list(call(9, *arrays, function=mb.attention, **options)[0])

    before, replayed = launches(1), launches(5)
    assert len(replay.known) == 1
    assert launches(5, scale=0.5) != replayed != before
    replay.forget()
    assert launches(5) == replayed


def layer(leading, n=1024, k=8192, fused=False, base=1):
    """A call's arguments. The weight is stored (N, K)."""
    places = itertools.count(base << 40, 1 << 36)
    arguments = {"a": Fake((*leading, k), next(places))}
    arguments["b"] = Fake((k, n), next(places), strides=(2, 2 * k))
    if fused:
        c, bias, scale = (Fake(x, next(places)) for x in [(*leading, n), (n,), (*leading, 1)])
        arguments |= {
            "c": c,
            "out": c,
            "bias": bias,
            "scale_a": scale,
            "alpha": base + 1,
            "beta": 3,
        }
    return arguments


@pytest.mark.parametrize(
    ("lengths", "fused", "kernels"),
    [
        ([(7,), (2,), (61,), (64,), (65,), (2041,)], False, {1, 2}),
        ([(2, 3), (3, 2), (5, 1)], True, {2}),
        ([(2048,), (2041,), (3000,)], True, {1}),  # here c has tensor maps too
    ],
)
def test_a_new_length_is_not_planned_and_launches_just_what_planning_would(
    lengths, fused, kernels, call
):
    call(9, **layer(lengths[0], fused=fused))
    filled = [call(9, **layer(x, fused=fused, base=2)) for x in lengths[1:]]
    assert {len(launches) for launches, _ in filled} == kernels
    for leading, (launches, planned) in zip(lengths[1:], filled, strict=True):
        replay.forget()
        assert not planned
        assert call(9, **layer(leading, fused=fused, base=2)) == (launches, True)


def test_at_a_new_length_all_that_depends_on_it_is_still_checked(call):
    def arguments(m, rows_of_out, gap):
        given = layer((m,))
        return given | {"out": Fake((rows_of_out, 1024), given["a"].address + gap)}

    call(9, **arguments(4, 4, 1 << 30))
    assert not call(9, **arguments(5, 5, 5 * 16384))[1]
    assert call(9, **arguments(6, 6, 6 * 16384 - 16))[1]  # they overlap
    with pytest.raises(ValueError, match="out has shape"):
        call(9, **arguments(7, 8, 1 << 30))
    c = Fake((4, 1024), 5 << 40)
    call(9, **layer((1, 4)), c=c, beta=1)
    with pytest.raises(ValueError, match="does not broadcast"):
        call(9, **layer((1, 5)), c=c, beta=1)


def test_a_layer_that_needs_copies_is_planned_at_each_length(call):
    assert [call(9, **layer((m,), n=33, k=64))[1] for m in (4, 5, 5)] == [True, True, False]


def test_a_narrow_layers_kernel_does_not_depend_on_the_lengths_before(call):
    call(9, **layer((4000,), n=40, k=1712))
    after_a_long_one = call(9, **layer((223,), n=40, k=1712, base=2))
    assert not call(9, **layer((3000,), n=40, k=1712))[1]
    replay.forget()
    assert call(9, **layer((223,), n=40, k=1712, base=2)) == after_a_long_one


def test_a_layer_keeps_no_array_alive(call):
    arguments = layer((4,))
    alive = weakref.WeakSet(arguments.values())
    call(9, **arguments), call(9, **layer((5,)))
    del arguments
    gc.collect()
    assert len(replay.known) == 3
    assert not alive


@pytest.mark.slow
def test_after_precompile_no_layer_compiles_at_any_length(really_call, monkeypatch, capsys):
    from matmul_book.gpu.compiler import compile as compiling

    call = really_call

    def arguments(m, n, k):
        bias = Fake((1, n), 7 << 40)
        return layer((m,), n, k) | {"bias": bias, "activation": halved}

    counts = []
    call(9, function=lambda: counts.append(mb.precompile(**arguments(1, 512, 512))))
    assert counts == [16 + 5]  # the tuned kernel's; and one row's, with their own second sum
    assert re.search(r"\b(\d+)/\1\b", capsys.readouterr().err)
    monkeypatch.setattr(compiling, "_compile", None)
    monkeypatch.setattr(compiling.cache, "load", None)
    for n, k in (4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336):
        for m in (1, *range(2, 4097, 37)):
            assert call(9, **arguments(m, n, k))[0]


def halved(x):
    return x / 2

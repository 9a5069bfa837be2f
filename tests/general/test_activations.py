"""A reader's activation means the same in the simulator as in the compiled kernel."""

import itertools
import math
import re
import struct

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from general.test_choosing import planned
from matmul_book.parts import exp2
from support import on_both


def applied(activation, values, backend):
    """The activation of each value, which enters as a bias."""
    values = np.resize(values, 8)
    kind = "i1" if values.dtype == np.int32 else values.dtype
    empty = np.zeros((1, 0), kind), np.zeros((0, 8), kind)
    return mb.gemm(*empty, bias=values, activation=activation, backend=backend)[0]


def ptx_of(activation):
    return mb.compile_report(planned((8, 8, 0), "f4", activation=activation)[0][0]).ptx


@on_both
def test_integers_widen_to_64_bits(backend):
    got = applied(lambda x: (x * 1518500250) >> 40, np.int32([20000, -20000]), backend)
    assert got[:2].tolist() == [27, -28]


@on_both
def test_math_on_a_float32_stays_float32(backend):
    assert applied(lambda x: math.log(math.exp(x)), np.float32([100]), backend)[0] == np.inf


@on_both
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_a_named_activation_has_its_limits_at_the_ends(name, dtype, backend):
    most = np.finfo(dtype).max
    got = applied(name, dtype([-np.inf, -most, -1e4, 0, 1e4, most, np.inf, np.nan]), backend)
    np.testing.assert_array_equal(got, dtype([0, 0, 0, 0, 1e4, most, np.inf, np.nan]))


@on_both
@pytest.mark.parametrize(
    ("name", "dtype", "far"),
    [("silu", "f4", 8), ("gelu_tanh", "f4", 8), ("silu", "f8", 700), ("gelu_tanh", "f8", 20)],
)
def test_the_gated_activations_are_right_far_into_their_tails(name, dtype, far, backend):
    x = (far * np.random.default_rng(0).uniform(-1, 1, 256) ** 3).astype(dtype)
    x[:4] = 1e-30, -1e-30, 1e-3, -1e-3
    wide = x.astype(np.float64)
    gate = wide if name == "silu" else math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)
    empty = np.zeros((1, 0), dtype), np.zeros((0, len(x)), dtype)
    got = mb.gemm(*empty, bias=x, activation=name, backend=backend)[0]
    # Rounding the gate already costs an error in proportion to it.
    most = 2 * np.finfo(dtype).eps * (2 + abs(gate))
    assert (abs(got / (wide / (1 + np.exp(-gate))) - 1) < most).all()


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_in_float32_they_neither_divide_nor_widen(name):
    assert not re.search(r"\.f64|(div|rcp\.r)\S*\.f32", ptx_of(name))


@on_both
def test_an_activation_may_call_an_instruction(backend):
    got = applied(lambda x: exp2(x) + x, np.float32([0, 3]), backend)
    assert got[:2].tolist() == [1, 11]


@pytest.mark.compiler
def test_the_compiled_code_looks_for_minus_infinity_too():
    ptx = mb.compile_report(planned((8, 8, 8), "f8", activation="gelu")[0][0]).ptx
    assert "0dFFF0000000000000" in ptx


def numpys(x):
    inside = np.clip(np.mod(x, 2), 0.25, 1.25) + np.sign(x) * np.square(x) + np.arctan(np.abs(x))
    return np.where(x > 1, np.maximum(inside, 2), np.minimum(inside, np.exp(np.negative(x))))


@on_both
@pytest.mark.parametrize("function", [numpys, np.abs, abs, np.floor])
def test_numpys_functions(function, backend):
    x = np.float32([3, 1.5, -2.5, 0, -0.25, 7, np.nan, 0.5])
    np.testing.assert_allclose(applied(function, x, backend), function(x), rtol=1e-6)


@pytest.mark.compiler
def test_each_stand_in_computes_what_numpy_does():
    from matmul_book.gpu.compiler.tracing.user_function import FOR_NUMBERS

    for function, stand_in in FOR_NUMBERS.items():
        points = [1.5, 3.0] if function is np.arccosh else [-0.75, 0.0, 0.25]
        for args in itertools.product(points, repeat=getattr(function, "nin", 3)):
            with np.errstate(all="ignore"):
                want = function(*args)
            if np.isfinite(want) and (function is not np.clip or args[1] <= args[2]):
                assert stand_in(*args) == pytest.approx(want), (function, args)
    assert "ex2" in ptx_of(numpys)


@pytest.mark.compiler
@pytest.mark.parametrize("function", [lambda x: np.round(x), np.rint, lambda x: np.sort(x)])
def test_what_cannot_be_compiled_is_named(function):
    with pytest.raises(TypeError, match=r"(?s)cannot compile the activation.*(round|rint|sort)"):
        ptx_of(function)


SCALE = np.float32(2.5)


@cuda.jit(device=True)
def scaled(x):
    return np.exp(x) * SCALE


@pytest.mark.compiler
def test_a_helper_is_compiled_again_when_what_it_reads_changes(monkeypatch):
    for scale in 2.5, 3.5:
        monkeypatch.setitem(globals(), "SCALE", np.float32(scale))
        assert "0f" + struct.pack(">f", scale).hex().upper() in ptx_of(lambda x: scaled(x))


def test_a_sum_that_rounds_to_zero_passes_the_check():
    a, b = np.float32([[1, 1e-9, -1]]), np.ones((3, 1), "f4")
    assert mb.check(np.zeros((1, 1), "f4"), a, b).worst <= 1

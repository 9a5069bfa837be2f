"""The Python that a kernel may hold: it means what it does to Numba, or is refused by name."""

import enum
import math
import re
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba import cuda

import matmul_book as mb

TILE, FAST = 8, False
TABLE = np.uint8([200, 100])
PAIR = np.dtype([("key", "i4"), ("weights", "f4", 2)])
Point = namedtuple("Point", ["x", "y"])
ORIGIN = Point(np.uint8(200), 0.5)


class Colour(enum.IntEnum):
    RED = 1
    GREEN = 2


@dataclass(frozen=True)
class Sizes:
    tile: int = 4


@cuda.jit(device=True)
def scaled(x, by=2, offset=0):
    return x * by + offset


@cuda.jit(device=True)
def positive_part(x):
    if x > 0:
        return x
    return 0


@cuda.jit(device=True)
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@cuda.jit(device=True)
def scratch_of(n):
    return cuda.local.array(n, np.int8).size


def plain(x):
    return x / 0


def overloaded(x):
    """Numba's `@overload` would give it a body."""


def result_of(body, **names):
    """Run these lines as a kernel that has no source file. The last is the result."""
    *lines, last = body.split("\n")
    source = "".join(f"\n    {line}" for line in [*lines, f"out[0] = {last}"])
    exec(f"def kernel(out, h, f, m, r, n, cfg):{source}", scope := globals() | names)
    out, h, f = np.zeros(1), np.float16([300, 1, 2.5]), np.float32([0.1, 3e38, 0])
    m, r = np.arange(6, dtype=np.int32).reshape(2, 3), np.zeros(2, PAIR)
    mb.simulate(mb.Launch(cuda.jit(scope["kernel"]), 1, 1, (out, h, f, m, r, 4, Sizes())))
    return out[0]


NUMBERS = {
    "total = 0.0\nfor _ in range(3000): total += h[1]\ntotal": 3000,
    "total = 0\nfor _ in range(3000): total += h[1]\ntotal": 3000,
    "total = h[1]\nfor _ in range(3000): total += h[1]\ntotal": 2048,
    "h[0] * h[0]": math.inf,
    "x = h[0] if n else 0\nx * x": 90000,
    "x = 0\nif n: x = h[0]\nx * x": 90000,
    "x, y = (h[0], 1) if n else (f[0], 2)\nx * x": 90000,
    "x = h[0]\nwhile n > 9: x, n = 0.5, n - 1\nx * x": 90000,
    "x = h[0]\nif FAST: x = 0\nx * x": math.inf,
    "x = 0.0\nx = h[0]\nx * x": math.inf,
    "s = cuda.shared.array((2, 2), np.float16)\ns[0, 1] = 300\nx = 0\n"
    "if n: x = s[0][1]\nx * x": 90000,
    "x = positive_part(h[0])\nx * x": 90000,
    "f[1] * 2": 2 * float(np.float32(3e38)),
    "f[1] * np.float32(2)": math.inf,
    "(f[0] > 0) + (f[0] > 0.05) - (n < 0)": 2,
    "1 / (n - 4)": math.inf,
    "plain(n)": math.inf,
    "n // (n - 4) + n % (n - 4)": 0,
    "(n << 61) * 2 + 5": 5,
    "np.uint8(cuda.threadIdx.x - 1)": 255,
    "np.uint32(1) - np.uint32(2)": 2**64,
    "np.int32(2**30) * np.int32(n)": 2**32,
    "cuda.clz(cuda.threadIdx.x)": 32,
    "m[0, 0] = -2.7\nm[0, 0]": -2,
    "m[0, 0] = 1 / f[2]\nm[0, 0]": 2**31 - 1,
    "int(h[2]) + 10 * int(h[2] + 1)": 32,
    "round(f[1] * 1e267, 12) / 1e267": float(np.float32(3e38)) * 1e267 / 1e267,
    "math.lgamma(f[2]) - math.log(f[2])": math.inf,
    "max(math.nan, f[2]) + np.maximum(f[2], 1)": 1,
    "f[2].view(np.int32) + np.float64(2).view(np.int64)": 2**62,
    "z = complex(3, n) * 1j\nabs(z) + z.real": 1,
    "TABLE[0] + TABLE[1] + ORIGIN.x + ORIGIN.x * ORIGIN.y": 600,
    "(Colour(n // 2) == Colour.GREEN) + Colour.GREEN.value * Colour.RED": 3,
    "scaled(n) + scaled(n, offset=1) + scaled(by=3, x=1) + scaled(*(1, 1), 1)": 22,
    "factorial(n) + (lambda x: x / 0)(-1)": -math.inf,
    "sum((h[0], n)) + len(m.shape) + pow(2, n) + divmod(-7, 2)[0]": 318,
}
ARRAYS = {
    "m.reshape(3, 2)[2, 0] + m.ravel()[1] + m.T[2, 1] + m.transpose()[1, 0]": 11,
    "m.view(np.int8)[0, 4] + m.flat[4] + m[..., 1][1] + m[1, ::-1][0]": 14,
    "m[0, :] = (7, 8, 9)\nm[1] = 2\nm.sum() + np.max(m) + m.mean() + m[0].argmin()": 44,
    "i = np.uint32(2)\nm[np.uint8(1), i] = 7\ncuda.atomic.add(m, (1, i), 1) + m[1, i]": 15,
    "a = cuda.local.array(3, np.int8)\na.fill(100)\na.sum() + (100 in a)": 301,
    "total = 0\nfor i, (x, y) in enumerate(zip(m[0], m[1])): total += i * x * y\ntotal": 24,
    "np.maximum(m, 4, m)\nm.sum() + m[0, 1]": 29,
    "r[0].key = 3.5\nr[0]['weights'][1] = 2\nr[1] = r[0]\nr[1].weights[1] + r.key[1]": 5,
    "s = cuda.shared.array(2, RECORD)\nitem = s[1]\nitem.key = 7\ns[1].key": 7,
    "cuda.shared.array((TILE // 2, cfg.tile), np.int8).size + scratch_of(TILE)": 24,
    "cuda.local.array(math.ceil(TILE / 3), np.int8).size": 3,
}


@pytest.mark.parametrize(("body", "want"), (NUMBERS | ARRAYS).items())
def test_it_means_what_it_does_to_numba(body, want):
    assert result_of(body, RECORD=numba.from_dtype(PAIR)) == want


REFUSED = {
    "m[0, :] += 1\n0": (NotImplementedError, r"no `\+=` for the array m and int64"),
    "m == m": (NotImplementedError, "no `==` for the array m and the array m"),
    "m.copy()[0, 0]": (NotImplementedError, "no `copy` for the array m"),
    "m.T.ravel()[0]": (NotImplementedError, "m.ravel would make a new array"),
    "m.sort()": (NotImplementedError, "no `sort` for the array m"),
    "m.reshape(4)[0]": (ValueError, "m.reshape fails"),
    "m[0] = (1, 2)\n0": (ValueError, r"shape \(2,\) do not fit"),
    "m[0]": (TypeError, "the array m cannot be converted to float64"),
    "m[0, n / 2]": (TypeError, "index of m must be an integer, not float64"),
    "m[0, 1 if n else 0.5]": (TypeError, "index of m must be an integer, not float64"),
    "m.flat[6]": (mb.BadAccess, r"m\[2, 0\] is outside"),
    "TABLE[0] = 1\n0": (mb.BadAccess, "TABLE is in constant memory"),
    "cuda.local.array(2, np.int8).sum()": (mb.BadAccess, "nothing has written it"),
    "r[0].size": (AttributeError, "no field 'size'"),
    "f[0] << 1": (TypeError, "no `<<` for float32 and int64"),
    "np.zeros(2)[0]": (NotImplementedError, "numpy's `zeros`"),
    "np.exp(f[0])": (NotImplementedError, "numpy's `exp`"),
    "math.factorial(n)": (NotImplementedError, "math's `factorial`"),
    "overloaded(1)": (NotImplementedError, "overloaded, which has no body"),
    "re.escape(n)": (NotImplementedError, "re's `escape`"),
    "[n, 2][0]": (NotImplementedError, "cannot make a list"),
    "try: m[9, 9] = 1\nexcept Exception: pass\n0": (NotImplementedError, "cannot use `try`"),
    "scaled()": (TypeError, "scaled: missing a required argument"),
    "cuda.shared.array(n, np.int8).size": (TypeError, "cuda.shared.array must be a constant"),
    "cuda.local.array((2, m.shape[0]), np.int8).size": (TypeError, "must be a constant"),
    "cuda.shared.array(shape=cuda.blockDim.x, dtype=np.int8).size": (TypeError, "be a constant"),
}


@pytest.mark.parametrize("body", REFUSED)
def test_it_is_refused_by_name_and_line(body):
    kind, words = REFUSED[body]
    with pytest.raises(kind) as caught:
        result_of(body)
    message = " ".join(str(caught.value).split())
    assert caught.match(r"<string>:2\b")
    assert re.search(words, message)


@pytest.mark.parametrize("value", ["text", None, range(3), np.dtype("f4"), 1j, (1, None), len])
@pytest.mark.parametrize(
    "use", [mb.simulate, mb.estimate, pytest.param(mb.compile_report, marks=pytest.mark.compiler)]
)
def test_the_simulator_the_estimate_and_the_compiler_refuse_the_same_arguments(use, value):
    with pytest.raises(TypeError, match=r"kernel cannot take.*pass NumPy arrays"):
        use(mb.Launch(cuda.jit(lambda x: None), 1, 1, (value,)))


def test_a_kernel_takes_no_list_and_returns_nothing():
    with pytest.raises(TypeError, match="x is a list"):
        mb.simulate(mb.Launch(cuda.jit(plain), 1, 1, ([1],)))
    with pytest.raises(TypeError, match="cannot return a value"):
        mb.simulate(mb.Launch(cuda.jit(plain), 1, 1, (1,)))


def test_a_shape_that_a_device_function_is_handed_must_be_constant_too():
    with pytest.raises(TypeError, match=r"test_python.py:\d+  return cuda.local.array\(n"):
        result_of("scratch_of(n)")


@pytest.fixture
def a_card(monkeypatch):
    """Numba compiles a function with a signature at once, and asks which card it is for."""
    card = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)


@pytest.mark.compiler
def test_a_signature_converts_arguments_and_results(a_card):
    half = cuda.jit("int8(int32)", device=True)(lambda x: x * 100 / 2)
    either = cuda.jit(["int32(int32)", "float32(float32)"], device=True)(lambda x: x / 2)
    first = cuda.jit("float32(float32[:])", device=True)(lambda x: x[0])
    assert result_of("half(2.9)", half=half) == 100
    assert result_of("either(m[1, 0]) + either(h[2])", either=either) == 1 + 1.25
    with pytest.raises(TypeError, match=r"given \(a 1-D array of\s+float16\)"):
        result_of("first(h)", first=first)


@pytest.mark.compiler
def test_a_function_in_c_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"(?s)twice.*<string>:2"):
        result_of("twice(1)", twice=cuda.declare_device("twice", "int32(int32)"))


def test_an_activation_adds_comparisons_as_integers():
    a = np.ones((1, 2), np.float16)
    assert mb.gemm(a, a.T, activation=lambda x: (x > 0) + (x > 1), backend="simulator") == 2


def test_a_notebook_shows_any_other_error_by_the_readers_line():
    with pytest.raises(UnboundLocalError) as caught:
        result_of("if n > 9: x = 1\nscaled(x)")
    assert caught.value._render_traceback_()[1].split() == ["<string>:3"]

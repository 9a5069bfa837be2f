"""16-byte accesses, arithmetic on words, column slices, and the Parts page's examples of them."""

import linecache
import math
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from hardware import probes_registers as probes
from matmul_book import parts
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.parts import TensorMap, part
from support import integers, on_both

PAGE = Path(__file__).parents[2] / "book" / "reference" / "parts.md"
F16 = np.dtype(np.float16)


def example(name):
    """What the page's example that defines `name` defines."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text("utf-8"))
    (source,) = (x for x in blocks if f"def {name}(" in x)
    scope = {"__name__": __name__, "math": math, "np": np, "cuda": cuda, "parts": parts}
    scope["accumulator_position"] = accumulator_position
    linecache.cache[f"<{name}>"] = len(source), None, source.splitlines(True), f"<{name}>"
    exec(compile(source, f"<{name}>", "exec"), scope)
    return scope


@on_both
@pytest.mark.parametrize("length", [8, 2056])
def test_the_pages_rms_norm(length, backend):
    x, weight = integers(2, length, mb.bfloat16), integers(1, length, mb.bfloat16)[0]
    y, exact = np.zeros_like(x), x.astype(float)
    mb.run(mb.Launch(example("rms_norm")["rms_norm"], 2, 256, (x, weight, y)), backend=backend)
    want = exact / np.sqrt((exact**2).mean(1, keepdims=True)) * weight.astype(float)
    np.testing.assert_allclose(y.astype(float), want, rtol=2**-8)


@on_both
def test_the_pages_4_bit_product(backend):
    found = example("dequantized")
    multiply = found["multiply"]

    @cuda.jit
    def kernel(g_a, g_b, g_c):
        s_b, landed = parts.shared_tiles(g_b, 3), parts.shared_barrier(1)
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            landed.arrive_and_expect(3 * g_b.layout.nbytes)
            for step in range(3):
                parts.tma_load(s_b[step], g_b, 64 * step, 0, landed)
        landed.wait(0)
        r_acc = multiply(parts.zero_accumulator(64, 256), g_a, s_b)
        parts.store_direct(g_c, 0, 0, r_acc.columns(7, 32))

    a, b = np.random.default_rng(0).integers(0, 16, (64, 192)), integers(192, 256)
    c = np.zeros((64, 32), F16)
    args = found["quantized"](a), TensorMap(b, (64, 256)), c
    mb.run(mb.Launch(kernel, 1, 128, args), backend=backend)
    np.testing.assert_array_equal(c, a @ b[:, -32:])


@on_both
def test_the_pages_own_part(backend):
    swiglu = example("swiglu")["swiglu"]

    @cuda.jit
    def kernel(g_a, g_b, g_c):
        r_acc = parts.warpgroup_product(probes.loaded(g_a), probes.loaded(g_b))
        parts.store_direct(g_c, 0, 0, swiglu(parts.warpgroup_wait(r_acc)))

    a, b, c = integers(64, 16) / 8, integers(16, 32), np.zeros((64, 16), F16)
    args = TensorMap(a, a.shape), TensorMap(b, b.shape), c
    mb.run(mb.Launch(kernel, 1, 128, args), backend=backend)
    gate, value = np.hsplit(a.astype(float) @ b, 2)
    np.testing.assert_allclose(c, gate / (1 + np.exp(-gate)) * value, rtol=2**-10)


def simulated(name):
    launch, out = probes.PROBES[name]()
    mb.simulate(launch)
    return launch.args, out


def test_bitwise_instructions_do_as_numpy():
    ((x, y, z), _), out = simulated("words")
    np.testing.assert_array_equal(out[0], x & y | z)
    np.testing.assert_array_equal(out[3], x.byteswap())


@pytest.mark.parametrize("name", ["packed-f16", "packed-bf16"])
def test_a_packed_fma_is_the_nearest_number_to_the_exact_result(name):
    (words, like, _), out = simulated(name)
    chosen = np.r_[:128, 256:264]
    got = out[0].view(like.dtype)[chosen]
    neighbours = [(got.view(np.int16) + step).view(like.dtype) for step in (0, -1, 1)]
    for each in np.vstack([words.view(like.dtype)[:, chosen], *neighbours]).astype(float).T:
        x, y, z, result, *others = map(Fraction, each)
        assert all(abs(x * y + z - result) <= abs(x * y + z - other) for other in others)


@pytest.mark.parametrize("order", "CF")
def test_slices_of_tiles_and_of_accumulators(order):
    _, c = simulated(f"column-slices-{order}")
    a, b = probes.integers(128, 48, float), probes.integers(48, 64, float)
    np.testing.assert_array_equal(c, a[:, 32:] @ (b[32:, 48:] - 2 * b[32:, 32:48]))


X, MAP = np.zeros((4, 20), F16), TensorMap(np.zeros((64, 64), F16), (64, 64))
zeros = parts.zero_accumulator


@pytest.mark.parametrize(
    ("body", "given", "words"),
    [
        (lambda g: parts.load_vector(g, (0, 4)), X, "not on 16 contiguous, aligned bytes"),
        (lambda g: parts.store_words(g, (1, 0), (0,) * 4), X, "rows start on multiples of 16"),
        (lambda g: parts.load_vector(g, (0, 0)), X[:, ::2], "not on 16 contiguous"),
        (lambda g: parts.load_vector(g, (0, 16)), X, r"\[0, 23\] is outside"),
        (lambda g: parts.load_vector(g, 0), X, "2 dimensions, and the index 1"),
        (lambda g: parts.load_vector(g, (0, 0)), X.view(np.int16), "load_words and store_words"),
        (lambda g: parts.store_vector(g, (0, 0), 1.0), X, "must be of type Vector"),
        (lambda g: parts.store_words(g, (0, 0), (0,) * 3), X, "1, 2 or 4 words, not 3"),
        (lambda g: parts.load_vector(g, (0, 0)) * parts.Vector((1.0,)), X, "Vectors of 8"),
        (lambda _: parts.lop3(0, 0, 0, ~0xF0), X, "table has 8 bits"),
        (lambda _: parts.packed_add(0, 0, np.float32), X, "not float32"),
        (lambda _: parts.words_as_operand((0,) * 6, F16), X, "4 words of A at a time"),
        (lambda _: zeros(64, 32).columns(0, 4), X, "multiple of 8 columns"),
        (lambda _: zeros(64, 32).columns(2, 16), X, "no number 2"),
        (lambda g: parts.shared_tile(g).columns(0, 16), MAP, "A narrower swizzle"),
        (lambda g: parts.shared_tile(g).columns(1, 64), MAP, "no number 1"),
    ],
)
def test_what_cannot_be_done_is_named(body, given, words):
    @cuda.jit
    def kernel(g_x):
        body(g_x)

    body = part(body)
    with pytest.raises((mb.BadAccess, TypeError, ValueError, IndexError), match=words):
        mb.simulate(mb.Launch(kernel, 1, 128, (given,)))

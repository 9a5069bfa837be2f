"""The exercises on number formats and fused epilogues."""

from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numba import cuda

from matmul_book.dispatch.gemm.api import gemm
from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import (
    Run,
    Simulated,
    Wrong,
    as_numbers,
    expect,
    integers,
    launcher,
    produces,
)
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32, INT8
from matmul_book.parts import Launch
from matmul_book.ptx.part import Part
from matmul_book.ptx.user_function import UserFunction
from matmul_book.running import simulate


def nearest_e4m3(answer: Any) -> str:
    mistakes = {
        75: "That would take six bits of fraction.",
        76: "That would take four bits of fraction. The 4 in e4m3 counts those of the exponent.",
        80: "e4m3 has that number, but another is nearer.",
        64: "e4m3 has that number, and seven more before the next power of two.",
    }
    step = 64 / 2**3
    otherwise = "Find the powers of two on either side, and the size of a step between them."
    expect(answer, step * round(75 / step), mistakes, otherwise)
    return "Three bits of fraction cut 64 to 128 into steps of 8, and 72 is the nearest."


def round_to_e4m3(rounded: Any) -> str:
    do_without(rounded, ml_dtypes)
    cases: dict[str, dict[float, float]] = {
        "Between one power of two and the next there are 8 equal gaps.": {
            1.3: 1.25, 150: 144, 0.3: 0.3125, 250: 256, 0.02: 10 / 512, 448: 448,
        },
        "A negative number is rounded just as its size is.": {-150: -144, -0.3: -0.3125},
        "A tie goes to the neighbour whose last bit is 0.": {17: 16, 19: 20},
        "Below 2⁻⁶ the gaps stop shrinking.": {0.0107: 5 / 512, 0.003: 2 / 512, 0.0009: 0, 0: 0},
        "The card saturates, in both directions.": {470: 448, 1e6: 448, -1000: -448},
    }  # fmt: skip
    for rule, pairs in cases.items():
        for x, want in pairs.items():
            if (got := as_numbers(rounded(float(x)), 1)[0]) != want:
                raise Wrong(f"For {x:g} yours gives {got:g}, and the card {want:g}. {rule}")
    return "Eight gaps to a power of two, even gaps near zero, and a stop at 448."


def outlier_columns(arguments: Any) -> str:
    rng = np.random.default_rng(0)
    loudness = np.where(rng.permutation(64) < 4, 200.0, 1.0)
    a, b = rng.normal(size=(16, 64)) * loudness, rng.normal(size=(64, 16)) / loudness[:, None]
    given = {**arguments(a.copy(), b.copy()), "backend": "simulator"}
    forms = [(x.dtype, x.shape) for x in map(np.asarray, map(given.get, "ab"))]
    if forms != [(INT8, a.shape), (INT8, b.shape)] or given.keys() & {"c", "bias"}:
        raise Wrong("Return `a` and `b` as int8 matrices of the same shapes, and their scales.")
    got, want = gemm(**given), a @ b
    if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) < 0.02:
        raise Wrong(f"The product is out by {error:.0%}, and 2% is within reach.")
    return "A scale along K cannot leave the sum, but it can move from one operand to the other."


def six_products(pairs: Any) -> str:
    a, b = np.random.default_rng(0).normal(size=(2, 32, 32)).astype(FLOAT32)
    given = [[np.asarray(x, np.float64) for x in pair] for pair in pairs(a.copy(), b.copy())]
    if any([x.shape for x in pair] != [a.shape, b.shape] for pair in given):
        raise Wrong("Return a list of pairs, each with a term of `a` and a term of `b`.")
    fractions = (np.frexp(x)[0] for pair in given for x in pair)
    if any((x * 2**8 % 1).any() for x in fractions):
        raise Wrong("A term has more bits than a bfloat16 holds.")
    got, want = sum(x @ y for x, y in given), a.astype(np.float64) @ b
    if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) < 2**-21:
        right = max(0.0, -np.log2(error))
        raise Wrong(f"The products add up to {right:.0f} right bits, and over 21 are within reach.")
    if len(given) > 6:
        raise Wrong(f"That is accurate, but some of your {len(given)} products hardly count.")
    return "Three terms hold all 24 bits, and the three least products fall below the last of them."


def fused_traffic(answer: Any) -> str:
    c_bytes = 1000 * 500 * 2
    mistakes = {
        c_bytes: "That is one pass over C. Each extra kernel makes more than one.",
        2 * c_bytes: "There are two extra kernels, each reads and writes, and a number is 2 bytes.",
        3 * c_bytes: "Of all the reads and writes of C, only one is left after fusing.",
        5 * c_bytes: "That is all of C's traffic, and the fused kernel must still write it once.",
        8 * c_bytes: "C is in bfloat16 between the kernels, not in float32.",
    }
    expect(answer, 2 * 2 * c_bytes, mistakes, "Count the passes over C, before and after fusing.")
    return "Each of the two extra kernels reads and writes all of C, whatever K is."


class _Activation(Part):
    """Calls a function just as `gemm`'s epilogue does, with none of the rest to compile."""

    def __init__(self, function: Any) -> None:
        self.function = UserFunction.of(function)

    def of(self, x: Any) -> Any:
        return self.function(x, FLOAT32)


@cuda.jit
def _activate(g_x: Any, g_out: Any, activation: _Activation) -> None:
    g_out[cuda.threadIdx.x] = activation.of(g_x[cuda.threadIdx.x])


def soft_cap(activation: Any) -> Simulated:
    # An input, and the least and the most that it may give. tanh is one of many curves that pass.
    allowed = [(0, -0.001, 0.001), (0.25, 0.247, 0.253), (3, 2.7, 3.01), (30, 14, 29)]
    allowed += [(120, 23, 30), (1200, 29.2, 30.001), (1e6, 29.2, 30.001)]
    allowed += [(-x, -most, -least) for x, least, most in allowed[1:]]
    inputs, out = np.array([x for x, _, _ in allowed], FLOAT32), np.zeros(len(allowed), FLOAT32)
    launch = Launch(_activate, 1, len(allowed), (inputs, out, _Activation(activation)))
    run = Run(launch, simulate(launch))
    for (x, least, most), got in zip(allowed, out, strict=True):
        if not least <= got <= most:
            raise Wrong(f"For {x:g} it gives {got:g}. A soft cap gives {least:g} to {most:g}.")
    return Simulated("Small sums pass almost unchanged, and none gets past 30.", run)


def gated_pairs(kernel: Any) -> Simulated:
    a, b, bias = integers((64, 16)), integers((16, 32)), np.arange(-16, 16, dtype=FLOAT32)
    z = a.astype(FLOAT32) @ b + bias
    launch_of = launcher(kernel, 1, 128, a.shape, b.shape)
    run = produces(np.maximum(z[:, ::2], 0) * z[:, 1::2], launch_of, a, b, bias, seeds=[0])
    run.require_tensor_cores()
    return Simulated("Half as many numbers left the registers as the product has.", run)


def _as_v4(kernel: Any, a: Any, b: Any, c: Any, *more: Any) -> Launch:
    """`kernel` takes V4's arguments, with `more` after `g_c`."""
    usual = configure("v4", tile_n=48, tile_k=16, stages=2).launch(a, b, c)
    return replace(usual, kernel=kernel, args=(*usual.args[:3], *more, *usual.args[3:]))


def fused_bias(kernel: Any) -> Simulated:
    a, b, bias = integers((72, 40)), integers((40, 88)), np.arange(-44, 44, dtype=FLOAT16)
    run = produces(
        np.maximum(a @ b + bias, 0),
        lambda a, b, bias, c: _as_v4(kernel, a, b, c, bias),
        *(a, b, bias),
        seeds=[0],
    )
    run.require_tensor_cores()
    return Simulated("A whole layer in one kernel, with no second pass over C.", run)


def row_softmax(kernel: Any) -> Simulated:
    for m, n, k in (72, 40, 40), (8, 24, 8):
        a, b = integers((m, k)) / 8, integers((k, n))
        a[:, 0], b[0] = np.linspace(-40, 40, m).round(), 4  # rows far from zero, on both sides
        z = a.astype(np.float64) @ b
        weights = np.exp(z - z.max(1, keepdims=True))
        want = (weights / weights.sum(1, keepdims=True)).astype(FLOAT16)
        run = produces(want, partial(_as_v4, kernel), a, b, seeds=[0], rtol=1e-3)
    run.require_tensor_cores()
    return Simulated("Four lanes agreed on each row's largest number, and then on its sum.", run)

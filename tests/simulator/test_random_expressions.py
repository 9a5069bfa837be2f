"""Random programs, simulated and compiled. Numba's CPU target stands in for a card.

Both targets share their rules for these operations. test_number_types.py and the hardware probes
cover those on which they differ, such as float16, `math.floor`, and `%` of a huge float.
"""

import math
import random

import numba
import numpy as np
import pytest
from numba import cuda

import matmul_book as mb

INTEGERS = "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"
FLOATS = "float32", "float64"
ROWS, RESULTS = 24, 40

# {i} is an integer expression and {x} is any. `small` keeps clear of what C leaves undefined.
INTEGER_FORMS = (
    *(f"({{i}} {sign} {{i}})" for sign in ("+", "-", "*", "//", "%", "&", "|", "^")),
    *(f"({{x}} {sign} {{x}})" for sign in ("<", "<=", "==", "!=", ">")),
    *(f"np.{name}({{i}})" for name in INTEGERS[1:]),
    *("({i} << ({i} & 31))", "({i} >> ({i} & 31))", "(-{i})", "(~{i})", "({i} ** 2)"),
    *("(not {x})", "int(small({x}))", "round(small({x}) * 0.5)", "np.int16(small({x}))"),
)
ANY_FORMS = (
    *(f"({{x}} {sign} {{x}})" for sign in ("+", "-", "*", "/", "+", "*", "and", "or")),
    *("(small({x}) // {f})", "(small({x}) % {f})"),
    *(f"np.{name}({{x}})" for name in FLOATS),
    *("({x} if {x} else {x})", "({x} ** 3)", "(-{x})", "abs({x} * 1)", "math.sqrt({x})"),
    *("min(small({x}), small({x}))", "max(small({x}), {f})", "divmod(small({x}), {f})[1]", "{i}"),
)
STATEMENTS = (
    "v = {x}",
    "v = {i}",
    "v = {x}\nif {x}:\n    v = {x}\nv = v * v + v",
    "v = {x}\nfor _ in range(row % 3):\n    v = v * {x}\nv = v + v / 3",
    "v, n = {x}, 0\nwhile n < row % 3:\n    v, n = v + {x}, n + 1\nv *= v",
)
PROGRAM = """
@device
def small(row, x):
    if -100 - row < x < 100:
        return x * 1
    return 0

def kernel(out, {arrays}):
    for row in range(len(out)):
{body}
"""


class Expressions(dict):
    """Gives `str.format_map` a new expression for each blank."""

    def __init__(self, rng, depth):
        self.rng, self.depth = rng, depth

    def __missing__(self, sort):
        choice = self.rng.choice
        if sort == "f":
            return choice(("np.float32(2.5)", "0.1", "np.float32(0.3)"))
        if self.depth and self.rng.random() < 0.8:
            form = choice(INTEGER_FORMS if sort == "i" else ANY_FORMS)
            return form.format_map(Expressions(self.rng, self.depth - 1))
        if self.rng.random() < 0.15:
            return choice(("0", "3", "(-7)") if sort == "i" else ("0", "2", "0.0", "0.1"))
        return f"{choice(INTEGERS if sort == 'i' else INTEGERS + FLOATS * 5)}_s[row]"


def column(rng, name):
    if name in FLOATS:
        special = [0, 1, -2.5, 1e30, np.inf, np.nan]
        return rng.permutation([*special, *rng.normal(0, 9, ROWS - len(special))]).astype(name)
    if name == "bool":
        return rng.random(ROWS) < 0.5
    limits = np.iinfo(name)
    values = rng.integers(limits.min, limits.max, ROWS, name)
    values[: ROWS // 2] = [limits.min, limits.max, 0, *rng.integers(0, 9, ROWS // 2 - 3).tolist()]
    return rng.permutation(values)


def compare(seed):
    rng = random.Random(seed)
    statements = [rng.choice(STATEMENTS).format_map(Expressions(rng, 2)) for _ in range(RESULTS)]
    body = "".join(  # the remainder shows the low bits that a float64 loses
        f"{text}\nout[row, {i}, 0] = v\nout[row, {i}, 1] = v % 2048\n"
        for i, text in enumerate(statements)
    )
    # The book's compiler works out a device function of constants, and the CPU target does not.
    body = body.replace("small(", "small(row, ")
    source = PROGRAM.format(
        arrays=", ".join(f"{name}_s" for name in INTEGERS + FLOATS),
        body="".join(" " * 8 + line for line in body.splitlines(keepends=True)),
    )
    columns = [column(np.random.default_rng([seed, i]), x) for i, x in enumerate(INTEGERS + FLOATS)]

    def kernel_with(device):
        exec(source, scope := {"np": np, "math": math, "device": device})
        return scope["kernel"]

    got, want = np.zeros((2, ROWS, RESULTS, 2))
    on_cpu = numba.njit(error_model="numpy")  # as on a GPU, dividing by zero raises nothing
    on_cpu(kernel_with(on_cpu))(want, *columns)
    kernel = cuda.jit(kernel_with(cuda.jit(device=True)))
    mb.simulate(mb.Launch(kernel, 1, 1, (got, *columns)), checks=False)
    differ = (got != want) & ~(np.isnan(got) & np.isnan(want))
    return {statements[i]: (got[row, i], want[row, i]) for row, i, _ in np.argwhere(differ)}


@pytest.mark.not_quick
@pytest.mark.parametrize("seed", range(2))
def test_the_simulator_gives_what_numba_compiles(seed):
    assert compare(seed) == {}

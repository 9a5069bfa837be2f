"""Probes of Numba's numbers: each expression, for each pair of types, on awkward values.

No expression has both a product and a sum, which a GPU may fuse.
"""

import math
from functools import partial

import ml_dtypes
import numpy as np
from numba import cuda

import matmul_book as mb
from matmul_book import parts

VALUES = {
    "i": [0, 1, -1, 2, -7, 31, 100, -128, 200, 2**15, 2**31 - 1, -(2**31), 2**53 + 1, -(2**63)],
    "f": [0, 1, -1, 0.1, 0.5, 1.5, -2.5, 2.5, 3.7, -100.25, 2049, 60000, math.inf, math.nan],
}
COUNT = 14
NAN = 12345.0  # in place of any NaN, whose bits vary

KERNEL = """
def kernel(g_out, {arrays}):
    i, j = cuda.threadIdx.x, cuda.blockIdx.x
{body}
"""
ATOMIC = """
def kernel(g_out, g_x):
    i, j = cuda.threadIdx.x, cuda.blockIdx.x
    s_cells = cuda.shared.array(COUNT, g_x.dtype)
    s_cells[i] = g_out[0, i, j] = g_x[i]
    cuda.atomic.{0}(g_out, (0, i, j), g_x[j])
    cuda.atomic.{0}(s_cells, i, g_x[j])
    g_out[0, i, j], g_out[1, i, j] = one_nan(g_out[0, i, j]), one_nan(s_cells[i])
"""


@cuda.jit(device=True)
def either(first, a, b):
    if first:
        return a
    return b


@cuda.jit(device=True)
def repeatedly_added(start, x):
    total = start
    for _ in range(5):
        total += x
    return total


@cuda.jit(device=True)
def one_nan(x):
    return x if x == x else NAN


def atomically(operation, dtype):
    """Each pair of extremes, in global and in shared memory."""
    exec(ATOMIC.format(operation), scope := dict(globals()))
    out = np.zeros((2, COUNT, COUNT), dtype)
    return mb.Launch(cuda.jit(scope["kernel"]), COUNT, COUNT, (out, extremes(dtype))), out


def column(name):
    if np.dtype(name).kind == "f":
        return np.array(VALUES["f"], name)
    return np.array(VALUES["i"], np.int64).astype(name)


def extremes(name):
    """Signed zeros, subnormals, the largest numbers, and ties for rounding and for casts."""
    dtype = np.dtype(mb.bfloat16 if name == "bf" else name)
    if dtype.kind in "iu":
        return column(name)
    tiny, huge = map(float, (ml_dtypes.finfo(dtype).smallest_subnormal, ml_dtypes.finfo(dtype).max))
    special = [0, -0.0, tiny, -tiny, huge, -huge, math.inf, -math.inf, math.nan]
    return np.array([*special, 1, -0.5, 2.5, -3, 1 + 2**-8 + 2**-11 + 2**-30]).astype(dtype)


def table(out_dtype, pairs, *expressions, values=column, in_part=False):
    """Thread i of block j has the ith value of one type as `a`, and the jth of another as `b`.

    With types that are not in pairs, there is one block.
    """
    blocks = COUNT if "," in pairs else 1
    pairs = [(pair.split(",") * 2)[:2] for pair in pairs.split()]
    scope = dict(globals())
    if in_part:
        scope |= {f"f{i}": parts.part(eval(f"lambda a, b: {x}")) for i, x in enumerate(expressions)}
        expressions = [f"f{i}(a, b)" for i in range(len(expressions))]
    names = sorted({name for pair in pairs for name in pair})
    lines = []
    for row, (first, second) in enumerate(pairs):
        lines.append(f"a, b = g_{first}[i], g_{second}[j]")
        for place, expression in enumerate(expressions):
            value = f"one_nan(np.float64({expression}))" if out_dtype == "f8" else expression
            lines.append(f"g_out[{row}, {place}, i, j] = {value}")
    source = KERNEL.format(
        arrays=", ".join(f"g_{name}" for name in names),
        body="\n".join(f"    {line}" for line in lines),
    )
    exec(source, scope)
    out = np.zeros((len(pairs), len(expressions), COUNT, blocks), out_dtype)
    return mb.Launch(cuda.jit(scope["kernel"]), blocks, COUNT, (out, *map(values, names))), out


INTEGERS = "bool,bool i1,u1 u1,u1 i4,i4 u4,u4 u4,i4 i8,i8 u8,i8 u8,u8"
FLOATS = "f2,f2 f2,i1 f2,i8 f2,f4 f4,f4 f4,u1 f4,i4 f4,f8 i4,i4"
ALONE = "f2,f2 f4,f4 f8,f8"
CASTS = [f"np.{name}(a)" for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64")]

EACH, PAIRS = "f2 bf f4 f8", "f2,f2 bf,bf f4,f4 f8,f8"
on_extremes = partial(table, "f8", values=extremes)


def roughly(form, names):
    """A card's last bits may differ, so these keep eight, with the sign, an infinity or a NaN."""
    return [f"mb.bfloat16({form.format(name)})" for name in names.split()]


IN_MATH = """sin cos tan sqrt log log2 log10 log1p exp exp2 expm1 asin acos atan sinh cosh
    asinh acosh atanh erf erfc gamma lgamma degrees radians"""
IN_NUMPY = """sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh log log2 log10
    deg2rad rad2deg"""

PROBES = {
    "numbers-integers": partial(
        table,
        "i8",
        INTEGERS,
        *(f"a {sign} b" for sign in ("+", "-", "*", "&", "^", "<", "==")),
        *("a << (b & 31)", "a >> (b & 31)", "-a", "~a", "(a > 0) + (b > 1)", "np.int16(a)"),
    ),
    "numbers-integer-division": partial(table, "i8", INTEGERS, "a // b", "a % b"),
    "numbers-floats": partial(
        table, "f8", FLOATS, "a + b", "a * b", "a / b", "a < b", "a * 0.1", "a * 3", "a ** 2"
    ),
    "numbers-functions": partial(
        table,
        "f8",
        "f4,f4 f4,f8 f8,f8",
        *("min(a, b)", "max(a, b)", "abs(a)", "math.floor(a)", "math.ceil(a)", "round(a, 1)"),
        *("math.sqrt(abs(a))", "math.copysign(a, b) if b == b else 0", "np.float16(a)"),
    ),
    "numbers-variables": partial(
        table,
        "f8",
        FLOATS,
        *("(a if j % 2 else b) / a", "either(j % 2, a, 0) / a"),
        *("repeatedly_added(0, a)", "repeatedly_added(b, a)"),
    ),
    "numbers-casts-in-range": partial(
        table,
        "i8",
        ALONE,
        *(f"{x} if 0 <= a < 100 else 0" for x in ("int(a)", "round(a)", *CASTS[:-1])),
    ),
    # C leaves these undefined, so this is what the compiler and PTX happen to do.
    # uint8 is left out: the card's register then keeps 16 bits, which no uint8 can hold.
    "numbers-casts-out-of-range": partial(table, "i8", ALONE, CASTS[0], *CASTS[2:]),
    "extremes-operators": partial(
        on_extremes, PAIRS, *(f"a {x} b" for x in ("+", "*", "/", "//", "%", "<=", "!="))
    ),
    "extremes-max": partial(
        on_extremes, f"{PAIRS} f4,f8 f4,i4", "max(a, b)", "min(a, b)", "max(a, b, a)"
    ),
    "extremes-exact": partial(
        on_extremes,
        EACH,
        *("-a", "abs(a)", "not a", "max(a, 0)", "max(0, a)", "a ** -1", "a ** 0"),
        "min(a, 0.0) + 0.0",  # between two zeros, the compiler picks either
        *("round(a, 1)", "math.modf(a)[0]", "math.frexp(a)[0]", "math.ldexp(a, 3)", "float(a)"),
        *(f"math.{x}(a)" for x in ("ceil", "floor", "trunc", "fabs", "isinf", "isfinite")),
        *("np.float16(a)", "mb.bfloat16(a)", "np.float32(a)"),
    ),
    "extremes-casts": partial(
        table, "i8", EACH, "int(a)", "round(a)", CASTS[0], *CASTS[2:], values=extremes
    ),
    "extremes-math": partial(
        on_extremes, EACH, *roughly("math.{}(a)", IN_MATH), *roughly("math.{}(a + a)", "tanh")
    ),
    "extremes-numpy": partial(on_extremes, "f4 f8", *roughly("np.{}(a)", IN_NUMPY)),
    "extremes-of-two": partial(
        on_extremes,
        "f4,f4 f8,f8",
        *roughly("math.{}(a, b)", "atan2 hypot pow"),
        *(f"math.{x}(a, b)" for x in ("fmod", "remainder", "nextafter")),
        *("mb.bfloat16(a ** b)", "np.maximum(a, b)", "np.fmin(a, b)", "divmod(a, b)[0]"),
    ),
    "extremes-in-parts": partial(
        on_extremes,
        EACH,
        *("a * 0.1", "1 / a", "-a", "abs(a)", "a ** 3", "max(a, 0)", "min(0.5, a)"),
        *("math.sqrt(a)", "math.floor(a)", "math.log(a) < -9", "math.exp(a) > 1e30"),
        in_part=True,
    ),
    **{
        f"extremes-atomic-{operation}-{dtype}": partial(atomically, operation, dtype)
        for operation in ("add", "sub", "max", "min", "nanmax", "nanmin")
        for dtype in ("f4", "f8")
    },
}

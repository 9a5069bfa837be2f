"""The simulator and the compiler take the same lines, and the fix that each prints works."""

import math
import re

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb

SCOPE = {"np": np, "math": math, "cuda": cuda, "SIZES": [1, 2], "TABLE": np.arange(3)}

# Lines that set y, and its value.
TAKEN = {
    "y = cuda.syncthreads_count(x[0] > 0) + cuda.syncthreads_and(n < 0)": 1,
    "y = x.max() + m[:, 0].min() + h.max() + b.min() + np.max(k)": 14,
    "y = x.reshape(2, -1)[1, 0] + m.ravel()[1] + np.size(m)": 9,
    "y = (b[1] if n else 0.0) + (0 if n else b[1]) + (b[1] if n else h[0])": 4,
    "y = 5 if b[0] else 6": 5,
    "a = cuda.local.array(1, h.dtype); a[0] = b[2]; y = a[0]": 3,
    "a = cuda.local.array(TABLE.size, b.dtype); a[2] = n > 0; y = a[2]": 1,
    "y = (-n).bit_count() + k[2].bit_count() + k[3].item() + x[1].item()": 71,
    "y = n; y /= 2": 1.5,
    "y = (w := n + 1) * w": 16,
}
# A line, words of the simulator's message and of the compiler's, and the line as their fix says.
REFUSED = [
    ("y = sum(v * v for v in x)", "generator", "y = 0\nfor v in x: y += v * v", 30),
    ("y = any(x)", "`for` loop", "y = False\nfor v in x: y = y or v != 0", 1),
    ("for y in reversed(range(n)): pass", "count down", "for y in range(n - 1, -1, -1): pass", 0),
    ("y = (1, 0.5)[n - 2]", "one type", "y = (1.0, 0.5)[n - 2]", 0.5),
    ("for y in (x[0], 0.5): pass", "one type", "for y in (float(k[0]), 0.5): pass", 0.5),
    ("y = SIZES[n - 2]", "tuple", "y = (1, 2)[n - 2]", 2),
    ("y = math.log(x[3], 2)", "number|too many", "y = math.log(x[3]) / math.log(x[1])", 2),
    ("y = np.sqrt(x[3])", "math", "y = math.sqrt(x[3])", 2),
    ("x[:2] = x[2:]", "loop", "for j in range(2): x[j] = x[j + 2]\ny = x[0]; x[:2] = 1, 2", 3),
    ("if n < 0: print(f'{n}')", "one by one", "if n < 0: print('n is', n, float(b[0]))\ny = 0", 0),
    ("if n < 0: y = x[n / 2]", "divide with //", "y = x[n // 2]", 2),
    ("if n < 0: y = nope", "not defined", "y = n", 3),
    ("y = round(x[0], ndigits=1)", "by position", "y = round(x[0], 1)", 1),
    ("y = n.bit_length()", "has no `bit_length`", "y = 64 - cuda.clz(n)", 2),
    ("y = cuda.selp(n, x[0], 0)", "selp", "y = x[0] if n else 0", 1),
    ("y = cuda.any_sync(1, x[0])", "any_sync", "y = cuda.any_sync(1, x[0] != 0)", 1),
    (
        "y = cuda.local.array(1, float).size",
        "np.float32",
        "y = cuda.local.array(1, np.float32).size",
        1,
    ),
]
ALL_TAKEN = TAKEN | {mended: value for *_, mended, value in REFUSED}


def launch_of(*bodies):
    """One kernel for them all, since each compilation takes a while."""
    lines = [x for i, body in enumerate(bodies) for x in f"{body}\nout[{i}] = y".split("\n")]
    source = "".join(f"\n    {line}" for line in ["y = 0", *lines])
    exec(f"def kernel(out, x, m, k, h, b, n):{source}", scope := dict(SCOPE))
    x, k, h, b = (np.arange(1, 5).astype(to) for to in ("f4", "i4", "f2", mb.bfloat16))
    args = np.zeros(len(bodies)), x, x.reshape(2, 2).copy(), k, h, b, 3
    return mb.Launch(cuda.jit(scope["kernel"]), 1, 1, args)


@pytest.mark.parametrize("backend", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_these_lines_give_these_values(backend):
    mb.run(launch := launch_of(*ALL_TAKEN), backend=backend)
    assert dict(zip(ALL_TAKEN, launch.args[0], strict=True)) == ALL_TAKEN


@pytest.mark.compiler
def test_they_compile_too():
    assert mb.compile_report(launch_of(*ALL_TAKEN)).cubin


def message_of(use, line, kinds):
    with pytest.raises(kinds) as caught:
        use(launch_of(line))
    caught.match(r"(?s)<string>:3\b.*\nFix: ")
    return " ".join(str(caught.value).split())


@pytest.mark.parametrize(("line", "words"), [x[:2] for x in REFUSED])
def test_the_simulator_refuses(line, words):
    kinds = TypeError, NotImplementedError, NameError, AttributeError
    assert re.search(words, message_of(mb.simulate, line, kinds))


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.parametrize(("line", "words"), [x[:2] for x in REFUSED])
def test_and_so_does_the_compiler(line, words):
    assert re.search(words, message_of(mb.compile_report, line, mb.CompileError))

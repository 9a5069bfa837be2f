"""Following the fixes for what Numba's language and its intrinsics do not allow."""

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.ptx.global_memory import load_four
from simulator.following import Cases, X, fix_given, kernel_from, require_words

case = Cases()
TABLE = np.arange(4.0)


@cuda.jit(device=True)
def add(a, b):
    return a + b


@parts.part
def root(value):
    return value**0.5


# (the fix's words, a faulty body, the same as the words have it). Each must store 2 in out[0].
LINES = [
    (
        "test the index against the shape first",
        "out[0] = 2; x[128] = 0",
        "out[0] = 2\nif 128 < len(x): x[128] = 0",
    ),
    ("divide with //", "out[0] = x[t / 64 + 1]", "out[0] = x[t // 64 + 1]"),
    ("test an element", "out[0] = 2 if x else 0", "out[0] = 2 if x[0] else 0"),
    ("loop over the elements", "out[0] = (x + x)[0]", "for i in range(1): out[i] = x[i] + x[i]"),
    ("index it", "out[0] = x.item()", "out[0] = x[1].item()"),
    ("write .T", "out[0] = m.transpose(1, 0)[1, 0]", "out[0] = m.T[1, 0]"),
    ("index the array as it is", "out[0] = m.T.ravel()[2]", "out[0] = m.T[1, 0]"),
    ("use a tuple", "out[0] = [1, 2][1]", "out[0] = (1, 2)[1]"),
    (
        "give it one to three integers",
        "for i in range(x): out[0] = i",
        "for i in range(int(x[2])): out[0] = i",
    ),
    ("call it as add(a, b)", "out[0] = add(1)", "out[0] = add(1, 1)"),
    ("ask for 1, 2 or 3", "out[0] = 2 + cuda.grid(0)", "out[0] = 2 + cuda.grid(1)"),
    (
        "the nearest is cuda.syncthreads",
        "cuda.synchthreads(); out[0] = 2",
        "cuda.syncthreads(); out[0] = 2",
    ),
    ("convert it with int()", "out[0] = cuda.popc(x[2])", "out[0] = cuda.popc(int(x[2]))"),
    ("pass 2", "out[0] = cuda.float32x2(2).x", "out[0] = cuda.float32x2(2, 0).x"),
    (
        "write cuda.atomic.add(array, index, value)",
        "cuda.atomic.add(out[0], 2)",
        "cuda.atomic.add(out, 0, 2)",
    ),
    (
        "pass a tuple with an index for each",
        "out[0] = cuda.atomic.add(m, 1, 0)",
        "out[0] = cuda.atomic.add(m, (0, 1), 0)",
    ),
    (
        "it takes an array of int32",
        "out[0] = cuda.atomic.exch(x, 1, 0)",
        "s = cuda.shared.array(1, np.int32); s[0] = 2; out[0] = cuda.atomic.exch(s, 0, 0)",
    ),
    (
        "pass an argument or a cuda.shared.array",
        "a = cuda.local.array(1, np.int32); a[0] = 2; out[0] = cuda.atomic.add(a, 0, 1)",
        "a = cuda.shared.array(1, np.int32); a[0] = 2; out[0] = cuda.atomic.add(a, 0, 1)",
    ),
    (
        "set each element first",
        "a = cuda.local.array(1, np.int32); out[0] = a[0] + 2",
        "a = cuda.local.array(1, np.int32); a[0] = 0; out[0] = a[0] + 2",
    ),
    (
        "give a whole number~divide with //",
        "out[0] = len(cuda.shared.array(4 / 2, np.int32))",
        "out[0] = len(cuda.shared.array(4 // 2, np.int32))",
    ),
    (
        "name a type with its size",
        "out[0] = len(cuda.shared.array(2, float))",
        "out[0] = len(cuda.shared.array(2, np.float32))",
    ),
    (
        "give a power of two",
        "out[0] = len(cuda.shared.array(2, np.int32, alignment=12))",
        "out[0] = len(cuda.shared.array(2, np.int32, alignment=16))",
    ),
    (
        "use a number, a global",
        "out[0] = len(cuda.shared.array(len(m), np.int32))",
        "out[0] = len(cuda.shared.array(2, np.int32))",
    ),
    ("pass the array as an argument", "TABLE[0] = 2; out[0] = TABLE[0]", "x[0] = 2; out[0] = x[0]"),
    (
        "Numba shuffles only~convert it, and back",
        "out[0] = cuda.shfl_sync(1, np.int16(2), 0)",
        "out[0] = np.int16(cuda.shfl_sync(1, np.int32(np.int16(2)), 0))",
    ),
    ("set this lane's", "cuda.syncwarp(2); out[0] = 2", "cuda.syncwarp(3); out[0] = 2"),
    (
        "do that in the kernel, and pass the result in",
        "out[0] = root(x[3])",
        "out[0] = x[3] ** 0.5",
    ),
    ("rows start on multiples of 16 bytes", "out[0] = second(x[1:])", "out[0] = second(x)"),
]


@parts.part
def second(g_x):
    return load_four(g_x.address_of(0), g_x.dtype)[1]


@pytest.mark.parametrize(("words", "faulty", "mended"), LINES, ids=[x[0] for x in LINES])
def test_the_mended_line_works(words, faulty, mended):
    def launch(body):
        source = f"def kernel(out, x, m):\nt = cuda.threadIdx.x\n{body}".replace("\n", "\n    ")
        args = 0 * X, X.copy(), X.reshape(2, 64).copy()
        return mb.Launch(kernel_from(source, globals()), 1, 1, args)

    require_words(fix_given(launch(faulty)), words)
    mb.simulate(right := launch(mended))
    assert right.args[0][0] == 2


@case(
    "every lane of the mask must reach shfl_xor_sync: the `return` at cell:4 takes some away",
    {">= 20:\n        return\n": ">= 20:\n        pass\n", "out[t]": "if t < 20: out[t]"},
    want=X[:20].reshape(10, 2)[:, ::-1].ravel(),
)
def returns_before_a_shuffle(out, x):
    t = cuda.threadIdx.x
    if t >= 20:
        return
    other = cuda.shfl_xor_sync(-1, x[t], 1)
    out[t] = other


@case(
    "move it out of the `if` at cell:3, or name only the lanes that come, as a ballot_sync",
    {"    if": "    mask = cuda.ballot_sync(-1, t < 20)\n    if", "sync(-1, x": "sync(mask, x"},
    want=X[:20].reshape(10, 2)[:, ::-1].ravel(),
)
def shuffles_under_a_guard(out, x):
    t = cuda.threadIdx.x
    if t < 20:
        out[t] = cuda.shfl_xor_sync(-1, x[t], 1)


@case("must pass the same one", {"-1 if t % 2 else 0x7FFFFFFF": "-1"}, want=[2, 1], block=32)
def two_masks(out, x):
    t = cuda.threadIdx.x
    out[t] = cuda.shfl_xor_sync(-1 if t % 2 else 0x7FFFFFFF, x[t], 1)


@case(
    "use the result only where the source lane took part",
    {"out[t]": "if t < 15: out[t]"},
    want=X[1:16],
)
def shuffles_from_outside_the_mask(out, x):
    t = cuda.threadIdx.x
    if t < 16:
        right = cuda.shfl_down_sync(0xFFFF, x[t], 1)
        out[t] = right


@case(
    "must reach syncthreads_count: move it out of the `if` at cell:2",
    {
        "    if": "    count = cuda.syncthreads_count(1)\n    if",
        "= cuda.syncthreads_count(1)\n    else:\n        cuda.syncthreads()": "= count",
    },
    want=[64],
)
def counts_in_one_arm(out, x):
    if cuda.threadIdx.x < 32:
        out[0] = cuda.syncthreads_count(1)
    else:
        cuda.syncthreads()


@case(
    "declare two arrays before the loop, and swap them at the end of each iteration",
    {"        new = cuda.local.array(2, np.float32)\n": "", "old = new": "old, new = new, old"}
    | {"    for": "    new = cuda.local.array(2, np.float32)\n    for"},
    want=[2],
    block=1,
)
def a_new_array_at_each_turn(out, x):
    old = cuda.local.array(2, np.float32)
    old[0], old[1] = x[0], x[1]
    for _ in range(3):
        new = cuda.local.array(2, np.float32)
        new[0] = old[1]
        new[1] = old[0]
        old = new
    out[0] = old[0]


@pytest.mark.parametrize("name", case)
def test_the_fix_works(name):
    case[name].follow()

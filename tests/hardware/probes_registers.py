"""Probes for words, packed arithmetic, 16-byte accesses, operands from words and column slices."""

from functools import partial

import numpy as np
from numba import cuda

import matmul_book as mb
from hardware.probes import BF16, F16, integers, scattered
from matmul_book import parts
from matmul_book.parts import TensorMap, part


def random_words(*shape):
    low, high = scattered(2 * np.prod(shape), 65521).reshape(2, *shape)
    return (high << 16 | low).astype(np.int32)


@cuda.jit
def bitwise(g_x, g_out):
    i = cuda.threadIdx.x
    x, y, z = g_x[0, i], g_x[1, i], g_x[2, i]
    g_out[0, i] = parts.lop3(x, y, z, 0xEA)
    g_out[1, i] = parts.lop3(x, y, 0xF00DF00D, 0x1B)
    g_out[2, i] = parts.prmt(x, y, z)
    g_out[3, i] = parts.prmt(x, 0, 0x0123)
    g_out[4, i] = parts.float_as_word(parts.word_as_float(x & -0x40000001) * np.float32(2))


def words():
    out = np.zeros((5, 64), np.int32)
    return mb.Launch(bitwise, 1, 64, (random_words(3, 64), out)), out


@part
def each_packed(x, y, z, g_like):
    dtype = g_like.dtype
    low, high = parts.unpack(x & -0x4000401, dtype)  # with a 0 in its exponent, neither is NaN
    return (
        parts.packed_fma(x, y, z, dtype),
        parts.packed_add(x, z, dtype),
        parts.packed_subtract(x, z, dtype),
        parts.packed_multiply(x, y, dtype),
        parts.float_as_word(low),
        parts.float_as_word(high),
    )


@cuda.jit
def in_pairs(g_x, g_like, g_out):
    i = cuda.threadIdx.x
    results = each_packed(g_x[0, i], g_x[1, i], g_x[2, i], g_like)
    for j in range(6):
        g_out[j, i] = results[j]


def packed(dtype):
    """Any bits; numbers of like size; the special values; and ties that a tiny `z` must break."""
    x = random_words(3, 256).view(dtype)
    x[:, :128] = scattered(384, 8191).reshape(3, 128) / 777 - 5
    special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    x[:, 128:253] = special[np.indices((5, 5, 5)).reshape(3, -1)]
    step, tiny = (2**-10, 2**-24) if dtype == F16 else (2**-7, 2**-120)
    x[0, 256:264], x[1, 256:264] = 1 + step * np.arange(1, 9, 2).repeat(2), 1536
    x[2, 256:264] = [tiny, -tiny] * 4
    out = np.zeros((6, 256), np.int32)
    return mb.Launch(in_pairs, 1, 256, (x.view(np.int32), np.zeros(1, dtype), out)), out


@cuda.jit
def by_vectors(g_x, g_bytes, g_out):
    i = cuda.threadIdx.x
    r_x = parts.load_vector(g_x, (i, 8))
    parts.store_vector(g_out, (0, i, 0), (r_x - r_x.sum()) / 4 + r_x[i % 4])
    w = parts.load_words(g_bytes, 16 * i)
    parts.store_words(g_out, (1, i, 0), (w[3], w[0], w[1] >> 3, w[2]))


def vectors(dtype):
    """The rows have gaps between them."""
    x, out = integers(32, 24, dtype)[:, :16], np.zeros((2, 32, 16 // dtype.itemsize), dtype)
    launch = mb.Launch(by_vectors, 1, 32, (x, random_words(128).view(np.int8), out))
    return launch, out.view(np.uint8)


@part
def loaded(g_x):
    s_x, landed = parts.shared_tile(g_x), parts.shared_barrier(1)
    parts.sync_warpgroup()
    if parts.leads_warpgroup():
        landed.arrive_and_expect(s_x.nbytes)
        parts.tma_load(s_x, g_x, 0, 0, landed)
    landed.wait(0)
    return s_x


@cuda.jit
def by_columns(g_a, g_b, g_c, last):
    s_a, s_b = loaded(g_a).columns(last, 16), loaded(g_b).strip(last, 16).columns(1, 32)
    r_acc = parts.warpgroup_wait(parts.warpgroup_product(s_a, s_b))
    parts.store_direct(g_c, 0, 0, r_acc.columns(1, 16) - r_acc.columns(0, 16) * 2)


def column_slices(order):
    a, b, c = integers(128, 48, F16, order), integers(48, 64, F16, order), np.zeros((128, 16), F16)
    maps = TensorMap(a, a.shape), TensorMap(b, b.shape, 64 if order == "C" else None)
    return mb.Launch(by_columns, 1, 128, (*maps, c, 2)), c


@cuda.jit
def from_words(g_a, g_b, g_c):
    s_b, r_acc = loaded(g_b), parts.zero_accumulator(64, 256)
    for step in range(g_a.shape[0]):
        four = parts.load_words(g_a, (step, cuda.threadIdx.x, 0))
        r_acc = parts.warpgroup_wait(r_acc)
        r_a = parts.words_as_operand(four, g_b.layout.dtype)
        r_acc = parts.warpgroup_mma_registers(r_acc, r_a, s_b)
    parts.store_direct(g_c, 0, 0, parts.warpgroup_wait(r_acc).columns(7, 32))


def operand_from_words(dtype):
    a, b = integers(5 * 128, 8, dtype).reshape(5, 128, 8), integers(16, 256, dtype)
    c = np.zeros((64, 32), F16)
    return mb.Launch(from_words, 1, 128, (a, TensorMap(b, b.shape), c)), c


PROBES = {
    "words": words,
    "packed-f16": partial(packed, F16),
    "packed-bf16": partial(packed, BF16),
    "vectors-f16": partial(vectors, F16),
    "vectors-bf16": partial(vectors, BF16),
    "vectors-f32": partial(vectors, np.dtype(np.float32)),
    "column-slices-C": partial(column_slices, "C"),
    "column-slices-F": partial(column_slices, "F"),
    "operand-from-words-f16": partial(operand_from_words, F16),
    "operand-from-words-bf16": partial(operand_from_words, BF16),
}

"""Answers that are wrong in likely ways, to the exercises on memory and on other languages."""

import numpy as np
import pytest
from numba import cuda

from matmul_book import exercises


@cuda.jit
def sum_with_one_test(g_x, g_y, g_out):
    j, i = cuda.grid(2)
    if i < len(g_x):
        g_out[i, j] = g_x[i] + g_y[j]


@cuda.jit
def double_in_pairs(g_x, g_out):
    for i in range(2 * cuda.grid(1), len(g_x), 128):
        g_out[i], g_out[i + 1] = 2 * g_x[i], 2 * g_x[i + 1]


@cuda.jit
def double_alone(g_x, g_out):
    if cuda.grid(1) == 0:
        for i in range(len(g_x)):
            g_out[i] = 2 * g_x[i]


@cuda.jit
def transpose_by_strided_reads(g_x, g_out):
    top, left = 16 * cuda.blockIdx.y, 16 * cuda.blockIdx.x
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    g_out[left + y, top + x] = g_x[top + x, left + y]


@cuda.jit
def transpose_in_a_hurry(g_x, g_out):
    top, left = 16 * cuda.blockIdx.y, 16 * cuda.blockIdx.x
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    s_x = cuda.shared.array((16, 16), np.float32)
    s_x[y, x] = g_x[top + y, left + x]
    g_out[left + y, top + x] = s_x[x, y]


@cuda.jit
def patch_that_shares_only_a(g_a, g_b, g_c):
    x, y = cuda.grid(2)
    if 2 * y < g_c.shape[0] and 2 * x < g_c.shape[1]:
        for row in range(2 * y, 2 * y + 2):
            left = right = np.float32(0)
            for i in range(g_a.shape[1]):
                a = g_a[row, i]
                left, right = left + a * g_b[i, 2 * x], right + a * g_b[i, 2 * x + 1]
            g_c[row, 2 * x], g_c[row, 2 * x + 1] = left, right


@cuda.jit
def row_sum_by_one_lane(g_x, g_out):
    if cuda.threadIdx.x == 0:
        total = np.float32(0)
        for j in range(g_x.shape[1]):
            total += g_x[cuda.blockIdx.x, j]
        g_out[cuda.blockIdx.x] = total


@cuda.jit
def row_sum_with_no_shuffle(g_x, g_out):
    total = np.float32(0)
    for j in range(cuda.threadIdx.x, g_x.shape[1], 32):
        total += g_x[cuda.blockIdx.x, j]
    if cuda.threadIdx.x == 0:
        g_out[cuda.blockIdx.x] = total


@pytest.mark.parametrize(
    ("name", "answer", "reason"),
    [
        ("outer-sum", sum_with_one_test, "outside its shape"),
        ("coalesce-loop", double_in_pairs, "moves 8 sectors, where 4 would do"),
        ("coalesce-loop", double_alone, "all 32 lanes"),
        ("coalesce-transpose", transpose_by_strided_reads, "to read g_x in"),
        ("coalesce-transpose", transpose_in_a_hurry, "s_x"),
        ("two-by-two", patch_that_shares_only_a, "1.5 loads"),
        ("from-cuda", row_sum_by_one_lane, "share the row"),
        ("from-cuda", row_sum_with_no_shuffle, "wrong"),
        ("fragment-owner", lambda row, col: (4 * row + col // 2, col % 2), "C[8, 0]"),
        ("fragment-owner", lambda row, col: (4 * (row % 8) + col // 2, col % 2), "register is"),
        ("occupancy", 25, "whole or not at all"),
    ],
)
def test_a_wrong_answer_is_told_why(name, answer, reason):
    verdict = exercises.check(name, answer)
    assert not verdict
    assert reason in verdict.reason


def test_an_error_in_a_plain_function_names_its_line():
    def tile_of(block, rows, cols, group):
        return block // 0

    lines = repr(exercises.check("grouped-order", tile_of)).splitlines()
    assert lines[0].startswith("Not yet. ZeroDivisionError")
    number = tile_of.__code__.co_firstlineno + 1
    assert lines[1:] == [f"  test_machine_answers.py:{number}  return block // 0"]

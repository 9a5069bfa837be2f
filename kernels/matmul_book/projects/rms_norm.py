"""RMSNorm with a residual: a block for each row, which stays in registers between its two uses."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

import matmul_book as mb
from matmul_book import parts


@dataclass(frozen=True)
class Row:
    threads: int
    vectors: int  # of 8 numbers, for each thread


@parts.part
def load_sums(g_x: Any, g_residual: Any, row: int, col: int, cfg: Row) -> tuple[Any, Any]:
    """All of this thread's loads start before any is waited for. Past the end, they repeat one."""
    cols = [col + 8 * cfg.threads * i for i in range(cfg.vectors)]
    places = [(row, min(x, g_x.shape[1] - 8)) for x in cols]
    r_sums = tuple(parts.load_vector(g_x, x) + parts.load_vector(g_residual, x) for x in places)
    squares = zip(cols, [(r_x * r_x).sum() for r_x in r_sums], strict=True)
    return r_sums, sum(parts.select(x < g_x.shape[1], square, 0.0) for x, square in squares)


@parts.part
def store(arrays: Any, row: int, col: int, r_sums: Any, scale: Any, cfg: Row) -> None:
    g_weight, g_sum, g_y = arrays
    for i, r_x in enumerate(r_sums):
        if (at := col + 8 * cfg.threads * i) < g_y.shape[1]:
            parts.store_vector(g_sum, (row, at), r_x)
            parts.store_vector(g_y, (row, at), r_x * scale * parts.load_vector(g_weight, at))


@cuda.jit
def kernel(g_x: Any, g_residual: Any, g_weight: Any, g_sum: Any, g_y: Any, cfg: Row) -> None:
    row, thread = cuda.blockIdx.x, cuda.threadIdx.x
    s_totals = cuda.shared.array(32, np.float32)
    r_sums, total = load_sums(g_x, g_residual, row, 8 * thread, cfg)
    for mask in 16, 8, 4, 2, 1:
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, mask)
    if thread % 32 == 0:
        s_totals[thread // 32] = total
    cuda.syncthreads()
    total = np.float32(0)
    for warp in range(cfg.threads // 32):
        total += s_totals[warp]
    scale = np.float32(1) / math.sqrt(total / np.float32(g_x.shape[1]) + np.float32(1e-6))
    store((g_weight, g_sum, g_y), row, 8 * thread, r_sums, scale, cfg)


@mb.operator(writes=("total", "y"), configs=[256, 128, 512, 1024])
def launch(x: Any, residual: Any, weight: Any, total: Any, y: Any, cfg: int) -> mb.Launch:
    rows, length = x.shape
    if length % 8 or {residual.shape, total.shape, y.shape, (rows, *weight.shape)} != {x.shape}:
        raise ValueError("all rows, and the weight, must have one length, a multiple of 8")
    row = Row(threads=cfg, vectors=math.ceil(length / (8 * cfg)))
    return mb.Launch(kernel, rows, cfg, (x, residual, weight, total, y, row))


# The specification: arguments to try, the size at which speed is judged, and the right answer.
LARGE = {"rows": 4096, "length": 4096}


def inputs(rows: int = 3, length: int = 1096, dtype: Any = np.float16) -> tuple[Any, ...]:
    rng, shape = np.random.default_rng(0), (rows, length)
    lines = rng.normal(size=(2, 61, length)) * rng.uniform(0.5, 4, (61, 1))
    lines[:, 1] = 0  # the row for which the 1e-6 is there
    x, residual = (np.resize(some.astype(dtype), shape) for some in lines)
    return x, residual, rng.normal(size=length).astype(dtype), *np.zeros((2, *shape), dtype)


def reference(x: Any, residual: Any, weight: Any, *_: Any) -> Any:
    total = x.astype(np.float32) + residual.astype(np.float32)
    return total / np.sqrt(np.mean(total**2, axis=1, keepdims=True) + 1e-6) * weight

"""Small kernels that move matrices of any strides, bit for bit."""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.gpu.matrix import DeviceArray
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.strides import nearest_order
from matmul_book.ptx.launch import Launch

_BLOCK = 64, 4
_MOST_BLOCKS = 1024  # a side; each thread strides over the rest


@cuda.jit
def _copy(target: Any, source: Any) -> None:
    (x, y), (width, height) = cuda.grid(2), cuda.gridsize(2)
    for row in range(y, target.shape[0], height):
        for col in range(x, target.shape[1], width):
            target[row, col] = source[row, col]


@cuda.jit
def _zero(target: Any) -> None:
    (x, y), (width, height) = cuda.grid(2), cuda.gridsize(2)
    for row in range(y, target.shape[0], height):
        for col in range(x, target.shape[1], width):
            target[row, col] = 0


def _over(kernel: Any, *matrices: DeviceArray) -> Launch:
    if nearest_order(matrices[0]) == "F":  # so that a warp writes neighbouring elements
        matrices = tuple(matrix.T for matrix in matrices)
    bits = tuple(replace(m, dtype=np.dtype(f"u{m.dtype.itemsize}")) for m in matrices)
    sides = zip(bits[0].shape[::-1], _BLOCK, strict=True)
    return Launch(kernel, tuple(min(ceil_div(*side), _MOST_BLOCKS) for side in sides), _BLOCK, bits)


def copy_launch(target: DeviceArray, source: DeviceArray) -> Launch:
    return _over(_copy, target, source)


def zero_launch(target: DeviceArray) -> Launch:
    return _over(_zero, target)

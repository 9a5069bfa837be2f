"""`padded`: a matrix, laid out so that a kernel of one's own can copy its tiles."""

import math
from typing import Any

import numpy as np

from matmul_book.dispatch.operands import SomeArray, take
from matmul_book.dispatch.workspaces import on_stream_of
from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.padding import ends_in_padding, note_padding
from matmul_book.layouts.strides import (
    Strided,
    matrix_or_stack,
    roomy,
    tma_can_write,
    tma_obstacle,
)


def padded(matrix: SomeArray) -> SomeArray:
    """The same values, in memory that a `TensorMap` or a `TiledMatrix` can address.

    Each row starts on a multiple of 16 bytes. It also has room after it to end on one, which TMA's
    stores may use; a thread's may not. A column-major matrix has its columns padded instead.

    Args:
        matrix: A 2-D array or a 3-D stack, from NumPy, Numba, CuPy or PyTorch.

    Returns:
        `matrix` itself, if it is laid out so already. Otherwise a copy of the same kind, shape and
        type, which is a view of a wider array. A kernel that writes to it leaves `matrix` alone.
    """
    view = matrix_or_stack(matrix)
    by_columns = 0 < abs(view.strides[-2]) < abs(view.strides[-1])

    def lines_of(array: Strided) -> Strided:
        return array.mT if by_columns else array

    lines = lines_of(view)
    if tma_can_write(lines):
        return matrix  # as its strides alone decide, this does not keep an operator from replaying
    given = take("matrix", matrix)
    if ends_in_padding(lines) and not tma_obstacle(lines):
        return matrix
    wide = roomy(lines.shape, view.dtype)
    if given.library is None:
        memory = np.zeros(math.prod(wide), view.dtype)  # NumPy aligns it to 16 bytes
        copy: Any = lines_of(memory.reshape(wide)[..., : lines.shape[-1]])
        copy[...] = view
        note_padding(lines_of(copy), memory)
        return copy
    whole = given.new(wide, view.dtype)
    strides = lines_of(whole.view).strides
    out = take("out", given.library.restrided(whole.given, view.shape, strides))
    with on_stream_of(out, [given], find_gpu(given.device)) as space:
        space.copy(out.view, view)
    note_padding(lines_of(out.view), out.given)
    return out.given

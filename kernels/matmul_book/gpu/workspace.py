"""One GPU and one stream: the place where a call allocates, copies and launches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from matmul_book.gpu import driver
from matmul_book.gpu.launch import Prepared, prepare
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.gpu.repack import copy_launch, zero_launch
from matmul_book.gpu.watchdog import run_watched
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import address_of, nearest_order, padded, span
from matmul_book.ptx.launch import Launch

_BAND_BYTES = 2**24  # host and GPU trade this much at a time, so no second whole copy is needed


@dataclass
class Workspace:
    gpu: Gpu
    stream: int = 0
    allocate: Callable[[tuple[int, int]], DeviceArray] | None = None  # the caller's allocator
    debug: bool = False

    def holds(self, matrix: Any) -> bool:
        return isinstance(matrix, DeviceArray)

    def empty(self, shape: tuple[int, int], dtype: DType) -> DeviceArray:
        if self.allocate:
            return self.allocate(shape)
        pitch = shape[1] * dtype.itemsize
        with driver.using(self.gpu.ordinal):
            memory = driver.Allocation(self.gpu.ordinal, shape[0] * pitch)
        return DeviceArray(memory.pointer, shape, (pitch, dtype.itemsize), dtype, memory)

    def run(self, launch: Launch) -> None:
        if self.debug:
            run_watched(launch, self.gpu, self.stream)
        else:
            prepare(launch, self.gpu).start(self.stream)

    def run_on(self, make: Callable[..., Launch], *arrays: Any) -> None:
        """Run `make(*arrays)`. Doing so again on the same memory skips the host's work."""
        if self.debug:
            self.run(make(*arrays))
        else:
            _prepared(make, self.gpu, *(replace(x, owner=None) for x in arrays)).start(self.stream)

    def zero(self, target: Any) -> None:
        if self.holds(target):
            self.run_on(zero_launch, target)
        else:
            target[...] = 0

    def copy(self, target: Any, source: Any) -> None:
        if not self.holds(target):
            download(target, source, self.gpu, self.stream)
        else:
            resident = source if self.holds(source) else self.repack(source)
            self.run_on(copy_launch, target, resident)

    def repack(self, matrix: Any) -> Any:
        """A copy on the GPU whose lines are a multiple of 16 bytes apart."""
        if nearest_order(matrix) == "F":
            return self.repack(matrix.T).T
        whole = self.empty(padded(matrix.shape, matrix.dtype), matrix.dtype)
        copy = whole[:, : matrix.shape[1]]
        if self.holds(matrix):
            self.copy(copy, matrix)
            return copy
        for band in _bands(whole):
            staged = np.zeros(whole[band].shape, matrix.dtype)
            staged[:, : matrix.shape[1]] = matrix[band]
            with driver.using(self.gpu.ordinal):
                driver.copy(whole[band].pointer, address_of(staged), staged.nbytes, self.stream)
        return copy


@lru_cache(maxsize=256)
def _prepared(make: Callable[..., Launch], gpu: Gpu, *arrays: DeviceArray) -> Prepared:
    return prepare(make(*arrays), gpu)


def download(target: Any, source: DeviceArray, gpu: Gpu, stream: int) -> None:
    """Copy a matrix on the GPU into a NumPy array, whatever the strides of either."""
    if nearest_order(source) == "F":
        target, source = target.T, source.T
    for band in _bands(source) if source.size else ():
        piece = source[band]
        first, end = span(piece)
        staged = np.empty(end - first, np.uint8)
        with driver.using(gpu.ordinal):
            driver.copy(address_of(staged), first, end - first, stream)
        offset = piece.pointer - first
        target[band] = np.ndarray(piece.shape, piece.dtype, staged.data, offset, piece.strides)


def _bands(matrix: DeviceArray) -> Iterator[tuple[slice, slice]]:
    rows = max(1, _BAND_BYTES // max(1, abs(matrix.strides[0])))
    return ((slice(top, top + rows), slice(None)) for top in range(0, matrix.shape[0], rows))

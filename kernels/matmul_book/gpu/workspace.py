"""One GPU and one stream: the place where a call allocates, copies and launches."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from matmul_book.gpu import driver
from matmul_book.gpu.compiler.compile import reach_of
from matmul_book.gpu.launch import prepare
from matmul_book.gpu.matrix import DeviceArray, Owner
from matmul_book.gpu.probe import Gpu
from matmul_book.gpu.repack import copy_launch, fill_launch
from matmul_book.gpu.replay import Tape
from matmul_book.gpu.watchdog import run_watched
from matmul_book.layouts.batches import broadcast, merged
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.strides import Strided, address_of, is_aligned, nearest_order, span
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.ptx.launch import Launch, map_arrays

_BAND_BYTES = 2**24  # host and GPU trade this much at a time, so no second whole copy is needed
_FAR_APART = 2**48


@dataclass
class Workspace:
    gpu: Gpu
    stream: int = 0
    scratch: Callable[[int], tuple[int, Any]] | None = None  # the caller's allocator
    debug: bool = False
    tape: Tape | None = None  # to note the allocations and launches on
    poison: int | None = None  # a byte to fill each new array with

    @property
    def arch(self) -> Architecture:
        return self.gpu.arch

    @property
    def multiprocessors(self) -> int:
        return self.gpu.multiprocessors

    def holds(self, matrix: Strided) -> bool:
        return isinstance(matrix, DeviceArray)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        nbytes, *strides = _dense(shape, dtype)
        if self.scratch:
            pointer, memory = self.scratch(nbytes)
        else:
            memory = driver.Allocation(self.gpu.ordinal, nbytes)
            pointer = memory.pointer
        array = DeviceArray(pointer, shape, tuple(strides), dtype, Owner(memory))
        if self.tape:
            self.tape.scratch.append(array)
        if self.poison:
            self.set_bytes(array, self.poison)
        return array

    def run(self, launch: Launch) -> None:
        if self.debug:
            run_watched(launch, self.gpu, self.stream)
            return
        prepared = prepare(launch, self.gpu)
        prepared.start(self.stream)
        if self.tape:
            self.tape.launches.append(prepared)
        if self.tape and self.tape.reaches is not None:
            self.tape.reaches.append(reach_of(launch, self.arch))

    def zero(self, target: Any) -> None:
        if self.holds(target):
            self.set_bytes(target, 0)
        else:
            target[...] = 0

    def set_bytes(self, target: Strided, byte: int) -> None:
        (stacks,) = merged([broadcast(target, (1, 1, *target.shape))])
        for index in np.ndindex(stacks.shape[:-3]):
            self._repack(fill_launch(stacks[index], byte))

    def copy(self, target: Any, source: Any) -> None:
        if not self.holds(target):
            download(target, source, self.gpu, self.stream)
        elif not self.holds(source):
            self.fill(resident := self.empty(source.shape, source.dtype), source)
            self.copy(target, resident)
        else:
            target, source = merged([target, source])
            for index in np.ndindex(target.shape[:-3]):
                self._repack(copy_launch(target[index], source[index]))

    def _repack(self, launch: Launch) -> None:
        self.run(replace(launch, overlap=self.arch.has_wgmma))

    def fill(self, whole: Strided, source: Strided) -> None:
        if self.holds(source):
            self.copy(whole[..., : source.shape[-1]], source)
            return
        for band in _bands(whole):
            staged = np.zeros(whole[band].shape, source.dtype)
            staged[..., : source.shape[-1]] = source[band]
            with driver.using(self.gpu.ordinal):
                driver.copy(address_of(whole[band]), address_of(staged), staged.nbytes, self.stream)


@dataclass
class NotingWorkspace(Workspace):
    """Notes what a call would allocate and launch. It touches no memory, and needs no GPU."""

    launches: list[Launch] = field(default_factory=list)
    arrays: list[DeviceArray] = field(default_factory=list)

    def holds(self, matrix: Strided) -> bool:
        return True

    def stand_in(self, array: Strided) -> DeviceArray:
        """An array with the same strides and alignment, far from all the others."""
        pointer = (len(self.arrays) + 1) * _FAR_APART + address_of(array) % CHUNK
        self.arrays += [DeviceArray(pointer, array.shape, array.strides, array.dtype, Owner(None))]
        return self.arrays[-1]

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return self.stand_in(DeviceArray(0, shape, _dense(shape, dtype)[1:], dtype))

    def run(self, launch: Launch) -> None:
        self.launches.append(launch)


def _dense(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """The bytes of a row-major array, and then its strides."""
    return tuple(dtype.itemsize * math.prod(shape[i:]) for i in range(len(shape) + 1))


@contextmanager
def mirrored(launches: Sequence[Launch], gpu: Gpu, copy_back: bool) -> Iterator[list[Launch]]:
    """Launches on NumPy arrays, with copies of their memory on the GPU, for the default stream.

    Views keep their strides and alignment, and views of one buffer still share it.
    """
    arrays: list[Any] = []
    mirrors: list[tuple[int, int, int, driver.Allocation]] = []  # first byte, end, and shift

    def note(name: str, array: Any) -> Any:
        arrays.append(array)
        return array

    def on_gpu(name: str, array: Any) -> DeviceArray:
        start = address_of(array)
        shift = next(shift for first, end, shift, _ in mirrors if first <= start <= end)
        return DeviceArray(start + shift, array.shape, array.strides, array.dtype)

    map_arrays("", tuple(launch.args for launch in launches), note, note)
    if not all(map(is_aligned, arrays)):
        raise ValueError("an array's elements are not aligned to their size: pass a copy")
    with driver.using(gpu.ordinal):
        for first, end in _merged_spans(arrays):
            memory = driver.Allocation(gpu.ordinal, end - first + 4 * CHUNK)
            mirrors += [(first, end, shift := memory.pointer + first % CHUNK - first, memory)]
            driver.copy(first + shift, first, end - first, 0)
        yield [replace(x, args=map_arrays("", x.args, on_gpu, on_gpu)) for x in launches]
        driver.synchronize(0)
        for array in sorted(arrays if copy_back else (), key=lambda x: not x.flags.writeable):
            first, end = span(array)
            landing = None if array.flags.writeable else np.empty(end - first, np.uint8)
            target = first if landing is None else address_of(landing)
            driver.copy(target, span(on_gpu("", array))[0], end - first, 0)
            if landing is not None and landing.tobytes() != ctypes.string_at(first, end - first):
                raise ValueError("the kernel wrote to a read-only array, which is left as it was")


def _merged_spans(arrays: list[Strided]) -> list[list[int]]:
    spans: list[list[int]] = []
    for first, end in sorted(map(span, arrays)):
        if spans and first <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([first, end])
    return spans


def download(target: Any, source: Strided, gpu: Gpu, stream: int) -> None:
    """Copy an array on the GPU into a NumPy array, whatever the strides of either."""
    if len(source.shape) > 1 and nearest_order(source) == "F":
        target, source = target.mT, source.mT
    for band in _bands(source) if 0 not in source.shape else ():
        piece = source[band]
        first, end = span(piece)
        staged = np.empty(end - first, np.uint8)
        with driver.using(gpu.ordinal):
            driver.copy(address_of(staged), first, end - first, stream)
        offset = address_of(piece) - first
        target[band] = np.ndarray(piece.shape, piece.dtype, staged.data, offset, piece.strides)


def _bands(array: Strided) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into pieces of whole rows."""
    if len(array.shape) < 2:
        yield (...,)
    elif len(array.shape) > 2 and abs(array.strides[0]) > _BAND_BYTES:
        yield from ((i, *band) for i in range(array.shape[0]) for band in _bands(array[i]))
    else:
        step = max(1, _BAND_BYTES // max(1, abs(array.strides[0])))
        yield from ((slice(top, top + step),) for top in range(0, array.shape[0], step))

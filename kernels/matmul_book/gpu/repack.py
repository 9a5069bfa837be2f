"""Kernels that move matrices, or stacks of them, between any strides, bit for bit.

The kernels see three dimensions: layer, line, and position along the line. The host orders them so
that neighbouring threads write neighbouring bytes. Each kernel strides over what its grid leaves.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.layouts.arithmetic import ceil_div, round_up
from matmul_book.layouts.hardware import MAX_GRID, WARP
from matmul_book.layouts.strides import Strided, address_of, is_aligned, restrided, span
from matmul_book.ptx import backend
from matmul_book.ptx.launch import Kernel, Launch
from matmul_book.ptx.part import part
from matmul_book.ptx.threads import let_next_kernel_start, wait_for_previous_kernel

_THREADS = 128
_WORD = 8  # bytes
_IN_FLIGHT = 8  # words that a thread loads before it stores any, to keep memory busy
_SHORTEST_LINE = 4 * _WORD  # a shorter one is mostly ends
_TILE_ROWS = _THREADS // WARP
_TILE_TURNS = WARP // _TILE_ROWS
_TILE_PITCH = WARP + 1  # so that a column lies in all the banks
_index = np.uint64  # Numba tests a signed index, in case it counts from the end


@part
def _begin() -> None:
    """On a Hopper, a copy starts while the kernel before it ends, and so does the one after."""
    if backend.target().has_wgmma:
        let_next_kernel_start()
        wait_for_previous_kernel()


@cuda.jit(device=True)
def _next(layer: int, line: int, lines: int) -> tuple[int, int]:
    """This thread's next line. A `range` with a run-time step would cost a 64-bit division."""
    line += cuda.gridsize(2)[1]
    if line < lines:
        return layer, line
    return layer + cuda.gridDim.z, cuda.grid(2)[1]


@cuda.jit
def _fill(target: Any, bits: int) -> None:
    _begin()
    (x, line, layer), (layers, lines, length) = cuda.grid(3), target.shape
    while layer < layers and line < lines:
        i = x
        while i < length:
            target[layer, line, i] = bits
            i += cuda.gridsize(1)
        layer, line = _next(layer, line, lines)


@cuda.jit
def _copy_elements(target: Any, source: Any) -> None:
    _begin()
    (x, line, layer), (layers, lines, length) = cuda.grid(3), target.shape
    while layer < layers and line < lines:
        i = x
        while i < length:
            target[layer, line, i] = source[layer, line, i]
            i += cuda.gridsize(1)
        layer, line = _next(layer, line, lines)


@cuda.jit
def _copy_lines(
    target: Any, source: Any, target_words: Any, source_words: Any, target_at: int, source_at: int
) -> None:
    """Contiguous lines of bytes, aligned in any way: each word is cut from two of the source's.

    The words are the same memory, and each array starts `at` bytes after its first word.
    """
    _begin()
    (x, line, layer), (layers, lines, length) = cuda.grid(3), target.shape
    threads, words = cuda.blockDim.x, cuda.local.array(_IN_FLIGHT, np.uint64)
    while layer < layers and line < lines:
        start = target_at + layer * target.strides[0] + line * target.strides[1]
        gap = source_at + layer * source.strides[0] + line * source.strides[1] - start
        ahead, shift = gap >> 3, 8 * (gap & 7)
        first = max((start + 7) >> 3, -ahead)
        end = min((start + length) >> 3, len(source_words) - ahead - 1)

        word = first + cuda.blockIdx.x * threads * _IN_FLIGHT + cuda.threadIdx.x
        while word < end:
            for i in range(_IN_FLIGHT):
                at = min(word + i * threads, end - 1) + ahead
                low, high = source_words[_index(at)], source_words[_index(at + 1)]
                words[i] = low >> shift | high << 1 << (63 - shift)  # << 64 is undefined
            for i in range(_IN_FLIGHT):
                if word + i * threads < end:
                    target_words[_index(word + i * threads)] = words[i]
            word += cuda.gridsize(1) * _IN_FLIGHT

        byte, head, middle = x, _WORD * first - start, _WORD * max(end - first, 0)
        while byte < length - middle:
            place = _index(layer), _index(line), _index(byte if byte < head else byte + middle)
            target[place] = source[place]
            byte += cuda.gridsize(1)
        layer, line = _next(layer, line, lines)


@dataclass(frozen=True)
class _Packing:
    """`count` numbers of `bits` bits lie in each element of the arrays."""

    count: int
    bits: int
    mask: int


@cuda.jit
def _transpose(target: Any, source: Any, pack: _Packing) -> None:
    """Lines become columns. A tile turns in shared memory, and each packed square in registers."""
    _begin()
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    layers, across, along = source.shape[0], source.shape[2], target.shape[2]
    tile = cuda.shared.array((pack.count, WARP, _TILE_PITCH), source.dtype)
    loaded = cuda.local.array((_TILE_TURNS, pack.count), source.dtype)
    layer, top, left = cuda.blockIdx.z, cuda.blockIdx.y * WARP, cuda.blockIdx.x * WARP
    while layer < layers:
        col = _index(min(top + x, across - 1))  # no branch, so the loads leave together
        for turn in range(_TILE_TURNS):
            line = pack.count * min(left + turn * _TILE_ROWS + y, along - 1)
            for i in range(pack.count):
                loaded[turn, i] = source[_index(layer), _index(line + i), col]
        for turn in range(_TILE_TURNS):
            for i in range(pack.count):
                tile[i, turn * _TILE_ROWS + y, x] = loaded[turn, i]
        cuda.syncthreads()  # the tile is whole before anyone reads it

        for turn in range(_TILE_TURNS):
            row = turn * _TILE_ROWS + y
            for i in range(pack.count):
                loaded[0, i] = tile[i, x, row]
            for j in range(pack.count):
                word, line = 0, pack.count * (top + row) + j
                for i in range(pack.count):
                    word |= (loaded[0, i] >> j * pack.bits & pack.mask) << i * pack.bits
                if top + row < across and left + x < along:
                    target[_index(layer), _index(line), _index(left + x)] = word
        cuda.syncthreads()  # everyone has read it before anyone overwrites it

        left += cuda.gridDim.x * WARP
        if left >= along:
            top, left = top + cuda.gridDim.y * WARP, cuda.blockIdx.x * WARP
        if top >= across:
            layer, top = layer + cuda.gridDim.z, cuda.blockIdx.y * WARP


def copy_launch(target: Strided, source: Strided) -> Launch:
    """Copy a matrix or a stack to another of the same shape and element size, apart from it."""
    if (target.shape, target.dtype.itemsize) != (source.shape, source.dtype.itemsize):
        raise ValueError(
            f"cannot copy {source.shape} of {source.dtype} to {target.shape} of {target.dtype}"
        )
    target, source = _stack(target), _stack(source)
    axes, size = _slowest_first(target), target.dtype.itemsize
    target, source = _permuted(target, axes), _permuted(source, axes)
    if 0 in target.shape:
        return _over(_copy_elements, target, source)
    if target.strides[2] == source.strides[2] == size and target.shape[2] * size >= _SHORTEST_LINE:
        (target_words, target_at), (source_words, source_at) = _words(target), _words(source)
        arrays = _regrouped(target, 1), _regrouped(source, 1), target_words, source_words
        return _over(_copy_lines, *arrays, target_at, source_at, each=_WORD * _IN_FLIGHT)
    fastest = _slowest_first(source)[2]
    if fastest == 2 or not source.strides[2]:
        return _over(_copy_elements, target, source)
    other = 1 - fastest
    return _turned(_permuted(target, (other, fastest, 2)), _permuted(source, (other, 2, fastest)))


def fill_launch(target: Strided, byte: int) -> Launch:
    """Set every byte of a matrix's or a stack's elements to this one."""
    target = _stack(target)
    target = _permuted(target, _slowest_first(target))
    target = _regrouped(target, _WORD) if _fills(target, _WORD) else target
    return _over(_fill, target, np.full(_WORD, byte, np.uint8).view(target.dtype)[0], each=4)


def _over(kernel: Kernel, target: Strided, *others: object, each: int = 1) -> Launch:
    """A thread for `each` elements of a line. Where lines are short, a block takes several."""
    layers, lines, length = target.shape
    needed = ceil_div(max(length, 1), each)
    width = min(_THREADS, 1 << (needed - 1).bit_length())
    grid = _grid(ceil_div(needed, width), ceil_div(lines, _THREADS // width), layers)
    return Launch(kernel, grid, (width, _THREADS // width), (target, *others))


def _turned(target: Strided, source: Strided) -> Launch:
    pack, size = _Packing(1, 0, -1), target.dtype.itemsize
    if size < 4 and _fills(target, 4) and _fills(source, 4):
        pack = _Packing(4 // size, 8 * size, 256**size - 1)
        target, source = _regrouped(target, 4), _regrouped(source, 4)
    grid = _grid(ceil_div(target.shape[2], WARP), ceil_div(source.shape[2], WARP), target.shape[0])
    return Launch(_transpose, grid, (WARP, _TILE_ROWS), (target, source, pack))


def _grid(*sides: int) -> tuple[int, ...]:
    return tuple(max(1, min(side, most)) for side, most in zip(sides, MAX_GRID, strict=True))


def _view(
    array: Strided, offset: int, shape: Sequence[int], strides: Sequence[int], itemsize: int
) -> Strided:
    """Unsigned integers, anywhere in the memory that `array` spans."""
    return restrided(array, shape, strides, offset, np.dtype(f"u{itemsize}"))


def _stack(array: Strided) -> Strided:
    if len(array.shape) not in (2, 3) or array.dtype.itemsize not in (1, 2, 4, 8):
        raise ValueError(
            f"cannot repack {array.shape} of {array.dtype}: it takes 2 or 3 dimensions, and "
            "elements of 1, 2, 4 or 8 bytes"
        )
    shape = (1, *array.shape)[-3:]
    strides = tuple(s * (n > 1) for n, s in zip(shape, (0, *array.strides)[-3:], strict=True))
    stack = _view(array, 0, shape, strides, array.dtype.itemsize)
    if 0 not in shape and not is_aligned(stack):
        raise ValueError("an array's elements are not aligned to their size: pass a copy")
    return stack


def _slowest_first(stack: Strided) -> list[int]:
    """The axes by falling stride, after those along which nothing changes."""
    return sorted(range(3), key=lambda axis: -abs(stack.strides[axis] or np.inf))


def _permuted(stack: Strided, axes: Sequence[int]) -> Strided:
    shape, strides = (tuple(sides[axis] for axis in axes) for sides in (stack.shape, stack.strides))
    return _view(stack, 0, shape, strides, stack.dtype.itemsize)


def _fills(stack: Strided, itemsize: int) -> bool:
    """Whether each line is made of whole, aligned elements of this size."""
    size = stack.dtype.itemsize
    places = address_of(stack), *stack.strides[:2], stack.shape[2] * size
    return stack.strides[2] == size and all(place % itemsize == 0 for place in places)


def _regrouped(stack: Strided, itemsize: int) -> Strided:
    length = stack.shape[2] * stack.dtype.itemsize // itemsize
    return _view(stack, 0, (*stack.shape[:2], length), (*stack.strides[:2], itemsize), itemsize)


def _words(stack: Strided) -> tuple[Strided, int]:
    """The aligned words inside an array's span, and the bytes from the first to the array."""
    low, high = span(stack)
    first = round_up(low, _WORD)
    at = address_of(stack) - first
    return _view(stack, -at, ((high - first) // _WORD,), (_WORD,), _WORD), at

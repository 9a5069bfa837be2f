"""Matrices in global memory: which ones TMA can address, and how much memory they span."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, cast

import numpy as np

from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.hardware import LINE_BYTES, SECTOR_BYTES
from matmul_book.layouts.swizzle import CHUNK

HOW_TO_PAD = "Pass mb.padded(matrix), which is a copy with aligned lines"

_MAX_PITCH = 2**40


class Strided(Protocol):
    """What a NumPy array and an array on the GPU have in common. Strides are in bytes."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def T(self) -> "Strided": ...
    @property
    def mT(self) -> "Strided": ...
    def __getitem__(self, index: Any, /) -> Any: ...


class GlobalArray(Protocol):
    """An array in global memory, as a kernel or a part sees it."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def order(self) -> str | None:
        """Row-major ("C") or column-major ("F"), if it has no gaps."""

    def __getitem__(self, index: Any, /) -> Any: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def address_of(self, *index: int) -> Any:
        """A pointer to an element, for an instruction. Only a part can ask for it."""


def is_array(value: Any) -> bool:
    """Whether this is a NumPy array, or a view of GPU memory."""
    return isinstance(value, np.ndarray) or hasattr(type(value), "restrided")


# Each gives a view of the GPU arrays that it knows, and None for any other value. The GPU back end
# adds its own, so that the layers below it can take such arrays and know no array library.
# A kernel's cache key would look into a list, and find every class that a viewer has been shown.
VIEWERS: deque[Callable[[str, Any], Strided | None]] = deque()


def viewed(name: str, value: Any) -> Any:
    """A library's GPU array as a `Strided` view of its memory. Any other value, as it is."""
    if not is_array(value):
        for viewer in VIEWERS:
            if (view := viewer(name, value)) is not None:
                return view
    return value


def matrix_or_stack(value: Any) -> Strided:
    """A view of an array that has two or three dimensions, and is not empty."""
    matrix = viewed("matrix", value)
    if not is_array(matrix):
        raise TypeError(
            f"matrix must be a NumPy, Numba, CuPy or PyTorch array, not {type(value).__name__}"
        )
    if len(matrix.shape) not in (2, 3):
        raise TypeError(
            f"matrix must have two dimensions, or three for a stack, and has shape {matrix.shape}"
        )
    if 0 in matrix.shape:
        raise ValueError(f"tiles cannot be copied from a matrix of {matrix.shape}: it is empty")
    return matrix


def restrided(
    array: Strided,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
    dtype: np.dtype[Any] | None = None,
) -> Strided:
    """Another view of an array's memory, which starts `offset` bytes on."""
    dtype = array.dtype if dtype is None else dtype
    if not isinstance(array, np.ndarray):
        return cast(Any, array).restrided(tuple(shape), tuple(strides), offset, dtype)
    data = address_of(array) + offset, not array.flags.writeable
    layout = {"shape": tuple(shape), "strides": tuple(strides), "data": data, "version": 3}
    bits = layout | {"typestr": f"|V{dtype.itemsize}"}  # NumPy's interface cannot name bfloat16
    return np.asarray(SimpleNamespace(base=array, __array_interface__=bits)).view(dtype)


def allocation_of(array: Strided) -> Strided:
    """The outermost NumPy array that this one is a view of."""
    found, base = array, getattr(array, "base", None)
    while base is not None:
        found, base = base if isinstance(base, np.ndarray) else found, getattr(base, "base", None)
    return found


def address_of(array: Strided) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else cast(Any, array).pointer)


def span(array: Strided) -> tuple[int, int]:
    """The first byte that an array occupies, and the one after its last."""
    start = address_of(array)
    if 0 in array.shape:
        return start, start
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    return (
        start + sum(reach for reach in reaches if reach < 0),
        start + sum(reach for reach in reaches if reach > 0) + array.dtype.itemsize,
    )


def reach(array: Strided) -> tuple[int, int]:
    """Its `span`, counted from its first element."""
    first, end = span(array)
    return first - address_of(array), end - address_of(array)


def may_overlap(first: Strided, second: Strided) -> bool:
    (start, end), (other_start, other_end) = span(first), span(second)
    return start < other_end and other_start < end


def overlaps_itself(matrix: Strided) -> bool:
    """Whether two elements could share bytes, as those of a broadcast array do."""
    if 0 in matrix.shape:
        return False
    reach = matrix.dtype.itemsize
    for stride, size in sorted(zip(map(abs, matrix.strides), matrix.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def is_aligned(array: Strided) -> bool:
    """Whether every element starts on a multiple of its own size, as a GPU's loads require."""
    unit = array.dtype.alignment if array.dtype.names else array.dtype.itemsize  # field by field
    return all(n % unit == 0 for n in (address_of(array), *array.strides))


def row_pitch(matrix: Strided) -> int:
    """Bytes from one row to the next. A lone row's stride means nothing, so it gets a legal one."""
    rows, cols = matrix.shape[-2:]
    return matrix.strides[-2] if rows > 1 else round_up(cols * matrix.dtype.itemsize, CHUNK)


def straddle_of(pitch: int) -> int:
    """0 if lines this many bytes apart all start on a cache line, 1 if on a sector, or else 2."""
    return (pitch % LINE_BYTES != 0) + (pitch % SECTOR_BYTES != 0)


def tma_obstacle(matrix: Strided) -> str | None:
    """Why TMA cannot read this matrix, or stack of them, row by row; or None if it can."""
    cols, itemsize, pitch = matrix.shape[-1], matrix.dtype.itemsize, row_pitch(matrix)
    if 0 in matrix.shape:
        return "it is empty"
    if cols > 1 and matrix.strides[-1] != itemsize:
        return f"neither its rows nor its columns are contiguous (strides {matrix.strides})"
    if address_of(matrix) % CHUNK:
        return f"it starts {address_of(matrix) % CHUNK} bytes past a multiple of 16"
    if pitch % CHUNK:
        return f"its lines are {pitch} bytes apart, which is not a multiple of 16"
    if not cols * itemsize <= pitch < _MAX_PITCH:
        return f"its lines are {pitch} bytes apart, and must be from {cols * itemsize} to 2**40"
    if len(matrix.shape) == 3 and matrix.shape[0] > 1:
        apart = matrix.strides[0]
        if apart % CHUNK or not 0 < apart < _MAX_PITCH:
            return f"its layers are {apart} bytes apart, which is not a positive multiple of 16"
    return None


def widest_piece(matrix: Strided) -> int:
    """The most bytes that a thread can copy at a time along its rows: 16, 4, or one element."""
    if not tma_obstacle(matrix):
        return CHUNK
    size = matrix.dtype.itemsize
    places = address_of(matrix), *matrix.strides[:-1], matrix.shape[-1] * size
    in_words = matrix.strides[-1] == size and all(place % 4 == 0 for place in places)
    return max(size, 4 * in_words)


def tma_can_write(matrix: Strided) -> bool:
    """Its stores clip in units of 16 bytes, so a row must also end on one."""
    return padded(matrix.shape, matrix.dtype) == matrix.shape and not tma_obstacle(matrix)


def tma_order(matrix: Strided) -> str | None:
    """The order, "C" or "F", in which TMA can read this matrix; None if there is none."""
    if not tma_obstacle(matrix):
        return "C"
    return None if tma_obstacle(matrix.mT) else "F"


def nearest_order(matrix: Strided) -> str:
    """Whether a matrix is closer to row-major or to column-major."""
    if 1 in matrix.shape[-2:]:
        return "C" if matrix.shape[-2] == 1 else "F"
    return "F" if abs(matrix.strides[-2]) < abs(matrix.strides[-1]) else "C"


def padded(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """`shape`, widened until a row is a multiple of 16 bytes."""
    return *shape[:-1], round_up(shape[-1], CHUNK // dtype.itemsize)


def roomy(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """As `padded`, but long rows fill whole cache lines: TMA is slower where a box splits them."""
    if shape[-1] * dtype.itemsize < 8 * LINE_BYTES:
        return padded(shape, dtype)
    return *shape[:-1], round_up(shape[-1], LINE_BYTES // dtype.itemsize)


def dense_order(array: Strided) -> str | None:
    """The order, "C" or "F", in which an array fills its memory with no gaps; or None."""
    for order, view in ("C", array), ("F", array.T):
        dense = (
            view.dtype.itemsize * math.prod(view.shape[i + 1 :]) for i in range(len(view.shape))
        )
        if view.strides == tuple(dense):
            return order
    return None

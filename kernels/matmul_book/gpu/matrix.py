"""A view of GPU memory, with as much of NumPy's interface as the kernels' hosts need."""

import math
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from matmul_book.layouts.dtypes import DType

_NO_VALUES = "the values of a view are on the GPU, and the host cannot test them"
_PLACE = attrgetter("pointer", "shape", "strides", "dtype")


@dataclass(frozen=True, eq=False)
class Owner:
    """Keeps memory alive, and tells the views of one argument from another's in the same memory."""

    memory: Any
    address: int | None = None  # where a library's array began when it was viewed


@dataclass(frozen=True)
class DeviceArray:
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    owner: Any = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        raise TypeError(_NO_VALUES)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            raise TypeError(_NO_VALUES)
        return isinstance(other, DeviceArray) and _PLACE(self) == _PLACE(other)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "DeviceArray":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def mT(self) -> "DeviceArray":
        """Each matrix of a stack, transposed."""
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return self.restrided(shape, strides, 0)

    def restrided(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        dtype: DType | None = None,
    ) -> "DeviceArray":
        dtype = self.dtype if dtype is None else dtype
        return DeviceArray(self.pointer + offset, shape, strides, dtype, self.owner)

    def __getitem__(self, index: Any) -> "DeviceArray":
        """NumPy's basic indexing, by integers, slices and `...`."""
        index = index if isinstance(index, tuple) else (index,)
        split = index.index(...) if ... in index else len(index)
        before, after = index[:split], index[split + 1 :]
        whole = (slice(None),) * (len(self.shape) - len(before) - len(after))
        shape, strides, offset = [], [], 0
        for piece, size, stride in zip(
            before + whole + after, self.shape, self.strides, strict=True
        ):
            kept = range(size)[piece]
            if isinstance(kept, range):
                shape.append(len(kept))
                strides.append(kept.step * stride)
            offset += stride * (kept.start if isinstance(kept, range) else kept)
        return self.restrided(tuple(shape), tuple(strides), offset)

"""A view of GPU memory, with as much of NumPy's interface as the kernels' hosts need."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from matmul_book.layouts.dtypes import DType


@dataclass(frozen=True)
class DeviceArray:
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    owner: Any = field(default=None, repr=False, compare=False)  # keeps the memory alive

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "DeviceArray":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __getitem__(self, index: tuple[slice, ...]) -> "DeviceArray":
        """A rectangular piece: one slice for each dimension."""
        kept = [range(size)[piece] for size, piece in zip(self.shape, index, strict=True)]
        pairs = list(zip(kept, self.strides, strict=True))
        return replace(
            self,
            pointer=self.pointer + sum(piece.start * stride for piece, stride in pairs),
            shape=tuple(map(len, kept)),
            strides=tuple(piece.step * stride for piece, stride in pairs),
        )

"""Host memory, as the place where a simulated call allocates, copies and launches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import nearest_order, padded
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.run import run_blocks


@dataclass
class Workspace:
    bridge: Any = None  # a GPU's workspace, when the caller's arrays are on one

    def holds(self, matrix: Any) -> bool:
        return isinstance(matrix, np.ndarray)

    def empty(self, shape: tuple[int, int], dtype: DType) -> Any:
        return np.empty(shape, dtype)

    def run_on(self, make: Callable[..., Launch], *arrays: Any) -> None:
        run_blocks(make(*arrays))

    def zero(self, target: Any) -> None:
        if self.holds(target):
            target[...] = 0
        else:
            self.bridge.zero(target)

    def copy(self, target: Any, source: Any) -> None:
        if self.holds(target) and self.holds(source):
            target[...] = source
        else:
            self.bridge.copy(target, source)

    def repack(self, matrix: Any) -> Any:
        """A copy on the host whose lines are a multiple of 16 bytes apart."""
        if nearest_order(matrix) == "F":
            return self.repack(matrix.T).T
        copy = self.empty(padded(matrix.shape, matrix.dtype), matrix.dtype)[:, : matrix.shape[1]]
        self.copy(copy, matrix)
        return copy

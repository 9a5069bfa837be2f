"""Host memory, as the place where a simulated call allocates, copies and launches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, HOPPER, Architecture
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.run import run_blocks


@dataclass
class Workspace:
    bridge: Any = None  # a GPU's workspace, when the caller's arrays are on one
    arch: Architecture = HOPPER
    multiprocessors: int = H100_MULTIPROCESSORS
    poison: int | None = None  # a byte to fill each new array with

    def holds(self, matrix: Any) -> bool:
        return isinstance(matrix, np.ndarray)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        array = np.empty(shape, dtype)
        if self.poison:
            self.set_bytes(array, self.poison)
        return array

    def set_bytes(self, target: Any, byte: int) -> None:
        target[...] = np.full(target.itemsize, byte, np.uint8).view(target.dtype)[0]

    def run(self, launch: Launch) -> None:
        run_blocks(launch, self.arch)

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

    def fill(self, whole: Any, source: Any) -> None:
        self.copy(whole[..., : source.shape[-1]], source)

"""Fragments of the instructions that one warp issues: `mma.sync` and WMMA, and Apple's twin.

NVIDIA documents those of `mma.sync`. It keeps WMMA's private, and these are the ones that an H100
uses. In all of them, lane // 4 picks a row of A and of C and a column of B.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matmul_book.layouts.dtypes import FLOAT16, FLOAT32, DType
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import SM_80, WARP, WARPGROUP, Architecture


@dataclass(frozen=True)
class FragmentLayout:
    """A matrix spread over threads: `position(thread, i)` is where a thread's element i belongs."""

    name: str
    shape: tuple[int, int]
    position: Callable[[Any, Any], tuple[Any, Any]]
    threads: int = WARP

    @property
    def count(self) -> int:
        """Elements a thread."""
        return self.shape[0] * self.shape[1] // self.threads

    def _everyone(self) -> tuple[Any, Any]:
        return self.position(*np.indices((self.threads, self.count)))

    def scatter(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """A row for each thread, holding its elements."""
        return np.ascontiguousarray(matrix[self._everyone()])

    def gather(self, held: NDArray[Any]) -> NDArray[Any]:
        """The matrix that the threads hold between them."""
        matrix = np.empty(self.shape, held.dtype)
        matrix[self._everyone()] = held[:, : self.count]
        return matrix


def b_position(lane: Any, i: Any) -> tuple[Any, Any]:
    """B in 16 bits. A lane's pairs run down a column, as A's run along a row."""
    return 2 * (lane % 4) + i % 2 + 8 * (i // 2 % 2), lane // 4 + 8 * (i // 4)


def _wide_a_position(lane: Any, i: Any) -> tuple[Any, Any]:
    return lane // 4 + 8 * (i % 2), lane % 4 + 4 * (i // 2)


def _wide_b_position(lane: Any, i: Any) -> tuple[Any, Any]:
    return lane % 4 + 4 * (i % 2), lane // 4 + 8 * (i // 2)


def _apple_position(lane: Any, i: Any) -> tuple[Any, Any]:
    return 4 * (lane // 16) + lane // 2 % 4, 4 * (lane // 8 % 2) + 2 * (lane % 2) + i


MMA_A = FragmentLayout("A of mma.m16n8k16", (16, 16), accumulator_position)
MMA_B = FragmentLayout("B of mma.m16n8k16", (16, 8), b_position)
MMA_C = FragmentLayout("C of mma.m16n8k16", (16, 8), accumulator_position)
NVIDIA_8X8 = FragmentLayout("NVIDIA's 8×8 matrix", (8, 8), accumulator_position)
APPLE_8X8 = FragmentLayout("Apple's 8×8 simdgroup matrix", (8, 8), _apple_position)


def wgmma_accumulator(n: int) -> FragmentLayout:
    return FragmentLayout(f"C of wgmma.m64n{n}", (64, n), accumulator_position, WARPGROUP)


@dataclass(frozen=True)
class WmmaKind:
    """WMMA for one type of input."""

    m: int
    n: int
    k: int
    inputs: str
    sums: str
    needs: Architecture

    @property
    def shape(self) -> str:
        return f"m{self.m}n{self.n}k{self.k}"

    def layout(self, role: str) -> FragmentLayout:
        """`role` is "a", "b" or "c"."""
        narrow = self.inputs == "f16"
        shape, position = {
            "a": ((self.m, self.k), accumulator_position if narrow else _wide_a_position),
            "b": ((self.k, self.n), b_position if narrow else _wide_b_position),
            "c": ((self.m, self.n), accumulator_position),
        }[role]
        return FragmentLayout(f"{role.upper()} of WMMA {self.inputs}", shape, position)

    def type_of(self, role: str) -> str:
        return self.sums if role == "c" else self.inputs

    def dtype(self, role: str) -> DType:
        return np.dtype(f"float{self.type_of(role)[-2:]}")

    def registers(self, role: str) -> int:
        """PTX gives float16 inputs 8 registers, of which 4 hold all 8 elements."""
        return self.layout(role).count


WMMA_KINDS = {
    FLOAT16: WmmaKind(16, 16, 16, "f16", "f32", Architecture(70)),
    FLOAT32: WmmaKind(16, 16, 8, "tf32", "f32", SM_80),
    np.dtype(np.float64): WmmaKind(8, 8, 4, "f64", "f64", SM_80),
}

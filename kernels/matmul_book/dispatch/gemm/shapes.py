"""NumPy's rules for the shapes of `a @ b`, and the limits that the kernels add."""

import math
from dataclasses import dataclass

import numpy as np

from matmul_book.dispatch.operands import Operand
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.batches import broadcast, with_side
from matmul_book.layouts.strides import Strided, restrided

MAX_SIDE = 2**31 - 2**16  # a coordinate has 32 bits, and tiles hang over the edge
MAX_TILES = 2**28  # of 64×64, in all the results of a batch


@dataclass(frozen=True)
class Shapes:
    """A product's sizes. A 1-D `a` counts as one row, and a 1-D `b` as one column."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a_is_vector: bool
    b_is_vector: bool

    @classmethod
    def of(cls, a: Operand, b: Operand) -> "Shapes":
        first, second = a.view.shape, b.view.shape
        for operand in a, b:
            if not operand.view.shape:
                raise ValueError(f"{operand.name} is a single number, and must have a dimension")
        (m, k), (rows_of_b, n) = (1, *first)[-2:], second[-2:] if second[1:] else (*second, 1)
        sizes = f"a is {_words(first)} and b is {_words(second)}"
        if k != rows_of_b:
            raise ValueError(f"{sizes}: a's columns must match b's rows")
        try:
            batch = np.broadcast_shapes(first[:-2], second[:-2])
        except ValueError:
            raise ValueError(f"{sizes}: their batches do not broadcast") from None
        if max(m, n, k) > MAX_SIDE:
            raise ValueError(f"M, N and K can be at most {MAX_SIDE:,}, not {m}, {n} and {k}")
        if (tiles := math.prod(batch) * ceil_div(m, 64) * ceil_div(n, 64)) > MAX_TILES:
            raise ValueError(
                f"{sizes}: the result takes {tiles:,} tiles of 64×64, and at most {MAX_TILES:,} "
                "fit one call"
            )
        return cls(batch, m, n, k, len(first) == 1, len(second) == 1)

    @property
    def result(self) -> tuple[int, ...]:
        return *self.batch, *[self.m][self.a_is_vector :], *[self.n][self.b_is_vector :]

    def operands(self, a: Operand, b: Operand) -> tuple[Strided, Strided]:
        """Views of shape batch + (M, K) and batch + (K, N)."""
        left = with_side(a.view, -2) if self.a_is_vector else a.view
        right = with_side(b.view, -1) if self.b_is_vector else b.view
        return (
            broadcast(left, (*self.batch, self.m, self.k)),
            broadcast(right, (*self.batch, self.k, self.n)),
        )

    def like_result(self, operand: Operand) -> Strided:
        """A view of shape batch + (M, N), of something that broadcasts to the result."""
        shape = operand.view.shape
        if not _broadcasts(shape, self.result):
            hint = f"; one value for each row has shape ({self.m}, 1)" if shape == (self.m,) else ""
            raise ValueError(
                f"{operand.name} has shape {shape}, which does not broadcast to the result's "
                f"{self.result}{hint}"
            )
        view = broadcast(operand.view, self.result)
        view = with_side(view, -1) if self.b_is_vector else view
        view = with_side(view, -2) if self.a_is_vector else view
        return _repeated(view) if operand.name == "bias" else view

    def like_scale(self, operand: Operand) -> Strided:
        """A view of shape batch + (M, N), of `scale_a` or of `scale_b`."""
        by_rows, shape = operand.name == "scale_a", operand.view.shape
        each, sides = ("row of a", (self.m, 1)) if by_rows else ("column of b", (1, self.n))
        if not _broadcasts(shape, (*self.batch, *sides)):
            raise ValueError(
                f"{operand.name} has shape {shape}, but one scale has shape (), and one for each "
                f"{each} has shape {sides}"
                + (f" or {(*self.batch, *sides)}" if self.batch else "")
                + ". A scale cannot vary along K, since it is applied after the sum"
            )
        view = broadcast(operand.view, (*self.batch, self.m, self.n))
        return view if by_rows else _repeated(view)


def _repeated(view: Strided) -> Strided:
    """A lone row counts as broadcast, so that an M of 1 needs no kernel of its own."""
    *batch, pitch, stride = view.strides
    return restrided(view, view.shape, (*batch, pitch * (view.shape[-2] > 1), stride))


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    sides = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, want) for size, want in sides)


def _words(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))

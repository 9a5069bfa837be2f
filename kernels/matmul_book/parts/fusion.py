"""The fused epilogue: what becomes of a sum between the accumulator and memory."""

from collections.abc import Sequence
from typing import Any

from matmul_book.layouts.dtypes import INT32, DType
from matmul_book.parts.batches import Batched, Patch
from matmul_book.ptx.arithmetic import to_float32
from matmul_book.ptx.part import Part
from matmul_book.ptx.user_function import UserFunction


class Scales(Part):
    """Turns sums of type `sums` into floats, times their row's scale and their column's.

    `a` and `b` are stacks of the result's shape, or None. `a` is broadcast along each row, and `b`
    down each column. Make it on the host.
    """

    def __init__(self, sums: DType, a: Batched | None, b: Batched | None) -> None:
        self.sums, self.a, self.b = sums, a, b

    def of_rows(self, product: int, rows: Sequence[int]) -> tuple[Any, ...] | None:
        return None if self.a is None else tuple(x for (x,) in self.a.read(product, rows, [0]))

    def of_cols(self, product: int, cols: Sequence[int]) -> tuple[Any, ...] | None:
        return None if self.b is None else tuple(self.b.read(product, [0], cols)[0])

    def apply(self, sums: Patch, of_rows: Any, of_cols: Any) -> Patch:
        if self.sums == INT32:
            sums = [[to_float32(x) for x in row] for row in sums]
        if of_rows is not None:
            sums = [[scale * x for x in row] for scale, row in zip(of_rows, sums, strict=True)]
        if of_cols is not None:
            sums = [[scale * x for scale, x in zip(of_cols, row, strict=True)] for row in sums]
        return tuple(map(tuple, sums))


class Fusion(Part):
    """`activation(alpha * sums + beta * c + bias)` in the type `dtype`, after any `scales`.

    A term that is None costs nothing. `c` and `bias` are stacks of the result's shape, with
    strides of 0 where they are broadcast. Make it on the host.
    """

    def __init__(
        self,
        dtype: DType,
        alpha: Any = None,
        beta: Any = None,
        c: Batched | None = None,
        bias: Batched | None = None,
        activation: UserFunction | None = None,
        scales: Scales | None = None,
    ) -> None:
        self.dtype, self.alpha, self.beta = dtype, alpha, beta
        self.c, self.bias, self.activation, self.scales = c, bias, activation, scales

    def apply(
        self,
        product: int,
        rows: Sequence[int],
        cols: Sequence[int],
        sums: Patch,
        c: Patch | None = None,
        bias: Patch | None = None,
    ) -> Patch:
        """Finish a patch in which `sums[i][j]` is at `(rows[i], cols[j])` of a batch's product.

        The patch may hang over the result's edges; what comes back there is of no use. Give the
        patch's `c` or `bias` if it has been read already.
        """
        if (scales := self.scales) is not None:
            sums = scales.apply(sums, scales.of_rows(product, rows), scales.of_cols(product, cols))
        if self.alpha is not None:
            sums = [[self.alpha * x for x in row] for row in sums]
        for scale, stack, read in (self.beta, self.c, c), (None, self.bias, bias):
            if stack is not None:
                terms = read or stack.read(product, rows, cols)
                sums = [
                    [x + (y if scale is None else scale * y) for x, y in zip(*pair, strict=True)]
                    for pair in zip(sums, terms, strict=True)
                ]
        if self.activation is not None:
            sums = [[self.activation(x, self.dtype) for x in row] for row in sums]
        return tuple(map(tuple, sums))

"""The one description of a call, from its validation to its launches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from matmul_book.layouts.arithmetic import MAX_INDEX
from matmul_book.layouts.batches import merged, stacked
from matmul_book.layouts.dtypes import BYTES, FLOAT32, FLOAT64, INT32, DType, accumulator_dtype
from matmul_book.layouts.strides import Strided, nearest_order, tma_order
from matmul_book.parts.batches import Batched
from matmul_book.parts.fusion import Fusion, Scales
from matmul_book.ptx.user_function import UserFunction

# How many terms one running sum may take before rounding shows. The tensor cores round once for
# many terms, and a result of 16 bits hides more.
_PLAIN_TERMS, _TENSOR_TERMS, TERMS_FOR_16_BITS = 2**12, 2**14, 2**17
_LONGEST_STEP = 256  # terms, of which a split has a whole number


@dataclass(frozen=True, eq=False)
class Problem:
    """`out = activation(alpha * a @ b + beta * c + bias)`, for each product of a batch.

    First `a @ b` is multiplied by `scale_a`, which is the same all along a row, and by `scale_b`,
    which is the same all down a column.

    The arrays are views with one batch shape, and strides of 0 where they are broadcast. A term
    that would change nothing is None.

    A kernel gets it after `dispatch.repacking`. Then lines and layers start on multiples of 16
    bytes, and those of the operands run as `orders` says. `out` is row-major, and
    may be wider than B, so that its rows are a whole number of 16 bytes. Only the portable
    kernel can do without all that.
    """

    a: Strided
    b: Strided
    out: Strided
    c: Strided | None = None
    bias: Strided | None = None
    alpha: np.generic | None = None
    beta: np.generic | None = None
    activation: UserFunction | None = None
    precision: str | None = None  # for float32: "tf32" or "bf16x6"
    scale_a: Strided | None = None
    scale_b: Strided | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """(M, N, K)."""
        return self.a.shape[-2], self.b.shape[-1], self.a.shape[-1]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def orders(self) -> str:
        """A's and B's, as TMA is to read them: "C" for row-major, "F" for column-major.

        Lines of 8-bit numbers must run along K. So must those of tf32, in one operand at least.
        """
        if not self.tf32:
            return self.stored_orders if self.takes_any_order else "CF"
        a_across, b_across = (tma_order(stacked(x)[0]) == "F" for x in (self.a, self.b.mT))
        return "CC" if b_across else "FF" if a_across else "CF"

    @property
    def stored_orders(self) -> str:
        return "".join(tma_order(stacked(x)[0]) or nearest_order(x) for x in (self.a, self.b))

    @property
    def tf32(self) -> bool:
        return self.precision == "tf32"

    @property
    def is_full_width(self) -> bool:
        """Whether it is in float64, or in float32 with every bit kept. wgmma has neither."""
        return self.a.dtype in (FLOAT32, FLOAT64) and not self.tf32

    @property
    def takes_any_order(self) -> bool:
        """wgmma and `ldmatrix` transpose only 16-bit numbers. The widest types use neither."""
        return self.a.dtype.itemsize == 2 or self.is_full_width

    @property
    def longest_sum(self) -> int:
        """The most terms that one accumulator should add up. A longer K is split."""
        if self.out.dtype in (FLOAT64, INT32):
            return MAX_INDEX
        if self.a.dtype in BYTES:  # the result is a float, so no int32 may overflow on the way
            a, b = (max(-np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) for x in (self.a, self.b))
            return MAX_INDEX // (a * b) // _LONGEST_STEP * _LONGEST_STEP
        if self.is_full_width and not self.precision:
            return _PLAIN_TERMS
        return _TENSOR_TERMS if self.out.dtype == FLOAT32 else TERMS_FOR_16_BITS

    @property
    def sums_dtype(self) -> DType:
        """That of the sums over all of K. Where int32 could overflow, the splits add as floats."""
        return FLOAT32 if self.shape[2] > self.longest_sum else accumulator_dtype(self.a.dtype)

    @property
    def arrays(self) -> dict[str, Strided]:
        found = {"a": self.a, "b": self.b, "out": self.out, "c": self.c, "bias": self.bias}
        found |= {"scale_a": self.scale_a, "scale_b": self.scale_b}
        return {name: array for name, array in found.items() if array is not None}

    @property
    def epilogue_dtype(self) -> DType:
        """That of the sums, unless they are integers and the result is not."""
        return accumulator_dtype(self.out.dtype)

    def scales(self) -> Scales | None:
        """As a kernel takes them; None if the sums go on as they are."""
        sums, arrays = self.sums_dtype, (self.scale_a, self.scale_b)
        if sums == self.epilogue_dtype and all(x is None for x in arrays):
            return None
        return Scales(sums, *(None if x is None else Batched.of(x) for x in arrays))

    def fusion(self, with_scales: bool = True) -> Fusion:
        """The epilogue, as a kernel takes it."""
        c, bias = (None if x is None else Batched.of(x) for x in (self.c, self.bias))
        scales = self.scales() if with_scales else None
        return Fusion(self.epilogue_dtype, self.alpha, self.beta, c, bias, self.activation, scales)

    def with_arrays(self, change: Callable[[str, Strided], Strided]) -> "Problem":
        changed: dict[str, Any] = {name: change(name, x) for name, x in self.arrays.items()}
        return replace(self, **changed)

    def merged(self) -> "Problem":
        """The same work, in the fewest batch dimensions: one or more."""
        views = dict(zip(self.arrays, merged(list(self.arrays.values())), strict=True))
        return self.with_arrays(lambda name, _: views[name])

    def transposed(self) -> "Problem":
        """The same work, as `out.T = b.T @ a.T`."""
        swapped = replace(self, a=self.b, b=self.a, scale_a=self.scale_b, scale_b=self.scale_a)
        return swapped.with_arrays(lambda _, array: array.mT)


def line_lengths(shape: tuple[Any, Any, Any], orders: str) -> tuple[Any, Any]:
    """The elements in a line of A, and in one of B."""
    m, n, k = shape
    return k if orders[0] == "C" else m, n if orders[1] == "C" else k

"""`check`: is this the product of those two matrices?"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import PTX_NAMES, DType
from matmul_book.operands import Matrix, product_shape, take

_SUM_EPSILON = 2.0**-23  # one unit in float32's last place: tensor cores truncate their sums
_SUM_TINY = 2.0**-149
_MOST_CHUNKS = 64
_SHORTEST_CHUNK = 16


@dataclass(frozen=True, repr=False)
class Checked:
    """What `check` returns. `worst` is the largest error, as a share of its tolerance."""

    shape: tuple[int, int]
    worst: float

    def __repr__(self) -> str:
        return f"All {self.shape[0]}×{self.shape[1]} elements match the float64 product."


def check(result: Any, a: Any, b: Any) -> Checked:
    """Raise AssertionError, saying where, unless `result` is `a @ b`.

    The reference is computed in float64. Each element has its own tolerance: half a step of the
    result's type, for the final rounding, plus the most that summing K products in float32 can
    lose, given how large this element's running sum gets.
    """
    return Reference(a, b).check(result)


class Reference:
    """The float64 product and its error bounds, for checking several results."""

    def __init__(self, a: Any, b: Any) -> None:
        first, second = take("a", a), take("b", b)
        m, n, k = product_shape(first, second)
        self.shape = m, n
        # PyTorch tensors are checked where they are: large products are slow on a CPU.
        self._like = a if first.kind == second.kind == "PyTorch" else None
        left, right = self._widen(first), self._widen(second)
        self.exact = left[:, :0] @ right[:0]
        largest_sums = self.exact * 0
        chunk = max(_SHORTEST_CHUNK, ceil_div(k, _MOST_CHUNKS))
        with np.errstate(all="ignore"):
            for start in range(0, k, chunk):
                x, y = left[:, start : start + chunk], right[start : start + chunk]
                # Each addition errs by at most epsilon times the sum so far, which is at most:
                largest_sums += len(y) * (abs(self.exact) + abs(x) @ abs(y))
                self.exact += x @ y
        self._slack = _SUM_EPSILON * largest_sums + k * _SUM_TINY

    def check(self, result: Any) -> Checked:
        matrix = take("result", result)
        dtype = matrix.view.dtype
        if dtype not in PTX_NAMES and dtype != np.float64:
            raise TypeError(f"result must be an array of floats, not {dtype}")
        if matrix.view.shape != self.shape:
            raise AssertionError(
                f"result has shape {matrix.view.shape}, but a @ b has {self.shape}"
            )
        if 0 in self.shape:
            return Checked(self.shape, 0.0)
        got, exact = self._widen(matrix), self.exact
        limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        half_step, smallest = float(limits.eps) / 2, float(limits.smallest_subnormal)
        with np.errstate(all="ignore"):
            tolerance = half_step * (abs(exact) + self._slack) + self._slack + smallest / 2
            share = abs(got - exact) / tolerance
            may_overflow = abs(exact) + self._slack >= float(limits.max) * (1 + half_step / 2)
            overflowed = may_overflow & (got * exact == np.inf) & (abs(got) == np.inf)
            share[(got == exact) | overflowed | ((got != got) & (exact != exact))] = 0
            share[share != share] = np.inf
        if not (got != 0).any() and (abs(exact) > smallest).any():
            raise AssertionError("result is all zeros, and a @ b is not. Did the kernel write it?")
        worst = float(share.max())
        if worst > 1:
            raise AssertionError(self._describe(got, share, tolerance, dtype))
        return Checked(self.shape, worst)

    def _describe(self, got: Any, share: Any, tolerance: Any, dtype: DType) -> str:
        wrong = share > 1
        rows, cols = (np.flatnonzero(wrong.any(axis).tolist()) for axis in (1, 0))
        at = divmod(int(share.argmax()), self.shape[1])
        nans = int((wrong & (got != got)).sum())
        return (
            f"{int(wrong.sum()):,} of {self.shape[0] * self.shape[1]:,} elements are wrong"
            f"{f' ({nans:,} NaN)' * bool(nans)}, within rows {rows[0]}-{rows[-1]} and columns "
            f"{cols[0]}-{cols[-1]}. The worst is result[{at[0]}, {at[1]}] = {float(got[at]):.6g}, "
            f"where a @ b is {float(self.exact[at]):.6g} and {dtype} allows "
            f"±{float(tolerance[at]):.2g}."
        )

    def _widen(self, matrix: Matrix) -> Any:
        if self._like is not None and matrix.kind == "PyTorch":
            return matrix.given.detach().double().to(self._like.device)
        host = np.empty(matrix.view.shape, np.float64)
        if matrix.library:
            from matmul_book.gpu.workspace import download

            stream = matrix.library.stream(matrix.given)
            download(host, matrix.view, find_gpu(matrix.device), stream)  # type: ignore[arg-type]
        else:
            np.copyto(host, matrix.given, casting="same_kind")
        return host if self._like is None else self._like.double().new_tensor(host)

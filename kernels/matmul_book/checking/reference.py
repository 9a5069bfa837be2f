"""The float64 product, and how far from it a right result can be."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from matmul_book.checking.lost_steps import Array, Suspect, likeliest_step
from matmul_book.dispatch.gemm.request import checked_precision
from matmul_book.dispatch.gemm.shapes import Shapes
from matmul_book.dispatch.operands import Operand, take
from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import (
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    DType,
    accumulator_dtype,
)

# The most that one addition loses, as a share of the sum and outright. Tensor cores truncate, so
# it is a whole unit in the last place; in float64 the reference rounds as well.
_SUM_ERRORS = {FLOAT32: (2.0**-23, 2.0**-149), FLOAT64: (2.0**-51, 2.0**-1073), INT32: (0.0, 0.0)}
# As a share of a product. tf32 may truncate each of its two factors to 10 bits of fraction.
_DROPPED_BY_TF32, _DROPPED_BY_FP8 = 2.0**-9, 2.0**-8
_LEAST_NORMAL = 2.0**-126  # a smaller float32 loses as much to tf32 as this one does
# Whole numbers are summed exactly, in any order, while their sizes add up to less than this.
_EXACT_SUMS, _EXACT_FP8_SUMS = 2**23, 2**12
_LARGEST_WHOLE_TF32 = 2**11
_MOST_CHUNKS = 64
_SHORTEST_CHUNK = 16
_DEEP_K = 1024  # below this, a lost step is far outside an element's tolerance
_SAMPLED = 128  # rows, and columns, in which to look for a lost step


@dataclass(frozen=True, repr=False)
class Checked:
    """What `check` returns. `worst` is the largest error, as a share of its tolerance."""

    shape: tuple[int, ...]
    worst: float

    def __repr__(self) -> str:
        return f"All {'×'.join(map(str, self.shape or (1,)))} elements match the float64 product."


def check(result: Any, a: Any, b: Any, *, precision: str | None = None) -> Checked:
    """Raise AssertionError, saying where, unless `result` is `a @ b`.

    The reference is computed in float64. Each element has its own tolerance: half a step of the
    result's type, for the final rounding, plus the most that summing K products can lose, given
    how large this element's running sum gets. fp8, and float32 with `precision="tf32"`, are also
    allowed what the tensor cores drop from each product. Sums of integers must be exact, as must
    those of whole numbers that are too small to need rounding.

    That worst case grows with K, until a whole step fits inside it. So from K = 1024 on, the
    errors are also judged together, on up to 128 rows and columns: once at random, and once where
    they are largest. They fail if they have the size and the pattern of a run of 8 to 512 values
    of K, left out or added twice.
    """
    return Reference(a, b, precision).check(result)


def _limits(dtype: DType) -> tuple[float, float, float]:
    """Half a step, as a share of a number; the smallest step; and the largest number."""
    if dtype == INT32:
        return 0.0, 1.0, math.inf
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(limits.eps) / 2, float(limits.smallest_subnormal), float(limits.max)


def _on_host(x: Any) -> Array:
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def _matrix(x: Any, batch_index: tuple[int, ...]) -> Any:
    """The matrix that broadcasting gives to this product of a batch."""
    index = batch_index[len(batch_index) + 2 - x.ndim :]
    return x[tuple(i % size for i, size in zip(index, x.shape, strict=False))]


def _largest(sums: Any) -> list[int]:
    """The rows, or columns, whose squared errors add up to nearly the most."""
    sums = _on_host(sums)
    order = np.argsort(-sums)[:_SAMPLED]
    return list(map(int, order[sums[order] >= sums.max() / 8]))


def _are_whole(x: Any, largest: float) -> bool:
    return bool(((x % 1 == 0) & (abs(x) <= largest)).all())


class Reference:
    """The float64 product and its error bounds, for checking several results."""

    def __init__(self, a: Any, b: Any, precision: str | None = None) -> None:
        first, second = take("a", a), take("b", b)
        shapes, dtype = Shapes.of(first, second), first.view.dtype
        self.shape, k = shapes.result, shapes.k
        # PyTorch tensors are checked where they are: large products are slow on a CPU.
        self._like = a if first.kind == second.kind == "PyTorch" else None
        left, right = self._widen(first), self._widen(second)
        left = left[None] if shapes.a_is_vector else left
        right = right[:, None] if shapes.b_is_vector else right
        tf32 = checked_precision(precision, dtype) == "tf32"
        in_float32 = accumulator_dtype(dtype) == FLOAT32
        dropped = _DROPPED_BY_TF32 if tf32 else _DROPPED_BY_FP8 if dtype in FLOAT8S else 0
        epsilon, tiny = _SUM_ERRORS[accumulator_dtype(dtype)]
        self.exact = left[..., :0] @ right[..., :0, :]
        self._slack = self.exact + k * tiny
        chunk = max(_SHORTEST_CHUNK, ceil_div(k, _MOST_CHUNKS))
        with np.errstate(all="ignore"):
            for start in range(0, k, chunk):
                x, y = left[..., start : start + chunk], right[..., start : start + chunk, :]
                # Each addition errs by at most epsilon times the sum so far, which is at most:
                if tf32:
                    sizes = abs(x).clip(_LEAST_NORMAL) @ abs(y).clip(_LEAST_NORMAL)
                else:
                    sizes = abs(x) @ abs(y)
                self._slack += epsilon * x.shape[-1] * (abs(self.exact) + sizes)
                if dropped:
                    self._slack += dropped * sizes
                self.exact += x @ y
            largest = _LARGEST_WHOLE_TF32 if tf32 else math.inf
            if in_float32 and _are_whole(left, largest) and _are_whole(right, largest):
                limit = _EXACT_FP8_SUMS if dtype in FLOAT8S else _EXACT_SUMS
                self._slack[abs(left) @ abs(right) < limit] = k * tiny
        # Sums in int32 or float64 have no room in their tolerance for a step.
        self._factors = (left, right) if k >= _DEEP_K and in_float32 else None

    def check(self, result: Any) -> Checked:
        operand = take("result", result)
        dtype = operand.view.dtype
        if dtype not in (*HALVES, FLOAT32, FLOAT64, INT32):
            raise TypeError(f"result must be an array of floats or of int32, not {dtype}")
        if operand.view.shape != self.shape:
            raise AssertionError(
                f"result has shape {operand.view.shape}, but a @ b has {self.shape}"
            )
        if 0 in self.shape:
            return Checked(self.shape, 0.0)
        got, exact = self._widen(operand).reshape(self.exact.shape), self.exact
        half_step, smallest, largest = _limits(dtype)
        with np.errstate(all="ignore"):
            tolerance = half_step * (abs(exact) + self._slack) + self._slack + smallest / 2
            share = abs(got - exact) / tolerance
            may_overflow = abs(exact) + self._slack >= largest * (1 + half_step / 2)
            overflowed = may_overflow & (got * exact == np.inf) & (abs(got) == np.inf)
            share[(got == exact) | overflowed | ((got != got) & (exact != exact))] = 0
            share[share != share] = np.inf
        worst = float(share.max())
        if worst > 1 and ((zeros := (got == 0).all()) or (got != got).all()):
            blank = f"result is all {'zeros' if zeros else 'NaN'}, and a @ b is not"
            raise AssertionError(f"{blank}. Did the kernel write it?")
        if worst > 1:
            raise AssertionError(self._describe(got, share, tolerance, dtype))
        if (step := self.suspect(got, dtype)) and step.evidence > 1:
            raise AssertionError(
                f"Each element is close to a @ b, but together their errors are {step.share:.2g} "
                f"times what k = {step.start} to {step.stop - 1} add to it. Was a step of K "
                f"{'left out' if step.share < 0 else 'added twice'} there?"
            )
        return Checked(self.shape, worst)

    def suspect(self, got: Any, dtype: DType) -> Suspect | None:
        """The step that is likeliest to be wrong in `got`, a result of `dtype` made float64."""
        if self._factors is None:
            return None
        half_step, smallest, _ = _limits(dtype)
        with np.errstate(all="ignore"):
            # What the final rounding can explain is no evidence.
            error, rounding = got - self.exact, half_step * abs(got) + smallest / 2
            error -= error.clip(-rounding, rounding)
            shares = error / self._slack
            shares[~(abs(shares) <= 1)] = 0  # infinities and NaNs
        # Truncation takes a like share from every sum, and a fault in one block stands out from it.
        squares = (shares - shares.mean()) ** 2
        *batch, _, _ = map(int, np.unravel_index(int(squares.argmax()), squares.shape))
        a, b, error, slack, squares = (
            _matrix(x, tuple(batch)) for x in (*self._factors, error, self._slack, squares)
        )
        rng, worst_rows = np.random.default_rng(0), _largest(squares.sum(1))
        anywhere = [rng.permutation(size)[:_SAMPLED].tolist() for size in squares.shape]
        suspects = []
        for rows, cols in anywhere, (worst_rows, _largest(squares[worst_rows].sum(0))):
            sample = a[rows], b[:, cols], error[rows][:, cols], slack[rows][:, cols]
            suspects.append(likeliest_step(*map(_on_host, sample)))
        return max(filter(None, suspects), key=lambda step: step.evidence, default=None)

    def _describe(self, got: Any, share: Any, tolerance: Any, dtype: DType) -> str:
        wrong = share > 1
        in_any = wrong.reshape(-1, *wrong.shape[-2:]).any(0)  # product of the batch
        rows, cols = (np.flatnonzero(in_any.any(axis).tolist()) for axis in (1, 0))
        at, shown = (np.unravel_index(int(share.argmax()), x) for x in (share.shape, self.shape))
        nans = int((wrong & (got != got)).sum())
        return (
            f"{int(wrong.sum()):,} of {math.prod(self.shape):,} elements are wrong"
            f"{f' ({nans:,} NaN)' if nans else ''}, within rows {rows[0]}-{rows[-1]} and columns "
            f"{cols[0]}-{cols[-1]}. The worst is result[{', '.join(map(str, shown))}] = "
            f"{float(got[at]):.6g}, "
            f"where a @ b is {float(self.exact[at]):.6g} and {dtype} allows "
            f"±{float(tolerance[at]):.2g}."
        )

    def _widen(self, matrix: Operand) -> Any:
        if self._like is not None and matrix.kind == "PyTorch":
            return matrix.given.detach().double().to(self._like.device)
        host = np.empty(matrix.view.shape, np.float64)
        if matrix.library:
            from matmul_book.gpu.workspace import download

            stream = matrix.library.stream(matrix.given)
            download(host, matrix.view, find_gpu(matrix.device), stream)
        else:
            np.copyto(host, matrix.given, casting="same_kind")
        return host if self._like is None else self._like.double().new_tensor(host)

"""Array intake: what kind of arrays the caller gave, and whether they make a product."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from matmul_book.gpu.libraries import LIBRARIES, Library
from matmul_book.layouts.dtypes import PTX_NAMES
from matmul_book.layouts.strides import Strided, is_aligned, overlaps_itself

MAX_SIDE = 2**31 - 256  # a tile's far corner is a 32-bit coordinate


@dataclass(frozen=True)
class Matrix:
    """A caller's array, and a view of the same memory."""

    given: Any
    view: Strided
    library: Library | None  # None for NumPy

    @property
    def kind(self) -> str:
        return self.library.name if self.library else "NumPy"

    @property
    def device(self) -> int | None:
        return self.library.device(self.given) if self.library else None

    def new(self, shape: tuple[int, int]) -> "Matrix":
        """An uninitialised array of the same kind and type."""
        if self.library:
            return take("out", self.library.empty(self.given, shape))
        return take("out", np.empty(shape, self.view.dtype))


def take(name: str, array: Any) -> Matrix:
    library = next((library for library in LIBRARIES if library.owns(array)), None)
    if library is None and not isinstance(array, np.ndarray):
        raise TypeError(
            f"{name} must be a NumPy, Numba, CuPy or PyTorch array, not {type(array).__name__}"
        )
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, and its mask would be lost: use .filled()")
    view: Strided = library.view(array) if library else np.asarray(array)
    if len(view.shape) != 2:
        raise ValueError(f"{name} must have two dimensions, but its shape is {view.shape}")
    if library and not is_aligned(view):
        raise ValueError(f"{name}'s elements are not aligned to their size: pass a copy")
    return Matrix(array, view, library)


def product_shape(a: Matrix, b: Matrix) -> tuple[int, int, int]:
    """(M, N, K)."""
    (m, k), (rows_of_b, n) = a.view.shape, b.view.shape
    if k != rows_of_b:
        raise ValueError(f"a is {m}×{k} and b is {rows_of_b}×{n}: a's columns must match b's rows")
    return m, n, k


def take_operands(a: Any, b: Any, out: Any) -> tuple[Matrix, Matrix, Matrix | None]:
    """Raises unless `out = a @ b` makes sense."""
    first, second = take("a", a), take("b", b)
    result = None if out is None else take("out", out)
    if first.view.dtype not in PTX_NAMES:
        raise TypeError(
            f"a is {first.view.dtype}, and the kernels take float16, bfloat16 or float32: "
            "convert it first"
        )
    for name, other in ("b", second), ("out", result):
        if other is None:
            continue
        if other.library is not first.library:
            raise TypeError(f"a is a {first.kind} array but {name} is a {other.kind} array")
        if other.view.dtype != first.view.dtype:
            raise TypeError(f"a is {first.view.dtype} but {name} is {other.view.dtype}")
        if other.device != first.device:
            raise ValueError(f"a is on GPU {first.device} but {name} is on GPU {other.device}")
    m, n, k = product_shape(first, second)
    if max(m, n, k) > MAX_SIDE:
        raise ValueError(f"M, N and K can be at most {MAX_SIDE:,}, not {m}, {n} and {k}")
    if result:
        if result.view.shape != (m, n):
            raise ValueError(f"a @ b has shape {(m, n)} but out has shape {result.view.shape}")
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise ValueError("out is read-only")
        if overlaps_itself(result.view):
            raise ValueError(f"out's elements overlap one another (strides {result.view.strides})")
    return first, second, result

"""Number types as a simulated kernel uses them: to cast, and to name a dtype."""

from typing import Any

import numpy as np


class NumberType:
    """`numba.uint32(x)` and its kin: a cast that keeps the low bits, as on the GPU."""

    def __init__(self, kind: Any) -> None:
        self.dtype = np.dtype(kind.name)  # which also lets it stand for a NumPy type

    def __call__(self, value: Any) -> Any:
        if self.dtype.kind in "iu":
            wrapped = np.uint64(int(value) % 2**64).astype(self.dtype)
            return wrapped if self.dtype == np.uint64 else int(wrapped)
        return self.dtype.type(value)


def as_dtype(value: Any) -> Any:
    """A compiled part or instruction receives a number type as a dtype, and so must ours."""
    numpy_type = type(value) is type and issubclass(value, np.generic)
    return np.dtype(value) if numpy_type or type(value) is NumberType else value

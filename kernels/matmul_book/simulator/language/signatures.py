"""Numba's type objects, and the signatures that a kernel or device function may be given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.number_types import (
    OF_DTYPE,
    Indexed,
    ScalarType,
    best_match,
    cast_to,
    kind_of,
    type_name,
)


def dtype_named(value: Any) -> DType | None:
    """What `np.float32`, `numba.float32` or a record type stands for. None for anything else."""
    if isinstance(value, type):
        return next((dtype for dtype in OF_DTYPE if dtype.type is value), None)
    if not type(value).__module__.startswith("numba"):
        return None
    if type(value).__name__ == "Record":
        return np.dtype(value.dtype)
    name = getattr(value, "name", None)
    return next((dtype for dtype in OF_DTYPE if dtype.name == name), None)


def _kind(declared: Any) -> ScalarType:
    dtype = dtype_named(declared)
    return None if dtype is None else OF_DTYPE.get(dtype)


def _converted(value: Any, declared: Any) -> Any:
    if type(value) is tuple and hasattr(declared, "types"):
        return tuple(map(_converted, value, declared.types))
    return cast_to(kind)(value) if (kind := _kind(declared)) else value


def _could_be(value: Any, declared: Any) -> bool:
    if not hasattr(declared, "ndim"):
        return bool(kind_of(value)) or not _kind(declared)
    if not isinstance(value, Indexed) or value.ndim != declared.ndim:
        return False
    fits = declared.layout == "A" or value.data.flags[f"{declared.layout}_CONTIGUOUS"]
    return fits and ((dtype := dtype_named(declared.dtype)) is None or dtype == value.dtype)


def _described(value: Any) -> str:
    if not isinstance(value, Indexed):
        return type_name(value)
    flags = value.data.flags
    order = "" if flags.c_contiguous else " by columns" if flags.f_contiguous else " with gaps"
    return f"a {value.ndim}-D array of {value.dtype}{order}"


class Signature(NamedTuple):
    args: tuple[Any, ...]
    result: Any

    @property
    def result_kind(self) -> ScalarType:
        return _kind(self.result)

    def convert(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(_converted, args, self.args))

    def convert_result(self, result: Any) -> Any:
        return _converted(result, self.result)


def signatures_of(dispatcher: Any) -> list[Signature]:
    """Those that it was declared with. Numba compiles them at once, and then no others."""
    if getattr(dispatcher, "_can_compile", True):
        return []
    return [Signature(tuple(x.args), x.return_type) for x in dispatcher.nopython_signatures]


def suited(name: str, signatures: Sequence[Signature], args: Sequence[Any]) -> Signature:
    """The one that Numba would call."""
    numbers = [i for i, x in enumerate(args) if kind_of(x)]
    fitting = {
        tuple(_kind(signature.args[i]) or kind_of(args[i]) for i in numbers): signature
        for signature in signatures
        if len(args) == len(signature.args) and all(map(_could_be, args, signature.args))
    }
    best = best_match([kind_of(args[i]) for i in numbers], fitting)
    if best is None:
        given = map(_described, args)
        declared = " or ".join(f"({', '.join(map(str, x.args))})" for x in signatures)
        refuse(
            TypeError,
            f"{name} is given ({', '.join(given)}), but its signature is {declared}",
            "pass those types, or leave the signature out",
        )
    return fitting[best]

"""Array intake: what kind of arrays the caller gave, and a view of each one's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from matmul_book.gpu.libraries import Library, library_of
from matmul_book.gpu.matrix import DeviceArray, Owner
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import Strided, address_of, is_aligned, overlaps_itself
from matmul_book.simulator.stand_in.arrays import DeviceNDArray, device_array, lent


class Array(Protocol):
    """A caller's array: NumPy's, PyTorch's, CuPy's or Numba's."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> object: ...


SomeArray = TypeVar("SomeArray", bound=Array)  # a result is of the same kind as the arguments


@dataclass(frozen=True)
class Operand:
    """A caller's array, and a view of the same memory."""

    name: str
    given: Any
    view: Strided
    library: Library | None  # None for NumPy

    @property
    def kind(self) -> str:
        return self.library.name if self.library else "NumPy"

    @property
    def device(self) -> int | None:
        return self.library.device(self.given) if self.library else None

    @property
    def owner(self) -> Owner:
        """Of an array on the GPU. Each view that is taken of `view` has it too."""
        return cast(DeviceArray, self.view).owner

    def note_write(self) -> None:
        if self.library:
            self.library.note_write(self.given)

    def new(self, shape: tuple[int, ...], dtype: DType) -> "Operand":
        """An uninitialised array of the same kind, on the same device."""
        if self.library:
            return take("out", self.library.maker(self.given, shape, dtype)(self.given))
        empty: Any = device_array if isinstance(self.given, DeviceNDArray) else np.empty
        return take("out", empty(shape, dtype))

    def require_writable(self) -> None:
        if isinstance(self.view, np.ndarray) and not self.view.flags.writeable:
            raise ValueError(f"{self.name} is read-only")
        if overlaps_itself(self.view):
            raise ValueError(
                f"{self.name}'s elements overlap one another (strides {self.view.strides})"
            )

    def require_beside(self, other: "Operand") -> None:
        if other.library is not self.library:
            raise TypeError(
                f"{self.name} is a {self.kind} array but {other.name} is a {other.kind} array"
            )
        if other.device != self.device:
            raise ValueError(
                f"{self.name} is on GPU {self.device} but {other.name} is on GPU {other.device}"
            )


def take(name: str, array: Any) -> Operand:
    if isinstance(array, DeviceNDArray):  # after `use_simulator`, Numba's arrays are on the host
        return Operand(name, array, lent(name, array), None)
    library = library_of(array)
    if library is None and not isinstance(array, np.ndarray | np.generic):
        raise TypeError(
            f"{name} must be a NumPy, Numba, CuPy or PyTorch array, not {type(array).__name__}"
        )
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, and its mask would be lost: use .filled()")
    view = library.view(name, array) if library else np.asarray(array)
    if library and 0 not in view.shape and not address_of(view):
        raise TypeError(f"{name} has no storage: its address is 0")
    if library and not is_aligned(view):
        raise ValueError(f"{name}'s elements are not aligned to their size: pass a copy")
    return Operand(name, array, view, library)

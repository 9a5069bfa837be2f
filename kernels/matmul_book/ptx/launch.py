"""A kernel together with all that it takes to start it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from types import FunctionType
from typing import Any, Protocol

from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.hardware import MAX_BLOCK_THREADS, MAX_GRID
from matmul_book.layouts.strides import is_array, viewed
from matmul_book.ptx.part import Part
from matmul_book.ptx.tensor_map import MapFields

MAX_CLUSTER = 8
_MAX_BLOCK_DEPTH = 64

Extent = int | tuple[int, ...]


class Kernel(Protocol):
    """A `@cuda.jit` function."""

    py_func: FunctionType
    targetoptions: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Launch:
    """Numba's `kernel[grid, block](*args)`, held as a value, to be run, simulated or compiled.

    `args` may hold arrays, numbers, tensor maps and other parts, tuples of these, and frozen
    dataclasses, whose fields the kernel sees as constants. The arrays are from one of NumPy,
    PyTorch, CuPy and Numba.

    From sm_90 on, `cluster` neighbouring blocks along x can run together and reach one another's
    shared memory. With `overlap` the kernel may start before the one ahead of it on the stream has
    ended, so it must call `wait_for_previous_kernel` before it touches global memory.

    `shared_bytes` is the size of `cuda.shared.array(0, dtype)`: Numba's dynamic shared memory.
    """

    kernel: Kernel
    grid: Extent
    block: Extent
    args: tuple[Any, ...]
    cluster: int = 1
    overlap: bool = False
    shared_bytes: int = 0

    def __post_init__(self) -> None:
        if not hasattr(self.kernel, "py_func"):
            raise TypeError(f"the kernel must be a @cuda.jit function, not {self.kernel!r}")
        if not isinstance(self.args, tuple):
            raise TypeError(f"args must be a tuple, not {type(self.args).__name__}")
        code = self.kernel.py_func.__code__
        if code.co_argcount != len(self.args):
            names = ", ".join(code.co_varnames[: code.co_argcount])
            raise TypeError(f"{code.co_name}({names}) was given {len(self.args)} arguments")
        if self.threads > MAX_BLOCK_THREADS:
            raise ValueError(f"a block has at most {MAX_BLOCK_THREADS} threads, not {self.threads}")
        if self.block_xyz[2] > _MAX_BLOCK_DEPTH:
            raise ValueError(
                f"a block has at most {_MAX_BLOCK_DEPTH} threads along z, not {self.block_xyz[2]}"
            )
        whole_number("shared_bytes", self.shared_bytes, least=0)
        if any(size > limit for size, limit in zip(self.grid_xyz, MAX_GRID, strict=True)):
            raise ValueError(f"a grid is at most {MAX_GRID} blocks, not {self.grid_xyz}")
        if whole_number("cluster", self.cluster) > MAX_CLUSTER or self.grid_xyz[0] % self.cluster:
            raise ValueError(
                f"a cluster has at most {MAX_CLUSTER} blocks and must divide the grid's "
                f"{self.grid_xyz[0]}, so it cannot have {self.cluster}"
            )

    @cached_property
    def grid_xyz(self) -> tuple[int, ...]:
        return _three_sides("grid", self.grid)

    @cached_property
    def block_xyz(self) -> tuple[int, ...]:
        return _three_sides("block", self.block)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid_xyz)

    @property
    def threads(self) -> int:
        """Threads in one block."""
        return math.prod(self.block_xyz)


def _three_sides(name: str, extent: Extent) -> tuple[int, ...]:
    sides = tuple(extent) if isinstance(extent, tuple | list) else (extent,)
    if not 1 <= len(sides) <= 3:
        raise ValueError(f"{name} has one to three sides, not {len(sides)}")
    return tuple(whole_number(name, side) for side in sides) + (1,) * (3 - len(sides))


Change = Callable[[str, Any], Any]


def map_arrays(name: str, value: Any, indexed: Change, mapped: Change | None = None) -> Any:
    """`value`, with `indexed(name, array)` for each array, and `mapped` for a tensor map's.

    They get a library's GPU array as a view of its memory.
    """
    if is_array(value := viewed(name, value)):
        return indexed(name, value)
    if isinstance(value, MapFields):
        return replace(value, lines=mapped(name, value.lines)) if mapped else value
    if type(value) is tuple:
        return tuple(map_arrays(f"{name}[{i}]", x, indexed, mapped) for i, x in enumerate(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        items = zip(value._fields, value, strict=True)
        return type(value)(*(map_arrays(f"{name}.{key}", x, indexed, mapped) for key, x in items))
    if not isinstance(value, Part):
        return value
    copy = object.__new__(type(value))
    for field, child in vars(value).items():
        vars(copy)[field] = map_arrays(f"{name}.{field}", child, indexed, mapped)
    return copy

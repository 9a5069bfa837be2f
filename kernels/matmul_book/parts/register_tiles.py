"""Register tiles: matrices that are spread over threads' registers, and arithmetic on them."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Self

import numpy as np

from matmul_book.layouts.strides import GlobalArray
from matmul_book.ptx.arithmetic import is_float, maximum, select
from matmul_book.ptx.global_memory import load_element
from matmul_book.ptx.part import Part, part
from matmul_book.ptx.threads import exchange

__tracebackhide__ = True

Function = Callable[..., Any]


def _operator(function: Function) -> tuple[Function, Function]:
    """A special method and its reflection."""

    def forward(self: Any, other: Any) -> Any:
        return self.map(function, other)

    def reflected(self: Any, other: Any) -> Any:
        return self.map(lambda x, y: function(y, x), other)

    return part(forward), part(reflected)


class Elementwise(Part):
    """Some numbers in each thread. `+`, `-`, `*` and `/` work on them one by one."""

    __array_ufunc__ = None  # so that NumPy's numbers defer to the reflected methods

    def values(self) -> list[Any]:
        """This thread's numbers."""
        raise NotImplementedError

    def holding(self, values: Sequence[Any]) -> Self:
        """One of the same shape, in which this thread has these numbers."""
        raise NotImplementedError

    def matched(self, other: Any) -> list[Any]:
        """What `other` brings to each of this thread's numbers."""
        raise NotImplementedError

    def map(self, function: Function, *others: Any) -> Self:
        """`function(x, *others)` of each element. From a kernel, `function` is a `@part`.

        Each of `others` is a number, a register tile of this shape, or `RowValues`.
        """
        mine = self.values()
        columns = [
            self.matched(x) if isinstance(x, Elementwise) else [_narrow(x)] * len(mine)
            for x in others
        ]
        results = [function(*each) for each in zip(mine, *columns, strict=True)]
        return self.holding(_of_the_type(mine[0], results))

    __add__, __radd__ = _operator(operator.add)
    __sub__, __rsub__ = _operator(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul)
    __truediv__, __rtruediv__ = _operator(operator.truediv)

    @part
    def __neg__(self) -> Self:
        return self.map(operator.neg)


class RowValues(Elementwise):
    """A number for each row of a register tile. `r_rows[i]` is that of this thread's i-th row.

    In arithmetic with a tile, each is used all along its row.
    """

    def __init__(self, rows: tuple[Any, ...]) -> None:
        self.rows = rows

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]

    def values(self) -> list[Any]:
        return list(self.rows)

    def holding(self, values: Sequence[Any]) -> "RowValues":
        return RowValues(tuple(values))

    def matched(self, other: Any) -> list[Any]:
        if not isinstance(other, RowValues) or len(other.rows) != len(self.rows):
            raise TypeError(
                "RowValues go with numbers, and with RowValues of as many rows. With a register "
                "tile, put the tile first"
            )
        return other.values()

    def across_lanes(self, function: Function) -> "RowValues":
        """Combine the numbers of the four lanes that share each row. All four get the result."""
        rows = self.rows
        for mask in 1, 2:
            rows = tuple(function(x, exchange(x, mask)) for x in rows)
        return RowValues(rows)


class RegisterTile(Elementwise):
    """A matrix in registers: the base of `Accumulator` and `WarpAccumulator`.

    It is a value, so each operation returns a new tile, of the same shape and type.
    """

    def __getitem__(self, register: int) -> Any:
        raise NotImplementedError

    def position(self, register: int) -> tuple[int, int]:
        """The (row, column) of the element that this thread holds in a register."""
        raise NotImplementedError

    def offsets(self) -> list[tuple[int, int]]:
        """How far down and right of register 0 each register lies. It is so in every thread."""
        raise NotImplementedError

    def require_whole_rows(self) -> None:
        """Raise unless each row lies in the registers of one warp."""

    def values(self) -> list[Any]:
        return [self[i] for i in range(len(self.offsets()))]

    def matched(self, other: Any) -> list[Any]:
        downs = _downs(self)
        if isinstance(other, RowValues) and len(other.rows) == len(downs):
            return [other.rows[downs.index(down)] for down, _ in self.offsets()]
        if type(other) is not type(self) or other.offsets() != self.offsets():
            raise ValueError(
                f"this {type(self).__name__} and that {type(other).__name__} differ in shape or "
                "in how they are spread over the threads"
            )
        return list(other.values())

    def map_positions(self, function: Function, *args: Any) -> Self:
        """`function(x, row, col, *args)` of each element, with its position in this tile."""
        (row, col), mine, args = self.position(0), self.values(), tuple(map(_narrow, args))
        results = [
            function(x, row + down, col + right, *args)
            for x, (down, right) in zip(mine, self.offsets(), strict=True)
        ]
        return self.holding(_of_the_type(mine[0], results))

    def masked(self, keep: Function, fill: Any, *args: Any) -> Self:
        """`fill` takes the place of each element for which `keep(row, col, *args)` is false."""
        return self.map_positions(lambda x, row, col: select(keep(row, col, *args), x, fill))

    def row_indices(self) -> RowValues:
        """The number of each row."""
        first = self.position(0)[0]
        return RowValues(tuple(first + down for down in _downs(self)))

    def row_full(self, value: Any) -> RowValues:
        """The same number for each row."""
        return RowValues((_narrow(value),) * len(_downs(self)))

    def reduce_in_thread(self, function: Function) -> RowValues:
        """Combine the numbers that this thread has of each row: a quarter of them."""
        self.require_whole_rows()
        mine = self.values()
        if not is_float(mine[0]) or _is_double(mine[0]):
            raise TypeError("rows can be combined only in a float32 tile")
        pairs = list(zip(mine, self.offsets(), strict=True))
        rows = [[x for x, (down, _) in pairs if down == row] for row in _downs(self)]
        # In two chains, so that an instruction need not wait for the one before it.
        return RowValues(
            tuple(function(reduce(function, x[::2]), reduce(function, x[1::2])) for x in rows)
        )

    def row_max(self) -> RowValues:
        """Each row's largest element. All lanes of a warp must call it."""
        return self.reduce_in_thread(maximum).across_lanes(maximum)

    def row_sum(self) -> RowValues:
        """Each row's sum. All lanes of a warp must call it."""
        return self.reduce_in_thread(operator.add).across_lanes(operator.add)


@part
def load_columns(g_vector: GlobalArray, col: int, r_like: RegisterTile) -> RegisterTile:
    """A tile like `r_like`, each of whose rows is `g_vector[col:]`: a bias, say.

    A thread loads only its own columns. What it gets past the vector's end is of no use.
    """
    if len(g_vector.shape) != 1:
        raise TypeError(f"g_vector must have one dimension, not {len(g_vector.shape)}")
    first, size, loaded = col + r_like.position(0)[1], g_vector.shape[0], {}
    for right in sorted({right for _, right in r_like.offsets()}):
        inside = first + right < size
        address = g_vector.address_of(select(inside, first + right, size - 1))
        loaded[right] = load_element(address, g_vector.dtype, inside)
    return r_like.holding([loaded[right] for _, right in r_like.offsets()])


def _downs(r_tile: RegisterTile) -> list[int]:
    return sorted({down for down, _ in r_tile.offsets()})


def _is_double(number: Any) -> bool:
    return isinstance(number, np.float64) or getattr(number, "is_double", False)


def _narrow(number: Any) -> Any:
    """A float reaches a compiled part as a float32, and so it must a simulated one."""
    return np.float32(number) if isinstance(number, float) else number


def _of_the_type(before: Any, results: list[Any]) -> list[Any]:
    """`results`, as numbers of the type that `before` has."""
    if not is_float(before):
        if any(map(is_float, results)):
            raise TypeError("these registers hold integers, and cannot take a float result")
        return results
    kind = np.float64 if _is_double(before) else np.float32
    return [_as_float(x, kind) for x in results]


def _as_float(number: Any, kind: type) -> Any:
    if isinstance(number, int | float | np.generic):
        return number if isinstance(number, kind) else kind(number)
    return number if is_float(number) else number * 1.0  # the compiler's, or a whole group's

"""Loads and stores of 16 bytes a thread, for kernels whose speed is that of memory."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from matmul_book.layouts.dtypes import FLOAT32, HALVES, INT32, DType
from matmul_book.layouts.strides import GlobalArray
from matmul_book.parts.register_tiles import Elementwise
from matmul_book.ptx.arithmetic import pack
from matmul_book.ptx.global_memory import load_four, store_global_words
from matmul_book.ptx.packed import float_as_word, unpack, word_as_float
from matmul_book.ptx.part import part, require

__tracebackhide__ = True


class Vector(Elementwise):
    """A few float32 numbers in one thread's registers. `r_x[i]` is one of them."""

    def __init__(self, numbers: tuple[float, ...]) -> None:
        self.numbers = numbers

    def __getitem__(self, index: int) -> float:
        return self.numbers[index]

    def values(self) -> list[float]:
        return list(self.numbers)

    def holding(self, values: Sequence[float]) -> "Vector":
        return Vector(tuple(values))

    def matched(self, other: Any) -> list[float]:
        if not isinstance(other, Vector) or len(other.numbers) != len(self.numbers):
            raise TypeError(f"this Vector goes with numbers, and Vectors of {len(self.numbers)}")
        return other.values()

    def sum(self) -> float:
        """The total of this thread's numbers."""
        return reduce(operator.add, self.numbers)

    def as_words(self, dtype: DType) -> tuple[int, ...]:
        """The numbers, rounded to float16, bfloat16 or float32, as they would lie in memory."""
        if dtype == FLOAT32:
            return tuple(map(float_as_word, self.numbers))
        pairs = zip(self.numbers[::2], self.numbers[1::2], strict=True)
        return tuple(pack(low, high, dtype) for low, high in pairs)


@part
def load_words(g_x: GlobalArray, index: int | tuple[int, ...]) -> tuple[int, ...]:
    """The 16 bytes that start at `g_x[index]`, as four words. The array may be of any type."""
    return load_four(_address(g_x, index), INT32)


@part
def store_words(g_x: GlobalArray, index: int | tuple[int, ...], words: tuple[int, ...]) -> None:
    """Write four words to the 16 bytes that start at `g_x[index]`. Or write two, or one."""
    if len(words) not in (1, 2, 4):
        raise ValueError(f"one store writes 1, 2 or 4 words, not {len(words)}")
    store_global_words(_address(g_x, index), words)


@part
def load_vector(g_x: GlobalArray, index: int | tuple[int, ...]) -> Vector:
    """The eight float16 or bfloat16 numbers that start at `g_x[index]`, or the four float32."""
    dtype, words = _float_type(g_x), load_words(g_x, index)
    if dtype == FLOAT32:
        return Vector(tuple(map(word_as_float, words)))
    return Vector(tuple(x for word in words for x in unpack(word, dtype)))


@part
def store_vector(g_x: GlobalArray, index: int | tuple[int, ...], r_x: Vector) -> None:
    """Round the numbers to the array's type, and write them from `g_x[index]` on."""
    require(Vector, r_x=r_x)
    store_words(g_x, index, r_x.as_words(_float_type(g_x)))


def _float_type(g_x: GlobalArray) -> DType:
    if g_x.dtype not in (*HALVES, FLOAT32):
        raise TypeError(
            f"a Vector is for float16, bfloat16 or float32, not {g_x.dtype}: "
            "load_words and store_words take any type"
        )
    return g_x.dtype


def _address(g_x: GlobalArray, index: int | tuple[int, ...]) -> Any:
    index = index if isinstance(index, tuple) else (index,)
    if not hasattr(g_x, "order"):
        raise TypeError("this takes an array in global memory, not a shared or a local one")
    if len(index) != len(g_x.shape):
        raise TypeError(f"the array has {len(g_x.shape)} dimensions, and the index {len(index)}")
    return g_x.address_of(*index)

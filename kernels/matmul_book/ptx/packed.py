"""A register as 32 bits: casts, bitwise instructions, and arithmetic on two 16-bit floats at once.

A *word* is such a register. A kernel sees it as an int32, whatever its bits stand for.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import numpy as np

from matmul_book.layouts.dtypes import BFLOAT16, FLOAT16, HALVES, PTX_NAMES, DType
from matmul_book.layouts.hardware import SM_75, SM_80
from matmul_book.ptx.instruction import B32, F32, Constraint, instruction
from matmul_book.ptx.machine import Array, Thread
from matmul_book.ptx.part import mark, part

_TwoF32 = Annotated[tuple[float, float], Constraint("f", count=2)]
_ONES = {FLOAT16: 0x3C003C00, BFLOAT16: 0x3F803F80}
_SIGNS = 0x80008000 - 2**32
_NAN = 0x7FFF  # the only one that the card's arithmetic makes, in either type


def _bits(words: Any) -> Array:
    return np.asarray(words, np.int64).astype(np.int32)


def _halves(words: Any, dtype: DType) -> Array:
    """The two numbers in each word, along a new last side."""
    return _bits(words)[..., None].view(dtype)


def _half_type(dtype: DType) -> DType:
    if np.dtype(dtype) not in HALVES:
        raise TypeError(f"a word holds two float16 or two bfloat16, not {np.dtype(dtype)}")
    return np.dtype(dtype)


@instruction("mov.b32 $result, $x;", pure=True)
def float_as_word(thread: Thread, x: F32) -> B32:
    """The bits of a float32."""
    return np.asarray(x, np.float32).view(np.int32).tolist()


@instruction("mov.b32 $result, $word;", pure=True)
def word_as_float(thread: Thread, word: B32) -> F32:
    """The float32 that has these bits."""
    number: Any = _bits(word).view(np.float32)[()]
    return number


def _for_the_table(text: str, table: int, **_: Any) -> str:
    if not 0 <= table <= 0xFF:
        raise ValueError(f"lop3's table has 8 bits, and so cannot be {table}: take it & 0xFF")
    return text


@instruction("lop3.b32 $result, $a, $b, $c, $table;", pure=True, variant=_for_the_table)
def lop3(thread: Thread, a: B32, b: B32, c: B32, table: int) -> B32:
    """Any bitwise function of three words. `table` is its value for 0xF0, 0xCC and 0xAA.

    So for `a & b | c` it is `0xF0 & 0xCC | 0xAA`. It must be a constant.
    """
    _for_the_table("", table)
    x, y, z = (_bits(word)[..., None] >> np.arange(32) & 1 for word in (a, b, c))
    return _bits(((table >> (4 * x + 2 * y + z) & 1) << np.arange(32)).sum(-1)).tolist()


@instruction("prmt.b32 $result, $low, $high, $selector;", pure=True)
def prmt(thread: Thread, low: B32, high: B32, selector: B32) -> B32:
    """Pick four of eight bytes: hex digit i of `selector` says which goes to byte i.

    Bytes 0 to 3 are `low`'s, and 4 to 7 `high`'s. Add 8 for a byte's sign bit, eight times over.
    """
    *words, digits = np.broadcast_arrays(_bits(low), _bits(high), _bits(selector))
    digits = digits[..., None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(np.stack(words, -1).view(np.int8), digits & 7, -1)
    return np.where(digits & 8, picked >> 7, picked).view(np.int32)[..., 0].tolist()


@instruction(
    "{ .reg .b16 l, h; mov.b32 {l, h}, $word; cvt.f32.f16 $$0, l; cvt.f32.f16 $$1, h; }", pure=True
)
def unpack_float16(thread: Thread, word: B32) -> _TwoF32:
    """A word's two float16 numbers as float32, the low one first."""
    low, high = _halves(word, FLOAT16).astype(np.float32).T
    return low, high


@part
def unpack(word: int, dtype: DType) -> tuple[float, float]:
    """The reverse of `pack`. A bfloat16 is just the top half of a float32."""
    if _half_type(dtype) == FLOAT16:
        return unpack_float16(word)
    return word_as_float(word << 16), word_as_float(word & -0x10000)


def _rounded_once(x: Array, y: Array, dtype: DType) -> Array:
    """`x + y`. An inexact sum goes to the odd float32 beside it, which is never a tie."""
    total = x + y
    near = total.astype(np.float32)
    lost = total - near + np.where(abs(x) > abs(y), y - (total - x), x - (total - y))
    even = np.isfinite(near) & (lost != 0) & (near.view(np.int32) % 2 == 0)
    beside = np.nextafter(near, np.copysign(np.inf, lost).astype(np.float32))
    return np.where(even, beside, near).astype(dtype)


@cache
def _packed_fma(dtype: DType) -> Callable[..., Any]:
    text = f"fma.rn.{PTX_NAMES[dtype]}x2 $result, $x, $y, $z;"

    @instruction(text, needs=SM_80 if dtype == BFLOAT16 else SM_75, pure=True)
    def packed_fma(thread: Thread, x: B32, y: B32, z: B32) -> B32:
        a, b, c = (_halves(word, dtype).astype(np.float64) for word in (x, y, z))
        result = _rounded_once(a * b, c, dtype)
        thread.count_operations(4)
        return np.where(np.isnan(result), _NAN, result.view(np.int16)).view("i4")[..., 0].tolist()

    return packed_fma


@mark
def packed_fma(x: int, y: int, z: int, dtype: DType) -> int:
    """`x * y + z` in each half of three words, rounded once. bfloat16 needs sm_80."""
    return _packed_fma(_half_type(dtype))(x, y, z)


@part
def packed_add(x: int, y: int, dtype: DType) -> int:
    """`x + y` in each half: one `packed_fma`, which is no slower than an addition."""
    return packed_fma(x, _ONES[_half_type(dtype)], y, dtype)


@part
def packed_subtract(x: int, y: int, dtype: DType) -> int:
    """`x - y` in each half."""
    return packed_fma(y, _ONES[_half_type(dtype)] | _SIGNS, x, dtype)


@part
def packed_multiply(x: int, y: int, dtype: DType) -> int:
    """`x * y` in each half. Adding -0.0 changes no number."""
    return packed_fma(x, y, _SIGNS, dtype)

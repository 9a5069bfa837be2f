"""Arithmetic that Python has no operator for."""

from typing import Annotated, Any

import numpy as np

from matmul_book.layouts.dtypes import FLOAT16, DType
from matmul_book.layouts.hardware import SM_80
from matmul_book.ptx.backend import target
from matmul_book.ptx.instruction import B32, B64, F32, Constraint, instruction
from matmul_book.ptx.machine import Thread
from matmul_book.ptx.part import mark

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_LOG2_E = np.float32(np.log2(np.e))


def is_float(number: Any) -> bool:
    """Whether a number is a float, be it the simulator's or the compiler's stand-in."""
    if isinstance(number, np.ndarray):
        return number.dtype.kind == "f"
    return isinstance(number, float | np.floating) or getattr(number, "is_float", False)


_Either = Annotated[Any, Constraint(lambda x: "f" if is_float(x["x"]) or is_float(x["y"]) else "r")]


@instruction(
    "{ .reg .u64 w; mul.wide.u32 w, $x, $y; shr.u64 w, w, $shift; cvt.u32.u64 $result, w; }",
    pure=True,
)
def multiply_shift(thread: Thread, x: B32, y: B32, shift: B32) -> B32:
    """`x * y >> shift` for unsigned numbers, with all 64 bits of the product."""
    return (x % 2**32) * (y % 2**32) >> shift


@instruction(
    "{ .reg .pred p; setp.ne.b32 p, $condition, 0; selp.b32 $result, $x, $y, p; }", pure=True
)
def select(thread: Thread, condition: B32, x: _Either, y: _Either) -> _Either:
    """`x if condition else y`, for integers or float32, with no branch."""
    if is_float(x) or is_float(y):
        x, y = np.float32(x), np.float32(y)
    if isinstance(condition, np.ndarray):
        return np.where(condition, x, y)
    return x if condition else y


@instruction("max.f32 $result, $x, $y;", pure=True)
def maximum(thread: Thread, x: F32, y: F32) -> F32:
    """The larger of two float32 numbers. If just one is NaN, it is the other."""
    return np.fmax(x, y, dtype=np.float32)


@instruction("fma.rn.f32 $result, $x, $y, $z;", pure=True)
def fma(thread: Thread, x: F32, y: F32, z: F32) -> F32:
    """`x * y + z` in float32, rounded once."""
    thread.count_operations(2)
    exact: Any = np.float64(np.float32(x)) * np.float32(y) + np.float32(z)
    return exact.astype(np.float32)


@instruction("ex2.approx.ftz.f32 $result, $x;", pure=True)
def exp2(thread: Thread, x: F32) -> F32:
    """`2 ** x`. The card's last two bits may differ, and a subnormal result becomes 0."""
    power = np.exp2(np.float32(x))
    return power * (power >= _SMALLEST_NORMAL)


@mark
def exp(x: float) -> float:
    """`e ** x`, by a multiplication and `exp2`."""
    return exp2(x * _LOG2_E)


@instruction("rcp.approx.ftz.f32 $result, $x;", pure=True)
def reciprocal(thread: Thread, x: F32) -> F32:
    """`1 / x` for a normal float32, in one instruction. The card's last bit may differ."""
    inverse: Any = np.reciprocal(x, dtype=np.float32)
    return inverse


@instruction("cvt.u64.u32 $result, $x;", pure=True)
def widen(thread: Thread, x: B32) -> B64:
    """An unsigned number, in 64 bits."""
    return x % 2**32


@instruction("cvt.rn.f32.s32 $result, $x;", pure=True)
def to_float32(thread: Thread, x: B32) -> F32:
    """The float32 that is nearest to an integer."""
    return float(np.float32(x))


@instruction("cvt.rn.${dtype}x2.f32 $result, $high, $low;", needs=SM_80, pure=True)
def pack_at_once(thread: Thread, low: F32, high: F32, dtype: DType) -> B32:
    """Round two float32 numbers to a 16-bit type, and put both in one register."""
    if type(low) is not type(high):  # one of them may be an array, with a number for each thread
        low, high = np.broadcast_arrays(low, high)  # type: ignore[assignment]
    return np.array((low, high), dtype).T.copy().view(np.int32)[..., 0].tolist()


@instruction(
    "{ .reg .b16 l, h; cvt.rn.f16.f32 l, $low; cvt.rn.f16.f32 h, $high; mov.b32 $result, {l, h}; }",
    pure=True,
)
def pack_one_by_one(thread: Thread, low: F32, high: F32) -> B32:
    """The same for float16, on a GPU that rounds only one number at a time."""
    return int.from_bytes(np.array((low, high), FLOAT16).tobytes(), "little")


@mark
def pack(low: float, high: float, dtype: DType) -> int:
    """Two float32 numbers as 16-bit ones in one register, in the best way that the GPU has."""
    if target().includes(SM_80) or np.dtype(dtype) != FLOAT16:
        return pack_at_once(low, high, dtype)
    return pack_one_by_one(low, high)

"""Loads and stores between registers and global memory: one number, or up to 16 bytes.

The functions that hold an instruction make it for one type or one width.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import numpy as np

from matmul_book.layouts.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    PTX_NAMES,
    DType,
    accumulator_dtype,
)
from matmul_book.layouts.hardware import ANY_GPU, SM_80
from matmul_book.ptx.instruction import B32, B64, F32, F64, Constraint, ForTheModel, instruction
from matmul_book.ptx.machine import Thread
from matmul_book.ptx.memory import LETTERS, WORD, store
from matmul_book.ptx.part import part

_REGISTERS: dict[DType, Any] = {FLOAT32: F32, FLOAT64: F64, INT32: B32}
_UNUSED = 1 << 30
_HALF = "{ .reg .b16 h; ld.global.b16 h, [$address]; "
_LOADS = {
    FLOAT16: _HALF + "cvt.f32.f16 $result, h; }",
    BFLOAT16: _HALF + "mov.b32 $result, {0, h}; }",  # the top half of a float32
    FLOAT32: "ld.global.f32 $result, [$address];",
    FLOAT64: "ld.global.f64 $result, [$address];",
    INT32: "ld.global.s32 $result, [$address];",
}
_ROUNDING_STORES = {
    FLOAT16: "{ .reg .b16 h; cvt.rn.f16.f32 h, $value; st.global.b16 [$address], h; }",
    BFLOAT16: "{ .reg .b16 h; cvt.rn.bf16.f32 h, $value; st.global.b16 [$address], h; }",
}


@cache
def _element_load(dtype: DType) -> Callable[..., Any]:
    Number = _REGISTERS[accumulator_dtype(dtype)]

    @instruction(_LOADS[dtype])
    def load_element(thread: Thread, address: B64, used: ForTheModel) -> Number:  # type: ignore[valid-type]
        """Read one number. A 16-bit one becomes a float32."""
        sums = accumulator_dtype(dtype)
        if not used:
            return sums.type(_UNUSED)
        return thread.read_global(address, dtype.itemsize).view(dtype).astype(sums)[0]

    return load_element


@cache
def _rounding_store(dtype: DType) -> Callable[..., Any]:
    @instruction(_ROUNDING_STORES[dtype], needs=SM_80 if dtype == BFLOAT16 else ANY_GPU)
    def store_element(thread: Thread, address: B64, value: F32) -> None:
        """Round one number to the array's type, and write it."""
        thread.write_global(address, np.array([value]).astype(dtype))

    return store_element


@cache
def _four_load(dtype: DType) -> Callable[..., Any]:
    Four = Annotated[Any, Constraint(LETTERS[dtype], count=4)]

    @instruction(f"ld.global.v4.{PTX_NAMES[dtype]}" + " {$result}, [$address];")
    def load_four(thread: Thread, address: B64) -> Four:
        """Read four float32 or int32 numbers, from an address that is a multiple of 16."""
        four = thread.read_global(address, 16).view(dtype)
        return tuple(four.tolist() if dtype == INT32 else four)

    return load_four


@instruction("prefetch.global.L1 [$address];")
def prefetch(thread: Thread, address: B64) -> None:
    """Start bringing an element's cache line to this multiprocessor. The simulator has no cache."""


@part
def load_element(address: Any, dtype: DType, used: Any = True) -> Any:
    """One number of type `dtype`, widened to float32 if it has 16 bits.

    `used` is false where the number will be thrown away. A GPU reads it all the same, which is
    cheaper than a branch, and harmless even while another thread writes it. The simulator reports
    no race for it, and gives nonsense, so that a result which did depend on it is wrong.
    """
    return _element_load(np.dtype(dtype))(address, used)


@part
def load_four(address: Any, dtype: DType) -> tuple[Any, ...]:
    """Four neighbouring numbers of 32 bits, in one instruction."""
    return _four_load(np.dtype(dtype))(address)


@part
def store_element(address: Any, value: Any, dtype: DType) -> None:
    """Write one number as a `dtype`."""
    dtype = np.dtype(dtype)
    write = _rounding_store(dtype) if dtype in _ROUNDING_STORES else store("global", dtype)
    write(address, value)


@part
def store_global_words(address: Any, words: tuple[int, ...]) -> None:
    """Write 1, 2 or 4 words of 32 bits, in one instruction."""
    store("global", WORD, len(words))(address, tuple(words))

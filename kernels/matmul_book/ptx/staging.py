"""More ways for a result to reach shared memory, and a hint to L2."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import numpy as np

from matmul_book.layouts.dtypes import PTX_NAMES, DType
from matmul_book.layouts.hardware import SM_90, WARP
from matmul_book.ptx.instruction import B32, B64, EachB32, Operand, instruction
from matmul_book.ptx.machine import Group, Thread
from matmul_book.ptx.memory import LETTERS

_FourEach = Annotated[list[Any], Operand("r", per_thread=True, count=4)]


@cache
def store_shared_pair(dtype: DType) -> Callable[..., Any]:
    Pair = Annotated[Any, Operand(LETTERS[dtype], count=2)]

    @instruction(f"st.shared.v2.{PTX_NAMES[dtype]}" + " [$address], {$pair};")
    def store_pair(thread: Thread, address: B32, pair: Pair) -> None:
        """Write two float32 or int32 numbers to shared memory."""
        thread.write_shared(address, np.array(pair).astype(dtype))

    return store_pair


@cache
def store_shared_number(dtype: DType) -> Callable[..., Any]:
    Number = Annotated[Any, Operand(LETTERS[dtype])]

    @instruction(f"st.shared.{PTX_NAMES[dtype]} [$address], $value;")
    def store_number(thread: Thread, address: B32, value: Number) -> None:
        """Write one float32 or int32 number to shared memory."""
        thread.write_shared(address, np.array([value]).astype(dtype))

    return store_number


@instruction(
    "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$address], {$registers};",
    needs=SM_90,
    together=WARP,
)
def stmatrix_transposed(warp: Group, address: EachB32, registers: _FourEach) -> None:
    """`stmatrix`, but lane 8j + i says where *column* i of matrix j goes."""
    matrices = np.array(registers).astype(np.int32).T.copy().view(np.uint16).reshape(4, 8, 8)
    for j, matrix in enumerate(matrices):
        warp.write_matrix(range(8 * j, 8 * j + 8), address[8 * j : 8 * j + 8], matrix.T.copy())


@instruction(
    "cp.async.bulk.prefetch.tensor.3d.L2.global [$tensor_map, {$along, $across, $layer}];",
    needs=SM_90,
)
def prefetch_layer_box(
    thread: Thread, tensor_map: B64, along: B32, across: B32, layer: B32
) -> None:
    """Start bringing a box into L2. The simulator has no cache."""

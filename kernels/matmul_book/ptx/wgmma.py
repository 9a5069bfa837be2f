"""wgmma: four warps ask the tensor cores for a matrix product, and don't wait for the answer."""

from functools import cache
from typing import Annotated, Any

import numpy as np

from matmul_book.layouts.descriptors import operand_addresses
from matmul_book.layouts.dtypes import FLOAT32, HALVES, DType, truncate_to_tf32
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import HOPPER, WARPGROUP
from matmul_book.layouts.mma_plan import WGMMA_M, MmaShape
from matmul_book.ptx.instruction import B64, Constraint, instruction
from matmul_book.ptx.machine import Array, Group, Thread
from matmul_book.ptx.memory import LETTERS

# An accumulator is float32 or int32, and each has its own kind of register.
_Sums = Annotated[Any, Constraint(lambda x: LETTERS[x["dtype"]], in_place=True)]
_EachSums = Annotated[
    list[Any], Constraint(lambda x: LETTERS[x["shape"].sums], per_thread=True, in_place=True)
]
_EachFour = Annotated[list[Any], Constraint("r", per_thread=True, count=4)]
_EachEight = Annotated[list[Any], Constraint("f", per_thread=True, count=8)]


def _for_the_type(
    text: str, shape: MmaShape, a_transposed: bool, b_transposed: bool, **_: Any
) -> str:
    """Only 16-bit inputs can be transposed, and only floats can be negated (the "1, 1")."""
    _require_transposable(shape, a_transposed or b_transposed)
    if shape.dtype not in HALVES:
        text = text.replace(", $a_transposed, $b_transposed", "")
    return text if shape.sums == FLOAT32 else text.replace(", 1, 1", "")


def _require_transposable(shape: MmaShape, transposed: bool) -> None:
    if transposed and shape.dtype not in HALVES:
        raise ValueError(f"wgmma transposes only 16-bit numbers, not {shape.dtype}")


@cache
def _positions(n: int) -> tuple[Array, Array]:
    return accumulator_position(*np.ogrid[:WARPGROUP, : n // 2])


def _numbers(elements: Array, shape: MmaShape) -> Array:
    if shape.bits:
        return np.unpackbits(elements, axis=1).astype(shape.sums)
    return truncate_to_tf32(elements) if elements.dtype == FLOAT32 else elements.astype(shape.sums)


@instruction(
    "wgmma.mma_async.sync.aligned.$shape {$registers}, $a, $b,"
    " $accumulate, 1, 1, $a_transposed, $b_transposed;",
    needs=HOPPER,
    together=WARPGROUP,
    variant=_for_the_type,
)
def wgmma(
    warpgroup: Group,
    registers: _EachSums,
    a: B64,
    b: B64,
    shape: MmaShape,
    a_transposed: bool = False,
    b_transposed: bool = False,
    accumulate: bool = True,
) -> _EachSums:
    """Start `registers += A @ B`, with A and B in shared memory where their descriptors say.

    Without `accumulate`, it is `registers = A @ B`.
    """
    _require_transposable(shape, a_transposed or b_transposed)
    size = shape.dtype.itemsize
    a_at = operand_addresses(a, WGMMA_M, shape.k, size, not a_transposed)
    b_at = operand_addresses(b, shape.n, shape.k, size, not b_transposed)
    s_a = warpgroup.operand(a, a_at, shape.dtype)
    s_b = warpgroup.operand(b, b_at, shape.b_dtype or shape.dtype)
    row, col = _positions(shape.n)
    warpgroup.threads[0].count_product(WGMMA_M, shape.n, shape.k, shape.dtype)

    def compute(before: Array) -> Array:
        product = (_numbers(s_a.get(), shape) @ _numbers(s_b.get(), shape).T)[row, col]
        return before + product if accumulate else product

    return warpgroup.tensor_cores.start(registers, s_a, s_b, compute, shape.sums, accumulate)


def _from_registers(text: str, shape: MmaShape, b_transposed: bool, **_: Any) -> str:
    if shape.dtype not in (*HALVES, FLOAT32):
        raise TypeError(f"wgmma_from_registers takes float16, bfloat16 or tf32, not {shape.dtype}")
    _require_transposable(shape, b_transposed)
    return text if shape.dtype in HALVES else text.replace(", $b_transposed", "")


@cache
def _positions_in_a(k: int) -> tuple[Array, Array]:
    """With 32-bit numbers, each takes the place of a pair of 16-bit ones."""
    row, col = _positions(16)
    return (row, col) if k == 16 else (row[:, ::2], col[:, ::2] // 2)


@instruction(
    "wgmma.mma_async.sync.aligned.$shape {$registers}, {$a}, $b, $accumulate, 1, 1, $b_transposed;",
    needs=HOPPER,
    together=WARPGROUP,
    variant=_from_registers,
)
def wgmma_from_registers(
    warpgroup: Group,
    registers: _EachSums,
    a: _EachFour,
    b: B64,
    shape: MmaShape,
    b_transposed: bool = False,
    accumulate: bool = True,
) -> _EachSums:
    """`wgmma` for 16-bit numbers or tf32, with A in four registers of each thread.

    A thread's eight 16-bit numbers are those that it would hold of a 64×16 accumulator.
    """
    _from_registers("", shape, b_transposed)
    operand, r_a = warpgroup.tensor_cores.take(a), np.empty((WGMMA_M, shape.k), shape.sums)
    r_a[_positions_in_a(shape.k)] = _numbers(operand.words.view(shape.dtype), shape)
    b_at = operand_addresses(b, shape.n, shape.k, shape.dtype.itemsize, not b_transposed)
    s_b = warpgroup.operand(b, b_at, shape.dtype)
    warpgroup.threads[0].count_product(WGMMA_M, shape.n, shape.k, shape.dtype)

    def compute(before: Array) -> Array:
        product = (r_a @ _numbers(s_b.get(), shape).T)[_positions(shape.n)]
        return before + product if accumulate else product

    return warpgroup.tensor_cores.start(registers, operand, s_b, compute, shape.sums, accumulate)


@instruction(
    "cvt.rn.${dtype}x2.f32 $$0, $$5, $$4; cvt.rn.${dtype}x2.f32 $$1, $$7, $$6; "
    "cvt.rn.${dtype}x2.f32 $$2, $$9, $$8; cvt.rn.${dtype}x2.f32 $$3, $$11, $$10;",
    needs=HOPPER,
    together=WARPGROUP,
)
def round_operand(warpgroup: Group, numbers: _EachEight, dtype: DType) -> _EachFour:
    """Write A's four registers at this very point, by rounding eight float32 numbers."""
    words = np.array(numbers, np.float32).astype(dtype).view(np.int32)
    return [warpgroup.tensor_cores.written(words)] * WARPGROUP


@instruction(
    " ".join(f"prmt.b32 $${i}, $${4 + i}, 0, 0x3210;" for i in range(4)),
    needs=HOPPER,
    together=WARPGROUP,
)
def pin_operand(warpgroup: Group, words: _EachFour) -> _EachFour:
    """Write A's four registers at this very point, by copying four words.

    ptxas would drop a `mov`, and so write A wherever the words were worked out. It keeps a `prmt`.
    """
    return [warpgroup.tensor_cores.written(words)] * WARPGROUP


@instruction("wgmma.fence.sync.aligned;", needs=HOPPER, together=WARPGROUP)
def wgmma_fence(warpgroup: Group) -> None:
    """Hand the accumulator's registers over: the threads have finished with them."""
    warpgroup.tensor_cores.fence()


@instruction("wgmma.commit_group.sync.aligned;", needs=HOPPER, together=WARPGROUP)
def wgmma_commit(warpgroup: Group) -> None:
    """Gather the wgmmas started since the last commit into a group."""
    warpgroup.tensor_cores.commit()


@instruction("wgmma.wait_group.sync.aligned $pending;", needs=HOPPER, together=WARPGROUP)
def wgmma_wait(warpgroup: Group, pending: int) -> None:
    """Wait until all but the `pending` newest groups have finished."""
    warpgroup.tensor_cores.wait(pending)


@instruction("")
def pin(thread: Thread, registers: _Sums, dtype: DType = FLOAT32) -> _Sums:
    """No instruction at all: it stops the compiler moving a use of `registers` past this point."""
    return thread.settle(registers)

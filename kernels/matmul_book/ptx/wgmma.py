"""wgmma: four warps ask the tensor cores for a matrix product, and don't wait for the answer."""

import numpy as np

from matmul_book.layouts.descriptors import operand_addresses
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import HOPPER, WARPGROUP
from matmul_book.layouts.mma_plan import WGMMA_M, MmaShape
from matmul_book.ptx.instruction import B64, EachRegisters, Registers, instruction
from matmul_book.ptx.machine import Array, Group, Thread


@instruction(
    "wgmma.mma_async.sync.aligned.$shape {$registers}, $a, $b,"
    " 1, 1, 1, $a_transposed, $b_transposed;",
    needs=HOPPER,
    together=WARPGROUP,
)
def wgmma(
    warpgroup: Group,
    registers: EachRegisters,
    a: B64,
    b: B64,
    shape: MmaShape,
    a_transposed: bool,
    b_transposed: bool,
) -> EachRegisters:
    """Start `registers += A @ B`, with A and B in shared memory where their descriptors say."""
    size = shape.dtype.itemsize
    a_at = operand_addresses(a, WGMMA_M, shape.k, size, not a_transposed)
    b_at = operand_addresses(b, shape.n, shape.k, size, not b_transposed)
    s_a, s_b = warpgroup.operand(a, a_at, shape.dtype), warpgroup.operand(b, b_at, shape.dtype)
    row, col = accumulator_position(*np.ogrid[:WARPGROUP, : shape.n // 2])

    def compute(before: Array) -> Array:
        product = s_a.get().astype(np.float32) @ s_b.get().astype(np.float32).T
        return before + product[row, col]

    return warpgroup.tensor_cores.start(registers, s_a, s_b, compute)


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
def pin(thread: Thread, registers: Registers) -> Registers:
    """No instruction at all: it stops the compiler moving a use of `registers` past this point."""
    return thread.settle(registers)

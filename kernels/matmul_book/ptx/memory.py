"""Ordinary loads and stores, and the fence that shows them to TMA and wgmma."""

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import SM_90, WARP
from matmul_book.ptx.backend import current
from matmul_book.ptx.instruction import B32, B64, F32, EachB32, instruction
from matmul_book.ptx.machine import Group, Thread
from matmul_book.ptx.part import mark

_WORD = np.dtype(np.int32)


class OutOfRange(IndexError):
    """An index past the pieces of shared memory at `address`."""

    def __init__(self, message: str, address: int) -> None:
        super().__init__(message)
        self.address = address


def require_piece(index: int, count: int, noun: str, address: int) -> None:
    """Check an index if its value is known: always in the simulator, and seldom when compiling."""
    if isinstance(index, int) and isinstance(count, int) and not 0 <= index < count:
        raise OutOfRange(f"{count} {noun}, and so no number {index}", address)


@mark
def allocate_shared(nbytes: int, count: int, alignment: int, dtype: DType) -> int:
    """Set aside `count` pieces of shared memory, `nbytes` each, and return the first address.

    As with `cuda.shared.array`, all threads of a block get the same memory, and so does every
    turn of a kernel's loop.
    """
    if not all(isinstance(size, int) for size in (nbytes, count, alignment)):
        raise TypeError("the size of shared memory must be known when the kernel is compiled")
    if min(nbytes, count, alignment) < 1:
        raise ValueError(f"cannot allocate {count} pieces of {nbytes} bytes on {alignment} bytes")
    address: int = current.get().allocate(nbytes, count, alignment, dtype)
    return address


@instruction("ld.shared.b32 $result, [$address];")
def load_shared(thread: Thread, address: B32) -> B32:
    """Read 4 bytes of shared memory."""
    return int(thread.read_shared(address, _WORD))


@instruction(
    "{ .reg .b16 h; ld.shared.b16 h, [$address]; cvt.f32.$dtype $result, h; }", needs=SM_90
)
def load_shared_half(thread: Thread, address: B32, dtype: DType) -> F32:
    """Read one float16 or bfloat16 from shared memory, as a float32."""
    return thread.read_shared(address, dtype).astype(np.float32)


@instruction("st.shared.b32 [$address], $word;")
def store_shared(thread: Thread, address: B32, word: B32) -> None:
    """Write 4 bytes of shared memory."""
    thread.write_shared(address, np.array([word]).astype(_WORD))


@instruction("st.global.b32 [$address], $word;")
def store_global(thread: Thread, address: B64, word: B32) -> None:
    """Write 4 bytes of global memory."""
    thread.write_global(address, np.array([word]).astype(_WORD))


@instruction(
    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$address], {$r0, $r1, $r2, $r3};",
    needs=SM_90,
    together=WARP,
)
def stmatrix(
    warp: Group, address: EachB32, r0: EachB32, r1: EachB32, r2: EachB32, r3: EachB32
) -> None:
    """A warp stores four 8×8 matrices of 16-bit numbers, one from each register.

    Row i of a matrix comes from lanes 4i to 4i + 3. Lane 8j + i says where row i of matrix j goes.
    """
    for j, register in enumerate((r0, r1, r2, r3)):
        rows = np.array(register).astype(_WORD).reshape(8, 4)
        warp.write_matrix(range(8 * j, 8 * j + 8), address[8 * j : 8 * j + 8], rows)


@instruction("fence.proxy.async.shared::cta;", needs=SM_90)
def fence_proxy_async(thread: Thread) -> None:
    """TMA and wgmma reach shared memory by their own path. Show them this thread's writes."""
    thread.publish(barriers_only=False)

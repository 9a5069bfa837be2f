"""Ordinary loads and stores, and the fence that shows them to TMA and wgmma."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import numpy as np

from matmul_book.layouts.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, PTX_NAMES, DType
from matmul_book.layouts.hardware import SM_90, WARP
from matmul_book.ptx.backend import current
from matmul_book.ptx.instruction import B32, B64, F32, Constraint, EachB32, instruction
from matmul_book.ptx.machine import Group, Thread
from matmul_book.ptx.part import mark, part

WORD: DType = np.dtype(np.uint32)  # 32 bits of any meaning
_CHUNK = np.dtype("V16")

LETTERS = {FLOAT32: "f", FLOAT64: "d", INT32: "r", WORD: "r"}  # the kind of register for each
Chunk = Annotated[Any, Constraint("r", count=4)]


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


class OutOfRange(IndexError):
    """An index past the pieces of shared memory at `address`."""

    def __init__(self, message: str, address: int) -> None:
        super().__init__(message)
        self.address = address


def require_piece(index: int, count: int, noun: str, address: int) -> None:
    """Check an index if its value is known: always in the simulator, and seldom when compiling."""
    if isinstance(index, int) and isinstance(count, int) and not 0 <= index < count:
        raise OutOfRange(f"{count} {noun}, and so no number {index}", address)


@part
def allocate_shared(nbytes: int, count: int, alignment: int, dtype: DType) -> int:
    """Set aside `count` pieces of shared memory, `nbytes` each, and return the first address.

    As with `cuda.shared.array`, all threads of a block get the same memory, and so does every
    turn of a kernel's loop.
    """
    nbytes, count, alignment = map(operator.index, (nbytes, count, alignment))
    if min(nbytes, count, alignment) < 1:
        raise ValueError(f"cannot allocate {count} pieces of {nbytes} bytes on {alignment} bytes")
    address: int = current.get().allocate(nbytes, count, alignment, np.dtype(dtype))
    return address


@instruction("ld.shared.b32 $result, [$address];")
def load_shared(thread: Thread, address: B32) -> B32:
    """Read 4 bytes of shared memory."""
    return int(thread.read_shared(address, INT32))


@instruction("{ .reg .b16 h; ld.shared.b16 h, [$address]; cvt.f32.f16 $result, h; }")
def load_shared_float16(thread: Thread, address: B32) -> F32:
    """Read one float16 from shared memory, as a float32."""
    return thread.read_shared(address, FLOAT16).astype(np.float32)


@instruction("{ .reg .b16 h; ld.shared.b16 h, [$address]; mov.b32 $result, {0, h}; }")
def load_shared_bfloat16(thread: Thread, address: B32) -> F32:
    """Read one bfloat16 from shared memory, as the top half of a float32."""
    return thread.read_shared(address, BFLOAT16).astype(np.float32)


@mark
def load_shared_half(address: int, dtype: DType) -> float:
    """Read one number of either 16-bit type from shared memory, as a float32."""
    return (load_shared_float16 if dtype == FLOAT16 else load_shared_bfloat16)(address)


@cache
def store(space: str, dtype: DType, count: int | None = None) -> Callable[..., Any]:
    """The store to "shared" or "global" memory of one number, or of a tuple of `count`."""
    Address = B32 if space == "shared" else B64
    Value = Annotated[Any, Constraint(LETTERS[dtype], count=count)]
    name = f"st.{space}{_vector(count or 1)}.{'b32' if dtype == WORD else PTX_NAMES[dtype]}"

    @instruction(name + (" [$address], {$value};" if count else " [$address], $value;"))
    def st(thread: Thread, address: Address, value: Value) -> None:  # type: ignore[valid-type]
        """Write up to 16 bytes, to an address that is a multiple of their number."""
        write = thread.write_shared if space == "shared" else thread.write_global
        write(address, np.array(value, ndmin=1).astype(dtype))

    return st


@mark
def store_shared(address: int, word: int) -> None:
    """Write 4 bytes of shared memory."""
    store("shared", WORD)(address, word)


@mark
def store_shared_chunk(address: int, words: tuple[int, ...]) -> None:
    """Write 16 bytes of shared memory."""
    store("shared", WORD, 4)(address, words)


@instruction("st.shared.u16 [$address], $word;")
def store_shared_16_bits(thread: Thread, address: B32, word: B32) -> None:
    """Write the low half of a word to shared memory."""
    thread.write_shared(address, np.array([word]).astype(np.uint16))


@mark
def store_global(address: Any, word: int) -> None:
    """Write 4 bytes of global memory."""
    store("global", WORD)(address, word)


@instruction("ld.shared.v4.b32 {$result}, [$address];")
def load_shared_chunk(thread: Thread, address: B32) -> Chunk:
    """Read 16 bytes of shared memory, as four words."""
    return tuple(np.frombuffer(thread.read_shared(address, _CHUNK), INT32).tolist())


@cache
def load_shared_numbers(dtype: DType, count: int) -> Callable[..., Any]:
    Numbers = Annotated[Any, Constraint(LETTERS[dtype], per_thread=True, count=count)]
    name = f"ld.shared{_vector(count)}.{PTX_NAMES[dtype]}"

    @instruction(name + " {$result}, [$address];", together=WARP)
    def load_numbers(warp: Group, address: EachB32) -> Numbers:
        """Each lane of a warp reads `count` numbers from shared memory, 16 bytes at most."""
        return warp.read_rows(address, count * dtype.itemsize).view(dtype)

    return load_numbers


@instruction("bar.warp.sync -1;", together=WARP)
def sync_warp(warp: Group) -> None:
    """`cuda.syncwarp()`: what a lane did before it, the others see after it."""
    warp.sync()


@instruction(
    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$address], {$r0, $r1, $r2, $r3};",
    needs=SM_90,
    together=WARP,
    variant=lambda text, transposed, **_: text.replace("x4", "x4.trans") if transposed else text,
)
def stmatrix(
    warp: Group,
    address: EachB32,
    r0: EachB32,
    r1: EachB32,
    r2: EachB32,
    r3: EachB32,
    transposed: bool = False,
) -> None:
    """A warp stores four 8×8 matrices of 16-bit numbers, one from each register.

    Row i of a matrix comes from lanes 4i to 4i + 3. Lane 8j + i says where row i of matrix j goes;
    or, if `transposed`, where its column i does.
    """
    matrices = np.array((r0, r1, r2, r3)).astype(WORD).view(np.uint16).reshape(4, 8, 8)
    warp.write_rows(address, (matrices.mT if transposed else matrices).reshape(WARP, 8))


@instruction("fence.proxy.async.shared::cta;", needs=SM_90)
def fence_proxy_async(thread: Thread) -> None:
    """TMA and wgmma reach shared memory by their own path. Show them this thread's writes."""
    thread.publish(barriers_only=False)

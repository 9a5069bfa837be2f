"""`cp.async`: a thread copies 16 bytes from global to shared memory, and does not wait for them."""

import numpy as np

from matmul_book.layouts.hardware import SM_80
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.ptx.instruction import B32, B64, instruction
from matmul_book.ptx.machine import Array, Thread
from matmul_book.ptx.memory import Chunk


def _zero_filled(thread: Thread, source: B64, nbytes: int) -> Array:
    if nbytes == CHUNK:
        return thread.read_global(source, CHUNK)
    if not 0 <= nbytes < CHUNK:
        raise ValueError(f"a copy reads from 0 to {CHUNK} bytes, not {nbytes}")
    chunk, start = np.zeros(CHUNK, np.uint8), 0
    for size in 8, 4, 2, 1:
        if nbytes & size:
            chunk[start : start + size] = thread.read_global(source + start, size)
            start += size
    return chunk


@instruction("cp.async.cg.shared.global.L2::128B [$address], [$source], 16, $nbytes;", needs=SM_80)
def cp_async(thread: Thread, address: B32, source: B64, nbytes: B32) -> None:
    """Start filling 16 bytes at `address`: the first `nbytes` from `source`, the rest with 0."""
    thread.async_copies.start(address, _zero_filled(thread, source, nbytes))


@instruction(
    "{ .reg .pred p; setp.le.s32 p, $room, $used; "
    "cp.async.cg.shared.global.L2::128B [$address], [$source], 16, p; }",
    needs=SM_80,
)
def cp_async_whole(thread: Thread, address: B32, source: B64, used: int, room: B32) -> None:
    """`cp_async` of all 16 bytes if `used < room`, or else of none. It costs less arithmetic."""
    thread.async_copies.start(address, _zero_filled(thread, source, CHUNK * (used < room)))


@instruction(
    "{ .reg .pred p; setp.le.s32 p, $room, $used; "
    "cp.async.ca.shared.global.L2::128B [$address], [$source], $size, p; }",
    needs=SM_80,
)
def cp_async_piece(
    thread: Thread, address: B32, source: B64, used: int, room: B32, size: int
) -> None:
    """`cp_async_whole` through L1, of 4, 8 or 16 bytes, at addresses that are multiples of that."""
    piece = thread.read_global(source, size) if used < room else np.zeros(size, np.uint8)
    thread.async_copies.start(address, piece)


@instruction("cp.async.commit_group;", needs=SM_80)
def cp_async_commit(thread: Thread) -> None:
    """Close a group round this thread's copies since the last commit. It may be empty."""
    thread.async_copies.commit()


@instruction("cp.async.wait_group $pending;", needs=SM_80)
def cp_async_wait(thread: Thread, pending: int) -> None:
    """Sleep until at most the `pending` newest of this thread's groups are unfinished."""
    thread.async_copies.wait(pending)


@instruction(
    # A chunk that is cut short comes byte by byte, last first. LLVM's quotation mark is \22.
    r"""{
    .reg .pred p; .reg .b32 left, byte; .reg .b64 at;
    mov.b32 $$0, 0; mov.b32 $$1, 0; mov.b32 $$2, 0; mov.b32 $$3, 0;
    setp.eq.u32 p, $nbytes, 16;
    @p ld.global.v4.b32 {$result}, [$source];
    and.b32 left, $nbytes, 15;
    MORE: .pragma \22nounroll\22;
    setp.eq.u32 p, left, 0; @p bra DONE;
    sub.u32 left, left, 1; cvt.u64.u32 at, left; add.u64 at, at, $source; ld.global.u8 byte, [at];
    shf.l.wrap.b32 $$3, $$2, $$3, 8; shf.l.wrap.b32 $$2, $$1, $$2, 8;
    shf.l.wrap.b32 $$1, $$0, $$1, 8; mad.lo.u32 $$0, $$0, 256, byte;
    bra MORE;
    DONE:
    }"""
)
def load_zero_filled(thread: Thread, source: B64, nbytes: B32) -> Chunk:
    """The same 16 bytes as `cp_async` would copy, but into registers. Any GPU can do this."""
    return tuple(_zero_filled(thread, source, nbytes).view(np.int32).tolist())


@instruction(
    "{ .reg .pred p; setp.gt.s32 p, $room, $used; mov.b32 $$0, 0; mov.b32 $$1, 0; "
    "mov.b32 $$2, 0; mov.b32 $$3, 0; @p ld.global.v4.b32 {$result}, [$source]; }"
)
def load_whole(thread: Thread, source: B64, used: int, room: B32) -> Chunk:
    """The same 16 bytes as `cp_async_whole` would copy, but into registers."""
    return tuple(_zero_filled(thread, source, CHUNK * (used < room)).view(np.int32).tolist())


@instruction(
    "{ .reg .pred p; setp.gt.s32 p, $room, $used; mov.b32 $result, 0; "
    "@p ld.global.L2::128B.u16 $result, [$source]; }",
    needs=SM_80,
)
def load_16_bits(thread: Thread, source: B64, used: int, room: B32) -> B32:
    """`load_whole` of 2 bytes, which are too few for `cp.async`."""
    return int(thread.read_global(source, 2).view(np.uint16)[0]) if used < room else 0

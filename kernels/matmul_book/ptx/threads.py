"""Who a thread is, whom it waits for, how many registers it has, and what time it is.

`griddepcontrol` is programmatic dependent launch: a kernel sets itself up while the one before it
finishes. The simulator runs one kernel at a time, but checks that the wait is there.
"""

import itertools

import numpy as np

from matmul_book.layouts.hardware import SETMAXNREG, SM_90, WARP, WARPGROUP
from matmul_book.ptx.instruction import B32, EachB32, EachF32, EachF64, instruction
from matmul_book.ptx.machine import Group, Thread

_readings = itertools.count(1)


@instruction("shfl.sync.idx.b32 $result, $value, 0, 31, -1;", together=WARP)
def broadcast(warp: Group, value: EachB32) -> EachB32:
    """Every lane receives lane 0's value."""
    return [value[0]] * WARP


@instruction("shfl.sync.idx.b32 $result, $value, $lane, 31, -1;", together=WARP)
def read_lane(warp: Group, value: EachF32, lane: EachB32) -> EachF32:
    """Each lane receives the float32 `value` of the lane that it names."""
    return [value[source % WARP] for source in lane]


@instruction("shfl.sync.bfly.b32 $result, $value, $mask, 31, -1;", together=WARP)
def exchange(warp: Group, value: EachF32, mask: int) -> EachF32:
    """Lane i receives the float32 of lane `i ^ mask`."""
    return list(np.array(value, np.float32)[np.arange(WARP) ^ mask])


@instruction(
    "{ .reg .b32 l, h; mov.b64 {l, h}, $value; shfl.sync.bfly.b32 l, l, $mask, 31, -1; "
    "shfl.sync.bfly.b32 h, h, $mask, 31, -1; mov.b64 $result, {l, h}; }",
    together=WARP,
)
def exchange_float64(warp: Group, value: EachF64, mask: int) -> EachF64:
    """`exchange`, for each half of a float64."""
    return list(np.array(value, np.float64)[np.arange(WARP) ^ mask])


@instruction(
    "{ .reg .pred p; elect.sync _|p, -1; selp.b32 $result, 1, 0, p; }", needs=SM_90, together=WARP
)
def elect(warp: Group) -> EachB32:
    """1 in one lane, the same one every time, and 0 in the others."""
    return [int(lane == 0) for lane in range(WARP)]


@instruction("bar.sync $barrier, $threads;")
def named_barrier(thread: Thread, barrier: B32, threads: int) -> None:
    """`syncthreads` for part of a block. There are 16 barriers.

    `syncthreads` uses number 0, `sync_warpgroup` those from 1 on, and `RoundRobin` those from 9 on.
    """
    thread.meet(barrier, threads)


@instruction("bar.arrive $barrier, $threads;")
def named_barrier_arrive(thread: Thread, barrier: B32, threads: int) -> None:
    """Count as one of a named barrier's `threads`, and carry on without waiting for the rest."""
    thread.meet(barrier, threads, waits=False)


@instruction("setmaxnreg.dec.sync.aligned.u32 $count;", needs=SETMAXNREG, together=WARPGROUP)
def setmaxnreg_dec(warpgroup: Group, count: int) -> None:
    """Keep `count` registers a thread, and give the rest to the block's pool."""
    warpgroup.resize_registers(count, grow=False)


@instruction("setmaxnreg.inc.sync.aligned.u32 $count;", needs=SETMAXNREG, together=WARPGROUP)
def setmaxnreg_inc(warpgroup: Group, count: int) -> None:
    """Grow to `count` registers a thread, waiting until the pool has them."""
    warpgroup.resize_registers(count, grow=True)


@instruction("mov.u32 $result, %tid.x;", pure=True)
def thread_index(thread: Thread) -> B32:
    """`cuda.threadIdx.x`."""
    return thread.x


@instruction("mov.u32 $result, %smid;")
def multiprocessor_index(thread: Thread) -> B32:
    """Which multiprocessor this thread is on. The simulator has just one."""
    return 0


@instruction("griddepcontrol.wait;", needs=SM_90)
def wait_for_previous_kernel(thread: Thread) -> None:
    """Wait until the kernel before this one has ended, and its writes can be seen."""
    thread.wait_for_previous_kernel()


@instruction("griddepcontrol.launch_dependents;", needs=SM_90)
def let_next_kernel_start(thread: Thread) -> None:
    """Once every block has said so, the next kernel may start, if launched with `overlap`."""


@instruction("mov.u32 $result, %clock;")
def clock(thread: Thread) -> B32:
    """The low 32 bits of a cycle count. The simulator has no time, and just counts the readings."""
    return next(_readings)

"""Times launches on a caller's own arrays, and undoes what they did. It needs only the driver.

Call both functions with the GPU current: see `driver.using`.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence

from cuda.bindings import driver as cu

from matmul_book.gpu.driver import Allocation, _ok, synchronize
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.strides import span

Work = Callable[[], object]

_TIMES_L2 = 4


def saved(arrays: Iterable[DeviceArray], gpu: Gpu, stream: int) -> Work:
    """Copy these arrays' memory. Returns a function that puts it back, in the stream's order."""
    spans = {(first, end - first) for first, end in map(span, arrays) if end > first}
    copies = [(first, nbytes, Allocation(gpu.ordinal, nbytes)) for first, nbytes in spans]
    for first, nbytes, copy in copies:
        _ok(cu.cuMemcpyAsync(copy.pointer, first, nbytes, stream))

    def restore() -> None:
        for first, nbytes, copy in copies:
            _ok(cu.cuMemcpyAsync(first, copy.pointer, nbytes, stream))

    return restore


def microseconds(
    works: Sequence[Work], restore: Work, gpu: Gpu, stream: int, samples: int = 7
) -> list[float]:
    """The GPU's median time for each, taken by turns. `restore` follows every run.

    Each run starts with L2 flushed. That keeps the GPU busy while the host queues the run, so the
    host's time is left out.
    """
    flush_bytes = _TIMES_L2 * gpu.l2_bytes
    flush = Allocation(gpu.ordinal, flush_bytes)
    start, end = (_ok(cu.cuEventCreate(0)) for _ in range(2))

    def once(work: Work) -> float:
        _ok(cu.cuMemsetD8Async(flush.pointer, 0, flush_bytes, stream))
        _ok(cu.cuEventRecord(start, stream))
        try:
            work()
            _ok(cu.cuEventRecord(end, stream))
        finally:
            restore()
        synchronize(stream)
        return 1e3 * float(_ok(cu.cuEventElapsedTime(start, end)))

    try:
        turns = [[once(work) for work in works] for _ in range(samples)]
    finally:
        cu.cuEventDestroy(start)
        cu.cuEventDestroy(end)
    return [statistics.median(times) for times in zip(*turns, strict=True)]

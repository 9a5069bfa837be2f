"""Times bare launches in the benchmark's bursts, and finds how fast the clock ran meanwhile."""

import math
import statistics
import time
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.benchmark.timing import Regime, graph_of, import_torch, seconds
from matmul_book.dispatch.launches import with_views
from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.strides import GlobalArray
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.threads import clock, multiprocessor_index
from matmul_book.running import run

# The benchmark's bursts, with fewer of them and shorter rests. Only the tensor cores need a rest.
RESTED, UNRESTED = Regime(0.003, 0.012, 3), Regime(0.001, 0.0, 3)
_POOL_BYTES = 2**32
_ALIGNMENT = 512  # as PyTorch's own tensors have
_MOST_MULTIPROCESSORS = 256


@cuda.jit
def stamp_clocks(g_clocks: GlobalArray) -> None:
    g_clocks[multiprocessor_index()] = clock()


def stamping(clocks: Any) -> Launch:
    """There are enough blocks for every multiprocessor to get one."""
    return Launch(stamp_clocks, 4 * _MOST_MULTIPROCESSORS, 256, (clocks,))


class Pool:
    """Normal random numbers on the card. Each array is cut from the stretch after the last one."""

    def __init__(self) -> None:
        self.at = 0
        self._numbers = cache(self._drawn)

    @staticmethod
    def _drawn(dtype: str) -> Any:
        torch = import_torch()
        kind, generator = getattr(torch, dtype), torch.Generator("cuda").manual_seed(0)
        count, drawn = _POOL_BYTES // kind.itemsize, kind if kind.itemsize > 1 else torch.bfloat16
        return torch.randn(count, device="cuda", dtype=drawn, generator=generator).to(kind)

    def take(self, shape: tuple[int, ...], dtype: str) -> Any:
        numbers, size = self._numbers(dtype), math.prod(shape)
        nbytes = size * numbers.element_size()
        start = self.at if self.at + nbytes <= _POOL_BYTES else 0
        self.at = start + nbytes + -nbytes % _ALIGNMENT
        first = start // numbers.element_size()
        return numbers[first : first + size].view(shape)


def graph_for(launches: Sequence[Launch]) -> Any:
    """A CUDA graph of these launches of one kernel, one after another."""
    from matmul_book.gpu.compiler.compile import compile_launch
    from matmul_book.gpu.launch import prepare

    torch, gpu = import_torch(), find_gpu()
    compiled = compile_launch(with_views(launches[0]), gpu.arch)
    ready = {x: prepare(with_views(x), gpu, compiled) for x in dict.fromkeys(launches)}

    def start(launch: Launch) -> None:
        ready[launch].start(torch.cuda.current_stream().cuda_stream)

    return graph_of([partial(start, x) for x in launches])


def time_graph(graph: Any, launches: int, regime: Regime) -> dict[str, float]:
    """The medians of the time of one launch, and of the multiprocessors' clock rate.

    With no rests the samples are too short for the rate, so it is left out.
    """
    torch = import_torch()
    replays = max(1, int(regime.sample_seconds / seconds(graph.replay)))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    clocks = torch.zeros(2, _MOST_MULTIPROCESSORS, dtype=torch.int32, device="cuda")
    before, after = map(stamping, clocks)
    times, rates = [], []
    for _ in range(regime.samples):
        time.sleep(regime.rest_seconds)
        graph.replay()  # warms up, and keeps the GPU busy while the rest is queued
        run(before, backend="gpu")
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        run(after, backend="gpu")
        first, last = clocks.cpu().numpy()
        times.append(1e3 * start.elapsed_time(end))
        rates.append(np.median((last - first)[(first != 0) & (last != 0)]) / times[-1] / 1e3)
    each = statistics.median(times) / replays / launches
    ghz = {"ghz": round(float(statistics.median(rates)), 3)} if regime.rest_seconds else {}
    return {"microseconds": float(f"{each:.4g}"), **ghz}

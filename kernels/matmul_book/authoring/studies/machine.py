"""The card itself: how long each memory takes to answer, and how much it can deliver.

Each study is a small kernel in plain Numba. Its result is checked, so no work can be left out.
"""

import statistics
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark.cases import Bare
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import graph_of, import_torch, seconds
from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.hardware import LINE_BYTES, MAX_BLOCK_THREADS, WARP
from matmul_book.layouts.strides import GlobalArray
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.threads import clock
from matmul_book.running import run

_HOPS = 4001
_WORDS_IN_A_LINE = LINE_BYTES // 4
_MOST_WARMING_HOPS = 2**19  # 64 MB of cache lines, which is more than L2 holds
_SHARED_WORDS = 4096
_DRAM_WORDS, _L2_WORDS = 2**28, 2**22
_MOST_WARPS = 64  # on one multiprocessor
_IN_FLIGHT = 8


@cuda.jit
def chase(g_next: GlobalArray, g_out: GlobalArray, warming: int, hops: int) -> None:
    """Each load's address is the last one's result, so no two overlap."""
    at = np.uint32(0)
    for _ in range(warming):
        at = np.uint32(g_next[at])
    start = clock()
    for _ in range(hops):
        at = np.uint32(g_next[at])
    g_out[0] = at
    g_out[1] = clock() - start


@cuda.jit
def chase_shared(g_next: GlobalArray, g_out: GlobalArray, warming: int, hops: int) -> None:
    s_next = cuda.shared.array(_SHARED_WORDS, np.uint32)
    for i in range(_SHARED_WORDS):
        s_next[i] = g_next[i]
    at = np.uint32(0)
    start = clock()
    for _ in range(hops):
        at = s_next[at]
    g_out[0] = at
    g_out[1] = clock() - start


def _reader(in_flight: int) -> Any:
    @cuda.jit
    def read(g_x: GlobalArray, g_sums: GlobalArray, stride: int, turns: int) -> None:
        """Neighbouring threads read words `stride` apart, and go round `g_x` again and again."""
        last, step = np.uint32(g_x.shape[0] - 1), np.uint32(cuda.gridsize(1) * stride)
        at, total = np.uint32(cuda.grid(1) * stride), np.float32(0)
        turn = 0
        while turn < turns:
            for i in range(in_flight):
                total += g_x[np.uint32((at + i * step) & last)]
            at = np.uint32(at + in_flight * step)
            turn += 1 if total > 0 else turns  # the next turn's loads must wait for these
        g_sums[cuda.grid(1)] = total

    return read


_READERS = {count: _reader(count) for count in (1, _IN_FLIGHT)}


@cuda.jit
def read_shared(g_x: GlobalArray, g_sums: GlobalArray, stride: int, turns: int) -> None:
    s_x = cuda.shared.array(2 * _SHARED_WORDS, np.float32)
    for i in range(cuda.threadIdx.x, len(s_x), cuda.blockDim.x):
        s_x[i] = g_x[i]
    cuda.syncthreads()
    total = np.float32(0)
    for turn in range(turns):
        at = np.uint32((cuda.threadIdx.x * stride + turn * WARP) & (_SHARED_WORDS - 1))
        for i in range(_IN_FLIGHT):
            total += s_x[at + i * _SHARED_WORDS // _IN_FLIGHT]
    g_sums[cuda.grid(1)] = total


@cuda.jit
def branch(g_x: GlobalArray, g_sums: GlobalArray, together: int, turns: int) -> None:
    """Runs of `together` threads take one side of a branch and the other by turns."""
    one, total = g_x[0], np.float32(0)
    if cuda.threadIdx.x // together % 2:
        for _ in range(turns):
            for _ in range(_IN_FLIGHT):
                total += one
    else:
        for _ in range(turns):
            for _ in range(_IN_FLIGHT):
                total = total * one + one
    g_sums[cuda.grid(1)] = total


def _compiled(kernels: list[Any], dtype: type, threads: list[int]) -> list[Bare]:
    arrays: Any = np.empty((2, _SHARED_WORDS), dtype)
    return [Bare(Launch(x, 1, block, (*arrays, 1, 1))) for x in kernels for block in threads]


def _cycles_a_load(kernel: Any, nbytes: int) -> float:
    """One thread follows a random cycle through every cache line of `nbytes`."""
    torch, lines = import_torch(), nbytes // LINE_BYTES
    path = np.append(0, 1 + np.random.default_rng(0).permutation(lines - 1)) * _WORDS_IN_A_LINE
    links = torch.zeros(nbytes // 4, dtype=torch.int32, device="cuda")
    links[torch.from_numpy(path).cuda()] = torch.from_numpy(np.roll(path, -1)).int().cuda()
    out = torch.zeros(2, dtype=torch.int32, device="cuda")
    warming = min(lines, _MOST_WARMING_HOPS)
    run(Launch(kernel, 1, 1, (links, out, warming, _HOPS)), backend="gpu")
    end, cycles = out.tolist()
    if end != path[(warming + _HOPS) % lines]:
        raise AssertionError(f"the chase through {nbytes:,} bytes lost its way")
    return round(cycles / _HOPS, 1)


@study(lambda: _compiled([chase_shared, chase], np.int32, [1]))
def latencies(_: Any) -> Rows:
    """Cycles from one load to the next, with the instruction or two that make its address."""
    sizes = [2**i for i in range(14, 30)]
    trials = [("shared", chase_shared, 4 * _SHARED_WORDS), *(("global", chase, x) for x in sizes)]
    return [
        {"memory": memory, "bytes": nbytes, "cycles": _cycles_a_load(kernel, nbytes)}
        for memory, kernel, nbytes in trials
    ]


def _seconds(kernel: Any, words: int, warps: int, option: int, turns: int, each: int) -> float:
    """For `warps` on each multiprocessor. Every thread must sum `turns * each` ones."""
    torch, threads = import_torch(), warps * WARP * find_gpu().multiprocessors
    ones, sums = torch.ones(words, device="cuda"), torch.zeros(threads, device="cuda")
    block = min(warps * WARP, MAX_BLOCK_THREADS)
    launch = Launch(kernel, threads // block, block, (ones, sums, option, turns))
    graph = graph_of([lambda: run(launch, backend="gpu")])
    took = statistics.median(seconds(graph.replay, 2) for _ in range(3))
    if not (sums == turns * each).all():
        raise AssertionError(f"{kernel.py_func.__name__} did not add up all that it should")
    return took


def _read(memory: str, warps: int, in_flight: int, stride: int) -> dict[str, Any]:
    """The rate counts the bytes that the threads asked for, not the sectors that were moved."""
    kernel = read_shared if memory == "shared" else _READERS[in_flight]
    words = {"shared": 2 * _SHARED_WORDS, "L2": _L2_WORDS, "DRAM": _DRAM_WORDS}[memory]
    each_turn = warps * WARP * find_gpu().multiprocessors * in_flight
    least = 1024 // stride if memory == "shared" else 32  # so that starting the kernel is a trifle
    turns = max(least, _DRAM_WORDS // stride // each_turn)
    took = _seconds(kernel, words, warps, stride, turns, in_flight)
    settings = {"memory": memory, "warps": warps, "in_flight": in_flight, "stride": stride}
    return settings | {"tb_per_s": float(f"{4 * each_turn * turns / took / 1e12:.3g}")}


_POWERS = [2**i for i in range(6)]


@study(
    lambda: _compiled([read_shared, *_READERS.values()], np.float32, [WARP * x for x in _POWERS])
)
def bandwidths(_: Any) -> Rows:
    """Each memory at its best; DRAM with fewer warps; and DRAM and shared memory with a stride."""
    trials = [("L2", _MOST_WARPS, _IN_FLIGHT, 1)]
    trials += [("DRAM", warps, count, 1) for count in _READERS for warps in (*_POWERS, _MOST_WARPS)]
    strides = sorted([*_POWERS, 3, 9, 17])
    trials += [("DRAM", _MOST_WARPS, _IN_FLIGHT, stride) for stride in strides[1:]]
    trials += [("shared", _MOST_WARPS, _IN_FLIGHT, stride) for stride in strides]
    return [_read(*trial) for trial in trials]


@study(lambda: _compiled([branch], np.float32, [MAX_BLOCK_THREADS]))
def divergence(_: Any) -> Rows:
    """The same additions, with the branch between warps and then inside each."""
    took = {x: _seconds(branch, 1, _MOST_WARPS, x, 2048, _IN_FLIGHT) for x in (WARP, WARP // 2, 1)}
    return [{"together": x, "seconds": float(f"{t:.4g}")} for x, t in took.items()]

"""Exercises whose answer is a kernel. Each runs it in the simulator, under several schedules."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.checking import check
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32, DType
from matmul_book.parts import Launch, TensorMap
from matmul_book.running import simulate
from matmul_book.simulator.trace import Trace

_SEEDS = range(3)


def _numbers(shape: tuple[int, ...], dtype: DType = FLOAT16) -> Any:
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def _produces(want: Any, launch: Callable[[Any], Launch]) -> Trace:
    """`launch(out)` must leave `want` in `out`."""
    for seed in _SEEDS:
        out = np.full_like(want, np.nan)
        trace = simulate(launch(out), seed=seed)
        if (wrong := np.argwhere(out != want)).size:
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{len(wrong):,} of {want.size:,} elements are wrong. The first is "
                f"{list(at)}, which is {out[at]} and should be {want[at]}."
            )
    return trace


def _multiplies(kernel: Any, version: Version, m: int, n: int, k: int) -> Trace:
    """`kernel` takes the place of `version`'s own."""
    a, b = _numbers((m, k)), _numbers((k, n))
    for seed in _SEEDS:
        c = np.zeros((m, n), FLOAT16)
        trace = simulate(replace(version.launch(a, b, c), kernel=kernel), seed=seed)
        check(c, a, b)
    return trace


def _demand(condition: Any, complaint: str) -> None:
    if not condition:
        raise AssertionError(f"The numbers are right, but {complaint}.")


def _uses(trace: Trace, kind: str) -> bool:
    return any(event.kind == kind for event in trace.events)


def double(kernel: Any) -> str:
    x = _numbers((100,), FLOAT32)
    _produces(2 * x, lambda out: Launch(kernel, 4, 32, (x, out)))
    return "128 threads ran, and the last 28 found nothing to do."


def plain_product(kernel: Any) -> str:
    _multiplies(kernel, configure("v0", tile=4), 5, 7, 6)
    return "That is a GPU matmul. The rest of the book makes it fast."


def reverse(kernel: Any) -> str:
    x = np.arange(64, dtype=FLOAT32)
    _produces(x[::-1].copy(), lambda out: Launch(kernel, 1, 64, (x, out)))
    return "Every thread has written before any thread reads."


def popcount(function: Any) -> str:
    @cuda.jit
    def kernel(g_x: Any, g_out: Any) -> None:
        g_out[cuda.threadIdx.x] = function(g_x[cuda.threadIdx.x])

    x = np.array([0, 7, 256, -1], np.int32)
    _produces(np.array([0, 3, 1, 32], FLOAT32), lambda out: Launch(kernel, 1, 4, (x, out)))
    text = "".join(function.instruction.text.split())
    _demand(text.startswith("popc.b32$result,$") and text.endswith(";"), "its PTX is not popc.b32")
    return "One definition now serves the compiler and the simulator."


def wmma_loop(kernel: Any) -> str:
    a, b = _numbers((16, 64)), _numbers((64, 16))
    _produces(a.astype(FLOAT32) @ b, lambda out: Launch(kernel, 1, 32, (a, b, out)))
    return "The accumulator stayed in registers for all four steps, as it will in V1."


def transpose(kernel: Any) -> str:
    x = _numbers((32, 32), FLOAT32)
    trace = _produces(x.T.copy(), lambda out: Launch(kernel, 1, 32, (x, out)))
    _demand(trace.banks(), "they must go through shared memory")
    for line, use in trace.banks().items():
        _demand(not use.conflicts, f"`{line.text}` takes {use.turns} turns, not {use.fewest}")
    return "With 33 words a row, a column visits all 32 banks."


def two_tiles(kernel: Any) -> str:
    x = _numbers((16, 64))
    want = (x[:8] + x[8:]).astype(FLOAT32)
    _produces(want, lambda out: Launch(kernel, 1, 64, (TensorMap(x, (8, 64)), out)))
    return "The second load ends phase 1, and nobody is still reading when it starts."


def v1_loop(kernel: Any) -> str:
    trace = _multiplies(kernel, configure("v1", tile_n=32, tile_k=32), 136, 32, 88)
    _demand(_uses(trace, "wgmma"), "no wgmma ran")
    return "Load, wait, multiply, wait: you have written V1."


def consumer(kernel: Any) -> str:
    trace = _multiplies(kernel, configure("v2", tile_n=32, tile_k=16, stages=3), 128, 32, 128)
    _demand(_uses(trace, "wgmma"), "no wgmma ran")
    return "The ring went round more than twice, with no race and no deadlock."


def one_slice(kernel: Any) -> str:
    a, b = _numbers((64, 16)), _numbers((16, 64))
    maps = TensorMap(a, a.shape), TensorMap(b, b.shape)
    want = (a.astype(FLOAT32) @ b).astype(FLOAT16)
    _produces(want, lambda out: Launch(kernel, 1, 128, (*maps, TensorMap(out, out.shape))))
    return "Write, fence, barrier, store, commit, wait."


def whole_v4(kernel: Any) -> str:
    version = configure("v4", tile_n=48, tile_k=16, stages=3, group=2)
    trace = _multiplies(kernel, version, 264, 56, 120)
    _demand(_uses(trace, "wgmma") and _uses(trace, "store"), "it must use wgmma and TMA stores")
    loaders, multipliers = (
        {event.warpgroup for event in trace.events if event.kind == kind}
        for kind in ("load", "wgmma")
    )
    _demand(not loaders & multipliers, "a warpgroup of its own should do the loading")
    return "Ragged edges, a short last group and a ring that laps: you have written V4."

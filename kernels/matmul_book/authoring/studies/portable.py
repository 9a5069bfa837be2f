"""The portable ladder against the most that `mma.sync` can do. All of it is in float16."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from numba import cuda

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark.cases import Bare, Case
from matmul_book.benchmark.results import BARE, CUBLAS, FED, Rows
from matmul_book.benchmark.timing import (
    BURST,
    by_turns,
    compare,
    import_torch,
    make_inputs,
    medians,
)
from matmul_book.dispatch.gemm.api import compute
from matmul_book.dispatch.gemm.request import Request
from matmul_book.dispatch.operands import take
from matmul_book.gpu.probe import ARCH_VARIABLE, find_gpu
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, HOPPER, SM_75, SM_80
from matmul_book.layouts.strides import GlobalArray, Strided
from matmul_book.parts import (
    Launch,
    TiledMatrix,
    WarpTiling,
    copy_tile,
    shared_tile,
    store_pairs,
    warp_mma,
    zero_warp_accumulator,
)
from matmul_book.parts.warp_product import load_slice, multiply_slice

SHAPE = (4096, 4096, 4096)
_VERSIONS, _PATHS = ("p1", "p2", "p3"), (HOPPER, SM_80, SM_75)
_STEPS = 512
_BLOCKS_EACH = 2  # for each multiprocessor: all that its registers hold


@cuda.jit
def bare_loop(
    g_a: TiledMatrix, g_b: TiledMatrix, g_c: GlobalArray, steps: int, cfg: WarpTiling
) -> None:
    """`steps` times the product of one pair of tiles, from fragments that stay in registers."""
    s_a, s_b = shared_tile(g_a), shared_tile(g_b)
    copy_tile(s_a, g_a, 0, 0, cfg.threads)
    copy_tile(s_b, g_b, 0, 0, cfg.threads)
    cuda.syncthreads()
    first, second = load_slice(cfg.warps, s_a, s_b, 0), load_slice(cfg.warps, s_a, s_b, 1)
    r_acc = zero_warp_accumulator(cfg.warps)
    for _ in range(steps):
        r_acc = multiply_slice(multiply_slice(r_acc, first), second)
    store_pairs(g_c, cuda.blockIdx.x * cfg.tile_m, 0, r_acc)


@cuda.jit
def fed_loop(
    g_a: TiledMatrix, g_b: TiledMatrix, g_c: GlobalArray, steps: int, cfg: WarpTiling
) -> None:
    """The same, with the fragments loaded from shared memory every time."""
    s_a, s_b = shared_tile(g_a), shared_tile(g_b)
    copy_tile(s_a, g_a, 0, 0, cfg.threads)
    copy_tile(s_b, g_b, 0, 0, cfg.threads)
    r_acc = zero_warp_accumulator(cfg.warps)
    for _ in range(steps):
        cuda.syncthreads()  # or the assembler could load the fragments once, before the loop
        r_acc = warp_mma(r_acc, s_a, s_b)
    store_pairs(g_c, cuda.blockIdx.x * cfg.tile_m, 0, r_acc)


LOOPS = {BARE: (bare_loop, WarpTiling(128, 128, 32)), FED: (fed_loop, WarpTiling(128, 128, 64))}


def loop_launch(name: str, a: Strided, b: Strided, c: Strided, steps: int) -> Launch:
    """Each tile's worth of the rows of `c` becomes `steps * a @ b`."""
    kernel, cfg = LOOPS[name]
    tiles = TiledMatrix(a, (cfg.tile_m, cfg.tile_k)), TiledMatrix(b, (cfg.tile_k, cfg.tile_n))
    return Launch(kernel, c.shape[0] // cfg.tile_m, cfg.threads, (*tiles, c, steps, cfg))


def _loop_shapes(name: str, multiprocessors: int) -> list[tuple[int, int]]:
    m, n, k = LOOPS[name][1].tile_shape
    return [(m, k), (k, n), (_BLOCKS_EACH * multiprocessors * m, n)]


def _time_loop(name: str) -> float:
    """TFLOP/s in bursts, on random numbers, with every multiprocessor full to the end."""
    from matmul_book.gpu.launch import prepare

    torch, gpu, (m, n, k) = import_torch(), find_gpu(), LOOPS[name][1].tile_shape
    blocks = _BLOCKS_EACH * gpu.multiprocessors
    a, b, c = (
        torch.randn(shape, device="cuda", dtype=torch.float16)
        for shape in _loop_shapes(name, gpu.multiprocessors)
    )
    g_a, g_b, g_c = (take(name, x).view for x in (a, b, c))
    prepared = prepare(loop_launch(name, g_a, g_b, g_c, _STEPS), gpu)
    work = partial(prepared.start, torch.cuda.current_stream().cuda_stream)
    work()
    exact = (a.double() @ b.double()).repeat(blocks, 1)
    if not torch.allclose(c.double() / _STEPS, exact, rtol=0.01, atol=0.01):
        raise AssertionError(f"the loop of {name} is wrong, so it was not timed")
    took = medians(by_turns({name: work}, BURST))[name]
    return float(f"{2 * m * n * k * _STEPS * blocks / took / 1e12:.4g}")


def _as(arch: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Do `work` with the GPU standing in for a card of that architecture."""
    with patch.dict(os.environ, {ARCH_VARIABLE: arch}):
        return work(*args, **kwargs)


def _planned_afresh(version: str, a: Any, b: Any, out: Any) -> None:
    """`matmul` would replay the launch that it made for the first architecture."""
    compute(Request.of(a, b, out), version, "gpu")


def _runs() -> list[Case | Bare]:
    runs: list[Case | Bare] = []
    for arch in _PATHS:
        runs += [Case(version, SHAPE, dtype="float16", arch=arch) for version in _VERSIONS]
        for name in LOOPS:
            a, b, c = (
                np.empty(shape, np.float16) for shape in _loop_shapes(name, H100_MULTIPROCESSORS)
            )
            runs.append(Bare(loop_launch(name, a, b, c, _STEPS), arch))
    return runs


@study(_runs)
def mma_ceiling(_: Any) -> Rows:
    """P1 to P3 and the two loops, as this card's own code and as that of earlier ones."""
    paths = list(map(str, _PATHS))
    contenders = {
        f"{path} {version}": partial(_as, path, _planned_afresh, version)
        for path in paths
        for version in _VERSIONS
    }
    speeds = medians(compare(contenders, make_inputs(SHAPE, dtype="float16"), BURST))
    cublas = speeds.pop(CUBLAS)
    speeds |= {f"{path} {name}": _as(path, _time_loop, name) for path in paths for name in LOOPS}
    return [
        dict(zip(("path", "kernel"), label.split(" ", 1), strict=True))
        | {"shape": list(SHAPE), "tflops": speed, "cublas": cublas}
        for label, speed in speeds.items()
    ]

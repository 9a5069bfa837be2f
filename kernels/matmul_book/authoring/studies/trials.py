"""Launches on which to try the estimate. A row of results says all that it takes to remake one."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from matmul_book.authoring.studies import trial_kernels as kernels
from matmul_book.authoring.studies.trial_kernels import Padding, Ring
from matmul_book.ladder.editing import edit
from matmul_book.ladder.versions import ATTENTION_VERSIONS, VERSIONS, configure
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, WARP, WARPGROUP
from matmul_book.parts import Launch, Raster, TensorMap

New = Callable[[tuple[int, ...], str], Any]  # makes an array of this shape and type
Sides = tuple[int, ...]

_HALF, _SINGLE = "bfloat16", "float32"
_WITHOUT = {  # the edits that take an idea out of a version
    "late release": [("min(1, self.stages - 1)", "0")],
    "ping-pong": [("ping_pong.wait_for_turn()", "pass"), ("ping_pong.end_turn()", "pass")],
}


class Trial(NamedTuple):
    """After the launch, `result` should be `right(*inputs)`, with NumPy's arrays or PyTorch's."""

    launch: Launch
    inputs: tuple[Any, ...]
    result: Any
    right: Callable[..., Any]
    operations: int = 0


def trial_of(row: Mapping[str, Any], given: New = np.empty, blank: New = np.empty) -> Trial:
    """The launch of a row's `kernel`, `settings` and `shape`. `given` makes its inputs."""
    return _FAMILIES[row["kernel"]](given, blank, tuple(row["shape"]), **row["settings"])


def _product(a: Any, b: Any) -> Any:
    return a @ b


def _factors(given: New, shape: Sides, b_order: str, dtype: str = _HALF) -> tuple[Any, Any]:
    m, n, k = shape
    return given((m, k), dtype), given((k, n), dtype) if b_order == "C" else given((n, k), dtype).T


@cache
def _version(name: str, without: str | None = None, **settings: int) -> Any:
    version = configure(name, **settings)
    for old, new in _WITHOUT[without] if without else ():
        version = edit(version, old, new)
    return version


def _ladder(name: str, given: New, blank: New, shape: Sides, **settings: Any) -> Trial:
    (a, b), c = _factors(given, shape, settings.pop("b_order", "C")), blank(shape[:2], _HALF)
    launch = _version(name, **settings).launch(a, b, c)
    return Trial(launch, (a, b), c, _product, 2 * math.prod(shape))


def _attention(
    name: str, given: New, blank: New, shape: Sides, causal: bool, **settings: Any
) -> Trial:
    """The shape is (heads, length, depth). Only the last head is checked."""

    def right(q: Any, k: Any, v: Any) -> Any:
        weights = math.e ** (q @ k.T / shape[2] ** 0.5)
        ones = weights * 0 + 1
        weights = weights * (ones.cumsum(0) >= ones.cumsum(1)) if causal else weights
        return weights / weights.sum(1)[:, None] @ v

    q, k, v, out = (new(shape, _HALF) for new in (given, given, given, blank))
    version = _version(name, **settings)
    launch, operations = version.launch(q, k, v, out, causal), 4 * math.prod(shape) * shape[1]
    return Trial(launch, (q[-1], k[-1], v[-1]), out[-1], right, operations)


def _maps(cfg: Ring, a: Any, *others: Any) -> tuple[TensorMap, ...]:
    of_others = (TensorMap(x, (cfg.tile_k, cfg.tile_n)) for x in others)
    return TensorMap(a, (64 * cfg.consumers, cfg.tile_k)), *of_others


def _tiles(cfg: Ring, shape: Sides) -> tuple[int, int]:
    return ceil_div(shape[0], 64 * cfg.consumers), ceil_div(shape[1], cfg.tile_n)


def _prefetching(given: New, blank: New, shape: Sides, dtype: str, **settings: int) -> Trial:
    cfg, c = Ring(**settings), blank(shape[:2], _HALF)
    a, b = _factors(given, shape, "F", dtype)
    grid, threads = _tiles(cfg, shape)[::-1], WARPGROUP * cfg.consumers
    launch = Launch(kernels.prefetching, grid, threads, (*_maps(cfg, a, b), c, cfg))
    return Trial(launch, (a, b), c, _product, 2 * math.prod(shape))


def _silu(x: Any) -> Any:
    return x / (1 + math.e ** -x.clip(-80, 80))


def _gated(given: New, blank: New, shape: Sides, **settings: int) -> Trial:
    def right(a: Any, gate: Any, up: Any) -> Any:
        return _silu(a @ gate) * (a @ up)

    cfg, c = Ring(**settings), blank(shape[:2], _HALF)
    inputs = *_factors(given, shape, "C"), given(shape[:0:-1], _HALF)
    args = *_maps(cfg, *inputs), TensorMap(c, (64, 64)), cfg
    launch = Launch(kernels.gated, _tiles(cfg, shape), WARPGROUP * cfg.consumers + WARP, args)
    return Trial(launch, inputs, c, right, 4 * math.prod(shape))


def _alternating(given: New, blank: New, shape: Sides, **settings: int) -> Trial:
    cfg, c = Ring(**settings), blank(shape[:2], _HALF)
    (a, b), (rows, cols) = _factors(given, shape, "C"), _tiles(cfg, shape)
    args = *_maps(cfg, a, b), TensorMap(c, (64, 64)), Raster(rows, cols, 8), rows * cols, cfg
    launch = Launch(kernels.alternating, min(rows * cols, H100_MULTIPROCESSORS), 384, args)
    return Trial(launch, (a, b), c, _product, 2 * math.prod(shape))


def _grouped(given: New, blank: New, shape: Sides, groups: int, **settings: int) -> Trial:
    """The groups have 128, 256 and 384 rows by turns, whatever M is. The last one is checked."""
    cfg, (_, n, k) = Ring(**settings), shape
    *bounds, m = accumulate((128 * (1 + i % 3) for i in range(groups)), initial=0)
    a, b, c = given((m, k), _HALF), given((groups, k, n), _HALF), blank((m, n), _HALF)
    starts = blank((groups + 1,), _SINGLE)
    for i, row in enumerate([*bounds, m]):
        starts[i] = row
    grid, threads = (ceil_div(n, cfg.tile_n), groups), WARPGROUP * cfg.consumers + WARP
    launch = Launch(kernels.grouped, grid, threads, (*_maps(cfg, a, b), c, starts, cfg))
    return Trial(launch, (a[bounds[-1] :], b[-1]), c[bounds[-1] :], _product, 2 * m * n * k)


def _chained(given: New, blank: New, shape: Sides, **settings: int) -> Trial:
    """The shape is (batches, rows, hidden columns / 16), and a row has `tile_n` numbers."""
    cfg, m, hidden = Ring(**settings), shape[0] * shape[1], 16 * shape[2]
    sides = (m, cfg.tile_n), (cfg.tile_n, hidden), (hidden, cfg.tile_n)
    (x, up, down), y = (given(side, _HALF) for side in sides), blank(sides[0], _HALF)
    tiles = (64 * cfg.consumers, cfg.tile_n), (cfg.tile_n, cfg.tile_k), (cfg.tile_k, cfg.tile_n)
    args = *map(TensorMap, (x, up, down, y), (*tiles, (64, 64))), cfg
    threads = WARPGROUP * cfg.consumers + WARP
    launch = Launch(kernels.chained, ceil_div(m, tiles[0][0]), threads, args)
    inputs, operations = (x[-64:], up, down), 4 * m * cfg.tile_n * hidden
    return Trial(launch, inputs, y[-64:], lambda x, up, down: _silu(x @ up) @ down, operations)


def _tma_copy(given: New, blank: New, shape: Sides, rows: int, stages: int) -> Trial:
    x, y, cfg = given(shape, _HALF), blank(shape, _HALF), Ring(1, 64, rows, stages)
    grid = ceil_div(shape[1], 64 * stages), ceil_div(shape[0], rows)
    args = TensorMap(x, (rows, 64)), TensorMap(y, (rows, 64)), cfg
    return Trial(Launch(kernels.tma_copy, grid, WARP, args), (x,), y, lambda x: x)


def _copy(
    given: New, blank: New, shape: Sides, dtype: str, threads: int, reads: int = 1, writes: int = 1
) -> Trial:
    """`reads` and `writes` are strides, in elements. The longer array has `shape`'s size."""
    count = math.prod(shape) // max(reads, writes)
    x, y = given((count * reads,), dtype), blank((count * writes,), dtype)
    launch = Launch(kernels.copy, ceil_div(count, threads), threads, (x, y, reads, writes))
    return Trial(launch, (x[::reads],), y[::writes], lambda x: x)


def _add_vectors(given: New, blank: New, shape: Sides, blocks: int, threads: int) -> Trial:
    x, y, total = (new((math.prod(shape),), _HALF) for new in (given, given, blank))
    launch = Launch(kernels.add_vectors, blocks, threads, (x, y, total))
    return Trial(launch, (x, y), total, lambda x, y: x + y)


def _transpose(given: New, blank: New, shape: Sides, rows: int, padding: int | None) -> Trial:
    x, y = given(shape, _SINGLE), blank(shape[::-1], _SINGLE)
    if padding is None:
        launch = Launch(
            kernels.transpose, (shape[1] // WARP, shape[0] // rows), (WARP, rows), (x, y)
        )
    else:
        grid, args = (shape[1] // WARP, shape[0] // WARP), (x, y, Padding(padding))
        launch = Launch(kernels.transpose_tiles, grid, (WARP, rows), args)
    return Trial(launch, (x,), y, lambda x: x.T)


def _sum_alone(given: New, blank: New, shape: Sides, threads: int, order: str) -> Trial:
    rows, cols = 16 * shape[0], shape[1] // 16
    x = given((rows, cols), _SINGLE) if order == "C" else given((cols, rows), _SINGLE).T
    sums = blank((rows,), _SINGLE)
    launch = Launch(kernels.sum_alone, ceil_div(rows, threads), threads, (x, sums))
    return Trial(launch, (x,), sums, lambda x: x.sum(1))


def _sum_by_tree(given: New, blank: New, shape: Sides, threads: int) -> Trial:
    x, sums = given(shape, _SINGLE), blank(shape[:1], _SINGLE)
    launch = Launch(kernels.sum_by_tree, shape[0], threads, (x, sums))
    return Trial(launch, (x,), sums, lambda x: x.sum(1))


def _rms_norm(given: New, blank: New, shape: Sides, threads: int, vectors: bool) -> Trial:
    x, y = given(shape, _HALF), blank(shape, _HALF)
    kernel = kernels.rms_norm_vectors if vectors else kernels.rms_norm
    launch = Launch(kernel, shape[0], threads, (x, y))
    return Trial(launch, (x,), y, lambda x: x / (x * x).mean(1)[:, None] ** 0.5)


def _softmax(given: New, blank: New, shape: Sides, threads: int) -> Trial:
    x, y = given(shape, _SINGLE), blank(shape, _SINGLE)
    launch = Launch(kernels.softmax, shape[0] * WARP // threads, threads, (x, y))
    return Trial(launch, (x,), y, lambda x: math.e**x / (math.e**x).sum(1)[:, None])


def _matvec(given: New, blank: New, shape: Sides, threads: int) -> Trial:
    a, x, y = given(shape, _HALF), given(shape[1:], _HALF), blank(shape[:1], _SINGLE)
    launch = Launch(kernels.matvec, shape[0] * WARP // threads, threads, (a, x, y))
    return Trial(launch, (a, x), y, _product)


def _stencil(given: New, blank: New, shape: Sides, cols: int) -> Trial:
    def right(x: Any) -> Any:
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]

    x, y = given((shape[0] + 2, shape[1] + 2), _SINGLE), blank(shape, _SINGLE)
    grid = ceil_div(shape[1], cols), ceil_div(shape[0], 256 // cols)
    return Trial(Launch(kernels.stencil, grid, (cols, 256 // cols), (x, y)), (x,), y, right)


_FAMILIES: dict[str, Callable[..., Trial]] = {
    **{name: partial(_ladder, name) for name in VERSIONS},
    **{name: partial(_attention, name) for name in ATTENTION_VERSIONS},
    "prefetching": _prefetching,
    "gated": _gated,
    "alternating": _alternating,
    "grouped": _grouped,
    "chained": _chained,
    "tma_copy": _tma_copy,
    "copy": _copy,
    "add_vectors": _add_vectors,
    "transpose": _transpose,
    "sum_alone": _sum_alone,
    "sum_by_tree": _sum_by_tree,
    "rms_norm": _rms_norm,
    "softmax": _softmax,
    "matvec": _matvec,
    "stencil": _stencil,
}

"""`matmul`: picks a version and a back end, repacks what they cannot address, and launches."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, Protocol

from matmul_book import backends
from matmul_book.errors import Unavailable
from matmul_book.gpu.probe import Gpu, find_gpu
from matmul_book.ladder.versions import VERSIONS, Version, configure
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import MAX_GRID
from matmul_book.layouts.strides import may_overlap, padded, tma_obstacle, tma_order
from matmul_book.operands import Matrix, product_shape, take_operands
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.workspace import Workspace as HostWorkspace

# The largest cube that the simulator takes on, counted in whole tiles.
SIMULATED_SIDE = {"tensor cores": 2048, "plain": 256}


class Workspace(Protocol):
    def holds(self, matrix: Any) -> bool: ...
    def empty(self, shape: tuple[int, int], dtype: DType) -> Any: ...
    def repack(self, matrix: Any) -> Any: ...
    def copy(self, target: Any, source: Any) -> None: ...
    def zero(self, target: Any) -> None: ...
    def run_on(self, make: Callable[..., Launch], *arrays: Any) -> None: ...


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    version: str | Version | None = None,
    backend: str = "auto",
    debug: bool = False,
) -> Any:
    """`a @ b`, by one of the book's kernels, summed in float32.

    Args:
        a: An M×K array of float16 or bfloat16, or float32 for V0. NumPy, Numba, CuPy or PyTorch.
        b: A K×N array of the same kind and type, row-major or column-major.
        out: An M×N array of the same kind and type to write to. It may overlap `a` or `b`.
        version: "v0", "v0_tiled", "v1" to "v4", something from `configure` or `edit`, or None
            for the fastest that fits the type and the GPU.
        backend: "gpu", "simulator", or "auto" for the GPU where it can run that version.
        debug: On a GPU, give up on any barrier after a second and raise `Deadlock`. It is slow.

    Returns:
        `out`, or a new array of the same kind. With GPU arrays the call returns before the
        kernel ends, as the array's own library would, and on that library's current stream.
    """
    backends.require_backend(backend)
    first, second, result = take_operands(a, b, out)
    chosen = _fastest(first, backend) if version is None else configure(version)
    if first.view.dtype not in chosen.dtypes:
        raise TypeError(f"{chosen.name} takes float16 or bfloat16; for float32, use v0 or v0_tiled")
    m, n, k = product_shape(first, second)
    gpu = backends.choose(backend, chosen.needs, first.device)
    if gpu is None:
        _require_small(chosen, m, n, k)
    result = result or first.new((m, n))
    if m and n:
        workspace = _workspace(gpu, (result, first, second), debug)
        _multiply(workspace, chosen, first.view, second.view, result.view)
        if result.library:
            result.library.note_write(result.given)
    return result.given


def _fastest(a: Matrix, backend: str) -> Version:
    best, anywhere = VERSIONS["v4"], VERSIONS["v0_tiled"]
    if a.view.dtype not in best.dtypes:
        return anywhere
    try:
        fits = backend == "simulator" or find_gpu(a.device).arch.includes(best.needs)
    except Unavailable:  # so it will be simulated, and the simulator is a Hopper
        fits = True
    return best if fits else anywhere


def _require_small(version: Version, *sizes: int) -> None:
    side = SIMULATED_SIDE["tensor cores" if version.uses_tma else "plain"]
    work = math.prod(map(round_up, sizes, version.cfg.tile_shape))
    if work > side**3:
        raise ValueError(
            f"{'×'.join(map(str, sizes))} is too big to simulate: in whole tiles it is "
            f"{work / side**3:,.1f} times {version.name}'s limit of {side}×{side}×{side}. Use "
            f"smaller matrices ({side // 4} a side is quick), or a GPU that can run {version.name}"
        )


def _workspace(gpu: Gpu | None, matrices: tuple[Matrix, ...], debug: bool) -> Workspace:
    """Work goes on the stream of the first matrix, behind what is pending for the others."""
    result = matrices[0]
    if gpu is None and result.library is None:
        return HostWorkspace()
    home = gpu or find_gpu(result.device)
    from matmul_book.gpu import driver, workspace

    space = workspace.Workspace(home, debug=debug)
    if result.library:
        space.stream, *others = (result.library.stream(matrix.given) for matrix in matrices)
        space.allocate = lambda shape: result.new(shape).view  # type: ignore[assignment, return-value]
        for stream in set(others) - {space.stream}:
            with driver.using(home.ordinal):
                driver.order_after(space.stream, stream)
    return space if gpu else HostWorkspace(bridge=space)


def _multiply(space: Workspace, version: Version, a: Any, b: Any, out: Any) -> None:
    if not a.shape[1]:
        space.zero(out)
        return

    def readable(matrix: Any) -> bool:
        return space.holds(matrix) and (not version.uses_tma or tma_order(matrix) is not None)

    def writable(matrix: Any) -> bool:
        if not version.uses_tma:
            return space.holds(matrix)
        whole_chunks = padded(matrix.shape, matrix.dtype) == matrix.shape  # stores clip to 16 bytes
        return space.holds(matrix) and whole_chunks and not tma_obstacle(matrix)

    a, b = (matrix if readable(matrix) else space.repack(matrix) for matrix in (a, b))
    if not writable(out) and writable(out.T):
        a, b, out = b.T, a.T, out.T  # (a @ b).T is b.T @ a.T
    if writable(out) and not (may_overlap(out, a) or may_overlap(out, b)):
        _launch_in_bands(space, version, a, b, out)
        return
    scratch = space.empty(padded(out.shape, out.dtype), out.dtype)
    result = scratch[:, : out.shape[1]]
    _launch_in_bands(space, version, a, b, scratch if version.uses_tma else result)
    space.copy(out, result)


def _launch_in_bands(space: Workspace, version: Version, a: Any, b: Any, c: Any) -> None:
    """One launch, unless C has more tiles along a side than a grid can."""
    height, width = (side * min(MAX_GRID) for side in version.cfg.tile_shape[:2])
    if a.shape[0] <= height and b.shape[1] <= width:
        space.run_on(version.launch, a, b, c)
        return
    for top, left in product(range(0, a.shape[0], height), range(0, b.shape[1], width)):
        rows, cols = slice(top, top + height), slice(left, left + width)
        space.run_on(version.launch, a[rows, :], b[:, cols], c[rows, cols])

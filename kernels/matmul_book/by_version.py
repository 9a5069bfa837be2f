"""One product by a named version: repacks what that kernel cannot address, and launches it."""

from itertools import product
from typing import Any

from matmul_book.ladder.versions import Version
from matmul_book.layouts.hardware import MAX_GRID
from matmul_book.layouts.strides import may_overlap, padded, tma_can_write, tma_order
from matmul_book.shapes import Shapes
from matmul_book.workspaces import Workspace, repack

# The largest cube that the simulator takes on, counted in whole tiles.
SIMULATED_SIDE = {"tensor cores": 2048, "portable": 1024, "plain": 256}


def require_small(version: Version, shapes: Shapes) -> None:
    kind = "portable" if version.uses_tensor_cores else "plain"
    side = SIMULATED_SIDE["tensor cores" if version.uses_tma else kind]
    instead = f"a GPU that can run {version.name}"
    instead += ', or version="p3" on any other card with tensor cores' * version.uses_tma
    shapes.require_simulable(version.cfg.tile_shape, side, version.name, instead)


def multiply(space: Workspace, version: Version, a: Any, b: Any, out: Any) -> None:
    version = version.on(space.arch, space.multiprocessors)
    if not a.shape[1]:
        space.zero(out)
        return

    def readable(matrix: Any) -> bool:
        return space.holds(matrix) and (
            not version.uses_tensor_cores or tma_order(matrix) is not None
        )

    def writable(matrix: Any) -> bool:
        return space.holds(matrix) and (not version.uses_tensor_cores or tma_can_write(matrix))

    a, b = (matrix if readable(matrix) else repack(space, matrix) for matrix in (a, b))
    if not writable(out) and writable(out.T):
        a, b, out = b.T, a.T, out.T  # (a @ b).T is b.T @ a.T
    if writable(out) and not (may_overlap(out, a) or may_overlap(out, b)):
        _launch_in_bands(space, version, a, b, out)
        return
    scratch = space.empty(padded(out.shape, out.dtype), out.dtype)
    result = scratch[:, : out.shape[1]]
    _launch_in_bands(space, version, a, b, scratch if version.uses_tensor_cores else result)
    space.copy(out, result)


def _launch_in_bands(space: Workspace, version: Version, a: Any, b: Any, c: Any) -> None:
    """One launch, unless C has more tiles along a side than a grid can."""
    height, width = (side * min(MAX_GRID) for side in version.cfg.tile_shape[:2])
    if a.shape[0] <= height and b.shape[1] <= width:
        space.run(version.launch(a, b, c))
        return
    for top, left in product(range(0, a.shape[0], height), range(0, b.shape[1], width)):
        rows, cols = slice(top, top + height), slice(left, left + width)
        space.run(version.launch(a[rows, :], b[:, cols], c[rows, cols]))

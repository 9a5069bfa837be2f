"""A second yardstick: a persistent TMA matmul in Triton. Importing it needs Triton 3.4 or newer."""

from dataclasses import dataclass
from typing import Any

import triton  # type: ignore[import-not-found]
import triton.language as tl  # type: ignore[import-not-found]
from triton.tools.tensor_descriptor import TensorDescriptor  # type: ignore[import-not-found]

from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.arithmetic import ceil_div

_GROUP = 8


@triton.jit(do_not_specialize=["rows", "cols", "steps", "blocks"])
def _kernel(  # type: ignore[no-untyped-def]
    g_a,
    g_b,
    g_c,
    rows,
    cols,
    steps,
    blocks,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    GROUP: tl.constexpr,
    B_BY_COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    for tile in tl.range(tl.program_id(0), rows * cols, blocks, flatten=True):
        top = tile // (GROUP * cols) * GROUP
        height, place = tl.minimum(rows - top, GROUP), tile % (GROUP * cols)
        row, col = (top + place % height) * TILE_M, place // height * TILE_N
        sums = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(steps):
            a = g_a.load([row, step * TILE_K])
            b = g_b.load([col, step * TILE_K]).T if B_BY_COLUMNS else g_b.load([step * TILE_K, col])
            sums = tl.dot(a, b, sums, input_precision=PRECISION)
        # By halves, so that the staging buffer leaves room for one more stage.
        left, right = sums.reshape(TILE_M, 2, TILE_N // 2).permute(0, 2, 1).split()
        g_c.store([row, col], left.to(g_c.dtype))
        g_c.store([row, col + TILE_N // 2], right.to(g_c.dtype))


@dataclass(frozen=True)
class TritonMatmul:
    """One configuration, to be called as `torch.matmul` is. Lines must suit TMA."""

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warps: int
    precision: str | None = None  # of float32

    def __call__(self, a: Any, b: Any, out: Any) -> None:
        m, n, k, by_columns = self.tile_m, self.tile_n, self.tile_k, b.stride(1) != 1
        maps = (a, [m, k]), (b.T, [n, k]) if by_columns else (b, [k, n]), (out, [m, n // 2])
        rows, cols = ceil_div(out.shape[0], m), ceil_div(out.shape[1], n)
        blocks = min(rows * cols, find_gpu().multiprocessors)
        _kernel[(blocks,)](
            *(TensorDescriptor.from_tensor(*pair) for pair in maps),
            *(rows, cols, ceil_div(a.shape[1], k), blocks, m, n, k, _GROUP, by_columns),
            self.precision,
            num_warps=self.warps,
            num_stages=self.stages,
        )


CONFIGURATIONS = (
    TritonMatmul(128, 256, 64, 4, 8),
    TritonMatmul(128, 128, 64, 5, 4),
    TritonMatmul(64, 128, 128, 4, 4),
    TritonMatmul(64, 64, 128, 6, 4),
    TritonMatmul(64, 32, 256, 4, 4),
)
IN_TERMS = TritonMatmul(128, 128, 32, 3, 8, "bf16x6")

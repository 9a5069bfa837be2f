"""`gemm` without wgmma: P3, for any type that the card has, with batches and a fused epilogue.

A Hopper runs it too, for the two types that wgmma lacks: float64, and float32 in full. Since its
threads do the copying, it also takes arrays that TMA cannot address, if a repack would cost more.
"""

from typing import Any, NamedTuple

from numba import cuda

from matmul_book.general.portable_tilings import PlainTiling, TypedTiling, WideningTiling
from matmul_book.general.problem import Problem
from matmul_book.general.sliced_k import add_up, sliced_mma
from matmul_book.general.split_k import first_step
from matmul_book.layouts.arithmetic import ceil_div, round_up
from matmul_book.layouts.batches import stacked
from matmul_book.layouts.dtypes import FLOAT64, accumulator_dtype
from matmul_book.layouts.hardware import LINE_BYTES, SM_80, Architecture
from matmul_book.layouts.strides import (
    Strided,
    is_aligned,
    row_pitch,
    straddle_of,
    tma_can_write,
    widest_piece,
)
from matmul_book.parts import (
    CopyRing,
    Divisor,
    Launch,
    Raster,
    TiledMatrix,
    WarpAccumulator,
    fast_divmod,
    multiply_slice,
    part,
    staggered_mma,
    wait_for_copies,
    zero_slice,
    zero_warp_accumulator,
)
from matmul_book.parts.batches import Batched
from matmul_book.parts.fusion import Fusion
from matmul_book.parts.warp_epilogues import as_result, finish_and_store
from matmul_book.parts.warp_product import warp_fma, widening_mma
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.backend import target
from matmul_book.ptx.mma import narrow_run
from matmul_book.ptx.threads import let_next_kernel_start, wait_for_previous_kernel

# Brief blocks end sooner than the card can start others. Past so many, each takes a few tiles.
_MANY_BLOCKS, _TILES_EACH = 1584, 2


class Pick(NamedTuple):
    """How the kernel is to compute one problem."""

    cfg: TypedTiling
    splits: int
    thin: str = ""  # "a" or "b", if that operand is so thin that all the blocks read the same lines


class _SplitRing(CopyRing):
    """One split's ring. It is contiguous along K, so splits share cache lines only at the ends."""

    cfg: TypedTiling

    def __init__(
        self,
        g_a: TiledMatrix,
        g_b: TiledMatrix,
        row: int,
        col: int,
        cfg: TypedTiling,
        first: int,
        steps: int,
    ) -> None:
        self.first, self.steps = first, steps
        super().__init__(g_a, g_b, row, col, cfg)

    def _start_of(self, step: int) -> int:
        """The steps after its last are another split's, so they read nothing here."""
        past_k = self.cfg.steps(self.g_a.shape[1])
        return select(step < self.steps, self.first + step, past_k) * self.cfg.tile_k


@part
def _start(g_a: TiledMatrix, g_b: TiledMatrix, cfg: TypedTiling) -> tuple[WarpAccumulator, Any]:
    """The accumulator, and the k-block to hold back, if the tensor cores take it as it lies."""
    dtype = FLOAT64 if isinstance(cfg, WideningTiling) else g_a.layout.dtype
    staggers = not isinstance(cfg, PlainTiling | WideningTiling)
    r_held = zero_slice(cfg.summing, g_a, g_b) if staggers else ()
    return zero_warp_accumulator(cfg.summing, dtype), r_held


@part
def _step(r_acc: WarpAccumulator, r_held: Any, ring: _SplitRing, step: int) -> tuple[Any, Any, Any]:
    """Multiply this step's tiles, and start to fill the last one's stage."""
    cfg, tiles = ring.cfg, ring.tiles(step)
    if not r_held:
        r_acc = (warp_fma if isinstance(cfg, PlainTiling) else widening_mma)(r_acc, *tiles)
        return r_acc, (), ring.fill(step + cfg.ahead)
    if cfg.is_sliced:
        return *sliced_mma(r_acc, r_held, *tiles, cfg), ring.fill(step + cfg.ahead)
    if cfg.itemsize == 8:  # the held k-block takes long enough to hide the copies' instructions
        ring = ring.fill(step + cfg.ahead)
        return *staggered_mma(r_acc, r_held, *tiles), ring
    return *staggered_mma(r_acc, r_held, *tiles), ring.fill(step + cfg.ahead)


@part
def begin() -> None:
    """On a Hopper, a block starts while the kernel before it ends, and waits here for its data."""
    if target().has_wgmma:
        wait_for_previous_kernel()


@part
def make_way() -> None:
    """Call it after the loop. Sooner, the next kernel's blocks would crowd idle multiprocessors."""
    if target().has_wgmma:
        let_next_kernel_start()


@part
def _finish(r_acc: WarpAccumulator, r_held: Any, cfg: TypedTiling) -> WarpAccumulator:
    make_way()
    if isinstance(cfg, WideningTiling):
        return r_acc.holding(narrow_run(cfg.warps.registers)(r_acc.registers))
    return multiply_slice(r_acc, r_held) if r_held else r_acc


@part
def _rectangles(r_acc: WarpAccumulator, ring: _SplitRing) -> WarpAccumulator:
    """The whole sums of each warp's own rectangle, which the epilogue needs."""
    if not ring.cfg.is_sliced:
        return r_acc
    return add_up(r_acc, accumulator_dtype(ring.g_a.layout.dtype), ring.s_a, ring.cfg)


@cuda.jit
def kernel(
    g_a: Batched,
    g_b: Batched,
    g_out: Batched,
    fusion: Fusion,
    tiles: Divisor,
    splits: Divisor,
    raster: Raster,
    work_tiles: int,
    cfg: TypedTiling,
) -> None:
    block = cuda.blockIdx.x
    while True:
        out_index, tile = fast_divmod(block, tiles)
        batch_index, split = fast_divmod(out_index, splits)
        tile_row, tile_col = raster.tile(tile)
        row, col = tile_row * cfg.tile_m, tile_col * cfg.tile_n
        g_left = g_a.matrices.layer(g_a.layers.of(batch_index))
        g_right = g_b.matrices.layer(g_b.layers.of(batch_index))
        fewest, longer_splits = fast_divmod(cfg.steps(g_left.shape[1]), splits)
        first, steps = first_step(split, fewest, longer_splits), fewest + (split < longer_splits)

        begin()
        ring = _SplitRing(g_left, g_right, row, col, cfg, first, steps)
        for step in range(cfg.ahead):
            ring = ring.fill(step)

        r_acc, r_held = _start(g_left, g_right, cfg)
        for step in range(steps):
            wait_for_copies(cfg.pending)
            cuda.syncthreads()  # this step has landed, and the last step's stage is free
            r_acc, r_held, ring = _step(r_acc, r_held, ring, step)
        r_acc = _finish(r_acc, r_held, cfg)
        wait_for_copies(0)
        cuda.syncthreads()  # nothing reads or fills the ring now, so the epilogue can borrow it
        finish_and_store(g_out, out_index, row, col, _rectangles(r_acc, ring), fusion, ring.s_a)
        block += cuda.gridDim.x
        if not cfg.is_brief or block >= work_tiles:
            break
        cuda.syncthreads()  # the epilogue has finished with the ring


def takes_any_pitch(problem: Problem, arch: Architecture) -> bool:
    """Whether it can read A and B and write the result where they lie, with lines of any length."""
    a, b, out = [stacked(x)[0] for x in (problem.a, problem.b, problem.out)]
    each = zip((a, b, out), problem.stored_orders + "C", strict=True)
    lines = [x if order == "C" else x.mT for x, order in each]
    no_gaps = all(x.shape[-1] == 1 or x.strides[-1] == x.dtype.itemsize for x in lines)
    fits = no_gaps and all(map(is_aligned, lines))
    return fits and arch.includes(SM_80) and a.dtype.itemsize > 1


def launch(problem: Problem, pick: Pick, arch: Architecture, multiprocessors: int) -> Launch:
    """With K split, each split's partial sums go to a layer of their own in `problem.out`."""
    (cfg, splits, thin), g_out = pick, as_result(problem.out)
    tiles = (cfg.tile_m, cfg.tile_k), (cfg.tile_k, cfg.tile_n)
    by_l1 = (cfg.is_shallow or crowded for crowded in needs_l1(problem, thin))
    g_a, g_b = map(_tiled, (problem.a, problem.b), tiles, orders(problem), by_l1)
    rows, cols = cfg.tiles(problem.shape)
    order = Divisor(rows * cols), Divisor(splits), Raster(rows, cols, cfg.group)
    work_tiles = problem.count * splits * rows * cols
    args = g_a, g_b, g_out, problem.fusion(), *order, work_tiles, cfg
    fewer = max(_MANY_BLOCKS, ceil_div(work_tiles, _TILES_EACH))
    blocks = min(work_tiles, fewer) if cfg.is_brief else work_tiles
    spreads = arch.has_wgmma and problem.is_full_width and not cfg.is_shallow
    ballast = _ballast(cfg, ceil_div(blocks, multiprocessors), arch) * spreads
    return Launch(kernel, blocks, cfg.threads, args, overlap=arch.has_wgmma, shared_bytes=ballast)


def _ballast(cfg: TypedTiling, share: int, arch: Architecture) -> int:
    """Shared memory that a block takes only so that no multiprocessor holds more than its `share`.

    Blocks that start while the kernel before is finishing would pile up wherever room comes first.
    """
    too_much = round_up(arch.shared_bytes // (share + 1), LINE_BYTES)
    return max(0, too_much - cfg.stages * cfg.step_bytes)


def _tiled(array: Strided, tile: tuple[int, int], order: str, by_l1: bool) -> Batched:
    batched = Batched.of(array)
    tiled = TiledMatrix(batched.matrices, tile, order=order, any_pitch=True, by_l1=by_l1)
    return Batched(tiled, batched.layers)


def orders(problem: Problem) -> str:
    """Those in which A and B are read. Only 8-bit numbers must run along K."""
    return problem.orders if problem.a.dtype.itemsize == 1 else problem.stored_orders


def writes_chunks(problem: Problem) -> bool:
    return tma_can_write(stacked(problem.out)[0])


def pieces(problem: Problem) -> tuple[int, ...]:
    """The bytes that a thread copies at a time, of A and of B."""
    return tuple(widest_piece(stacked(x)[0]) for x in _lines(problem))


def needs_l1(problem: Problem, thin: str) -> tuple[bool, ...]:
    """For A and for B. Blocks queue for a `thin` operand's lines, if those start inside sectors."""
    each = zip("ab", _lines(problem), strict=True)
    return tuple(name == thin and straddle_of(row_pitch(x)) == 2 for name, x in each)


def _lines(problem: Problem) -> list[Strided]:
    """A and B, each turned so that its rows are the lines that are copied."""
    each = zip((problem.a, problem.b), orders(problem), strict=True)
    return [x if order == "C" else x.mT for x, order in each]

"""A batch of products as the cost model sees it, and how a `Choice` cuts it up."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

from matmul_book.general.activations import takes_time
from matmul_book.general.problem import TERMS_FOR_16_BITS, Problem
from matmul_book.general.tuning import CLUSTERS, MOST_STAGES, TILE_BYTES, Choice, KernelConfig
from matmul_book.layouts.arithmetic import ceil_div, round_up, whole_number
from matmul_book.layouts.batches import stacked
from matmul_book.layouts.dtypes import BFLOAT16, DType, accumulator_dtype
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, LINE_BYTES
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.strides import Strided, row_pitch, straddle_of, tma_obstacle

STAYS_IN_L2 = 2**25  # bytes
_COMPILED_IN = [x.name for x in fields(KernelConfig) if hasattr(Choice, x.name)]
_WIDEST = {64: 256, 128: 256, 192: 192, 256: 160}  # columns, for a tile of this many rows


@dataclass(frozen=True)
class Work:
    """What the choice of a kernel depends on: a `Problem` without its addresses, as a cache key."""

    shape: tuple[int, int, int]
    count: int = 1
    dtype: DType = BFLOAT16
    orders: str = "CC"  # of A and of B
    out_dtype: DType = BFLOAT16
    fused: bool = False  # whether it has an activation that takes time
    multiprocessors: int = H100_MULTIPROCESSORS
    straddling: tuple[int, int] = 0, 0  # for A and B: see `straddle_of`
    reads_c: bool = False
    scaled: bool = False  # by arrays, whose scales take registers
    longest_sum: int = TERMS_FOR_16_BITS
    biased: bool = False
    c_by_tma: bool = False  # whether c has the result's type, in rows that TMA can read

    @property
    def by_registers(self) -> bool:
        """Whether it is tf32 with lines across K, which the threads must transpose."""
        return self.dtype.itemsize == 4 and self.orders != "CF"

    @classmethod
    def of(cls, problem: Problem, multiprocessors: int) -> "Work":
        a, b, orders, reads_c = problem.a, problem.b, problem.orders, problem.c is not None
        fused = takes_time(problem.activation, problem.epilogue_dtype)
        lines = a if orders[0] == "C" else a.mT, b if orders[1] == "C" else b.mT
        straddling = straddle_of(row_pitch(lines[0])), straddle_of(row_pitch(lines[1]))
        scaled = problem.scale_a is not None or problem.scale_b is not None
        return cls(
            problem.shape,
            problem.count,
            a.dtype,
            orders,
            problem.out.dtype,
            fused,
            multiprocessors,
            straddling,
            reads_c,
            scaled,
            problem.longest_sum,
            problem.bias is not None,
            _is_like_the_result(problem.c, problem.out),
        )

    @classmethod
    def dense(cls, shape: Sequence[int], b_order: str = "C", **others: Any) -> "Work":
        """A product of contiguous bfloat16 matrices, with A row-major."""
        m, n, k = (whole_number("a side of a shape", side) for side in shape)
        if b_order not in ("C", "F"):
            raise ValueError(f"b_order must be 'C' or 'F', not {b_order!r}")
        a, b = (straddle_of(2 * length) for length in (k, n if b_order == "C" else k))
        return cls((m, n, k), orders="C" + b_order, straddling=(a, b), **others)

    @property
    def straddling_along_k(self) -> int:
        """The sum of `straddling`, for the operands whose lines run along K."""
        each = zip(self.straddling, self.orders, "CF", strict=True)
        return sum(straddle for straddle, order, along_k in each if order == along_k)


def _is_like_the_result(c: Strided | None, out: Strided) -> bool:
    return c is not None and c.dtype == out.dtype and not tma_obstacle(stacked(c)[0])


def config_of(work: Work, choice: Choice) -> KernelConfig:
    """The kernel that runs a choice. M and N do not change it, so a few kernels serve them all."""
    whole = choice.splits == 1  # or else the epilogue is the second kernel's
    return _config(
        tuple(getattr(choice, name) for name in _COMPILED_IN),
        choice.tile_n,
        choice.late,
        work.dtype,
        work.out_dtype if whole else accumulator_dtype(work.dtype),
        work.fused and whole,
        work.reads_c and whole,
        work.c_by_tma and whole and not choice.alternate,  # c would hold up the other's mainloop
        work.scaled and whole,
        work.by_registers,
        work.straddling_along_k > 0 and not whole,
    )


@lru_cache(maxsize=4096)
def _config(
    settings: tuple[Any, ...],
    tile_n: int,
    late: bool,
    dtype: DType,
    out_dtype: DType,
    fused: bool,
    reads_c: bool,
    c_by_tma: bool,
    scaled: bool,
    by_registers: bool,
    contiguous: bool,
) -> KernelConfig:
    shared = dict(zip(_COMPILED_IN, settings, strict=True))
    widest = round_up(_WIDEST[shared["tile_m"]] // shared["depth"], 16)
    if shared["alternate"] and shared["tile_m"] > WGMMA_M:  # any wider would spill in the epilogue
        widest = 160 if reads_c or (fused and scaled) else 192
    shared |= {"by_registers": by_registers, "c_by_tma": c_by_tma, "contiguous": contiguous}
    while True:
        cfg = KernelConfig(**shared, widest=widest, dtype=dtype, out_dtype=out_dtype)
        if widest == 16 or (cfg.has_room(scaled) and not cfg.obstacle):
            break
        widest -= 16
    cfg = replace(cfg, widest=max(widest, round_up(tile_n, 16)))
    defers = late and (c_by_tma or not reads_c)  # threads that read c need the spare registers
    return replace(cfg, deferred_slices=cfg.room_to_defer(scaled) * defers)


class TileConfig(NamedTuple):
    """What no shape changes about a choice. Each is a number, or a column of them."""

    tile_m: Any
    swap: Any
    alternate: Any
    down: Any  # a cluster's tiles
    across: Any
    unit: Any  # of the tiles' widths
    by_rows: Any  # whether the lines of the right-hand operand run along the tile's rows
    may_be_short: Any  # whether it loads no rows past the left-hand operand's last
    ring_bytes: Any
    widest: Any
    slice_n: Any
    bands: Any
    deferred_columns: Any
    borrow: Any
    by_gpc: Any
    depth: Any
    c_by_tma: Any

    @classmethod
    def of(cls, work: Work, choice: Choice) -> "TileConfig":
        cfg, orders = config_of(work, choice), tiled_orders(work.orders, choice.swap)
        # Steps of c fill all of A's place, and are still in the ring when the stores begin.
        short = choice.shift and not (cfg.alternate or cfg.c_by_tma or "a" in choice.shares)
        return cls(
            cfg.tile_m,
            int(cfg.swap),
            int(cfg.alternate),
            *CLUSTERS[choice.shares],
            cfg.unit,
            int(orders[1] == "C"),
            int(short and orders[0] == "C"),
            cfg.ring_bytes,
            cfg.widest,
            cfg.slice_n,
            cfg.bands,
            cfg.deferred_slices * cfg.slice_n,
            int(choice.borrow and not cfg.c_by_tma),
            int(choice.by_gpc),
            cfg.depth,
            int(cfg.c_by_tma),
        )


def tiled_orders(orders: str, swap: bool) -> str:
    """Those of the kernel's two operands, which with a swap are `B.T` and `A.T`."""
    return orders[::-1].translate(str.maketrans("CF", "FC")) if swap else orders


class Partition(NamedTuple):
    """A product, or with a swap its transpose, cut into tiles. Each is a number, or an array."""

    m: Any
    n: Any
    rows: Any  # of tiles, in whole clusters
    cols: Any
    unit: Any
    width: Any  # of the first `narrower` columns of tiles; the rest have a `unit` more
    narrower: Any
    loaded_m: Any  # the rows and columns that TMA fills in a stage
    loaded_n: Any
    stages: Any
    splits: Any
    steps: Any  # in a split
    work_tiles: Any  # a work tile is one tile of one product, over one split of K
    waves: Any
    group: Any  # rows of tiles in a group of the raster

    @classmethod
    def of(
        cls,
        work: Work,
        tile: TileConfig,
        m: Any,
        tile_n: Any,
        splits: Any,
        group: int | None = None,
    ) -> "Partition":
        """For `work` with M of `m`. The numbers may be arrays. With no `group`, it has the best."""
        m, n = as_tiled(tile, m, work.shape[1])
        rows = round_up(ceil_div(m, tile.tile_m), tile.down)
        cols = round_up(ceil_div(n, tile_n), tile.across)
        # Where a tile's edge cuts across lines, it keeps to cache lines as well as `tile_n` does.
        aligned = (tile.by_rows | (1 - tile.swap)) * minimum(tile_n & -tile_n, 64)
        unit = maximum(tile.unit, aligned)
        units, wider = divmod(maximum(ceil_div(n, unit), cols), cols)
        widest = (units + (wider > 0)) * unit
        loaded_m = tile.tile_m - tile.may_be_short * maximum(0, tile.tile_m - round_up(m, 8))
        loaded_n = round_up(widest, maximum(8 * tile.down, 64 * tile.by_rows))
        work_tiles, cluster = work.count * splits * rows * cols, tile.down * tile.across
        waves = ceil_div(work_tiles, blocks_at_once(work, cluster))
        stage = (tile.tile_m + loaded_n) * tile.depth * LINE_BYTES
        steps = ceil_div(work.shape[2] * work.dtype.itemsize, splits * tile.depth * LINE_BYTES)
        # Borrowing makes the consumers wait for one another, which a short K does not repay.
        borrows = tile.borrow * (waves == 1) * (steps > tile.ring_bytes // stage + 1)
        stages = minimum(MOST_STAGES, where(borrows, TILE_BYTES, tile.ring_bytes) // stage)
        tiles = rows, cols, unit, units * unit, cols - wider, loaded_m, loaded_n
        partition = cls(m, n, *tiles, stages, splits, steps, work_tiles, waves, group)
        return partition if group else partition._replace(group=_best_group(work, tile, partition))


def _best_group(work: Work, tile: TileConfig, partition: Partition) -> Any:
    # A square wave of tiles reads least. If B stays in L2 anyway, a wide one writes longer rows.
    b_bytes = partition.n * work.shape[2] * work.dtype.itemsize
    flat = (partition.n <= partition.m) & (b_bytes <= STAYS_IN_L2 // 2)
    group = 2048 // tile.tile_m // (1 + flat)
    # Neighbours tend to run in one GPC, and L2 merges their requests for what no cluster shares.
    # So single blocks lie in a patch, and a cluster's neighbours want its other operand.
    patch = minimum(group, where(partition.cols <= 16, 4, 8))
    single = where((partition.cols > 2) & (partition.cols < 8), 1, patch)
    sharing_b = where(partition.cols <= 12, 1, where(tile.by_gpc, patch, group))
    all_at_once = (tile.down == 1) & (partition.waves == 1)
    sharing_a = where(all_at_once, maximum(group, partition.rows), group)
    return where(tile.across > 1, sharing_a, where(tile.down > 1, sharing_b, single))


def blocks_at_once(work: Work, cluster: Any) -> Any:
    """A cluster lies inside one GPC, which fours and eights fit badly."""
    usable = work.multiprocessors - work.multiprocessors // 11 * (cluster > 2)
    return maximum(1, usable // cluster) * cluster


def as_tiled(tile: TileConfig, of_a: Any, of_b: Any) -> tuple[Any, Any]:
    """Something of A's and the same of B's, in the kernel's order."""
    change = (of_b - of_a) * tile.swap
    return of_a + change, of_b - change


def where(test: Any, x: Any, y: Any) -> Any:
    """`x if test else y`, for numbers and for arrays."""
    return y + (x - y) * test


def minimum(x: Any, y: Any) -> Any:
    """`min`, for numbers and for arrays."""
    return x - (x - y) * (x > y)


def maximum(x: Any, y: Any) -> Any:
    return x + (y - x) * (y > x)


def partition_of(work: Work, choice: Choice, regroup: bool = False) -> Partition:
    """With `regroup`, it has the best group in place of the choice's own."""
    tile = TileConfig.of(work, choice)
    tile_n, group = round_up(choice.tile_n, tile.unit), None if regroup else choice.group
    return Partition.of(work, tile, work.shape[0], tile_n, choice.splits, group)


def work_tiles_of(work: Work, choice: Choice) -> int:
    return int(partition_of(work, choice).work_tiles)

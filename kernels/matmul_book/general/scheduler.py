"""The tile scheduler: which block computes what, and in which order."""

from functools import lru_cache

from matmul_book.general.ring import Stages
from matmul_book.general.split_k import first_step
from matmul_book.general.tuning import CLUSTERS, Choice, KernelConfig
from matmul_book.general.work import Partition, Work
from matmul_book.layouts.arithmetic import MAX_INDEX, ceil_div, round_up
from matmul_book.layouts.dtypes import INT32
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS, HOPPER, LINE_BYTES
from matmul_book.parts.barriers import shared_barriers
from matmul_book.parts.raster import Divisor, Raster, fast_divmod
from matmul_book.parts.warpgroups import leads_warpgroup
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.part import Part
from matmul_book.ptx.wgmma import pin

# When a block lets the next kernel start. That kernel's blocks take the multiprocessors in the
# order in which they come free, unless it starts late enough to find them all free at once.
AT_THE_START, AT_THE_END, ON_EXIT = range(3)

_MOST_EARLY_TILES = 12  # with more, TMA is still prefetching when the first loads come


class WorkTile(Part):
    """One tile of one product, over one split of K.

    Its `steps` start at `k` and are `stride` apart. Splits are interleaved, so that they read
    neighbouring memory, unless steps end inside cache lines: two splits would then fetch each of
    those from DRAM. `split` numbers the splits of all the products; with K whole, it is
    `batch_index`. `place` is the row and column of the block's cluster in the raster.
    """

    def __init__(
        self,
        split: int,
        batch_index: int,
        place: tuple[int, int],
        row: int,
        col: int,
        width: int,
        k: int,
        stride: int,
        steps: int,
    ) -> None:
        self.split, self.batch_index, self.place = split, batch_index, place
        self.row, self.col, self.width = row, col, width
        self.k, self.stride, self.steps = k, stride, steps

    def pinned(self) -> "WorkTile":
        """The same. The compiler may not put off computing what a consumer uses of it."""
        used = self.split, self.batch_index, self.row, self.col, self.width, self.steps
        split, batch_index, row, col, width, steps = pin(used, INT32)
        return WorkTile(split, batch_index, self.place, row, col, width, self.k, self.stride, steps)


class PrefetchShares(Part):
    """The first `steps`, shared out for prefetching among the `clusters` that all need them."""

    def __init__(self, steps: int, clusters: int) -> None:
        self.steps, self.each, self.clusters = steps, ceil_div(steps, clusters), Divisor(clusters)

    def of(self, place: int) -> tuple[int, int]:
        """The first step, and the one after the last, for the cluster at this place."""
        first = fast_divmod(place, self.clusters)[1] * self.each
        return first, min(first + self.each, self.steps)


class GpcOrder(Part):
    """Numbers a launch's clusters so that each GPC's are consecutive. Make it on the host.

    An empty H100 or H200 deals clusters round its eight GPCs until each has eight blocks, and then
    round the last seven. With pairs, four go before that, to multiprocessors that take no larger
    cluster. This undoes the deal. In any other order the clusters still get different numbers, so
    only speed depends on it. Single blocks are placed a GPC at a time already.
    """

    def __init__(self, clusters: int, blocks: int, wanted: bool) -> None:
        self.rounds, self.first = 8 // blocks, 4 * (blocks == 2)
        self.second = self.first + 8 * self.rounds
        later = min(clusters - self.second, 7 * self.rounds)
        applies = wanted and blocks > 1 and later >= 0
        self.end = (self.second + later) * applies
        self.later_rounds, self.longer = divmod(later * applies, 7)

    def number(self, cluster: int) -> int:
        is_later = cluster >= self.second
        round_, gpc = divmod(max(0, cluster - self.first), 8)
        later_round = max(0, cluster - self.second) * 37 >> 8  # divides up to 28 by 7
        gpc = select(is_later, cluster - self.second - 7 * later_round + 1, gpc)
        round_ = select(is_later, self.rounds + later_round, round_)
        before = max(0, gpc - 1)  # the GPCs before this one that have later rounds
        start = gpc * self.rounds + before * self.later_rounds + min(before, self.longer)
        dealt = (cluster >= self.first) & (cluster < self.end)
        return select(dealt, self.first + start + round_, cluster)


class TileScheduler(Part):
    """Deals the work tiles out to `clusters` clusters, a wave at a time. Make it on the host.

    It holds every number that the length of A changes, but for the arrays' own shapes.
    """

    def __init__(self, work: Work, choice: Choice, partition: Partition, cfg: KernelConfig) -> None:
        down, across = CLUSTERS[choice.shares]
        rows, cols = partition.rows // down, partition.cols // across
        self.raster = _raster(rows, cols, ceil_div(choice.group, down))
        self.tiles, self.splits = _divisor(rows * cols), _divisor(partition.splits)
        steps = ceil_div(work.shape[2], cfg.step_k)
        self.steps, self.longer_splits = divmod(steps, partition.splits)
        # The fewest clusters that need no more waves: more would only draw power.
        work_tiles = partition.work_tiles // (down * across)
        self.clusters = ceil_div(work_tiles, partition.waves)
        self.full_waves, self.in_last_wave = divmod(work_tiles, self.clusters)
        self.cols, self.unit = cols, partition.unit
        self.width, self.narrower = partition.width, partition.narrower
        # A bottom tile that is shifted up overlaps its neighbour, and both write the same bits
        # there. That is safe unless they read c, which may be the very memory that they write.
        shifts = choice.shift and not (work.reads_c and partition.splits == 1)
        by_columns = work.orders[1] == "C" if cfg.swap else work.orders[0] == "F"
        self.last_row = _last_corner(partition.m, cfg.tile_m, by_columns) if shifts else MAX_INDEX
        loaded = partition.loaded_m, partition.loaded_n
        self.stages = Stages(partition.stages, loaded, (across, down))
        # One busy multiprocessor is enough to upset the order of clusters.
        self.trigger = (ON_EXIT if choice.shares else AT_THE_END) if choice.by_gpc else AT_THE_START
        known = choice.by_gpc and work.multiprocessors == H100_MULTIPROCESSORS
        self.order = _order(self.clusters, down * across, known)
        self.serpentine = int(partition.waves > 1)
        self.evicts = int(choice.evict_out)
        # Prefetch half a ring: about what DRAM can deliver while the previous kernel finishes.
        half = HOPPER.shared_bytes // 2 // (sum(loaded) * LINE_BYTES)
        early = min(self.steps, (min(half, _MOST_EARLY_TILES) >> choice.by_gpc) // cfg.depth)
        early, tall = early * choice.early, self.raster.height.value
        wide = min(cols, ceil_div(self.clusters, tall))
        self.early_a, self.early_b = _shares(early, wide), _shares(early, tall)
        self.cfg = cfg

    @property
    def blocks(self) -> int:
        return self.clusters * self.stages.blocks

    def number(self, block: int) -> int:
        """What the other methods call this block of the grid."""
        cluster = self._cluster(block)
        moved = self.order.number(cluster) - cluster if self.order.end != 0 else 0
        return block + moved * self.stages.blocks

    def work_tile(self, block: int, wave: int) -> WorkTile:
        cfg, (across, down), cluster = self.cfg, self.stages.sharers, self._cluster(block)
        in_row, in_column = self.stages.places(block & self.stages.blocks - 1)
        split, tile = fast_divmod(cluster + wave * self.clusters, self.tiles)
        batch_index, of_product = fast_divmod(split, self.splits)
        row, col = place = self.raster.tile(tile)
        # Every other group is walked backwards, so that a block gets wide and narrow tiles in turn.
        backwards = fast_divmod(tile, self.raster.tiles_in_group)[0] & self.serpentine
        col = select(backwards, self.cols - 1 - col, col)
        row = min((row * down + in_column) * cfg.tile_m, self.last_row)
        col = col * across + in_row
        left = col * self.width + max(col - self.narrower, 0) * self.unit
        width = self.width + select(col < self.narrower, 0, self.unit)
        steps = self.steps + (of_product < self.longer_splits)
        first, apart = of_product, self.splits.value
        if cfg.contiguous:
            first, apart = first_step(of_product, self.steps, self.longer_splits), 1
        k, stride = first * cfg.step_k, apart * cfg.step_k
        return WorkTile(split, batch_index, place, row, left, width, k, stride, steps)

    def early_steps(self, first: WorkTile) -> tuple[tuple[int, int], tuple[int, int]]:
        """Which of its first tiles of B, and of A, a block asks L2 for in advance."""
        row, col = first.place
        return self.early_b.of(row), self.early_a.of(col)

    def waves(self, block: int) -> int:
        """How many work tiles a block has."""
        return self.full_waves + (self._cluster(block) < self.in_last_wave)

    def _cluster(self, block: int) -> int:
        return block >> self.stages.doublings


# Parts never change, so the host can use one again.
_divisor, _raster, _shares, _order = map(
    lru_cache(maxsize=4096), (Divisor, Raster, PrefetchShares, GpcOrder)
)


def _last_corner(size: int, tile: int, along_lines: bool) -> int:
    """Where the last tile starts. Along an operand's lines, that is on a cache line."""
    return round_up(max(0, size - tile), 64 if along_lines else 8)


class PingPong(Part):
    """Two consumers take whole tiles in turn. These barriers let one at a time use the ring.

    Without them, the second would wait for a step that is several laps ahead, and a parity cannot
    tell that lap from an earlier one.
    """

    def __init__(self, cfg: KernelConfig) -> None:
        self.go_ahead = shared_barriers(2, arrivals=1) if cfg.alternate else None

    def is_mine(self, wave: int, warpgroup: int) -> bool:
        return self.go_ahead is None or wave % 2 == warpgroup

    def wait_for_turn(self, wave: int) -> None:
        if self.go_ahead is not None:
            self.go_ahead[wave % 2].wait((wave - 1) // 2 % 2)  # for wave 0 this returns at once

    def end_turn(self, wave: int) -> None:
        if self.go_ahead is not None:  # noqa: SIM102 (known at compile time)
            if leads_warpgroup():
                self.go_ahead[(wave + 1) % 2].arrive()

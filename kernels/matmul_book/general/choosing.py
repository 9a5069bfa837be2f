"""Picks the tuned kernel's settings for a product: the quickest by the cost model.

It works on arrays, with a column for each candidate and a row for each length of A.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from matmul_book.general.cost import nanoseconds
from matmul_book.general.split_k import MOST_SPLITS, WORKSPACE_BYTES, fewest_splits
from matmul_book.general.tuning import CLUSTERS, Choice
from matmul_book.general.work import (
    STAYS_IN_L2,
    Partition,
    TileConfig,
    Work,
    as_tiled,
    blocks_at_once,
    config_of,
    partition_of,
)
from matmul_book.layouts.arithmetic import ceil_div, round_up
from matmul_book.layouts.hardware import LINE_BYTES

# The menu: every kernel that is ever chosen. Widths, clusters and splits are arguments.
MENU = [
    *(Choice(rows, 16, swap=swap) for rows in (64, 128, 192, 256) for swap in (False, True)),
    *(Choice(128, 16, alternate=True, swap=swap) for swap in (False, True)),
    Choice(64, 16, depth=2),
    *(
        Choice(rows, 16, swap=swap, splits=2, evict_in=True)  # the hint keeps the sums in L2
        for rows in (64, 128)
        for swap in (False, True)
    ),
]
# Clusters of eight start late and leave multiprocessors idle. They gain on one wave of tiles that
# waits for L2, if K has this many bytes. "aab" is known to gain only if lines straddle cache lines.
_LONG_K = 32 * LINE_BYTES


class _Search(NamedTuple):
    """How a candidate gets its width and its splits. Each is a number, or a column of them."""

    split: Any
    widest: Any
    grain: Any  # `tile_n` is rounded up to this
    columns: Any  # at least this many times the fewest columns of tiles
    halves: Any  # and then enough columns, or splits, to fill this many more half waves


@lru_cache(maxsize=64)
def _candidates(kind: Work) -> tuple[list[Choice], TileConfig, _Search]:
    """For products of this one's types, orders and epilogue."""
    choices, rows = [], []
    for kernel, shares, by_gpc in product(MENU, CLUSTERS, (False, True)):
        of_eight = math.prod(CLUSTERS[shares]) == 8
        seldom_gains = kernel.splits > 1 or of_eight or shares in ("aa", "ab")
        seldom_gains |= kernel.depth > 1 and shares != ""
        if not kernel.can_read(kind.dtype, kind.orders):
            continue
        if by_gpc and seldom_gains:  # each candidate makes planning slower
            continue
        if of_eight and (kernel.splits > 1 or kernel.alternate):
            continue
        choice = replace(kernel, shares=shares, by_gpc=by_gpc)
        tile, widest = TileConfig.of(kind, choice), config_of(kind, choice).widest
        grains = [tile.unit, 64] if tile.by_rows or not tile.swap else [tile.unit]
        splitting, whole = product((1, 2, 4), (0, 2)), product([1], (-2, -1, 0, 2, 4))
        for grain, search in product(grains, splitting if choice.splits > 1 else whole):
            if widest >= grain:
                choices += [choice]
                rows += [(*tile, choice.splits > 1, widest // grain * grain, grain, *search)]
    columns, fields = np.array(rows).T.copy(), len(TileConfig._fields)
    return choices, TileConfig(*columns[:fields]), _Search(*columns[fields:])


class Table(NamedTuple):
    """All the candidates for some lengths of A. Each array has a row for each length."""

    choices: list[Choice]  # but for `tile_n`, `splits`, `group` and the hints
    tile: TileConfig
    tile_n: Any
    partition: Partition
    valid: Any

    @classmethod
    def of(cls, work: Work, lengths: Sequence[int]) -> "Table":
        kind = replace(work, shape=(1, 1, 1), count=1, multiprocessors=1, straddling=(0, 0))
        (choices, tile, search), (_, n, k) = _candidates(kind), work.shape
        resident_blocks = blocks_at_once(work, tile.down * tile.across)
        m = np.array(lengths)[:, None]
        down, across = as_tiled(tile, m, n)
        rows = work.count * round_up(ceil_div(down, tile.tile_m), tile.down)
        cols = round_up(ceil_div(across, search.widest) * search.columns, tile.across)
        half_waves = 2 * ceil_div(rows * cols, resident_blocks) + search.halves
        room = half_waves * resident_blocks // 2  # for work tiles
        deepest = min(MOST_SPLITS, k * work.dtype.itemsize // (4 * LINE_BYTES))
        fit = WORKSPACE_BYTES // (4 * work.count * m * (n + 63))
        splits = np.minimum(np.minimum(deepest, fit), room // (rows * cols)) * search.split
        splits = np.maximum(splits, fewest_splits(k, work.longest_sum, work.dtype, fit))
        cols = np.maximum(cols, room // (rows * tile.across) * tile.across * (1 - search.split))
        tile_n = round_up(ceil_div(across, cols), search.grain)
        valid = ((splits > 1) == search.split) & (tile.down * tile.tile_m < 2 * down + 64)
        valid &= (tile.tile_m < down + 64) & (tile.down * tile.across <= work.multiprocessors)
        one_long_wave = (rows * cols <= resident_blocks) & (k * work.dtype.itemsize >= _LONG_K)
        may_gain = one_long_wave & ((tile.down > tile.across) | any(work.straddling))
        valid &= (tile.down * tile.across < 8) | may_gain
        kept = _distinct(choices, (tile_n + 512 * splits) * valid)  # only these are worth weighing
        tile = TileConfig(*(field[kept] for field in tile))
        valid, (tile_n, splits) = valid[:, kept], np.take([tile_n, splits], kept, 2)
        partition = Partition.of(work, tile, m, tile_n, splits)
        return cls([choices[i] for i in kept], tile, tile_n, partition, valid)

    def best(self, work: Work) -> Any:
        """Each length's column. The times are rounded, so that no machine's last bits decide."""
        times = nanoseconds(work, self.tile, self.partition).round()
        return np.where(self.valid, times, np.inf).argmin(1)

    def choice(self, row: int, column: int) -> Choice:
        partition = self.partition
        found = {"tile_n": self.tile_n, "splits": partition.splits, "group": partition.group}
        settings: dict[str, Any] = {name: int(x[row, column]) for name, x in found.items()}
        return replace(self.choices[column], **settings)


def _distinct(choices: list[Choice], settings: Any) -> list[int]:
    """The columns that are not all zeros, and repeat no earlier one of the same choice."""
    first: dict[tuple[int, bytes], int] = {}
    for i in np.flatnonzero(settings.any(0)).tolist():
        first.setdefault((id(choices[i]), settings[:, i].tobytes()), i)
    return list(first.values())


def candidates(work: Work) -> Iterator[Choice]:
    """The choices worth a prediction: for each kernel and cluster, the widths that fill waves."""
    table = Table.of(work, [rounded(work.shape[0])])
    return iter(dict.fromkeys(table.choice(0, i) for i in np.flatnonzero(table.valid[0]).tolist()))


@lru_cache(maxsize=4096)
def choose(work: Work) -> Choice:
    """The quickest of the `candidates`."""
    return choose_for_lengths(work, work.shape[:1])[0]


def choose_for_lengths(work: Work, lengths: Sequence[int]) -> list[Choice]:
    """`choose`, with each of these in place of M."""
    distinct = sorted(set(map(rounded, lengths)))
    table, picks = Table.of(work, distinct), {}
    for row, (m, column) in enumerate(zip(distinct, table.best(work), strict=True)):
        picks[m] = with_hints(replace(work, shape=(m, *work.shape[1:])), table.choice(row, column))
    return [picks[rounded(m)] for m in lengths]


def rounded(m: int) -> int:
    """The length that is chosen for in place of this one. Its tiles will be narrowed to fit."""
    return round_up(m, 8 if m <= 256 else 32)


def with_hints(work: Work, choice: Choice) -> Choice:
    """`choice`, with the settings that depend on what stays in L2."""
    partition = partition_of(work, choice, regroup=True)
    written = work.count * partition.m * partition.n * work.out_dtype.itemsize
    return replace(
        choice,
        group=partition.group,
        evict_out=choice.splits == 1 and written > STAYS_IN_L2,
        promotion=128 if partition.waves == 1 or any(work.straddling) else 256,
    )

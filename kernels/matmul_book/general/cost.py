"""The cost model: predicts how long the tuned kernel will take, with a given `Choice`.

It knows no shapes. It counts waves of tiles, and asks what holds up each step of one: the tensor
cores, the way from L2, or a ring too short to hide a load's delay. DRAM sets a floor under it all.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from matmul_book.general.tuning import Choice
from matmul_book.general.work import (
    Partition,
    TileConfig,
    Work,
    as_tiled,
    maximum,
    minimum,
    partition_of,
    where,
)
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import FLOAT8S
from matmul_book.layouts.hardware import LINE_BYTES

_IN_A_GPC, _IN_THE_LARGEST_GPC = 16, 18  # multiprocessors
_STEPS_TO_HALF_LOSS = 150  # by then, half of `Rates.step_loss` is lost


@dataclass(frozen=True)
class Rates:
    """In nanoseconds. A *line* is a tile's: 128 bytes. An *element* is one of the result's.

    They are fitted to timings on an H100 and an H200, by `python -m matmul_book fit`.
    """

    launch: float = 1740
    cluster: float = 145  # more, for each doubling of a cluster
    multiply: float = 0.0181  # an element, for one step
    idle: float = 0.251  # the share of an idle multiprocessor's power that speeds up the rest
    receive: float = 0.732  # a line, into one multiprocessor
    fill: float = 0.937  # a line of zeros
    cold: float = 1.16  # more than `request`, for a line from DRAM
    reuse: float = 1  # the share of a GPC's repeated requests that L2 merges
    shared_line: float = 0.216  # more, for a line that every block wants
    straddle: float = 0.232  # more, for one that lies across two cache lines
    straddle_sectors: float = 0.877  # or for one that also starts inside a 32-byte sector
    halves: float = 0.274  # more, for a line that is received in halves
    halves_straddle: float = 1.3  # the share more that such a line pays for straddling
    delay: float = 1080  # from asking for a stage until it has landed
    store: float = 0.0447  # an element
    hidden: float = 0.87  # the share of `store` that is saved by storing late
    last_store: float = 1.31  # the share of `store` for the last tile, in ping-pong
    fuse: float = 0.126  # an element, for a bias and an activation
    dram: float = 0.0293  # a line
    ragged: float = 0.196  # the share more, to write tiles whose rows end inside a cache line
    finish: float = 1840  # to run the kernel that adds up the splits
    gather: float = 0.0388  # a line of their partial sums
    sharpness: float = 8.53  # how nearly the slowest of several things alone sets a step's pace
    issue: float = 97.1  # for a consumer to go round its loop
    exposed: float = 0.0902  # the share of its own wgmmas' time that it adds to that
    handover: float = 458  # from one tile to the next, unless in ping-pong
    idle_dram: float = 0.606  # the share more for DRAM, as the busy multiprocessors become few
    mixed: float = 0.131  # the share more for DRAM, with K split
    request: float = 1.92  # a line from L2, for each block of a full GPC
    request_power: float = 0.198  # what its power takes from the tensor cores
    row_power: float = 0.0872  # the same for a row of A's tile, which a narrow wgmma reads as often
    line_power: float = 0.0581  # and for a line that is received
    late_start: float = 679  # more to launch, with `by_gpc`
    order: float = 0.193  # without it, the share of neighbouring blocks that still meet in a GPC
    spread: float = 0.333  # and how far they spread out from the fullest GPC
    wave_loss: float = 0.0749  # the share less that L2 merges, when there are several waves
    step_loss: float = 0.518  # the same, over a very long run of steps
    swapped: float = 0.12  # the same, with `swap`
    misplaced: float = 0.097  # the share more of a request, for clusters that count on `by_gpc`
    floor: float = 3.06  # `sharpness`, for the kernel against DRAM


RATES = Rates()


def predict(work: Work, choice: Choice, rates: Rates = RATES) -> float:
    """Seconds."""
    tile, partition = TileConfig.of(work, choice), partition_of(work, choice)
    return float(nanoseconds(work, tile, partition, rates)) / 1e9


def nanoseconds(work: Work, tile: TileConfig, partition: Partition, rates: Rates = RATES) -> Any:
    """`predict`, for one choice or for arrays of them. So it multiplies by tests, with no `if`."""
    k_bytes, split = work.shape[2] * work.dtype.itemsize, partition.splits > 1
    busy = partition.work_tiles / partition.waves / work.multiprocessors
    # The mean width of all the tiles, and of the busiest block's.
    wide = 1 - partition.narrower / partition.cols
    shares = wide, np.ceil(partition.waves * wide) / partition.waves
    mean, width = (partition.width + partition.unit * x for x in shares)

    # A narrow wgmma waits for A to come from shared memory. With fp8 and one consumer to a tile,
    # nothing overlaps the threads' additions.
    multiply = rates.multiply * tile.tile_m * maximum(width, 32 + width / 2)
    multiply *= 1 + 0.5 * (work.dtype in FLOAT8S) * (tile.alternate | (tile.tile_m == 64))
    multiply *= 1 - rates.idle * (1 - busy * mean / width)
    consumers = 1 + (1 - tile.alternate) * ((tile.tile_m > 64) + (tile.tile_m == 192) * 1)
    issue = rates.issue / tile.depth**0.5 + rates.exposed * multiply / consumers
    steps = ceil_div(k_bytes, partition.splits * tile.depth * LINE_BYTES) * tile.depth
    requests = _requests(tile, partition, steps, rates)
    power = rates.request_power * requests + rates.row_power * tile.tile_m
    multiply += busy * (power + rates.line_power * (partition.loaded_m + partition.loaded_n))
    delay = rates.delay / maximum(1, partition.stages - 1) / tile.depth
    step = _slowest(
        rates.sharpness, multiply, issue, delay, *_loads(work, tile, partition, requests, rates)
    )
    loop = step * steps

    plain = tile.tile_m * width * rates.store * maximum(work.out_dtype.itemsize, 4 * split) / 2
    store = plain + tile.tile_m * width * rates.fuse * work.fused * (partition.splits == 1)
    late = minimum(1, tile.deferred_columns / width) * plain * rates.hidden
    together = partition.waves * (loop + store) + (partition.waves - 1) * (rates.handover - late)
    # One consumer stores at half the speed of two, behind the other's loop.
    in_turn = partition.waves * _slowest(rates.sharpness, loop, loop / 2 + store)
    kernel = where(tile.alternate, in_turn + store * rates.last_store, together)

    elements = 1.0 * partition.m * partition.n
    ragged = (1 - tile.swap) * (partition.unit * work.out_dtype.itemsize < LINE_BYTES)
    written = elements * work.out_dtype.itemsize * (1 + rates.ragged * ragged)
    read = (partition.m + partition.n) * 1.0 * k_bytes
    dram = rates.dram * work.count * (read + written) / LINE_BYTES
    dram *= (1 + rates.idle_dram * (1 - busy) ** 2) * (1 + rates.mixed * split)
    second = rates.finish + rates.gather * partition.splits * work.count * elements * 4 / LINE_BYTES
    start = rates.cluster * (tile.down * tile.across // 2) + rates.late_start * tile.by_gpc
    return rates.launch + start + _slowest(rates.floor, kernel, dram) + second * split


def _slowest(sharpness: float, *times: Any) -> Any:
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _requests(tile: TileConfig, partition: Partition, steps: Any, rates: Rates) -> Any:
    """The lines that L2 sends to a GPC in a step, for each of its blocks."""
    blocks = partition.work_tiles / partition.waves
    tall = minimum(maximum(partition.group, tile.down), partition.rows)
    wave_rows = maximum(minimum(tall, blocks), minimum(partition.rows, blocks / partition.cols))
    wave_cols = minimum(partition.cols, blocks / wave_rows)
    # The rows and the columns of tiles that a GPC has, if its blocks are neighbours in the raster.
    tall, others = minimum(tall, _IN_A_GPC), _IN_A_GPC - 1
    rows = minimum(minimum(partition.rows, _IN_A_GPC), tall + others / partition.cols)
    cols = minimum(partition.cols, 1 + others / tall)
    in_order = where(tile.by_gpc, 1, rates.order)
    # Requests are merged only if they come at about the same time, and blocks fall out of step.
    merged = rates.reuse * (1 - rates.wave_loss * (partition.waves > 1))
    merged = merged * (1 - rates.swapped * tile.swap)
    merged = merged * (1 - rates.step_loss / (1 + _STEPS_TO_HALF_LOSS / (steps * partition.waves)))

    def share(distinct: Any, wanted_by: Any, multicast: Any) -> Any:
        scattered = (1 - (7 / 8) ** wanted_by) * 8 / wanted_by  # among eight GPCs, at random
        needed = in_order * distinct / _IN_A_GPC + (1 - in_order) * scattered
        return where(multicast > 1, 1 / multicast, 1 - merged * (1 - needed))  # never both

    of_a, of_b = share(rows, wave_cols, tile.across), share(cols, wave_rows, tile.down)
    return partition.loaded_m * of_a + partition.loaded_n * of_b


def _loads(
    work: Work, tile: TileConfig, partition: Partition, requests: Any, rates: Rates
) -> tuple[Any, Any]:
    """A step's time on the way into the fullest GPC, and on the way into a multiprocessor."""
    crooked = (0, rates.straddle, rates.straddle_sectors)
    of_a, of_b = as_tiled(tile, *(crooked[x] for x in work.straddling))
    halves = tile.by_rows * (partition.unit < 64)
    a, b = partition.loaded_m / tile.across, partition.loaded_n / tile.down
    dealt = tile.by_gpc * (tile.down * tile.across > 1)
    fetch = rates.request * requests * (1 + rates.misplaced * dealt)
    fetch += rates.cold * (partition.m + partition.n) / (partition.rows * partition.cols)
    fetch += a * (of_a + rates.shared_line * (partition.rows == 1))
    fetch += b * (of_b + rates.shared_line * (partition.cols == 1) + halves * rates.halves_straddle)

    # Blocks spread evenly if they find room at once. Otherwise they fill the GPCs that come free.
    busy = partition.work_tiles / partition.waves / work.multiprocessors
    full = where(tile.down * tile.across > 2, _IN_A_GPC / _IN_THE_LARGEST_GPC, 1)
    spread = where(tile.by_gpc | (busy <= 0.5), 1, rates.spread)
    fetch *= full - spread * maximum(0, full - busy)

    rows, cols = partition.loaded_m - partition.m, partition.loaded_n - partition.n
    zeros = maximum(0, rows) + maximum(0, cols)
    receive = rates.receive * (partition.loaded_m + partition.loaded_n) + rates.fill * zeros
    return fetch, receive + rates.halves * halves * b

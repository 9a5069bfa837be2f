"""The cost model: predicts how long the tuned kernel will take, with a given `Choice`.

It knows no shapes. It counts waves of tiles, and asks what holds up each step of one: the tensor
cores, the way from L2, or a ring too short to hide a load's delay. DRAM sets a floor under it all.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from matmul_book.general.problem import line_lengths
from matmul_book.general.tuning import FEW_COLUMNS, Choice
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
from matmul_book.layouts.dtypes import FLOAT8S
from matmul_book.layouts.hardware import LINE_BYTES
from matmul_book.layouts.mma_plan import WGMMA_M

_IN_A_GPC, _IN_THE_LARGEST_GPC = 16, 18  # multiprocessors
_STEPS_TO_HALF_LOSS = 150  # by then, half of `Rates.step_loss` is lost
# The rates were fitted without clusters of eight. This is such clusters' mean time on an H200,
# over what the rates give.
_EIGHTS = 1.04


@dataclass(frozen=True)
class Rates:
    """In nanoseconds. A *line* is a tile's: 128 bytes. An *element* is one of the result's.

    They are fitted to timings on an H100 and an H200, by `python -m matmul_book fit`.
    """

    # Starting.
    launch: float = 1060
    cluster: float = 47.2  # more, for each doubling of a cluster
    consumer: float = 151  # and for each consumer
    no_room: float = 48.2  # more, if its blocks are too many to start beside the kernel before
    no_room_loads: float = 0.538  # and then, for each line of a stage
    late_start: float = 690  # more, with `by_gpc`
    late_cluster: float = 268  # and then, with clusters
    short_crowd: float = 8.68  # each block that reads the same 128-byte lines, across cache lines
    crooked_crowd: float = 7.23  # or if they also start inside sectors

    # The tensor cores, and the power that they share.
    multiply: float = 0.0166  # an element, for one step
    idle: float = 0.0288  # the share of an idle multiprocessor's power that speeds up the rest
    request_power: float = 0.43  # what a `request`'s power takes from the tensor cores
    line_power: float = 0.0816  # the same for a line that is received
    issue: float = 115  # for a consumer to go round its loop
    finished_step: float = 57.6  # more, if it must finish each step before the next
    adding: float = 1.2  # the share more for fp8, if no other consumer multiplies while one adds
    transposing: float = 42.8  # more for a step of tf32 that goes by registers
    transposing_alone: float = 55.6  # and again, if no other consumer multiplies meanwhile

    # From L2 into a GPC.
    request: float = 2.14  # a line, for each block of a full GPC
    cold: float = 1.05  # more than `request`, for a line from DRAM
    shared_line: float = 0.125  # more, for a line that every block wants
    straddle: float = 0.4  # more, for one that lies across two cache lines
    straddle_sectors: float = 1.48  # or for one that also starts inside a 32-byte sector
    halves_straddle: float = 0.513  # the share more for that, if the line is received in halves
    crooked_pair: float = 0.317  # the share less, if both operands' lines start inside sectors
    reuse: float = 0.878  # the share of a GPC's repeated requests that L2 merges
    order: float = 0.372  # without `by_gpc`, the share of neighbouring blocks that meet in a GPC
    cluster_order: float = 0.232  # the same for clusters
    spread: float = 0.48  # how far they spread out from the fullest GPC
    four_spread: float = 0.787  # the same for clusters of four or eight
    wave_loss: float = 0.000963  # the share less that L2 merges, when there are several waves
    step_loss: float = 0.401  # the same, over a very long run of steps
    swapped: float = 0.000361  # the same, with `swap`
    misplaced: float = 0.0619  # the share more of a request, for clusters that count on `by_gpc`

    # Into a multiprocessor.
    receive: float = 0.782  # a line
    fill: float = 0.406  # more, for a line of zeros that is not shared
    halves: float = 0.431  # more, for a line that is received in halves
    crooked: float = 0.636  # the share of the cost of straddling that is paid again here
    overhang: float = 0.375  # more for a line of a step that lies past the end of K
    delay: float = 1170  # from asking for a stage until it has landed

    # The epilogue.
    store: float = 0.0278  # an element
    slice: float = 112  # a slice of a band
    clear: float = 1.08  # a column of a band of the accumulator, whether it is used or not
    hidden: float = 0.774  # the share of these three that a long loop hides, by storing late
    fuse: float = 1.67  # a column of a band, for each consumer's activation
    fuse_alone: float = 4.12  # more, however many consumers there are
    rivalry: float = 0.108  # the share more in ping-pong, where the other may be fusing too
    row_bias: float = 8.92  # a slice of a band, with `swap`
    column_bias: float = 124  # a slice, without it
    skip: float = 0.984  # with a bias or c, to jump over the code of a column of the accumulator
    first_c: float = 161  # for the first of c to come
    c: float = 0.162  # a column of a band of c, for each consumer
    c_step: float = 43.1  # a step of c, if it comes through the ring
    c_delay: float = 644  # or else a slice of a band of it
    handover: float = 314  # from one tile to the next, unless in ping-pong
    turn: float = 640  # from one of a consumer's tiles to its next, in ping-pong

    # DRAM, and the second kernel.
    dram: float = 0.0284  # a line
    ragged: float = 0.239  # the share more, to write tiles whose rows end inside a cache line
    seam: float = 0.392  # the same, for a lone line of a result whose rows are crooked
    idle_dram: float = 0.979  # the share more for DRAM, as the busy multiprocessors become few
    mixed: float = 0.0795  # the share more for DRAM, with K split
    crooked_split: float = 0.124  # more, for each degree of straddling along K
    finish: float = 1620  # to run the kernel that adds up the splits
    full_card: float = 1150  # more, if it finds no multiprocessor free to start on
    each_split: float = 53.5  # more, for each split
    gather: float = 0.0337  # a line of their partial sums

    # Where times overlap.
    sharpness: float = 9.78  # how nearly the slowest of several things alone sets a step's pace
    turn_sharpness: float = 9.17  # `sharpness`, for that against the two consumers' loops
    floor: float = 2.8  # `sharpness`, for the kernel against DRAM


RATES = Rates()


def predict(work: Work, choice: Choice, rates: Rates = RATES) -> float:
    """Seconds."""
    tile, partition = TileConfig.of(work, choice), partition_of(work, choice)
    return float(nanoseconds(work, tile, partition, rates)) / 1e9


def nanoseconds(work: Work, tile: TileConfig, partition: Partition, rates: Rates = RATES) -> Any:
    """`predict`, for one choice or for arrays of them. So it multiplies by tests, with no `if`."""
    placed = _Placement.of(work, tile, partition)
    loop = _mainloop(work, tile, partition, placed, rates)
    kernel = _all_waves(work, tile, partition, placed, loop, rates)
    dram = _dram(work, tile, partition, placed, rates)
    return where(tile.down * tile.across == 8, _EIGHTS, 1) * (
        _start(work, tile, partition, placed, rates)
        + _slowest(rates.floor, kernel, dram)
        + _second_sum(work, partition, placed, rates) * (partition.splits > 1)
    )


class _Placement(NamedTuple):
    """How the tiles lie on the card. Each is a number, or an array."""

    busy: Any  # the share of the multiprocessors that have a block
    mean_width: Any  # of all the tiles
    width: Any  # the mean of the busiest block's
    consumers: Any  # of one tile
    wave_rows: Any  # the rows and the columns of tiles that run at once
    wave_cols: Any

    @classmethod
    def of(cls, work: Work, tile: TileConfig, partition: Partition) -> "_Placement":
        blocks, wide = (
            partition.work_tiles / partition.waves,
            1 - partition.narrower / partition.cols,
        )
        shares = wide, np.ceil(partition.waves * wide) / partition.waves
        mean, width = (partition.width + partition.unit * x for x in shares)
        consumers = 1 + (1 - tile.alternate) * ((tile.tile_m > 64) + (tile.tile_m == 192) * 1)
        tall = minimum(maximum(partition.group, tile.down), partition.rows)
        rows = maximum(minimum(tall, blocks), minimum(partition.rows, blocks / partition.cols))
        cols = minimum(partition.cols, blocks / rows)
        return cls(blocks / work.multiprocessors, mean, width, consumers, rows, cols)


def _start(
    work: Work, tile: TileConfig, partition: Partition, placed: _Placement, rates: Rates
) -> Any:
    """The delays that no work hides."""
    doublings, crowded = tile.down // 2 + tile.across // 2, placed.busy > 0.5
    start = rates.launch + rates.cluster * doublings * (1 + crowded)
    start = start + rates.consumer * placed.consumers
    lines = (partition.loaded_m + partition.loaded_n) * tile.depth
    start = start + (rates.no_room + rates.no_room_loads * lines) * crowded
    start = start + (rates.late_start + rates.late_cluster * (doublings > 0)) * tile.by_gpc
    start = start + partition.waves * _crowding(work, tile, partition, placed, rates)
    return start + rates.first_c * work.reads_c * (partition.splits == 1)


def _mainloop(
    work: Work, tile: TileConfig, partition: Partition, placed: _Placement, rates: Rates
) -> Any:
    """A tile's time along K. Its steps are counted as if each were one line deep."""
    steps, lines = partition.steps * tile.depth, partition.loaded_m + partition.loaded_n
    multiply, issue = _multiplying(work, tile, placed, rates)
    multiply = multiply * (1 - rates.idle * (1 - placed.busy * placed.mean_width / placed.width))
    requests = _requests(tile, partition, placed, steps, rates)
    multiply += placed.busy * (rates.request_power * requests + rates.line_power * lines)
    delay = rates.delay / maximum(1, partition.stages - 1) / tile.depth
    loads = _loads(work, tile, partition, placed, requests, rates)
    past_k = steps - work.shape[2] * work.dtype.itemsize / partition.splits / LINE_BYTES
    step = _slowest(rates.sharpness, multiply, issue, delay, *loads)
    return step * steps + rates.overhang * lines * past_k


def _all_waves(
    work: Work, tile: TileConfig, partition: Partition, placed: _Placement, loop: Any, rates: Rates
) -> Any:
    """The busiest block's time for all its tiles, each of which takes `loop` along K."""
    waves, (send, fuse) = partition.waves, _epilogue(work, tile, partition, placed, rates)
    deferred = minimum(1, tile.deferred_columns / placed.width)
    late = deferred * rates.hidden * send * loop / (send + loop)
    together = waves * (loop + send + fuse) + (waves - 1) * (rates.handover - late)
    # In ping-pong, the loops follow one another, and so do each consumer's tiles.
    own = send + fuse * (1 + rates.rivalry * (waves > 1))
    by_one = (waves - 1) // 2 * (loop + own + rates.turn) + (2 - waves % 2) * loop
    in_turn = _slowest(rates.turn_sharpness, waves * loop, by_one * (waves > 2)) + own
    return where(tile.alternate, in_turn, together)


def _dram(
    work: Work, tile: TileConfig, partition: Partition, placed: _Placement, rates: Rates
) -> Any:
    """The time to read each input once, and to write the result."""
    # A cache line that is written in two halves costs more, unless they come at the same moment.
    elements, out_bytes = 1.0 * partition.m * partition.n, work.out_dtype.itemsize
    ragged = (1 - tile.swap) * (partition.unit * out_bytes < LINE_BYTES)
    seams = (work.shape[1] * out_bytes % LINE_BYTES != 0) / where(tile.swap, placed.consumers, 1)
    written = elements * out_bytes * (1 + rates.ragged * ragged + rates.seam * seams)
    read = (partition.m + partition.n) * 1.0 * work.shape[2] * work.dtype.itemsize
    read += work.reads_c * elements * out_bytes
    dram = rates.dram * work.count * (read + written) / LINE_BYTES
    mixed = (rates.mixed + rates.crooked_split * work.straddling_along_k) * (partition.splits > 1)
    return dram * (1 + rates.idle_dram * (1 - placed.busy) ** 2) * (1 + mixed)


def _second_sum(work: Work, partition: Partition, placed: _Placement, rates: Rates) -> Any:
    """The time of the kernel that adds up the splits."""
    lines = 4.0 * work.count * partition.m * partition.n / LINE_BYTES
    each_split = rates.each_split + rates.gather * lines
    return rates.finish + rates.full_card * placed.busy**8 + each_split * partition.splits


def _multiplying(work: Work, tile: TileConfig, placed: _Placement, rates: Rates) -> tuple[Any, Any]:
    """A step's time in the tensor cores, and in a consumer's loop."""
    width, consumers = placed.width, placed.consumers
    # A narrow wgmma waits for A to come from shared memory.
    multiply = rates.multiply * tile.tile_m * maximum(width, 32 + width / 2)
    issue = rates.issue / tile.depth**0.5
    if work.dtype in FLOAT8S:
        multiply = multiply * (1 + rates.adding * (consumers == 1))
    elif work.by_registers:
        multiply = multiply + rates.transposing + rates.transposing_alone * (consumers == 1)
    else:
        return multiply, issue
    return multiply, issue + rates.finished_step / tile.depth


def _epilogue(
    work: Work, tile: TileConfig, partition: Partition, placed: _Placement, rates: Rates
) -> tuple[Any, Any]:
    """A tile's time to send its slices, and to fuse them first."""
    width, consumers = placed.width, placed.consumers
    slices, whole = np.ceil(width / tile.slice_n), partition.splits == 1
    halves = maximum(work.out_dtype.itemsize, 4 * (1 - whole)) / 2  # 16-bit numbers' worth
    send = rates.store * consumers * WGMMA_M * width * halves
    send = tile.bands * (send + rates.slice * slices + rates.clear * tile.widest)
    fuse: Any = 0
    if work.fused:
        few = tile.swap * (1 - tile.alternate) * (width <= FEW_COLUMNS)
        columns = where(few, FEW_COLUMNS, slices * tile.slice_n)
        fuse = tile.bands * columns * (rates.fuse_alone + rates.fuse * consumers)
    if work.biased or work.reads_c:
        fuse = fuse + rates.skip * tile.widest
    if work.biased:
        fuse = fuse + slices * where(tile.swap, rates.row_bias * tile.bands, rates.column_bias)
    if work.reads_c:
        steps = np.ceil(partition.loaded_n * work.out_dtype.itemsize / LINE_BYTES)
        waits = where(tile.c_by_tma, rates.c_step * steps, rates.c_delay * tile.bands * slices)
        fuse = fuse + waits + rates.c * tile.bands * width * consumers
    return send, fuse * whole


def _crowding(
    work: Work, tile: TileConfig, partition: Partition, placed: _Placement, rates: Rates
) -> Any:
    """Blocks queue for the lines that they all read, most where short ones lie side by side."""
    shape = *as_tiled(tile, partition.m, partition.n), work.shape[2]
    crooked, lengths = (0, rates.short_crowd, rates.crooked_crowd), line_lengths(shape, work.orders)
    each = (
        crooked[straddle] * (LINE_BYTES / (length * work.dtype.itemsize)) ** 0.5
        for straddle, length in zip(work.straddling, lengths, strict=True)
    )
    of_a, of_b = as_tiled(tile, *each)
    return of_a * placed.wave_cols / tile.across + of_b * placed.wave_rows / tile.down


def _slowest(sharpness: float, *times: Any) -> Any:
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _requests(
    tile: TileConfig, partition: Partition, placed: _Placement, steps: Any, rates: Rates
) -> Any:
    """The lines that L2 sends to a GPC in a step, for each of its blocks."""
    tall = minimum(maximum(partition.group, tile.down), partition.rows)
    # The rows and the columns of tiles that a GPC has, if its blocks are neighbours in the raster.
    tall, others = minimum(tall, _IN_A_GPC), _IN_A_GPC - 1
    rows = minimum(minimum(partition.rows, _IN_A_GPC), tall + others / partition.cols)
    cols = minimum(partition.cols, 1 + others / tall)
    together = minimum(_IN_A_GPC, partition.rows * partition.cols)  # of one product and split
    in_order = where(tile.down * tile.across > 1, rates.cluster_order, rates.order)
    in_order = where(tile.by_gpc, 1, in_order)
    # Requests are merged only if they come at about the same time, and blocks fall out of step.
    merged = rates.reuse * (1 - rates.wave_loss * (partition.waves > 1))
    merged = merged * (1 - rates.swapped * tile.swap)
    merged = merged * (1 - rates.step_loss / (1 + _STEPS_TO_HALF_LOSS / (steps * partition.waves)))

    def share(distinct: Any, wanted_by: Any, multicast: Any) -> Any:
        scattered = (1 - (7 / 8) ** wanted_by) * 8 / wanted_by  # among eight GPCs, at random
        needed = in_order * distinct / together + (1 - in_order) * scattered
        return where(multicast > 1, 1 / multicast, 1 - merged * (1 - needed))  # never both

    of_a = share(rows, placed.wave_cols, tile.across)
    of_b = share(cols, placed.wave_rows, tile.down)
    return partition.loaded_m * of_a + partition.loaded_n * of_b


def _loads(
    work: Work,
    tile: TileConfig,
    partition: Partition,
    placed: _Placement,
    requests: Any,
    rates: Rates,
) -> tuple[Any, Any]:
    """A step's time on the way into the fullest GPC, and on the way into a multiprocessor."""
    crooked = (0, rates.straddle, rates.straddle_sectors)
    of_a, of_b = as_tiled(tile, *(crooked[x] for x in work.straddling))
    halves = tile.by_rows * (partition.unit < 64)
    a, b = partition.loaded_m / tile.across, partition.loaded_n / tile.down
    dealt = tile.by_gpc * (tile.down * tile.across > 1)
    fetch = rates.request * requests * (1 + rates.misplaced * dealt)
    fetch *= 1 - rates.crooked_pair * (min(work.straddling) > 1)
    fetch += rates.cold * (partition.m + partition.n) / (partition.rows * partition.cols)
    fetch += a * (of_a + rates.shared_line * (partition.rows == 1))
    fetch += b * (of_b + rates.shared_line * (partition.cols == 1) + halves * rates.halves_straddle)

    # Blocks spread evenly if they find room at once. Otherwise they fill the GPCs that come free.
    busy, fours = placed.busy, tile.down * tile.across > 2
    full = where(fours, _IN_A_GPC / _IN_THE_LARGEST_GPC, 1)
    spread = where(tile.by_gpc | (busy <= 0.5), 1, where(fours, rates.four_spread, rates.spread))
    fetch *= full - spread * maximum(0, full - busy)

    receive = rates.receive * (partition.loaded_m + partition.loaded_n)
    receive += rates.crooked * (a * of_a + b * of_b) + rates.halves * halves * b
    return fetch, receive + rates.fill * _zeros(work, tile, partition)


def _zeros(work: Work, tile: TileConfig, partition: Partition) -> Any:
    """The lines past an edge in a step of the busiest block, unless a cluster shares them out."""
    last, waves = partition.cols - 1, partition.waves
    left = last * partition.width + maximum(0, last - partition.narrower) * partition.unit
    top = (work.reads_c & (partition.splits == 1)) * (partition.rows - 1) * tile.tile_m  # unshifted
    sides = (
        (top - partition.m, partition.loaded_m, tile.across, partition.rows),
        (left - partition.n, partition.loaded_n, tile.down, partition.cols),
    )
    return sum(
        np.clip(start + loaded, 0, loaded) * (sharers == 1) * np.ceil(waves / tiles) / waves
        for start, loaded, sharers, tiles in sides
    )

"""The cost model: predicts how long the tuned kernel will take, with a given `Choice`.

It knows no shapes. It counts waves of tiles, and asks what holds up each step of one: the tensor
cores, the way from L2, or a ring too short to hide a load's delay. DRAM sets a floor under it all.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from matmul_book.general.tuning import Choice
from matmul_book.general.work import (
    Form,
    Partition,
    Work,
    as_tiled,
    least,
    most,
    partition_of,
    where,
)
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import FLOAT8S
from matmul_book.layouts.hardware import LINE_BYTES

_IN_A_GPC, _IN_THE_LARGEST_GPC = 16, 18  # multiprocessors
_STEPS_TO_WANDER = 150  # by then, half of `Rates.wander` is lost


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
    crowd: float = 0.216  # more, for a line that every block wants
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
    thin: float = 0.606  # the share more for DRAM, as the busy multiprocessors become few
    mixed: float = 0.131  # the share more for DRAM, with K split
    request: float = 1.92  # a line from L2, for each block of a full GPC
    request_power: float = 0.198  # what its power takes from the tensor cores
    row_power: float = 0.0872  # the same for a row of A's tile, which a narrow wgmma reads as often
    line_power: float = 0.0581  # and for a line that is received
    late_start: float = 679  # more to launch, with `by_gpc`
    order: float = 0.193  # without it, the share of neighbouring blocks that still meet in a GPC
    spread: float = 0.333  # and how far they spread out from the fullest GPC
    drift: float = 0.0749  # the share less that L2 merges, when there are several waves
    wander: float = 0.518  # the same, over a very long run of steps
    swapped: float = 0.12  # the same, with `swap`
    misplaced: float = 0.097  # the share more of a request, for clusters that count on `by_gpc`
    floor: float = 3.06  # `sharpness`, for the kernel against DRAM


RATES = Rates()


def predict(work: Work, choice: Choice, rates: Rates = RATES) -> float:
    """Seconds."""
    return float(nanoseconds(work, Form.of(work, choice), partition_of(work, choice), rates)) / 1e9


def nanoseconds(work: Work, form: Form, cut: Partition, rates: Rates = RATES) -> Any:
    """`predict`, for one choice or for arrays of them. So it multiplies by tests, with no `if`."""
    k_bytes, split = work.shape[2] * work.dtype.itemsize, cut.splits > 1
    busy = cut.work_tiles / cut.waves / work.multiprocessors
    # The mean width of all the tiles, and of the busiest block's.
    wide = 1 - cut.narrower / cut.cols
    mean, width = (cut.width + cut.unit * x for x in (wide, np.ceil(cut.waves * wide) / cut.waves))

    # A narrow wgmma waits for A to come from shared memory. With fp8 and one consumer to a tile,
    # nothing overlaps the threads' additions.
    multiply = rates.multiply * form.tile_m * most(width, 32 + width / 2)
    multiply *= 1 + 0.5 * (work.dtype in FLOAT8S) * (form.alternate | (form.tile_m == 64))
    multiply *= 1 - rates.idle * (1 - busy * mean / width)
    consumers = 1 + (1 - form.alternate) * ((form.tile_m > 64) + (form.tile_m == 192) * 1)
    issue = rates.issue / form.depth**0.5 + rates.exposed * multiply / consumers
    steps = ceil_div(k_bytes, cut.splits * form.depth * LINE_BYTES) * form.depth
    requests = _requests(form, cut, steps, rates)
    power = rates.request_power * requests + rates.row_power * form.tile_m
    multiply += busy * (power + rates.line_power * (cut.loaded_m + cut.loaded_n))
    delay = rates.delay / most(1, cut.stages - 1) / form.depth
    step = _slowest(
        rates.sharpness, multiply, issue, delay, *_loads(work, form, cut, requests, rates)
    )
    loop = step * steps

    plain = form.tile_m * width * rates.store * most(work.out_dtype.itemsize, 4 * split) / 2
    store = plain + form.tile_m * width * rates.fuse * work.fused * (cut.splits == 1)
    late = least(1, form.deferred_columns / width) * plain * rates.hidden
    together = cut.waves * (loop + store) + (cut.waves - 1) * (rates.handover - late)
    # One consumer stores at half the speed of two, behind the other's loop.
    in_turn = cut.waves * _slowest(rates.sharpness, loop, loop / 2 + store)
    kernel = where(form.alternate, in_turn + store * rates.last_store, together)

    elements = 1.0 * cut.m * cut.n
    ragged = (1 - form.swap) * (cut.unit * work.out_dtype.itemsize < LINE_BYTES)
    written = elements * work.out_dtype.itemsize * (1 + rates.ragged * ragged)
    dram = rates.dram * work.count * ((cut.m + cut.n) * 1.0 * k_bytes + written) / LINE_BYTES
    dram *= (1 + rates.thin * (1 - busy) ** 2) * (1 + rates.mixed * split)
    second = rates.finish + rates.gather * cut.splits * work.count * elements * 4 / LINE_BYTES
    start = rates.cluster * (form.down * form.across // 2) + rates.late_start * form.by_gpc
    return rates.launch + start + _slowest(rates.floor, kernel, dram) + second * split


def _slowest(sharpness: float, *times: Any) -> Any:
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def _requests(form: Form, cut: Partition, steps: Any, rates: Rates) -> Any:
    """The lines that L2 sends to a GPC in a step, for each of its blocks."""
    blocks, tall = cut.work_tiles / cut.waves, least(most(cut.group, form.down), cut.rows)
    wave_rows = most(least(tall, blocks), least(cut.rows, blocks / cut.cols))
    wave_cols = least(cut.cols, blocks / wave_rows)
    # The rows and the columns of tiles that a GPC has, if its blocks are neighbours in the raster.
    tall, others = least(tall, _IN_A_GPC), _IN_A_GPC - 1
    rows = least(least(cut.rows, _IN_A_GPC), tall + others / cut.cols)
    cols = least(cut.cols, 1 + others / tall)
    in_order = where(form.by_gpc, 1, rates.order)
    # Requests are merged only if they come at about the same time, and blocks fall out of step.
    merged = rates.reuse * (1 - rates.drift * (cut.waves > 1)) * (1 - rates.swapped * form.swap)
    merged = merged * (1 - rates.wander / (1 + _STEPS_TO_WANDER / (steps * cut.waves)))

    def share(distinct: Any, wanted_by: Any, multicast: Any) -> Any:
        scattered = (1 - (7 / 8) ** wanted_by) * 8 / wanted_by  # among eight GPCs, at random
        needed = in_order * distinct / _IN_A_GPC + (1 - in_order) * scattered
        return where(multicast > 1, 1 / multicast, 1 - merged * (1 - needed))  # never both

    of_a, of_b = share(rows, wave_cols, form.across), share(cols, wave_rows, form.down)
    return cut.loaded_m * of_a + cut.loaded_n * of_b


def _loads(work: Work, form: Form, cut: Partition, requests: Any, rates: Rates) -> tuple[Any, Any]:
    """A step's time on the way into the fullest GPC, and on the way into a multiprocessor."""
    crooked = (0, rates.straddle, rates.straddle_sectors)
    of_a, of_b = as_tiled(form, *(crooked[x] for x in work.straddling))
    halves = form.by_rows * (cut.unit < 64)
    a, b = cut.loaded_m / form.across, cut.loaded_n / form.down
    dealt = form.by_gpc * (form.down * form.across > 1)
    fetch = rates.request * requests * (1 + rates.misplaced * dealt)
    fetch += rates.cold * (cut.m + cut.n) / (cut.rows * cut.cols)
    fetch += a * (of_a + rates.crowd * (cut.rows == 1))
    fetch += b * (of_b + rates.crowd * (cut.cols == 1) + halves * rates.halves_straddle)

    # Blocks spread evenly if they find room at once. Otherwise they fill the GPCs that come free.
    busy = cut.work_tiles / cut.waves / work.multiprocessors
    full = where(form.down * form.across > 2, _IN_A_GPC / _IN_THE_LARGEST_GPC, 1)
    spread = where(form.by_gpc | (busy <= 0.5), 1, rates.spread)
    fetch *= full - spread * most(0, full - busy)

    zeros = most(0, cut.loaded_m - cut.m) + most(0, cut.loaded_n - cut.n)
    receive = rates.receive * (cut.loaded_m + cut.loaded_n) + rates.fill * zeros
    return fetch, receive + rates.halves * halves * b

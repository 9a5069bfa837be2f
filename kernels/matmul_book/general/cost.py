"""The cost model: predicts how long the tuned kernel will take, with a given `Choice`.

It knows no shapes. It counts waves of tiles, and asks what holds up each step of one: the tensor
cores, the way from L2, or a ring too short to hide a load's delay. DRAM sets a floor under it all.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from matmul_book.general.tuning import Choice
from matmul_book.general.work import Form, Partition, Work, as_tiled, least, most, partition_of
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import FLOAT8S
from matmul_book.layouts.hardware import LINE_BYTES


@dataclass(frozen=True)
class Rates:
    """In nanoseconds. A *line* is a tile's: 128 bytes. An *element* is one of the result's.

    They are fitted to timings on an H100, by `python -m matmul_book fit`.
    """

    launch: float = 2860
    cluster: float = 344  # more, to launch clusters
    multiply: float = 0.0208  # an element, for one step
    idle: float = 0.609  # the share of an idle multiprocessor's power that speeds up the rest
    receive: float = 0.913  # a line, into one multiprocessor
    fill: float = 2.27  # a line of zeros
    cold: float = 2.5  # a line from DRAM, for a block that alone wants it
    reuse: float = 0.261  # how quickly that falls as more blocks want the line
    crowd: float = 0.461  # more, to multicast a line that every cluster wants
    straddle: float = 0.585  # more, for one that lies across two cache lines
    straddle_sectors: float = 1.26  # or for one that also starts inside a 32-byte sector
    halves: float = 0.547  # more, for a line that is received in halves
    halves_straddle: float = 0.741  # the share more that such a line pays for straddling
    delay: float = 947  # from asking for a stage until it has landed
    store: float = 0.0215  # an element
    hidden: float = 0.484  # the share of `store` that is saved by storing late
    last_store: float = 0.772  # the share of `store` for the last tile, in ping-pong
    fuse: float = 0.126  # an element, for a bias and an activation
    dram: float = 0.0408  # a line
    ragged: float = 0.466  # the share more, to write tiles whose rows end inside a cache line
    finish: float = 1390  # to run the kernel that adds up the splits
    gather: float = 0.049  # a line of their partial sums
    sharpness: float = 5.14  # how nearly the slowest of several things alone sets the pace
    issue: float = 84.4  # for a consumer to go round its loop
    exposed: float = 0.413  # the share of its own wgmmas' time that it adds to that
    handover: float = 906  # from one tile to the next, unless in ping-pong
    thin: float = 0.2  # the share more for DRAM, as the busy multiprocessors become few
    mixed: float = 0.0592  # the share more for DRAM, with K split


RATES = Rates()


def predict(work: Work, choice: Choice, rates: Rates = RATES) -> float:
    """Seconds."""
    return float(nanoseconds(work, Form.of(work, choice), partition_of(work, choice), rates)) / 1e9


def nanoseconds(work: Work, form: Form, cut: Partition, rates: Rates = RATES) -> Any:
    """`predict`, for one choice or for arrays of them. So it multiplies by tests, with no `if`."""
    depth, cluster = work.shape[2] * work.dtype.itemsize, form.down * form.across
    steps, split = ceil_div(depth, cut.splits * LINE_BYTES), cut.splits > 1
    busy = cut.work_tiles / cut.waves / work.multiprocessors
    # The mean width of all the tiles, and of the busiest block's.
    wide = 1 - cut.narrower / cut.cols
    mean, width = (cut.width + cut.unit * x for x in (wide, np.ceil(cut.waves * wide) / cut.waves))

    def slowest(*times: Any) -> Any:
        return sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness)

    # A narrow wgmma waits for A to come from shared memory. With fp8 and one consumer to a tile,
    # nothing overlaps the threads' additions.
    multiply = rates.multiply * form.tile_m * most(width, 32 + width / 2)
    multiply *= 1 + 0.5 * (work.dtype in FLOAT8S) * (form.alternate | (form.tile_m == 64))
    multiply *= 1 - rates.idle * (1 - busy * mean / width)

    # The fewer clusters that want a line, the likelier that each must wait for DRAM.
    crooked = (0, rates.straddle, rates.straddle_sectors)
    of_a, of_b = as_tiled(form, *(crooked[x] for x in work.straddling))
    halves = form.by_rows * (cut.unit < 64)
    a, b = cut.loaded_m / form.across, cut.loaded_n / form.down
    fetch = a * (of_a + rates.cold / (cut.cols / form.across) ** rates.reuse)
    fetch += b * (of_b + rates.cold / (cut.rows / form.down) ** rates.reuse)
    fetch += b * halves * rates.halves_straddle
    fetch += rates.crowd * a * (form.across > 1) * (cut.rows == 1)
    fetch += rates.crowd * b * (form.down > 1) * (cut.cols == 1)
    fetch *= 1 - 0.5 * ((busy <= 0.5) & (cluster == 1))  # two multiprocessors share a way to L2
    zeros = most(0, cut.loaded_m - cut.m) + most(0, cut.loaded_n - cut.n)
    receive = rates.receive * (cut.loaded_m + cut.loaded_n) + rates.fill * zeros
    receive += rates.halves * halves * b
    consumers = 1 + (1 - form.alternate) * ((form.tile_m > 64) + (form.tile_m == 192) * 1)
    issue = rates.issue + rates.exposed * multiply / consumers
    loop = steps * slowest(multiply, issue, fetch, receive, rates.delay / (cut.stages - 1))

    plain = form.tile_m * width * rates.store * most(work.out_dtype.itemsize, 4 * split) / 2
    store = plain + form.tile_m * width * rates.fuse * work.fused * (cut.splits == 1)
    late = least(1, form.deferred_columns / width) * plain * rates.hidden
    together = cut.waves * (loop + store) + (cut.waves - 1) * (rates.handover - late)
    # One consumer stores at half the speed of two, behind the other's loop.
    in_turn = cut.waves * slowest(loop, loop / 2 + store) + store * rates.last_store
    kernel = together + (in_turn - together) * form.alternate

    elements = 1.0 * cut.m * cut.n
    ragged = (1 - form.swap) * (cut.unit * work.out_dtype.itemsize < LINE_BYTES)
    written = elements * work.out_dtype.itemsize * (1 + rates.ragged * ragged)
    dram = rates.dram * work.count * ((cut.m + cut.n) * 1.0 * depth + written) / LINE_BYTES
    dram *= (1 + rates.thin * (1 - busy) ** 2) * (1 + rates.mixed * split)
    second = rates.finish + rates.gather * cut.splits * work.count * elements * 4 / LINE_BYTES
    return rates.launch + rates.cluster * (cluster > 1) + slowest(kernel, dram) + second * split

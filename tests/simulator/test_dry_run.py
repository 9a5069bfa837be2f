"""A dry run must find what a kernel does, however odd, or say why it cannot."""

import math
from collections import Counter

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.authoring.studies.trials import trial_of
from matmul_book.ptx.instruction import EachB32, instruction
from matmul_book.simulator.timing import thread
from matmul_book.simulator.timing.cards import Rates
from matmul_book.simulator.timing.dry_run import counted, dry_run
from matmul_book.simulator.timing.programs import Program, Surroundings

F32 = np.float32


def empty(*shape, dtype=F32):
    return np.empty(shape, dtype)


def product(version, m, n, k):
    sides = (m, k), (k, n), (m, n)
    return mb.configure(version).launch(*(np.zeros(x, np.float16) for x in sides))


@pytest.mark.parametrize("name", ["v1", "v6", "p1", "v0_tiled"])
def test_it_counts_the_operations_of_turns_and_blocks_that_it_skips(name):
    shape = 512, 256, 16384
    assert mb.estimate(product(name, *shape)).flop == pytest.approx(2 * math.prod(shape))


@pytest.mark.not_quick
def test_it_finds_the_events_that_the_simulator_does():
    launch = product(mb.configure("v4", tile_m=64, tile_n=16, tile_k=16), 64, 16, 16 * 120)
    (block,) = dry_run(launch).samples[0].blocks
    assert all(any(op[0] == "repeat" for op in ops) for ops in block)
    found = Counter()
    for op, times in (x for ops in block for x in counted(ops)):
        found[op[0]] += times
    events = Counter(event.kind for event in mb.simulate(launch, checks=False).events)
    for kind in "load", "wgmma", "store", "arrive":
        assert found[kind] == events[kind] > 0


@cuda.jit
def scribble(g_x, g_counts):
    i = cuda.grid(1)
    g_x[i] += 1
    g_x[i : i + 1][0] = 5
    parts.store_words(g_x, i // 4 * 4, (1, 2, 3, 4))
    cuda.atomic.add(g_counts, 0, 1)


def test_it_changes_no_array():
    x, counts = np.arange(1024, dtype=F32), np.zeros(1, np.int32)
    mb.estimate(mb.Launch(scribble, 4, 256, (x, counts)))
    assert np.array_equal(x, np.arange(1024))
    assert not counts.any()
    assert x.flags.writeable
    a, b, c = np.ones((3, 256, 256), np.float16)
    mb.estimate(mb.configure("v4").launch(a, b, c))
    assert (c == 1).all()


@cuda.jit
def gather(g_x, g_where, g_y):
    i = cuda.grid(1)
    g_y[i] = g_x[g_where[i]]


@pytest.mark.not_quick
def test_neither_numbers_nor_where_they_lie_change_it_but_indices_do():
    def time(where, x):
        return mb.estimate(mb.Launch(gather, 4096, 256, (x, where, empty(2**20)))).microseconds

    in_order, x = np.arange(2**20, dtype=np.int32), np.zeros(2**24, F32)
    assert time(in_order, x) == time(in_order.copy(), np.full_like(x, np.nan))
    scattered = np.random.default_rng(0).integers(2**24, size=2**20, dtype=np.int32)
    assert time(scattered, x) > 3 * time(in_order, x)


@cuda.jit
def segments(g_x, g_offsets, g_sums):
    total = F32(0)
    for row in range(g_offsets[cuda.blockIdx.x], g_offsets[cuda.blockIdx.x + 1]):
        total += g_x[row, cuda.threadIdx.x]
    g_sums[cuda.blockIdx.x, cuda.threadIdx.x] = total


@cuda.jit
def staged_segments(g_x, g_offsets, g_sums):
    s_ends = cuda.shared.array(2, np.int32)
    if cuda.threadIdx.x < 2:
        s_ends[cuda.threadIdx.x] = g_offsets[cuda.blockIdx.x + cuda.threadIdx.x]
    cuda.syncthreads()
    total = F32(0)
    for row in range(s_ends[0], s_ends[1]):
        total += g_x[row, cuda.threadIdx.x]
    g_sums[cuda.blockIdx.x, cuda.threadIdx.x] = total


def summing(kernel, lengths):
    offsets = np.cumsum([0, *lengths]).astype(np.int32)
    args = empty(offsets[-1], 32), offsets, empty(len(lengths), 32)
    return mb.Launch(kernel, len(lengths), 32, args)


@pytest.mark.parametrize("kernel", [segments, staged_segments])
def test_offsets_steer_it_and_one_long_block_among_many_is_found(kernel):
    even = mb.estimate(summing(kernel, [200] * 100))
    uneven = mb.estimate(summing(kernel, [100] * 37 + [10_100] + [100] * 62))
    assert even.flop == uneven.flop == pytest.approx(32 * 20_000)
    assert 30 < uneven.microseconds / even.microseconds < 51
    assert uneven.limit == "last wave"


@cuda.jit
def banded(g_x, g_y, low, high):
    total = F32(0)
    for row in range(len(g_x)):
        if low <= row < high:
            total += g_x[row, cuda.threadIdx.x]
    g_y[cuda.threadIdx.x] = total


@pytest.mark.parametrize(("low", "high"), [(0, 900), (700, 2000), (1000, 1100), (1200, 1203)])
def test_a_loop_that_skips_work_is_not_taken_for_one_that_repeats(low, high):
    launch = mb.Launch(banded, 1, 32, (empty(2000, 32), empty(32), low, high))
    assert mb.estimate(launch).flop == 32 * (high - low)


@cuda.jit
def leaves_early(g_x, last):
    total = F32(0)
    for i in range(10**6):
        if i == last:
            break
        total += g_x[i % 64, cuda.threadIdx.x]
    g_x[0, cuda.threadIdx.x] = total


@pytest.mark.parametrize("last", [3, 500, 765_432])
def test_a_loop_that_is_left_early_ends_there(last):
    assert mb.estimate(mb.Launch(leaves_early, 1, 32, (empty(64, 32), last))).flop == 32 * last


@cuda.jit
def now_and_then(g_x, every):
    total = F32(0)
    for i in range(1200):
        g_x[0, cuda.threadIdx.x] = total
        if i % every == every // 2:
            total += g_x[1, cuda.threadIdx.x]


@pytest.mark.parametrize("every", [3, 24, 100, 600])
def test_what_is_done_only_now_and_then_is_counted(every):
    found = mb.estimate(mb.Launch(now_and_then, 1, 32, (empty(2, 32), every)))
    assert found.flop == 32 * 1200 / every


@cuda.jit
def chain(g_x, turns):
    x = F32(0)
    for _ in range(turns):
        x = x * F32(0.5) + F32(1)
    g_x[cuda.grid(1)] = x


def test_a_billion_turns_are_counted_and_not_run():
    found = mb.estimate(mb.Launch(chain, 132, 1024, (empty(132 * 1024), 10**9)))
    assert found.flop == 2 * 132 * 1024 * 10**9
    assert found.limit == "arithmetic"
    assert 20 < found.tflops <= 67


@cuda.jit
def count_up(g_offsets):
    g_offsets[cuda.threadIdx.x] = 50 * cuda.threadIdx.x


def test_launches_add_up_unless_one_steers_the_next():
    second = summing(segments, [50] * 31)
    first = mb.Launch(count_up, 1, 32, (np.zeros(32, np.int32),))
    each = [mb.estimate(x).microseconds for x in (first, second)]
    both = mb.estimate([first, second])
    assert both.microseconds == pytest.approx(sum(each))
    assert sum(both.shares.values()) == pytest.approx(1)
    assert both.sentence.startswith("Launch 2 of 2")
    with pytest.raises(mb.CannotEstimate, match=r"(?s)what g_offsets holds by then.*for row in"):
        mb.estimate([mb.Launch(count_up, 1, 32, second.args[1:2]), second])


@cuda.jit
def takes_tickets(g_next, g_x):
    while (row := cuda.atomic.add(g_next, 0, 1)) < len(g_x):
        g_x[row] = 1


@cuda.jit
def converges(g_x):
    s_x = cuda.shared.array(32, F32)
    s_x[cuda.threadIdx.x] = g_x[cuda.threadIdx.x]
    cuda.syncthreads()
    for i in range(int(s_x[0]) * 100):
        g_x[i % 32] = 0


@cuda.jit
def half_meets(g_x):
    if cuda.threadIdx.x < 32:
        cuda.syncthreads()


@instruction("redux.sync.add.s32 $result, $value, -1;", together=32)
def warp_total(warp, value: EachB32) -> EachB32:
    return [sum(value)] * 32


@cuda.jit
def reduces(g_x):
    g_x[0] = warp_total(1)


REFUSED = {
    "what an atomic finds in g_next": (takes_tickets, np.zeros(1, np.int32), empty(64)),
    "depends on the numbers": (converges, empty(32)),
    r"wait for ever.*\n.*cuda.syncthreads": (half_meets, empty(1)),
    "no time for warp_total": (reduces, empty(1)),
    "g_x is one number broadcast": (half_meets, np.broadcast_to(F32(0), (4096, 4096))),
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_it_cannot_follow_is_refused_by_name(why, monkeypatch):
    monkeypatch.setattr(thread, "MOST_EFFORT", 10_000)
    kernel, *args = REFUSED[why]
    with pytest.raises(mb.CannotEstimate, match=why):
        mb.estimate(mb.Launch(kernel, 4, 64, tuple(args)))


def test_a_ring_that_is_never_released_is_refused_with_its_lines():
    stuck = mb.edit("v2", "pipe.release(step - cfg.lag)", "pass")
    with pytest.raises(mb.CannotEstimate, match=r"(?s)pipe.acquire.*pipe.wait"):
        mb.estimate(product(mb.configure(stuck, tile_m=64, tile_n=16), 64, 16, 1024))


def test_other_cards_are_refused_by_name():
    with pytest.raises(mb.CannotEstimate, match="tcgen05_alloc needs Blackwell"):
        mb.estimate(product("b1", 256, 256, 256))
    for card in "B200", "A100", "h100", None:
        with pytest.raises(mb.CannotEstimate, match=f"no estimate for {card!r}"):
            mb.estimate(product("v1", 256, 256, 256), card=card)


def test_a_fault_that_it_meets_is_the_simulators():
    with pytest.raises(mb.BadAccess, match=r"g_x\[1023\] is outside"):
        mb.estimate(mb.Launch(chain, 4, 256, (empty(1020), 3)))


@pytest.mark.parametrize("turns", range(1, 12))
def test_lanes_with_one_turn_more_than_their_neighbours_load_no_more_than_they_do(turns):
    """Whatever the length at which a sketch begins to skip turns."""
    row = {"kernel": "matvec", "settings": {"threads": 64}, "shape": [40_000, 256 * turns + 32]}
    launch = trial_of(row).launch
    assert 0.99 < mb.estimate(launch).dram_read / launch.args[0].nbytes < (turns + 1.1) / turns


@pytest.mark.parametrize(("k", "share"), [(4096, 0.5), (4096 + 64, 0)])
def test_a_box_finds_its_lines_in_l2_only_if_they_start_where_drams_pieces_do(k, share):
    """A step takes 128 bytes of each row, and L2 fetches 256."""
    row = {"kernel": "v2", "settings": {"b_order": "F"}, "shape": [256, 256, k]}
    promoted = dry_run(trial_of(row).launch).promoted
    assert list(promoted.values()) == pytest.approx([share] * 2, rel=0.2)


def test_a_division_is_counted_as_a_function():
    @cuda.jit
    def divide(g_x):
        g_x[0] = g_x[1] / g_x[2] * g_x[3]

    ((ops,),) = dry_run(mb.Launch(divide, 1, 1, (np.ones(4, np.float32),))).samples[0].blocks
    assert sum(op[4] for op in ops if op[0] == "work") == 1


def test_a_loop_costs_every_warp_that_turns_it_though_few_have_arithmetic():
    @cuda.jit
    def turns(g_x, working):
        x, left = F32(0), 200
        while left:
            cuda.syncthreads()
            if cuda.threadIdx.x < working:
                x += F32(1)
            left -= 1
        g_x[cuda.grid(1)] = x

    few, every = (mb.Launch(turns, 1320, 1024, (empty(1320 * 1024), n)) for n in (32, 1024))
    assert 0.8 < mb.estimate(few).microseconds / mb.estimate(every).microseconds < 1


@pytest.mark.parametrize(("end", "divisions"), [(0, 0), (1, 1)])
def test_an_empty_loop_with_a_step_divides_nothing(end, divisions):
    @cuda.jit
    def strided(g_x, end):
        for i in range(0, end, cuda.blockDim.x + 1):
            g_x[i] = 0
        g_x[1] = 0

    ((ops,),) = dry_run(mb.Launch(strided, 1, 1, (empty(2), end))).samples[0].blocks
    assert sum(op[0] == "stride" for op in ops) == divisions


@pytest.mark.parametrize("count", [1000, 10**9])
def test_skipped_wgmmas_of_one_group_all_take_their_time(count):
    run = dry_run(product("v1", 128, 128, 64))
    group = [("repeat", 0, count, (("wgmma", 0, 256, True, 0),)), ("commit", 0)]
    program = Program(group, run.roles[0], run, Surroundings(1, 1, 1, {}), Rates())
    ((_, _, wgmmas, cycles, _),) = program.steps
    assert wgmmas <= 64
    assert wgmmas * cycles == pytest.approx(128 * count)


def test_one_line_that_loads_two_arrays_is_a_place_for_each():
    @cuda.jit
    def add(g_x, g_y, g_sums):
        total = F32(0)
        for g in g_x, g_y:
            total += g[cuda.grid(1)]
        g_sums[cuda.grid(1)] = total

    panels = dry_run(mb.Launch(add, 2, 32, (empty(64), empty(64), empty(64)))).panels
    assert {x.array for x in panels} == {0, 1}


def test_blocks_that_no_glance_reaches_share_what_they_read():
    """A column of this grid has more blocks than are looked at, and a wave has several columns."""
    row = {"kernel": "v1", "settings": {"tile_m": 64, "tile_n": 64}, "shape": [16384, 1024, 4096]}
    launch, columns, of_a = trial_of(row).launch, 1024 // 64, 2 * 16384 * 4096
    assert dry_run(launch).panels[-1].block < 16384 // 64
    assert mb.estimate(launch).dram_read < columns * of_a / 2


def test_rows_of_zeros_take_longer_than_rows_of_numbers():
    def time(m):
        row = {"kernel": "v2", "settings": {"tile_n": 32}, "shape": [m, 4224, 4096]}
        return mb.estimate(trial_of(row).launch).microseconds

    assert time(16) > 1.3 * time(128)

"""The cost model, and the machine code of the kernels that it picks."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.authoring.studies.choices import UNSEEN
from matmul_book.benchmark.results import SUITE_SHAPES
from matmul_book.dispatch import repacking
from matmul_book.dispatch.gemm import plan
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general import portable
from matmul_book.general.choosing import (
    MENU,
    candidates,
    choose,
    choose_for_lengths,
    rounded,
)
from matmul_book.general.cost import predict
from matmul_book.general.scheduler import GpcOrder, TileScheduler
from matmul_book.general.split_k import WORKSPACE_BYTES
from matmul_book.general.tuning import CLUSTERS, Choice
from matmul_book.general.work import Work, config_of, partition_of, work_tiles_of
from matmul_book.simulator.run import launches_noted
from matmul_book.simulator.workspace import Workspace


def planned(shape, dtype=mb.bfloat16, orders="CF", count=1, choice=None, **options):
    """A call's launches, and its scratch arrays. The memory is never touched."""
    (m, n, k), scratch = shape, []
    a, b = (
        np.empty((count, *side), dtype)
        if order == "C"
        else np.empty((count, *side[::-1]), dtype).mT
        for side, order in zip(((m, k), (k, n)), orders, strict=True)
    )
    space, (problem, _) = Workspace(), Request.of(a, b, **options).with_result()
    space.empty = lambda *array: scratch.append(np.empty(*array)) or scratch[-1]
    with launches_noted() as launches:
        repacking.multiply(space, plan.family_on(space.arch, problem, choice), problem)
    return launches, scratch


@pytest.mark.parametrize("seed", range(40))
def test_any_product_gets_a_kernel_that_fits_and_a_bounded_workspace(seed):
    rng = random.Random(seed)
    shape = [16 * int(2 ** rng.uniform(0, most)) for most in (8, 8, 11)]
    dtype = rng.choice(["f2", "f2", "i1", mb.float8_e4m3fn])
    orders = rng.choice(["CC", "CF", "FC", "FF"]) if dtype == "f2" else "CF"
    launches, scratch = planned(shape, dtype, orders, rng.choice([1, 1, 3]))
    is_portable = launches[0].kernel is portable.kernel
    assert plan.is_slight(*shape) if is_portable else launches[0].blocks <= 132
    assert len(launches) == 1 + len(scratch) <= 2
    assert sum(array.nbytes for array in scratch) <= WORKSPACE_BYTES


@pytest.mark.parametrize("shape", SUITE_SHAPES + UNSEEN, ids=str)
@pytest.mark.parametrize("multiprocessors", [114, 132])
def test_the_pick_keeps_most_of_any_card_busy(shape, multiprocessors):
    work = Work.dense(shape, "F", multiprocessors=multiprocessors)
    tiles = work_tiles_of(work, choose(work))
    least = 0.45 if shape[0] <= 16 else 0.75  # half of a card can take all that DRAM gives
    assert tiles / -(-tiles // multiprocessors) >= least * multiprocessors


def any_work(seed):
    rng = random.Random(seed)
    shape = [int(2 ** rng.uniform(0, 14)) for _ in "mnk"]
    shape = tuple(rng.choice([side, -(-side // 128) * 128]) for side in shape)
    types = [("f2", "f2"), ("f2", "f4"), ("f4", "f4"), ("i1", "f2"), (mb.float8_e4m3fn, "f2")]
    dtype, out_dtype = map(np.dtype, rng.choice(types))
    orders = rng.choice(["CC", "CF", "FC", "FF"]) if dtype.itemsize == 2 else "CF"
    fused, reads_c = rng.choice([(False, False), (True, False), (True, True)])
    card, straddling = rng.choice([1, 114, 132, 132]), (rng.randrange(3), rng.randrange(3))
    count, scaled = rng.choice([1, 1, 1, 3, 64]), rng.random() < 0.3
    work = Work(shape, count, dtype, orders, out_dtype, fused, card, straddling, reads_c, scaled)
    return replace(work, c_by_tma=reads_c and rng.random() < 0.5)


@pytest.mark.not_quick
def test_the_pick_is_the_quickest_candidate_whatever_lengths_are_chosen_with_it():
    for work in map(any_work, range(40)):
        m, rest = rounded(work.shape[0]), work.shape[1:]
        work, pick = replace(work, shape=(m, *rest)), choose(work)
        least = min(predict(work, choice) for choice in candidates(work))
        assert predict(work, pick) <= least + 1e-9, work
        assert choose_for_lengths(work, [m + 800, m - 7, 3])[1] == pick, work


@pytest.mark.parametrize("seed", range(8))
def test_every_layer_at_every_length_takes_a_kernel_from_one_short_menu(seed):
    work = any_work(seed)
    used = {
        config_of(work, choice)
        for sides in [(4096, 4096), (1024, 4096), (14336, 4096), (896, 4864), work.shape[1:]]
        for choice in choose_for_lengths(replace(work, shape=(1, *sides)), range(1, 4097, 40))
    }
    assert used <= {config_of(work, choice) for choice in MENU}
    assert len(MENU) + 1 <= 16  # with the kernel that adds up the splits


@cuda.jit
def report_tiles(scheduler, g_found):
    block = cuda.blockIdx.x
    for wave in range(scheduler.waves(block)):
        tile = scheduler.work_tile(block, wave)
        g_found[block, wave, 0], g_found[block, wave, 1] = tile.row, tile.col
        g_found[block, wave, 2] = tile.width


def tiles_by_block(shape, choice):
    (launch,), _ = planned(shape, choice=choice)
    found = np.zeros((launch.blocks, 8, 3), "i4")
    mb.run(mb.Launch(report_tiles, launch.blocks, 1, (launch.args[2], found)), backend="simulator")
    return found


@pytest.mark.parametrize("seed", range(2 * len(CLUSTERS)))
def test_each_row_of_tiles_covers_the_columns_once(seed):
    rng = random.Random(seed)
    (m, n), swap = (8 * rng.randrange(1, 300) for _ in "mn"), seed % 2 == 1
    width = rng.randrange(128, 257, 8 if swap else 16)
    choice = Choice(128, width, [*CLUSTERS][seed // 2], swap=swap, group=3, shift=False)
    covered = np.zeros((24, 4000), int)
    for row, col, wide in tiles_by_block((m, n, 64), choice).reshape(-1, 3):
        assert wide <= width
        covered[row // 128, col : col + wide] += 1
    m, n = (n, m) if swap else (m, n)
    assert (covered[: -(-m // 128), :n] == 1).all()


def test_a_block_gets_a_wide_and_a_narrow_tile():
    widths = tiles_by_block((1300, 4096, 64), Choice(128, 168, swap=True))[:, :2, 2]
    assert {*widths.flat} == {160, 168}
    assert widths.sum(1).max() == 328


@cuda.jit
def report_numbers(order, g_found):
    g_found[cuda.threadIdx.x] = order.number(cuda.threadIdx.x)


def numbers_of(clusters, blocks):
    found = np.zeros(clusters, "i4")
    mb.run(mb.Launch(report_numbers, 1, clusters, (GpcOrder(clusters, blocks, True), found)))
    return found


@pytest.mark.parametrize("blocks", [1, 2, 4])
def test_every_cluster_gets_a_number_of_its_own(blocks):
    for clusters in range(1, 132 // blocks + 1):
        assert sorted(numbers_of(clusters, blocks)) == list(range(clusters))


def test_the_clusters_of_a_gpc_get_consecutive_numbers():
    gpcs = np.array([-1] * 4 + [*range(8)] * 4 + [*range(1, 8)] * 4)  # as an empty H200 placed them
    assert (np.diff(gpcs[numbers_of(64, 2).argsort()]) >= 0).all()


def test_only_a_card_whose_deal_is_known_has_its_clusters_renumbered():
    choice = Choice(128, 128, "b", by_gpc=True)
    works = (Work.dense((4096,) * 3, multiprocessors=x) for x in (132, 114))
    orders = (
        TileScheduler(x, choice, partition_of(x, choice), config_of(x, choice)).order for x in works
    )
    assert [order.end for order in orders] == [64, 0]


def test_the_model_expects_neighbours_to_share_what_no_cluster_does():
    work, by_gpc = Work.dense((620, 3328, 4096), "F"), Choice(128, 128, by_gpc=True)
    assert predict(work, by_gpc) < predict(work, replace(by_gpc, by_gpc=False))
    assert predict(work, by_gpc) < predict(work, replace(by_gpc, group=1))


def test_k_is_cut_only_where_tiles_are_few():
    assert choose(Work.dense((256, 256, 30000))).splits > 8
    assert choose(Work.dense((4000, 4096, 30000))).splits == 1


@cuda.jit
def report_early_steps(scheduler, g_found):
    block = cuda.blockIdx.x
    tile = scheduler.work_tile(block, 0)
    of_b, of_a = scheduler.early_steps(tile)
    g_found[block, 0], g_found[block, 1] = tile.row, tile.col
    for i in range(2):
        g_found[block, 2 + i], g_found[block, 4 + i] = of_b[i], of_a[i]


@pytest.mark.parametrize(
    ("shape", "choice", "steps"),
    [
        ((1024, 1024, 1024), Choice(128, 64), 4),
        ((1024, 1024, 128), Choice(128, 64), 2),
        ((256, 2048, 1024), Choice(128, 64), 4),
        ((16, 8192, 8192), Choice(64, 64), 11),
        ((1024, 1024, 1024), Choice(128, 64, early=False), 0),
    ],
    ids=str,
)
def test_each_early_tile_is_asked_for_once(shape, choice, steps):
    (launch,), _ = planned(shape, choice=choice)
    found, asked = np.zeros((launch.blocks, 6), "i4"), []
    mb.run(mb.Launch(report_early_steps, launch.blocks, 1, (launch.args[2], found)))
    for row, col, *ends in found.tolist():
        asked += [("b", col, i) for i in range(*ends[:2])]
        asked += [("a", row, i) for i in range(*ends[2:])]
    sides = ("a", range(0, shape[0], choice.tile_m)), ("b", range(0, shape[1], choice.tile_n))
    assert sorted(asked) == [(name, x, i) for name, xs in sides for x in xs for i in range(steps)]


def test_one_tile_too_many_costs_a_wave():
    times = [predict(Work.dense((128 * rows, 256, 8192)), Choice()) for rows in (131, 132, 133)]
    assert times[1] < 1.02 * times[0]
    assert times[2] > 1.4 * times[1]


def test_the_model_expects_no_late_stores_from_a_kernel_whose_threads_read_c():
    plain, late, prompt = Work.dense((8192, 8192, 512)), Choice(), Choice(late=False)
    assert predict(plain, late) < predict(plain, prompt)
    with_c = replace(plain, reads_c=True)
    assert predict(with_c, late) == predict(with_c, prompt)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"tile_m": 96}, ValueError, "cannot be 96×256"),
        ({"tile_n": 24}, ValueError, "cannot be 128×24"),
        ({"shares": "c"}, ValueError, "shares must be"),
        ({"splits": 33}, ValueError, "at most 32 pieces"),
        ({"group": 1.5}, TypeError, "group must be an integer"),
        ({"tile_m": 256}, ValueError, "needs 288 registers"),
        ({"depth": 3}, ValueError, "depth must be 1 or 2"),
        ({"depth": 0}, ValueError, "depth must be"),
        ({"promotion": 64}, ValueError, "promotion must be 128 or 256"),
    ],
)
def test_an_impossible_choice_is_refused(settings, error, words):
    with pytest.raises(error, match=words):
        planned((64, 64, 64), choice=Choice(**settings))


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("shape", "dtype", "orders", "options", "instruction"),
    [
        *[
            pytest.param(shape, mb.bfloat16, "CC", {}, "f32.bf16.bf16", marks=pytest.mark.slow)
            for shape in SUITE_SHAPES[::2]
        ],
        ((512, 512, 32768), "f2", "FF", {"activation": "silu"}, "f32.f16.f16"),
        ((16, 8192, 8192), "f2", "CF", {"out_dtype": "f4"}, "f32.f16.f16"),
        ((4096,) * 3, "f4", "CF", {"precision": "tf32"}, "k8.f32.tf32.tf32"),
        ((4096,) * 3, mb.float8_e4m3fn, "CF", {}, "k32.f32.e4m3.e4m3"),
        ((4096,) * 3, "u1", "CF", {}, "k32.s32.u8.u8"),
        ((8192, 8192, 2048), "f2", "CF", {"activation": "gelu"}, "ex2.approx"),
    ],
    ids=str,
)
def test_the_picks_compile_cleanly(shape, dtype, orders, options, instruction):
    reports = [mb.compile_report(x) for x in planned(shape, dtype, orders, **options)[0]]
    assert instruction in reports[0].ptx
    assert [(x.spill_bytes, x.warnings) for x in reports] == [(0, ())] * len(reports)


@pytest.mark.compiler
def test_the_producer_does_not_branch_inside_a_step():
    (launch,), _ = planned((1024,) * 3, orders="CC", choice=Choice(64, 64))
    ptx = mb.compile_report(launch).ptx
    steps = re.findall(r"(?s)mbarrier\.arrive\.expect_tx(.*?)\bbra\b", ptx)
    loads = sorted(step.count("cp.async.bulk.tensor") for step in steps)
    assert loads == sorted([1 + panels for panels in (1, 2, 3, 4)] * 4)


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("arch", "instruction"), [("sm_90a", "wgmma"), ("sm_100", "mma.sync"), ("sm_120", "mma.sync")]
)
def test_the_default_kernel_for_a_card(arch, instruction):
    report = mb.compile_report(None, arch)
    assert instruction in report.ptx
    assert report.warnings == ()
    with pytest.raises(ValueError, match="bfloat16 needs sm_80, not sm_75"):
        mb.compile_report(None, "sm_75")


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_a_short_k_fuses_one_tile_while_it_multiplies_the_next(activation):
    (launch,), _ = planned((8192, 8192, 128), bias=np.empty(8192, "f4"), activation=activation)
    assert launch.args[-1].alternate


def test_few_blocks_ask_for_the_same_short_lines():
    work = Work.dense((2451, 24, 256))
    lone = Choice(64, 24, swap=True)
    assert predict(work, lone) > 1.3 * predict(work, replace(lone, shares="aa"))


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [((1185, 656, 3848), True), ((1185, 656, 1024), False), ((8192, 8192, 8192), False)],
)
def test_clusters_of_eight_are_for_one_wave_with_a_long_k(shape, wanted):
    work = Work.dense(shape, "F")
    assert any(x.shares == "abb" for x in candidates(work)) == wanted
    assert (choose(work).shares == "abb") == wanted


def test_four_of_eight_blocks_share_a_only_if_lines_straddle():
    work = Work((3733, 224, 13104), dtype=np.dtype(mb.float8_e4m3fn), orders="CF")
    assert not any(x.shares == "aab" for x in candidates(work))
    assert choose(replace(work, straddling=(2, 2))).shares == "aab"

"""The estimate against the clock: its constants, its errors, and each of the book's lessons."""

import math
from dataclasses import asdict
from random import Random

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.authoring.accuracy import best_constants, compare, held_out
from matmul_book.authoring.accuracy import fitted as fitted_to
from matmul_book.authoring.studies.launches import more_to_fit
from matmul_book.authoring.studies.trials import trial_of
from matmul_book.benchmark import accuracy
from matmul_book.benchmark.accuracy import COARSE, LADDER, OTHERS
from matmul_book.benchmark.results import of_card
from matmul_book.dispatch.launches import checked
from matmul_book.simulator.timing import replay
from matmul_book.simulator.timing.cards import CARDS, Fitted, Measured
from matmul_book.simulator.timing.dry_run import dry_run
from matmul_book.simulator.timing.estimate import USUAL_ERRORS, predict
from support import ROOT

H200, STORED, HELD_OUT = of_card("H200"), accuracy.load(), held_out()
BOX = 128 * 64 * 2  # bytes


def one(study, **where):
    return next(x for x in H200.study(study) if all(x[key] == where[key] for key in where))


def test_the_measured_constants_are_the_studies():
    fma = one("instruction_rates", operation="fma", warps=32)
    slow = [one("instruction_rates", operation=x, warps=32) for x in ("divide", "exp2")]
    ghz = (slow[0]["cycles"] - slow[1]["cycles"]) * 2048 / 1e3
    ghz /= slow[0]["microseconds"] - slow[1]["microseconds"]

    def between_blocks(shared_bytes):
        few, many = (
            one("empty_launches", blocks=132 * n, shared_bytes=shared_bytes) for n in (1, 128)
        )
        return (many["microseconds"] - few["microseconds"]) / 127 * ghz * 1e3

    def store(**where):
        return one("tma_store_rates", mb=16, skew=0, **where)["cycles"]

    waiting, running = (one("wgmma_rates", n=256, pending=x)["cycles"] for x in (0, 1))
    found = {
        "dram": 132 * BOX / one("tma_rates", blocks=132, mb=2048)["cycles"] * ghz,
        "ghz": ghz,
        "tensor_ghz": one("loaded_clocks", blocks=33)["ghz"],
        "launch": one("empty_launches")["microseconds"] - between_blocks(0) / ghz / 1e3,
        "block_start": between_blocks(200_000),
        "block_rate": between_blocks(0),
        "l2_latency": one("latencies", bytes=2**22)["cycles"],
        "l2_reads": 132 * BOX / one("tma_rates", blocks=132, mb=16)["cycles"],
        "l2_writes": 132 * BOX / 2 / store(blocks=132, in_flight=4),
        "store_port": BOX / 2 / store(blocks=4, in_flight=4),
        "tma_store_latency": store(blocks=4, in_flight=1) - store(blocks=4, in_flight=4),
        "wgmma_latency": waiting - running,
        "signal": one("barrier_latency")["cycles"] / 2,
        "meet": one("instruction_rates", operation="syncthreads", warps=32)["cycles"] - 64,
        "issue": fma["cycles"] / 8,
        "function": one("instruction_rates", operation="divide", warps=1)["cycles"],
        "atomic": one("atomic_rates", together=2**18)["microseconds"] * ghz * 1e3 / 2**18,
    }
    assert asdict(Measured()) == pytest.approx(found, rel=0.04)
    h100, h200 = (of_card(x).study("ceilings")[0]["tb_per_s"] for x in ("H100", "H200"))
    assert CARDS["H100"].dram / CARDS["H200"].dram == pytest.approx(h100 / h200, rel=0.01)


def key(row):
    return row["kernel"], str(row["settings"]), str(row["shape"])


def test_no_held_out_launch_was_fitted_to():
    fitted = fitted_to(ROOT)
    assert not {*map(key, fitted)} & {*map(key, HELD_OUT)}
    assert not {x["kernel"] for x in fitted} & {"grouped", "chained", "matvec"}
    assert [x.measured for x in STORED] == [x["microseconds"] for x in HELD_OUT]


@pytest.mark.not_quick
@pytest.mark.parametrize("card", CARDS)
def test_the_launches_that_were_fitted_to_can_be_drawn_again(card):
    stored, drawn = [key(x) for x in fitted_to(ROOT) if x["card"] == card], more_to_fit(card)
    assert stored[-len(drawn) :] == [*map(key, drawn)]


@pytest.mark.slow
def test_the_fit_follows_the_clock():
    """On a card with slower memory, a ring of one stage would wait longer for its loads."""
    rows = [x for x in fitted_to(ROOT) if x["kernel"] == "v2" and x["settings"].get("stages") == 1]
    found = best_constants([x | {"microseconds": 1.3 * x["microseconds"]} for x in rows[:8]], 1)
    assert found["tma_latency"] + found["tma_cold"] > 1.05 * (Fitted.tma_latency + Fitted.tma_cold)


@pytest.mark.not_quick
@pytest.mark.parametrize(
    "first", [pytest.param(i, marks=[pytest.mark.slow] * bool(i)) for i in range(96)]
)
def test_the_stored_estimates_are_the_models(first):
    found = [compare(row).estimated for row in HELD_OUT[first::96]]
    stored = [row.estimated for row in STORED[first::96]]
    assert found == pytest.approx(stored, rel=0.01), "run python -m matmul_book accuracy"


def errors(group):
    return accuracy.errors([x for x in STORED if x.group == group and x.measured >= 10])


@pytest.mark.parametrize(("group", "most"), [(LADDER, 0.06), (OTHERS, 0.10), (COARSE, 0.25)])
def test_the_median_error(group, most):
    assert errors(group)[0] <= min(most, USUAL_ERRORS["coarse" if group == COARSE else "wgmma"])


@pytest.mark.parametrize(("group", "most"), [(LADDER, 0.15), (OTHERS, 0.20), (COARSE, 0.50)])
def test_nine_in_ten(group, most):
    assert errors(group)[1] <= most


def test_a_short_loop_of_32_turns_is_unrolled():
    assert all(0.5 < x.estimated / x.measured < 1.5 for x in STORED if x.kernel == "v0_tiled")


def test_blocks_of_many_warps_with_little_to_do():
    rows = [x for x in STORED if x.kernel in ("sum_by_tree", "add_vectors")]
    assert max(abs(x.error) for x in rows) < 0.4


def test_pairs_come_out_in_order():
    assert np.mean(accuracy.in_order(STORED)) >= 0.97


def fitted(kernel, shape=(4096, 4096, 4096), **settings):
    return one("fitted_launches", kernel=kernel, shape=list(shape), settings=settings)


def swept(study, kernel, *names, **where):
    row = one(study, **where)
    microseconds = 2e-6 * math.prod(row["shape"]) / row["tflops"]
    settings = {name: row[name] for name in names}
    return {"kernel": kernel, "settings": settings, "shape": row["shape"]} | {
        "microseconds": microseconds
    }


def tiled(name, *tile):
    row = swept("resident_blocks", "v1", name=name)
    return row | {"settings": dict(zip(("tile_m", "tile_n", "tile_k"), tile, strict=True))}


SHORT, NARROW = [8192, 8192, 256], {"tile_m": 64, "tile_n": 256}
LESSONS = {  # a launch without the idea, and one with it
    "a producer and a ring": (fitted("v1"), fitted("v2")),
    "the ring's length": [swept("stages", "v2", "stages", stages=n) for n in (1, 4)],
    "a third stage": [swept("stages", "v2", "stages", stages=n) for n in (2, 3)],
    "the late release": (fitted("v4", **NARROW, without="late release"), fitted("v4", **NARROW)),
    "the tile order": [swept("groups", "v3", "group", group=n) for n in (1, 16)],
    "staged stores": [swept("epilogue", x, version=x, shape=SHORT) for x in ("v3", "v4")],
    "persistence": [swept("persistence", x, version=x, shape=SHORT) for x in ("v4", "v5")],
    "whole waves": (fitted("v4", (2304, 2304, 4096)), fitted("v4")),
    "resident blocks": (tiled("128×256×128", 128, 256, 128), tiled("128×128×128", 128, 128, 128)),
    "multicast": [fitted("v6", tile_m=64, tile_n=128, stages=6, cluster=n) for n in (1, 2)],
}


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_has_its_direction_and_about_its_size(lesson):
    rows = LESSONS[lesson]
    work = math.prod(rows[1]["shape"]) / math.prod(rows[0]["shape"])
    measured = work * rows[0]["microseconds"] / rows[1]["microseconds"]
    before, after = (mb.estimate(trial_of(x).launch, "H200").microseconds for x in rows)
    assert measured > 1.05
    assert 0.6 < math.log(work * before / after) / math.log(measured) < 1.5


@pytest.mark.not_quick
@pytest.mark.parametrize("depth", [64, 128])
def test_ping_pong_has_its_direction_and_about_its_size(depth, monkeypatch):
    """So small a gain depends on how the warpgroups happen to drift, so try other seeds too."""
    shape = 33, 4096, depth
    rows = fitted("a2", shape, causal=False, without="ping-pong"), fitted("a2", shape, causal=False)
    measured = rows[0]["microseconds"] / rows[1]["microseconds"] - 1
    runs = [dry_run(checked(trial_of(x).launch)[0]) for x in rows]

    def gain():
        before, after = (predict(x, CARDS["H200"]).microseconds for x in runs)
        return before / after - 1

    gains = [gain()]
    assert 0 < gains[0] == pytest.approx(measured, abs=0.01)
    for more in range(100, 1600, 100):
        monkeypatch.setattr(replay, "Random", lambda seed, more=more: Random(seed + more))
        gains.append(gain())
    assert 0.6 < np.mean(gains) / measured < 1.5


@pytest.mark.parametrize("group", [1, 4, 16, 64])
def test_drams_traffic_is_the_counters(group):
    """With a group of 16, L2 is just about full."""
    row = one("groups", group=group)
    found = mb.estimate(mb.configure("v3", group=group), "H200", shape=row["shape"])
    assert 1 / 1.1 < found.dram_read / row["dram_bytes"] < 1.1

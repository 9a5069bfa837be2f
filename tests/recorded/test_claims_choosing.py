"""What the book says of the tuned kernel, the model and attention, against the results."""

import math
import statistics

import numpy as np
import pytest

from matmul_book.benchmark import results
from matmul_book.figures.default_path import regrets
from support import ROOT

FOUND = results.load(ROOT / results.RECORDED)
GAINS = {row["lead"]: row["after"] / row["before"] for row in FOUND.study("leads")}
SKINNY, DEEP = (128, 14336, 4096), (512, 512, 32768)
OURS, THEIRS = (
    {tuple(row["shape"]): row for row in FOUND.study("profile") if row["contender"] == name}
    for name in ("tuned", results.CUBLAS)
)
both_orders = pytest.mark.parametrize("b_order", "CF")


def test_filling_the_card_gains_most_by_far():
    *rest, second, first = sorted(GAINS, key=GAINS.get)
    assert {first, second} == {"K in 8 pieces", "128×64 tiles"}
    assert GAINS[second] > 1.5 * GAINS[rest[-1]]
    widths = {lead for lead in rest if lead.endswith(" wide")}
    assert {*rest[-6:]} == {*widths, "double steps", "no zeros at the edge", "ping-pong"}
    assert rest[-7] == "overlapping launches"
    assert 1 < GAINS["neighbours in a GPC"] < GAINS["overlapping launches"]
    assert [lead for lead in rest if GAINS[lead] < 0.97] == ["prefetch all along"]


def test_the_ideas_that_did_not_pay():
    assert GAINS["swapped operands"] == pytest.approx(1, abs=0.03)
    assert 0.98 < GAINS["tensor-map prefetch"] < 1.01
    assert GAINS["prefetch all along"] < 0.9
    assert GAINS["early start, skinny"] == pytest.approx(1, abs=0.015)
    assert GAINS["early start, small"] > 1.01


def test_the_hint_on_loads_is_a_false_gain():
    gains = {row["sets"]: row["after"] / row["before"] for row in FOUND.study("false_gain")}
    assert gains[2] > 1.03
    assert gains[24] < 1.005
    assert GAINS["L2 hint on loads"] == pytest.approx(1, abs=0.03)


def test_the_models_mistakes_on_unseen_shapes_are_small():
    picks = regrets(FOUND)
    assert not picks.keys() & set(results.SUITE_SHAPES)
    assert min(of_best for of_best, _ in picks.values()) > 0.97
    assert min(of_cublas for _, of_cublas in picks.values()) > 1


@both_orders
def test_we_gain_most_where_k_is_short(b_order):
    ratios = FOUND.suite_ratios(b_order)
    assert max(ratios, key=ratios.get) == min(ratios, key=lambda shape: shape[2])


@both_orders
def test_where_triton_falls_furthest_behind(b_order):
    ratios = FOUND.suite_ratios(b_order, results.TRITON)
    assert min(ratios, key=ratios.get) == DEEP


def test_every_loss_of_more_than_one_percent_is_explained():
    losses = {(shape, b) for b in "CF" for shape, x in FOUND.suite_ratios(b).items() if x < 0.99}
    assert losses == {(DEEP, "C")}


def busiest(shape):
    return max(("tensor_cores", "l2", "dram"), key=OURS[shape].get)


def test_what_each_kind_of_shape_waits_for():
    large = [shape for shape in OURS if min(shape) >= 4096]
    assert min(OURS[shape]["tensor_cores"] for shape in large) >= 0.85
    assert max(OURS[shape][unit] for shape in large for unit in ("l2", "dram")) < 0.7
    assert min(OURS[shape]["dram"] for shape in (SKINNY, (16, 8192, 8192))) > 0.7
    assert busiest(DEEP) == "l2"
    assert OURS[DEEP]["l2"] > 1.05 * THEIRS[DEEP]["l2"]


def test_alone_a_small_product_keeps_nothing_busy_and_has_no_lead():
    ours, theirs = OURS[small := (1024,) * 3], THEIRS[small]
    assert ours[busiest(small)] < 0.4
    assert ours["tensor_cores"] * ours["ghz"] <= theirs["tensor_cores"] * theirs["ghz"]


def test_the_clock_takes_back_part_of_a_gain():
    busy, clocks = ([row[key] for row in OURS.values()] for key in ("tensor_cores", "ghz"))
    assert statistics.correlation(busy, clocks) < -0.85
    for shape in (2048, 50304, 768), (8192, 8192, 512):
        gain, loss = (OURS[shape][key] / THEIRS[shape][key] for key in ("tensor_cores", "ghz"))
        assert 0.1 < -math.log(loss) / math.log(gain) < 0.5
    assert 1 < GAINS["deferred stores"] < 1.04


def test_what_the_sweep_of_layers_shows():
    def shares(least, most, alone=False):
        return [x for (m, _, _), x in FOUND.layer_ratios(alone).items() if least <= m <= most]

    lead, alone = (statistics.mean(shares(1, 128, way)) - 1 for way in (False, True))
    assert lead > max(0.1, 2 * alone)
    assert statistics.mean(shares(512, 2048)) == pytest.approx(1, abs=0.03)
    assert min(max(shares(129, 511, way)) for way in (False, True)) > 1.1


def test_what_the_model_shows():
    theirs, ours = FOUND.study("model")
    assert sum(ours["new_prompts"]) / sum(theirs["new_prompts"]) < 1.25
    jobs = "known_prompts", "token", "token_in_a_graph", "step"
    losses = {job: np.mean(ours[job]) / np.mean(theirs[job]) for job in jobs}
    assert 0.9 < losses.pop("token") < 1.25
    assert 0.9 < losses.pop("token_in_a_graph") <= 1
    assert [*losses.values()] == pytest.approx([1, 1], abs=0.05)
    assert ours["token"] > 2 * ours["token_in_a_graph"]


def test_what_the_speeds_of_attention_show():
    rows = FOUND.study("attention")
    assert all(x["a2"] > x["cudnn"] for x in rows)
    assert all(
        1.1 < x["a2"] / x["a1"] / (2 if x["causal"] else 1) < 1.5
        for x in rows
        if x["length"] > 4096 and x["depth"] == 128
    )
    assert all((x["a1"] > 1.3 * x["flash"]) != x["causal"] for x in rows)

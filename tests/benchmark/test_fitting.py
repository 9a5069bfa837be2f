"""The cost model's rates, and the timings that they come from."""

import itertools
import statistics
from dataclasses import astuple, replace

import pytest

from matmul_book.authoring import fitting
from matmul_book.authoring.studies import STUDIES
from matmul_book.authoring.studies.choices import UNSEEN
from matmul_book.general.choosing import candidates
from matmul_book.general.cost import RATES, predict
from matmul_book.general.work import Work
from support import ROOT

FOUND = fitting.recorded(ROOT)
on_each_card = pytest.mark.parametrize("found", FOUND, ids=lambda found: found.card)


@pytest.mark.slow
def test_the_committed_timings_give_the_rates():
    assert astuple(fitting.rates_of(*FOUND)) == pytest.approx(astuple(RATES), rel=0.01)


@on_each_card
def test_the_rates_explain_the_timings_and_pick_well_among_them(found):
    errors, losses = [], []
    for work, timed in itertools.groupby(fitting.timings_in(found), lambda timing: timing[0]):
        pairs = sorted((predict(work, choice), seconds) for _, choice, seconds in timed)
        errors += [abs(predicted / seconds - 1) for predicted, seconds in pairs]
        losses += [pairs[0][1] / min(seconds for _, seconds in pairs)]
    assert statistics.median(errors) < 0.05
    assert statistics.geometric_mean(losses) < 1.02


@on_each_card
def test_the_unseen_shapes_and_the_layers_are_not_among_them(found):
    timed = {(tuple(row["shape"]), row["b_order"]) for row in found.study("timings")}
    assert timed == set(fitting.problems())
    assert not {shape for shape, _ in timed} & {
        *UNSEEN,
        *(x.shape for x in STUDIES["layers"].runs()),
    }


def test_the_fit_recovers_rates_from_timings():
    slower = replace(RATES, multiply=0.03, launch=4000)
    works = [Work.dense(shape) for shape in [(512, 512, 512), (1024, 2048, 1024), (4096,) * 3]]
    timed = [
        [(w, x, predict(w, x, slower)) for x in itertools.islice(candidates(w), 0, None, 12)]
        for w in works
    ]
    found = fitting.best_rates(timed, RATES, rounds=12, pull=0.01)
    assert (found.multiply, found.launch) == pytest.approx((0.03, 4000), rel=0.1)

"""The cost model's rates, and the timings that they come from."""

import itertools
import statistics
from dataclasses import replace

import pytest

from matmul_book.authoring import choice_timings, fitting
from matmul_book.authoring.studies import STUDIES
from matmul_book.authoring.studies.choices import UNSEEN
from matmul_book.general.choosing import candidates
from matmul_book.general.cost import RATES, predict
from matmul_book.general.work import Work
from support import ROOT

FOUND = choice_timings.recorded(ROOT)
on_each_card = pytest.mark.parametrize("found", FOUND, ids=lambda found: found.card)


@pytest.mark.slow
def test_the_committed_timings_give_rates_that_predict_as_ours_do():
    fitted = fitting.rates_of(*FOUND)
    for some in (x for found in FOUND for x in choice_timings.timings_in(found)):
        work, choice, _ = some[0]
        if not work.reads_c:
            assert predict(work, choice, fitted) == pytest.approx(predict(work, choice), rel=0.015)


@on_each_card
def test_the_rates_explain_the_timings_and_pick_well_among_them(found):
    timed, long = choice_timings.timings_in(found), len(choice_timings.long_problems())
    long_error = 0.1 if "H200" in found.card else 0.05  # the one rate for DRAM suits the H100
    for problems, error, most_lost in (timed[:long], long_error, 1.02), (timed[long:], 0.1, 1.04):
        errors, losses = [], []
        for some in problems:
            pairs = sorted((predict(work, choice), seconds) for work, choice, seconds in some)
            errors += [abs(predicted / seconds - 1) for predicted, seconds in pairs]
            losses += [pairs[0][1] / min(seconds for _, seconds in pairs)]
        assert statistics.median(errors) < error
        assert statistics.geometric_mean(losses) < most_lost


@on_each_card
def test_each_card_has_every_long_problem(found):
    timed = {str(choice_timings.problem_in(row)) for row in found.study("timings")}
    assert timed >= set(map(str, choice_timings.long_problems()))


def test_the_unseen_shapes_and_the_layers_are_not_among_them():
    timed = [choice_timings.problem_in(row) for found in FOUND for row in found.study("timings")]
    wanted = [call for call, _ in choice_timings.problems()]
    named = [{(x.kind, str(x)) for x in some} for some in (timed, wanted)]
    assert named[0] == named[1]
    assert not {x.case.shape for x in timed} & {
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

"""The cost model's rates, and the timings that they come from."""

import itertools
import statistics
from dataclasses import asdict, replace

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
def test_the_committed_timings_give_the_rates():
    assert asdict(fitting.rates_of(*FOUND)) == pytest.approx(asdict(RATES), rel=0.01)


@on_each_card
def test_the_rates_explain_the_timings_and_pick_well_among_them(found):
    timed, long = choice_timings.timings_in(found), len(choice_timings.long_problems())
    long_error = 0.08 if "H200" in found.card else 0.05  # the one rate for DRAM suits the H100
    for problems, error, most_lost in (timed[:long], long_error, 1.02), (timed[long:], 0.08, 1.03):
        errors, losses = [], []
        for some in problems:
            pairs = sorted((predict(work, choice), seconds) for work, choice, seconds in some)
            errors += [abs(predicted / seconds - 1) for predicted, seconds in pairs]
            losses += [pairs[0][1] / min(seconds for _, seconds in pairs)]
        assert statistics.median(errors) < error
        assert statistics.geometric_mean(losses) < most_lost


@on_each_card
def test_each_card_has_every_problem(found):
    timed = {(x.kind, str(x)) for x in map(choice_timings.problem_in, found.study("timings"))}
    assert timed == {(x.kind, str(x)) for x, _ in choice_timings.problems()}


def test_the_unseen_shapes_and_the_layers_are_not_among_them():
    assert not {x.case.shape for x, _ in choice_timings.problems()} & {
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

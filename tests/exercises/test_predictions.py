"""A prediction may come in any form, and a wrong one gets a reason that fits it."""

import re
from fractions import Fraction

import numpy as np
import pytest

import matmul_book as mb
from matmul_book import exercises

PREDICTIONS = [
    name for name, checker in exercises._EXERCISES.items() if "expect" in checker.__code__.co_names
]


@pytest.mark.parametrize("name", PREDICTIONS)
def test_each_likely_mistake_has_a_reason_that_keeps_the_answer_back(name, monkeypatch):
    tables = []
    with monkeypatch.context() as patch:
        patch.setitem(exercises._EXERCISES[name].__globals__, "expect", lambda *x: tables.append(x))
        exercises.check(name, 0)
    ((_, right, mistakes, otherwise),) = tables
    assert len(mistakes) >= 3
    assert exercises.check(name, np.array(right))
    unlikely = tuple((np.ravel(right).astype(int) + 1001).tolist())
    for wrong, reason in (*mistakes.items(), (unlikely, otherwise)):
        found = exercises.check(name, wrong)
        assert not found
        assert found.reason.endswith(f". {reason}")
        told = set(re.findall(r"\d+", reason.replace(",", "")))
        assert not {f"{x:.0f}" for x in np.ravel(right)} <= told


@pytest.mark.parametrize(
    "answer", [72, 72.0, np.uint8(72), mb.float8_e4m3fn(75), np.array(72), [72], Fraction(144, 2)]
)
def test_a_number_in_any_form(answer):
    assert exercises.check("nearest-e4m3", answer)


@pytest.mark.parametrize("answer", [(3, 0), [3, 0], np.array([3.0, 0]), (np.int8(3), False)])
def test_a_pair_in_any_form(answer):
    assert exercises.check("stage-and-parity", answer)


@pytest.mark.parametrize(
    ("name", "answer", "words"),
    [
        ("operations", 100 * 200 * 300, "It is not 6000000. That counts the multiplications."),
        ("allocated-columns", (2, 256), "which of the two"),
        ("allocated-columns", [256, 1], "It is not (256, 1). Only the first is right."),
        ("allocated-columns", (1, 2), "Only the second is right."),
        ("allocated-columns", 5, "should be 2 numbers"),
        ("operations", (1, 2), "should be one number"),
        ("operations", "many", "should be one number"),
        ("operations", None, "should be one number"),
        ("operations", np.nan, "It is not nan."),
    ],
)
def test_what_a_wrong_prediction_is_told(name, answer, words):
    assert words in exercises.check(name, answer).reason

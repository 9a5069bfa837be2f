"""The exercises on timing a kernel fairly."""

import statistics
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np

from matmul_book.exercises.judging import Wrong, as_numbers, expect


def input_sets(answer: Any) -> str:
    mistakes = {
        33: "That falls just short. Round up.",
        200 / 6: "Only whole sets count, and there must be enough.",
        50: "C is in the set too.",
        9: "That fills L2 once, not four times.",
        67: "A bfloat16 has two bytes.",
        100: "A set is three matrices.",
    }
    otherwise = "Find the bytes in one set, and how many it takes to cover four L2s."
    expect(answer, -(-4 * 50 * 2**20 // (3 * 1024**2 * 2)), mistakes, otherwise)
    return "A set is 6 MiB, and 33 of them fall just short of 200 MiB."


def honest_speed(answer: Any) -> str:
    for (m, n, k), seconds in (
        ((4096, 2048, 8192), [0.9, 2.0e-4, 1.7e-4, 6.0e-4, 2.1e-4, 1.9e-4]),
        ((1000, 3000, 500), [1.4, 9e-5, 8e-6, 2.5e-5, 7e-6, 9e-6, 1e-5, 3e-5]),
    ):
        right = 2 * m * n * k / statistics.median(seconds[1:]) / 1e12
        (got,) = as_numbers(answer(m, n, k, list(seconds)), 1)
        if not np.isclose(got, right, rtol=5e-3):
            found = f"For the times {seconds} at {m}×{n}×{k}, yours gives {got:.1f}."
            raise Wrong(f"{found} {_what_is_unfair(got * 1e12 / (m * n * k), seconds)}".strip())
    return "Drop the call that compiled, take the median, and count two operations a multiply-add."


def _what_is_unfair(rate: float, seconds: list[float]) -> str:
    """The first mistake that would give this many operations a second for each multiply-add."""
    reasons = {
        statistics.mean(seconds): "One of those calls did far more than run the kernel.",
        statistics.median(seconds): "The first call still has a say, if only a small one.",
        statistics.mean(seconds[1:]): "One hiccup has dragged it down.",
        min(seconds): "That is the luckiest call, and not a typical one.",
        statistics.median(seconds[1:]): "The time is right. Count the operations again.",
    }
    fitting = (
        why for time, why in reasons.items() if np.isclose(rate * time, [1, 2], rtol=5e-3).any()
    )
    return next(fitting, "")


def _stand_in(name: str, seconds: float, calls: list[str]) -> Callable[[], float]:
    """A kernel on a card that warms up. Its first call compiles, and some others are held up."""

    def run() -> float:
        nth, warmth = calls.count(name), 1 + min(len(calls), 200) / 1000
        calls.append(name)
        hiccup = name == "ours" and nth % 7 == 3
        return 0.9 if nth == 0 else seconds * warmth * (4 if hiccup else 1)

    return run


def fair_race(speedup: Any) -> str:
    for right in 1.1, 0.8:
        calls: list[str] = []
        runs = _stand_in("ours", 2e-4, calls), _stand_in("rival", 2e-4 * right, calls)
        (got,) = as_numbers(speedup(*runs), 1)
        if min(calls.count("ours"), calls.count("rival")) < 6:
            raise Wrong("Call each once to warm it up, and then at least five times more.")
        turns = [len(list(same)) for _, same in groupby(calls)]
        if len(turns) < 6 or max(turns[2:]) > 10:  # the first two may be the warm-up
            raise Wrong("One runs later than the other, on a warmer card. Let them alternate.")
        if not np.isclose(got, right, rtol=0.02):
            upside_down = np.isclose(got, 1 / right, rtol=0.02)
            why = "It is upside down." if upside_down else "Can a few slow calls move your summary?"
            raise Wrong(f"The true ratio is {right}, and yours is {got:.3g}. {why}")
    return "They alternated, so the drift fell on both, and no hiccup moved the result."

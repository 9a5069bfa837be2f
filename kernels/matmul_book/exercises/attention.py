"""The exercises on attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from matmul_book.checking.attention import check_attention
from matmul_book.exercises.judging import Run, Simulated, Wrong, as_numbers, expect, unwritten
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.running import simulate

_CHANGES: dict[str, Callable[..., Any]] = {
    "a sliding window": lambda x, query, key: np.where(key > query - 24, x, -np.inf),
    "a soft cap": lambda x, query, key: 10 * np.tanh(x / 10),
}


def causal_steps(answer: Any) -> str:
    mistakes = {
        32 * 32: "That is every tile, as in A1.",
        32 * 32 // 2: "That is half of them. But a tile that the mask cuts is computed whole.",
        31 * 32 // 2: "Those are the tiles that it skips.",
        32: "That is what the last tile of queries takes alone.",
    }
    expect(answer, 33 * 32 // 2, mistakes, "Count the steps of each tile of queries, and add.")
    return "The tiles of queries take 1, 2 and so on up to 32 steps."


def online_step(step: Any) -> str:
    rng = np.random.default_rng(0)
    rows = {
        "whose peak comes first": [9, 1, 2, 3, 4, 0],
        "whose peak keeps rising": [0, 1, 3, 2, 4, 5],
        "whose peak is far above the rest": [1000, 999, 1, 2, 3, 4],
        "of large scores": [1000, 1001, 1003, 1002, 5, 999],
        "of scores far below zero": [-1003, -1002, -1000, -1004, -1001, -1000],
    }
    for name, row in rows.items():
        scores, values, state = np.array(row, float), rng.normal(size=6), (-np.inf, 0.0, 0.0)
        with np.errstate(all="ignore"):
            for piece in np.split(np.arange(6), 3):
                state = as_numbers(step(*state, scores[piece], values[piece]), 3)  # type: ignore[assignment]
            got = np.divide(state[2], state[1])
        weights = np.exp(scores - scores.max())
        if not np.isclose(got, want := weights @ values / weights.sum()):
            raise Wrong(f"On a row {name}, out / total is {got:.3g} and should be {want:.3g}.")
    return "Three numbers stand for all of the row that has gone by."


def own_attention(kernel: Any) -> Simulated:
    version: Any = configure("a1", tile_m=128, tile_n=32, stages=2)
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 136, 64)).astype(FLOAT16)
    out = unwritten(q.shape, FLOAT16)
    launch = replace(version.launch(q.copy(), k.copy(), v.copy(), out, True, 1.0), kernel=kernel)
    run = Run(launch, simulate(launch))

    def fault(change: Any) -> str | None:
        try:
            check_attention(out, q, k, v, causal=True, scale=1.0, change=change)
        except AssertionError as error:
            return str(error)
        return None

    window, cap = _CHANGES.values()
    both = {"a window and a cap": lambda x, query, key: window(cap(x, query, key), query, key)}
    faults = {name: fault(change) for name, change in (_CHANGES | both).items()}
    if right := next((name for name, found in faults.items() if not found), None):
        run.require_tensor_cores()
        return Simulated(f"That is attention with {right}: a kernel of your own.", run)
    if not fault(None):
        raise Wrong("That is plain causal attention still.")
    raise Wrong(" ".join(f"For {name}, {faults[name]}." for name in _CHANGES))

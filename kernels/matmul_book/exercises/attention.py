"""The exercises on attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from matmul_book.checking.attention import check_attention
from matmul_book.exercises.judging import Run, Simulated, Wrong, expect, unwritten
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

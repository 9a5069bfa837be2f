"""The experiments behind the attention chapter. All use bfloat16."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark.cases import Bare
from matmul_book.benchmark.random_sweep import PEERS, by_pytorch, some_rows_of_attention
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import Regime, by_turns, import_torch, medians, spoil
from matmul_book.dispatch.attention import attention as attend
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.ladder.versions import ATTENTION_VERSIONS
from matmul_book.layouts.dtypes import BFLOAT16

# Every problem has the same number of elements, and its inputs are several times the size of L2.
_TOKENS, _CHANNELS = 16384, 2048
_PROBLEMS = list(product((64, 128), (False, True), (2048, 4096, 8192, 16384)))
_METHOD = {"burst": Regime(0.003, 0.025, 5)}
_CHECKED_ROWS = 64
_MOST_ERROR = 2**-6  # of a row's norm: several times what rounding to bfloat16 leaves


def _shape(depth: int, length: int) -> tuple[int, int, int, int]:
    return _TOKENS // length, _CHANNELS // depth, length, depth


def _checker(q: Any, k: Any, v: Any, causal: bool) -> Callable[[str, Any], None]:
    """Some rows of every head against float64, and the rest for NaN."""
    rows, want = some_rows_of_attention(q, k, v, causal, _CHECKED_ROWS)

    def check(name: str, got: Any) -> None:
        error = ((got[:, :, rows].double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
        if not (error < _MOST_ERROR and got.isfinite().all().item()):
            raise AssertionError(
                f"{name} is wrong, so it was not timed: it gave NaN, or a row is off by {error:.2g}"
            )

    return check


def _launches() -> list[Bare]:
    return [
        Bare(version.launch(q, k, v, out, causal))
        for depth, causal, length in _PROBLEMS
        for q, k, v, out in [
            np.empty((4, _TOKENS * _CHANNELS // length // depth, length, depth), BFLOAT16)
        ]
        for version in ATTENTION_VERSIONS.values()
    ]


@study(_launches)
def attention(_: Any) -> Rows:
    """A1 and A2 beside PyTorch's kernels: median TFLOP/s, with causal work counted as half.

    Each is checked, and then they take turns. A call is long enough to hide Python's time.
    """
    torch, rows = import_torch(), []
    generator = torch.Generator("cuda").manual_seed(0)
    size = 4, _TOKENS * _CHANNELS
    numbers = torch.randn(size, device="cuda", dtype=torch.bfloat16, generator=generator)
    for depth, causal, length in _PROBLEMS:
        q, k, v, out = (x.view(_shape(depth, length)) for x in numbers)
        ours = partial(attend, q, k, v, causal=causal, out=out, backend="gpu")
        works = {
            name: partial(ours, version=Unpoisoned(x)) for name, x in ATTENTION_VERSIONS.items()
        }
        works |= {x.lower(): partial(by_pytorch(x, causal, q, k), q, k, v) for x in PEERS}
        check = _checker(q, k, v, causal)
        for name in list(works):
            spoil(out)
            try:
                check(name, works[name]())
            except RuntimeError as error:
                if name in ATTENTION_VERSIONS:
                    raise
                print(f"{name} is left out, as this PyTorch cannot run it: {error}")
                del works[name]
        tflop = (2 if causal else 4) * q.numel() * length / 1e12
        took = medians(by_turns(works, _METHOD))
        speeds = {name: float(f"{tflop / x:.4g}") for name, x in took.items()}
        rows.append({"depth": depth, "causal": causal, "length": length, **speeds})
    return rows

"""The experiments behind the attention chapter. All use bfloat16."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark.cases import Bare
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import Regime, import_torch, seconds, spoil
from matmul_book.dispatch.attention import attention as attend
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.ladder.versions import ATTENTION_VERSIONS, Version
from matmul_book.layouts.dtypes import BFLOAT16

# Every problem has the same number of elements, and its inputs are several times the size of L2.
_TOKENS, _CHANNELS = 16384, 2048
_PROBLEMS = list(product((64, 128), (False, True), (2048, 4096, 8192, 16384)))
_PEERS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}
_REGIME = Regime(0.003, 0.025, 5)
_CHECKED_ROWS = 64
_MOST_ERROR = 2**-6  # of a row's norm: several times what rounding to bfloat16 leaves

Problem = tuple[int, bool, int]  # depth, causal, length


def _shape(depth: int, length: int) -> tuple[int, int, int, int]:
    return _TOKENS // length, _CHANNELS // depth, length, depth


def _by_pytorch(backend: str, q: Any, k: Any, v: Any, causal: bool) -> Any:
    choosing = import_module("torch.nn.attention")
    with choosing.sdpa_kernel(getattr(choosing.SDPBackend, backend)):
        return import_torch().nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _checker(q: Any, k: Any, v: Any, causal: bool) -> Callable[[str, Any], None]:
    """Some rows of every head against float64, and the rest for NaN."""
    torch, (length, depth) = import_torch(), q.shape[-2:]
    rows = torch.linspace(0, length - 1, _CHECKED_ROWS, device=q.device).long()
    scores = q[:, :, rows].double() @ k.double().mT / depth**0.5
    if causal:
        scores.masked_fill_(torch.arange(length, device=q.device) > rows[:, None], -np.inf)
    want = scores.softmax(-1) @ v.double()

    def check(name: str, got: Any) -> None:
        error = ((got[:, :, rows].double() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()
        if not (error < _MOST_ERROR and got.isfinite().all().item()):
            raise AssertionError(
                f"{name} is wrong, so it was not timed: it gave NaN, or a row is off by {error:.2g}"
            )

    return check


def time_attention(
    versions: Mapping[str, Version], problems: Sequence[Problem], peers: Sequence[str] = ("cudnn",)
) -> Rows:
    """A row for each problem, with each contender's median TFLOP/s. Causal work counts as half.

    Each is checked, and then they take turns. A call is long enough to hide Python's time.
    """
    torch, rows, turns = import_torch(), [], random.Random(0)
    generator = torch.Generator("cuda").manual_seed(0)
    size = 4, _TOKENS * _CHANNELS
    numbers = torch.randn(size, device="cuda", dtype=torch.bfloat16, generator=generator)
    for depth, causal, length in problems:
        q, k, v, out = (x.view(_shape(depth, length)) for x in numbers)
        ours = partial(attend, q, k, v, causal=causal, out=out, backend="gpu")
        works = {
            name: partial(ours, version=Unpoisoned(version)) for name, version in versions.items()
        }
        works |= {name: partial(_by_pytorch, _PEERS[name], q, k, v, causal) for name in peers}
        check, repeats = _checker(q, k, v, causal), {}
        for name, work in works.items():
            spoil(out)
            try:
                check(name, work())
            except RuntimeError as error:
                if name not in peers:
                    raise
                print(f"{name} is left out, as this PyTorch cannot run it: {error}")
                continue
            repeats[name] = max(1, int(_REGIME.sample_seconds / seconds(work)))
        took: dict[str, list[float]] = {name: [] for name in repeats}
        for _ in range(_REGIME.samples):
            for name in turns.sample(list(took), len(took)):
                time.sleep(_REGIME.rest_seconds)
                took[name].append(seconds(works[name], repeats[name]))
        tflop = (2 if causal else 4) * q.numel() * length / 1e12
        speeds = {name: float(f"{tflop / statistics.median(x):.4g}") for name, x in took.items()}
        rows.append({"depth": depth, "causal": causal, "length": length, **speeds})
    return rows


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
    """A1 and A2 beside cuDNN and PyTorch's flash kernel."""
    return time_attention(ATTENTION_VERSIONS, _PROBLEMS, list(_PEERS))

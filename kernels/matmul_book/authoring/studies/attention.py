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
from matmul_book.checking.attention import check_attention
from matmul_book.dispatch.attention import attention as attend
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.figures.timeline import timeline
from matmul_book.gpu.readings import Tracks
from matmul_book.ladder.versions import ATTENTION_VERSIONS, Version
from matmul_book.layouts.dtypes import BFLOAT16

# Every problem has the same number of elements, and its inputs are several times the size of L2.
_TOKENS, _CHANNELS = 16384, 2048
_PROBLEMS = list(product((64, 128), (False, True), (2048, 4096, 8192, 16384)))
_PEERS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}
_REGIME = Regime(0.003, 0.025, 5)
_CHECKED_ROWS = 64
_CLOCKED_SHAPE = (8, 2048, 128)  # heads, length and depth: a tile for each multiprocessor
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


def _clocked() -> list[Bare]:
    arrays = np.empty((4, *_CLOCKED_SHAPE), BFLOAT16)
    return [Bare(version.launch(*arrays)) for version in ATTENTION_VERSIONS.values()]


@study(_clocked)
def attention_timelines(_: Any) -> Rows:
    """Clock readings from four steps in the middle of one block's tile."""
    rng, rows = np.random.default_rng(0), []
    q, k, v = rng.standard_normal((3, *_CLOCKED_SHAPE), np.float32).astype(BFLOAT16)
    for name, version in ATTENTION_VERSIONS.items():
        tracks = timeline(version.launch(q, k, v, out := np.zeros_like(q))).tracks
        check_attention(out[-1, :256], q[-1, :256], k[-1], v[-1])
        rows += attention_steps(name, tracks, range(8, 12))
    return rows


def attention_steps(name: str, tracks: Tracks, steps: range) -> Rows:
    """The products and softmaxes of these steps, in cycles from the first.

    In A2 a step's second product is the last step's, and the softmax runs on beside it.
    """
    found = []
    for track, spans in tracks.items():
        products = [span for span in spans if span.kind == "multiply"]
        for step in steps if products else ():
            late = int(name == "a2")
            scores, values = products[2 * step - late : 2 * step - late + 2]
            busy = [x.end for x in spans if x.kind == "compute" and x.end <= values.end]
            found += [
                (track, "scores", step, scores.start, scores.end),
                (track, "softmax", step, scores.end, busy[-1] if late else values.start),
                (track, "values", step - late, values.start, values.end),
            ]
    first = min(start for *_, start, _ in found)
    return [
        {"version": name, "shape": list(_CLOCKED_SHAPE), "lane": track, "kind": kind, "step": step}
        | {"start": start - first, "end": end - first}
        for track, kind, step, start, end in found
    ]

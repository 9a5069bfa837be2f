"""The projects' solutions as tuned operators, beside PyTorch's best. All in bfloat16."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark import timing
from matmul_book.benchmark.cases import Bare
from matmul_book.benchmark.functions import copy_of
from matmul_book.benchmark.results import CUBLAS, Rows
from matmul_book.layouts.dtypes import BFLOAT16
from matmul_book.projects import int4, rms_norm

_NORMS = (4096, 4096), (32768, 1024), (2048, 5120), (4096, 8192)
_ROWS = 1, 16
_OURS = "ours"
_empty: Any = partial(np.empty, dtype=BFLOAT16)


def _launches() -> list[Bare]:
    """Each operator's first settings stand for all."""
    x, y = _empty((2, 16, 8192))
    products = int4.product.launches(x, _empty((128, 33 * 64, 64)), y, cfg=int4.product.configs[0])
    norms = rms_norm.launch.launches(x, x, x[0], y, y, cfg=rms_norm.launch.configs[0])
    return [*map(Bare, products + norms)]


@study(_launches)
def projects(_: Any) -> Rows:
    return [*_int4(), *(_rms_norm(*shape) for shape in _NORMS)]


def _race(ways: Mapping[str, tuple[Callable[..., Any], Sequence[Any]]], want: Any) -> Any:
    """Each way's microseconds, once it has given `want`, over copies of its arguments."""
    works, counts = {}, {}
    for name, (function, args) in ways.items():
        result = function(*args)
        last = result[-1] if isinstance(result, tuple) else result
        timing.require_right(name, timing.near(want, 2**-6), last)
        count = timing.count_sets(sum(x.nbytes for x in args), 0, 0)
        calls = [partial(function, *map(copy_of, args)) for _ in range(count)]
        works[name], counts[name] = timing.as_work(calls, capturable=True), count
    took = timing.medians(timing.by_turns(works, timing.QUICK))
    return {name: round(1e6 * x / counts[name], 2) for name, x in took.items()}


def _rms_norm(rows: int, length: int) -> dict[str, Any]:
    torch = timing.import_torch()

    def plain(x: Any, residual: Any, weight: Any) -> Any:
        total = x.float() + residual.float()
        y = total * torch.rsqrt(total.square().mean(1, keepdim=True) + 1e-6) * weight
        return total.to(x.dtype), y.to(x.dtype)

    args = [copy_of(x) for x in rms_norm.inputs(rows, length, BFLOAT16)]
    ways = {
        _OURS: (rms_norm.launch, args),
        "torch.compile": (torch.compile(plain, dynamic=False), args[:3]),
    }
    took = _race(ways, plain(*args[:3])[1].double())
    return {"project": "RMSNorm", "shape": [rows, length], "microseconds": took}


def _int4() -> Rows:
    torch, rows = timing.import_torch(), []
    x, weights, scales, y = int4.inputs(**int4.LARGE, dtype=BFLOAT16)
    x, packed, weights, scales, y = map(
        copy_of, (x, int4.pack(weights, scales), weights, scales, y)
    )
    whole = weights * scales.float().repeat_interleave(128, 1)
    nibbles = (weights + 8).to(torch.uint8)
    theirs = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    for m in _ROWS:
        ways = {
            _OURS: (int4.product, (x[:m], packed, y[:m])),
            "PyTorch's int4": (
                lambda x, w, s: torch._weight_int4pack_mm(x, w, 128, s),
                (x[:m], theirs, and_zeros),
            ),
            f"{CUBLAS}, bfloat16": (torch.nn.functional.linear, (x[:m], whole.bfloat16())),
        }
        took = _race(ways, x[:m].double() @ whole.double().T)
        rows.append({"project": "int4", "shape": [m, *weights.shape], "microseconds": took})
    return rows

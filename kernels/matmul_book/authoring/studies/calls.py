"""What a call costs on the host."""

import itertools
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark import random_sweep
from matmul_book.benchmark.cases import Bare, Case
from matmul_book.benchmark.files import PACKAGE
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import import_torch
from matmul_book.checking import check
from matmul_book.dispatch.attention import attention
from matmul_book.dispatch.gemm.api import gemm, matmul, precompile
from matmul_book.dispatch.launches import run
from matmul_book.dispatch.operator import operator
from matmul_book.general.choosing import MENU
from matmul_book.gpu.compiler import cache
from matmul_book.ladder import v4_tma_epilogue
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import BFLOAT16

_CALLS = 200  # few enough that the driver's queue never fills
_TURNS = 31
_SWEEP_SEED = 35
_MANY_SETS = 300  # more addresses than a tensor map remembers
_FIRST_SIDE = 4096
_FIRST_CALL = f"from {__name__} import time_first_call; print(f'{{time_first_call():.3g}}')"
# These times depend on the host's code as well as on the kernels.
_WARM_PATH = "dispatch/gemm/api.py", "dispatch/replay.py", "gpu/replay.py", "gpu/libraries.py"
_OTHER_CALLS = "dispatch/operator.py", "dispatch/launches.py", "dispatch/attention.py", "nn.py"
_NEW_LENGTH_PATH = "dispatch/gemm/lengths.py", "gpu/driver.py"
_COLD_PATH = "gpu/compiler/cache.py", "ptx/reach.py"
_SMALL = 256, 256, 256
_HEADS = 1, 2, 128, 64


def _operands(side: int) -> Any:
    torch = import_torch()
    a, b, c = (torch.randn(side, side, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    torch.cuda.synchronize()
    return a, b, c


def _warm_runs() -> list[Any]:
    heads = Bare(configure("a2").launch(*np.empty((4, *_HEADS), BFLOAT16)))
    products = Case(None, _SMALL), Case(None, _SMALL, "F"), Case("v4", _SMALL)
    return [*products, heads, *_WARM_PATH, *_OTHER_CALLS]


@study(lambda: [f"general/{path.name}" for path in sorted(PACKAGE.glob("general/*.py"))])
def sweep(_: Any) -> Rows:
    """`bench --sweep`, on a seed that nothing was tuned to. Source stands for its kernels."""
    return random_sweep.measure(random_sweep.draw(_SWEEP_SEED))


@study(_warm_runs)
def host_time(_: Any) -> Rows:
    """Seconds until a warm call returns, on arrays so small that the GPU keeps up."""
    from matmul_book import nn

    torch, (a, b, c), alphas = import_torch(), _operands(_SMALL[0]), itertools.count(2)
    linear, q = torch.nn.functional.linear, a.new_ones(_HEADS)
    # V4 as a reader would have it, in a module whose globals each call must look at.
    launch, cfg = (
        runpy.run_path(v4_tma_epilogue.__file__, run_name="mine")["launch"],
        configure("v4").cfg,
    )
    mine, sets = operator(writes="c", configs=[cfg])(launch), [(a, b, c), _operands(_SMALL[0])]
    arrays, launches = itertools.cycle(sets), itertools.cycle([launch(*x, cfg) for x in sets])

    unseen = itertools.cycle([_operands(_SMALL[0]) for _ in range(_MANY_SETS)])

    def theirs(arrays: Any = arrays) -> None:
        x, y, out = next(arrays)
        torch.matmul(x, y, out=out)

    pairs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "new result": (lambda: matmul(a, b), lambda: torch.matmul(a, b)),
        "with out": (lambda: matmul(a, b, out=c), lambda: torch.matmul(a, b, out=c)),
        "a layer": (lambda: gemm(a, b.T), lambda: linear(a, b)),
        "new alpha": (
            lambda: gemm(a, b, c, alpha=next(alphas), beta=2),
            lambda: torch.addmm(c, a, b, alpha=next(alphas), beta=2),
        ),
        "your operator": (lambda: mine(*next(arrays)), theirs),
        "new addresses": (lambda: mine(*next(unseen)), lambda: theirs(unseen)),
        "run": (lambda: run(next(launches)), theirs),
        "attention": (
            lambda: attention(q, q, q),
            lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q),
        ),
        "nn.linear": (lambda: nn.linear(a, b), lambda: linear(a, b)),
    }
    check(mine(a, b, c), a, b)
    check(matmul(a, b), a, b)
    return [
        _row(call, [[_until_return(x, _CALLS) for x in pair] for _ in range(_TURNS)])
        for call, pair in pairs.items()
    ]


@study(lambda: [*(Case(x, (_FIRST_SIDE,) * 3, "F") for x in MENU), *_WARM_PATH, *_NEW_LENGTH_PATH])
def new_length(_: Any) -> Rows:
    """Seconds until a call returns, for a layer of 4096×4096 at lengths that it has not had."""
    (x, weight, _), linear = _operands(_FIRST_SIDE), import_torch().nn.functional.linear
    precompile(x, weight.T, progress=False)
    check(gemm(x, weight.T)[:128], x[:128], weight.T)
    linear(x, weight)
    turns = [
        [
            _until_return(each, 1)
            for each in (partial(gemm, a, weight.T), partial(linear, a, weight))
        ]
        for a in (x[:m] for m in random.Random(0).sample(range(2, _FIRST_SIDE), _CALLS))
    ]
    return [_row("new length", turns), _row("new length, mean", turns, statistics.mean)]


def _until_return(call: Callable[[], Any], calls: int) -> float:
    import_torch().cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _row(call: str, turns: list[list[float]], middle: Any = statistics.median) -> dict[str, Any]:
    ours, theirs = (float(f"{middle(x):.3g}") for x in zip(*turns, strict=True))
    return {"call": call, "seconds": ours, "torch_seconds": theirs}


@study(lambda: [Case(None, (_FIRST_SIDE,) * 3), *_COLD_PATH])
def first_call(_: Any) -> Rows:
    """Seconds for the first product of a process: with an empty disk cache, and then again."""
    rows: Rows = []
    with tempfile.TemporaryDirectory() as folder:
        for state in "empty", "filled":
            command, env = (
                [sys.executable, "-c", _FIRST_CALL],
                os.environ | {cache.VARIABLE: folder},
            )
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"the first call failed:\n{done.stderr[-2000:]}")
            rows.append({"cache": state, "seconds": float(done.stdout.split()[-1])})
    return rows


def time_first_call() -> float:
    """It includes the imports that the package puts off until it needs them."""
    a, b, _ = _operands(_FIRST_SIDE)
    start = time.perf_counter()
    c = matmul(a, b, backend="gpu")
    import_torch().cuda.synchronize()
    took = time.perf_counter() - start
    check(c[:128], a[:128], b)
    return took

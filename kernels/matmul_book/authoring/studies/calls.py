"""What a call costs on the host."""

import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import import_torch
from matmul_book.checking import check
from matmul_book.dispatch.gemm.api import gemm, matmul, precompile
from matmul_book.general.choosing import MENU
from matmul_book.gpu.compiler import cache

_CALLS = 200  # few enough that the driver's queue never fills
_TURNS = 31
_FIRST_SIDE = 4096
_FIRST_CALL = f"from {__name__} import time_first_call; print(f'{{time_first_call():.3g}}')"
# These times depend on the host's code as well as on the kernels.
_WARM_PATH = "dispatch/gemm/api.py", "dispatch/replay.py", "gpu/replay.py", "gpu/libraries.py"
_NEW_LENGTH_PATH = "dispatch/gemm/lengths.py", "gpu/driver.py"
_COLD_PATH = "gpu/compiler/cache.py", "gpu/compiler/cache_key.py"


def _operands(side: int) -> Any:
    torch = import_torch()
    a, b, c = (torch.randn(side, side, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    torch.cuda.synchronize()
    return a, b, c


@study(lambda: [Case(None, (256, 256, 256)), *_WARM_PATH])
def host_time(runs: list[Any]) -> Rows:
    """Seconds until a warm call returns, on a product so small that the GPU keeps up."""
    torch, (a, b, c), alphas = import_torch(), _operands(runs[0].shape[0]), itertools.count(2)
    linear = torch.nn.functional.linear
    pairs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "new result": (lambda: matmul(a, b), lambda: torch.matmul(a, b)),
        "with out": (lambda: matmul(a, b, out=c), lambda: torch.matmul(a, b, out=c)),
        "a layer": (lambda: gemm(a, b.T), lambda: linear(a, b)),
        "new alpha": (
            lambda: gemm(a, b, c, alpha=next(alphas), beta=2),
            lambda: torch.addmm(c, a, b, alpha=next(alphas), beta=2),
        ),
    }
    check(matmul(a, b), a, b)
    return [
        _row(call, [[_until_return(run, _CALLS) for run in pair] for _ in range(_TURNS)])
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
        [_until_return(run, 1) for run in (partial(gemm, a, weight.T), partial(linear, a, weight))]
        for a in (x[:m] for m in random.Random(0).sample(range(2, _FIRST_SIDE), _CALLS))
    ]
    return [_row("new length", turns), _row("new length, mean", turns, statistics.mean)]


def _until_return(run: Callable[[], Any], calls: int) -> float:
    import_torch().cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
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

"""`gemm` where a language model would use it: its layers at many lengths, and a whole model."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.results import CUBLAS, Rows
from matmul_book.benchmark.timing import (
    QUICK,
    compare,
    graph_of,
    import_torch,
    make_inputs,
    medians,
    runnable,
    seconds,
)
from matmul_book.gpu.compiler import cache

# (N, K) of the linear layers in a block. The cost model was fitted to none of these products.
LAYERS = {
    "Llama 3 8B": ((6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)),
    "Qwen2.5 7B": ((3584, 3584), (18944, 3584), (3584, 18944)),
}
LENGTHS = (1, 8, 32, 64, 120, 200, 300, 512, 700, 1050, 1300, 1700, 2048)
_SPACERS = 256  # timed in one graph


def _layers() -> list[Case]:
    return [
        Case(None, (m, n, k), "F", labels={"model": model})
        for model, sides in LAYERS.items()
        for (n, k), m in product(sides, LENGTHS)
    ]


@study(_layers)
def layers(cases: list[Case]) -> Rows:
    """Microseconds for a call, back to back and alone.

    A lone call is followed by a tiny kernel, which nothing can overlap. Its time is subtracted.
    """
    torch, rows = import_torch(), []
    flag = torch.zeros(1, device="cuda")

    def alone(run: Callable[..., Any], a: Any, b: Any, out: Any) -> None:
        run(a, b, out=out)
        flag.zero_()

    graph = graph_of([flag.zero_] * _SPACERS)
    spacer = statistics.median(seconds(graph.replay, 4) for _ in range(5)) / _SPACERS * 1e6
    ways: dict[str, Any] = {"tuned": None, "tuned_alone": partial(alone, runnable(None))}
    ways["cublas_alone"] = partial(alone, torch.matmul)
    for case in cases:
        (m, n, k), row = case.shape, {**case.labels, "shape": list(case.shape)}
        for name, tflops in medians(compare(ways, make_inputs(case.shape, "F"), QUICK)).items():
            took = 2e-6 * m * n * k / tflops - spacer * name.endswith("_alone")
            row["cublas" if name == CUBLAS else name] = float(f"{took:.4g}")
        rows.append(row)
    return rows


@study(
    lambda: [Case(None, (m, 4096, 4096), "F") for m in LENGTHS] + ["nn.py", "authoring/llama.py"]
)
def model(_: Any) -> Rows:
    """`authoring.llama`, with each contender in a new process that has an empty disk cache."""
    rows: Rows = []
    for contender in "pytorch", "ours":
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "matmul_book.authoring.llama", contender]
            env = os.environ | {cache.VARIABLE: folder}
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"the model failed with {contender}:\n{done.stderr[-2000:]}")
        rows.append({"contender": contender} | json.loads(done.stdout.splitlines()[-1]))
    return rows

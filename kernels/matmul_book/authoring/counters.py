"""The GPU's own counters, read by Nsight Compute. Run as a module, it is what ncu watches."""

import csv
import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby

from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import CUBLAS, Shape
from matmul_book.benchmark.timing import import_torch, make_inputs, runnable, sums_in_float32
from matmul_book.errors import Unavailable
from matmul_book.ladder.versions import configure

Counts = dict[str, float]  # one kernel's, by ncu's name for the metric


@dataclass(frozen=True)
class Call:
    """One row-major product in bfloat16: by `CUBLAS`, `TUNED`, or a version with its settings."""

    contender: str
    shape: Shape
    settings: dict[str, int] = field(default_factory=dict)


def count(calls: Sequence[Call], metrics: Sequence[str]) -> list[list[Counts]]:
    """For each call, the kernels that it launches. Each runs alone, and starts with an empty L2."""
    if not shutil.which("ncu"):
        raise Unavailable("Nsight Compute (ncu) was not found; it comes with the CUDA toolkit")
    command = ["ncu", "--csv", "--page=raw", "--print-units=base", "--clock-control=none"]
    command += ["--profile-from-start=off", f"--metrics={','.join(metrics)}"]
    command += [sys.executable, "-m", __name__, json.dumps(list(map(asdict, calls)))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    found = [] if done.returncode else parse(done.stdout, metrics)
    if len(found) != len(calls):
        said = (done.stdout + done.stderr)[-600:]
        raise Unavailable(f"ncu could not read the counters; it said: {said}")
    return found


def parse(report: str, metrics: Sequence[str]) -> list[list[Counts]]:
    """ncu's table has a row of units, and then a row for each kernel. A fill ends each call."""
    table = [line for line in report.splitlines() if line.startswith('"')]
    rows = list(csv.DictReader(table))[1:]
    if missing := [name for name in metrics if rows and rows[0].get(name, "n/a") == "n/a"]:
        raise Unavailable(f"ncu has no {', '.join(missing)} for this card")
    return [
        [{name: float(row[name].replace(",", "")) for name in metrics} for row in kernels]
        for is_fill, kernels in groupby(rows, lambda row: "FillFunctor" in row["Kernel Name"])
        if not is_fill
    ]


def _be_watched(calls: Sequence[Call]) -> None:
    torch = import_torch()
    mark, others = torch.empty(1, device="cuda"), {CUBLAS: torch.matmul, TUNED: None}
    for call in calls:
        ((a, b, c),) = make_inputs(call.shape, sets=1)
        name = call.contender
        run = runnable(others[name] if name in others else configure(name, **call.settings))
        with sums_in_float32():
            run(a, b, out=c)  # compiles, and loads the kernels
            torch.cuda.synchronize()
            with torch.cuda.profiler.profile():
                run(a, b, out=c)
                mark.fill_(1)
                torch.cuda.synchronize()


if __name__ == "__main__":
    _be_watched([Call(**call) for call in json.loads(sys.argv[1])])

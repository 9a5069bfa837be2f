"""The GPU's own counters, read by Nsight Compute. Run as a module, it is what ncu watches."""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path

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


def _ncu(*options: str) -> str:
    if not shutil.which("ncu"):
        raise Unavailable("Nsight Compute (ncu) was not found; it comes with the CUDA toolkit")
    done = subprocess.run(["ncu", *options], capture_output=True, text=True, check=False)
    if done.returncode:
        raise _unread(done.stdout + done.stderr)
    return done.stdout


def _unread(said: str) -> Unavailable:
    return Unavailable(f"ncu could not read the counters; it said: {said[-600:]}")


def _watch(calls: Sequence[Call], *options: str) -> str:
    program = sys.executable, "-m", __name__, json.dumps(list(map(asdict, calls)))
    return _ncu("--clock-control=none", "--profile-from-start=off", *options, *program)


def count(calls: Sequence[Call], metrics: Sequence[str]) -> list[list[Counts]]:
    """For each call, the kernels that it launches. Each runs alone, and starts with an empty L2."""
    options = "--csv", "--page=raw", "--print-units=base", f"--metrics={','.join(metrics)}"
    said = _watch(calls, *options)
    if len(found := parse(said, metrics)) != len(calls):
        raise _unread(said)
    return found


def pages(call: Call, sections: Sequence[str]) -> tuple[str, str]:
    """The report on a call's first kernel: its Details page as text, and its Source page as CSV."""
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "report.ncu-rep"))
        _watch([call], "--launch-count=1", "-o", path, *(f"--section={x}" for x in sections))
        return _ncu("-i", path, "--page=details"), _ncu("-i", path, "--page=source", "--csv")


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

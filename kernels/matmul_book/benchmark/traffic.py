"""Bytes read from DRAM, by Nsight Compute's counters. Run as a module, it is what ncu watches."""

import csv
import json
import shutil
import subprocess
import sys

from matmul_book.benchmark.results import Shape
from matmul_book.benchmark.timing import make_inputs
from matmul_book.errors import Unavailable
from matmul_book.ladder.versions import configure
from matmul_book.product import matmul


def dram_bytes(cases: list[tuple[Shape, int]]) -> list[int]:
    """What V3 reads for each (shape, group), starting from an empty L2."""
    if not shutil.which("ncu"):
        raise Unavailable("Nsight Compute (ncu) was not found; it comes with the CUDA toolkit")
    command = ["ncu", "--csv", "--print-units=base", "--clock-control=none", "-k", "kernel_entry"]
    command += ["--metrics=dram__bytes_read.sum", sys.executable, "-m", __name__, json.dumps(cases)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    counts = [int(float(row["Metric Value"].replace(",", ""))) for row in rows]
    if done.returncode or len(counts) != len(cases):
        raise Unavailable(f"ncu could not read the counters; it said: {done.stdout[-300:]}")
    return counts


if __name__ == "__main__":
    for shape, group in json.loads(sys.argv[1]):
        a, b, c = make_inputs(shape)[0]
        matmul(a, b, out=c, version=configure("v3", group=group), backend="gpu")

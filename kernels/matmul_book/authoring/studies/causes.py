"""Why V0 to V4 have the speeds that they have: one change at a time, and the card's counters."""

import csv
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from matmul_book import parts
from matmul_book.authoring import counters
from matmul_book.authoring.studies.study import study
from matmul_book.benchmark.cases import Bare, Case
from matmul_book.benchmark.functions import results_of
from matmul_book.benchmark.results import CUBLAS, Rows
from matmul_book.benchmark.timing import BURST, compare, make_inputs, medians
from matmul_book.errors import Unavailable
from matmul_book.ladder.editing import edit
from matmul_book.ladder.versions import configure
from matmul_book.layouts.cards import DATA_SHEETS
from matmul_book.layouts.dtypes import BFLOAT16
from matmul_book.layouts.strides import GlobalArray
from matmul_book.parts import Launch, RingTiling, TensorMap
from matmul_book.running import compile_report

_CUBE, _LARGE, _SHORT = (4096, 4096, 4096), (16384, 16384, 8192), (8192, 8192, 1024)

Launcher = Callable[[Any, Any, Any], Launch]


def _bare(launchers: Mapping[str, Launcher]) -> list[Bare]:
    arrays = np.empty((3, *_CUBE[:2]), BFLOAT16)
    return [Bare(launcher(*arrays)) for launcher in launchers.values()]


def _timed(launchers: Mapping[str, Launcher]) -> Rows:
    contenders = {
        name: lambda a, b, out, launcher=launcher: results_of(launcher, (a, b, out), ())
        for name, launcher in launchers.items()
    }
    speeds = medians(compare(contenders, make_inputs(_CUBE), BURST))
    return [
        {"name": name, "shape": list(_CUBE), "tflops": speeds[name], "cublas": speeds[CUBLAS]}
        for name in launchers
    ]


def _v1_tiles() -> dict[str, Launcher]:
    def alone(*arrays: Any) -> Launch:
        """Shared memory that it never uses leaves no room for a second block."""
        return replace(launchers["128×128×128"](*arrays), shared_bytes=100_000)

    launchers: dict[str, Launcher] = {
        f"{m}×{n}×{k}": configure("v1", tile_m=m, tile_n=n, tile_k=k).launch
        for m, n, k in ((128, 256, 128), (128, 128, 128), (128, 128, 64), (64, 64, 128))
    }
    return launchers | {"128×128×128, kept alone": alone}


@study(lambda: _bare(_v1_tiles()))
def resident_blocks(runs: list[Bare]) -> Rows:
    """V1 with several tiles, and how many blocks of each share a multiprocessor."""
    rows = _timed(_v1_tiles())
    for row, run in zip(rows, runs, strict=True):
        report = compile_report(run.launch)
        needs = run.launch.threads, report.shared_bytes, report.registers
        row["blocks"] = DATA_SHEETS["H200"].occupancy(*needs).blocks
    return rows


@cuda.jit
def loads_ahead(g_a: TensorMap, g_b: TensorMap, g_c: GlobalArray, cfg: RingTiling) -> None:
    """V1 with a ring and no producer: its leader loads a step, and then multiplies an older one."""
    s_a, s_b = parts.shared_tiles(g_a, cfg.stages), parts.shared_tiles(g_b, cfg.stages)
    full = parts.shared_barriers(cfg.stages, arrivals=1)
    cuda.syncthreads()
    row, col = cuda.blockIdx.x * cfg.tile_m, cuda.blockIdx.y * cfg.tile_n
    steps, warpgroup = cfg.steps(g_a.shape[1]), parts.warpgroup_index()
    leader = parts.leads_block()

    r_acc = parts.zero_accumulator(cfg.strip, cfg.tile_n)
    for ahead in range(steps + cfg.stages - 1):
        if leader and ahead < steps:
            stage = ahead % cfg.stages
            full[stage].arrive_and_expect(cfg.step_bytes)
            parts.tma_load(s_b[stage], g_b, ahead * cfg.tile_k, col, full[stage])
            parts.tma_load(s_a[stage], g_a, row, ahead * cfg.tile_k, full[stage])
        step = ahead - (cfg.stages - 1)
        if step >= 0:
            stage = step % cfg.stages
            full[stage].wait(step // cfg.stages % 2)
            r_acc = parts.warpgroup_mma(r_acc, s_a[stage].strip(warpgroup, cfg.strip), s_b[stage])
            r_acc = parts.warpgroup_wait(r_acc)
            cuda.syncthreads()
    parts.store_direct(g_c, row + warpgroup * cfg.strip, col, r_acc)


def _v2_steps() -> dict[str, Launcher]:
    """Each is the one before with one change. The last is V2."""

    def no_producer(stages: int) -> Launcher:
        ring, threads = configure("v2", stages=stages), configure("v1").cfg.threads  # type: ignore[union-attr]
        return lambda *arrays: replace(ring.launch(*arrays), kernel=loads_ahead, block=threads)

    late = edit("v2", "shrink_registers(cfg.producer_registers)", "pass")
    late = edit(late, "grow_registers(cfg.consumer_registers)", "pass")
    return {
        "V1": configure("v1").launch,
        "double buffering": no_producer(2),
        "four stages": no_producer(4),
        "a producer": edit(late, "return min(1, self.stages - 1)", "return 0").launch,
        "the late release": late.launch,
        "moving registers": configure("v2").launch,
    }


@study(lambda: _bare(_v2_steps()))
def v2_steps(_: Any) -> Rows:
    """The way from V1 to V2."""
    return _timed(_v2_steps())


_PEAK = "avg.pct_of_peak_sustained_elapsed"
_SHARES = {
    "tensor_cores": f"sm__pipe_tensor_cycles_active.{_PEAK}",
    "schedulers": f"smsp__issue_active.{_PEAK}",
    "l1": f"l1tex__throughput.{_PEAK}",
    "l2": f"lts__throughput.{_PEAK}",
    "dram": f"dram__throughput.{_PEAK}",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
}
_COUNTS = {
    "nanoseconds": "gpu__time_duration.sum",
    "cycles": "sm__cycles_elapsed.max",
    "instructions": "smsp__inst_executed.sum",
    "dram_bytes": "dram__bytes_read.sum",
    "sectors_written": "lts__t_sectors_srcunit_tex_op_write.sum",
    "writes": "lts__t_requests_srcunit_tex_op_write.sum",
}


def _counted() -> list[Case]:
    shapes = {
        _CUBE: ("v0", "v0_tiled", "v0_registers", "v1", "v2", "v3", "v4"),
        _LARGE: ("v2", "v3"),
    }
    return [Case(name, shape) for shape, names in shapes.items() for name in names]


@study(_counted)
def ladder_counters(cases: list[Case]) -> Rows:
    """How busy each unit is, as a share of its peak; and some counts."""
    calls = [counters.Call(str(case.version), case.shape) for case in cases]
    try:
        found = counters.count(calls, [*_SHARES.values(), *_COUNTS.values()])
    except Unavailable as error:
        print(f"The ladder's counters are left out: {error}")
        return []
    return [
        {"version": call.contender, "shape": list(call.shape)}
        | {name: round(kernel[metric] / 100, 3) for name, metric in _SHARES.items()}
        | {name: int(kernel[metric]) for name, metric in _COUNTS.items()}
        for call, (kernel,) in zip(calls, found, strict=True)
    ]


_SECTIONS = "SpeedOfLight", "Occupancy", "WarpStateStats", "SourceCounters"
_LEAST_SAMPLES = 0.005  # as a share of all


def report_rows(details: str, source: str) -> Rows:
    """A report's tables, without its advice; and the mainloop's SASS where warps were most found.

    A sample lands on the instruction after a wait, so the waits themselves are kept too.
    """
    rows: Rows = []
    for section, table in re.findall(r"(?s)Section: ([^\n]*)\n.*?-\n.*?-\n(.*?)\n *-", details):
        for cells in (re.split(r"  +", line.strip()) for line in table.splitlines()):
            unit = "".join(cells[1:-1])
            rows.append({"section": section, "metric": cells[0], "unit": unit, "value": cells[-1]})
    lines = list(csv.DictReader(source.splitlines()[1:]))
    samples = [int(line["# Samples"]) for line in lines]
    steps = next(line["Instructions Executed"] for line in lines if "HGMMA" in line["Source"])
    for line, count in zip(lines, samples, strict=True):
        sass, share = " ".join(line["Source"].split()), count / sum(samples)
        in_mainloop = line["Instructions Executed"] == steps
        if in_mainloop and (share >= _LEAST_SAMPLES or re.match("SYNCS|HGMMA|BAR", sass)):
            sass = re.sub(r"BRA 0x\w+", "BRA ...", sass)
            rows.append({"section": "Source", "sass": sass, "samples": round(share, 4)})
    return rows


@study(lambda: [Case("v1", _CUBE)])
def v1_report(_: Any) -> Rows:
    """Nsight Compute's report on V1."""
    try:
        return report_rows(*counters.pages(counters.Call("v1", _CUBE), _SECTIONS))
    except Unavailable as error:
        print(f"V1's report is left out: {error}")
        return []

"""Runs a launch on the CPU, block after block."""

import random
from typing import Any

import numpy as np
from tqdm import tqdm

from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.hardware import HOPPER, Architecture
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.arrays import GlobalArray
from matmul_book.simulator.binding import Binder
from matmul_book.simulator.block import Block, Dim3, Job
from matmul_book.simulator.trace import Trace

MAX_THREADS = 2**22
QUIET_SECONDS = 5.0  # a run that lasts longer shows a progress bar


def run_blocks(
    launch: Launch,
    arch: Architecture = HOPPER,
    seed: int = 0,
    checks: bool = True,
    trace: Trace | None = None,
) -> None:
    if launch.blocks * launch.threads > MAX_THREADS:
        raise ValueError(
            f"the simulator runs at most {MAX_THREADS:,} threads, and this launch has "
            f"{launch.blocks * launch.threads:,}: try a smaller problem, or a GPU"
        )
    rng = random.Random(whole_number("seed", seed, least=0))
    function = launch.kernel.py_func
    names = function.__code__.co_varnames
    args = tuple(_argument(name, value) for name, value in zip(names, launch.args, strict=False))
    grid, size = Dim3(*launch.grid_xyz), Dim3(*launch.block_xyz)
    kernel = Binder().translate(launch.kernel)
    with (
        np.errstate(all="ignore"),
        tqdm(
            total=launch.blocks, desc="simulating", unit="block", delay=QUIET_SECONDS, miniters=0
        ) as bar,
    ):
        job = Job(kernel, args, grid, size, arch, checks, trace, rng, lambda: bar.update(0))
        for number, xyz in enumerate(grid.points()):
            Block(job, number, xyz).run()
            if trace:
                trace.end_block()
            bar.update()


def _argument(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return GlobalArray(name, value)
    return int(value) if isinstance(value, np.integer) else value

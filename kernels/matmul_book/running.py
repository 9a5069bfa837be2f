"""The four uses of a launch: run it, simulate it, estimate its time, or compile it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from matmul_book.dispatch import repacking
from matmul_book.dispatch.gemm import plan
from matmul_book.dispatch.gemm.request import Request
from matmul_book.dispatch.launches import checked, require_on_host, run, with_views
from matmul_book.dispatch.operands import Array
from matmul_book.errors import UnsupportedInstruction
from matmul_book.gpu.assemble import CompileReport
from matmul_book.gpu.probe import require_compiler
from matmul_book.ladder.versions import AttentionVersion, Version, configure
from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.dtypes import BFLOAT16
from matmul_book.layouts.hardware import (
    BLACKWELL,
    H100_MULTIPROCESSORS,
    HOPPER,
    Architecture,
)
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.run import launches_noted, run_blocks
from matmul_book.simulator.timing.estimate import Estimate, estimate_launches
from matmul_book.simulator.trace import Trace
from matmul_book.simulator.workspace import Workspace as HostWorkspace

__all__ = ["compile_report", "estimate", "run", "simulate"]


def simulate(
    launch: Launch, *, arch: str | None = None, seed: int = 0, checks: bool = True
) -> Trace:
    """Run a kernel in the simulator, and return what happened.

    Args:
        launch: A `Launch` on NumPy arrays, which it changes in place.
        arch: The GPU to behave like. The default is sm_90a, or for tcgen05 sm_100a.
        seed: Picks the order in which warps run and copies land.
        checks: With False, races go unreported and do their damage.
    """
    require_on_host(checked(launch)[1])
    trace = Trace()
    run_blocks(launch, None if arch is None else Architecture.named(arch), seed, checks, trace)
    return trace


def estimate(
    launch: Launch | Sequence[Launch],
    card: str = "H100",
    *,
    flop: float | None = None,
    registers: int | None = None,
) -> Estimate:
    """`mb.estimate` of launches, with no figure."""
    several = launch if isinstance(launch, list | tuple) and launch else [launch]
    registers = None if registers is None else whole_number("registers", registers)
    if flop is not None and not flop >= 0:
        raise ValueError(f"flop is a count of operations, and so cannot be {flop!r}")
    found = estimate_launches([checked(x)[0] for x in several], card, registers)
    return found if flop is None else replace(found, flop=flop)


def compile_report(
    version: str | Version | Launch | None, arch: str | None = None, *, dtype: DTypeLike = BFLOAT16
) -> CompileReport:
    """Compile a kernel all the way to machine code. It needs no GPU.

    Args:
        version: A version, which is compiled for row-major matrices of `dtype`; or any `Launch`;
            or None for the kernel that `matmul` would pick at 4096³.
        arch: The target, such as "sm_80". The default is sm_90a, or for tcgen05 sm_100a.
    """
    target = HOPPER if arch is None else Architecture.named(arch)
    if isinstance(version, Launch):
        launch = with_views(version)
    elif version is None:
        a, b = np.empty((2, 4096, 4096), dtype)
        launch = default_launch(a, b if b.itemsize == 2 else b.T, target, H100_MULTIPROCESSORS)
    else:
        chosen = configure(version)
        if np.dtype(dtype) not in chosen.dtypes:
            raise TypeError(f"{chosen.name} does not take {np.dtype(dtype)}")
        if arch is None and chosen.needs.specific:
            target = chosen.needs
        if chosen.needs.specific and not target.includes(chosen.needs):
            raise ValueError(
                f"{chosen.name} uses {chosen.needs.product}, which {chosen.needs.who_has_it}, "
                f"not {target}"
            )
        if not target.includes(needs := chosen.needs_for(np.dtype(dtype))):
            raise ValueError(
                f"{chosen.name} needs {needs} for {np.dtype(dtype)}, not {target}: "
                "pass dtype=np.float16"
            )
        shapes = (4, 1, 64, 128) if isinstance(chosen, AttentionVersion) else (3, 64, 64)
        launch = chosen.on(target, H100_MULTIPROCESSORS).launch(*np.zeros(shapes, dtype))
    require_compiler()
    from matmul_book.gpu.launch import report_on

    try:
        return report_on(launch, target)
    except UnsupportedInstruction as error:
        if arch is not None or not (error.needs and error.needs.has_tcgen05):
            raise
    return report_on(launch, BLACKWELL)


def default_launch(a: Array, b: Array, arch: Architecture, multiprocessors: int) -> Launch:
    """The first launch that `matmul` would make for these NumPy arrays, on such a card."""
    problem, _ = Request.of(a, b).with_result()
    if not arch.includes(needs := plan.needs(problem, None)):
        raise ValueError(f"{a.dtype} needs {needs}, not {arch}: pass dtype=np.float16")
    with launches_noted() as launches:
        space = HostWorkspace(arch=arch, multiprocessors=multiprocessors)
        repacking.multiply(space, plan.family_on(arch, problem, None), problem)
    return launches[0]

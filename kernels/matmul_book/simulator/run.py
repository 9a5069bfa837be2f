"""Runs a launch on the CPU, cluster after cluster where it can."""

import gc
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import islice
from types import BuiltinFunctionType, NoneType
from typing import Any

import numpy as np
from tqdm import tqdm

from matmul_book.errors import UnsupportedInstruction
from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.hardware import (
    BLACKWELL,
    H100_MULTIPROCESSORS,
    HOPPER,
    SM_90,
    Architecture,
)
from matmul_book.layouts.strides import Strided
from matmul_book.ptx.launch import Change, Launch, map_arrays
from matmul_book.simulator.language.arrays import ArgumentArray
from matmul_book.simulator.language.binding import apply_user_function, bind_kernel
from matmul_book.simulator.language.in_parts import bind_part, from_part, to_part
from matmul_book.simulator.machine.block import Dim3, Grid, Program
from matmul_book.simulator.machine.cluster import Cluster
from matmul_book.simulator.machine.global_memory import GlobalMemory
from matmul_book.simulator.trace import Trace

_NEVER = list, dict, set, np.void  # as a kernel's argument
# These pass in `kernel[grid, block](...)`, and not in a `Launch`.
_NUMBAS = str, bytes, range, complex, np.complexfloating, np.dtype, BuiltinFunctionType, NoneType

MAX_THREADS = 2**22
QUIET_SECONDS = 5.0  # a run that lasts longer shows a progress bar
LONG_SECONDS = 120.0  # and one that is set to last this long says so
# The playground sets this, to see each launch before it runs. It returns the seed and trace to use.
WATCHER = ContextVar[Callable[[Launch, int, Trace | None], tuple[int, Trace]]]("watcher")

_noted: ContextVar[list[Launch] | None] = ContextVar("noted", default=None)


def run_blocks(
    launch: Launch,
    arch: Architecture | None = None,
    seed: int = 0,
    checks: bool = True,
    trace: Trace | None = None,
    only: Container[int] | None = None,
    by_numba: bool = False,
) -> None:
    """With no `arch`, it is a Hopper or a Blackwell: whichever the kernel's instructions need.

    With `only`, it runs just the clusters of those numbers. `by_numba` is as in `Grid`.
    """
    if (noted := _noted.get()) is not None:
        noted.append(launch)
        return
    if watch := WATCHER.get(None):
        seed, trace = watch(launch, seed, trace)
    targets = [arch] if arch else [HOPPER, BLACKWELL]
    arch = targets[0]
    if only is None and launch.blocks * launch.threads > MAX_THREADS:
        raise ValueError(
            f"the simulator runs at most {MAX_THREADS:,} threads, and this launch has "
            f"{launch.blocks * launch.threads:,}: try a smaller problem, or a GPU"
        )
    if not arch.includes(SM_90) and (launch.cluster > 1 or launch.overlap):
        raise UnsupportedInstruction(
            f"{arch} has no clusters or overlapping launches: {SM_90} brought them"
        )
    rng = random.Random(whole_number("seed", seed, least=0))
    function = launch.kernel.py_func
    names = function.__code__.co_varnames
    args = tuple(argument(*x, by_numba=by_numba) for x in zip(names, launch.args, strict=False))
    grid_dim, block_dim = Dim3(*launch.grid_xyz), Dim3(*launch.block_xyz)
    kernel, args = bind_kernel(launch.kernel, args)
    progress = _Progress(launch, may_warn=only is None)
    memory = GlobalMemory(_arrays_in(names, launch.args))
    grid = Grid(
        Program(kernel, args, to_part, from_part, cache(bind_part), apply_user_function),
        grid_dim,
        block_dim,
        arch,
        checks,
        trace,
        rng,
        progress.tick,
        launch.overlap,
        launch.shared_bytes,
        memory,
        {},
        targets,
        by_numba,
    )
    with np.errstate(all="ignore"), closing(progress), _collecting_by_hand():
        _run_clusters(grid, launch.cluster, progress, only)


@contextmanager
def launches_noted() -> Iterator[list[Launch]]:
    """Meanwhile, each launch that would be simulated is put in this list, and does not run."""
    noted: list[Launch] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def is_noting() -> bool:
    return _noted.get() is not None


def _run_clusters(
    grid: Grid, size: int, progress: "_Progress", only: Container[int] | None
) -> None:
    """Each runs to its end, unless it polls for another's work: then the next one starts."""
    places = (x for x in enumerate(grid.grid_dim.points()) if only is None or x[0] // size in only)
    started = progress.started
    in_vain = 0  # turns in a row that found a cluster stuck
    try:
        while True:
            room = (len(started) + 1) * size <= H100_MULTIPROCESSORS
            if room and (together := list(islice(places, size))):
                started.appendleft(Cluster(grid, together))
            if not started:
                return
            cluster = started[0]
            changes = cluster.changes
            if cluster.run():
                started.popleft()
                if grid.trace:
                    threads, nbytes = len(cluster.threads) // size, cluster.blocks[0].shared.nbytes
                    grid.trace.end_block(grid.arch, threads, nbytes)
                progress.done += size
                in_vain = 0
                del cluster  # so that the collection frees it
                gc.collect(0)
                continue
            in_vain = in_vain + 1 if cluster.is_stuck and cluster.changes == changes else 0
            if in_vain > 2 * len(started):  # twice round, since an atomic's change shows late
                first = min(started, key=lambda x: x.number)
                first.fail_stuck(crowded=progress.done + size * len(started) < progress.blocks)
            started.rotate(-1)
    finally:
        for cluster in started:
            cluster.unwind()


class _Progress:
    """A bar, made only once a run has lasted a while: its finaliser can swallow a Ctrl-C."""

    def __init__(self, launch: Launch, may_warn: bool) -> None:
        self._launch, self.blocks, self.done = launch, launch.blocks, 0
        self.started: deque[Cluster] = deque()
        self.bar: Any = None
        self._start, self._may_warn = time.monotonic(), may_warn
        self._next = self._start + QUIET_SECONDS / 2

    def tick(self) -> None:
        if (now := time.monotonic()) < self._next:
            return
        self._next = now + 0.2
        if self._may_warn:
            self._warn_if_long(now - self._start)
        if now - self._start >= QUIET_SECONDS:
            if self.bar is None:
                self.bar = tqdm(total=self.blocks, desc="simulating", unit="block", miniters=0)
            self.bar.update(self.done - self.bar.n)

    def _warn_if_long(self, seconds: float) -> None:
        """It errs on the short side: a thread that has begun is done, unless in a long loop."""
        threads = [x for cluster in self.started for x in cluster.threads]
        shares = [x.share_done or 1 for x in threads if x.coroutine or x.coroutine.dead]
        blocks = self.done + (sum(shares) or 1) / self._launch.threads
        if (whole := seconds * self.blocks / blocks) >= LONG_SECONDS:
            self._may_warn = False
            length = f"{whole / 60:.0f} minutes" if whole < 7200 else f"{whole / 3600:,.0f} hours"
            print(
                f"matmul_book: at this rate, simulating {self._launch.kernel.py_func.__name__} "
                f"will take {length} or more. A smaller problem shows most mistakes as well.",
                file=sys.stderr,
                flush=True,
            )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.update(self.done - self.bar.n)
            self.bar.close()
            self.bar = None


@contextmanager
def _collecting_by_hand() -> Iterator[None]:
    """Python's own collections would walk every suspended thread again and again."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


def _arrays_in(names: Sequence[str], args: tuple[Any, ...]) -> list[tuple[str, Strided]]:
    found: list[tuple[str, Strided]] = []

    def note(name: str, array: Any) -> Any:
        found.append((name, array))
        return array

    def note_mapped(name: str, array: Any) -> Any:
        return note(name.removesuffix(".fields"), array)

    for name, value in zip(names, args, strict=False):
        map_arrays(name, value, note, note_mapped)
    return found


def _require_passable(name: str, value: Any, refused: tuple[type, ...]) -> None:
    for i, item in enumerate(value if type(value) is tuple else ()):
        _require_passable(f"{name}[{i}]", item, refused)
    if isinstance(value, refused):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which a kernel cannot take: pass NumPy arrays, "
            "numbers, parts, tuples or frozen dataclasses"
        )


def argument(name: str, value: Any, array: Change = ArgumentArray, by_numba: bool = False) -> Any:
    """What a kernel gets for one of its launch's arguments."""
    _require_passable(name, value, _NEVER if by_numba else _NEVER + _NUMBAS)
    return map_arrays(name, value, array)

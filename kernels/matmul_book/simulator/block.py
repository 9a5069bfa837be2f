"""One block: its threads, and the scheduler that takes turns among them and their copies."""

import random
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

import numpy as np
from greenlet import getcurrent

from matmul_book.errors import BadAccess, Deadlock, KernelError, Race
from matmul_book.layouts.hardware import WARP, Architecture
from matmul_book.ptx.instruction import Instruction
from matmul_book.simulator.barriers import MBarrier, Meeting
from matmul_book.simulator.deadlock import explain_deadlock
from matmul_book.simulator.groups import Group
from matmul_book.simulator.hazards import LOAD, MMA, STORE
from matmul_book.simulator.ordering import Access
from matmul_book.simulator.registers import RegisterPool
from matmul_book.simulator.report import diagnosis
from matmul_book.simulator.shared import SharedMemory
from matmul_book.simulator.source import Site, here
from matmul_book.simulator.thread import Thread
from matmul_book.simulator.trace import Trace

_MAX_AGENTS = 512  # beside the threads: mbarriers, and each warpgroup's tensor cores
_HARDWARE_BARRIERS = 16
_IDLE_TURNS = 200  # of polling with nothing written, before it counts as a deadlock
_BEFORE_EXIT = {
    LOAD: "wait on the load's barrier before the block ends",
    STORE: "the storing thread must commit the store and call wait_for_stores(0) before it ends",
    MMA: "commit the wgmma and wait for it before the block ends",
}


class Dim3(NamedTuple):
    x: int
    y: int
    z: int

    def points(self) -> Iterable["Dim3"]:
        """In the hardware's order: x fastest."""
        return (Dim3(x, y, z) for z in range(self.z) for y in range(self.y) for x in range(self.x))


class Job(NamedTuple):
    """What all the blocks of a launch have in common."""

    kernel: Callable[..., None]
    args: tuple[Any, ...]
    grid: Dim3
    size: Dim3
    arch: Architecture
    checks: bool
    trace: Trace | None
    random: random.Random
    tick: Callable[[], Any]


class Block:
    def __init__(self, job: Job, number: int, xyz: Dim3) -> None:
        self.job, self.number, self.xyz = job, number, xyz
        self.kernel, self.args, self.arch = job.kernel, job.args, job.arch
        self.checks, self.trace = job.checks, job.trace
        self.name = str(xyz.x if job.grid[1:] == (1, 1) else tuple(xyz[: 2 + (job.grid.z > 1)]))
        self._agents = job.size.x * job.size.y * job.size.z
        self.blank_clock = np.zeros(self._agents + _MAX_AGENTS, np.int32)
        self.scheduler = getcurrent()
        self.threads = [Thread(self, i, point) for i, point in enumerate(job.size.points())]
        self.shared = SharedMemory(self)
        self.register_pool = RegisterPool(self)
        self.barriers: dict[int, MBarrier] = {}
        self.supported: set[Instruction] = set()
        self.unfinished: dict[object, tuple[Access, str]] = {}  # the newest work of each queue
        self.arrays: dict[object, Any] = {}
        self.idle_turns = 0
        self._groups: dict[tuple[int, int], Group] = {}
        self._meetings: dict[object, Meeting] = {}
        self._ready: list[list[Thread]] = []
        self._polling: list[Thread] = []
        self._later: list[Callable[[], None]] = []

    def run(self) -> None:
        """Pick at random between the warps that can run and the asynchronous work that can end."""
        rng, ready, later = self.job.random, self._ready, self._later
        haste = rng.choice((0.0, 0.02, 0.2, 0.8))  # at 0, nothing ends until everyone waits
        self.wake(self.threads)
        try:
            while ready or later or self._polling:
                self.job.tick()
                if later and (not ready or rng.random() < haste):
                    later.pop(rng.randrange(len(later)))()
                elif ready:
                    for thread in ready.pop(rng.randrange(len(ready))):
                        thread.coroutine.switch()
                else:
                    ready.append([self._polling.pop(0)])
            if any(not thread.coroutine.dead for thread in self.threads):
                self.fail(Deadlock, *explain_deadlock(self.threads))
            if self.checks:
                self._check_nothing_is_running()
        finally:
            for thread in self.threads:
                if thread.coroutine:  # started and not finished: unwind it
                    thread.coroutine.throw()

    def wake(self, threads: list[Thread]) -> None:
        for _, lanes in groupby(threads, lambda thread: thread.index // WARP):
            warp = list(lanes)
            for thread in warp:
                thread.waiting_on = None
            self._ready.append(warp)

    def later(self, finish: Callable[[], None]) -> None:
        self._later.append(finish)

    def give_way(self, thread: Thread) -> None:
        """A thread keeps reading the same few places. Let everything else run before it goes on."""
        self.idle_turns += 1
        if self.idle_turns > _IDLE_TURNS + 2 * len(self._polling):
            self.fail(
                Deadlock,
                "a loop keeps reading memory that no running thread changes",
                [(thread.name, here())],
                "wait on a barrier. Blocks run one after another here, and a GPU may do the same, "
                "so one block must never wait for another",
            )
        self._polling.append(thread)
        self.scheduler.switch()

    def _check_nothing_is_running(self) -> None:
        for access, name in self.unfinished.values():
            if not any(thread.knows.covers(access.agent, access.time) for thread in self.threads):
                self.fail(
                    Race,
                    f"the block ends, and gives up its shared memory, while a {access.kind} may "
                    f"still be using {name}",
                    [access.actor()],
                    _BEFORE_EXIT[access.kind],
                )

    def new_agent(self) -> int:
        if self._agents == len(self.blank_clock):
            raise ValueError(f"the simulator follows at most {_MAX_AGENTS} mbarriers in a block")
        self._agents += 1
        return self._agents - 1

    def group(self, index: int, size: int) -> Group:
        key = index // size, size
        if key not in self._groups:
            self._groups[key] = Group(self, index - index % size, size)
        return self._groups[key]

    def meeting(self, thread: Thread, barrier: int, size: int) -> Meeting:
        """The hardware barrier of this number."""
        meeting = self._meetings.get(barrier)
        name = f"named barrier {barrier}" if barrier else "syncthreads"
        clash = meeting and meeting.present and meeting.size != size
        if clash or not 0 <= barrier < _HARDWARE_BARRIERS:
            self.fail(
                BadAccess,
                f"{name} is in use for another number of threads"
                if clash
                else f"there is no {name}",
                [(thread.name, here())],
                "give each set of threads a barrier of its own, from 1 to 15",
            )
        return self.meeting_of(barrier, name, size)

    def meeting_of(self, key: object, name: str, size: int) -> Meeting:
        if key not in self._meetings or self._meetings[key].size != size:
            self._meetings[key] = Meeting(self, name, size)
        return self._meetings[key]

    def log(self, kind: str, target: str, thread: int | None, site: Site | None = None) -> None:
        if self.trace:
            self.trace.log(self.number, kind, target, thread, here() if site is None else site)

    def count(self, **nbytes: int) -> None:
        if self.trace:
            self.trace.bytes.update(nbytes)

    def fail(
        self, kind: type[KernelError], problem: str, actors: Iterable[tuple[str, Site]], fix: str
    ) -> NoReturn:
        raise kind(diagnosis(self.name, problem, actors, fix))

    def annotate(self, error: Exception, thread: Thread) -> None:
        if not isinstance(error, KernelError):
            error.add_note(f"Raised in block {self.name}, by {thread.name}.")

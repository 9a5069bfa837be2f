"""The blocks that run together, and the scheduler that takes turns among their warps and copies.

A launch with no clusters is run as clusters of one block.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import NoReturn

import numpy as np

from matmul_book.errors import Deadlock, KernelError
from matmul_book.layouts.hardware import WARP
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.machine.barriers import ClusterBarrier
from matmul_book.simulator.machine.block import Block, Dim3, Grid
from matmul_book.simulator.machine.deadlock import explain_deadlock, explain_loops
from matmul_book.simulator.machine.fences import Fences
from matmul_book.simulator.machine.fibers import current_fiber
from matmul_book.simulator.machine.hazards import UnwrittenRead
from matmul_book.simulator.machine.ordering import ClockUpdate, reaching
from matmul_book.simulator.machine.thread import Thread

MOST_OPERATIONS = 2**27  # in one `while` loop, by all the threads of a cluster together


class Cluster:
    def __init__(self, grid: Grid, places: Sequence[tuple[int, Dim3]]) -> None:
        self.grid, self.number = grid, places[0][0]
        self.fences = Fences(self.number, grid.released, grid.agents)
        self.scheduler = current_fiber()
        self.blank_clock = np.zeros(len(places) * grid.agents, np.int32)
        self.blocks = [Block(self, rank, *place) for rank, place in enumerate(places)]
        self.threads = [thread for block in self.blocks for thread in block.threads]
        self.barrier = ClusterBarrier(self.blocks[0], len(self.threads))
        self.previous_kernel = self.blocks[0].new_agent()  # it ends at time 1
        self.previous_kernel_ended = ClockUpdate(
            reaching(self.blank_clock, self.previous_kernel, 1)
        )
        self.changes = 0  # to memory
        self.polls = 0  # atomics that found what the last one on their element had found
        self.last_found: dict[Hashable, bytes | None] = {}  # by the last atomic on each element
        self._ready: list[list[Thread]] = []
        self._lanes: Iterator[Thread] = iter(())  # of the running warp: those yet to run
        self._later: list[Callable[[], None]] = []
        self._looping: deque[Thread] = deque()  # those that have given way
        self._repeated: dict[Thread, int] = {}  # `changes` when each last came round unchanged
        self._woken: set[Thread] = set()  # in this round
        self._haste = grid.random.choice((0.0, 0.02, 0.2, 0.8))  # at 0, work ends when all wait
        for block in self.blocks:
            self.wake(block.threads)

    def run(self) -> bool:
        """True once it has ended. False when it has only polled for a while."""
        self._run_ready()
        while self._looping:  # a round, in which each thread that is in a long loop has a turn
            changes, polls = self.changes, self.polls
            self._woken.clear()
            for _ in range(len(self._looping)):
                self._ready.append([self._looping.popleft()])
                self._run_ready()
            if self._looping and self.changes == changes:
                if self.polls > polls:  # only an atomic can hear from another cluster
                    return False
                if self.is_stuck:
                    self.fail_stuck(crowded=False)
        self.grid.memory.check_writes()
        for block in self.blocks:
            if not block.ended:
                block.fail(Deadlock, *explain_deadlock(self.blocks))
        if self.grid.checks:
            for block in self.blocks:
                block.check_it_could_end()
            self.grid.memory.end_cluster()
        return True

    def _run_ready(self) -> None:
        try:
            while self._ready or self._later:
                self._take_a_turn()
            return
        except UnwrittenRead as error:
            unwritten = error
        self._ready.append(list(self._lanes))
        while (self._ready or self._later) and not unwritten.write:
            try:
                self._take_a_turn()
            except Exception:  # it has ended one more thread, and may be the first mistake's doing
                self._ready.append(list(self._lanes))
        unwritten.fail()

    def _take_a_turn(self) -> None:
        """Pick at random between the warps that can run and the asynchronous work that can end."""
        rng, ready, later = self.grid.random, self._ready, self._later
        self.grid.tick()
        if later and (not ready or rng.random() < self._haste):
            later.pop(rng.randrange(len(later)))()
        else:
            self._lanes = iter(ready.pop(rng.randrange(len(ready))))
            for thread in self._lanes:
                thread.coroutine.switch()

    @property
    def is_stuck(self) -> bool:
        """Every loop has come round unchanged, and none is letting another thread get on."""
        repeats = all(self._repeated[thread] == self.changes for thread in self._looping)
        return repeats and not any(thread.waiting_on for thread in self._woken)

    def fail_stuck(self, crowded: bool) -> NoReturn:
        """`crowded` says that some blocks could not start."""
        block = self._looping[0].block
        block.fail(
            Deadlock, *explain_loops([x for x in self._looping if x.block is block], crowded)
        )

    def unwind(self) -> None:
        for thread in self.threads:
            if thread.coroutine:  # started and not finished
                thread.coroutine.throw()

    def wake(self, threads: list[Thread]) -> None:
        if self._repeated:
            self._woken.update(threads)
        for _, lanes in groupby(threads, lambda thread: thread.index // WARP):
            warp = list(lanes)
            for thread in warp:
                thread.waiting_on = None
            self._ready.append(warp)

    def later(self, finish: Callable[[], None]) -> None:
        self._later.append(finish)

    def give_way(self, thread: Thread, operations: int, repeated: bool) -> None:
        """A thread has done this much in a loop. Let all else run before it goes on.

        `repeated` says that memory and its own variables are as they were at an earlier time.
        """
        self._repeated[thread] = self.changes if repeated else -1
        if operations * (len(self._looping) + 1) > MOST_OPERATIONS:
            refuse(
                KernelError,
                f"a `while` loop is still going after about {MOST_OPERATIONS:,} operations, "
                "which is the simulator's limit",
                "check that the loop can end. If it does, write it with `for`, or simulate a "
                "smaller problem",
            )
        self._looping.append(thread)
        self.scheduler.switch()

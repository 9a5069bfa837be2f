"""Barriers: mbarriers in shared memory, the 16 behind `syncthreads`, and the cluster's."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from matmul_book.errors import BadAccess, Deadlock, Race
from matmul_book.layouts.hardware import WARP, WARPGROUP
from matmul_book.simulator.control_flow import detour_at
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.machine import advice
from matmul_book.simulator.machine.ordering import (
    NEVER,
    Access,
    ClockUpdate,
    Times,
    VectorClock,
    reaching,
    release,
)
from matmul_book.simulator.source import Site, here, name_threads

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block
    from matmul_book.simulator.machine.thread import Thread

MAX_COUNT = 2**20 - 1
_HEAR_FROM_WAITERS = (
    'start the next phase only after hearing from every waiter, through an "empty" barrier or, if '
    "all the block waits here, a cuda.syncthreads() after the wait; or give each phase a barrier "
    "of its own"
)


class Wait:
    """A thread got past a wait on an mbarrier. The next phase must not be able to end before that.

    Whoever hears from the thread knows that it has. So does whoever hears from any member of a
    warp or a warpgroup that has since issued an instruction together with it.
    """

    __slots__ = ("site", "thread", "time", "together")

    def __init__(self, thread: "Thread", site: Site) -> None:
        self.thread, self.site, self.time = thread, site, thread.clock.time
        self.together: dict[int, tuple[slice, Times]] = {}  # by size: a group's agents and times

    def is_before(self, known: Times, verdicts: dict[int, bool]) -> bool:
        """`verdicts` remembers the groups that have been looked at."""
        if known[self.thread.agent] >= self.time:
            return True
        for agents, times in self.together.values():
            if id(times) not in verdicts:
                verdicts[id(times)] = bool((known[agents] >= times).any())
        return any(verdicts[id(times)] for _, times in self.together.values())


class MBarrier:
    """As an agent, its time is the number of phases that have ended."""

    def __init__(self, block: "Block", name: str, arrivals: int, init: Access) -> None:
        self.block, self.name, self.arrivals, self.init = block, name, arrivals, init
        self.agent = block.new_agent()
        self.phase = 0
        self.shown = False  # to every thread of the cluster, by a fence and the cluster barrier
        self._ended: ClockUpdate | None = None  # what a waiter learns
        self._sleepers: list[Thread] = []
        self._start_phase()

    def _start_phase(self) -> None:
        self._arrived: list[tuple[Thread, Site]] = []
        self._expected = self._landed = 0
        self._expecter: tuple[str, Site] | None = None
        self._in_flight: dict[Access, int] = {}
        self._clock = self.block.blank_clock
        self._waited: set[int] = set()
        self._waits: dict[Thread, Wait] = {}  # for the phase before this one

    def expect(self, thread: "Thread", nbytes: int) -> None:
        self._expecter = f"{thread.name} expects {nbytes:,} bytes", here()
        if not 0 <= nbytes <= MAX_COUNT:
            self.block.fail(
                BadAccess,
                f"{self.name} cannot count {nbytes:,} bytes",
                [self._expecter],
                f"a phase expects from 0 to {MAX_COUNT:,} bytes",
            )
        self._expected += nbytes
        self.block.log("expect", self.name, thread.index)

    def arrive(self, thread: "Thread") -> None:
        if thread.block is not self.block:
            visit = Access("arrival", (thread.index,), here(), thread.agent, thread.clock.time)
            visit.origin = thread.block.name
            self.block.receive(visit, self.name)
        self.arrive_for(thread, thread.clock, here())

    def arrive_for(self, thread: "Thread", clock: VectorClock, site: Site) -> None:
        """The thread's own arrival; or, with what they know, the tensor cores' for its commit."""
        surplus = len(self._arrived) == self.arrivals
        if self.block.checks and (surplus or not clock.covers(self.agent, self.phase)):
            others = self._arrived if surplus else self._last_arrived
            self.block.fail(
                Race,
                f"an arrival on {self.name} could count towards the wrong phase: its "
                f"{_count(self.arrivals, 'arrival')} for phase {self.phase - (not surplus)} "
                "had come already, and this thread has not seen that phase end",
                [
                    (f"the arrival by {self._name(t for t, _ in others)}", others[-1][1]),
                    (f"the arrival by {self._name([thread])}", site),
                ],
                f"initialise {self.name} with the number of threads that arrive in one phase, "
                "and let none arrive again until a wait has told it that the phase is over",
            )
        self._arrived.append((thread, site))
        self._clock = release([clock], self._clock)
        where = "" if thread.block is self.block else f" of block {self.block.name}"
        thread.block.log(
            "arrive", self.name + where, thread.index if clock is thread.clock else None, site
        )
        self._maybe_end_phase()

    def _name(self, threads: Iterable["Thread"]) -> str:
        """Those of other blocks are named with their block."""
        by_block: dict[Block, list[int]] = {}
        for thread in threads:
            by_block.setdefault(thread.block, []).append(thread.index)
        return " and ".join(
            name_threads(indices) + ("" if block is self.block else f" of block {block.name}")
            for block, indices in by_block.items()
        )

    def start_copy(self, load: Access, nbytes: int, sender: "Thread") -> None:
        self._in_flight[load] = nbytes
        if sender.block is not self.block:  # its bytes cannot come before it has sent them
            self._clock = release([sender.clock], self._clock)

    def land(self, load: Access, nbytes: int) -> None:
        self._in_flight.pop(load, None)
        self._landed += nbytes
        self._maybe_end_phase()

    def _maybe_end_phase(self) -> None:
        if len(self._arrived) < self.arrivals or self._landed != self._expected:
            return
        if self._in_flight and self.block.checks:
            self.block.fail(
                Race,
                f"{self.name} expects {self._expected:,} bytes but its copies bring "
                f"{self._landed + sum(self._in_flight.values()):,}, so it says that the data is "
                "there while some is still on its way",
                [*filter(None, [self._expecter]), next(iter(self._in_flight)).actor()],
                "expect the bytes of every tile that signals this barrier",
            )
        self._require_no_one_late()
        self.phase += 1
        self._ended = ClockUpdate(reaching(self._clock, self.agent, self.phase))
        self._last_arrived = self._arrived
        self._start_phase()
        self.block.log("phase", self.name, None)
        sleepers, self._sleepers = self._sleepers, []
        self.block.wake(sleepers)

    def wait(self, thread: "Thread", parity: int) -> None:
        if parity not in (0, 1):
            refuse(
                BadAccess,
                f"a wait on {self.name} asks for parity {parity}",
                "a parity is 0 or 1: pass the phase's number % 2",
            )
        while self.phase % 2 == parity:
            self._sleepers.append(thread)
            thread.sleep(self)
        if self.block.checks:
            self._require_not_early(thread)
            wait = self._waits[thread] = Wait(thread, here())
            thread.last_waits.append(wait)
        if self._ended:
            self._ended.apply(thread.clock)
        if thread.role not in self._waited:
            self._waited.add(thread.role)
            self.block.log("wait", self.name, thread.index)

    def _require_not_early(self, thread: "Thread") -> None:
        """A parity tells only one phase from the next, so a wait must not come two early."""
        if not thread.clock.covers(self.agent, self.phase - 1):
            self.block.fail(
                Race,
                f"a wait for phase {self.phase - 1} of {self.name} could return at once, as its "
                f"thread has not seen phase {self.phase - 2} end and a parity cannot tell that "
                "phase from the one before it",
                [(f"the wait by {thread.name}", here())],
                "wait for every phase in turn, or first pass a barrier with a thread that has",
            )

    def _require_no_one_late(self) -> None:
        verdicts: dict[int, bool] = {}
        if late := [
            wait for wait in self._waits.values() if not wait.is_before(self._clock, verdicts)
        ]:
            arriver, site = self._arrived[-1]
            waiters = (wait.thread for wait in late if wait.site == late[0].site)
            self.block.fail(
                Race,
                f"{self.name} can end phase {self.phase} before every thread has got past its wait "
                f"for phase {self.phase - 1}, and one that comes late sees the wrong parity and "
                "may wait for ever",
                [
                    (f"the wait by {self._name(waiters)}", late[0].site),
                    (f"the arrival by {self._name([arriver])}", site),
                ],
                _HEAR_FROM_WAITERS,
            )

    def explain(self) -> tuple[str, str]:
        missing = self.arrivals - len(self._arrived)
        what = f"for {self.name} to end phase {self.phase}"
        if not all(thread.clock.covers(self.agent, self.phase - 1) for thread in self._sleepers):
            return f"{what}, and came too late for the last of that parity", _HEAR_FROM_WAITERS
        if missing and self._arrived:
            return (
                f"{what}, which has had {len(self._arrived)} of {self.arrivals} arrivals "
                f"({self._name(t for t, _ in self._arrived)} came)",
                f"initialise {self.name} with the number of threads that really arrive in a phase, "
                "or let the rest arrive too",
            )
        if missing:
            what += f", which has had 0 of {_count(self.arrivals, 'arrival')}"
            if not self._landed:
                return what, ""
            return (
                f"{what}, and {self._landed:,} bytes landed unexpected",
                f"the thread that starts the copies must first call arrive_and_expect on "
                f"{self.name}, with their bytes",
            )
        return (
            f"{what}, which expects {self._expected:,} bytes and has had {self._landed:,}",
            f"{self.name} must expect exactly the bytes of the copies that signal it",
        )


class HardwareBarrier:
    """One use of a hardware barrier, or of `syncwarp`."""

    def __init__(self, block: "Block", name: str, size: int) -> None:
        self.block, self.name, self.size = block, name, size
        self.present: list[Thread] = []
        self.votes: dict[str, list[bool]] = {}  # of those present, by the counting barrier's name
        self._counts_warps = False
        self._gone_on: dict[Thread, Site] = {}  # those present that do not wait
        self._left_behind = block.blank_clock  # what they knew
        self._sites: dict[int, tuple[Thread, Site]] = {}  # of each warp's first lane to come
        self._mixed: list[Site] = []  # those of the last use to which warps came from several

    def require_whole_warp(self, thread: "Thread") -> None:
        """Warps may come from different lines. The lanes of one warp may not."""
        site, self._counts_warps = here(), True
        first, first_site = self._sites.setdefault(thread.index // WARP, (thread, site))
        if site != first_site:
            self.block.fail(
                Deadlock,
                f"the lanes of a warp reach {self.name} from different places",
                [(first.name, first_site), (thread.name, site)],
                advice.to_come_as_one(first_site, site),
            )

    def join(self, thread: "Thread", waits: bool = True) -> None:
        if self.block.checks and thread in self._gone_on:
            self.block.fail(
                Race,
                f"a thread comes to {self.name} twice in one use, and takes another's place",
                [("its first arrival", self._gone_on[thread]), (thread.name, here())],
                "after arriving without waiting, hear from those that wait before arriving again",
            )
        self.present.append(thread)
        if not waits:
            self._gone_on[thread] = here()
            self._left_behind = release([thread.clock], self._left_behind)
        if len(self.present) < self.size:
            if waits:
                thread.sleep(self)
            return
        if len(sites := dict.fromkeys(site for _, site in self._sites.values())) > 1:
            self._mixed = list(sites)
        present, self.present, self._sites, self.votes = self.present, [], {}, {}
        if self._counts_warps:
            self._require_no_lane_missing(present)
        if waiting := [x for x in present if x not in self._gone_on]:
            self._end(waiting)
        self._gone_on, self._left_behind = {}, self.block.blank_clock
        self.block.wake([x for x in waiting if x is not thread])

    def _require_no_lane_missing(self, present: list["Thread"]) -> None:
        lanes = Counter(thread.index // WARP for thread in present)
        for warp, count in lanes.items():
            if count < min(WARP, len(self.block.threads) - WARP * warp):
                who = name_threads(t.index for t in present if t.index // WARP == warp)
                self.block.fail(
                    BadAccess,
                    f"only {count} lanes of warp {warp} come to {self.name}, which counts "
                    "whole warps",
                    [(who, here())],
                    "branch by warp and not by lane; within a warp, use cuda.syncwarp(mask)",
                )

    def _end(self, present: list["Thread"]) -> None:
        known = release([member.clock for member in present], self._left_behind)
        for member in present:
            member.clock.others = known
        self.block.log("sync", self.name, present[-1].index)

    def explain(self) -> tuple[str, str]:
        what = f"at {self.name}, which has {len(self.present)} of its {self.size} threads"
        sites = [*dict.fromkeys(x.site for x in self.present if x.waiting_on), *self._mixed]
        absent = [x.waiting_on for x in self.block.threads if x.waiting_on is not self]
        if {*map(type, absent)} == {MBarrier} and not any(map(detour_at, sites)):
            return what, ""  # they may well be on their way, so the fix is the mbarrier's
        came = len(self.present)
        if self.name.startswith("named"):
            return what, (
                f"{self.name} must be given the number of threads that come to it, in every role "
                "together, and all must come equally often"
            )
        if came % WARP or not self._counts_warps:
            instead = "" if came > WARP else "use cuda.syncwarp(mask) with just the lanes that come"
        else:
            smaller = "sync_warpgroup()" if came == WARPGROUP else f"named_barrier(15, {came})"
            instead = f"use a barrier for just those that come: {smaller}"
        return (
            what,
            f"all {self.size} threads must reach {self.name}: {advice.to_reach(sites, instead)}",
        )


class ClusterBarrier(HardwareBarrier):
    """The barrier for all the threads of a cluster."""

    def __init__(self, block: "Block", size: int) -> None:
        super().__init__(block, "the cluster barrier", size)
        self._releasing: list[Thread] = []

    def attend(self, thread: "Thread", relaxed: bool) -> None:
        if not relaxed:
            self._releasing.append(thread)
        self.join(thread)

    def _end(self, present: list["Thread"]) -> None:
        last, releasing, self._releasing = present[-1], self._releasing, []
        update = ClockUpdate(
            release([member.clock for member in releasing], self.block.blank_clock)
        )
        for member in present:
            update.apply(member.clock)
        if releasing:
            self.block.cluster.fences.synced = {self.block.cluster.number: update.times}
        for block in self.block.cluster.blocks:
            for barrier in block.barriers.values():
                barrier.shown = barrier.init.published != NEVER
            block.log("sync", self.name, last.index if block is last.block else None)

    def explain(self) -> tuple[str, str]:
        how = advice.to_reach(thread.site for thread in self.present)
        return super().explain()[0], f"every thread of the whole cluster must reach it: {how}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

"""A block's tensor memory: its allocations, and the order between products and loads.

It keeps to the PTX ISA's rules, fences and all. No card has confirmed them.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from matmul_book.errors import BadAccess, Race
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.tensor_memory import (
    ALLOCATIONS,
    COLUMNS,
    LANES,
    first_lane,
    lane_and_column,
)
from matmul_book.ptx.machine import Array
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.ordering import NEVER, Access, NextFence, VectorClock, common
from matmul_book.simulator.source import Site, here, name_of

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block
    from matmul_book.simulator.machine.groups import Group
    from matmul_book.simulator.machine.thread import Thread

Actor = tuple[str, Site]

FENCE_AFTER = "call tcgen05_fence_after() between the wait or barrier and this instruction"
_AWAIT_PRODUCT = (
    "the thread that issues the product must commit it to a barrier, and this one must wait on "
    "that barrier first, with the right parity"
)
_AWAIT_READERS = (
    "every warp that reads the accumulator must say that it has finished, through a barrier that "
    "the issuing thread waits on before it starts the next product there"
)
_FREE_LAST = (
    "free it last, outside the roles' branches: first every wait and every read, then a "
    "cuda.syncthreads(), then the release"
)


@dataclass(eq=False)
class Write:
    """A `tcgen05.mma`. Those of one thread keep their order if they have the same `form`."""

    access: Access
    form: tuple[int, int, int]  # the address, M and N
    replaced_unread: bool  # it, or the first of the sums that it adds to


@dataclass(eq=False)
class Read:
    """A warp's `tcgen05.ld`. Each thread finishes its share by a wait, and then a fence."""

    columns: range
    actor: Actor
    shares: list[tuple[int, NextFence, NextFence]]  # each thread's agent, wait and fence


@dataclass(eq=False)
class Allocation:
    name: str
    columns: range
    actor: Actor
    cells: Array
    writes: list[Write | None]  # the last, for each column
    reads: list[Read] = field(default_factory=list)  # since then
    freed_by: Actor | None = None

    def name_of(self, columns: range) -> str:
        return f"{self.name}[:, {columns.start}:{columns.stop}]"


class TensorMemory:
    def __init__(self, block: "Block") -> None:
        self.block = block
        self._allocations: list[Allocation] = []  # the freed ones too, to say what was there
        self._relinquished: Actor | None = None
        self._sleepers: list[Thread] = []

    @property
    def _live(self) -> list[Allocation]:
        return [x for x in self._allocations if not x.freed_by]

    def allocate(self, warp: "Group", count: int) -> int:
        actor = f"the allocation by {warp.name}", here()
        if count not in ALLOCATIONS:
            fix = f"ask for a power of two from {ALLOCATIONS[0]} to {COLUMNS}"
            self.block.fail(BadAccess, f"tensor memory cannot give {count} columns", [actor], fix)
        if self._relinquished:
            self.block.fail(
                BadAccess,
                "tensor memory is allocated after the block has given up its right to",
                [self._relinquished, actor],
                "allocate once, from one warp: tmem_accumulator takes a count of accumulators",
            )
        if self._allocations and count > len((last := self._allocations[-1]).columns):
            problem = f"an allocation of {count} columns follows one of {len(last.columns)}"
            fix = "a block may never ask for more than it did before: ask for the most first"
            self.block.fail(BadAccess, problem, [last.actor, actor], fix)
        while (start := self._room_for(count)) is None:
            self._sleepers.append(running())
            running().sleep(self)
        garbage = np.full((LANES, count), np.nan, np.float32)
        columns = range(start, start + count)
        made = Allocation(name_of(actor[1]), columns, actor, garbage, [None] * count)
        self._allocations.append(made)
        self.block.log("alloc", made.name, warp.indices[0])
        return start

    def _room_for(self, count: int) -> int | None:
        """The highest place, so that a kernel that takes its address for 0 is found out."""
        taken = {column for x in self._live for column in x.columns}
        starts = range(COLUMNS - count, -1, -count)
        return next((x for x in starts if taken.isdisjoint(range(x, x + count))), None)

    def explain(self) -> tuple[str, str]:
        held = sum(len(x.columns) for x in self._live)
        return (
            f"for tensor memory, of whose {COLUMNS} columns the block holds {held} already",
            "let one warp allocate, and once; or free what the block holds first",
        )

    def relinquish(self, warp: "Group") -> None:
        self._relinquished = f"the promise by {warp.name}", here()

    def free(self, warp: "Group", address: int, count: int) -> None:
        actor = f"the release by {warp.name}", here()
        allocation, columns = self._find(address, 1, actor)
        if (address, count) != (allocation.columns.start, len(allocation.columns)):
            self.block.fail(
                BadAccess,
                f"{allocation.name} has {len(allocation.columns)} columns, and {count} are freed "
                f"from its column {columns.start}",
                [allocation.actor, actor],
                "free a whole allocation: give the address and the count that it was made with",
            )
        if self.block.checks:
            clock = common([thread.clock for thread in warp.threads])
            for write in dict.fromkeys(filter(None, allocation.writes)):
                if not clock.covers(write.access.agent, write.access.time):
                    problem = f"{allocation.name} is freed while a product may still be writing it"
                    self.block.fail(Race, problem, [write.access.actor(), actor], _FREE_LAST)
            for read in allocation.reads:
                self._follow(read, f"{allocation.name} is freed", actor, warp.threads, _FREE_LAST)
        allocation.freed_by = actor
        self.block.log("dealloc", allocation.name, warp.indices[0])
        sleepers, self._sleepers = self._sleepers, []
        self.block.wake(sleepers)

    def check_all_freed(self) -> None:
        for allocation in self._live:
            self.block.fail(
                BadAccess,
                f"the block ends, and has not freed {allocation.name}, its tensor memory",
                [allocation.actor],
                _FREE_LAST,
            )

    def _find(self, column: int, count: int, actor: Actor) -> tuple[Allocation, range]:
        """The allocation that has these columns, and their numbers within it."""
        found = next((x for x in self._allocations[::-1] if column in x.columns), None)
        if found and found.freed_by:
            problem = f"{found.name} is used after it has been freed"
            self.block.fail(BadAccess, problem, [found.freed_by, actor], _FREE_LAST)
        if not found or column + count > found.columns.stop:
            where = f"past the {len(found.columns)} columns of {found.name}" if found else ""
            self.block.fail(
                BadAccess,
                f"an access to tensor memory reaches {where or 'columns that are not allocated'}",
                [actor],
                "allocate enough columns, and count from the address that the allocation gives",
            )
        first = column - found.columns.start
        return found, range(first, first + count)

    def load(self, warp: "Group", address: int, lanes: Array, columns: Array) -> Array:
        actor = f"the tcgen05.ld by {warp.name}", here()
        (lane, column), own = lane_and_column(address), first_lane(warp.indices[0])
        height = int(lanes.max()) + 1
        if lane not in range(own, own + WARP, height):
            self.block.fail(
                BadAccess,
                f"warp {warp.indices[0] // WARP} reads lanes {lane} to {lane + height - 1} of "
                f"tensor memory, and its own are {own} to {own + WARP - 1}",
                [actor],
                "warp w reaches only the 32 lanes from 32 * (w % 4), so it takes four warps to "
                "read an accumulator. Start at the first of them, or for 16 lanes halfway",
            )
        allocation, span = self._find(column, int(columns.max()) + 1, actor)
        name = allocation.name_of(span)
        if self.block.checks:
            for write in dict.fromkeys(allocation.writes[span.start : span.stop]):
                self._require_written(write, name, actor, warp.threads)
            shares = [(x.agent, x.tcgen05.next_wait, x.tcgen05.next_fence) for x in warp.threads]
            allocation.reads.append(Read(span, actor, shares))
        self.block.log("tcgen05.ld", name, warp.indices[0])
        return allocation.cells[lane + lanes, span.start + columns]

    def _require_written(
        self, write: Write | None, name: str, actor: Actor, threads: list["Thread"]
    ) -> None:
        if write is None:
            fix = f"tensor memory starts as garbage, so a product comes first: {_AWAIT_PRODUCT}"
            problem = f"{name} is read before any product has been started there"
            self.block.fail(BadAccess, problem, [actor], fix)
        when, actors = (write.access.agent, write.access.time), [write.access.actor(), actor]
        if not all(thread.clock.covers(*when) for thread in threads):
            if write.replaced_unread:
                problem = f"a product overwrites {name} before its last sums have been read"
                self.block.fail(Race, problem, actors, _AWAIT_READERS)
            problem = f"{name} is read while a product may still be writing it"
            self.block.fail(Race, problem, actors, _AWAIT_PRODUCT)
        if not all(thread.tcgen05.fenced.covers(*when) for thread in threads):
            self.unfenced(f"the read of {name}", actors)

    def unfenced(self, what: str, actors: list[Actor]) -> NoReturn:
        problem = f"no fence keeps {what} behind the wait that makes it safe"
        self.block.fail(Race, problem, actors, FENCE_AFTER)

    def write(
        self, thread: "Thread", access: Access, form: tuple[int, int, int], accumulate: bool
    ) -> tuple[Array, str]:
        """The columns that a product will set, and their name."""
        actor, (lane, column) = access.actor(), lane_and_column(form[0])
        if lane:
            fix = "a product spans tensor memory from top to bottom: give it lane 0"
            self.block.fail(BadAccess, f"an accumulator starts at lane {lane}", [actor], fix)
        allocation, span = self._find(column, form[2], actor)
        name, place = allocation.name_of(span), slice(span.start, span.stop)
        if self.block.checks:
            earlier = dict.fromkeys(allocation.writes[place])
            reads = [x for x in allocation.reads if _overlap(x.columns, span)]
            for write in earlier:
                self._require_ordered(write, name, thread, access, form, accumulate)
            for read in reads:
                self._follow(read, f"a product overwrites {name}", actor, [thread], _AWAIT_READERS)
                if not _has_seen(thread.tcgen05.fenced, read, thread.agent):
                    self.unfenced(f"the product into {name}", [read.actor, actor])
                if read.columns.start in span and read.columns[-1] in span:
                    allocation.reads.remove(read)  # what follows this product follows it too
            lost = any(x and (x.replaced_unread if accumulate else not reads) for x in earlier)
            allocation.writes[place] = [Write(access, form, lost)] * len(span)
        return allocation.cells[:, place], name

    def _require_ordered(
        self,
        write: Write | None,
        name: str,
        thread: "Thread",
        access: Access,
        form: Any,
        accumulate: bool,
    ) -> None:
        if write is None and accumulate:
            self.block.fail(
                BadAccess,
                f"a product adds to {name}, but nothing has written it yet",
                [access.actor()],
                "tensor memory starts as garbage: give the first product accumulate=False",
            )
        if write is None or (write.access.agent, write.form) == (access.agent, form):
            return
        when = write.access.agent, write.access.time
        actors = [write.access.actor(), access.actor()]
        if not thread.clock.covers(*when):
            self.block.fail(
                Race,
                f"two products write {name}, in no fixed order",
                actors,
                "products keep their order only if one thread issues them, with one accumulator "
                "and one shape. Otherwise commit the first, and wait for it",
            )
        if not thread.tcgen05.fenced.covers(*when):
            self.unfenced(f"the product into {name}", actors)

    def _follow(
        self, read: Read, deed: str, actor: Actor, threads: list["Thread"], fix: str
    ) -> None:
        """Fail unless these threads know that a load is over."""
        clock, own = common([x.clock for x in threads]), {x.agent for x in threads}
        others = [share for share in read.shares if share[0] not in own]
        if any(wait.time == NEVER for _, wait, _ in read.shares):
            fix = f"the readers must call tcgen05_wait_ld() after their loads. And {fix}"
        elif all(clock.covers(agent, fence.time) for agent, _, fence in others):
            return
        elif all(clock.covers(agent, wait.time) for agent, wait, _ in others):
            fix = "each reader must call tcgen05_fence_before() between its wait and its barrier"
        self.block.fail(
            Race, f"{deed} while a load may still be reading it", [read.actor, actor], fix
        )


def _has_seen(clock: VectorClock, read: Read, own: int) -> bool:
    return all(agent == own or clock.covers(agent, x.time) for agent, _, x in read.shares)


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop

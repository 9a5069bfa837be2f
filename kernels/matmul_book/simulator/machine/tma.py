"""TMA: copies that move their bytes some time after a thread starts them."""

import copy
from collections import deque
from collections.abc import Callable
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.errors import BadAccess, Race
from matmul_book.layouts.strides import address_of
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.simulator.machine.barriers import MBarrier
from matmul_book.simulator.machine.ordering import LOAD, NEVER, STORE, Access
from matmul_book.simulator.machine.shared import Cells
from matmul_book.simulator.source import here

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread


class Copies:
    """One thread's copies."""

    def __init__(self, thread: "Thread") -> None:
        self.thread, self.block = thread, thread.block
        self._open: list[Access] = []
        self._groups: deque[list[Access]] = deque()
        self._moving: set[Access] = set()

    def start_load(
        self, cells: Cells, tensor_map: MapFields, along: int, across: int, barrier: MBarrier
    ) -> None:
        self._start("load", cells, tensor_map, along, across, barrier, cells.nbytes)
        self.block.log("load", cells.name, self.thread.index)

    def start_multicast(
        self, targets: list[tuple[Cells, MBarrier]], tensor_map: MapFields, along: int, across: int
    ) -> None:
        if not targets:
            actors = [(self.thread.name, here())]
            fix = "set a bit of its mask for each block that is to receive it"
            self.block.fail(BadAccess, "a multicast goes to no block", actors, fix)
        for i, (cells, barrier) in enumerate(targets):
            fetched = 0 if i else cells.nbytes
            self._start("multicast", cells, tensor_map, along, across, barrier, fetched)
        self.block.log("multicast", cells.name, self.thread.index)

    def _start(
        self,
        kind: str,
        cells: Cells,
        tensor_map: MapFields,
        along: int,
        across: int,
        barrier: MBarrier,
        fetched: int,
    ) -> None:
        """One delivery, to this block or a peer. `fetched` is what it adds to the bytes read."""
        thread, block = self.thread, barrier.block
        load = Access(LOAD, (thread.index,), here(), barrier.agent, barrier.phase + 1)
        load.swizzle, load.source = cells.swizzle, tensor_map
        if block is not self.block:
            load.origin = self.block.name
            block.receive(load, cells.name)
            self.block.sent[barrier] = load, block
        thread.require_previous_kernel_ended()
        self._check_corner(load, tensor_map, along, across)
        fenced = barrier.shown or thread.clock.covers(barrier.init.agent, barrier.init.published)
        if block.checks and not fenced:
            block.fail(
                Race,
                f"a TMA load signals {barrier.name}, but no fence follows its initialisation",
                [barrier.init.actor(), load.actor()],
                "call fence_mbarrier_init() after initialising, and before the syncthreads",
            )
        cells.note_write(load, thread.clock)
        if block.checks and load.origin and not thread.clock.covers(barrier.agent, barrier.phase):
            block.fail(
                Race,
                f"a multicast could count towards the wrong phase of {barrier.name}: its sender "
                f"has not seen phase {barrier.phase - 1} end",
                [load.actor()],
                "each block must expect the bytes of every share, its peers' too, and a sender "
                "must wait until every block has released the stage",
            )
        barrier.start_copy(load, cells.nbytes, thread)

        read = Access(LOAD, load.threads, load.site, load.agent, load.time)
        note = self._global_access(read, moves=fetched > 0)

        def land() -> None:
            note(tensor_map, along, across)
            block.cluster.changes += 1
            cells.set(tensor_map.read_box(along, across))
            block.count(global_read=fetched, shared_written=cells.nbytes)
            if kind == "load":
                block.log("load done", cells.name, thread.index, load.site)
            else:
                block.log("multicast done", f"{cells.name} from block {self.block.name}", None, ())
            barrier.land(load, cells.nbytes)

        block.unfinished[barrier] = load, cells.name
        block.later(land)

    def start_store(self, cells: Cells, tensor_map: MapFields, along: int, across: int) -> None:
        thread, block = self.thread, self.block
        store = Access(STORE, (thread.index,), here(), thread.agent, NEVER)  # until the wait
        thread.require_previous_kernel_ended()
        self._check_corner(store, tensor_map, along, across)
        if block.checks and (spill := tensor_map.spill(along, across)):
            block.fail(
                BadAccess,
                f"a TMA store from {cells.name} writes {spill} elements past the end of each "
                f"line of its matrix, whose lines have {tensor_map.lines.shape[1]}",
                [store.actor()],
                "TMA clips a store in units of 16 bytes: store to a matrix whose lines are a "
                "multiple of 16 bytes long, or to one from mb.padded(matrix)",
            )
        cells.note_read(store, thread.clock)

        note = self._global_access(Access(STORE, store.threads, store.site, thread.agent, NEVER))

        def deliver() -> None:
            note(tensor_map, along, across)
            tensor_map.write_box(along, across, cells.get())
            block.count(shared_read=cells.nbytes, global_written=cells.nbytes)
            block.log("store done", cells.name, thread.index, store.site)
            self._moving.remove(store)
            if thread.waiting_on is self:
                block.wake([thread])

        self._open.append(store)
        self._moving.add(store)
        block.unfinished[self] = store, cells.name
        block.log("store", cells.name, thread.index)
        block.later(deliver)

    def _global_access(
        self, access: Access, moves: bool = True
    ) -> Callable[[MapFields, int, int], None]:
        """A function to call as the copy is made. It judges by what its thread knows now.

        Of the copies that make up a multicast, only one `moves` bytes from global memory.
        """
        block, clock = self.block, copy.copy(self.thread.clock)
        self.thread.clock.time += 1  # what the thread does from here on may come before the copy

        def note(tensor_map: MapFields, along: int, across: int) -> None:
            lines, (length, count) = tensor_map.lines, tensor_map.box
            first, top = max(along, 0), max(across, 0)
            rows = np.arange(top, min(across + count, lines.shape[0]))
            nbytes = (min(along + length, lines.shape[1]) - first) * lines.dtype.itemsize
            if not rows.size or nbytes <= 0:
                return
            starts = address_of(lines) + rows * lines.strides[0] + first * lines.dtype.itemsize
            if block.checks:
                block.grid.memory.touch(block, access, clock, starts, int(nbytes))
            if block.trace and moves:
                spans = [(start, int(nbytes)) for start in starts.tolist()]
                block.trace.note_copy(access.kind == LOAD, spans)

        return note

    def _check_corner(self, access: Access, tensor_map: MapFields, along: Any, across: Any) -> None:
        unit = CHUNK // tensor_map.lines.dtype.itemsize
        if not (isinstance(along, Integral) and isinstance(across, Integral)):
            fix = "its coordinates must be integers: divide with //"
        elif along % unit:
            fix = f"it must start on a multiple of {CHUNK} bytes, which is {unit} elements"
        elif access.kind == STORE and min(int(along), int(across)) < 0:
            fix = "a store may hang over the far edges, but cannot start before the matrix"
        else:
            return
        problem = f"a {access.kind} starts at element {along} of line {across}"
        self.block.fail(BadAccess, problem, [access.actor()], fix)

    def commit(self) -> None:
        self._groups.append(self._open)
        self._open = []

    def wait(self, pending: int) -> None:
        while len(self._groups) > pending:
            for store in self._groups.popleft():
                while store in self._moving:
                    self.thread.sleep(self)
                store.time = self.thread.clock.time

    def explain(self) -> tuple[str, str]:
        return "for its TMA stores", ""

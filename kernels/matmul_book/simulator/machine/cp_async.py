"""`cp.async`: one thread's small copies, which land at any time before it has waited for them."""

from collections import deque
from typing import TYPE_CHECKING

from matmul_book.ptx.machine import Array
from matmul_book.simulator.machine.ordering import COPY, NEVER, Access, VectorClock
from matmul_book.simulator.machine.shared import Buffer
from matmul_book.simulator.source import Site, here

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread


class _Batch:
    """The copies of one group that one line of source started. They land together."""

    def __init__(self, thread: "Thread", clock: VectorClock, site: Site, name: str) -> None:
        self.thread, self.name = thread, name
        self.access = Access(COPY, (thread.index,), site, clock.agent, NEVER)  # until the wait
        self.chunks: list[tuple[Buffer, int, Array]] = []

    def land(self) -> None:
        if self.chunks:
            self.log("load done")
        while self.chunks:
            buffer, offset, data = self.chunks.pop()
            buffer.bytes[offset : offset + len(data)] = data

    def log(self, kind: str) -> None:
        """One thread speaks for the block, or a trace would be nothing but copies."""
        if self.thread.index == 0:
            self.thread.block.log(kind, self.name, 0, self.access.site)


class AsyncCopies:
    def __init__(self, thread: "Thread") -> None:
        self.thread, self.block = thread, thread.block
        self._open: dict[Site, _Batch] = {}
        self._groups: deque[list[_Batch]] = deque()

    def start(self, address: int, data: Array) -> None:
        thread, block, site, size = self.thread, self.block, here(), len(data)
        buffer = block.shared.find(thread.name, address, address + size, size)
        offset, batch = address - buffer.start, self._open.get(site)
        if batch is None:
            batch = self._open[site] = _Batch(thread, thread.clock, site, buffer.name_at(address))
            batch.log("load")
            block.unfinished[self] = batch.access, batch.name
        if buffer.history:
            for index in buffer.history.entries(offset, size):
                buffer.history.write_one(index, batch.access, thread.clock)
        if block.trace:
            block.count(shared_written=size)
            block.trace.note_shared(site, block.number, thread.index, (address, size))
        if not batch.chunks:
            block.later(batch.land)
        batch.chunks.append((buffer, offset, data))

    def commit(self) -> None:
        self._groups.append(list(self._open.values()))
        self._open = {}

    def wait(self, pending: int) -> None:
        while len(self._groups) > pending:
            for batch in self._groups.popleft():
                batch.land()
                batch.access.time = self.thread.clock.time
                self.thread.note_unpublished(batch.access)

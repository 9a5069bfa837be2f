"""One thread's tcgen05 instructions: products and commits that happen some time later."""

import copy
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from matmul_book.errors import BadAccess
from matmul_book.layouts.descriptors import Descriptor, InstructionDescriptor, operand_addresses
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tensor_memory import TCGEN05_K
from matmul_book.ptx.machine import Array
from matmul_book.simulator.machine.barriers import MBarrier
from matmul_book.simulator.machine.ordering import TMEM_MMA, Access, NextFence, VectorClock, release
from matmul_book.simulator.machine.shared import Cells
from matmul_book.simulator.source import here

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

_FROM_THE_LAYOUT = "make the descriptors from the tiles' own layouts, as tmem_mma does"


class Tcgen05:
    """The tensor cores work for each thread as an agent, whose time is its count of products."""

    def __init__(self, thread: "Thread") -> None:
        self.thread, self.block = thread, thread.block
        self.fenced = VectorClock(thread.agent, self.block.blank_clock)  # at its last fence_after
        self.next_wait, self.next_fence = NextFence(), NextFence()  # which end its newest loads
        self._waited: list[NextFence] = []  # of loads that have had their wait, but no fence
        self._agent: int | None = None
        self._started = 0
        self._queue: deque[Callable[[], None]] = deque()

    @property
    def agent(self) -> int:
        if self._agent is None:  # agents are few, and most threads only read
            self._agent = self.block.new_agent()
        return self._agent

    def fence_after(self) -> None:
        self.fenced = copy.copy(self.thread.clock)

    def wait_for_loads(self) -> None:
        self.next_wait.time = self._tick()
        self._waited.append(self.next_fence)
        self.next_wait, self.next_fence = NextFence(), NextFence()

    def fence_before(self) -> None:
        now = self._tick()
        while self._waited:
            self._waited.pop().time = now

    def _tick(self) -> int:
        self.thread.clock.time += 1  # later than any barrier that this thread has already passed
        return self.thread.clock.time

    def decode(self, descriptor: int) -> InstructionDescriptor:
        try:
            return InstructionDescriptor.decode(descriptor)
        except ValueError as error:
            self._refuse(str(error))

    def operand(self, which: str, bits: int, size: int, dtype: DType, k_major: bool) -> Cells:
        shared, who = self.block.shared, self.thread.name
        try:
            fields = Descriptor.decode_tcgen05(bits)
        except ValueError as error:
            self._refuse(f"{which}'s {error}")
        if fields.swizzle:  # a descriptor may point into the first line, to step along K
            start = fields.address - fields.address % fields.swizzle
            shared.require_aligned(who, start, fields.swizzle)
        buffer = shared.find(who, fields.address, fields.address + CHUNK, CHUNK)
        addresses = operand_addresses(bits, size, TCGEN05_K, dtype.itemsize, k_major)
        name = buffer.name_at(fields.address)
        if history := buffer.history:
            write = history.writer[history.entries(fields.address - buffer.start, CHUNK)[0]]
            along, lines = (TCGEN05_K, size) if k_major else (size, TCGEN05_K)
            if write and (clash := _disagreement(write, fields, dtype, along, lines, k_major)):
                self._refuse(f"{which}'s descriptor disagrees with {name}: {clash}", write)
            if buffer.name_at(int(addresses.max())) != name:
                self._refuse(f"{which}'s descriptor reaches past the end of {name}")
        return shared.cells(who, addresses, dtype, fields.swizzle)

    def _refuse(self, problem: str, *earlier: Access) -> NoReturn:
        actors = [*(x.actor() for x in earlier), (f"the {TMEM_MMA} by {self.thread.name}", here())]
        self.block.fail(BadAccess, problem, actors, _FROM_THE_LAYOUT)

    def start(
        self,
        address: int,
        form: InstructionDescriptor,
        a: Cells,
        b: Cells,
        accumulate: bool,
        compute: Callable[[Array], None],
    ) -> None:
        thread, block, memory = self.thread, self.block, self.block.tensor_memory
        self._started += 1
        access = Access(TMEM_MMA, (thread.index,), here(), self.agent, self._started)
        columns, target = memory.write(thread, access, (address, form.m, form.n), accumulate)
        for cells in a, b:
            cells.note_read(access, thread.clock)
            for write in cells.writes():
                if write.agent != thread.agent and not self.fenced.covers(write.agent, write.time):
                    memory.unfenced(f"the read of {cells.name}", [write.actor(), access.actor()])
        names = f"{a.name} @ {b.name} into {target}"

        def multiply() -> None:
            compute(columns)
            block.count(shared_read=a.nbytes + b.nbytes)
            block.log(f"{TMEM_MMA} done", names, thread.index, access.site)

        block.log(TMEM_MMA, names, thread.index)
        self._later(multiply)

    def commit(self, barrier: MBarrier) -> None:
        """It is the tensor cores that arrive, so the thread itself learns nothing."""
        clock, site = VectorClock(self.agent, release([self.thread.clock])), here()
        clock.time = self._started
        self.block.log("commit", barrier.name, self.thread.index)
        self._later(lambda: barrier.arrive_for(self.thread, clock, site))

    def _later(self, work: Callable[[], None]) -> None:
        self._queue.append(work)
        self.block.later(lambda: self._queue.popleft()())


def _disagreement(
    write: Access, fields: Descriptor, dtype: DType, along: int, lines: int, k_major: bool
) -> str | None:
    """How an operand of `lines` lines, each `along` elements long, misreads what TMA wrote."""
    if (source := write.source) is None:
        return None
    if source.lines.dtype != dtype and source.lines.dtype.kind not in "iu":
        return f"it is read as {dtype}, but holds {source.lines.dtype}"
    if source.swizzle != fields.swizzle:
        return f"its swizzle is {fields.swizzle} bytes, but the tile's is {source.swizzle}"
    line_bytes = source.box[0] * source.lines.dtype.itemsize
    next_panel, next_eight = fields.strides(k_major)
    if lines > 8 and next_eight != 8 * line_bytes:
        return f"it steps {next_eight:,} bytes for 8 lines, which take {8 * line_bytes:,}"
    box_bytes = line_bytes * source.box[1]
    if along * dtype.itemsize > line_bytes and (next_panel % box_bytes or not next_panel):
        return f"it steps {next_panel:,} bytes to the next panel, but a panel takes {box_bytes:,}"
    return None

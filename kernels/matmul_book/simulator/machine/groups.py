"""Warps and warpgroups: threads that issue one instruction together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.errors import BadAccess, Deadlock
from matmul_book.layouts.descriptors import Descriptor
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import WARP, WARPGROUP, registers_at_launch
from matmul_book.layouts.swizzle import BANK_BYTES, BANKS, CHUNK, turns
from matmul_book.ptx.instruction import Instruction
from matmul_book.ptx.machine import Array
from matmul_book.simulator.machine import advice
from matmul_book.simulator.machine.barriers import HardwareBarrier
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.ordering import READ, Access, VectorClock, common, release
from matmul_book.simulator.machine.shared import Cells
from matmul_book.simulator.machine.tensor_memory import TensorMemory
from matmul_book.simulator.machine.wgmma import TensorCores
from matmul_book.simulator.requests import Cost
from matmul_book.simulator.source import Site, here, name_threads

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block
    from matmul_book.simulator.machine.thread import Thread

_ONE_PLACE = ("mma_sync", "wmma_mma")  # lanes that come from two lines of source never meet


class Group:
    def __init__(self, block: "Block", first: int, size: int) -> None:
        self.block, self.size = block, size
        self.threads = block.threads[first : first + size]
        self.indices = range(first, first + len(self.threads))
        self.name = name_threads(self.indices)
        self.noun = "warp" if size == WARP else "warpgroup"
        self.registers = registers_at_launch(len(block.threads))
        self._instruction: Instruction | None = None
        self._arguments: dict[int, tuple[Any, ...]] = {}
        self._results: Any = None
        self._place: Site = ()

    @cached_property
    def tensor_cores(self) -> TensorCores:
        return TensorCores(self)

    @property
    def tensor_memory(self) -> TensorMemory:
        return self.block.tensor_memory

    @cached_property
    def _clocks(self) -> list[VectorClock]:
        return [thread.clock for thread in self.threads]

    def issue(self, thread: "Thread", instruction: Instruction, args: tuple[Any, ...]) -> Any:
        """Wait for the whole group. The last thread to come runs the model for them all."""
        place = here() if self.block.checks and instruction.name in _ONE_PLACE else ()
        if self._arguments and (instruction is not self._instruction or place != self._place):
            self._diverged(thread, instruction)
        self._instruction, self._place = instruction, place
        self._arguments[thread.index] = args
        if len(self._arguments) < self.size:
            thread.sleep(self)
        else:
            everyone = [self._arguments[index] for index in self.indices]
            self._arguments = {}
            self._results = self.run(instruction, everyone)
            self.block.wake([other for other in self.threads if other is not thread])
        # The next instruction cannot replace the results until every thread has come to it.
        return None if self._results is None else self._results[thread.index - self.indices[0]]

    def run(self, instruction: Instruction, everyone: Sequence[tuple[Any, ...]]) -> Any:
        """The instruction's result for each thread, from each one's arguments."""
        instruction.check_counts(everyone[0])
        self._note_waits_passed()
        return instruction.model(self, *self._gather(instruction, everyone))

    def _note_waits_passed(self) -> None:
        """Every member is here, so each is past its waits, whichever of them is heard from next."""
        waits = [x for t in self.threads for x in t.last_waits if self.size not in x.together]
        if waits:
            first = self.threads[0].agent
            times = np.array([clock.time for clock in self._clocks], np.int32)
            together = slice(first, first + len(times)), times
            for wait in waits:
                wait.together[self.size] = together
            for thread in self.threads if self.size == WARPGROUP else ():
                thread.last_waits.clear()

    def _gather(self, instruction: Instruction, everyone: Sequence[tuple[Any, ...]]) -> list[Any]:
        gathered: list[Any] = []
        columns = zip(*everyone, strict=True)
        for (name, operand), values in zip(instruction.operands.items(), columns, strict=True):
            if operand and operand.per_thread:
                gathered.append(list(values))
            elif values.count(values[0]) == len(values):
                gathered.append(values[0])
            else:
                self.block.fail(
                    BadAccess,
                    f"the threads of a {self.noun} give {instruction.name} different values of "
                    f"`{name}`",
                    [(self.name, here())],
                    f"a {self.noun} issues it as one, so all must pass the same",
                )
        return gathered

    def _diverged(self, thread: "Thread", instruction: Instruction) -> None:
        assert self._instruction
        other = self.block.threads[next(iter(self._arguments))]
        between = f"{self._instruction.name} and {instruction.name}"
        fix = f"all {self.size} threads of a {self.noun} must issue these in the same order"
        if instruction.name == self._instruction.name:
            between = f"two calls of {instruction.name}"
            fix = (
                f"all {self.size} threads of a {self.noun} must reach the very same instruction: "
                "let the branch choose the operands, and make one call after it"
            )
        self.block.fail(
            Deadlock,
            f"a {self.noun} is divided between {between}",
            [
                (name_threads(self._arguments), other.site),
                (thread.name, here()),
            ],
            fix,
        )

    def explain(self) -> tuple[str, str]:
        assert self._instruction
        name = self._instruction.name
        elsewhere = [t.waiting_on for t in self.threads if t.waiting_on not in (None, self)]
        if not self._arguments and elsewhere[0]:  # all came, and the one that runs it is stuck
            return elsewhere[0].explain()
        came = f"{len(self._arguments)} of its {self.noun}'s {self.size} threads"
        if len(self.threads) < self.size:
            fix = f"launch whole {self.noun}s: make the block a multiple of {self.size} threads"
        else:
            how = advice.to_reach(self.block.threads[i].site for i in self._arguments)
            fix = f"all {self.size} threads of the {self.noun} must reach {name}: {how}"
        stuck_elsewhere = any(not isinstance(x, HardwareBarrier) for x in elsewhere)
        return f"at {name}, which has {came}", "" if stuck_elsewhere else fix

    def operand(self, descriptor: int, addresses: Array, dtype: DType) -> Cells:
        fields = Descriptor.decode(descriptor)
        if fields.swizzle:  # a descriptor may point into the first line, to step along K
            start = fields.address - fields.address % fields.swizzle
            self.block.shared.require_aligned(self.name, start, fields.swizzle)
        return self.block.shared.cells(self.name, addresses, dtype, fields.swizzle)

    def read_rows(self, addresses: list[int], nbytes: int) -> Array:
        site, starts = here(), np.array(addresses)
        if (starts % nbytes).any():
            self._misaligned(addresses, nbytes)
        lanes = BANKS * BANK_BYTES // nbytes  # that shared memory serves in one turn, at best
        for first in range(0, len(addresses), lanes):
            self._count_turns(addresses[first : first + lanes], site)
        data = self._read_as_one(starts, nbytes, site)
        if data is None:  # lane by lane, which also says just who is at fault
            pairs = zip(self.threads, addresses, strict=False)
            return np.array([thread.read_bytes(at, nbytes, site) for thread, at in pairs])
        self.block.count(shared_read=data.nbytes)
        return data

    def _read_as_one(self, starts: Array, nbytes: int, site: Site) -> Array | None:
        """The rows, if they lie in one buffer and every lane is free to read them all."""
        lowest = int(starts.min())
        buffer = self.block.shared.find(self.name, lowest, lowest + nbytes, nbytes)
        if starts.max() + nbytes > buffer.end:
            return None
        offsets = starts[:, None] + np.arange(-buffer.start, nbytes - buffer.start)
        if buffer.history:
            first = self.threads[0].clock
            read = Access(READ, self.indices, site, first.agent, first.time)
            indices = buffer.history.entries_of_rows(offsets[:, 0], nbytes)
            if not buffer.history.read_if_safe(indices, read, common(self._clocks)):
                return None
        return buffer.bytes[offsets]

    def _misaligned(self, addresses: list[int], nbytes: int) -> None:
        lanes = [i for i, address in enumerate(addresses) if address % nbytes]
        address = addresses[lanes[0]]
        name = self.block.shared.find(self.name, address, address + 1, 1).name_at(address)
        what, fix = "a load from", f"this instruction's address must be a multiple of {nbytes}"
        if self._instruction and self._instruction.name.startswith("ldmatrix"):
            what = "ldmatrix's row of"
            fix = (
                f"each row is one whole {CHUNK}-byte chunk: start it on a multiple of 8 elements, "
                "and pad a tile's lines by 8 elements or not at all"
            )
        self.block.fail(
            BadAccess,
            f"{what} {name} is {address % nbytes} bytes past a multiple of {nbytes}",
            [(name_threads(self.indices[i] for i in lanes), here())],
            fix,
        )

    def sync(self) -> None:
        known = release(self._clocks)
        for clock in self._clocks:
            clock.others = known

    def write_rows(self, addresses: list[int], rows: Array) -> None:
        site = here()
        for first in range(0, len(addresses), 8):
            self._count_turns(addresses[first : first + 8], site)
        if self._write_as_one(np.array(addresses), rows, site):
            self.block.count(shared_written=rows.nbytes)
            return
        for thread, address, row in zip(self.threads, addresses, rows, strict=True):
            thread.write_shared(address, row, site)  # lane by lane, which says just who is at fault

    def _write_as_one(self, starts: Array, rows: Array, site: Site) -> bool:
        """True if the rows lie apart in one buffer, and every lane is free to write them all."""
        lowest = int(starts.min())
        buffer = self.block.shared.find(self.name, lowest, lowest + CHUNK, CHUNK)
        if (
            starts.max() >= buffer.end
            or (starts % CHUNK).any()
            or len({*starts.tolist()}) < len(starts)
        ):
            return False
        if history := buffer.history:
            writes = [thread.new_write(site) for thread in self.threads]
            entries = history.entries_of_rows(starts - buffer.start, CHUNK)
            if not history.write_if_safe(entries, writes, common(self._clocks)):
                return False
        buffer.bytes[(starts - buffer.start)[:, None] + np.arange(CHUNK)] = rows.view(np.uint8)
        self.block.cluster.changes += 1
        return True

    def _count_turns(self, rows: list[int], site: Site) -> None:
        if self.block.trace:
            # A row's other words queue just as its first does.
            self.block.trace.count_turns(site, Cost(1, turns(rows), 1))

    def resize_registers(self, count: int, grow: bool) -> None:
        if (count < self.registers) if grow else (count > self.registers):
            self.block.fail(
                BadAccess,
                f"a warpgroup with {self.registers} registers a thread cannot "
                f"{'grow' if grow else 'shrink'} to {count}",
                [(self.name, here())],
                f"in a block of {len(self.block.threads)} threads, each starts with "
                f"{registers_at_launch(len(self.block.threads))}: shrink to fewer, grow to more",
            )
        self.block.register_pool.take((count - self.registers) * self.size)
        self.registers = count


class RegisterPool:
    """Through it, `setmaxnreg` moves registers between a block's warpgroups."""

    def __init__(self, block: "Block") -> None:
        self.block = block
        self.free = 0

    def take(self, count: int) -> None:
        """Take `count` registers once they are free. A negative count gives some back."""
        while count > self.free:
            running().sleep(_Request(self, count))
        self.free -= count
        if count < 0:
            self.block.wake([t for t in self.block.threads if isinstance(t.waiting_on, _Request)])


@dataclass(eq=False)
class _Request:
    pool: RegisterPool
    count: int

    def explain(self) -> tuple[str, str]:
        threads = len(self.pool.block.threads)
        budget = registers_at_launch(threads) * threads // WARPGROUP
        return (
            f"for {self.count // WARPGROUP} more registers a thread, when the pool has "
            f"{self.pool.free // WARPGROUP}",
            f"the register counts of the block's {threads // WARPGROUP} warpgroups must add up to "
            f"at most {budget}, and one must shrink before another can grow",
        )

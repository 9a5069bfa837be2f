"""Warps and warpgroups: threads that issue one instruction together."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.errors import BadAccess, Deadlock
from matmul_book.layouts.descriptors import Descriptor
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import WARP, registers_at_launch
from matmul_book.layouts.swizzle import CHUNK, turns
from matmul_book.ptx.instruction import Instruction
from matmul_book.ptx.machine import Array
from matmul_book.simulator.shared import Cells
from matmul_book.simulator.source import Site, here, name_threads, site_of
from matmul_book.simulator.tensor_cores import TensorCores

if TYPE_CHECKING:
    from matmul_book.simulator.block import Block
    from matmul_book.simulator.thread import Thread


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

    @cached_property
    def tensor_cores(self) -> TensorCores:
        return TensorCores(self)

    def issue(self, thread: "Thread", instruction: Instruction, args: tuple[Any, ...]) -> Any:
        """Wait for the whole group. The last thread to come runs the model for them all."""
        if self._arguments and instruction is not self._instruction:
            self._diverged(thread, instruction)
        self._instruction = instruction
        self._arguments[thread.index] = args
        if len(self._arguments) < self.size:
            thread.sleep(self)
        else:
            everyone = [self._arguments[index] for index in self.indices]
            self._arguments = {}
            instruction.check_counts(args)
            self._results = instruction.model(self, *self._gather(instruction, everyone))
            self.block.wake([other for other in self.threads if other is not thread])
        # The next instruction cannot replace the results until every thread has come to it.
        return None if self._results is None else self._results[thread.index - self.indices[0]]

    def _gather(self, instruction: Instruction, everyone: list[tuple[Any, ...]]) -> list[Any]:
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
        self.block.fail(
            Deadlock,
            f"a {self.noun} is divided between {self._instruction.name} and {instruction.name}",
            [
                (name_threads(self._arguments), site_of(other.coroutine.gr_frame)),
                (thread.name, here()),
            ],
            f"all {self.size} threads of a {self.noun} must issue these in the same order",
        )

    def explain(self) -> tuple[str, str]:
        assert self._instruction
        name = self._instruction.name
        elsewhere = [t.waiting_on for t in self.threads if t.waiting_on not in (None, self)]
        if not self._arguments and elsewhere[0]:  # all came, and the one that runs it is stuck
            return elsewhere[0].explain()
        fix = f"all {self.size} threads of the {self.noun} must reach {name}: take it out of the "
        return (
            f"at {name}, which has {len(self._arguments)} of its {self.noun}'s {self.size} threads",
            "" if elsewhere else f"{fix}branch, and launch whole {self.noun}s",
        )

    def operand(self, descriptor: int, addresses: Array, dtype: DType) -> Cells:
        fields = Descriptor.decode(descriptor)
        if fields.swizzle:  # a descriptor may point into the first line, to step along K
            start = fields.address - fields.address % fields.swizzle
            self.block.shared.require_aligned(self.name, start, fields.swizzle)
        return self.block.shared.cells(self.name, addresses, dtype, fields.swizzle)

    def read_matrix(self, lanes: range, addresses: list[int]) -> Array:
        site = self._count_turns(addresses)
        pairs = zip(lanes, addresses, strict=True)
        return np.array([self.threads[i].read_bytes(at, CHUNK, site) for i, at in pairs]).view("u2")

    def write_matrix(self, lanes: range, addresses: list[int], rows: Array) -> None:
        site = self._count_turns(addresses)
        for lane, address, row in zip(lanes, addresses, rows, strict=True):
            self.threads[lane].write_bytes(address, row, site)

    def _count_turns(self, rows: list[int]) -> Site:
        site = here()
        if self.block.trace:
            words = np.add.outer(rows, np.arange(0, CHUNK, 4)).ravel().tolist()
            self.block.trace.count_turns(site, turns(words), 1)
        return site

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

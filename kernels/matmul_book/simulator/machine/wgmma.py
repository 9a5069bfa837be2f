"""wgmma: products that read their tiles, and fill their registers, some time after they start."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.errors import Race
from matmul_book.layouts.dtypes import FLOAT32, DType
from matmul_book.layouts.hardware import WARPGROUP
from matmul_book.ptx.machine import Array
from matmul_book.simulator.language.arrays import running
from matmul_book.simulator.machine.hazards import MMA
from matmul_book.simulator.machine.ordering import Access, Lesson, common, reaching
from matmul_book.simulator.machine.shared import Cells
from matmul_book.simulator.source import Site, here

if TYPE_CHECKING:
    from matmul_book.simulator.machine.groups import Group


@dataclass(eq=False)
class _Product:
    access: Access
    cores: "TensorCores"
    values: Array  # a row for each thread; what they were, until the wgmma has run

    @property
    def waited_for(self) -> bool:
        return self.access.time <= self.cores.waited


class Promise:
    """A warpgroup's registers, while a wgmma owns them. Each thread sees its own.

    `others` may be put after them, and taken off again. That only names registers, and reads none.
    """

    __slots__ = ("others", "product")

    def __init__(self, product: _Product, others: tuple[Any, ...] = ()) -> None:
        self.product, self.others = product, others

    def __len__(self) -> int:
        return int(self.product.values.shape[1]) + len(self.others)

    def __add__(self, others: tuple[Any, ...]) -> "Promise":
        return Promise(self.product, self.others + others)

    def __getitem__(self, register: Any) -> Any:
        thread, owned = running(), len(self) - len(self.others)
        if isinstance(register, slice) and register == slice(owned):
            return Promise(self.product)
        if isinstance(register, slice) and register == slice(owned, None):
            return self.others
        if thread.block.checks and not self.product.waited_for:
            thread.block.fail(
                Race,
                "the accumulator is read while a wgmma may still be writing it",
                [self.product.access.actor(), (f"the read by {thread.name}", here())],
                "commit the wgmma, and wait with none pending: r_acc = warpgroup_wait(r_acc)",
            )
        return self.product.values[
            slice(None) if thread.acting_for else thread.index % WARPGROUP, register
        ]

    def settled(self, row: int) -> Any:
        return (*self.product.values[row], *self.others) if self.product.waited_for else self


@dataclass(eq=False)
class _Operand:
    """A warpgroup's registers for A, and when it wrote them. Each thread sees its own."""

    words: Array  # a row for each thread
    fences: int  # how many came before
    site: Site

    def __len__(self) -> int:
        return int(self.words.shape[1])

    def __getitem__(self, register: int) -> Any:
        return self.words[running().index % WARPGROUP, register].tolist()


class TensorCores:
    """One warpgroup's wgmmas. They finish in order, and as an agent their time is their count."""

    def __init__(self, group: "Group") -> None:
        self.group, self.block = group, group.block
        self.agent = self.block.new_agent()
        self.started = self.finished = self.waited = 0
        self._commits: deque[int] = deque()
        self._queue: deque[Callable[[], None]] = deque()
        self._fenced, self._fences = False, 0

    def fence(self) -> None:
        self._fenced, self._fences = True, self._fences + 1

    def written(self, words: list[Any]) -> _Operand:
        return _Operand(np.array(words, np.int64).astype(np.int32), self._fences, here())

    def take(self, words: list[Any]) -> Array:
        """Bare numbers do not say when they were written, so any fence still in force will do."""
        pinned = isinstance(words[0], _Operand)
        operand = words[0] if pinned else self.written(words)
        if self.block.checks and not (operand.fences < self._fences if pinned else self._fenced):
            writer = [(f"the write by {self.group.name}", operand.site)] * pinned
            self.block.fail(
                Race,
                "a wgmma reads A from registers that its threads have written, with no fence "
                "between",
                [*writer, (f"the {MMA} by {self.group.name}", here())],
                "make the operand first, then call wgmma_fence(), then start the wgmma",
            )
        return operand.words

    def start(
        self,
        registers: list[Any],
        a: Cells | None,
        b: Cells,
        compute: Callable[..., Array],
        sums: DType = FLOAT32,
    ) -> Any:
        block, first = self.block, self.group.indices[0]
        self.started += 1
        access = Access(MMA, self.group.indices, here(), self.agent, self.started)
        chained = registers[0].product if isinstance(registers[0], Promise) else None
        if block.checks and not chained and not self._fenced:
            block.fail(
                Race,
                "a wgmma takes over registers that its threads have written, with no fence between",
                [access.actor()],
                "call wgmma_fence() first, and again whenever the threads have used the registers",
            )
        knows = common([thread.knows for thread in self.group.threads])
        tiles = [b] if a is None else [a, b]
        for tile in tiles:
            tile.note_read(access, knows)
        product = _Product(access, self, chained.values if chained else np.array(registers, sums))
        names = f"{'registers' if a is None else a.name} @ {b.name}"

        def multiply() -> None:
            nonlocal chained
            product.values, chained = compute((chained or product).values), None
            block.count(shared_read=sum(tile.nbytes for tile in tiles))
            block.log("wgmma done", names, first, access.site)

        self._queue.append(multiply)
        block.unfinished[self] = access, names
        block.log("wgmma", names, first)
        block.later(self._finish_oldest)
        return [Promise(product)] * len(registers)

    def _finish_oldest(self) -> None:
        self._queue.popleft()()
        self.finished += 1
        self.block.wake([thread for thread in self.group.threads if thread.waiting_on is self])

    def commit(self) -> None:
        self._commits.append(self.started)

    def wait(self, pending: int) -> None:
        target = self.waited
        while len(self._commits) > pending:
            target = self._commits.popleft()
        while self.finished < target:
            running().sleep(self)
        self.waited = target
        self._fenced = self._fenced and target < self.started  # the threads have the registers back
        lesson = Lesson(reaching(self.block.blank_clock, self.agent, target))
        for thread in self.group.threads:
            lesson.teach(thread.knows)

    def explain(self) -> tuple[str, str]:
        return "for its wgmmas", ""

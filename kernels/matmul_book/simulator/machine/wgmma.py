"""wgmma: products that read their tiles, and fill their registers, some time after they start."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from matmul_book.errors import Race
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import WARPGROUP
from matmul_book.ptx.machine import Array
from matmul_book.simulator.machine.counting import counted
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.ordering import MMA, Access, ClockUpdate, common, reaching
from matmul_book.simulator.machine.shared import Cells
from matmul_book.simulator.source import Site, here, position

if TYPE_CHECKING:
    from matmul_book.simulator.machine.groups import Group


class _Place(NamedTuple):
    """One instruction of the compiled kernel, whose registers are the same at every turn."""

    calls: tuple[tuple[int, ...], ...]  # the line and column at which each call on the way ends
    copy: int  # a loop in a part is unrolled, and each copy has registers of its own


@dataclass(eq=False)
class _Product:
    access: Access
    place: _Place
    turn: int
    operand: "_Operand | None"
    values: Array  # a row for each thread; what they were, until the wgmma has run
    waited_for: bool = False
    within_its_turn: bool = False  # waited for before any loop went back to its top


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
        rows = slice(None) if thread.acting_for else thread.index % WARPGROUP
        value = self.product.values[rows, register]
        return counted(value) if thread.block.trace and thread.inside_part else value

    def settled(self, row: int) -> Any:
        return (*self.product.values[row], *self.others) if self.product.waited_for else self


@dataclass(eq=False)
class _Operand:
    """A warpgroup's registers for A, and when it wrote them. Each thread sees its own."""

    words: Array  # a row for each thread
    site: Site = ()  # bare numbers do not say where they were written, or when
    place: _Place | None = None
    fences: int = 0  # how many came before
    started: int = 0  # and how many wgmmas
    waited: int = 0  # and how many of those had been waited for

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
        self._in_flight: deque[_Product] = deque()  # until they are waited for
        self._latest: dict[_Place, _Product] = {}
        self._turn, self._copies = 0, Counter[Any]()

    def _place(self, site: Site) -> _Place:
        leader = self.group.threads[0]
        leader.turns += not leader.inside_part  # the kernel itself has issued this
        if self._turn != leader.turns:
            self._turn, self._copies = leader.turns, Counter()
        calls = tuple(position(*call)[1::2] for call in site)
        self._copies[calls] += 1
        return _Place(calls, self._copies[calls])

    def fence(self) -> None:
        self._fenced, self._fences = True, self._fences + 1

    def written(self, words: Any) -> _Operand:
        site, bits = here(), np.array(words, np.int64).astype(np.int32)
        new = _Operand(bits, site, self._place(site), self._fences, self.started, self.waited)
        for product in self._in_flight:
            if product.operand and product.operand.place == new.place:
                self._overwritten(product, new)
        return new

    def take(self, words: list[Any]) -> _Operand:
        """For bare numbers, any fence still in force will do."""
        bare = not isinstance(words[0], _Operand)
        operand = _Operand(np.array(words, np.int64).astype(np.int32)) if bare else words[0]
        if self.block.checks and not (self._fenced if bare else operand.fences < self._fences):
            writer = [] if bare else [(f"the write by {self.group.name}", operand.site)]
            self.block.fail(
                Race,
                "a wgmma reads A from registers that its threads have written, with no fence "
                "between",
                [*writer, (f"the {MMA} by {self.group.name}", here())],
                "make the operand first, then call wgmma_fence(), then start the wgmma",
            )
        return operand

    def _require_free_operand(self, last: _Product, new: _Operand) -> None:
        """`new` is in the registers from which `last`, the same instruction, read its A.

        If it is older than `last`, or of no known age, the compiler moves it there. ptxas keeps
        such a move clear of a wgmma within one turn of a loop, but not from one turn to the next.
        """
        old, time = last.operand, last.access.time
        if new is old or (old and not new.place and np.array_equal(old.words, new.words)):
            return
        if not (time <= new.waited or (new.started < time and last.within_its_turn)):
            self._overwritten(last, new)

    def _overwritten(self, product: _Product, new: _Operand) -> None:
        if self.block.checks:
            writer = f"the {'write' if new.place else 'next A, given'} by {self.group.name}"
            self.block.fail(
                Race,
                "A's registers are written again while a wgmma may still be reading them",
                [product.access.actor(), (writer, new.site or here())],
                "a loop uses the same registers every time: work out the next A's numbers, "
                "wait with none pending, and only then call as_operand or words_as_operand",
            )

    def start(
        self,
        registers: list[Any],
        a: Cells | _Operand,
        b: Cells,
        compute: Callable[..., Array],
        sums: DType,
        accumulate: bool,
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
        place, operand = self._place(access.site), a if isinstance(a, _Operand) else None
        last = self._latest.get(place)
        if last and operand:
            self._require_free_operand(last, operand)
        if block.checks and last and not last.waited_for and accumulate and not chained:
            block.fail(
                Race,
                "an accumulator is given new numbers while a wgmma may still be writing it",
                [last.access.actor(), (f"the next {MMA} by {self.group.name}", access.site)],
                "a loop uses the same registers every time: add to the last result, or "
                "wait for it with none pending",
            )
        clock = common([thread.clock for thread in self.group.threads])
        tiles = [b] if isinstance(a, _Operand) else [a, b]
        for tile in tiles:
            tile.note_read(access, clock)
        before = chained.values if chained else np.array(registers, sums)
        product = self._latest[place] = _Product(access, place, self._turn, operand, before)
        self._in_flight.append(product)
        names = f"{'registers' if operand else tiles[0].name} @ {b.name}"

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
        self.waited, place = target, self._place(here())
        while self._in_flight and self._in_flight[0].access.time <= target:
            done = self._in_flight.popleft()
            done.waited_for = True
            done.within_its_turn = done.turn == self._turn or done.place.calls < place.calls
        self._fenced = self._fenced and target < self.started  # the threads have the registers back
        update = ClockUpdate(reaching(self.block.blank_clock, self.agent, target))
        for thread in self.group.threads:
            update.apply(thread.clock)

    def explain(self) -> tuple[str, str]:
        return "for its wgmmas", ""

"""What happened in a simulated run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.cards import card_for, card_named
from matmul_book.layouts.hardware import HOPPER, SECTOR_BYTES, WARPGROUP, Architecture
from matmul_book.ptx.backend import HOST, current
from matmul_book.ptx.machine import Thread
from matmul_book.simulator.requests import Cost, Requests, Span, covered_bytes, in_sectors, in_turns
from matmul_book.simulator.source import Line, Site, lines_of
from matmul_book.simulator.trace_report import Report, Traffic

EMPTY, LOADING, FULL, IN_USE = "empty", "loading", "full", "in use"


def count_operations(count: int) -> None:
    """Arithmetic on floats by the running thread, if there is one."""
    if (thread := current.get()) is not HOST:
        cast(Thread, thread).count_operations(count)


def count_special() -> None:
    """A division or a function of `math` by the running thread, if there is one."""
    if (thread := current.get()) is not HOST:
        cast(Any, thread).count_special()


class Event(NamedTuple):
    """One thing that happened. Events come in one legal order, and say nothing about time.

    `kind` is "load", "wgmma" or "store", each also with " done"; "expect", "arrive", "wait" (a
    warpgroup gets past one) or "phase" (one ends) on an mbarrier; or "sync". A "multicast" is
    followed by a "multicast done" in each block that it reaches, with a target such as
    "s_b[0] from block 1". An arrival at a peer has a target such as "pipe.empty[0] of block 1".
    Blackwell adds "alloc", "dealloc", "tcgen05.mma" (also with " done"), "tcgen05.ld", and
    "commit", whose "arrive" comes later and from no warpgroup. A run that a race stops ends with a
    "race" for each side of it, whose target says who and where.
    """

    block: int
    warpgroup: int | None  # None when the hardware did it
    kind: str
    target: str  # the kernel's name for the buffer or barrier
    line: Line | None


class Stage(NamedTuple):
    """One stage of a ring: "empty", "loading", "full" or "in use", and for which step."""

    state: str
    step: int | None


class BankUse(NamedTuple):
    """How many turns shared memory took for a line's accesses, and the fewest it could have."""

    turns: int
    fewest: int

    @property
    def conflicts(self) -> int:
        return self.turns - self.fewest


@dataclass(repr=False)
class Trace:
    """What `mb.simulate` returns.

    Attributes:
        events: Every copy, wgmma and barrier operation, block after block. The events of
            the blocks of a cluster are mixed.
        bytes: Bytes that instructions asked for, under "global_read", "global_written",
            "shared_read" and "shared_written". A TMA copy counts its whole box, and a multicast
            reads it once. No cache is modelled.
        operations: Additions, subtractions and multiplications of floats under "ordinary", in
            the kernel and its parts, and those of the tensor cores under "tensor".
    """

    events: list[Event] = field(default_factory=list)
    bytes: Counter[str] = field(default_factory=Counter)
    _distinct: dict[Event, Event] = field(default_factory=dict)
    operations: Counter[str] = field(default_factory=Counter)
    _arch: Architecture = HOPPER
    _threads: int = 0
    _shared_bytes: int = 0
    _tensor_bits: int = 64
    _shared: Requests = field(default_factory=lambda: Requests(in_turns))
    _global: Requests = field(default_factory=lambda: Requests(in_sectors))
    _touched: dict[bool, set[Span]] = field(default_factory=lambda: defaultdict(set))
    _copied: int = 0

    def __repr__(self) -> str:
        return f"<Trace of {len(self.events):,} events>"

    def of(self, warpgroup: int, block: int = 0) -> list[Event]:
        """The events of one role."""
        return [e for e in self.events if (e.block, e.warpgroup) == (block, warpgroup)]

    def ring(self, name: str = "pipe", block: int = 0) -> list[tuple[Stage, ...]]:
        """Each state that a ring went through, from its barriers `name.full` and `name.empty`."""
        changes = {("full", "expect"): LOADING, ("full", "phase"): FULL}
        changes |= {("full", "wait"): IN_USE, ("empty", "phase"): EMPTY}
        moves = []
        for event in self.events:
            barrier, _, index = event.target.removeprefix(f"{name}.").rstrip("]").partition("[")
            ours = event.block == block and event.target.startswith(f"{name}.")
            if ours and (barrier, event.kind) in changes:
                moves.append((int(index or 0), changes[barrier, event.kind]))
        if not moves:
            raise ValueError(f"block {block} used no barriers called {name}.full and {name}.empty")
        stages = [Stage(EMPTY, None)] * (1 + max(stage for stage, _ in moves))
        states, steps = [tuple(stages)], 0
        for stage, state in moves:
            step = steps if state == LOADING else None if state == EMPTY else stages[stage].step
            steps += state == LOADING
            stages[stage] = Stage(state, step)
            if tuple(stages) != states[-1]:
                states.append(tuple(stages))
        return states

    def banks(self) -> dict[Line, BankUse]:
        """Bank conflicts by source line, for ordinary loads and stores and for stmatrix."""
        return {line: BankUse(x.taken, x.fewest) for line, x in self._turns().items()}

    def _turns(self) -> dict[Line, Cost]:
        return {line: cost for (line, _), cost in self._shared.by_line().items()}

    def sectors(self) -> dict[tuple[Line, str], Cost]:
        """For each source line and each of "read g_x", "write g_y": requests to global memory,
        the 32-byte sectors `taken`, and the `fewest` that hold as many bytes.

        An array is taken to start on a sector, as on a GPU, unless it is a view into another.
        """
        return self._global.by_line()

    def report(self, card: str | None = None, registers: int | None = None) -> Report:
        """Sectors and bank conflicts by line, bytes at each level, occupancy and the roofline.

        It counts the code as written. The compiler may merge neighbouring accesses into one.

        Args:
            card: Whose data sheet to use: "T4", "A100", "RTX 3090", "RTX 4090", "H100", "H200" or
                "B200". The default is one of the simulated architecture.
            registers: Each thread's, as in `mb.compile_report(launch).registers`.
        """
        sheet = card_for(self._arch) if card is None else card_named(card)
        registers = None if registers is None else whole_number("registers", registers)
        sectors = self.sectors()
        traffic = Traffic(
            sum(map(covered_bytes, self._touched.values())),
            self._copied + SECTOR_BYTES * sum(cost.taken for cost in sectors.values()),
            self.bytes["shared_read"] + self.bytes["shared_written"],
        )
        occupancy = sheet.occupancy(self._threads, self._shared_bytes, registers)
        counts = self.operations["ordinary"], self.operations["tensor"], self._tensor_bits
        return Report(sheet, sectors, self._turns(), traffic, occupancy, *counts)

    def log(self, block: int, kind: str, target: str, thread: int | None, site: Site) -> None:
        """:meta private:"""
        warpgroup = None if thread is None else thread // WARPGROUP
        line = lines_of(site)[0] if site and thread is not None else None
        event = Event(block, warpgroup, kind, target, line)
        self.events.append(self._distinct.setdefault(event, event))  # a long loop repeats a few

    def note_shared(self, site: Site, block: int, thread: int, span: Span) -> None:
        """:meta private:"""
        self._shared.note(site, "", block, thread, span)

    def count_turns(self, site: Site, cost: Cost) -> None:
        """:meta private:"""
        self._shared.add(site, "", cost)

    def note_global(
        self, site: Site, array: Any, read: bool, spans: list[Span], block: int, thread: int
    ) -> None:
        """One span is a thread's access, and several are its whole warp's.

        :meta private:
        """
        self.bytes["global_read" if read else "global_written"] += spans[0][1] * len(spans)
        self._touched[read].update(spans)
        what = f"{'read' if read else 'write'} {array.name.partition('.')[0]}"
        spans = [(address - array.origin, nbytes) for address, nbytes in spans]
        if len(spans) == 1:
            self._global.note(site, what, block, thread, *spans)
        else:
            self._global.add(site, what, in_sectors(spans))

    def note_copy(self, read: bool, spans: list[Span]) -> None:
        """The lines of a TMA box that lie inside its matrix.

        :meta private:
        """
        self._touched[read].update(spans)
        self._copied += sum(nbytes for _, nbytes in spans)

    def note_product(self, multiply_adds: int, bits: int) -> None:
        """:meta private:"""
        self.operations["tensor"] += 2 * multiply_adds
        self._tensor_bits = min(self._tensor_bits, bits)

    def end_block(self, arch: Architecture, threads: int, shared_bytes: int) -> None:
        """:meta private:"""
        self._arch, self._threads = arch, threads
        self._shared_bytes = max(self._shared_bytes, shared_bytes)
        self._shared.close()
        self._global.close()

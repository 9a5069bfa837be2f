"""A thread that runs alone: it waits for nothing, moves no data, and notes what it would do.

It notes *operations*, as tuples: a kind, the number of a place in the source, and some details.
What only the skipped arithmetic or another thread could tell it is made up.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint, mul
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from matmul_book.errors import CannotEstimate
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import WARP
from matmul_book.ptx.instruction import Instruction
from matmul_book.ptx.machine import Array
from matmul_book.ptx.part import Part
from matmul_book.simulator.language.arrays import ArgumentArray, LocalArray, Pointer
from matmul_book.simulator.language.number_types import UNSIGNED
from matmul_book.simulator.machine.counting import plain
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.machine.ordering import ATOMIC, READ, WRITE
from matmul_book.simulator.machine.shared import Buffer
from matmul_book.simulator.machine.thread import Thread
from matmul_book.simulator.timing import loops
from matmul_book.simulator.timing.instructions import dry
from matmul_book.simulator.timing.loops import Enough, Loop, Mode

if TYPE_CHECKING:
    from matmul_book.simulator.timing.launch import DryLaunch

Op = tuple[Any, ...]
MOST_EFFORT = 300_000  # of one thread: a second or two
SMALL = 2**16  # elements, in an array that may well steer a kernel
_WORTH_KEEPING = 24  # instructions, in a part that does nothing but arithmetic
_FLOATS = float, np.floating


class _Unchanged(np.ndarray):
    """A read-only view of a caller's array. Writes to it are dropped."""

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


class DryArray(ArgumentArray):
    """`number` says which allocation it is in, and `shift` turns a host's address into ours."""

    def __init__(self, name: str, data: Array, number: int, shift: int) -> None:
        view = data.view(_Unchanged)
        view.flags.writeable = False
        super().__init__(name, view)
        self.number, self.shift = number, shift
        self.is_table = self.dtype.kind in "iub" and self.size <= SMALL

    def _like(self, view: Array) -> Self:
        return type(self)(self.name, view, self.number, self.shift)

    def __getitem__(self, index: Any) -> Any:
        found, thread = super().__getitem__(index), running()
        assert isinstance(thread, LoneThread)
        if self.number in thread.launch.unknown and isinstance(found, int | float | np.number):
            return type(found)(thread.guess(f"what {self.name} holds by then", found))
        return found

    def note(self, index: tuple[int, ...], kind: str) -> None:
        thread: Any = running()
        unsigned = sum(type(x) in UNSIGNED for x in index)
        thread.note("index", thread.place(), len(index) - unsigned, unsigned)
        super().note(index, kind)

    def address_at(self, pointer: Pointer) -> int:
        index = tuple(map(int, pointer.index))
        return self.address + int(sum(map(mul, index, self.strides)) + pointer.extra_bytes)


class _Barrier:
    def __init__(self, address: int, rank: int | None) -> None:
        self.address, self.rank = address, rank

    def expect(self, thread: "LoneThread", nbytes: int) -> None:
        thread.note("expect", thread.place(), thread.named(self.address), nbytes)

    def arrive(self, thread: "LoneThread") -> None:
        thread.note("arrive", thread.place(), thread.named(self.address), self.rank)

    def wait(self, thread: "LoneThread", parity: int) -> None:
        thread.waits += 1
        thread.note("wait", thread.place(), thread.named(self.address), thread.named(parity))


class _Copies:
    """A thread's TMA stores, or its `cp.async` copies."""

    def __init__(self, thread: "LoneThread", name: str) -> None:
        self.thread, self.name = thread, name

    def start(self, address: int, data: Array) -> None:
        self.thread.note_shared("copy", address, len(data))

    def commit(self) -> None:
        self.thread.note(f"commit {self.name}", self.thread.place())

    def wait(self, pending: int) -> None:
        self.thread.note(f"finish {self.name}", self.thread.place(), pending)


class LoneThread(Thread):
    """With `doubting`, it makes up other numbers than usual."""

    def __init__(self, launch: "DryLaunch", index: int, mode: Mode, doubting: bool = False) -> None:
        self.launch, self.index, self.mode, self.doubting = launch, index, mode, doubting
        self.block, self.sampler = launch.block, self
        self.xyz = launch.points[index]
        self.x, self.arch, self.rank = self.xyz.x, self.block.arch, self.block.rank
        self.name, self.bind_part = f"thread {index}", self.block.program.bind_part
        self.inside_part, self.acting_for, self.waiting_on = False, None, None
        self.turns = self.operations = self._allocations = 0
        self.ops: list[Op] = []
        self.gaps: list[int] = []
        self.seen: set[int] = set()  # places
        self.addresses: dict[int, list[int]] = {}  # by place, in a sketch
        self.rounds: list[dict[int, list[int]]] = [{}]  # by place: see `note_load`
        self.plain: float = 0  # instructions since the last operation, and the next four too
        self.special = self.functions = self.shuffles = self.flop = 0
        self.effort = self.length = self.size = 0  # the last two are of its loops
        self.worked = self.loaded = self.looked_up = self.loaded_by_last_round = 0
        self.loop: Loop | None = None
        self.stands_for, self.spoiled, self.unrolled = 1, False, False
        self.guessed: tuple[str, int] | None = None  # what it first made up, and where
        self.has_guessed = self.faulted = self.read_integers = False
        self.waits, self.asked = 0, dict[tuple[int, ...], int]()  # for a box, after so many waits
        self.meetings = 0  # with the whole block
        self.wrote: dict[int, Array] = {}  # integers in shared memory, since the last of those
        self._guesses = self._broadcasts = 0

    def start(self) -> None:
        self.block.program.kernel(*self.block.program.args)

    # What it notes.

    def place(self, array: int = -1) -> int:
        """One line that reaches several arrays, in a loop over them, is a place for each."""
        frame, key = sys._getframe(1), [array, 0]
        while frame and frame.f_code is not _START:
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back  # type: ignore[assignment]
        return self.launch.places.get(whole := tuple(key)) or self.launch.new_place(whole)

    def note(self, kind: str, place: int, *details: Any) -> None:
        if self.mode is Mode.PROLOGUE and kind in ("wait", "load", "wgmma", "mma"):
            raise Enough
        self.flush(place)
        self.ops.append((kind, place, *details))
        self.seen.add(place)
        self.worked += kind not in (READ, "turn", "stride", "index", "init")
        self.spend(2)

    def flush(self, place: int) -> None:
        if self.plain or self.special or self.shuffles:
            self.ops.append(("work", place, *self._counts()))
            self.plain = self.special = self.functions = self.shuffles = self.flop = 0

    def _counts(self) -> tuple[Any, ...]:
        return self.plain, self.special, self.functions, self.shuffles, self.flop

    def spend(self, effort: int) -> None:
        self.effort += effort
        if self.effort > MOST_EFFORT:
            self.launch.too_long(self)

    def named(self, barrier: int) -> int:
        return 0 if self.mode is Mode.SIZE else barrier

    def note_shared(self, kind: str, address: int, nbytes: int) -> None:
        self.note(kind, place := self.place(), nbytes)
        if self.mode is Mode.SKETCH:
            self.addresses.setdefault(place, []).append(address)

    def note_load(self, place: int, address: int, nbytes: int) -> None:
        """A glance keeps the first address, the visits, and their bytes."""
        self.loaded += 1
        if self.loop:
            self.launch.loop_of.setdefault(place, id(self.loop))
        if self.mode is Mode.GLANCE:
            found = self.rounds[-1].setdefault(place, [address, 0, 0])
            found[1] += self.stands_for
            found[2] += nbytes * self.stands_for

    def next_round(self, most: int) -> None:
        self.loaded_by_last_round = self.loaded
        if len(self.rounds) == most:
            raise Enough
        self.rounds.append({})

    def turn(self, place: int, size: int, share: float) -> None:
        """`share` is how much of a wait for its loads each turn ends with."""
        if self.ops and self.ops[-1][:2] == ("turn", place) and not self.plain:
            self.plain += size // 8  # the last turn worked on integers, which are not counted
        self.note("turn", place, share if self.mode is not Mode.SKETCH else 0)
        self.size += size

    def for_loop(self, items: Iterable[Any], size: int) -> Iterator[Any]:
        return loops.for_loop(self, items, length_hint(items, -1), size)

    def while_turn(self, turn: int, size: int) -> None:
        loops.while_turn(self, turn, size)

    def cannot(self, why: str) -> NoReturn:
        raise CannotEstimate(self.launch.refusal(why, self.place()))

    # What it makes up.

    def guess(self, what: str, like: Any) -> Any:
        if isinstance(like, int | np.integer) and not self.guessed:
            self.guessed = what, self.place()
        self._guesses, self.has_guessed = self._guesses + 1, True
        return 3 * (self._guesses - 1) % 40 if self.doubting else 1

    def made_up_like(self, registers: Any) -> tuple[Any, ...]:
        kind = np.float32 if isinstance(first := plain(registers)[0], _FLOATS) else int
        number, self.has_guessed = 0 if self.doubting else 1, True
        return ((np.float64 if type(first) is np.float64 else kind)(number),) * len(registers)

    def of_first_lane(self, value: Any) -> Any:
        """Lane 0 of a warp runs before the rest, and leaves its values for them."""
        self._broadcasts += 1
        key = self.block.number, self.mode, self.index // WARP, self._broadcasts
        if self.index % WARP == 0:
            self.launch.broadcasts[key] = value
        return self.launch.broadcasts.get(key, value)

    # What the language, parts and instructions call.

    def execute(self, instruction: Instruction, args: tuple[Any, ...]) -> Any:
        self.effort += 1
        self.block.supported.add(instruction := dry(instruction))
        return super().execute(instruction, args)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A part that only does arithmetic on floats is run once, and then just counted."""
        launch, before = self.launch, self._counts()
        self.effort += 2
        if function not in launch.kept:
            launch.kept[function] = {}
            variables = {id(x): x for x in sys._getframe(2).f_locals.values()}
            in_loop = bool(self.loop and not self.loop.loads_within)
            launch.floats[in_loop] = max(
                launch.floats[in_loop], _leaves((*variables.values(),), [])
            )
        kept, count = launch.kept[function], len(self.ops)
        if kept and (found := kept.get(_key(args, kwargs))):
            result, more = found
            totals = (x + y for x, y in zip(before, more, strict=True))
            self.plain, self.special, self.functions, self.shuffles, self.flop = totals
            self.worked += 1
        else:
            result = super().call(function, args, kwargs)
            after = self._counts()
            if len(self.ops) > count or after[0] - before[0] < _WORTH_KEEPING:
                return result
            if _leaves(result, others := list[Any]()) and int not in map(type, others):
                more = [x - y for x, y in zip(after, before, strict=True)]
                kept[_key(args, kwargs)] = result, more
        self.flush(self.place())
        return result

    def call_together(self, function: Callable[..., Any], args: tuple[Any, ...], size: int) -> Any:
        return function(*args)

    def count_operations(self, count: int) -> None:
        """In a kernel, the compiler is taken to fuse each multiplication with an addition."""
        self.plain += count if self.inside_part else count / 2
        self.flop += count
        self.worked += 1
        self.effort += self.inside_part

    def count_special(self) -> None:
        self.special, self.functions = self.special + 1, self.functions + 1
        self.plain += 13  # to bring the argument into range, and refine the result, as in a divide
        self.worked += 1

    def create_barrier(self, address: int, arrivals: int) -> None:
        self.launch.barriers[address] = arrivals
        self.note("init", self.place())

    def barrier(self, address: int, rank: int | None = None) -> Any:
        return _Barrier(address, rank)

    @property
    def copies(self) -> Any:
        return _Copies(self, "stores")

    @property
    def async_copies(self) -> Any:
        return _Copies(self, "copies")

    def publish(self, barriers_only: bool) -> None:
        self.note("fence", self.place(), False)

    def fence(self, whole_device: bool) -> None:
        self.note("fence", self.place(), whole_device)

    def wait_for_previous_kernel(self) -> None:
        pass

    def meet(self, barrier: int, threads: int, waits: bool = True) -> None:
        self.note("meet", self.place(), barrier, threads, waits)
        if barrier == 0:
            self.meetings += 1
            if self.mode is Mode.PROLOGUE and self.meetings == len(self.launch.tables):
                raise Enough
            self.wrote = {}
        for votes in self.launch.block.votes.values():  # of a barrier that counts
            votes *= threads
        self.launch.block.votes.clear()

    def meet_cluster(self, relaxed: bool) -> None:
        self.note("meet", self.place(), None, self.launch.threads * self.launch.cluster, True)

    def sleep(self, obstacle: Any) -> None:
        """At a shuffle or a vote, every lane is taken to have brought what this one has."""
        self.shuffles += 1
        if not hasattr(obstacle, "values"):
            obstacle.lanes[:] = range(WARP)
            return
        (own,) = obstacle.values.values()
        if isinstance(own, int) and not isinstance(own, bool):
            first = self.of_first_lane(own)
            own = type(own)(self.guess("what another lane sends", own))
            obstacle.values.update(dict.fromkeys(range(WARP), own) | {0: first})
        else:
            obstacle.values.update(dict.fromkeys(range(WARP), own))

    def touch_shared(
        self, kind: str, buffer: Buffer, offset: int, nbytes: int, warp_site: Any = None
    ) -> None:
        launch, address = self.launch, buffer.start + offset
        if not self.inside_part and not self.unrolled:
            self.note("index", self.place(), 1, 0)
        self.note_shared(f"shared {kind}", address, nbytes)
        dtype, data = launch.dtypes[buffer], buffer.bytes[offset : offset + nbytes]
        if dtype.kind in "iub":
            self.read_integers |= kind != WRITE
            if kind == ATOMIC or (kind == WRITE and self.meetings >= len(launch.tables) - 1):
                launch.overwritten |= {buffer} if self.mode is not Mode.PROLOGUE else set()
            if kind == WRITE:
                self.wrote[address] = data
            if kind != ATOMIC and address in self.wrote:
                return
            if kind == READ and launch.tables:
                known = launch.tables[min(self.meetings, len(launch.tables) - 1)].get(address, b"")
                if len(known) == nbytes:
                    data[:], launch.relied_on[buffer] = np.frombuffer(known, np.uint8), self
                    return
        if kind != WRITE:
            like = 0 if dtype.kind in "iub" else 0.0
            number = self.guess(f"what another thread puts in {buffer.name}", like)
            element = np.array([number]).astype(dtype).tobytes()
            data[:] = np.frombuffer((element * nbytes)[:nbytes], np.uint8)

    def buffer(self, nbytes: int, count: int, alignment: int, dtype: DType) -> Buffer:
        found = super().buffer(nbytes, count, alignment, dtype)
        self.launch.dtypes[found] = dtype
        return found

    def touch_global(self, kind: str, array: Any, address: Any, nbytes: int) -> None:
        whole = array.dtype.kind in "iu"
        self.note(kind, place := self.place(array.number), nbytes, array.number, whole)
        address = int(address) + array.shift
        if self.mode is Mode.SKETCH:
            self.addresses.setdefault(place, []).append(address)
        if kind != READ:
            self.launch.written.add(array.number)
            if kind == ATOMIC and whole and not self.guessed:
                self.guessed = f"what an atomic finds in {array.name}", place
        elif array.is_table:
            self.looked_up += 1
        else:
            self.worked += 1
            self.note_load(place, address, nbytes)

    def read_global(self, pointer: Any, nbytes: int) -> Array:
        array = pointer.array
        if array.number not in self.launch.unknown:
            if array.size <= SMALL or array.dtype.kind in "iu":
                return np.array(array.reach(pointer, nbytes, READ))
        elif array.is_table:
            number = self.guess(f"what {array.name} holds by then", 0)
            self._reach(pointer, nbytes, READ)
            return np.resize(np.array([number]).astype(array.dtype).view(np.uint8), nbytes)
        self._reach(pointer, nbytes, READ)
        return np.zeros(nbytes, np.uint8)

    def write_global(self, pointer: Any, values: Array) -> None:
        self._reach(pointer, values.nbytes, WRITE)

    def _reach(self, pointer: Any, nbytes: int, kind: str) -> None:
        array = pointer.array
        if not all(0 <= i < size for i, size in zip(pointer.index, array.shape, strict=True)):
            array.out_of_bounds(pointer.index)
        self.touch_global(kind, array, array.address_at(pointer), nbytes)


_START = LoneThread.start.__code__
NO_ONE = SimpleNamespace(waiting_on=None, join=lambda thread: None)


def _leaves(value: Any, others: list[Any]) -> int:
    """How many floats it holds. All else that tells it from another value goes to `others`."""
    value = plain(value)
    if isinstance(value, Part):
        return _leaves(tuple(vars(value).values()), others)
    if isinstance(value, tuple):
        if len(value) > 4 and isinstance(value[0], _FLOATS):
            others.append(str(len(value)))
            return len(value)
        return sum(_leaves(x, others) for x in value)
    if type(value) is LocalArray:
        return value.data.nbytes // 4
    if not isinstance(value, _FLOATS):
        others.append(int(value) if isinstance(value, int | np.integer) else value)
    return isinstance(value, _FLOATS)


def _key(args: Any, kwargs: Any) -> tuple[Any, ...]:
    _leaves((*args, *kwargs.items()), others := list[Any]())
    return tuple(x if x.__hash__ else id(x) for x in others)

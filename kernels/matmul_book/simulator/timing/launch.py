"""What the threads of a dry run share: the launch's arrays, and what earlier threads have shown."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from matmul_book.errors import BadAccess, CannotEstimate
from matmul_book.layouts.dtypes import FLOAT32, DType
from matmul_book.layouts.hardware import HOPPER
from matmul_book.layouts.strides import address_of, allocation_of, span
from matmul_book.ptx.backend import current
from matmul_book.ptx.launch import Launch, map_arrays
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.simulator.language.binding import apply_user_function, bind_kernel
from matmul_book.simulator.language.in_parts import bind_part, from_part, to_part
from matmul_book.simulator.machine.block import Block, Dim3, Program
from matmul_book.simulator.machine.shared import Buffer, SharedMemory
from matmul_book.simulator.run import argument
from matmul_book.simulator.source import Line, here, lines_of, position
from matmul_book.simulator.timing.loops import Enough, Irregular, Loop, Mode
from matmul_book.simulator.timing.thread import NO_ONE, SMALL, DryArray, LoneThread

APART = 2**44  # bytes between our addresses for two allocations
PROLOGUE = 2  # barriers, before which threads may leave integers for others in shared memory


class NeedsPrologue(Exception):
    """Integers in shared memory steer the kernel, so the threads that write them must be run."""


class _Block:
    """One object stands for every block in turn, since all lay out their shared memory alike."""

    fail, annotate = Block.fail, Block.annotate
    arch, checks, trace = HOPPER, False, True  # with a trace, parts count their arithmetic

    def __init__(self, launch: Launch, program: Program) -> None:
        self.program, self.threads = program, [NO_ONE] * launch.threads
        self.grid = SimpleNamespace(
            grid_dim=Dim3(*launch.grid_xyz),
            block_dim=Dim3(*launch.block_xyz),
            shared_bytes=launch.shared_bytes,
            by_numba=False,
        )
        self.cluster = SimpleNamespace(blocks=[self] * launch.cluster)
        self.shared = SharedMemory(self)  # type: ignore[arg-type]
        self.supported: set[Any] = set()
        self.arrays: dict[object, Any] = {}
        self.votes: dict[str, list[bool]] = {}
        self.become(0)

    def become(self, number: int) -> None:
        x, y, _ = self.grid.grid_dim
        self.xyz = Dim3(number % x, number // x % y, number // (x * y))
        self.number, self.rank = number, number % len(self.cluster.blocks)
        self.name = str(number if self.grid.grid_dim[1:] == (1, 1) else tuple(self.xyz))

    def hardware_barrier(self, *_: Any) -> Any:
        return self

    def barrier_of(self, *_: Any) -> Any:
        return NO_ONE

    def later(self, *_: Any) -> None:
        pass

    wake = later


class DryLaunch:
    """`changed` holds the allocations that earlier launches write, by their host's addresses."""

    def __init__(self, launch: Launch, changed: set[int], thorough: bool, prologue: bool) -> None:
        self.name, self.thorough = launch.kernel.py_func.__name__, thorough
        self.blocks, self.threads, self.cluster = launch.blocks, launch.threads, launch.cluster
        self.one_wave = False
        self.writers = list(range(launch.threads)) if prologue else None
        # After each of a block's first barriers: the integers that it has in shared memory.
        self.tables: list[dict[int, bytes]] = []
        self.relied_on: dict[Buffer, LoneThread] = {}  # those that a thread took from there
        self.overwritten: set[Buffer] = set()  # and those that are written later too
        self._tabled = -1
        self.origins: list[int] = []  # of each allocation
        self.spans: list[tuple[int, int]] = []  # of what the launch's arrays cover in it
        self.written: set[int] = set()
        self.unknown: set[int] = set()  # allocations whose contents we cannot read
        self.lines: list[Line | None] = [None]  # of each place
        self.places: dict[tuple[int, ...], int] = {}
        self.loops: dict[int, Loop] = {}
        self.loop_of: dict[int, int] = {}
        self.barriers: dict[int, int] = {}  # the arrivals of each
        self.promoted: dict[int, list[bool]] = defaultdict(list)  # of each box, by place
        self.broadcasts: dict[Any, Any] = {}
        self.kept: dict[Callable[..., Any], dict[Any, Any]] = {}  # parts' results
        self.dtypes: dict[Buffer, DType] = defaultdict(lambda: FLOAT32)
        self.floats, self.effort = [0, 0], 0  # the most that a thread holds: outside loops, and in
        self._sites: dict[Any, int] = {}
        self._maps: dict[int, tuple[int, int]] = {}
        self._runs: dict[tuple[int, int, Mode, bool], LoneThread] = {}

        names = launch.kernel.py_func.__code__.co_varnames
        named = list(zip(names, launch.args, strict=False))
        for name, value in named:
            _require_own_memory(name, value)
            map_arrays(name, value, lambda _, x: x, self._note_map)
        kernel, args = bind_kernel(launch.kernel, tuple(argument(*x, self._array) for x in named))
        self.unknown |= {i for i, origin in enumerate(self.origins) if origin in changed}
        program = Program(kernel, args, to_part, from_part, cache(bind_part), apply_user_function)
        self.block: Any = _Block(launch, program)
        self.points = list(self.block.grid.block_dim.points())

    def _locate(self, array: Any) -> tuple[int, int]:
        """Its allocation's number, and what turns its addresses into ours."""
        on_host = isinstance(array, np.ndarray)
        origin = address_of(allocation_of(array)) if on_host else array.owner.address
        first, end = span(array)
        if origin not in self.origins:
            self.origins.append(origin)
            self.spans.append((first, end))
        number = self.origins.index(origin)
        self.spans[number] = min(first, self.spans[number][0]), max(end, self.spans[number][1])
        return number, number * APART + APART // 2 - origin

    def _note_map(self, name: str, lines: Any) -> Any:
        number, shift = self._locate(lines)
        self._maps[id(lines)] = number, address_of(lines) + shift
        return lines

    def _array(self, name: str, array: Any) -> DryArray:
        number, shift = self._locate(array)
        if not isinstance(array, np.ndarray):  # it is on a GPU. Untouched memory costs nothing
            self.unknown.add(number)
            (first, end), start = span(array), address_of(array)
            memory = np.empty(end - first, np.uint8)
            array = np.ndarray(array.shape, array.dtype, memory, start - first, array.strides)
            shift += start - address_of(array)
        return DryArray(name, array, number, shift)

    def box(self, fields: MapFields, along: int, across: int, layer: Any) -> tuple[int, int, int]:
        """Its allocation, its address, and how many of its bytes lie inside the matrix."""
        lines, (length, count) = fields.lines, fields.box
        number, start = self._maps[id(lines)]
        rows, cols = lines.shape[-2:]
        inside = max(0, min(across + count, rows) - max(across, 0))
        inside *= max(0, min(along + length, cols) - max(along, 0)) * lines.dtype.itemsize
        start += (layer or 0) * lines.strides[0] + across * lines.strides[-2]
        return number, start + along * lines.dtype.itemsize, inside

    def new_place(self, key: tuple[int, ...]) -> int:
        """A place is known by its columns: its offsets change as Python specialises the code."""
        site = here()
        columns = tuple((code, position(code, offset)) for code, offset in site), key[::2]
        if columns not in self._sites:
            self._sites[columns] = len(self.lines)
            self.lines.append(next(iter(lines_of(site)), None))
        self.places[key] = self._sites[columns]
        return self.places[key]

    def run(self, block: int, index: int, mode: Mode, doubting: bool = False) -> LoneThread:
        key = block, index, mode, doubting
        if key not in self._runs:
            self._runs[key] = self._run(*key)
        return self._runs.pop(key) if mode is Mode.GLANCE else self._runs[key]

    def _run(self, block: int, index: int, mode: Mode, doubting: bool) -> LoneThread:
        self.block.become(block)
        if self.writers is not None and block != self._tabled:
            self._run_prologue(block, self.writers)
        while True:
            known = sum(loop.effort > 0 for loop in self.loops.values())
            current.set(thread := LoneThread(self, index, mode, doubting))
            try:
                with suppress(Enough, Irregular):
                    thread.start()
            except (BadAccess, IndexError, ZeroDivisionError):
                thread.faulted = True
                if thread.guessed and not doubting:
                    self.depends(thread)
                if not (doubting or thread.spoiled or mode in (Mode.SKETCH, Mode.GLANCE)):
                    raise
            thread.flush(thread.ops[-1][1] if thread.ops else 0)
            self.effort += thread.effort + 5
            self.unknown |= self.written
            learnt = sum(loop.effort > 0 for loop in self.loops.values()) > known
            if not thread.spoiled and not (learnt and mode in (Mode.SKETCH, Mode.GLANCE)):
                return thread

    def _run_prologue(self, block: int, writers: list[int]) -> None:
        self._tabled, self.tables, wrote = block, [{}], set()
        for _ in range(PROLOGUE):
            table = dict(self.tables[-1])
            for index in writers:
                thread = self._run(block, index, Mode.PROLOGUE, doubting=False)
                for address, data in thread.wrote.items():
                    table[address] = b"" if thread.guessed else data.tobytes()
                    wrote.add(index)
            self.tables.append(table)
        if len(writers) == self.threads:
            writers[:] = sorted(wrote)

    def require_prologue_holds(self) -> None:
        for buffer in self.overwritten & self.relied_on.keys():
            self.depends(self.relied_on[buffer], f"what another thread puts in {buffer.name}")

    def refusal(self, why: str, place: int) -> str:
        line = self.lines[place]
        return f"{self.name} cannot be estimated: {why}." + (
            f"\n    {line}  {line.text}" if line else ""
        )

    def depends(self, thread: LoneThread, what: str = "") -> NoReturn:
        if self.writers is None and thread.read_integers:
            raise NeedsPrologue
        guessed, place = thread.guessed or ("the numbers that it works out", 0)
        why = (
            f"what it does depends on {what or guessed}. A dry run skips the arithmetic and runs "
            "each thread alone, so it can follow only the indices, NumPy arrays that no launch "
            "writes, and integers that are put in shared memory once, at the start"
        )
        raise CannotEstimate(self.refusal(why, place)) from None

    def too_long(self, thread: LoneThread) -> NoReturn:
        if thread.guessed or thread.doubting:
            self.depends(thread)
        place = next((op[1] for op in reversed(thread.ops) if op[0] == "turn"), 0)
        why = (
            "this loop does not end, or is too long for a dry run, which can skip turns only in a "
            "`for` loop whose turns are alike"
        )
        raise CannotEstimate(self.refusal(why, place))


def _require_own_memory(name: str, value: Any) -> None:
    if isinstance(value, np.ndarray) and value.size > SMALL and not any(value.strides):
        raise CannotEstimate(
            f"{name} is one number broadcast to {value.shape}, which on a GPU would never leave "
            "the cache. For an array that takes no memory until it is used, pass np.empty"
        )

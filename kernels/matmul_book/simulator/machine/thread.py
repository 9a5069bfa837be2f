"""One GPU thread: a coroutine, and the back end that its instructions reach."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from matmul_book.errors import BadAccess, Race, UnsupportedInstruction
from matmul_book.layouts.arithmetic import MAX_INDEX
from matmul_book.layouts.dtypes import UINT8, DType
from matmul_book.layouts.hardware import WARP, WARPGROUP
from matmul_book.layouts.strides import restrided
from matmul_book.ptx.backend import current
from matmul_book.ptx.dynamic_shared import WITH_PARTS
from matmul_book.ptx.instruction import Instruction
from matmul_book.ptx.machine import Array
from matmul_book.ptx.mbarrier import MBARRIER_BYTES
from matmul_book.ptx.memory import OutOfRange
from matmul_book.ptx.part import Part
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.machine.barriers import MAX_COUNT, MBarrier, Wait
from matmul_book.simulator.machine.collectives import as_instruction, issue_for_all
from matmul_book.simulator.machine.counting import COUNTED, all_plain, counted, plain
from matmul_book.simulator.machine.cp_async import AsyncCopies
from matmul_book.simulator.machine.fibers import Fiber
from matmul_book.simulator.machine.global_memory import Argument, GlobalAddress
from matmul_book.simulator.machine.ordering import (
    ATOMIC,
    READ,
    WRITE,
    Access,
    NextFence,
    VectorClock,
)
from matmul_book.simulator.machine.shared import Buffer, Cells
from matmul_book.simulator.machine.tcgen05 import Tcgen05
from matmul_book.simulator.machine.tma import Copies
from matmul_book.simulator.machine.wgmma import Promise
from matmul_book.simulator.source import Site, here, raised_at, site_of

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block
    from matmul_book.simulator.machine.groups import Group

_LOWEST = -MAX_INDEX - 1
_NUMPY_INTEGERS = {np.dtype(x).type for x in ("i1", "i2", "i4", "i8", "u1", "u2", "u4")}
_CONVERTED = _NUMPY_INTEGERS | COUNTED  # a model gets Python's integers, and plain floats


def _bytes_at(array: Argument, address: int, nbytes: int) -> bytes:
    return np.asarray(
        restrided(array.data, (nbytes,), (1,), address - array.address, UINT8)
    ).tobytes()


class Obstacle(Protocol):
    def explain(self) -> tuple[str, str]:
        """What a thread waits for here, and a fix if the cause is plain."""


class Thread:
    sampler: Any = None  # in a dry run, it picks the turns of each loop that are run

    def __init__(self, block: "Block", index: int, xyz: Any) -> None:
        self.block: Block = block
        self.index: int = index
        self.xyz: Any = xyz
        self.x, self.arch = xyz.x, block.arch
        self.name = f"thread {index}"
        self.role, self.rank = index // WARPGROUP, block.rank
        self.agent: int = block.first_agent + index
        self.clock: VectorClock = VectorClock(self.agent, block.blank_clock)
        self.coroutine = Fiber(self._main)
        self.waiting_on: Obstacle | None = None
        self.last_waits: deque[Wait] = deque(maxlen=64)  # since its warpgroup last acted as one
        self._just_me = (index,)
        self._barrier_fence, self._proxy_fence = NextFence(), NextFence()
        self.inside_part, self._allocations = False, 0
        self._groups: dict[int, Group] = {}
        self.acting_for: Group | None = None  # while it runs a collective part
        self.operations: int = 0  # roughly how many its loops have run
        self.share_done: float | None = None  # of the outermost long `for` loop that it is in
        self.bind_part = block.program.bind_part
        self.turns: int = 0  # calls from the kernel to a part, and turns of `repeat`

    def _main(self) -> None:
        current.set(self)
        with np.errstate(all="ignore"):  # a GPU overflows to infinity without a word
            try:
                if self.block.program.kernel(*self.block.program.args) is not None:
                    fix = "store the result in an array that it is given"
                    refuse(TypeError, "a kernel cannot return a value", fix)
            except Exception as error:
                self.block.annotate(error, self)
                raise

    @property
    def site(self) -> Site:
        """Where it is suspended."""
        return site_of(self.coroutine.gr_frame)

    def sleep(self, obstacle: Obstacle) -> None:
        """Stop until something wakes this thread."""
        self.waiting_on = obstacle
        self.block.scheduler.switch()

    # What parts and instructions call: see ptx/backend.py.

    def execute(self, instruction: Instruction, args: tuple[Any, ...]) -> Any:
        if instruction not in self.block.supported:
            self._require_supported(instruction)
        if not self.inside_part:
            args = tuple(map(self.block.program.to_part, args))
        elif not _CONVERTED.isdisjoint(map(type, args)):
            args = tuple(int(x) if type(x) in _NUMPY_INTEGERS else plain(x) for x in args)
        if self.acting_for:
            result = issue_for_all(self.acting_for, instruction, args)
        elif instruction.together == 1:
            result = instruction.model(self, *args)
        else:
            result = self._group(instruction.together).issue(self, instruction, args)
        if result is None:
            return None
        if type(result) is int or type(result) is np.int32:
            result = (int(result) - _LOWEST) % 2**32 + _LOWEST  # a register's bits, as an int32
        elif self.inside_part and self.block.trace:
            return counted(result)
        return result if self.inside_part else self.block.program.from_part(result)

    def _require_supported(self, instruction: Instruction) -> None:
        block, targets = self.block, self.block.grid.targets
        if not (able := [arch for arch in targets if arch.includes(instruction.needs)]):
            refuse(
                UnsupportedInstruction,
                instruction.missing_from(targets[0]),
                f"run this kernel on {instruction.needs}, or simulate that",
            )
        targets[:] = able
        block.supported.add(instruction)

    def _group(self, size: int) -> "Group":
        if size not in self._groups:
            self._groups[size] = self.block.group(self.index, size)
        return self._groups[size]

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for value in args:
            if not (
                isinstance(value, Part) or (type(value) is int and _LOWEST <= value <= MAX_INDEX)
            ):
                args = [self._from_kernel(value, function.__name__) for value in args]
                break
        if kwargs:
            kwargs = {key: self._from_kernel(x, function.__name__) for key, x in kwargs.items()}
        self.inside_part, self._allocations = True, 0
        self.turns += 1
        try:
            result = function(*args, **kwargs)
        except OutOfRange as error:
            name = self.block.shared.find(self.name, error.address, error.address, 1).name
            fix = "set aside enough of them, or reduce the index with %"
            self.block.fail(BadAccess, f"{name} has {error}", [(self.name, raised_at(error))], fix)
        finally:
            self.inside_part = False
        if result is None or isinstance(result, Part):
            return result
        return self.block.program.from_part(all_plain(result) if self.block.trace else result)

    def call_together(self, function: Callable[..., Any], args: tuple[Any, ...], size: int) -> Any:
        if self.acting_for:
            return function(*args)
        once = self._group(size).issue(self, as_instruction(function, size), (args,))
        return once[0] if once else function(*args)

    def _from_kernel(self, value: Any, callee: str) -> Any:
        """What a compiled part would receive: a dtype for a type, and an integer of 32 bits."""
        value = self.block.program.to_part(value)
        if type(value) is int and not _LOWEST <= value <= MAX_INDEX:
            refuse(
                BadAccess,
                f"{callee} is given {value:,}, which does not fit in 32 bits",
                "on a GPU a part would see only the low 32 bits: pass a uint64 to keep all",
            )
        return counted(value) if self.block.trace else value

    def apply(self, function: Any, value: Any, dtype: DType) -> Any:
        result = self.block.program.apply(function, plain(value), dtype)
        return counted(result) if self.block.trace and self.inside_part else result

    def allocate(self, nbytes: int, count: int, alignment: int, dtype: DType) -> int:
        shared = self.block.shared
        if shared.dynamic and shared.dynamic.shape:  # the kernel has made an array of it
            refuse(ValueError, *WITH_PARTS)
        shared.has_parts = True
        return self.buffer(nbytes, count, alignment, dtype).start

    def buffer(self, nbytes: int, count: int, alignment: int, dtype: DType) -> Buffer:
        """As when compiled: one for each line and shape in a kernel, and each call in a part."""
        site = here() if self.inside_part else here()[-1:]
        self._allocations = self._allocations + 1 if self.inside_part else 0
        key = site, self._allocations, None if self.inside_part else (nbytes, dtype)
        buffers = [  # in the whole cluster at once, so that its blocks agree on every address
            block.shared.allocate(key, site, nbytes, count, alignment, dtype)
            for block in self.block.cluster.blocks
        ]
        buffer = buffers[self.rank]
        if self.inside_part and (buffer.piece_bytes, buffer.count) != (nbytes, count):
            sizes = f"{buffer.count} × {buffer.piece_bytes:,} and {count} × {nbytes:,} bytes"
            fix = "the size and number of tiles and barriers must be constants"
            self.block.fail(BadAccess, f"{buffer.name} is both {sizes}", [(self.name, site)], fix)
        return buffer

    # What the instructions' models call: see ptx/machine.py.

    @cached_property
    def copies(self) -> Copies:
        return Copies(self)

    @cached_property
    def async_copies(self) -> AsyncCopies:
        return AsyncCopies(self)

    @cached_property
    def tcgen05(self) -> Tcgen05:
        return Tcgen05(self)

    def create_barrier(self, address: int, arrivals: int) -> None:
        name = self._barrier_name(address)
        init = Access("initialisation", self._just_me, here(), self.agent, self.clock.time)
        old = self.block.barriers.get(address)
        if not 1 <= arrivals <= MAX_COUNT:
            fix = f"a barrier counts from 1 to {MAX_COUNT:,} arrivals"
            self.block.fail(BadAccess, f"{name} is given {arrivals} arrivals", [init.actor()], fix)
        if old and self.block.checks and not self.clock.covers(old.init.agent, old.init.time):
            actors = [old.init.actor(), init.actor()]
            self.block.fail(Race, f"{name} is initialised twice", actors, "let one thread do it")
        self.block.barriers[address] = MBarrier(self.block, name, arrivals, init)
        init.fence = self._barrier_fence

    def barrier(self, address: int, rank: int | None = None) -> MBarrier:
        block = self.block if rank is None else self.block.peer(rank)
        barrier = block.barriers.get(address)
        if barrier and (
            self.clock.covers(barrier.init.agent, barrier.init.time)
            or barrier.shown
            or not block.checks
        ):
            return barrier
        user = self.name
        fix = "all call cuda.syncthreads(), and only then do the threads branch and use it"
        if block is not self.block:
            user += f" of block {self.block.name}"
            fix = "all the cluster's threads call share_barriers(), then a peer can use it"
        block.fail(
            Race,
            f"{self._barrier_name(address)} is used before its initialisation is visible",
            [*([barrier.init.actor()] if barrier else []), (f"the use by {user}", here())],
            f"one thread initialises a barrier, then {fix}",
        )

    def _barrier_name(self, address: int) -> str:
        end = address + MBARRIER_BYTES
        return self.block.shared.find(self.name, address, end, MBARRIER_BYTES).name_at(address)

    def tile(
        self, start: int, addresses: Array, dtype: DType, swizzle: int, rank: int | None = None
    ) -> Cells:
        block = self.block if rank is None else self.block.peer(rank)
        return block.shared.tile(self.name, start, addresses, dtype, swizzle)

    def read_shared(self, address: int, dtype: DType) -> Any:
        return self.read_bytes(address, dtype.itemsize, None).view(dtype)[0]

    def read_bytes(self, address: int, nbytes: int, site: Site | None) -> Array:
        buffer = self.block.shared.find(self.name, address, address + nbytes, nbytes)
        offset = address - buffer.start
        self.touch_shared(READ, buffer, offset, nbytes, site)
        return buffer.bytes[offset : offset + nbytes]

    def write_shared(self, address: int, values: Array, site: Site | None = None) -> None:
        buffer = self.block.shared.find(self.name, address, address + values.nbytes, values.nbytes)
        offset = address - buffer.start
        self.touch_shared(WRITE, buffer, offset, values.nbytes, site)
        buffer.bytes[offset : offset + values.nbytes] = values.view(np.uint8)

    def write_global(self, pointer: GlobalAddress, values: Array) -> None:
        pointer.array.reach(pointer, values.nbytes, WRITE)[:] = values.view(np.uint8)

    def read_global(self, pointer: GlobalAddress, nbytes: int) -> Array:
        return pointer.array.reach(pointer, nbytes, READ).copy()

    def new_write(self, site: Site) -> Access:
        write = Access(WRITE, self._just_me, site, self.agent, self.clock.time)
        write.fence = self._proxy_fence
        return write

    def note_unpublished(self, write: Access) -> None:
        write.fence = self._proxy_fence

    def publish(self, barriers_only: bool) -> None:
        self.clock.time += 1  # later than any barrier that this thread has already passed
        self._barrier_fence.time, self._barrier_fence = self.clock.time, NextFence()
        if not barriers_only:
            self._proxy_fence.time, self._proxy_fence = self.clock.time, NextFence()

    def meet(self, barrier: int, threads: int, waits: bool = True) -> None:
        if threads % WARP and (barrier or threads != len(self.block.threads)):
            fix = f"a barrier counts whole warps: make it a multiple of {WARP}"
            refuse(BadAccess, f"barrier {barrier} is given {threads} threads", fix)
        found = self.block.hardware_barrier(barrier, threads)
        found.require_whole_warp(self)
        found.join(self, waits)

    def meet_cluster(self, relaxed: bool) -> None:
        self.block.cluster.barrier.attend(self, relaxed)

    def wait_for_previous_kernel(self) -> None:
        self.block.cluster.previous_kernel_ended.apply(self.clock)

    def require_previous_kernel_ended(self) -> None:
        block = self.block
        if (
            block.grid.overlap
            and block.checks
            and not self.clock.covers(block.cluster.previous_kernel, 1)
        ):
            refuse(
                Race,
                "global memory is used while the kernel before this one may still be using it",
                "a launch with overlap=True starts early: call wait_for_previous_kernel() first",
            )

    def fence(self, whole_device: bool) -> None:
        """`threadfence`: with atomics, it orders this thread's accesses, in its block or in all."""
        self.block.cluster.fences.fence(self, whole_device)

    def count_product(self, m: int, n: int, k: int, dtype: DType) -> None:
        if self.block.trace:
            self.block.trace.note_product(m * n * k, 8 * dtype.itemsize)

    def count_operations(self, count: int) -> None:
        if self.block.trace:
            threads = self.acting_for.size if self.acting_for else 1
            self.block.trace.operations["ordinary"] += count * threads

    def count_special(self) -> None:
        """A division or a function of `math`. Only a dry run counts them."""

    def settle(self, registers: Any) -> Any:
        return (
            registers.settled(self.index % WARPGROUP) if type(registers) is Promise else registers
        )

    # Bookkeeping for ordinary loads and stores.

    def touch_shared(
        self, kind: str, buffer: Buffer, offset: int, nbytes: int, warp_site: Site | None = None
    ) -> None:
        """`warp_site` is given by an instruction that counts its own bank conflicts."""
        history, trace = buffer.history, self.block.trace
        if kind != READ:
            before = buffer.bytes[offset : offset + nbytes].tobytes() if kind == ATOMIC else None
            self._note_change(kind, (self.block.number, buffer.start + offset), before)
        site = warp_site or (here() if history or trace else ())
        if history:
            access = Access(kind, self._just_me, site, self.agent, self.clock.time)
            access.cluster = self.block.cluster.number
            plain = history.read_one if kind == READ else history.write_one
            for index in history.entries(offset, nbytes):
                (history.update_one if kind == ATOMIC else plain)(index, access, self.clock)
            if kind == WRITE:
                self.note_unpublished(access)
            elif kind == ATOMIC:
                self.block.cluster.fences.atomic(
                    self, (self.block.number, buffer.start + offset), site
                )
        if trace:
            trace.bytes["shared_read" if kind == READ else "shared_written"] += nbytes
            if not warp_site:
                span = buffer.start + offset, nbytes
                trace.note_shared(site, self.block.number, self.index, span)

    def touch_global(self, kind: str, array: Argument, address: Any, nbytes: int) -> None:
        """`nbytes` at a host address inside `array`, or at each of an array of addresses."""
        block, many = self.block, type(address) is np.ndarray
        site = here() if block.trace or block.checks else ()
        if block.trace:
            spans = [(at, nbytes) for at in (address.ravel().tolist() if many else [int(address)])]
            block.trace.note_global(site, array, kind == READ, spans, block.number, self.index)
        if kind != READ:
            self._note_change(
                kind, address, _bytes_at(array, address, nbytes) if kind == ATOMIC else None
            )
        if block.checks:
            self.require_previous_kernel_ended()
            access = Access(kind, self._just_me, site, self.agent, self.clock.time)
            block.grid.memory.touch(
                block, access, self.clock, address if many else int(address), nbytes
            )
            if kind == ATOMIC:
                block.cluster.fences.atomic(self, address, site)

    def _note_change(self, kind: str, element: Any, before: bytes | None) -> None:
        """An atomic that finds what the last one on its element found is only polling."""
        cluster = self.block.cluster
        if kind == ATOMIC:
            if cluster.last_found.get(element) == before:
                cluster.polls += 1
                return
            cluster.last_found[element] = before
        cluster.changes += 1

"""One block: its threads, its shared memory and its barriers."""

import math
import random
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from matmul_book.errors import BadAccess, KernelError, Race
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import Architecture
from matmul_book.ptx.instruction import Instruction
from matmul_book.simulator.diagnosis import diagnosis, refuse
from matmul_book.simulator.machine.barriers import HardwareBarrier, MBarrier
from matmul_book.simulator.machine.fences import Released
from matmul_book.simulator.machine.global_memory import GlobalMemory
from matmul_book.simulator.machine.groups import Group, RegisterPool
from matmul_book.simulator.machine.ordering import COPY, LOAD, MMA, STORE, Access
from matmul_book.simulator.machine.shared import SharedMemory
from matmul_book.simulator.machine.tensor_memory import TensorMemory
from matmul_book.simulator.machine.thread import Thread
from matmul_book.simulator.source import Site, here, lines_of, raised_at
from matmul_book.simulator.trace import Trace

if TYPE_CHECKING:
    from matmul_book.simulator.machine.cluster import Cluster

_MAX_AGENTS = 512  # beside the threads: mbarriers, and each warpgroup's tensor cores
_HARDWARE_BARRIERS = 16
_STAY = (
    "a block must stay until it knows that its peers have finished with it: have the producer "
    "call pipe.drain(steps) at its end, or all threads call sync_cluster()"
)
_BEFORE_EXIT = {
    LOAD: "wait on the load's barrier before the block ends",
    STORE: "the storing thread must commit the store and call wait_for_stores(0) before it ends",
    MMA: "commit the wgmma and wait for it before the block ends",
    COPY: "each thread must commit its copies and call wait_for_copies(0) before it ends",
}


class Dim3(NamedTuple):
    x: int
    y: int
    z: int

    def points(self) -> Iterable["Dim3"]:
        """In the hardware's order: x fastest."""
        return (Dim3(x, y, z) for z in range(self.z) for y in range(self.y) for x in range(self.x))


class Program(NamedTuple):
    """All that the machine needs of the language in which a kernel is written."""

    kernel: Callable[..., None]
    args: tuple[Any, ...]
    to_part: Callable[[Any], Any]  # one of the kernel's values, as a part or instruction gets it
    from_part: Callable[[Any], Any]  # and the way back
    bind_part: Callable[[Any], Callable[..., Any]]  # a reader's part, with the GPU's arithmetic
    apply: Callable[[Any, Any, DType], Any]  # runs a `UserFunction` on one number


class Grid(NamedTuple):
    """What all the blocks of a launch have in common."""

    program: Program
    grid_dim: Dim3
    block_dim: Dim3
    arch: Architecture
    checks: bool
    trace: Trace | None
    random: random.Random
    tick: Callable[[], Any]
    overlap: bool
    shared_bytes: int  # of dynamic shared memory
    memory: GlobalMemory
    released: Released
    targets: list[Architecture]  # those that have every instruction issued so far
    by_numba: bool = False  # it was started as `kernel[grid, block](...)`

    @property
    def agents(self) -> int:
        """How much of a clock each block has."""
        return math.prod(self.block_dim) + _MAX_AGENTS


class Block:
    def __init__(self, cluster: "Cluster", rank: int, number: int, xyz: Dim3) -> None:
        grid = cluster.grid
        self.cluster: Cluster = cluster
        self.grid: Grid = grid
        self.xyz: Dim3 = xyz
        self.rank, self.number = rank, number
        self.program = grid.program
        self.arch: Architecture = grid.arch
        self.checks, self.trace = grid.checks, grid.trace
        self.name = str(
            xyz.x if grid.grid_dim[1:] == (1, 1) else tuple(xyz[: 2 + (grid.grid_dim.z > 1)])
        )
        self.blank_clock, self.scheduler = cluster.blank_clock, cluster.scheduler
        self.wake, self.later = cluster.wake, cluster.later
        self.first_agent = rank * grid.agents
        self.threads = [Thread(self, i, point) for i, point in enumerate(grid.block_dim.points())]
        self._agents = len(self.threads)
        self.shared = SharedMemory(self)
        self.tensor_memory = TensorMemory(self)
        self.register_pool = RegisterPool(self)
        self.barriers: dict[int, MBarrier] = {}
        self.supported: set[Instruction] = set()
        self.unfinished: dict[object, tuple[Access, str]] = {}  # the newest work of each queue
        self.arrays: dict[object, Any] = {}
        self.sent: dict[object, tuple[Access, Block]] = {}  # the newest multicast to each barrier
        self._visits: dict[int, tuple[Access, str]] = {}  # the newest from a peer, by its agent
        self._groups: dict[tuple[int, int], Group] = {}
        self._hardware_barriers: dict[object, HardwareBarrier] = {}

    @property
    def ended(self) -> bool:
        return all(thread.coroutine.dead for thread in self.threads)

    def peer(self, rank: int) -> "Block":
        """The block of this rank in the cluster."""
        blocks = self.cluster.blocks
        if not 0 <= rank < len(blocks):
            refuse(
                BadAccess,
                f"a cluster of {len(blocks)} has no block of rank {rank}",
                "ranks count from 0: launch with Launch(..., cluster=n), and use the same n in "
                "the kernel",
            )
        return blocks[rank]

    def receive(self, visit: Access, name: str) -> None:
        """A peer reaches into this block's shared memory, which must stay until that is over."""
        if self.checks and self.ended:
            self._left_early(visit, name)
        self._visits[visit.agent] = visit, name

    def _left_early(self, visit: Access, name: str) -> NoReturn:
        self.fail(
            Race,
            f"the block ends, and gives up its shared memory, while block {visit.origin} may "
            f"still need {name}",
            [visit.actor()],
            _STAY,
        )

    def _has_seen_end(self, access: Access) -> bool:
        return any(thread.clock.covers(access.agent, access.time) for thread in self.threads)

    def check_it_could_end(self) -> None:
        self.tensor_memory.check_all_freed()
        for visit, name in self._visits.values():
            if not self._has_seen_end(visit):
                self._left_early(visit, name)
        for load, peer in self.sent.values():
            if not self._has_seen_end(load):
                self.fail(
                    Race,
                    f"the block ends while its multicast may still be on its way to block "
                    f"{peer.name}",
                    [load.actor()],
                    _STAY,
                )
        for access, name in self.unfinished.values():
            if not self._has_seen_end(access):
                self.fail(
                    Race,
                    f"the block ends, and gives up its shared memory, while a {access.kind} may "
                    f"still be using {name}",
                    [access.actor()],
                    _BEFORE_EXIT[access.kind],
                )

    def new_agent(self) -> int:
        if self._agents == self.grid.agents:
            raise ValueError(f"the simulator follows at most {_MAX_AGENTS} mbarriers in a block")
        self._agents += 1
        return self.first_agent + self._agents - 1

    def group(self, index: int, size: int) -> Group:
        key = index // size, size
        if key not in self._groups:
            self._groups[key] = Group(self, index - index % size, size)
        return self._groups[key]

    def hardware_barrier(self, barrier: int, size: int) -> HardwareBarrier:
        """The hardware barrier of this number."""
        found = self._hardware_barriers.get(barrier)
        name = f"named barrier {barrier}" if barrier else "syncthreads"
        fix = "give each set of threads a barrier of its own, from 1 to 15"
        if not 0 <= barrier < _HARDWARE_BARRIERS:
            refuse(BadAccess, f"there is no {name}", fix)
        if found and found.present and found.size != size:
            refuse(BadAccess, f"{name} is in use for another number of threads", fix)
        return self.barrier_of(barrier, name, size)

    def barrier_of(self, key: object, name: str, size: int) -> HardwareBarrier:
        if key not in self._hardware_barriers or self._hardware_barriers[key].size != size:
            self._hardware_barriers[key] = HardwareBarrier(self, name, size)
        return self._hardware_barriers[key]

    def log(self, kind: str, target: str, thread: int | None, site: Site | None = None) -> None:
        if self.trace:
            self.trace.log(self.number, kind, target, thread, here() if site is None else site)

    def count(self, **nbytes: int) -> None:
        if self.trace:
            for counter, more in nbytes.items():
                self.trace.bytes[counter] += more

    def fail(
        self, kind: type[KernelError], problem: str, actors: Iterable[tuple[str, Site]], fix: str
    ) -> NoReturn:
        actors = list(actors)
        for who, site in actors if kind is Race else ():
            self.log("race", ", at ".join([who, *map(str, lines_of(site)[:1])]), None, ())
        raise kind(diagnosis(self.name, problem, actors, fix))

    def annotate(self, error: Exception, thread: Thread) -> None:
        if isinstance(error, KernelError):
            return
        error.add_note(f"Raised in block {self.name}, by {thread.name}.")
        # A notebook shows these lines in place of the simulator's own call stack.
        lines = [f"  {line}  {line.text}" for line in lines_of(raised_at(error))]
        shown = [f"{type(error).__name__}: {error}", *lines, *error.__notes__]
        vars(error).setdefault("_render_traceback_", shown.copy)

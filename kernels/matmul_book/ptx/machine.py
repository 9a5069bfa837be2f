"""The machine that the instructions' models talk to. The simulator builds one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from matmul_book.layouts.descriptors import InstructionDescriptor
from matmul_book.layouts.dtypes import DType

Array = NDArray[Any]


class Cells(Protocol):
    """Some elements of shared memory."""

    nbytes: int

    def get(self) -> Array: ...
    def set(self, values: Array) -> None: ...


class MBarrier(Protocol):
    def expect(self, thread: Any, nbytes: int) -> None:
        """The phase cannot end until copies have delivered `nbytes` more."""

    def arrive(self, thread: Any) -> None:
        """One arrival fewer is pending."""

    def wait(self, thread: Any, parity: int) -> None:
        """Sleep for as long as the phase in progress has this parity."""


class Queue(Protocol):
    """Asynchronous work that is waited for in groups, oldest first."""

    def commit(self) -> None:
        """Close a group: all that was started since the last commit."""

    def wait(self, pending: int) -> None:
        """Sleep until at most the `pending` newest groups are unfinished."""


class Copies(Queue, Protocol):
    """One thread's TMA copies."""

    def start_load(
        self, cells: Cells, tensor_map: Any, along: int, across: int, barrier: Any
    ) -> None:
        """Some time later, `cells.set(tensor_map.read_box(along, across))`; then tell `barrier`."""

    def start_multicast(
        self, targets: list[tuple[Cells, Any]], tensor_map: Any, along: int, across: int
    ) -> None:
        """`start_load`, for each (cells, barrier) of several blocks."""

    def start_store(self, cells: Cells, tensor_map: Any, along: int, across: int) -> None:
        """Some time later, `tensor_map.write_box(along, across, cells.get())`."""


class AsyncCopies(Queue, Protocol):
    """One thread's `cp.async` copies."""

    def start(self, address: int, data: Array) -> None:
        """Some time later, these 16 bytes are at this address in shared memory."""


class Operand(Protocol):
    """A wgmma's A, in registers."""

    words: Array  # a row for each thread


class TensorCores(Queue, Protocol):
    """One warpgroup's wgmmas."""

    def fence(self) -> None: ...
    def written(self, words: Any) -> Operand:
        """The threads write these words, a row each, to registers that a wgmma will read."""

    def take(self, words: list[Any]) -> Operand:
        """What each thread has for A: the result of `written`, or bare numbers."""

    def start(
        self,
        registers: list[Any],
        a: Cells | Operand,
        b: Cells,
        compute: Callable[..., Array],
        sums: DType,
        accumulate: bool,
    ) -> Any:
        """Some time later, the registers become `compute(registers)`, one row a thread."""


class Tcgen05(Protocol):
    """One thread's tcgen05 instructions."""

    def decode(self, descriptor: int) -> InstructionDescriptor: ...
    def operand(self, which: str, bits: int, size: int, dtype: DType, k_major: bool) -> Cells:
        """What the descriptor `bits` points to, as (`size`, 16 of K)."""

    def start(
        self,
        address: int,
        form: InstructionDescriptor,
        a: Cells,
        b: Cells,
        accumulate: bool,
        compute: Callable[[Array], None],
    ) -> None:
        """Some time later, `compute` changes the columns of tensor memory at `address`."""

    def commit(self, barrier: Any) -> None: ...
    def wait_for_loads(self) -> None: ...
    def fence_before(self) -> None: ...
    def fence_after(self) -> None: ...


class TensorMemory(Protocol):
    """A block's. Each method takes the warp that asks."""

    def allocate(self, warp: Any, count: int) -> int: ...
    def relinquish(self, warp: Any) -> None: ...
    def free(self, warp: Any, address: int, count: int) -> None: ...
    def load(self, warp: Any, address: int, lanes: Array, columns: Array) -> Array:
        """The numbers at these distances from `address`."""


class Thread(Protocol):
    x: int
    rank: int  # of its block, in the cluster

    @property
    def copies(self) -> Copies: ...
    @property
    def async_copies(self) -> AsyncCopies: ...
    @property
    def tcgen05(self) -> Tcgen05: ...
    def barrier(self, address: int, rank: int | None = None) -> MBarrier:
        """The barrier at `address`: in this block, or in the cluster's block of this rank."""

    def create_barrier(self, address: int, arrivals: int) -> None: ...
    def tile(
        self, start: int, addresses: Array, dtype: DType, swizzle: int, rank: int | None = None
    ) -> Cells:
        """The elements at `addresses`, of a tile that begins at `start`."""

    def read_shared(self, address: int, dtype: DType) -> Any: ...
    def write_shared(self, address: int, values: Array) -> None: ...
    def read_global(self, pointer: Any, nbytes: int) -> Array: ...
    def write_global(self, pointer: Any, values: Array) -> None: ...
    def publish(self, barriers_only: bool) -> None:
        """Let TMA and wgmma see what this thread has written to shared memory so far."""

    def meet(self, barrier: int, threads: int, waits: bool = True) -> None:
        """Come to the hardware barrier of this number; if it `waits`, until `threads` have."""

    def meet_cluster(self, relaxed: bool) -> None:
        """Sleep until all the threads of the cluster have come. `relaxed` orders no memory."""

    def wait_for_previous_kernel(self) -> None:
        """From now on this thread may touch global memory, and so may any that hears from it."""

    def count_product(self, m: int, n: int, k: int, dtype: DType) -> None:
        """For a trace: a product on the tensor cores."""

    def count_operations(self, count: int) -> None:
        """For a trace: arithmetic on floats."""

    def settle(self, registers: Any) -> Any:
        """The numbers in a wgmma's registers if it has been waited for, else still the promise."""


class Group(Protocol):
    """A warp or a warpgroup."""

    @property
    def threads(self) -> Sequence[Thread]: ...
    @property
    def tensor_cores(self) -> TensorCores: ...
    @property
    def tensor_memory(self) -> TensorMemory: ...
    def operand(self, descriptor: int, addresses: Array, dtype: DType) -> Cells: ...
    def read_rows(self, addresses: list[int], nbytes: int) -> Array:
        """Read rows of `nbytes` from shared memory in one go. Lane i gives row i's address."""

    def sync(self) -> None:
        """Each of the threads learns all that the others have done."""

    def write_rows(self, addresses: list[int], rows: Array) -> None:
        """Write rows of 16 bytes to shared memory in one go. Lane i gives row i's address."""

    def resize_registers(self, count: int, grow: bool) -> None:
        """Give registers to the block's pool, or sleep until the pool can supply them."""

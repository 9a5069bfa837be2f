"""Where a call allocates, copies and launches: on a GPU's stream, or on the host."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from matmul_book.dispatch.operands import Operand
from matmul_book.general.tuning import Choice
from matmul_book.gpu.probe import Gpu, find_gpu
from matmul_book.ladder.versions import Version
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.strides import Strided, may_overlap
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.workspace import Workspace as HostWorkspace

if TYPE_CHECKING:
    from matmul_book.gpu.replay import Tape
    from matmul_book.gpu.workspace import Workspace as GpuWorkspace


class Workspace(Protocol):
    @property
    def arch(self) -> Architecture: ...
    @property
    def multiprocessors(self) -> int: ...
    def holds(self, matrix: Strided) -> bool: ...
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Strided: ...
    def copy(self, target: Strided, source: Strided) -> None: ...
    def zero(self, target: Strided) -> None: ...
    def run(self, launch: Launch) -> None: ...
    def fill(self, whole: Strided, source: Strided) -> None:
        """Copy into the first columns of `whole`, a new array whose others may be overwritten."""


@dataclass(frozen=True)
class Unpoisoned:
    """A version to be timed: the call starts its kernel and no other."""

    version: str | Version | Choice | None


def poisons(version: object) -> bool:
    """Whether a call fills its result and its scratch arrays with NaN before the kernel starts.

    New memory often holds the last result, which a kernel of the reader's could leave there and so
    seem right. The book's own kernels are tested for that, and do not pay for it.
    """
    return isinstance(version, Choice) or (isinstance(version, Version) and version.is_changed)


@contextmanager
def workspace_for(
    gpu: Gpu | None,
    out: Operand,
    inputs: Sequence[Operand],
    debug: bool = False,
    tape: "Tape | None" = None,
    poison: bool = False,
) -> Iterator[Workspace]:
    """Work goes on `out`'s stream. The inputs' streams come before it, and go on after it."""
    with ExitStack() as stack:
        space: Any = None
        if gpu or out.library:
            card = gpu or find_gpu(out.device)
            space = stack.enter_context(on_stream_of(out, inputs, card, debug, tape))
        if not gpu:
            space = HostWorkspace(bridge=space)
        if poison:
            space.poison = 0x80 if out.view.dtype.kind == "i" else 0xFF  # nearly -2**31, or NaN
            if space.holds(out.view) and not any(may_overlap(out.view, x.view) for x in inputs):
                space.set_bytes(out.view, space.poison)
        yield space


@contextmanager
def on_stream_of(
    out: Operand,
    inputs: Sequence[Operand],
    gpu: Gpu,
    debug: bool = False,
    tape: "Tape | None" = None,
) -> Iterator["GpuWorkspace"]:
    from matmul_book.gpu import driver, workspace

    stream, others, kept = 0, set[int](), list[Any]()

    def scratch(nbytes: int) -> tuple[int, Any]:
        assert out.library
        address, memory = out.library.scratch(out.given, nbytes)
        kept.append(memory)
        return address, None

    if out.library:
        stream = out.library.stream(out.given)
        others = {out.library.stream(operand.given) for operand in inputs} - {stream}
    space = workspace.Workspace(gpu, stream, scratch if out.library else None, debug, tape)
    for other in others:
        driver.order_after(gpu.ordinal, stream, other)
    try:
        yield space
    finally:
        # Compiling leaves cycles that hold the call's views until the next garbage collection.
        # That is too late for a graph, which must capture each free along with its allocation.
        kept.clear()
    for other in others:
        driver.order_after(gpu.ordinal, other, stream)

"""The host's fast path: a call on GPU arrays that is like an earlier one replays its launches.

Two calls are alike if they have the same options, and their arrays have the same shapes, strides,
types, device and alignment. Then every check would pass and every decision come out as before,
so long as the globals that were read have not changed. Their `numbers` may differ: those are
written into the launches, as the arrays' addresses are.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from matmul_book.dispatch.operands import Array, Operand
from matmul_book.dispatch.workspaces import Workspace, poisons, workspace_for
from matmul_book.gpu.libraries import Library, library_of
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.strides import reach
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.ptx.reach import Reach

if TYPE_CHECKING:
    from matmul_book.gpu.replay import Numbers, Replay, Tape

_MOST_KEPT = 1024


@dataclass(slots=True)
class Call:
    library: Library
    key: tuple[Any, ...]  # the options; then for each array, None, or its signature and alignment
    arrays: list[Any]  # those that were given
    addresses: list[int]
    numbers: Sequence[Any]


@dataclass(slots=True)
class Plan:
    """How to repeat a call."""

    replay: "Replay"
    written: Sequence[int]  # which of the given arrays. The first one's stream is the call's.
    make_out: Callable[[Any], Any] | None = None  # for a result that is not among them
    apart: Sequence[tuple[int, int, int]] = ()  # see `distances`
    convert: Callable[..., "Numbers"] | None = None  # the call's numbers, for the kernels
    reaches: Sequence[Reach] = ()  # it holds while these are current


known: dict[Hashable, Any] = {}  # a `Plan` for each call's key; and `lengths` has keys of its own


def describe(
    arrays: Sequence[Array | None], options: object, numbers: tuple[Any, ...] = ()
) -> Call | None:
    """None if the call is not on one library's GPU arrays. Some arrays may be None."""
    library, usual = library_of(arrays[0]), type(arrays[0])
    if library is None:
        return None
    key: list[Any] = [options]
    given, addresses = [], []
    try:
        for array in arrays:
            if array is None:
                key.append(None)
            elif type(array) is usual or library_of(array) is library:
                address = library.pointer(array)
                key += library.signature(array), address % CHUNK if address else None
                given.append(array)
                addresses.append(address)
            else:
                return None
        hash(options)
    except (TypeError, RuntimeError):  # the checks of the full path will say what is wrong
        return None
    return Call(library, tuple(key), given, addresses, numbers)


def repeat(call: Call, otherwise: Callable[[Call], Plan | None] | None = None) -> Any:
    """Run a call from its plan, and return the first array written. With no plan, return None."""
    plan = known.get(call.key) or (otherwise and otherwise(call))
    if plan is None:
        return None
    for read in plan.reaches:
        if not read.is_current():
            return None
    library, arrays, addresses, numbers = call.library, call.arrays, call.addresses, call.numbers
    if numbers and plan.convert:
        numbers = plan.convert(*numbers)
    if plan.make_out:
        out = plan.make_out(arrays[0])
        addresses.append(address := library.pointer(out))
        if not address:  # as under PyTorch's FakeTensorMode
            return None
    elif plan.apart and _overlaps(plan.apart, addresses):
        return None
    else:
        out = arrays[plan.written[0] if plan.written else 0]
        for i in plan.written:
            library.note_write(arrays[i])
    plan.replay.run(addresses, numbers, library.stream(out), library.scratch, out)
    return out


def perform(
    call: Call | None,
    gpu: Gpu | None,
    inputs: list[Operand],
    out: Operand,
    work: Callable[[Workspace], None],
    version: object = None,
    debug: bool = False,
    numbers: "Numbers" = (),
    convert: Callable[..., "Numbers"] | None = None,
) -> bool:
    """Do a call's `work`, which writes all of `out`. Returns whether the next can repeat it.

    Args:
        call: Its arrays are the `inputs` and then `out`, unless the call has made that itself.
        gpu: None for the simulator.
        version: The one that the caller asked for, if any.
        numbers: What `convert` makes of the call's: the very scalars that `work` passes on.
    """
    tape = None
    if call and gpu:
        from matmul_book.gpu.replay import Tape

        tape = Tape(reaches=None if version is None else [])  # the default reads no reader's global
    with workspace_for(gpu, out, inputs, debug, tape, poisons(version)) as space:
        work(space)
    out.note_write()
    if not (call and tape):
        return False
    operands, made = [*inputs, out], len(call.arrays) == len(inputs)
    apart = distances([reach(operand.view) for operand in operands])
    if _overlaps(apart, [call.library.pointer(operand.given) for operand in operands]):
        return False  # this call went through a copy, which the next may not need
    make_out = call.library.maker(out.given, out.view.shape, out.view.dtype) if made else None
    rest = {"make_out": make_out, "apart": apart, "convert": convert}
    return remember(call, tape, operands, [len(inputs)], numbers, **rest)


def remember(
    call: Call,
    tape: "Tape",
    operands: Sequence[Operand],
    written: Sequence[int],
    numbers: "Numbers" = (),
    **rest: Any,
) -> bool:
    """Keep a `Plan`, unless the arrays are on several streams, which only the full path orders."""
    from matmul_book.gpu.replay import Replay

    if len({call.library.stream(operand.given) for operand in operands}) > 1:
        return False
    replay = Replay.of(tape, [cast(DeviceArray, operand.view) for operand in operands], numbers)
    keep(call.key, Plan(replay, written, reaches=list(dict.fromkeys(tape.reaches or ())), **rest))
    return True


def keep(key: Hashable, value: object) -> None:
    if len(known) >= _MOST_KEPT:
        known.clear()
    known[key] = value


def forget() -> None:
    """Plan every call afresh. Needed only if the package is told that the card has changed."""
    known.clear()


def distances(reaches: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """(i, low, high): array i meets the last if low < its address - the last one's < high."""
    *inputs, (start, end) = reaches
    return [(i, start - last, end - first) for i, (first, last) in enumerate(inputs)]


def _overlaps(apart: Sequence[tuple[int, int, int]], addresses: list[int]) -> bool:
    for i, low, high in apart:  # noqa: SIM110 (a generator costs more than the loop)
        if low < addresses[i] - addresses[-1] < high:
            return True
    return False

"""The host's fast path: a call on GPU arrays that is like an earlier one replays its launches.

Two calls are alike if they have the same options, and their arrays have the same shapes, strides,
types, device and alignment. Then every check would pass and every decision come out as before.
Their `factors` may differ: those are checked, and written into the launches. If A has
another number of rows, `lengths` makes the launches, and those are then replayed in their turn.
"""

import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from matmul_book.dispatch.gemm import factors
from matmul_book.dispatch.operands import Operand
from matmul_book.general.problem import Problem
from matmul_book.gpu.libraries import Library, library_of
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.strides import reach
from matmul_book.layouts.swizzle import CHUNK

if TYPE_CHECKING:
    from matmul_book.dispatch.gemm.lengths import LinearLayer
    from matmul_book.gpu.replay import Replay, Tape

_MOST_KEPT = 1024


class _Known(NamedTuple):
    replay: "Replay"
    make_out: Callable[[Any], Any] | None
    apart: list[tuple[int, int, int]]  # input i meets `out` if low < its address - out's < high
    dtype: DType  # of the epilogue


class Call(NamedTuple):
    library: Library
    key: tuple[Any, ...]  # the options; then for each array, None, or its signature and alignment
    arrays: list[Any]  # those that were given, with `out` last
    addresses: list[int]
    numbers: tuple[Any, ...]  # for `factors.rounded`


_known: dict[Hashable, _Known] = {}
_layers: dict[Hashable, "LinearLayer"] = {}


def new_tape() -> "Tape":
    from matmul_book.gpu.replay import Tape

    return Tape()


def describe(
    arrays: tuple[Any, ...], options: tuple[Any, ...], numbers: tuple[Any, ...] = ()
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


def repeat(call: Call) -> Any | None:
    """The call's result, if one like it has been remembered."""
    library, key, arrays, addresses, numbers = call
    known = _known.get(key) or _at_a_new_length(call)
    if known is None:
        return None
    replay, make_out, apart, dtype = known
    rounded = factors.rounded(dtype, *numbers) if numbers else ()
    if make_out:
        out = make_out(arrays[0])
        addresses.append(address := library.pointer(out))
        if not address:  # as under PyTorch's FakeTensorMode
            return None
    else:
        out = arrays[-1]
        if _overlaps(apart, addresses):
            return None
        library.note_write(out)
    replay.run(addresses, rounded, library.stream(out), library.scratch, out)
    return out


def _overlaps(apart: list[tuple[int, int, int]], addresses: list[int]) -> bool:
    for i, low, high in apart:  # noqa: SIM110 (a generator costs more than the loop)
        if low < addresses[i] - addresses[-1] < high:
            return True
    return False


def remember(
    call: Call, problem: Problem | None, inputs: list[Operand], out: Operand, tape: "Tape"
) -> bool:
    """Keep what a call did, if it can be done again. `inputs` are as in `describe`, but `out`."""
    from matmul_book.gpu.replay import Replay

    library, views = call.library, [cast(DeviceArray, x.view) for x in (*inputs, out)]
    apart = _apart([reach(view) for view in views])
    streams = {library.stream(operand.given) for operand in (*inputs, out)}
    if len(streams) > 1 or _overlaps(apart, [view.pointer for view in views]):
        return False
    made = len(call.arrays) == len(inputs)
    make_out = library.maker(out.given, out.view.shape, out.view.dtype) if made else None
    rounded = (problem.alpha, problem.beta) if problem and call.numbers else ()
    replay = Replay.of(tape, views, rounded, library.device(out.given))
    dtype = problem.epilogue_dtype if problem else out.view.dtype
    _keep(call, _Known(replay, make_out, apart, dtype))
    return True


def remember_layer(
    call: Call, problem: Problem, inputs: list[Operand], out: Operand, gpu: Gpu
) -> None:
    """Keep a call of the default path, as the pattern for those with other lengths of A."""
    from matmul_book.dispatch.gemm.lengths import LinearLayer

    key, _, long = _without_m(call.key)
    if key and key not in _layers and len(inputs[1].view.shape) == 2:
        views = [cast(DeviceArray, x.view) for x in (*inputs, out)]
        if len(_layers) >= _MOST_KEPT:
            _layers.clear()
        long += [True] * (len(views) - len(long))  # an `out` that the call made
        _layers[key] = LinearLayer(problem, views, long, gpu)


def _at_a_new_length(call: Call) -> _Known | None:
    key, m, _ = _without_m(call.key)
    layer, a = _layers.get(key), call.arrays[0]
    if not layer or not (replay := layer.replay(m, call.addresses[0])):
        return None
    if len(call.arrays) < layer.arrays:
        make_out = call.library.maker(a, (*a.shape[:-1], layer.n), layer.out_dtype)
        return _keep(call, _Known(replay, make_out, [], layer.epilogue_dtype))
    return _keep(call, _Known(replay, None, _apart(layer.reaches(m)), layer.epilogue_dtype))


def _without_m(key: tuple[Any, ...]) -> tuple[tuple[Any, ...] | None, int, list[bool]]:
    """A call's key without M, or None if it has no such key; M; and which arrays have M rows."""
    leading, rest, long = key[1][0][:-1], list(key), list[bool]()
    m, place = math.prod(leading), 1
    while place < len(key):
        if key[place] is None:
            place += 1
            continue
        shape, strides, *others = key[place]
        long.append(len(long) != 1 and shape[:-1] == leading)  # the second is B
        if long[-1]:
            if any(strides[i] != strides[i + 1] * shape[i + 1] for i in range(len(shape) - 2)):
                return None, m, long
            rest[place] = len(shape), shape[-1:], strides[-2:], *others
        place += 2
    return tuple(rest) if m > 1 else None, m, long


def _apart(reaches: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    *inputs, (start, end) = reaches
    return [(i, start - last, end - first) for i, (first, last) in enumerate(inputs)]


def _keep(call: Call, known: _Known) -> _Known:
    if len(_known) >= _MOST_KEPT:
        _known.clear()
    _known[call.key] = known
    return known


def forget() -> None:
    """Plan every call afresh. Needed only if the package is told that the card has changed."""
    _known.clear()
    _layers.clear()

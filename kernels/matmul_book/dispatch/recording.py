"""Finds whether an operator's launches follow from its arguments' shapes, so that they can repeat.

A replay does not call the function. So the function is called once more, in a way that stops it
if it looks at an array's values or address, or works on an array in any way but by its launches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from matmul_book.dispatch import launches, replay
from matmul_book.dispatch.operands import Operand
from matmul_book.gpu.libraries import library_of
from matmul_book.gpu.matrix import DeviceArray, Owner
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.strides import viewed
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.origins import module_of
from matmul_book.ptx.reach import Reach

if TYPE_CHECKING:
    from matmul_book.gpu.launch import Prepared

_FOREIGN = "it uses an array that is not an argument by itself: pass it as one"
_SEEN, REFUSED = None, False  # in the place of a plan
_CHANGING = "random.", "numpy.random.", "secrets.", "uuid.", "time.", "datetime."
_PLAIN = type(None), int, float, str, np.generic, np.dtype


class Unrepeatable(Exception):
    """The message says why, and how to mend it."""


@dataclass
class Origins:
    """Which argument or scratch array each array is a view of."""

    scratch: list[DeviceArray] = field(default_factory=list)
    zeroed: list[Any] = field(default_factory=list)  # the library's arrays
    _owners: dict[int, tuple[object, Owner]] = field(default_factory=dict)

    def add(self, array: object, owner: Owner) -> None:
        self._owners[id(array)] = array, owner  # alive, so that no other takes its id

    def owner_of(self, array: object) -> Owner:
        if id(array) not in self._owners:
            raise Unrepeatable(_FOREIGN)
        return self._owners[id(array)][1]

    def traced_back(self, name: str, view: DeviceArray) -> DeviceArray:
        return replace(view, owner=self.owner_of(view.owner.memory))


def reaches_to_watch(
    call: replay.Call | None, others: Sequence[object], reach: Reach
) -> list[Reach] | None:
    """All that a function reads, walked before it runs. None if this call is not to be recorded.

    Args:
        others: Its arguments that are no arrays.
        reach: Of the function itself.
    """
    if call is None:
        raise Unrepeatable("an argument has no hash: use numbers, tuples and frozen dataclasses")
    if replay.known.get(call.key) is REFUSED:
        return None
    if call.key not in replay.known and any(type(x) in launches.NUMBERS for x in others):
        replay.keep(call.key, _SEEN)  # as with a falling rate, it may never come again
        return None
    objects = [x for x in others if not isinstance(x, _PLAIN)]
    reaches = [reach, Reach(*objects)] if objects else [reach]
    if name := next(filter(None, map(array_in, reaches)), None):
        raise Unrepeatable(f"it uses the array {name}: pass that as an argument by itself")
    for name, value in (pair for each in reaches for pair in each.values):
        if f"{module_of(value)}.".startswith(_CHANGING):
            raise Unrepeatable(f"{name} may give a new value each time: pass the value in")
    return reaches


def array_in(reach: Reach) -> str | None:
    """The name by which a library's array is read, whose values the walk cannot watch."""
    found = (name for name, x in reach.values if library_of(x) or isinstance(x, DeviceArray))
    return next(filter(None, found), "inside another value" if reach.arrays else None)


def remember(
    call: replay.Call,
    function: Callable[[dict[str, Any]], list[Launch]],
    operands: list[Operand],
    written: list[int],
    made: list[Launch],
    reaches: list[Reach],
) -> None:
    """Keep a plan for calls like this one, for which `function` has just `made` these launches.

    `function` takes arrays by name, to use in place of the call's.
    """
    from matmul_book.gpu.compiler.compile import reach_of
    from matmul_book.gpu.launch import load
    from matmul_book.gpu.replay import Tape

    if not all(reach.is_current() for reach in reaches):
        if replay.known.get(call.key, ...) is _SEEN:  # once may only be a cache filling
            raise Unrepeatable("it changes a value that it reads: pass the value in")
        replay.keep(call.key, _SEEN)
        return
    if len(call.arrays) != len(operands):
        raise Unrepeatable(_FOREIGN)
    gpu, origins = launches.gpu_of(operands), Origins()
    try:
        zeroing, again = _without_values(function, operands, origins, gpu)
    except Unrepeatable:
        raise
    except Exception as error:  # it has just run on the arrays themselves
        raise Unrepeatable(f"it needs more than its arrays' shapes and slices ({error})") from None
    loaded = [load(launch, gpu) for launch in again]
    real = [load(launches.with_views(launch), gpu) for launch in made]
    pairs = zip(loaded, real, strict=False)
    if len(real) != len(loaded) or any(
        _facts(x, y, origins) != _facts(y, y, origins) for x, y in pairs
    ):
        raise Unrepeatable("its launches differ from one time to the next")
    kernels = [reach_of(launch, gpu.arch) for launch in again]
    reaches = reaches + [x for x in kernels if not reaches[0].covers(x)]
    tape = Tape(origins.scratch, [load(launch, gpu) for launch in zeroing] + loaded, reaches)
    replay.remember(call, tape, operands, written)


def _without_values(
    function: Callable[[dict[str, Any]], list[Launch]],
    operands: list[Operand],
    origins: Origins,
    gpu: Gpu,
) -> tuple[list[Launch], list[Launch]]:
    """The launches that set arrays to zero for the function, and its own.

    PyTorch lets its tensors be watched. Other arrays are replaced by views that nothing can run on.
    """
    from matmul_book.gpu.workspace import NotingWorkspace

    if operands[0].kind == "PyTorch":
        from matmul_book.dispatch.pytorch import OnlyViews

        for operand in operands:
            origins.add(operand.given, operand.owner)
        with OnlyViews(origins):
            found = function({})
    else:
        views = {
            x.name: replace(cast(DeviceArray, x.view), owner=Owner(object())) for x in operands
        }
        for operand in operands:
            origins.add(views[operand.name].owner.memory, operand.owner)
        found = function(views)
    zeroing = NotingWorkspace(gpu)
    for array in origins.zeroed:
        zeroing.zero(origins.traced_back("", viewed("array", array)))
    return zeroing.launches, [launches.with_views(x, origins.traced_back) for x in found]


def _facts(prepared: "Prepared", real: "Prepared", origins: Origins) -> list[object]:
    """What a launch does. Its scratch arrays count as being where the `real` launch has them."""
    scratch = {array.owner for array in origins.scratch}
    facts: list[object] = [prepared.function, prepared.sides, prepared.dynamic_shared]
    facts += prepared.cluster, prepared.overlap
    for parameter, source, other in zip(
        prepared.parameters, prepared.sources, real.sources, strict=False
    ):
        if not isinstance(source, DeviceArray):
            facts.append(bytes(parameter))
        else:
            facts.append(other if source.owner in scratch else source)
    return facts

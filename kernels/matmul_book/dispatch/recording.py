"""Finds whether an operator's launches follow from its arguments' shapes, so that they can repeat.

A replay does not call the function. So the function is called once more, in a way that stops it
if it looks at an array's values or address, or works on an array in any way but by its launches.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from matmul_book.dispatch import launches, replay
from matmul_book.dispatch.operands import Operand
from matmul_book.gpu.libraries import library_of
from matmul_book.gpu.matrix import DeviceArray, Owner
from matmul_book.layouts.strides import viewed
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.reach import Reach

if TYPE_CHECKING:
    from matmul_book.gpu.launch import Prepared

_FOREIGN = "it uses an array that is not one of its arguments: pass that in"
_SEEN, _REFUSED = None, False  # in the place of a plan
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


def remember(
    call: replay.Call | None,
    function: Callable[[dict[str, Any]], list[Launch]],
    arguments: dict[str, Any],
    operands: list[Operand],
    written: list[int],
    made: list[Launch],
    reach: Reach,
) -> None:
    """Keep a plan for calls like this one, for which `function` has just `made` these launches."""
    from matmul_book.gpu.compiler.compile import reach_of
    from matmul_book.gpu.launch import load
    from matmul_book.gpu.replay import Tape
    from matmul_book.gpu.workspace import DryRun

    if call is None:
        raise Unrepeatable("an argument has no hash: use numbers, tuples and frozen dataclasses")
    arrays = {operand.name: operand for operand in operands}
    others = [x for name, x in arguments.items() if name not in arrays]
    if replay.known.get(call.key) is _REFUSED:
        return
    if call.key not in replay.known and any(type(x) in launches.NUMBERS for x in others):
        return replay.keep(call.key, _SEEN)  # as with a falling rate, it may never come again
    replay.keep(call.key, _REFUSED)  # unless all that follows goes well
    objects = [x for x in others if not isinstance(x, _PLAIN)]
    reaches = [reach, Reach(*objects)] if objects else [reach]
    if name := next(filter(None, map(array_in, reaches)), None):
        raise Unrepeatable(f"it uses the array {name}: pass that as an argument by itself")
    origins, again = _without_values(function, arguments, operands)
    gpu = launches.gpu_of(operands)
    loaded = [load(launch, gpu) for launch in again]
    real = [load(launches.with_views(launch), gpu) for launch in made]
    if len(real) != len(loaded) or any(
        _facts(x, y, origins) != _facts(y, y, origins) for x, y in zip(loaded, real, strict=True)
    ):
        raise Unrepeatable("its launches differ from one time to the next, as with random numbers")
    zeroing = DryRun(gpu)
    for array in origins.zeroed:
        zeroing.zero(origins.traced_back("", viewed("array", array)))
    reaches += [reach_of(launch, gpu.arch) for launch in again]
    tape = Tape(origins.scratch, [load(x, gpu) for x in zeroing.launches] + loaded, reaches)
    replay.remember(call, tape, operands, written)
    return None


def _without_values(
    function: Callable[[dict[str, Any]], list[Launch]],
    arguments: dict[str, Any],
    operands: list[Operand],
) -> tuple[Origins, list[Launch]]:
    """PyTorch lets its tensors be watched. Other arrays are replaced by bare views."""
    origins, watch = Origins(), cast(Any, nullcontext())
    for operand in operands:
        origins.add(operand.given, operand.owner)
    if operands[0].kind == "PyTorch":
        from matmul_book.dispatch.pytorch import OnlyViews

        watch = OnlyViews(origins)
    else:
        arguments = arguments | {operand.name: operand.view for operand in operands}
    try:
        with watch:
            found = function(arguments)
    except Unrepeatable:
        raise
    except Exception as error:  # it has just run on the arrays themselves
        raise Unrepeatable(f"it needs more than its arrays' shapes and slices ({error})") from None
    return origins, [launches.with_views(launch, origins.traced_back) for launch in found]


def array_in(reach: Reach) -> str | None:
    """The name by which a library's array is read, whose values the walk cannot watch."""
    found = (name for name, x in reach.values if library_of(x) or isinstance(x, DeviceArray))
    return next((name or "in an argument" for name in found), None)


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

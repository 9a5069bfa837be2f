"""`run`: a caller's own launch, whose arrays are held to `matmul`'s rules."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from matmul_book.dispatch import backends, replay
from matmul_book.dispatch.operands import Array, Operand, take
from matmul_book.dispatch.workspaces import on_stream_of
from matmul_book.errors import UnsupportedInstruction
from matmul_book.gpu.libraries import library_of
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import ANY_GPU
from matmul_book.layouts.strides import Strided, address_of
from matmul_book.ptx.launch import Change, Launch, map_arrays
from matmul_book.ptx.part import Part
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.simulator.run import run_blocks

if TYPE_CHECKING:
    from matmul_book.gpu.launch import Prepared
    from matmul_book.gpu.workspace import Workspace


NUMBERS = frozenset({int, float, np.int32, np.int64, np.uint32, np.uint64, np.float32, np.float64})


def run(launch: Launch, *, backend: str = "auto", debug: bool = False) -> None:
    """Run your own kernel on NumPy, PyTorch, CuPy or Numba arrays, which it changes in place.

    `backend` and `debug` are as for `matmul`. GPU arrays are neither copied nor simulated: the
    kernel starts on their device and their library's current stream, and the call does not wait.
    """
    backends.require_backend(backend)
    call = None if debug or backend == "simulator" else _describe(launch)
    if call and replay.repeat(call) is not None:
        return
    viewed, operands = checked(launch)
    if backend == "simulator":
        require_on_host(operands)
    on_gpu = operands and operands[0].library
    if not (on_gpu or backends.choose(backend, ANY_GPU)):
        run_blocks(launch)
        return
    try:
        if call:
            _start_and_remember(call, viewed, operands)
        else:
            with placed(launch, debug) as (there, space):
                space.run(there)
    except UnsupportedInstruction as error:
        if on_gpu or backend == "gpu":
            raise
        backends.note_old_card(error.cause.splitlines()[0])
        run_blocks(launch)


@contextmanager
def placed(launch: Launch, debug: bool = False) -> Iterator[tuple[Launch, "Workspace"]]:
    """A launch on a GPU's arrays, and where to start it. NumPy's are copied there, and back."""
    viewed, operands = checked(launch)
    gpu = gpu_of(operands)
    from matmul_book.gpu.workspace import Workspace, mirrored

    if operands and operands[0].library:
        with _on_its_stream(operands, _loaded(viewed, operands)[1], debug) as space:
            yield viewed, space
    else:
        with mirrored([launch], gpu, copy_back=True) as (copy,):
            yield copy, Workspace(gpu, debug=debug)


def written_by(launch: Launch) -> list[Strided]:
    """The GPU arrays that a launch may write."""
    plan = replay.known.get(call.key) if (call := _describe(launch)) else None
    if call and plan and all(reach.is_current() for reach in plan.reaches):
        return [take("array", call.arrays[i]).view for i in plan.written]
    viewed, operands = checked(launch)
    on_gpu = operands and operands[0].library
    return [operands[i].view for i in _loaded(viewed, operands)[1]] if on_gpu else []


def gpu_of(operands: Sequence[Operand]) -> Gpu:
    return backends.gpu_with(ANY_GPU, operands[0].device if operands else None)


def _start_and_remember(call: replay.Call, launch: Launch, operands: list[Operand]) -> None:
    from matmul_book.gpu.compiler.compile import reach_of
    from matmul_book.gpu.replay import Tape

    numbers = iter(call.numbers)
    args = tuple(next(numbers) if type(x) in NUMBERS else x for x in launch.args)
    prepared, written = _loaded(replace(launch, args=args), operands)
    prepared.point()
    with _on_its_stream(operands, written) as space:
        prepared.start(space.stream)
    tape = Tape([], [prepared], [reach_of(launch, space.arch)])
    replay.remember(call, tape, operands, written, call.numbers)


def _loaded(launch: Launch, operands: list[Operand]) -> tuple["Prepared", list[int]]:
    """A `checked` launch as the driver takes it, and which of its operands it may write."""
    from matmul_book.gpu.launch import load
    from matmul_book.gpu.writes import written_arrays

    prepared = load(launch, gpu_of(operands))
    owners = {array.owner for array in written_arrays(prepared)}
    return prepared, [i for i, x in enumerate(operands) if x.owner in owners]


def _on_its_stream(
    operands: list[Operand], written: list[int], debug: bool = False
) -> AbstractContextManager["Workspace"]:
    """With Numba's arrays, that is the stream of the first one written."""
    for i in written:
        operands[i].note_write()
    return on_stream_of(operands[written[0] if written else 0], operands, gpu_of(operands), debug)


def with_views(launch: Launch, each: Change = lambda name, array: array) -> Launch:
    """The launch, with a view in place of each library's GPU array. `each` sees every array."""
    code = launch.kernel.py_func.__code__
    names = chain(code.co_varnames[: code.co_argcount], repeat("an argument"))
    named = zip(names, launch.args, strict=False)
    return replace(launch, args=tuple(map_arrays(name, x, each, each) for name, x in named))


def checked(launch: object) -> tuple[Launch, list[Operand]]:
    """A launch `with_views`, and an operand to own each view.

    Each array is checked afresh, since a tensor map may have been made long ago.
    """
    if not isinstance(launch, Launch):
        raise TypeError(f"expected mb.Launch(kernel, grid, block, args), not {launch!r}")
    operands: list[Operand] = []

    def note(path: str, array: Any) -> Any:
        name = path.removesuffix(".fields").removesuffix(".array")  # a tensor map, or the like
        if isinstance(array, DeviceArray):
            operand = take(name, array.owner.memory)
            if address_of(operand.view) != array.owner.address:
                raise ValueError(f"{name}'s array has moved in memory: make {name} again")
            array = replace(array, owner=operand.owner)
        else:
            operand = Operand(name, array, array, None)
        operands.append(operand)
        operands[0].require_beside(operand)
        return array

    return with_views(launch, note), operands


def require_on_host(operands: Sequence[Operand]) -> None:
    if operands and (library := operands[0].library):
        raise TypeError(
            f"{operands[0].name} is a {library.name} array on the GPU, and the simulator runs your "
            f"kernels on NumPy arrays: make the launch from copies, with {library.to_numpy}"
        )


def _describe(launch: Launch) -> replay.Call | None:
    """A number that is an argument by itself may change: only its type decides anything."""
    if not isinstance(launch, Launch):
        return None
    facts: list[object] = [launch.kernel, launch.grid_xyz, launch.block_xyz]
    facts += launch.cluster, launch.overlap, launch.shared_bytes
    arrays: list[Array] = []
    numbers = tuple([np.array(x)[()] for x in launch.args if type(x) in NUMBERS])
    facts += map(type, numbers)
    note_facts([... if type(x) in NUMBERS else x for x in launch.args], facts, arrays)
    return replay.describe(arrays, tuple(facts), numbers) if arrays else None


def note_facts(values: Iterable[Any], facts: list[object], arrays: list[Array]) -> None:
    """Add all that tells these values from others to `facts`, and their GPU arrays to `arrays`.

    It meets the arrays in `map_arrays`'s order. A value that can change, such as a NumPy array,
    leaves `facts` with no hash.
    """
    for value in values:
        kind = type(value)
        if kind is int or kind is str or value is None:
            facts.append(value)
        elif library_of(value):
            facts.append(Operand)
            arrays.append(value)
        elif isinstance(value, (Part, MapFields)):
            facts += kind, *vars(value)
            note_facts(vars(value).values(), facts, arrays)
        elif isinstance(value, (tuple, list)):
            facts += kind, len(value)
            note_facts(value, facts, arrays)
        elif kind is DeviceArray and (library := library_of(memory := value.owner.memory)):
            start = value.owner.address
            moved = library.pointer(memory) != start
            facts += moved, value.pointer - start, value.shape, value.strides, value.dtype
            arrays.append(memory)
        elif isinstance(value, (float, np.generic)):  # by its bits, since 0.0 == -0.0
            facts += kind, np.array(value).tobytes()
        else:
            facts += kind, value

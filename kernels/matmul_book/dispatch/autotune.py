"""Picks an operator's configuration, by timing each on the caller's arrays."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import cast

import numpy as np

from matmul_book.dispatch import backends, launches
from matmul_book.dispatch.operands import Operand, take
from matmul_book.errors import CompileError, UnsupportedInstruction
from matmul_book.gpu.libraries import library_of
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import ANY_GPU
from matmul_book.ptx.bytecode import code_digest
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.origins import is_readers
from matmul_book.ptx.reach import Reach

_UNFIT = ValueError, CompileError, UnsupportedInstruction  # too big a tile, say, or the wrong card
_picks: dict[str, int] = {}


def pick(
    configs: Sequence[object],
    make: Callable[[object], list[Launch]],
    reach: Reach,
    arguments: Mapping[str, object],
    written: list[Operand],
) -> object:
    """The fastest for arguments like these. `reach` is of the configs, and of `make`'s function."""
    out = written[0]
    gpu = launches.gpu_of(written) if out.library else backends.choose("auto", ANY_GPU)
    if gpu is None or len(configs) == 1:
        return configs[0]
    from matmul_book.gpu import driver
    from matmul_book.gpu.compiler import cache

    problem = Reach(gpu.name, *[(name, _kind(name, x)) for name, x in sorted(arguments.items())])
    code = reach.digest if reach.portable else (_code_alone(reach), configs)
    key = hashlib.sha256(f"pick {code} {problem.digest}".encode()).hexdigest()
    if key not in _picks and (stored := cache.load_bytes(key)):
        _picks[key] = int(stored)
    if key not in _picks:
        stream = out.library.stream(out.given) if out.library else 0
        with driver.using(gpu.ordinal):
            if driver.is_capturing(stream):
                raise RuntimeError(
                    "an operator cannot time its configs while a graph is captured: call it once "
                    "before, on arrays of the same shapes, or pass cfg="
                )
            times = _times(configs, make, written, gpu, stream)
        if not times:
            return configs[0]  # the call itself will say what is wrong with it
        _picks[key] = min(times, key=times.__getitem__)
        cache.store_bytes(key, b"%d" % _picks[key])
    return configs[_picks[key]]


@lru_cache(maxsize=64)
def _code_alone(reach: Reach) -> list[object]:
    """It means the same in any process. It leaves values out, but a stale pick is only slower."""
    return [code_digest(x.__code__) for x in reach.functions if is_readers(x)]


def _kind(name: str, value: object) -> object:
    """All of an argument that earns another timing. A number may be new at every call."""
    if library_of(value) or isinstance(value, np.ndarray):
        view = take(name, value).view
        return view.shape, view.strides, str(view.dtype)
    if isinstance(value, tuple | list):
        return tuple(_kind(name, item) for item in value)
    return "a number" if type(value) in launches.NUMBERS else value


def _times(
    configs: Sequence[object],
    make: Callable[[object], list[Launch]],
    written: list[Operand],
    gpu: Gpu,
    stream: int,
) -> dict[int, float]:
    """Microseconds, for the configs that can run. All that they write is put back."""
    from matmul_book.gpu import stopwatch
    from matmul_book.gpu.compiler.compile import compile_all
    from matmul_book.gpu.launch import Prepared, prepare
    from matmul_book.gpu.workspace import mirrored
    from matmul_book.gpu.writes import written_arrays

    made: dict[int, list[Launch]] = {}
    ready: dict[int, list[Prepared]] = {}
    failures: dict[int, Exception] = {}

    def start(prepared: list[Prepared]) -> None:
        for each in prepared:
            each.start(stream)

    with ExitStack() as stack:
        for x in written:  # the function itself may write them, as to set a sum to zero
            view = cast(DeviceArray, x.view)
            stack.callback(
                stopwatch.saved([view], gpu, stream)
                if x.library
                else partial(np.copyto, x.given, x.given.copy())
            )
        for i, cfg in enumerate(configs):
            try:
                made[i] = [launches.with_views(launch) for launch in make(cfg)]
            except _UNFIT as error:
                failures[i] = error
        every = [launch for each in made.values() for launch in each]
        compile_all(every, gpu.arch, False)
        if not written[0].library:
            every = stack.enter_context(mirrored(every, gpu, copy_back=False))
        left, changed = iter(every), list[DeviceArray]()
        for i, each in made.items():
            on_gpu = [next(left) for _ in each]
            try:
                ready[i] = [prepare(launch, gpu) for launch in on_gpu]
                changed += [x for prepared in ready[i] for x in written_arrays(prepared)]
            except _UNFIT as error:
                failures[i] = error
        if not ready:
            return {}
        for i, reason in sorted(failures.items()):
            warnings.warn(f"{configs[i]!r} is left out of the tuning: {reason}", stacklevel=6)
        works = [partial(start, prepared) for prepared in ready.values()]
        restore = stopwatch.saved(changed, gpu, stream)
        return dict(zip(ready, stopwatch.microseconds(works, restore, gpu, stream), strict=True))

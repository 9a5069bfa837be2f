"""From a launch to machine code. It needs no GPU."""

import gc
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import Token
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, compiler, dispatcher, types
from numba.cuda.compiler import CUDACompiler, _compile_pyfunc_with_fixup
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.descriptor import cuda_target
from numba.cuda.typing.typeof import typeof

from matmul_book.errors import Unavailable
from matmul_book.gpu.assemble import SMALLER, Refused, TooMuchShared, assemble
from matmul_book.gpu.compiler import cache, cache_key
from matmul_book.gpu.compiler.cache import Compiled
from matmul_book.gpu.compiler.explain import explain
from matmul_book.gpu.compiler.passes import bfloat16, device_functions, float16
from matmul_book.gpu.compiler.passes.bfloat16 import numba_scalar
from matmul_book.gpu.compiler.passes.pipeline import FoldingCompiler
from matmul_book.gpu.compiler.snapshot import Snapshot
from matmul_book.gpu.compiler.tracing import lower
from matmul_book.gpu.compiler.tracing.emit import Emitter
from matmul_book.gpu.compiler.tracing.structure import TENSOR_MAP, fixed_in, flatten
from matmul_book.gpu.compiler.tracing.symbols import I32, NUMBERS
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.strides import dense_order
from matmul_book.ptx.launch import Launch

__all__ = ["Compiled", "compile_all", "compile_launch"]

_NEWER_DIALECT = 100  # from this compute capability on, NVVM reads a newer LLVM IR
# Functions that NVVM, libdevice, Numba and the driver supply.
_PROVIDED = ("llvm.", "__nv_", "___numba_atomic_", "vprintf", "malloc", "free")


class _Job(NamedTuple):
    kernel: Any
    kinds: tuple[Any, ...]
    threads: int
    arch: Architecture
    lineinfo: bool


_latest: dict[_Job, tuple[Snapshot, Compiled]] = {}
_by_values: dict[tuple[_Job, Hashable], Compiled] = {}
_waiting: list[_Job] = []  # forked workers inherit it, as a job cannot be pickled


def compile_launch(launch: Launch, arch: Architecture, lineinfo: bool = False) -> Compiled:
    """Compile for these arguments' types, and the present values of the kernel's globals.

    Each combination is compiled once in a process. The package's own kernels are also kept on
    disk, for the next process.
    """
    compiled = _find(_job_of(launch, arch, lineinfo), _load_or_compile)
    if isinstance(compiled, Exception):  # raised here, its traceback has no frame of Numba's
        raise compiled
    return compiled


def compile_all(
    launches: Sequence[Launch], arch: Architecture, each: Callable[[int, int], None]
) -> list[Launch]:
    """Compile side by side. `each(done, total)` reports. Returns one launch of each kernel.

    The workers are forked, so they have the caller's own functions, and none imports its script.
    What fails in one is left for `compile_launch` to explain.
    """
    distinct = {_job_of(launch, arch, False): launch for launch in launches}
    _waiting[:] = (job for job in distinct if not _find(job, _load))
    if _waiting:
        each(0, len(_waiting))
        count = min(len(_waiting), len(os.sched_getaffinity(0)))
        # A worker must not collect the caller's garbage, which may own memory on the GPU.
        with ProcessPoolExecutor(count, get_context("fork"), gc.freeze) as pool:
            jobs = {pool.submit(_in_a_worker, i): job for i, job in enumerate(_waiting)}
            for done, future in enumerate(as_completed(jobs), 1):
                _find(jobs[future], lambda _, future=future: future.result())
                each(done, len(jobs))
    return list(distinct.values())


def _in_a_worker(index: int) -> Compiled | None:
    compiled = _load_or_compile(_waiting[index])
    return None if isinstance(compiled, Exception) else compiled


def _job_of(launch: Launch, arch: Architecture, lineinfo: bool) -> _Job:
    kinds = tuple(map(_argument_type, launch.args))
    return _Job(launch.kernel, kinds, launch.threads, arch, lineinfo)


def _find(job: _Job, make: Callable[..., Any]) -> Any:
    """This process's own compilation, or else what `make` gives: one, an error, or None."""
    if (latest := _latest.get(job)) and latest[0].is_current():
        return latest[1]
    snapshot = Snapshot([job.kernel, *(x for kind in job.kinds for x in _fixed_in(kind))])
    compiled = _by_values.get((job, snapshot.values)) or make(job)
    if isinstance(compiled, Compiled):
        _by_values[job, snapshot.values] = compiled
        _latest[job] = snapshot, compiled
    return compiled


def _load(job: _Job) -> Compiled | None:
    key = cache_key.key_of(*job)
    return cache.load(key) if key else None


def _argument_type(value: Any) -> Any:
    if isinstance(value, np.ndarray | DeviceArray):
        return types.Array(numba_scalar(value.dtype), len(value.shape), dense_order(value) or "A")
    if isinstance(value, NUMBERS):
        return typeof(value)
    if type(value) is tuple:
        return types.BaseTuple.from_types([_argument_type(item) for item in value])
    if lower.is_staged(value):
        return lower.Staged(flatten(value, []))
    raise TypeError(
        f"a kernel cannot take a {type(value).__name__}: pass NumPy arrays, numbers, parts, "
        "tuples or frozen dataclasses"
    )


def _fixed_in(kind: Any) -> list[Any]:
    if isinstance(kind, types.BaseTuple):
        return [x for item in kind for x in _fixed_in(item)]
    return fixed_in(kind.structure) if isinstance(kind, lower.Staged) else []


def _load_or_compile(job: _Job) -> Compiled | Exception:
    key = cache_key.key_of(*job)
    if key and (found := cache.load(key)):
        return found
    if not key:
        lower.forget_result_types()  # the reader's parts may read globals that have changed
    compiled = _compile_or_explain(job)
    if key and isinstance(compiled, Compiled) and cache_key.source_is_unchanged():
        cache.store(key, compiled)
    return compiled


def _compile_or_explain(job: _Job) -> Compiled | Exception:
    """Most kernels suit Numba as they are. The rest take the slower way, which folds constants."""
    function = job.kernel.py_func
    for pipeline in CUDACompiler, FoldingCompiler:
        emitter = Emitter(job.arch, function.__qualname__)
        try:
            return _compile(job, emitter, pipeline)
        except (Unavailable, OSError):
            raise
        except Exception as error:  # Numba has two families of errors, and lets others through too
            failure = error
    if isinstance(failure, Refused) and "PTX:" in str(failure) and not job.lineinfo:
        # With line numbers in the PTX, the error can say where.
        located = _compile_or_explain(job._replace(lineinfo=True))
        if isinstance(located, Exception):
            return located
    return explain(failure, function.__code__, emitter.refusals)


def _compile(job: _Job, emitter: Emitter, pipeline: type) -> Compiled:
    kernel, kinds, threads, arch, lineinfo = job
    function = kernel.py_func
    cc = (*divmod(arch.capability, 10), *("a",) * arch.specific)
    with _compiling_for(emitter, pipeline):
        library, _ = _compile_pyfunc_with_fixup(
            function,
            kinds,
            device=False,
            abi="numba",
            cc=cc,
            lineinfo=lineinfo,
            fastmath=kernel.targetoptions.get("fastmath", False),
            launch_bounds=(threads, 1),  # without the 1, ptxas ignores setmaxnreg
        )
        mangled = library._entry_name
        _pass_tensor_maps_by_value(library.get_function(mangled), arch)
        _link(library)
        (ptx,) = library.get_asm_strs(cc=cc)
    entry = function.__name__ if function.__name__.isascii() else "kernel"
    entry = f"{entry.strip('<>')}_entry"
    report = assemble(ptx.replace(mangled, entry), arch, emitter.shared_bytes)
    if report.shared_bytes > arch.shared_bytes:
        raise TooMuchShared(arch.too_much_shared(report.shared_bytes), SMALLER)
    return Compiled(entry, emitter.shared_bytes, report)


def _link(library: Any) -> None:
    """Supply what Numba expects from C++, or refuse it by name."""
    functions = [function for module in library.modules for function in module.functions]
    defined = {function.name for function in functions if not function.is_declaration}
    missing = {
        function.name: function
        for function in functions
        if function.name not in defined and not function.name.startswith(_PROVIDED)
    }
    if not missing:
        return
    module = cuda_target.target_context.create_module("float16")
    float16.define(missing.values(), module)
    if names := sorted(map(float16.name_of, missing.keys() - module.globals.keys())):
        cause = f"{', '.join(names)} would have to be linked from C++"
        raise Refused(cause, "write it in Python, or as an instruction")
    library.llvm_strs.append(str(module))


@contextmanager
def _compiling_for(emitter: Emitter, pipeline: type) -> Iterator[None]:
    """Numba asks the driver for a GPU before it compiles a device function. Answer in its place."""
    stand_in = SimpleNamespace(compute_capability=divmod(emitter.arch.capability, 10))
    with global_compiler_lock:
        originals = dispatcher.get_current_device, compiler.CUDACompiler
        dispatcher.get_current_device, compiler.CUDACompiler = lambda: stand_in, pipeline
        tokens: list[Token[Any]] = [
            lower.emitter.set(emitter),
            device_functions.copies.set({}),
            bfloat16.compiling.set(True),
        ]
        try:
            yield
        finally:
            for token in tokens:
                token.var.reset(token)
            dispatcher.get_current_device, compiler.CUDACompiler = originals


class _ByValue(ir.values.ArgumentAttributes):
    """NVVM wants `byval(<type>)` from sm_100 on. Its older dialect reads only the bare word."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(["byval"])
        self.typed = arch.capability >= _NEWER_DIALECT

    def _to_list(self, typ: ir.Type) -> list[str]:
        return [f"byval({typ.pointee})" if self.typed else "byval", "align 64"]


def _pass_tensor_maps_by_value(kernel: ir.Function, arch: Architecture) -> None:
    """CUDA C++'s `const __grid_constant__`: TMA reads the map from the kernel's parameters."""
    positions = [i for i, argument in enumerate(kernel.args) if argument.type == TENSOR_MAP]
    if not positions:
        return
    for i in positions:
        kernel.args[i].attributes = _ByValue(arch)
    module = kernel.module
    which = module.add_metadata([I32(i + 1) for i in positions])
    note = module.add_metadata([kernel, ir.MetaDataString(module, "grid_constant"), which])
    cgutils.get_or_insert_named_metadata(module, "nvvm.annotations").add(note)

"""From a launch to machine code. It needs no GPU."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import Token
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, compiler, dispatcher, types
from numba.cuda.compiler import _compile_pyfunc_with_fixup
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.descriptor import cuda_target
from numba.cuda.typing.typeof import typeof
from tqdm import tqdm

from matmul_book.errors import Unavailable
from matmul_book.gpu.assemble import SMALLER, BadLine, Refused, TooMuchShared, assemble
from matmul_book.gpu.compiler import cache, cache_key
from matmul_book.gpu.compiler.cache import Compiled
from matmul_book.gpu.compiler.explain import explain
from matmul_book.gpu.compiler.passes import bfloat16, device_functions, float16
from matmul_book.gpu.compiler.passes.bfloat16 import numba_scalar
from matmul_book.gpu.compiler.passes.folding import FoldingCompiler
from matmul_book.gpu.compiler.tracing import lower
from matmul_book.gpu.compiler.tracing.emit import Emitter
from matmul_book.gpu.compiler.tracing.structure import TENSOR_MAP, as_tuples, flatten
from matmul_book.gpu.compiler.tracing.symbols import I32, NUMBERS
from matmul_book.gpu.compiler.workers import side_by_side
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.strides import dense_order
from matmul_book.ptx.launch import Kernel, Launch
from matmul_book.ptx.reach import Reach

__all__ = ["Compiled", "compile_all", "compile_launch", "reach_of"]

LINEINFO = "MATMUL_BOOK_LINEINFO"
_NEWER_DIALECT = 100  # from this compute capability on, NVVM reads a newer LLVM IR
# Functions that NVVM, libdevice, Numba and the driver supply.
_PROVIDED = ("llvm.", "__nv_", "___numba_atomic_", "vprintf", "malloc", "free")


class _Job(NamedTuple):
    kernel: Kernel
    kinds: tuple[Any, ...]
    threads: int
    arch: Architecture
    lineinfo: bool


class _Task(NamedTuple):
    """A job with the values that it reads at one moment. Its kernel is the frozen copy."""

    job: _Job
    reach: Reach
    key: str
    for_disk: bool

    def is_current(self) -> bool:
        return self.reach.is_current() and self.reach.is_unpatched()


_latest: dict[_Job, _Task] = {}
_by_values: dict[str, tuple[_Task, Compiled]] = {}  # a task keeps alive what its key has the id of


def compile_launch(launch: Launch, arch: Architecture, lineinfo: bool = False) -> Compiled:
    """Compile for these arguments' types, and the present values of all that the kernel reads.

    Each combination is compiled once in a process, and kept on disk for the next.
    """
    task = _task_of(_job_of(launch, arch, lineinfo))
    if known := _by_values.get(task.key):
        return known[1]
    compiled = _load_or_compile(task)
    if isinstance(compiled, Exception):  # raised here, its traceback has no frame of Numba's
        raise compiled
    if task.is_current():
        _by_values[task.key] = task, compiled
    return compiled


def reach_of(launch: Launch, arch: Architecture) -> Reach:
    """What `compile_launch` last read for this launch. Its result holds while that is current."""
    job = _job_of(launch, arch, False)
    return (_latest.get(job) or _task_of(job)).reach


def compile_all(
    launches: Sequence[Launch], arch: Architecture, progress: bool = False
) -> list[Launch]:
    """Compile side by side. Returns one launch of each kernel.

    What fails is left for `compile_launch` to explain.
    """
    distinct = {_job_of(launch, arch, False): launch for launch in launches}
    tasks = {task.key: task for task in map(_task_of, distinct)}
    waiting = [task for key, task in tasks.items() if key not in _by_values and not _load(task)]
    done = side_by_side(_in_a_worker, waiting)
    if progress and waiting:
        done = tqdm(done, "compiling", len(waiting), unit="kernel")
    for task, compiled in done:
        if compiled:
            _by_values[task.key] = task, compiled
    return list(distinct.values())


def _in_a_worker(task: _Task) -> Compiled | None:
    compiled = _load_or_compile(task)
    return compiled if isinstance(compiled, Compiled) and task.is_current() else None


def _job_of(launch: Launch, arch: Architecture, lineinfo: bool) -> _Job:
    asked = launch.kernel.targetoptions.get("lineinfo") or os.environ.get(LINEINFO) == "1"
    kinds = tuple(map(_argument_type, launch.args))
    return _Job(launch.kernel, kinds, launch.threads, arch, bool(lineinfo or asked))


def _task_of(job: _Job) -> _Task:
    if not (task := _latest.get(job)) or not task.is_current():
        reach = Reach(job.kernel, tuple(map(_as_tuples, job.kinds)), *job[2:])
        key, for_disk = cache_key.key_of(reach, job.lineinfo), cache_key.is_shareable(reach)
        if not for_disk:  # the key leaves something out, so a kernel that looks alike may differ
            key += str(id(job.kernel))
        task = _latest[job] = _Task(job._replace(kernel=reach.frozen[0]), reach, key, for_disk)
    return task


def _load(task: _Task) -> Compiled | None:
    return cache.load(task.key) if task.for_disk else None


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


def _as_tuples(kind: Any) -> Any:
    """A type of Numba's, with the classes and constants in it laid open."""
    if isinstance(kind, types.BaseTuple):
        return "tuple", *map(_as_tuples, kind)
    return as_tuples(kind.structure) if isinstance(kind, lower.Staged) else kind.name


def _load_or_compile(task: _Task) -> Compiled | Exception:
    if found := _load(task):
        return found
    compiled = _compile_or_explain(task.job)
    # Parts and objects are not in the frozen copy, and may have changed meanwhile.
    as_keyed = task.for_disk and task.is_current() and cache_key.source_is_unchanged()
    if as_keyed and isinstance(compiled, Compiled):
        cache.store(task.key, compiled)
    return compiled


def _compile_or_explain(job: _Job) -> Compiled | Exception:
    function = job.kernel.py_func
    emitter = Emitter(job.arch, function.__qualname__)
    try:
        return _compile(job, emitter)
    except (Unavailable, OSError):
        raise
    except Exception as error:  # Numba has two families of errors, and lets others through too
        failure = error
    if isinstance(failure, BadLine) and not job.lineinfo:
        # With line numbers in the PTX, the error can say where.
        located = _compile_or_explain(job._replace(lineinfo=True))
        if isinstance(located, Exception):
            return located
    return explain(failure, function.__code__, emitter.refusals)


def _compile(job: _Job, emitter: Emitter) -> Compiled:
    kernel, kinds, threads, arch, lineinfo = job
    function = kernel.py_func
    major, minor = divmod(arch.capability, 10)
    cc = (major, minor, "a") if arch.specific else (major, minor)
    with _compiling_for(emitter):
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
    entry = _entry_name(function)
    report = assemble(ptx.replace(mangled, entry), arch, emitter.shared_bytes)
    if report.shared_bytes > arch.shared_bytes:
        raise TooMuchShared(arch.too_much_shared(report.shared_bytes), SMALLER)
    return Compiled(entry, emitter.shared_bytes, report)


def _entry_name(function: FunctionType) -> str:
    """What a profiler calls the kernel. One that is just called `kernel` goes by its file."""
    name, module = function.__name__, str(function.__module__).rpartition(".")[2]
    if name == "kernel" and module not in ("__main__", "None"):
        name = module
    return re.sub(r"\W|^(?=\d)", "_", f"{name.strip('<>')}_entry", flags=re.ASCII)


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
def _compiling_for(emitter: Emitter) -> Iterator[None]:
    """Numba asks the driver for a GPU before it compiles a device function. Answer in its place."""
    stand_in = SimpleNamespace(compute_capability=divmod(emitter.arch.capability, 10))
    with global_compiler_lock:
        lower.forget_result_types()  # parts may read values that have changed
        originals = dispatcher.get_current_device, compiler.CUDACompiler
        dispatcher.get_current_device, compiler.CUDACompiler = lambda: stand_in, FoldingCompiler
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

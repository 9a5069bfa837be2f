"""`cuda.jit`, and the launch of what it returns: `kernel[grid, block](...)`."""

import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, NoReturn, Self

import numpy as np

from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.layouts.hardware import MAX_BLOCK_THREADS
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.binding import Compiled
from matmul_book.simulator.language.declared_arrays import require_numbas_launch_fits
from matmul_book.simulator.run import run_blocks
from matmul_book.simulator.stand_in.arrays import for_kernel
from matmul_book.simulator.stand_in.device import require_stream
from matmul_book.simulator.stand_in.numba_types import Declared

NEEDS_SIMULATOR = "needs numba-cuda and a GPU, or else a call of mb.use_simulator() first"
_OF_MACHINE_CODE = (
    "inspect_types inspect_llvm inspect_asm inspect_sass get_regs_per_thread compile "
    "get_shared_mem_per_block get_local_mem_per_thread get_const_mem_size get_max_threads_per_block"
)


def refused(what: str, fix: str = "run this program on a GPU") -> Callable[..., NoReturn]:
    def call(*args: Any, **options: Any) -> NoReturn:
        refuse(NotImplementedError, f"the simulator has no {what}", fix)

    return call


class Dispatcher:
    """A kernel or a device function. It has the attributes of Numba's that the package reads."""

    can_launch = False  # until `use_simulator`

    def __init__(self, function: Any, signatures: list[Any], options: Any) -> None:
        function = getattr(function, "py_func", function)  # it may be compiled for the CPU too
        if not isinstance(function, FunctionType):
            raise TypeError(f"cuda.jit takes a plain function, not {function!r}")
        update_wrapper(self, function)
        self.py_func, self.targetoptions = function, options
        self.nopython_signatures, self._can_compile = signatures, not signatures
        if signatures and not options.get("device"):
            if any(str(x.return_type).lower() != "none" for x in signatures):
                fix = "start its signature with void, or pass device=True"
                refuse(TypeError, f"the kernel {function.__name__} cannot return a value", fix)
            self._simulated = {(): Compiled(self)}

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        name = self.py_func.__name__
        if self.targetoptions.get("device"):
            refuse(ValueError, f"{name} is a device function", "call it from a kernel")
        problem = f"{name} is called with no launch configuration"
        refuse(ValueError, problem, f"write {name}[blocks, threads](...)")

    def __getitem__(self, configuration: Any) -> Callable[..., None]:
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError("a launch is kernel[grid, block], then a stream and shared bytes")
        return partial(_launch, self, *(*configuration, 0, 0)[:4])

    def forall(
        self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0
    ) -> Callable[..., None]:
        if not whole_number("ntasks", ntasks, least=0):
            return lambda *args: None
        threads = tpb or MAX_BLOCK_THREADS  # the driver picks the largest block that fits
        return self[ceil_div(ntasks, threads), threads, stream, sharedmem]

    def specialize(self, *args: Any) -> Self:
        return self

    def __reduce__(self) -> str:
        return self.py_func.__qualname__

    def __getattr__(self, name: str) -> Any:
        if name in _OF_MACHINE_CODE.split():
            fix = "mb.compile_report(mb.Launch(...)) shows what the compiler makes of a kernel"
            return refused(f"{self.py_func.__name__}.{name}", fix)
        raise AttributeError(f"in the simulator, a kernel has no {name!r}")


def jit(func_or_sig: Any = None, device: bool = False, **options: Any) -> Any:
    options["device"] = device
    if options.get("link"):
        refused("cuda.jit(link=...), since it runs no C or PTX")()
    if isinstance(getattr(func_or_sig, "py_func", func_or_sig), FunctionType):
        return Dispatcher(func_or_sig, [], options)
    given = func_or_sig if isinstance(func_or_sig, list) else [func_or_sig]
    signatures = [_signature(x) for x in given if x is not None]
    return lambda function: Dispatcher(function, signatures, options)


def _signature(given: Any) -> Any:
    found = eval(given, {}, vars(sys.modules["numba"].types)) if isinstance(given, str) else given
    if hasattr(found, "return_type"):
        return found
    if not isinstance(found, tuple):
        raise TypeError(f"cuda.jit takes a function or a signature, not {given!r}")
    return Declared(found)


def _type_of(value: Any) -> object:
    if isinstance(value, np.ndarray):
        order = "C" if value.flags.c_contiguous else value.flags.f_contiguous
        return value.dtype, value.ndim, order
    if isinstance(value, tuple):
        return tuple(map(_type_of, value))
    return np.asarray(value).dtype if np.isscalar(value) else type(value)


def _launch(kernel: Any, grid: Any, block: Any, stream: Any, shared: int, *given: Any) -> None:
    if not Dispatcher.can_launch:
        raise RuntimeError(f"{kernel.__name__}[grid, block](...) {NEEDS_SIMULATOR}")
    require_stream(stream)
    require_numbas_launch_fits(whole_number("the shared bytes", shared, least=0))
    afterwards: list[Callable[[], Any]] = []
    args = for_kernel(given, afterwards)
    defaults = kernel.py_func.__defaults__ or ()
    if 0 < (missing := kernel.py_func.__code__.co_argcount - len(args)) <= len(defaults):
        args += defaults[-missing:]
    # Numba reads a kernel's globals once for each set of types, or at once given a signature.
    versions = vars(kernel).setdefault("_simulated", {})
    types = _type_of(args) if getattr(kernel, "_can_compile", True) else ()
    launch = Launch(
        versions.get(types) or Compiled(kernel), grid, block, args, shared_bytes=int(shared)
    )
    name, options = kernel.__name__, launch.kernel.targetoptions
    if options.get("device"):
        refuse(ValueError, f"{name} is a device function", "call it from a kernel")
    if launch.threads > (most := np.ravel(options.get("launch_bounds") or MAX_BLOCK_THREADS)[0]):
        refuse(ValueError, f"{name}'s launch_bounds allow {most} threads", "use smaller blocks")
    run_blocks(launch, by_numba=True)
    versions[types] = launch.kernel  # only now, since a missing global may yet be defined
    for copy_back in afterwards:
        copy_back()

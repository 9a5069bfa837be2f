"""A stand-in for the host's side of `numba.cuda`, so that a Numba program runs in the simulator.

Importing this supplies only what cannot be imported: a browser has no Numba, and Numba means to
drop its built-in `cuda`. Nothing of Numba's own is replaced before `use_simulator` is called.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from matmul_book.layouts.strides import VIEWERS
from matmul_book.simulator.language.numba_api import INTRINSICS
from matmul_book.simulator.stand_in import arrays, device, dispatcher, numba_types
from matmul_book.simulator.stand_in.dispatcher import Dispatcher, refused

_HOST = {name: vars(module)[name] for module in (arrays, device) for name in module.__all__}
_ONLY_WITH_A_GPU = (
    "as_cuda_array from_cuda_array_interface external_stream open_ipc_array set_memory_manager "
    "compile_for_current_device compile_ptx_for_current_device"
)
_AS_A_KERNEL = "write it as a @cuda.jit kernel"
_LEFT_OUT = {
    **{name: refused(f"cuda.{name}") for name in _ONLY_WITH_A_GPU.split()},
    **{x: refused(f"cuda.{x}", _AS_A_KERNEL) for x in ("reduce", "Reduce")},
    **{x: refused(f"cuda.{x}", _AS_A_KERNEL) for x in ("vectorize", "guvectorize")},
}


def use_simulator() -> None:
    """From now on, Numba's own calls, such as `kernel[grid, block](...)`, use the simulator.

    This is for a notebook what `python -m matmul_book run` is for a script. It lasts until Python
    restarts, and does not change where `mb.matmul` or `mb.run` run.
    """
    if Dispatcher.can_launch:
        return
    Dispatcher.can_launch = True
    numba, cuda = sys.modules["numba"], sys.modules["numba.cuda"]
    earlier: Any = type(cuda.jit(lambda: None))  # kernels that exist already can launch too
    earlier.__getitem__, earlier.forall = Dispatcher.__getitem__, Dispatcher.forall
    vars(cuda).update(_HOST | _LEFT_OUT, jit=dispatcher.jit)
    vars(cuda)["devicearray"] = _fill(
        "numba.cuda.cudadrv.devicearray",
        DeviceNDArray=arrays.DeviceNDArray,
        is_cuda_ndarray=arrays.is_cuda_array,
    )
    _fill("numba.cuda.cudadrv.devices", get_context=device.current_context, gpus=device.gpus)
    for name in "vectorize", "guvectorize":
        setattr(numba, name, _for_the_cpu(name, getattr(numba, name)))
    VIEWERS.append(arrays.lent)


def _for_the_cpu(name: str, decorator: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*args: Any, **options: Any) -> Any:
        if options.get("target") == "cuda":
            refused(f'@{name}(target="cuda")', f'{_AS_A_KERNEL}, or pass target="cpu"')()
        return decorator(*args, **options)

    return checked


def _can_import(name: str) -> bool:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        return False
    except ImportError:
        if name == "numba":  # it is there but broken, which its own message explains
            raise
        return False
    return True


def _fill(name: str, /, **members: Any) -> ModuleType:
    """Put these in the module of this name, which is made if there is none."""
    if not _can_import(name):
        parent, _, last = name.rpartition(".")
        sys.modules[name] = ModuleType(name)
        if parent:
            _fill(parent, **{last: sys.modules[name]})
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


def _only_in_kernels(path: str) -> Callable[..., NoReturn]:
    def intrinsic(*args: Any) -> NoReturn:
        raise TypeError(f"only a kernel can call cuda.{path}")

    intrinsic.__module__, intrinsic.__qualname__ = "numba.cuda.intrinsics", path  # as Numba's are
    return intrinsic


def _rest_of_cuda(name: str) -> Any:
    if name in INTRINSICS:
        return _only_in_kernels(name)
    if name in numba_types.TYPES or name == "types":
        return getattr(sys.modules["numba"], name)
    if name in _HOST:
        raise AttributeError(f"cuda.{name} {dispatcher.NEEDS_SIMULATOR}")
    raise AttributeError(f"the simulator has no cuda.{name} outside a kernel")


def _supply_what_is_missing() -> None:
    if not _can_import("numba"):
        _fill("numba", **numba_types.TYPES, **numba_types.FOR_THE_CPU)
        _fill("numba", **{x: _LEFT_OUT[x] for x in ("vectorize", "guvectorize")})
        _fill("numba.types", **numba_types.TYPES)
        _fill("numba.config")
        _fill("numba.core.errors", NumbaPerformanceWarning=numba_types.NumbaPerformanceWarning)
    if not _can_import("numba.cuda"):
        _fill(
            "numba.cuda", jit=dispatcher.jit, is_available=lambda: False, __getattr__=_rest_of_cuda
        )
        for family in "libdevice", "fp16":
            paths = [path for path in INTRINSICS if path.startswith(f"{family}.")]
            _fill(f"numba.cuda.{family}", **{x.split(".")[1]: _only_in_kernels(x) for x in paths})
        from matmul_book.simulator.stand_in import random_states

        public = {name: x for name, x in vars(random_states).items() if "xoroshiro" in name}
        _fill("numba.cuda.random", **public)


_supply_what_is_missing()

"""Turns a `@cuda.jit` function into plain Python that sees the simulator's `cuda`."""

from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

from numba import cuda

from matmul_book.simulator.numba_api import Cuda
from matmul_book.simulator.number_types import NumberType

_CUDA = Cuda()


class _Module:
    """A module as a kernel sees it, so that `helpers.device_function(...)` is simulated too."""

    def __init__(self, module: ModuleType, binder: "Binder") -> None:
        self._module, self._binder = module, binder

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = self._binder.translate(getattr(self._module, name))
        return value


class Binder:
    """Copies functions, with the same code and other globals. Nothing is patched in place."""

    def __init__(self) -> None:
        self._bound: dict[FunctionType, Callable[..., Any]] = {}
        self._intrinsics = {  # such as syncthreads, when it is imported by name
            id(value): name
            for name, value in vars(cuda).items()
            if type(value).__name__ == "_Intrinsic"
        }

    def translate(self, value: Any) -> Any:
        if value is cuda:
            return _CUDA
        if isinstance(value, ModuleType):
            return _Module(value, self)
        if isinstance(function := getattr(value, "py_func", None), FunctionType):
            return self._bind(function)
        if id(value) in self._intrinsics:
            return getattr(_CUDA, self._intrinsics[id(value)])
        if type(value).__module__.startswith("numba") and (
            hasattr(value, "bitwidth") or getattr(value, "name", None) == "bool"
        ):
            return NumberType(value)
        return value

    def _bind(self, function: FunctionType) -> Callable[..., Any]:
        if function not in self._bound:
            scope = dict(function.__globals__)
            cells = tuple(CellType() for _ in function.__closure__ or ())
            code = function.__code__
            copy = FunctionType(
                code, scope, function.__name__, function.__defaults__, cells or None
            )
            self._bound[function] = copy  # before its globals, which may lead back to it
            for name in _names(code) & scope.keys():
                scope[name] = self.translate(scope[name])
            for cell, original in zip(cells, function.__closure__ or (), strict=True):
                cell.cell_contents = self.translate(original.cell_contents)
        return self._bound[function]


def _names(code: Any) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if hasattr(constant, "co_names"))
    return set(code.co_names).union(*inner)

"""Turns a `@cuda.jit` function into plain Python that sees the simulator's `cuda` and numbers."""

import builtins
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from contextvars import Context
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache, partial
from numbers import Real
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from matmul_book.layouts.dtypes import DType
from matmul_book.ptx.bytecode import names_in
from matmul_book.ptx.machine import Array
from matmul_book.ptx.part import Part, is_part
from matmul_book.ptx.user_function import FOR_NUMBERS, UserFunction
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.arrays import ArgumentArray
from matmul_book.simulator.language.bytecode import listing_of, rewritten
from matmul_book.simulator.language.declared_arrays import ConstantArray
from matmul_book.simulator.language.faults import Fault
from matmul_book.simulator.language.functions import FUNCTIONS
from matmul_book.simulator.language.inference import Inference, Inferred
from matmul_book.simulator.language.numba_api import Cuda, Refused, stand_in
from matmul_book.simulator.language.number_types import OF_DTYPE, NumberType, as_number, cast_to
from matmul_book.simulator.language.numpy_functions import NUMPY_FUNCTIONS
from matmul_book.simulator.language.signatures import Signature, dtype_named, signatures_of, suited
from matmul_book.simulator.language.value_types import Constant, Type, constant, type_of

_LIBRARIES = {"numpy", *sys.stdlib_module_names}  # a kernel has only what our tables have of these
_NOT_THE_READERS = {"matmul_book", "numba", "ml_dtypes"}
# Numba compiles these, and they mean what they do in Python.
_AS_THEY_ARE = {len, enumerate, zip, iter, next, isinstance, type, tuple, slice, ord}
_AS_THEY_ARE |= {np.dtype, np.finfo, np.iinfo, np.ndindex}
_AS_THEY_ARE |= {operator.not_, operator.is_, operator.getitem, operator.setitem}
_AS_THEY_ARE |= {breakpoint}  # the one thing that only the simulator has
_INSTEAD = {
    reversed: "count down with range(n - 1, -1, -1)",
    **dict.fromkeys((any, all, map, filter, itertools.product), "write a `for` loop"),
    np.absolute: "call abs",
    **{x: f"call math.{y.__name__}" for x, y in FOR_NUMBERS.items() if y.__module__ == "math"},
}


class _Module:
    """A module as a kernel sees it, so that `helpers.device_function(...)` is simulated too."""

    def __init__(self, module: ModuleType, binder: "Binder") -> None:
        self._module, self._binder = module, binder

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = self._binder.translate(name, getattr(self._module, name))
        return value


class _Function:
    """A kernel or device function. As in Numba, it has a version for each set of argument types."""

    def __init__(self, original: FunctionType, signatures: list[Signature]) -> None:
        self._original, self._signatures = original, signatures
        self._listing = listing_of(original.__code__)
        self._parameters = inspect.signature(original, follow_wrapped=False)
        self._count = original.__code__.co_argcount
        self._scope = dict(original.__globals__)
        self._cells = {name: CellType() for name in original.__code__.co_freevars}
        self._outside: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._inferring = False
        self._inferred: dict[tuple[Type, ...], Inferred] = {}
        self._versions: dict[tuple[Type, ...], FunctionType] = {}

    def read_outside(self, binder: "Binder") -> None:
        """Take the globals, the closure and the defaults as they are now."""
        visible = vars(builtins) | self._scope
        for name in names_in(self._original.__code__) & visible.keys():
            self._outside[name] = self._scope[name] = binder.translate(name, visible[name])
        closure = self._original.__closure__ or ()
        for (name, cell), source in zip(self._cells.items(), closure, strict=True):
            self._outside[name] = cell.cell_contents = binder.translate(name, source.cell_contents)
        self._defaults = {
            name: binder.translate(name, parameter.default)
            for name, parameter in self._parameters.parameters.items()
            if parameter.default is not parameter.empty
        }

    def _in_order(self, args: Sequence[Any], named: dict[str, Any], defaults: Any) -> Any:
        if not named and len(args) == self._count:
            return args
        call = self._parameters.bind(*args, **named)
        call.arguments.update(defaults | call.arguments)
        return call.args

    def infer(self, args: tuple[Type, ...]) -> Inferred:
        if args not in self._inferred:
            names = self._original.__code__.co_varnames[: self._count]
            inference = Inference(self._listing, self._outside, _infer_callee)
            self._inferring = True
            given = dict(zip(names, args, strict=False))
            self._inferred[args] = Context().run(inference.run, given)  # no thread does its sums
            self._inferring = False
        return self._inferred[args]

    def infer_call(self, args: Sequence[Type], named: dict[str, Type]) -> Inferred:
        if self._signatures:
            return Inferred(
                result=self._signatures[0].result_kind if len(self._signatures) == 1 else None
            )
        defaults = {name: constant(x) for name, x in self._defaults.items()}
        try:
            ordered = tuple(self._in_order(args, named, defaults))
        except TypeError:  # the thread that makes this call will say so
            return Inferred()
        return Inferred() if self._inferring else self.infer(ordered)  # it may be recursive

    def version_for(self, key: tuple[Type, ...]) -> FunctionType:
        if key not in self._versions:
            code = rewritten(self._listing, self.infer(key).conversions)
            self._versions[key] = FunctionType(
                code, self._scope, None, None, (*self._cells.values(),)
            )
        return self._versions[key]

    def converted(self, args: Sequence[Any]) -> tuple[Sequence[Any], Signature | None]:
        if not self._signatures:
            return args, None
        signature = suited(self._original.__name__, self._signatures, args)
        return signature.convert(args), signature

    def __getitem__(self, configuration: Any) -> NoReturn:
        name = self._original.__name__
        fix = "launch it from the host, or call it as a device function, with no brackets"
        refuse(TypeError, f"a kernel cannot launch {name}", fix)

    def __call__(self, *given: Any, **named: Any) -> Any:
        try:
            ordered = self._in_order(given, named, self._defaults)
        except TypeError as error:
            name = self._original.__name__
            refuse(TypeError, f"{name}: {error}", f"call it as {name}{self._parameters}")
        args, signature = self.converted(ordered)
        result = self.version_for(tuple(map(type_of, args)))(*args)
        return signature.convert_result(result) if signature else result


def _infer_callee(function: Any, args: Sequence[Type], named: dict[str, Type]) -> Inferred | None:
    return function.infer_call(args, named) if isinstance(function, _Function) else None


class Binder:
    """Copies functions, with other code and other globals. Nothing is patched in place.

    `substitutes` are functions that the compiler too replaces by others.
    """

    def __init__(self, substitutes: dict[Any, Any] | None = None) -> None:
        self._bound: dict[FunctionType, _Function] = {}
        self._substitutes = substitutes or {}
        self._constants: dict[int, tuple[Array, Array]] = {}  # by id: an array, and its copy

    def translate(self, name: str, value: Any) -> Any:
        """What a kernel gets when it reads `value` from outside itself."""
        found = self._translate_object(name, value)
        is_function = found is value and callable(value) and isinstance(value, Hashable)
        return self._translate_function(name, value) if is_function else found

    def _translate_object(self, name: str, value: Any) -> Any:
        if value is sys.modules["numba.cuda"]:
            return Cuda(partial(self._translate_object, name))
        if isinstance(function := getattr(value, "py_func", None), FunctionType):
            return self.bind(function, signatures_of(value))
        if (intrinsic := stand_in(value)) is not None:
            return intrinsic
        if isinstance(value, ModuleType):
            return _Module(value, self)
        if isinstance(value, np.ndarray):
            if id(value) not in self._constants:
                self._constants[id(value)] = value, value.copy("K")
            return ConstantArray(name, self._constants[id(value)][1])
        if hasattr(type(value), "copy_to_host"):
            problem = f"the simulator has no device arrays as globals, such as {name}"
            return Refused(partial(refuse, NotImplementedError, problem, "pass it as an argument"))
        if isinstance(value, tuple):
            return tuple.__new__(type(value), (self.translate(name, x) for x in value))
        if (dtype := dtype_named(value)) is not None:
            return NumberType(dtype) if dtype in OF_DTYPE else dtype
        return as_number(value)

    def _translate_function(self, name: str, value: Any) -> Any:
        if value in self._substitutes:
            value = self._substitutes[value]
            if isinstance(value, FunctionType):
                return self.bind(value)
        if found := FUNCTIONS.get(value) or NUMPY_FUNCTIONS.get(value):
            return found
        is_ordinary = isinstance(value, type) and issubclass(value, Exception | Enum | Part)
        if value in _AS_THEY_ARE or is_ordinary or is_part(value):
            return value
        home = getattr(value, "__module__", None)
        if not home and not isinstance(value, FunctionType):  # a ufunc, or a method in C
            home = type(value).__module__
        if (library := str(home).split(".")[0]) in _LIBRARIES:
            fix = "work on single numbers, with operators and the functions of `math` that CUDA has"
            problem = f"a kernel cannot call {library}'s `{name}`".replace("builtins", "Python")
            return Fault(problem, _INSTEAD.get(value, fix))
        if isinstance(value, type):
            return value
        if isinstance(value, FunctionType) and library not in _NOT_THE_READERS:
            if listing_of(value.__code__).is_empty:
                fix = "write it as a device function: the simulator has none of Numba's overloads"
                return Fault(f"the simulator cannot call {name}, which has no body", fix)
            return self.bind(value)  # the compiler too takes it for a device function
        if isinstance(value, FunctionType) or library == "numba":
            what = f"{name}, a {type(value).__name__} from {library}"
            return Fault(f"the simulator cannot call {what}", "write it as a device function")
        return value

    def bind(self, function: FunctionType, signatures: Sequence[Signature] = ()) -> _Function:
        if function not in self._bound:
            self._bound[function] = _Function(function, list(signatures))
            self._bound[function].read_outside(self)  # only now, since that may lead back here
        return self._bound[function]


def _held(value: Any) -> Any:
    if isinstance(value, ArgumentArray) and value.dtype.names and not value.ndim:
        return value[()]  # which is how one record is passed
    return tuple(map(_held, value)) if type(value) is tuple else as_number(value)


class Compiled:
    """A kernel that keeps the globals of this moment, as one does that Numba has compiled."""

    def __init__(self, kernel: Any) -> None:
        self.py_func, self.targetoptions = kernel.py_func, getattr(kernel, "targetoptions", {})
        self.function = Binder().bind(kernel.py_func, signatures_of(kernel))


def bind_kernel(kernel: Any, given: tuple[Any, ...]) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The function that each thread runs, and its arguments."""
    function = (kernel if isinstance(kernel, Compiled) else Compiled(kernel)).function
    args = tuple(function.converted(_held(given))[0])
    types = tuple(Constant(x) if is_dataclass(x) else type_of(x) for x in args)
    if fault := function.infer(types).fault:
        fault()
    return function.version_for(types), args


@lru_cache(maxsize=64)
def _bound(given: UserFunction) -> Callable[..., Any]:
    function = Binder(FOR_NUMBERS).bind(given.function)
    if fault := function.infer_call([None], {}).fault:
        fault()
    return function


def apply_user_function(given: UserFunction, value: Any, dtype: DType) -> Any:
    cast = cast_to(OF_DTYPE[dtype])
    result = _bound(given)(cast(value))
    if not isinstance(result, Real | np.bool_):
        name = given.function.__name__
        raise TypeError(f"{name} must return one real number, not {type(result).__name__}")
    return dtype.type(cast(result))

"""Names a compilation by all that affects its result, without starting the compiler.

The name covers the package's files, the tools, and the kernel as it stands in memory: its code and
all that the code reaches, so that a function or constant replaced at run time changes it too.
Anything that cannot be named the same way in every process, such as the reader's own code, leaves
the compilation with no name.
"""

import dataclasses
import enum
import hashlib
import os
import sys
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numba_cuda  # type: ignore[import-untyped]
import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.cudadrv import libs

from matmul_book.gpu.compiler.snapshot import LIBRARIES
from matmul_book.gpu.compiler.tracing.lower import Staged
from matmul_book.gpu.probe import find_ptxas
from matmul_book.ptx.user_function import names_in

PACKAGE = Path(__file__).parents[2]

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)
_IMMUTABLE = 1 << 8  # in a class's __flags__: it is written in C
_SPECIAL_METHODS = ("__init__", "__post_init__", "__getitem__", "__call__")


class _Unnamed(Exception):
    """Something has no name that would mean the same in another process."""


# The compiler, and all that kernels are made of. Code from elsewhere brings in the whole package.
_REACH_PTX = "layouts ptx parts ladder general errors gpu.compiler gpu.assemble gpu.repack"
_HASHED = tuple(f"{PACKAGE.name}.{name}." for name in _REACH_PTX.split())


def _source_digest(within: tuple[str, ...] = _HASHED) -> str:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        if path.is_file() and ".".join(path.relative_to(PACKAGE.parent).parts).startswith(within):
            digest.update(repr((path.relative_to(PACKAGE).parts, path.read_bytes())).encode())
    return digest.hexdigest()


_SOURCE, _ALL_SOURCE = _source_digest(), _source_digest(("",))


def source_is_unchanged() -> bool:
    """Compiling reads parts' files again, so an edit since the import could get into the result."""
    return _source_digest() == _SOURCE


def key_of(kernel: Any, kinds: Any, threads: int, arch: Any, lineinfo: bool) -> str | None:
    """A digest of a compilation, or None if it has no name."""
    paths = str(PACKAGE) if lineinfo else None  # line numbers come with the names of their files
    try:
        described = (walk := _Describer()).value((kernel, kinds, threads, arch, paths), given=True)
    except _Unnamed:
        return None
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    ours = {f"{x.__module__}." for x in walk._seen if str(x.__module__).startswith(PACKAGE.name)}
    source = _SOURCE if all(name.startswith(_HASHED) for name in ours) else _ALL_SOURCE
    return hashlib.sha256(repr((source, _tools(), settings, described)).encode()).hexdigest()


@cache
def _tools() -> tuple[Any, ...]:
    """NVIDIA's tools are known by their files, which is quicker than asking them."""
    paths = find_ptxas(), libs.get_cudalib("nvvm"), libs.get_libdevice()
    files = [
        (str(path), os.stat(path).st_size, os.stat(path).st_mtime_ns)
        if os.path.isfile(path)
        else _version_of_nvvm()  # the system's loader finds it, by name alone
        for path in paths
    ]
    return sys.version, [x.__version__ for x in (np, numba, numba_cuda, llvmlite)], files


def _version_of_nvvm() -> Any:
    from numba.cuda.cudadrv import nvrtc, nvvm

    return nvvm.NVVM().get_version(), nvrtc._get_nvrtc_version()


def _is_ours(module: str) -> bool:
    """True for the package, and False for the libraries whose versions are in the key."""
    top = module.partition(".")[0]
    if top != PACKAGE.name and top not in LIBRARIES:
        raise _Unnamed
    return top == PACKAGE.name


def _is_importable(cls: type) -> bool:
    found = getattr(sys.modules.get(cls.__module__), cls.__name__, None)
    return found is cls or bool(cls.__flags__ & _IMMUTABLE)


class _Describer:
    """Turns values into nested tuples of plain ones.

    What is `given` to a kernel must be described in full. What the package's own code refers to
    was made by its files, which are in the key, so there the type of a strange object will do.
    """

    def __init__(self) -> None:
        self._seen: dict[Any, int] = {}

    def value(self, x: Any, given: bool = False) -> Any:
        each = partial(self.value, given=given)
        if type(x) in _PLAIN or isinstance(x, np.generic | np.dtype | ir.Type):
            return type(x).__name__, str(x) if isinstance(x, ir.Type) else repr(x)
        if isinstance(x, Staged):
            return each(x.key)
        if isinstance(x, types.BaseTuple):
            return each(tuple(x))
        if isinstance(x, types.Type):
            return x.name
        if isinstance(x, type) and (given or _is_ours(x.__module__)) and not _is_importable(x):
            raise _Unnamed  # an edited copy, or one that `exec` made
        if isinstance(x, FunctionType | type):
            if x in self._seen:
                return self._seen[x]
            self._seen[x] = len(self._seen)
            return self._class(x) if isinstance(x, type) else self._function(x, given)
        if "py_func" in getattr(x, "__dict__", ()):
            return each(x.py_func), self.value(x.targetoptions)
        kind = each(type(x))
        if isinstance(x, tuple | list):
            return kind, [each(item) for item in x]
        if isinstance(x, dict):
            return kind, [each(item) for item in x.items()]
        if isinstance(x, set | frozenset):
            return kind, sorted(repr(_Describer().value(item, given)) for item in x)
        if isinstance(x, enum.Enum):
            return kind, x.name
        if dataclasses.is_dataclass(x):
            return kind, self._fields(x, given)
        if isinstance(x, ModuleType):
            return x.__name__, _is_ours(x.__name__)
        if given:
            raise _Unnamed
        if isinstance(x, property | cached_property):
            return each(x.fget if isinstance(x, property) else x.func)
        return kind, each(getattr(x, "__wrapped__", None))

    def _fields(self, x: Any, given: bool) -> Any:
        """A class of ours vouches that what its repr shows stands for what it leaves out."""
        written_in = getattr(getattr(type(x).__repr__, "__code__", None), "co_filename", "")
        if not written_in.startswith(str(PACKAGE)):
            return [self.value(getattr(x, f.name), given) for f in dataclasses.fields(x) if f.repr]
        if " at 0x" in repr(x):
            raise _Unnamed
        return repr(x)

    def _class(self, cls: type) -> Any:
        name = cls.__module__, cls.__qualname__
        if not _is_ours(cls.__module__):
            return name
        members = [
            (key, self.value(member))
            for key, member in vars(cls).items()
            if not key.startswith("__") or key in _SPECIAL_METHODS
        ]
        return name, self.value(cls.__bases__), members

    def _function(self, function: FunctionType, given: bool) -> Any:
        scope, code = function.__globals__, function.__code__
        name = scope.get("__name__", ""), code.co_qualname
        if not _is_ours(name[0]):
            if given:
                raise _Unnamed
            return name
        if getattr(sys.modules.get(name[0]), "__dict__", None) is not scope:
            raise _Unnamed  # an edited copy
        names = sorted(names_in(code))
        reached = [(key, scope[key]) for key in names if key in scope]
        for _, module in list(reached):
            if isinstance(module, ModuleType) and _is_ours(module.__name__):
                reached += [(key, vars(module)[key]) for key in names if key in vars(module)]
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        held += function.__defaults__, function.__kwdefaults__
        made_at_run_time = "<locals>" in function.__qualname__
        return name, self._code(code), self.value(reached), self.value(held, made_at_run_time)

    def _code(self, code: CodeType) -> Any:
        each = [self._code(x) if isinstance(x, CodeType) else self.value(x) for x in code.co_consts]
        return code.co_code, code.co_names, each

"""Whose code something is: ours, a library's, or the reader's."""

import sys
from functools import cache
from types import FunctionType, ModuleType

OURS = "matmul_book"
# The compiler, and all that the book's kernels are made of. The disk cache hashes these files.
SOURCES = "layouts ptx parts ladder general errors gpu.compiler gpu.assemble gpu.repack"
_WITH_KERNELS = f"{SOURCES} authoring checking exercises"  # the rest of ours counts as a library

_COMPILERS = {"numpy", "numba", "llvmlite", "ml_dtypes"}  # their versions are in the cache's key
_LIBRARIES = {*_COMPILERS, "torch", "cupy", *sys.stdlib_module_names}
_REPEATABLE = (
    "builtins math cmath numbers operator functools itertools "
    "collections abc dataclasses enum typing types inspect contextlib string textwrap"
)
_UNREPEATABLE = "random load loadtxt genfromtxt fromfile memmap open input eval exec hash id"
_WRITTEN_IN_C = 1 << 8  # in a class's __flags__

Defined = FunctionType | type | ModuleType


def module_of(x: object) -> str:
    if isinstance(x, FunctionType):  # its __module__ may be that of what it wraps
        return str(x.__globals__.get("__name__"))
    return str(x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None))


def package_of(x: object) -> str:
    """The top-level package that defines a module, function or class."""
    return module_of(x).partition(".")[0]


def is_readers(x: object) -> bool:
    return package_of(x) != OURS and package_of(x) not in _LIBRARIES


def is_library(x: Defined) -> bool:
    if is_readers(x):
        return _is_importable(x) and _is_installed_without_kernels(module_of(x))
    return _is_importable(x) and not is_within(module_of(x), _WITH_KERNELS)


def readers_modules() -> dict[str, ModuleType]:
    """Those imported so far that are the reader's own files, or the main program."""
    modules = {name: x for name, x in sys.modules.copy().items() if isinstance(x, ModuleType)}
    return {
        name: x
        for name, x in modules.items()
        if name == "__main__" or (is_readers(x) and "__file__" in vars(x) and not _is_installed(x))
    }


def is_in_sources(x: Defined) -> bool:
    return is_within(module_of(x), SOURCES) and _is_importable(x)


def is_within(module: str, folders: str) -> bool:
    return f"{module}.".startswith(tuple(f"{OURS}.{name}." for name in folders.split()))


def is_repeatable(path: str) -> bool:
    """Whether what a library has under this dotted name does the same in every process."""
    package, *names = path.split(".")
    known = package in _COMPILERS or package.lstrip("_") in _REPEATABLE.split()
    return known and {*names}.isdisjoint(_UNREPEATABLE.split())


def _is_importable(x: Defined) -> bool:
    """Not so for an edited copy, or for what `exec` has made."""
    scope = getattr(sys.modules.get(module_of(x)), "__dict__", {})
    if isinstance(x, type):
        return scope.get(x.__name__) is x or bool(x.__flags__ & _WRITTEN_IN_C)
    return scope is (x.__globals__ if isinstance(x, FunctionType) else vars(x))


def _is_installed(module: ModuleType | None) -> bool:
    path = str(getattr(module, "__dict__", {}).get("__file__"))
    return "site-packages" in path or "dist-packages" in path


@cache
def _is_installed_without_kernels(module: str) -> bool:
    scope = getattr(found := sys.modules.get(module), "__dict__", {})
    imported = {package_of(x) for x in list(scope.values()) if isinstance(x, Defined)}
    return _is_installed(found) and module != "__main__" and imported.isdisjoint((OURS, "numba"))

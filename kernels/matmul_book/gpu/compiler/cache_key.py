"""Names a compilation by all that affects its result, without starting the compiler.

The name covers the files of the compiler and of the parts, the tools, and the kernel as it stands
in memory: its code and all that the code reads, whoever wrote it.
"""

import contextlib
import hashlib
import inspect
import os
import sys
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
import ml_dtypes
import numba
import numba_cuda  # type: ignore[import-untyped]
import numpy as np
from numba.core.typing import templates as cpu_templates
from numba.cuda.cudadrv import libs
from numba.cuda.typing import templates

from matmul_book.gpu.probe import find_ptxas
from matmul_book.ptx.origins import SOURCES, is_readers, is_within
from matmul_book.ptx.reach import Reach

PACKAGE = Path(__file__).parents[2]


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        name = ".".join(path.relative_to(PACKAGE.parent).parts)
        if path.is_file() and is_within(name, SOURCES):
            digest.update(repr((name, path.read_bytes())).encode())
    return digest.hexdigest()


_SOURCE = _source_digest()


def source_is_unchanged() -> bool:
    """Compiling reads parts' files again, so an edit since the import could get into the result."""
    return _source_digest() == _SOURCE


def key_of(reach: Reach, lineinfo: bool) -> str:
    """The digest of a compilation. `reach` is that of the kernel, its arguments and its target."""
    codes = [function.__code__ for function in reach.functions]
    places = [(x.co_filename, x.co_firstlineno, x.co_linetable) for x in codes if lineinfo]
    texts = [_text_of(function) for function in reach.functions]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    settings = [item for item in settings if item[0] != "NUMBA_NUM_THREADS"]  # of our workers
    facts = _SOURCE, _tools(), settings, reach.digest, places, texts
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def is_shareable(reach: Reach) -> bool:
    """Whether the key would stand for the same machine code in another process.

    No walk finds what the reader has taught Numba, as by `@overload`.
    """
    taught = []
    for found in templates.builtin_registry, cpu_templates.builtin_registry:
        taught += [getattr(x, "_overload_func", x) for x in found.functions + found.attributes]
        taught += [x for x, _ in found.globals if isinstance(x, FunctionType)]
    extended = any(map(is_readers, reach.functions)) and any(map(is_readers, taught))
    return reach.portable and not extended


def _text_of(function: FunctionType) -> str | None:
    """A part's `if`s are compiled from its source, which may have changed since it was defined."""
    inner = vars(function).get("__wrapped__")
    if isinstance(inner, FunctionType) and is_readers(inner):
        with contextlib.suppress(OSError, SyntaxError):
            return inspect.getsource(inner.__code__)
    return None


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
    return sys.version, [x.__version__ for x in (np, ml_dtypes, numba, numba_cuda, llvmlite)], files


def _version_of_nvvm() -> Any:
    from numba.cuda.cudadrv import nvrtc, nvvm

    return nvvm.NVVM().get_version(), nvrtc._get_nvrtc_version()

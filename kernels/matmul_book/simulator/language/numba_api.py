"""What `cuda.` means inside a simulated kernel: the threads' indices, and one table of the rest."""

import difflib
import operator
import sys
from collections import namedtuple
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from matmul_book.layouts.hardware import WARP
from matmul_book.ptx.backend import current
from matmul_book.simulator.diagnosis import not_simulated, refuse
from matmul_book.simulator.language import declared_arrays, number_intrinsics, warp_intrinsics
from matmul_book.simulator.language.atomics import ATOMICS
from matmul_book.simulator.language.number_intrinsics import cast
from matmul_book.simulator.language.number_types import I32
from matmul_book.simulator.language.warp_intrinsics import counting_barrier, shuffle, vote
from matmul_book.simulator.machine.fibers import running

_C_NAMES = {"char": "int8", "short": "int16", "int": "int32", "long": "int64", "longlong": "int64"}
_C_NAMES |= {f"u{c}": f"u{name}" for c, name in _C_NAMES.items()}
_C_NAMES |= {"float": "float32", "double": "float64"}


def _first(ndim: int, values: list[int]) -> Any:
    if ndim not in (1, 2, 3):
        refuse(ValueError, f"a grid cannot have {ndim} dimensions", "ask for 1, 2 or 3")
    return values[0] if ndim == 1 else tuple(values[:ndim])


def _grid(ndim: int) -> Any:
    thread = running()
    sides = zip(thread.block.xyz, thread.block.grid.block_dim, thread.xyz, strict=True)
    return _first(ndim, [int(block) * int(size) + int(i) for block, size, i in sides])


def _gridsize(ndim: int) -> Any:
    grid = running().block.grid
    sides = zip(grid.grid_dim, grid.block_dim, strict=True)
    return _first(ndim, [int(blocks) * int(size) for blocks, size in sides])


@cache
def _vector_class(count: int) -> Any:
    return namedtuple("Vector", ["x", "y", "z", "w"][:count])


def _vector(dtype: str, count: int, *parts: Any) -> Any:
    """`cuda.float32x4` and its kin, made of numbers and shorter vectors."""
    values = [x for part in parts for x in (part if isinstance(part, tuple) else [part])]
    if len(values) != count:
        refuse(TypeError, f"cuda.{dtype}x{count} is given {len(values)} numbers", f"pass {count}")
    return _vector_class(count)(*(cast(x, np.dtype(dtype)) for x in values))


def _named(make: Callable[[str, Any], Any], **rules: Any) -> dict[str, Any]:
    """Intrinsics of one family, which need their names for their diagnoses."""
    return {name: make(name, rule) for name, rule in rules.items()}


def _under(prefix: str, functions: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": function for name, function in functions.items()}


INTRINSICS: dict[str, Any] = {
    "warpsize": WARP,
    "grid": _grid,
    "gridsize": _gridsize,
    # Memory
    "shared.array": declared_arrays.shared_array,
    "local.array": declared_arrays.local_array,
    "const.array_like": declared_arrays.constant_array,
    **_under("atomic", ATOMICS),
    **dict.fromkeys(("ldca", "ldcg", "ldcs", "ldlu", "ldcv"), operator.getitem),  # no caches here
    **dict.fromkeys(("stcg", "stcs", "stwb", "stwt"), operator.setitem),
    # Order
    "threadfence_block": lambda: running().fence(whole_device=False),
    "threadfence": lambda: running().fence(whole_device=True),
    "threadfence_system": lambda: running().fence(whole_device=True),
    "nanosleep": lambda nanoseconds: None,  # a GPU too may sleep for no time at all
    "syncwarp": warp_intrinsics.syncwarp,
    "syncthreads": warp_intrinsics.syncthreads,
    **_named(counting_barrier, syncthreads_count=sum, syncthreads_and=all, syncthreads_or=any),
    # Warps
    **_named(
        shuffle,
        shfl_sync=lambda lane, source: source,
        shfl_up_sync=operator.sub,
        shfl_down_sync=operator.add,
        shfl_xor_sync=operator.xor,
    ),
    **_named(
        vote,
        all_sync=lambda votes: all(votes.values()),
        any_sync=lambda votes: any(votes.values()),
        eq_sync=lambda votes: len(set(votes.values())) == 1,
        ballot_sync=warp_intrinsics.ballot,
    ),
    "match_any_sync": warp_intrinsics.match_any_sync,
    "match_all_sync": warp_intrinsics.match_all_sync,
    "activemask": warp_intrinsics.activemask,
    "lanemask_lt": warp_intrinsics.lanemask_lt,
    # Numbers
    "popc": number_intrinsics.popc,
    "clz": number_intrinsics.clz,
    "ffs": number_intrinsics.ffs,
    "brev": number_intrinsics.brev,
    "fma": number_intrinsics.fma,
    "cbrt": number_intrinsics.cbrt,
    "selp": number_intrinsics.selp,
    "literal_unroll": lambda values: values,
    **_under("fp16", number_intrinsics.FP16),
    **_under("libdevice", number_intrinsics.LIBDEVICE),
    **{
        name: partial(_vector, dtype, count)
        for c_name, dtype in _C_NAMES.items()
        for count in (1, 2, 3, 4)
        for name in (f"{c_name}{count}", f"{dtype}x{count}")
    },
}
_PREFIXES = {path.partition(".")[0] for path in INTRINSICS if "." in path}

for _path, _function in INTRINSICS.items():  # Python names it when an argument is missing
    if isinstance(_function, FunctionType):
        _function.__qualname__ = f"cuda.{_path}"

Translate = Callable[[Any], Any]  # gives the simulator's own for an object that a kernel names


class _Namespace:
    """The names under one prefix, such as `cuda.atomic.`."""

    def __init__(self, prefix: str, translate: Translate) -> None:
        self._prefix, self._translate = prefix, translate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        found = vars(self)[name] = self._find(self._prefix + name)
        return found

    def _find(self, path: str) -> Any:
        if path in INTRINSICS:
            return INTRINSICS[path]
        if path in _PREFIXES:
            return _Namespace(f"{path}.", self._translate)
        if path == "synchronize":
            fix = "call cuda.syncthreads() for one block, or split the work into two launches"
            return Refused(partial(refuse, TypeError, "only the host has cuda.synchronize", fix))
        try:  # a number type, a module, or a second name for something in the table
            original = operator.attrgetter(path)(sys.modules["numba.cuda"])
        except AttributeError:
            known = [*INTRINSICS, *(name for name in vars(Cuda) if not name.startswith("_"))]
            (nearest,) = difflib.get_close_matches(path, known, 1, cutoff=0)
            problem = f"the simulator has no cuda.{path}"
            refuse(NotImplementedError, problem, f"check the name; the nearest is cuda.{nearest}")
        found = self._translate(original)
        return not_simulated(f"cuda.{path}") if found is original else found


@lru_cache(maxsize=4096)
def _as_int32(sides: Any) -> Any:
    return sides._make(map(I32, sides))


class Cuda(_Namespace):
    """`numba.cuda` itself."""

    threadIdx = property(lambda self: _as_int32(running().xyz))
    blockIdx = property(lambda self: _as_int32(running().block.xyz))
    blockDim = property(lambda self: _as_int32(running().block.grid.block_dim))
    gridDim = property(lambda self: _as_int32(running().block.grid.grid_dim))
    laneid = property(lambda self: I32(running().index % WARP))

    def __init__(self, translate: Translate) -> None:
        super().__init__("", translate)


class Refused:
    """Something that a kernel's module has. It is a mistake only once the kernel uses it."""

    def __init__(self, fail: Callable[[], NoReturn]) -> None:
        self._fail = fail

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._fail()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or current.get(None) is None:
            raise AttributeError(name)
        self._fail()

    __index__ = __float__ = __getitem__ = __setitem__ = __len__ = __call__


# Where Numba defines what a kernel may import by name, and the prefix that it has after `cuda.`.
_HOMES = {
    **dict.fromkeys(("stubs", "intrinsics", "cache_hints", "misc.special"), ""),
    **{name: f"{name}." for name in ("libdevice", "cg")},
    **{f"_internal.cuda_{name}": f"{name}." for name in ("fp16", "bf16", "fp8")},
}


def stand_in(value: Any) -> Any:
    """The simulator's own for something imported from `numba.cuda`; None for anything else."""
    if type(value).__name__ == "ExternFunction":
        return Refused(partial(not_simulated, f"C functions, such as {value.name}"))
    if type(value).__name__ == "Bfloat16":  # Numba's own type, which is written in C++
        return Refused(partial(not_simulated, "cuda.bf16.bfloat16"))
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    home = module.removeprefix("numba.cuda.")
    if home == module or home not in _HOMES:
        if type(value).__name__ == "_Intrinsic":
            return Refused(partial(not_simulated, f"@intrinsic functions, such as {name}"))
        return None
    path = _HOMES[home] + name.lstrip("_")
    if home == "stubs" and not hasattr(value, "aliases"):  # only the vector types have those
        problem = f"Numba cannot compile {path} under a name of its own"
        return Refused(partial(refuse, TypeError, problem, f"write cuda.{path} in the kernel"))
    found = INTRINSICS.get(path) or INTRINSICS.get(_HOMES[home] + name)
    return found or Refused(partial(not_simulated, f"cuda.{path}"))

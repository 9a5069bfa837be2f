"""Keeps the import paths of earlier releases working."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from matmul_book.layouts.dtypes import INT32, DType
from matmul_book.ptx import tma
from matmul_book.ptx.memory import stmatrix, store
from matmul_book.ptx.part import mark
from matmul_book.ptx.wgmma import pin, wgmma

# For each module as it was released, the names that have left it, and where they are now.
MOVED: dict[str, dict[str, str]] = {
    "benchmark.choice_studies": {"fit_rates": "authoring.fitting"},
    "ptx.clock": {"clock": "ptx.threads"},
    "ptx.cluster": {"multicast_box": "ptx.tma"},
    "ptx.instruction": {"Operand": "ptx.instruction:Constraint"},
    "ptx.layer_copies": {"layer_copies": "_moved"},
    "ptx.memory": {"store_global_pair": "_moved"},
    "ptx.overlap": dict.fromkeys(
        ["let_next_kernel_start", "wait_for_previous_kernel"], "ptx.threads"
    ),
    "ptx.staging": {
        "prefetch_layer_box": "ptx.tma",
        **dict.fromkeys(
            ["stmatrix_transposed", "store_shared_number", "store_shared_pair"], "_moved"
        ),
    },
    "ptx.warp_products": dict.fromkeys(["fma_run", "mma_run"], "ptx.mma"),
    "ptx.wgmma_k_major": dict.fromkeys(["pin_words", "wgmma_into"], "_moved"),
}


def _find(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module '{__package__}.{module}' has no attribute {name!r}")
    home, _, new_name = MOVED[module][name].partition(":")
    return resolve_name(f"{__package__}.{home}:{new_name or name}")


def install() -> None:
    """Give each old module a `__getattr__`, and first make it if it is gone."""
    for old, names in MOVED.items():
        full_name = f"{__package__}.{old}"
        try:
            module = import_module(full_name)
        except ModuleNotFoundError:
            module = sys.modules[full_name] = ModuleType(full_name)
            vars(module)["__all__"] = list(names)
            parent, _, child = full_name.rpartition(".")
            setattr(sys.modules[parent], child, module)
        vars(module)["__getattr__"] = partial(_find, old)


# These were instructions of their own, and are now forms of others.


class _LayerCopies(NamedTuple):
    load: Callable[..., None]
    multicast: Callable[..., None]
    store: Callable[..., None]


def layer_copies(hint: str | None) -> _LayerCopies:
    return _LayerCopies(
        mark(
            lambda address, tensor_map, along, across, layer, barrier: tma.load_box(
                address, tensor_map, along, across, barrier, layer, hint
            )
        ),
        mark(
            lambda address, tensor_map, along, across, layer, barrier, mask: tma.multicast_box(
                address, tensor_map, along, across, barrier, mask, layer, hint
            )
        ),
        mark(
            lambda tensor_map, along, across, layer, address: tma.store_box(
                tensor_map, along, across, address, layer, hint
            )
        ),
    )


def wgmma_into(sums: DType) -> Callable[..., Any]:
    return mark(lambda registers, a, b, shape, keep: wgmma(registers, a, b, shape, accumulate=keep))


@mark
def pin_words(registers: Any) -> Any:
    return pin(registers, INT32)


@mark
def stmatrix_transposed(address: int, registers: Any) -> None:
    stmatrix(address, *registers, transposed=True)


def store_shared_number(dtype: DType) -> Callable[..., Any]:
    return store("shared", dtype)


def store_shared_pair(dtype: DType) -> Callable[..., Any]:
    return mark(lambda address, pair: store("shared", dtype, 2)(address, pair))


def store_global_pair(dtype: DType) -> Callable[..., Any]:
    return mark(lambda address, pair: store("global", dtype, 2)(address, pair))

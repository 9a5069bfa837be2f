"""Starts a kernel on the GPU. Numba's own launch has no place for tensor maps."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from matmul_book.gpu import driver
from matmul_book.gpu.compile import Compiled, compile_launch
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.gpu.structure import flatten
from matmul_book.gpu.symbols import BOOL, F32, I32, I64, NUMBERS, type_of
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.tensor_map import MapFields

_C_TYPES = {BOOL: ctypes.c_bool, I32: ctypes.c_uint32, I64: ctypes.c_uint64, F32: ctypes.c_float}


@dataclass(frozen=True)
class Prepared:
    """A launch as the driver takes it. It holds addresses, and keeps no array alive."""

    ordinal: int
    function: Any
    sides: tuple[int, ...]
    dynamic_shared: int
    parameters: list[Any]

    def start(self, stream: int) -> None:
        """Put the kernel on a stream, and return without waiting."""
        with driver.using(self.ordinal):
            driver.launch(self.function, self.sides, self.dynamic_shared, stream, self.parameters)


def prepare(launch: Launch, gpu: Gpu, compiled: Compiled | None = None) -> Prepared:
    """Compile and load a launch whose arrays are on the GPU, and encode its arguments."""
    compiled = compiled or compile_launch(launch, gpu.arch)
    with driver.using(gpu.ordinal):
        return Prepared(
            gpu.ordinal,
            _loaded(compiled, gpu.ordinal),
            launch.grid_xyz + launch.block_xyz,
            compiled.dynamic_shared,
            [word for value in launch.args for word in _parameters(value)],
        )


@cache
def _loaded(compiled: Compiled, ordinal: int) -> Any:
    return driver.load(compiled.report.cubin, compiled.entry, compiled.dynamic_shared)


def _parameters(value: Any) -> list[Any]:
    """One argument as the kernel parameters that Numba spreads it over."""
    if isinstance(value, DeviceArray):
        no_owner = 0, 0
        fields = *no_owner, value.size, value.dtype.itemsize, value.pointer
        return [ctypes.c_int64(word) for word in (*fields, *value.shape, *value.strides)]
    if isinstance(value, NUMBERS):
        return [ctypes.create_string_buffer(np.asarray(value).tobytes())]
    leaves: list[Any] = []
    flatten(value, leaves)
    return [
        driver.encode(leaf) if isinstance(leaf, MapFields) else _C_TYPES[type_of(leaf)](leaf)
        for leaf in leaves
    ]

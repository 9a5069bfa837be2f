"""Starts a kernel on the GPU. Numba's own launch has no place for tensor maps."""

import ctypes
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from matmul_book.gpu import driver
from matmul_book.gpu.assemble import CompileReport
from matmul_book.gpu.compiler.compile import Compiled, compile_launch
from matmul_book.gpu.compiler.tracing.structure import Address, flatten
from matmul_book.gpu.compiler.tracing.symbols import BOOL, F32, F64, I32, I64, NUMBERS, type_of
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import NEVER_RUN, Architecture
from matmul_book.layouts.strides import address_of
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.ptx.dynamic_shared import NO_BYTES, WITH_PARTS
from matmul_book.ptx.launch import Launch, map_arrays
from matmul_book.ptx.tensor_map import MapFields

_C_TYPES = {
    BOOL: ctypes.c_bool,
    I32: ctypes.c_uint32,
    I64: ctypes.c_uint64,
    F32: ctypes.c_float,
    F64: ctypes.c_double,
}
_MOST_STREAMS = 64


@dataclass(eq=False)
class Prepared:
    """A launch as the driver takes it."""

    ordinal: int
    function: Any
    sides: tuple[int, ...]
    dynamic_shared: int
    cluster: int
    overlap: bool
    parameters: list[Any]
    table: Any = None  # of the parameters' addresses
    sources: Sequence[object] = ()  # for each parameter, the array or the number that it is from
    compiled: Compiled | None = None
    _configurations: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.table is None:
            addresses = [driver.address_of_parameter(parameter) for parameter in self.parameters]
            self.table = (ctypes.c_void_p * len(addresses))(*addresses)
        self._table_address = ctypes.addressof(self.table)

    def configuration(self, stream: int) -> Any:
        return driver.configuration(
            self.sides, self.dynamic_shared, stream, self.cluster, self.overlap
        )

    def point(self) -> None:
        """Give each pointer and tensor map its array's address."""
        for parameter, source in zip(self.parameters, self.sources, strict=True):
            if isinstance(source, DeviceArray):
                parameter.point_at(source.pointer)

    def start(self, stream: int) -> None:
        """Put the kernel on a stream, and return without waiting."""
        config = self._configurations.get(stream)
        if config is None:
            if len(self._configurations) == _MOST_STREAMS:
                self._configurations.clear()
            config = self._configurations[stream] = self.configuration(stream)
        driver.launch(self.ordinal, self.function, config, self._table_address)


def prepare(launch: Launch, gpu: Gpu, compiled: Compiled | None = None) -> Prepared:
    """Compile and load a launch whose arrays are on the GPU, and encode its arguments."""
    prepared = load(launch, gpu, compiled)
    with driver.using(gpu.ordinal):
        prepared.point()
    return prepared


def load(launch: Launch, gpu: Gpu, compiled: Compiled | None = None) -> Prepared:
    """`prepare`, but with no addresses yet. So its arrays may be stand-ins."""
    compiled = compiled or compile_launch(launch, gpu.arch)
    if gpu.arch.has_tcgen05 and "tcgen05." in compiled.report.ptx:
        _say_never_run(gpu.name)
    require_shared_fits(launch, compiled, gpu.arch)
    blackwell = (gpu.arch.assembled_for or gpu.arch).family == "Blackwell"
    prepared = _prepared(launch, compiled, gpu.ordinal, blackwell)
    prepared.function = _loaded(compiled, gpu.ordinal)
    if launch.shared_bytes:
        with driver.using(gpu.ordinal):
            driver.allow_shared(prepared.function, prepared.dynamic_shared)
    return prepared


@cache
def _say_never_run(card: str) -> None:
    print(
        f"matmul_book: the book's tcgen05 code is {NEVER_RUN}, so check what the {card} gives. "
        "`python -m matmul_book blackwell` does.",
        file=sys.stderr,
    )


def require_shared_fits(launch: Launch, compiled: Compiled, arch: Architecture) -> None:
    """The launch's dynamic shared memory, which compiling knows nothing of."""
    declared = "%dynamic_smem_size" in compiled.report.ptx  # Numba reads it for the array's shape
    if declared and (compiled.dynamic_shared or not launch.shared_bytes):
        problem, fix = WITH_PARTS if compiled.dynamic_shared else NO_BYTES
        raise ValueError(f"{problem}. Fix: {fix}")
    total = compiled.report.shared_bytes + launch.shared_bytes
    if launch.shared_bytes and total > arch.shared_bytes:
        raise ValueError(arch.too_much_shared(total))


def report_on(launch: Launch, arch: Architecture) -> CompileReport:
    """The compiler's report, with the launch's dynamic shared memory counted in."""
    compiled = compile_launch(launch, arch)
    require_shared_fits(launch, compiled, arch)
    return replace(compiled.report, shared_bytes=compiled.report.shared_bytes + launch.shared_bytes)


def launch_facts(launch: Launch, arch: Architecture) -> dict[str, Any]:
    """All that the assembler and the driver would be given for a launch. It needs no GPU.

    The arrays may be NumPy's. Of their addresses, only the alignment is kept.
    """

    def anywhere(name: str, array: Any) -> DeviceArray:
        return DeviceArray(address_of(array) % CHUNK, array.shape, array.strides, array.dtype)

    def bits(parameter: Any, source: object) -> str:
        if isinstance(parameter, driver.TensorMap):
            numbers = np.hstack([np.array(x, object) for x in parameter.arguments])
            parameter = (ctypes.c_uint64 * len(numbers))(*map(int, numbers))
        elif isinstance(source, DeviceArray):
            parameter.point_at(source.pointer)
        return bytes(parameter).hex()

    launch = replace(launch, args=map_arrays("", launch.args, anywhere, anywhere))
    compiled = compile_launch(launch, arch)
    require_shared_fits(launch, compiled, arch)
    prepared = _prepared(launch, compiled, 0, False)
    return {
        "ptx": _without_names(compiled.report.ptx),
        "ptxas": compiled.report.options,
        "launch": driver.settings_in(prepared.configuration(0)),
        "parameters": list(map(bits, prepared.parameters, prepared.sources)),
    }


def _without_names(ptx: str) -> str:
    """PTX with no comments, and with its symbols and registers numbered as they first appear."""
    ptx = re.sub(r"//.*|.*NumbaEnv.*|(?<=%)([a-z]+)<\d+>", r"\1", ptx)
    ptx = ptx.replace("mbarrier.arrive.release.cta", "mbarrier.arrive")  # those are the defaults
    names: dict[str, str] = {}
    pattern = r"\b(?:_ZN\w+|_cudapy_[a-z]+_\d+|\w+_entry(?=\b|_param))|(?<=%)[a-z]+\d+\b"
    ptx = re.sub(pattern, lambda name: names.setdefault(name[0], f"name{len(names)}"), ptx)
    return " ".join(ptx.split())


def _prepared(launch: Launch, compiled: Compiled, ordinal: int, blackwell: bool) -> Prepared:
    pairs = _parameters(launch.args)
    sources = [source for _, source in pairs]
    made = [
        driver.TensorMap.of(x, ordinal, blackwell) if isinstance(x, MapFields) else x
        for x, _ in pairs
    ]
    sides = launch.grid_xyz + launch.block_xyz
    shared = compiled.dynamic_shared + int(launch.shared_bytes)
    return Prepared(
        ordinal, None, sides, shared, launch.cluster, launch.overlap, made, None, sources, compiled
    )


@cache
def _loaded(compiled: Compiled, ordinal: int) -> Any:
    with driver.using(ordinal):
        return driver.load(compiled.report.cubin, compiled.entry, compiled.dynamic_shared)


def _parameters(value: Any) -> list[tuple[Any, object]]:
    """The kernel parameters that Numba spreads an argument over, each with its source.

    A pointer is blank, and a tensor map is still its `MapFields`.
    """
    if isinstance(value, DeviceArray):
        no_owner = 0, 0
        before = [(ctypes.c_int64(x), x) for x in (*no_owner, value.size, value.dtype.itemsize)]
        after = [(ctypes.c_int64(x), x) for x in (*value.shape, *value.strides)]
        return [*before, (driver.Pointer(), value), *after]
    if isinstance(value, NUMBERS):
        return [(ctypes.create_string_buffer(np.asarray(value).tobytes()), value)]
    if type(value) is tuple:
        return [pair for item in value for pair in _parameters(item)]
    leaves: list[Any] = []
    flatten(value, leaves)
    return list(map(_parameter, leaves))


def _parameter(leaf: Any) -> tuple[Any, object]:
    if isinstance(leaf, Address):
        return driver.Pointer(), leaf.array
    if isinstance(leaf, MapFields):
        return leaf, leaf.lines
    return _C_TYPES[type_of(leaf)](leaf), leaf

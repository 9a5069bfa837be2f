"""Starts a kernel on the GPU. Numba's own launch has no place for tensor maps."""

import ctypes
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from matmul_book.gpu import driver
from matmul_book.gpu.assemble import CompileReport
from matmul_book.gpu.compiler.compile import Compiled, compile_all, compile_launch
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
_Encode = Callable[[Address | MapFields], Any]  # makes the parameter for an address or a tensor map


class Pointer(NamedTuple):
    """A parameter that holds an array's address: bare, or inside a tensor map."""

    parameter: Any
    array: DeviceArray


class Scalar(NamedTuple):
    """A parameter that holds one of a part's NumPy scalars."""

    parameter: Any
    number: np.generic


@dataclass(eq=False)
class Prepared:
    """A launch as the driver takes it. It holds addresses, and keeps no array alive."""

    ordinal: int
    function: Any
    sides: tuple[int, ...]
    dynamic_shared: int
    cluster: int
    overlap: bool
    parameters: list[Any]
    table: Any = None  # of the parameters' addresses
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

    def start(self, stream: int) -> None:
        """Put the kernel on a stream, and return without waiting."""
        config = self._configurations.get(stream)
        if config is None:
            if len(self._configurations) == _MOST_STREAMS:
                self._configurations.clear()
            config = self._configurations[stream] = self.configuration(stream)
        driver.launch(self.ordinal, self.function, config, self._table_address)


def prepare(
    launch: Launch,
    gpu: Gpu,
    compiled: Compiled | None = None,
    pointers: list[Pointer] | None = None,
    scalars: list[Scalar] | None = None,
) -> Prepared:
    """Compile and load a launch whose arrays are on the GPU, and encode its arguments.

    The parameters that hold addresses are appended to `pointers`, and the parts' NumPy scalars to
    `scalars`.
    """
    compiled = compiled or compile_launch(launch, gpu.arch)
    found = [] if pointers is None else pointers

    def pointer(leaf: Address | MapFields) -> Any:
        if isinstance(leaf, Address):
            found.append(Pointer(ctypes.c_uint64(leaf.array.pointer), leaf.array))
        else:
            found.append(Pointer(driver.encode(leaf), cast(DeviceArray, leaf.lines)))
            if (gpu.arch.assembled_for or gpu.arch).family == "Blackwell":
                driver.mend_for_blackwell(found[-1].parameter, leaf)
        return found[-1].parameter

    if gpu.arch.has_tcgen05 and "tcgen05." in compiled.report.ptx:
        _say_never_run(gpu.name)
    require_shared_fits(launch, compiled, gpu.arch)
    with driver.using(gpu.ordinal):
        function = _loaded(compiled, gpu.ordinal)
        prepared = _prepared(launch, compiled, gpu.ordinal, function, pointer, scalars)
        if launch.shared_bytes:
            driver.allow_shared(function, prepared.dynamic_shared)
        return prepared


def load_all(launches: list[Launch], gpu: Gpu, each: Callable[[int, int], None]) -> int:
    """Compile side by side, and load. Returns the number of distinct kernels."""
    distinct = compile_all(launches, gpu.arch, each)
    for launch in distinct:
        outline(launch, gpu, [])
    return len(distinct)


def outline(launch: Launch, gpu: Gpu, scalars: list[Scalar]) -> Prepared:
    """`prepare`, but each address and tensor map is left as a `Placeholder`."""
    compiled = compile_launch(launch, gpu.arch)
    with driver.using(gpu.ordinal):
        function = _loaded(compiled, gpu.ordinal)
    return _prepared(launch, compiled, gpu.ordinal, function, Placeholder.of, scalars)


class Placeholder(ctypes.c_uint64):
    leaf: Address | MapFields

    @classmethod
    def of(cls, leaf: Address | MapFields) -> "Placeholder":
        (made := cls()).leaf = leaf
        return made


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


def describe(launch: Launch, arch: Architecture) -> dict[str, Any]:
    """All that the assembler and the driver would be given for a launch. It needs no GPU.

    The arrays may be NumPy's. Of their addresses, only the alignment is kept.
    """

    def anywhere(name: str, array: Any) -> DeviceArray:
        return DeviceArray(address_of(array) % CHUNK, array.shape, array.strides, array.dtype)

    def pointer(leaf: Address | MapFields) -> Any:
        if isinstance(leaf, Address):
            return ctypes.c_uint64(leaf.array.pointer)
        numbers = np.hstack([np.array(x, object) for x in driver.encoding(leaf)])
        return (ctypes.c_uint64 * len(numbers))(*map(int, numbers))

    launch = replace(launch, args=map_arrays("", launch.args, anywhere, anywhere))
    compiled = compile_launch(launch, arch)
    require_shared_fits(launch, compiled, arch)
    prepared = _prepared(launch, compiled, 0, None, pointer)
    return {
        "ptx": _without_names(compiled.report.ptx),
        "ptxas": compiled.report.options,
        "launch": driver.settings_in(prepared.configuration(0)),
        "parameters": [bytes(parameter).hex() for parameter in prepared.parameters],
    }


def _without_names(ptx: str) -> str:
    """PTX with no comments, and with its symbols and registers numbered as they first appear."""
    ptx = re.sub(r"//.*|.*NumbaEnv.*|(?<=%)([a-z]+)<\d+>", r"\1", ptx)
    ptx = ptx.replace("mbarrier.arrive.release.cta", "mbarrier.arrive")  # those are the defaults
    names: dict[str, str] = {}
    pattern = r"\b(?:_ZN\w+|_cudapy_[a-z]+_\d+|\w+_entry(?=\b|_param))|(?<=%)[a-z]+\d+\b"
    ptx = re.sub(pattern, lambda name: names.setdefault(name[0], f"name{len(names)}"), ptx)
    return " ".join(ptx.split())


def _prepared(
    launch: Launch,
    compiled: Compiled,
    ordinal: int,
    function: Any,
    pointer: _Encode,
    scalars: list[Scalar] | None = None,
) -> Prepared:
    scalars = [] if scalars is None else scalars
    return Prepared(
        ordinal,
        function,
        launch.grid_xyz + launch.block_xyz,
        compiled.dynamic_shared + int(launch.shared_bytes),
        launch.cluster,
        launch.overlap,
        [word for value in launch.args for word in _parameters(value, pointer, scalars)],
    )


@cache
def _loaded(compiled: Compiled, ordinal: int) -> Any:
    return driver.load(compiled.report.cubin, compiled.entry, compiled.dynamic_shared)


def _parameters(value: Any, pointer: _Encode, scalars: list[Scalar]) -> list[Any]:
    """One argument as the kernel parameters that Numba spreads it over."""
    if isinstance(value, DeviceArray):
        no_owner = 0, 0
        before = map(ctypes.c_int64, (*no_owner, value.size, value.dtype.itemsize))
        after = map(ctypes.c_int64, (*value.shape, *value.strides))
        return [*before, pointer(Address(value)), *after]
    if isinstance(value, NUMBERS):
        return [ctypes.create_string_buffer(np.asarray(value).tobytes())]
    if type(value) is tuple:
        return [word for item in value for word in _parameters(item, pointer, scalars)]
    leaves: list[Any] = []
    flatten(value, leaves)
    words = [
        pointer(x) if isinstance(x, Address | MapFields) else _C_TYPES[type_of(x)](x)
        for x in leaves
    ]
    scalars += [Scalar(*x) for x in zip(words, leaves, strict=True) if isinstance(x[1], np.generic)]
    return words

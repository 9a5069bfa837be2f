"""The few calls to the CUDA driver that the package makes."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from cuda.bindings import driver as cu

from matmul_book.errors import GpuError
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.strides import address_of, row_pitch, span
from matmul_book.ptx.tensor_map import MapFields

_MAP_BYTES = 128
_MOST_ADDRESSES = 128  # that a map remembers: a model's layers of one shape share theirs
_SMALL_TENSOR_BYTES = 128 * 1024
_ATTRIBUTE_BYTES = 64  # the union that holds a launch attribute's value
_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}
_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # a copy only moves bits
_PROMOTIONS: dict[Any, Any] = {
    size: getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{size}B")
    for size in (128, 256)
}
_MODES = cu.CUstreamCaptureMode
_SHARED_LIMIT = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


def _ok(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status != cu.CUresult.CUDA_SUCCESS:
        text = cu.cuGetErrorString(status)[1]
        raise GpuError(f"{status.name}: {text.decode()}" if text else status.name)
    return values[0] if values else None


def version() -> int:
    """The newest CUDA that the driver runs, as 1000 × major + 10 × minor."""
    return int(_ok(cu.cuDriverGetVersion()))


def current_device() -> int:
    return int(_ok(cu.cuCtxGetDevice())) if int(_ok(cu.cuCtxGetCurrent())) else 0


def device_name(ordinal: int) -> str:
    name: bytes = _ok(cu.cuDeviceGetName(256, ordinal))
    return name.split(b"\0")[0].decode()


def attribute(ordinal: int, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_ok(cu.cuDeviceGetAttribute(which, ordinal)))


def device_of(pointer: int) -> int:
    which = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_ok(cu.cuPointerGetAttribute(which, pointer)))


@cache
def _primary_context(ordinal: int) -> Any:
    """The context that PyTorch, CuPy and Numba use too."""
    return _ok(cu.cuDevicePrimaryCtxRetain(ordinal))


@contextmanager
def using(ordinal: int) -> Iterator[None]:
    """Make a GPU current on this thread for a while. The calls below need it."""
    _ok(cu.cuCtxPushCurrent(_primary_context(ordinal)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


class Allocation:
    """GPU memory that is freed with this object, once the kernels that use it have ended.

    With a `stream`, it is taken and freed in that stream's order, and the host waits for nothing.
    """

    def __init__(self, ordinal: int, nbytes: int, stream: int | None = None) -> None:
        size = max(nbytes, 1)
        with using(ordinal):
            taken = cu.cuMemAlloc(size) if stream is None else cu.cuMemAllocAsync(size, stream)
        self.pointer = int(_ok(taken))
        weakref.finalize(self, _free, ordinal, self.pointer, stream).atexit = False


def _free(ordinal: int, pointer: int, stream: int | None) -> None:
    with using(ordinal):
        if stream is None:
            cu.cuMemFree(pointer)
        else:
            cu.cuMemFreeAsync(pointer, stream)


def copy(target: int, source: int, nbytes: int, stream: int) -> None:
    """Copy between host and GPU, either way, and wait for it."""
    if nbytes:
        _ok(cu.cuMemcpyAsync(target, source, nbytes, stream))
    synchronize(stream)


def synchronize(stream: int) -> None:
    _ok(cu.cuStreamSynchronize(stream))


def order_after(ordinal: int, stream: int, earlier: int) -> None:
    """Work put on `stream` from now on waits for what is on `earlier` now. The host does not."""
    with using(ordinal):
        event = _ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            _ok(cu.cuEventRecord(event, earlier))
            _ok(cu.cuStreamWaitEvent(stream, event, 0))
        finally:
            cu.cuEventDestroy(event)


def is_capturing(stream: int) -> bool:
    """Whether work on this stream is being recorded as a CUDA graph, and not run."""
    return bool(int(_ok(cu.cuStreamIsCapturing(stream))))


@contextmanager
def allowing_allocation() -> Iterator[None]:
    """Let this thread call `cuMemAlloc`, which would otherwise fail during a capture, and end it.

    The driver forbids it only because a replay will not allocate again, which is what we want.
    """
    before = _ok(cu.cuThreadExchangeStreamCaptureMode(_MODES.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        _ok(cu.cuThreadExchangeStreamCaptureMode(before))


@cache
def trial_stream(ordinal: int) -> int:
    """A blocking stream: while it is captured, work on the default stream is an error."""
    with using(ordinal):
        return int(_ok(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_DEFAULT))))


def can_capture(work: Callable[[], object], ordinal: int) -> bool:
    """Whether `work`, which runs well by itself, can be captured on the `trial_stream`.

    It asks the driver directly: a capture of PyTorch's that fails leaves PyTorch unusable.
    """
    stream = trial_stream(ordinal)
    with using(ordinal):
        _ok(cu.cuStreamBeginCapture(stream, _MODES.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    try:
        work()
    except Exception:  # each library has its own error for this
        return False
    finally:
        with using(ordinal):
            status, graph = cu.cuStreamEndCapture(stream)
            if status == cu.CUresult.CUDA_SUCCESS:
                cu.cuGraphDestroy(graph)
    return bool(status == cu.CUresult.CUDA_SUCCESS)


def variable(function: Any, name: str) -> int:
    """The address of a global variable of a kernel's module."""
    return int(_ok(cu.cuModuleGetGlobal(_ok(cu.cuFuncGetModule(function)), name.encode())))


def load(cubin: bytes, entry: str, dynamic_shared: int) -> Any:
    function = _ok(cu.cuModuleGetFunction(_ok(cu.cuModuleLoadData(cubin)), entry.encode()))
    _ok(cu.cuFuncSetAttribute(function, _SHARED_LIMIT, dynamic_shared))
    return function


def allow_shared(function: Any, nbytes: int) -> None:
    """Raise a kernel's limit on dynamic shared memory. It never falls: older launches need it."""
    if int(_ok(cu.cuFuncGetAttribute(_SHARED_LIMIT, function))) < nbytes:
        _ok(cu.cuFuncSetAttribute(function, _SHARED_LIMIT, nbytes))


def encoding(fields: MapFields) -> tuple[Any, ...]:
    """The arguments of `cuTensorMapEncodeTiled`."""
    lines = fields.lines
    element = "TFLOAT32" if fields.tf32 else _ELEMENT_TYPES[lines.dtype.itemsize]
    rank, pitch = len(lines.shape), row_pitch(lines)
    layer_pitch = lines.strides[0] if lines.shape[0] > 1 else pitch  # a lone layer's is not used
    return (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        rank,
        address_of(lines),
        [cu.cuuint64_t(size) for size in lines.shape[::-1]],
        [cu.cuuint64_t(stride) for stride in (pitch, layer_pitch)[: rank - 1]],
        [cu.cuuint32_t(side) for side in (*fields.box, 1)[:rank]],
        [cu.cuuint32_t(1)] * rank,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(_SWIZZLE_CODES[fields.swizzle]),
        _PROMOTIONS[fields.promotion],
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class Pointer(ctypes.c_uint64):
    """A kernel's parameter that holds a bare address."""

    def point_at(self, address: int) -> None:
        self.value = address


class TensorMap:
    """A kernel's parameter that holds a tensor map. It is encoded when it first gets an address."""

    def __init__(self, ordinal: int, arguments: Sequence[Any], mended: bool = False) -> None:
        self.ordinal, self.arguments, self.mended = ordinal, arguments, mended
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        # The driver changes a map in place only if it lies on a multiple of 64 bytes.
        self.address = round_up(ctypes.addressof(self._memory), _MAP_BYTES)
        start = self.address - ctypes.addressof(self._memory)
        self._bytes = memoryview(self._memory).cast("B")[start : start + _MAP_BYTES]
        self._earlier: dict[int, bytes] = {}  # by address
        self._handle: Any = None

    @classmethod
    def of(cls, fields: MapFields, ordinal: int, blackwell: bool) -> "TensorMap":
        """On a Blackwell, the map of a small tensor with gaps can fault unless bit 85 is cleared.

        That is NVIDIA's advice in the release notes of driver 595.71.05. CUTLASS and Triton clear
        the bit for every small tensor, gaps or none.
        """
        mended = blackwell and (ends := span(fields.lines))[1] - ends[0] < _SMALL_TENSOR_BYTES
        return cls(ordinal, encoding(fields), mended)

    def point_at(self, address: int) -> None:
        """Allocators hand out the same addresses again, and copying is quicker than the driver."""
        if earlier := self._earlier.get(address):
            self._bytes[:] = earlier
            return
        if self._write(address)[0]:
            with using(self.ordinal):  # a new thread has no context yet
                _ok(self._write(address))
        if self.mended:
            ctypes.c_uint64.from_address(self.address + 8).value &= ~(1 << (85 - 64))
        if len(self._earlier) == _MOST_ADDRESSES:
            self._earlier.clear()
        self._earlier[address] = self._bytes.tobytes()

    def _write(self, address: int) -> tuple[Any, ...]:
        if self._handle is not None:
            return cu.cuTensorMapReplaceAddress(self._handle, address)
        element, rank, _, *rest = self.arguments
        status, encoded = cu.cuTensorMapEncodeTiled(element, rank, address, *rest)
        if not status:
            ctypes.memmove(self.address, encoded.getPtr(), _MAP_BYTES)
            self._handle = cu.CUtensorMap(_ptr=self.address)
        return (status,)

    def resized(
        self, sizes: Mapping[int, int], box: tuple[int, int] | None, promotion: int | None
    ) -> "TensorMap":
        """A copy, with `sizes[x]` for each length or stride x, and perhaps another box."""
        new = list(self.arguments)
        for i in 3, 4:
            new[i] = [cu.cuuint64_t(sizes[int(x)]) if int(x) in sizes else x for x in new[i]]
        if box:
            new[5] = [cu.cuuint32_t(box[0]), cu.cuuint32_t(box[1]), *new[5][2:]]
            new[9] = _PROMOTIONS[promotion]
        return TensorMap(self.ordinal, new, self.mended)


def encode(fields: MapFields) -> TensorMap:
    """A finished map, for a launch that is put together by hand on a Hopper."""
    (made := TensorMap(current_device(), encoding(fields))).point_at(address_of(fields.lines))
    return made


def address_of_parameter(parameter: Any) -> int:
    return parameter.address if type(parameter) is TensorMap else ctypes.addressof(parameter)


@lru_cache(maxsize=1024)
def configuration(
    sides: tuple[int, ...], shared: int, stream: int, cluster: int, overlap: bool
) -> Any:
    """All of a launch but its kernel and parameters. `sides` is the grid's and the block's."""
    config, attributes, names = cu.CUlaunchConfig(), [], cu.CUlaunchAttributeID
    config.gridDimX, config.gridDimY, config.gridDimZ = sides[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = sides[3:]
    config.sharedMemBytes, config.hStream = shared, cu.CUstream(stream)
    if cluster > 1:
        attributes.append(size := cu.CUlaunchAttribute())
        size.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
    if overlap:
        attributes.append(early := cu.CUlaunchAttribute())
        early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def settings_in(config: Any) -> list[Any]:
    """A launch configuration, read back as plain values."""
    sides = [getattr(config, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
    attributes = [
        [int(x.id), ctypes.string_at(x.value.getPtr(), _ATTRIBUTE_BYTES).hex()]
        for x in config.attrs[: config.numAttrs]
    ]
    return [*sides, config.sharedMemBytes, attributes]


def launch(ordinal: int, function: Any, config: Any, parameters: int) -> None:
    """Start a kernel. `parameters` is the address of an array of its parameters' addresses."""
    if cu.cuCtxGetCurrent()[1] == _primary_context(ordinal):  # quicker than switching to it
        outcome = cu.cuLaunchKernelEx(config, function, parameters, 0)
    else:
        with using(ordinal):
            outcome = cu.cuLaunchKernelEx(config, function, parameters, 0)
    if outcome[0]:
        _ok(outcome)

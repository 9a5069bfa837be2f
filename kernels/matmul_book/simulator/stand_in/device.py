"""The one simulated device, with its streams and events. All work is done when it is queued."""

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, Self

from matmul_book.layouts import hardware
from matmul_book.layouts.cards import DATA_SHEETS

__all__ = [
    *("close", "cuda_error", "current_context", "default_stream", "defer_cleanup", "detect"),
    *("event", "event_elapsed_time", "get_current_device", "gpus", "is_available"),
    *("is_bfloat16_supported", "is_float16_supported", "is_fp8_supported", "is_supported_version"),
    *("legacy_default_stream", "list_devices", "per_thread_default_stream", "profile_start"),
    *("profile_stop", "profiling", "require_context", "select_device", "stream", "synchronize"),
]

_CARD = DATA_SHEETS["H100"]
_MEMORY_BYTES = 80 * 2**30


def _nothing(*args: Any, **options: Any) -> None:
    pass


class _Name(str):
    def decode(self, *args: str) -> str:
        """Numba's built-in `cuda` gives the name as bytes, and numba-cuda as text."""
        return str(self)


class Device:
    """An H100 SXM, by NVIDIA's programming guide and data sheet."""

    id, name, uuid = 0, _Name("Simulated H100"), "GPU-00000000-0000-0000-0000-000000000000"
    compute_capability = divmod(_CARD.capability, 10)
    COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = compute_capability
    supports_float16 = supports_bfloat16 = supports_fp8 = True
    WARP_SIZE, MULTIPROCESSOR_COUNT = hardware.WARP, _CARD.multiprocessors
    MAX_THREADS_PER_BLOCK = MAX_BLOCK_DIM_X = MAX_BLOCK_DIM_Y = hardware.MAX_BLOCK_THREADS
    MAX_BLOCK_DIM_Z = 64
    MAX_GRID_DIM_X, MAX_GRID_DIM_Y, MAX_GRID_DIM_Z = hardware.MAX_GRID
    MAX_THREADS_PER_MULTIPROCESSOR = _CARD.most_warps * hardware.WARP
    MAX_THREADS_PER_MULTI_PROCESSOR = MAX_THREADS_PER_MULTIPROCESSOR  # the built-in's spelling
    MAX_BLOCKS_PER_MULTIPROCESSOR = _CARD.most_blocks
    MAX_REGISTERS_PER_BLOCK = MAX_REGISTERS_PER_MULTIPROCESSOR = hardware.REGISTERS_PER_SM
    MAX_SHARED_MEMORY_PER_BLOCK = hardware.STATIC_SHARED_BYTES
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = hardware.HOPPER.shared_bytes
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = _CARD.shared_bytes
    TOTAL_CONSTANT_MEMORY, L2_CACHE_SIZE = 64 * 2**10, 50 * 2**20
    CLOCK_RATE, MEMORY_CLOCK_RATE, GLOBAL_MEMORY_BUS_WIDTH = 1_980_000, 2_619_000, 5120  # kHz, bits
    SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO, ASYNC_ENGINE_COUNT = 2, 3
    CAN_MAP_HOST_MEMORY = CONCURRENT_KERNELS = MANAGED_MEMORY = UNIFIED_ADDRESSING = 1
    PCI_BUS_ID = PCI_DEVICE_ID = PCI_DOMAIN_ID = INTEGRATED = KERNEL_EXEC_TIMEOUT = TCC_DRIVER = 0
    reset = __exit__ = _nothing

    def __enter__(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the simulator's device has no {name}")

    def __repr__(self) -> str:
        return f"<CUDA device {self.id} '{self.name}'>"


class MemoryInfo(NamedTuple):
    free: int
    total: int


class Context:
    device = Device()
    synchronize = reset = _nothing

    @property
    def deallocations(self) -> list[Any]:
        """Programs clear it to free memory at once."""
        return []

    def get_memory_info(self) -> MemoryInfo:
        return MemoryInfo(_MEMORY_BYTES, _MEMORY_BYTES)


class _Devices(list[Device]):
    current = Context.device
    lst = property(list)


gpus = _Devices([Context.device])


def select_device(device_id: int) -> Device:
    if device_id != 0:
        raise IndexError(f"the simulator has one device, so there is no device {device_id}")
    return Context.device


def current_context(devnum: int | None = None) -> Context:
    select_device(devnum or 0)
    return Context()


def detect() -> bool:
    print(f"Found 1 CUDA devices\nid 0    {Device.name}    [SUPPORTED]")
    return True


class Stream:
    synchronize = _nothing

    def auto_synchronize(self) -> AbstractContextManager[Self]:
        return nullcontext(self)

    def add_callback(self, callback: Callable[[Self, int, Any], Any], arg: Any = None) -> None:
        callback(self, 0, arg)

    def async_done(self) -> "asyncio.Future[Self]":
        done = asyncio.get_running_loop().create_future()
        done.set_result(self)
        return done


def require_stream(given: Any) -> None:
    if given and not isinstance(given, Stream):
        raise TypeError(f"a stream is 0 or comes from cuda.stream(), so it cannot be {given!r}")


class Event:
    synchronize = wait = _nothing

    def __init__(self, timing: bool = True) -> None:
        self._timing = timing
        self._seconds: float | None = None

    def record(self, stream: Any = 0) -> None:
        require_stream(stream)
        self._seconds = time.perf_counter() if self._timing else None

    def query(self) -> bool:
        return True

    def elapsed_time(self, evtend: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or evtend._seconds is None:
            raise RuntimeError("to be timed, both events must have timing=True and be recorded")
        _say_whose_time()
        return max(1e3 * (evtend._seconds - self._seconds), 1e-3)  # a browser's clock is coarse


def event_elapsed_time(evtstart: Event, evtend: Event) -> float:
    return evtstart.elapsed_time(evtend)


@cache
def _say_whose_time() -> None:
    print("matmul_book: events time the simulator, which says nothing of a GPU.", file=sys.stderr)


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def require_context(function: Any) -> Any:
    return function


stream, event = Stream, Event
default_stream = legacy_default_stream = per_thread_default_stream = _giving(Stream())
get_current_device, list_devices = _giving(Context.device), _giving(gpus)
is_available = is_supported_version = _giving(True)
is_float16_supported = is_bfloat16_supported = is_fp8_supported = _giving(True)
synchronize = close = cuda_error = profile_start = profile_stop = _nothing
defer_cleanup = profiling = nullcontext

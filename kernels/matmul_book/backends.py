"""Chooses between the GPU and the simulator, and says so when it has to choose the simulator."""

import sys

from matmul_book.errors import Unavailable
from matmul_book.gpu.probe import Gpu, find_gpu
from matmul_book.layouts.hardware import HOPPER, Architecture

BACKENDS = ("auto", "gpu", "simulator")

_said: set[str] = set()


def require_backend(backend: str) -> None:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'gpu' or 'simulator', not {backend!r}")


def gpu_with(needs: Architecture, ordinal: int | None = None) -> Gpu:
    """The GPU, if it can run code written for `needs`. Otherwise Unavailable says why not."""
    gpu = find_gpu(ordinal)
    if not gpu.arch.includes(needs):
        raise Unavailable(
            f"the {gpu.name} is {gpu.arch} and tensor-core kernels need {needs}; "
            'use an H100 or H200, or backend="simulator"'
        )
    return gpu


def choose(backend: str, needs: Architecture, ordinal: int | None = None) -> Gpu | None:
    """The GPU to run on, or None for the simulator."""
    require_backend(backend)
    if backend == "simulator":
        return None
    try:
        return gpu_with(needs, ordinal)
    except Unavailable as error:
        if backend == "gpu":
            raise
        if (cause := _cause(error)) not in _said:
            _said.add(cause)
            print(f"matmul_book: running in the CPU simulator, because {cause}.", file=sys.stderr)
        return None


def _cause(reason: Exception) -> str:
    """A message without its fix, which `doctor` gives."""
    return str(reason).split("; ")[0]


def where() -> None:
    """Print where `backend="auto"` runs the Hopper kernels. Later calls won't say it again."""
    try:
        print(f"Kernels run on: {gpu_with(HOPPER).name}")
    except Unavailable as error:
        _said.add(_cause(error))
        print(f"Kernels run on: the CPU simulator, because {_cause(error)}")

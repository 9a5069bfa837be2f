"""Chooses between the GPU and the simulator, and says so when it has to choose the simulator."""

import sys

from matmul_book.errors import Unavailable
from matmul_book.gpu.probe import Gpu, find_gpu, require_supported
from matmul_book.layouts.hardware import SM_75, SM_80, Architecture

BACKENDS = ("auto", "gpu", "simulator")

_OLD_CARD = "the card lacks an instruction"
_said: set[str] = set()


def require_backend(backend: str) -> None:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'gpu' or 'simulator', not {backend!r}")


class WrongCard(Unavailable):
    """There is a GPU, but it lacks an instruction."""


def gpu_with(needs: Architecture, ordinal: int | None = None) -> Gpu:
    """The GPU, if it can run code written for `needs`. Otherwise Unavailable says why not."""
    require_supported(gpu := find_gpu(ordinal))
    if gpu.arch.includes(needs):
        return gpu
    lack = f"this kernel's instructions arrived with {needs}"
    if needs.has_wgmma:
        lack = f"this kernel uses wgmma, which only {needs} (an H100 or H200) has"
    elif needs.has_tcgen05:
        lack = f"this kernel uses tcgen05, which {needs.who_has_it} (a B200, for one)"
    elif needs == SM_80:
        lack += ", as did tensor cores for bfloat16"
    instead = 'version="p3"' if gpu.arch.includes(SM_80) else 'version="p3" in float16'
    instead = instead if gpu.arch.includes(SM_75) else 'version="v0_tiled"'
    instead = 'version="v4"' if gpu.arch.has_wgmma else instead
    raise WrongCard(
        f"the {gpu.name} is {gpu.arch}, and {lack}",
        f'use {instead} on this card, or backend="simulator"',
    )


def choose(backend: str, needs: Architecture, ordinal: int | None = None) -> Gpu | None:
    """The GPU to run on, or None for the simulator."""
    require_backend(backend)
    if backend == "simulator":
        return None
    try:
        return gpu_with(needs, ordinal)
    except WrongCard as error:
        if backend == "gpu":
            raise
        note_old_card(str(error))
    except Unavailable as error:
        if backend == "gpu":
            raise
        _note(error.cause)
    return None


def note_old_card(reason: str) -> None:
    """Say why a kernel is simulated though there is a GPU, unless `where` has."""
    if _OLD_CARD not in _said:
        _note(reason)


def _note(reason: str) -> None:
    if reason not in _said:
        _said.add(reason)
        print(f"matmul_book: running in the CPU simulator, because {reason}.", file=sys.stderr)


def where() -> None:
    """Print where `backend="auto"` runs the kernels. Later calls won't say it again."""
    try:
        require_supported(gpu := find_gpu())
    except Unavailable as error:
        _said.add(error.cause)
        print(f"Kernels run on: the CPU simulator, because {error.cause}")
        return
    rest = ""
    if not gpu.arch.has_wgmma:
        _said.add(_OLD_CARD)
        rest = f", or the CPU simulator if they use what {gpu.arch} lacks, such as wgmma"
    print(f"Kernels run on: {gpu.name}{rest}")

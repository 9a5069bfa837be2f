"""What this machine has. Each function returns it, or raises Unavailable with the fix."""

import ctypes
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata

from matmul_book.errors import Unavailable
from matmul_book.layouts.hardware import ANY_GPU, SM_75, Architecture

ARCH_VARIABLE = "MATMUL_BOOK_ARCH"

_NUMBA_CUDA = "0.30."  # as in pyproject.toml: gpu/ uses its internals
_INSTALL = (
    'run pip install ".[cu13]" in the checkout, or with the wheel\'s path for the dot (cu12 for a '
    "driver older than 580), and restart Python"
)
# pip's PyTorch is built for CUDA 13, whatever the driver. uv picks the build that the driver runs.
INSTALL_PYTORCH = "pip install uv, and then python -m uv pip install --torch-backend auto torch"


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    name: str
    arch: Architecture
    multiprocessors: int
    l2_bytes: int


def _require_platform() -> None:
    if sys.platform == "emscripten":
        raise Unavailable(
            "no browser has NVIDIA's compiler or can run CUDA", "use Jupyter for this"
        )
    if sys.platform == "darwin":
        raise Unavailable("NVIDIA's compiler does not exist for macOS", "use a Linux machine")


def _require_numba_cuda() -> None:
    _require_platform()
    from numba import cuda

    if "numba.cuda.simulator_init" in sys.modules:
        raise Unavailable(
            "NUMBA_ENABLE_CUDASIM is set, which replaces Numba's compiler by its simulator",
            "unset it and restart Python: the book's own simulator does not need it",
        )
    if getattr(cuda, "implementation", None) != "NVIDIA":
        raise Unavailable("numba-cuda is not installed", _INSTALL)
    if not (found := metadata.version("numba-cuda")).startswith(_NUMBA_CUDA):
        raise Unavailable(f"numba-cuda is {found}, and the book needs {_NUMBA_CUDA}x", _INSTALL)


def _start_driver() -> None:
    """With no package of NVIDIA's, so that nobody is told to install one in vain."""
    _require_platform()
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        fix = "use a machine with an NVIDIA GPU, or install the driver if this has one"
        raise Unavailable("no NVIDIA driver was found", fix) from None
    with suppress(ImportError, RuntimeError):
        from matmul_book.gpu import driver

        driver.version()  # looks for symbols, which compute-sanitizer would report after cuInit
    if status := library.cuInit(0):
        library.cuGetErrorName(status, ctypes.byref(name := ctypes.c_char_p()))
        said = name.value.decode() if name.value else f"error {status}"
        raise Unavailable(f"no GPU is usable ({said})", "check nvidia-smi and CUDA_VISIBLE_DEVICES")


@cache
def find_ptxas() -> str:
    _require_numba_cuda()
    from cuda.pathfinder import find_nvidia_binary_utility

    if path := find_nvidia_binary_utility("ptxas") or shutil.which("ptxas"):
        return str(path)
    raise Unavailable("NVIDIA's assembler, ptxas, was not found", _INSTALL)


def require_compiler() -> None:
    find_ptxas()
    from numba.cuda.cudadrv import nvvm

    if not nvvm.is_available():
        raise Unavailable("NVIDIA's compiler library, NVVM, was not found", _INSTALL)


def require_supported(gpu: Gpu) -> None:
    """CUDA 13 compiles for no card before sm_75, and CUDA 12 for none before sm_50."""
    if gpu.arch.includes(SM_75):
        return
    if not gpu.arch.includes(oldest := _oldest_target()):
        fix = "use a newer card"
        if gpu.arch.includes(ANY_GPU):
            fix = 'install ".[cu12]" in a fresh environment to run V0 on it'
        raise Unavailable(
            f"the {gpu.name} is {gpu.arch}, and this compiler supports nothing before {oldest}", fix
        )


@cache
def _oldest_target() -> Architecture:
    require_compiler()
    from numba.cuda.cudadrv import nvrtc

    major, minor = min(nvrtc.get_supported_ccs())
    return Architecture(10 * major + minor)


def compiler_version() -> str:
    """The tools that decide a kernel's PTX. Numba starts from Python's bytecode."""
    require_compiler()
    from matmul_book.gpu.assemble import ptxas_version

    python = "{}.{}".format(*sys.version_info)
    return f"CUDA {ptxas_version()}, numba-cuda {metadata.version('numba-cuda')}, Python {python}"


def find_gpu(ordinal: int | None = None) -> Gpu:
    """The GPU of that number. With none given, the one this thread is using, or else the first.

    If MATMUL_BOOK_ARCH names an earlier architecture, the GPU stands in for a card of that kind.
    """
    if problem := _driver_problem():
        raise Unavailable(problem.cause, problem.fix)
    from matmul_book.gpu import driver

    gpu = _describe(driver.current_device() if ordinal is None else ordinal)
    return standing_in(gpu, name) if (name := os.environ.get(ARCH_VARIABLE)) else gpu


@cache
def standing_in(gpu: Gpu, name: str) -> Gpu:
    """`gpu`, held to the instructions and the shared memory of the architecture of this name."""
    try:
        arch = Architecture.named(name)
    except ValueError as error:
        raise ValueError(f"{ARCH_VARIABLE}: {error}") from None
    if arch == gpu.arch:
        return gpu
    # PTX for a target that ends in `a` assembles for that one chip.
    if arch.specific or not gpu.arch.includes(arch) or arch.shared_bytes > gpu.arch.shared_bytes:
        raise ValueError(
            f"{ARCH_VARIABLE} is {name}, which has instructions or shared memory that the "
            f"{gpu.name} ({gpu.arch}) lacks: name an earlier architecture, or unset it"
        )
    return replace(gpu, name=f"{gpu.name} as {arch}", arch=replace(arch, assembled_for=gpu.arch))


@cache
def _driver_problem() -> Unavailable | None:
    try:
        _start_driver()
        require_compiler()
    except Unavailable as error:
        return error
    from numba.cuda.cudadrv import nvrtc

    from matmul_book.gpu import driver

    toolkit, supported = nvrtc._get_nvrtc_version()[0], driver.version() // 1000
    if toolkit <= supported:
        return None
    instead = ', or run pip install ".[cu12]" in a fresh environment' if supported == 12 else ""
    return Unavailable(
        f"the driver runs CUDA {supported} but the compiler is CUDA {toolkit}",
        f"update the driver{instead}",
    )


@cache
def _describe(ordinal: int) -> Gpu:
    from matmul_book.gpu import driver

    def attribute(name: str) -> int:
        return driver.attribute(ordinal, name)

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    return Gpu(
        ordinal,
        name := driver.device_name(ordinal),
        Architecture.of_card(capability, name),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("L2_CACHE_SIZE"),
    )

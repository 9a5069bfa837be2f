"""Tensor Cores from Python: a GPU matmul, built step by step in Numba CUDA."""

import ml_dtypes

# First, since it supplies the `numba.cuda` that the kernels import, where there is none.
from matmul_book.simulator.stand_in import use_simulator

# isort: split
from matmul_book.benchmark.bench import timeit
from matmul_book.checking import check
from matmul_book.dispatch.attention import attention
from matmul_book.dispatch.backends import where
from matmul_book.dispatch.gemm.api import gemm, matmul, precompile
from matmul_book.dispatch.operator import operator
from matmul_book.dispatch.padding import padded
from matmul_book.errors import (
    BadAccess,
    CannotEstimate,
    CompileError,
    Deadlock,
    GpuError,
    KernelError,
    Race,
    Unavailable,
    UnsupportedInstruction,
)
from matmul_book.figures.estimates import estimate
from matmul_book.figures.timeline import timeline
from matmul_book.ladder.editing import edit
from matmul_book.ladder.versions import configure
from matmul_book.ptx.launch import Launch
from matmul_book.running import compile_report, run, simulate

__version__ = "0.2.0"

bfloat16 = ml_dtypes.bfloat16
float8_e4m3fn = ml_dtypes.float8_e4m3fn
float8_e5m2 = ml_dtypes.float8_e5m2

__all__ = [
    "BadAccess",
    "CannotEstimate",
    "CompileError",
    "Deadlock",
    "GpuError",
    "KernelError",
    "Launch",
    "Race",
    "Unavailable",
    "UnsupportedInstruction",
    "attention",
    "bfloat16",
    "check",
    "compile_report",
    "configure",
    "edit",
    "estimate",
    "float8_e4m3fn",
    "float8_e5m2",
    "gemm",
    "matmul",
    "operator",
    "padded",
    "precompile",
    "run",
    "simulate",
    "timeit",
    "timeline",
    "use_simulator",
    "where",
]

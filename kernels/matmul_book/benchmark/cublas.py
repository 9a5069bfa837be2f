"""cuBLAS in each number format, as PyTorch reaches it. Each way is called as `run(a, b, out=c)`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from matmul_book.benchmark.results import Shape
from matmul_book.gpu.libraries import numpy_dtype

TF32 = "tf32"


class Format(NamedTuple):
    given: str  # the type of A and B
    result: str
    b_order: str = "C"  # the tensor cores transpose only 16-bit numbers, so B may have to be "F"


# Those that both `gemm` and cuBLAS multiply.
FORMATS = {
    **{name: Format(name, name) for name in ("bfloat16", "float16", "float32", "float64")},
    TF32: Format("float32", "float32", "F"),
    "float8_e4m3fn": Format("float8_e4m3fn", "bfloat16", "F"),
    "int8": Format("int8", "int32", "F"),
}


def format_named(dtype: Any, shape: Shape) -> str:
    """A key of FORMATS, for a type in which cuBLAS can multiply matrices of this shape."""
    name = TF32 if isinstance(dtype, str) and dtype == TF32 else numpy_dtype(dtype).name
    if name not in FORMATS:
        raise TypeError(
            f"{name} cannot be timed, since gemm and cuBLAS do not both multiply it: dtype is one "
            f"of {', '.join(FORMATS)}"
        )
    m, n, k = shape
    if name in ("float8_e4m3fn", "int8") and (m <= 16 or n % 16 or k % 16):
        raise ValueError(
            f"for cuBLAS in {name}, M must be over 16, and N and K multiples of 16: not {shape}"
        )
    return name


def peer(torch: Any, dtype: Any, tf32: bool = False) -> Callable[..., Any]:
    """The way for inputs of this type of PyTorch's."""
    if dtype == torch.float8_e4m3fn:
        return scaled_mm(torch, fast=False)
    if dtype == torch.float32:
        return partial(_float32_matmul, torch, tf32)
    return torch._int_mm if dtype == torch.int8 else torch.matmul


def scaled_mm(torch: Any, fast: bool) -> Callable[..., Any]:
    one = torch.ones((), device="cuda")
    return lambda a, b, out: torch._scaled_mm(
        a, b, one, one, out_dtype=out.dtype, use_fast_accum=fast, out=out
    )


def _float32_matmul(torch: Any, tf32: bool, a: Any, b: Any, out: Any) -> None:
    with allowing_tf32(torch, tf32):
        torch.matmul(a, b, out=out)


@contextmanager
def allowing_tf32(torch: Any, tf32: bool) -> Iterator[None]:
    flags = torch.backends.cuda.matmul
    before, flags.allow_tf32 = flags.allow_tf32, tf32
    try:
        yield
    finally:
        flags.allow_tf32 = before

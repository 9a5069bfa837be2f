"""The experiments on `gemm`: number formats, scales, a batch, and fusion. B is stored (N, K)."""

from collections.abc import Callable
from functools import partial
from typing import Any

from matmul_book.authoring.studies.study import study
from matmul_book.benchmark import cublas
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.results import CUBLAS, Rows, Shape
from matmul_book.benchmark.timing import BURST, compare, count_sets, import_torch, medians, near
from matmul_book.dispatch.gemm.api import gemm

# Each format's input type, its result's type, and the largest error that a right result can have,
# as a share of the largest element.
_FORMATS = {
    "float64": ("float64", "float64", 2**-40),
    "float32": ("float32", "float32", 2**-16),
    "tf32": ("float32", "float32", 2**-8),
    "float16": ("float16", "float16", 2**-10),
    "bfloat16": ("bfloat16", "bfloat16", 2**-7),
    "e4m3": ("float8_e4m3fn", "bfloat16", 2**-7),
    "int8": ("int8", "int32", 0),
}
_OURS = "gemm"
_gemm = partial(gemm, backend="gpu")


def _normal(*shape: int, seed: int) -> Any:
    torch = import_torch()
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(shape, device="cuda", dtype=torch.float64, generator=generator)


def _in_turn(a: Any, b: Any, out_dtype: Any) -> list[Any]:
    """Copies of one problem, enough to keep it out of L2. They keep the operands' strides."""
    c = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=out_dtype)
    count = count_sets(a.nbytes + b.nbytes, c.nbytes, 2 * c.numel() * a.shape[-1])
    return [(a.clone(), b.clone(), c.clone()) for _ in range(count)]


def _error(got: Any, want: Any) -> float:
    """The root-mean-square error, as a share of the root-mean-square element."""
    return float(f"{float((got.double() - want).norm() / want.norm()):.3g}")


def _formats() -> list[Case]:
    return [
        Case(
            None,
            (4096, 4096, 4096),
            "F",
            given,
            options={"precision": "tf32"} if name == "tf32" else {},
            labels={"format": name},
        )
        for name, (given, *_) in _FORMATS.items()
    ]


@study(_formats)
def number_formats(cases: list[Case]) -> Rows:
    """The same normal numbers, rounded to each format and multiplied.

    `error` is against the float64 product of the numbers before they were rounded, and `sum_error`
    against that of the rounded ones. For int8, each matrix is scaled to fill the range.
    """
    (m, n, k), torch, rows = cases[0].shape, import_torch(), []
    originals = _normal(m, k, seed=0), _normal(n, k, seed=1).T
    true = originals[0] @ originals[1]
    for case in cases:
        given, result, share = _FORMATS[name := case.labels["format"]]
        scales = [127 / float(x.abs().max()) if name == "int8" else 1.0 for x in originals]
        scaled = (x * scale for x, scale in zip(originals, scales, strict=True))
        a, b = ((x.round() if name == "int8" else x).to(getattr(torch, given)) for x in scaled)
        inputs, exact = _in_turn(a, b, getattr(torch, result)), a.double() @ b.double()
        ours = partial(_gemm, **case.options)
        peer = cublas.peer(torch, a.dtype, name == "tf32")
        speeds = medians(compare({CUBLAS: peer, _OURS: ours}, inputs, BURST, near(exact, share)))
        got = ours(a, b, out=inputs[0][2])
        rows.append(
            {"format": name, "out": result, "shape": list(case.shape)}
            | {"tflops": speeds[_OURS], "cublas": speeds[CUBLAS]}
            | {"error": _error(got, true * scales[0] * scales[1]), "sum_error": _error(got, exact)}
        )
    return rows


def _in_terms() -> list[Case]:
    shapes = [(x, x, x) for x in (1024, 2048, 4096, 8192)] + [(5000, 7000, 6000), (256, 256, 2**18)]
    return [Case(None, x, "C", "float32", options={"precision": "bf16x6"}) for x in shapes]


@study(_in_terms)
def bf16x6(cases: list[Case]) -> Rows:
    """float32 by bfloat16 terms, with the cutting counted; and its errors on three kinds of input.

    Triton's option of that name is timed from 4096³ up.
    """
    from matmul_book.benchmark.triton_matmul import IN_TERMS

    torch, rows = import_torch(), []
    for case in cases:
        (m, n, k), errors = case.shape, dict[str, dict[str, float]]()
        a, b = _normal(m, k, seed=0).float(), _normal(k, n, seed=1).float()
        ways = {CUBLAS: cublas.peer(torch, a.dtype)}
        ways[_OURS] = partial(_gemm, **case.options)
        ways |= {"Triton": IN_TERMS} if min(case.shape) >= 4096 else {}
        check = near(a.double() @ b.double(), 2**-12)
        speeds = medians(compare(ways, _in_turn(a, b, a.dtype), BURST, check))
        kinds = {"normal": (a, b), "positive": (a.abs(), b.abs()), "widely scaled": (a**9, b**9)}
        for kind, (x, y) in kinds.items():
            exact, out = x.double() @ y.double(), x.new_empty((m, n))
            for name, way in ways.items():
                way(x, y, out=out.fill_(torch.nan))
                errors.setdefault(name, {})[kind] = _error(out, exact)
        rows.append({"shape": [m, n, k], "tflops": speeds, "errors": errors})
    return rows


def _fp8_depths() -> list[Case]:
    shapes, options = [(2048, 2048, 2**i) for i in range(7, 16)], {"out_dtype": "float32"}
    return [Case(None, shape, "F", "float8_e4m3fn", options=options) for shape in shapes]


@study(_fp8_depths)
def fp8_sums(cases: list[Case]) -> Rows:
    """The error of summing alone, against K: positive e4m3 numbers, and a float32 result."""
    torch, rows = import_torch(), []
    ways: dict[str, Callable[..., Any]] = {
        "gemm": _gemm,
        "cublas": cublas.scaled_mm(torch, fast=False),
        "cublas_fast": cublas.scaled_mm(torch, fast=True),  # the sums stay in the tensor cores
    }
    for side, _, k in (case.shape for case in cases):
        a, b = (_normal(side, k, seed=i).abs().to(torch.float8_e4m3fn) for i in range(2))
        exact, errors = a.double() @ b.T.double(), {}
        for name, run in ways.items():
            run(a, b.T, out=(c := torch.full_like(exact, torch.nan, dtype=torch.float32)))
            errors[name] = _error(c, exact)
        rows.append({"k": k} | errors)
    return rows


@study(lambda: [Case(None, (4096,) * 3, "F", "float8_e4m3fn", scales=x) for x in (True, False)])
def scales(cases: list[Case]) -> Rows:
    """e4m3 with a scale for each row of A and column of B, three ways; and the product alone."""
    (m, n, k), torch, share = cases[0].shape, import_torch(), _FORMATS["e4m3"][2]

    def quantized(rows: int, seed: int) -> tuple[Any, Any]:
        x = _normal(rows, k, seed=seed) * _normal(rows, 1, seed=seed + 2).mul(0.25).exp()
        scale = (x.abs().amax(1, keepdim=True) / 448).float()
        return (x / scale).float().to(torch.float8_e4m3fn), scale

    (a, of_a), (b, of_b) = quantized(m, 0), quantized(n, 1)
    b, of_b = b.T, of_b.view(1, n)
    inputs, exact = _in_turn(a, b, torch.bfloat16), a.double() @ b.double()

    def scaled_mm(a: Any, b: Any, out: Any) -> None:
        torch._scaled_mm(a, b, of_a, of_b, out_dtype=out.dtype, use_fast_accum=False, out=out)

    def afterwards(a: Any, b: Any, out: Any) -> None:
        _gemm(a, b, out=out).mul_(of_a).mul_(of_b)

    ways: dict[str, Callable[..., Any]] = {
        CUBLAS: scaled_mm,
        _OURS: partial(_gemm, scale_a=of_a, scale_b=of_b),
    }
    want = exact * of_a * of_b
    fused = medians(compare(ways, inputs, BURST, near(want, share)))
    # This way rounds three times.
    ways = {CUBLAS: scaled_mm, _OURS: afterwards}
    late = medians(compare(ways, inputs, BURST, near(want, 3 * share)))
    alone = medians(compare({_OURS: _gemm}, inputs, BURST, near(exact, share)))
    return [
        {"shape": [m, n, k], "tflops": fused[_OURS], "scaled_mm": fused[CUBLAS]}
        | {"afterwards": late[_OURS], "product_alone": alone[_OURS]}
    ]


@study(lambda: [Case(None, (1024, 1024, 1024), "F", batch=(64,))])
def batch(cases: list[Case]) -> Rows:
    torch, (count,), side = import_torch(), cases[0].batch, cases[0].shape[0]
    a, b = (_normal(count, side, side, seed=i).bfloat16() for i in range(2))
    check = near(a.double() @ b.mT.double(), _FORMATS["bfloat16"][2])
    speeds = medians(compare({_OURS: _gemm}, _in_turn(a, b.mT, torch.bfloat16), BURST, check))
    return [
        {"count": count, "shape": [side] * 3, "tflops": speeds[_OURS], "cublas": speeds[CUBLAS]}
    ]


def _fusions() -> list[Case]:
    return [
        Case(None, (8192, 8192, k), "F", bias=name is not None, options={"activation": name})
        for k in (512, 2048, 8192)
        for name in ("gelu", "relu", None)
    ]


@study(_fusions)
def fusion(cases: list[Case]) -> Rows:
    """Bias and GELU in bfloat16, three ways; bias and ReLU; and the product alone."""
    return [_fusion_at(shape) for shape in dict.fromkeys(case.shape for case in cases)]


def _fusion_at(shape: Shape) -> dict[str, Any]:
    (m, n, k), torch = shape, import_torch()
    a, b = _normal(m, k, seed=0).bfloat16(), (_normal(n, k, seed=1) / k**0.5).bfloat16().T
    bias, inputs = _normal(n, seed=2).bfloat16(), _in_turn(a, b, torch.bfloat16)
    exact, between = a.double() @ b.double(), torch.empty_like(inputs[0][2])

    def two_kernels(a: Any, b: Any, out: Any) -> None:
        torch.ops.aten.gelu.out(torch.addmm(bias, a, b, out=between), out=out)

    ways: dict[str, Callable[..., Any]] = {
        CUBLAS: partial(torch._addmm_activation, bias, use_gelu=True),
        "two_kernels": two_kernels,
        _OURS: partial(_gemm, bias=bias, activation="gelu"),
    }
    share = _FORMATS["bfloat16"][2]
    check = near(torch.nn.functional.gelu(exact + bias.double()), share)
    fused = medians(compare(ways, inputs, BURST, check))
    alone = medians(compare({_OURS: _gemm}, inputs, BURST, near(exact, share)))
    cheap: dict[str, Callable[..., Any]] = {
        CUBLAS: partial(torch._addmm_activation, bias),
        _OURS: partial(_gemm, bias=bias, activation="relu"),
    }
    relu = medians(compare(cheap, inputs, BURST, near((exact + bias.double()).relu(), share)))
    return {
        "shape": list(shape),
        "tflops": fused[_OURS],
        "two_kernels": fused["two_kernels"],
        "cublaslt": fused[CUBLAS],
        "relu": relu[_OURS],
        "cublaslt_relu": relu[CUBLAS],
        "product_alone": alone[_OURS],
        "cublas_alone": alone[CUBLAS],
    }

"""Finds what a call would launch, with nothing run, so that its time can be estimated."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from matmul_book.benchmark.cublas import FORMATS, TF32
from matmul_book.benchmark.results import Shape, name_shape
from matmul_book.dispatch.gemm.api import gemm, matmul
from matmul_book.dispatch.launches import checked
from matmul_book.dispatch.operator import Operator
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.errors import CannotEstimate, described
from matmul_book.ladder.versions import Version
from matmul_book.layouts.strides import may_overlap
from matmul_book.ptx.launch import Launch, map_arrays
from matmul_book.running import estimate
from matmul_book.simulator.run import launches_noted
from matmul_book.simulator.timing.estimate import Estimate

Function = Callable[..., Any]

CARD = "H100"
USUAL_TYPE = "float16" if sys.platform == "emscripten" else "bfloat16"  # a page has no bfloat16


class _ForKernels(np.ndarray):
    """What a function does to a large array itself has no estimate, and might take NumPy hours."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotEstimate("it works on its arrays outside any kernel")

    __array_ufunc__ = __setitem__ = _refuse


def named_arguments(
    args: Sequence[Any] | None, shape: Shape, kind: str = USUAL_TYPE
) -> dict[str, Any]:
    """Copies of `args`; or else A, B and C for a key of FORMATS, with no numbers put in."""
    if args is not None:
        if any(hasattr(x, "shape") and not isinstance(x, np.ndarray | np.generic) for x in args):
            raise CannotEstimate(
                "an estimate takes NumPy's arrays, and these are another library's"
            )
        return {f"args[{i}]": copy.copy(x) for i, x in enumerate(args)}
    (m, n, k), form = shape, FORMATS[kind]
    try:
        a, b = np.empty((m, k), form.given), np.empty((k, n), form.given, form.b_order)  # type: ignore[call-overload]
        return {"a": a, "b": b, "c": np.empty((m, n), form.result)}
    except (MemoryError, ValueError):
        raise CannotEstimate(f"there is no room here for arrays of {name_shape(shape)}") from None


def multiplying(version: Version | None, kind: str = USUAL_TYPE) -> Function:
    """A version, or the default path, as a function of `(a, b, c)`."""

    def multiply(a: Any, b: Any, c: Any) -> None:
        if kind == TF32 and version is None:
            gemm(a, b, out=c, precision=TF32, backend="simulator")
        else:
            matmul(a, b, out=c, version=Unpoisoned(version), backend="simulator")

    return multiply


def launches_of(function: Function, args: Mapping[str, Any]) -> list[Launch]:
    """Those that `function` starts or returns, when it is given these NumPy arrays and numbers."""
    arrays = {name: x for name, x in args.items() if isinstance(x, np.ndarray)}
    given = [x.view(_ForKernels) if name in arrays else x for name, x in args.items()]
    try:
        with launches_noted() as launches:
            made = (function.launches if isinstance(function, Operator) else function)(*given)
    except (AttributeError, ImportError, TypeError) as error:
        cause = described(error).splitlines()[0].replace(_ForKernels.__name__, "ndarray")
        raise CannotEstimate(f"given NumPy's arrays for PyTorch's, it raises {cause}") from error
    launches += [x for x in (made if isinstance(made, Sequence) else [made]) if type(x) is Launch]
    if not launches:
        raise CannotEstimate("it starts none of its own kernels, and returns no Launch")
    launches = list(map(_on_plain_arrays, launches))
    used = [operand.view for launch in launches for operand in checked(launch)[1]]
    for name, array in arrays.items():
        if not any(may_overlap(array, x) for x in used):
            raise CannotEstimate(
                f"its kernels get a copy of `{name}`, or never see it, and a copy has no estimate"
            )
    return launches


def _on_plain_arrays(launch: Launch) -> Launch:
    def plain(_: str, array: Any) -> Any:
        return np.asarray(array)

    return replace(launch, args=map_arrays("", launch.args, plain, plain))


def rounded(number: float) -> str:
    """To three figures, which is already more than an estimate can vouch for."""
    return f"{float(f'{number:.3g}'):,.10g}"


def print_estimates(
    functions: Mapping[str, Function], args: Mapping[str, Any], flop: int | None
) -> dict[str, Estimate]:
    """A line for each function, with its speed if `flop` is given, or else its time."""
    found = {}
    for name, function in functions.items():
        try:
            x = found[name] = estimate(launches_of(function, args), CARD, flop=flop)
        except CannotEstimate as error:
            print(f"  {name}: not estimated: {error}")
            continue
        speed = f"{rounded(x.tflops)} TFLOP/s" if flop else f"{rounded(x.microseconds)} µs"
        print(f"  {name}: about {speed} (estimated, usually within {x.usual_error:.0%})")
        print(f"    {x.sentence}")
    return found

"""`matmul`, `gemm` and `precompile`: validate, describe, choose, launch."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from matmul_book.dispatch import backends, repacking, replay
from matmul_book.dispatch.gemm import lengths, plan
from matmul_book.dispatch.gemm.menu import menu
from matmul_book.dispatch.gemm.request import RESULTS, Request, factors, is_number
from matmul_book.dispatch.operands import Array, SomeArray
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.general.tuning import Choice
from matmul_book.gpu import libraries
from matmul_book.ladder.versions import Version, configure
from matmul_book.ptx.user_function import UserFunction


def matmul(
    a: SomeArray,
    b: Array,
    *,
    out: Array | None = None,
    version: str | Version | Choice | Unpoisoned | None = None,
    backend: str = "auto",
    debug: bool = False,
) -> SomeArray:
    """NumPy's `a @ b`, with its rules for batches and for 1-D arrays.

    Args:
        a: An array of shape (..., M, K), from NumPy, Numba, CuPy or PyTorch. Its type is one that
            `gemm` takes, and so is the result's.
        b: An array of shape (..., K, N), of the same kind and type.
        out: An array of the result's shape and type to write to. It may overlap `a` or `b`.
        version: None for the fastest kernel that fits the type and the GPU. Otherwise a rung of
            the ladder: "v0", "v0_tiled", "v0_registers", "v1" to "v6", "p1" to "p3", "b1" to "b5"
            (for Blackwell: assembled and simulated, never run), or something from `configure` or
            `edit`. These take float16 or bfloat16, or float32 for V0, and make a launch for each
            product of a batch. A `Choice` sets up the tuned kernel by hand.
        backend: "gpu", "simulator", or "auto" for the GPU where it can run that version.
        debug: On a GPU, give up on any barrier after a second and raise `Deadlock`. It is slow.

    Returns:
        `out`, or a new array of the same kind. With GPU arrays the call returns before the
        kernel ends, as the array's own library would, and on that library's current stream.
    """
    if (torch := libraries.torch) and torch.compiler.is_dynamo_compiling():
        from matmul_book.dispatch import traced

        return traced.matmul(a=a, b=b, out=out, version=version, backend=backend, debug=debug)
    call = None if debug else replay.describe((a, b, out), (version, backend))
    if call and (result := replay.repeat(call, lengths.plan_for)) is not None:
        return result
    request = Request.of(a, b, out)
    if (given := request.problem.out.dtype) != (usual := RESULTS[request.problem.a.dtype][0]):
        raise TypeError(f"out is {given} but a @ b is {usual}; gemm can give either")
    return compute(request, version, backend, debug, call)


def gemm(
    a: SomeArray,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float | None = None,
    scale_a: Array | float | None = None,
    scale_b: Array | float | None = None,
    bias: Array | None = None,
    activation: str | Callable[[Any], Any] | None = None,
    out: Array | None = None,
    out_dtype: Any = None,
    precision: str | None = None,
    backend: str = "auto",
) -> SomeArray:
    """`activation(alpha * a @ b + beta * c + bias)`, rounded once, at the end.

    Args:
        a: As for `matmul`: float16, bfloat16, float32, float64, either fp8, int8 or uint8.
        b: Of the same kind and type. The two fp8 types may be mixed, and so may the two integers.
        c: An array that broadcasts to the result. It is read only if `beta` is not 0, and never
            written unless it is also `out`.
        alpha: A number. For integers with no scale it must be a whole one, and so must `beta`. If
            it is 0, `a`, `b` and the scales are not read.
        beta: A number, which must be given if `c` is.
        scale_a: `scale_a * a` takes the place of `a`, with no rounding: the sums are scaled. A
            number, or an array of shape () for all of `a`, or (..., M, 1) for each row.
        scale_b: The same for `b`. For each column, its shape is (N,) or (..., 1, N).
        bias: An array that broadcasts to the result: shape (N,) for columns, (M, 1) for rows.
        activation: "relu", "gelu", "gelu_tanh", "silu", or a Python function of one number, which
            Numba compiles into the kernel.
        out: An array of the result's shape to write to. It may overlap any input.
        out_dtype: The result's type, which is otherwise `out`'s or `a`'s. fp8 gives bfloat16 and
            the integers give int32, or float32 with a scale. Floats narrower than float32 may give
            float32.
        precision: "tf32" lets the tensor cores round float32 inputs to 11 significant bits. A
            lone row or column is mostly multiplied without them, and so keeps every bit.
            "bf16x6", for a Hopper, has them keep all 24, as three bfloat16 terms. Where K is under
            512 that could be less accurate than the default, which is then used.
        backend: As for `matmul`.

    Returns:
        `out`, or a new array of the same kind, as `matmul` does.
    """
    if (torch := libraries.torch) and torch.compiler.is_dynamo_compiling():
        from matmul_book.dispatch import traced

        terms = dict(a=a, b=b, c=c, alpha=alpha, beta=beta, scale_a=scale_a, scale_b=scale_b)
        rest = dict(out=out, out_dtype=out_dtype, precision=precision, backend=backend)
        return traced.gemm(**terms, bias=bias, activation=activation, **rest)
    beta = _beta(c, beta)
    function = UserFunction.of(activation) if callable(activation) else activation
    in_place = c is out and c is not None
    call = None
    if is_number(alpha) and is_number(beta):
        number_a = number_b = array_a = array_b = None
        if scale_a is not None or scale_b is not None:
            (number_a, array_a), (number_b, array_b) = _either(scale_a), _either(scale_b)
        left_out = alpha == 0, alpha == 1, beta == 0, beta == 1, number_a is None, number_b is None
        call = replay.describe(
            (a, b, None if in_place else c, bias, array_a, array_b, out),
            (left_out, function, out_dtype, precision, backend, in_place),
            (alpha, beta, number_a, number_b),
        )
    if call and (result := replay.repeat(call, lengths.plan_for)) is not None:
        return result
    options = alpha, beta, function, out_dtype, precision, scale_a, scale_b
    return compute(Request.of(a, b, out, c, bias, *options), None, backend, call=call)


def precompile(
    a: Array, b: Array, c: Array | None = None, *, progress: bool = True, **options: Any
) -> int:
    """Compile, side by side, every kernel that `gemm` could pick for a call of this kind.

    The kind is the arrays' types, orders and alignment, and the epilogue. On a Hopper one call
    serves every layer of a model, at every length, unless N is at most 192 or K at most 16: such
    layers have more kernels, and need a call of their own. Nothing is multiplied.

    Args:
        a: As for `gemm`, like `b`, `c` and the `options`.
        progress: Count the kernels on stderr as they are finished.

    Returns:
        How many kernels are now ready. It is 0 where the call would be simulated.
    """
    given = inspect.signature(gemm).bind(a, b, c, **options)
    given.apply_defaults()
    backend, beta = given.arguments.pop("backend"), given.arguments.pop("beta")
    request = Request.of(**given.arguments, beta=_beta(c, beta))
    gpu = backends.choose(backend, plan.needs(request.problem, None), request.inputs[0].device)
    if gpu is None:
        return 0
    from matmul_book.gpu.compiler.compile import compile_all
    from matmul_book.gpu.launch import load
    from matmul_book.gpu.workspace import NotingWorkspace

    space = NotingWorkspace(gpu)
    problem = request.with_result()[0].with_arrays(lambda _, array: space.stand_in(array))
    for each in menu(gpu.arch, problem) if 0 not in request.shapes.result else ():
        repacking.multiply(space, *each)
    return len([load(launch, gpu) for launch in compile_all(space.launches, gpu.arch, progress)])


def _beta(c: Array | None, beta: float | None) -> float:
    if beta is None and c is not None:
        raise TypeError("c needs a beta: pass beta=1 to add it, or out=c only to write there")
    return 0 if beta is None else beta


def _either(scale: Any) -> tuple[Any, Any]:
    """A scale as a number and as an array, of which at least one is None."""
    return (scale, None) if is_number(scale) else (None, scale)


def compute(
    request: Request,
    version: str | Version | Choice | Unpoisoned | None = None,
    backend: str = "auto",
    debug: bool = False,
    call: replay.Call | None = None,
) -> Any:
    """Run a request. If `call` describes it, the next one like it will be quicker."""
    backends.require_backend(backend)
    wanted = version.version if isinstance(version, Unpoisoned) else version
    chosen = wanted if wanted is None or isinstance(wanted, Choice) else configure(wanted)
    gpu, family = plan.select(request.problem, chosen, backend, request.inputs[0].device)
    (problem, out), shape = request.with_result(), request.shapes.result
    if 0 not in shape:
        if problem.c is not None:  # it may be `out`, whose values are then needed
            version = version and Unpoisoned(chosen)
        work = partial(repacking.multiply, family=family, problem=problem)
        numbers, convert = (problem.alpha, problem.beta), partial(factors, problem.epilogue_dtype)
        kept = replay.perform(
            call, gpu, request.inputs, out, work, version, debug, numbers, convert
        )
        if call and gpu and kept and chosen is None:
            lengths.remember(call, problem, [*request.inputs, out], gpu)
    scalar = not (shape or out.library or request.out)
    return out.given[()] if scalar else out.given

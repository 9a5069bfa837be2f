"""Parts mean the same compiled as they do in Python, or say why they cannot be compiled."""

import ctypes
import itertools
import operator
import random
from contextlib import contextmanager

import numpy as np
import pytest
from llvmlite import binding, ir
from numba import cuda

import matmul_book as mb
import sass
from matmul_book.gpu.compiler.tracing import symbols
from matmul_book.gpu.compiler.tracing.branches import with_branches
from matmul_book.parts import Part, part, thread_in_warpgroup
from matmul_book.ptx.threads import thread_index
from support import on_both

OPERATORS = "add sub mul floordiv mod rshift and_ or_ xor lt le gt ge eq ne"


@contextmanager
def on_this_cpu(traced):
    """The IR that a function of two integers would give the GPU, as a function to call here."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(symbols.I32, [symbols.I32] * 2), "f")
    builder = ir.IRBuilder(function.append_basic_block())
    token = symbols.builder.set(builder)
    try:
        builder.ret(symbols.convert(traced(*map(symbols.Symbol, function.args)), symbols.I32))
    finally:
        symbols.builder.reset(token)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    with binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine) as engine:
        engine.finalize_object()
        yield ctypes.CFUNCTYPE(*[ctypes.c_int32] * 3)(engine.get_function_address("f"))


@pytest.mark.parametrize("name", OPERATORS.split())
@pytest.mark.parametrize("constant", [None, 7, 8])
def test_symbols_compute_what_python_does(name, constant):
    operation, rng = getattr(operator, name), random.Random(0)
    with on_this_cpu(lambda x, y: operation(x, constant or y)) as compiled:
        for _ in range(300):
            a, b = (
                rng.choice([rng.randint(-40, 40), rng.randint(-(2**26), 2**26)]),
                rng.randint(1, 31),
            )
            assert compiled(a, b) == operation(a, constant or b)


def either(x, y):
    quotient, same = (x // y, x) if y > 0 else ((-1, x) if x > 3 else (x * x, x))
    return quotient * 100 + same


def unlike(x, y):
    return (x, y) if x > y else x


def test_a_conditional_expression_runs_only_the_side_that_is_chosen():
    with on_this_cpu(with_branches(either)) as compiled:
        for x, y in itertools.product(range(-6, 7), range(-1, 3)):  # one side would divide by 0
            assert compiled(x, y) == either(x, y)
    with pytest.raises(TypeError, match="must be of one type"), on_this_cpu(with_branches(unlike)):
        pass


def compile_calling(function):
    @cuda.jit
    def kernel(g_out):
        g_out[0] = function(g_out[1])

    return mb.compile_report(mb.Launch(kernel, 1, 32, (np.zeros(2, np.int32),)))


@part
def hands_a_variable_on(x):
    y = 0
    if x > 0:
        y = 1
    return y + 1


@part
def returns_early(x):
    if x > 0:
        return 1
    return 0


@part
def loops_at_run_time(x):
    return sum(range(x))


@part
def joins_with_and(x):
    return x > 0 and x < 5


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (hands_a_variable_on, "`y` is assigned inside an `if` on a run-time value"),
        (returns_early, "cannot return"),
        (loops_at_run_time, "Loops with run-time bounds belong in the kernel"),
        (joins_with_and, "joining conditions by &"),
        (part(lambda x: round(x)), "Do other arithmetic in the kernel"),
    ],
)
def test_what_a_part_cannot_do_is_an_error(function, words):
    with pytest.raises(TypeError, match=words):
        compile_calling(function)


@pytest.mark.compiler
def test_numbas_own_launch_points_to_ours():
    def kernel(g_out):
        g_out[0] = thread_in_warpgroup()

    with pytest.raises(TypeError, match=r"mb\.run\(mb\.Launch"):
        cuda.compile_ptx(kernel, "(int32[:],)", cc=(9, 0))


def test_a_part_cannot_use_numbas_cuda():
    with pytest.raises(TypeError, match="exists only in kernels"):
        part(lambda: cuda.threadIdx.x)


def test_a_part_cannot_change():
    class Counter(Part):
        def __init__(self):
            self.count = 0

        def bump(self):
            self.count += 1

    with pytest.raises(AttributeError, match=r"Counter\.count is already set"):
        Counter().bump()


def test_an_instruction_needs_a_kernel():
    with pytest.raises(RuntimeError, match="call it inside a kernel"):
        thread_index()


@cuda.jit
def clamp_and_compare(x, out):
    i = cuda.threadIdx.x
    clamped = max(np.int32(0), min(np.int32(64), x[i]))
    out[0, i] = clamped
    if clamped == 64:
        out[1, i] = 1


def clamps():
    x = np.int32([-5, 0, 16, 63, 64, 65, 200])
    return mb.Launch(clamp_and_compare, 1, len(x), (x, np.zeros((2, len(x)), np.int32)))


@pytest.mark.compiler
def test_a_clamp_and_its_comparison_stay_two_instructions():
    code, _ = sass.disassemble(mb.compile_report(clamps()).cubin)
    names = {x.name for x in code}
    assert "VIMNMX" in names
    assert "VIMNMX.RELU" not in names


@on_both
def test_a_clamped_number_equals_its_limit_only_there(backend):
    launch = clamps()
    mb.run(launch, backend=backend)
    assert launch.args[1].tolist() == [[0, 0, 16, 63, 64, 64, 64], [0, 0, 0, 0, 1, 1, 1]]

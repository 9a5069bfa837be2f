"""The intrinsics on numbers, the ways to name one, and what is refused."""

from fractions import Fraction

import numpy as np
import pytest
from numba import cuda
from numba.cuda import bf16, popc, shfl_xor_sync, syncthreads_count
from numba.cuda.libdevice import rsqrtf

from matmul_book.simulator.language.numba_api import INTRINSICS
from simulator.small_kernels import raises, simulated


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("popc", (np.int32(-1),), 32),
        ("popc", (-1,), 64),
        ("clz", (np.uint32(1),), 31),
        ("clz", (0,), 64),
        ("ffs", (0,), 0),
        ("ffs", (np.int32(-(2**31)),), 32),
        ("brev", (np.uint32(6),), 0x60000000),
        ("brev", (np.uint64(1),), 2**63),
        ("cbrt", (-27.0,), -3),
        ("selp", (False, 1, 2), 2),
        ("fma", (0.1, 10.0, -1.0), 2**-54),
        ("fma", (1e308, 10.0, 0.0), np.inf),
        ("fma", tuple(np.float32([1 + 2**-12, 1 + 2**-12, 2**-80])), 1 + 2**-11 + 2**-23),
        ("fp16.hadd", (np.float16(2048), np.float16(1)), 2048),
        ("fp16.hfma", tuple(np.float16([1 + 2**-10, 1 - 2**-10, -1])), -(2**-20)),
        ("fp16.hmax", (np.float16("nan"), np.float16(1)), 1),
        ("fp16.__hadd_sat", (np.float16(0.75), np.float16(0.5)), 1),
        ("fp16.__hneu", (np.float16("nan"), np.float16(1)), True),
        ("fp16.hne", (np.float16("nan"), np.float16(1)), False),
        ("libdevice.rsqrtf", (4,), 0.5),
        ("libdevice.round", (-2.5,), -3),
        ("libdevice.frexp", (24.0,), (0.75, 5)),
        ("libdevice.float_as_int", (-2.0,), -(2**30)),
        ("int2", (2**32 + 1, 2.5), (1, 2)),
    ],
)
def test_number_intrinsics(name, args, expected):
    assert INTRINSICS[name](*args) == expected


def test_fma_is_the_nearest_float32_to_the_exact_result():
    for a, b in np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32):
        exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(a))
        result = INTRINSICS["fma"](a, b, a)
        assert type(result) is np.float32
        assert abs(Fraction(float(result)) - exact) <= abs(float(np.spacing(result))) / 2


def test_names_are_imported_or_reached_through_a_module_alike():
    def kernel(out):
        out[0] = shfl_xor_sync(1, rsqrtf(4), 0) + syncthreads_count(1)
        out[1] = cuda.libdevice.rsqrtf(cuda.float32(4)) + cuda.types.int32(1.5)

    assert simulated(kernel, 1, np.zeros(2)) == [1.5, 1.5]


def test_what_numba_cannot_import_by_name_is_refused():
    with raises(TypeError, r"write cuda\.popc in the kernel"):
        simulated(lambda out: popc(1), 1, np.zeros(1))


in_c = cuda.declare_device("in_c", "int32(int32)")


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (lambda out: cuda.cg.this_grid(), "cuda.cg.this_grid"),
        (lambda out: cuda.atomic.mul(out, 0, 2), "cuda.atomic.mul"),
        (lambda out: cuda.libdevice.j0(1.0), "cuda.libdevice.j0"),
        (lambda out: cuda.to_device(out), "cuda.to_device"),
        (lambda out: cuda.syncthread(), "cuda.syncthread.*nearest is cuda.syncthreads"),
        (lambda out: bf16.bfloat16(1), "cuda.bf16.bfloat16"),
        (lambda out: in_c(1), "C functions, such as in_c"),
    ],
)
def test_the_rest_is_refused_by_name_with_the_kernels_line(kernel, name):
    with raises(NotImplementedError, f"no {name}"):
        simulated(kernel, 1, np.zeros(1))
    with raises(NotImplementedError, rf"test_intrinsics.py:{kernel.__code__.co_firstlineno} "):
        simulated(kernel, 1, np.zeros(1))

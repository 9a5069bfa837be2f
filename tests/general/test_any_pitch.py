"""Arrays that TMA cannot address, which the portable kernel reads and writes where they lie."""

import numpy as np
import pytest

import matmul_book as mb
import sass
from general.test_choosing import planned
from matmul_book.dispatch import repacking
from matmul_book.dispatch.gemm import plan
from matmul_book.dispatch.gemm.request import Request
from matmul_book.general import hopper, portable, portable_tilings
from matmul_book.layouts.hardware import HOPPER
from matmul_book.simulator.run import launches_noted
from support import assert_same, on_both

TF32 = {"precision": "tf32"}
# A type, its options, the orders of A and B, the elements between one line and the next, and the
# bytes that a thread then copies at a time.
CASES = [
    ("f2", {}, "CF", (1, 1), [2, 2]),
    ("f2", {}, "FC", (2, 1), [4, 2]),
    ("f2", {}, "FF", (1, 0), [2, 16]),
    ("f4", TF32, "FC", (0, 0), [16, 16]),
    ("f4", TF32, "CC", (1, 3), [4, 4]),
    ("f4", {}, "FF", (1, 2), [4, 4]),
    ("f8", {}, "CC", (1, 1), [8, 8]),
]
each_case = pytest.mark.parametrize(("dtype", "options", "orders", "gaps", "pieces"), CASES)


def among_nans(shape, dtype, order, gap):
    """Whole numbers in a view, and the memory round it, any of which would spoil a sum."""
    if order == "F":
        view, memory = among_nans(shape[::-1], dtype, "C", gap)
        return view.T, memory
    memory = np.full((shape[0] + 1, (shape[1] + 8) // 8 * 8 + gap), np.nan, dtype)
    memory[:-1, : shape[1]] = np.random.default_rng(shape).integers(-3, 4, shape)
    return memory[:-1, : shape[1]], memory


def run_all(launches, backend):
    if backend == "gpu":
        from matmul_book.gpu import launch, probe, workspace

        with workspace.mirrored(launches, probe.find_gpu(), copy_back=True) as on_gpu:
            for each in on_gpu:
                launch.prepare(each, probe.find_gpu()).start(0)
    else:
        for each in launches:
            mb.run(each, backend=backend)


def launches_of(family, a, b, out, **options):
    problem, _ = Request.of(a, b, out, **options).with_result()
    with launches_noted() as launches:
        repacking.multiply(plan.HostWorkspace(), family, problem)
    return problem, launches


def check(tiling, splits, shape, case, backend):
    (m, n, k), (dtype, options, orders, gaps, pieces) = shape, case
    (a, _), (b, _) = map(among_nans, ((m, k), (k, n)), [dtype] * 2, orders, gaps)
    (out, memory), bias = among_nans((m, n), dtype, "C", gaps[0] or 1), np.arange(n).astype(dtype)
    family = plan.in_place(portable.Pick(tiling, splits))
    problem, launches = launches_of(family, a, b, out, bias=bias, **options)
    assert portable.takes_any_pitch(problem, HOPPER)
    assert [*portable.pieces(problem)] == pieces
    run_all(launches, backend)
    assert_same(out, (a.astype(float) @ b + bias).astype(dtype))
    assert np.isnan(memory).sum() == memory.size - out.size


def tilings(dtype, options, pieces):
    found = portable_tilings.tilings(np.dtype(dtype), options == TF32, HOPPER)
    return [cfg for cfg in found if cfg.suits(pieces)]


@pytest.mark.not_quick
@on_both
@each_case
def test_nothing_outside_the_arrays_is_used(dtype, options, orders, gaps, pieces, backend):
    tiling, k = tilings(dtype, options, pieces)[-1], 523 // np.dtype(dtype).itemsize  # five steps
    splits = 1 + (orders == "CC")
    check(tiling, splits, (18, 6, k), (dtype, options, orders, gaps, pieces), backend)


@pytest.mark.gpu
@each_case
def test_each_tiling_on_the_card(dtype, options, orders, gaps, pieces):
    for i, tiling in enumerate(tilings(dtype, options, pieces)):
        check(tiling, 1 + i % 2 * 2, (150, 270, 777), (dtype, options, orders, gaps, pieces), "gpu")


@pytest.mark.parametrize(
    ("shape", "dtype", "orders", "options"),
    [
        ((28, 1486, 5498), "f2", "CF", {}),
        ((3, 301, 103), "f2", "CC", {}),
        ((4, 4096, 4097), "f4", "CF", TF32),
        ((30, 9097, 1289), "f8", "CF", {}),
    ],
)
def test_a_thin_product_is_not_repacked(shape, dtype, orders, options):
    launches, scratch = planned(shape, dtype, orders, **options)
    assert launches[0].kernel is portable.kernel
    assert len(scratch) == len(launches) - 1  # only partial sums


def test_a_large_product_is_repacked_for_the_tuned_kernel():
    launches, scratch = planned((4097, 4097, 4097), "f2")
    assert ([x.kernel for x in launches], len(scratch)) == ([hopper.kernel], 3)


@on_both
@pytest.mark.parametrize("orders", ["CC", "FF", "FC"])
def test_the_threads_transpose_tf32_for_wgmma(orders, backend):
    a, b = (
        among_nans(x, "f4", y, 0)[0] for x, y in zip(((72, 100), (100, 88)), orders, strict=True)
    )
    assert_same(mb.gemm(a, b, **TF32, backend=backend), a @ b)


@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_tf32_in_one_order_is_never_copied(orders):
    launches, scratch = planned((4096, 4096, 4096), "f4", orders, **TF32)
    assert ([x.kernel for x in launches], scratch) == ([hopper.kernel], [])


@pytest.mark.compiler
def test_those_threads_never_overwrite_a_running_products_registers():
    launch = planned((512, 4096, 4096), "f4", "CC", **TF32)[0][0]
    report = mb.compile_report(launch)
    assert (report.spill_bytes, report.warnings) == (0, ())
    assert not sass.hazards(report.cubin)

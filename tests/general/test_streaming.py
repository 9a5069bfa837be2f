"""Thin products on cards whose launches do not overlap: long rings, sliced-K and copies by L1."""

import random
from dataclasses import replace

import numpy as np
import pytest

import matmul_book as mb
from general.test_choosing import planned
from general.test_portable_gemm import CASES, fused, simulate_as
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.random_sweep import between
from matmul_book.dispatch import repacking
from matmul_book.dispatch.gemm.menu import menu
from matmul_book.general import portable, portable_cost
from matmul_book.general.portable_tilings import StreamingTiling, tilings
from matmul_book.gpu.probe import ARCH_VARIABLE, Gpu
from matmul_book.gpu.workspace import NotingWorkspace
from matmul_book.layouts.hardware import HOPPER, SM_80, Architecture
from matmul_book.simulator.workspace import Workspace
from support import assert_same, on_both, operands


def streaming(arch, dtype, options):
    found = tilings(np.dtype(dtype), "precision" in options, Architecture.named(arch))
    return [x for x in found if isinstance(x, StreamingTiling)]


EACH_TILING = [
    pytest.param(arch, first, second, options, cfg, id=f"{np.dtype(first)}-{cfg.tile_shape}")
    for arch, first, second, options, _ in CASES
    for cfg in streaming(arch, first, options)
]
each_tiling = pytest.mark.parametrize(("arch", "first", "second", "options", "cfg"), EACH_TILING)


@on_both
@each_tiling
def test_a_long_ring_goes_round(arch, first, second, options, cfg, backend, monkeypatch):
    if backend == "gpu":
        monkeypatch.setenv(ARCH_VARIABLE, arch)
    else:
        simulate_as(arch, monkeypatch)
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 1, "a"))
    k = (cfg.stages + 1) * cfg.tile_k + 16 // cfg.itemsize  # so A's rows start inside sectors
    assert_same(*fused(first, second, options, (5, 16, k), backend))


@on_both
@pytest.mark.parametrize(
    ("dtype", "orders"), [("f2", "CF"), ("f2", "FC"), ("f4", "FC"), ("i1", "CF")]
)
@pytest.mark.parametrize("tile", [(64, 32), (32, 64), (16, 32)], ids=str)
def test_slices_of_k_add_up_in_every_warps_rectangle(tile, dtype, orders, backend, monkeypatch):
    if backend == "gpu":
        monkeypatch.setenv(ARCH_VARIABLE, "sm_80")
    else:
        simulate_as("sm_80", monkeypatch)
    options = {"precision": "tf32"} if dtype == "f4" else {}
    (cfg,) = (x for x in streaming("sm_80", dtype, options) if x.tile_shape[:2] == tile)
    assert cfg.is_sliced
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 1))
    a, b = operands(*tile, 2 * cfg.tile_k, dtype, orders)
    got = mb.gemm(a, b, backend=backend, **options)
    assert_same(got, (a.astype("f8") @ b.astype("f8")).astype(got.dtype))


@pytest.mark.slow
@pytest.mark.compiler
@each_tiling
def test_it_fits_the_card_with_no_spill(arch, first, second, options, cfg, monkeypatch):
    simulate_as(arch, monkeypatch)
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 1))
    (launch,), _ = planned((32, 4096, 4096), first, **options)
    report = mb.compile_report(launch, arch)
    assert report.shared_bytes <= Architecture.named(arch).shared_bytes
    assert not report.spill_bytes


@pytest.mark.parametrize("shape", [(5, 4864, 1792), (32, 6144, 4096), (2317, 8, 896)], ids=str)
def test_a_long_ring_spares_the_second_launch(shape):
    (launch,) = Case(None, shape, "F", arch=replace(SM_80, assembled_for=HOPPER)).launches()
    assert launch.args[-1].stages == 8


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_120a"])
def test_all_of_a_long_rings_blocks_fit_the_card_at_once(arch, monkeypatch):
    simulate_as(arch, monkeypatch, multiprocessors=80)
    rng, long = random.Random(0), 0
    for _ in range(40):
        shape = between(rng, 2, 64), 8 * between(rng, 64, 4000), 8 * between(rng, 128, 2000)
        launch = planned(shape, "f2")[0][0]
        if isinstance(cfg := launch.args[-1], StreamingTiling):
            long += 1
            needed = -(-launch.blocks // 80) * cfg.stages * cfg.step_bytes
            assert needed <= Workspace().arch.shared_bytes
    assert long


@pytest.mark.parametrize(
    ("shape", "orders", "caches"),
    [
        ((8, 5000, 3000), "CF", ["L1", "L2"]),
        ((5000, 32, 3000), "CF", ["L2", "L1"]),
        ((3714, 8, 1920), "CC", ["L2", "L1"]),
        ((6000, 16, 4096), "CC", ["L2", "L2"]),  # every line starts on a sector
        ((2000, 3000, 2008), "CF", ["L2", "L2"]),  # neither is thin
    ],
)
def test_only_a_thin_operand_whose_lines_start_inside_sectors_goes_by_l1(
    shape, orders, caches, monkeypatch
):
    simulate_as("sm_80", monkeypatch)
    launch = planned(shape, "f2", orders)[0][0]
    assert [x.matrices.cache for x in launch.args[:2]] == caches


def test_blocks_are_not_expected_to_queue_for_an_operand_that_goes_by_l1():
    def crowding(n):
        model = portable_cost.Model(Case(None, (8192, n, 2048), "C").problem(), SM_80, 132)
        return model._crowding(model.best()[1].cfg)

    assert crowding(8) < crowding(16) / 10  # its shorter lines would otherwise cost more


@pytest.mark.parametrize("first_length", [2, 5000])
@pytest.mark.parametrize("n", [24, 3000])
def test_the_menu_has_the_kernel_for_every_length(n, first_length):
    def kernels(launches):
        return {
            (x.args[-1], x.args[0].matrices.cache, x.args[1].matrices.cache, x.args[5].value > 1)
            for x in launches
            if x.kernel is portable.kernel
        }

    def case(m):
        return Case(None, (m, n, 30008), "F", arch=SM_80)

    space = NotingWorkspace(Gpu(0, "", SM_80, 132, 0))
    for each in menu(SM_80, case(first_length).problem()):
        repacking.multiply(space, *each)
    used = kernels(x for m in (2, 20, 64, 65, 900, 9000) for x in case(m).launches())
    assert {"L1", "L2"} == {cache for _, *caches, _ in used for cache in caches}
    assert used <= kernels(space.launches)

"""P1 to P3: right on each generation's code path, and clean for each card."""

import random
import re
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.dispatch.gemm.shapes import MAX_SIDE
from matmul_book.gpu.probe import ARCH_VARIABLE
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_plan import displacement
from matmul_book.parts import TiledMatrix, copy_ring
from support import assert_same, exact, integers, operands

PORTABLE = ["p1", "p2", "p3"]
CARDS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
LITTLE = {"tile_m": 32, "tile_n": 32, "tile_k": 16, "warp_m": 16, "warp_n": 32}


def corner(matrix, order):
    """The same values, with NaNs after each line and below the last: none may reach the product."""
    whole = np.full([-(-side // 8) * 8 + 8 for side in matrix.shape], np.nan, matrix.dtype, order)
    view = whole[: matrix.shape[0], : matrix.shape[1]]
    view[...] = matrix
    return view


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def run_as(request, monkeypatch):
    def run(arch, version, a, b, c):
        launch = version.on(Architecture.named(arch), 1).launch(a, b, c)
        if request.param == "simulator":
            return mb.simulate(launch, arch=arch)
        monkeypatch.setenv(ARCH_VARIABLE, arch)
        return mb.run(launch, backend="gpu")

    return run


@pytest.mark.parametrize("seed", range(18))
def test_any_tiles_shape_and_orders(seed, run_as):
    rng = random.Random(seed)
    name, arch = PORTABLE[seed % 3], ("sm_75", "sm_80")[seed // 3 % 2]
    dtype = np.float16 if arch == "sm_75" else rng.choice([np.float16, mb.bfloat16])
    sides = {"warp_m": rng.choice([16, 32]), "warp_n": rng.choice([16, 32, 128])}
    sides |= {"tile_m": sides["warp_m"] * rng.choice([1, 2]), "tile_k": rng.choice([32, 64])}
    sides |= {"tile_n": sides["warp_n"] * rng.choice([1, 2]) if sides["warp_n"] < 128 else 128}
    sides |= {"stages": rng.randint(2, 4)} if name != "p1" else {}
    sides |= {"group": 2, "stages": 3} if name == "p3" else {}
    m, n, k = rng.randint(1, 50), 8 * rng.randint(1, 5), rng.choice([rng.randint(1, 150), 136])
    a, b = operands(m, n, k, dtype)
    whole = np.full((m + 1, n + 8), 7, dtype)
    views = corner(a, rng.choice("CF")), corner(b, rng.choice("CF")), whole[:m, :n]
    run_as(arch, mb.configure(name, **sides), *views)
    assert_same(whole[:m, :n], exact(a, b))
    whole[:m, :n] = 7
    assert (whole == 7).all()


@pytest.mark.not_quick
@pytest.mark.parametrize(("arch", "orders"), [("sm_75", "FF"), ("sm_80", "CC")])
def test_the_books_tiles_meet_no_bank_conflict(arch, orders):
    a, b = operands(128, 128, 64, orders=orders)
    c = np.zeros((128, 128), np.float16)
    trace = mb.simulate(
        mb.configure("p3").on(Architecture.named(arch), 1).launch(a, b, c), arch=arch
    )
    assert_same(c, exact(a, b))
    assert len(trace.banks()) >= 4
    assert [line for line, use in trace.banks().items() if use.conflicts] == []
    assert trace.bytes["global_read"] == a.nbytes + b.nbytes  # steps past K read nothing


def test_unswizzled_tiles_do_meet_them():
    plain = mb.edit("p1", "cfg.tile_m, cfg.tile_k))", "cfg.tile_m, cfg.tile_k), swizzle=0)")
    a, b, c = *operands(32, 32, 64), np.zeros((32, 32), np.float16)
    trace = mb.simulate(mb.configure(plain, **LITTLE | {"tile_k": 64}).launch(a, b, c))
    assert_same(c, exact(a, b))
    assert sum(use.conflicts for use in trace.banks().values()) == 2 * 4 * 4 * 7


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
@pytest.mark.parametrize("name", [*PORTABLE, None])
def test_many_blocks_and_steps_on_the_card(name, arch, monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, arch)
    for k, orders in (1000, "CC"), (777, "FF"):
        a, b = operands(1400, 2100, k, orders=orders)
        assert_same(mb.matmul(a, b, version=name, backend="gpu"), exact(a, b))


@pytest.mark.parametrize(("order", "width"), list(product("CF", [16, 32, 64, 256])))
def test_a_displacement_is_the_swizzle(order, width):
    layout = TileLayout.of((width, width), np.float16, order)
    rng = random.Random(width)
    for _ in range(200):
        row, col, mask_row, mask_col = (rng.randrange(width) for _ in range(4))
        flip, add = displacement(layout, row & mask_row, col & mask_col)
        first = layout.offset(row & ~mask_row, col & ~mask_col)
        assert (first ^ flip) + add == layout.offset(row, col)


def test_steps_past_the_longest_k_stay_within_32_bits(monkeypatch):
    cfg = mb.configure("p2", tile_m=64, tile_n=64, tile_k=128, stages=7).cfg
    ring = SimpleNamespace(cfg=cfg, g_a=SimpleNamespace(shape=(1, MAX_SIDE)))
    monkeypatch.setattr(copy_ring, "select", lambda test, x, y: x if test else y)
    start = copy_ring.CopyRing._start_of(ring, cfg.steps(MAX_SIDE) + cfg.ahead)
    assert MAX_SIDE <= start < 2**31 - cfg.tile_k


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"tile_m": 96}, "tile_m must be one of"),
        ({"tile_k": 8}, r"tile_k must be one of \(16,"),
        ({"tile_n": 32}, "lower warp_m or warp_n"),
        ({"warp_m": 16, "warp_n": 16}, "128 warps"),
        ({"warp_n": 128}, "256 registers"),
        ({"tile_n": 128, "warp_m": 16, "tile_k": 16}, "raise tile_k"),
        ({"stages": 1}, "2 or more"),
        ({"stages": 5}, "needs 245,760"),
        ({"tile_m": 16, "warp_m": 16, "stages": 2}, "the epilogue borrows"),
    ],
)
def test_parameters_that_no_card_can_run(parameters, words):
    with pytest.raises(ValueError, match=words):
        mb.configure("p3", **parameters)


def test_only_the_books_own_tiles_follow_the_card():
    t4 = Architecture(75)
    fitted = (mb.configure("p3", group=2).on(Architecture(c), 40).cfg for c in (75, 80, 86))
    assert [(cfg.tile_k, cfg.stages) for cfg in fitted] == [(32, 2), (64, 3), (32, 4)]
    chosen = mb.configure("p3", stages=4)
    assert chosen.on(t4, 40) == chosen
    with pytest.raises(ValueError, match="a block on sm_75 has 65,536"):
        mb.simulate(chosen.launch(*np.zeros((3, 8, 8), np.float16)), arch="sm_75")


def test_a_matrix_that_cannot_be_copied_in_chunks():
    with pytest.raises(ValueError, match="16 bytes at a time: its lines are 26 bytes apart"):
        TiledMatrix(integers(4, 13), (16, 16))


@pytest.mark.compiler
@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("name", PORTABLE)
def test_assembles_for_each_card_with_no_spills(name, arch):
    """The cards take the two types by turns, and a T4 has only float16."""
    dtype, kind = [(np.float16, "f16"), (mb.bfloat16, "bf16")][CARDS.index(arch) % 2]
    report = mb.compile_report(name, arch, dtype=dtype)
    assert (report.spill_bytes, report.stack_bytes, report.warnings) == (0, 0, ())
    assert 0 < report.shared_bytes <= Architecture.named(arch).shared_bytes
    shape = "m16n8k8" if arch == "sm_75" else "m16n8k16"
    assert set(re.findall(r"mma\.sync\.aligned\.(\S+)", report.ptx)) == {
        f"{shape}.row.col.f32.{kind}.{kind}.f32"
    }
    assert "ldmatrix" in report.ptx
    assert ("cp.async" in report.ptx) == (name != "p1" and arch != "sm_75")
    assert ("st.global.v4" in report.ptx) == (name == "p3")


@pytest.mark.compiler
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_ragged_lines_do_not_spill_either(arch, orders):
    a, b = (corner(integers(13, 13), order) for order in orders)
    version = mb.configure("p3").on(Architecture.named(arch), 1)
    report = mb.compile_report(version.launch(a, b, np.zeros((13, 16), np.float16)), arch)
    assert (report.spill_bytes, report.warnings) == (0, ())


def test_a_t4_has_no_bfloat16():
    with pytest.raises(ValueError, match="p3 needs sm_80 for bfloat16"):
        mb.compile_report("p3", "sm_75")
    launch = mb.configure("p1", **LITTLE).launch(*np.zeros((3, 8, 8), mb.bfloat16))
    with pytest.raises(mb.UnsupportedInstruction, match="sm_75 has no mma_sync"):
        mb.simulate(launch, arch="sm_75")

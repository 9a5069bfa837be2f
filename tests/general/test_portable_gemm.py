"""The portable kernel behind mb.gemm, as each generation of card would run it."""

import numpy as np
import pytest

import matmul_book as mb
from general.test_any_pitch import launches_of, run_all
from general.test_choosing import planned
from matmul_book.benchmark.cases import Case
from matmul_book.dispatch.gemm import plan
from matmul_book.general import portable, portable_cost, portable_tilings
from matmul_book.gpu.probe import ARCH_VARIABLE
from matmul_book.layouts.hardware import HOPPER, Architecture
from matmul_book.simulator.workspace import Workspace
from support import assert_same, on_both

E4M3, E5M2, TF32 = mb.float8_e4m3fn, mb.float8_e5m2, {"precision": "tf32"}
CASES = [
    ("sm_75", np.float16, np.float16, {}, "m16n8k8.row.col.f32.f16"),
    ("sm_75", np.int8, np.uint8, {}, "m8n8k16.row.col.s32.s8.u8"),
    ("sm_75", np.float32, np.float32, {}, "fma.rn.f32"),
    ("sm_75", np.float64, np.float64, {}, "fma.rn.f64"),
    ("sm_80", mb.bfloat16, mb.bfloat16, {"out_dtype": np.float32}, "m16n8k16.row.col.f32.bf16"),
    ("sm_80", np.float64, np.float64, {}, "m8n8k4.row.col.f64"),
    ("sm_86", np.float32, np.float32, TF32, "cvt.rna.tf32"),
    ("sm_86", np.uint8, np.int8, {}, "m16n8k32.row.col.s32.u8.s8"),
    ("sm_89", E4M3, E5M2, {}, "m16n8k32.row.col.f32.e4m3.e5m2"),
    ("sm_90a", np.float64, np.float64, {}, "m16n8k8.row.col.f64"),
    ("sm_90a", np.float32, np.float32, {}, "cvt.f64.f32"),
]
each_case = pytest.mark.parametrize(("arch", "first", "second", "options", "text"), CASES)


def whole(shape, dtype):
    low = 0 if dtype == np.uint8 else -3
    return np.random.default_rng(shape).integers(low, 4, shape).astype(dtype)


def simulate_as(arch, monkeypatch, multiprocessors=132):
    monkeypatch.setattr(
        Workspace, "arch", property(lambda _: Architecture.named(arch), lambda *_: None)
    )
    monkeypatch.setattr(
        Workspace, "multiprocessors", property(lambda _: multiprocessors, lambda *_: None)
    )


def fused(first, second, options, shape, backend):
    """The result and the right one. Two products share A, and each has its own B and c."""
    (m, n, k), size = shape, np.dtype(first).itemsize
    usual = first if size > 1 else mb.bfloat16 if first == E4M3 else np.int32
    result = options.get("out_dtype", usual)
    a, b = whole((m, k), first), whole((2, k, n), second)
    c, bias = whole((2, m, n), result), whole((n,), result)
    terms = {"alpha": 2, "beta": -3, "bias": bias, "activation": "relu"}
    got = mb.gemm(a, b, c, backend=backend, **terms, **options)
    a, b, c, bias = (x.astype(np.float64) for x in (a, b, c, bias))
    return got, np.maximum(2 * a @ b - 3 * c + bias, 0).astype(result)


@each_case
def test_batches_and_the_epilogue(arch, first, second, options, text, monkeypatch):
    simulate_as(arch, monkeypatch)
    depth = 133 // np.dtype(first).itemsize + 3  # more than a step, and a ragged end
    assert_same(*fused(first, second, options, (19, 13, depth), "simulator"))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1, 1), (70, 41, 333), (900, 1100, 512)], ids=str)
@each_case
def test_the_same_on_the_card(arch, first, second, options, text, shape, monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, arch)
    assert_same(*fused(first, second, options, shape, "gpu"))


@pytest.mark.compiler
@each_case
def test_large_tiles_fit_the_card(arch, first, second, options, text, monkeypatch):
    simulate_as(arch, monkeypatch)
    cfg, launches = (
        portable_tilings.tilings(np.dtype(first), options == TF32, Workspace().arch)[0],
        [],
    )
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 1))
    monkeypatch.setattr(Workspace, "run", lambda _, launch: launches.append(launch))
    with np.errstate(all="ignore"):
        fused(first, second, options, (128, 256, 64), "simulator")
    (launch,) = launches
    report = mb.compile_report(launch, arch)
    assert not report.warnings
    words = 5 if first == E4M3 else 4  # to read both c and a bias, and to promote fp8's sums
    assert report.spill_bytes <= words * max(4, cfg.itemsize)
    assert text in report.ptx
    assert ("mma.sync" in report.ptx) != text.startswith("fma")
    assert (max(cfg.tile_shape[:2]) > 64) == (text != "fma.rn.f64")


@pytest.mark.parametrize(
    ("dtype", "tf32", "first"),
    [
        (np.float16, False, 75),
        (np.int8, False, 75),
        (np.float32, False, 75),
        (np.float64, False, 75),
        (np.float32, True, 80),
        (mb.bfloat16, False, 80),
        (E5M2, False, 89),
    ],
)
def test_which_cards_have_a_type(dtype, tf32, first):
    cards = [70, 75, 80, 86, 89, 90, 100, 120]
    having = [
        c for c in cards if Architecture(c).includes(portable_tilings.needs(np.dtype(dtype), tf32))
    ]
    assert having == cards[cards.index(first) :]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("arch", "dtype"), [("sm_86", "f4"), ("sm_90a", "f4"), ("sm_90a", "f8")])
def test_the_wide_types_meet_no_bank_conflict(arch, dtype, order, monkeypatch):
    traces, cfg = [], portable_tilings.tilings(np.dtype(dtype), False, Architecture.named(arch))[-5]
    simulate_as(arch, monkeypatch)
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 1))
    monkeypatch.setattr(Workspace, "run", lambda _, launch: traces.append(mb.simulate(launch)))
    a = whole((8, 16), dtype)
    assert_same(mb.gemm(a, a.T.copy(order), backend="simulator"), a @ a.T)
    assert len(traces[0].banks()) >= 2
    assert not any(use.conflicts for use in traces[0].banks().values())


@on_both
def test_a_hopper_rounds_a_sum_of_float32_only_once(backend, monkeypatch):
    cfg = portable_tilings.tilings(np.dtype("f4"), False, HOPPER)[-1]
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 1))
    a, b = np.random.default_rng(0).normal(size=(2, 8, 300)).astype("f4")
    a[0, 0], a[1] = np.inf, a[1] * 2.0**-140
    want = (a.astype(float) @ b.T).astype("f4")
    np.testing.assert_array_equal(mb.gemm(a, b.T, backend=backend), want)


@pytest.mark.parametrize("card", ["H100 80GB HBM3", "H200", "GH200 480GB", "H20", "H20-3e", "H800"])
def test_a_hopper_with_little_float64_keeps_to_float32(card):
    cfg = portable_tilings.tilings(
        np.dtype("f4"), False, Architecture.of_card(90, f"NVIDIA {card}")
    )[0]
    assert isinstance(cfg, portable_tilings.PlainTiling) == (card in ("H20", "H20-3e", "H800"))


@pytest.mark.parametrize("orders", ["CC", "FF"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_wide_types_are_read_in_any_order_with_no_copy(dtype, orders):
    assert not planned((64, 64, 32), dtype, orders)[1]


@on_both
def test_a_split_product_keeps_all_of_float64s_bits(backend, monkeypatch):
    cfg = portable_tilings.tilings(np.dtype("f8"), False, Architecture(90))[-1]
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 9))
    a, b = np.random.default_rng(0).normal(size=(2, 3, 300))
    np.testing.assert_allclose(mb.gemm(a, b.T, backend=backend), a @ b.T, rtol=0, atol=1e-13)


@pytest.mark.parametrize("arch", ["sm_75", "sm_86"])
@pytest.mark.parametrize("shape", [(2, 4096, 4096), (4096, 8, 4096), (64, 64, 100_000)], ids=str)
def test_a_thin_product_fills_the_card_and_little_of_a_tile_is_wasted(shape, arch, monkeypatch):
    simulate_as(arch, monkeypatch, multiprocessors=80)
    launch = planned(shape, np.float16)[0][0]
    assert launch.blocks >= 64
    assert min(launch.args[-1].tile_shape[:2]) <= max(16, min(shape[:2]))


@on_both
@pytest.mark.parametrize(("k", "splits"), [(7, 1), (70, 2)])
def test_a_brief_block_takes_several_tiles(k, splits, backend, monkeypatch):
    tilings = portable_tilings.tilings(np.dtype("f4"), False, Architecture(90))
    cfg = next(x for x in tilings if x.is_brief)
    monkeypatch.setattr(portable, "_MANY_BLOCKS", 2)
    family = plan.in_place(portable.Pick(cfg, splits))
    a, b, out = whole((5, 3, k), "f4"), whole((5, k, 5), "f4"), np.zeros((5, 3, 5), "f4")
    launches = launches_of(family, a, b, out)[1]
    run_all(launches, backend)
    assert launches[0].blocks < 5 * splits
    assert_same(out, a @ b)


def test_a_hopper_gives_many_small_products_to_the_portable_kernel():
    kernels = [planned((16, 16, 16), "i1", count=count)[0][0].kernel for count in (8, 4096)]
    assert [kernel is portable.kernel for kernel in kernels] == [False, True]


@pytest.mark.parametrize(
    ("shape", "orders", "count", "is_slight"),
    [
        ((223, 40, 1712), "CC", 1, True),
        ((3, 72, 480), "CC", 82, True),
        ((5124, 264, 8), "CF", 1, True),
        ((512, 192, 8192), "CF", 1, False),
        ((16, 4096, 4096), "CF", 1, False),
    ],
)
def test_and_those_that_would_leave_its_tiles_nearly_empty(shape, orders, count, is_slight):
    assert (planned(shape, "f2", orders, count)[0][0].kernel is portable.kernel) == is_slight


@pytest.mark.parametrize(("shape", "dtype"), [((4659, 4621, 17), "f2"), ((1864, 4392, 2), "f4")])
def test_a_very_short_k_takes_short_steps(shape, dtype):
    (launch,), _ = planned(shape, dtype, "CC")
    assert launch.args[-1].is_shallow


@pytest.mark.gpu
@pytest.mark.parametrize("index", range(1, 7))
@pytest.mark.parametrize(("arch", "first", "second", "options", "text"), CASES[::2])
def test_each_small_tile_on_the_card(arch, first, second, options, text, index, monkeypatch):
    monkeypatch.setenv(ARCH_VARIABLE, arch)
    cfg = portable_tilings.tilings(np.dtype(first), options == TF32, Architecture.named(arch))[
        -index
    ]
    monkeypatch.setattr(portable_cost, "choose", lambda *_: portable.Pick(cfg, 1 + index % 2 * 2))
    assert_same(*fused(first, second, options, (70, 141, 777), "gpu"))


@pytest.mark.parametrize("shape", [(474, 1728, 18112), (227, 11256, 11400)])
def test_a_long_k_is_split_to_fill_the_last_wave(shape):
    (launch, *_), scratch = planned(shape, "f8", "CC")
    assert launch.blocks / (-(-launch.blocks // 132) * 132) > 0.95
    assert scratch[0].nbytes <= max(2**25, sum(shape[:2]) * shape[2])


@pytest.mark.compiler
@pytest.mark.parametrize("shape", [(500, 500, 64), (564, 832, 256), (436, 2368, 3192)])
def test_a_multiprocessor_has_room_for_just_its_share_of_float64s_blocks(shape):
    launch = planned(shape, "f8", "CC")[0][0]
    each = mb.compile_report(launch).shared_bytes + 1024  # the system's
    assert 228 * 1024 // each == -(-launch.blocks // 132)


@pytest.mark.compiler
@pytest.mark.parametrize("beta", [0, 1])
@pytest.mark.parametrize("index", [1, 2])
def test_the_model_knows_how_many_of_float64s_blocks_the_registers_allow(index, beta):
    problem = Case(None, (512, 512, 512), dtype="float64", beta=beta).problem().merged()
    cfg = portable_tilings.tilings(np.dtype("f8"), False, HOPPER)[index]
    report = mb.compile_report(portable.launch(problem, portable.Pick(cfg, 1), HOPPER, 1))
    allowed = 2**16 // (report.registers * cfg.threads)
    assert portable_cost.Model(problem, HOPPER, 132).resident(cfg) == allowed


@pytest.mark.parametrize("shape", [(7085, 72, 712), (4300, 88, 920)])
def test_a_narrow_float64_result_gets_the_tile_that_was_timed_quickest(shape):
    (launch,), _ = planned(shape, "f8", "CC")
    assert launch.args[-1].tile_shape[:2] == (64, 32)


@pytest.mark.compiler
def test_short_lines_are_copied_through_l1_and_long_ones_past_it():
    launches = (planned((64, 14656, k), "f4")[0][0] for k in (4, 4096))
    ptxs = [mb.compile_report(launch).ptx for launch in launches]
    assert [("cp.async.ca" in x, "cp.async.cg" in x) for x in ptxs] == [(1, 0), (0, 1)]


def test_a_product_that_would_not_fill_the_card_after_a_repack_has_none():
    launches, scratch = planned((606, 200, 277), "f8", "CC")
    assert launches[0].kernel is portable.kernel
    assert all(array.shape[-2:] == (606, 200) for array in scratch)  # only the splits' sums

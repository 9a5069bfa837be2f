"""B1 to B5: right in the simulator, and clean in the assembler."""

import re

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.benchmark import bench
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.hardware import BLACKWELL as SM_100A
from support import BLACKWELL, assert_same, exact, operands, small

FORMS = [("CC", np.float16), ("CF", mb.bfloat16), ("FC", mb.bfloat16), ("FF", np.float16)]


@pytest.mark.parametrize(("orders", "dtype"), FORMS)
@pytest.mark.parametrize("name", BLACKWELL)
def test_ragged_shapes_in_each_type_and_order(name, orders, dtype):
    shape = {"CC": (130, 50, 17), "CF": (1, 1, 1), "FC": (9, 47, 90), "FF": (16, 100, 8)}[orders]
    a, b = operands(*shape, dtype, orders)
    assert_same(mb.matmul(a, b, version=small(name), backend="simulator"), exact(a, b))


@pytest.mark.not_quick
@pytest.mark.parametrize("name", ["b1", "b5"])
def test_the_usual_tile(name):
    a, b = operands(128, 256, 136, mb.bfloat16)
    assert_same(mb.matmul(a, b, version=name, backend="simulator"), exact(a, b))


@pytest.mark.parametrize("accumulators", [1, 2, 3])
def test_b5_multiplies_during_an_epilogue_only_with_a_second_accumulator(accumulators):
    version = small("b5", blocks=1, accumulators=accumulators)
    (a, b), c = operands(8, 48 * 4, 16), np.zeros((8, 48 * 4), np.float16)
    events = mb.simulate(version.launch(a, b, c)).events
    assert_same(c, exact(a, b))
    ahead = np.cumsum(
        [
            (e.kind == "tcgen05.mma") - (e.kind == "arrive" and "sums.empty" in e.target)
            for e in events
        ]
    )
    assert ahead.max() <= accumulators
    assert (ahead.max() > 1) == (accumulators > 1)


def test_the_epilogue_meets_no_bank_conflict():
    launch = mb.configure("b4", tile_n=64).launch(*np.zeros((3, 64, 64), np.float16))
    uses = mb.simulate(launch).banks().values()
    assert sum(use.turns for use in uses) >= 128  # a slice has 128 lines
    assert not any(use.conflicts for use in uses)


@pytest.mark.parametrize(
    ("name", "parameters", "words"),
    [
        ("b1", {"tile_m": 64}, "128 lanes, so M cannot be 64"),
        ("b1", {"tile_n": 272}, "multiple of 16 from 16 to 256"),
        ("b1", {"tile_k": 24}, "16 along K"),
        ("b2", {"stages": 5}, "232,448 bytes of shared memory"),
        ("b5", {"accumulators": 3}, "512 columns, and this needs 768"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused(name, parameters, words):
    with pytest.raises(ValueError, match=words):
        mb.configure(name, **parameters)


def test_columns_are_allocated_in_powers_of_two():
    sizes = [(16, 1), (48, 1), (96, 2), (96, 5)]
    versions = (mb.configure("b5", tile_n=n, accumulators=count) for n, count in sizes)
    assert [x.cfg.tensor_memory.columns for x in versions] == [32, 64, 256, 512]


def test_they_say_that_they_never_ran_and_are_timed_only_by_name(monkeypatch):
    for version in map(mb.configure, BLACKWELL):
        assert "assembled and simulated, never run" in repr(version)
        assert "Assembled and simulated, never run" in version.module.__doc__
    timed = []
    monkeypatch.setattr(bench, "find_gpu", lambda: Gpu(0, "B200", SM_100A, 148, 1))
    monkeypatch.setattr(bench, "make_inputs", lambda *_: None)
    monkeypatch.setattr(bench, "compare", lambda contenders, _: timed.extend(contenders) or {})
    bench.time_ladder((4096,) * 3, "C")
    assert "p3" in timed
    assert not {*timed} & {*BLACKWELL}


@pytest.mark.compiler
@pytest.mark.parametrize(("arch", "dtype"), [("sm_100a", mb.bfloat16), ("sm_103a", np.float16)])
@pytest.mark.parametrize("name", BLACKWELL)
def test_it_assembles_clean_and_is_made_of_what_it_claims(name, arch, dtype):
    a = np.zeros((64, 64), dtype, "C" if arch == "sm_100a" else "F")
    report = mb.compile_report(mb.configure(name).launch(a, a, np.zeros((64, 64), dtype)), arch)
    assert (report.spill_bytes, report.stack_bytes, report.warnings) == (0, 0, ())
    assert report.shared_bytes == sum(mb.configure(name).cfg.shared_memory().values())
    assert set(re.findall(r"tcgen05\.([\w:]+)", report.ptx)) == {
        *("alloc", "relinquish_alloc_permit", "dealloc", "mma", "commit", "ld", "wait::ld"),
        *("fence::before_thread_sync", "fence::after_thread_sync"),
    }
    staged = "cp.async.bulk.tensor.2d.global" in report.ptx
    assert staged == ("st.global" not in report.ptx) == (name in ("b4", "b5"))


@pytest.mark.compiler
def test_it_assembles_under_the_watchdog_and_for_sm_110a_but_not_for_geforce():
    from matmul_book.gpu.compiler.compile import compile_launch
    from matmul_book.gpu.watchdog import watched

    launch = small("b5").launch(*np.zeros((3, 64, 64), np.float16))
    compiled = compile_launch(launch, SM_100A, lineinfo=True)
    assert watched(compiled, launch.threads, SM_100A, launch.cluster)[1]
    assert mb.compile_report(launch, "sm_110a").warnings == ()
    with pytest.raises(mb.UnsupportedInstruction, match="sm_120a has no tcgen05_alloc"):
        mb.compile_report(launch, "sm_120a")

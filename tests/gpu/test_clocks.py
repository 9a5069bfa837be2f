"""`mb.timeline`: the readings in the PTX, the spans that come of them, and the picture."""

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.benchmark.timeline import first_tiles, measure
from matmul_book.figures.timeline import Timeline
from matmul_book.gpu.readings import Block, Event, Span
from matmul_book.layouts.hardware import HOPPER as SM_90A
from matmul_book.layouts.hardware import SM_75
from support import HOPPER, assert_same, exact, operands

FULL, OTHER = 1024, 1032  # two barriers' addresses


def block(*logs, origin=0, room=32):
    """From logs of "time EVENT detail", with commas between."""
    words = np.zeros((len(logs), room, 2), np.uint32)
    for i, log in enumerate(logs):
        for j, reading in enumerate(filter(None, log.split(","))):
            time, event, *detail = reading.split()
            words[i, j] = (origin + int(time)) % 2**32, Event[event] + 256 * sum(map(int, detail))
    return Block(words)


def of_kind(spans, kind):
    return [(span.start, span.end) for span in spans if span.kind == kind]


@pytest.mark.parametrize("origin", [0, 2**31 - 50, 2**32 - 50])
def test_a_load_ends_when_anyone_first_sees_it_land(origin):
    tracks = block(
        f"10 ASKED {FULL}, 20 ASKED {OTHER}, 70 LANDED {OTHER}, 120 ASKED {FULL}",
        f"0 START, 5 WAIT, 60 LANDED {FULL}, 90 WAIT, 95 LANDED {OTHER}, 130 WAIT, "
        f"180 LANDED {FULL}, 200 END",
        origin=origin,
    ).tracks()
    assert tracks["TMA"] == [("load", 0, 10, 60), ("load", 1, 20, 70), ("load", 2, 120, 180)]
    assert of_kind(tracks["warp 0"], "wait") == [(5, 60), (90, 95), (130, 180)]


def test_a_wait_ends_all_products_but_those_left_pending():
    log = (
        "0 START, 10 FENCE, 15 COMMIT, 16 DRAIN, 17 DRAINED 1, 20 FENCE, 25 COMMIT, 26 DRAIN, "
        "50 DRAINED 1, 60 DRAIN, 90 DRAINED 0, 95 STORE, 130 END"
    )
    ((name, spans),) = block("", log).tracks().items()
    assert name == "warpgroup 0"
    assert of_kind(spans, "multiply") == [(10, 50), (50, 90)]
    assert of_kind(spans, "store") == [(95, 130)]
    assert (50, 60) in of_kind(spans, "compute")


def test_nothing_is_shown_after_a_log_has_filled():
    cut = block("", "0 START, 10 LOAD, 20 WAIT", "2 START, 500 END", room=4)
    assert (cut.cut_short, cut.cycles) == (True, 20)
    assert cut.tracks()["warp 4"] == [("compute", "", 2, 20)]


def test_tiles_are_followed_from_block_to_block_on_a_multiprocessor():
    def tile(where, origin):
        product = "40 FENCE, 41 COMMIT, 42 DRAIN, 70 DRAINED 0"
        log = f"0 START {where}, 30 LANDED {FULL}, {product}, 75 STORE, 90 END"
        return block(f"5 ASKED {FULL}", log, origin=origin)

    blocks = [tile(7, 2**32 + 40), tile(3, 0), tile(7, 2**32 - 60)]
    rows = first_tiles(blocks, steps=1, tiles=2)
    stores = [(row["tile"], row["start"]) for row in rows if row["kind"] == "store"]
    assert stores == [(0, 75), (1, 175)]
    with pytest.raises(ValueError, match="finish 3 tiles"):
        first_tiles(blocks, steps=1, tiles=3)


def test_the_picture_and_a_closer_look():
    spans = [Span("wait", "", 0, 4000), Span("multiply", 0, 4000, 9000)]
    whole = Timeline.of("<b>", {"warpgroup 0": spans}, "Made up.", 1.0)
    assert "<b>" not in whole._repr_html_()
    assert ">wait<" in whole.canvas.svg()
    closer = whole.between(5000, 6000)
    assert closer.tracks == {"warpgroup 0": [("multiply", 0, 5000, 6000)]}
    assert ">5.2<" in closer.canvas.svg()
    with pytest.raises(ValueError, match="nothing happened"):
        whole.between(9000, 10000)


def test_it_refuses_what_it_cannot_measure(monkeypatch):
    monkeypatch.setattr("matmul_book.dispatch.backends.find_gpu", no_gpu)
    a, b, c = np.zeros((3, 64, 64), np.float16)
    with pytest.raises(mb.Unavailable, match="a GPU's clock, and there is no GPU"):
        mb.timeline(mb.configure("v4").launch(a, b, c))
    with pytest.raises(TypeError, match=r"launch\(q, k, v, out\)"):
        mb.timeline("a1")
    with pytest.raises(ValueError, match="only a GPU has a clock"):
        measure("v4", backend="simulator")
    with pytest.raises(ValueError, match=r"mb\.timeline"):
        measure("p1")


def no_gpu(ordinal=None):
    raise mb.Unavailable("there is no GPU")


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["v5", pytest.param("a2", marks=pytest.mark.slow)])
def test_readings_neither_spill_nor_serialise_the_products(name):
    from matmul_book.gpu.clocks import clocked

    arrays = np.zeros((4, 1, 64, 128) if name == "a2" else (3, 64, 64), mb.bfloat16)
    launch = mb.configure(name).launch(*arrays)
    report, plain = clocked(launch, SM_90A).report, mb.compile_report(launch).ptx
    assert (report.spill_bytes, report.warnings) == (0, ())
    assert "%clock" not in plain
    assert report.ptx.count(f"256, {Event.COMMIT:d};") == plain.count("wgmma.commit_group") > 0
    assert report.ptx.count(f"256, {Event.ASKED:d};") == plain.count("expect_tx") > 0


@cuda.jit
def add_reversed(x, n):
    shared, i = cuda.shared.array(256, np.float32), cuda.threadIdx.x
    if i >= n:
        return
    shared[i] = x[cuda.blockIdx.x, i]
    cuda.syncthreads()
    x[cuda.blockIdx.x, i] += shared[n - 1 - i]


@pytest.mark.compiler
def test_a_plain_kernel_is_clocked_for_the_oldest_card():
    from matmul_book.gpu.clocks import clocked

    launch = mb.Launch(add_reversed, 1, 256, (np.zeros((1, 200), np.float32), 200))
    ptx = clocked(launch, SM_75).report.ptx
    assert all(f"256, {Event[x]:d};" in ptx for x in ("LOAD", "WAIT", "STORE", "END"))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_kernel_that_works_in_place_has_the_effect_of_one_run(library):
    x = np.tile(np.arange(200, dtype=np.float32), (3000, 1))  # more blocks than keep logs
    x = x if library == "numpy" else pytest.importorskip("torch").tensor(x, device="cuda")
    found = mb.timeline(mb.Launch(add_reversed, 3000, 256, (x, 200)))
    assert (x == 199).all()
    kinds = [span.kind for span in found.tracks["warp 0"] if span.kind != "compute"]
    assert kinds == ["load", "wait", "load", "store"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*HOPPER, "v5", "v6"])
def test_every_step_of_a_rung_is_loaded_and_then_multiplied(name):
    (a, b), c = operands(512, 512, 1024), np.zeros((512, 512), np.float16)
    version = mb.configure(name)
    tracks = mb.timeline(version.launch(a, b, c)).tracks
    assert_same(c, exact(a, b))
    products = of_kind(tracks["warpgroup 1"], "multiply")
    assert len(products) == version.cfg.steps(1024)
    for (asked, landed), (started, _) in zip(of_kind(tracks["TMA"], "load"), products, strict=True):
        assert asked < landed <= started
    assert of_kind(tracks["warpgroup 1"], "store")[0][0] >= products[-1][1]


@pytest.mark.gpu
def test_the_watching_warp_does_not_hold_up_a_last_barrier():
    """Idle warps exit early, and a barrier does not wait for those that have."""
    store = "        store_direct(g_c, row"
    version = mb.edit("v2", store, "        cuda.syncthreads()\n" + store)
    (a, b), c = operands(128, 256, 512), np.zeros((128, 256), np.float16)
    mb.timeline(version.launch(a, b, c))
    assert_same(c, exact(a, b))


@pytest.mark.gpu
def test_the_default_path_and_a_version_by_name():
    assert of_kind(mb.timeline(None, shape=(4096, 4096, 512)).tracks["warpgroup 0"], "store")
    assert {"load", "multiply", "store"} < {x.kind for x in mb.timeline("p1").tracks["warp 4"]}
    rows = measure("v5", (4096, 4096, 512), tiles=3)
    assert sum(row["kind"] == "multiply" for row in rows) == 3 * 8 * 2

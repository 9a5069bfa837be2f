"""Figures with other parameters than the book's, and with a reader's own text."""

import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from legibility import faults
from matmul_book import figures, show
from matmul_book.benchmark import results
from matmul_book.errors import Race
from matmul_book.general.tuning import Choice
from matmul_book.layouts.warp_fragments import MMA_B, wgmma_accumulator
from matmul_book.parts import TensorMap, shared_address
from matmul_book.ptx.instruction import B32, instruction
from matmul_book.ptx.mma import ldmatrix, ldmatrix_four_transposed, ldmatrix_transposed
from matmul_book.simulator.run import run_blocks
from matmul_book.simulator.trace import Trace
from support import operands, small

HOSTILE = '</script><b>"&'


def trace(version):
    return mb.simulate(version.launch(*operands(128, 48, 160), np.zeros((128, 48), np.float16)))


OTHERS = {
    "ladder": lambda: figures.ladder("v2", (8192, 8192, 1024), "F"),
    "roofline": lambda: figures.roofline("v4"),
    "timelines": lambda: figures.timelines("v4", "v1"),
    "fragments": lambda: figures.fragments(wgmma_accumulator(8), thread=127),
    "banks": lambda: figures.banks(64, 3, cols=32),
    "block": lambda: figures.block_work((100, 70, 50), (32, 32, 16), (3, 2)),
    "steps": lambda: figures.mma_steps((64, 256, 128), mb.bfloat16),
    "box": lambda: figures.box(TensorMap(np.zeros((9, 8), "f2"), (8, 16)), -4, -8),
    "descriptor": lambda: figures.descriptor(2**64 - 1),
    "order": lambda: figures.tile_order(19, 5, 7, 1000),
    "ring": lambda: figures.ring(trace(small("v2", stages=9))),
    "ring of one": lambda: figures.ring(trace(small("v2", stages=1))),
    "sequence": lambda: figures.sequence(trace(small("v4")), first=30),
    "epilogue": lambda: figures.epilogue_flow(mb.configure("v4", tile_m=256, tile_n=96)),
    "store": lambda: figures.direct_store(30),
    "waves": lambda: figures.waves((5000, 3000, 2000), Choice(64, 192, splits=2)),
    "split": lambda: figures.split_k(4, steps=7),
    "suite": lambda: figures.suite("F"),
    "leads": figures.leads,
    "predictions": figures.predictions,
    "profile": lambda: figures.profile(shapes=[(1024, 1024, 1024), (16, 8192, 8192)]),
    "stream-K": lambda: figures.stream_k(3, 5, 8),
}


@pytest.mark.parametrize("name", OTHERS)
def test_it_is_valid_and_legible(name):
    figure = OTHERS[name]()
    canvas = figure.canvas
    assert ElementTree.fromstring(canvas.svg()).tag.endswith("svg")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert faults(figure) == []


def test_waves_are_counted_and_too_many_are_refused():
    caption = figures.waves((4352, 4352, 4096), Choice(128, 256)).caption
    assert "578 tiles, 5 waves. Useful work fills 88%" in caption
    with pytest.raises(ValueError, match="at most 40 waves can be drawn, and this takes 63"):
        figures.waves((16384, 16384, 64), Choice(128, 256))
    with pytest.raises(ValueError, match="2 to 4 pieces"):
        figures.split_k(3, steps=2)


def test_stream_k_evens_out_the_steps():
    assert figures.leads(only=["ping-pong", "clusters"]).alt.count(";") == 1
    with pytest.raises(ValueError, match="no row 'pong'"):
        figures.leads(only=["pong"])
    assert "16 steps with whole tiles, and 10 with" in figures.stream_k().caption
    with pytest.raises(ValueError, match="at most 6 tiles"):
        figures.stream_k(tiles=7)


def test_only_the_suite_was_profiled():
    with pytest.raises(ValueError, match="choose shapes from the suite"):
        figures.profile(shapes=[(8, 8, 8)])


def test_captions_are_computed():
    for swizzle, turns in (0, 8), (32, 4), (64, 2), (128, 1):
        assert f"takes {turns} turn" in figures.banks(swizzle).caption
    assert "128-byte swizzle" in figures.banks(swizzle=None).caption
    assert "8 + 2 = 10 tile rows" in figures.tile_order(8, 8, group=8, wave=16).caption
    assert "4 + 4 = 8 tile rows" in figures.tile_order(8, 8, group=4, wave=16).caption
    assert "is 8 instructions of shape m64n128k16" in figures.mma_steps((128, 128, 64)).caption


@pytest.mark.parametrize(
    ("load", "matrices", "transposed"),
    [(ldmatrix, 4, False), (ldmatrix_transposed, 2, True), (ldmatrix_four_transposed, 4, True)],
)
def test_the_ldmatrix_explorer_says_what_the_instruction_does(load, matrices, transposed):
    @cuda.jit
    def kernel(g_out):
        lane, s_x = cuda.threadIdx.x, cuda.shared.array((16, 16), np.uint16, alignment=16)
        for i in range(lane, 256, 32):
            s_x[i // 16, i % 16] = i
        cuda.syncwarp()
        words = load(shared_address(s_x, lane % 16, 8 * (lane // 16)))
        for i in range(matrices):
            g_out[lane, i] = words[i]

    out = np.zeros((32, matrices), np.int32)
    mb.simulate(mb.Launch(kernel, 1, 32, (out,)))
    frames = figures.ldmatrix_explorer(transposed, matrices).live["frames"]
    for frame, held in zip(frames, out.view(np.uint16).tolist(), strict=True):
        told = re.findall(r"\((\d+), (\d+)\)", frame["alt"].split("It gets")[1])
        assert [16 * int(row) + int(col) for row, col in told] == held


def test_the_layout_explorers_captions():
    assert "(5, 0) on, which come from lanes 20, 21, 22, 23." in figures.stmatrix_explorer().caption
    assert "holds (2, 1) (3, 1), (10, 1) (11, 1)," in figures.register_explorer(MMA_B, "f2").alt
    assert "(0, 80), which is byte 2,080" in figures.panel_explorer().caption
    frames = figures.descriptor_explorer().live["frames"]  # by k-block, then major, then swizzle
    n_major, k_major = (re.findall(r": ([\d,]+)", frames[i]["alt"]) for i in (7, 9))
    assert (n_major, k_major) == (["1,024", "512", "4,096"], ["32", "1,024"])


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="matrices must be 2 or 4"):
        figures.ldmatrix_explorer(matrices=3)
    with pytest.raises(ValueError, match="at most 16 columns"):
        figures.register_explorer(wgmma_accumulator(256))
    with pytest.raises(TypeError, match="trace must be of type Trace, not Version"):
        figures.ring(small("v2"))
    with pytest.raises(TypeError, match="traces by name"):
        figures.traffic({})
    with pytest.raises(ValueError, match="a side must be at least 1"):
        figures.block_work(tile=(0, 16, 16))


def test_a_readers_text_stays_text():
    drawn = [
        figures.fragment_explorer(replace(MMA_B, name=HOSTILE)),
        figures.ladder(results=replace(results.load(), card=HOSTILE)),
        figures.traffic({HOSTILE: trace(small("v1"))}),
    ]
    for figure in drawn:
        html = figure._repr_html_()
        assert "<b>" not in html
        assert html.count("</script>") == (2 if figure.live else 0)
        svg = base64.b64decode(re.search('base64,([^"]*)', html)[1])
        assert ElementTree.fromstring(svg).find(".//{*}b") is None
    assert "<b>" not in show.diff("v0", mb.edit("v0", "# neighbouring", "# <b>"))._repr_html_()
    assert show.Listing("```")._repr_markdown_().startswith("````python")


def test_a_chart_of_outdated_results_says_so():
    old = replace(results.load(), fingerprints={"v3": "old"})
    assert "older than the code: v3" in figures.ladder("v3", results=old)._repr_html_()
    assert "older than" not in figures.ladder("v2", results=old)._repr_html_()


def test_saving_never_overwrites(tmp_path):
    path = tmp_path / "banks.svg"
    figures.banks().save(path)
    with pytest.raises(FileExistsError):
        figures.banks(0).save(path)
    assert path.read_text() == figures.banks().canvas.svg()


@pytest.mark.parametrize(
    ("error", "printed"),
    [
        (ValueError("word " * 30), "ValueError: " + "word " * 30),
        (
            mb.Race("a\nb\n  who\n  did:\n    x\nFix: c\nd"),
            "Race: a b\n  who did:\n    x\nFix: c d",
        ),
        (mb.CompileError("a\n  b\n  c\nFix: d\ne"), "CompileError: a\n  b\n  c\nFix: d e"),
    ],
)
def test_show_error_leaves_wrapping_to_the_page(error, printed, capsys):
    with show.error():
        raise error
    assert capsys.readouterr().out == printed + "\n"


def test_show_error_insists_on_an_error():
    with pytest.raises(AssertionError, match="meant to fail"), show.error():
        pass


def test_an_excerpt_is_cut_from_the_source():
    assert show.excerpt("v1", "full.wait", "warpgroup_wait").text.splitlines() == [
        "full.wait(step % 2)",
        "r_acc = warpgroup_mma(r_acc, s_a.strip(warpgroup, cfg.strip), s_b)",
        "r_acc = warpgroup_wait(r_acc)",
    ]
    with pytest.raises(ValueError, match="no line of the source holds 'shared_tile'"):
        show.excerpt("v1", "full.wait", "shared_tile")


def test_a_table_of_instructions_comes_from_their_definitions():
    @instruction(f"neg.s32 $result, $x; // {HOSTILE}", together=32)
    def negate(warp, x: B32, unused: bool = False) -> B32:
        """Is `<b>`.

        Not shown."""

    table = show.instructions(negate)
    assert table.rows == (
        ("negate(x)", f"neg.s32 $result, $x; // {HOSTILE}", "Is `<b>`. A whole warp issues it."),
    )
    assert "<b>" not in table._repr_html_()
    with pytest.raises(TypeError, match="tma_load is not an instruction"):
        show.instructions(mb.parts.tma_load)


def test_a_sequence_says_what_it_leaves_out():
    run = trace(small("v2"))
    total = len(run.events)
    assert f"Events 1 to 24 of {total} " in figures.sequence(run).caption
    assert f"Events {total - 2} to {total} of {total} " in figures.sequence(run, -3).caption
    assert figures.sequence(run, count=total).caption.startswith(f"{total} events")


def test_a_sequence_of_a_kernel_with_no_barrier_and_of_its_race():
    @cuda.jit
    def kernel(g_x):
        g_x[0] = g_x[0] + 1

    args = (np.zeros(1, np.float32),)
    quiet = figures.sequence(mb.simulate(mb.Launch(kernel, 1, 1, args)))
    assert "no copies, barriers" in quiet.caption
    with pytest.raises(Race):
        run_blocks(mb.Launch(kernel, 1, 2, args), trace=(stopped := Trace()))
    raced = figures.sequence(stopped)
    sides = re.findall(r"Race: the \w+ by thread (\d), at test_figures.py:\d+", raced.alt)
    assert sorted(sides) == ["0", "1"]
    assert faults(quiet) == faults(raced) == []

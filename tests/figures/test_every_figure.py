"""Every function in `figures` can be read on a page and on a phone, in both themes."""

import inspect
import math
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest

import matmul_book as mb
from hardware.probes_clusters import shares
from legibility import faults
from matmul_book import figures
from matmul_book.benchmark import results
from matmul_book.figures import Figure, palette
from matmul_book.figures.canvas import Canvas, both_layouts
from matmul_book.figures.shapes import Box, Dot, Path, Text
from matmul_book.general.tuning import Choice
from matmul_book.layouts.warp_fragments import MMA_A, MMA_B, MMA_C, wgmma_accumulator
from matmul_book.parts import TensorMap
from support import operands

AWKWARD = "</text></script><b>'\"& $x^$ \x1b 矩阵 " + "a_name_with_no_end" * 5


@cache
def trace(version="v2", **parameters):
    tiny = mb.configure(version, tile_m=64, tile_n=16, tile_k=16, **parameters)
    rows = 128 if version == "v6" else 64
    return mb.simulate(tiny.launch(*operands(rows, 16, 80), np.zeros((rows, 16), np.float16)))


@cache
def blackwell_trace():
    tiny = mb.configure("b5", tile_n=16, tile_k=16, blocks=1)
    return mb.simulate(tiny.launch(*operands(8, 48, 32), np.zeros((8, 48), np.float16)))


@cache
def estimated(**parameters):
    return mb.estimate(mb.configure("v4", tile_m=64, tile_n=32, **parameters), shape=(64, 32, 512))


# A function that needs arguments has them here. The others are drawn with their defaults.
ARGUMENTS = {
    "accumulator_turns": lambda: [{AWKWARD: blackwell_trace()}],
    "roles": lambda: [blackwell_trace(), 0, 200],
    "between_blocks": lambda: [trace("v6", stages=2), "pipe.empty[1]"],
    "box": lambda: [TensorMap(np.zeros((20, 96), np.float16), (8, 64)), 16, 64],
    "descriptor": lambda: [64 | 512 << 16 | 64 << 32 | 1 << 62],
    "draw_timelines": lambda: [results.load().study("timelines")],
    "estimates": lambda: [estimated(), estimated(stages=1)],
    "fragment_explorer": lambda: [MMA_A, MMA_B, MMA_C],
    "fragments": lambda: [wgmma_accumulator(32)],
    "multicast": lambda: [mb.simulate(shares(4, "C", 128)[0])],
    "project_times": lambda: ["int4"],
    "ring": lambda: [trace()],
    "ring_explorer": lambda: [trace()],
    "sequence": lambda: [trace()],
    "tile_owners": lambda: [mb.configure("v6", blocks=8, group=4), 5, 4],
    "traffic": lambda: [{"mine": trace()}],
    "wave_explorer": lambda: [(3072, 3072, 3072)],
    "waves": lambda: [(1024, 1024, 1024), Choice(128, 64)],
}
NAMES = [name for name in figures.__all__ if inspect.isfunction(getattr(figures, name))]


def texts(canvas):
    return [shape.text for shape in canvas.shapes if isinstance(shape, Text)]


def colours(canvas):
    outlined = [shape for shape in canvas.shapes if isinstance(shape, Box | Path)]
    return ({x.fill for x in canvas.shapes} | {x.stroke for x in outlined}) - {"none"}


@pytest.fixture
def made(monkeypatch):
    """Each figure that is made from now on, so also each frame of a live one."""
    found, initialise = [], Figure.__init__

    def record(figure, *arguments, **keywords):
        initialise(figure, *arguments, **keywords)
        found.append(figure)

    monkeypatch.setattr(Figure, "__init__", record)
    return found


@pytest.mark.parametrize("name", NAMES)
def test_it_is_legible_in_both_layouts_and_themes(name, made):
    figure = getattr(figures, name)(*ARGUMENTS.get(name, list)())
    frames = made[:: 1 + len(made) // 6] if figure.live else []
    for frame in figure, *frames:
        assert faults(frame) == []
        assert not re.search(r"\b(dark|pale|black|white)\b", frame.caption), "true of one theme"
    for i, layout in enumerate(figure.canvas.layouts):
        assert {x for x in colours(layout) if not isinstance(x, palette.Colour)} == set()
        assert {frame.canvas.layouts[i].height for frame in frames} <= {layout.height}


def test_each_kind_of_fault_is_found():
    def found(draw):
        canvas = Canvas(50, 100)
        draw(canvas)
        return " ".join(faults(Figure(canvas, "", "")))

    assert found(lambda c: c.text(5, 20, "fine")) == ""
    assert "cut off" in found(lambda c: c.text(60, 20, "much too long"))
    assert "cut off" in found(lambda c: c.box(5, 40, 10, 20))
    assert "overlap" in found(lambda c: [c.text(5, 20, "one"), c.text(20, 28, "two")])
    assert "too small" in found(lambda c: c.text(5, 20, "tiny", 9))
    assert "too faint" in found(lambda c: c.text(5, 20, "lost in the dark", 10, fill="#000000"))
    assert "too faint" in found(lambda c: [c.box(0, 0, 99, 40, palette.YELLOW), c.text(5, 20, "x")])
    assert faults(Figure(Canvas(50), "", "")) == ["too wide for a phone: draw it with both_layouts"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: figures.fragments(MMA_A, MMA_B, MMA_C),
        lambda: figures.fragments(wgmma_accumulator(32)),
        lambda: figures.tile_order(),
        lambda: figures.block_work(),
        lambda: figures.ladder(),
        lambda: figures.copy_schedule(),
        lambda: figures.ring(trace()),
        lambda: figures.sequence(trace()),
    ],
)
def test_the_narrow_layout_loses_no_word(draw):
    wide, narrow = (sorted(" ".join(texts(x)).split()) for x in draw().canvas.layouts)
    assert narrow == wide


def test_text_reads_on_every_colour_of_the_palette():
    for colour in *palette.CYCLE, palette.INK, palette.FAINT:
        assert palette.contrast(palette.ink_on(colour), colour) >= 4.5, colour
    for colour in palette.INK, palette.MUTED:
        assert palette.contrast(colour, palette.PAPER) >= 6


def test_a_legend_wraps_and_ticks_are_thinned():
    def draw(canvas):
        last = canvas.legend(10, 16, {f"series {i}": palette.BLUE for i in range(6)})
        canvas.ticks(last + 20, {canvas.width * i / 14: str(1000 * i) for i in range(1, 14)})
        canvas.height = last + 30

    canvas = both_layouts(draw)
    assert faults(Figure(canvas, "", "")) == []
    assert [len(texts(layout)) for layout in canvas.layouts] == [6 + 13, 6 + 7]
    assert canvas.narrow_layout.height > canvas.height


def test_a_phone_has_every_offset_that_the_descriptors_caption_speaks_of(made):
    figures.descriptor_explorer()
    for frame in made:
        wide, narrow = (Counter(texts(layout)) for layout in frame.canvas.layouts)
        assert wide.total() > 8 * 16
        assert wide <= narrow


@pytest.mark.parametrize("layout", [0, 1])
def test_each_format_is_named_nearest_its_own_dot_and_the_ticks_stand_apart(layout):
    shapes = figures.speed_against_error().canvas.layouts[layout].shapes
    names = [row["format"] for row in results.load().study("number_formats")]
    dots = [x[:2] for x in shapes if isinstance(x, Dot) and x.fill == palette.BLUE]
    written = {x.text: x for x in shapes if isinstance(x, Text)}
    for name, own in zip(names, dots, strict=True):
        centre = sum(written[name].span) / 2, written[name].y
        assert min(dots, key=partial(math.dist, centre)) == own, name
    ticks = sorted(x.span for words, x in written.items() if "⁻" in words)
    assert min(right[0] - left[1] for left, right in pairwise(ticks)) >= 6


def renamed(run, old):
    events = [event._replace(target=event.target.replace(old, AWKWARD)) for event in run.events]
    return replace(run, events=events)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: figures.traffic({AWKWARD: trace()}),
        lambda: figures.estimates(estimated(), names=[AWKWARD]),
        lambda: figures.fragments(replace(MMA_B, name=AWKWARD), MMA_C),
        lambda: figures.ladder("v1", beside=replace(results.load(), card=AWKWARD)),
        lambda: figures.sequence(renamed(trace(), "s_a")),
        lambda: figures.multicast(renamed(mb.simulate(shares(2, "C", 128)[0]), "s_tile")),
        lambda: figures.draw_timelines(
            [row | {"version": AWKWARD} for row in results.load().study("timelines")[:40]]
        ),
    ],
)
def test_a_readers_text_is_drawn_whole_and_as_text(draw):
    figure = draw()
    assert faults(figure) == []
    for layout in figure.canvas.layouts:
        written = "".join(ElementTree.fromstring(layout.svg(themed=True)).itertext())
        assert "".join(AWKWARD.replace("\x1b", "").split()) in "".join(written.lower().split())
    html = figure._repr_html_()
    assert "<b>" not in html.lower()
    assert html.count("</script>") == (2 if figure.live else 0)


def test_an_estimate_cannot_be_taken_for_a_measurement():
    def bars(figure):
        return {(x.fill, x.stroke) for x in figure.canvas.shapes if isinstance(x, Box)}

    one = estimated()
    assert one._repr_html_() == figures.estimates(one)._repr_html_()
    assert repr(one).startswith("Estimated for an H100")
    assert one.sentence in one.figure.caption
    banner = f"Estimated, not measured. Such times are usually within {one.usual_error:.0%}."
    assert all(banner in " ".join(texts(layout)) for layout in one.figure.canvas.layouts)
    assert (palette.MULTIPLY, palette.PAPER) in bars(figures.timelines()) - bars(one.figure)
    assert max(x.end for x in one.between(0, 4000).tracks["TMA"]) <= 4000


def test_two_estimates_are_compared_only_as_far_as_their_error_allows():
    one = estimated()
    slower, alike = (replace(one, microseconds=x * one.microseconds) for x in (2, 1.01))
    caption = figures.estimates(slower, one, names=["before", "after"]).caption
    assert "after has about 2.00 times the speed of before" in caption
    assert "closer than the estimate can tell" in figures.estimates(one, alike).caption
    with pytest.raises(TypeError, match="one or more results"):
        figures.estimates(one, "v4")


@pytest.mark.not_quick
def test_only_the_png_needs_matplotlib():
    script = (
        "import sys; from matmul_book import figures; figure = figures.bank_explorer(16)\n"
        "figure._repr_html_(); print({'matplotlib', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_captions_say_what_is_drawn(made):
    figures.multicast(mb.simulate(shares(2, "C", 128)[0]))
    dashed = [any(isinstance(x, Path) and x.dashed for x in f.canvas.shapes) for f in made]
    assert set(dashed) == {False, True}
    assert ["dashed" in frame.caption for frame in made] == dashed

    spent = [int(x[:-6].replace(",", "")) for x in texts(figures.shared_memory().canvas)[1::2]]
    assert f"spends its {sum(spent):,} bytes" in figures.shared_memory().caption
    assert "consumer's wait parity" in " ".join(texts(figures.ring(trace()).canvas))
    assert "tensor cores: 989" in texts(figures.roofline().canvas)
    unlisted = figures.roofline(results=replace(results.load(), card="NVIDIA L4"))
    assert sum("cuBLAS on" in text for text in texts(unlisted.canvas)) == 2
    assert "tiles for 4 of the blocks" in figures.tile_owners(*ARGUMENTS["tile_owners"]()).caption
    matrix = TensorMap(np.zeros((20, 96), np.float16), (8, 64))
    assert ["zeros" in figures.box(matrix, row, 0).caption for row in (0, 16)] == [False, True]

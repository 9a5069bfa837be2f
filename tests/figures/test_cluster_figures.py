"""The figures of V5 and V6 say what the kernels do."""

import nbformat
import numpy as np
import pytest

import matmul_book as mb
from hardware.probes_clusters import ranks, shares
from matmul_book import figures
from matmul_book.figures.shapes import Text
from support import ROOT


def texts(figure):
    return [shape.text for shape in figure.canvas.shapes if isinstance(shape, Text)]


@pytest.mark.parametrize(("name", "without_tile"), [("v5", []), ("v6", [1, 3])])
def test_the_owners_are_the_blocks_that_store(name, without_tile):
    version = mb.configure(name, tile_m=64, tile_n=16, tile_k=16, blocks=4, group=2)
    a, b, c = (np.zeros(shape, np.float16) for shape in [(192, 8), (8, 32), (192, 32)])
    stores = [e.block for e in mb.simulate(version.launch(a, b, c)).events if e.kind == "store"]
    drawn = [int(text) for text in texts(figures.tile_owners(version, 3, 2)) if text.isdigit()]
    assert sorted(drawn) == sorted(stores + without_tile)


@pytest.mark.parametrize("blocks", [2, 4])
def test_every_share_is_sent_once_and_lands_everywhere(blocks):
    figure = figures.multicast(mb.simulate(shares(blocks, "C", 128)[0]))
    captions = [frame["caption"] for frame in figure.live["frames"]]
    assert sum("starts" in caption for caption in captions) == blocks
    assert sum("lands" in caption for caption in captions) == blocks**2
    assert texts(figure).count("whole") == blocks - 1
    for frame in figure.live["frames"]:
        runs = frame["runs"][0]
        drawn = "".join(
            "".join(figure.live["shapes"][start:end])
            for start, end in zip(runs[::2], runs[1::2], strict=True)
        )
        assert ("dashed" in frame["caption"]) == ("dasharray" in drawn)


def events_drawn(chapter, call):
    """What the chapter's stored figure shows, which depends on the simulator's schedule."""
    (path,) = (ROOT / "notebooks").glob(f"*_{chapter}.ipynb")
    (cell,) = (cell for cell in nbformat.read(path, 4).cells if call in cell.source)
    return cell.outputs[0].data["text/plain"].removesuffix(".>").rpartition(". ")[2].split("; ")


def test_the_seam_between_two_tiles_is_as_the_chapter_says():
    events = events_drawn("v5_persistent_blocks", "figures.sequence(")
    store = events.index("start store of s_c[0]")
    assert any(event.startswith("start load") for event in events[:store])
    assert store < events.index("start wgmma") < events.index("s_c[0] has been read")


def test_the_empty_barrier_opens_with_a_wait_and_ends_with_one_in_each_block():
    events = events_drawn("v6_clusters", "figures.between_blocks(")
    for block in "block 0", "block 1":
        first, *_, last = (event for event in events if event.startswith(block))
        assert first == last == f"{block}: warpgroup 1 gets past its wait"


def test_what_cannot_be_drawn_is_refused():
    quiet = mb.simulate(ranks(2)[0])
    with pytest.raises(ValueError, match="no multicast"):
        figures.multicast(quiet)
    with pytest.raises(ValueError, match="told has 48 in 16"):
        figures.between_blocks(quiet, "told")
    with pytest.raises(ValueError, match="v4 has a block for every tile"):
        figures.tile_owners("v4", 2, 2)

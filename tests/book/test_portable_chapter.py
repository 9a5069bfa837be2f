"""The chapter on the portable ladder, and the page on cards: their figures and their claims."""

import re

import pytest

import matmul_book as mb
from legibility import faults
from matmul_book import figures
from matmul_book.authoring.studies.portable import BARE, FED
from matmul_book.benchmark import results
from matmul_book.layouts.hardware import Architecture
from support import ROOT

FOUND = results.load(ROOT / results.RECORDED)


def speeds(path):
    rows = [row for row in FOUND.study("mma_ceiling") if row["path"] == path]
    return {row["kernel"]: row["tflops"] / row["cublas"] for row in rows}


def test_each_rung_is_faster_and_p3_nears_a_ceiling_that_is_below_cublas():
    share = speeds("sm_90a")
    assert share["p1"] < share["p2"] < share["p3"] < share[FED] < share[BARE] < 0.9
    assert share["p3"] >= max(0.45, 0.75 * share[BARE])


def test_p3_stops_well_short_of_v4():
    cube = (4096,) * 3
    assert FOUND.ratio("p3", cube) < 0.8 * FOUND.ratio("v4", cube)


def test_the_earlier_cards_code_paths_were_run():
    assert speeds("sm_80")["p3"] == pytest.approx(speeds("sm_90a")["p3"], rel=0.05)
    assert 0 < speeds("sm_75")["p3"] < speeds("sm_75")[BARE] < 0.9 * speeds("sm_80")[BARE]


def test_the_support_table_has_the_packages_own_numbers():
    page = (ROOT / "book/reference/cards.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| (sm_[\w, ]+) \| (\d+) KiB \|", page)
    assert len(rows) == 7
    for names, kib in rows:
        for name in names.split(", "):
            assert Architecture.named(name).shared_bytes == 1024 * int(kib)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: figures.warp_work(mb.configure("p1", tile_m=64, tile_n=32, warp_n=16)),
        lambda: figures.copy_shares((16, 32), (0, 40), 64),
        lambda: figures.copy_schedule(mb.configure("p3", tile_k=32, stages=6), steps=9),
        lambda: figures.mma_ceiling("sm_75"),
    ],
)
def test_a_figure_is_legible(draw):
    assert faults(draw()) == []


def test_captions_are_computed():
    assert "reads 16, 6 or 0 bytes" in figures.copy_shares().caption
    assert "10 in all" in figures.warp_work(mb.configure("p1", warp_m=32, warp_n=128)).caption


def test_figures_of_the_wrong_version():
    with pytest.raises(ValueError, match="choose p1 to p3"):
        figures.warp_work("v4")
    with pytest.raises(ValueError, match="p1 has no ring"):
        figures.copy_schedule("p1")

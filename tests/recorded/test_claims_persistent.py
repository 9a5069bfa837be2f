"""What the chapters on V5 and V6 say about their charts, against the recorded results."""

import pytest

from matmul_book.benchmark import results
from matmul_book.figures.persistent import idle_between_tiles
from support import ROOT

FOUND = results.load(ROOT / results.RECORDED)


def timeline(version):
    return [row for row in FOUND.study("handovers") if row["version"] == version]


def by_depth(version):
    return [row["tflops"] for row in FOUND.study("persistence") if row["version"] == version]


@pytest.mark.parametrize(("version", "overlaps"), [("v4", False), ("v5", True)])
def test_only_v5_loads_the_next_tile_before_its_epilogue_ends(version, overlaps):
    rows = timeline(version)
    for tile in 0, 1:
        stored = max(r["end"] for r in rows if (r["tile"], r["kind"]) == (tile, "store"))
        loaded = min(r["end"] for r in rows if (r["tile"], r["kind"]) == (tile + 1, "load"))
        assert (loaded < stored) == overlaps


def test_what_is_left_between_tiles_is_the_epilogue():
    old, new = (idle_between_tiles(timeline(version)) for version in ("v4", "v5"))
    assert max(new) < min(old)
    epilogue = max(r["end"] - r["start"] for r in timeline("v5") if r["kind"] == "store")
    assert max(new) < 1.5 * epilogue


def test_the_sum_that_the_chapter_works_out():
    old, new = (idle_between_tiles(timeline(version)) for version in ("v4", "v5"))
    assert timeline("v4")[0]["shape"][2] == 512
    assert old == pytest.approx([6000] * 2, rel=0.2)
    assert new == pytest.approx([2500] * 2, rel=0.2)
    assert 1.1 < by_depth("v5")[1] / by_depth("v4")[1] < 14 / 10.5


def test_persistence_matters_most_at_short_k():
    gains = [new / old for old, new in zip(by_depth("v4"), by_depth("v5"), strict=True)]
    assert min(gains[:2]) > gains[-1] > 1


def test_clusters_change_little_with_large_tiles():
    assert by_depth("v6") == pytest.approx(by_depth("v5"), rel=0.04)


def test_clusters_do_not_win_back_what_small_tiles_lose():
    speed = {(r["tile_n"], r["cluster"]): r["tflops"] for r in FOUND.study("cluster_sizes")}
    assert speed[128, 2] < 0.98 * speed[256, 2]
    assert speed[128, 2] == pytest.approx(speed[128, 1], rel=0.02)

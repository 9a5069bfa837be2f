"""V5 and V6: any shape, each tile written once, and what each one saves."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.layouts.hardware import HOPPER
from matmul_book.ptx.tensor_map import MapFields
from support import assert_same, exact, operands

ODD = 1408, 1408, 384


def lean(version, **parameters):
    """One consumer, little tiles and two blocks."""
    usual = {"tile_m": 64, "tile_n": 16, "tile_k": 16, "stages": 2, "blocks": 2}
    return mb.configure(version, **usual | parameters)


def simulated(version, m, n, k, dtype=np.float16, orders="CC", seed=0):
    a, b = operands(m, n, k, dtype, orders)
    c = np.full((m, n), np.nan, dtype)
    trace = mb.simulate(version.launch(a, b, c), seed=seed)
    assert_same(c, exact(a, b))
    return trace


@pytest.mark.parametrize(
    ("version", "shape", "orders"),
    [
        (lean("v5"), (130, 21, 35), "CC"),
        (lean("v5", stages=1, blocks=1), (1, 17, 20), "FF"),
        (lean("v5", tile_m=128, tile_n=48, stages=3, blocks=1), (70, 50, 9), "CF"),
        (lean("v6"), (130, 21, 35), "FC"),
        (lean("v6", stages=1), (1, 17, 20), "CF"),
        (lean("v6", tile_m=128, stages=3, blocks=5), (129, 17, 9), "FF"),
        (lean("v6", cluster=1, blocks=1), (65, 9, 35), "CC"),
        (lean("v6", cluster=4, blocks=4, tile_n=32, tile_k=32), (130, 17, 35), "CC"),
    ],
    ids=str,
)
def test_ragged_shapes_in_both_orders(version, shape, orders):
    a, b = operands(*shape, mb.bfloat16, orders)
    assert_same(mb.matmul(a, b, version=version, backend="simulator"), exact(a, b))


@pytest.mark.not_quick
@pytest.mark.parametrize("version", ["v5", "v6"])
def test_many_schedules(version):
    runs = [simulated(lean(version), 136, 16, 40, seed=seed) for seed in range(6)]
    assert len({tuple(trace.events) for trace in runs}) == len(runs)


def count_stores(monkeypatch):
    corners, write_box = Counter(), MapFields.write_box

    def counted(fields, along, across, box):
        corners[across, along] += 1
        write_box(fields, along, across, box)

    monkeypatch.setattr(MapFields, "write_box", counted)
    return corners


@pytest.mark.parametrize("version", ["v5", "v6"])
def test_an_odd_count_of_tiles_ends_with_each_written_once(version, monkeypatch):
    """Eleven rows of tiles in groups of four, as at 1408 rows with the usual tiles."""
    corners = count_stores(monkeypatch)
    simulated(lean(version, blocks=4, group=4), 11 * 64, 16, 16, mb.bfloat16)
    assert corners == {(row, 0): 1 for row in range(0, 11 * 64, 64)}


@pytest.mark.gpu
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("version", ["v5", "v6"])
def test_on_a_gpu(version, orders):
    for shape in ODD, (2900, 3001, 200), (1, 1, 1):
        a, b = operands(*shape, mb.bfloat16, orders)
        assert_same(mb.matmul(a, b, version=version, backend="gpu"), exact(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("parameters", [{}, {"blocks": 10}, {"cluster": 4, "blocks": 12}], ids=str)
def test_a_gpu_stores_each_tile_of_the_odd_shape_once(parameters):
    """V6, with a count beside its epilogue."""
    version = mb.configure("v6", **parameters)
    count = "cuda.atomic.add(g_counts, (row // cfg.tile_m, col // cfg.tile_n), 1)"
    for old, new in (
        ("def kernel(", "def kernel(g_counts,"),
        ("args = ", "args = None, "),
        ("start_stores(g_c", f"{count}; start_stores(g_c"),
    ):
        version = mb.edit(version, old, new)
    a, b = operands(*ODD, mb.bfloat16)
    c, counts = np.zeros(ODD[:2], mb.bfloat16), np.zeros((13, 7), np.int32)
    launch = version.launch(a, b, c)
    mb.run(replace(launch, args=(counts, *launch.args[1:])), backend="gpu")
    assert_same(c, exact(a, b))
    np.testing.assert_array_equal(counts, np.pad(np.full((11, 6), 256), ((0, 2), (0, 1))))


@pytest.mark.parametrize(
    ("version", "parameters", "multiprocessors", "side", "blocks"),
    [
        ("v5", {}, 132, 4096, 128),
        ("v5", {}, 114, 4096, 103),
        ("v5", {}, 132, 512, 8),
        ("v5", {"blocks": 7}, 132, 4096, 7),
        ("v6", {}, 79, 4096, 74),
        ("v6", {}, 132, 1408, 72),
        ("v6", {"cluster": 4}, 114, 4096, 104),
    ],
)
def test_the_number_of_blocks_follows_the_card(version, parameters, multiprocessors, side, blocks):
    fitted = mb.configure(version, **parameters).on(HOPPER, multiprocessors)
    assert fitted.launch(*np.empty((3, side, side), np.float16)).blocks == blocks


def test_a_block_never_counts_past_32_bits():
    cfg = lean("v5", blocks=1).cfg
    assert cfg.grid(2**20, 2**15 - 16) == 1
    with pytest.raises(ValueError, match="32 bits, and would take 2,147,483,648"):
        cfg.grid(2**20, 2**15)


def test_the_next_tile_is_loaded_before_this_one_is_stored():
    kinds = [event.kind for event in simulated(lean("v5", blocks=1), 64, 32, 48).events]
    loads = [i for i, kind in enumerate(kinds) if kind == "load"]
    assert loads[len(loads) // 2] < kinds.index("store done")


def test_a_tile_does_not_wait_for_the_stores_of_the_last():
    def overlaps(seed):
        kinds = [e.kind for e in simulated(lean("v5", blocks=1), 64, 32, 16, seed=seed).events]
        return kinds[: kinds.index("store done")].count("wgmma") == 2

    assert any(map(overlaps, range(8)))


def test_a_cluster_reads_each_tile_of_b_once():
    alone, together = (simulated(lean(v), 128, 16, 32).bytes for v in ("v5", "v6"))
    assert alone["global_read"] - together["global_read"] == 32 * 16 * 2
    assert alone["shared_written"] == together["shared_written"]


@pytest.mark.parametrize(
    ("version", "parameters", "words"),
    [
        ("v5", {"blocks": 0}, "blocks must be at least 1"),
        ("v6", {"cluster": 3}, "1, 2 or 4 blocks here, not 3"),
        ("v6", {"blocks": 1}, "a cluster of 2 needs more than blocks=1"),
        ("v6", {"cluster": 4, "tile_k": 16}, "multiples of 32, not 16 and 256"),
        ("v6", {"cluster": 4, "tile_n": 112}, "multiples of 32, not 64 and 112"),
    ],
)
def test_impossible_choices(version, parameters, words):
    with pytest.raises(ValueError, match=words):
        mb.configure(version, **parameters)

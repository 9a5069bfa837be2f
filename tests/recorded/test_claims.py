"""What the README and the chapters say about speed, against the recorded results."""

import statistics
from itertools import pairwise

import pytest

from matmul_book.benchmark import results, tables
from support import ROOT

FOUND = results.load(ROOT / results.RECORDED)
CUBE, LARGE = (4096,) * 3, (16384, 16384, 8192)


def speeds(study, key, **where):
    rows = FOUND.study(study)
    return {str(r[key]): r["tflops"] for r in rows if all(r[k] == v for k, v in where.items())}


@pytest.mark.parametrize("b_order", "CF")
@pytest.mark.parametrize(
    ("version", "shape", "least"),
    [
        ("v1", CUBE, 0.45),
        ("v2", CUBE, 0.8),
        ("v3", LARGE, 0.9),
        ("v4", CUBE, 0.97),
        ("v4", (8192,) * 3, 0.97),
    ],
)
def test_each_rung_of_the_recorded_ladder(version, shape, least, b_order):
    assert FOUND.ratio(version, shape, b_order) >= least


def test_the_readmes_table_is_current():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert tables.with_headline(readme, FOUND) == readme


def test_the_rooflines_story():
    (roofs,), timed = FOUND.study("ceilings"), FOUND.on(CUBE)
    assert roofs["bfloat16"] > 10 * roofs["float32"]
    assert timed["v0"].median() < timed["v0_tiled"].median() < 8 * roofs["tb_per_s"] / 2
    assert timed["v2"].median() > 86 * roofs["tb_per_s"]  # faster than memory alone could feed it
    assert 0.4 < FOUND.ratio("v1", CUBE) < 0.6  # "about half"


def test_register_tiling_is_five_times_the_tiled_kernel():
    timed = FOUND.on(CUBE)
    assert timed["v0_registers"].median() >= 5 * timed["v0_tiled"].median()


def test_the_machines_story():
    cycles = {row["bytes"]: row["cycles"] for row in FOUND.study("latencies")[1:]}
    assert FOUND.study("latencies")[0]["cycles"] < cycles[2**15] < cycles[2**22] < cycles[2**29]
    assert cycles[2**29] > 100 * 4  # "more than a hundred additions"
    rates = {tuple(row.values())[:4]: row["tb_per_s"] for row in FOUND.study("bandwidths")}
    assert rates["shared", 64, 8, 1] > rates["L2", 64, 8, 1] > rates["DRAM", 64, 8, 1]
    assert rates["DRAM", 8, 8, 1] > 4 * rates["DRAM", 8, 1, 1] < rates["DRAM", 64, 1, 1]
    whole, *split = (row["seconds"] for row in FOUND.study("divergence"))
    assert all(1.8 < x / whole < 2.2 for x in split)  # "pays for both sides"


def counters(shape=CUBE):
    return {x["version"]: x for x in FOUND.study("ladder_counters") if tuple(x["shape"]) == shape}


def test_what_each_v0_waits_for():
    found, units = counters(), ("schedulers", "l1", "l2", "dram")
    busiest = [max(units, key=found[name].get) for name in ("v0", "v0_tiled", "v0_registers")]
    assert busiest == ["schedulers", "l1", "schedulers"]
    assert found["v0"]["dram"] < 0.02
    multiply_adds = 4096**3 / 32  # a warp's
    assert found["v0"]["instructions"] > 24 * multiply_adds  # "dozens"
    assert found["v0_registers"]["instructions"] < 2 * multiply_adds


def test_v1_fills_no_unit_and_a_second_block_hides_its_waits():
    v1 = counters()["v1"]
    assert max(v1[unit] for unit in ("tensor_cores", "schedulers", "l1", "l2", "dram")) < 0.5
    assert 1 < v1["cycles"] / (4 * 32 * (1500 + 2048)) < 1.35  # the reader's prediction
    speed = speeds("resident_blocks", "name")
    assert max(speed, key=speed.get) == "128×128×128"
    assert min(speed, key=speed.get) == "128×128×128, kept alone"


def test_v1s_report_reads_as_its_chapter_says():
    rows = FOUND.study("v1_report")
    value = {x["metric"]: float(x["value"].replace(",", "")) for x in rows if "metric" in x}
    assert max(value["Compute (SM) Throughput"], value["Memory Throughput"]) < 50
    assert value["Warp Cycles Per Issued Instruction"] > 24  # "dozens"
    assert value["Block Limit Registers"] == value["Block Limit Shared Mem"] == 1
    test, loads, *products, wait, barrier, loop = (x for x in rows if "sass" in x)
    names = [x["sass"].split()[x["sass"][0] == "@"][:3] for x in (test, loads, wait, barrier, loop)]
    assert names == ["SYN", "BRA", "WAR", "BAR", "BRA"]
    assert loads["samples"] > wait["samples"] + sum(x["samples"] for x in products)


def test_double_buffering_and_the_producer_make_v2s_gain():
    speed = list(speeds("v2_steps", "name").values())
    gains = [after / before for before, after in pairwise(speed)]
    assert [gain > 1.1 for gain in gains] == [True, False, True, False, False]
    assert gains[3:] == pytest.approx([1, 1], abs=0.01)


def test_v3_gains_by_its_clock_and_not_by_its_cycles():
    v2, v3 = counters(LARGE).values()
    assert 2 * v3["dram"] < v2["dram"] < 0.7
    assert v2["cycles"] == pytest.approx(v3["cycles"], rel=0.02)
    assert v2["nanoseconds"] > 1.06 * v3["nanoseconds"]


def test_the_tensor_cores_get_busier_and_the_epilogues_sectors_are_as_worked_out():
    found = counters()
    busy = [found[name]["tensor_cores"] for name in ("v1", "v2", "v3", "v4")]
    assert busy == sorted(busy)
    assert [found[name]["sectors_written"] / 512 for name in ("v3", "v4")] == [4096, 2048]
    direct = [x for x in FOUND.study("epilogue_rates") if not (x["staged"] or x["gap"])]
    few, wave = (min(x["cycles"] for x in direct if x["blocks"] == n) for n in (4, 132))
    assert wave > 1.5 * few  # "queue at L2"


def test_float32_from_terms_is_faster_and_more_accurate():
    (row,) = (x for x in FOUND.study("bf16x6") if tuple(x["shape"]) == CUBE)
    assert row["tflops"]["gemm"] > row["tflops"]["cuBLAS"]
    for errors in (x["errors"] for x in FOUND.study("bf16x6")):
        assert all(errors["gemm"][kind] < error for kind, error in errors["cuBLAS"].items())


def test_the_twins_story():
    speed = {x["language"]: x["tflops"] for x in FOUND.study("languages") if x["shape"][0] == 4096}
    assert 0.95 < speed["Numba"] / speed["CUDA C++"] < 1.05
    assert 1.3 * speed["Triton"] < speed["Numba"] < speed["Triton, 3 stages"] / 1.3
    ladder = {name: timing.median() for name, timing in FOUND.on(CUBE, "F").items()}
    assert ladder["v1"] < speed["Numba"]
    assert ladder["v3"] < speed["Triton, 3 stages"] < ladder["v4"]


def test_stages_help_until_the_wait_is_hidden():
    wide, narrow = (list(speeds("stages", "stages", tile_n=n).values()) for n in (256, 128))
    assert wide == sorted(wide)
    assert narrow[2] / max(narrow) < wide[2] / max(wide)
    assert narrow[-1] < 1.02 * narrow[4]
    for line, enough in (wide, 3), (narrow, 4):  # the reader's prediction
        assert line[enough - 2] < 0.95 * max(line) < line[enough - 1]


def test_rasterization_pays_on_large_problems_only():
    assert FOUND.ratio("v3", LARGE) > 1.04 * FOUND.ratio("v2", LARGE)
    assert FOUND.ratio("v3", CUBE) < 1.04 * FOUND.ratio("v2", CUBE)
    short = speeds("groups", "group", shape=[8192, 8192, 1024]).values()
    assert max(short) < 1.05 * min(short)
    read = {r["group"]: r["dram_bytes"] for r in FOUND.study("groups") if r["shape"] == list(LARGE)}
    assert None in read.values() or min(read, key=read.get) in (8, 16)


def test_the_epilogue_matters_most_at_short_k():
    old, new = (speeds("epilogue", "shape", version=name) for name in ("v3", "v4"))
    gains = [new[shape] / old[shape] for shape in old]
    assert gains[0] == max(gains) > gains[-1] > 1
    assert FOUND.ratio("v4", (8192, 8192, 1024)) < 1


@pytest.mark.parametrize(("version", "overlaps"), [("v1", False), ("v2", True), ("v4", True)])
def test_loads_overlap_products_only_in_a_pipeline(version, overlaps):
    rows = [row for row in FOUND.study("timelines") if row["version"] == version]
    loads, products = ([r for r in rows if r["kind"] == kind] for kind in ("load", "multiply"))
    hidden = [any(p["start"] < x["end"] and x["start"] < p["end"] for p in products) for x in loads]
    assert (sum(hidden) > len(loads) / 2) == overlaps


def test_v2s_loads_of_half_the_size_take_well_over_half_as_long():
    loads = [row for row in FOUND.study("timelines") if row["kind"] == "load"]
    v1, v2 = ([x["end"] - x["start"] for x in loads if x["version"] == v] for v in ("v1", "v2"))
    assert len(v2) == 2 * len(v1) == 10
    assert min(v2) > 0.6 * sum(v1) / len(v1)


def test_the_ways_to_mismeasure():
    cached = speeds("cache", "inputs")
    assert cached["same"] > 1.1 * cached["rotated"]
    zeros, normal = (row["tflops"] for row in FOUND.study("power"))
    assert statistics.median(zeros) > normal[0] > statistics.median(normal)


def test_v3_trails_further_on_an_h100_and_v4_closes_most_of_the_gap():
    h100, h200, shape = results.of_card("H100"), results.of_card("H200"), (16384, 16384, 8192)
    assert h100.ratio("v3", shape) < h200.ratio("v3", shape) - 0.02
    assert 1 - h100.ratio("v4", shape) < (1 - h100.ratio("v3", shape)) / 2

"""The speeds that the default path and `gemm` are held to, against the recorded results."""

import statistics

import pytest

from matmul_book.benchmark import results
from support import ROOT

FOUND = results.load(ROOT / results.RECORDED)
both_orders = pytest.mark.parametrize("b_order", "CF")
on_each_card = pytest.mark.parametrize("found", results.recorded().values(), ids=lambda x: x.card)


def row(study, **where):
    (found,) = (x for x in FOUND.study(study) if all(x[key] == where[key] for key in where))
    return found


@on_each_card
@both_orders
def test_the_suites_geometric_mean(found, b_order):
    assert found.suite_mean(b_order) >= 1.03


@both_orders
def test_the_suites_worst_shape(b_order):
    assert {shape: x for shape, x in FOUND.suite_ratios(b_order).items() if x < 0.9} == {}


@pytest.mark.parametrize("regime", results.REGIMES)
@pytest.mark.parametrize("side", [4096, 8192])
@both_orders
def test_large_cubes(side, regime, b_order):
    assert FOUND.of_suite().ratio("tuned", (side,) * 3, b_order, regime) >= 1


@both_orders
@pytest.mark.parametrize("shape", results.UNALIGNED_SHAPES, ids=results.name_shape)
def test_unaligned_shapes_with_their_repacking(shape, b_order):
    assert FOUND.of_suite().ratio("tuned", shape, b_order) >= 3


@pytest.mark.parametrize("call", ["new result", "with out", "a layer", "new alpha"])
def test_a_warm_call(call):
    found = row("host_time", call=call)
    assert found["seconds"] <= 1.25 * found["torch_seconds"]


@pytest.mark.parametrize("call", ["your operator", "new addresses", "nn.linear", "attention"])
def test_the_other_warm_calls(call):
    found = row("host_time", call=call)
    assert found["seconds"] <= 1.5 * found["torch_seconds"]


@pytest.mark.parametrize("call", ["new length", "new length, mean"])
def test_a_call_at_a_new_length(call):
    found = row("new_length", call=call)
    assert found["seconds"] <= found["torch_seconds"]


@on_each_card
def test_random_calls(found):
    for kind in {x["kind"] for x in found.study("sweep")}:
        ratios = [x["ratio"] for x in found.study("sweep") if x["kind"] == kind]
        assert min(ratios) >= (0.8 if kind in ("float32", "float64") else 0.85)
        assert min(statistics.geometric_mean(ratios), statistics.median(ratios)) >= 1


@on_each_card
def test_float32_from_terms(found):
    large = [x["tflops"] for x in found.study("bf16x6") if min(x["shape"]) >= 4096]
    assert min(x["gemm"] / x["cuBLAS"] for x in large) >= 2.2


@pytest.mark.parametrize("rows", [1, 16])
def test_int4_weights(rows):
    took = row("projects", project="int4", shape=[rows, 8192, 8192])["microseconds"]
    assert took["ours"] <= min(took["cuBLAS, bfloat16"] / 3, took["PyTorch's int4"])


@on_each_card
def test_a_models_layers_back_to_back(found):
    shares = found.layer_ratios().values()
    assert statistics.geometric_mean(shares) >= 1.05
    assert min(shares) >= 0.95


def test_scales_for_rows_and_columns():
    found = row("scales", shape=[4096] * 3)
    assert found["tflops"] >= found["scaled_mm"]


@pytest.mark.parametrize(("cache", "most"), [("empty", 10), ("filled", 1)])
def test_the_first_call(cache, most):
    assert row("first_call", cache=cache)["seconds"] < most


@pytest.mark.parametrize(
    ("name", "least"),
    [("tf32", 0.9), ("e4m3", 0.9), ("int8", 0.9), ("float64", 0.9), ("float32", 1.1)],
)
def test_other_formats(name, least):
    found = row("number_formats", format=name, shape=[4096] * 3)
    assert found["tflops"] >= least * found["cublas"]


def test_a_batch():
    found = row("batch", count=64, shape=[1024] * 3)
    assert found["tflops"] >= 0.9 * found["cublas"]


def test_bias_with_gelu():
    found = row("fusion", shape=[8192, 8192, 2048])
    assert found["tflops"] >= 1.1 * found["two_kernels"]


def test_attention_beside_cudnn():
    shares = [x["a2"] / x["cudnn"] for x in FOUND.study("attention")]
    assert statistics.geometric_mean(shares) >= 0.9
    assert min(shares) >= 0.8

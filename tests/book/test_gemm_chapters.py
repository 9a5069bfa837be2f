"""The chapters on number formats and fusion: their figures, and what they say of their charts."""

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import figures
from matmul_book.benchmark import results
from matmul_book.figures.palette import BLUE, GREY, ORANGE
from matmul_book.figures.shapes import Box
from support import ROOT

FOUND = results.load(ROOT / results.RECORDED)


def by_format(key):
    return {row["format"]: row[key] for row in FOUND.study("number_formats")}


def test_speed_against_error():
    speed, error = by_format("tflops"), by_format("error")
    assert 0.9 < speed["float32"] / speed["float64"] < 1.1  # "about as slow"
    assert speed["float64"] < speed["tf32"] < speed["float16"] < min(speed["e4m3"], speed["int8"])
    assert 0.5 < error["tf32"] / error["float16"] < 2
    assert error["float16"] < error["bfloat16"] < error["int8"] < error["e4m3"]
    assert by_format("sum_error")["int8"] == 0


def test_promotion_stops_the_error_from_growing():
    first, *_, last = FOUND.study("fp8_sums")
    assert last["cublas_fast"] > 10 * first["cublas_fast"]
    assert all(last[way] < 1.5 * first[way] for way in ("gemm", "cublas"))


def test_a_second_kernel_hurts_most_at_short_k_and_a_cheap_activation_least():
    rows = FOUND.study("fusion")
    shares = [row["two_kernels"] / row["cublas_alone"] for row in rows]
    assert shares == sorted(shares)
    assert all(row["tflops"] > row["two_kernels"] for row in rows)
    assert rows[0]["relu"] > rows[0]["tflops"]


def test_a_second_kernel_costs_at_least_what_its_bytes_do():
    (roofs,), short = FOUND.study("ceilings"), FOUND.study("fusion")[0]
    assert roofs["bfloat16"] / roofs["tb_per_s"] == pytest.approx(200, rel=0.15)
    extra = 2 * short["shape"][2] * (1 / short["two_kernels"] - 1 / short["cublas_alone"])
    assert 1 < extra / (4 / roofs["tb_per_s"]) < 2  # for each element of C


def test_a_batch_outruns_its_products_one_by_one():
    (batch,) = FOUND.study("batch")
    assert batch["tflops"] > FOUND.of_suite().on(tuple(batch["shape"]), "F")["tuned"].median()


def test_the_bits_that_are_drawn():
    cells = [x for x in figures.format_bits(-3.25).canvas.shapes if isinstance(x, Box)]
    drawn = "".join("01"[cell.fill in (GREY, ORANGE, BLUE)] for cell in cells[-8:])
    assert drawn == "1" + "1000" + "101"  # -1.101₂ × 2¹, with e4m3's bias of 7
    assert "float16: inf; bfloat16: 99840; e5m2: 57344; e4m3: 448" in figures.format_bits(1e5).alt


@pytest.mark.parametrize(("dtype", "largest"), [(mb.float8_e4m3fn, 448), (mb.float8_e5m2, 57344)])
def test_a_store_to_fp8_saturates(dtype, largest):
    @cuda.jit
    def convert(g_x, g_out):
        g_out[cuda.threadIdx.x] = g_x[cuda.threadIdx.x]

    x, out = np.float32([1e6, -1e6, np.inf, np.nan, 3.1]), np.zeros(5, dtype)
    mb.simulate(mb.Launch(convert, 1, 5, (x, out)))
    np.testing.assert_array_equal(out.astype(float), [largest, -largest, largest, np.nan, 3])


def test_captions_are_computed():
    assert "int8 has 1, e4m3 has 72" in figures.byte_values().caption
    assert "move 2.3 times" in figures.fusion_traffic((64, 64, 64)).caption  # 7 matrices, not 3

"""What the compiler hands to NVVM."""

import re

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.layouts.hardware import HOPPER
from support import on_both

pytestmark = pytest.mark.compiler


@cuda.jit
def load_a_tile(g_x):
    s_x, full = parts.shared_tile(g_x), parts.shared_barrier(1)
    parts.tma_load(s_x, g_x, 0, 0, full)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120"])
def test_tma_reads_a_tensor_map_from_the_parameters_and_not_from_a_copy(arch):
    g_x = parts.TensorMap(np.zeros((8, 64), np.float16), (8, 64))
    report = mb.compile_report(mb.Launch(load_a_tile, 1, 32, (g_x,)), arch)
    assert re.search(r"\.param \.align \d+ \.b8 load_a_tile_entry_param_\d\[128\]", report.ptx)
    assert "cvta.param" in report.ptx
    assert ".local" not in report.ptx


@cuda.jit
def takes_tuples(arrays, options):
    g_in, g_out = arrays
    scale, (shift, wanted) = options
    if wanted:
        g_out[0] = g_in[1] * scale + shift


def launch_with_tuples():
    arrays = np.arange(2, dtype=np.float32), np.zeros(1, np.int32)
    return mb.Launch(takes_tuples, 1, 1, (arrays, (2.0, (np.int16(5), True))))


def test_tuples_are_spread_over_the_parameters_that_the_ptx_declares():
    from matmul_book.gpu.launch import launch_facts

    launch = launch_with_tuples()
    declared = re.findall(r"\.param \.[a-z](\d+) takes_tuples", mb.compile_report(launch).ptx)
    given = launch_facts(launch, HOPPER)["parameters"]
    assert len(declared) == len(given) == 7 + 7 + 3
    for bits, digits in zip(declared, given, strict=True):
        assert int(bits) in (4 * len(digits), 4 * len(digits) - 8)  # a number has a closing zero


@on_both
def test_a_kernel_takes_tuples(backend):
    mb.run(launch := launch_with_tuples(), backend=backend)
    assert launch.args[0][1][0] == 7


def test_a_profiler_sees_a_name_and_on_request_the_lines(monkeypatch):
    plain = mb.compile_report("v0")
    monkeypatch.setenv("MATMUL_BOOK_LINEINFO", "1")
    with_lines = mb.compile_report("v0")
    assert ".entry v0_plain_entry(" in plain.ptx
    assert b"v0_plain.py" in with_lines.cubin
    assert b"v0_plain.py" not in plain.cubin

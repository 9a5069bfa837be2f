"""The book's own code is no answer, however it is handed back. The reader's copy of it is."""

import functools
import inspect

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import exercises, parts
from matmul_book.exercises.borrowing import do_without, require_own_kernel
from matmul_book.exercises.judging import Wrong
from matmul_book.ladder import v4_tma_epilogue
from matmul_book.ladder.versions import ATTENTION_VERSIONS, VERSIONS
from matmul_book.layouts.descriptors import Descriptor
from matmul_book.layouts.dtypes import E4M3
from matmul_book.layouts.tiles import TileLayout
from matmul_book.layouts.warp_fragments import APPLE_8X8
from matmul_book.parts import epilogues
from matmul_book.parts import tma_load as fetch

V4 = mb.configure("v4")
kernel = V4.kernel


def test_no_exercise_takes_a_kernel_of_the_books():
    for name in exercises._EXERCISES.keys() - exercises._CHANGES:
        assert "the book's own kernel" in exercises.check(name, VERSIONS["v0"].kernel).reason
    for version in (VERSIONS | ATTENTION_VERSIONS).values():
        assert not (found := exercises.check("consumer", version.kernel))
        assert f"the book's own kernel, from {version.name[:2]}_" in found.reason


def by_global(*args):
    kernel(*args)


def by_module(g_a, g_b, g_c, raster, cfg):
    v4_tma_epilogue.kernel(g_a, g_b, g_c, raster, cfg)


def by_helper(g_a, g_b, g_c, raster, cfg):
    by_global(g_a, g_b, g_c, raster, cfg)


def by_closure(ours):
    return lambda g_a, g_b, g_c, raster, cfg: ours[0](g_a, g_b, g_c, raster, cfg)


@pytest.mark.parametrize(
    "answer",
    [
        V4,
        mb.configure("v4", stages=2).kernel,
        mb.edit("v4", "steps = cfg", "steps =  cfg").kernel,
        cuda.jit(kernel.py_func),
        *map(cuda.jit, (by_module, by_helper, by_closure((kernel.py_func,)))),
    ],
)
def test_nor_one_that_is_configured_edited_or_wrapped(answer):
    assert "own kernel, from v4_tma_epilogue.py" in exercises.check("consumer", answer).reason


@pytest.mark.not_quick
@pytest.mark.parametrize("name", ["faster-v1", "faster-ring", "faster-order", "faster-epilogue"])
def test_nor_a_function_that_launches_one(name):
    found = exercises.check(name, lambda a, b, c: mb.configure("v4", tile_n=64).launch(a, b, c))
    assert "own kernel, from v4_tma_epilogue.py" in found.reason


def test_a_kernel_that_was_typed_is_the_readers_however_alike():
    scope = {"__name__": "__main__"}
    exec(inspect.getsource(v4_tma_epilogue), scope)
    require_own_kernel(scope["kernel"])
    require_own_kernel(lambda launch: (launch.kernel, V4.cfg))  # an attribute is not the global
    with pytest.raises(Wrong):
        require_own_kernel(lambda: kernel)


def test_an_exercise_that_asks_for_a_change_runs_the_books_kernel():
    assert "was given 6 arguments" in exercises.check("fused-bias", kernel).reason


class Ring(parts.Pipeline):
    pass


class RingWithin(parts.Part):
    def __init__(self, stages, consumers):
        self.pipe = parts.Pipeline(stages, consumers)


def by_import(address, rows, swizzle, k):
    from matmul_book.layouts.descriptors import Descriptor as Fields

    return Fields(address, rows * swizzle, 8 * swizzle, swizzle).encode()


@pytest.mark.parametrize(
    ("name", "answer", "used"),
    [
        ("own-load", parts.tma_load, "tma_load"),
        ("own-load", parts.part(lambda *args: fetch(*args)), "tma_load"),
        (
            "staged-store",
            parts.part(lambda c, r, s: parts.store_staged(c, 0, 0, r, s)),
            "store_staged",
        ),
        ("own-pipeline", Ring, "Pipeline"),
        ("own-pipeline", RingWithin, "Pipeline"),
        ("grouped-order", lambda block, *sizes: parts.Raster(*sizes).tile(block), "Raster"),
        (
            "element-offset",
            lambda r, c, n: TileLayout.of((n, 256), np.float16).offset(r, c),
            "offset",
        ),
        (
            "apple-owner",
            lambda row, col: APPLE_8X8.gather(np.indices((32, 2))[0])[row, col],
            "gather",
        ),
        ("derive-descriptor", by_import, "Descriptor"),
        ("derive-descriptor", functools.partial(lambda f, *x: f(*x), Descriptor), "Descriptor"),
        ("round-to-e4m3", mb.float8_e4m3fn, "float8_e4m3fn"),
        ("round-to-e4m3", lambda x: np.clip(x, -448, 448).astype(E4M3), "float8_e4m3fn"),
        ("copy-by-chunks", cuda.jit(lambda g_x, g_out: parts.start_copy()), "start_copy"),
        (
            "release-to-peers",
            cuda.jit(lambda g_x, g_out: parts.ClusterPipeline()),
            "ClusterPipeline",
        ),
        ("row-sums", cuda.jit(lambda g_a, g_b, t_acc: t_acc.read()), "read"),
        ("tmem-slices", cuda.jit(lambda g_a, g_b, g_c: epilogues.send_slice()), "send_slice"),
        ("two-accumulators", cuda.jit(lambda g_a: parts.TmemPipeline()), "TmemPipeline"),
    ],
)
def test_what_an_exercise_is_to_do_without_is_named(name, answer, used):
    assert exercises.check(name, answer).reason.startswith(f"It uses `{used}`, ")


def test_a_helper_of_the_readers_may_have_the_name_of_ours():
    def tma_load():
        return parts.tma_store

    do_without(lambda: tma_load(), parts.tma_load, "tma_load")
    with pytest.raises(Wrong, match="tma_store"):
        do_without(lambda: tma_load(), parts.tma_store)

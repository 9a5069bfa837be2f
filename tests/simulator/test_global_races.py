"""Accesses to global memory with no order between them are diagnosed on every seed."""

import re

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.ptx.threads import named_barrier
from support import small

SEEDS = range(4)


@cuda.jit
def all_add(g_out, g_x):
    g_out[0] += g_x[cuda.grid(1)]


@cuda.jit
def one_in_each_block_adds(g_out, g_x):
    if cuda.threadIdx.x == 0:
        g_out[3] += g_x[cuda.blockIdx.x]


@cuda.jit
def forgets_its_block(g_out, g_x):
    g_out[cuda.threadIdx.x] = g_x[cuda.grid(1)]


@cuda.jit
def shifts_in_place(g_out, g_x):
    i = cuda.grid(1)
    if i < 63:
        g_x[i] = g_x[i + 1]


@cuda.jit
def shifts_with_a_barrier(g_out, g_x):
    i = cuda.grid(1)
    value = g_x[(i + 1) % 64]
    cuda.syncthreads()
    g_x[i] = value


@cuda.jit
def reads_through_an_alias(g_out, g_x):
    g_out[cuda.grid(1)] = 2 * g_x[cuda.grid(1)]


@cuda.jit
def raises_a_flag(g_out, g_x):
    if g_x[cuda.grid(1)] > 10:
        g_out[0] = 1


def run(kernel, blocks, seed, args=None):
    args = args or (np.zeros(64), np.arange(64.0) + 1)
    mb.simulate(mb.Launch(kernel, blocks, 64 // blocks, args), seed=seed)
    return args


@pytest.mark.parametrize(
    ("kernel", "blocks", "words"),
    [
        (all_add, 1, r"g_out\[0\] is~by thread~g_out\[0\] \+=~by thread~cuda.atomic.add"),
        (one_in_each_block_adds, 2, r"g_out\[3\] is read while block 0~of block 1~atomic.add"),
        (forgets_its_block, 2, r"is overwritten while block 0~of block 0~of block 1~own elements"),
        (shifts_in_place, 1, r"g_x\[\d+\] is~split the line"),
        (shifts_with_a_barrier, 2, r"g_x\[\d+\] is~no barrier joins them"),
    ],
)
def test_a_race_names_both_accesses_and_the_cure(kernel, blocks, words):
    for seed in SEEDS:
        with pytest.raises(mb.Race, match="(?s)" + words.replace("~", ".*").replace(" ", r"\s+")):
            run(kernel, blocks, seed)


def test_a_barrier_orders_global_accesses_within_a_block():
    for seed in SEEDS:
        _, x = run(shifts_with_a_barrier, 1, seed)
        assert x.tolist() == [*range(2, 65), 1]


def test_writes_of_one_value_need_no_order():
    out, _ = run(raises_a_flag, 2, 0)
    assert out[0] == 1


def test_arguments_that_overlap_are_one_memory():
    x = np.arange(64.0)
    run(reads_through_an_alias, 2, 0, (x, x))
    assert x[63] == 126
    with pytest.raises(mb.Race):
        run(reads_through_an_alias, 2, 0, (x, x[::-1]))


def test_neighbouring_bytes_and_interleaved_views_do_not_race():
    both = np.ones(128, np.int8)
    run(reads_through_an_alias, 2, 0, (both[::2], both[1::2]))
    assert both.tolist() == [2, 1] * 64


@pytest.mark.not_quick
@pytest.mark.parametrize("name", ["v1", "v4"])
def test_two_blocks_that_store_one_tile(name):
    version = small(name)
    store = {"v1": "store_direct(g_c, row + ", "v4": "store_staged(g_c, row + "}[name]
    broken = mb.edit(version, store, store.replace("row + ", ""))
    a, b = np.random.default_rng(0).normal(size=(2, 256, 16)).astype(np.float16)
    for seed in SEEDS:
        with pytest.raises(mb.Race, match=r"(?s)g_c\[.*overwritten while block.*of block"):
            mb.simulate(broken.launch(a, b[:16], np.zeros_like(a)), seed=seed)


@cuda.jit
def writes_what_tma_loads(g_map, g_x, waits):
    s_x, full = parts.shared_tile(g_map), parts.shared_barrier(arrivals=1)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        full.arrive_and_expect(8 * 64 * 2)
        parts.tma_load(s_x, g_map, 0, 0, full)
        if waits:
            full.wait(0)
        g_x[2, 5] = 1
    full.wait(0)


@cuda.jit
def loads_what_it_wrote(g_map, g_x, outside):
    s_x, full = parts.shared_tile(g_map), parts.shared_barrier(arrivals=1)
    if cuda.threadIdx.x == 40:
        g_x[2 + 8 * outside, 5] = 1
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        full.arrive_and_expect(8 * 64 * 2)
        parts.tma_load(s_x, g_map, 0, 0, full)
    full.wait(0)


@pytest.mark.parametrize("kernel", [writes_what_tma_loads, loads_what_it_wrote])
def test_a_tma_load_races_with_an_ordinary_write(kernel):
    x = np.zeros((16, 64), np.float16)
    g_map = parts.TensorMap(x, (8, 64))
    for seed in SEEDS:
        mb.simulate(mb.Launch(kernel, 1, 64, (g_map, x, 1)), seed=seed)
        with pytest.raises(mb.Race, match=re.escape("[2, 5]")) as caught:
            mb.simulate(mb.Launch(kernel, 1, 64, (g_map, x, 0)), seed=seed)
        assert "tma_load(s_x" in str(caught.value)
        assert ", 5] = 1" in str(caught.value)


@cuda.jit
def meets(threads, in_each_warp):
    if cuda.laneid < in_each_warp:
        named_barrier(1, threads)


@pytest.mark.parametrize(("threads", "in_each_warp"), [(48, 24), (32, 16)])
def test_a_named_barrier_takes_whole_warps(threads, in_each_warp):
    mb.simulate(mb.Launch(meets, 1, 64, (64, 32)))
    with pytest.raises(mb.KernelError, match="warp"):
        mb.simulate(mb.Launch(meets, 1, 64, (threads, in_each_warp)))

"""Parts mean the same in a device function as in a kernel, to both back ends."""

import math

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.ptx.memory import allocate_shared
from support import assert_same, exact, operands

pytestmark = pytest.mark.compiler


@cuda.jit(device=True)
def new_barrier():
    return parts.shared_barrier(1).address


@cuda.jit(device=True)
def new_bytes():
    return allocate_shared(8, 1, 8, np.uint8)


def test_each_call_gets_its_own_memory_and_each_turn_of_a_loop_the_same():
    @cuda.jit
    def kernel(g_out):
        g_out[0], g_out[1] = new_barrier(), new_barrier()
        for i in range(2, 4):
            g_out[i] = new_bytes()
        g_out[4] = new_bytes()

    out = np.zeros(5, np.int32)
    mb.simulate(launch := mb.Launch(kernel, 1, 1, (out,)))
    assert (out - out[0]).tolist() == [0, 8, 16, 16, 24]
    assert mb.compile_report(launch).shared_bytes == 32


@cuda.jit(device=True)
def exchange(value):
    s_x = cuda.shared.array(2 * 16, np.int32)
    s_x[cuda.threadIdx.x] = value
    cuda.syncthreads()
    return s_x[31 - cuda.threadIdx.x]


@cuda.jit(device=True)
def factorial(n):
    if n < 2:
        return 1
    return n * factorial(n - 1)


def test_all_calls_share_one_shared_array_and_recursion_stays_a_call():
    @cuda.jit
    def kernel(g_x):
        g_x[0] = exchange(exchange(g_x[1])) + factorial(g_x[2])

    report = mb.compile_report(mb.Launch(kernel, 1, 32, (np.zeros(3, np.int32),)))
    assert report.shared_bytes == 32 * 4


def test_a_device_function_is_compiled_for_each_gpu():
    @cuda.jit(device=True)
    def accumulate():
        parts.warpgroup_wait(parts.zero_accumulator(64, 8))

    launch = mb.Launch(cuda.jit(lambda: accumulate()), 1, 128, ())
    assert "wgmma" in mb.compile_report(launch, "sm_90a").ptx
    with pytest.raises(mb.UnsupportedInstruction, match="sm_80 has no"):
        mb.compile_report(launch, "sm_80")


TILE, STAGES, CONSUMERS = (128, 64, 16), 2, 2


def ceil_div(x, y):
    return (x + y - 1) // y


@cuda.jit(device=True)
def make_ring(g_a, g_b, stages=STAGES):
    s_a, s_b = parts.shared_tiles(g_a, stages), parts.shared_tiles(g_b, stages)
    return s_a, s_b, parts.Pipeline(stages, consumers=CONSUMERS)


@cuda.jit(device=True)
def produce(ring, g_a, g_b, row, col):
    s_a, s_b, pipe = ring
    parts.shrink_registers(5 * 8)
    if not parts.leads_warpgroup():
        return
    for step in range(ceil_div(g_a.shape[1], TILE[2])):
        stage, full = pipe.acquire(step, s_a[0].nbytes + s_b[0].nbytes)
        parts.tma_load(s_a[stage], g_a, row, step * TILE[2], full)
        parts.tma_load(s_b[stage], g_b, step * TILE[2], col, full)


@cuda.jit(device=True)
def consume(ring, steps, warpgroup, rows, cols):
    s_a, s_b, pipe = ring
    r_acc, previous = parts.zero_accumulator(rows, cols), -1
    for step in range(steps):
        stage = pipe.wait(step)
        r_acc = parts.warpgroup_mma(r_acc, s_a[stage].strip(warpgroup, rows), s_b[stage])
        r_acc = parts.warpgroup_wait(r_acc, pending=min(1, STAGES - 1))
        if previous >= 0:
            pipe.release(previous)
        previous = step
    return parts.warpgroup_wait(r_acc)


@cuda.jit
def v4_in_pieces(g_a, g_b, g_c):
    tile_m, tile_n, tile_k = TILE
    ring = make_ring(g_a, g_b)
    s_c = parts.shared_tiles(g_c, 2 * CONSUMERS)
    cuda.syncthreads()
    row, col, warpgroup = (
        cuda.blockIdx.x * tile_m,
        cuda.blockIdx.y * tile_n,
        parts.warpgroup_index(),
    )
    if warpgroup == CONSUMERS:
        produce(ring, g_a, g_b, row, col)
        return
    parts.grow_registers((504 - 40) // CONSUMERS // 8 * 8)
    rows = tile_m // CONSUMERS
    r_acc = consume(ring, ceil_div(g_a.shape[1], tile_k), warpgroup, rows, tile_n)
    parts.store_staged(g_c, row + warpgroup * rows, col, r_acc, s_c, warpgroup)


@pytest.mark.parametrize("backend", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_v4_made_of_device_functions(backend):
    a, b = operands(100, 72, 48)
    c = np.zeros((100, 72), np.float16)
    maps = parts.TensorMap(a, (128, 16)), parts.TensorMap(b, (16, 64)), parts.TensorMap(c, (64, 64))
    mb.run(launch := mb.Launch(v4_in_pieces, (1, 2), 384, maps), backend=backend)
    assert_same(c, exact(a, b))
    report = mb.compile_report(launch)
    assert (report.spill_bytes, report.stack_bytes, report.warnings) == (0, 0, ())


@pytest.mark.compiler
@pytest.mark.parametrize("fast", [False, True])
def test_a_device_function_keeps_its_own_fastmath(fast):
    sine = cuda.jit(device=True, fastmath=fast)(lambda x: math.sin(x))

    @cuda.jit(fastmath=not fast)
    def kernel(g_x):
        g_x[0] = sine(g_x[0])

    ptx = mb.compile_report(mb.Launch(kernel, 1, 1, (np.zeros(1, np.float32),))).ptx
    assert ("sin.approx" in ptx) == fast

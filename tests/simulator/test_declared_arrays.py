"""Dynamic shared memory, constant memory, and the limits of declared arrays."""

import numpy as np
import pytest
from numba import cuda, float32, int32, uint32

import matmul_book as mb
from matmul_book import parts
from matmul_book.layouts.hardware import HOPPER
from simulator.small_kernels import raises, simulated


def reverses(out):
    s_words, s_bytes = cuda.shared.array(0, uint32), cuda.shared.array(0, np.uint8)
    t = cuda.threadIdx.x
    s_bytes[len(s_bytes) - 1 - t] = t
    cuda.syncthreads()
    out[t] = s_words[-1 - t % 2] + s_words.size


REVERSED = [0x00010203, 0x04050607] * 4


def test_dynamic_arrays_share_the_launchs_bytes():
    out = simulated(reverses, 8, np.zeros(8), shared_bytes=100_000)
    assert out == [x + 25_000 for x in REVERSED]


def test_dynamic_arrays_race_with_one_another():
    def kernel(out):
        s_a, s_b = cuda.shared.array(0, np.float64), cuda.shared.array(0, int32)
        if cuda.threadIdx.x:
            s_b[1] = 1
        else:
            s_a[0] = 1

    with raises(mb.Race, r"s_a\[0\]"):
        simulated(kernel, 2, np.zeros(1), shared_bytes=8)


def parts_first(out):
    parts.shared_barrier(1)
    out[0] = cuda.shared.array(0, float32).size


def parts_last(out):
    out[0] = cuda.shared.array(0, float32).size
    parts.shared_barrier(1)


@pytest.mark.parametrize(
    "use", [mb.simulate, pytest.param(mb.compile_report, marks=pytest.mark.compiler)]
)
@pytest.mark.parametrize(
    ("kernel", "nbytes", "words"),
    [
        (parts_first, 64, "used twice"),
        (parts_last, 64, "used twice"),
        (reverses, 0, r"dynamic shared memory.*shared_bytes=n"),
        (reverses, 300_000, "needs 300,000 bytes of shared memory"),
    ],
)
def test_both_back_ends_refuse_the_same_dynamic_memory(use, kernel, nbytes, words):
    with raises(ValueError, words):
        use(mb.Launch(cuda.jit(kernel), 1, 8, (np.zeros(8),), shared_bytes=nbytes))


def test_the_cards_limit_counts_static_and_dynamic_bytes_together():
    def kernel(out):
        out[0] = cuda.shared.array(256, float32).size

    mb.simulate(
        mb.Launch(cuda.jit(kernel), 1, 1, (np.zeros(1),), shared_bytes=64_512), arch="sm_75"
    )
    launch = mb.Launch(cuda.jit(kernel), 1, 1, (np.zeros(1),), shared_bytes=64_516)
    with raises(ValueError, "needs 65,540 bytes of shared memory, and a block on sm_75 has 65,536"):
        mb.simulate(launch, arch="sm_75")


@pytest.mark.compiler
def test_the_driver_is_given_the_launchs_bytes():
    from matmul_book.gpu.launch import launch_facts

    launch = mb.Launch(cuda.jit(reverses), 1, 8, (np.zeros(8),), shared_bytes=96)
    assert launch_facts(launch, HOPPER)["launch"] == [1, 1, 1, 8, 1, 1, 96, []]
    assert mb.compile_report(launch).shared_bytes == 96


@pytest.mark.gpu
@pytest.mark.parametrize("debug", [False, True])
def test_a_gpu_gives_each_launch_its_own_bytes(debug):
    kernel = cuda.jit(reverses)
    for nbytes in 8, 100_000, 64:
        out = np.zeros(8)
        mb.run(mb.Launch(kernel, 1, 8, (out,), shared_bytes=nbytes), backend="gpu", debug=debug)
        assert out.tolist() == [x + nbytes // 4 for x in REVERSED]


LARGE = np.zeros(8193)


def two_static_arrays(out):
    out[0] = cuda.shared.array(8192, float32).size + cuda.shared.array(4097, float32).size


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (two_static_arrays, "at most 49,152 bytes in all, not 49,156"),
        (lambda out: cuda.const.array_like(LARGE), "at most 65,536 bytes in all, not 65,544"),
        (lambda out: cuda.local.array((1024, 129), float32), "at most 524,288 bytes"),
        (lambda out: cuda.local.array(0, float32), r"cannot have the shape \(0,\)"),
        (lambda out: cuda.shared.array(4, float32, 12), "cannot have the alignment 12"),
    ],
)
def test_arrays_that_no_card_has_are_refused(kernel, words):
    with raises(ValueError, words):
        simulated(kernel, 1, np.zeros(1))


TABLE = np.array([[3, 1], [4, 1]], np.int16)


def test_constant_memory_is_read_and_never_written():
    def kernel(out, write):
        table = cuda.const.array_like(TABLE)
        out[0] = table[1, 0] * 10_000
        if write:
            table[1][0] = 0

    assert simulated(kernel, 1, np.zeros(1), False) == [40_000]
    with raises(mb.BadAccess, "constant memory"):
        simulated(kernel, 1, np.zeros(1), True)
    assert TABLE[1, 0] == 4


@cuda.jit
def smooths_into_a_new_array(out):
    old = cuda.local.array(1, np.int64)
    old[0] = 1
    for _ in range(3):
        new = cuda.local.array(1, np.int64)
        new[0] = 0
        new[0] += 2 * old[0]
        old = new
    out[0] = old[0]


@cuda.jit
def swaps_two_arrays(out):
    old, new = cuda.local.array(1, np.int64), cuda.local.array(1, np.int64)
    old[0] = 1
    for _ in range(3):
        new[0] = 0
        new[0] += 2 * old[0]
        old, new = new, old
    out[0] = old[0]


def test_a_local_array_in_a_loop_is_one_piece_of_memory():
    out = np.ones(1)
    with pytest.raises(mb.BadAccess, match=r"(?s)earlier iteration.*two arrays"):
        mb.simulate(mb.Launch(smooths_into_a_new_array, 1, 1, (out,)))
    mb.simulate(mb.Launch(smooths_into_a_new_array, 1, 1, (out,)), checks=False)
    assert out[0] == 0
    mb.simulate(mb.Launch(swaps_two_arrays, 1, 1, (out,)))
    assert out[0] == 8


@cuda.jit(device=True)
def remembered(x, store, size):
    s_kept = cuda.shared.array(size, np.int64)
    if store:
        s_kept[0] = x
    return s_kept[0]


def test_one_call_may_not_read_what_another_left_in_a_shared_array():
    def kernel(out):
        out[0] = remembered(5, True, 1) + remembered(6, False, 1)

    with pytest.raises(mb.BadAccess, match=r"(?s)one call.*pass it"):
        mb.simulate(mb.Launch(cuda.jit(kernel), 1, 1, (np.zeros(1),)))

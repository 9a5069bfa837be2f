"""The classic mistakes, each as a small edit to a real kernel."""

import re

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.ptx import threads
from matmul_book.ptx.mma import ldmatrix
from matmul_book.ptx.threads import broadcast
from support import assert_same, exact, operands, small

RELEASE = "if step >= cfg.lag:\n                pipe.release(step - cfg.lag)"
S_A = "    s_a = shared_tile(g_a)\n"
WITH_TILE = "from matmul_book.parts import (", "from matmul_book.parts import (Tile,"

# name: (version, edits, what the error must say). `~` stands for anything.
MISTAKES = {
    "wrong first parity": (
        "v2",
        [("(lap + 1) % 2", "lap % 2")],
        "Deadlock~threads 0-255 wait for pipe.full[0]~0 of 1 arrival~pipe.wait(step)~"
        "thread 256 waits for pipe.empty[0]~0 of 2 arrivals~pipe.acquire~parity",
    ),
    "consumer's phase not flipped": ("v2", [("wait(lap % 2)", "wait(0)")], "pipe.wait(step)|wgmma"),
    "producer's phase not flipped": ("v2", [("(lap + 1) % 2", "1")], "pipe.acquire|tma_load"),
    "too many arrivals": (
        "v2",
        [("arrivals=consumers", "arrivals=3")],
        "Deadlock~pipe.empty[0]~2 of 3 arrivals (threads 0, 128 came)",
    ),
    "too few arrivals": (
        "v2",
        [("arrivals=consumers", "arrivals=1")],
        "Race~pipe.empty[|Race~tma_load",
    ),
    "too many bytes": (
        "v2",
        [("(step, cfg.step_bytes)", "(step, cfg.step_bytes + 16)")],
        "Deadlock~pipe.full[0]~expects 5,648 bytes and has had 5,632",
    ),
    "too few bytes": (
        "v2",
        [("(step, cfg.step_bytes)", "(step, s_a[0].nbytes)")],
        "pipe.full[~expects 4,096 bytes~5,632",
    ),
    "syncthreads in one role": (
        "v2",
        [("        r_acc = zero_acc", "        cuda.syncthreads()\n        r_acc = zero_acc")],
        "Deadlock~threads 0-255 wait at syncthreads, which has 256 of its 384",
    ),
    "register budget": (
        "v2",
        [("(cfg.consumer_registers)", "(240)")],
        "Deadlock~72 more registers~pool has 56~grow_registers(240)~at most 504",
    ),
    "stage read before it is full": (
        "v2",
        [("stage = pipe.wait(step)", "stage = step % cfg.stages")],
        "s_a[0] is read~wgmma by threads~warpgroup_mma",
    ),
    "stage released early": (
        "v2",
        [(RELEASE, "pipe.release(step)")],
        "Race~s_b[0] is overwritten while a wgmma~warpgroup_mma~load by thread 256~tma_load(s_b",
    ),
    "accumulator touched early": (
        "v4",
        [("        r_acc = warpgroup_wait(r_acc)\n", "")],
        "Race~accumulator is read~warpgroup_mma~store_staged",
    ),
    "no wgmma fence": (
        "v1",
        [("wgmma_fence()  # the", "pass  # the")],
        "Race~no fence~warpgroup_mma",
    ),
    "no proxy fence": (
        "v4",
        [("fence_proxy_async()", "pass")],
        "Race~TMA store reads s_c[~stmatrix(~tma_store(~fence_proxy_async()",
    ),
    "proxy fence in the leader alone": (
        "v4",
        [("fence_proxy_async()", "leader and fence_proxy_async()")],
        "Race~TMA store reads s_c[",
    ),
    "staging buffer rewritten": (
        "v4",
        [("leader, STAGING_BUFFERS - 1)", "leader, STAGING_BUFFERS)")],
        "Race~is overwritten while a TMA store~tma_store(~stmatrix(",
    ),
    "block ends early": (
        "v4",
        [("wait_for_stores(0)", "pass")],
        "Race~the block ends~s_c[~tma_store(",
    ),
    "barrier used early": (
        "v2",
        [("cuda.syncthreads()", "pass")],
        "Race~pipe.~is used before its initialisation is visible~use by thread",
    ),
    "V0's first syncthreads": (
        "v0_tiled",
        [("cuda.syncthreads()  # both", "#")],
        "is read~r_acc +=",
    ),
    "V0's second syncthreads": (
        "v0_tiled",
        [("cuda.syncthreads()  # every", "#")],
        "Race~s_a[~] is overwritten~r_acc +=~s_a[y, x] =|Race~s_a[~] is read~s_a[y, x] =~r_acc +=",
    ),
    "swizzles disagree": (
        "v1",
        [
            ("tile=(cfg.tile_m, cfg.tile_k))", "tile=(cfg.tile_m, cfg.tile_k), swizzle=0)"),
            (S_A, "    s_a = shared_tile(g_a)\n    s_a = Tile(s_a.address, SWIZZLED)\n"),
            ("from numba", "from matmul_book.layouts.tiles import TileLayout\nfrom numba"),
            ("@cuda.jit", "SWIZZLED = TileLayout.of((128, 16), 'float16')\n@cuda.jit"),
            WITH_TILE,
        ],
        "BadAccess~s_a was written with no swizzle but is read with the 32-~tma_load~warpgroup",
    ),
    "misaligned tile": (
        "v1",
        [(S_A, S_A + "    s_a = Tile(s_a.address + 128, s_a.layout)\n"), WITH_TILE],
        "BadAccess~s_a starts 128 bytes past a multiple of 256~tma_load(s_a",
    ),
    "stage out of bounds": (
        "v2",
        [("tma_load(s_b[stage]", "tma_load(Tile(s_b[3].address + 256, s_b.layout)"), WITH_TILE],
        "BadAccess~256 bytes past the end of s_b",
    ),
    "unaligned corner": (
        "v1",
        [("cfg.tile_k, col, full)", "cfg.tile_k, col + 1, full)")],
        "BadAccess~load starts at element 1 of line 0~multiple of 16 bytes",
    ),
    "store before the matrix": (
        "v4",
        [("row + down, col", "row + down - 72, col")],
        "BadAccess~store starts at element 0 of line -~before the matrix",
    ),
    "too few tiles": (
        "v2",
        [("(g_a, cfg.stages)", "(g_a, 3)")],
        "BadAccess~s_a has 3 tiles, and so no number 3~s_a[stage]",
    ),
    "global out of bounds": (
        "v0_tiled",
        [("row < m and start + x < k", "row < m")],
        "BadAccess~g_a[~is outside its shape (4, 7)~s_a[y, x] =",
    ),
    "store out of bounds": (
        "v1",
        [("(r < g_c.shape[0]) & ", "")],
        "BadAccess~g_c[12~is outside its shape (120, 48)~store_direct",
    ),
    "unwritten shared memory": (
        "v1",
        [
            ("(cfg.step_bytes)", "(s_b.nbytes)"),
            ("tma_load(s_a, g_a, row, step * cfg.tile_k, full)", "pass"),
        ],
        "BadAccess~s_a is read, but nothing has written it",
    ),
}


def broken(name):
    version, edits, _ = MISTAKES[name]
    version = small(version)
    for old, new in edits:
        version = mb.edit(version, old, new)
    a, b = operands(4, 4, 7) if version.name == "v0_tiled" else operands(120, 48, 16 * 10)
    c = np.zeros((len(a), b.shape[1]), np.float16)
    return version.launch(a, b, c), c, exact(a, b)


@pytest.mark.parametrize("name", MISTAKES)
def test_caught_on_every_seed(name):
    version, _, words = MISTAKES[name]
    pattern = re.escape(words).replace(r"\~", ".*").replace(r"\|", "|")
    launch, c, _ = broken(name)
    for seed in range(8):
        c[:] = 0
        with pytest.raises(mb.KernelError) as caught:
            mb.simulate(launch, seed=seed)
        message = str(caught.value)
        assert re.search(pattern, " ".join(f"{caught.typename}: {message}".split())), message
        assert re.match(rf"(?s)in block .*threads? \d+.*{version}\w*\.py:\d+ .*\nFix: ", message)
        assert len(message.splitlines()) <= 20


@pytest.mark.parametrize("name", ["no proxy fence", "no wgmma fence", "block ends early"])
def test_these_are_caught_although_the_numbers_come_out_right(name):
    launch, c, want = broken(name)
    mb.simulate(launch, checks=False)
    assert_same(c, want)


@pytest.mark.not_quick
@pytest.mark.parametrize(
    "name", ["stage read before it is full", "stage released early", "staging buffer rewritten"]
)
def test_copies_and_wgmmas_really_are_late(name):
    """With no checks, a missing wait gives wrong numbers under some schedule."""

    def is_wrong(seed):
        launch, c, want = broken(name)
        try:
            mb.simulate(launch, seed=seed, checks=False)
        except mb.Deadlock:
            return False
        return not (c == want).all()

    assert any(map(is_wrong, range(12)))


def test_a_deadlock_is_an_error_with_no_checks_too():
    with pytest.raises(mb.Deadlock):
        mb.simulate(broken("wrong first parity")[0], checks=False)


def test_a_store_that_spills_past_a_view():
    a, b = operands(8, 48, 16)
    whole = np.zeros((8, 48), np.float16)
    with pytest.raises(mb.BadAccess, match=r"(?s)s_c\[0\] writes 2 elements past.*38.*tma_store"):
        mb.simulate(small("v4").launch(a, b, whole[:, :38]))


@pytest.mark.parametrize(
    ("arch", "words"),
    [("sm_80", "sm_80 has no fence_mbarrier_init"), ("sm_100a", "no wgmma_fence")],
)
def test_an_instruction_that_the_gpu_lacks(arch, words):
    with pytest.raises(mb.UnsupportedInstruction, match=rf"(?s){words}.*v1_tensor_cores\.py"):
        mb.simulate(small("v1").launch(*np.zeros((3, 8, 8), np.float16)), arch=arch)


@cuda.jit
def half_a_warp(g_flag):
    if cuda.threadIdx.x < 16:
        broadcast(1)


@cuda.jit
def skips_a_row(g_flag):
    s_rows = cuda.shared.array((40, 8), np.float16, alignment=16)
    ldmatrix(parts.shared_address(s_rows, cuda.threadIdx.x, 4))


@cuda.jit
def splits_a_warp(g_flag):
    if cuda.threadIdx.x < 16:
        cuda.syncthreads()
    else:
        cuda.syncthreads()


@cuda.jit(device=True)
def swap(x):
    s_cells = cuda.shared.array(64, np.int32)
    s_cells[cuda.threadIdx.x] = x
    cuda.syncthreads()
    return s_cells[63 - cuda.threadIdx.x]


@cuda.jit
def swaps_twice(g_flag):
    swap(swap(1))  # Numba gives both calls the same array


@cuda.jit
def all_write(g_flag):
    value, s_cell = cuda.threadIdx.x, cuda.shared.array(1, np.int32)
    s_cell[0] = value


@pytest.mark.parametrize(
    ("kernel", "error", "words"),
    [
        (half_a_warp, mb.Deadlock, "16 of its warp's 32"),
        (skips_a_row, mb.BadAccess, "s_rows is 8 bytes past a multiple of 16"),
        (splits_a_warp, mb.Deadlock, "from different places"),
        (swaps_twice, mb.Race, r"s_cells\[\d+\] is"),
        (all_write, mb.Race, r"s_cell\[0\] is overwritten while another thread"),
    ],
)
def test_mistakes_in_kernels_of_ones_own(kernel, error, words):
    with pytest.raises(error, match=words):
        mb.simulate(mb.Launch(kernel, 1, 64, (np.zeros(1, np.int32),)))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("tma_load(s_b[stage], g_b", "tma_load(s_b, g_b", r"not Tiles: pick one with \[index\]"),
        (
            "tma_load(s_b[stage], g_b",
            "tma_load(g_b, s_b[stage]",
            "must be of type Tile, not TensorMap",
        ),
        ("zero_accumulator(cfg.strip, cfg.tile_n)", "0.0", "r_acc must be of type Accumulator"),
    ],
)
def test_the_wrong_kind_of_argument(old, new, words):
    with pytest.raises(TypeError, match=words):
        mb.simulate(mb.edit(small("v2"), old, new).launch(*np.zeros((3, 8, 8), np.float16)))


@cuda.jit
def two_phases(g_x, g_out, between):
    s_x, full = parts.shared_tiles(g_x, 2), parts.shared_barrier(arrivals=1)
    cuda.syncthreads()
    for step in range(2):
        if cuda.threadIdx.x == 0:
            full.arrive_and_expect(s_x[step].nbytes)
            parts.tma_load(s_x[step], g_x, 8 * step, 0, full)
        full.wait(step % 2)
        g_out[step, cuda.threadIdx.x] = s_x[step].read(0, cuda.threadIdx.x)
        if between:
            cuda.syncthreads()


@pytest.mark.parametrize("seed", range(12))
def test_a_warp_that_can_miss_a_phase_is_diagnosed_on_every_seed(seed):
    args = parts.TensorMap(np.ones((16, 64), np.float16), (8, 64)), np.zeros((2, 64))
    mb.simulate(mb.Launch(two_phases, 1, 64, (*args, True)), seed=seed)
    with pytest.raises(mb.Race, match=r"full can end phase 1 before every thread has got past"):
        mb.simulate(mb.Launch(two_phases, 1, 64, (*args, False)), seed=seed)


@cuda.jit
def overlapping(g_x, waiter):
    if cuda.threadIdx.x == waiter:
        threads.wait_for_previous_kernel()
    cuda.syncthreads()
    g_x[cuda.threadIdx.x] = 1


def test_an_overlapping_launch_must_wait_for_the_kernel_before():
    x = np.zeros(4)
    mb.simulate(mb.Launch(overlapping, 1, 4, (x, 0), overlap=True))
    mb.simulate(mb.Launch(overlapping, 1, 4, (x, -1)))
    with pytest.raises(mb.Race, match=r"(?s)the kernel before.*wait_for_previous_kernel"):
        mb.simulate(mb.Launch(overlapping, 1, 4, (x, -1), overlap=True))

"""Order through atomics takes a fence on each side, with the other thread in its scope."""

from itertools import product

import numpy as np
import pytest
from numba import cuda, int32

import matmul_book as mb
from matmul_book import parts
from simulator.small_kernels import raises

NONE, BLOCK, DEVICE = range(3)
FENCES = pytest.mark.parametrize(("release", "acquire"), list(product(range(3), repeat=2)))


@cuda.jit(device=True)
def fence(scope):
    if scope == BLOCK:
        cuda.threadfence_block()
    elif scope == DEVICE:
        cuda.threadfence()


def judge(kernel, grid, block, right, want, *args, **options):
    """On each seed it is a race, or else `right` and its data begins as wanted."""
    for seed in range(2):
        data, flags = np.zeros(64, np.int32), np.zeros(8, np.int32)
        launch = mb.Launch(kernel, grid, block, (data, flags, *args), **options)
        if right:
            mb.simulate(launch, seed=seed)
            assert data[: len(want)].tolist() == want
        else:
            with raises(mb.Race, ""):
                mb.simulate(launch, seed=seed)


@cuda.jit
def chain(data, flags, release, acquire):
    """Against the order in which threads and blocks are started, so that each has to poll."""
    me = cuda.grid(1)
    if me < 3:
        while cuda.atomic.max(flags, me + 1, 0) == 0:
            pass
        fence(acquire)
    data[me] = data[me + 1] + 1
    fence(release)
    cuda.atomic.or_(flags, me, 1)


@FENCES
@pytest.mark.parametrize(("grid", "least"), [(1, BLOCK), (2, DEVICE), (4, DEVICE)])
def test_a_flag(grid, least, release, acquire):
    judge(chain, grid, 4 // grid, min(release, acquire) >= least, [4, 3, 2, 1], release, acquire)


@FENCES
def test_a_cluster_is_not_a_block(release, acquire):
    judge(chain, 4, 1, release == acquire == DEVICE, [4, 3, 2, 1], release, acquire, cluster=2)


@cuda.jit
def locked(data, flags, release, acquire):
    while cuda.atomic.cas(flags, 0, 0, 1) != 0:
        pass
    fence(acquire)
    data[0] += 1
    fence(release)
    cuda.atomic.exch(flags, 0, 0)


@FENCES
@pytest.mark.parametrize(("grid", "least"), [(1, BLOCK), (3, DEVICE)])
def test_a_lock(grid, least, release, acquire):
    judge(locked, grid, 33, min(release, acquire) >= least, [33 * grid], release, acquire)


@cuda.jit
def in_shared_memory(data, flags, release, acquire):
    s = cuda.shared.array(2, int32)
    s[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    if cuda.threadIdx.x == 1:
        s[1] = 7
        fence(release)
        cuda.atomic.exch(s, 0, 1)
    else:
        while not cuda.atomic.add(s, 0, 0):
            pass
        fence(acquire)
        data[cuda.blockIdx.x] = s[1]


@FENCES
def test_a_flag_in_shared_memory(release, acquire):
    judge(in_shared_memory, 2, 2, NONE not in (release, acquire), [7, 7], release, acquire)


@cuda.jit
def last_block_sums(data, flags, fences):
    """It needs either of the first two fences, and either of the last two."""
    t, last = cuda.threadIdx.x, False
    cuda.atomic.add(data, 1 + t, 1)
    fence(fences[0])
    cuda.syncthreads()
    if t == 0:
        fence(fences[1])
        last = cuda.atomic.add(flags, 0, 1) == cuda.gridDim.x - 1
        if last:
            flags[0] = 0  # this needs no fence: the atomic has seen all the others
        fence(fences[2])
    if cuda.syncthreads_or(last):
        fence(fences[3])
        cuda.atomic.add(data, 0, data[40 - t])


@pytest.mark.parametrize("fences", list(product((NONE, DEVICE), repeat=4)))
def test_a_barrier_may_lie_between_a_fence_and_its_atomic(fences):
    judge(last_block_sums, 3, 40, any(fences[:2]) and any(fences[2:]), [120], fences)


@cuda.jit
def nearly(data, flags, mistake):
    me = cuda.blockIdx.x
    if me == 0:
        data[0] = 7
        cuda.threadfence()
        if mistake == 1:  # a write after the fence
            data[0] = 8
        cuda.atomic.exch(flags, 0, 1)
    elif me == 1:
        while cuda.atomic.add(flags, 0, 0) == 0:
            pass
        if mistake != 2:  # one that passes the word on needs a fence too
            cuda.threadfence()
        cuda.atomic.exch(flags, 1, 1)
    elif mistake == 3:  # a fence before the atomic that hears
        cuda.threadfence()
        if cuda.atomic.add(flags, 1, 0):
            data[1] = data[0]
    elif mistake == 4:  # nothing waits for the flag, which only this run finds set
        cuda.atomic.add(flags, 1, 0)
        cuda.threadfence()
        data[1] = data[0]
    else:
        while cuda.atomic.add(flags, 2 if mistake == 5 else 1, 0) == 0 and mistake != 5:
            pass
        cuda.threadfence()
        data[1] = data[0]


@pytest.mark.parametrize("mistake", range(6))
def test_fences_in_the_wrong_places(mistake):
    judge(nearly, 3, 1, not mistake, [7, 7], mistake)


@cuda.jit
def reads_the_count(data, flags, acquire):
    if cuda.atomic.add(flags, 0, 1) == cuda.gridDim.x - 1:
        fence(acquire)
        data[0] = flags[0]


@pytest.mark.parametrize("acquire", [NONE, DEVICE])
def test_the_last_to_count_itself_may_read_the_count_after_a_fence(acquire):
    judge(reads_the_count, 3, 1, acquire, [3], acquire)


@cuda.jit
def hands_to_a_peer(data, flags, acquire, meets):
    told = parts.shared_barrier(1)
    parts.sync_cluster()
    if parts.cluster_rank() == 0:
        data[0] = 7
        told.arrive_at(1)
    else:
        told.wait(0)
        fence(acquire)
    if meets:
        parts.sync_cluster()
    if parts.cluster_rank() == 1:
        data[1] = data[0]


@pytest.mark.parametrize(("acquire", "meets"), list(product(range(3), (False, True))))
def test_a_wait_on_an_mbarrier_does_not_show_a_peers_writes(acquire, meets):
    judge(hands_to_a_peer, 2, 1, meets or acquire == DEVICE, [7, 7], acquire, meets, cluster=2)

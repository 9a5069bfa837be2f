"""Loops that poll let others run, endless ones end with an error, and finite ones run out."""

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.simulator import run
from matmul_book.simulator.machine import cluster


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(cluster, "MOST_OPERATIONS", 200_000)


def simulate(function, threads=1, blocks=1):
    x = np.zeros(64, np.int32)
    mb.simulate(mb.Launch(cuda.jit(function), blocks, threads, (x,)))
    return x


def polls(x):
    while cuda.atomic.add(x, 0, 0) == 0:
        pass


def forgets_to_count(x):
    i = 0
    while i < 4:
        if x[i] == 0:
            continue
        i += 1


def goes_round_three_states(x):
    i = 0
    while True:
        i = (i + 1) % 3
        for _ in range(2):
            cuda.syncthreads()


@pytest.mark.parametrize("threads", [1, 33])
@pytest.mark.parametrize("function", [polls, forgets_to_count, goes_round_three_states])
def test_a_loop_whose_state_repeats_is_a_deadlock(function, threads, monkeypatch):
    monkeypatch.setattr(cluster, "MOST_OPERATIONS", 10**7)
    with pytest.raises(mb.Deadlock, match=r"test_loops.py:\d+  while "):
        simulate(function, threads)


def counts_the_wrong_way(x):
    i = 0
    while i < 4:
        i -= 1


def keeps_writing(x):
    while True:
        x[cuda.threadIdx.x] += 1


def has_a_long_body(x):
    total = 0
    while total >= 0:
        for i in range(100):
            total += i


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("function", [counts_the_wrong_way, keeps_writing, has_a_long_body])
def test_any_other_endless_loop_is_stopped_at_its_line(function, threads):
    with pytest.raises(mb.KernelError, match=r"(?s)still going.*test_loops.py:\d+  while ") as seen:
        simulate(function, threads)
    assert type(seen.value) is mb.KernelError


def reads_one_place(x):
    total = 0
    for _ in range(30_000):
        total += x[1] + 1
    x[0] = total


def has_the_same_inner_loop_each_time(x):
    for _ in range(300):
        for _ in range(1):
            i = 0
            while i < 128:
                i += 1
    x[0] = 30_000


def counts_in_a_local_array(x):
    count = cuda.local.array(1, np.int32)
    count[0] = 0
    while count[0] < 300:
        count[0] += 1
    x[0] = 100 * count[0]


def shortens_a_view(x):
    rest = cuda.shared.array(1000, np.int8)
    while len(rest) > 300:
        rest = rest[1:]
    x[0] = 100 * len(rest)


@pytest.mark.parametrize(
    "function",
    [reads_one_place, has_the_same_inner_loop_each_time, counts_in_a_local_array, shortens_a_view],
)
def test_a_finite_loop_runs_to_its_end(function):
    assert simulate(function)[0] == 30_000


def waits_in_a_while(x):
    me = cuda.grid(1)
    while cuda.atomic.add(x, 0, 0) != 2 - me:
        pass
    cuda.atomic.add(x, 0, 1)


def waits_in_a_for(x):
    me = cuda.grid(1)
    for _ in range(10**12):
        if cuda.atomic.add(x, 0, 0) == 2 - me:
            break
    cuda.atomic.add(x, 0, 1)


def counts_its_tries(x):
    me, tries = cuda.grid(1), 0
    while cuda.atomic.add(x, 0, 0) != 2 - me:
        tries += 1
    cuda.atomic.add(x, 0, 1)


@pytest.mark.parametrize(("threads", "blocks"), [(3, 1), (1, 3)])
@pytest.mark.parametrize("function", [waits_in_a_while, waits_in_a_for, counts_its_tries])
def test_polling_lets_the_other_threads_run(function, threads, blocks):
    assert simulate(function, threads, blocks)[0] == 3


def swaps_across_the_grid(fenced):
    def kernel(x):
        me, count = cuda.blockIdx.x, cuda.gridDim.x
        if cuda.threadIdx.x == 0:
            x[1 + me] = 10 + me
            if fenced:
                cuda.threadfence()
            cuda.atomic.add(x, 0, 1)
            while cuda.atomic.add(x, 0, 0) < count:
                pass
            cuda.threadfence()
        cuda.syncthreads()
        if cuda.threadIdx.x == 1:
            x[32 + me] = x[count - me]

    return kernel


def test_blocks_can_meet_through_an_atomic():
    assert simulate(swaps_across_the_grid(True), 2, 4)[32:36].tolist() == [13, 12, 11, 10]
    with pytest.raises(mb.Race, match="threadfence"):
        simulate(swaps_across_the_grid(False), 2, 4)


def waits_for_all(x):
    cuda.atomic.add(x, 0, 1)
    while cuda.atomic.add(x, 0, 0) < cuda.gridDim.x:
        pass


def test_blocks_that_wait_in_vain_are_a_deadlock(monkeypatch):
    monkeypatch.setattr(run, "H100_MULTIPROCESSORS", 4)
    assert simulate(waits_for_all, blocks=4)[0] == 4
    with pytest.raises(mb.Deadlock, match=r"(?s)block 0.*:\d+  while .*cannot start"):
        simulate(waits_for_all, blocks=5)
    with pytest.raises(mb.Deadlock, match=r"(?s)block 0.*:\d+  while .*change what"):
        simulate(polls, blocks=3)


def keeps_another_warp_company(x):
    if cuda.threadIdx.x < 32:
        while not cuda.syncthreads_or(0):
            pass
    else:
        for i in range(200):
            cuda.syncthreads_or(i == 199)
        x[0] = 1


def test_a_loop_is_not_stuck_while_it_lets_another_thread_get_on(monkeypatch):
    monkeypatch.setattr(cluster, "MOST_OPERATIONS", 10**7)
    assert simulate(keeps_another_warp_company, threads=33)[0] == 1

"""Faulty kernels as a learner writes them. Each fix that is printed must work when followed."""

import sys

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.ptx.memory import load_shared, store
from matmul_book.ptx.threads import broadcast, named_barrier
from simulator.following import Cases, X, fix_given

case = Cases()
SYNC = "cuda.syncthreads()"
MIRRORED = X[63::-1]


def flag():
    return [np.zeros(4, np.int32)]


def before(line, new):
    """A cure that puts `new` on a line of its own, indented as `line` is."""
    return {line: f"{line[: len(line) - len(line.lstrip())]}{new}\n{line}"}


# Two lines with no barrier between them


@case(
    "the two need a barrier: put cuda.syncthreads() just before cell:4",
    before("    out[t]", SYNC),
    want=MIRRORED,
)
def mirror(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    s[t] = x[t]
    out[t] = s[63 - t]


@case(
    "put cuda.syncthreads() just before cell:5",
    before("    out[8 *", SYNC),
    want=X[:64].reshape(8, 8).T.ravel(),
    block=(8, 8),
)
def transpose(out, x):
    s = cuda.shared.array((8, 8), np.float32)
    row, col = cuda.threadIdx.y, cuda.threadIdx.x
    s[row, col] = x[8 * row + col]
    out[8 * row + col] = s[col, row]


@case(
    "put cuda.syncthreads() just before the `if` at cell:5",
    before("    if t == 0", SYNC),
    want=[2080],
)
def sum_by_one_thread(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    if t < len(s):
        s[t] = x[t]
    if t == 0:
        for i in range(64):
            out[0] += s[i]


@case(
    "put cuda.syncthreads() right after cell:3", before("    if t >= 32", SYNC), want=MIRRORED[:32]
)
def leaves_between_the_two(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    s[t] = x[t]
    if t >= 32:
        return
    out[t] = s[63 - t]


@case(
    "end each iteration of the `for` at cell:3 with cuda.syncthreads(), outside any `if` in it",
    {"s[63 - t]": f"s[63 - t]\n        {SYNC}"},
    want=2 * MIRRORED + 64,
)
def refills_too_soon(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    for start in range(0, 128, 64):
        s[t] = x[start + t]
        cuda.syncthreads()
        out[t] += s[63 - t]


@case(
    "just before cell:5, and again at the end of each iteration",
    {"out[t] += s[63 - t]": f"{SYNC}; out[t] += s[63 - t]; {SYNC}"},
    want=2 * MIRRORED + 64,
)
def tiles_with_no_barrier(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    for start in range(0, 128, 64):
        s[t] = x[start + t]
        out[t] += s[63 - t]


@case(
    "just before cell:5~All the barrier's threads must reach it: close the `if` at cell:3 before "
    "it and open it again after~or, if that is a role's branch",
    {"        out[t]": f"    {SYNC}\n    if t < 50:\n        out[t]"},
    want=X[49::-1],
)
def under_one_guard(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    if t < 50:
        s[t] = x[t]
        out[t] = s[49 - t]


@case(
    "put cuda.syncthreads() just before cell:5.",
    before("        out[t]", SYNC),
    want=MIRRORED,
    grid=2,
)
def under_a_test_of_the_block(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    if cuda.blockIdx.x == 0:
        s[t] = x[t]
        out[t] = s[63 - t]


@case(
    "just before cell:6~the `return` at cell:4 takes some away",
    {
        "    if t >= 50:\n        return\n    s[t]": "    if t < 50: s[t]",
        "    out[t]": f"    {SYNC}\n    if t < 50: out[t]",
    },
    want=X[49::-1],
)
def after_an_early_return(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    if t >= 50:
        return
    s[t] = x[t]
    out[t] = s[49 - t]


@case(
    "make the two arms of the `if` at cell:3 into two `if`s, with cuda.syncthreads() between them",
    {"    else:": f"    {SYNC}\n    if t != 0:"},
    want=[0, 2, 3],
)
def one_writes_and_the_rest_read(out, x):
    s, t = cuda.shared.array(1, np.float32), cuda.threadIdx.x
    if t == 0:
        s[0] = x[0]
    else:
        out[t] = s[0] * x[t]


@cuda.jit(device=True)
def swapped(value):
    s = cuda.shared.array(64, np.float32)
    s[cuda.threadIdx.x] = value
    cuda.syncthreads()
    return s[63 - cuda.threadIdx.x]


@case("put cuda.syncthreads() just before cell:3", before("    out[", SYNC), want=X[:64])
def calls_a_helper_twice(out, x):
    once = swapped(x[cuda.threadIdx.x])
    out[cuda.threadIdx.x] = swapped(once)


@case(
    "split the line, and put cuda.syncthreads() between its two calls",
    {"out[t] = swapped(swapped(x[t]))": f"once = swapped(x[t]); {SYNC}; out[t] = swapped(once)"},
    want=X[:64],
)
def calls_a_helper_twice_on_a_line(out, x):
    t = cuda.threadIdx.x
    out[t] = swapped(swapped(x[t]))


@case(
    "first fill every element that is read, with zeros where there is no data",
    {"    if t < 50:\n        s[t] = x[t]": "    s[t] = x[t] if t < 50 else 0"},
    want=X[:50] + np.append(X[1:50], 0),
)
def ragged_tile(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    if t < 50:
        s[t] = x[t]
    cuda.syncthreads()
    out[t] = s[t] + s[(t + 1) % 64]


@case(
    "shared memory starts as garbage~have each reader pass a barrier after the fill",
    before("    cuda.atomic", f"if t < 4: s[t] = 0\n    {SYNC}"),
    want=[16] * 4,
)
def histogram_never_cleared(out, x):
    s, t = cuda.shared.array(4, np.int32), cuda.threadIdx.x
    cuda.atomic.add(s, int(x[t]) % 4, 1)
    cuda.syncthreads()
    out[t] = s[t % 4]


@case("put cuda.syncthreads() just before cell:5", before("    cuda.atomic", SYNC), want=[16] * 4)
def histogram_counted_too_soon(out, x):
    s, t = cuda.shared.array(4, np.int32), cuda.threadIdx.x
    if t < 4:
        s[t] = 0
    cuda.atomic.add(s, int(x[t]) % 4, 1)
    cuda.syncthreads()
    out[t] = s[t % 4]


@case(
    "put cuda.syncthreads() just before cell:4~If blocks share elements too, split the work",
    before("    out[i]", SYNC),
    want=2 * X.reshape(2, 64)[:, ::-1].ravel(),
    grid=2,
)
def mirror_in_global_memory(out, x):
    i = cuda.grid(1)
    x[i] *= 2
    out[i] = x[i ^ 63]


@parts.part
def mirrored(s, t, meets):
    store("shared", np.dtype("i4"))(parts.shared_address(s, 0, t), t)
    if meets:
        named_barrier(0, 64)
    return load_shared(parts.shared_address(s, 0, 63 - t))


@case("put named_barrier(0, 64) just before the `return`", {"False": "True"}, want=MIRRORED - 1)
def inside_a_part(out, x):
    s = cuda.shared.array((1, 64), np.int32)
    out[cuda.threadIdx.x] = mirrored(s, cuda.threadIdx.x, False)


# A line that races with itself


@case(
    "each thread reads and then writes, and others come between~Use an atomic, such as "
    "cuda.atomic.add",
    {"s[int(x[t]) % 4] += 1": "cuda.atomic.add(s, int(x[t]) % 4, 1)"},
    want=[16] * 4,
)
def histogram(out, x):
    s, t = cuda.shared.array(64, np.int32), cuda.threadIdx.x
    s[t] = 0
    cuda.syncthreads()
    s[int(x[t]) % 4] += 1
    cuda.syncthreads()
    out[t] = s[t]


@case(
    "blocks run in any order, and no barrier joins them~Use an atomic",
    {"out[0] = max(out[0], x[i])": "cuda.atomic.max(out, 0, x[i])"},
    want=[4],
    grid=4,
    block=1,
)
def largest(out, x):
    i = cuda.grid(1)
    out[0] = max(out[0], x[i])


@case(
    "end each iteration of the `while` at cell:5 with cuda.syncthreads(), outside any `if`",
    {"half //= 2": f"half //= 2; {SYNC}"},
    want=[2080],
)
def tree_sum(out, x):
    s, t, half = cuda.shared.array(64, np.float32), cuda.threadIdx.x, 32
    s[t] = x[t]
    cuda.syncthreads()
    while half > 0:
        if t < half:
            s[t] += s[t + half]
        half //= 2
    if t == 0:
        out[0] = s[0]


SPLIT_SCAN = {
    "s[t] += s[t - step]": f"left = s[t - step]\n        {SYNC}\n        if t >= step: s[t] += left"
}


@case(
    "split the line: read into a variable, put in cuda.syncthreads(), and then write~close the "
    "`if` at cell:6",
    SPLIT_SCAN,
    want=np.cumsum(X[:64]),
)
def scan(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    s[t] = x[t]
    cuda.syncthreads()
    for step in 1, 2, 4, 8, 16, 32:
        if t >= step:
            s[t] += s[t - step]
        cuda.syncthreads()
    out[t] = s[t]


@case(
    "end each iteration of the `for`~If threads clash within one iteration too, split the line",
    SPLIT_SCAN | {"    out[t]": f"        {SYNC}\n    out[t]"},
    want=np.cumsum(X[:64]),
)
def scan_with_no_barrier(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    s[t] = x[t]
    cuda.syncthreads()
    for step in 1, 2, 4, 8, 16, 32:
        if t >= step:
            s[t] += s[t - step]
    out[t] = s[t]


@case(
    "was meant to have its own element, mend the index", {"threadIdx.x": "grid(1)"}, want=X, grid=2
)
def adds_in_the_wrong_place(out, x):
    out[cuda.threadIdx.x] += x[cuda.grid(1)]


@case("write the results to a second array", {"x[i] =": "out[i] ="}, want=X[1:], grid=2)
def shift_in_place(out, x):
    i = cuda.grid(1)
    x[i] = x[(i + 1) % 128]


@case(
    "Give each its own, by an index that has threadIdx.y in it and an array with room for that",
    {"array(16,": "array((4, 16),", "s[col]": "s[row, col]", "s[15": "s[row, 15"},
    want=X[:64].reshape(4, 16)[:, ::-1].ravel(),
    block=(16, 4),
)
def rows_share_one_line(out, x):
    s, col, row = cuda.shared.array(16, np.float32), cuda.threadIdx.x, cuda.threadIdx.y
    s[col] = x[16 * row + col]
    cuda.syncthreads()
    out[16 * row + col] = s[15 - col]


@case("or let just one thread store", {"s[0] = x": "if t == 0: s[0] = x"}, want=4 * X[:64])
def all_set_the_scale(out, x):
    s, t = cuda.shared.array(1, np.float32), cuda.threadIdx.x
    s[0] = x[3]
    cuda.syncthreads()
    out[t] = s[0] * x[t]


@case(
    "If they take it in turns, end each iteration of the `for` at cell:3",
    {"= x[t]": f"= x[t]; {SYNC}"},
    want=np.roll(X[:64], 1),
)
def stores_in_turn(out, x):
    t = cuda.threadIdx.x
    for turn in range(2):
        out[(t + turn) % 64] = x[t]


@case(
    "Use an atomic",
    {"out[t % 4] = old + 1": "cuda.atomic.add(out, t % 4, 1)", "out[t % 4]\n": "0\n"},
    want=[16] * 4,
)
def counts_in_two_lines(out, x):
    t = cuda.threadIdx.x
    old = out[t % 4]
    out[t % 4] = old + 1


@case(
    "Use an atomic",
    {"if x[t] > out[0]:\n        out[0] = x[t]": "cuda.atomic.max(out, 0, x[t])"},
    want=[64],
)
def tests_and_then_sets(out, x):
    t = cuda.threadIdx.x
    if x[t] > out[0]:
        out[0] = x[t]


@case(
    "end each iteration of the `for` at cell:5",
    {"    out[t]": f"        {SYNC}\n    out[t]"},
    want=MIRRORED,
)
def sorts(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    s[t] = x[t]
    cuda.syncthreads()
    for bit in 32, 16, 8, 4, 2, 1:
        if t & bit == 0 and s[t] < s[t + bit]:
            s[t], s[t + bit] = s[t + bit], s[t]
    out[t] = s[t]


@case(
    "end each iteration of the `for` at cell:5",
    {"side = 1 - side": f"side = 1 - side; {SYNC}"},
    want=np.cumsum(X[:64]),
)
def scan_in_two_buffers(out, x):
    s, t, side = cuda.shared.array((2, 64), np.float32), cuda.threadIdx.x, 0
    s[0, t] = x[t]
    cuda.syncthreads()
    for step in 1, 2, 4, 8, 16, 32:
        if t >= step:
            s[1 - side, t] = s[side, t] + s[side, t - step]
        else:
            s[1 - side, t] = s[side, t]
        side = 1 - side
    out[t] = s[side, t]


# Blocks


@case(
    "Set the element before the launch, and not in it",
    {"out[0] = 0": "pass"},
    want=[X.sum()],
    grid=2,
)
def clears_the_total_itself(out, x):
    if cuda.grid(1) == 0:
        out[0] = 0
    cuda.syncthreads()
    cuda.atomic.add(out, 0, x[cuda.grid(1)])


@case(
    "Give each its own elements, write to an array that no block reads, or split the work",
    {"out[cuda.threadIdx.x]": "out[cuda.grid(1)]"},
    want=X,
    grid=2,
)
def forgets_its_block(out, x):
    out[cuda.threadIdx.x] = x[cuda.grid(1)]


@case(
    "give each block its own elements, or put sync_cluster() between the two",
    before("    out[i]", "parts.sync_cluster()"),
    want=2 * X[::-1],
    grid=2,
    cluster=2,
)
def mirror_across_a_cluster(out, x):
    i = cuda.grid(1)
    x[i] *= 2
    cuda.syncthreads()
    out[i] = x[127 - i]


# Flags and locks

FENCE = "cuda.threadfence()"
FENCED_BEFORE, FENCED_AFTER = (
    before("        cuda.atomic.exch", FENCE),
    before("        out[0]", FENCE),
)


@case(
    "an atomic orders only its own element: call cuda.threadfence() after the atomic at cell:7, "
    "before the read~threadfence_block() does not reach other blocks",
    FENCED_AFTER,
    want=[7],
    grid=2,
    block=1,
    more=flag,
)
def reader_has_no_fence(out, x, ready):
    if cuda.blockIdx.x == 0:
        x[0] = 7
        cuda.threadfence()
        cuda.atomic.exch(ready, 0, 1)
    else:
        while cuda.atomic.add(ready, 0, 0) == 0:
            pass
        out[0] = x[0]


@case(
    "if the atomic at cell:6 is meant to order these~it takes a cuda.threadfence() on each side",
    FENCED_BEFORE | FENCED_AFTER,
    want=[7],
    more=flag,
)
def neither_has_a_fence(out, x, ready):
    if cuda.threadIdx.x == 0:
        x[0] = 7
        cuda.atomic.exch(ready, 0, 1)
    elif cuda.threadIdx.x == 32:
        while cuda.atomic.add(ready, 0, 0) == 0:
            pass
        out[0] = x[0]


@case(
    "a loop may never see an ordinary write. Set the flag with cuda.atomic.exch after a",
    {"ready[0] = 1": f"{FENCE}; cuda.atomic.exch(ready, 0, 1)"}
    | {"while ready[0]": "while cuda.atomic.add(ready, 0, 0)"}
    | FENCED_AFTER,
    want=[7],
    grid=2,
    block=1,
    more=flag,
)
def plain_flag(out, x, ready):
    if cuda.blockIdx.x == 0:
        x[0], ready[1] = 7, 0
        ready[0] = 1
    else:
        while ready[0] == 0:
            pass
        out[0] = x[0]


@case(
    "Set the flag with cuda.atomic.exch after a cuda.threadfence()",
    {"lock[0] = 0": "cuda.atomic.exch(lock, 0, 0)"},
    want=[4],
    grid=2,
    block=2,
    more=flag,
)
def unlocks_with_a_plain_store(out, x, lock):
    while cuda.atomic.cas(lock, 0, 0, 1):
        pass
    cuda.threadfence()
    out[0] += 1
    cuda.threadfence()
    lock[0] = 0


@case(
    "change what the loop tests~To wait for another block, poll with an atomic",
    {"while ready[0]": "while cuda.atomic.add(ready, 0, 0)"},
    want=[1, 1],
    grid=2,
    block=1,
    more=flag,
)
def waits_for_a_later_block(out, x, ready):
    if cuda.blockIdx.x == 1:
        cuda.atomic.exch(ready, 0, 1)
    while ready[0] == 0:
        pass
    out[cuda.blockIdx.x] = 1


@case("change what the loop tests, in its body", {"i = +1": "i += 1"}, want=[5], block=1)
def never_counts(out, x):
    i = 0
    while x[i] != 6:
        i = +1
    out[0] = i


# Roles

MEET = "named_barrier(15, 64)"


@case(
    "put the role's barrier just before cell:5~Only one role takes the `if` at cell:3, so one for "
    "the whole block would deadlock~sync_warpgroup() for a warpgroup",
    before("        out[t]", "parts.sync_warpgroup()"),
    before("        out[t]", "named_barrier(15, 128)"),
    want=X[::-1],
    block=256,
)
def within_a_warpgroup(out, x):
    s, t = cuda.shared.array(128, np.float32), parts.thread_in_warpgroup()
    if parts.warpgroup_index() == 1:
        s[t] = x[t]
        out[t] = s[127 - t]


@case(
    "end each iteration of the `for` at cell:6 with the role's barrier~cuda.syncwarp() for a warp",
    {"half]": "half]\n            cuda.syncwarp()"},
    want=[2080],
)
def within_a_warp(out, x):
    s, t, warp = cuda.shared.array(64, np.float32), cuda.threadIdx.x, cuda.threadIdx.x // 32
    s[t] = x[t]
    cuda.syncthreads()
    if warp == 0:
        for half in 32, 16, 8, 4, 2, 1:
            if t < half:
                s[t] += s[t + half]
        if t == 0:
            out[0] = s[0]


@case(
    "the `if` at cell:3 gives these to different roles~Hand over through an mbarrier~"
    "named_barrier(15, threads) in both roles",
    before("    if parts", f"ready = parts.shared_barrier(32); {SYNC}")
    | {"= x[t]": "= x[t]; ready.arrive()", "out[t]": "ready.wait(0); out[t]"},
    {"= x[t]": f"= x[t]; {MEET}", "out[t]": f"{MEET}; out[t]"},
    want=X[:32],
)
def between_two_roles(out, x):
    s, t = cuda.shared.array(32, np.float32), cuda.laneid
    if parts.warp_index() == 1:
        s[t] = x[t]
    else:
        out[t] = s[t]


@case(
    "gives these to different roles~In a loop, hand back in the same way",
    {"x[start + t]": f"x[start + t]; {MEET}; {MEET}"}
    | {"out[start + t] = s[t]": f"{MEET}; out[start + t] = s[t]; {MEET}"},
    want=X,
)
def producer_and_consumer(out, x):
    s, t = cuda.shared.array(32, np.float32), cuda.laneid
    if cuda.threadIdx.x < 32:
        for start in range(0, 128, 32):
            s[t] = x[start + t]
    else:
        for start in range(0, 128, 32):
            out[start + t] = s[t]


@case(
    "the `if` at cell:4 gives these to different roles",
    {"= x[t]": f"= x[t]; {MEET}", "out[t]": f"{MEET}; out[t]"},
    want=X[:32],
)
def a_role_that_returns(out, x):
    s, t = cuda.shared.array(32, np.float32), cuda.laneid
    team = cuda.threadIdx.x // 32
    if team == 1:
        s[t] = x[t]
        return
    out[t] = s[t]


@case(
    "Only one role takes the `if` at cell:4",
    before("        out[t]", "parts.sync_warpgroup()"),
    want=X[::-1],
    block=256,
)
def a_role_by_division(out, x):
    s, t = cuda.shared.array(128, np.float32), cuda.threadIdx.x % 128
    team = cuda.threadIdx.x // 128
    if team == 1:
        s[t] = x[t]
        out[t] = s[127 - t]


def a_map():
    return [parts.TensorMap(np.arange(256, dtype=np.float16).reshape(2, 128), (1, 128), swizzle=0)]


@case(
    "every reader must have finished before the tile is released~call sync_warpgroup() between "
    "the reads and the release",
    before("            pipe.release", "parts.sync_warpgroup()"),
    want=2 * np.arange(128) + 128,
    block=160,
    more=a_map,
)
def releases_for_the_others(out, x, g_x):
    s_x, pipe, t = parts.shared_tile(g_x), parts.Pipeline(1, 1), cuda.threadIdx.x
    cuda.syncthreads()
    if t < 128:
        for step in range(2):
            pipe.wait(step)
            out[t] += s_x.read(0, t)
            pipe.release(step)
    elif t == 128:
        for step in range(2):
            _, full = pipe.acquire(step, s_x.nbytes)
            parts.tma_load(s_x, g_x, step, 0, full)


# Barriers that some threads miss


@case(
    "all 64 threads must reach syncthreads: the `return` at cell:4 takes some away. Let them stay"
    "~and put only their work under an `if`~A GPU often lets an early return pass",
    {
        "    if t >= 50:\n        return\n    s[t]": "    if t < 50: s[t]",
        "out[t]": "if t < 50: out[t]",
    },
    want=X[49::-1],
)
def returns_early(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    if t >= 50:
        return
    s[t] = x[t]
    cuda.syncthreads()
    out[t] = s[49 - t]


@case(
    "the `return` at cell:3 takes some away",
    {
        "    if cuda.grid(1) >= 50:\n        return\n": "",
        "    out[": "    if cuda.grid(1) < 50: out[",
    }
    | before("    value", "pass"),
    want=MIRRORED[:50],
)
def returns_before_a_helper(out, x):
    if cuda.grid(1) >= 50:
        return
    value = swapped(x[cuda.grid(1)])
    out[cuda.grid(1)] = value


@case(
    "the `continue` at cell:5 takes some away",
    {">= 100:\n            continue\n        out": "< 100: out"},
    want=X[:100],
)
def continues_past_it(out, x):
    t = cuda.threadIdx.x
    for start in range(0, 128, 64):
        if start + t >= 100:
            continue
        out[start + t] = x[start + t]
        cuda.syncthreads()


@case(
    "the `break` at cell:6 takes some away",
    {">= 50:\n            break\n        out": "< 50: out"},
    want=X[:50],
)
def breaks_after_it(out, x):
    t = cuda.threadIdx.x
    for start in range(0, 128, 64):
        cuda.syncthreads()
        if start + t >= 50:
            break
        out[start + t] = x[start + t]


@case(
    "they go round the `for` at cell:2 different numbers of times. Give them all the same number",
    {"100, 64": "128, 64", "out[i]": "if i < 100: out[i]"},
    want=X[:100],
)
def strides_over_a_ragged_end(out, x):
    for i in range(cuda.threadIdx.x, 100, 64):
        out[i] = x[i]
        cuda.syncthreads()


@case(
    "move it out of the `if` at cell:6, or use a barrier for just those that come: "
    "named_barrier(15, 32)",
    {f"            {SYNC}": f"        {SYNC}"},
    want=[2080],
)
def tree_sum_with_it_in_the_branch(out, x):
    s, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
    s[t] = x[t]
    cuda.syncthreads()
    for half in 32, 16, 8, 4, 2, 1:
        if t < half:
            s[t] += s[t + half]
            cuda.syncthreads()
    if t == 0:
        out[0] = s[0]


@case(
    "move it out of the `if` at cell:3, or use cuda.syncwarp(mask) with just the lanes that come",
    {f"        {SYNC}\n": f"    {SYNC}\n    if t < 16:\n"},
    {SYNC: "cuda.syncwarp(0xFFFF)"},
    want=X[15::-1],
)
def in_half_a_warp(out, x):
    s, t = cuda.shared.array(16, np.float32), cuda.threadIdx.x
    if t < 16:
        s[t] = x[t]
        cuda.syncthreads()
        out[t] = s[15 - t]


@case(
    "move it out of the `if` at cell:3, or use a barrier for just those that come~sync_warpgroup()",
    {SYNC: "parts.sync_warpgroup()"},
    want=X[::-1],
    block=256,
)
def in_one_role(out, x):
    s, t = cuda.shared.array(128, np.float32), cuda.threadIdx.x
    if t < 128:
        s[t] = x[t]
        cuda.syncthreads()
        out[t] = s[127 - t]


@case(
    "move it out of the `if` at cell:2",
    {f"        {SYNC}\n": f"    {SYNC}\n"},
    want=[1, 1],
)
def one_warp_has_a_barrier_more(out, x):
    if cuda.threadIdx.x < 32:
        out[cuda.threadIdx.x] = 1
        cuda.syncthreads()
    cuda.syncthreads()


@case(
    "a warp must come to a barrier as one: move it out of the `if` at cell:2",
    {f"1\n        {SYNC}": "1", f"        {SYNC}": f"    {SYNC}"},
    want=[2, 1, 2],
)
def in_both_arms(out, x):
    if cuda.threadIdx.x % 2:
        out[cuda.threadIdx.x] = 1
        cuda.syncthreads()
    else:
        out[cuda.threadIdx.x] = 2
        cuda.syncthreads()


if sys.version_info < (3, 14):  # which compiles the test once

    @case(
        "Python compiles a `while`'s test twice~Write `while True:`",
        {"while cuda": "while True:\n        if not cuda", "> 0):": "> 0): break"},
        want=[0, 1, 2, 0],
    )
    def barrier_in_a_whiles_test(out, x):
        left = cuda.threadIdx.x % 3
        while cuda.syncthreads_or(left > 0):
            if left == 0:
                continue
            left -= 1
            out[cuda.threadIdx.x] += 1


@case(
    "every thread of the whole cluster must reach it: move it out of the `if` at cell:2",
    {"        parts": "    parts"},
    want=[1],
    grid=2,
    cluster=2,
)
def leader_alone_meets_the_cluster(out, x):
    if cuda.threadIdx.x == 0:
        out[cuda.blockIdx.x] = 1
        parts.sync_cluster()


@case(
    "all 32 threads of the warp must reach broadcast: the `return` at cell:3 takes some away",
    {
        "    if cuda.threadIdx.x >= 50:\n        return\n": "",
        "    out[": "    if cuda.threadIdx.x < 50: out[",
    },
    want=[0] * 32 + [32] * 18 + [0],
)
def returns_before_a_warps_instruction(out, x):
    if cuda.threadIdx.x >= 50:
        return
    first = broadcast(cuda.threadIdx.x)
    out[cuda.threadIdx.x] = first


@case(
    "must reach broadcast: move it out of the `if` at cell:2",
    {"        first = broadcast(cuda.threadIdx.x)\n": ""}
    | before("    if", "first = broadcast(cuda.threadIdx.x)"),
    want=[0] * 32 + [32] * 18 + [0],
)
def the_rest_wait_at_a_barrier(out, x):
    if cuda.threadIdx.x < 50:
        first = broadcast(cuda.threadIdx.x)
        out[cuda.threadIdx.x] = first
    cuda.syncthreads()


@pytest.mark.parametrize("name", case)
def test_the_fix_works(name):
    case[name].follow()


NO_SOURCE = "put cuda.syncthreads() between the two."


def test_with_no_source_to_read_the_advice_is_the_plain_one():
    def launch(between):
        scope = {"cuda": cuda}
        exec(f"def f(x):\n    x[cuda.grid(1)] = 1\n    {between}\n    x[64] = x[0]", scope)
        return mb.Launch(cuda.jit(scope["f"]), 1, 64, (np.zeros(65),))

    assert fix_given(launch("pass")) == NO_SOURCE
    mb.simulate(mended := launch(SYNC))
    assert mended.args[0].all()

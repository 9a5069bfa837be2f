"""Following the fixes for mbarriers, TMA, the tensor cores and clusters. None is left out."""

from functools import cache

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import parts
from matmul_book.checking.attention import check_attention
from matmul_book.ptx import threads
from matmul_book.ptx.mbarrier import mbarrier_init
from matmul_book.ptx.memory import load_shared
from matmul_book.ptx.mma import mma_sync
from matmul_book.ptx.threads import broadcast, named_barrier, named_barrier_arrive
from matmul_book.ptx.tma import commit_stores, wait_for_stores
from matmul_book.simulator import run
from matmul_book.simulator.machine import cluster
from simulator import test_advice, test_clusters, test_diagnoses, test_tcgen05, test_warp_diagnoses
from simulator.following import Cases, X, all_advice, fix_given, require_words
from support import assert_same, exact, operands, small

case = Cases()
SYNC = "cuda.syncthreads()"

# Mistakes that other tests make in the book's kernels. What each is told to do is to undo it.
HOPPER = {
    "wrong first parity": "a producer's first lap waits for parity 1",
    "too many arrivals": "with the number of threads that really arrive in a phase",
    "too many bytes": "must expect exactly the bytes of the copies that signal it",
    "syncthreads in one role": "move it out of the `if` at v2_pipelining.py",
    "register budget": "and one must shrink before another can grow",
    "stage read before it is full": "wait on the load's barrier first, with the right parity",
    "stage released early": "and wait for it, and only then release the tile",
    "accumulator touched early": "wait with none pending: r_acc = warpgroup_wait(r_acc)",
    "no wgmma fence": "call wgmma_fence() first, and again",
    "no proxy fence": "must call fence_proxy_async() after its writes",
    "staging buffer rewritten": "must commit the store and wait for it, then pass a barrier",
    "block ends early": "call wait_for_stores(0) before it ends",
    "barrier used early": "one thread initialises a barrier, then~all call cuda.syncthreads(), and",
    "swizzles disagree": "give the tile the layout of the tensor map that fills it",
    "misaligned tile": "as those from shared_tile do",
    "stage out of bounds": "that the tile is no larger than its buffer",
    "unaligned corner": "it must start on a multiple of~16 bytes",
    "store before the matrix": "cannot start before the matrix",
    "too few tiles": "set aside enough of them",
}
PORTABLE = {
    "never commits": "must commit the cp.async and wait for its group",
    "waits, but passes no barrier": "waiting thread's own copies~pass a barrier with the readers",
    "ends with copies in flight": "call wait_for_copies(0) before it ends",
    "misaligns ldmatrix": "start it on a multiple of 8 elements",
}
CLUSTERS = {
    "a block leaves early": "have the producer call pipe.drain(steps) at its end",
    "releases stay at home": "release each stage to the whole cluster",
    "syncthreads for the cluster barrier": "all the cluster's threads call share_barriers()",
    "launched without clusters": "launch with Launch(..., cluster=n)",
}
BLACKWELL = {
    "done said by the thread": "the thread that issues the product must commit it to a barrier",
    "no fence before a load": "call tcgen05_fence_after() between the wait or barrier and",
    "no fence after a load": "must call tcgen05_fence_before() between its wait and its barrier",
    "no wait for a load": "must call tcgen05_wait_ld() after their loads",
    "another warp's lanes": "warp w reaches only the 32 lanes from 32 * (w % 4)",
    "product over columns not yet read": "must say that it has finished, through a barrier",
    "stage reused too soon": "An ordinary arrival does not wait for the tensor cores",
    "adding to garbage": "give the first product accumulate=False",
    "two issuers": "keep their order only if one thread issues them",
    "illegal allocation": "ask for a power of two from~32 to 512",
    "growing allocation": "may never ask for more than it did before",
    "allocation with no room": "let one warp allocate, and once",
    "allocation after the promise": "allocate once, from one warp",
    "past the allocation": "count from the address that the allocation gives",
    "early release": "then a cuda.syncthreads(), then the release",
    "release of too much": "give the address and the count that it was made with",
    "descriptor with another swizzle": "make the descriptors from the tiles' own layouts",
}
# And some more, as (version, old text, new text).
EDITS = {
    ("v1", "full.wait(step % 2)", "full.wait(step)"): "pass the phase's number % 2",
    ("v1", "(cfg.step_bytes)", "(2**20)"): "a phase expects from 0 to",
    ("b1", "tcgen05_mma(d,", "tcgen05_mma(d + 2**21,"): "from top to bottom: give it lane 0",
    (
        "v6",
        "barrier.address, everyone",
        "barrier.address, 0",
    ): "set a bit of its mask for each block",
    ("v1", "arrivals=1", "arrivals=0"): "a barrier counts from 1 to",
    (
        "v1",
        "full.arrive_and_expect(cfg.step_bytes)",
        "pass",
    ): "must first call arrive_and_expect on",
    ("v1", "fence_mbarrier_init()", "pass"): "call fence_mbarrier_init() after initialising",
    (
        "v1",
        "cfg.tile_k, col, full)",
        "cfg.tile_k, col / 1, full)",
    ): "must be integers: divide with //",
    (
        "v2",
        "shrink_registers(cfg.producer",
        "grow_registers(cfg.producer",
    ): "shrink to fewer, grow to more",
}


def versions():
    """(the version as it is meant to be, its mistake as edits, the fix's words)."""
    for name, words in HOPPER.items():
        version, edits, _ = test_diagnoses.MISTAKES[name]
        yield pytest.param(version, edits, words, id=name)
    for name, words in PORTABLE.items():
        version, *edit = test_warp_diagnoses.MISTAKES[name][0]
        yield pytest.param(version, [edit], words, id=name)
    for name, words in CLUSTERS.items():
        yield pytest.param("v6", test_clusters.MISTAKES[name][0], words, id=name)
    for name, words in BLACKWELL.items():
        version, *edit, _ = test_tcgen05.MISTAKES[name]
        yield pytest.param(version, [edit], words, id=name)
    for (version, *edit), words in EDITS.items():
        yield pytest.param(version, [edit], words, id=edit[1])


def launch_of(name, edits=()):
    if name.startswith("p"):
        version, shape = mb.configure(name, **test_warp_diagnoses.LITTLE), (32, 32, 96)
    elif name.startswith("b"):
        sizes = {"b1": {}, "b2": {"stages": 2}, "b5": {"stages": 2, "blocks": 1}}[name]
        version, shape = small(name, tile_n=16, **sizes), (8, 48 if name == "b5" else 16, 64)
    else:
        version, shape = (
            (test_clusters.V6, (128, 16, 48)) if name == "v6" else (small(name), (120, 48, 160))
        )
    for old, new in edits:
        version = mb.edit(version, old, new)
    (a, b), c = operands(*shape), np.zeros(shape[:2], np.float16)
    return version.launch(a, b, c), c, exact(a, b)


@cache
def require_right(name):
    launch, got, want = launch_of(name)
    mb.simulate(launch)
    assert_same(got, want)


@pytest.mark.parametrize(("name", "edits", "words"), list(versions()))
def test_the_fix_is_to_undo_the_mistake(name, edits, words):
    require_words(fix_given(launch_of(name, edits)[0]), words)
    require_right(name)


def test_a_lone_barrier_is_told_nothing_of_rings():
    fix = fix_given(launch_of("v1", [("if leader:", "if False:")])[0])
    assert "nobody is left to arrive" in fix
    assert not {"lap", "producer's"} & set(fix.replace(",", "").split())


def rows():
    """Two rows of 64 numbers, a row to a tile."""
    return [parts.TensorMap(X.reshape(2, 64).astype(np.float16), (1, 64), swizzle=0)]


# mbarriers


@case(
    "the barrier between them must count both threads. See that it does, or put",
    {"barrier(1)": "barrier(64)"},
    want=X[63::-1],
)
def all_arrive_where_one_is_counted(out, x):
    s, t, full = cuda.shared.array(64, np.float32), cuda.threadIdx.x, parts.shared_barrier(1)
    cuda.syncthreads()
    s[t] = x[t]
    full.arrive()
    full.wait(0)
    out[t] = s[63 - t]


@case("with the number of threads that arrive in one phase", {"(1)": "(64)"}, want=[1])
def all_arrive_and_none_waits(out, x):
    full = parts.shared_barrier(1)
    cuda.syncthreads()
    full.arrive()
    out[0] = 1


@case("or let the rest arrive too", {"        full.arrive": "    full.arrive"}, want=X[49::-1])
def arrives_under_a_guard(out, x):
    s, t, full = cuda.shared.array(64, np.float32), cuda.threadIdx.x, parts.shared_barrier(64)
    cuda.syncthreads()
    if t < 50:
        s[t] = x[t]
        full.arrive()
    full.wait(0)
    out[t] = s[max(49 - t, 0)]


@case(
    "expect the bytes of every tile that signals this barrier",
    {"(s_x[0].nbytes)": "(2 * s_x[0].nbytes)"},
    want=X[:1] + X[64],
    block=1,
    more=rows,
)
def expects_one_tile_of_two(out, x, g_x):
    s_x, full = parts.shared_tiles(g_x, 2), parts.shared_barrier(1)
    full.arrive_and_expect(s_x[0].nbytes)
    for i in range(2):
        parts.tma_load(s_x[i], g_x, i, 0, full)
    full.wait(0)
    out[0] = s_x[0].read(0, 0) + s_x[1].read(0, 0)


@case(
    "start the next phase only after hearing from every waiter~a cuda.syncthreads() after the wait",
    {"wait(step)": f"wait(step); {SYNC}"},
    want=[2] * 64,
)
def laps_a_slow_warp(out, x):
    full = parts.shared_barrier(1)
    cuda.syncthreads()
    for step in range(2):
        if cuda.threadIdx.x == 0:
            full.arrive()
        full.wait(step)
        out[cuda.threadIdx.x] += 1


@case(
    "wait for every phase in turn, or first pass a barrier with a thread that has",
    {"    while": f"    {SYNC}\n    while"},
    want=[1] * 64,
    more=test_advice.flag,
)
def skips_a_phase(out, x, done):
    full = parts.shared_barrier(1)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        for step in range(2):
            full.arrive()
            full.wait(step)
        cuda.atomic.exch(done, 0, 1)
    while cuda.atomic.add(done, 0, 0) == 0:
        pass
    full.wait(1)
    out[cuda.threadIdx.x] = 1


@case("let one thread do it", {"mbarrier_init": "if cuda.grid(1) == 0: mbarrier_init"}, want=[1])
def all_initialise(out, x):
    s = cuda.shared.array((1, 1), np.uint64)
    mbarrier_init(parts.shared_address(s, 0, 0), 1)
    out[0] = 1


@case(
    "the size and number of tiles and barriers must be constants",
    {"1 + cuda.threadIdx.x % 2": "2"},
    want=[1],
)
def each_asks_for_its_own_number(out, x):
    parts.shared_barriers(1 + cuda.threadIdx.x % 2, 1)
    out[0] = 1


# Named barriers


@case("a barrier counts whole warps: make it a multiple of~32", {"48": "64"}, want=[1])
def counts_part_of_a_warp(out, x):
    named_barrier(1, 48)
    out[0] = 1


@case(
    "must be given the number of threads that come to it, in every role together",
    {"(1, 64)": "(1, 32)"},
    want=[1],
)
def counts_a_warp_too_many(out, x):
    if cuda.threadIdx.x < 32:
        named_barrier(1, 64)
        out[0] = 1


@case(
    "branch by warp and not by lane; within a warp, use cuda.syncwarp(mask)",
    {"named_barrier(1, 32)": "cuda.syncwarp(0xFFFF)"},
    want=[1],
)
def gathers_two_half_warps(out, x):
    if cuda.laneid < 16:
        named_barrier(1, 32)
        out[0] = 1


@case("give each set of threads a barrier of its own, from 1 to 15", {"16": "15"}, want=[1])
def one_barrier_too_many(out, x):
    named_barrier(16, 64)
    out[0] = 1


@case(
    "hear from those that wait before arriving again",
    {"(1, 64)": "(1, 64); named_barrier(2, 64)"},
    want=[2] * 64,
)
def arrives_twice(out, x):
    for _ in range(2):
        if cuda.threadIdx.x < 32:
            named_barrier_arrive(1, 64)
        else:
            named_barrier(1, 64)
        out[cuda.threadIdx.x] += 1


# Warps


@case("launch whole~warps~make the block a multiple of~32", {"block": 64}, want=[32], block=48)
def a_ragged_block(out, x):
    first = broadcast(cuda.threadIdx.x)
    if cuda.threadIdx.x == 40:
        out[0] = first


@case(
    "must issue these in the same order",
    {"threads.elect(), broadcast(7)": "(broadcast(7), threads.elect())[::-1]"},
    want=[7] * 64,
)
def two_orders(out, x):
    if cuda.laneid < 16:
        value, _ = broadcast(7), threads.elect()
    else:
        _, value = threads.elect(), broadcast(7)
    out[cuda.threadIdx.x] = value


@case(
    "let the branch choose the operands, and make one call after it",
    {"r_c = mma_sync(ones, ones[:2], zeros, np.float16)": "r_a = ones"}
    | {"r_c = mma_sync((0, 0, 0, 0), ones[:2], zeros, np.float16)": "r_a = 0, 0, 0, 0"}
    | {"= r_c": "= mma_sync(r_a, ones[:2], zeros, np.float16)"},
    want=[16] * 16 + [0] * 16,
)
def multiplies_in_both_arms(out, x):
    ones, zeros = (0x3C003C00, 0x3C003C00, 0x3C003C00, 0x3C003C00), (0.0, 0.0, 0.0, 0.0)
    if cuda.laneid < 16:
        r_c = mma_sync(ones, ones[:2], zeros, np.float16)
    else:
        r_c = mma_sync((0, 0, 0, 0), ones[:2], zeros, np.float16)
    out[cuda.threadIdx.x] = r_c[0]


@case("issues it as one, so all must pass the same", {"1 + t % 2": "1"}, want=[2, 1, 4, 3])
def lanes_disagree(out, x):
    t = cuda.threadIdx.x
    out[t] = threads.exchange(x[t], 1 + t % 2)


# TMA, wgmma and clusters


@case(
    "wait on the load's barrier before the block ends",
    {"    out": "    full.wait(0); out"},
    want=[1],
    block=1,
    more=rows,
)
def leaves_a_load_behind(out, x, g_x):
    s_x, full = parts.shared_tile(g_x), parts.shared_barrier(1)
    full.arrive_and_expect(s_x.nbytes)
    parts.tma_load(s_x, g_x, 0, 0, full)
    out[0] = 1


def a_square():
    return [parts.TensorMap(np.ones((64, 64), np.float16), (64, 64))]


@case(
    "commit the wgmma and wait for it before the block ends",
    {"    out[0]": "    parts.warpgroup_wait(_r_acc); out[0]"},
    want=[1],
    block=128,
    more=a_square,
)
def leaves_a_product_behind(out, x, g_x):
    s_x = loaded(g_x)
    _r_acc = parts.warpgroup_product(s_x, s_x)
    out[0] = 1


@parts.part
def loaded(g_x):
    s_x, full = parts.shared_tile(g_x), parts.shared_barrier(1)
    if threads.thread_index() == 0:
        full.arrive_and_expect(s_x.nbytes)
        parts.tma_load(s_x, g_x, 0, 0, full)
    parts.sync_warpgroup()
    full.wait(0)
    return s_x


@case(
    "a loop uses the same registers every time: add to the last result, or wait for it",
    {"pending=1": "pending=0"},
    want=[64],
    block=128,
    more=a_square,
)
def starts_afresh_at_each_turn(out, x, g_x):
    s_x = loaded(g_x)
    for _ in range(2):
        r_acc = parts.warpgroup_mma(parts.zero_accumulator(64, 64), s_x, s_x)
        r_acc = parts.warpgroup_wait(r_acc, pending=1)
    out[0] = parts.warpgroup_wait(r_acc)[0]


@case(
    "wait with none pending, and only then call as_operand",
    {"pending=1": "pending=0"},
    want=[128],
    block=128,
    more=a_square,
)
def rewrites_an_operand_in_flight(out, x, g_x):
    s_x, r_acc = loaded(g_x), parts.zero_accumulator(64, 64)
    for _ in range(2):
        r_a = parts.as_operand(parts.zero_accumulator(64, 64) + 1.0, np.float16)
        r_acc = parts.warpgroup_wait(parts.warpgroup_mma_registers(r_acc, r_a, s_x), pending=1)
    out[0] = parts.warpgroup_wait(r_acc)[0]


def a_matrix_and_its_map():
    matrix = X.reshape(2, 64).astype(np.float16)
    return matrix, parts.TensorMap(matrix, (1, 64), swizzle=0)


@case(
    "write this element in an earlier launch, or after waiting for the load",
    {"    matrix[0, 0] = 9\n": "", "    out[0]": "    matrix[0, 0] = 9; out[0]"},
    want=[1],
    block=1,
    more=a_matrix_and_its_map,
)
def loads_what_it_wrote(out, x, matrix, g_x):
    s_x, full = parts.shared_tile(g_x), parts.shared_barrier(1)
    matrix[0, 0] = 9
    full.arrive_and_expect(s_x.nbytes)
    parts.tma_load(s_x, g_x, 0, 0, full)
    full.wait(0)
    out[0] = s_x.read(0, 0)


@case(
    "give each store its own elements, and read them in a later launch",
    {"(g_x, 0, 0,": "(g_x, 1, 0,"},
    want=[1],
    block=1,
    more=a_matrix_and_its_map,
)
def reads_where_it_stored(out, x, matrix, g_x):
    s_x, full = parts.shared_tile(g_x), parts.shared_barrier(1)
    full.arrive_and_expect(s_x.nbytes)
    parts.tma_load(s_x, g_x, 1, 0, full)
    full.wait(0)
    parts.tma_store(g_x, 0, 0, s_x)
    commit_stores()
    wait_for_stores(0)
    out[0] = matrix[0, 0]


@case(
    "Each block must make every arrival~even if it has no tile of its own",
    {"    if rank == 0:\n        told.arrive_at": "    if True:\n        told.arrive_at"},
    want=[1],
    grid=2,
    block=1,
    cluster=2,
)
def an_idle_block_leaves(out, x):
    told, rank = parts.shared_barrier(2), parts.cluster_rank()
    parts.sync_cluster()
    if rank == 0:
        told.arrive_at(0)
    if rank == 0:
        told.wait(0)
        out[0] = 1


# The rest


@case(
    "this instruction's address must be a multiple of~4",
    {" + 2": ""},
    want=[5],
    block=1,
)
def between_two_words(out, x):
    s = cuda.shared.array((1, 2), np.int32)
    s[0, 0] = s[0, 1] = 5
    out[0] = load_shared(parts.shared_address(s, 0, 0) + 2)


@parts.part
def low_half(value):
    return value % 65536


@case("pass a uint64 to keep all", {"(2**40 + 3)": "(np.uint64(2**40 + 3))"}, want=[3])
def too_large_for_a_part(out, x):
    out[0] = low_half(2**40 + 3)


@case(
    "starts early: call wait_for_previous_kernel() first",
    {"    out": "    threads.wait_for_previous_kernel(); out"},
    want=[1],
    overlap=True,
)
def starts_early(out, x):
    out[0] = x[0]


@case("store the result in an array that it is given", {"return x": "out[0] = x"}, want=[1])
def returns_its_result(out, x):
    return x[0]


@case(
    "If it does, write it with `for`",
    {"while i < 20_000:": "for _ in range(20_000):"},
    want=[20_000],
    block=1,
)
def a_long_while(out, x):
    i = 0
    while i < 20_000:
        i += 1
    out[0] = i


@case(
    "launch fewer, or launch twice", {"grid": 4}, want=[4], grid=5, block=1, more=test_advice.flag
)
def more_blocks_than_fit(out, x, count):
    cuda.atomic.add(count, 0, 1)
    while cuda.atomic.add(count, 0, 0) < cuda.gridDim.x:
        pass
    out[0] = cuda.gridDim.x


@case("run this kernel on~sm_90~, or simulate that", {"arch": "sm_90"}, want=[1], arch="sm_80")
def too_new(out, x):
    if threads.elect():
        out[0] = 1


@pytest.mark.parametrize("name", case)
def test_the_fix_works(name, monkeypatch):
    monkeypatch.setattr(run, "H100_MULTIPROCESSORS", 4)
    if name == "a_long_while":
        monkeypatch.setattr(cluster, "MOST_OPERATIONS", 50_000)
    case[name].follow()


UNFENCED = "make the operand first, then call wgmma_fence(), then start the wgmma"


def test_an_operand_made_after_the_fence():
    a1 = mb.configure("a1", tile_m=64, tile_n=16, stages=2)
    q, k, v, out = np.random.default_rng(0).normal(size=(4, 1, 16, 64)).astype(np.float16)
    unfenced = mb.edit(a1, "wgmma_fence()  # this one", "pass  # this one")
    require_words(fix_given(unfenced.launch(q, k, v, out)), UNFENCED)
    mb.simulate(a1.launch(q, k, v, out))
    check_attention(out, q, k, v)


SPILL = "or to one from mb.padded(matrix)"


def test_a_store_that_spills_past_a_view():
    a, b = operands(8, 38, 16)
    b, c = mb.padded(b), np.zeros((8, 48), np.float16)[:, :38]
    require_words(fix_given(small("v4").launch(a, b, c)), SPILL)
    mb.simulate(small("v4").launch(a, b, c := mb.padded(c)))
    assert_same(c, exact(a, b))


def test_every_piece_of_advice_is_followed_by_some_test():
    tables = HOPPER, PORTABLE, CLUSTERS, BLACKWELL, EDITS
    quoted = [x for table in tables for x in table.values()] + [
        UNFENCED,
        SPILL,
        "make the array with cuda.to_device",  # numba_program.py follows this one
        test_advice.NO_SOURCE.replace("cuda.syncthreads()", "{}"),
    ]
    quoted += [x.words for x in (*case.values(), *test_advice.case.values())]
    pieces = [piece.split() for words in quoted for piece in words.split("~")]
    phrases = {" ".join(words[i : i + 4]) for words in pieces for i in range(len(words) - 3)}
    advice = dict(all_advice())
    assert len(advice) > 90
    assert not {at: text for at, text in advice.items() if not any(x in text for x in phrases)}

"""Delete each wait, fence, arrive and barrier of each kernel in turn: the simulator must object."""

import ast
import re
from functools import cache

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.checking.attention import check_attention
from matmul_book.general import (
    epilogue,
    epilogue_inputs,
    hopper,
    loads,
    mainloop,
    ring,
    scheduler,
    work,
)
from matmul_book.general.problem import Problem
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work
from matmul_book.ladder.editing import loader, sources_of, sources_with_parts, with_sources
from support import BLACKWELL, HOPPER, assert_same, exact, operands, small

ORDERING = re.compile(
    r"wait|fence|arrive|sync|commit|release|barrier_init|end_turn|"
    r"(named|cluster)_barrier|share_barriers|ring.share|_show_to_tma|drain|finish|free|dealloc"
)
_RESULTS = "r_acc =", "r_scores =", "r_out ="
VERSIONS = ["v0_tiled", *HOPPER]
PERSISTENT = ["v5", "v6"]
parsed = cache(ast.parse)


def reachable(sources, blackwell=False):
    """The kernel, and each function and method of the parts that it leads to, with its module."""
    functions, methods = {}, {}
    for module, text in sources.items():
        if module.endswith("parts.tensor_memory") and not blackwell:
            continue  # the staged store mentions it, for the other kind of accumulator
        for node in parsed(text).body:
            if isinstance(node, ast.FunctionDef):
                functions[node.name] = module, node
            elif isinstance(node, ast.ClassDef):
                body = [x for x in node.body if isinstance(x, ast.FunctionDef)]
                methods |= {(node.name, x.name): (module, x) for x in body}
    names, found = {"kernel", "__init__"}, []
    while True:
        now = [value for name, value in functions.items() if name in names]
        now += [value for key, value in methods.items() if set(key) <= names]
        if len(now) == len(found):
            return found
        found = now
        for node in (child for _, function in found for child in ast.walk(function)):
            names.add(getattr(node, "id", None) or getattr(node, "attr", None))


def ordering_calls(function):
    for node in ast.walk(function):
        call = getattr(node, "value", None)
        orders = isinstance(call, ast.Call) and ORDERING.search(ast.unparse(call.func))
        if orders and (isinstance(node, ast.Expr) or ast.unparse(node).startswith(_RESULTS)):
            yield node, ast.unparse(call.func)


def without(sources, module, node):
    lines = sources[module].splitlines()
    lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass"]
    return sources | {module: "\n".join(lines)}


def deletions():
    seen = set()
    for name in *VERSIONS, *PERSISTENT:
        for module, function in reachable(sources_of(small(name))):
            if name in PERSISTENT and (module, function.lineno) in seen:
                continue  # they are slow to simulate, so only what is new in them is tried
            seen.add((module, function.lineno))
            for node, callee in ordering_calls(function):
                label = f"{name}-{function.name}:{node.lineno}-{callee}"
                yield pytest.param(name, module, node, label, id=label)


def little(name, label):
    """V5's block and V6's cluster take two tiles each."""
    if name not in PERSISTENT:
        return small(name)
    sizes = {"blocks": 1} if name == "v5" else {"blocks": 2, "tile_n": 16}
    alone = {"cluster": 1} if label.endswith("-Pipeline.release") else {}
    return small(name, tile_m=64, stages=2, **sizes, **alone)


def problem(name):
    """One block or cluster, more steps than stages, and more slices than staging buffers."""
    shapes = {"v0_tiled": (4, 4, 8), "v5": (128, 48, 32), "v6": (128, 32, 32)}
    a, b = operands(*shapes.get(name, (128, 48, 16 * 7)))
    return a, b, np.zeros((len(a), b.shape[1]), np.float16)


@pytest.mark.parametrize(("name", "module", "node", "label"), list(deletions()))
def test_each_deletion_is_diagnosed_on_every_seed(name, module, node, label):
    mutant = with_sources(little(name, label), without(sources_of(small(name)), module, node))
    for seed in range(4):
        with pytest.raises(mb.KernelError, match=rf"(?s)in block .*{name}\w*\.py:\d+.*Fix: "):
            mb.simulate(mutant.launch(*problem(name)), seed=seed)


def test_the_deletions_reach_every_ordering_instruction():
    deleted = {case.id.rpartition("-")[2] for case in deletions()}
    assert deleted >= {
        *("cuda.syncthreads", "named_barrier", "sync_warpgroup", "pipe.release", "warpgroup_wait"),
        *("mbarrier_init", "mbarrier_wait", "mbarrier_arrive", "mbarrier_arrive_expect"),
        *("fence_mbarrier_init", "fence_proxy_async", "commit_stores", "wait_for_stores"),
        *("wgmma_fence", "wgmma_commit", "wgmma_wait"),
        *("share_barriers", "relaxed_cluster_barrier", "mbarrier_arrive_at"),
        *("pipe.drain", "finish_stores"),
    }


@pytest.mark.parametrize("name", ["v0", *VERSIONS])
def test_the_real_kernels_raise_nothing_under_many_schedules(name, pytestconfig):
    orders, schedules = set(), 24 if pytestconfig.getoption("slow") else 6
    for seed in range(schedules):
        a, b, c = problem("v0_tiled" if name == "v0" else name)
        orders.add(tuple(mb.simulate(small(name).launch(a, b, c), seed=seed).events))
        assert_same(c, exact(a, b))
    assert len(orders) > schedules // 2 or name.startswith("v0")


def blackwell_deletions():
    """Each part is tried in the first rung that has it; tensor memory's in each new protocol."""
    seen = set()
    for name in BLACKWELL:
        for module, function in reachable(sources_of(small(name)), blackwell=True):
            again = module.endswith("parts.tensor_memory") and name in ("b2", "b5")
            if again or (module, function.lineno) not in seen:
                seen.add((module, function.lineno))
                for node, callee in ordering_calls(function):
                    label = f"{name}-{function.name}:{node.lineno}-{callee}"
                    yield pytest.param(name, module, node, id=label)


def blackwell_launch(name, sources=None):
    """One block, which laps its ring and refills its staging buffers. B5's takes three tiles."""
    sizes = {"b1": {}, "b5": {"stages": 2, "blocks": 1}}.get(name, {"stages": 2})
    version = small(name, **sizes, tile_n=48 if name in ("b4", "b5") else 16)
    a, b = operands(8, version.cfg.tile_n * (3 if name == "b5" else 1), 48)
    c = np.zeros((8, b.shape[1]), np.float16)
    return (with_sources(version, sources) if sources else version).launch(a, b, c), c, exact(a, b)


@pytest.mark.parametrize(("name", "module", "node"), list(blackwell_deletions()))
def test_each_deletion_from_a_blackwell_rung_is_diagnosed(name, module, node):
    launch, *_ = blackwell_launch(name, without(sources_of(small(name)), module, node))
    for seed in range(2):
        with pytest.raises(mb.KernelError, match=rf"(?s)in block .*{name}\w*\.py:\d+.*Fix: "):
            mb.simulate(launch, seed=seed)


def test_blackwells_deletions_reach_what_is_new_in_it():
    cases = [case.id.split("-") for case in blackwell_deletions()]
    assert {name for name, *_ in cases} == set(BLACKWELL)
    assert {callee for *_, callee in cases} >= {
        *("tcgen05_fence_after", "tcgen05_fence_before", "tcgen05_wait_ld", "tcgen05_commit"),
        *("tcgen05_dealloc", "t_acc.free", "commit_products", "done.wait", "sums.release"),
    }


@pytest.mark.parametrize("name", BLACKWELL)
def test_the_blackwell_rungs_raise_nothing_under_many_schedules(name):
    orders = set()
    for seed in range(6):
        launch, got, want = blackwell_launch(name)
        orders.add(tuple(mb.simulate(launch, seed=seed).events))
        assert_same(got, want)
    assert len(orders) > 3


# The default kernel. In each form, one block or cluster takes several tiles, laps its ring and
# refills its staging buffers. A form is a Choice, (M, N, K), and the inputs' type.
FORMS = {
    "plain": (Choice(64, 80, late=False), (40, 160, 192), np.float16),
    "ping-pong": (Choice(64, 80, alternate=True), (64, 240, 192), np.float16),
    "clustered": (Choice(64, 80, "b", late=False), (128, 160, 192), np.float16),
    "deferred": (Choice(64, 80), (64, 160, 192), np.float16),
    "fp8": (Choice(64, 80), (64, 160, 384), mb.float8_e4m3fn),
}
SCALED = "scaled"  # the plain form, with a scale for each column
WIDE = "wide"  # the deferred form, with one slice more than can wait
BORROWED = "borrowed"  # a single tile, whose last step lies in the staging buffers
TRANSPOSED = "transposed"  # tf32 whose lines run across K, which goes through registers
WITH_C = "with c"  # the clustered form, with steps of c
TUNED = sources_with_parts(hopper, ring, loads, mainloop, epilogue, epilogue_inputs, scheduler)
# What only some forms issue. Calls that are not named here are deleted from every form.
ONLY_IN = {
    r"^load_ahead": [SCALED],
    r"^_take|^acquire:mbarrier_arrive_at": [WITH_C],
    r"^warpgroup_mma_registers|^_by_registers|_turn:named_barrier|^__init__:named": [TRANSPOSED],
    r"^store_deferred:": [WIDE],
    r"give_back": [BORROWED],
    r"^kernel:ring.drain|^drain|share_barriers|cluster_barrier|arrive_at": ["clustered"],
    r"^shared_barriers:fence": [],  # no copy signals ping-pong's barriers
    r"ping_pong\.|go_ahead|^shared_barriers|^arrive:": ["ping-pong"],
    r"^_afresh": ["fp8"],
    r"^clear_unloaded_rows|^warpgroup_mma:|^share:named_barrier": ["plain"],
    r"^make_barriers": ["plain", "clustered"],
    r"^_send|^_show_to_tma": ["plain", "deferred"],
    r"^finish:|^_step:warpgroup_wait": ["plain", "ping-pong", "clustered", "deferred"],
}


def tuned_deletions():
    for module, function in reachable(TUNED):
        calls = sorted(ordering_calls(function), key=lambda call: call[0].lineno)
        for i, (node, callee) in enumerate(calls):
            label = f"{function.name}:{callee}#{[x for _, x in calls[: i + 1]].count(callee)}"
            forms = next((x for words, x in ONLY_IN.items() if re.search(words, label)), FORMS)
            # A part is the same in every form, so one will do for it.
            for j, form in enumerate(forms if ".general." in module else list(forms)[:1]):
                marks = [pytest.mark.slow] * (j > 0)
                yield pytest.param(form, module, node, id=f"{form}-{label}", marks=marks)


@pytest.fixture
def tuned(monkeypatch):
    others = {
        SCALED: FORMS["plain"],
        WITH_C: FORMS["clustered"],
        WIDE: (Choice(64, 224), (64, 448, 64), np.float16),
        BORROWED: (Choice(128, 208), (128, 208, 640), np.float16),
        TRANSPOSED: (Choice(128, 16, late=False), (128, 16, 96), np.float32),
    }

    def make(form, sources):
        stages = 5 if form == BORROWED else 2  # so that a few steps lap the ring
        monkeypatch.setattr(work, "MOST_STAGES", stages)
        choice, (m, n, k), dtype = (FORMS | others)[form]
        orders, precision = ("FF", "tf32") if form == TRANSPOSED else ("CF", None)
        (a, b), c = operands(m, n, k, dtype, orders), np.zeros((m, n), np.float32)
        ones = np.broadcast_to(np.ones(n, np.float32), (m, n)) if form == SCALED else None
        terms = {"c": c, "beta": np.float32(1)} if form == WITH_C else {"scale_b": ones}
        problem = Problem(a, b, c, precision=precision, **terms).merged()
        launch = loader(sources)(hopper.__name__).launch(problem, Work.of(problem, 1), choice)
        assert (launch.args[2].stages.count, launch.blocks) == (stages, launch.cluster)
        assert bool(launch.args[-1].deferred_slices) == (form in ("deferred", WIDE, BORROWED))
        return launch, c, a.astype(np.float32) @ b.astype(np.float32)

    return make


@pytest.mark.parametrize(("form", "module", "node"), list(tuned_deletions()))
def test_each_deletion_from_the_default_kernel_is_diagnosed(tuned, form, module, node):
    launch, *_ = tuned(form, without(TUNED, module, node))
    for seed in range(4):
        with pytest.raises(mb.KernelError, match=r"(?s)in block .*hopper\.py:\d+.*Fix: "):
            mb.simulate(launch, seed=seed)


@pytest.mark.not_quick
@pytest.mark.parametrize("form", [*FORMS, SCALED, WIDE, BORROWED, TRANSPOSED, WITH_C])
def test_the_default_kernel_raises_nothing(tuned, form):
    for seed in range(4):
        launch, got, want = tuned(form, TUNED)
        mb.simulate(launch, seed=seed)
        assert_same(got, want)


def test_the_default_kernels_deletions_reach_what_is_new_in_it():
    deleted = {re.search(r"([\w]+)#", case.id)[1] for case in tuned_deletions()}
    assert deleted >= {
        *("wait_for_previous_kernel", "wait_for_turn", "end_turn", "share_barriers"),
        *("_wait_until_free", "drain"),
        *("named_barrier", "wait_for_buffers", "finish_stores", "fence_proxy_async", "release"),
    }


ATTENTION = {
    "a1": mb.configure("a1", tile_m=64, tile_n=16, stages=2),
    "a2": mb.configure("a2", tile_m=128, tile_n=16, stages=2, blocks=1),
}


def attention_deletions():
    """The two kernels, and each part that V5 and the rung before do not have."""
    seen = {(module, x.lineno) for module, x in reachable(sources_of(small("v5")))}
    seen |= {(module, x.lineno) for module, x in reachable(sources_of(small("v4")))}
    for name, version in ATTENTION.items():
        for module, function in reachable(sources_of(version)):
            if (module, function.lineno) not in seen:
                seen.add((module, function.lineno))
                for node, callee in ordering_calls(function):
                    label = f"{name}-{function.name}:{node.lineno}-{callee}"
                    yield pytest.param(name, module, node, id=label)


def attention_arrays(name):
    """One block, which laps its rings. A2's takes three heads, so its ring of queries too."""
    arrays = np.random.default_rng(0).normal(size=(4, 1 if name == "a1" else 3, 48, 64))
    return arrays.astype(np.float16)


@pytest.mark.parametrize(("name", "module", "node"), list(attention_deletions()))
def test_each_deletion_from_an_attention_rung_is_diagnosed(name, module, node):
    mutant = with_sources(ATTENTION[name], without(sources_of(ATTENTION[name]), module, node))
    with pytest.raises(mb.KernelError, match=rf"(?s)in block .*{name}\w*\.py:\d+.*Fix: "):
        mb.simulate(mutant.launch(*attention_arrays(name)), seed=node.lineno)


def test_attentions_deletions_reach_what_is_new_in_it():
    assert {case.id.rpartition("-")[2] for case in attention_deletions()} >= {
        *("wgmma_fence", "wgmma_commit", "warpgroup_wait", "q_landed.wait", "keys.wait"),
        *("queries.release", "keys.release", "values.release", "named_barrier_arrive"),
        *("ping_pong.wait_for_turn", "ping_pong.end_turn", "finish_stores"),
    }


@pytest.mark.not_quick
@pytest.mark.parametrize("name", ATTENTION)
def test_the_attention_rungs_raise_nothing_under_many_schedules(name):
    for seed in range(4):
        q, k, v, out = attention_arrays(name)
        mb.simulate(ATTENTION[name].launch(q, k, v, out), seed=seed)
        check_attention(out, q, k, v)

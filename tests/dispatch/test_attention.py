"""`mb.attention` and its two rungs, against float64."""

from itertools import product

import numpy as np
import pytest

import matmul_book as mb
import sass
from matmul_book import parts
from matmul_book.checking.attention import check_attention
from matmul_book.dispatch.attention import attend as default_path
from matmul_book.general import decoding
from matmul_book.simulator.run import launches_noted
from matmul_book.simulator.workspace import Workspace
from support import HALVES, on_both

RUNGS = ["a1", "a2"]


def normal(*shapes, dtype=mb.bfloat16, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def little(name, **more):
    """A few keys take several steps, and A2's blocks take several tiles each."""
    sizes = {"tile_m": 64} if name == "a1" else {"tile_m": 128, "blocks": 2}
    return mb.configure(name, **{"tile_n": 32, "stages": 2} | sizes | more)


def attend(q, k, v, version=None, backend="simulator", **options):
    out = mb.attention(q, k, v, version=version or little("a1"), backend=backend, **options)
    assert out.dtype == q.dtype
    check_attention(out, q, k, v, **options)
    return out


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", RUNGS)
def test_seeded_shapes(name, seed):
    rng = np.random.default_rng([seed, RUNGS.index(name)])
    queries, keys, depth = rng.integers(1, 200), rng.integers(1, 150), (64, 128)[seed // 3]
    shapes = (1 + seed % 2, queries, depth), *[(1, keys, depth)] * 2
    q, k, v = normal(*shapes, dtype=HALVES[seed // 2 % 2], seed=seed)
    attend(q, k, v, little(name), causal=seed % 3 > 0, scale=rng.uniform(0.05, 0.5))


@pytest.mark.not_quick
@pytest.mark.parametrize(("name", "depth"), list(product(RUNGS, (64, 128))))
def test_the_usual_tiles(name, depth):
    attend(*normal((200, depth), (260, depth), (260, depth)), name, causal=name == "a2")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "depth", "causal"), list(product(RUNGS, (64, 128), (False, True)))
)
def test_on_the_card_with_many_tiles_for_each_block(name, depth, causal):
    for heads, queries, keys in (1, 1, 1), (2, 1000, 1300), (70, 385, 300):
        shapes = (heads, queries, depth), *[(heads, keys, depth)] * 2
        attend(*normal(*shapes), name, "gpu", causal=causal)


@pytest.mark.gpu
def test_pytorchs_views_with_shared_heads_again_and_in_a_graph():
    torch = pytest.importorskip("torch")
    shapes = (2, 333, 8, 128), (2, 500, 2, 128), (2, 500, 2, 128)

    def check(out):
        check_attention(*(x.cpu().numpy() for x in (out, q, k, v)), causal=True)

    kept = []  # so that the second call, which is a replay, has other addresses
    for seed in range(2):
        arrays = normal(*shapes, dtype=np.float16, seed=seed)
        kept += (views := [torch.from_numpy(x).cuda().transpose(1, 2) for x in arrays])
        q, k, v = views
        check(mb.attention(q, k, v, causal=True))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mb.attention(q, k, v, causal=True)
    q.neg_()
    graph.replay()
    check(out)


@on_both
@pytest.mark.parametrize("dtype", HALVES)
def test_large_scores_stay_finite(backend, dtype):
    q, k, v = normal((6, 64), (150, 64), (150, 64), dtype=np.float32)
    q *= 10.0 ** np.arange(-1, 5)[:, None]
    q[-1], k = -abs(q[-1]), 1e4 * abs(k)  # the last row's scores are all far below zero
    attend(*(x.astype(dtype) for x in (q, k, v)), "a2", backend)


@pytest.mark.not_quick
def test_transposed_views_and_shared_heads_are_not_copied(monkeypatch):
    monkeypatch.delattr(Workspace, "empty")
    shapes = (2, 9, 4, 64), (1, 20, 2, 64), (2, 20, 2, 64), (2, 9, 4, 64)
    q, k, v, out = (x.swapaxes(1, 2) for x in normal(*shapes))
    assert mb.attention(q, k, v, out=out, version=little("a1"), backend="simulator") is out
    check_attention(out, q, k, v)


@pytest.mark.not_quick
def test_what_tma_cannot_address_is_copied_and_out_may_be_an_input():
    q, k, v = normal((70, 64), (40, 65), (64, 40))
    k, v = k[::-1, 1:], v.T
    want = attend(q, k, v)
    for out in np.zeros((64, 70), q.dtype).T, q:
        mb.attention(q, k, v, out=out, version=little("a1"), backend="simulator")
        assert np.array_equal(out, want)


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def seeded_call(seed, most_queries, most_keys, backend):
    """Any depth, mask, grouping and layout, through whichever kernel `attention` picks."""
    rng = np.random.default_rng(seed)
    batch, groups, size = rng.integers(1, 3), rng.integers(1, 3), one_of(rng, 1, 3)
    queries, keys = one_of(rng, 1, rng.integers(2, most_queries)), rng.integers(1, most_keys)
    depth, causal = 8 * rng.integers(1, 17), (False, True, "lower_right")[seed % 3]
    shapes = [(batch, queries, groups * size, depth)] * 2 + [(batch, keys, groups, depth)] * 2
    q, out, k, v = (x.swapaxes(1, 2) for x in normal(*shapes, seed=seed))
    if seed % 2:
        q, out = q.copy(), None
    check_attention(
        mb.attention(q, k, v, causal=causal, out=out, backend=backend), q, k, v, causal=causal
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_few_queries(seed):
    seeded_call(seed, 4, 300, "simulator")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_seeded_calls_on_the_card(seed):
    seeded_call(seed, (30, 700)[seed // 6], 5000, "gpu")


@pytest.mark.not_quick
@on_both
def test_more_splits_than_are_combined_at_once_give_the_same_bits_each_time(backend):
    q, k, v = normal((2, 1, 8), (1, 2200, 8), (1, 2200, 8))
    k[:, :600, 0], q[..., 0] = -np.inf, 1  # whole splits have no weight
    first = mb.attention(q, k, v, backend=backend)
    check_attention(first, q, k, v)
    for _ in range(20 if backend == "gpu" else 0):
        assert mb.attention(q, k, v, backend=backend).tobytes() == first.tobytes()


@on_both
@pytest.mark.parametrize("name", [*RUNGS, None])
def test_a_query_with_no_weight_gives_zeros(name, backend):
    """70 keys of padding, so some rows have no weight at all, and others none in two tiles."""
    q, k, v = normal((30, 64), (90, 64), (90, 64))
    q[:, 0], k[:70, 0] = 1, -np.inf
    out = mb.attention(
        q, k, v, causal="lower_right", version=name and little(name), backend=backend
    )
    check_attention(out, q, k, v, causal="lower_right")
    assert not out[:10].any()
    assert out[10:].any(axis=1).all()


@pytest.mark.parametrize("name", RUNGS)
def test_lower_right_with_more_queries_than_keys_at_an_odd_depth(name):
    out = attend(*normal((170, 24), (35, 24), (35, 24)), little(name), causal="lower_right")
    assert not out[:135].any()


def test_empty_arrays():
    q, nothing = normal((2, 3, 64), (2, 0, 64))
    assert mb.attention(nothing, q, q, backend="simulator").shape == (2, 0, 64)
    assert not mb.attention(q, nothing, nothing, out=q, backend="simulator").any()


@pytest.mark.not_quick
def test_a2_skips_tiles_that_are_wholly_masked():
    def loads(name):
        version = mb.configure(name, tile_m=128)
        trace = mb.simulate(version.launch(*normal(*[(256, 64)] * 4), causal=True))
        return sum(x.kind == "load" and x.target.startswith("s_k") for x in trace.events)

    assert (loads("a1"), loads("a2")) == (4, 3)


@pytest.mark.parametrize("causal", [False, True])
def test_the_schedule_hands_out_each_tile_once(causal, monkeypatch):
    monkeypatch.setattr(parts.attention, "fast_divmod", lambda n, by: divmod(n, by.value))
    monkeypatch.setattr(parts.attention, "select", lambda test, x, y: x if test else y)
    for heads, tiles, blocks in product((1, 3, 16), (1, 2, 5, 8), (1, 4, 132)):
        cfg = mb.configure("a2", blocks=blocks).cfg.fitted(128)
        schedule = parts.QuerySchedule(np.empty((heads, 128 * tiles - 1, 0)), causal, cfg)
        taken = [
            schedule.tile_of(block, i)
            for block in range(schedule.blocks)
            for i in range(schedule.count(block))
        ]
        assert sorted(taken) == list(product(range(heads), range(0, 128 * tiles, 128)))
        assert schedule.blocks <= blocks
        if heads * tiles <= blocks:
            assert schedule.blocks == heads * tiles
            continue
        for (_, row), (_, other) in zip(taken[::2], taken[1::2], strict=False) if causal else ():
            assert row + other == 128 * (tiles - 1)  # every pair costs the same


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": ones(4, 5, 64, dtype=np.float32)}, "takes float16 or bfloat16"),
        ({"v": ones(2, 7, 64, dtype=mb.bfloat16)}, "but v is bfloat16"),
        ({"k": [1]}, "k must be a NumPy"),
        ({"k": ones(64)}, "k must have shape"),
        ({"v": ones(2, 7, 128)}, "v has depth 128"),
        *(
            (dict.fromkeys(("q", "k", "v", "out"), ones(5, depth)), "a multiple of 8, up to 128")
            for depth in (0, 36, 136)
        ),
        ({"causal": "upper_left"}, "or \"lower_right\", not 'upper_left'"),
        ({"v": ones(2, 8, 64)}, "same heads and length"),
        (dict.fromkeys("kv", ones(3, 7, 64)), "3 heads do not divide"),
        ({"k": ones(2, 2, 7, 64), "v": ones(3, 2, 7, 64)}, "do not broadcast"),
        ({"out": ones(4, 6, 64)}, "out has shape"),
        ({"out": np.broadcast_to(ones(64), (4, 5, 64))}, "read-only"),
        ({"causal": ones(5, 7)}, "causal must be True or False"),
        *(({"scale": x}, "scale must be positive") for x in (0, -1, np.nan, np.inf)),
        ({"scale": "1"}, "scale must be a real number"),
        ({"version": "v4"}, "versions are a1 and a2"),
        ({"version": mb.configure("a2", tile_n=256)}, "registers a thread"),
        ({"version": mb.configure("a1", stages=9)}, "bytes of shared memory"),
        ({"backend": "cpu"}, "backend must be"),
        (dict.fromkeys("kv", np.broadcast_to(ones(64), (2, 10**6, 64))), "too big"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(change, words):
    usual = {"q": ones(4, 5, 64), "k": ones(2, 7, 64), "v": 2 * ones(2, 7, 64)}
    given = usual | {"out": ones(4, 5, 64), "backend": "simulator"} | change
    with pytest.raises((TypeError, ValueError), match=words):
        mb.attention(**given)
    assert (given["out"] == 1).all()


def test_matmul_refuses_these_rungs():
    with pytest.raises(ValueError, match="version of attention"):
        mb.matmul(ones(8, 8), ones(8, 8), version="a1")


@pytest.mark.parametrize("wrong", [{"causal": True}, {"scale": 0.14}, {"k": slice(-1)}])
def test_the_check_sees_a_mask_a_scale_and_a_lost_key(wrong):
    q, k, v = normal((8, 64), (300, 64), (300, 64))
    out, options = attend(q, k, v, mb.configure("a1", tile_m=64)), dict(wrong)
    keys = options.pop("k", slice(None))
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_attention(out, q, k[keys], v[keys], **options)


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("name", "depth", "causal"), list(product(RUNGS, (64, 128), (False, True)))
)
def test_no_spills_no_serialised_wgmma_and_no_register_touched_in_flight(name, depth, causal):
    arrays = np.zeros((4, 1, 256, depth), mb.bfloat16)
    report = mb.compile_report(mb.configure(name).launch(*arrays, causal))
    assert (report.spill_bytes, report.stack_bytes, report.warnings) == (0, 0, ())
    assert sass.hazards(report.cubin) == []


def planned(q, k, causal=False):
    """The default path's first launch of attention."""
    with launches_noted() as launches:
        default_path(Workspace(), None, [q, k, k], np.empty_like(q), causal, 1.0)
    return launches[0]


def splits_of(launch):
    return launch.grid[1] if launch.kernel is decoding.attend else 0


@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "keys", "depth", "splits"),
    [
        (32, 8, 1, 8192, 128, range(8, 17)),
        (4096, 1024, 1, 2048, 128, [1]),  # the card is full without them
        (1, 1, 38, 46, 96, [1]),
        (4, 4, 241, 1054, 96, range(4, 17)),
        (4, 4, 1883, 1883, 32, [3, 4]),  # more of these blocks fit a multiprocessor
        (128, 16, 38, 12656, 64, range(3, 10)),  # stacked, the heads fill their tiles
        (2, 2, 6953, 6953, 128, [0]),
        *((32, 32, 2**17, 2**17, depth, [0]) for depth in (32, 64, 96, 128)),
    ],
)
def test_the_keys_are_split_where_a2_would_waste_the_card(
    heads, key_heads, queries, keys, depth, splits
):
    shapes = (heads, queries, depth), (key_heads, keys, depth)
    assert splits_of(planned(*(np.empty(x, np.float16) for x in shapes))) in splits


def test_heads_that_cannot_be_stacked_where_they_lie_are_not_copied_for_a_small_gain():
    q, k = np.empty((1, 8, 94, 64), np.float16), np.empty((1, 1, 94, 64), np.float16)
    assert splits_of(planned(q, k)) == 1
    by_token = np.empty((1, 94, 8, 64), np.float16).swapaxes(1, 2)
    assert planned(by_token, k).kernel is mb.configure("a2").kernel


def test_no_split_is_given_keys_that_every_query_is_masked_from():
    q, k = np.empty((2, 64), np.float16), np.empty((8192, 64), np.float16)
    assert splits_of(planned(q, k, causal=True)) == 1


@pytest.mark.parametrize(("length", "tile_m"), [(1024, 128), (8192, 192)])
def test_a_short_causal_sequence_gets_the_shorter_tile(length, tile_m):
    q = np.empty((16, 12, length, 64), np.float16)
    assert planned(q, q, causal=True).args[-1].tile_m == tile_m


@pytest.mark.not_quick
@on_both
@pytest.mark.parametrize("causal", [False, True, "lower_right"])
def test_split_keys_serve_several_tiles_of_queries_under_each_mask(causal, backend):
    queries, keys = (330, 330) if causal is True else (70, 330)
    q, k, v = normal((1 + (queries < keys), queries, 16), *[(1, keys, 16)] * 2)
    assert splits_of(planned(q, k, causal)) > 1
    check_attention(mb.attention(q, k, v, causal=causal, backend=backend), q, k, v, causal=causal)

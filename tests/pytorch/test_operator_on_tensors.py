"""`mb.operator` on tensors: on a stand-in for the GPU, and on a real one."""

import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import matmul_book as mb
from dispatch import stand_in
from dispatch.test_operator import added, scale, scaling
from matmul_book.dispatch import autotune, replay
from matmul_book.gpu import libraries

torch = pytest.importorskip("torch")


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.compiler),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    if request.param == "cpu":
        stand_in.install(monkeypatch).runs = True
        (library := stand_in.PyTorch()).owns(None)
        monkeypatch.setitem(libraries._BY_CLASS, torch.Tensor, library)
    return request.param


def counting(device, size=4):
    return torch.arange(1.0, size + 1, device=device)


def adding(x, y):
    return mb.Launch(added, 1, len(x), (x, y))


def through_scratch(x, y):
    between = torch.empty(8, device=x.device)[4:]
    return scaling(x, between, 2), scaling(between, y)


def into_zeros(x, y):
    total = torch.zeros_like(x)
    y.zero_()
    return adding(x, total), adding(x, total), adding(total, y)


def in_halves(x, y):
    assert x.dtype == torch.float32
    return [
        scaling(*pair, 2) for pair in zip(x.view(2, -1), y.reshape(2, 2).contiguous(), strict=True)
    ]


def three_calls(operator, device):
    pairs = [(i * counting(device), torch.full((4,), 7.0, device=device)) for i in (1, 2, 3)]
    return [(operator(x, y) / counting(device)).unique().item() for x, y in pairs]


@pytest.mark.parametrize("function", [through_scratch, into_zeros, in_halves])
def test_what_is_replayed(function, device, monkeypatch):
    mine = mb.operator(writes="y")(function)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert three_calls(mine, device) == [2, 4, 6]
    monkeypatch.setattr(mine, "_perform", None)
    assert three_calls(mine, device) == [2, 4, 6]


def by_hand(x, y):
    mb.run(scaling(x, y))
    return adding(x, y)


@pytest.mark.parametrize(
    ("function", "factors", "reason"),
    [
        (lambda x, y: scaling(x, y, x[0].item()), [1, 4, 9], "PyTorch's item"),
        (lambda x, y: scaling(x, y, x.tolist()[0]), [1, 4, 9], "PyTorch's tolist"),
        (lambda x, y: scaling(x, y, 2 if x.data_ptr() else 0), [2, 4, 6], "PyTorch's data_ptr"),
        (lambda x, y: scaling(x * 2, y), [2, 4, 6], "PyTorch's mul"),
        (lambda x, y: scaling(x[[0, 1, 2, 3]], y), [1, 2, 3], "__getitem__ makes a copy"),
        (lambda x, y: adding(x, y.copy_(x)), [2, 4, 6], "PyTorch's copy_"),
        (by_hand, [2, 4, 6], "PyTorch's "),
    ],
)
def test_what_is_not_is_right_and_named(function, factors, reason, device):
    with pytest.warns(UserWarning, match=f"runs anew at every call.*{reason}"):
        assert three_calls(mb.operator(writes="y")(function), device) == factors


def test_a_size_that_is_in_a_tensor(device):
    mine = mb.operator(writes="y")(lambda x, y, n: scaling(x[:n], y))
    arrays = [
        (counting(device), counting(device) * 0, torch.tensor(n, device=device)) for n in (1, 3)
    ]
    with pytest.warns(UserWarning, match="runs anew"):
        assert [mine(*each).tolist() for each in arrays] == [[1, 0, 0, 0], [1, 2, 3, 0]]


def test_pytorch_is_told_of_a_replays_write(device):
    x, y = counting(device), counting(device)
    scale(x, y)
    before = x._version, y._version
    scale(x, y)
    assert (x._version, y._version) == (before[0], before[1] + 1)
    with pytest.raises(ValueError, match="x requires gradients"):
        scale(x.requires_grad_(), y)


@pytest.mark.parametrize("shape", [(), (3,), (2, 0, 3)])
def test_new_tensors_have_their_own_type_and_size_whatever_they_are_made_beside(shape):
    library, half, single = stand_in.PyTorch(), torch.ones(1).half(), torch.ones(1)
    make = library.maker(single, shape, np.dtype(np.float32))
    for like in half, single:
        assert (make(like).shape, make(like).dtype) == (shape, torch.float32)
        assert 7 <= library.scratch(like, 7)[1].nbytes <= 8


on_either = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@mb.operator(writes="y")
def shifted(x, y, start, factor, sign="+"):
    return scaling(x[start:], y, factor if sign == "+" else -factor)


@on_either
def test_one_graph_serves_every_length(where, compiled):
    def function(x, factor):
        y = x.new_zeros(2, len(x))
        shifted(x + 1, y[1], len(x) // 2, factor, sign="-")
        return y.sum(0)

    whole, graphs = compiled(function, dynamic=True)
    for size in 4, 6:
        x = counting(where, size)
        assert whole(x, 0.5).tolist() == (-0.5 * (x[size // 2 :] + 1)).tolist() + [0] * (size // 2)
    assert len(graphs) == 1


def test_a_graph_refuses_a_captured_tensor(compiled):
    table = counting("cpu")
    mine = mb.operator(writes="y")(lambda y: scaling(table.numpy(), y))
    with pytest.raises(TypeError, match=r"uses the array table, of which torch\.compile"):
        compiled(lambda y: mine(y))[0](counting("cpu"))


@dataclass(frozen=True)
class Repeats:
    count: int


def slowly(x, y, cfg):
    if cfg.count < 0:
        raise ValueError("too few")
    return [adding(x, y), *[scaling(y, y)] * cfg.count]


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.mark.parametrize("name", ["torch", "cupy", "numpy"])
    def test_tuning_picks_the_fastest_spoils_nothing_and_is_kept(self, name, monkeypatch, tmp_path):
        def arrays():
            make = torch.tensor if name == "torch" else pytest.importorskip(name).asarray
            return [
                make(np.ones(4, "f4"), **{"device": "cuda"} if name == "torch" else {})
                for _ in "xy"
            ]

        monkeypatch.setenv("MATMUL_BOOK_CACHE", str(tmp_path))
        monkeypatch.setattr(autotune, "_picks", {})
        configs = [Repeats(20), Repeats(-1), Repeats(0), Repeats(10)]
        mine = mb.operator(writes="y", configs=configs)(slowly)
        with pytest.warns(UserWarning, match=r"Repeats\(count=-1\) is left out.*too few"):
            assert mine(*arrays()).tolist() == [2] * 4
        monkeypatch.setattr(autotune, "_picks", {})
        monkeypatch.setattr(autotune, "_times", None)
        assert mb.operator(writes="y", configs=configs)(slowly).pick(*arrays()) == Repeats(0)

    @pytest.mark.parametrize("function", [through_scratch, into_zeros])
    @pytest.mark.parametrize("warm", [True, False])
    def test_a_cuda_graph(self, function, warm):
        mine, x, y = mb.operator(writes="y")(function), counting("cuda"), counting("cuda")
        mine(x, y)
        if not warm:
            replay.forget()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            mine(x, y)
        for factor in -2, 2:
            x.neg_()
            graph.replay()
            assert torch.equal(y, factor * counting("cuda"))

    def test_it_is_replayed_inside_inductors_code(self, monkeypatch):
        mine = mb.operator(writes="y")(through_scratch)
        whole = torch.compile(lambda x: mine(x + 1, torch.empty_like(x)) - 1, fullgraph=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*runs anew")
            assert whole(counting("cuda")).tolist() == [3, 5, 7, 9]
        torch.compiler.reset()

    def test_tensor_maps_of_views(self):
        v4 = mb.configure("v4")
        mine = mb.operator(writes="c")(lambda a, b, c: v4.launch(mb.padded(a[:, 64:]), b.T, c))
        with warnings.catch_warnings(action="error", category=UserWarning):
            for a, b, c in torch.randn(3, 3, 192, 192, device="cuda").half():
                mb.check(mine(a, b[:, :128], c), a[:, 64:], b[:, :128].T)

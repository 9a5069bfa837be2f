"""`matmul_book.nn`, on tensors in the CPU's memory. Small integers make every sum exact."""

import copy
import pickle
import re

import pytest

from support import ROOT

torch = pytest.importorskip("torch")
nn = pytest.importorskip("matmul_book.nn")
F = torch.nn.functional


def integers(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randint(-2, 3, shape, device=device).to(dtype).requires_grad_()


def with_gradients(function, *inputs):
    result = function(*inputs)
    slopes = (torch.arange(result.numel(), device=result.device) % 3 - 1).view(result.shape)
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    return result, *torch.autograd.grad(result, wanted, slopes.to(result.dtype))


def assert_as_pytorch(function, *inputs):
    ours, theirs = with_gradients(function, *inputs), with_gradients(F.linear, *inputs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def small_model():
    layers = torch.nn.Linear(16, 8), torch.nn.ReLU(inplace=True), torch.nn.Linear(8, 16, bias=False)
    model = torch.nn.Sequential(*layers)
    for parameter in model.parameters():
        parameter.data = integers(*parameter.shape, dtype=torch.float32).detach().sign()
    return model


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("leading", "n", "k", "dtype"),
    [
        ((2, 3), 9, 5, torch.bfloat16),
        ((), 8, 16, torch.float16),
        ((3,), 4, 5, torch.float32),
        ((3,), 4, 5, torch.float64),
        ((2, 0), 8, 8, torch.bfloat16),
        ((2, 3), 8, 0, torch.bfloat16),
    ],
)
def test_the_result_and_the_gradients(leading, n, k, dtype):
    shapes = (*leading, k), (n, k), (n,)
    assert_as_pytorch(nn.linear, *(integers(*shape, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_each_product_is_ours_and_none_is_made_for_a_frozen_factor(frozen, products):
    inputs = [integers(8, 8).requires_grad_(i != frozen) for i in range(2)]
    with products() as seen:
        nn.linear(*inputs).sum().backward()  # whose slopes have strides of 0
    assert seen == ["matmul_book.linear"] * (3 if frozen is None else 2)
    for x, other in zip(inputs, inputs[::-1], strict=True):
        assert not x.requires_grad or torch.equal(x.grad, other.sum(0).expand(8, 8))


@pytest.mark.parametrize("leading", [(3,), (2, 3)])
def test_going_round_the_operator_changes_nothing(leading, monkeypatch):
    monkeypatch.setattr(nn, "_is_unwatched", lambda _: True)
    monkeypatch.setattr(nn, "_linear", None)
    x, weight, bias = integers(*leading, 8), integers(8, 8), integers(8)
    assert_as_pytorch(nn.linear, x, weight, bias)
    with torch.no_grad():
        assert torch.equal(nn.linear(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("unwatched", [False, True])
def test_gradients_of_gradients(unwatched, monkeypatch):
    monkeypatch.setattr(nn, "_is_unwatched", lambda _: unwatched)
    x, weight = integers(3, 8), integers(8, 8)

    def second(linear):
        (slope,) = torch.autograd.grad(linear(x, weight).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    assert torch.equal(second(nn.linear), second(F.linear))


def test_forward_mode_gradients_are_refused_and_not_lost():
    x = integers(8, 8).detach()
    with pytest.raises(NotImplementedError, match="weight has a forward-mode gradient"):
        torch.func.jvp(lambda weight: nn.linear(x, weight), (x,), (x,))


@pytest.mark.parametrize(
    ("dtype", "lowered"), [(torch.float32, torch.float16), (torch.float64, torch.bfloat16)]
)
def test_autocast(dtype, lowered):
    with torch.autocast("cpu", lowered):
        assert_as_pytorch(nn.linear, *(integers(*s, dtype=dtype) for s in ((3, 8), (8, 8), (8,))))


def test_float32_is_rounded_to_tf32_only_if_pytorch_may():
    x, weight = torch.full((1, 8), 1 + 2**-15), torch.eye(8)
    assert torch.equal(nn.linear(x, weight), x)
    torch.set_float32_matmul_precision("high")
    try:
        assert torch.equal(nn.linear(x, weight), torch.ones(1, 8))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_opcheck():
    inputs = integers(3, 8), integers(16, 8), integers(16)
    report = torch.library.opcheck(torch.ops.matmul_book.linear.default, inputs)
    assert set(report.values()) == {"SUCCESS"}


def test_one_graph_trains_a_model_at_every_length_under_autocast(compiled):
    theirs = small_model()
    ours, graphs = compiled(nn.replace_linears(copy.deepcopy(theirs)), dynamic=True)
    for length in 3, 5:
        x = integers(2, length, 16, dtype=torch.float32)
        with torch.autocast("cpu", torch.bfloat16):
            results = ours(x), theirs(x)
        torch.testing.assert_close(*results, rtol=0, atol=0)
        sum(results).sum().backward()
    gradients = ([x.grad for x in model.parameters()] for model in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert graphs == [["matmul_book.linear"] * 2, ["matmul_book.linear"] * 4]


def test_replacing_changes_nothing_but_who_multiplies(products):
    model, calls, x = small_model(), [], integers(2, 3, 16, dtype=torch.float32)
    model.append(model[0])
    model[2].register_forward_hook(lambda *_: calls.append("hook"))
    parameters, state, expected = (
        list(model.parameters()),
        copy.deepcopy(model.state_dict()),
        model(x),
    )
    assert nn.replace_linears(nn.replace_linears(model)) is model
    with products() as seen:
        assert torch.equal(model(x), expected)
    assert (seen, calls) == (["matmul_book.linear"] * 3, ["hook"] * 2)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert type(pickle.loads(pickle.dumps(model[0]))) is nn.Linear
    assert "matmul_book.nn.Linear(in_features=16" in repr(model)


def test_flops_are_counted_as_pytorchs():
    def flops(model):
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            model(integers(2, 3, 16, dtype=torch.float32)).sum().backward()
        return counter.get_total_flops()

    assert flops(nn.replace_linears(small_model())) == flops(small_model()) == 6 * 2 * 6 * 16 * 8


def test_a_model_survives_torch_fx(products):
    model, x = small_model(), integers(2, 3, 16, dtype=torch.float32)
    expected, traced = model(x), torch.fx.symbolic_trace(nn.replace_linears(model))
    with products() as seen:
        assert torch.equal(traced(x), expected)
    assert seen == ["matmul_book.linear"] * 2


def test_layers_that_cannot_be_replaced_are_named():
    patched, attention = torch.nn.Linear(8, 8), torch.nn.MultiheadAttention(8, 1)
    patched.forward = lambda x: x
    model = torch.nn.ModuleDict({"patched": patched, "attention": attention})
    with pytest.warns(UserWarning, match=r"still computes them: patched \(.*attention\.out_proj"):
        nn.replace_linears(model)
    assert not any(isinstance(layer, nn.Linear) for layer in model.modules())
    assert type(nn.replace_linears(torch.nn.Linear(8, 8))) is nn.Linear
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not OrderedDict"):
        nn.replace_linears(model.state_dict())


def test_a_model_on_the_meta_device_gives_shapes():
    assert nn.Linear(8, 3, device="meta")(torch.empty(2, 5, 8, device="meta")).shape == (2, 5, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a tensor, not list"),
        ({"input": torch.ones(())}, ValueError, "input is a single number"),
        ({"input": torch.ones(2, 8).long()}, TypeError, "input is torch.int64, and linear takes"),
        ({"weight": torch.ones(4, 8).half()}, TypeError, "but weight is torch.float16"),
        ({"weight": torch.ones(8, 4)}, ValueError, "must have shape (N, 8), not (8, 4)"),
        ({"weight": torch.ones(4, 8, device="meta")}, ValueError, "on cpu but weight is on meta"),
        ({"bias": torch.ones(2, 1)}, ValueError, "bias must have shape (4,), not (2, 1)"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        nn.linear(**{"input": torch.ones(2, 8), "weight": torch.ones(4, 8)} | change)


def test_the_example_in_the_reference(products):
    page, names = (ROOT / "book/reference/pytorch.md").read_text("utf-8"), {}
    with products() as seen:
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert seen == ["matmul_book.linear"] * 5
    assert all(x.grad.any() for x in names["model"].parameters())


@pytest.mark.gpu
def test_the_references_fused_layer_has_pytorchs_gradients():
    page, names = (ROOT / "book/reference/pytorch.md").read_text("utf-8"), {}
    exec(re.search(r"(?s)A fused layer.*?```python\n(.*?)```", page)[1], names)
    inputs = [integers(*s, dtype=torch.float32, device="cuda") for s in ((32, 64), (48, 64), (48,))]
    got = with_gradients(names["Fused"].apply, *inputs)
    want = with_gradients(lambda x, w, bias: (x @ w.T + bias).relu() ** 2, *inputs)
    torch.testing.assert_close(got, want)


@pytest.mark.gpu
def test_on_a_gpu_plain_captured_and_compiled(compiled):
    """Every step has the same types and strides, so that few kernels are compiled."""
    inputs = [
        integers(*s, dtype=torch.float32, device="cuda") for s in ((2, 32, 64), (64, 64), (64,))
    ]
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            assert_as_pytorch(nn.linear, *inputs)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                captured = [x.detach() for x in with_gradients(nn.linear, *inputs)]
            inputs[0].detach().neg_()
            graph.replay()
            torch.testing.assert_close(captured, with_gradients(F.linear, *inputs), rtol=0, atol=0)
        torch.cuda.synchronize()
        function, graphs = compiled(nn.linear, dynamic=True)
        assert_as_pytorch(function, *inputs)
    assert graphs == [["matmul_book.linear"], ["matmul_book.linear"] * 2]


@pytest.mark.gpu
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (8, 1), (0,)])
def test_on_a_gpu_with_no_operator(leading, monkeypatch):
    x, weight, bias = (integers(*s, device="cuda") for s in ((*leading, 64), (64, 64), (64,)))
    monkeypatch.setattr(nn, "_linear", None)
    for _ in "planned", "replayed":
        assert_as_pytorch(nn.linear, x, weight, bias)
        with torch.no_grad():
            for each in x, x.transpose(0, -2 if leading else 0):
                assert torch.equal(nn.linear(each, weight, bias), F.linear(each, weight, bias))
    with torch.no_grad(), pytest.raises(TypeError, match=r"but bias is torch\.float32"):
        nn.linear(x, weight, bias.float())


@pytest.mark.gpu
def test_on_a_gpu_whoever_watches_sees_the_operator(products):
    x = integers(8, 8, device="cuda").detach()
    nn.linear(x, x)
    with products() as seen:
        nn.linear(x, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        nn.linear(x, x)
    assert seen == ["matmul_book.linear"]
    assert "matmul_book::linear" in [event.name for event in profile.events()]

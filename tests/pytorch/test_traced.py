"""`gemm` and `matmul` under torch.compile. Small integers make every sum exact."""

import inspect

import numpy as np
import pytest

import matmul_book as mb

torch = pytest.importorskip("torch")

WEIGHT = torch.ones(8, requires_grad=True)


def integers(*shape, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(device, dtype)


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_length(device, compiled):
    def layer(x, weight, bias):
        return 2 * mb.gemm(x, weight.T, bias=bias)

    function, graphs = compiled(layer, dynamic=True)
    weight, bias = integers(64, 64, device=device), integers(64, device=device)
    for length in 56, 64:
        x = integers(length, 64, device=device)
        assert_same(function(x, weight, bias), 2 * torch.addmm(bias, x, weight.T))
    assert graphs == [["matmul_book.gemm"]]


def test_tracing_does_not_walk_the_loaded_modules():
    """PyTorch 2.11 fails if a module is imported while it does."""
    names = []

    def note(guards):
        names.extend(guard.name for guard in guards)
        return [True] * len(guards)

    options = {"backend": "eager", "fullgraph": True, "options": {"guard_filter_fn": note}}
    torch.compile(lambda x: mb.matmul(x, x, version="v0"), **options)(integers(2, 2))
    torch.compiler.reset()
    assert names
    assert not [name for name in names if "sys.modules" in name]


def test_every_option_reaches_the_kernel(compiled):
    def fused(a, b, c, bias, scale, alpha):
        scales = {"scale_a": scale, "scale_b": 0.5}
        return mb.gemm(a, b, c, alpha=alpha, beta=3, bias=bias, activation="relu", **scales)

    a, b = integers(3, 16, dtype=torch.int8), integers(16, 8, dtype=torch.int8)
    c, bias, scale = (integers(*s, dtype=torch.float32) for s in ((3, 8), (8,), (3, 1)))
    function, _ = compiled(fused)
    for alpha in 2.0, -0.25:
        expected = (alpha * (scale * a) @ (0.5 * b) + 3 * c + bias).relu()
        assert_same(function(a, b, c, bias, scale, alpha), expected)


def test_out_may_be_an_input_and_the_result_may_be_wider(compiled):
    def twice(a, b):
        assert mb.gemm(a, b, a, beta=1, out=a) is a
        return mb.gemm(a, b, out_dtype=torch.float32)

    a, b = integers(3, 8), integers(8, 8)
    first = a @ b + a
    assert_same(compiled(twice)[0](a, b), first.float() @ b.float())
    assert_same(a, first)


@pytest.mark.parametrize(
    ("first", "second"), [((2, 1, 3, 8), (2, 8, 8)), ((8,), (2, 8, 3)), ((8,), (8,))]
)
def test_matmul_itself_with_batches_and_vectors(first, second, compiled):
    function, graphs = compiled(mb.matmul)
    a, b = integers(*first), integers(*second)
    assert_same(function(a, b, version="v0"), a @ b)
    assert graphs == [["matmul_book.matmul"]]


def test_inside_an_autograd_function(compiled):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(b)
            return mb.gemm(a, b)

        @staticmethod
        def backward(ctx, dy):
            return mb.gemm(dy, ctx.saved_tensors[0].T), None

    a, b = integers(3, 8).requires_grad_(), integers(8, 8)
    compiled(lambda a, b: Product.apply(a, b))[0](a, b).sum().backward()
    assert_same(a.grad, b.sum(1).expand(3, 8))


def test_what_no_operator_takes_runs_between_graphs(compiled):
    def squared(a):
        return mb.gemm(a, a, activation=lambda x: x * x)

    a = np.arange(9, dtype=np.float32).reshape(3, 3)
    assert (compiled(squared, fullgraph=False)[0](a) == (a @ a) ** 2).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: mb.gemm(x, x, activation=abs),
        lambda x: mb.gemm(x, x, bias=WEIGHT),
        lambda x: mb.gemm(x, x, out=x.new_empty(2, 8, 8)),
        lambda x: mb.matmul(x, x, out=x.float()),
    ],
    ids=["a function", "gradients", "out's shape", "out's type"],
)
def test_what_a_whole_graph_would_get_wrong_is_refused(call, compiled):
    with pytest.raises(RuntimeError, match="matmul_book: a graph holds only"):
        compiled(call)[0](integers(8, 8))


def test_bad_arguments_get_the_plain_calls_errors(compiled):
    with pytest.raises(ValueError, match="a is 3×8 and b is 3×8: a's columns must match b's rows"):
        compiled(mb.gemm)[0](integers(3, 8), integers(3, 8))


@pytest.mark.parametrize("name", ["gemm", "matmul", "attention"])
def test_no_option_is_left_out_of_the_graph(name, monkeypatch):
    from matmul_book.dispatch import traced

    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: True)
    monkeypatch.setattr(traced, name, lambda **given: given)
    given = {x: x for x in inspect.signature(getattr(mb, name)).parameters}
    assert getattr(mb, name)(**given) == given


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_at_two_lengths(device, compiled):
    def means(q, v):
        return mb.attention(0 * q, v, v, causal=True, scale=0.5) + 1

    function, graphs = compiled(means, dynamic=True)
    for length in 2, 3:
        q, v = integers(length, 64, device=device), 6 * integers(1, 5, 64, device=device)
        counts = torch.arange(1, length + 1, device=device)[:, None]
        assert_same(function(q, v), v[:, :length].cumsum(1) / counts + 1)
    assert graphs == [["matmul_book.attention"]]

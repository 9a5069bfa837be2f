"""A model of Llama 3 8B's shape but four blocks deep, with random weights.

`python -m matmul_book.authoring.llama pytorch` times it, and `ours` does so with its linear layers
replaced. Each prints a line of JSON, in seconds by the host's clock.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from matmul_book import nn
from matmul_book.dispatch.gemm.api import precompile

_PROMPTS, _LONGEST_PROMPT = 40, 2048
_CONTEXT, _BATCH, _TOKENS = 512, 8, 64  # for decoding
_TRAINING_TOKENS = 2048
_MOST_ERROR = 2**-5  # of the result's norm


class Sizes(NamedTuple):
    width: int = 4096
    hidden: int = 14336
    depth: int = 128  # of a head
    group: int = 4  # query heads for each key head
    blocks: int = 4


class Block(torch.nn.Module):
    """Attention and a gated MLP. It has no rotary embedding, which involves no matmul."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, hidden, self.depth, group, _ = sizes
        sides = [(width, x) for x in (width, width // group, width // group, width, hidden, hidden)]
        layers = (torch.nn.Linear(*x, bias=False) for x in (*sides, (hidden, width)))
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = layers
        self.before_attention, self.before_mlp = (torch.nn.RMSNorm(width) for _ in range(2))

    def forward(self, x: Any, past: Any = None) -> Any:
        """`past` has keys and values, whose last place this token takes."""
        y = self.before_attention(x)
        q, k, v = (
            f(y).unflatten(-1, (-1, self.depth)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        if past is not None:
            past[0, :, :, -1:], past[1, :, :, -1:] = k, v
            k, v = past
        y = functional.scaled_dot_product_attention(
            q, k, v, is_causal=past is None, enable_gqa=True
        )
        x = x + self.o(y.transpose(1, 2).flatten(2))
        y = self.before_mlp(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Model(torch.nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.blocks = torch.nn.ModuleList(Block(sizes) for _ in range(sizes.blocks))

    def forward(self, x: Any, past: Any = None) -> Any:
        for i, block in enumerate(self.blocks):
            x = block(x, None if past is None else past[i])
        return x


def _timed(work: Callable[..., Any], *args: Any) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work(*args)
    torch.cuda.synchronize()
    return float(f"{time.perf_counter() - start:.4g}")


def _usual(work: Callable[..., Any], *args: Any, turns: int = _TOKENS) -> float:
    return statistics.median(_timed(work, *args) for _ in range(turns))


def _prompts(model: Model, text: Any) -> dict[str, Any]:
    lengths = random.Random(0).sample(range(2, _LONGEST_PROMPT), _PROMPTS)
    new, again = ([_timed(model, text[:, :n]) for n in lengths] for _ in range(2))
    return {"lengths": lengths, "new_prompts": new, "known_prompts": again}


def _decoding(model: Model, sizes: Sizes, text: Any) -> dict[str, Any]:
    heads = sizes.width // sizes.depth // sizes.group
    past = text.new_empty((sizes.blocks, 2, _BATCH, heads, _CONTEXT, sizes.depth)).normal_()
    token, graph = text[0, :_BATCH, None], torch.cuda.CUDAGraph()
    found = {"first_token": _timed(model, token, past), "token": _usual(model, token, past)}
    with torch.cuda.graph(graph):
        model(token, past)
    return found | {"token_in_a_graph": _usual(graph.replay)}


def _training(model: Model, text: Any) -> dict[str, Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(text[:, :_TRAINING_TOKENS]).square().mean().backward()
        optimizer.step()

    return {"first_step": _timed(step), "step": _usual(step, turns=9)}


def _require_right(model: Model, sizes: Sizes, x: Any) -> None:
    """Against PyTorch's own layers."""
    with torch.device("meta"):
        plain = Model(sizes)
    plain.load_state_dict(model.state_dict(), assign=True)
    want = plain(x).float()
    if not (error := float((model(x) - want).norm() / want.norm())) < _MOST_ERROR:
        raise AssertionError(f"the model's result is off by {error:.2g} of its norm")


def measure(ours: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    sizes, found = Sizes(), dict[str, Any]()
    with torch.device("cuda"):
        model = Model(sizes).bfloat16()
        text = torch.randn(1, _LONGEST_PROMPT, sizes.width, dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN's would be planned anew at each length
        with torch.no_grad():
            if ours:
                weight = next(nn.replace_linears(model).parameters())
                found["precompile"] = _timed(precompile, text[0], weight.T)
            found |= _prompts(model, text) | _decoding(model, sizes, text)
        if ours:  # the gradients' products have their operands in other orders
            with torch.no_grad():
                pairs = (text[0], weight), (text[0].T, text[0])
                found["precompile_backward"] = sum(_timed(precompile, *pair) for pair in pairs)
        found |= _training(model, text)
        with torch.no_grad():
            _require_right(model, sizes, text[:, :_CONTEXT])
    return found


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1] == "ours")))

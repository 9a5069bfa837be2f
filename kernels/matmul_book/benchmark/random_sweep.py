"""Random calls of `gemm` and `attention`, timed beside PyTorch: a search for what is slowest."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from operator import methodcaller
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np

from matmul_book.benchmark import cublas, timing
from matmul_book.benchmark.cases import Case
from matmul_book.benchmark.results import Rows, Shape, name_shape
from matmul_book.benchmark.tables import markdown
from matmul_book.benchmark.timing import Regime
from matmul_book.dispatch import backends, replay
from matmul_book.dispatch.attention import attend, attention
from matmul_book.dispatch.gemm.api import compute, gemm
from matmul_book.dispatch.gemm.request import Request
from matmul_book.dispatch.workspaces import Unpoisoned
from matmul_book.general.tuning import Choice
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.hardware import HOPPER

# How many products of each format, and how far an element may be out, as a share of the largest.
_PRODUCTS = {
    "bfloat16": (14, 2**-6),
    "float16": (10, 2**-9),
    "float8_e4m3fn": (5, 2**-6),
    "int8": (5, 0),
    cublas.TF32: (5, 2**-8),
    "float32": (6, 2**-13),
    "float64": (5, 2**-32),  # cuBLAS's own GELU is out by 2**-38
}
_ATTENTIONS = {"attention": 12, "decoding": 10}
_LONGEST = 2e-3  # seconds for a call at its format's peak speed, roughly
_PEAKS = {"float32": 5e13, "float64": 5e13}
_MOST_ELEMENTS = 2**27  # in any one array
_MOST_SETS = 48  # so the smallest problems stay in L2, for both sides
_CHECKED_QUERIES = 16
_BETA = 0.5  # under 1, so that a c which is updated again and again stays finite
_OURS = "ours"
PEERS = {"cuDNN": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}  # PyTorch's kernels for attention


class WrongPeer(AssertionError):
    """Our result passed its check, and PyTorch's did not."""


class Contest(NamedTuple):
    sets: list[tuple[Any, ...]]  # each has the arguments of a call
    ways: dict[str, Callable[..., Any]]  # ours, and each of PyTorch's; they return the result
    check: Callable[[Any], None]  # of the first set's
    reset: Callable[[Any], Any] = timing.spoil  # readies that result for the next way


@dataclass(frozen=True)
class Product:
    kind: str  # a key of `cublas.FORMATS`
    case: Case

    @classmethod
    def of(cls, kind: str, shape: Shape, orders: str, count: int, epilogue: str) -> "Product":
        """`epilogue` is "", "bias", "c" (updated in place), or an activation to follow a bias."""
        options = {} if epilogue in ("", "bias", "c") else {"activation": epilogue}
        options |= {"precision": kind} if kind == cublas.TF32 else {}
        case = Case(None, shape, orders[1], cublas.FORMATS[kind].given, (count,) * (count > 1))
        bias, beta = epilogue not in ("", "c"), _BETA * (epilogue == "c")
        return cls(kind, replace(case, bias=bias, options=options, a_order=orders[0], beta=beta))

    @property
    def epilogue(self) -> str:
        x = self.case
        return str(x.options.get("activation", "bias" if x.bias else "c" if x.beta else ""))

    def __str__(self) -> str:
        x = self.case
        words = [f"{x.batch[0]} of" if x.batch else "", name_shape(x.shape), x.a_order + x.b_order]
        words += ["bias" if x.bias else "plus c" if x.beta else "", x.options.get("activation", "")]
        return " ".join(filter(None, words))

    def launches(self) -> list[Any]:
        return self.case.launches()

    def contest(self, torch: Any, choices: Sequence[Choice] = ()) -> Contest:
        """With `choices`, the tuned kernel takes part with each of them too, named by number."""
        x, (m, n, k), form = self.case, self.case.shape, cublas.FORMATS[self.kind]
        activation, tf32 = x.options.get("activation"), self.kind == cublas.TF32

        def matrix(rows: int, cols: int, order: str, dtype: str = form.given) -> Any:
            if order == "F":
                return matrix(cols, rows, "C", dtype).mT
            return _normal(torch, (*x.batch, rows, cols), dtype)

        a, b, c = matrix(m, k, x.a_order), matrix(k, n, x.b_order), matrix(m, n, "C", form.result)
        bias = _normal(torch, (n,), form.given) if x.bias else None
        want = a.double() @ b.double() + (0 if bias is None else bias.double())
        want += x.beta * c.double()
        plain = cublas.peer(torch, a.dtype, tf32)

        def theirs(a: Any, b: Any, out: Any) -> Any:
            if not self.epilogue:
                plain(a, b, out=out)
                return out
            with cublas.allowing_tf32(torch, tf32):
                if x.beta:
                    return out.addmm_(a, b, beta=x.beta)
                if not activation:
                    return torch.addmm(bias, a, b, out=out)
                return torch._addmm_activation(bias, a, b, use_gelu=activation != "relu", out=out)

        def ours(a: Any, b: Any, out: Any) -> Any:
            c = out if x.beta else None
            return gemm(a, b, c, beta=x.beta, bias=bias, out=out, backend="gpu", **x.options)

        def chosen(version: Unpoisoned, a: Any, b: Any, out: Any) -> Any:
            c, numbers = out if x.beta else None, (1, x.beta, None, None)
            call = replay.describe((a, b, bias, out), (version, str(self), self.kind), numbers)
            if not call or replay.repeat(call) is None:
                request = Request.of(a, b, out, c, bias, 1, x.beta, **x.options)
                compute(request, version, "gpu", call=call)
            return out

        if activation:
            gelu = partial(torch.nn.functional.gelu, approximate="tanh")
            want = want.relu() if activation == "relu" else gelu(want)
        check = timing.near(want, _PRODUCTS[self.kind][1])
        ways = {str(i): partial(chosen, Unpoisoned(each)) for i, each in enumerate(choices)}
        reset = methodcaller("copy_", c.clone()) if x.beta else timing.spoil
        return Contest(_copies(a, b, c), {_OURS: ours, "cuBLAS": theirs, **ways}, check, reset)


@dataclass(frozen=True)
class Attention:
    kind: str
    q: tuple[int, int, int, int]  # batch, heads, queries, head dimension
    kv: tuple[int, int, int, int]
    causal: bool | str
    dtype: str

    def __str__(self) -> str:
        (batch, heads, queries, depth), (_, shared, keys, _) = self.q, self.kv
        mask = {False: "", True: " causal", "lower_right": " lower_right"}[self.causal]
        return f"{batch} of {heads}/{shared} heads, {queries}×{keys}×{depth}{mask} {self.dtype}"

    def launches(self) -> list[Any]:
        from matmul_book.gpu.workspace import NotingWorkspace

        space = NotingWorkspace(backends.gpu_with(HOPPER))
        *inputs, out = (np.empty(x, self.dtype) for x in (self.q, self.kv, self.kv, self.q))
        attend(space, None, [*inputs], out, self.causal, 1.0)
        return space.launches

    def contest(self, torch: Any) -> Contest:
        q, k, v = (_normal(torch, x, self.dtype) for x in (self.q, self.kv, self.kv))
        rows, want = some_rows_of_attention(q, k, v, self.causal, _CHECKED_QUERIES)
        near = timing.near(want, 2**-6)
        ways: dict[str, Callable[..., Any]] = {
            _OURS: partial(attention, causal=self.causal, backend="gpu"),
            **{name: by_pytorch(name, self.causal, q, k) for name in PEERS},
        }
        return Contest(_copies(q, k, v), ways, lambda got: near(got[:, :, rows]))


def by_pytorch(peer: str, causal: bool | str, q: Any, k: Any) -> Callable[[Any, Any, Any], Any]:
    """`attention` by one of PEERS, for arrays of the same shapes as these."""
    choosing, masks = (import_module(f"torch.nn.attention{x}") for x in ("", ".bias"))
    sdpa = import_module("torch.nn.functional").scaled_dot_product_attention
    options = {"is_causal": causal is True, "enable_gqa": q.shape[1] > k.shape[1]}
    if causal == "lower_right":
        options["attn_mask"] = masks.causal_lower_right(q.shape[2], k.shape[2])

    def theirs(q: Any, k: Any, v: Any) -> Any:
        with choosing.sdpa_kernel(getattr(choosing.SDPBackend, PEERS[peer])):
            return sdpa(q, k, v, **options)

    return theirs


def some_rows_of_attention(q: Any, k: Any, v: Any, causal: bool | str, count: int) -> Any:
    """The numbers of `count` queries, and every head's results for them in float64."""
    (_, heads, queries, depth), (_, shared, keys, _), torch = (
        q.shape,
        k.shape,
        timing.import_torch(),
    )
    rows = torch.linspace(0, queries - 1, count, device=q.device).long()
    some = q[:, :, rows].double().unflatten(1, (shared, -1)).flatten(2, 3)
    scores = (some @ k.double().mT / depth**0.5).unflatten(2, (-1, count))
    if causal:
        last = rows[:, None] + (0 if causal is True else keys - queries)
        scores.masked_fill_(torch.arange(keys, device=q.device) > last, -math.inf)
    return rows, (scores.softmax(-1).flatten(2, 3) @ v.double()).view(len(q), heads, -1, depth)


def draw(seed: int) -> list[Product | Attention]:
    """The same kinds in the same numbers for every seed, with other shapes and options."""
    rng = random.Random(seed)
    products = [_product(rng, kind) for kind, (count, _) in _PRODUCTS.items() for _ in range(count)]
    return [*products, *(_attention(rng, x) for x, n in _ATTENTIONS.items() for _ in range(n))]


def between(rng: random.Random, low: int, high: int) -> int:
    """Each doubling is as likely as any other."""
    return round(low * (high / low) ** rng.random())


def _product(rng: random.Random, kind: str) -> Product:
    form, unit = cublas.FORMATS[kind], rng.choice((1, 8, 8, 8, 64, 64))
    is_byte = np.dtype(form.given).itemsize == 1  # cuBLAS takes these in one layout, and alone
    unit = max(unit, 16) if is_byte else unit
    m = between(rng, 17 if is_byte else 1, 16384)
    n, k = (round_up(between(rng, 32, high), unit) for high in (16384, 32768))
    if not is_byte and rng.random() < 0.2:  # a vector, an outer product, or nearly one
        tiny = between(rng, 1, 4)
        m, n, k = rng.choice([(tiny, n, k), (m, tiny, k), (m, n, tiny)])
    a_order, b_order = "CF" if is_byte else (rng.choice("CCCF"), rng.choice("CF"))
    extra = "" if is_byte else rng.choice(("", "", "", "batch", "bias", "relu", "gelu_tanh", "c"))
    count = between(rng, 2, 4096) if extra == "batch" else 1
    too_long = 2 * count * m * n * k > _LONGEST * _PEAKS.get(kind, 5e14)
    if too_long or count * max(m * k, k * n, m * n) > _MOST_ELEMENTS:
        return _product(rng, kind)
    return Product.of(kind, (m, n, k), a_order + b_order, count, "" if count > 1 else extra)


def _attention(rng: random.Random, kind: str) -> Attention:
    batch, shared = between(rng, 1, 64), rng.choice((1, 2, 4, 8, 8, 12, 16))
    heads, depth = shared * rng.choice((1, 1, 4, 8)), rng.choice((32, 64, 64, 80, 96, 128, 128))
    keys = between(rng, 128, 16384)
    if kind == "decoding":
        queries = rng.choice((1, 1, between(rng, 2, 32)))
        causal: bool | str = queries > 1 and "lower_right"
    else:
        causal = rng.choice((False, False, True, True, "lower_right"))
        queries = between(rng, 33, keys) if causal == "lower_right" else keys
    q, kv = (batch, heads, queries, depth), (batch, shared, keys, depth)
    if 4 * math.prod(q) * keys > _LONGEST * 5e14 or math.prod(max(q, kv, key=math.prod)) > (
        _MOST_ELEMENTS
    ):
        return _attention(rng, kind)
    return Attention(kind, q, kv, causal, rng.choice(("bfloat16", "float16")))


def _normal(torch: Any, shape: tuple[int, ...], dtype: str) -> Any:
    numbers = torch.randn(shape, device="cuda")
    return ((32 * numbers).clamp(-127, 127) if dtype == "int8" else numbers).to(
        getattr(torch, dtype)
    )


def _copies(*arrays: Any) -> list[tuple[Any, ...]]:
    """Enough to keep them out of L2, and at least a few calls to a graph."""
    count = min(_MOST_SETS, timing.count_sets(sum(x.nbytes for x in arrays), 0, 2**62))
    return [arrays, *(tuple(x.clone() for x in arrays) for _ in range(count - 1))]


def measure(calls: Sequence[Product | Attention]) -> Rows:
    """A row for each call, the worst first. `ratio` is PyTorch's best time over ours."""
    from matmul_book.gpu.compiler.compile import compile_all

    gpu, torch = backends.gpu_with(HOPPER), timing.import_torch()
    compile_all([x for call in calls for x in call.launches()], gpu.arch, progress=True)
    torch.manual_seed(0)
    return time_calls(calls)


def time_calls(calls: Sequence[Product | Attention]) -> Rows:
    """A call that PyTorch gets wrong has no fair ratio, so it is named and left out."""
    rows = []
    for call in calls:
        try:
            rows.append(time_call(call))
        except WrongPeer as error:
            print(f"Left out: {error}")
    return sorted(rows, key=lambda row: row["ratio"])


def seconds_of(call: object, contest: Contest, method: Mapping[str, Regime]) -> dict[str, float]:
    """For one call in each way, once its result has been checked."""
    (sets, ways, check, reset), works = contest, {}
    for name, way in ways.items():
        try:
            with timing.sums_in_float32():
                result = way(*sets[0])
        except RuntimeError:
            if name in PEERS:  # neither takes every kind of attention
                continue
            raise
        kind = WrongPeer if name in ("cuBLAS", *PEERS) else AssertionError
        timing.require_right(f"{name} on {call}", check, result, kind)
        works[name] = timing.as_work([partial(way, *each) for each in sets], capturable=True)
        reset(result)
    took = timing.medians(timing.by_turns(works, method))
    return {name: seconds / len(sets) for name, seconds in took.items()}


def time_call(call: Product | Attention) -> dict[str, Any]:
    took = seconds_of(call, call.contest(timing.import_torch()), timing.QUICK)
    ours, peer = took.pop(_OURS), min(took, key=took.__getitem__)
    return {"kind": call.kind, "call": str(call), "peer": peer} | {
        "microseconds": round(1e6 * ours, 2),
        "ratio": round(took[peer] / ours, 3),
    }


def report(rows: Rows) -> str:
    """Two Markdown tables: the spread of each kind, and every call."""
    kinds = {x: [row["ratio"] for row in rows if row["kind"] == x] for x in _PRODUCTS | _ATTENTIONS}
    spreads = [
        [kind, *(f"{how(x):.2f}" for how in (min, median, geometric_mean, max))]
        for kind, x in kinds.items()
        if x
    ]
    each = [
        [x["kind"], x["call"], f"{x['microseconds']:.1f}", x["peer"], f"{x['ratio']:.2f}"]
        for x in rows
    ]
    return "\n\n".join(
        [
            markdown(["Kind", "Worst", "Median", "Mean", "Best"], spreads),
            markdown(["Kind", "Call", "Ours, µs", "Beside", "Ratio"], each),
        ]
    )

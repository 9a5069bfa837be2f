"""`attention`: validate, give the kernel arrays that TMA can address, and launch."""

import math
import numbers
from dataclasses import replace
from typing import Any, cast

import numpy as np

from matmul_book.dispatch import backends, replay
from matmul_book.dispatch.operands import Array, Operand, SomeArray, take
from matmul_book.dispatch.repacking import repack
from matmul_book.dispatch.workspaces import Unpoisoned, Workspace
from matmul_book.errors import Unavailable
from matmul_book.general import attention_cost, decoding, portable_cost
from matmul_book.gpu import libraries
from matmul_book.ladder.versions import ATTENTION_VERSIONS, AttentionVersion, Version
from matmul_book.layouts.arithmetic import MAX_INDEX, ceil_div
from matmul_book.layouts.batches import (
    broadcast,
    merged,
    stacked,
    taller,
    with_side,
    without_repeats,
)
from matmul_book.layouts.dtypes import BFLOAT16, HALVES
from matmul_book.layouts.hardware import HOPPER
from matmul_book.layouts.strides import (
    Strided,
    may_overlap,
    restrided,
    tma_obstacle,
)

_MOST_SIMULATED_STEPS = 2048  # of a block: about three minutes' worth
_CAUSAL = 'causal must be True or False, or "lower_right"'
_MAX_LENGTH = MAX_INDEX - 256  # so that the end of the last tile fits in 32 bits


def attention(
    q: SomeArray,
    k: Array,
    v: Array,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    out: Array | None = None,
    version: str | Version | Unpoisoned | None = None,
    backend: str = "auto",
) -> SomeArray:
    """`softmax(scale * q @ k.mT) @ v`, as PyTorch's `scaled_dot_product_attention`. Forward only.

    Args:
        q: An array of shape (..., heads, queries, depth), from NumPy, Numba, CuPy or PyTorch. It is
            float16 or bfloat16. The depth, or head dimension, is a multiple of 8, up to 128.
            Sums are float32.
        k: (..., key heads, keys, depth), of the same kind and type. The key heads divide the
            heads, and neighbouring heads share one. The dimensions before them broadcast.
        v: As `k`.
        causal: With True, query i sees only keys 0 to i. With "lower_right", the last query sees
            the last key, as a cache of earlier keys needs. A query that sees none gives zeros.
        scale: A positive number. The default is `depth ** -0.5`.
        out: An array of the result's shape and type to write to. It may overlap any input.
        version: "a1", "a2", or something from `configure` or `edit`. None picks the kernel and
            its tiles to suit the shape.
        backend: As for `matmul`. The kernels use wgmma, so "auto" simulates on other cards.

    Returns:
        `out`, or a new array of shape (..., heads, queries, depth), as `matmul` does.
    """
    if (torch := libraries.torch) and torch.compiler.is_dynamo_compiling():
        from matmul_book.dispatch import traced

        return traced.attention(
            q=q, k=k, v=v, causal=causal, scale=scale, out=out, version=version, backend=backend
        )
    options = "attention", causal, type(causal), scale, version, backend
    call = replay.describe((q, k, v, out), options)
    if call and (repeated := replay.repeat(call)) is not None:
        return repeated
    inputs = [take("q", q), take("k", k), take("v", v)]
    given = None if out is None else take("out", out)
    shape, dtype = _result_shape(inputs, given), inputs[0].view.dtype
    chosen, scale = _version(version), _scale(scale, shape[-1])
    cfg = chosen.verified(shape[-1], scale)
    causal = _causal(causal)
    try:
        gpu = backends.choose(backend, HOPPER, inputs[0].device)
    except backends.WrongCard as error:  # the rungs that it suggests for other cards are matmul's
        raise Unavailable(error.cause, 'use backend="simulator"') from None
    tiles = math.prod(shape[:-2]) * ceil_div(shape[-2], cfg.tile_m)
    steps = tiles * ceil_div(inputs[1].view.shape[-2], cfg.tile_n)
    if steps > (MAX_INDEX if gpu else _MOST_SIMULATED_STEPS):
        limit = (
            "a kernel counts in 32 bits"
            if gpu
            else f"the simulator takes {_MOST_SIMULATED_STEPS:,}"
        )
        raise ValueError(
            f"this is too big: it has {steps:,} tiles of scores, and {limit}. Use fewer heads or "
            f"shorter lengths{'' if gpu else ', or an H100 or H200'}"
        )
    result = given or inputs[0].new(shape, dtype)
    if 0 not in shape:
        views, named = [x.view for x in inputs], None if version is None else chosen
        replay.perform(
            call,
            gpu,
            inputs,
            result,
            lambda space: attend(space, named, views, result.view, causal, scale),
            version,
        )
    return result.given


def _version(version: Any) -> AttentionVersion:
    version = version.version if isinstance(version, Unpoisoned) else version
    name = "a2" if version is None else version
    found = ATTENTION_VERSIONS.get(name) if isinstance(name, str) else name
    if not isinstance(found, AttentionVersion):
        raise ValueError(
            f"attention's versions are {' and '.join(ATTENTION_VERSIONS)}, not {version!r}"
        )
    return found


def _causal(causal: Any) -> bool | str:
    if isinstance(causal, bool | np.bool_):
        return bool(causal)
    if not isinstance(causal, str):
        raise TypeError(f"{_CAUSAL}, not a {type(causal).__name__}")
    if causal != "lower_right":
        raise ValueError(f"{_CAUSAL}, not {causal!r}")
    return causal


def _scale(scale: Any, depth: int) -> float:
    if scale is None:
        return max(depth, 1) ** -0.5
    if not isinstance(scale, numbers.Real | BFLOAT16.type):
        raise TypeError(f"scale must be a real number, not {type(scale).__name__}")
    return float(cast(Any, scale))


def _heads(array: Strided) -> int:
    return array.shape[-3] if len(array.shape) > 2 else 1


def _result_shape(inputs: list[Operand], out: Operand | None) -> tuple[int, ...]:
    """Raises unless the arrays go together."""
    q, k, v = (x.view for x in inputs)
    if q.dtype not in HALVES:
        raise TypeError(
            f"q is {q.dtype}, and attention takes float16 or bfloat16: convert it first"
        )
    for each in *inputs, *filter(None, [out]):
        inputs[0].require_beside(each)
        name, sides = each.name, each.view.shape
        if each.view.dtype != q.dtype:
            raise TypeError(f"q is {q.dtype} but {name} is {each.view.dtype}")
        if len(sides) < 2:
            raise ValueError(f"{name} must have shape (..., length, depth), not {sides}")
        if sides[-1] != q.shape[-1]:
            raise ValueError(f"q has depth {q.shape[-1]} but {name} has depth {sides[-1]}")
        if sides[-2] > _MAX_LENGTH:
            raise ValueError(f"{name} has length {sides[-2]:,}, and the most is {_MAX_LENGTH:,}")
    if (_heads(k), k.shape[-2]) != (_heads(v), v.shape[-2]):
        raise ValueError(f"k and v need the same heads and length, and are {k.shape} and {v.shape}")
    if _heads(q) % _heads(k) if _heads(k) else _heads(q):
        raise ValueError(f"k's {_heads(k)} heads do not divide q's {_heads(q)}")
    try:
        batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    except ValueError:
        raise ValueError(
            f"the batches of q, k and v do not broadcast: {q.shape}, {k.shape} and {v.shape}"
        ) from None
    heads = [_heads(q)] if any(len(x.shape) > 2 for x in (q, k, v)) else []
    shape = *batch, *heads, *q.shape[-2:]
    if out and out.view.shape != shape:
        raise ValueError(f"the result has shape {shape} but out has shape {out.view.shape}")
    if out:
        out.require_writable()
    return shape


def attend(
    space: Workspace,
    version: AttentionVersion | None,
    inputs: list[Strided],
    out: Strided,
    causal: bool | str,
    scale: float,
) -> None:
    """With no `version`, a cost model chooses between A2 and the decoding kernel."""
    if not inputs[1].shape[-2]:  # a sum over no keys
        for index in np.ndindex(out.shape[:-2]):
            space.zero(out[index])
        return
    q, k, v = (x if _fits(space, x) else repack(space, without_repeats(x), "C") for x in inputs)
    groups = _heads(inputs[1])
    direct = _fits(space, out) and not any(may_overlap(out, x) for x in (q, k, v))
    whole = _in_groups(out, groups)
    q, k, v = (
        broadcast(_in_groups(x, groups), (*whole.shape[:-2], *x.shape[-2:])) for x in (q, k, v)
    )
    stacks_q, stacks_out = (_stacked_heads(space, x) is not None for x in (q, whole))
    if not version:
        copied = [q] * (not stacks_q) + [out] * (direct and not stacks_out)
        version, splits = _quickest(space, q, k, causal, copied)
    direct = direct and bool(version or stacks_out)
    target = out if direct else space.empty(out.shape, out.dtype)
    whole = _in_groups(target, groups)
    if version:
        fitted = cast(Any, version.on(space.arch, space.multiprocessors))
        space.run(fitted.launch(*merged([q, k, v, whole]), causal, scale))
    else:
        mask = decoding.StackedMask(causal, q.shape[-2], k.shape[-2])
        q = q if stacks_q else repack(space, q, "C")
        rows, results = (cast(Strided, _stacked_heads(space, x)) for x in (q, whole))
        q, k, v, results = merged([rows, k[..., 0, :, :], v[..., 0, :, :], results])
        for launch in decoding.launches(
            q, k, v, results, mask, scale, splits, space.multiprocessors, space.empty
        ):
            space.run(launch)
    if not direct:
        space.copy(out, target)


def _quickest(
    space: Workspace, q: Strided, k: Strided, causal: bool | str, copied: list[Strided]
) -> tuple[AttentionVersion | None, int]:
    """A2 in its best tiles; or None, and the splits of the decoding kernel, which copies more."""
    usual = ATTENTION_VERSIONS["a2"]
    model = attention_cost.Model.of(q.shape, k.shape[-2], causal, space.multiprocessors)
    tile_m, splits = model.choose(sum(map(portable_cost.repack, copied)))
    return replace(usual, cfg=replace(usual.cfg, tile_m=tile_m)) if tile_m else None, splits


def _stacked_heads(space: Workspace, array: Strided) -> Strided | None:
    """The heads of each group as one tall matrix, if TMA can address them so."""
    tall = array[..., 0, :, :] if array.shape[-3] == 1 else taller(array)
    return tall if tall is not None and _fits(space, tall) else None


def _fits(space: Workspace, array: Strided) -> bool:
    stack = stacked(array)[0]
    return space.holds(array) and stack.shape[0] <= MAX_INDEX and not tma_obstacle(stack)


def _in_groups(array: Strided, groups: int) -> Strided:
    """(..., groups, heads in a group, length, depth). A lone head serves every group."""
    if _heads(array) == 1:
        return with_side(array if len(array.shape) > 2 else with_side(array, -3), -3)
    (*batch, heads, length, depth), (*outer, apart, pitch, stride) = array.shape, array.strides
    size = heads // groups
    return restrided(
        array, (*batch, groups, size, length, depth), (*outer, size * apart, apart, pitch, stride)
    )

"""Attention in float64, and whether a kernel's result is as near to it as rounding allows."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

# A weight is rounded before it meets its value. Those errors add up at random, and this many
# times the root of their largest squares is far more than chance gives.
_SPREADS = 4


def attention_weights(
    q: Any,
    k: Any,
    causal: bool | str = False,
    scale: float | None = None,
    change: Callable[..., Any] | None = None,
) -> Any:
    """Each query's softmax over the keys. `change(scores, query, key)` alters the scaled scores."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = scale * (q.astype(np.float64) @ _for_each_head(k, q).mT)
    query, key = np.ogrid[: q.shape[-2], : k.shape[-2]]
    scores = change(scores, query, key) if change else scores
    offset = k.shape[-2] - q.shape[-2] if causal == "lower_right" else 0
    scores = np.where(key <= query + offset, scores, -np.inf) if causal else scores
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1)  # a row may have no weight


def check_attention(out: Any, q: Any, k: Any, v: Any, **options: Any) -> None:
    """Raise AssertionError unless `out` is right. The options are those of `attention_weights`."""
    weights, values = attention_weights(q, k, **options), _for_each_head(v, q)
    want, got = weights @ values, out.astype(np.float64)
    limits = ml_dtypes.finfo(out.dtype)  # type: ignore[no-untyped-call]
    if got.shape != want.shape:
        raise AssertionError(f"the result has shape {got.shape}, and should have {want.shape}")
    spread = np.sqrt(weights**2 @ values**2)
    allowed = float(limits.eps) * (abs(want) + _SPREADS * spread + float(limits.smallest_normal))
    if len(wrong := np.argwhere(~(abs(got - want) <= allowed))):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong):,} of {want.size:,} elements are wrong. The first is {list(at)}, "
            f"which is {got[at]:.3g} and should be {want[at]:.3g}"
        )


def _for_each_head(array: Any, q: Any) -> Any:
    """Keys or values in float64, repeated for each head of `q` that shares them."""
    shared = min(array.ndim, q.ndim) > 2
    return (array.repeat(q.shape[-3] // array.shape[-3], -3) if shared else array).astype(
        np.float64
    )

"""The reference and the rivals beside which attention is timed."""

import numpy as np
import pytest

from matmul_book.benchmark import random_sweep, timing
from matmul_book.checking.attention import attention_weights

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("causal", "queries"), [(False, 24), (True, 40), ("lower_right", 24)])
@pytest.mark.parametrize("shared", [2, 4])
def test_both_agree_with_numpy(causal, queries, shared, monkeypatch):
    monkeypatch.setattr(timing, "import_torch", lambda: torch)
    monkeypatch.setitem(random_sweep.PEERS, "plain", "MATH")
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(2, 4, queries, 8)), rng.normal(size=(2, 2, shared, 40, 8))
    want = attention_weights(q, k, causal) @ v.repeat(4 // shared, 1)
    q, k, v = map(torch.from_numpy, (q, k, v))
    rows, some = random_sweep.some_rows_of_attention(q, k, v, causal, 5)
    assert (rows[0], rows[-1]) == (0, queries - 1)
    assert np.allclose(some, want[:, :, rows])
    assert np.allclose(random_sweep.by_pytorch("plain", causal, q, k)(q, k, v), want)

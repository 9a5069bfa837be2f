"""The random sweep's calls, and its report."""

import pytest

from matmul_book.benchmark import random_sweep


def test_a_seed_fixes_the_calls_and_every_kind_is_drawn():
    first, again, other = (list(map(str, random_sweep.draw(seed))) for seed in (5, 5, 6))
    assert first == again
    assert any(call.endswith("plus c") for call in first)
    assert len({*first} & {*other}) < 3
    for word in " of ", "FC", "CF", "bias", "relu", "gelu_tanh", "causal", "lower_right", " 1×":
        assert any(word in call for call in first), word


def test_the_report_gives_each_kinds_spread():
    rows = [
        {"kind": "int8", "call": "a call", "peer": "cuBLAS", "microseconds": 3, "ratio": ratio}
        for ratio in (0.5, 2)
    ]
    assert "| int8 | 0.50 | 1.25 | 1.00 | 2.00 |" in random_sweep.report(rows)


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(random_sweep, "gemm", lambda *_, out, **__: out.zero_())
    with pytest.raises(AssertionError, match=r"ours on .* is wrong"):
        random_sweep.time_call(random_sweep.draw(1)[0])

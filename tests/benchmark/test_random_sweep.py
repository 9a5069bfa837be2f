"""The random sweep's calls, and its report."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from matmul_book.benchmark import random_sweep, timing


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


def test_only_our_own_wrong_result_ends_a_sweep(monkeypatch, capsys):
    def call(kind, ours, theirs):
        def check(result):
            assert result == 1

        ways = {"ours": lambda: ours, "cuBLAS": lambda: theirs}
        contest = random_sweep.Contest([()], ways, check, reset=lambda _: None)
        return SimpleNamespace(kind=kind, contest=lambda _: contest)

    monkeypatch.setattr(timing, "import_torch", lambda: None)
    monkeypatch.setattr(timing, "sums_in_float32", nullcontext)
    monkeypatch.setattr(timing, "as_work", lambda *_, **__: None)
    monkeypatch.setattr(timing, "by_turns", lambda works, _: works)
    monkeypatch.setattr(timing, "medians", lambda works: dict.fromkeys(works, 1e-6))
    rows = random_sweep.time_calls([call("int8", 1, 0), call("tf32", 1, 1)])
    assert [row["kind"] for row in rows] == ["tf32"]
    assert "Left out: cuBLAS on " in capsys.readouterr().out
    with pytest.raises(AssertionError, match=r"ours on .* is wrong"):
        random_sweep.time_calls([call("int8", 0, 0)])


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(random_sweep, "gemm", lambda *_, out, **__: out.zero_())
    with pytest.raises(AssertionError, match=r"ours on .* is wrong"):
        random_sweep.time_call(random_sweep.draw(1)[0])

"""At a deep K, mb.check finds a lost step, and never blames a card's rounding."""

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.checking import Reference

E4M3, E5M2, BF16, F16, F32 = mb.float8_e4m3fn, mb.float8_e5m2, mb.bfloat16, np.float16, np.float32


def faint_step(rng, shape):
    """Sums that are exact, but for one step that is small enough to be absorbed."""
    x = rng.integers(0, 3, shape).astype(float)
    x[:, 96:128] = rng.random((len(x), 32)) / 6
    return x


# Each draws A, or the transpose of B.
DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.random(shape),
    "constant": lambda rng, shape: np.full(shape, 1 + 2.0**-10 - 2.0**-20),
    "sparse": lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.02),
    "one step": lambda rng, shape: rng.random(shape) * (np.arange(shape[1]) // 32 == 7),
    "outliers": lambda rng, shape: rng.normal(size=shape) * 60 ** (rng.random(shape[1]) < 0.002),
    "fading": lambda rng, shape: rng.random(shape) * np.geomspace(8, 0.01, shape[1]),
    "periodic": lambda rng, shape: np.tile(rng.normal(size=(shape[0], 64)), shape[1] // 64),
    "low rank": lambda rng, shape: rng.random((shape[0], 2)) @ rng.random((2, shape[1])),
    "saturated": lambda rng, shape: rng.normal(size=shape).clip(-1, 1) * 448,
    "subnormal": lambda rng, shape: rng.normal(size=shape) * 2.0**-8,
    "faint step": faint_step,
}


def operands(draw, dtype, m, n, k, seed=0):
    rng = np.random.default_rng(seed)
    a, b = (DRAWS[draw](rng, (side, k)).astype(dtype) for side in (m, n))
    if draw == "subnormal" and dtype not in (E4M3, E5M2):
        a = (a.astype(float) * 2.0 ** (-10 if dtype == F16 else -122)).astype(dtype)
    return a, b.T


def cut(x, bits, beside=None, rounding=np.trunc):
    """Keep `bits` of fraction, in a float32 whose exponent is that of `beside`, or its own."""
    exponent = np.frexp(x if beside is None else beside)[1].clip(-125)
    unit = np.ldexp(1.0, exponent - 1 - bits)
    return rounding(x / unit) * unit


def tensor_core(a, b, *, depth, bits, promote=None, pieces=1, tf32=None):
    """A pessimistic model. An instruction lines up `depth` products and the sum so far with the
    largest of them, and truncates each, and then their total, to `bits` of fraction.

    Every `promote` values of K the sum moves to a float32 one. K is cut in `pieces`.
    """
    a, b = (cut(x.astype(float), 10, None, tf32) if tf32 else x.astype(float) for x in (a, b))
    run = promote or len(b) // pieces
    # All the runs are independent, so they advance together along the first axis.
    a, b = a.T.reshape(-1, run, len(a), 1), b.reshape(-1, run, 1, b.shape[1])
    sums = np.zeros((len(a), 1, a.shape[2], b.shape[3]))
    for k in range(0, run, depth):
        terms = np.concatenate([sums, a[:, k : k + depth] * b[:, k : k + depth]], 1)
        largest = abs(terms).max(1, keepdims=True)
        sums = cut(cut(terms, bits, largest).sum(1, keepdims=True), bits)
    return np.cumsum(sums[::-1, 0], 0, F32)[-1]


CARDS = {
    "f16": (F16, None, {"depth": 16, "bits": 23}),
    "bf16, split K": (BF16, None, {"depth": 8, "bits": 23, "pieces": 8}),
    "tf32, truncated": (F32, "tf32", {"depth": 8, "bits": 23, "tf32": np.trunc}),
    "tf32, rounded": (F32, "tf32", {"depth": 8, "bits": 23, "tf32": np.rint}),
    "e4m3, promoted": (E4M3, None, {"depth": 32, "bits": 13, "promote": 128}),
    "e5m2, promoted": (E5M2, None, {"depth": 32, "bits": 13, "promote": 128}),
    "e4m3, not promoted": (E4M3, None, {"depth": 32, "bits": 13}),
    "f16 accumulator": (F16, None, {"depth": 16, "bits": 10}),
}
TOO_NARROW = "e4m3, not promoted", "f16 accumulator"  # their elements may be out of tolerance


def evidence(reference, result):
    step = reference.suspect(result.astype(float), result.dtype)
    return step.evidence if step else 0


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("card", CARDS)
def test_no_modelled_card_comes_near_to_losing_a_step(card, draw):
    dtype, precision, model = CARDS[card]
    for m, n, k in (1, 1, 1024), (16, 12, 2048):
        a, b = operands(draw, dtype, m, n, k)
        reference, sums = Reference(a, b, precision), tensor_core(a, b, **model)
        with np.errstate(over="ignore"):
            results = sums, sums.astype(F16), sums.astype(BF16)
        for result in results:
            assert evidence(reference, result) < 0.5
            assert card in TOO_NARROW or reference.check(result).worst <= 1


def without(a, b, start, width, times=1):
    a, b, step = a.astype(float), b.astype(float), slice(start, start + width)
    return a @ b - times * a[..., step] @ b[..., step, :]


@pytest.mark.parametrize(
    ("dtype", "precision", "out", "draw", "k", "width"),
    [
        (E4M3, None, BF16, "normal", 16384, 128),
        (E5M2, None, F16, "normal", 32768, 32),
        (E4M3, None, F32, "positive", 32768, 128),
        (F32, "tf32", F32, "positive", 32768, 8),
        (F32, "tf32", F32, "normal", 32768, 32),
        (F32, None, F32, "positive", 32768, 16),
        (F16, None, F32, "positive", 65536, 64),
    ],
)
def test_a_step_that_fits_in_the_tolerance_is_found(dtype, precision, out, draw, k, width):
    a, b = operands(draw, dtype, 24, 20, k)
    reference = Reference(a, b, precision)
    for start, times, words in (0, 1, "left out"), (k // 2, -1, "twice"), (k - width, 1, "left"):
        with pytest.raises(AssertionError, match=f"Each element is close.*{words}") as caught:
            reference.check(without(a, b, start, width, times).astype(out))
        named = int(str(caught.value).split("k = ")[1].split()[0])
        assert abs(named - start) < width


@pytest.mark.parametrize(
    ("card", "draw"), [("e4m3, promoted", "normal"), ("tf32, truncated", "positive")]
)
def test_a_lost_step_shows_through_a_cards_rounding(card, draw):
    dtype, precision, model = CARDS[card]
    a, b = operands(draw, dtype, 24, 20, 16384)
    lacking = a.copy()
    lacking[:, 4096 : 4096 + model["depth"]] = 0
    with pytest.raises(AssertionError, match="left out"):
        mb.check(tensor_core(lacking, b, **model), a, b, precision=precision)


@pytest.mark.not_quick
def test_batches_vectors_and_results_larger_than_the_sample():
    a, b = operands("normal", E4M3, 300, 140, 8192)
    for x, y in (a.reshape(2, 1, 150, -1), b), (a, b[:, 0]), (a[0], np.stack([b, b])):
        assert mb.check((x.astype(float) @ y.astype(float)).astype(F32), x, y).worst < 0.01
        lacking = x.astype(float)
        lacking[..., -8:] = 0
        with pytest.raises(AssertionError, match="left out"):
            mb.check((lacking @ y.astype(float)).astype(F32), x, y)


@pytest.mark.not_quick
@pytest.mark.parametrize(("dtype", "draw", "times"), [(E4M3, "normal", 1), (F16, "positive", -1)])
def test_a_step_lost_in_one_small_block_in_the_middle_of_a_batch(dtype, draw, times):
    a, b = operands(draw, dtype, 3 * 48, 64, 32768)
    a, block = a.reshape(3, 48, -1), np.s_[1, 32:48, 16:32]
    reference = Reference(a, b)
    result = reference.exact * (1 - 2.0**-15)  # as truncation leaves it
    reference.check(result.astype(F32))
    result[block] -= times * a[1, 32:48, 64:80].astype(float) @ b[64:80, 16:32].astype(float)
    with pytest.raises(AssertionError, match=r"Each element is close.*k = 64 to 79"):
        reference.check(result.astype(F32))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "precision", "k"),
    [
        (F16, None, 2**17),
        (BF16, None, 2**17),
        (F32, "tf32", 2**17),
        (E4M3, None, 64),
        (E5M2, None, 64),
    ],
)
def test_a_card_sums_whole_numbers_exactly_up_to_the_limit(dtype, precision, k):
    a, b = (
        np.random.default_rng(0).choice([1, 7, 8], (2, 64, k), p=[0.02, 0.49, 0.49]).astype(dtype)
    )
    result = mb.gemm(a, b.T, backend="gpu", precision=precision, out_dtype=F32)
    assert mb.check(result, a, b.T, precision=precision).worst == 0


@pytest.mark.gpu
@pytest.mark.parametrize("draw", ["normal", "positive"])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(F16, None), (BF16, None), (F32, None), (F32, "tf32"), (E4M3, None), (E5M2, None)],
)
def test_the_margins_on_a_card(dtype, precision, draw):
    """With -s, this prints them."""
    a, b = operands(draw, dtype, 128, 128, 32768)
    reference, options = Reference(a, b, precision), {"precision": precision, "out_dtype": F32}
    result = mb.gemm(a, b, backend="gpu", **options)
    lacking = a.copy()
    lacking[:, -32:] = 0
    right, wrong = (evidence(reference, x) for x in (result, mb.gemm(lacking, b, **options)))
    print(f"\n{a.dtype} {precision} {draw}: evidence {right:.3f}; with a step lost, {wrong:.2f}")
    worst = reference.check(result).worst
    print(f"the worst element takes {worst:.3f} of its tolerance")
    assert right < 0.5
    assert wrong > 1

"""What the checkers share. A checker returns why an answer is right, or raises `Wrong`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from matmul_book.ladder.versions import Version
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32, DType
from matmul_book.parts import Launch, TensorMap
from matmul_book.running import simulate
from matmul_book.simulator.trace import Event, Trace

UNWRITTEN = -1  # as a float's bits, a NaN that no arithmetic on numbers gives


class Speed(NamedTuple):
    """An answer's TFLOP/s, the exercise's demand, and a line on how the first was found."""

    tflops: float
    demanded: float
    text: str


class Wrong(Exception):
    """The answer is wrong, and the message tells the reader why."""

    def __init__(self, reason: str, speed: Speed | None = None) -> None:
        super().__init__(reason)
        self.speed = speed


class Run(NamedTuple):
    """A simulated launch that gave the right numbers."""

    launch: Launch
    trace: Trace

    def events(self, *kinds: str) -> list[Event]:
        return [event for event in self.trace.events if event.kind in kinds]

    def targets(self, *kinds: str) -> set[str]:
        """The buffers or barriers of those events."""
        return {event.target for event in self.events(*kinds)}

    def require_tensor_cores(self) -> None:
        done = self.trace.operations
        demand(done["tensor"] > done["ordinary"], "the tensor cores should do the multiplying")

    def require_ring(self, stages: int) -> None:
        """The one block's products go through this many stages, and its loads can overlap them.

        A trace shows one order of many, so what happened to come first proves nothing. The loads
        can overlap if the producer fills the whole ring without waiting for the end of a product.
        """
        used = len(self.targets("wgmma"))
        demand(used >= stages, f"the products use only {used} of the ring's {stages} stages")
        producer, buffers = self.events("load")[0].warpgroup, self.targets("load")
        filled, consumers, released = set[str](), set[int | None](), set[str]()
        for event in takewhile(lambda _: filled != buffers, self.trace.events):
            warpgroup, kind, target = event.warpgroup, event.kind, event.target
            if kind == "load":
                filled.add(target)
            elif kind == "wgmma":
                consumers.add(warpgroup)
            elif kind == "arrive" and warpgroup in consumers:
                released.add(target)
            waits = (kind, warpgroup) == ("wait", producer) and target in released
            demand(
                not (waits or (filled and target == "syncthreads")),
                "the loads cannot run ahead of the products: the producer waits for the consumers "
                f"at `{target}` before it has filled every stage",
            )


class Simulated(NamedTuple):
    """Why a kernel is right in the simulator, and the run whose launch must also compile."""

    reason: str
    run: Run
    speed: Speed | None = None


def as_numbers(answer: Any, count: int) -> tuple[float, ...]:
    """The numbers in a scalar, a tuple, a list or an array. There must be `count` of them."""
    try:
        found = np.asarray(answer, np.float64).ravel()
    except (TypeError, ValueError):
        found = np.empty(0)
    if answer is None or len(found) != count:
        wanted = "one number" if count == 1 else f"{count} numbers"
        raise Wrong(f"The answer should be {wanted}, and yours is {answer!r}.")
    return tuple(found.tolist())


def written(values: tuple[float, ...]) -> str:
    text = ", ".join(f"{x:.12g}" for x in values)
    return text if len(values) == 1 else f"({text})"


def expect(answer: Any, right: Any, mistakes: Mapping[Any, str], otherwise: str) -> None:
    """Judge a prediction. `mistakes` has a reason for each likely wrong answer."""
    want = as_numbers(right, np.size(right))
    if (got := as_numbers(answer, len(want))) == want:
        return
    reasons = {as_numbers(wrong, len(want)): reason for wrong, reason in mistakes.items()}
    if got in reasons:
        reason = reasons[got]
    elif got[::-1] == want:
        reason = "See which of the two the question asks for first."
    elif got[0] == want[0] or got[-1] == want[-1]:
        reason = f"Only the {'first' if got[0] == want[0] else 'second'} is right. {otherwise}"
    else:
        reason = otherwise
    raise Wrong(f"It is not {written(got)}. {reason}")


def integers(shape: tuple[int, ...], dtype: DType = FLOAT16) -> Any:
    """Small enough that float16 holds a sum of 128 products exactly. None is zero."""
    return np.random.default_rng(shape).choice([-4, -3, -2, -1, 1, 2, 3, 4], shape).astype(dtype)


def shuffled(*shape: int) -> Any:
    """No two are alike, so any wrong index shows."""
    values = 1 + np.random.default_rng(shape).permutation(int(np.prod(shape)))
    return values.reshape(shape).astype(FLOAT32)


def require_equal(got: Any, want: Any, *, rtol: float = 0) -> None:
    untouched = got.view(f"i{got.itemsize}") == UNWRITTEN
    if untouched.all():
        raise Wrong("The result is all NaN, as it was at the start. Did the kernel write it?")
    wrong = np.argwhere(~np.isclose(got, want, rtol=rtol, atol=rtol))
    if not len(wrong):
        return
    at, (low, high) = tuple(wrong[0].tolist()), (wrong.min(0), wrong.max(0))
    where = ""
    if want.ndim == 2 and len(wrong) > 1:
        where = f", within rows {low[0]}-{high[0]} and columns {low[1]}-{high[1]}"
    found = "still NaN, as it was at the start," if untouched[at] else f"{got[at]:g}"
    raise Wrong(
        f"{len(wrong):,} of {want.size:,} elements are wrong{where}. The first is {list(at)}, "
        f"which is {found} and should be {want[at]:g}."
    )


def unwritten(shape: tuple[int, ...], dtype: DType) -> Any:
    return np.full(shape, UNWRITTEN, f"i{dtype.itemsize}").view(dtype)


def launcher(kernel: Any, grid: Any, block: Any, *tiles: Any) -> Callable[..., Launch]:
    """A function of the kernel's arrays. The first few become tensor maps, with these tiles."""

    def launch_of(*arrays: Any) -> Launch:
        maps = map(TensorMap, arrays, tiles)
        return Launch(kernel, grid, block, (*maps, *arrays[len(tiles) :]))

    return launch_of


def produces(
    want: Any,
    launch_of: Callable[..., Launch],
    *inputs: Any,
    seeds: Iterable[int] = range(3),
    rtol: float = 0,
) -> Run:
    """`launch_of(*inputs, out)` must leave `want` in `out`, under each seed's schedule."""
    for seed in seeds:
        copies, out = [x.copy() for x in inputs], unwritten(want.shape, want.dtype)
        launch = launch_of(*copies, out)
        run = Run(launch, simulate(launch, seed=seed))
        require_equal(out, want, rtol=rtol)
        demand(all(map(np.array_equal, copies, inputs)), "the kernel changed its input")
    return run


def multiplies(kernel: Any, version: Version, *shapes: tuple[int, int, int]) -> Run:
    """`kernel` takes the place of `version`'s own, on each (M, N, K). Returns the last run.

    Many tiles with few steps, and one tile with many, cost far less than many of both.
    """

    def launch_of(a: Any, b: Any, c: Any) -> Launch:
        return replace(version.launch(a, b, c), kernel=kernel)

    return launches_product(launch_of, *shapes)


def launches_product(launch_of: Callable[..., Launch], *shapes: tuple[int, int, int]) -> Run:
    """`launch_of(a, b, c)` multiplies on the tensor cores, at each shape. Returns the last run."""
    for seed, (m, n, k) in enumerate(shapes):
        a, b = integers((m, k)), integers((k, n))
        run = produces(a @ b, launch_of, a, b, seeds=[seed])
        run.require_tensor_cores()
    return run


def multiplies_one_tile(kernel: Any, threads: int, tile_k: int, n: int, k: int) -> Run:
    """One block multiplies 64 rows by `n` columns. The tiles of B are 32 columns wide."""
    a, b = integers((64, k)), integers((k, n))
    run = produces(a @ b, launcher(kernel, 1, threads, (64, tile_k), (tile_k, 32)), a, b, seeds=[k])
    run.require_tensor_cores()
    return run


def demand(condition: Any, complaint: str) -> None:
    if not condition:
        raise Wrong(f"The numbers are right, but {complaint}.")

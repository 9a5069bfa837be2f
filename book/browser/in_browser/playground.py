"""Runs the playground's text, judges its result, and draws and estimates its last launch.

book/reference/browser.md says what the text may define.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import numpy as np

import matmul_book as mb
from in_browser import page
from in_browser.cells import describe, run_cell
from in_browser.drawings import drawings_of
from in_browser.edited_parts import EditedParts
from matmul_book import figures
from matmul_book.checking.attention import check_attention
from matmul_book.exercises.judging import unwritten
from matmul_book.ladder.versions import AttentionVersion, Version
from matmul_book.ptx.launch import map_arrays
from matmul_book.simulator.run import WATCHER, launches_noted
from matmul_book.simulator.trace import Trace

Sizes = dict[str, int | None]
Reply = dict[str, Any]

_SIMULATED = {"M": 2048, "N": 2048, "K": 2048, "heads": 8, "length": 2048, "depth": 256}
_ESTIMATED = {"M": 16384, "N": 16384, "K": 16384, "heads": 64, "length": 16384, "depth": 256}
_TO_CHECK = "To have a result checked, define inputs, launch and reference, as in “Your own”."


@dataclass
class _Watcher:
    """Gives every launch a trace, and remembers the last."""

    seed: int
    launch: mb.Launch | None = None
    trace: Trace = field(default_factory=Trace)
    before: dict[str, tuple[Any, bytes]] = field(default_factory=dict)

    def __call__(self, launch: mb.Launch, seed: int, trace: Trace | None) -> tuple[int, Trace]:
        self.launch, self.trace, self.before = launch, trace or Trace(), {}
        for name, value in zip(launch.kernel.py_func.__code__.co_varnames, launch.args):  # noqa: B905
            map_arrays(name, value, self._note, self._note)
        return seed or self.seed, self.trace

    def _note(self, name: str, array: Any) -> Any:
        self.before[name.partition(".")[0]] = array, array.tobytes()
        return array

    def changed(self) -> str:
        new = [(name, x) for name, (x, old) in self.before.items() if x.tobytes() != old]
        with np.printoptions(threshold=64, precision=4, linewidth=80, suppress=True):
            texts = [f"{name}, {x.dtype}, {_sides(x.shape)}\n{x}" for name, x in new]
        return "\n\n".join(texts) or "The kernel changed no array."


class Playground:
    def __init__(self) -> None:
        # Makes the launches to estimate, and says what they are. It is from the last run.
        self._large: Callable[[Sizes], tuple[list[mb.Launch], str, int]] | None = None
        self._before: tuple[str, Any] | None = None  # the last problem estimated, and its estimate

    def run(
        self,
        version: str | None,
        text: str,
        parts: dict[str, str],
        problem: Sizes,
        parameters: Sizes,
    ) -> Reply:
        """`version` names the rung that the text began as, and `parts` has the edited ones."""
        edited, watcher = EditedParts(parts), _Watcher(_whole(problem, "seed", 0, 2**31 - 1))
        self._large, stopped = None, True
        token = WATCHER.set(watcher)
        try:
            judge = self._start(version, text, edited, problem, parameters, watcher)
            stopped = False
            passed, words = judge()
        except BaseException as error:  # the reader's own, even if it is SystemExit
            passed, words = False, edited.renumbered(describe(error))
        finally:
            WATCHER.reset(token)
        reply: Reply = {"passed": passed, "text": words}
        if watcher.launch:
            reply["drawings"] = drawings_of(watcher.trace, stopped)
        if watcher.launch and not stopped:
            reply["result"] = watcher.changed()
        return reply

    def _start(
        self,
        name: str | None,
        text: str,
        edited: EditedParts,
        problem: Sizes,
        parameters: Sizes,
        watcher: _Watcher,
    ) -> Callable[[], tuple[bool | None, str]]:
        """Run the text and its launches. Returns what judges their result."""
        own = vars(module := ModuleType("__main__"))
        own.update(edited.scope(), display=page.display)
        if not isinstance(last := run_cell(text, own), mb.Launch):
            page.display_last(last, text)
        launch = own.get("launch", last)
        if callable(launch) and "inputs" in own:
            args = _as_tuple(own["inputs"]())
            self._large = lambda _: _large_of_own(own)
        elif callable(launch) and name and not watcher.launch:
            version = _configured(name, module, parameters, edited)
            launch, args = version.launch, _arguments(version, problem, _SIMULATED)
            self._large = lambda sizes: _large_of_version(version, problem | sizes)
        else:
            self._large = lambda _: (_launches(watcher.launch), "the launch that ran", 0)
            return _run_script(launch, watcher)
        # A kernel may write over its inputs, so the reference has its own.
        copies = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
        for each in _launches(launch(*args)):
            mb.run(each)
        if not watcher.launch:
            raise TypeError("launch must return a Launch, or run one")
        if "reference" in own:
            result = [x for x in args if isinstance(x, np.ndarray)][-1]
            return lambda: _compare(result, own["reference"](*copies), own.get("TOLERANCE"))
        if "inputs" in own:
            return lambda: (None, "It ran. With no `reference`, its result was not checked.")
        if isinstance(version, AttentionVersion):
            return lambda: _judge_attention(args[3], copies[:3], args[4])
        return lambda: _judge_product(args[2], *copies[:2], trace=watcher.trace)

    def estimate(self, card: str, sizes: Sizes) -> Reply:
        assert self._large, "Python has been started again since the run"
        launches, title, operations = self._large(sizes)
        estimate = mb.estimate(launches, card=card, flop=operations or None)
        shown = {"Now": estimate}
        if self._before and self._before[0] == title:
            shown = {"Before": self._before[1]} | shown
        page.display(figures.estimates(*shown.values(), names=list(shown)))
        self._before = title, estimate
        facts = {"microseconds": estimate.microseconds, "problem": title, "operations": operations}
        return {"passed": None, "text": "", **facts}


def _whole(values: Sizes, name: str, least: int, most: int) -> int:
    if not (isinstance(value := values.get(name), int) and least <= value <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most}")
    return value


def _sides(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape or (1,)))


def _as_tuple(args: Any) -> tuple[Any, ...]:
    if not (isinstance(args, tuple | list) and any(isinstance(x, np.ndarray) for x in args)):
        raise TypeError("inputs must return a tuple of launch's arguments, with a NumPy array")
    return tuple(args)


def _launches(value: Any) -> list[mb.Launch]:
    values = value if isinstance(value, tuple | list) else [value]
    return [x for x in values if isinstance(x, mb.Launch)]


def _run_script(launch: Any, watcher: _Watcher) -> Callable[[], tuple[None, str]]:
    """The text has run its own launches, or only made them."""
    for each in [] if watcher.launch else _launches(launch):
        mb.run(each)
    if not watcher.launch:
        raise NameError(
            f"no kernel ran: end with mb.Launch(kernel, grid, block, args). {_TO_CHECK}"
        )
    return lambda: (None, f"It ran, with no diagnosis. {_TO_CHECK}")


def _configured(name: str, module: ModuleType, parameters: Sizes, edited: EditedParts) -> Version:
    usual = mb.configure(name)
    given = {key: x for key, x in parameters.items() if x != getattr(type(usual.cfg), key, ...)}
    return replace(usual, module=module, cfg=edited.twin_of(usual.cfg)(**given))


def _arguments(version: Version, sizes: Sizes, limits: dict[str, int]) -> tuple[Any, ...]:
    """For an estimate they are zeros, which are quick to make."""
    rng = np.random.default_rng(0)

    def sides(*names: str) -> tuple[int, ...]:
        return tuple(_whole(sizes, name, 1, limits[name]) for name in names)

    def array(shape: tuple[int, ...], scale: float = 1) -> Any:
        if limits is _ESTIMATED:
            return np.zeros(shape, np.float16)
        return (scale * rng.integers(-4, 5, shape)).astype(np.float16)

    if isinstance(version, AttentionVersion):
        shape, causal = (1, *sides("heads", "length", "depth")), _whole(sizes, "causal", 0, 1)
        q, k, v = (array(shape, 0.375) for _ in "qkv")
        return q, k, v, unwritten(shape, q.dtype), bool(causal)
    a, b = array(sides("M", "K")), array(sides("K", "N"))
    return a, b, unwritten(sides("M", "N"), a.dtype)


def _large_of_version(version: Version, sizes: Sizes) -> tuple[list[mb.Launch], str, int]:
    args = _arguments(version, sizes, _ESTIMATED)
    launches = _launches(version.launch(*args))
    if isinstance(version, AttentionVersion):
        (_, heads, length, depth), causal = args[0].shape, args[-1]
        title = f"{heads} heads of {length}×{depth}{', causal' if causal else ''}"
        return launches, title, (2 if causal else 4) * heads * length**2 * depth
    shape = *args[2].shape, args[0].shape[1]
    return launches, _sides(shape), 2 * math.prod(shape)


def _large_of_own(own: dict[str, Any]) -> tuple[list[mb.Launch], str, int]:
    sizes = own.get("LARGE", {})
    args = _as_tuple(own["inputs"](**sizes))
    title = ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the inputs that ran"
    with launches_noted() as started:  # by an operator, say
        returned = _launches(own["launch"](*args))
    return [*started, *returned], title, 0


def _judge_attention(out: Any, inputs: list[Any], causal: bool) -> tuple[bool, str]:
    q, k, v = inputs
    check_attention(out, q, k, v, causal=causal)
    return True, f"All {_sides(out.shape[1:])} elements match attention in float64."


def _judge_product(c: Any, a: Any, b: Any, *, trace: Trace) -> tuple[bool | None, str]:
    try:
        return True, repr(mb.check(c, a, b))
    except AssertionError:
        if trace.operations["tensor"] or trace.operations["ordinary"] >= c.size * len(b):
            raise
    return None, (
        "It ran, but c is not a @ b: the kernel does too little arithmetic for a product. If it "
        "is meant to do something else, define reference(a, b, c) to return what c should hold."
    )


def _compare(got: Any, wanted: Any, tolerance: float | None) -> tuple[bool, str]:
    """By the rule of `mb.timeit`."""
    want = np.asarray(wanted)
    if want.shape != got.shape or want.dtype == object:
        raise ValueError(f"reference must return an array like the last, of {_sides(got.shape)}")
    if tolerance is None:
        tolerance = float(np.finfo(got.dtype).eps) ** 0.7 if got.dtype.kind in "fc" else 0
    elif not 0 <= tolerance < 1:
        raise ValueError(f"TOLERANCE is a share from 0 to 1, not {tolerance!r}")
    right = got == want
    if tolerance:
        want = want.astype(np.result_type(want, np.float64))
        usual = np.abs(want[np.isfinite(want)]).sum() / max(want.size, 1)
        right = np.isclose(got, want, tolerance, tolerance * usual)
    if not len(wrong := np.argwhere(~right)):
        return True, f"All {_sides(got.shape)} elements match the reference."
    at = tuple(wrong[0].tolist())
    return False, (
        f"{len(wrong):,} of {got.size:,} elements are wrong. The first is {list(at)}, which is "
        f"{got[at]:.6g} and should be {want[at]:.6g}."
    )

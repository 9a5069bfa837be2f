"""Linear layers: calls of the default path that differ only in M, the number of A's rows.

Planning a call takes milliseconds. So a layer's launches are planned once for each kernel, at a
length longer than any that it serves, and a new length only resizes that replay.
"""

import math
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from matmul_book.dispatch import repacking, replay
from matmul_book.dispatch.gemm import plan
from matmul_book.dispatch.gemm.request import factors
from matmul_book.dispatch.operands import Operand
from matmul_book.general import hopper, split_k
from matmul_book.general.choosing import choose_for_lengths
from matmul_book.general.loads import boxes_of
from matmul_book.general.problem import Problem
from matmul_book.general.scheduler import TileScheduler
from matmul_book.general.tuning import Choice, KernelConfig
from matmul_book.general.work import Work, config_of, partition_of
from matmul_book.gpu.matrix import DeviceArray
from matmul_book.gpu.probe import Gpu
from matmul_book.layouts.strides import Strided, reach, restrided

if TYPE_CHECKING:
    from matmul_book.gpu.replay import Replay, Shape
    from matmul_book.gpu.workspace import NotingWorkspace

_ANY_LENGTH = 2**19 + 21  # the stand-in for M, which is longer than any that it stands for
_WIDEST = 2**18  # columns: TMA can still step from one split's sums to the next
_SUM_BYTES = 4
_ALIKE = 8  # lengths that have the same tiles, since none is finer
_AT_ONCE = 512  # lengths whose kernels are chosen together


def remember(call: replay.Call, problem: Problem, operands: list[Operand], gpu: Gpu) -> None:
    """Keep a call that has just been planned, as the pattern for other lengths. `out` is last."""
    key, _, long = _layer_key(call)
    if key and key not in replay.known and len(operands[1].view.shape) == 2:
        long += [True] * (len(operands) - len(long))  # an `out` that the call made
        views = [cast(DeviceArray, x.view) for x in operands]
        replay.keep(key, _Layer(problem, views, long, gpu))


def plan_for(call: replay.Call) -> replay.Plan | None:
    """The plan for a known layer at a new length."""
    key, m, _ = _layer_key(call)
    layer: _Layer | None = replay.known.get(key)
    if found := layer.plan(call, m) if layer else None:
        replay.keep(call.key, found)
    return found


def _layer_key(call: replay.Call) -> tuple[tuple[Any, ...] | None, int, list[bool]]:
    """What the call has in common with other lengths, if anything; M; and which arrays have M."""
    key, long = call.key, list[bool]()
    leading, rest = key[1][0][:-1], list(key)
    m, place = math.prod(leading), 1
    while place < len(key):
        if key[place] is None:
            place += 1
            continue
        shape, strides, *others = key[place]
        long.append(len(long) != 1 and shape[:-1] == leading)  # the second is B
        if long[-1]:
            if any(strides[i] != strides[i + 1] * shape[i + 1] for i in range(len(shape) - 2)):
                return None, m, long
            rest[place] = len(shape), shape[-1:], strides[-2:], *others
        place += 2
    return tuple(rest) if m > 1 else None, m, long


class _Pick(NamedTuple):
    """All that a few neighbouring lengths have in common."""

    choice: Choice
    kernel: tuple[KernelConfig, int]  # and the number of splits
    shape: "Shape"


@lru_cache(maxsize=1024)
def _picks(work: Work, block: int) -> list[_Pick]:
    from matmul_book.gpu.replay import Shape, packed

    lengths = range(_ALIKE + block * _AT_ONCE, _ALIKE + (block + 1) * _AT_ONCE, _ALIKE)
    picks = []
    for m, choice in zip(lengths, choose_for_lengths(work, lengths), strict=True):
        sized, cfg = replace(work, shape=(m, *work.shape[1:])), config_of(work, choice)
        scheduler = TileScheduler(sized, choice, partition_of(sized, choice), cfg)
        grid, stages = (scheduler.blocks, 1, 1), scheduler.stages
        boxes = boxes_of(work, stages, cfg)
        shape = Shape(grid, stages.blocks, packed(scheduler), boxes, choice.promotion)
        picks += [_Pick(choice, (cfg, choice.splits), shape)]
    return picks


class _Layer:
    """Made from one call's arrays, of which the `long` ones have M rows. It keeps none alive."""

    def __init__(
        self, problem: Problem, views: list[DeviceArray], long: list[bool], gpu: Gpu
    ) -> None:
        from matmul_book.gpu.workspace import NotingWorkspace

        self._n, self._out_dtype = problem.shape[1], problem.out.dtype
        self._convert = partial(factors, problem.epilogue_dtype)
        self._replays: dict[tuple[KernelConfig, int], Replay] = {}
        self._reaches = [
            (*reach(x[(0,) * (len(x.shape) - 1)]), x.strides[-2]) if is_long else (*reach(x), 0)
            for x, is_long in zip(views, long, strict=True)
        ]
        problem, self._space = repacking.folded(problem.merged()), NotingWorkspace(gpu)
        stand_ins = {view.owner: self._space.stand_in(view) for view in views}

        def stretched(name: str, array: Any) -> Strided:
            shape = array.shape if name == "b" else (1, _ANY_LENGTH, array.shape[-1])
            return restrided(stand_ins[array.owner], shape, array.strides[-3:])

        others = [x for i, x in enumerate(views) if not long[i] and i != 1]
        suits = all(math.prod(x.shape[:-1]) == 1 for x in others) and _is_a_layer(problem)
        self._problem = problem.with_arrays(stretched) if suits else None

    def plan(self, call: replay.Call, m: int) -> replay.Plan | None:
        """None unless the launches are the tuned kernel's, with no copies, and one sum at most."""
        if self._work is None or m > _ANY_LENGTH or plan.is_slight(m, *self._work.shape[1:]):
            return None
        block, inside = divmod(m - 1, _AT_ONCE)
        choice, kernel, shape = _picks(self._work, block)[inside // _ALIKE]
        if choice.splits > split_k.MOST_SPLITS:
            return None
        if not (longest := self._replays.get(kernel)):
            longest = self._replays[kernel] = self._record(choice)
        shapes, scratch, sizes = [shape], [], _sizes(m, self._n)
        if choice.splits > 1:
            shapes.append(type(shape)(split_k.grid(m, self._n, 1)))
            scratch.append(choice.splits * sizes[1])
        resized = longest.resized(
            dict(zip(_sizes(_ANY_LENGTH, self._n), sizes, strict=True)), shapes, scratch
        )
        a, last = call.arrays[0], len(self._reaches) - 1
        if len(call.arrays) == last:
            make_out = call.library.maker(a, (*a.shape[:-1], self._n), self._out_dtype)
            return replay.Plan(resized, (), make_out, (), self._convert)
        reaches = [(first, end + (m - 1) * pitch) for first, end, pitch in self._reaches]
        return replay.Plan(resized, [last], None, replay.distances(reaches), self._convert)

    @cached_property
    def _work(self) -> Work | None:
        if not self._problem or [x.kernel for x in self._noted(None).launches] != [hopper.kernel]:
            return None
        return Work.of(self._problem, self._space.multiprocessors)

    def _noted(self, choice: Choice | None) -> "NotingWorkspace":
        assert self._problem
        space = replace(self._space, launches=[], arrays=self._space.arrays.copy())
        repacking.multiply(space, plan.family_on(space.arch, self._problem, choice), self._problem)
        return space

    def _record(self, choice: Choice) -> "Replay":
        from matmul_book.gpu.launch import load
        from matmul_book.gpu.replay import Replay, Tape

        assert self._problem
        space, given = self._noted(choice), self._space.arrays
        tape = Tape(space.arrays[len(given) :], [load(x, space.gpu) for x in space.launches])
        numbers = self._problem.alpha, self._problem.beta
        return Replay.of(tape, given, numbers, _sizes(_ANY_LENGTH, self._n))


def _sizes(m: int, n: int) -> tuple[int, int]:
    """Those that depend on M: itself, and the bytes from one split's sums to the next."""
    return m, m * n * _SUM_BYTES


def _is_a_layer(problem: Problem) -> bool:
    """One product, in which a longer A and a longer result just have more lines."""
    (_, n, k), arrays = problem.shape, problem.arrays.values()
    return (
        problem.count == 1
        and 1 < n <= _WIDEST
        and k > 1
        and all(x.strides[-1] == x.dtype.itemsize for x in (problem.a, problem.out))
        and all(x.strides[-2] >= 0 for x in arrays)
        and {*_sizes(_ANY_LENGTH, n)}.isdisjoint(
            [k, *(stride for x in arrays for stride in x.strides)]
        )
    )

"""Linear layers: calls of the default path that differ only in M, the number of A's rows.

Planning a call takes milliseconds. So a layer's launches are planned once for each kernel, with a
stand-in for M, and a new length only fills in the numbers that depend on it.

This module needs the GPU back end, so it is imported only once a call has run there.
"""

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from matmul_book.dispatch import repacking
from matmul_book.dispatch.gemm import plan
from matmul_book.general import hopper, split_k
from matmul_book.general.choosing import choose_for_lengths
from matmul_book.general.loads import boxes_of
from matmul_book.general.problem import Problem
from matmul_book.general.scheduler import TileScheduler
from matmul_book.general.tuning import Choice, KernelConfig
from matmul_book.general.work import Work, config_of, partition_of
from matmul_book.gpu.matrix import DeviceArray, Owner
from matmul_book.gpu.probe import Gpu
from matmul_book.gpu.replay import Replay, Uses
from matmul_book.gpu.stencil import Filling, Stencil, packed
from matmul_book.gpu.workspace import DryRun
from matmul_book.layouts.strides import Strided, reach, restrided
from matmul_book.ptx.launch import Launch

_ANY_LENGTH = 2**19 + 21  # the stand-in for M, which is longer than any that it stands for
_WIDEST = 2**18  # columns: TMA can still step from one split's sums to the next
_SUM_BYTES = 4
_ALIKE = 8  # lengths that have the same tiles, since none is finer
_AT_ONCE = 512  # lengths whose kernels are chosen together


class _Pick(NamedTuple):
    """All that a few neighbouring lengths have in common."""

    choice: Choice
    kernel: tuple[KernelConfig, int]  # and the number of splits
    filling: Filling


@lru_cache(maxsize=1024)
def _picks(work: Work, block: int) -> list[_Pick]:
    lengths = range(_ALIKE + block * _AT_ONCE, _ALIKE + (block + 1) * _AT_ONCE, _ALIKE)
    picks = []
    for m, choice in zip(lengths, choose_for_lengths(work, lengths), strict=True):
        sized, cfg = replace(work, shape=(m, *work.shape[1:])), config_of(work, choice)
        scheduler = TileScheduler(sized, choice, partition_of(sized, choice), cfg)
        grid, stages = (scheduler.blocks, 1, 1), scheduler.stages
        boxes = boxes_of(work, stages, cfg)
        filling = Filling(grid, stages.blocks, packed(scheduler), boxes, choice.promotion)
        picks += [_Pick(choice, (cfg, choice.splits), filling)]
    return picks


class LinearLayer:
    """Made from one call. `views` are its arrays, with `out` last, and the `long` ones have M rows.

    It keeps none of them alive.
    """

    def __init__(self, problem: Problem, views: list[DeviceArray], long: list[bool], gpu: Gpu):
        self.arrays, self.gpu, self.n = len(views), gpu, problem.shape[1]
        self.out_dtype, self.epilogue_dtype = problem.out.dtype, problem.epilogue_dtype
        self._stencils: dict[tuple[KernelConfig, int], list[Stencil]] = {}
        self._reaches = [
            (*reach(x[(0,) * (len(x.shape) - 1)]), x.strides[-2]) if is_long else (*reach(x), 0)
            for x, is_long in zip(views, long, strict=True)
        ]
        problem, self._space = repacking.folded(problem.merged()), DryRun(gpu)
        self._bases: dict[Owner, tuple[int, int]] = {}  # which of the call's arrays, and its start
        owners = [view.owner for view in views]

        def stretched(name: str, array: Any) -> Strided:
            shape = array.shape if name == "b" else (1, _ANY_LENGTH, array.shape[-1])
            stand_in = self._space.stand_in(restrided(array, shape, array.strides[-3:]))
            self._bases[stand_in.owner] = owners.index(array.owner), stand_in.pointer
            return stand_in

        others = [x for i, x in enumerate(views) if not long[i] and i != 1]
        suits = all(math.prod(x.shape[:-1]) == 1 for x in others) and _is_a_layer(problem)
        self._problem = problem.with_arrays(stretched) if suits else None

    def replay(self, m: int, somewhere: int) -> Replay | None:
        """The launches for this length; None unless they are the tuned kernel's, with no copies."""
        if self._work is None or m > _ANY_LENGTH:
            return None
        block, inside = divmod(m - 1, _AT_ONCE)
        choice, kernel, filling = _picks(self._work, block)[inside // _ALIKE]
        if not (stencils := self._stencils.get(kernel)):
            stencils = self._stencils[kernel] = self._cut(choice, len(filling.numbers))
        split, split_bytes = choice.splits > 1, m * self.n * _SUM_BYTES
        sizes = {_ANY_LENGTH: m, _ANY_LENGTH * self.n * _SUM_BYTES: split_bytes}
        uses: Uses = [[] for _ in range(self.arrays + split)]
        scalars: list[tuple[Any, int]] = []
        launches = [stencils[0].fill(filling, sizes, somewhere, uses, scalars)]
        if split:
            second = Filling(split_k.grid(m, self.n, 1))
            launches += [stencils[1].fill(second, sizes, somewhere, uses, scalars)]
        workspaces = [choice.splits * split_bytes] * split
        return Replay(launches, uses, workspaces, scalars, self.gpu.ordinal)

    def reaches(self, m: int) -> list[tuple[int, int]]:
        """Each array's `reach` at this length."""
        return [(first, end + (m - 1) * pitch) for first, end, pitch in self._reaches]

    @cached_property
    def _work(self) -> Work | None:
        if not self._problem or [x.kernel for x in self._rehearse(None)] != [hopper.kernel]:
            return None
        return Work.of(self._problem, self.gpu.multiprocessors)

    def _rehearse(self, choice: Choice | None) -> list[Launch]:
        assert self._problem
        space = replace(self._space, launches=[])
        repacking.multiply(space, plan.family_on(space.arch, self._problem, choice), self._problem)
        return space.launches

    def _cut(self, choice: Choice, afresh: int) -> list[Stencil]:
        assert self._problem
        launches, numbers = self._rehearse(choice), (self._problem.alpha, self._problem.beta)
        sums = self._space.arrays[-1]  # the workspace, if there is one
        bases = {sums.owner: (self.arrays, sums.pointer)} | self._bases
        return [
            Stencil(launch, self.gpu, bases, _marks(self.n), numbers, last)
            for launch, last in zip(launches, (afresh, 0), strict=False)
        ]


def _marks(n: int) -> set[int]:
    """The stand-in for M, and the bytes from one split's sums to the next."""
    return {_ANY_LENGTH, _ANY_LENGTH * n * _SUM_BYTES}


def _is_a_layer(problem: Problem) -> bool:
    """One product, in which a longer A and a longer result just have more lines."""
    (_, n, k), arrays = problem.shape, problem.arrays.values()
    return (
        problem.count == 1
        and 1 < n <= _WIDEST
        and k > 1
        and all(x.strides[-1] == x.dtype.itemsize for x in (problem.a, problem.out))
        and all(x.strides[-2] >= 0 for x in arrays)
        and _marks(n).isdisjoint([k, *(stride for x in arrays for stride in x.strides)])
    )

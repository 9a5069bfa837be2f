"""Chooses where a problem runs and by which family of kernels, and makes that family's launches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from matmul_book.dispatch import backends
from matmul_book.dispatch.workspaces import Workspace
from matmul_book.general import (
    bf16x6,
    hopper,
    matvec,
    matvec_cost,
    portable,
    portable_cost,
    portable_tilings,
    split_k,
)
from matmul_book.general.choosing import choose
from matmul_book.general.cost import predict
from matmul_book.general.problem import Problem
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work
from matmul_book.gpu.probe import Gpu
from matmul_book.ladder.versions import AttentionVersion, Version
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import BFLOAT16, FLOAT32
from matmul_book.layouts.hardware import HOPPER, LINE_BYTES, MAX_GRID, SM_80, Architecture
from matmul_book.layouts.strides import Strided
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.run import is_noting
from matmul_book.simulator.workspace import Workspace as HostWorkspace

Wanted = Version | Choice | None  # None is the default path


class _Cost(NamedTuple):
    """What a kind of kernel costs the simulator, counted in multiply-adds."""

    side: int  # of the largest cube that it takes on, in two or three minutes
    ends: int = 0  # starting a tile and storing it cost as much as this much more of K
    least_step: int = 0  # a smaller step is no quicker: the threads' calls take the time


_COSTS = {
    "wgmma": _Cost(2048, ends=640, least_step=128 * 128 * 64),
    "tcgen05": _Cost(1024, ends=2048, least_step=128 * 128 * 64),
    "bf16x6": _Cost(384, ends=640, least_step=128 * 128 * 64),
    "mma.sync": _Cost(1024, ends=64),
    "portable gemm": _Cost(384),
    "plain": _Cost(256),
}
# The simulator runs one block at a time, so tiles made small to fill a card would only slow it.
_SIMULATED_BLOCKS = 1
_SHORT_K = 16
_REPACKED = 1.2  # the portable kernel's time on a Hopper after a repack, over the prediction
_SLIGHT = 1.08  # the tuned kernel's time on a slight problem, over what its model predicts


@dataclass(frozen=True)
class Family:
    """Kernels that take the same arrays, and are launched in the same way."""

    kind: str  # a key of _COSTS
    launch: Callable[[Workspace, Problem], None]
    takes_batches: bool = True  # in one launch
    along_k: bool = False  # whether tf32's lines must run along K in both operands
    any_pitch: bool = False  # whether its lines may start anywhere, and run in either direction
    # Given the arrays that would have to be repacked, if any, it may name a quicker family.
    rival: "Callable[[Workspace, Problem, list[Strided]], Family | None] | None" = None

    @property
    def any_strides(self) -> bool:
        return self.kind == "plain"


def select(
    problem: Problem, wanted: Wanted, backend: str, device: int | None
) -> tuple[Gpu | None, Family]:
    """The GPU, or None for the simulator if the problem is small enough for it; and the family."""
    gpu = backends.choose(backend, needs(problem, wanted), device)
    simulated = gpu is None and not is_noting()  # an estimate wants what a card would be given
    family = family_on((gpu or HostWorkspace()).arch, problem, wanted, simulated)
    if simulated:
        _require_simulable(problem, wanted, _COSTS[family.kind])
    return gpu, family


def needs(problem: Problem, wanted: Wanted) -> Architecture:
    """The first architecture that can do it."""
    dtype = problem.a.dtype
    if problem.precision == "bf16x6":
        return HOPPER
    if wanted is None:
        first = portable_tilings.needs(dtype, problem.tf32)
        return SM_80 if problem.out.dtype == BFLOAT16 and not first.includes(SM_80) else first
    if isinstance(wanted, Choice):
        if problem.is_full_width:
            raise TypeError(f"a Choice sets up the wgmma kernel, which does not take {dtype}")
        return HOPPER
    if isinstance(wanted, AttentionVersion):
        raise ValueError(f"{wanted.name} is a version of attention, not of matmul")
    if dtype not in wanted.dtypes:
        raise TypeError(
            f"{wanted.name} takes {' or '.join(map(str, wanted.dtypes))}, not {dtype}; "
            f"{'use v0, or ' if dtype == FLOAT32 else ''}leave the version out"
        )
    return wanted.needs_for(dtype)


def family_on(
    arch: Architecture, problem: Problem, wanted: Wanted, simulated: bool = False
) -> Family:
    if isinstance(wanted, Version):
        kind = wanted.needs.product if wanted.uses_tensor_cores else "plain"
        return Family(kind, partial(_by_version, wanted), takes_batches=False)
    if not problem.shape[2]:
        return Family("wgmma", _only_the_epilogue)
    if problem.precision == "bf16x6" and problem.shape[2] >= bf16x6.SHORTEST_K:
        return Family("bf16x6", partial(run_bf16x6, simulated))
    rival = None if simulated or wanted else _rival
    if arch.has_wgmma and not problem.is_full_width:
        return Family(
            "wgmma", partial(run_tuned, wanted, simulated and wanted is None), rival=rival
        )
    return Family(
        "portable gemm", partial(run_portable, None, simulated), along_k=True, rival=rival
    )


def _rival(space: Workspace, problem: Problem, copied: list[Strided]) -> Family | None:
    """A kernel that takes the arrays as they are, if that is the quicker way."""
    card = space.arch, space.multiprocessors
    if teams := matvec_cost.choose(problem, *card):
        return as_vector(teams)
    if not has_a_choice(space.arch, problem, copied):
        return None
    time, pick = portable_cost.Model(problem, *card).best()
    if space.arch.has_wgmma and not problem.is_full_width and not is_many_and_small(problem):
        work = replace(Work.of(problem, space.multiprocessors), straddling=(0, 0))
        after = 1e9 * predict(work, choose(work)) * (_SLIGHT if is_slight(*problem.shape) else 1)
    else:
        after = portable_cost.Model(problem, *card, repacked=True).best()[0]
        after *= _REPACKED if space.arch.has_wgmma and copied else 1
    return in_place(pick) if time < sum(map(portable_cost.repack, copied)) + after else None


def has_a_choice(arch: Architecture, problem: Problem, copied: list[Strided]) -> bool:
    """Whether the portable kernel, on the arrays as they lie, is another way to do it."""
    is_tuned = arch.has_wgmma and not problem.is_full_width
    worth_a_look = bool(copied) or (is_tuned and is_slight(*problem.shape))
    return worth_a_look and portable.takes_any_pitch(problem, arch)


def is_slight(m: int, n: int, k: int) -> bool:
    """Whether it would leave the tuned kernel few tiles to a product, or mostly empty ones."""
    return k <= _SHORT_K or (m <= 512 and n <= 192)


def in_place(pick: portable.Pick) -> Family:
    return Family("portable gemm", partial(run_portable, pick, False), any_pitch=True)


def as_vector(pick: matvec.Pick) -> Family:
    return Family("plain", partial(_by_vector, pick))


def is_many_and_small(problem: Problem) -> bool:
    """The tuned kernel would take such products a few at a time, in tiles that are mostly empty."""
    shorter, longer = sorted(problem.shape[:2])
    return problem.count >= 256 and shorter <= 32 and longer <= 64


def _require_simulable(problem: Problem, wanted: Wanted, cost: _Cost) -> None:
    (m, n, k), count, side = problem.shape, problem.count, cost.side
    tile = (64 if m <= 64 else 128), (64 if n <= 64 else 128), 64
    whose, instead = str(problem.a.dtype), "a GPU"
    if isinstance(wanted, Version):
        tile, whose = wanted.cfg.tile_shape, wanted.name
        instead = f"a GPU that can run {whose}"
        if wanted.uses_tma:
            instead += ', or version="p3" on any other card with tensor cores'
    elif wanted:
        tile = wanted.tile_m, wanted.tile_n, 64
    rows, cols, steps = map(ceil_div, (m, n, max(1, k)), tile)
    each = steps * max(math.prod(tile), cost.least_step) + tile[0] * tile[1] * cost.ends
    if (share := count * rows * cols * each / (side**2 * (side + cost.ends))) > 1:
        times = f"{count:,} times " if count > 1 else ""
        raise ValueError(
            f"{times}{m}×{n}×{k} is too big to simulate: its tiles "
            f"would take {share:,.1f} times as long as the limit for {whose}, {side}×{side}×{side}."
            f" Use smaller matrices ({side // 4} a side is quick), or {instead}"
        )


def _by_version(version: Version, space: Workspace, problem: Problem) -> None:
    """A launch for each product; or several, if C has more tiles along a side than a grid can."""
    if isinstance(space, HostWorkspace) and version.needs.has_tcgen05:
        space = replace(space, arch=version.needs)
    version, (m, n, k) = version.on(space.arch, space.multiprocessors), problem.shape
    height, width = (side * min(MAX_GRID) for side in version.cfg.tile_shape[:2])
    for index in np.ndindex(problem.batch):
        a, b, c = problem.a[index], problem.b[index], problem.out[index]
        if not k:
            space.zero(c)
            continue
        for top, left in product(range(0, m, height), range(0, n, width)):
            rows, cols = slice(top, top + height), slice(left, left + width)
            space.run(version.launch(a[rows, :], b[:, cols], c[rows, cols]))


def _only_the_epilogue(space: Workspace, problem: Problem) -> None:
    space.run(split_k.launch(None, problem.out, problem.fusion(), problem.sums_dtype))


def run_portable(
    pick: portable.Pick | None, few_blocks: bool, space: Workspace, problem: Problem
) -> None:
    blocks = _SIMULATED_BLOCKS if few_blocks else space.multiprocessors
    pick = pick or portable_cost.choose(problem, space.arch, blocks)
    product = partial(portable.launch, pick=pick, arch=space.arch, multiprocessors=blocks)
    _in_splits(space, problem, pick.splits, product, small_blocks=True)


def _by_vector(pick: matvec.Pick, space: Workspace, problem: Problem) -> None:
    product = partial(matvec.launch, pick=pick, arch=space.arch)
    _in_splits(space, matvec.with_one_row(problem), pick.splits, product, small_blocks=True)


def run_tuned(choice: Choice | None, few_blocks: bool, space: Workspace, problem: Problem) -> None:
    if choice is None and not few_blocks and is_many_and_small(problem):
        run_portable(None, False, space, problem)
        return
    work = Work.of(problem, _SIMULATED_BLOCKS if few_blocks else space.multiprocessors)
    choice = choice or choose(work)
    steps = ceil_div(work.shape[2] * work.dtype.itemsize, choice.depth * LINE_BYTES)
    splits = int(split_k.splits_at_most(min(choice.splits, steps)))  # none may be empty
    product = partial(hopper.launch, work=work, choice=replace(choice, splits=splits))
    _in_splits(space, problem, splits, product)


def run_bf16x6(few_blocks: bool, space: Workspace, problem: Problem, splits: int = 0) -> None:
    blocks = _SIMULATED_BLOCKS if few_blocks else space.multiprocessors
    splits = splits or bf16x6.splits_for(problem, blocks)
    for launch in bf16x6.launches(problem, splits, space.empty):
        space.run(launch)


def _in_splits(
    space: Workspace,
    problem: Problem,
    splits: int,
    product: Callable[[Problem], Launch],
    small_blocks: bool = False,
) -> None:
    for launch in split_k.launches(problem, splits, product, space.empty, small_blocks):
        space.run(launch)

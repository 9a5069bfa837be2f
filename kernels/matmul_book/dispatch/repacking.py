"""Gives a family of kernels arrays that it can address: the caller's if possible, or copies."""

from dataclasses import replace
from functools import partial

from matmul_book.dispatch.gemm.plan import Family
from matmul_book.dispatch.gemm.shapes import MAX_SIDE
from matmul_book.dispatch.workspaces import Workspace
from matmul_book.general.problem import Problem
from matmul_book.layouts.arithmetic import MAX_INDEX
from matmul_book.layouts.batches import broadcast, stacked, taller, without_repeats
from matmul_book.layouts.strides import (
    Strided,
    address_of,
    is_aligned,
    may_overlap,
    nearest_order,
    padded,
    roomy,
    tma_can_write,
    tma_obstacle,
    tma_order,
)


def multiply(space: Workspace, family: Family, problem: Problem) -> None:
    def readable(name: str, array: Strided) -> Strided:
        if name == "out" or _suits(space, family, problem, name, array):
            return array
        return _readable(space, name, array, _order(family, problem, name))

    problem = folded(problem.merged()) if family.takes_batches else problem.merged()
    writable = partial(_suits, space, family, problem, "out")
    if not writable(problem.out) and writable(problem.out.mT):
        problem = problem.transposed()
    main = {"a": problem.a, "b": problem.b, "out": problem.out}
    if family.rival and all(_is_within_reach(space, x) for x in main.values()):
        copied = [x for name, x in main.items() if not _suits(space, family, problem, name, x)]
        family = family.rival(space, problem, copied) or family
    problem = problem.with_arrays(readable)
    out, (_, n, _) = problem.out, problem.shape
    clashes = any(_clash(out, *item) for item in problem.arrays.items())
    if _suits(space, family, problem, "out", out) and not clashes:
        family.launch(space, problem)
        return
    width = n if family.any_strides or family.any_pitch else padded(out.shape, out.dtype)[-1]
    scratch = space.empty(roomy(out.shape, out.dtype), out.dtype)
    family.launch(space, replace(problem, out=scratch[..., :width]))
    space.copy(out, scratch[..., :n])


def repack(space: Workspace, array: Strided, order: str | None = None) -> Strided:
    """A copy in the workspace whose lines are a multiple of 16 bytes apart."""
    if (order or nearest_order(array)) == "F":
        return repack(space, array.mT, "C").mT
    whole = space.empty(roomy(array.shape, array.dtype), array.dtype)
    space.fill(whole, array)
    return whole[..., : array.shape[-1]]


def folded(problem: Problem) -> Problem:
    """Many matrices times the same B are one tall matrix times B, which fills tiles better."""
    b, count = problem.b, problem.batch[-1]
    varies = any(x is not None and x.strides[-3] for x in (b, problem.scale_b))
    if count == 1 or varies or count * problem.shape[0] > MAX_SIDE:
        return problem
    views = {
        name: b[..., 0, :, :] if name == "b" else taller(x) for name, x in problem.arrays.items()
    }
    tall = {name: view for name, view in views.items() if view is not None}
    return (
        problem.with_arrays(lambda name, _: tall[name]).merged()
        if len(tall) == len(views)
        else problem
    )


def _is_within_reach(space: Workspace, array: Strided) -> bool:
    """Whether it is in the workspace's memory, and a kernel can count its layers in 32 bits."""
    return space.holds(array) and stacked(array)[0].shape[0] <= MAX_INDEX


def _suits(space: Workspace, family: Family, problem: Problem, name: str, array: Strided) -> bool:
    """Whether the family's kernels can use this array of the problem's where it lies."""
    stack = stacked(array)[0]
    if name in ("a", "b") and not problem.shape[2]:
        return True  # it is never read
    if name not in ("a", "b", "out"):
        fits = is_aligned(stack)
    elif family.any_strides or family.any_pitch:
        fits = True
    elif name == "out":
        fits = tma_can_write(stack)
    elif order := _order(family, problem, name):
        fits = not tma_obstacle(stack if order == "C" else stack.mT)
    else:
        fits = tma_order(stack) is not None
    return fits and _is_within_reach(space, array)


def _order(family: Family, problem: Problem, name: str) -> str | None:
    """The one in which the kernels must find this array, if it matters."""
    if name not in ("a", "b") or problem.takes_any_order or family.any_strides:
        return None
    return ("CF" if family.along_k else problem.orders)[name == "b"]


def _readable(space: Workspace, name: str, array: Strided, order: str | None) -> Strided:
    """A copy that the kernels can read."""
    distinct = without_repeats(array)
    if name not in ("a", "b"):
        distinct = distinct[..., *(slice(None if s else 1) for s in array.strides[-2:])]
    return broadcast(repack(space, distinct, order), array.shape)


def _clash(out: Strided, name: str, array: Strided) -> bool:
    """Whether writing `out` could spoil `array`. Each element of c is read before it is written."""
    same = (address_of(out), out.strides, out.dtype) == (
        address_of(array),
        array.strides,
        array.dtype,
    )
    return may_overlap(out, array) and not (same and name in ("out", "c"))

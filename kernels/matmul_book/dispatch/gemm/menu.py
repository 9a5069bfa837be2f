"""Every kernel that the default path can pick for a layer, so that they can be compiled ahead."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from matmul_book.dispatch.gemm import plan
from matmul_book.dispatch.gemm.plan import Family
from matmul_book.dispatch.gemm.shapes import MAX_SIDE
from matmul_book.dispatch.workspaces import Workspace
from matmul_book.general import matvec, portable, portable_tilings
from matmul_book.general.choosing import MENU
from matmul_book.general.portable_cost import thin_operand
from matmul_book.general.problem import Problem
from matmul_book.general.tuning import Choice
from matmul_book.layouts.hardware import Architecture
from matmul_book.layouts.strides import Strided


def menu(arch: Architecture, problem: Problem) -> Iterator[tuple[Family, Problem]]:
    """The default path's family, once with each of the kernels that it can pick for any M."""
    family = plan.family_on(arch, problem, None)
    if not problem.shape[2]:
        yield family, problem
        return
    if family.kind == "bf16x6":
        for splits in 1, 2:
            yield replace(family, launch=partial(plan.run_bf16x6, False, splits=splits)), problem
        return
    tilings = portable_tilings.tilings(problem.a.dtype, problem.tf32, arch)
    thin = dict.fromkeys(["", *(thin_operand(problem, tilings, m) for m in (1, MAX_SIDE))])
    picks = [portable.Pick(*each) for each in product(tilings, (1, 2), thin)]
    families = [Family("wgmma", partial(_if_it_reads, x)) for x in MENU if family.kind == "wgmma"]
    if not families or plan.is_many_and_small(problem):
        families += [
            replace(family, launch=partial(plan.run_portable, x, False), rival=None) for x in picks
        ]
    suited = [x for x in picks if x.cfg.suits(portable.pieces(problem))]
    families += [replace(families[0], rival=partial(_if_a_choice, pick)) for pick in suited]
    yield from ((each, problem) for each in families)
    row = problem if 1 in problem.shape[:2] else _first_row(problem)
    for cfg in matvec.settings(matvec.with_one_row(row)) if matvec.takes(row) else ():
        for splits in 1, 2:
            yield replace(family, rival=partial(_if_a_vector, matvec.Pick(cfg, 1, splits))), row


def _first_row(problem: Problem) -> Problem:
    return problem.with_arrays(lambda name, x: x if name == "b" else x[..., :1, :])


def _if_a_vector(pick: matvec.Pick, _: Workspace, problem: Problem, *__: object) -> Family | None:
    """A batch's first rows are a matrix again, if they share B."""
    return plan.as_vector(pick) if 1 in problem.shape[:2] else None


def _if_a_choice(
    pick: portable.Pick, space: Workspace, problem: Problem, copied: list[Strided]
) -> Family | None:
    return (
        plan.in_place(pick) if plan.has_a_choice(space.arch, _first_row(problem), copied) else None
    )


def _if_it_reads(choice: Choice, space: Workspace, problem: Problem) -> None:
    if choice.can_read(problem.a.dtype, problem.orders):
        plan.run_tuned(choice, False, space, problem)

"""How to mend a race, or a barrier that some threads miss. It depends on where the lines stand."""

import ast
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from matmul_book.simulator.control_flow import Path, Statement, detour_at, detours, path_to
from matmul_book.simulator.machine.ordering import (
    COPY,
    LOAD,
    MMA,
    NEVER,
    ORDINARY,
    READ,
    STORE,
    TMEM_MMA,
    WRITE,
    Access,
    VectorClock,
)
from matmul_book.simulator.source import Site, expression_at, lines_of

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block

_BARRIER = re.compile(r"syncthreads|sync_warpgroup|barrier\(|\.(wait|arrive|acquire|release)\(")
_AFTER = {
    LOAD: "wait on the load's barrier first, with the right parity, and have that barrier expect "
    "every byte",
    STORE: "the storing thread must commit the store and wait for it, then pass a barrier with "
    "the others",
    MMA: "that warpgroup must commit the wgmma and wait for it, and only then release the tile; "
    "whoever refills the tile must wait for every such release",
    TMEM_MMA: "the issuing thread must commit the product to a barrier, and whoever refills the "
    "tile must wait on that barrier. An ordinary arrival does not wait for the tensor cores",
    COPY: "the copying thread must commit the cp.async and wait for its group, then pass a "
    "barrier with the others. wait_for_copies(n) leaves the n newest groups unfinished",
}
_ROLE_BARRIERS = (
    "cuda.syncwarp() for a warp, sync_warpgroup() for a warpgroup, or named_barrier(15, threads) "
    "for other whole warps"
)
_ANY_ORDER = "blocks run in any order, and no barrier joins them"
_GUARD_THE_WORK = "and put only their work under an `if`"


def for_race(block: "Block", first: Access, second: Access, clock: VectorClock) -> str:
    """`second` is made in this block, at this clock, and does not follow `first`."""
    in_one_block = first.origin == second.origin or not second.origin
    if in_one_block and not (first.kind in ORDINARY and second.kind in ORDINARY):
        return _asynchronous(block, first, second)
    fences, fix = block.cluster.fences, _ordinary(block, first, second)
    signal = fences.last_signal(clock)
    if not signal or lines_of(signal) in (lines_of(first.site), lines_of(second.site)):
        return fix
    atomic = f"the atomic at {lines_of(signal)[-1]}"
    scope = "" if in_one_block else ". threadfence_block() does not reach other blocks"
    if fences.lacks_only_a_fence(clock, first, block.number):
        return (
            f"an atomic orders only its own element: call cuda.threadfence() after {atomic}, "
            f"before the {second.kind}{scope}"
        )
    return (
        f"if {atomic} is meant to order these, as a flag, a lock or a count does, it takes a "
        f"cuda.threadfence() on each side: between the {first.kind} and the atomic that signals, "
        f"and between the one that hears it and the {second.kind}{scope}. If not: {fix}"
    )


def for_early_read(block: "Block", read: Access, write: Access) -> str:
    """For a read that has run before a write. Empty, unless the write was meant to go first."""
    early, late, depth = _parting(write, read)
    if depth == min(len(early), len(late)):
        return ""
    if _in_two_roles(early, late, depth) or early[depth].node.lineno < late[depth].node.lineno:
        both_ordinary = write.kind in ORDINARY and read.kind in ORDINARY
        return (_ordinary if both_ordinary else _asynchronous)(block, write, read)
    return ""


def _asynchronous(block: "Block", first: Access, second: Access) -> str:
    if first.kind == COPY and first.time != NEVER:
        roles = _in_two_roles(*_parting(first, second))
        then = _between(block, first, second) if roles else "pass a barrier with the readers"
        return f"a wait covers only the waiting thread's own copies. After it, {then}"
    if first.kind not in ORDINARY:
        return _AFTER[first.kind]
    if (first.kind, second.kind) == (READ, LOAD) and _in_two_roles(*_parting(first, second)):
        return (
            "every reader must have finished before the tile is released, and whoever refills it "
            "must wait for that. If one thread releases it for its warpgroup, as with "
            "pipe.release, call sync_warpgroup() between the reads and the release"
        )
    return _between(block, first, second)


def _ordinary(block: "Block", first: Access, second: Access) -> str:
    kinds, one_line = {first.kind, second.kind}, lines_of(first.site) == lines_of(second.site)
    in_global, across = first.origin is not None, first.origin != second.origin
    element = expression_at(first.site)
    if any(_polls(x) and (in_global or x.kind == READ) for x in (first, second)):
        return (
            "a loop may never see an ordinary write. Set the flag with cuda.atomic.exch after a "
            "cuda.threadfence(), poll it with cuda.atomic.add(flag, index, 0), and call "
            "cuda.threadfence() after the loop"
        )
    if one_line and kinds == {READ, WRITE} and element and element == expression_at(second.site):
        why = _ANY_ORDER if across else "this line reads and then writes, and others come between"
        return (
            f"{why}. Use an atomic, such as cuda.atomic.add, which does both in one step. Or, if "
            "each thread was meant to have its own element, mend the index"
        )
    if across and first.cluster != second.cluster:
        return (
            f"{_ANY_ORDER}. Give each its own elements, write to an array that no block reads, or "
            "split the work into two launches"
        )
    if across:
        return "give each block its own elements, or put sync_cluster() between the two"
    if one_line and kinds == {WRITE}:
        return _two_stores(block, first, second)
    many_blocks = in_global and block.grid.grid_dim != (1, 1, 1)
    if one_line and kinds == {READ, WRITE}:
        if many_blocks:
            return "one thread reads what another writes, so write the results to a second array"
        return _neighbours(block, second)
    launches = ". If blocks share elements too, split the work into two launches instead"
    return _between(block, first, second) + (launches if many_blocks else "")


def _polls(access: Access) -> bool:
    """Whether it is in the test of a loop that does nothing but wait."""
    path = path_to(access.site)
    if not path or not isinstance(loop := path[-1].node, ast.While) or _has_barrier([loop]):
        return False
    return all(isinstance(x, ast.Pass | ast.Expr | ast.Continue) for x in loop.body)


def _two_stores(block: "Block", first: Access, second: Access) -> str:
    one, other = (block.threads[x.threads[0]].xyz for x in (first, second))
    axis = next(name for name, a, b in zip("xyz", one, other, strict=True) if a != b)
    fix = (
        "several threads store to one element from this line. Give each its own, by an index that "
        f"has threadIdx.{axis} in it and an array with room for that, or let just one thread store"
    )
    if loop := _innermost_loop(path_to(second.site)):
        fix += f". If they take it in turns, {_end_turns(block, loop)}"
    return fix


def _neighbours(block: "Block", access: Access) -> str:
    """For a line that reads one element and writes another."""
    path = path_to(access.site)
    split = _put(block, path, "split the line: read into a variable, call {}, and then write")
    if (loop := _innermost_loop(path)) and not _has_barrier([loop[-1].node]):
        return (
            f"{_end_turns(block, loop)}. If a thread reads what another writes in the same turn, "
            "also split the line, with one more such barrier between its read and its write"
        )
    return f"one thread reads what another writes, so {split}"


def _between(block: "Block", first: Access, second: Access) -> str:
    """For a race that a barrier within the block can mend."""
    one, other, depth = _parting(first, second)
    if depth and _in_two_calls(first.site, second.site):
        return _put(
            block, path_to(first.site[:1]), "split the line, and put {} between its two calls"
        )
    if depth == min(len(one), len(other)):
        return _put(block, one[:depth], "put {} between the two")
    if _in_two_roles(one, other, depth):
        branch = next(x for x in one if x.divides)
        return (
            f"{branch} gives these to different roles, and a barrier for the whole block would "
            "deadlock in either. Hand over through an mbarrier, made before the branch: each "
            "thread that must go first calls arrive() after its access, and the others wait() "
            "before theirs. For whole warps, named_barrier(15, threads) in both roles does the "
            "same. In a loop, hand back in the same way"
        )
    early, late = sorted((one[depth], other[depth]), key=lambda x: x.node.lineno)
    if early.body is not late.body:
        words = f"make the two arms of {one[depth - 1]} into two `if`s, with {{}} between them"
        return _put(block, one[:depth], words)
    loop = _innermost_loop(one[:depth])
    has_one = _has_barrier(early.body[early.number + 1 : late.number])
    if loop and has_one:
        return _end_turns(block, loop)
    if list(detours((*one[:depth], late))) == list(detours((*one[:depth], early))):
        place, where = late, f"just before {late}"
    else:  # some threads leave on the way
        place, where = early, f"right after {early}"
    if loop and not _has_barrier([loop[-1].node]):
        where += ", and again at the end of each turn"
    need = "the barrier between them must count both threads. See that it does, or"
    words = f"{need if has_one else 'the two need a barrier:'} put {{}} {where}"
    return _put(block, (*one[:depth], place), words)


def _parting(first: Access, second: Access) -> tuple[Path, Path, int]:
    """The paths to two accesses, and how many statements they have in common."""
    one, other = path_to(first.site), path_to(second.site)
    pairs = enumerate(zip(one, other, strict=False))
    apart = (depth for depth, (a, b) in pairs if a.node is not b.node)
    return one, other, next(apart, min(len(one), len(other)))


def _in_two_calls(first: Site, second: Site) -> bool:
    """Whether one line of the kernel makes both, in different calls."""
    if min(len(first), len(second)) < 2 or lines_of(first[:1]) != lines_of(second[:1]):
        return False
    return expression_at(first[:1]) != expression_at(second[:1])


def _in_two_roles(one: Path, other: Path, depth: int) -> bool:
    """Whether they are in branches that run side by side, and cannot be put one after the other."""
    if depth == min(len(one), len(other)):
        return False
    a, b = one[depth], other[depth]
    if a.body is b.body:
        talking = a.divides and b.divides and _has_barrier([a.node]) and _has_barrier([b.node])
        return talking or (a.picks_role and b.picks_role)
    branch = one[depth - 1]
    looping = any(x.is_loop for x in one[depth:] + other[depth:])
    return branch.picks_role or (branch.divides and (looping or _has_barrier([branch.node])))


def _innermost_loop(path: Path) -> Path:
    return path[: max((i + 1 for i, x in enumerate(path) if x.is_loop), default=0)]


def _has_barrier(nodes: Iterable[ast.stmt]) -> bool:
    return any(_BARRIER.search(ast.unparse(node)) for node in nodes)


def _end_turns(block: "Block", loop: Path) -> str:
    node = loop[-1].node
    assert isinstance(node, ast.For | ast.While)
    end = loop[-1]._replace(node=(end_node := ast.Pass()), body=[*node.body, end_node])
    return _put(
        block, (*loop, end), f"end each turn of {loop[-1]} with {{}}, outside any `if` in it"
    )


def _put(block: "Block", path: Path, words: str) -> str:
    """`words`, with a barrier for `{}` that can stand at this place, and how to make room."""
    in_part = path and path[-1].code is not path[0].code and "cuda" not in path[-1].code.co_names
    whole = f"named_barrier(0, {len(block.threads)})" if in_part else "cuda.syncthreads()"
    found = list(detours(path))
    role = next((x for x in found if x.picks_role), None)
    sentences = [words.format("the role's barrier" if role else whole)]
    if role:
        sentences += [f"Only one role takes {role}, so one for the whole block would deadlock"]
        sentences += [f"Use {_ROLE_BARRIERS}"]
    if found and found[0] is not role:
        if isinstance(found[0].node, ast.If):
            instead = f"; or, if that is a role's branch, use {_ROLE_BARRIERS}"
            how = f"close {found[0]} before it and open it again after{'' if role else instead}"
        else:
            how = _way_round(found[0])
        sentences += [f"All the barrier's threads must reach it: {how}"]
    return ". ".join(sentences)


def to_reach(sites: Iterable[Site], instead: str = "") -> str:
    """How to bring every thread to a barrier, or the like, which some have met at these sites.

    `instead` is another way, for when it stands in a branch.
    """
    found = next(filter(None, map(detour_at, sites)), None)
    if found and not isinstance(found.node, ast.If):
        return _way_round(found)
    return f"move it out of {found or 'the branch'}" + (f", or {instead}" if instead else "")


def _way_round(detour: Statement) -> str:
    if detour.is_loop:
        return (
            f"they go round {detour} different numbers of times. Give them all the same number of "
            f"turns, {_GUARD_THE_WORK}"
        )
    fix = f"{detour} takes some away. Let them stay, {_GUARD_THE_WORK}"
    if isinstance(detour.node, ast.Return):
        fix += ". A GPU often lets an early return pass, but CUDA does not promise to"
    return fix


def to_come_as_one(first: Site, second: Site) -> str:
    """For lanes of a warp that come to a barrier from two places."""
    one, other = path_to(first), path_to(second)
    if one and one == other and isinstance(one[-1].node, ast.While):
        return (
            "Python compiles a `while`'s test twice, and a `continue` goes to the other copy. "
            "Write `while True:`, and begin its body with `if not ...: break`"
        )
    return f"a warp must come to a barrier as one: {to_reach([first, second])}"

"""How to mend a race, or a barrier that some threads miss. It depends on where the lines stand."""

import ast
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from matmul_book.simulator.control_flow import Path, Statement, detour_at, detours, path_to
from matmul_book.simulator.machine.ordering import (
    ATOMIC,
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
    pair, fences = _Pair(block, first, second), block.cluster.fences
    signal = fences.last_signal(clock)
    if not (signal and pair.is_ordinary) or lines_of(signal) in pair.lines:
        return pair.fix()
    atomic = f"the atomic at {lines_of(signal)[-1]}"
    scope = ". threadfence_block() does not reach other blocks" if pair.across_blocks else ""
    if fences.lacks_only_a_fence(clock, first, block.number):
        return (
            f"an atomic orders only its own element: call cuda.threadfence() after {atomic}, "
            f"before the {second.kind}{scope}"
        )
    return (
        f"if {atomic} is meant to order these, as a flag, a lock or a count does, it takes a "
        f"cuda.threadfence() on each side: between the {first.kind} and the atomic that signals, "
        f"and between the one that hears it and the {second.kind}{scope}. If not: {pair.fix()}"
    )


def for_early_read(block: "Block", read: Access, write: Access) -> str:
    """For a read that has run before a write. Empty, unless the write may be meant to go first."""
    pair = _Pair(block, write, read)
    is_above = pair.parting and pair.parting[0] is pair.paths[0][len(pair.common)]
    return pair.fix() if is_above or pair.loop or pair.in_two_roles else ""


class _Pair:
    """Two accesses with no order between them, and where they stand in the source."""

    def __init__(self, block: "Block", first: Access, second: Access) -> None:
        self.block, self.first, self.second = block, first, second
        self.kinds = {first.kind, second.kind}
        self.is_ordinary = self.kinds <= {*ORDINARY}
        self.in_global = second.origin is not None
        self.across_blocks = self.in_global and first.origin != second.origin
        self.lines = lines_of(first.site), lines_of(second.site)
        self.paths = one, other = path_to(first.site), path_to(second.site)
        apart = [(a, b) for a, b in zip(one, other, strict=False) if a.node is not b.node]
        # The statements round both, and then the first two that differ, from the top down.
        self.common = one[: one.index(apart[0][0])] if apart else min(one, other, key=len)
        self.parting = sorted(apart[0], key=lambda x: x.node.lineno) if apart else []
        loops = [self.common[: i + 1] for i, x in enumerate(self.common) if x.is_loop]
        self.loop = loops[-1] if loops else ()

    @property
    def in_two_roles(self) -> bool:
        """Whether they are in branches that run side by side, and not one after the other."""
        if not self.parting:
            return False
        upper, lower = self.parting
        if upper.body is lower.body:
            both = all(x.picks_role or (x.divides and _has_barrier([x.node])) for x in self.parting)
            return both or (upper.divides and upper.returns)
        branch, depth = self.common[-1], len(self.common)
        looping = any(x.is_loop for path in self.paths for x in path[depth:])
        return branch.picks_role or (branch.divides and (looping or _has_barrier([branch.node])))

    @property
    def updates_one_element(self) -> bool:
        """Whether each thread reads an element and then writes it, with no barrier on the way."""
        if self.kinds != {READ, WRITE}:
            return False
        read, write = self.paths if self.first.kind == READ else self.paths[::-1]
        if self.parting:
            upper, lower = self.parting
            if upper is not read[-1] or lower is not write[-1] or self._has_barrier_between:
                return False
        element = expression_at(self.first.site)
        return bool(element) and element == expression_at(self.second.site)

    @property
    def _has_barrier_between(self) -> bool:
        upper, lower = self.parting
        return _has_barrier(
            x for x in upper.body if upper.node.lineno < x.lineno < lower.node.lineno
        )

    @property
    def _in_two_calls(self) -> Path:
        """The path to a line that makes both, if it does so in two different calls."""
        one, other = self.first.site, self.second.site
        for depth in range(1, min(len(one), len(other))):
            if (line := path_to(one[:depth])) != path_to(other[:depth]):
                break
            if expression_at(one[:depth]) != expression_at(other[:depth]):
                return line
        return ()

    def fix(self) -> str:
        first, one_line = self.first, self.lines[0] == self.lines[1]
        if not (self.is_ordinary or self.across_blocks):
            return self._for_asynchronous_work()
        if any(map(_polls, self.paths)) and (self.in_global or ATOMIC not in self.kinds):
            return (
                "a loop may never see an ordinary write. Set the flag with cuda.atomic.exch after "
                "a cuda.threadfence(), poll it with cuda.atomic.add(flag, index, 0), and call "
                "cuda.threadfence() after the loop"
            )
        if self.updates_one_element:
            why = "each thread reads and then writes, and others come between"
            return (
                f"{_ANY_ORDER if self.across_blocks else why}. Use an atomic, such as "
                "cuda.atomic.add or .max, which does both in one step. Or, if each was meant to "
                "have its own element, mend the index"
            )
        if self.across_blocks:
            return self._across_blocks()
        if one_line and self.kinds == {WRITE}:
            one, other = (self.block.threads[x.threads[0]].xyz for x in (first, self.second))
            axis = next(name for name, a, b in zip("xyz", one, other, strict=True) if a != b)
            return (
                "several threads store to one element from this line. Give each its own, by an "
                f"index that has threadIdx.{axis} in it and an array with room for that, or let "
                "just one thread store"
            ) + (f". If they take it in turns, {self._end_turns()}" if self.loop else "")
        if not self.in_global or self.block.grid.grid_dim == (1, 1, 1):
            return self._barrier()
        if one_line:
            return "one thread reads what another writes, so write the results to a second array"
        return f"{self._barrier()}. If blocks share elements too, split the work into two launches"

    def _across_blocks(self) -> str:
        if self.first.cluster == self.second.cluster:
            return "give each block its own elements, or put sync_cluster() between the two"
        if self.kinds == {WRITE, ATOMIC}:
            return f"{_ANY_ORDER}. Set the element before the launch, and not in it"
        return (
            f"{_ANY_ORDER}. Give each its own elements, write to an array that no block reads, or "
            "split the work into two launches"
        )

    def _for_asynchronous_work(self) -> str:
        first = self.first
        if first.kind == COPY and first.time != NEVER:
            then = self._barrier() if self.in_two_roles else "pass a barrier with the readers"
            return f"a wait covers only the waiting thread's own copies. After it, {then}"
        if first.kind not in ORDINARY:
            return _AFTER[first.kind]
        if (first.kind, self.second.kind) == (READ, LOAD) and self.in_two_roles:
            return (
                "every reader must have finished before the tile is released, and whoever refills "
                "it must wait for that. If one thread releases it for its warpgroup, as with "
                "pipe.release, call sync_warpgroup() between the reads and the release"
            )
        return self._barrier()

    def _barrier(self) -> str:
        """For a race that a barrier within the block can mend."""
        if self._in_two_calls:
            words = "split the line, and put {} between its two calls"
            return _put(self.block, self._in_two_calls, words)
        if self.in_two_roles:
            branch = next(x for x in (*self.common[-1:], *self.parting) if x.divides)
            return (
                f"{branch} gives these to different roles, and a barrier for the whole block would "
                "deadlock in either. Hand over through an mbarrier, made before the branch: each "
                "thread that must go first calls arrive() after its access, and the others wait() "
                "before theirs. For whole warps, named_barrier(15, threads) in both roles does the "
                "same. In a loop, hand back in the same way"
            )
        turns_overlap = bool(self.loop) and not _has_barrier([self.loop[-1].node])
        if self.parting and self.parting[0].body is self.parting[1].body:
            return self._between_statements(turns_overlap)
        if self.parting:
            words = f"make the two arms of {self.common[-1]} into two `if`s, with {{}} between them"
        elif self.common or self.lines[0] == self.lines[1]:
            words = "split the line: read into a variable, put in {}, and then write"
        else:
            words = "put {} between the two"
        if turns_overlap:
            also = words.format("one more such barrier")
            return f"{self._end_turns()}. If threads clash within one iteration too, {also}"
        return _put(self.block, self.common, words)

    def _between_statements(self, turns_overlap: bool) -> str:
        if self.loop and self._has_barrier_between:
            return self._end_turns()
        upper, lower = ((*self.common, x) for x in self.parting)
        if [*detours(upper)] == [*detours(lower)]:
            place, words = lower, f"put {{}} just before {lower[-1]}"
        else:  # some threads leave on the way
            place, words = upper, f"put {{}} right after {upper[-1]}"
        if turns_overlap:
            words += ", and again at the end of each iteration"
        miscounts = "the barrier between them must count both threads. See that it does, or"
        why = miscounts if self._has_barrier_between else "the two need a barrier:"
        return _put(self.block, place, f"{why} {words}")

    def _end_turns(self) -> str:
        loop = self.loop[-1]
        words = f"end each iteration of {loop} with {{}}, outside any `if` in it"
        return _put(self.block, (*self.loop, loop.end_of_turn), words)


def _polls(path: Path) -> bool:
    """Whether it ends at the test of a loop that does nothing but wait."""
    if not path or not isinstance(loop := path[-1].node, ast.While) or _has_barrier([loop]):
        return False
    return all(isinstance(x, ast.Pass | ast.Expr | ast.Continue) for x in loop.body)


def _has_barrier(nodes: Iterable[ast.stmt]) -> bool:
    return any(_BARRIER.search(ast.unparse(node)) for node in nodes)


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
            f"iterations, {_GUARD_THE_WORK}"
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

"""When no thread can run: who waits for what."""

from collections import defaultdict
from operator import itemgetter
from typing import TYPE_CHECKING

from matmul_book.simulator.control_flow import detour_at
from matmul_book.simulator.source import Site, name_threads

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block
    from matmul_book.simulator.machine.thread import Thread

_MOST_SHOWN = 5
_CIRCLE = (
    "nobody is left to arrive. Check that each arrival is made, and each wait's parity: it is the "
    "phase's number % 2"
)
_IN_A_RING = ", so it flips on every lap, and a producer's first lap waits for parity 1"
_DESERTED = (
    "block {} has ended while its cluster still needs it. Each block must make every arrival and "
    "every multicast that its peers wait for, even if it has no tile of its own"
)
_CROWDED = (
    "these blocks may be waiting for one that cannot start until they end. A GPU holds only so "
    "many at once, and the simulator one for each of an H100's SMs: launch fewer, or launch twice"
)
_Explanation = tuple[str, list[tuple[str, Site]], str]


def explain_loops(threads: list["Thread"], crowded: bool) -> _Explanation:
    looping: dict[Site, list[int]] = defaultdict(list)
    for thread in threads:
        looping[thread.site].append(thread.index)
    fix = "change what the loop tests, in its body or in another thread"
    if threads[0].block.grid.grid_dim != (1, 1, 1) and not threads[0].block.cluster.polls:
        fix += ". To wait for another block, poll with an atomic"
    return (
        "a loop comes round to the same state, and no running thread changes what it reads",
        [(name_threads(who), site) for site, who in looping.items()][:_MOST_SHOWN],
        _CROWDED if crowded else fix,
    )


def explain_deadlock(blocks: list["Block"]) -> _Explanation:
    """The problem, the threads that wait, and the fix, for the blocks of one cluster."""
    actors: list[tuple[str, Site]] = []
    fixes: list[tuple[bool, str]] = []
    ended = []
    for block in blocks:
        whose = f" of block {block.name}" if len(blocks) > 1 else ""
        waiting: dict[tuple[str, Site], list[int]] = defaultdict(list)
        reasons = {x: x.explain() for x in {thread.waiting_on for thread in block.threads} if x}
        for thread in block.threads:
            if thread.waiting_on:
                what, fix = reasons[thread.waiting_on]
                if fix and (what, thread.site) not in waiting:
                    fixes.append((detour_at(thread.site) is None, fix))
                waiting[what, thread.site].append(thread.index)
        actors += [
            (f"{name_threads(who)}{whose} wait{'s' if len(who) == 1 else ''} {what}", site)
            for (what, site), who in waiting.items()
        ]
        if block.ended:
            ended.append(f"all of block {block.name}")
            fixes.insert(0, (False, _DESERTED.format(block.name)))
        elif gone := [thread.index for thread in block.threads if thread.coroutine.dead]:
            ended.append(name_threads(gone) + whose)
    problem = f"no thread{' of the cluster' if len(blocks) > 1 else ''} can go on"
    if ended:
        problem += f" ({' and '.join(ended)} ended already)"
    if len(actors) > _MOST_SHOWN:
        problem += f"; these are {_MOST_SHOWN} of {len(actors)} waits"
    circle = _CIRCLE + (_IN_A_RING if len(blocks[0].barriers) > 1 else "")
    # A wait that every thread comes to is more likely held up by one in a branch than at fault.
    return problem, actors[:_MOST_SHOWN], min(fixes, key=itemgetter(0))[1] if fixes else circle

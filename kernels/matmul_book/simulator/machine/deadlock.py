"""When no thread can run: who waits for what."""

from collections import defaultdict
from typing import TYPE_CHECKING

from matmul_book.simulator.source import Site, name_threads, site_of

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block
    from matmul_book.simulator.machine.thread import Thread

_MOST_SHOWN = 5
_CIRCLE = (
    "nobody is left to arrive. Check that each arrival is made, and each wait's parity: it is the "
    "phase's number % 2, so it flips on every lap, and a producer's first lap waits for parity 1"
)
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
        looping[site_of(thread.coroutine.gr_frame)].append(thread.index)
    return (
        "a loop comes round to the same state, and no running thread changes what it reads",
        [(name_threads(who), site) for site, who in looping.items()][:_MOST_SHOWN],
        _CROWDED if crowded else "change what the loop tests, in its body or in another thread",
    )


def explain_deadlock(blocks: list["Block"]) -> _Explanation:
    """The problem, the threads that wait, and the fix, for the blocks of one cluster."""
    actors: list[tuple[str, Site]] = []
    fixes, ended = [], []
    for block in blocks:
        whose = f" of block {block.name}" * (len(blocks) > 1)
        waiting: dict[tuple[str, Site], list[int]] = defaultdict(list)
        reasons: dict[int, tuple[str, str]] = {}
        for thread in block.threads:
            if thread.waiting_on is None:
                continue
            if id(thread.waiting_on) not in reasons:
                reasons[id(thread.waiting_on)] = thread.waiting_on.explain()
            what, _ = reasons[id(thread.waiting_on)]
            waiting[what, site_of(thread.coroutine.gr_frame)].append(thread.index)
        fixes += [fix for _, fix in reasons.values() if fix]
        actors += [
            (f"{name_threads(who)}{whose} wait{'s' * (len(who) == 1)} {what}", site)
            for (what, site), who in waiting.items()
        ]
        if block.ended:
            ended.append(f"all of block {block.name}")
            fixes.insert(0, _DESERTED.format(block.name))
        elif gone := [thread.index for thread in block.threads if thread.coroutine.dead]:
            ended.append(name_threads(gone) + whose)
    problem = f"no thread{' of the cluster' * (len(blocks) > 1)} can go on"
    if ended:
        problem += f" ({' and '.join(ended)} ended already)"
    if len(actors) > _MOST_SHOWN:
        problem += f"; these are {_MOST_SHOWN} of {len(actors)} waits"
    return problem, actors[:_MOST_SHOWN], next(iter(fixes), _CIRCLE)

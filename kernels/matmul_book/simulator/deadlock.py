"""When no thread can run: who waits for what."""

from collections import defaultdict
from typing import TYPE_CHECKING

from matmul_book.simulator.source import Site, name_threads, site_of

if TYPE_CHECKING:
    from matmul_book.simulator.thread import Thread

_MOST_SHOWN = 5
_CIRCLE = (
    "nobody is left to arrive. Check that each arrival is made, and each wait's parity: it is the "
    "phase's number % 2, so it flips on every lap, and a producer's first lap waits for parity 1"
)


def explain_deadlock(threads: list["Thread"]) -> tuple[str, list[tuple[str, Site]], str]:
    """The problem, the threads that wait, and the fix."""
    waiting: dict[tuple[str, Site], list[int]] = defaultdict(list)
    fixes: dict[str, None] = {}
    reasons: dict[int, tuple[str, str]] = {}
    for thread in threads:
        if thread.waiting_on is None:
            continue
        if id(thread.waiting_on) not in reasons:
            reasons[id(thread.waiting_on)] = thread.waiting_on.explain()
        (what, fix), site = reasons[id(thread.waiting_on)], site_of(thread.coroutine.gr_frame)
        waiting[what, site].append(thread.index)
        if fix:
            fixes[fix] = None
    actors = [
        (f"{name_threads(who)} wait{'s' * (len(who) == 1)} {what}", site)
        for (what, site), who in waiting.items()
    ]
    ended = [thread.index for thread in threads if thread.coroutine.dead]
    problem = "no thread can go on"
    if ended:
        problem += f" ({name_threads(ended)} ended already)"
    if len(actors) > _MOST_SHOWN:
        problem += f"; these are {_MOST_SHOWN} of {len(actors)} waits"
    return problem, actors[:_MOST_SHOWN], next(iter(fixes), _CIRCLE)

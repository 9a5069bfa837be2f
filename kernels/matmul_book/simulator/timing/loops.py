"""How a dry run gets through a long loop: it runs some of the turns, and infers the rest."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matmul_book.simulator.timing.thread import LoneThread

UNROLLED = 16  # the compiler is taken to unroll a loop of so few turns
_LONGEST_PERIOD = 32
_LAST_TURNS = 4  # are always run, since they often differ
_CHECKS = 4  # stretches of skipped turns, each followed by two that are run
_CHEAP, _DEAR = 500, 50_000  # effort, which is about the number of calls that a thread makes
_MOST_ROUNDS = 10


class Mode(Enum):
    WHOLE = auto()  # every turn counts: those that are skipped repeat earlier ones
    SIZE = auto()  # the same, but blind to which barrier is used, so that turns repeat sooner
    SKETCH = auto()  # just enough turns to reach every line
    GLANCE = auto()  # just enough to see where each loop's loads begin
    PROLOGUE = auto()  # every turn, up to one of the block's first barriers


class Enough(BaseException):
    """Ends a thread that has shown what was wanted."""


class Irregular(BaseException):
    """Turns were skipped, and those after them were not as foreseen. The thread starts again."""


@dataclass
class Loop:
    """What earlier threads have shown of one loop in the source."""

    effort: float = 0  # of a turn
    works: bool = False  # it does more than work out integers
    loads: bool = False
    loads_within: bool = False  # in a loop of its own
    looks_up: bool = False  # it reads a small array of integers, which may steer it
    regular: bool = True
    periods: dict[Mode, int] = field(default_factory=dict)  # after how many turns they repeat
    novel: set[int] = field(default_factory=lambda: {0, 1})  # turns that first reached some line


def for_loop(thread: "LoneThread", items: Iterable[Any], count: int, size: int) -> Iterator[Any]:
    """The turns to run, of `count`. `size` is that of the loop's body."""
    if thread.mode is Mode.PROLOGUE:
        return iter(items)
    place = thread.place()
    loop = thread.launch.loops.get(place)
    if loop is None:
        loop = thread.launch.loops[place] = Loop(regular=not thread.launch.thorough)
    thread.length += count
    if thread.mode in (Mode.WHOLE, Mode.SIZE) or not loop.effort:
        return _repeating(thread, loop, place, items, count, size)
    if not loop.works and count * loop.effort < _DEAR:
        return iter(items)
    if thread.mode is Mode.SKETCH:
        return _sketched(thread, loop, place, items, count)
    return _glanced(thread, loop, items, count, size)


def while_turn(thread: "LoneThread", turn: int, size: int) -> None:
    """Nothing says when such a loop will end, so no turn is skipped."""
    thread.turn(thread.place(), size, 1)
    thread.length += 1
    if thread.mode is Mode.SKETCH and turn > 2 and thread.size > _DEAR and thread.worked:
        raise Enough
    if thread.mode is Mode.GLANCE and thread.loaded != thread.loaded_by_last_round:
        thread.next_round(_MOST_ROUNDS)


def _repeating(
    thread: "LoneThread", loop: Loop, place: int, items: Iterable[Any], count: int, size: int
) -> Iterator[Any]:
    rest, ops, start, outer = iter(items), thread.ops, thread.effort, thread.loop
    turns: list[tuple[Any, ...]] = []  # what each did
    pattern: list[tuple[Any, ...]] = []  # and what all are foreseen to do, once they repeat
    done = run = origin = unchecked = stretch = 0
    long = not 0 <= count <= UNROLLED
    try:
        while (item := next(rest, _END)) is not _END:
            if long:
                thread.turn(
                    place, 0 if loop.works else size, 0.25
                )  # the compiler unrolls such a loop four times
            first, seen, thread.loop = len(ops), len(thread.seen), loop
            before = thread.worked, thread.loaded, thread.looked_up
            try:
                yield item
            finally:  # the kernel may leave the loop here
                run += 1
                thread.spend(1 + size // 64)
                _learn(thread, loop, before, outer)
                if len(thread.seen) > seen:
                    loop.novel.add(done if 2 * done < count or count < 0 else done - count)
            done += 1
            if not long or not loop.regular or count < 0:
                continue
            thread.flush(place)
            turns.append(tuple(ops[first - 1 :]))
            if unchecked:
                if turns[-1] != pattern[(done - 1 - origin) % len(pattern)]:
                    break
                unchecked -= 1
            left = count - done - _LAST_TURNS - 2
            if not pattern and left > 0:
                each = (thread.effort - start) / run
                limit = _CHEAP if loop.works and not loop.looks_up else _DEAR
                known = loop.periods.get(thread.mode)  # then less evidence will do
                if left * each > limit and run >= (4 if known else min(40, max(4, limit / each))):
                    pattern, origin = _period(turns, known or 1), done
                    stretch = -(-left // (_CHECKS if each < limit else 1)) + len(pattern)
                    loop.periods[thread.mode] = len(pattern) or known or 0
            if pattern and not unchecked and (times := min(left, stretch) // len(pattern)) > 0:
                at = (done - origin) % len(pattern)
                ops.append(("repeat", place, times, sum(pattern[at:] + pattern[:at], ())))
                done, unchecked = done + times * len(pattern), 2
                rest = _from(items, done)
    finally:
        thread.loop = outer
        loop.effort = loop.effort or (thread.effort - start) / max(run, 1)
        if unchecked:
            loop.regular, thread.spoiled = False, True
    if unchecked:
        raise Irregular


_END: Any = object()


def _learn(thread: "LoneThread", loop: Loop, before: tuple[int, ...], outer: Loop | None) -> None:
    loop.works |= thread.worked > before[0]
    loop.loads |= thread.loaded > before[1]
    loop.looks_up |= thread.looked_up > before[2]
    if outer and loop.loads:
        outer.loads_within = True


def _period(turns: list[tuple[Any, ...]], least: int) -> list[tuple[Any, ...]]:
    """The last few turns, if all but the earliest repeat them."""
    steady = turns[len(turns) // 4 :]
    for period in range(least, min(_LONGEST_PERIOD, len(steady) * 2 // 3) + 1):
        if steady[period:] == steady[:-period]:
            return steady[-period:]
    return []


def _from(items: Iterable[Any], first: int) -> Iterator[Any]:
    if hasattr(items, "__getitem__"):
        return map(items.__getitem__, range(first, len(items)))  # type: ignore[arg-type]
    deque(islice(rest := iter(items), first), 0)
    return rest


def _sketched(
    thread: "LoneThread", loop: Loop, place: int, items: Iterable[Any], count: int
) -> Iterator[Any]:
    if count > UNROLLED:
        thread.note("turn", place, 0)
    if count * loop.effort < _CHEAP / 2:
        return iter(items)
    chosen = sorted({turn % count for turn in loop.novel if -count <= turn < count})
    if loop.looks_up or not hasattr(items, "__getitem__"):  # a turn may need those before it
        return islice(items, chosen[-1] + 1)
    return map(items.__getitem__, chosen)


def _glanced(
    thread: "LoneThread", loop: Loop, items: Iterable[Any], count: int, size: int
) -> Iterator[Any]:
    """The first turn that loads anything stands for the rest, but each tile is a round."""
    outer, loaded = thread.stands_for, thread.loaded
    by_tile = loop.loads_within and (loop.looks_up or (thread.launch.one_wave and outer == 1))
    try:
        for turn, item in enumerate(items):
            thread.spend(1 + size // 128)
            thread.stands_for = outer if by_tile else outer * max(1, count - turn)
            yield item
            if not by_tile and (thread.loaded > loaded or not loop.loads):
                break
    finally:
        thread.stands_for = outer
    if thread.loaded > loaded and outer == 1 and not by_tile:
        thread.next_round(_MOST_ROUNDS)

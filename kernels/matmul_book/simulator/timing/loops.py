"""How a dry run gets through a long loop: it runs some of the turns, and infers the rest."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matmul_book.simulator.timing.thread import LoneThread

UNROLLED = 16  # the compiler is taken to unroll a loop of so few turns,
_UNROLLED_SIZE = 4096  # and a longer one whose turns come to no more bytecode than this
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
    short: bool | None = None  # so that a sketch runs all its turns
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
    if count and getattr(items, "step", 1) != 1:
        thread.note("stride", place)
    if thread.mode in (Mode.WHOLE, Mode.SIZE) or not loop.effort:
        return _repeating(thread, loop, place, items, count, size)
    if not loop.works and count * loop.effort < _DEAR:
        return iter(items)
    if isinstance(items, tuple) and _is_unrolled(items, count, size):  # each may be another array
        return iter(items)
    if thread.mode is Mode.SKETCH:
        return _sketched(thread, loop, place, items, count, size)
    return _glanced(thread, loop, items, count, size)


def while_turn(thread: "LoneThread", turn: int, size: int) -> None:
    """Nothing says when such a loop will end, so no turn is skipped."""
    thread.turn(thread.place(), size, 1)
    thread.length += 1
    if thread.mode is Mode.SKETCH and turn > 2 and thread.size > _DEAR and thread.worked:
        raise Enough
    if thread.mode is Mode.GLANCE and thread.loaded != thread.loaded_by_last_round:
        thread.next_round(_MOST_ROUNDS)


def _is_unrolled(items: Iterable[Any], count: int, size: int) -> bool:
    """A short loop's bounds are taken to be constants, unless it has a step of its own."""
    is_short = 0 <= count <= UNROLLED or 0 < count * size <= _UNROLLED_SIZE
    return is_short and getattr(items, "step", 1) == 1


class _Turn(NamedTuple):
    ops: tuple[Any, ...]
    gaps: list[int]  # between the two sides of each comparison of integers


def _repeating(
    thread: "LoneThread", loop: Loop, place: int, items: Iterable[Any], count: int, size: int
) -> Iterator[Any]:
    """Once the turns repeat, stretches of them are skipped. The two after each are checked."""
    rest, ops, start, outer = iter(items), thread.ops, thread.effort, thread.loop
    turns: list[_Turn] = []  # since the last change
    foreseen: list[_Turn] = []
    done = run = period = 0
    long, was_unrolled = not _is_unrolled(items, count, size), thread.unrolled
    try:
        while (item := next(rest, _END)) is not _END:
            if long:  # the compiler unrolls such a loop four times
                thread.turn(place, 0 if loop.works else size, 0.25)
            first, seen, compared, thread.loop = len(ops), len(thread.seen), len(thread.gaps), loop
            thread.unrolled = not long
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
            turn = _Turn(tuple(ops[first - 1 :]), thread.gaps[compared:])
            del thread.gaps[compared:]
            if foreseen and not _as_foreseen(turn, foreseen[0]):
                break
            if period and not foreseen and turn.ops != turns[-period].ops:
                turns, period = [], 0
            turns.append(turn)
            foreseen, left = foreseen[1:], count - done - _LAST_TURNS - 2
            each = (thread.effort - start) / run
            limit = _CHEAP if loop.works and not loop.looks_up else _DEAR
            if foreseen or left * each <= limit * (not period):
                continue
            if not period:
                known = loop.periods.get(thread.mode)  # then less evidence will do
                if len(turns) >= (4 if known else min(40, max(4, limit / each))):
                    period = _period([x.ops for x in turns[-5 * _LONGEST_PERIOD :]], known or 1)
                    loop.periods[thread.mode] = period or known or 0
            if period:
                most = min(left, count // _CHECKS + period if each < limit else left) // period
                if (times := int(min(most, _until_change(turns, period)))) > 0:
                    ops.append(("repeat", place, times, sum((x.ops for x in turns[-period:]), ())))
                    turns = _later(turns, period, times)
                    foreseen = [
                        *_later(turns, period, 1)[period:],
                        *_later(turns, period, 2)[period:],
                    ][:2]
                    done += times * period
                    rest = _from(items, done)
    finally:
        thread.loop, thread.unrolled = outer, was_unrolled
        loop.effort = loop.effort or (thread.effort - start) / max(run, 1)
        if foreseen:
            loop.regular, thread.spoiled = False, True
    if foreseen:
        raise Irregular


_END: Any = object()


def _as_foreseen(turn: _Turn, foreseen: _Turn) -> bool:
    """A loop over tiles compares their rows, which follow no line. Its operations must do."""
    over_tiles = any(op[0] == "turn" for op in turn.ops[1:])
    return turn.ops == foreseen.ops and (over_tiles or turn.gaps == foreseen.gaps)


def _period(turns: list[tuple[Any, ...]], least: int) -> int:
    """After how many turns all but the earliest repeat, or 0."""
    steady = turns[len(turns) // 4 :]
    periods = range(least, min(_LONGEST_PERIOD, len(turns) // 2, len(steady) * 2 // 3) + 1)
    return next((x for x in periods if steady[x:] == steady[:-x]), 0)


def _later(turns: list[_Turn], period: int, times: int) -> list[_Turn]:
    """The last two periods, so many periods on, if each gap goes on changing as it has."""
    pairs = list(zip(turns[-2 * period : -period], turns[-period:], strict=True))
    return [
        _Turn(y.ops, [b + ahead * (b - a) for a, b in zip(x.gaps, y.gaps, strict=False)])
        for ahead in (times - 1, times)
        for x, y in pairs
    ]


def _until_change(turns: list[_Turn], period: int) -> float:
    """How many periods can be skipped, and checked, before a comparison comes out otherwise."""
    found = math.inf
    for x, y in zip(turns[-2 * period : -period], turns[-period:], strict=True):
        for a, b in zip(x.gaps, y.gaps, strict=False):
            if a != b and b * (b - a) <= 0:
                found = min(found, abs(b) // abs(b - a) - 3)
    return found


def _learn(thread: "LoneThread", loop: Loop, before: tuple[int, ...], outer: Loop | None) -> None:
    loop.works |= thread.worked > before[0]
    loop.loads |= thread.loaded > before[1]
    loop.looks_up |= thread.looked_up > before[2]
    if outer and loop.loads:
        outer.loads_within = True


def _from(items: Iterable[Any], first: int) -> Iterator[Any]:
    if hasattr(items, "__getitem__"):
        return map(items.__getitem__, range(first, len(items)))  # type: ignore[arg-type]
    deque(islice(rest := iter(items), first), 0)
    return rest


def _sketched(
    thread: "LoneThread", loop: Loop, place: int, items: Iterable[Any], count: int, size: int
) -> Iterator[Any]:
    if not _is_unrolled(items, count, size):
        thread.note("turn", place, 0)
    if loop.short is None:  # lanes that differ by a turn must be sketched alike, to be compared
        loop.short = count * loop.effort < _CHEAP / 2
    if loop.short and count * loop.effort < 2 * _CHEAP:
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

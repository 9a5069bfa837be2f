"""Groups the accesses of single threads into a warp's requests, and counts what each costs.

Simulated threads run one after another. So the nth time that each lane of a warp reaches one
place in the code is taken to be one request.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.hardware import SECTOR_BYTES, WARP
from matmul_book.layouts.swizzle import BANK_BYTES, BANKS, turns
from matmul_book.simulator.source import Line, Site, lines_of, position

_MOST_OPEN = 2**18  # requests that wait for more lanes; past this they are counted as they stand

Span = tuple[int, int]  # an address and a number of bytes
_Place = tuple[Line, str, str]


class Cost(NamedTuple):
    """The turns or sectors that some requests took, and the fewest that they could have."""

    requests: int = 0
    taken: int = 0
    fewest: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


def _units(spans: Iterable[Span], size: int) -> set[int]:
    return {x for at, nbytes in spans for x in range(at // size, ceil_div(at + nbytes, size))}


def covered_bytes(spans: Iterable[Span]) -> int:
    """Each byte counts once, however many of the spans hold it."""
    total = reached = 0
    for start, nbytes in sorted(spans):
        if start + nbytes > reached:
            total += start + nbytes - max(start, reached)
            reached = start + nbytes
    return total


def in_turns(spans: Collection[Span]) -> Cost:
    words = _units(spans, BANK_BYTES)
    return Cost(1, turns(word * BANK_BYTES for word in words), ceil_div(len(words), BANKS))


def in_sectors(spans: Collection[Span]) -> Cost:
    return Cost(1, len(_units(spans, SECTOR_BYTES)), ceil_div(covered_bytes(spans), SECTOR_BYTES))


class Requests:
    """The cost of one kind of memory's requests, for each source line and what is done there."""

    def __init__(self, cost_of: Callable[[Collection[Span]], Cost]) -> None:
        self._cost_of = cost_of
        self._costs: dict[_Place, Cost] = defaultdict(Cost)
        self._places: dict[tuple[Site, str], _Place] = {}
        self._visits: Counter[tuple[_Place, int, int]] = Counter()
        self._open: dict[tuple[_Place, int, int, int], list[Span]] = defaultdict(list)

    def _place(self, site: Site, what: str) -> _Place:
        """An expression is known by its columns: its offset changes as Python specialises it."""
        if (place := self._places.get((site, what))) is None:
            columns = [(id(code), position(code, at)) for code, at in site]
            place = self._places[site, what] = lines_of(site)[-1], what, str(columns)
        return place

    def _add(self, place: _Place, cost: Cost) -> None:
        self._costs[place] = self._costs[place].plus(cost)

    def add(self, site: Site, what: str, cost: Cost) -> None:
        """A whole warp's request."""
        self._add(self._place(site, what), cost)

    def note(self, site: Site, what: str, block: int, thread: int, span: Span) -> None:
        """One lane's part in a request."""
        if len(self._open) > _MOST_OPEN:
            self.close()
        place = self._place(site, what)
        visit = self._visits[place, block, thread] = self._visits[place, block, thread] + 1
        key = place, block, thread // WARP, visit
        (spans := self._open[key]).append(span)
        if len(spans) == WARP:
            self._add(place, self._cost_of(self._open.pop(key)))

    def close(self) -> None:
        """Count the requests that some lanes took no part in."""
        for (place, *_), spans in self._open.items():
            self._add(place, self._cost_of(spans))
        self._open.clear()
        self._visits.clear()

    def by_line(self) -> dict[tuple[Line, str], Cost]:
        totals: dict[tuple[Line, str], Cost] = defaultdict(Cost)
        for (line, what, _), cost in sorted(self._costs.items()):
            totals[line, what] = totals[line, what].plus(cost)
        return dict(totals)

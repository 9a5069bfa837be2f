"""What a clocked launch brings home: each block's logs, and the spans of time that they tell of."""

from bisect import bisect_right
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Event(IntEnum):
    """A reading is two words: the clock, and one of these + 256 × a detail."""

    START = auto()  # the detail is the multiprocessor
    END = auto()
    COMPUTE = auto()  # this and the next four: what the thread turns to
    WAIT = auto()
    LOAD = auto()
    STORE = auto()
    MULTIPLY = auto()
    FENCE = auto()  # a group of wgmmas begins
    COMMIT = auto()  # and has been issued
    DRAIN = auto()  # the thread waits for wgmmas
    DRAINED = auto()  # the detail is how many groups may still be pending
    ASKED = auto()  # the mbarrier whose address is the detail expects bytes
    LANDED = auto()  # and has been seen to end its phase


# What a thread does after each event. Issuing wgmmas and waiting for them is part of their span.
_KINDS = {x: x.name.lower() for x in (Event.WAIT, Event.LOAD, Event.STORE, Event.MULTIPLY)}
_KINDS |= dict.fromkeys(
    (Event.START, Event.COMPUTE, Event.COMMIT, Event.DRAINED, Event.LANDED), "compute"
)


class Span(NamedTuple):
    """A bar of a timeline. Its label, such as the number of a step, may be empty."""

    kind: str
    label: int | str
    start: float
    end: float


Tracks = dict[str, list[Span]]
_Log = list[tuple[int, Event, int]]  # the time, the event and its detail


@dataclass(frozen=True)
class Block:
    """One block's readings, by (log, reading, word), with zeros after each log's last.

    The first log is of TMA's loads. Each of the others is of a warpgroup's first thread.
    """

    logs: NDArray[np.uint32]

    @property
    def multiprocessor(self) -> int:
        return int(self.logs[1, 0, 1]) // 256

    def times(self, first: "Block") -> NDArray[np.int32]:
        """Cycles from the start of `first`, on the same multiprocessor. A wrap cancels."""
        starts = first.logs[1:, 0, 0]
        earliest = starts[(starts - starts[0]).view(np.int32).argmin()]
        times: NDArray[np.int32] = (self.logs[..., 0] - earliest).view(np.int32)
        return times

    @property
    def cycles(self) -> int:
        """How long the block took or, if a log filled up, how long they all lasted."""
        used = self.logs[..., 1] > 0
        lasts = np.where(used, self.times(self), 0).max(axis=1)
        return int(lasts[used[:, -2]].min() if self.cut_short else lasts.max())

    @property
    def cut_short(self) -> bool:
        return bool(self.logs[:, -2, 1].any())  # a log's last place stays empty

    def tracks(self, first: "Block | None" = None) -> Tracks:
        """In cycles from the start of this block, or of the `first` on its multiprocessor."""
        times = self.times(first or self)
        end = int(times[1, 0] - self.times(self)[1, 0]) + self.cycles
        loads, *threads = logs = [
            [(t, Event(x % 256), x // 256) for t, x in zip(*both, strict=True) if x]
            for both in zip(times.tolist(), self.logs[..., 1].tolist(), strict=True)
        ]
        tracks = {"TMA": _loads(loads, logs, end)}
        has_wgmma = any(event == Event.COMMIT for log in threads for _, event, _ in log)
        for i, log in enumerate(threads):
            spans = [
                Span(_KINDS[event], "", start, stop)
                for (start, event, _), (stop, _, _) in pairwise(log)
                if event in _KINDS
            ]
            name = f"warpgroup {i}" if has_wgmma else f"warp {4 * i}"
            tracks[name] = sorted(_products(log) + spans, key=lambda span: span.start)
        return {name: kept for name, spans in tracks.items() if (kept := within(spans, 0, end))}


class Readings(NamedTuple):
    blocks: list[Block]
    card: str
    microseconds: float
    with_clocks: float


def within(spans: list[Span], start: float, end: float) -> list[Span]:
    """What lies between two times."""
    return [
        x._replace(start=max(x.start, start), end=min(x.end, end))
        for x in spans
        if x.start < end and x.end > start
    ]


def _loads(log: _Log, logs: list[_Log], end: int) -> list[Span]:
    """From when a barrier expects bytes until any thread first sees that they have landed."""
    landings: dict[int, list[int]] = {}
    for time, event, barrier in sorted(x for each in logs for x in each):
        if event == Event.LANDED:
            landings.setdefault(barrier, []).append(time)
    spans: list[Span] = []
    for time, event, barrier in log:
        if event == Event.ASKED:
            seen = landings.get(barrier, [])
            i = bisect_right(seen, time)
            spans.append(Span("load", len(spans), time, seen[i] if i < len(seen) else end))
    return spans


def _products(log: _Log) -> list[Span]:
    """A group of wgmmas lasts until it is waited for. It starts once the one before has ended."""
    spans: list[Span] = []
    issued: list[int] = []
    fenced = None
    for time, event, pending in log:
        if event == Event.FENCE and fenced is None:
            fenced = time
        elif event == Event.COMMIT:
            issued.append(time if fenced is None else fenced)
            fenced = None
        elif event == Event.DRAINED:
            while len(issued) > pending:
                start = max(issued.pop(0), spans[-1].end if spans else 0)
                spans.append(Span("multiply", len(spans), start, time))
    return spans

"""Plays some blocks on one multiprocessor, or clusters on a few, with a queue for each unit."""

import heapq
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import count, cycle
from random import Random
from typing import Any

from matmul_book.layouts.hardware import LINE_BYTES, WARPGROUP
from matmul_book.simulator.timing.cards import WGMMA_QUEUE, Rates
from matmul_book.simulator.timing.dry_run import DryRun
from matmul_book.simulator.timing.programs import MOST_STEPS, UNITS, Program, Surroundings

TENSOR, PORT, L2, WRITES = map(UNITS.index, ("tensor", "port", "l2", "writes"))
# More queues: TMA's stores, and tiles' lines in shared memory.
STORES, TILES = range(len(UNITS), len(UNITS) + 2)
_BRIEF = 40  # cycles: so short a burst slips in between the instructions of a longer one
_MOST_PIECES = 16  # about so many at most, in a burst
_TURNS = 3, 7, 1, 5, 2, 6, 0, 4  # loads take these eighths of an exponential distribution in turn
_EIGHTHS = 0.065, 0.209, 0.376, 0.578, 0.830, 1.170, 1.693, 3.079  # the mean of each

Span = tuple[str, int, float, float]  # what was done, at which place, from when and until when
Player = Generator[float | None, float, None]  # gives its time, or None to sleep, and is told it


class Stuck(Exception):
    """Some role waits for what never comes."""


@dataclass
class _Barrier:
    """Its phase ends as soon as the time of that is known, which may be in the future."""

    arrivals: int
    arrived: int = 0
    nbytes: int = 0
    phase: int = 0
    latest: float = 0
    ended: float = 0
    asked: float | None = None  # when it was first told to expect bytes
    sleepers: list[Player] = field(default_factory=list)


@dataclass
class _Block:
    free: list[float]  # when each unit of its multiprocessor will be
    luck: Iterator[int]
    watched: bool
    barriers: dict[Any, _Barrier]
    products: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    followers: list[Player] = field(default_factory=list)  # waiting for a wgmma to be started


def _from_dram(cold: float, eighth: int, busy: float, rates: Rates) -> float:
    """One load's wait for DRAM. It varies, so a ring that just hides the mean is too short.

    A box waits for its last line. So a share `cold` of them bear the whole wait, and the rest none.
    """
    usual = rates.tma_cold * (1 + rates.dram_queue * busy)
    share = min(1, max(0, 8 * cold - 7 + eighth))
    return share * usual * (1 + rates.cold_spread * (_EIGHTHS[eighth] - 1))


def _shuffled(seed: int) -> Iterator[float]:
    """The eighths, in a new order each time. With one order, warpgroups would lock into step."""
    random = Random(seed)
    while True:
        yield from random.sample(_EIGHTHS, len(_EIGHTHS))


def _pieces(cycles: float, luck: Iterator[float], rates: Rates) -> Iterator[float]:
    """The shares of a burst that a scheduler runs in one go, before it turns to another warp.

    They are uneven, so warpgroups that share the schedulers drift against one another.
    """
    left, usual = 1.0, max(rates.stint / cycles, 1 / _MOST_PIECES)
    while left:
        yield (share := min(left, usual * next(luck)))
        left -= share


class Replay:
    """`count` clusters, `run.resident` at a time. `programs` is by rank and role.

    Attributes:
        cycles: Until the last ends.
        setup: Those of them that pass before the first starts.
        spans: By role, what the blocks in the first place did.
        busy: When their tensor cores were.
        loads, products: The first block's, from when to when.
    """

    def __init__(
        self,
        run: DryRun,
        programs: list[list[Program]],
        clusters: int,
        around: Surroundings,
        rates: Rates,
    ) -> None:
        self.run, self.programs, self.rates, self.left = run, programs, rates, clusters
        self.count, self.around = clusters, around
        self.demands: dict[tuple[str, int], float] = defaultdict(float)
        for program in programs[0]:
            for key, cycles in program.demands.items():
                self.demands[key] += cycles
        self.free = [[0.0] * (TILES + 1) for _ in programs]
        self._luck = [cycle(_TURNS) for _ in programs]
        self.spans: list[list[Span]] = [[] for _ in run.roles]
        self.busy: list[tuple[float, float]] = []
        self.loads: list[tuple[float, float]] = []
        self.products: list[list[tuple[float, float]]] = [[] for _ in run.roles]
        self.first_end, self.cycles, self.taken = 0.0, 0.0, 0
        self._heap: list[tuple[float, int, Player]] = []
        self._order, self._seeds, self._waiting = count(), count(), dict[Player, int]()
        self._player: Any = None
        self.filled: set[int] = set()  # the barriers that loads signal
        self.setup = rates.first_start if run.barriers else 0
        for slot in range(min(clusters, run.resident)):
            self._start(self.setup, watched=slot == 0)
        self._play(clusters * sum(x.length for each in programs for x in each))

    def _play(self, steps: int) -> None:
        """If there are too many steps, the second half of those played stands for the rest."""
        heap, half = self._heap, (0.0, 0)
        while heap:
            now, _, self._player = heapq.heappop(heap)
            if not half[1] and self.taken > MOST_STEPS // 2:
                half = now, self.taken
            if self.taken >= MOST_STEPS:
                self.cycles = now + (now - half[0]) * (steps - self.taken) / (self.taken - half[1])
                self.first_end = self.first_end or now
                return
            try:
                if (later := self._player.send(now)) is not None:
                    heapq.heappush(heap, (later, next(self._order), self._player))
            except StopIteration:
                pass
        if self._waiting:
            lines = dict.fromkeys(self.run.lines[place] for place in self._waiting.values())
            raise Stuck(
                f"{self.run.name} cannot be estimated: in a dry run, its threads wait for ever. "
                "mb.simulate, at a small size, will say whether it has a deadlock. They wait at"
                + "".join(f"\n    {line}  {line.text}" for line in lines if line)
            )

    def _start(self, now: float, watched: bool) -> None:
        self.left -= 1
        now += self.rates.block_start
        arrivals = self.run.barriers.items()
        blocks = [
            _Block(free, luck, watched and not rank, {at: _Barrier(n) for at, n in arrivals})
            for rank, (free, luck) in enumerate(zip(self.free, self._luck, strict=True))
        ]
        ended = list[float]()
        for block, programs in zip(blocks, self.programs, strict=True):
            for role, program in enumerate(programs):
                next(player := self._act(blocks, block, role, program, ended))
                self._wake([player], now)

    def _wake(self, players: list[Player], when: float) -> None:
        for player in players:
            self._waiting.pop(player, None)
            heapq.heappush(self._heap, (when, next(self._order), player))
        players.clear()

    def _sleep(self, among: list[Player], place: int) -> None:
        among.append(self._player)
        self._waiting[self._player] = place

    def _signal(self, block: _Block, barrier: _Barrier, when: float) -> None:
        barrier.latest = max(barrier.latest, when)
        if barrier.arrived >= barrier.arrivals and not barrier.nbytes:
            barrier.phase, barrier.arrived, barrier.ended = barrier.phase + 1, 0, barrier.latest
            if barrier.asked is not None and block.watched and not self.first_end:
                self.loads.append((barrier.asked, barrier.ended))
            barrier.asked = None
            self._wake(barrier.sleepers, barrier.ended)

    def _barrier(self, block: _Block, address: int) -> _Barrier:
        """One that no thread has made never ends a phase."""
        return block.barriers.get(address) or block.barriers.setdefault(address, _Barrier(2**30))

    def _act(
        self,
        blocks: list[_Block],
        block: _Block,
        role: int,
        program: Program,
        ended: list[float],
    ) -> Player:
        rates, free, heap = self.rates, block.free, self._heap
        spans = self.spans[role] if block.watched else None
        products = block.products[program.role.thread // WARPGROUP]
        groups: dict[str, list[float]] = {"wgmma": products, "stores": [], "copies": []}
        committed, open_until = dict.fromkeys(groups, 0), dict.fromkeys(groups, 0.0)
        luck, unfinished = _shuffled(next(self._seeds)), deque[float]()
        drained, now = 0, (yield None)
        for step in program.steps:
            if (heap and heap[0][0] < now) or not self.taken & 255:
                now = yield now
            self.taken += 1
            kind, place, start = step[0], step[1], now
            if kind == "wait":
                barrier = self._barrier(block, step[2])
                while barrier.phase % 2 == step[3]:
                    self._sleep(barrier.sleepers, place)
                    yield None
                now = max(now, barrier.ended) + rates.signal
                kind = "loads" if step[2] in self.filled else "wait"
            elif kind == "arrive":
                _, _, address, rank, threads, nbytes = step
                target = block if rank is None else blocks[rank]
                barrier = self._barrier(target, address)
                now += rates.signal if nbytes else rates.release
                barrier.arrived, barrier.nbytes = barrier.arrived + threads, barrier.nbytes + nbytes
                if nbytes and barrier.asked is None:
                    barrier.asked = start
                self._signal(target, barrier, now + (0 if target is block else rates.remote))
                kind = "load" if nbytes else "compute"
            elif kind == "load":
                _, _, address, mask, cold, boxes, nbytes, port, l2 = step
                # L2 serves the whole card, so a block that is within its share never queues.
                fetched = free[L2] = max(free[L2], now - rates.l2_slack) + l2
                now += boxes * rates.tma_issue
                latency = rates.tma_latency
                latency += _from_dram(cold, next(block.luck), self.around.dram, rates)
                landing = nbytes / LINE_BYTES * rates.landing
                self.filled.add(address)
                for target in [x for i, x in enumerate(blocks) if mask >> i & 1] or [block]:
                    received = target.free[PORT] = max(target.free[PORT], start) + port
                    target.free[TILES] = max(target.free[TILES], start) + landing
                    (barrier := self._barrier(target, address)).nbytes -= nbytes
                    self._signal(target, barrier, max(fetched, max(received, now) + latency))
            elif kind == "wgmma":
                committed[kind] += 1
                _, _, wgmmas, cycles, operands = step
                for _ in range(wgmmas):  # another warpgroup's may come between them
                    if heap and heap[0][0] < now:
                        now = yield now
                    begun = max(free[TENSOR], now)
                    free[TILES] = max(free[TILES], begun) + operands
                    free[TENSOR] = max(begun + cycles, free[TILES])
                    if free is self.free[0]:
                        self.busy.append((begun, free[TENSOR]))
                    unfinished.append(free[TENSOR])
                    if len(unfinished) > WGMMA_QUEUE:
                        now = max(now, unfinished.popleft())
                if wgmmas:
                    products.append(unfinished[-1] + rates.wgmma_latency)
                    if block.watched and not self.first_end:
                        self.products[role].append((start, products[-1]))
                    self._wake(block.followers, now)
                elif program.starts_products:
                    products.append(now)
            elif kind == "finish":
                _, _, which, pending = step
                while len(groups[which]) < committed[which] - pending:
                    self._sleep(block.followers, place)
                    yield None
                if committed[which] > pending:
                    now = max(now, groups[which][committed[which] - pending - 1])
                drawn = self.products[role] if which == "wgmma" and not self.first_end else []
                if spans is not None and len(drawn) == committed[which] > pending + drained:
                    drained = committed[which] - pending
                    drawn[drained - 1] = drawn[drained - 1][0], now
                kind = {"wgmma": "wgmma", "stores": "store", "copies": "loads"}[which]
            elif kind == "burst":
                _, _, kind, latency, own, queues, copies, divisible = step
                for share in _pieces(divisible, luck, rates) if divisible > _BRIEF else (1,):
                    if heap and heap[0][0] < now:
                        now = yield now
                    end = now + latency + own * share
                    for unit, cycles in queues:
                        queued = free[unit] = max(free[unit], now) + cycles * share
                        if latency and unit in (PORT, L2, WRITES):  # the last load's wait and use
                            queued += min(latency + own, program.latency)
                        queues_up = cycles > _BRIEF or latency
                        end = max(end, queued if queues_up else now + cycles * share)
                    now = end
                for unit, cycles in copies:
                    free[unit] = max(free[unit], start) + cycles
                    landed = max(free[unit], now) + program.latency
                    open_until["copies"] = max(open_until["copies"], landed)
                if latency and spans is not None:
                    spans.append(("loads", place, start, start := start + latency))
            elif kind == "meet":
                _, _, number, size, threads, waits = step
                home = block if number is not None else blocks[0]
                barrier = home.barriers.setdefault(("meeting", number), _Barrier(size))
                barrier.arrivals, phase = size, barrier.phase
                barrier.arrived += threads
                self._signal(home, barrier, now + (rates.remote if number is None else 0))
                if waits and barrier.phase == phase:
                    self._sleep(barrier.sleepers, place)
                    now = yield None
                elif waits:
                    now = barrier.ended
                now, kind = now + waits * (rates.meet + size / 16), "wait"
            elif kind == "store":
                free[STORES] = max(free[STORES], now) + step[2]
                free[WRITES] = max(free[WRITES], now) + step[3]
                free[L2] = max(free[L2], now) + step[3] * rates.write_share
                sent = max(free[STORES], free[WRITES], free[L2])
                open_until["stores"] = sent + rates.tma_store_latency
                now += rates.tma_issue
            else:
                committed[step[2]] += 1
                groups[step[2]].append(open_until[step[2]])
            if spans is not None and now > start:
                spans.append((kind, place, start, now))
        ended.append(max(now, open_until["stores"]))
        if len(ended) == len(blocks) * len(self.run.roles):
            self.cycles = max(self.cycles, *ended)
            if blocks[0].watched:
                self.first_end = self.first_end or max(ended)
            if self.left:
                self._start(max(ended), blocks[0].watched)

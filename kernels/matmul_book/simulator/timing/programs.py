"""Gives each of a role's operations its cost, and joins those between two signals into a burst."""

from collections import defaultdict
from typing import Any, NamedTuple

from matmul_book.layouts.cards import SCHEDULERS
from matmul_book.layouts.hardware import LINE_BYTES, SECTOR_BYTES, WARP, WARPGROUP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.simulator.timing.cache import Misses
from matmul_book.simulator.timing.cards import Rates
from matmul_book.simulator.timing.dry_run import DryRun
from matmul_book.simulator.timing.roles import Role
from matmul_book.simulator.timing.thread import Op

MOST_STEPS = 6000  # that one replay takes
# A multiprocessor's queues. The last two are its shares of L2, for loads and for stores.
UNITS = "tensor", "issue", "special", "shared", "port", "l2", "writes"
_SPECIAL_LANES = 16  # that a multiprocessor serves in a cycle
_TURN = 5  # instructions, to step and test a counter of 64 bits, and to branch
_MOST_WGMMAS = 64  # a longer group is played as so many, each of them longer
_SLICES = 80  # of L2, each of which does its own atomics
# If a matrix's pitch is a multiple of only so many bytes, its boxes' lines straddle cache lines.
# How many times as long they then take at the port, and in L2. Measured: tma_rates.
_STRADDLING = {16: (2.9, 1.43), 32: (1.8, 1.02), 64: (1.5, 1.0)}

Step = tuple[Any, ...]


class Surroundings(NamedTuple):
    """What the rest of the card leaves to one multiprocessor."""

    busy: float  # how many are at work
    reads: float  # bytes in a cycle, from L2
    writes: float  # and to it
    misses: dict[int, Misses]  # by array
    dram: float = 0  # the share of the time for which DRAM is busy


class Program:
    """`steps` are the first of `length`. `demands` has what each place asks of each unit in all."""

    def __init__(
        self, ops: list[Op], role: Role, run: DryRun, around: Surroundings, rates: Rates
    ) -> None:
        self.role, self.run, self.around, self.rates = role, run, around, rates
        self._issue = rates.issue_beside_wgmma if run.has_wgmma else rates.issue
        self._leader = next(
            x for x in run.roles if x.thread // WARPGROUP == role.thread // WARPGROUP
        )
        self.steps: list[Step] = []
        self._last: Step = ()
        self.length, self.starts_products = 0, False
        self.demands: dict[tuple[str, int], float] = defaultdict(float)
        self._burst: dict[str, float] = defaultdict(float)
        self._place, self._weight = 0, 0.0  # of the burst's longest part
        self._wgmmas = self._operands = self._pending = self.latency = 0.0
        self._looked_up, self._times, self._started = False, 1, 0
        self._add(ops)
        self._end_burst()

    def _add(self, ops: Any) -> None:
        for op in ops:
            getattr(self, "_" + op[0].replace(" ", "_"))(op, *op[2:])

    def _repeat(self, op: Op, times: int, body: tuple[Op, ...]) -> None:
        """The first time may join what came before. The second stands for the rest."""
        self._add(body)
        if times == 1:
            return
        first, length, burst = len(self.steps), self.length, defaultdict(float, self._burst)
        products = self._wgmmas, self._operands, self._started
        self._times *= times - 1
        self._add(body)
        self._times //= times - 1
        if self.length == length:
            for unit, cycles in self._burst.items():
                self._burst[unit] += max(0, cycles - burst[unit]) * (times - 2)
            self._wgmmas += (self._wgmmas - products[0]) * (times - 2)
            self._operands += (self._operands - products[1]) * (times - 2)
            self._started += (self._started - products[2]) * (times - 2)
        elif more := self.steps[first:]:
            self.steps += more * min(times - 2, MOST_STEPS // len(more) + 1)
            del self.steps[MOST_STEPS:]
        self.length += (self.length - length) * (times - 2)

    def _use(self, place: int, **cycles: float) -> None:
        for unit, more in cycles.items():
            self._burst[unit] += more
            self.demands[unit, place] += more * self._times
        if (weight := max(cycles.values())) > self._weight:
            self._place, self._weight = place, weight

    def _step(self, *step: Any) -> None:
        self._end_burst()
        self._append(step)

    def _append(self, step: Step) -> None:
        self.length, self._last = self.length + 1, step
        if len(self.steps) < MOST_STEPS:
            self.steps.append(step)

    def _await_loads(self, share: float = 1) -> None:
        """The compiler starts neighbouring loads together, so they share one wait."""
        if self._pending:
            self._use(self._loaded_at, latency=share * self._pending)
            self._pending = 0

    def _end_burst(self) -> None:
        self._await_loads()
        if burst := self._burst:
            kind = "multiply" if burst["tensor"] else "store" if burst["written"] else "compute"
            queues = [(i, burst[unit]) for i, unit in enumerate(UNITS) if burst[unit]]
            copies = [x for x in queues if UNITS[x[0]] in ("port", "l2") and burst["copied"]]
            queues = [x for x in queues if x not in copies]
            # Beside wgmma it matters which warpgroup ends first, so arithmetic is played in pieces.
            divisible = self.run.has_wgmma and not burst["port"] and not burst["latency"]
            costs = burst["latency"], burst["own"], queues, copies
            cycles = max(burst["own"], burst["issue"])
            self._append(("burst", self._place, kind, *costs, cycles * divisible))
            self._burst, self._weight = defaultdict(float), 0

    # What a thread does by itself.

    def _work(
        self, op: Op, plain: float, special: int = 0, functions: int = 0, shuffles: int = 0, *_: int
    ) -> None:
        rates, warps = self.rates, self.role.warps
        own = plain * rates.own + special * rates.own_special + shuffles * rates.own_shared
        self._use(
            op[1],
            own=own + functions * rates.function * rates.slow_function,
            issue=(plain + special + shuffles) * warps * self._issue / SCHEDULERS,
            special=special * warps * WARP / _SPECIAL_LANES,
            shared=shuffles * warps,
        )

    def _integers(self, op: Op, count: float) -> None:
        """Every warp that comes here pays for them, even one that has no arithmetic to do."""
        warps = use.requests if (use := self.role.uses.get(op[1])) else self.role.warps
        self._use(op[1], own=count * self.rates.own, issue=count * warps * self._issue / SCHEDULERS)

    def _turn(self, op: Op, share: float) -> None:
        self._await_loads(share)
        self._integers(op, self.rates.while_turn if share == 1 else _TURN * share)

    def _stride(self, op: Op) -> None:
        """To count the turns of such a loop, Numba divides integers of 64 bits."""
        self._integers(op, self.rates.stride)

    def _index(self, op: Op, signed: int, unsigned: int) -> None:
        """Numba works out an address in 64 bits, and first wraps a negative index round."""
        self._integers(op, self.rates.index * (signed + unsigned / 2))

    def _mma(self, op: Op, flop: int, cost: int) -> None:
        warps, cycles = self.role.use(op).requests, cost / self.rates.mma_rate
        self._use(op[1], tensor=warps * cycles, own=SCHEDULERS * cycles)

    def _shared_read(self, op: Op, nbytes: int) -> None:
        use, rates = self.role.use(op), self.rates
        issue = use.requests * self._issue / SCHEDULERS
        self._use(op[1], shared=use.turns, issue=issue, own=rates.own_shared)

    _shared_write = _shared_atomic = _matrix = _matrix_store = _shared_read

    def _copy(self, op: Op, nbytes: int) -> None:
        """The load just before it is `cp.async`'s, which the thread does not wait for."""
        self._pending = 0
        self._use(op[1], copied=1)

    def _access(self, op: Op, turns: float, port: float, l2: float, writes: float = 0) -> None:
        instructions = 1 + self.rates.address
        issue = self.role.use(op).requests * instructions / SCHEDULERS
        own = instructions * self.rates.own
        self._use(op[1], own=own, issue=issue, shared=turns, port=port, l2=l2, writes=writes)

    def _read(self, op: Op, nbytes: int, array: int, whole: bool) -> None:
        use = self.role.use(op)
        if self._looked_up and not whole:  # the integer before may well be this one's index
            self._await_loads()
        self._looked_up, self._loaded_at = whole, op[1]
        _, cold, merged = self.around.misses.get(array, Misses())
        latency = self.rates.l2_latency + cold * self.rates.load_cold
        self._pending = max(self._pending, use.stalls * latency)
        self.latency = max(self.latency, latency)
        fetched = use.sectors * SECTOR_BYTES
        self._access(
            op,
            use.turns * self.rates.l1_line,
            fetched / self.rates.load_port,
            fetched / self.around.reads * (1 - merged),
        )

    def _write(self, op: Op, nbytes: int, array: int, whole: bool) -> None:
        use, rates = self.role.use(op), self.rates
        self._await_loads()
        port = max(use.sectors * SECTOR_BYTES / rates.store_port, use.turns * rates.store_line)
        sent = (use.sectors + use.partial * rates.partial_sector) * SECTOR_BYTES
        writes = sent / self.around.writes
        self._access(op, use.turns, port, writes * rates.write_share, writes)
        self._burst["written"] = 1

    def _atomic(self, op: Op, nbytes: int, array: int, whole: bool) -> None:
        """Those on one cache line take turns. A warp's on one integer are first added up."""
        self._write(op, nbytes, array, whole)
        use, lines = self.role.use(op), self.run.array_bytes[array] / LINE_BYTES
        count = use.sectors * (1 if whole else use.clashes) * self.around.busy
        self._use(op[1], l2=count * self.rates.atomic / min(_SLICES, max(1, lines)))

    def _fence(self, op: Op, whole_device: bool) -> None:
        self._use(op[1], own=2 * self.rates.l2_latency if whole_device else self.rates.signal)

    def _init(self, op: Op) -> None:
        self._use(op[1], own=self.rates.signal)

    def _registers(self, op: Op, count: int) -> None:
        self._use(op[1], own=self.rates.signal)

    # What goes on without it, and its signals.

    def _wgmma(self, op: Op, n: int, a_in_shared: bool, flop: int) -> None:
        """The tensor cores take two columns a cycle, if shared memory can bring the operands."""
        lines = (n + WGMMA_M * a_in_shared) * SECTOR_BYTES / LINE_BYTES
        share = self.role is self._leader  # one role of a warpgroup starts it for all
        self.starts_products |= share
        self._wgmmas += max(n / 2, lines) * share
        self._operands += lines * share
        self._started += share
        self.demands["tensor", op[1]] += max(n / 2, lines) * share * self._times

    def _commit(self, op: Op) -> None:
        count = min(self._started, _MOST_WGMMAS)
        each = (x / (count or 1) for x in (self._wgmmas, self._operands))
        self._step("wgmma", op[1], count, *each)
        self._wgmmas = self._operands = self._started = 0

    def _finish(self, op: Op, pending: int) -> None:
        self._step("finish", op[1], "wgmma", pending)

    def _load(
        self, op: Op, lines: int, length: int, array: int, aligned: int, barrier: int, mask: int
    ) -> None:
        """Neighbouring boxes for one barrier make one step."""
        boxes, rates, nbytes = self.role.use(op).threads, self.rates, lines * length
        inside = self.run.inside.get(op[1], nbytes)
        _, cold, merged = self.around.misses.get(array, Misses())
        cold *= 1 - self.run.promoted.get(op[1], 0)
        port, straddling = _STRADDLING.get(aligned, (1, 1))
        each = 1 if length < LINE_BYTES else rates.port_line
        port = lines * each + (port - 1) * inside / LINE_BYTES
        merged *= rates.multicast_merging if mask else 1
        if aligned in _STRADDLING:  # lines that start inside a sector are never merged
            merged *= rates.straddle_merging * (aligned >= SECTOR_BYTES)
        narrow = (length < LINE_BYTES) * rates.narrow_line / length
        l2 = straddling * (1 - merged + narrow * (1 - merged / 2)) * inside / self.around.reads
        # What lies outside the matrix goes the same way as a load, and takes longer.
        zeros = (nbytes - inside) * max(length, LINE_BYTES / 2) / length / LINE_BYTES
        l2 += zeros * (rates.zero_line + self.around.busy / rates.zero_lines)
        costs = boxes, boxes * nbytes, boxes * port, boxes * l2
        self.demands["port", op[1]] += costs[2] * self._times
        self.demands["l2", op[1]] += costs[3] * self._times
        if self._last[:1] == ("load",) and self._last[2:4] == (barrier, mask):
            more = zip(self._last[5:], costs, strict=True)
            self._last = *self._last[:4], max(cold, self._last[4]), *(x + y for x, y in more)
            self.steps[-1] = self._last
        else:
            self._step("load", op[1], barrier, mask, cold, *costs)

    def _store(self, op: Op, lines: int, length: int, array: int, aligned: int) -> None:
        nbytes = self.role.use(op).threads * lines * max(length, LINE_BYTES / 2)
        nbytes *= _STRADDLING.get(aligned, (1, 1))[1]
        self._step("store", op[1], nbytes / self.rates.store_port, nbytes / self.around.writes)

    def _commit_stores(self, op: Op) -> None:
        self._step("commit", op[1], "stores")

    def _finish_stores(self, op: Op, pending: int) -> None:
        self._step("finish", op[1], "stores", pending)

    def _commit_copies(self, op: Op) -> None:
        self._step("commit", op[1], "copies")

    def _finish_copies(self, op: Op, pending: int) -> None:
        self._step("finish", op[1], "copies", pending)

    def _expect(self, op: Op, barrier: int, nbytes: int) -> None:
        self._expected = nbytes * self.role.use(op).threads

    _expected = 0

    def _arrive(self, op: Op, barrier: int, rank: int | None) -> None:
        self._step("arrive", op[1], barrier, rank, self.role.use(op).threads, self._expected)
        self._expected = 0

    def _wait(self, op: Op, barrier: int, parity: int) -> None:
        self._step("wait", op[1], barrier, parity)

    def _meet(self, op: Op, barrier: int | None, threads: int, waits: bool) -> None:
        self._step("meet", op[1], barrier, threads, self.role.use(op).threads, waits)

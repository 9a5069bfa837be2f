"""A dry run: a few threads of a few blocks, from which what the whole launch does is inferred."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.cards import card_named
from matmul_book.layouts.hardware import registers_at_launch
from matmul_book.ptx.launch import Launch
from matmul_book.simulator.machine.fibers import Fiber
from matmul_book.simulator.machine.ordering import READ
from matmul_book.simulator.source import Line
from matmul_book.simulator.timing.cache import Panel
from matmul_book.simulator.timing.launch import APART, DryLaunch, NeedsPrologue
from matmul_book.simulator.timing.loops import Mode
from matmul_book.simulator.timing.roles import DRAM_UNIT, Role, roles_of
from matmul_book.simulator.timing.thread import Op

_GLANCES, _PROBES = 30_000, 30_000  # the effort that each kind of survey may take
_CARD = card_named("H100")  # the H200 has the same multiprocessors


class Sample(NamedTuple):
    """One cluster: a rough measure of its work, and what each role of each of its blocks does."""

    size: float
    blocks: list[list[list[Op]]]


@dataclass
class DryRun:
    name: str
    blocks: int
    cluster: int
    threads: int
    registers: int
    shared_bytes: int
    overlap: bool
    lines: list[Line | None]  # of each place
    barriers: dict[int, int]  # the arrivals of each
    array_bytes: list[int]
    roles: list[Role]
    samples: list[Sample]  # the longest cluster and, unless all are alike, the shortest
    sizes: list[float]  # of the clusters in their order, or of evenly spaced ones
    panels: list[Panel]  # of the first blocks
    inside: dict[int, float]  # by place: the bytes of a box that lie in its matrix, on average
    promoted: dict[int, float]  # and the share of boxes that came into L2 with an earlier one

    @cached_property
    def has_wgmma(self) -> bool:
        return any(op[0] == "wgmma" for ops in self.samples[0].blocks[0] for op, _ in counted(ops))

    @cached_property
    def resident(self) -> int:
        return _resident(self.threads, self.shared_bytes, self.registers)

    @property
    def multiprocessors(self) -> int:
        """A cluster lies within one group of them, which large ones fit badly."""
        return _CARD.multiprocessors if self.cluster <= 2 else 120

    @property
    def wave(self) -> int:
        return self.resident * self.multiprocessors


def _resident(threads: int, shared_bytes: int, registers: int) -> int:
    return max(1, _CARD.occupancy(threads, shared_bytes, registers).blocks)


def counted(ops: Iterable[Op], times: int = 1) -> Iterator[tuple[Op, int]]:
    """Each operation, with how often it is done."""
    for op, count in Counter(ops).items():
        if op[0] == "repeat":
            yield from counted(op[3], times * count * op[2])
        else:
            yield op, times * count


def dry_run(
    launch: Launch,
    registers: int | None = None,
    changed: set[int] | None = None,
    thorough: bool = False,
) -> DryRun:
    """`changed` gathers the arrays that a series of launches writes. `thorough` leaves out less."""
    found: list[tuple[DryRun, DryLaunch]] = []

    def work() -> None:
        with np.errstate(all="ignore"):
            for prologue in False, True:
                dry = DryLaunch(launch, changed or set(), thorough, prologue)
                try:
                    return found.append((_survey(dry, launch, registers), dry))
                except NeedsPrologue:
                    continue

    Fiber(work).switch()  # a kernel's call stack must start with it, as a simulated thread's does
    ((run, dry),) = found
    if changed is not None:
        changed.update(dry.origins[i] for i in dry.written)
    return run


def _survey(dry: DryLaunch, launch: Launch, registers: int | None) -> DryRun:
    size, clusters = dry.cluster, dry.blocks // dry.cluster
    scouts: dict[int, float] = {}
    for cluster in _spread(clusters, 256):  # until it has seen some that do not end at once
        if len(scouts) < 3 or (max(scouts.values()) < 64 and dry.effort < _PROBES / 8):
            scouts[cluster] = _size(dry.run(cluster * size, 0, Mode.SIZE).ops)
    typical = max(scouts, key=scouts.__getitem__)
    for attempt in range(2):
        roles = roles_of(dry, typical * size)
        for role in roles:
            _require_no_guess_matters(dry, typical * size, role.thread)
        first = [dry.run(typical * size, role.thread, Mode.WHOLE).ops for role in roles]
        kinds = {op[0] for ops in first for op, _ in counted(ops)}
        each = registers or _registers(dry, kinds)
        slots = _resident(dry.threads, dry.block.shared.nbytes, each) * _CARD.multiprocessors
        dry.one_wave = dry.blocks <= slots
        panels, glanced, inside = _glance(dry, roles, first, slots)
        distinct = {frozenset(x.uses): x.thread for x in reversed(roles)}
        sizes, probed = _sizes(dry, [*distinct.values()], typical, glanced)
        longest, shortest = (pick(probed, key=probed.__getitem__) for pick in (max, min))
        reached = (dry.run(x * size, 0, Mode.SIZE).seen for x in (longest, typical))
        if attempt or probed[longest] < 2 * probed[typical] or len({*map(frozenset, reached)}) == 1:
            break
        typical = longest  # the roles were those of a block that does little
    dry.run(dry.blocks - 1, dry.threads - 1, Mode.SIZE)  # the likeliest to go out of bounds
    dry.require_prologue_holds()

    chosen = [typical if probed[typical] > 0.98 * probed[longest] else longest]
    chosen += [shortest] if probed[shortest] < 0.9 * probed[longest] else []
    samples = []
    for cluster in chosen:
        blocks = range(cluster * size, (cluster + 1) * size)
        ops = [[dry.run(x, role.thread, Mode.WHOLE).ops for role in roles] for x in blocks]
        samples.append(Sample(probed[cluster], ops))
    return DryRun(
        *(dry.name, dry.blocks, size, dry.threads, each, dry.block.shared.nbytes, launch.overlap),
        *(dry.lines, dry.barriers, [end - start for start, end in dry.spans], roles, samples),
        *(sizes, panels, inside, {x: float(np.mean(y)) for x, y in dry.promoted.items()}),
    )


def _spread(count: int, most: int) -> list[int]:
    """The first, the last, and others that fall in step with no period."""
    golden = (int(i * 0.6180339887 % 1 * count) for i in range(1, most - 1))
    return list(dict.fromkeys([0, count - 1, *golden, *range(count if count <= most else 0)]))


def _size(ops: list[Op]) -> float:
    """A rough measure of a thread's work, to compare blocks by."""
    per = {"work": 8, "wgmma": 32}
    return float(sum(n * (op[2] / per[op[0]] if op[0] in per else 1) for op, n in counted(ops)))


def _require_no_guess_matters(dry: DryLaunch, block: int, index: int) -> None:
    """With other made-up numbers, a thread must do much the same."""

    def steps(ops: list[Op]) -> int:
        return sum(
            n for op, n in counted(ops) if op[0] not in ("work", "index") and "shared" not in op[0]
        )

    if (thread := dry.run(block, index, Mode.SIZE)).has_guessed:
        other = dry.run(block, index, Mode.SIZE, doubting=True)
        fewer, more = sorted((steps(thread.ops), steps(other.ops)))
        if more > 1.25 * fewer + 2 and not other.faulted:
            dry.depends(thread)


def _registers(dry: DryLaunch, kinds: set[str]) -> int:
    """A guess, since there may be no compiler: its floats, and some to work with."""
    most = min(255, registers_at_launch(dry.threads))
    if "registers" in kinds:  # a kernel that hands registers round starts with all there are
        return most
    local = {key[1:]: x.nbytes // 4 for key, x in dry.block.arrays.items() if type(x) is np.ndarray}
    floats = max(dry.floats[1] or dry.floats[0], sum(local.values()))
    if "wgmma" in kinds:
        return min(most, round_up(floats + 26, 8))
    return min(most, max(32, round_up(floats * 3 // 2 + 48 if "mma" in kinds else floats + 24, 8)))


def _glance(
    dry: DryLaunch, roles: list[Role], ops: list[list[Op]], slots: int
) -> tuple[list[Panel], dict[int, float], dict[int, float]]:
    """The first blocks' panels, the bytes that some clusters load, and `DryRun.inside`."""
    fresh: dict[int, float] = defaultdict(float)  # for ordinary loads
    loaders: dict[frozenset[int], int] = {}
    for role, own in zip(roles, ops, strict=True):
        loads = {op[1]: op for op, _ in counted(own) if op[0] in ("load", READ)}
        loaders.setdefault(frozenset(loads), role.thread)
        for place, op in loads.items():
            fresh[place] += role.use(op).fresh + 1e-9 if op[0] == READ else 0
    totals: dict[int, list[list[int]]] = defaultdict(list)
    glanced: dict[int, float] = {}

    def panels_of(block: int) -> list[Panel]:
        found = []
        for thread in [x for places, x in loaders.items() if places] or [roles[0].thread]:
            for i, loads in enumerate(dry.run(block, thread, Mode.GLANCE).rounds):
                for place, (start, visits, nbytes) in loads.items():
                    totals[place].append([visits, nbytes])
                    size = fresh[place] * visits if fresh[place] else nbytes
                    found.append(Panel(block, i, start // DRAM_UNIT, size, start // APART))
        if block % dry.cluster == 0:
            glanced[block // dry.cluster] = sum(x.nbytes for x in found)
        return found

    panels, start = [], dry.effort
    for block in range(min(dry.blocks, max(1024, 2 * slots))):
        panels += panels_of(block)
        if dry.effort - start > _GLANCES * (1 if block >= _CARD.multiprocessors else 4):
            break
    start = dry.effort
    for cluster in _spread(dry.blocks // dry.cluster, 256):
        if cluster not in glanced and dry.effort - start < _GLANCES / 4:
            panels_of(cluster * dry.cluster)
    sums = {place: np.sum(x, 0, float) for place, x in totals.items()}
    return panels, glanced, {place: float(x[1] / x[0]) for place, x in sums.items()}


def _sizes(
    dry: DryLaunch, threads: list[int], typical: int, glanced: dict[int, float]
) -> tuple[list[float], dict[int, float]]:
    """`DryRun.sizes`, and the sizes of the clusters that were run to find them."""
    clusters, start, probed = dry.blocks // dry.cluster, dry.effort, dict[int, float]()
    extremes = [pick(glanced, key=glanced.__getitem__) for pick in (max, min)]
    for cluster in dict.fromkeys([typical, *extremes, *_spread(clusters, 256)]):
        runs = (dry.run(cluster * dry.cluster, x, Mode.SIZE) for x in threads)
        probed[cluster] = sum(_size(x.ops) for x in runs)
        alike = min(probed.values()) > 0.98 * max(probed.values())
        if len(probed) >= 4 and dry.effort - start > _PROBES * (0.3 if alike else 2):
            break
    known = dict(probed)
    pairs = sorted((glanced[x], size) for x, size in probed.items() if x in glanced)
    if all(last > 1.2 * first for first, last in zip(pairs[0], pairs[-1], strict=True)):
        told = np.interp([*glanced.values()], *np.transpose(pairs))  # a glance tells the size
        known = dict(zip(glanced, told.tolist(), strict=True)) | probed
    order = np.array(sorted(known))
    wanted = np.linspace(0, clusters - 1, min(clusters, 4096)).round()
    nearest = order[np.searchsorted((order[1:] + order[:-1]) / 2, wanted)]
    return [known[x] for x in nearest.tolist()], probed

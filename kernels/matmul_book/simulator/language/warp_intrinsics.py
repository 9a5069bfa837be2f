"""What threads work out together: a warp's shuffles, votes and matches, and counting barriers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from matmul_book.errors import BadAccess, Deadlock
from matmul_book.layouts.hardware import WARP
from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language.number_intrinsics import cast, dtype_of, integer
from matmul_book.simulator.machine import advice
from matmul_book.simulator.machine.fibers import running
from matmul_book.simulator.source import Site, here, name_threads

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

_ALL_LANES = 2**WARP - 1
_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)
_SHUFFLED = tuple(map(np.dtype, ("i4", "i8", "f4", "f8")))
_PATIENCE = 2000  # the scheduler's turns that activemask gives to lanes that are still running

Values = dict[int, Any]  # what each lane brought


def _warp(thread: "Thread") -> list["Thread"]:
    first = thread.index - thread.index % WARP
    return thread.block.threads[first : first + WARP]


def _members(thread: "Thread", name: str, mask: Any) -> int:
    """A mask's 32 bits, less any lanes that the block does not have."""
    mask, lane = int(mask) & _ALL_LANES, thread.index % WARP
    if not mask >> lane & 1:
        refuse(
            BadAccess,
            f"lane {lane} calls {name} with the mask {mask:#010x}, which leaves it out",
            "a mask has a bit for each lane that makes the call: set this lane's, or keep the "
            "lane away with a branch",
        )
    return int(mask & ((1 << len(thread.block.threads) - thread.index + lane) - 1))


def syncwarp(mask: Any = _ALL_LANES) -> None:
    thread = running()
    members = _members(thread, "syncwarp", mask)
    name = "syncwarp" if members.bit_count() == len(_warp(thread)) else f"syncwarp({members:#010x})"
    key = thread.index // WARP, members
    thread.block.barrier_of(key, name, members.bit_count()).join(thread)


class _Exchange:
    """The lanes of one mask show each other a value. Unlike a barrier, it orders no memory."""

    def __init__(self, name: str, mask: int, warp: list["Thread"]) -> None:
        self.name, self.mask, self.warp = name, mask, warp
        self.values: Values = {}
        self.missing = mask

    @classmethod
    def attend(cls, name: str, mask: Any, value: Any) -> Values:
        thread = running()
        mask, warp, lane = _members(thread, name, mask), _warp(thread), thread.index % WARP
        for other in warp:
            found = other.waiting_on
            if type(found) is cls and found.missing and (found.name, found.mask) == (name, mask):
                break
        else:
            found = cls(name, mask, warp)
        found.values[lane] = value
        found.missing ^= 1 << lane
        if found.missing:
            thread.sleep(found)
        else:
            thread.block.wake([warp[i] for i in sorted(found.values) if i != lane])
        return found.values

    def explain(self) -> tuple[str, str]:
        absent = [thread for i, thread in enumerate(self.warp) if self.missing >> i & 1]
        others = [x for thread in absent if isinstance(x := thread.waiting_on, _Exchange)]
        how = advice.to_reach(
            (self.warp[lane].site for lane in self.values),
            "name only the lanes that come, as a ballot_sync before the branch can tell",
        )
        fix = f"every lane of the mask must reach {self.name}: {how}"
        if others and others[0].name == self.name:
            fix = "the lanes disagree on the mask: all those that it names must pass the same one"
        who = name_threads(thread.index for thread in absent)
        return f"at {self.name} for {who} of the mask {self.mask:#010x}", fix


class _Undefined:
    """What a shuffle reads from a lane outside its mask.

    A reduction computes with such values and then drops them, so arithmetic passes them on. To
    store or test one is the mistake.
    """

    __array_ufunc__ = None  # NumPy's numbers then leave their operators to this class

    def __init__(self, problem: str, shuffle: tuple[str, Site]) -> None:
        self._problem, self._shuffle = problem, shuffle

    def _spread(self, *others: Any) -> "_Undefined":
        return self

    def _fail(self, *others: Any, **options: Any) -> NoReturn:
        thread = running()
        thread.block.fail(
            BadAccess,
            self._problem,
            [self._shuffle, (f"the use by {thread.name}", here())],
            "that value is undefined: bring the other lane into the call and its mask, or use the "
            "result only where the source lane took part",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _spread
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _spread
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _spread
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __pow__ = __rpow__ = _spread
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _spread  # type: ignore[assignment]
    __bool__ = __int__ = __index__ = __float__ = __complex__ = __round__ = __array__ = _fail


def shuffle(name: str, source: Callable[[int, int], int]) -> Callable[..., Any]:
    """`source(lane, operand)` is the lane to read. Past the warp's ends, a lane reads itself."""

    def call(mask: Any, value: Any, operand: Any) -> Any:
        if type(value) is not _Undefined and (dtype := dtype_of(value)) not in _SHUFFLED:
            fix = f"Numba shuffles only {', '.join(map(str, _SHUFFLED))}: convert it, and back"
            refuse(TypeError, f"{name} cannot take a {dtype}", fix)
        values, thread = _Exchange.attend(name, mask, value), running()
        lane = thread.index % WARP
        other = source(lane, int(integer(name, operand, "iu")) % WARP)
        if other in values or not (0 <= other < WARP and thread.block.checks):
            return values.get(other, value)
        return _Undefined(
            f"lane {lane} uses what {name} read from lane {other}, which is outside the mask "
            f"{sum(1 << i for i in values):#010x}",
            (f"the shuffle by {thread.name}", here()),
        )

    return call


def _truth(name: str, predicate: Any) -> bool:
    return bool(predicate if type(predicate) is _Undefined else integer(name, predicate))


def vote(name: str, verdict: Callable[[Values], Any]) -> Callable[..., Any]:
    return lambda mask, predicate: verdict(_Exchange.attend(name, mask, _truth(name, predicate)))


def ballot(values: Values) -> Any:
    """The lanes whose value is true. Numba makes it an int32, so lane 31 is the sign."""
    return cast(sum(1 << lane for lane, value in values.items() if value), _INT32)


def _matches(name: str, mask: Any, value: Any) -> Values:
    """Whether each lane has the same bits as this one: 0.0 is not -0.0, and a NaN is itself."""
    bits = np.float64(value).tobytes() if isinstance(value, float | np.floating) else int(value)
    return {lane: x == bits for lane, x in _Exchange.attend(name, mask, bits).items()}


def match_any_sync(mask: Any, value: Any) -> Any:
    return ballot(_matches("match_any_sync", mask, value))


def match_all_sync(mask: Any, value: Any) -> tuple[Any, bool]:
    same = _matches("match_all_sync", mask, value)
    return (ballot(same), True) if all(same.values()) else (cast(0, _INT32), False)


class _Converging:
    """The lanes that have come to one `activemask`.

    A GPU promises nothing of which lanes run together. Here they are all that can: those at the
    earliest such call go on once the rest of the warp has stopped, and may catch up with it.
    """

    def __init__(self, site: Site, warp: list["Thread"]) -> None:
        self.site, self.warp = site, warp
        self.place = [offset for _, offset in site]
        self.lanes: list[int] = []
        self.turns = 0

    def try_to_go_on(self) -> None:
        block = self.warp[0].block
        self.turns += 1
        if self.turns < _PATIENCE and any(map(self._may_come, self.warp)):
            block.later(self.try_to_go_on)
        else:
            block.wake([self.warp[lane] for lane in sorted(self.lanes)])

    def _may_come(self, thread: "Thread") -> bool:
        obstacle = thread.waiting_on
        if isinstance(obstacle, _Converging):
            return obstacle.place < self.place
        return obstacle is None and not thread.coroutine.dead

    def explain(self) -> tuple[str, str]:
        return "at activemask", ""


def activemask() -> Any:
    thread, site = running(), here()
    waits = (other.waiting_on for other in _warp(thread))
    found = next((x for x in waits if isinstance(x, _Converging) and x.site == site), None)
    if found is None:
        found = _Converging(site, _warp(thread))
        thread.block.later(found.try_to_go_on)
    found.lanes.append(thread.index % WARP)
    thread.sleep(found)
    return cast(sum(1 << lane for lane in found.lanes), _UINT32)


def lanemask_lt() -> Any:
    return cast((1 << running().index % WARP) - 1, _UINT32)


def syncthreads() -> None:
    thread = running()
    thread.meet(0, len(thread.block.threads))


def counting_barrier(name: str, verdict: Callable[[list[bool]], int]) -> Callable[..., Any]:
    """`syncthreads`, which also tells every thread the `verdict` on all their predicates."""

    def call(predicate: Any) -> Any:
        thread = running()
        block = thread.block
        barrier = block.hardware_barrier(0, len(block.threads))
        votes = barrier.votes.setdefault(name, [])
        votes.append(_truth(name, predicate) and bool(cast(predicate, _INT32)))
        syncthreads()
        if len(votes) < len(block.threads):
            refuse(
                Deadlock,
                f"only {len(votes)} of {len(block.threads)} threads reach {name}, and the rest "
                "another kind of syncthreads",
                f"all the block's threads must reach {name}: {advice.to_reach([here()])}",
            )
        return cast(verdict(votes), _INT32)

    return call

"""A kernel's loops. One that polls must let the other threads run, and none may run for ever."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import length_hint
from typing import Any

import numpy as np

from matmul_book.layouts.strides import address_of
from matmul_book.ptx.part import Part
from matmul_book.simulator.language.array_methods import Record
from matmul_book.simulator.language.arrays import ArgumentArray, LocalArray, SharedArray
from matmul_book.simulator.language.number_types import kind_of
from matmul_book.simulator.machine.fibers import running

_WHILE_TURNS_IN_A_ROW, _FOR_TURNS_IN_A_ROW = 64, 1024  # then the other threads run
_STATES_KEPT = 16


class WhileLoop:
    """One thread's way through a `while` loop whose body has this many operations."""

    def __init__(self, operations: int) -> None:
        self._thread, self._operations = running(), operations
        self._turns, self._start = 0, self._thread.operations
        self._states: deque[Any] = deque(maxlen=_STATES_KEPT)

    def turn(self) -> None:
        thread = self._thread
        thread.operations += self._operations
        self._turns += 1
        if thread.sampler:
            thread.sampler.while_turn(self._turns, self._operations)
        elif self._turns % _WHILE_TURNS_IN_A_ROW == 0:
            cluster, variables = thread.block.cluster, sys._getframe(1).f_locals
            state = cluster.changes, [_state_of(x) for x in variables.values()]
            repeated = state in self._states
            self._states.append(state)
            cluster.give_way(thread, thread.operations - self._start, repeated)


def _state_of(value: Any) -> Any:
    """Equal only if the loop could not tell the two values apart."""
    if kind_of(value):
        return repr(value)  # so that a NaN equals itself
    if isinstance(value, LocalArray):
        counted = isinstance(value, ArgumentArray | SharedArray)  # in the cluster's changes
        return address_of(value.data), value.shape, counted or value.data.tobytes()
    if isinstance(value, Record):
        return _state_of((value._array, value._index))
    if isinstance(value, tuple | Part):
        return [_state_of(x) for x in (value if isinstance(value, tuple) else vars(value).values())]
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, WhileLoop):
        return None
    return id(value), value  # holding it keeps its id from being used again


def for_loop(iterable: Iterable[Any], operations: int) -> Iterable[Any]:
    """A `for` loop ends by itself, but a long one may be polling."""
    if sampler := running().sampler:
        return sampler.for_loop(iterable, operations)
    running().block.grid.tick()
    try:
        turns = length_hint(iterable, -1)
    except OverflowError:  # in a browser, a length has 32 bits
        turns = -1
    if 0 <= turns <= _FOR_TURNS_IN_A_ROW:
        running().operations += turns * operations
        return iterable
    return chain.from_iterable(_stretches(iter(iterable), turns, operations))


def _stretches(items: Iterator[Any], turns: int, operations: int) -> Iterator[Iterable[Any]]:
    thread = running()
    thread.operations += operations
    outermost = thread.share_done is None and turns > 0
    try:
        if outermost:
            thread.share_done = _FOR_TURNS_IN_A_ROW / turns
        yield islice(items, _FOR_TURNS_IN_A_ROW)
        for stretch, item in enumerate(items, 2):
            thread.operations += _FOR_TURNS_IN_A_ROW * operations
            thread.block.cluster.give_way(thread, 0, repeated=False)
            if outermost:
                thread.share_done = min(1, stretch * _FOR_TURNS_IN_A_ROW / turns)
            yield chain([item], islice(items, _FOR_TURNS_IN_A_ROW - 1))
    finally:
        if outermost:
            thread.share_done = None

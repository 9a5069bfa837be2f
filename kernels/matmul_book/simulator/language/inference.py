"""Finds the types of a function's variables, as Numba does, by following every path through it.

Where paths meet, a variable has one type for all of them: after `x = a[i] if ok else 0`, a float32
is a float64 even for threads that never took the 0. Running the function could not tell that.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from types import CodeType
from typing import Any, NamedTuple

from bytecode.instr import FreeVar, Instr, Label, TryBegin

from matmul_book.simulator.language import faults
from matmul_book.simulator.language import value_types as types
from matmul_book.simulator.language.bytecode import (
    TOP,
    WHOLE,
    Conversion,
    Listing,
    listing_of,
    operator_in,
)
from matmul_book.simulator.language.faults import Fault
from matmul_book.simulator.language.functions import FUNCTIONS
from matmul_book.simulator.language.number_types import I64, cast_to, unify
from matmul_book.simulator.language.operators import OPERATORS
from matmul_book.simulator.language.value_types import Constant, Type, join, kind_in
from matmul_book.simulator.source import site_at

# Numba rounds a float to a float, but our compiler works out constants as Python does: to an int.
_ROUNDING = FUNCTIONS[math.ceil], FUNCTIONS[math.floor]

# Instructions that leave the rest of the stack as it was, whatever they take from it.
_NO_RESULT = "POP", "STORE", "JUMP", "DELETE", "END", "NOP", "NOT_TAKEN", "RESUME", "MAKE_CELL"
# Where these are, a list may be only Python's way to gather `*args`.
_STARRED = "CALL_FUNCTION_EX", "LIST_TO_TUPLE", "INTRINSIC_LIST_TO_TUPLE"
_FALLING_IN = -1  # in place of the step that jumped to a label
_NULL = Constant(object())  # what Python puts beside a function that is not a method


class Inferred(NamedTuple):
    conversions: frozenset[Conversion] = frozenset()
    result: Type = None
    fault: Fault | None = None  # the first thing that Numba would not compile


class _State(NamedTuple):
    variables: dict[str, Type]
    assigned: frozenset[str]  # on every path
    stack: tuple[Type, ...]

    def join(self, other: "_State") -> "_State":
        variables = self.variables | other.variables
        for name in self.variables.keys() & other.variables.keys():
            variables[name] = join(self.variables[name], other.variables[name])
        stack = tuple(map(join, self.stack, other.stack))
        return _State(variables, self.assigned & other.assigned, stack)


def _widest(found: Sequence[Type]) -> Any:
    """The kind that values of these types must be widened to. None if they agree already."""
    if all(type(x) is tuple for x in found) and len({*map(len, found)}) == 1:
        kinds = tuple(_widest(column) for column in zip(*found, strict=True))
        return kinds if any(kinds) else None
    numbers = {kind_in(x) for x in found}
    return unify(numbers - {None}) if len(numbers) > 1 else None


class Inference:
    """`outside` has the globals and the closure. `callee` follows calls of device functions."""

    def __init__(
        self,
        listing: Listing,
        outside: Mapping[str, Any],
        callee: Callable[[Any, Sequence[Type], dict[str, Type]], Inferred | None],
    ) -> None:
        self._listing, self._outside, self._callee = listing, outside, callee
        self._arriving: dict[int, dict[int, _State]] = {}  # at each label, from each step
        self._returned: dict[int, Type] = {}
        self._faults: dict[int, Fault | None] = {}
        self._whole: set[int] = set()
        self._pending: set[int] = set()
        self._keywords: tuple[str, ...] = ()

    def run(self, arguments: dict[str, Type]) -> Inferred:
        self._arrive(_FALLING_IN, 0, _State(arguments, frozenset(arguments), ()))
        while self._pending:
            self._pending.remove(start := min(self._pending))
            self._follow(start, reduce(_State.join, self._arriving[start].values()))
        result = reduce(join, self._returned.values() or [None])
        fault = next((x for _, x in sorted(self._faults.items()) if x), None)
        return Inferred(frozenset(self._conversions()), result, fault)

    def _note(self, i: int, fault: Fault | None) -> None:
        """A later visit to a step, with wider types, overrules an earlier one."""
        if fault and not fault.site:
            line = next(x.lineno for x in self._listing.steps[i:] if getattr(x, "lineno", None))
            fault = fault._replace(site=site_at(self._listing.code, line))
        self._faults[i] = fault

    def _conversions(self) -> Iterator[Conversion]:
        yield from (Conversion(step, TOP, WHOLE) for step in self._whole)
        for step, arriving in self._arriving.items():
            states = list(arriving.values())
            if len(states) > 1:
                for name in frozenset.intersection(*(state.assigned for state in states)):
                    if kind := _widest([state.variables[name] for state in states]):
                        yield Conversion(step + 1, name, kind)
                if states[0].stack and (kind := _widest([state.stack[-1] for state in states])):
                    yield Conversion(step + 1, TOP, kind)
        if kind := _widest(list(self._returned.values())):
            yield from (Conversion(step, TOP, kind) for step in self._returned)

    def _arrive(self, source: int, target: int, state: _State) -> None:
        arriving = self._arriving.setdefault(target, {})
        if source >= target and source in arriving:  # types only widen round a loop, so this ends
            state = state.join(arriving[source])
        if arriving.get(source) != state:
            arriving[source] = state
            self._pending.add(target)

    def _follow(self, start: int, state: _State) -> None:
        """From a label to the next one."""
        variables, assigned, stack = dict(state.variables), state.assigned, list(state.stack)
        for i, step in enumerate(self._listing.steps[start:], start):
            if isinstance(step, Label) and i > start:
                return self._arrive(_FALLING_IN, i, _State(variables, assigned, tuple(stack)))
            if isinstance(step, TryBegin) and self._listing.uses("PUSH_EXC_INFO"):
                self._note(i, faults.TRY)
            if not isinstance(step, Instr):
                continue
            if step.name != "BUILD_LIST" or not self._listing.uses(*_STARRED):
                self._note(i, faults.in_step(step, stack, self._outside))
            arg: Any = step.arg
            if step.has_jump():
                jumps = _jumps(step, stack)
                if jumps is not False:
                    after = _State(
                        dict(variables), assigned, (*_unknown_effect(step, stack, True),)
                    )
                    self._arrive(i, self._listing.places[arg], after)
                if jumps:
                    return None
            if step.name == "RETURN_VALUE":
                self._returned[i] = stack[-1]
            if step.is_final():
                return None
            if step.name == "STORE_FAST":
                variables[arg], assigned = stack.pop(), assigned | {arg}
            elif step.name == "DELETE_FAST":
                assigned -= {arg}
            elif step.name.startswith("LOAD_FAST"):
                stack.append(variables.get(arg))
            else:
                self._apply(i, step, stack)
        return None

    def _apply(self, i: int, step: Instr, stack: list[Type]) -> None:
        name, growth = step.name, step.stack_effect(jump=False)
        arg: Any = step.arg
        if name == "LOAD_CONST":
            stack.append(types.constant(arg))
            if type(arg) is CodeType and not self._faults[i]:
                self._note(i, Inference(listing_of(arg), self._outside, self._callee).run({}).fault)
        elif name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and isinstance(arg, FreeVar)):
            key = arg.name if name == "LOAD_DEREF" else arg[1]
            stack += [types.constant(self._outside[key]) if key in self._outside else None] * growth
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            key = arg if isinstance(arg, str) else arg[1]
            stack += [types.attribute(stack.pop(), key)] * (1 + growth)
        elif found := operator_in(step):
            stack.append(types.result_of_pure(OPERATORS[found[0]], _take(stack, found[1])))
        elif name in ("BINARY_SUBSCR", "BINARY_OP"):
            stack.append(types.element(*_take(stack, 2)))
        elif name in ("BUILD_TUPLE", "BUILD_SLICE"):
            items = _take(stack, 1 - growth)
            stack.append(items if name == "BUILD_TUPLE" else slice)
        elif name == "BINARY_SLICE":
            stack.append(types.element(_take(stack, 3)[0], slice))
        elif name == "UNPACK_SEQUENCE":
            whole = stack.pop()
            fits = type(whole) is tuple and len(whole) == arg
            stack += whole[::-1] if fits else [types.item_of(whole)] * arg
        elif name == "GET_ITER":
            stack.append(types.IteratorOf(types.item_of(stack.pop())))
        elif name == "FOR_ITER":
            stack.append(types.item_of(stack[-1]))
        elif name in ("TO_BOOL", "UNARY_NOT", "CONTAINS_OP", "IS_OP"):
            stack.append(_truth(step, _take(stack, 1 - growth)))
        elif name == "COPY":
            stack.append(stack[-arg])
        elif name == "SWAP":
            stack[-1], stack[-arg] = stack[-arg], stack[-1]
        elif name == "PUSH_NULL":
            stack.append(_NULL)
        elif name == "KW_NAMES":
            self._keywords = arg
        elif name in ("CALL", "CALL_KW"):
            keywords = [x.value for x in stack.pop()] if name == "CALL_KW" else self._keywords
            self._keywords = ()
            stack.append(self._call(i, _take(stack, arg + 2), keywords))
        elif name != "PRECALL":
            stack[:] = _unknown_effect(step, stack, False)

    def _call(self, i: int, taken: Sequence[Type], keywords: Sequence[str]) -> Type:
        function, args = taken[taken[0] is _NULL], list(taken[2:])
        named = dict(zip(keywords, _take(args, len(keywords)), strict=True))
        self._whole.discard(i + 1)
        if not isinstance(function, Constant) or not callable(function.value):
            return None
        if inferred := self._callee(function.value, args, named):
            self._note(i, inferred.fault)
            return inferred.result
        self._note(i, faults.in_call(function.value, args, named))
        result = types.result_of(function.value, args, named)
        if function.value in _ROUNDING and isinstance(result, Constant):
            self._whole.add(i + 1)
            return Constant(cast_to(I64)(result.value))
        return result


def _take(stack: list[Type], count: int) -> tuple[Type, ...]:
    return tuple(stack.pop() for _ in range(count))[::-1]


def _unknown_effect(step: Instr, stack: list[Type], jump: bool) -> list[Type]:
    size = len(stack) + step.stack_effect(jump=jump)
    if step.has_jump() or step.name.startswith(_NO_RESULT):
        kept = stack[:size]
    else:
        taken = -min(0, step.pre_and_post_stack_effect(jump)[0])
        kept = stack[: max(0, min(size - 1, len(stack) - taken))]
    return kept + [None] * (size - len(kept))


def _truth(step: Instr, values: Sequence[Type]) -> Type:
    if len(values) > 1 or not isinstance(values[0], Constant):
        return bool
    return Constant(bool(values[0].value) == (step.name == "TO_BOOL"))


def _jumps(step: Instr, stack: list[Type]) -> bool | None:
    """None if it depends on the run. Numba too drops the branches that a constant rules out."""
    if step.is_uncond_jump():
        return True
    if step.name.endswith("NONE") and stack[-1] is not None:
        return (stack[-1] == Constant(None)) != step.name.endswith("NOT_NONE")
    if "_IF_" in step.name and isinstance(stack[-1], Constant):
        return bool(stack[-1].value) == ("TRUE" in step.name)
    return None

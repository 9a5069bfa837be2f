"""Reads a function's bytecode, and writes it again so that Python runs it as Numba would.

Numba reads bytecode too, so this works on all that it does, such as a kernel with no source file.
Operators become calls of Numba's, variables are widened where paths meet, and loops report their
turns. Each instruction keeps its line, so diagnoses, tracebacks and debuggers see no change.
"""

import math
import opcode
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from bytecode import BinaryOp, Bytecode
from bytecode.instr import DUAL_ARG_OPCODES_SINGLE_OPS, Instr, Label

from matmul_book.simulator.language.loops import WhileLoop, for_loop
from matmul_book.simulator.language.number_intrinsics import popc
from matmul_book.simulator.language.number_types import (
    DTYPES,
    I64,
    as_number,
    cast_to,
    kind_of,
    unify,
)
from matmul_book.simulator.language.operators import OPERATORS

TOP = ""  # in place of a variable's name: the value on top of the stack
WHOLE = "whole"  # in place of a kind to widen to
_BINARY = {
    "ADD": "+",
    "SUBTRACT": "-",
    "MULTIPLY": "*",
    "TRUE_DIVIDE": "/",
    "FLOOR_DIVIDE": "//",
    "REMAINDER": "%",
    "POWER": "**",
    "LSHIFT": "<<",
    "RSHIFT": ">>",
    "AND": "&",
    "OR": "|",
    "XOR": "^",
    "MATRIX_MULTIPLY": "@",
}
_BINARY |= {f"INPLACE_{name}": f"{symbol}=" for name, symbol in _BINARY.items()}
_COMPARISONS = {"LT": "<", "LE": "<=", "EQ": "==", "NE": "!=", "GT": ">", "GE": ">="}
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}
_METHODS = "view", "item", "bit_count"
_SLOW_STEP = 50  # the operations that indexing or a call counts as, towards a loop's limit

_Steps = list[Any]  # names of instructions, with their arguments


class Conversion(NamedTuple):
    """Before this step, `variable` is widened to hold `kind`: one kind, or a tuple of them."""

    step: int
    variable: str
    kind: Any


def _split(step: Instr) -> list[tuple[str, Any]]:
    """Newer Pythons have single instructions for common pairs."""
    if step.opcode in DUAL_ARG_OPCODES_SINGLE_OPS:
        pair: Any = step.arg
        return list(zip(DUAL_ARG_OPCODES_SINGLE_OPS[step.opcode], pair, strict=True))
    if step.name == "RETURN_CONST":
        return [("LOAD_CONST", step.arg), ("RETURN_VALUE", Instr("RETURN_VALUE").arg)]
    return [("LOAD_CONST" if step.name == "LOAD_SMALL_INT" else step.name, step.arg)]


class Listing:
    """`steps` holds instructions and labels, much the same from Python 3.11 to 3.14."""

    def __init__(self, code: CodeType) -> None:
        self.code, self._original = code, Bytecode.from_code(code)
        self.steps: list[Any] = []
        for step in self._original:
            if isinstance(step, Instr):  # a borrowed value would not outlive a store that we add
                self.steps += (
                    Instr(name.removesuffix("_BORROW"), arg, location=step.location)
                    for name, arg in _split(step)
                )
            else:
                self.steps.append(step)
        self.places: dict[Any, int] = {
            step: i for i, step in enumerate(self.steps) if isinstance(step, Label)
        }

    @property
    def is_empty(self) -> bool:
        """Whether the body is only `pass`, as that of a name for Numba's `@overload` is."""
        steps = [x for x in self.steps if isinstance(x, Instr) and x.name not in ("RESUME", "NOP")]
        return len(steps) == 2 and steps[0].name == "LOAD_CONST" and steps[0].arg is None

    def uses(self, *names: str) -> bool:
        """Whether it has one of these instructions or intrinsics."""
        steps = [x for x in self.steps if isinstance(x, Instr)]
        return any(x.name in names or getattr(x.arg, "name", "") in names for x in steps)

    def assemble(self, steps: list[Any]) -> CodeType:
        """The code of the same function with these steps. Each keeps its line and columns."""
        changed = self._original.copy()
        changed[:] = steps
        return changed.to_code()


def listing_of(code: CodeType) -> Listing:
    return _listing(code, code.co_filename)


@lru_cache(maxsize=256)
def _listing(code: CodeType, file: str) -> Listing:
    """Code objects compare equal across files, so the file is part of the key."""
    return Listing(code)


def operator_in(step: Instr) -> tuple[str, int] | None:
    """The operator that it applies, and to how many values."""
    arg: Any = step.arg
    if step.name == "BINARY_OP" and (symbol := _BINARY.get(BinaryOp(arg).name)):
        return symbol, 2
    if step.name == "COMPARE_OP":
        return _COMPARISONS[arg.name.removesuffix("_CAST")], 2
    name = arg.name.removeprefix("INTRINSIC_") if step.name == "CALL_INTRINSIC_1" else step.name
    return (_UNARY[name], 1) if name in _UNARY else None


def _call(function: Callable[..., Any], count: int) -> _Steps:
    """Replace the top `count` values by a function of them, called as a method of the first."""
    swaps = [("SWAP", depth) for depth in range(count + 1, 1, -1)]
    calls = [(name, count - 1) for name in ("PRECALL", "CALL") if name in opcode.opmap]
    return [("LOAD_CONST", function), *swaps, *calls]


@cache
def _widener(kind: Any) -> Callable[[Any], Any]:
    """It never narrows, since some of the paths may bring types that inference does not know."""
    if kind == WHOLE:
        return cast_to(I64)
    if type(kind) is tuple:
        each = [_widener(x) for x in kind]
        return lambda values: tuple(widen(x) for widen, x in zip(each, values, strict=True))

    def widen(value: Any) -> Any:
        if type(value) is kind or not kind or not (given := kind_of(value)):
            return value
        return cast_to(unify((given, kind)))(value)

    return widen


def _with_methods(value: Any) -> Any:
    """Numba's numbers have a few that Python's lack, or that differ from Python's."""
    if not (kind := kind_of(value)):
        return value
    view = DTYPES[kind].type(value).view
    return SimpleNamespace(view=view, item=lambda: value, bit_count=lambda: popc(value))


def _instead_of(step: Instr) -> _Steps:
    name, same = step.name, (step.name, step.arg)
    arg: Any = step.arg
    if found := operator_in(step):
        return _call(OPERATORS[found[0]], found[1])
    if name == "LOAD_CONST":  # inner functions are rewritten too, with nothing known of their types
        return [(name, rewritten(listing_of(arg)) if type(arg) is CodeType else as_number(arg))]
    if name in ("LOAD_ATTR", "LOAD_METHOD") and (arg if type(arg) is str else arg[1]) in _METHODS:
        return [*_call(_with_methods, 1), same]
    return [same]


def _name(step: Any) -> str:
    return step.name if isinstance(step, Instr) else ""


def _loops(listing: Listing) -> dict[int, list[int]]:
    """For the label at the top of each loop, the steps that jump back to it."""
    found = defaultdict(list)
    for i, step in enumerate(listing.steps):
        if isinstance(step, Instr) and step.has_jump() and listing.places[step.arg] < i:
            found[listing.places[step.arg]].append(i)
    return found


def _located(steps: _Steps, beside: Instr) -> list[Any]:
    return [x if isinstance(x, Label) else Instr(*x, location=beside.location) for x in steps]


def _is_slow(step: Any) -> bool:
    indexes = _name(step) == "BINARY_OP" and not operator_in(step)
    return indexes or _name(step) in ("BINARY_SUBSCR", "STORE_SUBSCR", "CALL", "CALL_KW")


def _watch_loop(steps: list[Any], top: int, ends: list[int], new: list[list[Any]]) -> None:
    """`new` has what takes the place of each step."""
    operations = sum(_SLOW_STEP if _is_slow(x) else 1 for x in steps[top : ends[-1]])
    first = next(x for x in steps[top:] if isinstance(x, Instr))
    if first.name == "FOR_ITER":
        if _name(steps[top - 1]) == "GET_ITER":  # a generator expression is handed its iterator
            watch = _call(partial(for_loop, operations=operations), 1)
            new[top - 1][-1:-1] = _located(watch, first)
        return
    variable, again = f".loop{top}", Label()
    enter = [("LOAD_CONST", operations), *_call(WhileLoop, 1), ("STORE_FAST", variable)]
    turn = [("LOAD_FAST", variable), *_call(WhileLoop.turn, 1), ("POP_TOP",)]
    near = [first, *(steps[i] for i in ends)]
    if _name(steps[top - 1]) == "NOP":  # all that is left of `while True`
        near.append(steps[top - 1])
    header = min(near, key=lambda x: x.lineno or math.inf)
    new[top] += _located([*enter, again, *turn], header)
    for i in ends:
        new[i][-1].arg = again


@lru_cache(maxsize=256)
def rewritten(listing: Listing, conversions: frozenset[Conversion] = frozenset()) -> CodeType:
    steps = listing.steps
    new = [_located(_instead_of(x), x) if isinstance(x, Instr) else [x] for x in steps]
    for i, variable, kind in sorted(conversions, key=lambda x: x[:2]):
        widen = _call(_widener(kind), 1)
        if variable != TOP:
            widen = [("LOAD_FAST", variable), *widen, ("STORE_FAST", variable)]
        new[i][:0] = _located(widen, next(x for x in steps[i:] if isinstance(x, Instr)))
    for top, ends in _loops(listing).items():
        _watch_loop(steps, top, ends, new)
    return listing.assemble([step for replacement in new for step in replacement])


def with_operators(code: CodeType, operators: dict[str, Callable[[Any, Any], Any]]) -> CodeType:
    """`code` with no other change than these functions in place of those operators."""
    listing, steps = listing_of(code), []
    for step in listing.steps:
        found = _name(step) == "BINARY_OP" and operator_in(step)
        if found and (function := operators.get(found[0].removesuffix("="))):
            steps += _located(_call(function, 2), step)
        elif _name(step) == "LOAD_CONST" and type(step.arg) is CodeType:
            steps += _located([("LOAD_CONST", with_operators(step.arg, operators))], step)
        else:
            steps.append(step)
    return listing.assemble(steps)

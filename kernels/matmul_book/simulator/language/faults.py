"""The Python that Numba does not compile. It is found from types, so no thread need reach it."""

import inspect
import math
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import numpy as np
from bytecode.instr import Instr

from matmul_book.simulator.diagnosis import refuse
from matmul_book.simulator.language import value_types as types
from matmul_book.simulator.language.arrays import WHOLE_INDEX
from matmul_book.simulator.language.atomics import ATOMICS
from matmul_book.simulator.language.bytecode import operator_in
from matmul_book.simulator.language.functions import FUNCTIONS
from matmul_book.simulator.language.number_types import DTYPES, INTEGERS
from matmul_book.simulator.language.operators import PURE
from matmul_book.simulator.language.value_types import ArrayOf, Constant, Type, kind_in
from matmul_book.simulator.source import Site


class Fault(NamedTuple):
    """A kernel gets one in place of a function that it may not call."""

    problem: str
    fix: str
    kind: type[Exception] = NotImplementedError
    site: Site = ()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(self.kind, self.problem, self.fix, self.site)


TRY = Fault("a kernel cannot use `try` or `with`", "test with `if` beforehand")
_ROOM = "use a tuple or a cuda.local.array"
_PRINT = "give print the pieces one by one, as in print('i is', i)"
_LOOP = "write a `for` loop"

# By the start of an instruction's name.
_SYNTAX = {
    ("BUILD_LIST",): ("make a list", _ROOM),
    ("BUILD_SET",): ("make a set", _ROOM),
    ("BUILD_MAP", "BUILD_CONST_KEY_MAP"): ("make a dict", _ROOM),
    ("FORMAT_", "CONVERT_VALUE"): ("format a string", _PRINT),
    ("IMPORT_",): ("import", "import it outside the kernel"),
    ("STORE_GLOBAL",): ("assign to a global", "store the value in an array that it is given"),
    ("UNPACK_EX",): ("unpack with a `*`", "give each item a name, or index the tuple"),
    ("DELETE_",): ("use `del`", "leave it out"),
}
_OF_NUMBERS = "real", "imag", "conjugate", "item", "view", "bit_count", "value"  # an enum's
_OF_CONSTANTS = {FUNCTIONS[x]: x.__name__ for x in (math.gcd, math.isqrt, math.prod)}
_BY_POSITION = enumerate, zip, FUNCTIONS[print], *ATOMICS.values()
_MIXED = Fault(
    "this tuple holds values of different types, so only a constant can choose among them",
    "give them all one type, as in (1.0, 0.5)",
    TypeError,
)


def _holds(of: Type, *classes: type) -> bool:
    return isinstance(of, Constant) and isinstance(of.value, classes)


def _choosing_from(items: Type) -> Fault | None:
    """By a loop, or by an index that only the running kernel has."""
    if _holds(items, list, dict, set, frozenset, str):
        name = type(items.value).__name__
        return Fault(f"a kernel cannot go through a {name} as it runs", "make it a tuple")
    if kind_in(items):
        return Fault("one number has no items", "loop over range(n), or drop an index", TypeError)
    if items is types.DIM3:
        return Fault("a thread's or block's index is no tuple", "read its .x, .y or .z", TypeError)
    if type(items) is tuple and len({kind_in(x) or x for x in items if _is_value(x)}) > 1:
        return _MIXED
    return None


def _is_value(of: Type) -> bool:
    return bool(kind_in(of)) or (isinstance(of, ArrayOf) and of.shape is None)


def _indexing(owner: Type, index: Type) -> Fault | None:
    if isinstance(owner, ArrayOf):
        for kind in map(kind_in, index if type(index) is tuple else [index]):
            if kind and kind not in INTEGERS:
                problem = f"an index of {owner.name} must be an integer, not {DTYPES[kind]}"
                return Fault(problem, WHOLE_INDEX, TypeError)
    elif types.is_run_time_number(index) or owner is types.DIM3 or kind_in(owner):
        return _choosing_from(owner)
    elif isinstance(owner, types.IteratorOf):
        return Fault("a kernel cannot index a range", "count down with range(n - 1, -1, -1)")
    return None


def _attribute(owner: Type, name: str) -> Fault | None:
    if isinstance(owner, ArrayOf):
        if hasattr(np.ndarray, name) or name in (owner.dtype.names or ()):
            return None
        return Fault(f"{owner.name} has no `{name}`", "check the spelling", AttributeError)
    if owner in DTYPES and name not in _OF_NUMBERS:
        fix = "use operators, `math`, or a cast such as np.int32(x)"
        return Fault(f"in a kernel, a number has no `{name}`", fix, AttributeError)
    if type(owner) is tuple or _holds(owner, str, list, dict):
        return Fault(f"a kernel cannot use the method `{name}`", "do that outside the kernel")
    return None


def in_step(step: Instr, stack: Sequence[Type], outside: Mapping[str, Any]) -> Fault | None:
    name, symbol = step.name, (operator_in(step) or [""])[0]
    arg: Any = step.arg
    for starts, (what, fix) in _SYNTAX.items():
        if name.startswith(starts):
            return Fault(f"a kernel cannot {what}", fix)
    if name == "LOAD_GLOBAL" and arg[1] not in outside:
        return Fault(f"name '{arg[1]}' is not defined", "define or import it", NameError)
    if name == "LOAD_CONST" and type(arg) is CodeType and arg.co_flags & inspect.CO_GENERATOR:
        return Fault("a kernel cannot use a generator", _LOOP)
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return _attribute(stack[-1], arg if isinstance(arg, str) else arg[1])
    if symbol == "%" and _holds(stack[-2], str):
        return Fault("a kernel cannot format a string", _PRINT)
    if name in ("BINARY_SUBSCR", "STORE_SUBSCR") or (name == "BINARY_OP" and not symbol):
        return _indexing(*stack[-2:])
    if name == "GET_ITER" or (name == "UNPACK_SEQUENCE" and stack[-1] is types.DIM3):
        return _choosing_from(stack[-1])
    if name == "CONTAINS_OP" and types.is_run_time_number(stack[-2]):
        return _choosing_from(stack[-1])
    return None


def in_call(function: Any, args: Sequence[Type], named: Mapping[str, Type]) -> Fault | None:
    if isinstance(function, Fault):
        return function
    first = args[0] if args else named.get("shape")
    if function in types.DECLARATIONS and types.is_run_time_number(first):
        return Fault(
            f"the shape of a {types.DECLARATIONS[function]} must be a constant, and this one is "
            "only known when the kernel runs",
            "use a number, a global, or a field of a frozen dataclass",
            TypeError,
        )
    if function in types.GRIDS and types.is_run_time_number(first):
        return Fault("a grid's dimensions must be a constant", "give it 1, 2 or 3", TypeError)
    if function in _OF_CONSTANTS and types.is_run_time_number(tuple(args)):
        return Fault(f"in a kernel, math.{_OF_CONSTANTS[function]} takes only constants", _LOOP)
    if named and (function in PURE or function in _BY_POSITION):
        problem = f"in a kernel, this function takes no `{next(iter(named))}=`"
        return Fault(problem, "pass it by position, or do without it", TypeError)
    if function in (enumerate, zip):
        return next(filter(None, map(_choosing_from, args if function is zip else args[:1])), None)
    return None

"""What stopped a compilation, in plain words and with a fix."""

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir
from numba.cuda import types

from matmul_book.errors import UnsupportedInstruction
from matmul_book.gpu.assemble import Refused
from matmul_book.gpu.compiler.tracing.symbols import NeedsConstant, WrongValue

MARKER = "a part's refusal, number"  # in Numba's message, before an index into the refusals
RETURNS = "a kernel cannot return a value"

_ARRAY = r"(?:readonly )?array\(\w+, \dd, \w\)"
_ITEM = r">>> (?:static_)?[gs]etitem\("
_STORE = r">>> (?:static_)?setitem\("
_HAS = "a kernel has numbers, tuples, array elements, `math`, `cuda` and parts"
_WHOLE = "divide with // and not /, or convert with int(), even after math.ceil"
_CONSTANT = "compute it from literals, globals and fields of a frozen dataclass"
_ROOM = "work on one element at a time, in a loop. For room, use cuda.local.array or a tuple"

# A pattern, the cause and the fix. The first that matches wins, and may quote its groups.
_CAUSES = [
    (r"name '(\w+)' is not defined", "`{0}` is not defined", "define or import it"),
    (
        r"Variable '(\w+)[^']*' is not defined|Type of variable '([A-Za-z_]\w*)[^']*' cannot be",
        "`{0}` is used before it has a value",
        "assign to it first, on every path that leads here",
    ),
    (
        r"Untyped global name '(reversed)'|getitem\((range)_state",
        "a kernel cannot turn a sequence round, or index a range",
        "count down with range(n - 1, -1, -1)",
    ),
    (
        r"global name '(?:any|all)'|<module 'itertools'|get_function_type|use of yield",
        "a kernel has no generators, and no functions that take or make them",
        "write a `for` loop",
    ),
    (
        r"resolve_getattr'|>>> mod\((?:Literal\[str|unicode)|printing unimpl|print\(\) function",
        "a kernel cannot make strings, and prints only numbers and plain text",
        "give print the pieces one by one, as in print('i is', i), with float() round a bfloat16",
    ),
    (
        r"^<ufunc '(\w+)'>",
        "a kernel has no np.{0}, nor arithmetic on whole arrays",
        "work on one element at a time, with operators, abs and `math`",
    ),
    (
        r"getitem\(Tuple\([^\n]*, u?int\d+\)\n|(?:contains|getiter with parameters )\(Tuple\(",
        "this tuple holds values of different types, so only a constant can choose among them",
        "give them all one type, as in (1.0, 0.5)",
    ),
    (
        r"Untyped global name '(\w+)'.*?Numba type of <class '([\w.<>]+)'>",
        "`{0}` is a {1}, which a kernel cannot use in this way",
        f"do that on the host, and pass the result in: {_HAS}",
    ),
    (
        r"Cannot unify (.+?) and (.+?) for '",
        "one variable or result is both {0} and {1}",
        "give it one type, and one shape, on all paths; or use two variables",
    ),
    (
        r"Can't unify return type from the following types: ([^\n]+)",
        "a function returns different kinds of thing: {0}",
        "return the same kind on all paths. A kernel itself returns nothing",
    ),
    (r"must have void return type", RETURNS, "store the result in an array that it is given"),
    (r"module '([\w.]+)' has no attribute '(\w+)'", "there is no `{0}.{1}`", "check the spelling"),
    (
        r"Unknown attribute '(\w+)' of type Module\(<module '([\w.]+)'",
        "a kernel cannot use `{1}.{0}`",
        f"do that on the host, or write it out: {_HAS}",
    ),
    (
        r"NumPy function '([\w.]+)'|>>> (dot|matmul)\(",
        "a kernel cannot use `{0}`",
        f"write it as a loop: {_HAS}",
    ),
    (r"\b(?:[Ll]ist\(|DictType\[|set\()\w+[,)]", "a kernel cannot keep a list, dict or set", _ROOM),
    (
        r"Unknown attribute '(\w+)' of type ([^\n]+)",
        "{1} has no `{0}` in a kernel",
        "check the spelling, and what the variable holds",
    ),
    (
        rf"{_ITEM}{_ARRAY}, (?:float|(?:Uni)?Tuple\((?:\w|, |\[int\]\(\d+\))*float)",
        "an array's index is a float",
        _WHOLE,
    ),
    (
        rf"{_STORE}readonly|Cannot modify readonly",
        "a global array is a constant, and a kernel cannot write to it",
        "pass the array as an argument",
    ),
    (rf"{_STORE}(?:Uni)?Tuple", "a tuple cannot be changed", "make a new one, or a local array"),
    (
        rf"{_ITEM}type\(CUDADispatcher",
        "a kernel cannot launch another",
        "call it as a device function, with no [grid, block]",
    ),
    (
        rf"{_STORE}(\w+#\d+)",
        "a part such as {0} cannot be changed by assignment",
        "use the functions that take it",
    ),
    (
        rf"{_STORE}{_ARRAY}, [^\n]*, (?:\w+#\d+|(?:Dim3|none|Function|array)[^\n]*)\)\n",
        "an array's element is one number, and this value is not",
        "look for a missing call, attribute or index on the right",
    ),
    (
        rf"cannot index|{_ITEM}",
        "the indices, or the value, do not fit what is indexed",
        "give an array one integer for each dimension, and store one number",
    ),
    (
        r"(shared|local)\.array",
        "cuda.{0}.array needs a constant shape of integers, and a dtype such as np.float32",
        f"for the shape, {_CONSTANT}. For the dtype, write np.float32 and not float",
    ),
    (r"Invalid use of getiter", "a loop needs something to go through", "write `in range(...)`"),
    (
        r"NRT|returning of array|dynamic memory|_ol_array_allocate"
        r"|>>> (?:zeros|ones|empty|full|array|arange)\w*\(",
        "this would make a new array, and a kernel cannot allocate memory",
        _ROOM,
    ),
    (
        r"[Uu]nsupported (?:op-?code|bytecode|constraint)"
        r"|context manager|try_status|Illegal IR|build_set",
        "a kernel cannot use this piece of Python",
        f"write it with plain loops and `if`: {_HAS}",
    ),
    (
        r"Invalid use of ((?:(?!Function|type\()[^\n])+?) with parameters",
        "{0} cannot be called",
        "remove the brackets, or use [ ] to index",
    ),
    (
        r"((?:missing a required|too many positional|got an unexpected keyword) argument[^\n\"]*"
        r"|takes \d+ positional argument[^\n]*|not enough values[^\n]*)",
        "the call does not fit the function: {0}",
        "compare it with the function's parameters",
    ),
    (
        r"failed to unpack|wrong tuple length",
        "the number of names does not match what is unpacked",
        "give one name for each item: cuda.grid(n) has n, and a shape one for each dimension",
    ),
    (r"^AssertionError$|[Kk]eyword arguments", "this call takes no keywords", "pass by position"),
    (r">>> (grid|gridsize)\(", "cuda.{0} takes a constant", "give it 1, 2 or 3"),
    (
        r">>> (\w+)\(|Function\((\w+)\) found",
        "Numba has no `{0}` for these types",
        f"check the type of each operand, and their number: {_HAS}",
    ),
]


def from_numba(text: str) -> tuple[str, str]:
    """The cause and the fix, for a message of Numba's. A cause's second line is the call."""
    text = re.sub(r'File "[^\n]*\n(?:[^\n]*\n){1,3}? *\^', "", text)  # it quotes the source
    calls = re.findall(r">>> [^\n]*", text)[:1]
    for pattern, cause, fix in _CAUSES:
        if found := re.search(pattern, text, re.DOTALL):
            groups = [x for x in found.groups() if x is not None]
            return "\n".join([_plainly(cause.format(*groups)), *map(_plainly, calls)]), fix
    lines = [x for x in text.splitlines() if x.strip() and not x.startswith("Failed in")]
    return f"Numba says: {_plainly(lines[0])[:200]}", f"write the line more plainly: {_HAS}"


@dataclass
class Refusal:
    """What a part raised while a kernel was compiled, and the call that it raised it for."""

    error: Exception
    callee: str = ""
    given: dict[str, Any] = field(default_factory=dict)  # Numba's type for each argument, by name
    at_fault: list[str] = field(default_factory=list)

    def note_call(
        self,
        function: Callable[..., Any],
        keywords: Sequence[str],
        kinds: Sequence[Any],
        values: Sequence[ir.Value],
    ) -> None:
        """`keywords` are the names of the last arguments."""
        self.callee = getattr(function, "__name__", type(function).__name__)
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):  # it cannot be called at all
            names += inspect.signature(function).parameters
        count = len(kinds) - len(keywords)
        if len(names) < count:
            return
        names[count:] = keywords
        self.given = dict(zip(names, kinds, strict=True))
        if isinstance(self.error, WrongValue):
            sources = _sources(getattr(self.error.number, "value", None))
            self.at_fault = [n for n, x in zip(names, values, strict=True) if id(x) in sources]


def _sources(value: ir.Value) -> set[int]:
    """The ids of all that `value` was computed from."""
    found, pending = set(), [value]
    while pending:
        if id(source := pending.pop()) not in found:
            found.add(id(source))
            pending += getattr(source, "operands", ())
    return found


def from_part(refusal: Refusal, readers_own: bool) -> tuple[str, str]:
    """The cause and the fix, for what a part raised."""
    error, callee = refusal.error, refusal.callee
    names = " or ".join(f"`{name}`" for name in refusal.at_fault)
    argument = f"the argument {names} of {callee}"
    if isinstance(error, UnsupportedInstruction):
        return str(error), "compile for a GPU that has it, or use other instructions"
    if isinstance(error, Refused):
        return str(error), error.fix
    if names and all(isinstance(refusal.given[x], types.Float) for x in refusal.at_fault):
        return (
            f"{argument} is a float: {error}" if readers_own else f"{argument} is a float",
            _WHOLE,
        )
    if names and isinstance(error, NeedsConstant):
        fix = f"{_CONSTANT}. Numbers passed to the kernel, shapes and loop counters will not do"
        if readers_own:
            return f"{argument} is not a constant, and {error}", fix
        return f"{argument} must be a constant, and only the GPU will know its value", fix
    cause = (
        str(error)
        .replace("'ArraySymbol' object", "an array")
        .replace("'Symbol' object", "a number")
    )
    if not isinstance(error, TypeError | ValueError | AttributeError | IndexError):
        cause = f"{type(error).__name__}: {cause}"
    if not callee:
        return cause, "see the reference on parts for what this one offers"
    given = ", ".join(f"{name}={_plainly(str(kind))}" for name, kind in refusal.given.items())
    return f"{cause}\n>>> {callee}({given})", f"compare the call with help({callee})"


def _plainly(text: str) -> str:
    text = re.sub(r"Literal\[int\]\([^)]*\) x ", "int64 x ", text)
    return re.sub(r"Literal\[\w+\]\(([^)]*)\)", r"\1", re.sub(r"#\d+", "", text))

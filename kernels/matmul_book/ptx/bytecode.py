"""What a function's bytecode names, found without running it."""

import dis
import hashlib
import itertools
from collections import defaultdict
from functools import lru_cache
from operator import attrgetter
from types import CodeType
from typing import NamedTuple

_READS_GLOBAL = "LOAD_GLOBAL", "LOAD_NAME"
_READS_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"
_MEANING = attrgetter(
    *("co_name", "co_code", "co_exceptiontable", "co_names", "co_varnames", "co_freevars"),
    *("co_cellvars", "co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)


class Names(NamedTuple):
    """What some code reads, together with any function inside it."""

    variables: set[str]  # globals and builtins
    attributes: set[str]
    imports: set[str]
    after: dict[str, set[str]]  # for `np.random.rand`, "np" has "random" and "random" has "rand"


@lru_cache(maxsize=4096)
def names_read(code: CodeType) -> Names:
    names = Names(set(), set(), set(), defaultdict(set))
    steps = (x for inner in _nested(code) for x in dis.get_instructions(inner))
    for before, step in itertools.pairwise(x for x in steps if x.opname != "EXTENDED_ARG"):
        if step.opname in _READS_GLOBAL:
            names.variables.add(step.argval)
        elif step.opname in _READS_ATTRIBUTE:
            names.attributes.add(step.argval)
            names.after[str(before.argval)].add(step.argval)
        elif step.opname == "IMPORT_NAME":
            names.imports.add(step.argval)
    return names


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that some code, or any function inside it, mentions."""
    return {name for inner in _nested(code) for name in inner.co_names}


@lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """The same for code that does the same, in whatever file and on whatever line."""
    facts = [(_MEANING(x), list(map(_constant, x.co_consts))) for x in _nested(code)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return {"code": value.co_name}
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(x for item in code.co_consts if type(item) is CodeType for x in _nested(item))]

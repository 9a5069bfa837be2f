"""The `if`s and loops round a line of a kernel, and whether all of a block's threads get there.

Only advice rests on this, and no verdict. Where there is no source to read, it finds nothing.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, takewhile
from types import CodeType
from typing import NamedTuple

from matmul_book.simulator.source import Site, file_name, position, shown, tree_of

_Loop = ast.For | ast.While
_Nest = ast.If | _Loop
_PER_THREAD = re.compile(r"threadIdx|laneid|\bgrid\(|atomic\.|\w\(\)")  # as is `warp_index()`
_ROLE = re.compile(r"\b(warp|role|producer|consumer)|(//|<|>=) (32|128|256)\b")


class Statement(NamedTuple):
    node: ast.stmt
    body: list[ast.stmt]  # it and its neighbours
    code: CodeType
    varying: frozenset[str]  # the function's variables that may differ between threads

    def __str__(self) -> str:
        """For example "the `if` at cell:7"."""
        keyword = type(self.node).__name__.lower()
        line = f"{file_name(self.code)}:{self.node.lineno}"
        steers = isinstance(self.node, _Nest | ast.Return | ast.Break | ast.Continue)
        return f"the `{keyword}` at {line}" if steers else line

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, _Loop)

    @property
    def divides(self) -> bool:
        """Whether it may send a block's threads different ways."""
        return _divides(self.node, self.varying)

    @property
    def picks_role(self) -> bool:
        """Whether it is an `if` that seems to choose whole warps: by a name, or a size."""
        node = self.node
        if not (isinstance(node, ast.If) and self.divides) or isinstance(node.test, ast.BoolOp):
            return False
        names = {x.id for x in ast.walk(node.test) if isinstance(x, ast.Name)}
        made = (x for x in self.body if isinstance(x, ast.Assign))
        sources = [node.test, *(x.value for x in made if ast.unparse(x.targets[0]) in names)]
        return any(_ROLE.search(ast.unparse(x)) for x in sources)

    @property
    def returns(self) -> bool:
        return isinstance(self.node, ast.If) and isinstance(self.node.body[-1], ast.Return)

    @property
    def end_of_turn(self) -> "Statement":
        """Of a loop: an empty statement after its last."""
        assert isinstance(self.node, _Loop)
        return self._replace(node=(end := ast.Pass()), body=[*self.node.body, end])


Path = tuple[Statement, ...]  # from the kernel's body inwards, through the functions that it calls


def path_to(site: Site) -> Path:
    frames = enumerate(shown(site))
    each = (_path(code, code.co_filename, position(code, at)[0], i > 0) for i, (code, at) in frames)
    return tuple(chain.from_iterable(takewhile(bool, each)))


@cache
def _path(code: CodeType, file: str, line: int, is_callee: bool) -> Path:
    """Code objects compare equal across files, so the file is part of the key."""
    functions = [x for x in ast.walk(tree_of(code)) if isinstance(x, ast.FunctionDef)]
    function = next((x for x in functions[::-1] if _holds(x, line)), None)
    if function is None or function.name != code.co_name:
        return ()
    varying = _varying(function, {x.arg for x in function.args.args} if is_callee else set())
    path, bodies = [], [function.body]
    while found := [(node, body) for body in bodies for node in body if _holds(node, line)]:
        node, body = found[0]
        path.append(Statement(node, body, code, varying))
        bodies = [node.body, node.orelse] if isinstance(node, _Nest) else []
    return tuple(path)


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _header(node: _Nest) -> str:
    return ast.unparse(node.iter if isinstance(node, ast.For) else node.test)


def _varies(expression: str, varying: frozenset[str]) -> bool:
    if "syncthreads_" in expression:  # a block's vote
        return False
    names = re.findall(r"(?<![.\w])\w+\b(?!\.shape|\.size)", expression)
    return bool(_PER_THREAD.search(expression)) or not varying.isdisjoint(names)


def _divides(node: ast.AST, varying: frozenset[str]) -> bool:
    return isinstance(node, _Nest) and _varies(_header(node), varying)


def _varying(function: ast.FunctionDef, given: set[str]) -> frozenset[str]:
    """Those set from a thread's index, from one another, or where not every thread comes."""

    def spreading(known: frozenset[str]) -> Iterator[ast.AST]:
        for node in ast.walk(function):
            if (
                isinstance(node, ast.Assign)
                and type(node.targets[0]) is type(node.value) is ast.Tuple
            ):
                pairs = zip(node.targets[0].elts, node.value.elts, strict=False)
                yield from (name for name, value in pairs if _varies(ast.unparse(value), known))
            elif _divides(node, known) or (
                isinstance(node, ast.Assign | ast.AugAssign)
                and _varies(ast.unparse(node.value), known)
            ):
                yield node

    known = frozenset(given)
    while True:
        names = (x for node in spreading(known) for x in ast.walk(node) if isinstance(x, ast.Name))
        if not (more := {x.id for x in names if isinstance(x.ctx, ast.Store)} - known):
            return known
        known |= more


def _exits(
    nodes: Sequence[ast.stmt], kinds: tuple[type, ...], varying: frozenset[str], some: bool = False
) -> Iterator[ast.stmt]:
    """The statements of these kinds by which `some` threads leave, and not all."""
    for node in nodes:
        if some and isinstance(node, kinds):
            yield node
        elif isinstance(node, _Nest):
            inner = (ast.Return,) if isinstance(node, _Loop) else kinds
            yield from _exits(
                node.body + node.orelse, inner, varying, some or _divides(node, varying)
            )


def detours(path: Path) -> Iterator[Statement]:
    """What may keep some threads from the path's last statement, the nearest first."""
    for depth, statement in reversed(list(enumerate(path))):
        node, varying = statement.node, statement.varying
        exits: list[ast.stmt] = []
        if depth < len(path) - 1 and statement.divides:
            yield statement
        if depth < len(path) - 1 and isinstance(node, _Loop):  # they miss its later turns
            exits += _exits(node.body, (ast.Return, ast.Break), varying)
        before = statement.body[: statement.body.index(node)]
        exits += _exits(before, (ast.Return, ast.Break, ast.Continue), varying)
        yield from (statement._replace(node=x, body=[]) for x in exits)


def detour_at(site: Site) -> Statement | None:
    return next(detours(path_to(site)), None)

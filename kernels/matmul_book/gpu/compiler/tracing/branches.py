"""Lets a part's `if` or `x if test else y` test a run-time value, by a branch on the GPU.

It also gives the part a `max`, a `min` and a `math` that take such values.
"""

import ast
import builtins
import dis
import inspect
import math
import operator
import textwrap
from collections.abc import Callable
from functools import cache, reduce
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from llvmlite import ir

from matmul_book.gpu.compiler.tracing.structure import Leaf, Structure, flatten, leaf_types, rebuild
from matmul_book.gpu.compiler.tracing.symbols import (
    BOOL,
    I32,
    Symbol,
    builder,
    choose,
    convert,
    wider,
)
from matmul_book.layouts.dtypes import FLOAT32, FLOAT64
from matmul_book.ptx.bytecode import names_in
from matmul_book.ptx.user_function import UserFunction

# Both arms are traced when the test is a Symbol. Otherwise the statement runs as it was written.
_TEMPLATE = """
if _is_symbol_(_test_ := TEST):
    with _branch_(_test_, {escapes}) as {arms}:
        with {arms}[0]:
            BODY
        {forget}
        with {arms}[1]:
            ORELSE
        {forget}
elif _test_:
    BODY
else:
    ORELSE
"""
# NVVM cannot see into this, so it does not unroll the loop; nor does ptxas. \22 is a quote.
_COUNT_DOWN = r".pragma \22nounroll\22; add.s32 $0, $1, -1;"
_NO_ARGUMENTS = ast.arguments([], [], None, [], [], None, [])


class _Forgotten:
    """What a variable holds after a run-time `if` has assigned to it. Any use is an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"`{self._name}` is assigned inside an `if` on a run-time value and used outside it. "
            "In a part, choose between values with `select`"
        )

    __getattr__ = __getitem__ = __bool__ = __index__ = __hash__ = __eq__ = __ne__ = refuse


_OPERATORS = "add sub mul truediv floordiv mod divmod lshift rshift and or xor lt le gt ge"
for _name in _OPERATORS.split():
    setattr(_Forgotten, f"__{_name}__", _Forgotten.refuse)
    setattr(_Forgotten, f"__r{_name}__", _Forgotten.refuse)


def _branch(test: Symbol, escapes: bool) -> Any:
    if escapes:
        raise TypeError(
            "in a part, an `if` on a run-time value cannot return, raise, break, continue or "
            "assign to an item. Put that `if` in the kernel"
        )
    return builder.get().if_else(convert(test != 0, BOOL))


def _either(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if test else second()`. Only the arm that is chosen runs on the GPU."""
    if not isinstance(test, Symbol):
        return first() if test else second()
    with _branch(test, escapes=False) as arms:
        with arms[0]:
            one = _Outcome.of(first())
        with arms[1]:
            other = _Outcome.of(second())
    if len(kinds := {x.structure.type for x in (one, other) if isinstance(x.structure, Leaf)}) > 1:
        one, other = one.widened(wider(*kinds)), other.widened(wider(*kinds))
    one.require_like(other, "both sides of `x if test else y`")
    merged = list(one.leaves)
    for i, (x, y) in enumerate(zip(one.leaves, other.leaves, strict=True)):
        if x is not y:
            merged[i] = _phi(x, one.block)
            merged[i].add_incoming(y, other.block)
    return rebuild(one.structure, map(Symbol, merged))


def loop(count: Symbol, body: Callable[[Any], Any], state: Any) -> Any:
    """`state = body(state)`, `count` times and at least once."""
    b, before = builder.get(), _Outcome.of((count, state))
    top, end = b.append_basic_block("repeat"), b.append_basic_block("repeated")
    b.branch(top)
    b.position_at_end(top)
    phis = [_phi(leaf, before.block) for leaf in before.leaves]
    left, state = rebuild(before.structure, map(Symbol, phis))
    left = Symbol(b.asm(ir.FunctionType(I32, [I32]), _COUNT_DOWN, "=r,r", [left.value], True))
    state = body(state)
    after = _Outcome.of((left, state))
    before.require_like(after, "a loop's state before and after its body")
    for phi, leaf in zip(phis, after.leaves, strict=True):
        phi.add_incoming(leaf, after.block)
    b.cbranch(convert(left > 0, BOOL), top, end)
    b.position_at_end(end)
    return state


def _phi(value: ir.Value, block: ir.Block) -> ir.PhiInstr:
    phi = builder.get().phi(value.type)
    phi.add_incoming(value, block)
    return phi


class _Outcome(NamedTuple):
    """A value at the end of one of the paths that lead to a block."""

    structure: Structure
    leaves: list[ir.Value]
    block: ir.Block

    @classmethod
    def of(cls, value: Any) -> "_Outcome":
        leaves: list[Any] = []
        structure = flatten(value, leaves)
        return cls(structure, [*map(convert, leaves, leaf_types(structure))], builder.get().block)

    def widened(self, to: ir.Type) -> "_Outcome":
        """One number, converted at the end of its path."""
        with builder.get().goto_block(self.block):
            return self.of(Symbol(convert(Symbol(self.leaves[0]), to)))

    def require_like(self, other: "_Outcome", both: str) -> None:
        if self.structure != other.structure:
            raise TypeError(f"{both} must be of one type, since only the GPU will know the path")


def _escapes(node: ast.AST) -> bool:
    """Whether running `node` once, at compile time, would have an effect beyond instructions."""
    stores = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
    return stores or isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue)


class _Fill(ast.NodeTransformer):
    def __init__(self, original: ast.If) -> None:
        self.original = original

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.original.test if node.id == "TEST" else node

    def visit_Expr(self, node: ast.Expr) -> Any:
        arms = {"BODY": self.original.body, "ORELSE": self.original.orelse or [ast.Pass()]}
        return arms[node.value.id] if isinstance(node.value, ast.Name) else node


class _Rewrite(ast.NodeTransformer):
    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        if any(isinstance(x, ast.NamedExpr) for x in ast.walk(node)):
            return node  # in a lambda, `:=` would set another variable
        arms = [ast.Lambda(_NO_ARGUMENTS, arm) for arm in (node.body, node.orelse)]
        call = ast.Call(ast.Name("_either_", ast.Load()), [node.test, *arms], [])
        return ast.copy_location(call, node)

    def visit_If(self, node: ast.If) -> ast.AST:
        inside = [child for arm in node.body + node.orelse for child in ast.walk(arm)]
        assigned = {
            n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        text = _TEMPLATE.format(
            escapes=any(map(_escapes, inside)),
            arms=f"_arms_{node.lineno}_",
            forget="; ".join(f"{name} = _forgotten_({name!r})" for name in assigned) or "pass",
        )
        statement = ast.parse(text).body[0]
        for child in ast.walk(statement):
            ast.copy_location(child, node.test)
        self.generic_visit(node)
        filled: ast.AST = _Fill(node).visit(statement)
        return filled


@cache
def _rewritten_code(code: Any) -> Any:
    try:
        trees = _definitions(code)
    except (OSError, SyntaxError):
        return None  # with no source, an `if` on a Symbol raises an error that says so
    outer = code.co_freevars
    for tree in trees:
        branches = any(isinstance(node, ast.If | ast.IfExp) for node in ast.walk(tree))
        # The gists differ for another lambda, or if the file was edited after Python read it.
        if branches and _gist(_compiled(tree, code), outer) == _gist(code, outer):
            return _compiled(ast.fix_missing_locations(_Rewrite().visit(tree)), code)
    return None


def _definitions(code: CodeType) -> list[ast.Module]:
    """What the source has under this code's name, on its line. Lambdas may share one."""
    if code.co_name == "<lambda>":
        if not any("JUMP" in step.opname for step in dis.get_instructions(code)):
            return []
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
        found = [x for x in nodes if isinstance(x, ast.Lambda) and x.lineno == code.co_firstlineno]
        return [ast.Module([ast.copy_location(ast.Expr(x), x)], []) for x in found]
    lines, first = inspect.getsourcelines(code)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    definition = tree.body[0]
    return [tree] * (isinstance(definition, ast.FunctionDef) and definition.name == code.co_name)


def _compiled(tree: ast.Module, like: CodeType) -> CodeType:
    module = compile(tree, like.co_filename, "exec")
    return next(c for c in module.co_consts if inspect.iscode(c) and c.co_name == like.co_name)


def _gist(code: CodeType, outer: tuple[str, ...]) -> list[str]:
    """Its names, constants and operators in order, which are the same wherever it is defined."""
    found = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            found += _gist(step.argval, outer)
        elif step.opname in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT", "BINARY_OP"):
            found.append(repr(step.argval))
        elif isinstance(step.argval, str) and step.argval not in outer:
            found.append(step.argval)
    return found


def _extreme(usual: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        items = tuple(args[0]) if len(args) == 1 else args
        if options or not any(isinstance(x, Symbol) for x in items):
            return usual(items, **options)
        return reduce(lambda best, x: choose(beats(x, best), x, best), items)

    return extreme


def _by_numba(usual: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Any, *more: Any) -> Any:
        if more or not isinstance(x, Symbol):
            return usual(x, *more)
        return UserFunction.of(usual)(x, FLOAT64 if x.is_double else FLOAT32)

    return function


_MATH = {name: _by_numba(x) for name, x in vars(math).items() if type(x) is type(math.exp)}
_BY_ID = {
    id(max): _extreme(max, operator.gt),
    id(min): _extreme(min, operator.lt),
    id(math): SimpleNamespace(**vars(math) | _MATH),
    **{id(getattr(math, name)): function for name, function in _MATH.items()},
}
_names_in = cache(names_in)


def _stand_ins(function: Any) -> dict[str, Any]:
    """What takes the place of each such global that `function` mentions."""
    scope, usual = function.__globals__, vars(builtins)
    meant = {name: id(scope.get(name, usual.get(name))) for name in _names_in(function.__code__)}
    return {name: _BY_ID[key] for name, key in meant.items() if key in _BY_ID}


def with_branches(function: Any) -> Callable[..., Any]:
    """`function`, with each `if` able to test a Symbol, and `max` and `math` to take one."""
    code, others = _rewritten_code(function.__code__), _stand_ins(function)
    if code is None and not others:
        return function
    scope, closure = function.__globals__ | others, None
    if code is None:
        code, closure = function.__code__, function.__closure__
    else:
        scope |= inspect.getclosurevars(function).nonlocals
    scope |= {
        "_is_symbol_": lambda value: isinstance(value, Symbol),
        "_branch_": _branch,
        "_either_": _either,
        "_forgotten_": _Forgotten,
    }
    rewritten = type(function)(code, scope, function.__name__, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten

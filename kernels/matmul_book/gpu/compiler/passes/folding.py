"""Works out the expressions whose values are known before a kernel runs, such as `TILE // 2`.

To Numba only a literal or a global is a constant. This pass finds the rest in its IR, where each
variable is assigned once, and puts their values in their place.
"""

import contextlib
import copy
import math
import operator
from collections import Counter
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

import numpy as np
from numba import cuda
from numba.cuda import types
from numba.cuda.compiler import CUDACompiler
from numba.cuda.core import errors, ir, ir_utils, typeinfer
from numba.cuda.core.analysis import compute_cfg_from_blocks
from numba.cuda.core.compiler_machinery import FunctionPass, register_pass
from numba.cuda.core.untyped_passes import InlineInlinables, ReconstructSSA

from matmul_book.gpu.compiler.passes.bfloat16 import numpy_dtype
from matmul_book.gpu.compiler.passes.device_functions import inline_calls
from matmul_book.gpu.compiler.tracing import lower
from matmul_book.gpu.compiler.tracing.structure import leaf_types, rebuild
from matmul_book.layouts.hardware import WARP
from matmul_book.ptx import backend
from matmul_book.ptx.origins import package_of
from matmul_book.ptx.part import is_part

_UNKNOWN: Any = object()
_PURE = (abs, bool, divmod, float, int, len, max, min, pow, round, sum)
_PURE_MATH = (math.ceil, math.floor, math.gcd, math.isqrt, math.log2, math.prod, math.sqrt)
_POWERS = (pow, operator.pow)


def _as_pass(work: Callable[[Any], None]) -> type:
    @register_pass(mutates_CFG=True, analysis_only=False)
    class Pass(FunctionPass):
        _name = work.__name__

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            work(state)
            return True

    return cast(type, Pass)


class FoldingCompiler(CUDACompiler):
    """Numba's passes, with two of ours among them."""

    def define_pipelines(self) -> Any:
        (passes,) = super().define_pipelines()
        passes.add_pass_after(_INLINE, InlineInlinables)
        passes.add_pass_after(_FOLD, ReconstructSSA)
        passes.finalize()
        return [passes]


def fold_constants(state: Any) -> None:
    """Types tell which attributes of a part are constant, and constants let more types be found."""
    kinds = {
        f"arg.{name}": kind for name, kind in zip(state.func_ir.arg_names, state.args, strict=True)
    }
    values: dict[str, Any] = {}
    before = None
    while before != len(values):
        before = len(values)
        while _evaluate(state.func_ir, kinds, values) | _prune(state.func_ir, values):
            pass
        _substitute(state.func_ir, values)
        kinds |= _types_so_far(state)
        _evaluate(state.func_ir, kinds, values)


_INLINE, _FOLD = _as_pass(inline_calls), _as_pass(fold_constants)


def _assignments(function_ir: Any) -> list[Any]:
    return [x for block in function_ir.blocks.values() for x in block.find_insts(ir.assign_types)]


def _evaluate(function_ir: Any, kinds: dict[str, Any], values: dict[str, Any]) -> bool:
    """Add to `values` those that follow from them. True if there were any."""
    before = len(values)
    definitions = function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)
    for statement in _assignments(function_ir):
        name = statement.target.name
        if name not in values and len(definitions[name]) == 1:
            # What raises here is left as it is: Numba reports it, or the GPU does it its own way.
            with contextlib.suppress(Exception):
                value = _Evaluator(definitions, kinds, values).of(statement.value)
                if value is not _UNKNOWN:
                    values[name] = value
    return len(values) > before


class _Evaluator:
    """Its methods raise KeyError where they need a variable whose value is not known."""

    def __init__(self, definitions: Any, kinds: dict[str, Any], values: dict[str, Any]) -> None:
        self.definitions, self.kinds, self.values = definitions, kinds, values

    def of(self, node: Any) -> Any:
        if isinstance(node, ir.var_types):
            return self.values[node.name]
        if isinstance(node, ir.const_types + ir.global_types + ir.freevar_types):
            return _UNKNOWN if node.value is ir.UNDEFINED else node.value
        if isinstance(node, ir.arg_types):
            return _value_in(self.kinds[f"arg.{node.name}"])
        return getattr(self, f"_{node.op}")(node)

    def _binop(self, node: Any) -> Any:
        return _computed(node.fn, self.of(node.lhs), self.of(node.rhs))

    def _inplace_binop(self, node: Any) -> Any:
        return _computed(node.immutable_fn, self.of(node.lhs), self.of(node.rhs))

    def _unary(self, node: Any) -> Any:
        value = self.of(node.value)
        logical = node.fn is operator.invert and isinstance(value, bool)  # as Numba takes `~True`
        return _computed(operator.not_ if logical else node.fn, value)

    def _build_tuple(self, node: Any) -> Any:
        return tuple(map(self.of, node.items))

    def _cast(self, node: Any) -> Any:
        return self.of(node.value)

    def _exhaust_iter(self, node: Any) -> Any:
        items = self.of(node.value)
        return items if isinstance(items, tuple) and len(items) == node.count else _UNKNOWN

    def _getitem(self, node: Any) -> Any:
        return self._item(node.value, self.of(node.index))

    def _static_getitem(self, node: Any) -> Any:
        return self._item(node.value, node.index)

    def _item(self, variable: Any, index: Any) -> Any:
        if variable.name in self.values:
            items = self.of(variable)
            host = isinstance(items, tuple | list | dict | np.ndarray)
            return items[index] if host else _UNKNOWN
        (source,) = self.definitions[variable.name]  # a tuple, of which only some items are known
        if isinstance(source, ir.var_types):
            return self._item(source, index)
        if source.op in ("exhaust_iter", "cast"):
            return self._item(source.value, index)
        return self.of(source.items[index]) if source.op == "build_tuple" else _UNKNOWN

    def _phi(self, node: Any) -> Any:
        """Where branches meet, a variable is known if all that assign to it agree."""
        first, *rest = (self.of(x) for x in node.incoming_values if x is not ir.UNDEFINED)
        return first if all(x is first or _same_number(x, first) for x in rest) else _UNKNOWN

    def _getattr(self, node: Any) -> Any:
        if node.value.name not in self.values:
            kind = self.kinds[node.value.name]
            if isinstance(kind, types.Array) and node.attr == "dtype":
                return numpy_dtype(kind.dtype)
            return _value_in(lower.attribute_type(kind, node.attr))
        owner = self.of(node.value)
        if owner is cuda and node.attr == "warpsize":
            return WARP
        if package_of(owner) == "numba" or package_of(type(owner)) == "numba":
            return _UNKNOWN  # such as `cuda.threadIdx`
        return _on_host(getattr, owner, node.attr)

    def _call(self, node: Any) -> Any:
        function, args = self.of(node.func), [self.of(x) for x in node.args]
        args += self.of(node.vararg) if node.vararg else ()
        keywords = {name: self.of(x) for name, x in node.kws}
        if function in _PURE + _PURE_MATH and not keywords:
            return _computed(function, *args)
        if function is np.dtype or getattr(function, "__qualname__", "") == "int.bit_length":
            return function(*args)
        of_parameters = isinstance(function, MethodType) and lower.is_staged(function.__self__)
        if of_parameters or is_part(function):
            result = _on_host(function, *args, **keywords)
            return result if _is_literal(result, (int, bool)) else _UNKNOWN
        return _UNKNOWN


def _on_host(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a part where any instruction raises, so that a result must be a constant."""
    host = copy.copy(backend.HOST)
    host.arch = lower.emitter.get().arch
    token = backend.current.set(host)
    try:
        return function(*args, **kwargs)
    finally:
        backend.current.reset(token)


def _value_in(kind: Any) -> Any:
    """The one value that a type stands for, if it is so."""
    if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral | types.StringLiteral):
        return kind.literal_value
    if isinstance(kind, lower.Staged) and not leaf_types(kind.structure):
        return rebuild(kind.structure, iter(()))
    if isinstance(kind, types.BaseAnonymousTuple):
        items = tuple(map(_value_in, kind))
        return _UNKNOWN if any(item is _UNKNOWN for item in items) else items
    return _UNKNOWN


def _same_number(x: Any, y: Any) -> bool:
    return _is_literal(x) and repr(x) == repr(y)


def _plain(value: Any, integers: type = np.int64) -> Any:
    """`value` with Python's numbers in the place of those that Numba treats alike."""
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(_plain(item, integers) for item in value)
    if isinstance(value, np.bool_):
        return bool(value)
    return operator.index(cast(Any, value)) if isinstance(value, integers) else value


def _is_literal(value: Any, kinds: tuple[type, ...] = (int, bool, float, str)) -> bool:
    if type(value) is tuple:
        return all(_is_literal(item, kinds) for item in value)
    return type(value) in kinds and (type(value) is not int or -(2**63) <= value < 2**63)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, np.dtype) or (
        isinstance(value, type) and issubclass(value, np.generic)
    )


def _computed(function: Callable[..., Any], *args: Any) -> Any:
    """Python's answer, where Numba's would be the same."""
    if function in (operator.eq, operator.ne) and all(map(_is_dtype, args)):
        return function(*map(np.dtype, args))
    widens = function not in (abs, min, max)  # Numba computes with integers in 64 bits
    args = tuple(tuple(x) if type(x) is list else x for x in args)
    args = _plain(args, np.signedinteger if widens else np.int64)
    if not _is_literal(args):
        return _UNKNOWN
    mixed = function in (min, max) and len(set(map(type, args))) > 1  # Numba converts them
    wild = function in (*_POWERS, operator.lshift) and not 0 <= args[1] < 64
    result = _UNKNOWN if mixed or wild else function(*args)
    return result if _is_literal(result) else _UNKNOWN


def _prune(function_ir: Any, values: dict[str, Any]) -> bool:
    """Remove the arms of `if` statements that never run. True if there were any."""
    blocks, pruned = function_ir.blocks, False
    for block in blocks.values():
        last = block.terminator
        if isinstance(last, ir.branch_types) and last.cond.name in values:
            taken = last.truebr if values[last.cond.name] else last.falsebr
            block.body[-1], pruned = ir.Jump(taken, last.loc), True
    if not pruned:
        return False
    for label in compute_cfg_from_blocks(blocks).dead_nodes():
        del blocks[label]
    for label, block in blocks.items():
        for phi in block.find_exprs("phi"):
            live = [
                (source, value)
                for source, value in zip(phi.incoming_blocks, phi.incoming_values, strict=True)
                if source in blocks and label in blocks[source].terminator.get_targets()
            ]
            phi.incoming_blocks[:], phi.incoming_values[:] = zip(*live, strict=True)
    return True


def _substitute(function_ir: Any, values: dict[str, Any]) -> None:
    known = [x for x in _assignments(function_ir) if x.target.name in values]
    for statement in known:
        value = _plain(values[statement.target.name])
        typed = _is_literal(value) or _is_dtype(value) or isinstance(value, np.number)
        if typed and not isinstance(statement.value, ir.arg_types):
            statement.value = ir.Global("constant", value, statement.loc)
    # Numba has no type for a dict of sizes, say, so it must go once nothing else reads it.
    statements = [x for block in function_ir.blocks.values() for x in block.body]
    mentions = Counter(variable.name for x in statements for variable in x.list_vars())
    for statement in reversed(known):
        if mentions[statement.target.name] == 1 and not isinstance(statement.value, ir.arg_types):
            mentions.subtract(variable.name for variable in statement.list_vars())
            statement.value = ir.Const(None, statement.loc)
    function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)


def _types_so_far(state: Any) -> dict[str, Any]:
    """The types of the variables that do not depend on a statement which Numba refuses."""
    warnings = errors.WarningsFixer(errors.NumbaWarning)
    context, function_ir = state.typingctx, state.func_ir
    inference = typeinfer.TypeInferer(context, function_ir, warnings)
    frame = state.targetctx.target, inference, function_ir.func_id, state.args
    with context.callstack.register(*frame), contextlib.suppress(Exception):
        for index, name in enumerate(function_ir.arg_names):
            inference.seed_argument(name, index, state.args[index])
        inference.build_constraint()
        inference.propagate(raise_errors=False)
    return {name: x.type for name, x in inference.typevars.items() if x.defined}

"""Everyday Python that numba-cuda 0.30 gets wrong, or would link from C++."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, intrinsics, types, utils
from numba.cuda.core.interpreter import Interpreter
from numba.cuda.core.ir import assign_types
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import lower_builtin, overload
from numba.cuda.np import arrayobj
from numba.cuda.typing.templates import make_overload_method_template, signature

# It types `/=` of two integers as an integer, and then computes a float.
utils.INPLACE_BINOPS_TO_OPERATORS["/="] = operator.truediv

_numbas_predicate = intrinsics._syncthreads_predicate


def _predicate(context: Any, kind: Any, name: str) -> Any:
    """`cuda.syncthreads_count(x > 0)` and its kin: Numba's take only an integer."""
    kind = types.int32 if isinstance(kind, types.Boolean) else kind
    return _numbas_predicate(context, kind, name)


intrinsics._syncthreads_predicate = _predicate
_numbas_removal = Interpreter._remove_unused_temporaries


def _remove_temporaries(self: Any) -> None:
    """Numba drops the temporary behind an assignment, though after `:=` it is read again."""
    block, usual = self.current_block, Interpreter._var_used_in_binop
    mentions = Counter(x.name for statement in block.body for x in statement.list_vars())
    kept = {id(x.value) for x in block.find_insts(assign_types) if mentions[x.target.name] > 2}
    self._var_used_in_binop = lambda name, value: id(value) in kept or usual(self, name, value)
    _numbas_removal(self)


Interpreter._remove_unused_temporaries = _remove_temporaries
_numbas_reshape = arrayobj._attempt_nocopy_reshape


def _reshape(
    context: Any, b: ir.IRBuilder, kind: Any, array: Any, ndim: int, shape: Any, strides: Any
) -> ir.Value:
    """Set the strides of a row-major array's new shape. Numba calls C++ for that."""
    if kind.layout != "C":
        return _numbas_reshape(context, b, kind, array, ndim, shape, strides)
    stride = array.itemsize
    for axis in reversed(range(ndim)):
        b.store(stride, cgutils.gep_inbounds(b, strides, 0, axis))
        stride = b.mul(stride, b.load(cgutils.gep_inbounds(b, shape, 0, axis)))
    return cgutils.true_bit


arrayobj._attempt_nocopy_reshape = _reshape


@lower_builtin("array.ravel", types.Array)
@lower_builtin(np.ravel, types.Array)
def _ravel(context: Any, b: ir.IRBuilder, given: Any, args: Any) -> ir.Value:
    if (kind := given.args[0]).layout != "C":
        return arrayobj.array_ravel(context, b, given, args)
    size = context.make_array(kind)(context, b, args[0]).nitems
    reshape = signature(given.return_type, kind, types.intp)
    return arrayobj.array_reshape_vararg(context, b, reshape, (args[0], size))


def _extreme(beats: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    """An array's `max` or `min`. Numba's allocates memory. As in NumPy, a NaN wins."""

    def reduce(a: Any) -> Any:
        best = a.flat[0]
        for x in a.flat:
            if beats(x, best) or x != x:
                best = x
        return best

    return lambda a: reduce if isinstance(a, types.Array) else None


for _name, _beats in ("max", operator.gt), ("min", operator.lt):
    _method, _context = _extreme(_beats), cuda_target.typing_context
    for _function in _method, getattr(np, _name), getattr(np, f"a{_name}"):
        overload(_function, strict=False)(_method)
    _template = make_overload_method_template(types.Array, _name, _method, "never", target="cuda")
    _context._attributes[types.Array].insert(0, _template(_context))  # ahead of Numba's

"""bfloat16 array elements in Numba.

numba-cuda's own type converts by calling C++, which a whole-program ptxas run cannot link. This one
is stored as 16 bits and computes as float32.
"""

import operator
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cudaimpl, types
from numba.cuda.extending import (
    lower_builtin,
    lower_cast,
    models,
    register_model,
    typeof_impl,
)
from numba.cuda.np import numpy_support
from numba.cuda.typeconv import Conversion
from numba.cuda.typing.templates import AbstractTemplate, infer_global

from matmul_book.gpu.compiler.passes import mends  # noqa: F401
from matmul_book.gpu.compiler.tracing.symbols import F32, I32
from matmul_book.layouts.dtypes import BFLOAT16, DType

compiling = ContextVar("compiling", default=False)

_I16 = ir.IntType(16)
_REAL = types.Float, types.Integer, types.Boolean


class _BFloat16(types.Number):
    bitwidth = 16

    def cast_python_value(self, value: Any) -> Any:
        return float(value)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        if other in (types.float32, types.float64):
            return Conversion.safe
        return Conversion.unsafe if isinstance(other, _REAL) else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, _REAL) else None

    def unify(self, context: Any, other: Any) -> Any:
        return context.unify_pairs(types.float32, other)


_bfloat16 = _BFloat16("bf16")


@register_model(_BFloat16)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _I16)


@lower_cast(_BFloat16, types.Float)
@lower_cast(_BFloat16, types.Integer)
@lower_cast(_BFloat16, types.Boolean)
def _widen(context: Any, b: ir.IRBuilder, source: Any, target: Any, bits: ir.Value) -> ir.Value:
    value = b.bitcast(b.shl(b.zext(bits, I32), I32(16)), F32)
    return context.cast(b, value, types.float32, target)


@lower_cast(types.Float, _BFloat16)
@lower_cast(types.Integer, _BFloat16)
@lower_cast(types.Boolean, _BFloat16)
def _round(context: Any, b: ir.IRBuilder, source: Any, target: Any, value: ir.Value) -> ir.Value:
    """To nearest, ties to even, in integers: GPUs before sm_80 have no instruction for it."""
    value = context.cast(b, value, source, types.float32)
    bits = b.bitcast(value, I32)
    odd = b.and_(b.lshr(bits, I32(16)), I32(1))
    rounded = b.trunc(b.lshr(b.add(bits, b.add(odd, I32(0x7FFF))), I32(16)), _I16)
    return b.select(b.fcmp_unordered("uno", value, value), _I16(0x7FFF), rounded)


@infer_global(float)
@infer_global(int)
class _ToPython(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        result = types.float64 if self.key is float else types.int64
        return result(_bfloat16) if args == (_bfloat16,) else None


@lower_builtin(bool, _BFloat16)
@lower_builtin(float, _BFloat16)
@lower_builtin(int, _BFloat16)
def _convert(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return _widen(context, b, _bfloat16, signature.return_type, *args)


def _compare(sign: str, context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return b.fcmp_ordered(sign, *(context.cast(b, x, _bfloat16, types.float32) for x in args))


# `min` and `max` ask for these without converting first.
lower_builtin(operator.lt, _BFloat16, _BFloat16)(partial(_compare, "<"))
lower_builtin(operator.gt, _BFloat16, _BFloat16)(partial(_compare, ">"))


_numbas_unify = types.Number.unify


def _unify(first: Any, context: Any, second: Any) -> Any:
    """Numba's numbers ask NumPy, and so fail on a bfloat16. With None, ours is asked next."""
    return None if second == _bfloat16 else _numbas_unify(first, context, second)


types.Number.unify = _unify
_numbas_array = cudaimpl._generic_array


def _declared_array(context: Any, b: ir.IRBuilder, shape: Any, dtype: Any, **options: Any) -> Any:
    """Numba makes shared and local arrays of its own types only. uint16 is stored alike."""
    return _numbas_array(
        context, b, shape, types.uint16 if dtype == _bfloat16 else dtype, **options
    )


cudaimpl._generic_array = _declared_array
_typeof_class, _typeof_dtype = typeof_impl.dispatch(type), typeof_impl.dispatch(np.dtype)


@typeof_impl.register(type)
@typeof_impl.register(np.dtype)
def _typeof(value: Any, context: Any) -> Any:
    """While we compile, `mb.bfloat16` names this type. Other Numba code keeps Numba's."""
    is_class = isinstance(value, type)
    if compiling.get() and (value is BFLOAT16.type if is_class else value == BFLOAT16):
        return types.NumberClass(_bfloat16)
    return (_typeof_class if is_class else _typeof_dtype)(value, context)


def numba_scalar(dtype: DType) -> Any:
    return _bfloat16 if dtype == BFLOAT16 else numpy_support.from_dtype(dtype)


def numpy_dtype(scalar: Any) -> DType:
    return BFLOAT16 if scalar == _bfloat16 else numpy_support.as_dtype(scalar)

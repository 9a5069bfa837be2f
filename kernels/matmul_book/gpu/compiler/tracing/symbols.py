"""Stand-ins for the numbers that only the GPU will know. Arithmetic on them writes LLVM IR."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from functools import reduce
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir

BOOL, I32, I64, F32 = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.FloatType()
F64 = ir.DoubleType()
_FLOATS = (F32, F64)
_BY_WIDTH = (BOOL, I32, I64, F32, F64)

builder: ContextVar[ir.IRBuilder] = ContextVar("builder")

NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)


class WrongValue(TypeError):
    """A part could not use `number`, from which the argument at fault can be traced."""

    def __init__(self, message: str, number: Any) -> None:
        super().__init__(message)
        self.number = number


class NeedsConstant(WrongValue):
    """A part needed a value that only the GPU will have."""


def type_of(number: Any) -> ir.Type:
    """Integers have 32 bits unless they need more. So do floats, unless they are `np.float64`."""
    if isinstance(number, Symbol):
        return number.value.type
    if isinstance(number, bool | np.bool_):
        return BOOL
    if isinstance(number, np.uint64):
        return I64
    if isinstance(number, int | np.integer):
        return I32 if -(2**31) <= int(number) < 2**31 else I64
    if isinstance(number, float | np.floating):
        return F64 if isinstance(number, np.float64) else F32
    bool(number)  # a variable that a run-time `if` has spoiled says so here
    raise TypeError(f"expected a number, not {type(number).__name__}")


def convert(number: Any, target: ir.Type) -> ir.Value:
    """`number` as an LLVM value of the `target` type."""
    source, b = type_of(number), builder.get()
    if source in _FLOATS and target not in _FLOATS:
        raise WrongValue("expected an integer, not a float", number)
    if not isinstance(number, Symbol):
        if target in _FLOATS:
            return target(float(np.float32(number) if target == F32 else number))
        return target(int(number))
    value = number.value
    if source == target:
        return value
    if isinstance(source, ir.PointerType):
        return b.ptrtoint(value, target)
    if source in _FLOATS:
        return (b.fpext if target == F64 else b.fptrunc)(value, target)
    if target in _FLOATS:
        return (b.uitofp if source == BOOL else b.sitofp)(value, target)
    if source.width > target.width:
        return b.trunc(value, target)
    return (b.zext if source == BOOL else b.sext)(value, target)


def wider(*types: ir.Type) -> ir.Type:
    return max(types, key=_BY_WIDTH.index)


def _common(x: Any, y: Any, narrowest: ir.Type) -> tuple[ir.Value, ir.Value]:
    widest = wider(type_of(x), type_of(y), narrowest)
    return convert(x, widest), convert(y, widest)


def _floor_divide(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Python's `//` for a positive divisor. LLVM drops the sign's part where x cannot be < 0."""
    if isinstance(y, ir.Constant):
        if y.constant == 0:
            raise ZeroDivisionError("integer division by zero")
        if y.constant < 0:
            raise ValueError("a part can divide by positive numbers only")
        if y.constant.bit_count() == 1:
            return b.ashr(x, x.type(y.constant.bit_length() - 1))
    sign = b.ashr(x, x.type(x.type.width - 1))
    return b.xor(b.udiv(b.xor(x, sign), y), sign)


def _remainder(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    if isinstance(y, ir.Constant) and y.constant > 0 and y.constant.bit_count() == 1:
        return b.and_(x, x.type(y.constant - 1))
    return b.sub(x, b.mul(_floor_divide(b, x, y), y))


_Emit = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]


def _operator(
    on_integers: _Emit | None, on_floats: _Emit | None = None, narrowest: ir.Type = I32
) -> tuple[Any, Any]:
    """A special method and its reflection."""

    def forward(x: Any, y: Any) -> Any:
        if not all(isinstance(operand, (Symbol, *NUMBERS)) for operand in (x, y)):
            return NotImplemented
        left, right = _common(x, y, narrowest)
        emit = on_floats if left.type in _FLOATS else on_integers
        return Symbol(emit(builder.get(), left, right)) if emit else NotImplemented

    return forward, lambda y, x: forward(x, y)


def _never_wraps(name: str) -> _Emit:
    return lambda b, x, y: getattr(b, name)(x, y, flags=["nsw"] if x.type == I32 else [])


def _comparison(sign: str) -> Any:
    on_floats = ir.IRBuilder.fcmp_unordered if sign == "!=" else ir.IRBuilder.fcmp_ordered
    return _operator(
        lambda b, x, y: b.icmp_signed(sign, x, y), lambda b, x, y: on_floats(b, sign, x, y)
    )[0]


def choose(condition: Any, x: Any, y: Any) -> Any:
    """`x if condition else y`, in the wider of their types."""
    if not isinstance(condition, Symbol):
        return x if condition else y
    return Symbol(builder.get().select(condition.value, *_common(x, y, I32)))


class Symbol:
    """A number that exists only at run time."""

    __array_ufunc__ = None  # so that NumPy scalars defer to the reflected methods

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    @property
    def is_float(self) -> bool:
        return self.value.type in _FLOATS

    @property
    def is_double(self) -> bool:
        return bool(self.value.type == F64)

    __add__, __radd__ = _operator(_never_wraps("add"), ir.IRBuilder.fadd)
    __sub__, __rsub__ = _operator(_never_wraps("sub"), ir.IRBuilder.fsub)
    __mul__, __rmul__ = _operator(_never_wraps("mul"), ir.IRBuilder.fmul)
    __truediv__, __rtruediv__ = _operator(None, ir.IRBuilder.fdiv, F32)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide)
    __mod__, __rmod__ = _operator(_remainder)
    __lshift__, __rlshift__ = _operator(ir.IRBuilder.shl)
    __rshift__, __rrshift__ = _operator(ir.IRBuilder.ashr)
    __and__, __rand__ = _operator(ir.IRBuilder.and_, narrowest=BOOL)
    __or__, __ror__ = _operator(ir.IRBuilder.or_, narrowest=BOOL)
    __xor__, __rxor__ = _operator(ir.IRBuilder.xor, narrowest=BOOL)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self + 0 if self.value.type == BOOL else self

    def __invert__(self) -> Any:
        return self ^ -1

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, int) or exponent < 1:
            raise TypeError("in a part, an exponent is a constant positive integer")
        return reduce(operator.mul, [self] * exponent)

    def __abs__(self) -> Any:
        return choose(self <= 0, 0 - self, self)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __rdivmod__(self, numerator: Any) -> tuple[Any, Any]:
        return numerator // self, numerator % self

    def __bool__(self) -> NoReturn:
        raise NeedsConstant(
            "this part needs to know a value that only the GPU will have. Pass a constant; or "
            "test it with a plain `if`, joining conditions by & and |; or choose with `select`. "
            "Such an `if` works only in a part whose source is in a notebook, or in a file "
            "that has not changed since it was imported",
            self,
        )

    def __float__(self, *_: Any) -> NoReturn:
        raise TypeError(
            "in a part, a run-time value takes + - * / // % ** << >> & | ^ ~ and comparisons, and "
            "abs, min, max and math's exp, log, sqrt and the like. "
            "Do other arithmetic in the kernel"
        )

    __rpow__ = __round__ = __float__

    def __index__(self) -> NoReturn:
        raise NeedsConstant(
            "this part needs a constant here, but was given a value that only the GPU will have. "
            "Loops with run-time bounds belong in the kernel",
            self,
        )

    __hash__ = __index__  # as when a cached function is given it

    def __repr__(self) -> str:
        return "<a run-time value>"

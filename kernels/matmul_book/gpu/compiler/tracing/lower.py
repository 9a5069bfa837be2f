"""Teaches Numba about parts.

Every part, part class, instance and frozen dataclass has one Numba type, `Staged`. Calling one,
indexing it or reading an attribute does just that in Python, on Symbols: once to learn the type of
the result, and once more to keep the code.
"""

import copy
import dataclasses
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.errors import TypingError
from numba.cuda.core.imputils import lower_constant
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
)
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, infer_global, signature

from matmul_book.gpu.compiler.causes import MARKER, Refusal
from matmul_book.gpu.compiler.passes.bfloat16 import numpy_dtype
from matmul_book.gpu.compiler.tracing import symbols
from matmul_book.gpu.compiler.tracing.emit import Emitter
from matmul_book.gpu.compiler.tracing.structure import (
    ArraySymbol,
    Branch,
    Fixed,
    Structure,
    flatten,
    leaf_types,
    rebuild,
)
from matmul_book.gpu.compiler.tracing.symbols import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    NUMBERS,
    Symbol,
    convert,
    type_of,
)
from matmul_book.layouts.hardware import Architecture
from matmul_book.ptx import backend
from matmul_book.ptx.part import Part, PartClass, is_part

emitter: ContextVar[Emitter] = ContextVar("emitter")

_SCALARS = {
    BOOL: types.boolean,
    I32: types.int32,
    I64: types.uint64,
    F32: types.float32,
    F64: types.float64,
}
_TENSOR_MAP = types.CPointer(types.UniTuple(types.uint64, 16))
_serial = itertools.count()


class Staged(types.Callable):
    """`keywords` is set only on the receiver of a call: the names of its last arguments."""

    def __init__(self, structure: Structure, keywords: tuple[str, ...] = ()) -> None:
        self.structure, self.keywords = structure, keywords
        super().__init__(f"{_label(structure)}#{next(_serial)}")

    @property
    def key(self) -> Any:
        return self.structure, self.keywords

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        receiver, given = Staged(self.structure, tuple(kws)), (*args, *kws.values())
        result = _result_type(receiver.call, (receiver, *given))
        names = [f"_{i}" for i in range(len(args))] + list(kws)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        pysig = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return signature(result, *given, recvr=receiver).replace(pysig=pysig)

    def get_call_signatures(self) -> Any:
        return (), True

    def get_impl_key(self, sig: Any) -> Any:
        return Staged

    def call(self, function: Callable[..., Any], *values: Any) -> Any:
        split = len(values) - len(self.keywords)
        return function(*values[:split], **dict(zip(self.keywords, values[split:], strict=True)))


def _label(structure: Structure) -> str:
    if isinstance(structure, Fixed):
        return getattr(structure.value, "__name__", type(structure.value).__name__)
    return structure.kind.__name__ if isinstance(structure, Branch) else "TensorMapFields"


@register_model(Staged)
class _StagedModel(models.StructModel):
    def __init__(self, manager: Any, staged: Staged) -> None:
        members = [_SCALARS.get(leaf, _TENSOR_MAP) for leaf in leaf_types(staged.structure)]
        super().__init__(manager, staged, [(f"m{i}", m) for i, m in enumerate(members)])


def _to_python(context: Any, b: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, Staged):
        count = len(leaf_types(kind.structure))
        return rebuild(kind.structure, (Symbol(b.extract_value(value, i)) for i in range(count)))
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, types.Boolean):
        return Symbol(value)
    if isinstance(kind, types.Integer):
        return Symbol(value if kind == types.uint64 else context.cast(b, value, kind, types.int32))
    if isinstance(kind, types.Number):
        return Symbol(context.cast(b, value, kind, types.float32))
    if isinstance(kind, types.DTypeSpec):
        return numpy_dtype(kind.dtype)
    if isinstance(kind, types.BaseTuple):
        items = zip(kind, cgutils.unpack_tuple(b, value, len(kind)), strict=True)
        return tuple(_to_python(context, b, *item) for item in items)
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, b, value)
        strides: list[Any] = [Symbol(stride) for stride in cgutils.unpack_tuple(b, array.strides)]
        if kind.layout == "C":
            strides[-1] = numpy_dtype(kind.dtype).itemsize
        return ArraySymbol(
            Symbol(b.ptrtoint(array.data, I64)),
            tuple(Symbol(b.trunc(size, I32)) for size in cgutils.unpack_tuple(b, array.shape)),
            tuple(strides),
            numpy_dtype(kind.dtype),
            None if kind.layout == "A" else kind.layout,
        )
    raise TypeError(f"a kernel cannot pass a value of type {kind} to a part")


def _to_numba(context: Any, b: ir.IRBuilder, value: Any, literals: bool) -> tuple[Any, ir.Value]:
    if value is None:
        return types.none, context.get_dummy_value()
    if literals and type(value) in (int, bool):
        literal = types.literal(value)
        return literal, context.get_constant(literal.literal_type, value)
    if isinstance(value, (Symbol, *NUMBERS)) and type_of(value) in _SCALARS:
        return _SCALARS[type_of(value)], convert(value, type_of(value))
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        items = [_to_numba(context, b, item, literals) for item in value]
        kind = types.BaseTuple.from_types([item[0] for item in items])
        return kind, context.make_tuple(b, kind, [item[1] for item in items])
    leaves: list[Any] = []
    staged = Staged(flatten(value, leaves))
    packed = context.get_value_type(staged)(ir.Undefined)
    for i, leaf in enumerate(leaves):
        packed = b.insert_value(packed, convert(leaf, type_of(leaf)), i)
    return staged, packed


def _stage(
    context: Any,
    b: ir.IRBuilder,
    action: Callable[..., Any],
    kinds: Sequence[Any],
    values: Sequence[ir.Value],
    target: Emitter,
) -> tuple[Any, ir.Value]:
    """Run `action` on Symbols, appending its code to `b`. Returns the result's type and value."""
    target.context = context
    tokens = symbols.builder.set(b), backend.current.set(target)
    try:
        result = action(*(_to_python(context, b, *x) for x in zip(kinds, values, strict=True)))
        # An attribute that is a plain integer is a constant of the kernel, as a global would be.
        return _to_numba(context, b, result, literals=isinstance(action, _Attribute))
    except Exception as error:
        target.refusals.append(refusal := Refusal(error))
        if getattr(action, "__func__", None) is Staged.call:
            callee = rebuild(kinds[0].structure, itertools.repeat(None))
            refusal.note_call(callee, kinds[0].keywords, kinds[1:], values[1:])
        raise
    finally:
        symbols.builder.reset(tokens[0])
        backend.current.reset(tokens[1])


def _compiling() -> Emitter:
    try:
        return emitter.get()
    except LookupError:
        raise TypeError(
            "a kernel that uses parts cannot start as kernel[grid, block](...): "
            "write mb.run(mb.Launch(kernel, grid, block, args))"
        ) from None


def _result_type(action: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    target = _compiling()
    try:
        return _result_type_on(target.arch, action, kinds)
    except Exception as error:
        if not target.refusals or target.refusals[-1].error is not error:
            raise
        # Numba asks again as a loop's types widen, but only after an error of its own kind.
        raise TypingError(f"{MARKER} {len(target.refusals) - 1}") from None


@cache
def _result_type_on(arch: Architecture, action: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    context, scratch = cuda_target.target_context, copy.copy(_compiling())
    shape = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in kinds])
    function = ir.Function(ir.Module(scratch.kernel_name), shape, "scratch")
    b = ir.IRBuilder(function.append_basic_block())
    return _stage(context, b, action, kinds, function.args, scratch)[0]


forget_result_types = _result_type_on.cache_clear


def attribute_type(owner: Any, name: str) -> Any:
    """None unless `owner` is a part's type."""
    ours = isinstance(owner, Staged) and not name.startswith("__")
    return _result_type(_Attribute(name), (owner,)) if ours else None


@dataclasses.dataclass(frozen=True)
class _Attribute:
    name: str

    def __call__(self, owner: Any) -> Any:
        return getattr(owner, self.name)


@lower_builtin(Staged, types.VarArg(types.Any))
def _lower_call(context: Any, b: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
    return _stage(context, b, sig.args[0].call, sig.args, args, _compiling())[1]


@infer_getattr
class _Attributes(AttributeTemplate):
    key = Staged

    def generic_resolve(self, staged: Staged, name: str) -> Any:
        return attribute_type(staged, name)


@lower_getattr_generic(Staged)
def _lower_attribute(context: Any, b: ir.IRBuilder, staged: Any, value: Any, name: str) -> ir.Value:
    return _stage(context, b, _Attribute(name), [staged], [value], _compiling())[1]


@infer_global(operator.getitem)
class _Items(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], Staged):
            return signature(_result_type(operator.getitem, tuple(args)), *args)
        return None


@lower_builtin(operator.getitem, Staged, types.Any)
def _lower_item(context: Any, b: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
    return _stage(context, b, operator.getitem, sig.args, args, _compiling())[1]


def _teach_operator(written: Any, action: Any, arity: int = 2) -> None:
    """Arithmetic on a part whose class defines it, as a register tile's does."""
    method = f"__{action.__name__}__"

    def defines(kind: Any) -> bool:
        ours = isinstance(kind, Staged) and isinstance(kind.structure, Branch)
        return (
            ours and issubclass(kind.structure.kind, Part) and hasattr(kind.structure.kind, method)
        )

    @infer_global(written)
    class _Operator(AbstractTemplate):
        def generic(self, args: Any, kws: Any) -> Any:
            if any(map(defines, args)):
                return signature(_result_type(action, tuple(args)), *args)
            return None

    def lower(context: Any, b: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        return _stage(context, b, action, sig.args, args, _compiling())[1]

    for kinds in [(Staged, types.Any), (types.Number, Staged)] if arity == 2 else [(Staged,)]:
        lower_builtin(written, *kinds)(lower)


for _name in "add", "sub", "mul", "truediv":
    _teach_operator(getattr(operator, _name), getattr(operator, _name))
    _teach_operator(getattr(operator, f"i{_name}"), getattr(operator, _name))
_teach_operator(operator.neg, operator.neg, arity=1)


@lower_constant(Staged)
def _lower_global(context: Any, b: ir.IRBuilder, staged: Staged, value: Any) -> ir.Value:
    return _stage(context, b, lambda: value, (), (), _compiling())[1]


def is_staged(value: Any) -> bool:
    """Whether a kernel sees `value` as a part, rather than as one of Numba's own types."""
    frozen = dataclasses.is_dataclass(value) and type(value).__hash__ is not None
    return isinstance(value, Part | PartClass) or is_part(value) or frozen


_typeof_anything = typeof_impl.dispatch(object)


@typeof_impl.register(PartClass)
@typeof_impl.register(FunctionType)
@typeof_impl.register(object)
def _typeof(value: Any, context: Any) -> Any:
    # Frozen dataclasses are claimed only in our own compilations: other Numba code is not ours.
    ours = emitter.get(None) or isinstance(value, Part | PartClass) or is_part(value)
    if ours and is_staged(value):
        return Staged(flatten(value, []))
    return _typeof_anything(value, context)

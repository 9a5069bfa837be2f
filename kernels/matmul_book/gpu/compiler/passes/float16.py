"""float16 arithmetic with no C++.

numba-cuda types it, and then calls small C++ wrappers round `cuda_fp16.h`, which a whole-program
ptxas run cannot link. This module gives those wrappers bodies in LLVM IR, which NVVM inlines.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.extending import lower_builtin, lower_cast

from matmul_book.gpu.compiler.tracing.symbols import F32, F64, I32, I64

_I8, _I16 = ir.IntType(8), ir.IntType(16)  # Numba keeps a float16 as 16 bits
_LETTERS = {_I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}

# C++ mangles the names of operators, and of the types that a constructor takes.
_OPERATORS = {"pl": "hadd", "mi": "hsub", "ml": "hmul", "dv": "hdiv", "ng": "hneg", "ps": "hpos"}
_OPERATORS |= {"ne": "hneu"}  # `!=` is true of a NaN, and `hne` is not
_SOURCES = {"f": "f32", "d": "f64", "s": "s16", "t": "u16", "i": "s32", "j": "u32"}
_SOURCES |= {"l": "s64", "m": "u64", "x": "s64", "y": "u64"}

_TESTS = {f"h{x}": x for x in ("eq", "ne", "lt", "le", "gt", "ge")}
_TESTS |= {f"h{x}u": f"{x}u" for x in ("eq", "ne", "lt", "le", "gt", "ge")}

# Without `.rn`, ptxas may fuse a product and a sum, and round once where Python rounds twice.
_INSTRUCTIONS = {
    **{f"h{x}{rn}": f"{x}.rn.f16 $0, $1, $2;" for x in ("add", "sub", "mul") for rn in ("", "_rn")},
    **{f"h{x}_sat": f"{x}.rn.sat.f16 $0, $1, $2;" for x in ("add", "sub", "mul")},
    "hfma": "fma.rn.f16 $0, $1, $2, $3;",
    "hfma_sat": "fma.rn.sat.f16 $0, $1, $2, $3;",
    "hneg": "xor.b16 $0, $1, 0x8000;",
    "habs": "and.b16 $0, $1, 0x7FFF;",
    "hpos": "mov.b16 $0, $1;",
    "float2half": "cvt.rn.f16.f32 $0, $1;",
    "double2half": "cvt.rn.f16.f64 $0, $1;",
    "half2float": "cvt.f32.f16 $0, $1;",
    **{f"from_{code}": f"cvt.rn.f16.{name} $0, $1;" for code, name in _SOURCES.items()},
    **{
        name: f"{{ .reg .pred p; setp.{test}.f16 p, $1, $2; selp.u16 $0, 1, 0, p; }}"
        for name, test in _TESTS.items()
    },
}

# These are done in float32, by libdevice, and rounded: as NumPy does them.
_SAME_NAME = "ceil floor trunc rint rsqrt sin cos tanh exp exp2 exp10 log log2 log10"
_IN_FLOAT32 = {f"h{x}": f"{x}f" for x in _SAME_NAME.split()} | {
    "hdiv": "fdiv_rn",
    "hrcp": "frcp_rn",
    "hsqrt": "fsqrt_rn",
    "hmax": "fmaxf",
    "hmin": "fminf",
    "htanh_approx": "tanhf",
}


def name_of(symbol: str) -> str:
    """The function of `cuda_fp16.h` behind a wrapper's mangled name. Other names are kept."""
    if not symbol.endswith("_nbst"):
        return symbol
    if found := re.match(r"_ZL(\d+)(.*)", symbol):
        return found[2][: int(found[1])].lstrip("_")
    if found := re.fullmatch(r"_ZN6__halfC1(\w)(\w)_nbst", symbol):
        return f"from_{found[2]}"
    if found := re.match(r"_Z(\w\w)RK?6__half", symbol):  # `+=` is `pL` where `+` is `pl`
        return _OPERATORS.get(found[1].lower(), f"h{found[1]}")
    return symbol


def define(declared: Iterable[ir.Function], module: ir.Module) -> None:
    """Give `module` a body for each of these functions that is a wrapper known here."""
    for wrapper in declared:
        name = name_of(wrapper.name)
        known = name in _INSTRUCTIONS or name in _IN_FLOAT32
        if not known or ("6__half" not in wrapper.name and "2half" not in name):
            continue
        function = ir.Function(module, wrapper.ftype, wrapper.name)
        function.linkage = "linkonce_odr"
        b = ir.IRBuilder(function.append_basic_block())
        result, *places = function.args[name.startswith("from_") :]  # a constructor fills `this`
        values = [b.load(place) for place in places]
        kind = result.type.pointee
        if name in _IN_FLOAT32:
            value = _in_float32(b, _IN_FLOAT32[name], values)
        elif name in _TESTS:
            value = b.trunc(_asm(b, _INSTRUCTIONS[name], _I16, values), kind)
        else:
            value = _asm(b, _INSTRUCTIONS[name], kind, values)
        b.store(value, result)
        b.ret(I32(0))  # Numba's status: no exception


def _asm(b: ir.IRBuilder, text: str, result: ir.Type, values: list[ir.Value]) -> ir.Value:
    kinds = [value.type for value in values]
    constraints = "=" + ",".join(_LETTERS[kind] for kind in (result, *kinds))
    return b.call(ir.InlineAsm(ir.FunctionType(result, kinds), text, constraints), values)


def _in_float32(b: ir.IRBuilder, name: str, values: list[ir.Value]) -> ir.Value:
    shape = ir.FunctionType(F32, [F32] * len(values))
    function = cgutils.get_or_insert_function(b.module, shape, f"__nv_{name}")
    wide = [_asm(b, _INSTRUCTIONS["half2float"], F32, [value]) for value in values]
    return _asm(b, _INSTRUCTIONS["float2half"], _I16, [b.call(function, wide)])


# numba-cuda's own versions of these make IR that NVVM rejects.


@lower_constant(types.float16)
def _constant(context: Any, b: ir.IRBuilder, kind: Any, value: Any) -> ir.Value:
    return _I16(int(np.float16(value).view(np.uint16)))


@lower_cast(types.int8, types.float16)
@lower_cast(types.uint8, types.float16)
def _from_byte(context: Any, b: ir.IRBuilder, source: Any, target: Any, value: Any) -> ir.Value:
    return context.cast(b, context.cast(b, value, source, types.int16), types.int16, target)


@lower_cast(types.float16, types.int8)
@lower_cast(types.float16, types.uint8)
def _to_byte(context: Any, b: ir.IRBuilder, source: Any, target: Any, value: Any) -> ir.Value:
    return b.trunc(_asm(b, f"cvt.rni.{'us'[target.signed]}8.f16 $0, $1;", _I16, [value]), _I8)


@lower_builtin(bool, types.float16)
def _truth(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return _to_bool(context, b, types.float16, types.boolean, *args)


@lower_cast(types.float16, types.boolean)
def _to_bool(context: Any, b: ir.IRBuilder, source: Any, target: Any, value: Any) -> ir.Value:
    return b.icmp_unsigned("!=", b.and_(value, _I16(0x7FFF)), _I16(0))

"""The back end that parts talk to while a kernel is compiled: instructions become inline PTX."""

from collections.abc import Callable
from dataclasses import dataclass, field
from string import Template
from typing import Any

import numpy as np
from llvmlite import ir

from matmul_book.errors import UnsupportedInstruction
from matmul_book.gpu.assemble import SMALLER, TooMuchShared
from matmul_book.gpu.compiler.causes import Refusal
from matmul_book.gpu.compiler.tracing.branches import loop, with_branches
from matmul_book.gpu.compiler.tracing.symbols import (
    F32,
    F64,
    I32,
    I64,
    NeedsConstant,
    Symbol,
    builder,
    convert,
)
from matmul_book.gpu.compiler.tracing.user_function import call_user_function
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.dtypes import PTX_NAMES, DType
from matmul_book.layouts.hardware import Architecture
from matmul_book.ptx.instruction import Instruction

_REGISTER_TYPES = {"r": I32, "l": I64, "f": F32, "d": F64}
_SHARED_SPACE = 3
_SHARED_NAME = "dynamic_shared"
_SHARED_ALIGNMENT = 1024


@dataclass
class Emitter:
    """One kernel's compilation."""

    arch: Architecture
    kernel_name: str
    shared_bytes: int = 0
    inside_part: bool = False  # every part's `if`s have to be rewritten
    context: Any = None  # Numba's, for the function that it is lowering
    refusals: list[Refusal] = field(default_factory=list)  # what parts have raised

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return with_branches(function)(*args, **kwargs)

    def loop(self, count: Symbol, body: Callable[[Any], Any], state: Any) -> Any:
        return loop(count, body, state)

    def apply(self, function: Any, value: Any, dtype: DType) -> Symbol:
        return call_user_function(self.context, function, value, dtype)

    def allocate(self, nbytes: int, count: int, alignment: int, dtype: DType) -> Symbol:
        b = builder.get()
        if b.module.name.split("$")[0] != self.kernel_name:
            raise TypeError(
                "a device function cannot set tiles or barriers aside if it has a signature or "
                "*args, calls itself, or has a cuda.shared.array and is called from two places. "
                "Make them in the kernel, and pass them in"
            )
        if _SHARED_NAME not in b.module.globals:
            empty = ir.ArrayType(ir.IntType(8), 0)
            memory = ir.GlobalVariable(b.module, empty, _SHARED_NAME, _SHARED_SPACE)
            memory.linkage, memory.align = "external", _SHARED_ALIGNMENT
        offset = round_up(self.shared_bytes, alignment)
        self.shared_bytes = offset + nbytes * count
        if self.shared_bytes > self.arch.shared_bytes:
            raise TooMuchShared(self.arch.too_much_shared(self.shared_bytes), SMALLER)
        address: Symbol = Symbol(b.ptrtoint(b.module.globals[_SHARED_NAME], I32)) + offset
        return address

    def execute(self, instruction: Instruction, args: tuple[Any, ...]) -> Any:
        if not self.arch.includes(instruction.needs):
            raise UnsupportedInstruction(instruction.missing_from(self.arch), instruction.needs)
        instruction.check_counts(args)
        given = dict(zip(instruction.operands, args, strict=True))
        result, operands = instruction.result, instruction.operands.items()
        replaced = next((given[name] for name, x in operands if x and x.in_place), ())
        outputs = (
            [result.letter_for(given)] * (len(replaced) or result.count or 1) if result else []
        )
        words = {"result": ", ".join(f"${i}" for i in range(len(outputs)))}
        inputs: list[tuple[str, ir.Value]] = []
        for name, operand in operands:
            if operand is None:
                words[name] = _constant(instruction, name, given[name])
                continue
            if given[name] is None or not operand.letter_for(given):
                continue
            first, letter = len(outputs) + len(inputs), operand.letter_for(given)
            values = given[name] if operand.count or operand.in_place else (given[name],)
            for i, value in enumerate(values):
                constraint = str(i) if operand.in_place else letter  # i: output i's register
                inputs.append((constraint, convert(value, _REGISTER_TYPES[letter])))
            places = ", ".join(f"${first + i}" for i in range(len(values)))
            words[name] = words["result"] if operand.in_place else places
        try:
            text = Template(instruction.text_for(given)).substitute(words)
        except KeyError as name:
            raise TypeError(
                f"the text of {instruction.name} has ${name.args[0]}, which is not an argument of "
                "its model. For $result, annotate what the model returns"
            ) from None
        results = _inline_asm(text, outputs, inputs, instruction.pure)
        if result is None:
            return None
        return tuple(results) if result.count or result.in_place else results[0]


def _constant(instruction: Instruction, name: str, value: Any) -> str:
    if isinstance(value, Symbol):
        message = f"{instruction.name}'s `{name}` must be known when the kernel is compiled"
        raise NeedsConstant(message, value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return PTX_NAMES[np.dtype(value)]
    return str(int(value) if isinstance(value, bool) else value)


def _inline_asm(
    text: str, outputs: list[str], inputs: list[tuple[str, ir.Value]], pure: bool
) -> list[Symbol]:
    b = builder.get()
    types = [_REGISTER_TYPES[letter] for letter in outputs]
    if len(types) > 1:
        returns = ir.LiteralStructType(types)
    else:
        returns = types[0] if types else ir.VoidType()
    constraints = [f"={letter}" for letter in outputs] + [letter for letter, _ in inputs]
    values = [value for _, value in inputs]
    signature = ir.FunctionType(returns, [value.type for value in values])
    if not pure:  # the compiler must keep such instructions in the order they were written
        constraints.append("~{memory}")
    asm = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=not pure)
    call = b.call(asm, values, attrs=("readnone",) if pure else ("convergent",))
    if len(types) > 1:
        return [Symbol(b.extract_value(call, i)) for i in range(len(types))]
    return [Symbol(call)] if types else []

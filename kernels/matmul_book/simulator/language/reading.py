"""A function's bytecode, with most of the differences between Python 3.11 and 3.14 taken out.

Numba reads bytecode too, so this works on all that it does, such as a kernel with no source file.
"""

from functools import lru_cache
from types import CodeType
from typing import Any

from bytecode import BinaryOp, Bytecode, Instr, Label
from bytecode.instr import DUAL_ARG_OPCODES_SINGLE_OPS

_BINARY = {
    "ADD": "+",
    "SUBTRACT": "-",
    "MULTIPLY": "*",
    "TRUE_DIVIDE": "/",
    "FLOOR_DIVIDE": "//",
    "REMAINDER": "%",
    "POWER": "**",
    "LSHIFT": "<<",
    "RSHIFT": ">>",
    "AND": "&",
    "OR": "|",
    "XOR": "^",
    "MATRIX_MULTIPLY": "@",
}
_BINARY |= {f"INPLACE_{name}": f"{symbol}=" for name, symbol in _BINARY.items()}
_COMPARISONS = {"LT": "<", "LE": "<=", "EQ": "==", "NE": "!=", "GT": ">", "GE": ">="}
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}


def _split(step: Instr) -> list[tuple[str, Any]]:
    """Newer Pythons have single instructions for common pairs."""
    if step.opcode in DUAL_ARG_OPCODES_SINGLE_OPS:
        pair: Any = step.arg
        return list(zip(DUAL_ARG_OPCODES_SINGLE_OPS[step.opcode], pair, strict=True))
    if step.name == "RETURN_CONST":
        return [("LOAD_CONST", step.arg), ("RETURN_VALUE", Instr("RETURN_VALUE").arg)]
    return [("LOAD_CONST" if step.name == "LOAD_SMALL_INT" else step.name, step.arg)]


class Listing:
    """`steps` holds instructions, and the labels that they jump to."""

    def __init__(self, code: CodeType) -> None:
        self.code, self._original = code, Bytecode.from_code(code)
        self.steps: list[Any] = []
        for step in self._original:
            if isinstance(step, Instr):  # a borrowed value would not outlive a store that we add
                self.steps += (
                    Instr(name.removesuffix("_BORROW"), arg, location=step.location)
                    for name, arg in _split(step)
                )
            else:
                self.steps.append(step)
        self.places: dict[Any, int] = {
            step: i for i, step in enumerate(self.steps) if isinstance(step, Label)
        }

    @property
    def is_empty(self) -> bool:
        """Whether the body is only `pass`, as that of a name for Numba's `@overload` is."""
        steps = [x for x in self.steps if isinstance(x, Instr) and x.name not in ("RESUME", "NOP")]
        return len(steps) == 2 and steps[0].name == "LOAD_CONST" and steps[0].arg is None

    def assemble(self, steps: list[Any]) -> CodeType:
        """The code of the same function with these steps. Each keeps its line and columns."""
        changed = self._original.copy()
        changed[:] = steps
        return changed.to_code()


def listing_of(code: CodeType) -> Listing:
    return _listing(code, code.co_filename)


@lru_cache(maxsize=256)
def _listing(code: CodeType, file: str) -> Listing:
    """Code objects compare equal across files, so the file is part of the key."""
    return Listing(code)


def operator_in(step: Instr) -> tuple[str, int] | None:
    """The operator that it applies, and to how many values."""
    arg: Any = step.arg
    if step.name == "BINARY_OP" and (symbol := _BINARY.get(BinaryOp(arg).name)):
        return symbol, 2
    if step.name == "COMPARE_OP":
        return _COMPARISONS[arg.name.removesuffix("_CAST")], 2
    name = arg.name.removeprefix("INTRINSIC_") if step.name == "CALL_INTRINSIC_1" else step.name
    return (_UNARY[name], 1) if name in _UNARY else None

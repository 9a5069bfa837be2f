"""How one hardware instruction becomes a Python function."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from matmul_book.layouts.hardware import ANY_GPU, Architecture
from matmul_book.ptx.backend import current
from matmul_book.ptx.part import mark
from matmul_book.ptx.tensor_map import MapFields


@dataclass(frozen=True)
class Constraint:
    """What kind of register an operand travels in, by its letter in inline assembly."""

    letter: str | Callable[[dict[str, Any]], str]  # a function gets the arguments, by name
    per_thread: bool = False  # where threads act together: may each bring its own value?
    count: int | None = None  # a tuple of this many registers
    in_place: bool = False  # a tuple of any length, which the result replaces

    def letter_for(self, arguments: dict[str, Any]) -> str:
        return self.letter(arguments) if callable(self.letter) else self.letter


# An argument with any other annotation is a constant, written into the instruction's text.
B32 = Annotated[int, Constraint("r")]
B64 = Annotated[Any, Constraint("l")]
F32 = Annotated[float, Constraint("f")]
F64 = Annotated[float, Constraint("d")]
MapPointer = Annotated[MapFields, Constraint("l")]  # to a tensor map among the kernel's parameters
EachB32 = Annotated[list[int], Constraint("r", per_thread=True)]
EachF32 = Annotated[list[float], Constraint("f", per_thread=True)]
EachF64 = Annotated[list[float], Constraint("d", per_thread=True)]
Registers = Annotated[Any, Constraint("f", in_place=True)]
ForTheModel = Annotated[Any, Constraint("")]  # no operand: the GPU never sees this argument
EachRegisters = Annotated[list[Any], Constraint("f", per_thread=True, in_place=True)]


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    text: str
    model: Callable[..., Any]
    operands: dict[str, Constraint | None]
    result: Constraint | None
    needs: Architecture
    together: int
    pure: bool
    variant: Callable[..., str] | None

    def text_for(self, arguments: dict[str, Any]) -> str:
        return self.variant(self.text, **arguments) if self.variant else self.text

    def check_counts(self, args: tuple[Any, ...]) -> None:
        for (name, operand), value in zip(self.operands.items(), args, strict=True):
            if operand and operand.count and len(value) != operand.count:
                raise TypeError(
                    f"{self.name} takes {operand.count} registers for `{name}`, not {len(value)}"
                )

    def missing_from(self, arch: Architecture) -> str:
        """Why `arch` cannot run this instruction."""
        return f"{arch} has no {self.name}, which {self.needs.who_has_it}"


def _constraint(annotation: Any) -> Constraint | None:
    return next(iter(getattr(annotation, "__metadata__", ())), None)


def instruction(
    text: str,
    *,
    needs: Architecture = ANY_GPU,
    together: int = 1,
    pure: bool = False,
    variant: Callable[..., str] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define an instruction from its PTX `text` and, below, the Python that models it.

    In the text, `$name` stands for the argument of that name and `$result` for what is returned.
    The model's first argument is the thread that runs it, or the group when `together` threads
    must issue it at once. Kernels leave that argument out. A `pure` instruction only computes its
    result, so the compiler may move it or drop it.

    Where an instruction has several forms, `text` is the plainest, and `variant(text, **arguments)`
    gives the one that a call needs. An operand that is None is left out.
    """

    def define(model: Callable[..., Any]) -> Callable[..., Any]:
        full = inspect.signature(model, eval_str=True)
        signature = full.replace(parameters=list(full.parameters.values())[1:])
        operands = {name: _constraint(p.annotation) for name, p in signature.parameters.items()}
        result = _constraint(signature.return_annotation)
        spec = Instruction(
            model.__name__, text, model, operands, result, needs, together, pure, variant
        )
        defaults = tuple(
            p.default for p in signature.parameters.values() if p.default is not p.empty
        )

        @functools.wraps(model)
        def issue(*args: Any, **kwargs: Any) -> Any:
            missing = len(operands) - len(args)
            if kwargs or not 0 <= missing <= len(defaults):
                (bound := signature.bind(*args, **kwargs)).apply_defaults()
                args = bound.args
            elif missing:  # much quicker than binding
                args += defaults[-missing:]
            return current.get().execute(spec, args)

        issue.__dict__.update(instruction=spec, __signature__=signature)
        return mark(issue)

    return define

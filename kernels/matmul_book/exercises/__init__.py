"""The checker for the chapters' exercises. It needs no GPU."""

import re
from dataclasses import dataclass, replace
from html import escape
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from matmul_book.errors import Unavailable, described
from matmul_book.exercises.borrowing import require_own_kernel
from matmul_book.exercises.judging import Simulated, Speed, Wrong
from matmul_book.running import compile_report
from matmul_book.simulator.source import readers_lines

_SUBJECTS = sorted({x.name for x in iter_modules(__path__)} - {"borrowing", "judging", "speed"})
_EXERCISES = {
    name.replace("_", "-"): function
    for module in (import_module(f"{__name__}.{subject}") for subject in _SUBJECTS)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__ and not name.startswith("_")
}
# These ask for a change to a kernel of the book's, so `mb.edit` is a fair way to answer them.
_CHANGES = "fused-bias", "row-softmax", "own-attention"
_A_LINE = re.compile(r"(\bcell|\.py):\d")
_NOT_COMPILED = "It was simulated but not compiled: NVIDIA's compiler is not installed here."


@dataclass(frozen=True, repr=False)
class Verdict:
    """`note` says what this machine could not check, and `speed` what it estimated or measured.
    The rest is the same on every machine, unless a kernel that is right in the simulator fails to
    compile, or its speed is close to the one demanded.
    """

    passed: bool
    reason: str
    note: str = ""
    exercise: str = ""  # its name
    speed: Speed | None = None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        first = f"{'Right' if self.passed else 'Not yet'}. {self.reason}".rstrip()
        return "\n".join(filter(None, (first, self.speed and self.speed.text, self.note)))

    def _repr_html_(self) -> str | None:
        """In a notebook the fix is folded, since finding it is the exercise."""
        problem, found, fix = repr(self).partition("\nFix: ")
        if not found:
            return None
        block = '<pre style="white-space:pre-wrap">{}</pre>'.format
        folded = f"<details><summary>Show the fix</summary>{block(escape(fix))}</details>"
        return f'<div class="mb-verdict">{block(escape(problem))}{folded}</div>'


def check(name: str, answer: Any) -> Verdict:
    """Try an answer to the exercise of this name, and say how it went.

    A kernel runs in the simulator. If it is right there, it must also compile, where NVIDIA's
    compiler is installed. The book's own kernels are no answer.
    """
    if name not in _EXERCISES:
        raise ValueError(f"there is no exercise {name!r}; there are {', '.join(_EXERCISES)}")
    return replace(_judged(name, answer), exercise=name)


def _judged(name: str, answer: Any) -> Verdict:
    if answer is ...:
        return Verdict(False, "Put your answer in place of the dots.")
    try:
        if name not in _CHANGES:
            require_own_kernel(answer)
        outcome = _EXERCISES[name](answer)
    except Wrong as error:
        return Verdict(False, str(error), speed=error.speed)
    except Exception as error:  # the reader's own code ran, and its error is the feedback
        return Verdict(False, _with_lines(error))
    return _compiled(outcome) if isinstance(outcome, Simulated) else Verdict(True, outcome)


def _with_lines(error: Exception) -> str:
    """A diagnosis names its lines. An error in plain Python does not."""
    text = described(error)
    return text if _A_LINE.search(text) else "\n".join([text, *readers_lines(error)])


def _compiled(outcome: Simulated) -> Verdict:
    try:
        compile_report(outcome.run.launch)
    except Unavailable:
        return Verdict(True, outcome.reason, _NOT_COMPILED, speed=outcome.speed)
    except Exception as error:
        problem = described(error)
        return Verdict(False, f"It is right in the simulator, but does not compile.\n{problem}")
    return Verdict(True, outcome.reason, speed=outcome.speed)

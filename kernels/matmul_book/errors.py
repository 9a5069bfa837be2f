"""The errors that the package raises, beside ValueError and TypeError for bad arguments."""

import re
from itertools import groupby

from matmul_book.layouts.hardware import Architecture


class Unavailable(RuntimeError):
    """This machine lacks something: a package, the driver or a GPU. The message names the fix."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.fix = cause, fix


class _Explained(RuntimeError):
    def _render_traceback_(self) -> list[str]:
        """In a notebook, show the message and not the package's own call stack."""
        return [f"{type(self).__name__}: {self}"]


class CompileError(_Explained):
    """A kernel could not be turned into machine code. The message says where, why, and the fix."""


class CompileTypeError(CompileError, TypeError):
    """The cause is a TypeError, as when a part is given the wrong kind of thing."""


class CompileValueError(CompileError, ValueError):
    """The cause is a ValueError, as when a part is given an impossible size."""


class CannotEstimate(ValueError):
    """The timing model does not cover this kernel or card. The message names what it lacks."""

    def _render_traceback_(self) -> list[str]:
        return [f"CannotEstimate: {self}"]


class GpuError(RuntimeError):
    """The CUDA driver reported a failure."""


class KernelError(_Explained):
    """A kernel made a mistake. The message says what, who, on which line, and how to mend it."""


class Deadlock(KernelError):
    """Threads wait for something that will never happen."""


class Race(KernelError):
    """Two things touch the same data, and nothing makes one of them go first."""


class BadAccess(KernelError):
    """Memory is used out of bounds, misaligned, in the wrong layout or before it is written."""


class UnsupportedInstruction(KernelError, ValueError):
    """The kernel uses an instruction that the chosen GPU lacks."""

    def __init__(self, message: str, needs: Architecture | None = None, cause: str = "") -> None:
        super().__init__(message)
        self.needs = needs  # the architecture that has the instruction, where the compiler met it
        self.cause = cause or message  # without the lines and the fix


def described(error: Exception) -> str:
    """A diagnosis comes wrapped for a terminal. A page wraps it again, so rejoin its lines."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, CompileError):  # only its fix is wrapped
        return re.sub(r"(?s)(?<=\nFix: ).*", lambda fix: _joined(fix[0], r"\n"), text)
    if not isinstance(error, KernelError):
        return text
    rows: list[str] = []
    for indent, group in groupby(text.splitlines(), lambda row: len(row) - len(row.lstrip())):
        lines = "\n".join(group)
        if indent <= 2:  # deeper ones quote the kernel
            # A new row is the fix, or follows the colon that ends who did it.
            lines = _joined(lines, r"(?<!:)\n +" if indent else r"\n(?!Fix: )")
        rows.append(lines)
    return "\n".join(rows)


def _joined(lines: str, breaks: str) -> str:
    return re.sub(breaks, " ", re.sub(r"(?<=\w-)\n *", "", lines))

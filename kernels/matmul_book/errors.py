"""The errors that the package raises, beside ValueError and TypeError for bad arguments."""


class Unavailable(RuntimeError):
    """This machine lacks something: a package, the driver or a GPU. The message names the fix."""


class CompileError(RuntimeError):
    """A kernel could not be turned into machine code."""


class GpuError(RuntimeError):
    """The CUDA driver reported a failure."""


class KernelError(RuntimeError):
    """A kernel made a mistake. The message says what, who, on which line, and how to mend it."""

    def _render_traceback_(self) -> list[str]:
        """In a notebook, show the diagnosis and not the simulator's own call stack."""
        return [f"{type(self).__name__}: {self}"]


class Deadlock(KernelError):
    """Threads wait for something that will never happen."""


class Race(KernelError):
    """Two things touch the same data, and nothing makes one of them go first."""


class BadAccess(KernelError):
    """Memory is used out of bounds, misaligned, in the wrong layout or before it is written."""


class UnsupportedInstruction(KernelError, ValueError):
    """The kernel uses an instruction that the chosen GPU lacks."""

"""`run`: an ordinary Numba CUDA program, as Python would run it, with its kernels simulated."""

import builtins
import signal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from matmul_book.simulator.stand_in import use_simulator

_PACKAGE = Path(__file__).parents[1]


class _Arguments(list[str]):
    """A process that `multiprocessing` spawns unpickles `sys.argv` before it imports the script."""

    def __reduce__(self) -> tuple[object, ...]:
        return _in_a_child, (list(self),)


def _in_a_child(arguments: list[str]) -> _Arguments:
    use_simulator()
    return _Arguments(arguments)


def run(script: list[str]) -> int:
    """`script` is its path, and then its arguments."""
    if not script:
        raise ValueError("name a script: python -m matmul_book run script.py [arguments]")
    path = Path(script[0]).absolute()
    if path.suffix == ".ipynb":
        raise ValueError(f"{path.name} is a notebook: call mb.use_simulator() in its first cell")
    source = path.read_bytes()
    use_simulator()
    # runpy would empty the module at the script's last line, before its threads and atexit end.
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.argv = _Arguments(script)
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    try:
        exec(compile(source, path, "exec"), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        error.__traceback__ = _without_ours(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _without_ours(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback:
        if not Path(traceback.tb_frame.f_code.co_filename).is_relative_to(_PACKAGE):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next, traceback = traceback, entry
    return traceback

"""Errors for what a kernel may not ask of Numba or of the simulator. They read like diagnoses."""

from collections.abc import Callable
from typing import Any, NoReturn

from matmul_book.ptx.backend import current
from matmul_book.simulator.diagnosis import diagnosis
from matmul_book.simulator.source import Site, here


def refuse(kind: type[Exception], problem: str, fix: str, site: Site = ()) -> NoReturn:
    """`site` is for a fault that is found before any thread runs."""
    if thread := current.get(None):
        running: Any = thread
        error = kind(diagnosis(running.block.name, problem, [(running.name, here())], fix))
    else:
        error = kind(diagnosis(None, problem, [("the kernel", site)] if site else [], fix))
    # A notebook shows these lines in place of the simulator's own call stack.
    vars(error)["_render_traceback_"] = [f"{kind.__name__}: {error}"].copy
    raise error from None


def refusing(problem: str, fix: str) -> Callable[..., Any]:
    """What a kernel gets in place of a function that it may not call."""
    return lambda *args, **kwargs: refuse(NotImplementedError, problem, fix)


def not_simulated(what: str) -> NoReturn:
    refuse(NotImplementedError, f"the simulator has no {what}", "run this kernel on a GPU")

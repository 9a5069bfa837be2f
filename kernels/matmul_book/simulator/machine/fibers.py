"""Coroutines that can be suspended anywhere in a call stack. Only this module knows whose."""

import sys
from typing import TYPE_CHECKING, cast

from matmul_book.ptx.backend import current

if sys.platform == "emscripten":
    from matmul_book.simulator.machine.browser_fibers import Fiber, current_fiber
else:
    from greenlet import getcurrent as current_fiber
    from greenlet import greenlet as Fiber

if TYPE_CHECKING:
    from matmul_book.simulator.machine.thread import Thread

__all__ = ["Fiber", "current_fiber", "running"]


def running() -> "Thread":
    """The thread whose coroutine this is."""
    return cast("Thread", current.get())

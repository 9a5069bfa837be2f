"""Coroutines that can be suspended anywhere in a call stack. Only this module knows whose."""

import sys

if sys.platform == "emscripten":
    from matmul_book.simulator.machine.browser_fibers import Fiber, current_fiber
else:
    from greenlet import getcurrent as current_fiber
    from greenlet import greenlet as Fiber

__all__ = ["Fiber", "current_fiber"]

"""As much of greenlet as the simulator uses, for Pyodide, on WebAssembly's stack switching.

It depends on how Pyodide waits for a future, so the site pins Pyodide's version.
"""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pyodide.code import run_js
from pyodide.ffi import create_proxy, run_sync

_call_on_new_stack = run_js("body => { body.callPromising().finally(() => body.destroy()); }")


class _Unwind(BaseException):
    """Ends a fiber that will never be resumed."""


class _Frame(NamedTuple):
    """A copy of what a diagnosis reads from a frame."""

    f_code: CodeType
    f_globals: dict[str, Any]
    f_lasti: int
    f_back: "_Frame | None"


def _copied(frame: FrameType | None) -> _Frame | None:
    if frame is None:
        return None
    return _Frame(frame.f_code, frame.f_globals, frame.f_lasti, _copied(frame.f_back))


class _Suspension(asyncio.Future[None]):
    """A future whose waiter resumes with no turn of the event loop, which would cost 200 µs."""

    def add_done_callback(self, callback: Any, /, *, context: Any = None) -> None:
        self.callback = callback
        _current.resume()  # not sooner: the next fiber may switch straight back

    def result(self) -> None:
        return None

    def exception(self) -> None:
        return None

    def cancelled(self) -> bool:
        return False


class Fiber:
    """Runs `function` from its first `switch`. With no function, it is the caller's own stack."""

    def __init__(self, function: Callable[[], None] | None = None) -> None:
        self.dead = False
        self._function = function
        self._parent: Fiber = _current if function else self
        self._error: BaseException | None = None
        self._suspension = _Suspension()
        self._inspector: Fiber | None = None  # one that has asked for this one's frames
        self._frames: _Frame | None = None

    def __bool__(self) -> bool:
        """Whether it has started and not ended."""
        return self._function is None and not self.dead

    @property
    def gr_frame(self) -> _Frame | None:
        """Where it is suspended, by greenlet's name.

        The fiber is woken to copy its own frames. They are linked through its C stack, where
        other fibers' data lies while it is suspended.
        """
        if not self or self is _current:
            return None
        self._inspector = _current
        self._take_over()
        return self._frames

    def switch(self) -> None:
        caller = _current
        self._take_over()
        while (inspector := caller._inspector) is not None:
            caller._inspector, caller._frames = None, _copied(sys._getframe(1))
            inspector._take_over()
        error, caller._error = caller._error, None
        if error is not None:
            raise error

    def throw(self) -> None:
        self._error = _Unwind()
        self.switch()

    def resume(self) -> None:
        function, self._function = self._function, None
        if function is None:
            self._suspension.callback(self._suspension)
        else:
            _call_on_new_stack(create_proxy(lambda: self._run(function)))

    def _take_over(self) -> None:
        global _current
        caller, _current = _current, self
        run_sync(caller._suspension)

    def _run(self, function: Callable[[], None]) -> None:
        global _current
        try:
            contextvars.Context().run(function)
        except _Unwind:
            pass
        except BaseException as error:
            self._parent._error = error
        self.dead, _current = True, self._parent
        _current.resume()


def current_fiber() -> Fiber:
    return _current


_current: Fiber = Fiber()

"""Parts: Python functions and classes that a kernel can call.

The simulator just calls a part. The compiler calls it too, once, while it compiles the kernel,
with stand-ins for the numbers that only the GPU will know, and keeps the instructions that come
out. So a part costs no call, its loops are unrolled, and its checks run before any code exists.
"""

import copy
import functools
import inspect
import numbers
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from matmul_book.ptx.backend import current

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def mark(function: F) -> F:
    """Record that `function` reaches the current back end by itself, so a kernel may call it."""
    function.__dict__["is_part"] = True
    return function


def is_part(value: Any) -> bool:
    return inspect.isfunction(value) and value.__dict__.get("is_part", False)


def part(function: F) -> F:
    """Let kernels call `function`.

    Inside a part, integers have 32 bits, loops need bounds that are known when the kernel is
    compiled (`repeat` does not), and an `if` on a run-time value can guard instructions but cannot
    hand a variable on (`x if test else y` can, and `select` does so with no branch).
    """
    if "cuda" in function.__code__.co_names:
        raise TypeError(
            f"{function.__name__} is a part, and Numba's `cuda` exists only in kernels: pass the "
            "value in, or use matmul_book.ptx.threads.thread_index"
        )

    ours = str(function.__module__).startswith("matmul_book.")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        backend: Any = current.get()
        # The simulator gives a reader's part the GPU's operators and `math`. Ours need neither.
        bound = not ours and hasattr(backend, "bind_part")
        body = backend.bind_part(function) if bound else function
        return body(*args, **kwargs) if backend.inside_part else backend.call(body, args, kwargs)

    return cast(F, mark(call))


def collective(threads: int) -> Callable[[F], F]:
    """Make a part that this many threads call together, and in which they never branch apart.

    The simulator runs it once for them all, which is quicker: a number that differs between them
    is then a NumPy array. A copy made by `mb.edit` might branch, so each thread runs that itself.
    """

    def define(function: F) -> F:
        if vars(sys.modules[function.__module__]) is not function.__globals__:
            return part(function)

        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            args = signature.bind(*args, **kwargs).args if kwargs else args
            backend = current.get()
            together = getattr(backend, "call_together", None)  # the simulator's
            return (
                together(function, args, threads) if together else backend.call(function, args, {})
            )

        return part(cast(F, call))

    return define


def repeat(count: int, body: Callable[[T], T], state: T) -> T:
    """A loop with a run-time bound: `state = body(state)`, `count` times and at least once."""
    backend: Any = current.get()
    if not isinstance(count, numbers.Integral):  # only the compiler has such counts
        return backend.loop(count, body, state)
    turns, sampler = range(max(1, count)), getattr(backend, "sampler", None)  # a dry run's
    for _ in sampler.for_loop(turns, 0) if sampler else turns:
        if hasattr(backend, "turns"):  # the simulator's: unlike a `for`, this is not unrolled
            backend.turns += 1
        state = body(state)
    return state


@part
def switch(value: int, cases: range, body: Callable[[int], T]) -> T:
    """`body(value)`, with the value as a constant: the kernel has a copy for each of the `cases`.

    It finds the right one by halving them.
    """
    low, high = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    if not low:
        return body(high[0])
    return switch(value, low, body) if value < high[0] else switch(value, high, body)


def changed(original: T, **attributes: Any) -> T:
    """A copy of a `Part`, with these attributes."""
    vars(new := copy.copy(original)).update(attributes)
    return new


def require(kind: type, **arguments: Any) -> None:
    """Raise unless each argument is of this kind. By name, since `mb.edit` copies the classes."""
    for name, value in arguments.items():
        if type(value).__name__ != kind.__name__:
            one_of = (
                ": pick one with [index]" if type(value).__name__ == f"{kind.__name__}s" else ""
            )
            raise TypeError(
                f"{name} must be of type {kind.__name__}, not {type(value).__name__}{one_of}"
            )


class PartClass(type):
    """Makes every method of a `Part` a part."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> "PartClass":
        for key, value in list(namespace.items()):
            special = key.startswith("__") and key not in ("__init__", "__getitem__")
            if inspect.isfunction(value) and not special:
                namespace[key] = part(value)
        return super().__new__(cls, name, bases, namespace)


class Part(metaclass=PartClass):
    """The base of classes that kernels use.

    An instance is a value, like a tuple. Its numbers live in registers, and whatever else it
    holds (a layout, a dtype) is fixed when the kernel is compiled.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            raise AttributeError(
                f"{type(self).__name__}.{name} is already set. A part is passed by value, "
                "so the GPU would lose the change: return a new one instead"
            )
        self.__dict__[name] = value

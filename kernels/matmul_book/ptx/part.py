"""Parts: Python functions and classes that a kernel can call.

The simulator just calls a part. The compiler calls it too, once, while it compiles the kernel,
with stand-ins for the numbers that only the GPU will know, and keeps the instructions that come
out. So a part costs no call, its loops are unrolled, and its checks run before any code exists.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from matmul_book.ptx.backend import current

F = TypeVar("F", bound=Callable[..., Any])


def mark(function: F) -> F:
    """Record that `function` reaches the current back end by itself, so a kernel may call it."""
    function.__dict__["is_part"] = True
    return function


def is_part(value: Any) -> bool:
    return inspect.isfunction(value) and value.__dict__.get("is_part", False)


def part(function: F) -> F:
    """Let kernels call `function`.

    Inside a part, integers have 32 bits, loops need bounds that are known when the kernel is
    compiled, and an `if` on a run-time value can guard instructions but cannot hand a variable
    on (`select` chooses between values).
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return current.get().call(function, args, kwargs)

    return cast(F, mark(call))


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

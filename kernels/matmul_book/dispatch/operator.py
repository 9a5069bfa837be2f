"""`operator`: a function that returns launches, as a call like `gemm`."""

import functools
import inspect
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from matmul_book.dispatch import autotune, launches, recording, replay
from matmul_book.dispatch.operands import Array, Operand, take
from matmul_book.gpu import libraries
from matmul_book.gpu.libraries import library_of
from matmul_book.layouts.strides import Strided, may_overlap
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.reach import Reach

Function = Callable[..., Launch | Iterable[Launch]]
Arguments = dict[str, Any]

by_key: "weakref.WeakValueDictionary[str, Operator]" = weakref.WeakValueDictionary()
_serial = itertools.count()


def operator(
    *, writes: str | Sequence[str], configs: Sequence[object] = ()
) -> Callable[[Function], "Operator"]:
    """Turn a function that returns a `Launch`, or several, into a call that runs them.

    The call takes the function's arguments, with any arrays that `run` takes, and returns the
    array that it writes, or a tuple of them.

    Args:
        writes: The name of the argument that the kernels write, or several names.
        configs: Values for the function's argument `cfg`. For each shape they are timed once, and
            the fastest is used from then on. With no GPU, the first is.
    """
    return lambda function: Operator(function, writes, configs)


class Operator:
    """What `operator` makes. Giving `cfg=` to a call, or to a method, skips the tuning."""

    __name__: str
    __qualname__: str

    def __init__(
        self, function: Function, writes: str | Sequence[str], configs: Sequence[object]
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self.configs = function, tuple(configs)
        self.writes = (writes,) if isinstance(writes, str) else tuple(writes)
        self.signature = _signature(function, self.writes, bool(self.configs))
        self.key = f"{self.__name__} {next(_serial)}"  # by which a compiled graph finds it
        by_key[self.key] = self
        self.names = tuple(
            x.name for x in self.signature.parameters.values() if x.kind != x.KEYWORD_ONLY
        )
        self._places = [(list(self.signature.parameters).index(x), x) for x in self.writes]
        self._reach: Reach | None = None
        self._captured: str | None = None
        self._said: set[str] = set()

    def __repr__(self) -> str:
        return f"<operator {self.__name__}{self.signature}, writing {', '.join(self.writes)}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # so that it is copied and pickled as a function is

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (torch := libraries.torch) and torch.compiler.is_dynamo_compiling():
            from matmul_book.dispatch import traced

            traced.operator(self, args, kwargs)
        else:
            # Most calls are on a few different arrays and nothing else, which is quick to describe.
            usual = args and not kwargs and library_of(args[-1])
            call = replay.describe(args, self) if usual else None
            if not call or len({*call.addresses}) < len(args):
                call = self._describe(args, kwargs)
            if not call or replay.repeat(call) is None:
                self._perform(call, args, kwargs)
        if len(self._places) > 1:
            return self._results(args, kwargs)
        i, name = self._places[0]
        return args[i] if i < len(args) else kwargs[name]

    def pick(self, /, *args: Any, **kwargs: Any) -> Any:
        """The `cfg` that a call with these arguments uses, or None if there are no `configs`."""
        return self._bound(args, kwargs)[0].get("cfg") if self.configs else None

    def launches(self, /, *args: Any, **kwargs: Any) -> list[Launch]:
        """What such a call would start: for `simulate`, `compile_report` or `timeline`."""
        return self._launches(self._bound(args, kwargs)[0])

    def captured(self) -> str | None:
        """The name of an array that the function reads from outside itself, if there is one."""
        self._current_reach()
        return self._captured

    def _describe(self, args: tuple[Any, ...], kwargs: Arguments) -> replay.Call | None:
        facts: list[object] = [self, *kwargs]
        arrays: list[Array] = []
        launches.note_facts((*args, *kwargs.values()), facts, arrays)
        if len({*map(id, arrays)}) < len(arrays):  # which of them are one and the same
            facts += map([*map(id, arrays)].index, map(id, arrays))
        return replay.describe(arrays, tuple(facts)) if arrays else None

    def _results(self, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, ...]:
        return tuple([args[i] if i < len(args) else kwargs[name] for i, name in self._places])

    def _launches(self, arguments: Arguments) -> list[Launch]:
        made = self.function(**arguments)
        found = list(made) if isinstance(made, Iterable) else [made]
        for launch in found:
            if not isinstance(launch, Launch):
                raise TypeError(
                    f"{self.__name__} must return mb.Launch(...), or a list of them, "
                    f"not {type(launch).__name__}"
                )
        return found

    def _bound(self, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Arguments, list[Operand]]:
        """The arguments by name, with `cfg`; and the arrays among them, in the order given."""
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self.signature}: {error}") from None
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        operands = [
            take(name, x)
            for name, x in arguments.items()
            if library_of(x) or isinstance(x, np.ndarray) or name in self.writes
        ]
        written = [x for x in operands if x.name in self.writes]
        for operand in written:
            operand.require_writable()
        for operand in operands:
            written[0].require_beside(operand)
        if self.configs and arguments.get("cfg") is None:
            arguments["cfg"] = autotune.pick(
                self.configs,
                lambda cfg: self._launches(arguments | {"cfg": cfg}),
                self._current_reach(),
                arguments,
                written,
            )
        return arguments, operands

    def _current_reach(self) -> Reach:
        if not (self._reach and self._reach.is_current()):
            self._reach = Reach(self.function, *self.configs)
            self._captured = recording.array_in(self._reach)
        return self._reach

    def _undeclared(self, array: Strided, operands: list[Operand]) -> Operand | None:
        """The argument that `array` lies in, unless it lies in one that `writes` names."""
        met = [x for x in operands if may_overlap(array, x.view)]
        return met[0] if met and not any(x.name in self.writes for x in met) else None

    def _not_in_writes(self, name: str) -> ValueError:
        return ValueError(
            f"{self.__name__} writes to {name}, which it does not declare: "
            f"say writes={[*self.writes, name]}"
        )

    def _perform(self, call: replay.Call | None, args: tuple[Any, ...], kwargs: Arguments) -> None:
        """The full path: call the function, run its launches, and see about replaying them."""
        arguments, operands = self._bound(args, kwargs)
        if not operands[0].library:
            return self._on_numpy(arguments, operands)
        names, reaches = {x.name for x in operands}, None
        others = [
            x
            for name, x in arguments.items()
            if name not in names and not any(x is cfg for cfg in self.configs)
        ]
        with self._unless_unrepeatable(call):
            reaches = recording.reaches_to_watch(call, others, self._current_reach())
        made = self._launches(arguments)
        # Tuning and PyTorch rely on `writes`, so it must be the whole truth.
        for array in (x for launch in made for x in launches.written_by(launch)):
            if undeclared := self._undeclared(array, operands):
                raise self._not_in_writes(undeclared.name)
        written = [i for i, x in enumerate(operands) if x.name in self.writes]
        if call and reaches:
            with self._unless_unrepeatable(call):
                recording.remember(
                    call,
                    lambda views: self._launches(arguments | views),
                    operands,
                    written,
                    made,
                    reaches,
                )
        for launch in made:
            launches.run(launch)
        for i in written:
            operands[i].note_write()
        return None

    @contextmanager
    def _unless_unrepeatable(self, call: replay.Call | None) -> Iterator[None]:
        try:
            yield
        except recording.Unrepeatable as reason:
            if call:
                replay.keep(call.key, recording.REFUSED)
            words = f"{self.__name__} runs anew at every call, which is slow, because {reason}"
            if words not in self._said:
                self._said.add(words)
                warnings.warn(words, stacklevel=5)

    def _on_numpy(self, arguments: Arguments, operands: list[Operand]) -> None:
        """There may be no compiler to say what a kernel writes, so look at what has changed."""
        kept = [(x, x.given.copy()) for x in operands if self._undeclared(x.view, operands)]
        for launch in self._launches(arguments):
            launches.run(launch)
        changed = [(x, before) for x, before in kept if x.given.tobytes() != before.tobytes()]
        for operand, before in changed:
            operand.given[...] = before
        if changed:
            raise self._not_in_writes(changed[0][0].name)


def _signature(function: Function, writes: tuple[str, ...], tuned: bool) -> inspect.Signature:
    """The call's. It is the function's, but a `cfg` that is tuned is optional, and by keyword."""
    if hasattr(function, "py_func") or not inspect.isfunction(function):
        raise TypeError(f"an operator is a Python function that returns launches, not {function!r}")
    name, found = function.__name__, dict(inspect.signature(function).parameters)
    for each in found.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"each of {name}'s arguments must be one value with a name, not {each}")
    if not writes:
        raise ValueError("writes must name the argument that the kernels write")
    for wanted in *writes, *(["cfg"] if tuned else []):
        if wanted not in found:
            raise ValueError(f"{name} has no argument {wanted!r}; it has {', '.join(found)}")
    for wanted in writes:
        found[wanted] = found[wanted].replace(default=inspect.Parameter.empty)
    if tuned:
        found["cfg"] = found.pop("cfg").replace(kind=inspect.Parameter.KEYWORD_ONLY, default=None)
    return inspect.Signature(list(found.values()), __validate_parameters__=False)

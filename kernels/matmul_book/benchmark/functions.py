"""Checks a function or an operator of the caller's, and finds out how it can be timed truly.

A graph holds only what was put on the captured stream. Work that went elsewhere has already run,
so a replay would be quick, and might even leave the right answer.
"""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matmul_book.benchmark.timing import (
    Uncaptured,
    graph_of,
    import_torch,
    keeping_garbage,
    require_right,
    sums_in_float32,
)
from matmul_book.checking import Reference
from matmul_book.layouts.padding import ends_in_padding, note_padding
from matmul_book.layouts.strides import is_array, span, viewed
from matmul_book.ptx.launch import Launch
from matmul_book.running import run

Function = Callable[..., Any]
Verify = Callable[[list[Any]], object]  # raises AssertionError if these results are wrong


def name_of(function: Any) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def results_of(function: Function, args: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """The arrays that `function` returns, or else the `written` arguments. Its launches are run."""
    returned = function(*args)
    items = list(returned) if isinstance(returned, tuple | list) else [returned]
    for launch in (x for x in items if isinstance(x, Launch)):
        run(launch, backend="gpu")
    return items if any(hasattr(x, "dtype") for x in items) else [args[i] for i in written]


def copy_of(value: Any) -> Any:
    """Any library's array as a new PyTorch tensor on the GPU, with the same strides."""
    from matmul_book.gpu import driver

    if not is_array(view := viewed("an argument", value)):
        return value
    torch, (first, end) = import_torch(), span(view)
    memory = torch.empty(end - first, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with driver.using(memory.get_device()):
        driver.copy(memory.data_ptr(), first, end - first, 0)
    strides = [stride // view.dtype.itemsize for stride in view.strides]
    copy = memory.view(getattr(torch, view.dtype.name)).as_strided(view.shape, strides)
    for old, new in [(view, copy), (view.mT, copy.mT)] if copy.ndim > 1 else ():
        if old.strides[-2] and ends_in_padding(old):
            note_padding(viewed("a copy", new), copy)
    return copy


def _bytes_of(copy: Any) -> Any:
    return copy.new_empty(0, dtype=import_torch().uint8).set_(copy.untyped_storage())


def contender(
    name: str, function: Function, arrays: Sequence[Any], precision: str | None = None
) -> Function:
    """A function that sets `c` to `a @ b`, checked on these three, as `compare` takes it."""

    def call(a: Any, b: Any, out: Any) -> None:
        results_of(function, (a, b, out), ())

    given = dict(zip("abc", arrays, strict=True))
    check = Reference(given["a"], given["b"], precision).check
    whole = is_capturable(name, call, given, [2], lambda _: lambda results: check(*results))
    return call if whole else Uncaptured(call)


def is_capturable(
    name: str,
    function: Function,
    given: dict[str, Any],
    written: Sequence[int],
    expect: Callable[[list[Any]], Verify],
    scratch: Sequence[int] = (),
) -> bool:
    """Check `function` on copies of the `given` arguments. Returns whether a graph is true to it.

    `expect(args)` gives the check for a call on those arguments. The function is first called on
    other numbers in the same memory. Then it is checked with its results spoiled beforehand, so
    that what it does not write is wrong; and with them as given, since it may read them too.
    """
    torch, names, originals = import_torch(), list(given), list(map(copy_of, given.values()))
    args, wait = list(map(copy_of, originals)), torch.cuda.synchronize
    arrays = {i: _bytes_of(x) for i, x in enumerate(args) if torch.is_tensor(x)}
    for i in (i for i in arrays if args[i].is_floating_point()):
        (numbers := arrays[i].view(args[i].dtype)).copy_(numbers.double() / 2)
    direct, captured = partial(results_of, function, args, written), list[Any]()

    def check(work: Function, outputs: list[Any]) -> None:
        for fill in 0, 1, None:  # no integer is both
            wait()
            for x in outputs if fill is not None else ():
                x.fill_(float("nan") if x.is_floating_point() else fill)
            for i, memory in arrays.items():
                if fill is None or i not in targets or i in scratch:
                    memory.copy_(_bytes_of(originals[i]))
            verify, before = expect(args), {i: x.clone() for i, x in arrays.items()}
            wait()
            results = work()
            wait()
            changed = {i for i, x in arrays.items() if not x.equal(before[i])}
            if changed - targets:
                inputs = " or ".join(names[i] for i in arrays if i not in targets)
                raise AssertionError(f"it changes {inputs}, which it should only read")
            try:
                verify(results)
            except AssertionError:
                if changed or not targets:
                    raise
                raise AssertionError(
                    f"it leaves {names[min(targets)]} as it was. It must write that, or return a "
                    "Launch that does"
                ) from None

    with sums_in_float32(), warnings.catch_warnings():
        # An empty graph is found out below, and no result here has to be deterministic.
        warnings.filterwarnings("ignore", "(?si)The CUDA Graph is empty|.*deterministic")
        wait()
        places = {x.untyped_storage().data_ptr() for x in direct() if torch.is_tensor(x)}
        targets = {i for i, memory in arrays.items() if memory.data_ptr() in places}
        whole = False
        if _can_capture(direct):
            graph = graph_of([lambda: captured.append(direct())])
            outputs = [x for x in captured[-1] if torch.is_tensor(x)]
            with contextlib.suppress(AssertionError):
                check(lambda: graph.replay() or captured[-1], outputs)
                whole = True
        # `torch.empty` may give the memory of an earlier, right result. In this mode it spoils it.
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode(mode or "warn")
        try:
            require_right(name, partial(check, direct), [args[i] for i in targets])
        finally:
            torch.set_deterministic_debug_mode(mode)
    return whole


def _can_capture(work: Callable[[], Any]) -> bool:
    from matmul_book.gpu.driver import can_capture, trial_stream

    torch = import_torch()
    like = torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.ExternalStream(trial_stream(like.get_device()))):
        work()  # so that what a library keeps for each stream exists before the capture
        torch.cuda.synchronize()
        with keeping_garbage():
            able = can_capture(work, like.get_device())
    with contextlib.suppress(RuntimeError):
        like.zero_()  # CUDA's runtime reports a failure once more, at the next launch
    return able

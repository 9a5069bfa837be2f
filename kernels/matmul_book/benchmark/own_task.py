"""`timeit` for any task but `a @ b`: the caller's own arguments, reference and rival."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from matmul_book.benchmark import timing
from matmul_book.benchmark.functions import (
    Function,
    Verify,
    copy_of,
    is_capturable,
    name_of,
    results_of,
)
from matmul_book.benchmark.results import Rows
from matmul_book.dispatch.operator import Operator
from matmul_book.gpu.probe import find_gpu
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.ptx.launch import map_arrays


def require_own_task(
    functions: Sequence[Any], args: Any, reference: Function | None, tolerance: float | None
) -> None:
    def refuse(name: str, array: Any) -> None:
        raise TypeError(f"timeit cannot copy the array inside {name}: pass it by itself")

    if not functions or not all(map(callable, functions)):
        raise TypeError("args, reference and rival are for operators and functions, not versions")
    if not callable(reference):
        raise TypeError("timeit checks before it times: give a function as reference= or rival=")
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"tolerance is a share from 0 to 1, not {tolerance!r}")
    if args is None:
        return
    if not isinstance(args, tuple | list) or not any(getattr(x, "shape", ()) for x in args):
        raise TypeError("args must be a tuple of the arguments, with at least one array")
    for i, x in enumerate(args):
        if not hasattr(x, "dtype"):
            items = x.values() if isinstance(x, dict) else x if isinstance(x, list) else [x]
            map_arrays(f"args[{i}]", tuple(items), refuse, refuse)


def time_own_task(
    functions: dict[str, Function],
    args: Sequence[Any],
    reference: Function | None,
    rival: Function | None,
    tolerance: float | None,
) -> Rows:
    """Check each function, then time them by turns. Any rival's row comes first."""
    torch, on_host = timing.import_torch(), any(isinstance(x, np.ndarray) for x in args)
    with torch.no_grad():
        first = list(map(copy_of, args))
        arrays = [i for i, x in enumerate(first) if torch.is_tensor(x)]
        written = arrays[-1:]
        if operator := next((x for x in functions.values() if isinstance(x, Operator)), None):
            written = [list(operator.signature.parameters).index(x) for x in operator.writes]

        def right_for(start: list[Any]) -> list[Any]:
            copy = _to_numpy if reference and on_host else copy_of
            copies = [copy(x) if i in arrays else x for i, x in enumerate(start)]
            with np.errstate(invalid="ignore"), timing.sums_in_float32():
                return list(map(_tensor, results_of(reference or rival, copies, written)))  # type: ignore[arg-type]

        def expect(start: list[Any]) -> Verify:
            return partial(require_close, right_for(start), tolerance)

        wanted = right_for(first)
        if any(x is not None and x.double().isnan().any() for x in wanted):
            raise ValueError("the reference gives NaN for these arguments, so it can check nothing")
        scratch = [i for i, x in zip(written, wanted, strict=False) if x is None]
        if rival:
            name = name_of(rival)
            functions = {"rival" if name in (*functions, "<lambda>") else name: rival} | functions
        given = {f"args[{i}]": x for i, x in enumerate(first)}
        graphs = {
            name: is_capturable(name, x, given, written, expect, scratch)
            for name, x in functions.items()
        }
        nbytes = sum(first[i].untyped_storage().nbytes() for i in arrays)
        count = min(timing.MOST_SETS, ceil_div(timing.TIMES_L2 * find_gpu().l2_bytes, nbytes or 1))
        sets = [first, *(list(map(copy_of, first)) for _ in range(count - 1))]
        sets *= ceil_div(timing.BRIEF_CALLS, count) if count > 1 else 1
        works = {
            name: timing.as_work([partial(results_of, x, each, ()) for each in sets], graphs[name])
            for name, x in functions.items()
        }
        times = timing.medians(timing.by_turns(works, timing.BURST))
    return [
        {"name": name, "microseconds": 1e6 * took / len(sets), "graph": graphs[name]}
        for name, took in times.items()
    ]


def _to_numpy(tensor: Any) -> Any:
    flat = tensor.cpu().contiguous().reshape(-1).view(timing.import_torch().uint8).numpy()
    return flat.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


def _tensor(result: Any) -> Any:
    if timing.import_torch().is_tensor(result):
        return result.cuda()
    return copy_of(np.array(result) if isinstance(result, np.ndarray | np.generic) else result)


def require_close(wanted: list[Any], tolerance: float | None, results: list[Any]) -> None:
    """Where a spoiled input has made the reference's element NaN, anything passes."""
    if len(results) != len(wanted):
        raise AssertionError(f"it has {len(results)} results, and the reference {len(wanted)}")
    for i, (want, result) in enumerate(zip(wanted, results, strict=True)):
        if want is None:
            continue
        got, which = _tensor(result), f"result {i}" if len(wanted) > 1 else "its result"
        if got.shape != want.shape:
            raise AssertionError(f"{which} is {[*got.shape]}, and the reference's {[*want.shape]}")
        share = timing.import_torch().finfo(got.dtype).eps ** 0.7 if got.is_floating_point() else 0
        share = share if tolerance is None else tolerance
        if share or got.is_floating_point():
            got, want = got.double(), want.double()
            usual = want[want.isfinite()].abs().mean().nan_to_num().item()
            wrong = ~(got.isclose(want, share, share * usual) | want.isnan())
        else:
            wrong = got != want
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum()):,} of {wrong.numel():,} elements of {which} are wrong, at a "
                f"tolerance of {share:.2g}. At {[*at]} it has {got[at].item():.6g}, and the "
                f"reference {want[at].item():.6g}"
            )

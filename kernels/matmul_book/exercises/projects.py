"""The closing projects. Memory limits both, so their speeds are in GB/s."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from matmul_book.dispatch.operator import Operator
from matmul_book.exercises import speed
from matmul_book.exercises.borrowing import require_own_kernel
from matmul_book.exercises.judging import Run, Simulated, Wrong, demand, require_equal, unwritten
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.ptx.launch import Launch
from matmul_book.running import estimate, run, simulate

_TOLERANCE = 2**-7  # leaves room to round weights or sums to 16 bits on the way
_CLOCKED_BYTES = 2**28  # so many copies are timed together that one launch's start is no matter


class _Case(NamedTuple):
    inputs: Sequence[Any]
    wanted: Sequence[Any]  # a result for each argument after the inputs
    nbytes: int  # the least that any kernel must move


def rms_norm(answer: Any) -> Simulated:
    from matmul_book.projects import rms_norm as project

    def case(**sizes: Any) -> _Case:
        x, residual, *_ = inputs = project.inputs(**sizes)[:3]
        return _Case(inputs, (x + residual, project.reference(*inputs)), 4 * x.nbytes)

    small = {"rows": 3, "length": 1096}, {"rows": 1, "length": project.LARGE["length"]}
    praise = "It keeps enough bytes on their way to run at memory's own speed."
    return _reaches(2200, answer, case, small, project.LARGE, praise)


def int4(answer: Any) -> Simulated:
    from matmul_book.projects import int4 as project

    if not (isinstance(answer, tuple) and len(answer) == 2 and all(map(callable, answer))):
        raise Wrong("The answer should be two functions: (pack, product).")

    def case(**sizes: Any) -> _Case:
        x, weights, scales, _ = project.inputs(**sizes)
        wanted, packed = project.reference(x, weights, scales), answer[0](weights, scales)
        arrays = packed if isinstance(packed, tuple) else (packed,)
        return _Case((x, *arrays), (wanted,), weights.size // 2 + scales.nbytes)

    small = {"m": 1, "n": 128, "k": 128}, {"m": 11, "n": 64, "k": 640}
    praise = "It reads little more than four bits a weight, and unpacks them as fast as they come."
    return _reaches(1600, answer[1], case, small, project.LARGE, praise)


def _reaches(
    gigabytes: float,
    function: Any,
    case: Callable[..., _Case],
    small: Sequence[Mapping[str, int]],
    large: Mapping[str, int],
    praise: str,
) -> Simulated:
    tried = set()
    for seed, sizes in enumerate(small):
        launches, require_right = _launches(function, case(**sizes))
        runs = [Run(launch, simulate(launch, seed=seed)) for launch in launches]
        require_right()
        tried |= {x.kernel.py_func.__code__ for x in launches}
    size, full = "×".join(map(str, large.values())), case(**large)
    launches, require_right = _launches(function, full)
    demand(tried >= {x.kernel.py_func.__code__ for x in launches}, f"{size} gets another kernel")
    estimated, clocked = estimate(launches), None
    share = estimated.dram_bytes / full.nbytes
    demand(share > 0.9, f"at {size} it moves only about {share:.0%} of the data")
    if speed.has_hopper():
        for launch in launches:
            run(launch, backend="gpu", debug=True)
        require_right()
        copies = [
            _launches(function, full)[0] for _ in range(ceil_div(_CLOCKED_BYTES, full.nbytes))
        ]
        clocked = speed.clock([x for copy in copies for x in copy])
        clocked = clocked and (clocked[0] / len(copies), clocked[1])
    found = speed.require_speed(gigabytes, "GB/s", full.nbytes / 1e3, size, estimated, clocked)
    return Simulated(praise, Run(launches[0], runs[0].trace), found)


def _launches(function: Any, case: _Case) -> tuple[list[Launch], Callable[[], None]]:
    """The answer's launches on new arrays, and a check of these for when they have run."""
    copies = [x.copy() for x in case.inputs]
    results = [unwritten(x.shape, copies[0].dtype) for x in case.wanted]
    made = (function.launches if isinstance(function, Operator) else function)(*copies, *results)
    launches = list(made) if isinstance(made, list | tuple) else [made]
    if not launches or not all(isinstance(x, Launch) for x in launches):
        raise Wrong("The answer should be an operator, or return mb.Launch(...) as one does.")
    for launch in launches:
        require_own_kernel(launch)
    for result in results:  # tuning may have written them
        result[...] = unwritten((), result.dtype)

    def require_right() -> None:
        for result, want in zip(results, case.wanted, strict=True):
            require_equal(result, want, rtol=_TOLERANCE)
        same = (x.tobytes() == y.tobytes() for x, y in zip(copies, case.inputs, strict=True))
        demand(all(same), "the kernel changed its input")

    return launches, require_right

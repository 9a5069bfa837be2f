"""Holds an answer to a speed at a real size: by the estimate, or on a Hopper by the clock."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from matmul_book.benchmark.estimating import named_arguments
from matmul_book.benchmark.results import Shape, name_shape
from matmul_book.dispatch import backends
from matmul_book.errors import Unavailable
from matmul_book.exercises.borrowing import require_own_kernel
from matmul_book.exercises.judging import UNWRITTEN, Run, Simulated, Speed, Wrong, unwritten
from matmul_book.gpu.probe import Gpu
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.layouts.hardware import HOPPER
from matmul_book.ptx.launch import Launch
from matmul_book.running import estimate
from matmul_book.running import run as run_launch
from matmul_book.simulator.run import run_blocks
from matmul_book.simulator.timing.estimate import Estimate
from matmul_book.simulator.trace import Trace

MARGIN = 1.2  # an exercise's solution is this many times its demand, and its start this far below
_TRIED = 4096, 4096, 128  # a large grid, whose blocks are soon simulated

LaunchOf = Callable[[Any, Any, Any], Launch]
Clocked = tuple[float, str] | None  # microseconds, and the card


def reaches(
    tflops: float, launch_of: LaunchOf, run: Run, praise: str, shape: Shape = (4096, 4096, 4096)
) -> Simulated:
    """`launch_of(a, b, c)`, which gave `run` on a small product, is this fast on a large one."""
    require_own_kernel(run.launch)
    flop = 2 * math.prod(shape)
    launch = launch_of(*named_arguments(None, shape, "float16").values())
    if launch.kernel.py_func.__code__ is not run.launch.kernel.py_func.__code__:
        raise _wrong(shape, "it launches another kernel")
    estimated = estimate(launch)
    _require_all_the_work(estimated, shape)
    clocked = _by_the_clock(launch_of, shape)
    found = require_speed(tflops, "TFLOP/s", flop / 1e6, name_shape(shape), estimated, clocked)
    _Product(_TRIED).try_last_block(launch_of)
    return Simulated(praise, Run(launch, run.trace), found)


def require_speed(
    demanded: float, unit: str, work: float, size: str, estimated: Estimate, clocked: Clocked
) -> Speed:
    """`work` over microseconds is a speed in this unit. The clock, if there is one, decides."""
    speed = work / (clocked[0] if clocked else estimated.microseconds)
    how = f"estimated for an {estimated.card} (usually within {estimated.usual_error:.0%})."
    words = f"about {speed:.0f} {unit}, {how} {estimated.sentence}"
    if clocked:
        words = f"{speed:.0f} {unit}, measured on the {clocked[1]}. By estimate: "
        words += estimated.sentence
    found = Speed(speed, demanded, f"Speed: {' '.join(words.split())}")
    if speed < demanded:
        slow = f"it is slower than {demanded:g} {unit} at {size}"
        raise Wrong(f"The numbers are right, but {slow}.", found)
    return found


def _wrong(shape: Shape, complaint: str) -> Wrong:
    return Wrong(f"It is right on small matrices, but at {name_shape(shape)} {complaint}.")


def _require_all_the_work(found: Estimate, shape: Shape) -> None:
    """The counts are scaled up from a few blocks, and the reads pass through a model of L2."""
    m, n, k = shape
    for share, least, complaint in (
        (found.flop / (2 * m * n * k), 0.9, "does only about {:.0%} of the multiplications"),
        ((found.dram_bytes - found.dram_read) / (2 * m * n), 0.9, "writes only about {:.0%} of C"),
        (found.dram_read / (2 * k * (m + n)), 0.6, "reads only about {:.0%} of A and B"),
    ):
        if share < least:
            raise _wrong(shape, f"it {complaint.format(share)}")


class _Product:
    """A and B are outer products, so any element of C is known at once, and exactly.

    Each row, column and step has its own pattern of signs and sizes, so a wrong tile shows.
    """

    def __init__(self, shape: Shape) -> None:
        rng = np.random.default_rng(0)
        sizes = np.array([1, -1, 0.5, -0.5], FLOAT16)
        of_rows, of_cols, of_steps = (rng.integers(4, size=side) for side in shape)
        signs = np.sign(sizes[of_steps])
        cols, total = sizes[of_cols], abs(sizes[of_steps]).sum(dtype=np.float32).astype(FLOAT16)
        self.a, self.b = np.outer(sizes, signs)[of_rows], np.outer(sizes, cols)[of_steps]
        self.shape, self.c = shape, unwritten(shape[:2], FLOAT16)
        self.right = np.outer(sizes, cols * total)[of_rows]

    def written(self) -> int:
        """How many elements of C have been written. They must all be right."""
        written = self.c.view("i2") != UNWRITTEN  # bits are compared much faster than float16s
        if (wrong := written & (self.c.view("i2") != self.right.view("i2"))).any():
            at = divmod(int(wrong.argmax()), self.shape[1])
            complaint = f"c{list(at)} is {self.c[at]:g} and should be {self.right[at]:g}"
            raise _wrong(self.shape, complaint)
        return int(np.count_nonzero(written))

    def try_last_block(self, launch_of: LaunchOf) -> None:
        """It is the one least like those of a small grid. To simulate them all takes minutes."""
        launch, trace = launch_of(self.a, self.b, self.c), Trace()
        last = launch.blocks // launch.cluster - 1
        run_blocks(launch, HOPPER, checks=False, trace=trace, only={last})
        if not self.written() and trace.operations["tensor"]:
            raise _wrong(self.shape, "its last block multiplies, and then writes nothing")


def _by_the_clock(launch_of: LaunchOf, shape: Shape) -> Clocked:
    if not has_hopper():
        return None
    product = _Product(shape)
    run_launch(launch_of(product.a, product.b, product.c), backend="gpu", debug=True)
    if missing := product.c.size - product.written():
        raise _wrong(shape, f"it leaves {missing:,} elements of C unwritten")
    return clock([launch_of(*_normal_product(shape))])


def _normal_product(shape: Shape) -> list[Any]:
    """With only a few different numbers, the clock would run faster."""
    (m, n, k), rng = shape, np.random.default_rng(0)
    sides = (m, k), (k, n), (m, n)
    return [np.resize(rng.standard_normal((61, x[1])).astype(FLOAT16), x) for x in sides]


def has_hopper() -> bool:
    try:
        return bool(backends.gpu_with(HOPPER))
    except Unavailable:
        return False


def clock(launches: list[Launch]) -> Clocked:
    """The time for them all, on NumPy's arrays; or None on a Hopper slower than an H100."""
    gpu, control = backends.gpu_with(HOPPER), configure("v4").launch(*_normal_product((4096,) * 3))
    if _microseconds([control], gpu) > MARGIN * estimate(control).microseconds:
        print(
            f"matmul_book: V4 is slower on this {gpu.name} than on an H100 with nothing else to "
            "do, so the estimate judges your speed.",
            file=sys.stderr,
        )
        return None
    return _microseconds(launches, gpu), gpu.name


def _microseconds(launches: list[Launch], gpu: Gpu) -> float:
    from matmul_book.gpu import driver, stopwatch
    from matmul_book.gpu.launch import prepare
    from matmul_book.gpu.workspace import mirrored

    with mirrored(launches, gpu, copy_back=False) as there, driver.using(gpu.ordinal):
        ready = [prepare(launch, gpu) for launch in there]

        def work() -> None:
            for launch in ready:
                launch.start(0)

        return stopwatch.microseconds([work], lambda: None, gpu, 0)[0]

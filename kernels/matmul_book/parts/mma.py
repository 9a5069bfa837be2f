"""The product of two whole tiles on the tensor cores, and the registers that it adds to."""

from typing import Any

from matmul_book.layouts.descriptors import address_field
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import WARPGROUP
from matmul_book.layouts.mma_plan import WGMMA_M, plan_mma, verify_accumulator
from matmul_book.parts.tiles import Tile
from matmul_book.parts.warpgroups import thread_in_warpgroup
from matmul_book.ptx.part import Part, part, require
from matmul_book.ptx.wgmma import pin, wgmma, wgmma_commit, wgmma_fence, wgmma_wait

__tracebackhide__ = True


class Accumulator(Part):
    """This thread's share of a float32 matrix that is spread over a warpgroup's registers.

    `bands[i]` is its registers for rows 64i to 64i + 63. `r_acc[j]` is register j of them all.
    """

    def __init__(self, bands: tuple[Any, ...]) -> None:
        self.bands = bands

    @property
    def shape(self) -> tuple[int, int]:
        return WGMMA_M * len(self.bands), len(self.bands[0]) * WARPGROUP // WGMMA_M

    def __getitem__(self, register: int) -> float:
        band, inside = divmod(register, len(self.bands[0]))
        return self.bands[band][inside]

    def position(self, register: int) -> tuple[int, int]:
        """The (row, column) of the element that this thread holds in a register."""
        band, inside = divmod(register, len(self.bands[0]))
        row, col = accumulator_position(thread_in_warpgroup(), inside)
        return band * WGMMA_M + row, col


@part
def zero_accumulator(rows: int, cols: int) -> Accumulator:
    """A matrix of zeros in this warpgroup's registers."""
    verify_accumulator(rows, cols)
    zeros = (0.0,) * (WGMMA_M * cols // WARPGROUP)
    # Unpinned, the zeros may be written again after the loop, and ptxas then serialises the wgmmas.
    return Accumulator(tuple(pin(zeros) for _ in range(rows // WGMMA_M)))


@part
def warpgroup_mma(r_acc: Accumulator, s_a: Tile, s_b: Tile) -> Accumulator:
    """Start `r_acc + s_a @ s_b`. All 128 threads call it; `warpgroup_wait` gets the result."""
    require(Accumulator, r_acc=r_acc)
    require(Tile, s_a=s_a, s_b=s_b)
    plan = plan_mma(r_acc.shape, FLOAT32, s_a.layout, s_b.layout)  # raises if wgmma cannot do it
    a, b = address_field(s_a.address), address_field(s_b.address)
    bands = [pin(registers) for registers in r_acc.bands]
    wgmma_fence()  # the threads may have touched the registers, if only to zero them
    for step in plan.steps:
        bands[step.band] = wgmma(
            bands[step.band], a + step.a, b + step.b, plan.shape, *plan.transposed
        )
    wgmma_commit()
    return Accumulator(tuple(bands))


@part
def warpgroup_wait(r_acc: Accumulator, pending: int = 0) -> Accumulator:
    """Wait until all but the `pending` newest calls of `warpgroup_mma` have finished.

    Only then may their tiles be overwritten. To read the accumulator, wait for them all.
    """
    wgmma_wait(pending)
    return Accumulator(tuple(pin(registers) for registers in r_acc.bands))

"""The online softmax (Milakov and Gimelshein, 2018): a row's weights, one tile at a time."""

import math
import operator

import numpy as np

from matmul_book.layouts.hardware import WARPGROUP
from matmul_book.parts.mma import Accumulator
from matmul_book.parts.register_tiles import RowValues
from matmul_book.ptx.arithmetic import exp2, fma, maximum, reciprocal, select
from matmul_book.ptx.part import Part, collective, part

_LOWEST = np.finfo(np.float32).min
_TINY = np.float32(2**-64)  # any other total is about 1 or more: the peak's own weight
_HUGE = np.float32(2**24)  # from here on, float32 has no fractions


class Scale(Part):
    """What scores are multiplied by, prepared on the host for `exp2`. It is positive."""

    def __init__(self, scale: float) -> None:
        if not 2.0**-100 <= scale <= 2.0**100:
            raise ValueError(f"scale must be positive, from 2**-100 to 2**100, not {scale}")
        self.base_2 = np.float32(scale * math.log2(math.e))
        self.power_of_2 = np.float32(2.0 ** math.ceil(math.log2(self.base_2)))

    def for_row(self, peak: float) -> float:
        """The factor for a row whose largest score is `peak`.

        `peak * factor` is rounded, and if it is huge, that error alone would overflow `exp2`.
        A power of 2 makes it exact. Such scores are too coarse for the change to matter.
        """
        return select(abs(peak * self.base_2) < _HUGE, self.base_2, self.power_of_2)


class OnlineSoftmax(Part):
    """What a warpgroup remembers about each row of scores. `start_softmax` makes one.

    Attributes:
        peak: The largest score so far.
        shift: What the weights' exponents are lowered by: the peak, scaled.
        total: The sum of the weights so far, in this thread's quarter of the row.
        shrink: What the latest tile's peak has multiplied all earlier weights by.
    """

    def __init__(
        self, peak: RowValues, shift: RowValues, total: RowValues, shrink: RowValues
    ) -> None:
        self.peak, self.shift, self.total, self.shrink = peak, shift, total, shrink

    @collective(WARPGROUP)
    def weigh(self, r_scores: Accumulator, scale: Scale) -> tuple["OnlineSoftmax", Accumulator]:
        """Take in a tile of scores. Returns the new state, and the tile's weights."""
        peak = self.peak.map(maximum, r_scores.row_max())
        factor = peak.map(scale.for_row)
        shift = (peak * factor).map(maximum, _LOWEST)  # finite, even if all so far is masked
        shrink = (self.shift - shift).map(exp2)
        r_weights = r_scores.map(fma, factor, -shift).map(exp2).pinned()
        total = self.total * shrink + r_weights.reduce_in_thread(operator.add)
        return OnlineSoftmax(peak, shift, total, shrink), r_weights

    @collective(WARPGROUP)
    def rescale(self, r_out: Accumulator) -> Accumulator:
        """Bring the sum of the earlier tiles' values down to the latest peak."""
        return (r_out * self.shrink).pinned()

    def totals(self) -> RowValues:
        """The sum of each whole row's weights. It is never 0, so it may be divided by."""
        return self.total.across_lanes(operator.add).map(maximum, _TINY)

    @collective(WARPGROUP)
    def finish(self, r_out: Accumulator) -> Accumulator:
        """Divide each row by the sum of its weights. A row with no weight at all stays 0."""
        return r_out * self.totals().map(reciprocal)


@part
def start_softmax(r_out: Accumulator) -> OnlineSoftmax:
    """The state before any score, for the rows of `r_out`."""
    return OnlineSoftmax(*map(r_out.row_full, (-math.inf, _LOWEST, 0.0, 1.0)))

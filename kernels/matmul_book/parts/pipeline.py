"""The ring of stages that a producer fills and consumers drain."""

from matmul_book.parts.barriers import Barrier, shared_barriers
from matmul_book.parts.warpgroups import leads_warpgroup
from matmul_book.ptx.part import Part


class Pipeline(Part):
    """Two barriers for each stage of a ring: one says "full", the other "empty".

    It keeps no position of its own. Step n uses stage `n % stages`, on lap `n // stages`, and
    each lap is one phase of that stage's barriers. Call `cuda.syncthreads()` after making it.
    """

    def __init__(self, stages: int, consumers: int) -> None:
        self.stages = stages
        self.full = shared_barriers(stages, arrivals=1)
        self.empty = shared_barriers(stages, arrivals=consumers)

    def acquire(self, step: int, nbytes: int) -> tuple[int, Barrier]:
        """Producer: wait for a free stage. Returns it, and the barrier for its loads to signal."""
        lap, stage = divmod(step, self.stages)
        self.empty[stage].wait((lap + 1) % 2)  # the lap before; on lap 0 this returns at once
        self.full[stage].arrive_and_expect(nbytes)
        return stage, self.full[stage]

    def wait(self, step: int) -> int:
        """Consumer: wait until this step's tiles have landed. Returns their stage."""
        lap, stage = divmod(step, self.stages)
        self.full[stage].wait(lap % 2)
        return stage

    def release(self, step: int) -> None:
        """Consumer: this warpgroup has finished with this step's tiles."""
        if leads_warpgroup():
            self.empty[step % self.stages].arrive()

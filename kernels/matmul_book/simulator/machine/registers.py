"""The pool through which `setmaxnreg` moves registers between warpgroups."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from matmul_book.layouts.hardware import WARPGROUP, registers_at_launch
from matmul_book.simulator.language.arrays import running

if TYPE_CHECKING:
    from matmul_book.simulator.machine.block import Block


class RegisterPool:
    def __init__(self, block: "Block") -> None:
        self.block = block
        self.free = 0

    def take(self, count: int) -> None:
        """Take `count` registers once they are free. A negative count gives some back."""
        while count > self.free:
            running().sleep(_Request(self, count))
        self.free -= count
        if count < 0:
            self.block.wake([t for t in self.block.threads if isinstance(t.waiting_on, _Request)])


@dataclass(eq=False)
class _Request:
    pool: RegisterPool
    count: int

    def explain(self) -> tuple[str, str]:
        threads = len(self.pool.block.threads)
        budget = registers_at_launch(threads) * threads // WARPGROUP
        return (
            f"for {self.count // WARPGROUP} more registers a thread, when the pool has "
            f"{self.pool.free // WARPGROUP}",
            f"the register counts of the block's {threads // WARPGROUP} warpgroups must add up to "
            f"at most {budget}, and one must shrink before another can grow",
        )

"""The multiprocessor's cycle counter."""

import itertools

from matmul_book.ptx.instruction import B32, instruction
from matmul_book.ptx.machine import Thread

_readings = itertools.count(1)


@instruction("mov.u32 $result, %clock;")
def clock(thread: Thread) -> B32:
    """The low 32 bits of a cycle count. The simulator has no time, and just counts the readings."""
    return next(_readings)

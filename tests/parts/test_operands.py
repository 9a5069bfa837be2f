"""Loops with A in registers: each is right on the card and in its machine code, or is a Race."""

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
import sass
from hardware.probes_registers import loaded
from matmul_book import parts
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts import part
from matmul_book.parts import warpgroup_mma_registers as mma
from matmul_book.parts import warpgroup_wait as wait
from support import integers, on_both

F16, STEPS = np.dtype(np.float16), 6
B = integers(16, 256)
ROW, COL = np.indices((64, 16))
device = cuda.jit(device=True)


@part
def numbers(step):
    return parts.zero_accumulator(64, 16).map_positions(
        lambda _, row, col: (row + col + step * (col + 1)) % 5
    )


@part
def words(step):
    r_x = numbers(step)
    return tuple(parts.pack(r_x[i], r_x[i + 1], F16) for i in range(0, 8, 2))


@part
def rounded(step):
    return parts.as_operand(numbers(step), F16)


@part
def bare(four):
    return parts.RegisterOperand(((four,),), TileLayout.of((64, 16), F16))


@device
def rounded_after_the_wait(r, s_b, steps):
    for step in range(steps):
        r_x = numbers(step)
        r = wait(r)
        r = mma(r, parts.as_operand(r_x, F16), s_b)
    return r


@device
def copied_after_the_wait(r, s_b, steps):
    for step in range(steps):
        four = words(step)
        r = wait(r)
        r = mma(r, parts.words_as_operand(four, F16), s_b)
    return r


@device
def written_out_twice(r, s_b, steps):
    for step in range(0, steps, 2):
        r = wait(mma(r, rounded(step), s_b), 1)
        r = wait(mma(r, parts.words_as_operand(words(step + 1), F16), s_b), 1)
    return r


@part
def unrolled(r, s_b, first, count, pending):
    for i in range(count):
        r = wait(mma(r, rounded(first + i), s_b), pending)
    return r


@device
def three_with_two_pending(r, s_b, steps):
    for step in range(0, steps, 3):
        r = unrolled(r, s_b, step, 3, 2)
    return r


@device
def made_a_turn_ahead(r, s_b, steps):
    r_a = rounded(0)
    for step in range(steps):
        r_next = rounded(step + 1)
        r, r_a = wait(mma(r, r_a, s_b)), r_next
    return r


@device
def bare_and_waited_for(r, s_b, steps):
    for step in range(steps):
        r = wait(mma(r, bare(words(step)), s_b))
    return r


@device
def dead_before_its_wait(r, s_b, steps):
    """The arithmetic in between would be glad of A's registers."""
    r_other = numbers(steps)
    for step in range(steps):
        r_other = r_other * numbers(step) - r_other.row_max()
        r = mma(wait(r), rounded(step), s_b)
    return wait(r) + parts.select(r_other.row_sum()[0] == 0.3, 1.0, 0.0)


@device
def lagging(r, s_b, steps):
    for step in range(steps):
        r = wait(mma(r, rounded(step), s_b), 1)
    return r


@device
def rounded_before_the_wait(r, s_b, steps):
    for step in range(steps):
        r_a = rounded(step)
        r = mma(wait(r), r_a, s_b)
    return r


@device
def rounded_in_flight(r, s_b, steps):
    r_a = rounded(0)
    for step in range(steps):
        r = mma(r, r_a, s_b)
        r_a = rounded(step + 1)
        r = wait(r)
    return r


@device
def two_with_two_pending(r, s_b, steps):
    for step in range(0, steps, 2):
        r = unrolled(r, s_b, step, 2, 2)
    return r


@device
def one_operand_for_two_products(r, s_b, steps):
    for step in range(steps):
        r_a = rounded(step)
        r = wait(mma(r, r_a, s_b) if step % 2 else mma(r, r_a, s_b), 1)  # noqa: RUF034
    return r


@device
def swapped(r, s_b, steps):
    r_a, r_other = rounded(0), rounded(1)
    for _ in range(steps):
        r, r_a, r_other = mma(wait(r), r_a, s_b), r_other, r_a
    return r


@device
def bare_and_lagging(r, s_b, steps):
    for step in range(steps):
        r = wait(mma(r, bare(words(step)), s_b), 1)
    return r


@device
def bare_before_the_wait(r, s_b, steps):
    for step in range(steps):
        four = words(step)
        r = mma(wait(r), bare(four), s_b)
    return r


@part
def lagging_in_a_part(r, s_b, steps):
    def turn(state):
        return wait(mma(state[0], rounded(state[1]), s_b), 1), state[1] + 1

    return parts.repeat(steps, turn, (r, 0))[0]


def restarting_the_accumulator(pending):
    @device
    def loop(r, s_b, steps):
        r_a = rounded(0)
        for step in range(steps):
            r = wait(mma(parts.zero_accumulator(64, 256) + step, r_a, s_b), pending)
        return r

    return loop


@device
def one_operand_throughout(r, s_b, steps):
    r_a = rounded(steps)
    for _ in range(steps):
        r = wait(mma(r, r_a, s_b), 1)
    return r


SAFE = [
    rounded_after_the_wait,
    copied_after_the_wait,
    written_out_twice,
    three_with_two_pending,
    made_a_turn_ahead,
    bare_and_waited_for,
    dead_before_its_wait,
    one_operand_throughout,
]
UNSAFE = [
    lagging,
    rounded_before_the_wait,
    rounded_in_flight,
    two_with_two_pending,
    one_operand_for_two_products,
    swapped,
    bare_and_lagging,
    bare_before_the_wait,
    lagging_in_a_part,
]


def name_of(loop):
    return getattr(loop, "py_func", loop).__name__


def launch_of(loop, c):
    @cuda.jit
    def kernel(g_b, g_c, steps):
        r = loop(parts.zero_accumulator(64, 256), loaded(g_b), steps)
        parts.store_direct(g_c, 0, 0, wait(r).columns(7, 32))

    return mb.Launch(kernel, 1, 128, (parts.TensorMap(B, B.shape), c, STEPS))


def wanted(loop):
    steps = [STEPS] * STEPS if loop is one_operand_throughout else range(STEPS)
    return sum((ROW + COL + step * (COL + 1)) % 5 for step in steps) @ B[:, -32:]


@on_both
@pytest.mark.parametrize("loop", SAFE, ids=name_of)
def test_a_safe_loop_is_right(loop, backend):
    """The first two are what the diagnosis advises."""
    c = np.zeros((64, 32), F16)
    mb.run(launch_of(loop, c), backend=backend)
    np.testing.assert_array_equal(c, wanted(loop))


@pytest.mark.parametrize("loop", UNSAFE, ids=name_of)
def test_an_a_overwritten_in_flight_is_a_race(loop):
    with pytest.raises(mb.Race, match=r"(?s)A's registers are written again.*Fix: a loop uses"):
        mb.simulate(launch_of(loop, np.zeros((64, 32), F16)))


@pytest.mark.not_quick
def test_so_is_an_accumulator():
    c = np.zeros((64, 32), F16)
    with pytest.raises(mb.Race, match=r"(?s)an accumulator is given new numbers.*none pending"):
        mb.simulate(launch_of(restarting_the_accumulator(pending=1), c))
    mb.simulate(launch_of(restarting_the_accumulator(pending=0), c))
    np.testing.assert_array_equal(c, (ROW + COL) % 5 @ B[:, -32:] + STEPS - 1)


@pytest.mark.compiler
@pytest.mark.parametrize(
    "loop", [rounded_after_the_wait, copied_after_the_wait, lagging], ids=name_of
)
def test_the_machine_code_agrees_with_the_simulator(loop):
    report = mb.compile_report(launch_of(loop, np.zeros((64, 32), F16)))
    assert report.warnings == ()
    assert bool(sass.hazards(report.cubin)) == (loop in UNSAFE)

"""The exercises on what the compiler makes of a kernel."""

import dis
import re
from typing import Any

import numpy as np
from numba import cuda

from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import Simulated, Wrong, demand, expect, produces, shuffled
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.parts import Launch
from matmul_book.ptx.instruction import B32, Instruction
from matmul_book.ptx.origins import is_readers
from matmul_book.ptx.reach import Reach
from matmul_book.running import simulate

_DIVISIONS = {"%", "/", "//"}


def narrow_store(answer: Any) -> str:
    @cuda.jit
    def kernel(g_x: Any) -> None:
        g_x[2] = g_x[0] * g_x[1] // 2

    x = np.array([30, 20, 0], np.uint8)
    simulate(Launch(kernel, 1, 1, (x,)))
    mistakes = {
        300: "That is the value in the register. Can a uint8 hold it?",
        255: "A store does not saturate: it keeps the low bits.",
        88: "That is the product's low byte, and it has still to be halved.",
        0: "The kernel does store to that element.",
    }
    otherwise = "Work it out in a wide register, and then keep what a byte can."
    expect(answer, x[2], mistakes, otherwise)
    return "The product is 600 in a wide register, half is 300, and the store keeps 300 - 256."


def no_remainder(kernel: Any) -> Simulated:
    do_without(kernel, "mod", "fmod", "remainder", "divmod", "floor_divide")
    for n, first, count in (5, 3, 13), (7, 6, 2), (4, 0, 4), (1, 0, 3), (6, 2, 0):
        x = shuffled(n)

        def launch_of(x: Any, out: Any, numbers: tuple[int, int] = (first, count)) -> Launch:
            return Launch(kernel, 1, 1, (x, *numbers, out))

        want = x.take(range(first, first + count), mode="wrap").sum(keepdims=True)
        run = produces(want, launch_of, x, seeds=[0])
    for function in filter(is_readers, Reach(kernel).functions):
        divides = _DIVISIONS & {x.argrepr.rstrip("=") for x in dis.get_instructions(function)}
        demand(not divides, "it still divides")
    return Simulated("A comparison and a select now do the work of a division.", run)


def part_instructions(answer: Any) -> str:
    mistakes = {
        1: "A part's loop is unrolled, so the kernel gets an instruction for each call made in it.",
        7: "The `if` is on a constant, so it is settled while compiling, and leaves no branch.",
        4: "See which values of `i` pass the test.",
    }
    otherwise = "Run the part's Python in your head, and count the calls of `reverse_bits`."
    expect(answer, sum(i % 2 for i in range(7)), mistakes, otherwise)
    return "The loop and the `if` ran while compiling. Three additions and three `brev`s are left."


def popcount(function: Any) -> Simulated:
    if not isinstance(spec := getattr(function, "instruction", None), Instruction):
        raise Wrong("The answer should be a function with @instruction above it.")

    @cuda.jit
    def kernel(g_x: Any, g_out: Any) -> None:
        g_out[cuda.threadIdx.x] = function(g_x[cuda.threadIdx.x])

    x = np.array([0, 7, 256, -1, 0x50F0_0A00, -(2**31), -6], np.int32)
    want = np.array([bits.bit_count() for bits in x.view(np.uint32).tolist()], FLOAT32)
    run = produces(want, lambda *arrays: Launch(kernel, 1, len(x), arrays), x)

    # The simulator runs only the model, so the text is read here.
    (name, operand), *_ = spec.operands.items()
    text = re.sub(r"//.*|[{}]", "", spec.text).strip()
    found = re.fullmatch(r"popc\.b32\s+\$(\w+)\s*,\s*\$(\w+)\s*;", text)
    demand(found, "its PTX should be one popc.b32, with two $operands and a semicolon")
    demand(
        found and found.groups() == ("result", name),
        f"its PTX should write `$result` and read the model's argument, which is called `{name}`",
    )
    (word,) = vars(B32)["__metadata__"]
    demand(operand == spec.result == word, "its argument and its result should be marked B32")
    return Simulated("One definition now serves the compiler and the simulator.", run)

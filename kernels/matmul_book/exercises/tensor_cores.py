"""The exercises on wgmma and V1."""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import cuda

from matmul_book import parts
from matmul_book.exercises.borrowing import do_without, require_own_part
from matmul_book.exercises.judging import (
    Simulated,
    Wrong,
    demand,
    expect,
    integers,
    launcher,
    launches_product,
    multiplies,
    multiplies_one_tile,
    produces,
)
from matmul_book.exercises.speed import reaches
from matmul_book.ladder.versions import configure
from matmul_book.layouts.arithmetic import ceil_div, round_up
from matmul_book.layouts.descriptors import Descriptor
from matmul_book.layouts.dtypes import FLOAT16, FLOAT32
from matmul_book.layouts.mma_plan import plan_mma
from matmul_book.layouts.tiles import TileLayout
from matmul_book.ptx.bytecode import names_in


def v1_cycles(answer: Any) -> str:
    load, product, steps = 1500, 2 * 128 * 256 * 128 // 4096, 4096 // 128
    block, tiles = steps * (load + product), (4096 // 128) * (4096 // 256)
    waves = ceil_div(tiles, 132)
    mistakes = {
        load + product: "That is one step. How many has a block, and how many waves are there?",
        block: "That is one block. There are more tiles than multiprocessors.",
        (waves - 1) * block: "That leaves out the last wave, which is not full.",
        block * tiles / 132: "A last wave that is not full takes as long as the others.",
        waves * steps * product: "That is the products alone. In V1, each waits for its load.",
        waves * steps * (load + product // 2): "A multiply-add is two operations.",
    }
    otherwise = "Multiply the cycles in a step, the steps in a block, and the waves."
    expect(answer, waves * block, mistakes, otherwise)
    return (
        f"{waves} waves of {steps} steps, each {load:,} + {product:,} cycles. At 1.8 GHz that "
        f"would be {2 * 4096**3 * 1.8 / (waves * block) / 1e3:.0f} TFLOP/s."
    )


def count_wgmmas(answer: Any) -> str:
    a, b = TileLayout.of((64, 128), FLOAT16), TileLayout.of((128, 256), FLOAT16)
    mistakes = {
        1: "One wgmma can cover all of M and N here, but not all of K.",
        2: "A panel's lines are 64 elements long, but one wgmma takes less of K than that.",
        4: "See how far one wgmma reaches along K with 16-bit numbers. It needs no help along N.",
        16: "One wgmma can be as wide as this whole tile.",
        32: "One wgmma can be as wide as this whole tile.",
        1024: "That counts a warp's small mma.syncs. A wgmma is far larger.",
    }
    otherwise = "Divide each of M, N and K by the most that one wgmma covers."
    expect(answer, len(plan_mma((64, 256), FLOAT32, a, b).steps), mistakes, otherwise)
    return "One instruction covers all 64×256, and 16 of the 128 along K."


def derive_descriptor(answer: Any) -> str:
    do_without(answer, Descriptor, plan_mma)
    advice = {
        "swizzle": "Its codes are 1, 2 and 3 for 128, 64 and 32 bytes.",
        "address": "It is where row k of the first panel starts, stored in units of 16 bytes.",
        "stride": "It is the distance from one line to the eighth after it.",
        "leading": "It is the size of a panel, which has a line for every row of the tile.",
    }
    for address, rows, swizzle, k in (
        (1024, 64, 128, 0),
        (3072, 48, 128, 32),
        (34_816, 128, 64, 80),
        (197_632, 32, 32, 16),
    ):
        layout = TileLayout.of((rows, 256), FLOAT16, "C", swizzle)
        want = replace(Descriptor.of(layout, k_major=False), address=address + layout.offset(k, 0))
        case = f"For {address=}, {rows=}, {swizzle=} and {k=}"
        if not isinstance(bits := answer(address, rows, swizzle, k), int | np.integer):
            raise Wrong(f"A descriptor is one integer, and yours gives {bits!r}.")
        got = Descriptor.decode(int(bits))
        for name, words in advice.items():
            if (mine := getattr(got, name)) != getattr(want, name):
                raise Wrong(f"{case}, your {name} field stands for {mine:,} bytes. {words}")
        if stray := int(bits) ^ want.encode():
            raise Wrong(f"{case}, the four fields are right, but bits {stray:#x} are set too.")
    return "Those are the very bits that `warpgroup_mma` gives to wgmma."


def side_by_side(kernel: Any) -> Simulated:
    for k in 24, 104:
        run = multiplies_one_tile(kernel, 256, 32, 64, k)
    workers = {event.warpgroup for event in run.events("wgmma")}
    demand(len(workers) == 2, "each warpgroup should multiply its own half")
    once = 2 * (64 + 64) * round_up(k, 32)
    demand(run.trace.bytes["global_read"] <= once, "the warpgroups should share one load of A")
    return Simulated("Load, wait, multiply, wait: that is a mainloop of your own.", run)


def bare_product(product: Any) -> Simulated:
    require_own_part(product, parts)

    @parts.part
    def accumulator(g_a: Any, g_b: Any) -> parts.Accumulator:
        yours = product(g_a, g_b)  # a diagnosis names its memory after this variable
        if not hasattr(yours, "__len__") or len(yours) != 32:
            raise Wrong("The part should return this thread's 32 registers.")
        return parts.Accumulator((yours,))

    @cuda.jit
    def kernel(g_a: Any, g_b: Any, g_c: Any) -> None:
        parts.store_direct(g_c, 0, 0, accumulator(g_a, g_b))

    a, b = integers((2, 64, 64))
    run = produces(a @ b, launcher(kernel, 1, 128, a.shape, b.shape), a, b, seeds=range(2))
    run.require_tensor_cores()
    return Simulated("Nothing stood between you and the hardware. The rest is bookkeeping.", run)


def v1_loop(kernel: Any) -> Simulated:
    version = configure("v1", tile_n=16, tile_k=32)
    # The V1 in "When it goes wrong" is written for one column of tiles, and never asks for y.
    one_column = hasattr(kernel, "py_func") and not (
        {"y", "grid"} & names_in(kernel.py_func.__code__)
    )
    run = multiplies(kernel, version, (120, 16, 88), (136, 16 if one_column else 24, 40))
    scope = ", for one column of tiles" if one_column else ""
    return Simulated(f"Load, wait, multiply, wait: that is V1{scope}.", run)


def faster_v1(launch_of: Any) -> Simulated:
    run = launches_product(launch_of, (136, 72, 8), (56, 24, 296))
    return reaches(340, launch_of, run, "Each wait for memory now buys far more arithmetic.")

"""The exercises on tensor memory and the Blackwell ladder."""

from itertools import groupby
from typing import Any

from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import (
    Simulated,
    demand,
    expect,
    integers,
    launcher,
    multiplies,
    produces,
)
from matmul_book.ladder.versions import configure
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.layouts.tensor_memory import COLUMNS, TmemLayout
from matmul_book.parts import TmemPipeline, epilogues, tensor_memory

_SMALL = {"tile_n": 32, "tile_k": 16}


def allocated_columns(answer: Any) -> str:
    mistakes = {
        (144, 3): "An allocation cannot have just any number of columns.",
        (160, 3): "Being a multiple of 32 is not enough.",
        (128, 4): "The 128 rows go along the lanes. It is N that needs columns.",
    }
    columns = TmemLayout(128, 144).columns
    expect(answer, (columns, COLUMNS // columns), mistakes, "Which sizes can an allocation have?")
    return "144 is rounded up to 256, so nearly half of what the block holds goes to waste."


def accumulators_in_tensor_memory(answer: Any) -> str:
    mistakes = {
        4: "That is an allocation for each, rounded up. Here they share one.",
        6: "The last of those would not fit whole.",
        512 / 96: "Only whole accumulators count.",
        10: "A cell of tensor memory has 32 bits, and holds one float32.",
    }
    otherwise = "How many columns has tensor memory, and how many does one accumulator take?"
    expect(answer, COLUMNS // 96, mistakes, otherwise)
    return "They take 480 columns of one allocation of 512. Apart, each would be rounded up to 128."


def row_sums(kernel: Any) -> Simulated:
    do_without(kernel, "read", tensor_memory.rounded_pairs)
    a, b = integers((128, 16)), integers((16, 32))
    launch_of = launcher(kernel, 1, 128, a.shape, b.shape)
    run = produces((a.astype(FLOAT32) @ b).sum(axis=1), launch_of, a, b, seeds=range(2))
    run.require_tensor_cores()
    return Simulated("Each thread had a whole row, so no thread needed another's help.", run)


def b1_bugs(kernel: Any) -> Simulated:
    reason = "The first product overwrites, the tensor cores say when, and the columns go back."
    return Simulated(reason, multiplies(kernel, configure("b1", **_SMALL), (100, 24, 40)))


def issuer(kernel: Any) -> Simulated:
    run = multiplies(kernel, configure("b2", stages=3, **_SMALL), (100, 24, 104))
    pairs = [target.partition(" into ")[0].split(" @ ") for target in run.targets("tcgen05.mma")]
    stages = [len(set(ring)) for ring in zip(*pairs, strict=True)]
    demand(stages == [2, 3], "A should go round a ring of two stages, and B round one of three")
    own = {x.target for x in run.events("arrive") if x.warpgroup is not None}
    demand(own <= run.targets("expect"), "the tensor cores should do the releasing, by a commit")
    return Simulated("Each product took a stage of both rings, and commits gave them back.", run)


def late_release(kernel: Any) -> Simulated:
    run = multiplies(kernel, configure("b2", stages=2, **_SMALL), (100, 24, 72))
    demand(len(run.targets("tcgen05.mma")) > 1, "only one stage of the ring was used")
    return Simulated("Only the tensor cores know when they have finished with a stage.", run)


def tmem_slices(kernel: Any) -> Simulated:
    do_without(kernel, epilogues.store_staged, epilogues.start_stores, epilogues.send_slice)
    a, b = integers((128, 16)), integers((16, 48))
    launch_of = launcher(kernel, 1, 128, a.shape, b.shape, (128, 16))
    run = produces(a @ b, launch_of, a, b, seeds=range(2))
    run.require_tensor_cores()
    demand(len(run.targets("store")) == 1, "all three slices should go through the one buffer")
    return Simulated("Three slices went through one buffer, each after the last had left.", run)


def two_accumulators(kernel: Any) -> Simulated:
    do_without(kernel, TmemPipeline)
    run = multiplies(kernel, configure("b5", stages=2, blocks=1, **_SMALL), (100, 152, 40))
    filled = groupby(x.target.partition(" into ")[2] for x in run.events("tcgen05.mma"))
    demand(len(list(filled)) == 5, "the tiles should take the two accumulators in turn")
    reason = "The tensor cores filled each accumulator in turn, and the epilogue gave it back."
    return Simulated(reason, run)

"""The exercises on rings of stages."""

from collections import Counter
from typing import Any

from numba import cuda

from matmul_book import parts
from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import (
    Run,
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
from matmul_book.layouts.arithmetic import ceil_div

_WENT_ROUND = "The ring went round more than twice, with no race and no deadlock."


def stage_and_parity(answer: Any) -> str:
    lap, stage = divmod(13, 5)
    mistakes = {
        (3, 1): "The stage is right. The parity follows the lap, counted from 0, and not the step.",
        (3, 2): "That is the stage and the lap. A parity is 0 or 1.",
        (2, 0): "Steps and stages are both counted from 0.",
        (2, 3): "That is the lap and the stage. Give the stage, and then the lap's parity.",
        (1, 1): "That is a ring of four stages.",
    }
    otherwise = "Find how many whole laps come before this step, and what is left over."
    expect(answer, (stage, lap % 2), mistakes, otherwise)
    return "13 is two laps and three stages, and lap 2 is even."


def ring_length(answer: Any) -> str:
    stages = tuple(1 + ceil_div(1300, 2 * 128 * n * 64 // 4096) for n in (256, 128))
    mistakes = {
        (2, 3): "Count both the loads in flight, rounded up, and the stage being multiplied.",
        (4, 7): "A multiply-add is two operations, so a product takes twice as long as that.",
        (2, 2): "Double buffering hides a load only if one product outlasts it.",
    }
    otherwise = "How many products does it take to outlast one load?"
    expect(answer, stages, mistakes, otherwise)
    return "Products take 1,024 and 512 cycles, so two or three loads must be in flight."


def double_buffering(kernel: Any) -> Simulated:
    for k in 16, 48, 88:
        run, steps = multiplies_one_tile(kernel, 128, 16, 32, k), ceil_div(k, 16)
        full, so_far = run.targets("expect"), Counter[str]()
        for event in run.events("load", "wait", "wgmma"):
            if event.kind == "wgmma":  # a step is two loads, a wait for them, and one wgmma
                step = so_far["wgmma"]
                started = so_far["load"] >= 2 * min(step + 2, steps)
                demand(started, f"step {step} is multiplied before step {step + 1}'s loads start")
                demand(so_far["wait"] <= step + 1, f"step {step} waits for step {step + 1}'s loads")
            so_far[event.kind] += event.kind != "wait" or event.target in full
    return Simulated("Each load now runs underneath the product before it.", run)


def own_pipeline(ring: Any) -> Simulated:
    if parts.Part not in getattr(ring, "__mro__", ()):
        raise Wrong("The answer should be a class that derives from parts.Part.")
    do_without(ring, parts.Pipeline, parts.ClusterPipeline, parts.TmemPipeline)
    for stages, consumers in (3, 2), (4, 1):
        run = _multiplies_through(ring, stages, consumers)
        run.require_ring(stages)
    return Simulated(_WENT_ROUND, run)


def _multiplies_through(ring: Any, stages: int, consumers: int) -> Run:
    @cuda.jit
    def kernel(g_a: Any, g_b: Any, g_c: Any) -> None:
        s_a, s_b = parts.shared_tiles(g_a, stages), parts.shared_tiles(g_b, stages)
        pipe = ring(stages, consumers)
        cuda.syncthreads()
        steps, warpgroup = g_a.shape[1] // 16, parts.warpgroup_index()
        if warpgroup < consumers:
            r_acc, stage, parity = parts.zero_accumulator(64, 16), 0, 0
            for _ in range(steps):
                pipe.consumer_wait(stage, parity)
                r_acc = parts.warpgroup_mma(r_acc, s_a[stage].strip(warpgroup, 64), s_b[stage])
                r_acc = parts.warpgroup_wait(r_acc)
                pipe.consumer_release(stage)
                stage, parity = pipe.advance(stage, parity)
            parts.store_direct(g_c, 64 * warpgroup, 0, r_acc)
        elif parts.leads_warpgroup():
            stage, parity = 0, 1
            for step in range(steps):
                full = pipe.producer_acquire(stage, parity, s_a[0].nbytes + s_b[0].nbytes)
                parts.tma_load(s_a[stage], g_a, 0, 16 * step, full)
                parts.tma_load(s_b[stage], g_b, 16 * step, 0, full)
                stage, parity = pipe.advance(stage, parity)

    a, b = integers((64 * consumers, 144)), integers((144, 16))
    launch_of = launcher(kernel, 1, 128 * (consumers + 1), (len(a), 16), (16, 16))
    return produces(a @ b, launch_of, a, b, seeds=range(consumers))


def consumer(kernel: Any) -> Simulated:
    version = configure("v2", tile_n=32, tile_k=16, stages=3)
    run = multiplies(kernel, version, (120, 24, 72), (128, 32, 128))  # the exercise has one tile
    run.require_ring(3)
    return Simulated(_WENT_ROUND, run)


def faster_ring(launch_of: Any) -> Simulated:
    run = launches_product(launch_of, (136, 24, 8), (56, 24, 552))
    return reaches(520, launch_of, run, "Enough bytes are in flight to hide their journey.")

"""What one block did when: the ladder's own kernels, with clock readings edited in."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from matmul_book.benchmark.results import Shape
from matmul_book.checking import check
from matmul_book.editing import sources_of, with_sources
from matmul_book.ladder.versions import Version, configure
from matmul_book.layouts.dtypes import BFLOAT16
from matmul_book.running import run

START, ISSUED, LANDED, MULTIPLYING, WAITED, STORING, STORED = range(7)
SHAPE = (4096, 4096, 640)

_STAMP = """
from matmul_book.ptx.clock import clock

@cuda.jit(device=True)
def stamp(g_clock, event, step):
    if cuda.threadIdx.x % 32 == 0:
        block = cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x
        g_clock[block, cuda.threadIdx.x // 32, event, step] = clock()

@cuda.jit
def kernel(g_clock, """

# Consumers see a stage only when they need it, so an idle warp watches the stages land.
# It releases them as a consumer would, so that the ring cannot lap it.
_WATCHER = f"""
        if cuda.threadIdx.x % 128 == 32:
            for step in range(steps):
                pipe.wait(step)
                stamp(g_clock, {LANDED}, step)
                pipe.empty[step % cfg.stages].arrive()"""
_WATCHER_WARP = 1


def instrument(version: Version) -> Version:
    """`version`, with a kernel that takes an array for its clock readings as its first argument."""
    sources = sources_of(version)
    text = sources[version.module.__name__]

    def insert(line: str, before: int | None, after: int | None, step: str = "step") -> None:
        nonlocal text
        calls = [f"\\1stamp(g_clock, {x}, {step})\n" * (x is not None) for x in (before, after)]
        text, count = re.subn(
            rf"(?m)^( +)({line}.*\n)", rf"{calls[0]}\1\2{calls[1]}", text, count=1
        )
        if not count:
            raise ValueError(f"cannot time {version.label}: its kernel has no line like {line!r}")

    insert(r"steps = ", START, None, "0")
    insert(r"tma_load\(", ISSUED, None)
    insert(r"r_acc = warpgroup_mma\(", MULTIPLYING, None)
    insert(r"r_acc = warpgroup_wait\(", None, WAITED)
    insert(r"store_\w+\(g_c", STORING, STORED, "0")
    if "Pipeline" in text:
        text = re.sub(r"(?m)^( +shrink_registers\(.*)$", rf"\1{_WATCHER}", text)
        text = text.replace("cfg.stages, cfg.consumers)", "cfg.stages, cfg.consumers + 1)")
    else:
        insert(r"full\.wait\(", None, LANDED)
    text = text.replace("\n@cuda.jit\ndef kernel(", _STAMP).replace(
        "(g_a, g_b,", "(None, g_a, g_b,"
    )
    return with_sources(version, sources | {version.module.__name__: text})


def measure(
    version: str | Version, shape: Shape = SHAPE, backend: str = "gpu"
) -> list[dict[str, Any]]:
    """The loads, products and epilogues of one typical block, in cycles from its start.

    The block is the one of median length. Each row has `lane`, `kind`, `step`, `start` and `end`.
    """
    chosen, (m, n, k) = configure(version), shape
    cfg: Any = chosen.cfg
    if not chosen.uses_tma:
        raise ValueError(f"{chosen.name} has no loads and products to tell apart: choose v1 to v4")
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(side, np.float32).astype(BFLOAT16) for side in ((m, k), (k, n)))
    c, steps = np.zeros((m, n), BFLOAT16), cfg.steps(k)
    launch = instrument(chosen).launch(a, b, c)
    readings = np.zeros((launch.blocks, launch.threads // 32, STORED + 1, steps), np.int32)
    for _ in range(2 if backend == "gpu" else 1):  # the first run warms the card up
        run(replace(launch, args=(readings, *launch.args[1:])), backend=backend)
    check(c[:256], a[:256], b)
    cycles = readings - readings[:, :1, START : START + 1, :1]  # int32, so a wrap cancels
    typical = cycles[np.argsort(cycles[:, 0, STORED, 0])[launch.blocks // 2]].tolist()
    lag = getattr(cfg, "lag", None)
    loader = 0 if lag is None else 4 * cfg.consumers
    watcher = 0 if lag is None else loader + _WATCHER_WARP
    spans = [
        ("TMA", "load", s, typical[loader][ISSUED][s], typical[watcher][LANDED][s])
        for s in range(steps)
    ]
    for consumer in range(cfg.consumers):
        mine, lane = typical[4 * consumer], f"warpgroup {consumer}"
        done = (mine[WAITED] + mine[STORING][:1])[lag or 0 :]  # a wait ends the product `lag` back
        for s in range(steps):
            start = max(mine[MULTIPLYING][s], done[s - 1] if s else 0)
            spans.append((lane, "multiply", s, start, done[s]))
        spans.append((lane, "store", 0, mine[STORING][0], mine[STORED][0]))
    run_of = {"version": chosen.label, "shape": list(shape)}
    keys = "lane", "kind", "step", "start", "end"
    return [run_of | dict(zip(keys, span, strict=True)) for span in spans]

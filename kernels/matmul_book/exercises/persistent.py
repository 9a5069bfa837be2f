"""The exercises on persistent blocks and clusters."""

from dataclasses import replace
from typing import Any

import numpy as np

from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import (
    Simulated,
    Wrong,
    as_numbers,
    demand,
    expect,
    integers,
    launcher,
    produces,
    shuffled,
)
from matmul_book.exercises.speed import reaches
from matmul_book.ladder.versions import configure
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import FLOAT16
from matmul_book.parts import ClusterPipeline, Launch, StagedTiling, TensorMap


def ring_runs_on(answer: Any) -> str:
    cfg: Any = configure("v5").cfg
    lap, stage = divmod(2 * cfg.steps(400), cfg.stages)
    mistakes = {
        (0, 0): "That is where V4 would start. V5's ring runs on from one tile into the next.",
        (0, 1): "64 does not divide 400, and the ragged last step takes a stage too.",
        (1, 1): "That is after three tiles. How many come before the third?",
        (3, 1): "That is after one tile. How many come before the third?",
        (2, 3): "That is the stage and the lap. A parity is 0 or 1.",
    }
    expect(answer, (stage, lap % 2), mistakes, "Count the earlier tiles' steps, then the laps.")
    return "Two tiles of 7 steps make 14: three laps and two stages, and lap 3 is odd."


def deal_tiles(deal: Any) -> str:
    for tiles, room in (28, 6), (288, 132), (512, 132), (5, 132), (264, 132), (133, 132):
        shares, rounds = [list(share) for share in deal(tiles, room)], ceil_div(tiles, room)
        if sorted(tile for share in shares for tile in share) != list(range(tiles)):
            why = "every tile from 0 on must go to exactly one block"
        elif len(shares) > room:
            why = f"you launch {len(shares)} blocks, and they cannot all run at once"
        elif (longest := max(map(len, shares))) > rounds:
            why = f"a block takes {longest} tiles, and {rounds} rounds are enough"
        elif len(shares) > ceil_div(tiles, rounds):
            why = f"you launch {len(shares)} blocks, and fewer would finish as soon"
        elif any(x // len(shares) != i for share in shares for i, x in enumerate(share)):
            why = "the tiles of one round should be neighbours, so that they share what is in L2"
        else:
            continue
        raise Wrong(f"With {tiles} tiles and {room} multiprocessors, {why}.")
    return "288 tiles take three rounds whether there are 96 blocks or 132."


def persistent_triangle(kernel: Any) -> Simulated:
    a, b = np.tril(integers((320, 320))), integers((320, 8))
    run = produces(a @ b, launcher(kernel, 2, 160, (64, 64), (64, 8)), a, b, seeds=[0])
    needed = sum(range(1, 6)) * 64 * (64 + 8) * a.itemsize
    demand(run.trace.bytes["global_read"] <= needed, "it loads tiles that hold only zeros")
    run.require_tensor_cores()
    workers = {event.block for event in run.events("wgmma")}
    demand(len(workers) == 2, "one block did all the work")
    demand(len(run.targets("wgmma")) > 1, "only one stage of the ring was used")
    return Simulated("Tiles of five different lengths went through two rings.", run)


def short_k(kernel: Any) -> Simulated:
    def launch_of(a: Any, b: Any, c: Any) -> Launch:
        return replace(configure("v5").launch(a, b, c), kernel=kernel)

    a, b = np.sign(integers((136, 136))), integers((136, 264))  # signs keep the sums exact
    run = produces(a @ b, lambda *x: replace(launch_of(*x), grid=3), a, b, seeds=[0])
    run.require_tensor_cores()
    praise = "Every block has its share, and loads its next tile while it stores this one."
    return reaches(390, launch_of, run, praise, shape=(8192, 8192, 256))


def cluster_bytes(answer: Any) -> str:
    cfg: Any = configure("v6", cluster=4).cfg
    a = TensorMap(np.empty((8, 8), FLOAT16), (cfg.tile_m, cfg.tile_k)).layout.nbytes
    mistakes = {
        (24_576, 24_576): "The barrier also counts the bytes that other blocks send here.",
        (49_152, 49_152): "That is a block by itself. In a cluster they share the fetching of B.",
        (12_288, 49_152): "Only B is shared. Each block has other rows of A.",
        (32_768, 49_152): "That is a cluster of two.",
        (12_288, 24_576): "That counts elements, and a bfloat16 has two bytes.",
    }
    right = a + (cfg.step_bytes - a) // cfg.cluster, cfg.step_bytes
    expect(answer, right, mistakes, "Size both tiles. Who fetches each, and where does it land?")
    return "It fetches its own A and a quarter of B, but all of B lands in it."


def multicast_masks(masks: Any) -> str:
    for rows, cols in (2, 2), (2, 1), (4, 2), (1, 4), (2, 3):
        ranks = np.arange(rows * cols).reshape(cols, rows).T
        for (row, col), rank in np.ndenumerate(ranks):
            want = tuple(int(sum(1 << peers)) for peers in (ranks[row], ranks[:, col]))
            got = as_numbers(masks(int(rank), rows, cols), 2)
            if got == want:
                continue
            which = int(got[0] == want[0])
            if got[::-1] == want:
                why = "Blocks side by side have the same rows of C. Which operand is that?"
            elif got[which] == want[which] - 2**rank:
                why = "A block must receive its own share too."
            else:
                why = f"Set bit r for each rank r in this block's {('row', 'column')[which]}."
            raise Wrong(
                f"In a cluster of {rows}×{cols}, rank {rank} is in row {row} and column {col}. "
                f"Your mask for {'AB'[which]} is {int(got[which]):#b}. {why}"
            )
    return "A goes along a row of the cluster, and B down a column."


def release_to_peers(kernel: Any) -> Simulated:
    do_without(kernel, ClusterPipeline)

    def launch_of(x: Any, out: Any) -> Launch:
        return Launch(kernel, 2, 32, (TensorMap(x, (16, 32), shared_by=2), out), cluster=2)

    x = shuffled(64, 32)
    sums = x.reshape(4, 16, 32).sum(axis=1)
    run = produces(np.stack([sums, sums]), launch_of, x.astype(FLOAT16), seeds=[0])
    demand(len(run.targets("multicast")) == 1, "the tiles must come by multicast, to one buffer")
    meetings = sum(x.block == 0 and "cluster" in x.target for x in run.events("sync"))
    demand(meetings <= 2, "the whole cluster meets in every step. An mbarrier can do that job")
    return Simulated("Neither block refilled the tile until both had finished with it.", run)


def shared_a(kernel: Any) -> Simulated:
    cfg = StagedTiling()

    def launch_of(a: Any, b: Any, c: Any) -> Launch:
        g_a = TensorMap(a, (cfg.tile_m, cfg.tile_k), shared_by=2)
        maps = g_a, TensorMap(b, (cfg.tile_k, cfg.tile_n)), TensorMap(c, cfg.slice_shape)
        return Launch(kernel, cfg.tiles(c.shape)[::-1], cfg.threads, (*maps, cfg), cluster=2)

    a, b = np.sign(integers((136, 264))), integers((264, 264))  # signs keep the sums exact
    run = produces(a @ b, launch_of, a, b, seeds=[0])
    run.require_tensor_cores()
    demand(run.events("multicast"), "the two blocks no longer share A by multicast")
    return reaches(540, launch_of, run, "The blocks share A, and each runs a whole ring ahead.")

"""What one block did when, by the GPU's own clock."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from matmul_book.benchmark.bench import checked_shape, usual_type
from matmul_book.benchmark.results import Rows, Shape
from matmul_book.checking import check
from matmul_book.dispatch.launches import placed
from matmul_book.gpu.probe import find_gpu
from matmul_book.gpu.readings import Block, Readings, Tracks
from matmul_book.ladder.versions import AttentionVersion, Version, configure
from matmul_book.layouts.arithmetic import whole_number
from matmul_book.ptx.launch import Launch
from matmul_book.running import default_launch

SHAPE = (4096, 4096, 640)


def read_clocks(launch: Launch) -> Readings:
    with placed(launch) as (there, space):
        from matmul_book.gpu.clocks import run_clocked

        return run_clocked(there, space.gpu, space.stream)


def random_product(shape: Shape) -> tuple[Any, Any, Any]:
    """A and B of normal numbers, and a C for them."""
    (m, n, k), rng, dtype = checked_shape(shape), np.random.default_rng(0), usual_type()
    a, b = (rng.standard_normal(side, np.float32).astype(dtype) for side in ((m, k), (k, n)))
    return a, b, np.zeros((m, n), dtype)


def launch_of(version: Version | None, a: Any, b: Any, c: Any) -> Launch:
    """A version's launch on this GPU. For None, the first that the default path would make."""
    gpu = find_gpu()
    if version:
        return version.on(gpu.arch, gpu.multiprocessors).launch(a, b, c)
    return default_launch(a, b, gpu.arch, gpu.multiprocessors)


def measure(
    version: str | Version, shape: Shape = SHAPE, backend: str = "gpu", tiles: int = 1
) -> Rows:
    """The loads, products and epilogues of one typical block of V1 to V6, in cycles from its start.

    With more `tiles`, those of the first tiles of one multiprocessor, whichever blocks took them.
    Typical is of median length. Each row has `lane` (its track), `kind`, `tile`, `step`, `start`
    and `end`. `backend` must be "gpu". For any other kernel, use `mb.timeline`.
    """
    chosen, tiles = configure(version), whole_number("tiles", tiles)
    if isinstance(chosen, AttentionVersion) or not chosen.needs.has_wgmma:
        raise ValueError(f"measure takes v1 to v6, not {chosen.name}: use mb.timeline")
    if backend not in ("gpu", "auto"):
        raise ValueError(f"only a GPU has a clock, so backend cannot be {backend!r}")
    a, b, c = arrays = random_product(shape)
    readings = read_clocks(launch_of(chosen, *arrays))
    check(c[:256], a[:256], b)
    cfg: Any = chosen.cfg
    rows = first_tiles(readings.blocks, cfg.steps(shape[2]), tiles)
    return [{"version": chosen.label, "shape": list(shape)} | row for row in rows]


def first_tiles(blocks: list[Block], steps: int, tiles: int) -> Rows:
    """The rows of a typical run of so many tiles, each of so many steps."""
    queues: dict[int, list[Block]] = {}
    for i, block in enumerate(blocks):
        queues.setdefault(block.multiprocessor if tiles > 1 else i, []).append(block)
    runs = []
    for queue in queues.values():
        queue[:] = [queue[i] for i in np.argsort([x.times(queue[0])[1, 0] for x in queue])]
        rows: Rows = []
        for block in queue:
            done = 1 + max((row["tile"] for row in rows), default=-1)
            rows += _rows(block.tracks(queue[0]), steps, done)
        if any(row["kind"] == "store" and row["tile"] == tiles - 1 for row in rows):
            runs.append(sorted((x for x in rows if x["tile"] < tiles), key=lambda x: x["tile"]))
    if not runs:
        raise ValueError(
            f"no multiprocessor was seen to finish {tiles} tiles: choose a larger M or N, or a "
            "shorter K"
        )
    return sorted(runs, key=lambda run: max(row["end"] for row in run))[len(runs) // 2]


def _rows(tracks: Tracks, steps: int, first_tile: int) -> Iterator[dict[str, Any]]:
    """A block's loads and products by tile and step, and each tile's stores."""
    for track, spans in tracks.items():
        tile = 0
        for kind, number, start, end in spans:
            if kind in ("load", "multiply") and isinstance(number, int):
                tile, step = divmod(number, steps)
            elif kind == "store":
                step = 0
            else:
                continue
            where = {"tile": first_tile + tile, "lane": track, "kind": kind, "step": step}
            yield where | {"start": start, "end": end}

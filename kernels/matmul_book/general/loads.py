"""The tuned kernel's loads: the tensor maps of A and B, and the copies of one step."""

from functools import partial
from itertools import product
from typing import Any

from matmul_book.general.problem import Problem
from matmul_book.general.ring import Position, Ring, Stages, divided
from matmul_book.general.scheduler import TileScheduler, WorkTile
from matmul_book.general.tuning import KernelConfig
from matmul_book.general.work import Work, tiled_orders
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.hardware import LINE_BYTES, WARPGROUP
from matmul_book.layouts.strides import Strided
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts.batches import Batched
from matmul_book.parts.warpgroups import sync_warpgroup, thread_in_warpgroup
from matmul_book.ptx.cluster import cluster_ctarank
from matmul_book.ptx.memory import fence_proxy_async, store_shared_chunk
from matmul_book.ptx.part import Part, repeat, switch
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.ptx.threads import wait_for_previous_kernel
from matmul_book.ptx.tma import load_box, multicast_box, prefetch_layer_box

Box = tuple[int, int]
Placed = tuple[int, int, int]  # a box's offset in its tile, and its corner


class OperandMap(Part):
    """A, or B.T: a stack with K last. `layout` is that of its tallest tile. Make it on the host.

    The map's box is as large as the launch's tiles, and the kernel is compiled without knowing it.
    """

    def __init__(self, stack: Strided, layout: TileLayout, box: Box, **options: Any) -> None:
        batched = Batched.of(stack)
        lines = batched.matrices if layout.order == "C" else batched.matrices.mT
        self.fields = MapFields(lines, box, LINE_BYTES, **options)
        self.layers, self.layout = batched.layers, layout

    def boxes(self, row: int, k: int, rows: int, sharers: int, place: int) -> list[Placed]:
        """This block's share of each panel of the tallest tile."""
        layout = self.layout
        if layout.order == "C":
            first = place * divided(rows, sharers)
            return [(first * LINE_BYTES, k, row + first)]
        first, length = place * divided(layout.box[1], sharers), layout.box[0]
        return [
            (offset + first * LINE_BYTES, row + i * length, k + first)
            for i, offset in enumerate(range(0, layout.nbytes, layout.panel_bytes))
        ]

    def panels(self, rows: int) -> int:
        """How many a tile of this many rows has."""
        return 1 if self.layout.order == "C" else rows // self.layout.box[0]


def _orders(work: Work, cfg: KernelConfig) -> str:
    """Those of the kernel's two operands, each with K last."""
    orders = tiled_orders(work.orders, cfg.swap)
    return orders[0] + ("C" if orders[1] == "F" else "F")


def boxes_of(work: Work, stages: Stages, cfg: KernelConfig) -> list[Box]:
    """For A and for B, one block's share of a panel. A line of either order is a tile deep."""
    sides = zip(_orders(work, cfg), stages.loaded, stages.sharers, strict=True)
    return [(cfg.tile_k, (rows if x == "C" else cfg.tile_k) // n) for x, rows, n in sides]


class Loads(Part):
    """What the producer needs to fill a stage. Make it on the host."""

    def __init__(
        self, problem: Problem, work: Work, stages: Stages, cfg: KernelConfig, promotion: int
    ) -> None:
        stacks, rows = (problem.a, problem.b.mT), (cfg.tile_m, round_up(cfg.widest, 64))
        sides = zip(stacks, rows, _orders(work, cfg), boxes_of(work, stages, cfg), strict=True)
        options = {"tf32": problem.tf32, "promotion": promotion}
        self.operands = tuple(
            OperandMap(stack, TileLayout.of((most, cfg.tile_k), stack.dtype, order), box, **options)
            for stack, most, order, box in sides
        )
        self.cfg = cfg

    def maps(self) -> list[MapFields]:
        return [operand.fields for operand in self.operands]

    def clear_unloaded_rows(self, ring: Ring, warpgroup: int) -> None:
        """If A is shorter than a tile, a consumer zeroes the rows that no load will fill."""
        strip, rows = self.cfg.strip * LINE_BYTES, ring.stages.loaded[0]

        def clear(stage: int) -> int:
            for pair, chunk in product(range(self.cfg.depth), range(0, strip, WARPGROUP * CHUNK)):
                at = warpgroup * strip + chunk + thread_in_warpgroup() * CHUNK
                if at >= rows * LINE_BYTES:
                    store_shared_chunk(ring.tiles(stage, pair)[0] + at, (0, 0, 0, 0))
            return stage + 1

        if rows < self.cfg.tile_m:
            repeat(ring.stages.count, clear, 0)
            fence_proxy_async()  # wgmma reads them
            sync_warpgroup()

    def load(self, ring: Ring, at: Position, tile: WorkTile) -> Position:
        """Fill a stage for each of the tile's steps.

        A small tile's step is soon over, and leaves the producer no time to branch. So the loop has
        a copy for each number of B's panels, and for each operand with and without multicast.
        """
        b, (of_a, of_b) = self.operands[1], ring.stages.sharers

        def loop(multicast: int, panels: int) -> Position:
            step = partial(self._step, ring, tile, divmod(multicast, 2), panels)
            # As late as can be. But for the scales, the consumers touch global memory only after
            # a load has landed, and so need no wait of their own.
            wait_for_previous_kernel()
            return repeat(tile.steps, step, (at, 0))[0]

        def with_panels(multicast: int) -> Position:
            counts = range(1, b.panels(b.layout.shape[0]) + 1)
            return switch(b.panels(ring.stages.loaded[1]), counts, partial(loop, multicast))

        return switch(2 * (of_a > 1) + (of_b > 1), range(4), with_panels)

    def _step(
        self,
        ring: Ring,
        tile: WorkTile,
        multicast: tuple[int, int],
        panels_of_b: int,
        state: tuple[Position, int],
    ) -> tuple[Position, int]:
        (at, step), cfg, stages = state, self.cfg, ring.stages
        full, hint = ring.acquire(at), "evict_first" if cfg.evict_in else None
        sides = [(1, panels_of_b), (0, None)][:: -1 if cfg.swap else 1]  # a layer's weight first
        for pair, (side, panels) in product(range(cfg.depth), sides):
            g, start = self.operands[side], ring.tiles(at[0], pair)[side]
            layer = g.layers.of(tile.batch_index)
            boxes = self._boxes(side, stages, tile, step, pair, multicast[side])
            for offset, *corner in boxes[:panels]:
                box = start + offset, g.fields, *corner, full.address
                if multicast[side]:
                    multicast_box(*box, stages.masks(cluster_ctarank())[side], layer, hint)
                else:
                    load_box(*box, layer, hint)
        if cfg.ahead:  # noqa: SIM102 (known at compile time)
            if step + stages.count < tile.steps:
                self._prefetch(0 if cfg.swap else 1, stages, tile, step + stages.count)
        return ring.next(at), step + 1

    def prefetch_early(self, scheduler: TileScheduler, tile: WorkTile) -> None:
        """Ask L2 for this block's share of the first steps of its first tile."""
        for side, (first, end) in zip((1, 0), scheduler.early_steps(tile), strict=True):
            if first < end:
                repeat(end - first, partial(self._prefetch, side, scheduler.stages, tile), first)

    def _prefetch(self, side: int, stages: Stages, tile: WorkTile, step: int) -> int:
        """Ask L2 for a step's tiles of A (0) or of B (1). Returns the next step."""
        g = self.operands[side]
        for pair in range(self.cfg.depth):
            for i, (_, *corner) in enumerate(self._boxes(side, stages, tile, step, pair)):
                if i == 0 or i < g.panels(stages.loaded[side]):
                    prefetch_layer_box(g.fields, *corner, g.layers.of(tile.batch_index))
        return step + 1

    def _boxes(
        self, side: int, stages: Stages, tile: WorkTile, step: int, pair: int, multicast: int = 1
    ) -> list[Placed]:
        corner = (tile.row, tile.col)[side], tile.k + step * tile.stride + pair * self.cfg.tile_k
        place = stages.places(cluster_ctarank())[side] if multicast else 0
        return self.operands[side].boxes(*corner, stages.loaded[side], stages.sharers[side], place)

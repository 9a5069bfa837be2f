"""The tuned kernel's loads: the tensor maps of A and B, and the copies of one step."""

from typing import Any

from matmul_book.general.problem import Problem
from matmul_book.general.ring import Position, Ring, Stages, divided
from matmul_book.general.scheduler import WorkTile
from matmul_book.general.tuning import KernelConfig
from matmul_book.general.work import Work, tiled_orders
from matmul_book.layouts.arithmetic import round_up
from matmul_book.layouts.hardware import LINE_BYTES, WARPGROUP
from matmul_book.layouts.strides import Strided
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts.barriers import Barrier
from matmul_book.parts.batches import Batched
from matmul_book.parts.warpgroups import sync_warpgroup, thread_in_warpgroup
from matmul_book.ptx.cluster import cluster_ctarank
from matmul_book.ptx.memory import fence_proxy_async, store_shared_chunk
from matmul_book.ptx.part import Part
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.ptx.tma import load_box, multicast_box, prefetch_layer_box

Box = tuple[int, int]


class Operand(Part):
    """A, or B.T: a stack with K last. `layout` is that of its tallest tile. Make it on the host.

    The map's box is as large as the launch's tiles, and the kernel is compiled without knowing it.
    """

    def __init__(self, stack: Strided, layout: TileLayout, box: Box, **options: Any) -> None:
        batched = Batched.of(stack)
        lines = batched.matrices if layout.order == "C" else batched.matrices.mT
        self.fields = MapFields(lines, box, LINE_BYTES, **options)
        self.layers, self.layout = batched.layers, layout

    def boxes(
        self, row: int, k: int, rows: int, sharers: int, place: int
    ) -> list[tuple[bool, int, int, int]]:
        """For each of this block's boxes: whether it is needed, its offset, and its corner."""
        layout = self.layout
        if layout.order == "C":
            first = place * divided(rows, sharers)
            return [(True, first * LINE_BYTES, k, row + first)]
        first, length = place * divided(layout.box[1], sharers), layout.box[0]
        return [
            (i == 0 or i * length < rows, offset + first * LINE_BYTES, row + i * length, k + first)
            for i, offset in enumerate(range(0, layout.nbytes, layout.panel_bytes))
        ]


def _orders(work: Work, cfg: KernelConfig) -> str:
    """Those of the kernel's two operands, each with K last."""
    orders = tiled_orders(work.orders, cfg.swap)
    return orders[0] + ("C" if orders[1] == "F" else "F")


def boxes_of(work: Work, stages: Stages, cfg: KernelConfig) -> list[Box]:
    """For A and for B, one block's share of a panel. A line of either order is a step long."""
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
            Operand(stack, TileLayout.of((most, cfg.tile_k), stack.dtype, order), box, **options)
            for stack, most, order, box in sides
        )
        self.cfg = cfg

    def maps(self) -> list[MapFields]:
        return [operand.fields for operand in self.operands]

    def stages_to_clear(self, ring: Ring) -> int:
        """All of them if A is shorter than a tile, and otherwise none."""
        return ring.stages.count * (ring.stages.loaded[0] < self.cfg.tile_m)

    def clear_unloaded_rows(self, ring: Ring, stage: int, warpgroup: int) -> None:
        """A consumer zeroes, once, the rows of its strip that no load will fill."""
        strip = self.cfg.strip * LINE_BYTES
        for chunk in range(0, strip, WARPGROUP * CHUNK):
            at = warpgroup * strip + chunk + thread_in_warpgroup() * CHUNK
            if at >= ring.stages.loaded[0] * LINE_BYTES:
                store_shared_chunk(ring.tiles(stage)[0] + at, (0, 0, 0, 0))
        if stage == ring.stages.count - 1:
            fence_proxy_async()  # wgmma reads them
            sync_warpgroup()

    def load(self, ring: Ring, at: Position, tile: WorkTile, step: int, full: Barrier) -> None:
        cfg, stages = self.cfg, ring.stages
        hint = "evict_first" if cfg.evict_in else None
        for side in 1, 0:
            g, start = self.operands[side], ring.tiles(at[0])[side]
            layer = g.layers.of(tile.batch_index)
            for needed, offset, *corner in self._boxes(side, stages, tile, step):
                box = start + offset, g.fields, *corner, full.address
                if needed & (stages.sharers[side] > 1):
                    multicast_box(*box, stages.masks(cluster_ctarank())[side], layer, hint)
                elif needed:
                    load_box(*box, layer, hint)
        if cfg.ahead:  # noqa: SIM102 (known at compile time)
            if step + stages.count < tile.steps:
                self.prefetch(0 if cfg.swap else 1, stages, tile, step + stages.count)

    def prefetch(self, side: int, stages: Stages, tile: WorkTile, step: int) -> None:
        """Ask L2 for a step's tile of A (0) or of B (1)."""
        g = self.operands[side]
        for needed, _, *corner in self._boxes(side, stages, tile, step):
            if needed:
                prefetch_layer_box(g.fields, *corner, g.layers.of(tile.batch_index))

    def prefetch_a(self, stages: Stages, tile: WorkTile, step: int) -> None:
        self.prefetch(0, stages, tile, step)

    def prefetch_b(self, stages: Stages, tile: WorkTile, step: int) -> None:
        self.prefetch(1, stages, tile, step)

    def _boxes(self, side: int, stages: Stages, tile: WorkTile, step: int) -> list[Any]:
        corner = (tile.row, tile.col)[side], tile.k + step * tile.stride
        share = stages.loaded[side], stages.sharers[side], stages.places(cluster_ctarank())[side]
        return self.operands[side].boxes(*corner, *share)

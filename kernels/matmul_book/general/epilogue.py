"""The tuned kernel's epilogue: V5's, with the fusion, for any tile and type, swapped or not."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from matmul_book.general.epilogue_inputs import (
    StepsOfC,
    StripScales,
    bias_of_cols,
    load_strip_scales,
)
from matmul_book.general.problem import Problem
from matmul_book.general.ring import Position, Ring
from matmul_book.general.scheduler import WorkTile
from matmul_book.general.slices import Registers, SliceMaps, Slices, write, zeros
from matmul_book.general.tuning import FEW_COLUMNS, KernelConfig
from matmul_book.layouts.arithmetic import MAX_INDEX, ceil_div
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.parts.batches import Batched, Patch
from matmul_book.parts.epilogues import STAGING_BUFFERS, finish_stores, wait_for_buffers
from matmul_book.parts.fusion import Fusion
from matmul_book.parts.mma import Accumulator
from matmul_book.parts.tiles import Tile
from matmul_book.parts.tma import tma_store
from matmul_book.parts.warpgroups import leads_warpgroup, sync_warpgroup, thread_in_warpgroup
from matmul_book.ptx.arithmetic import pack, select
from matmul_book.ptx.memory import fence_proxy_async
from matmul_book.ptx.packed import unpack
from matmul_book.ptx.part import Part, part
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.ptx.threads import wait_for_previous_kernel
from matmul_book.ptx.tma import commit_stores


class Strip(Part):
    """Where a warpgroup's strip of a tile goes. With a `width` of 0, there is nothing to store."""

    def __init__(self, row: int, col: int, width: int, layer: int) -> None:
        self.row, self.col, self.width, self.layer = row, col, width, layer


class DeferredStores(Part):
    """Rounded slices that wait in registers to leave during the next tile's mainloop."""

    def __init__(self, slices: tuple[Slices, ...], strip: Strip) -> None:
        self.slices, self.strip = slices, strip


class Staging(Part):
    """One consumer's way out: its staging buffers, and whether its stores carry the hint to L2."""

    def __init__(self, start: int, warpgroup: int, evicts: int) -> None:
        self.start, self.warpgroup, self.evicts = start, warpgroup, evicts

    def address(self, i: int, nbytes: int) -> int:
        """That of the buffer for a strip's `i`th store."""
        return self.start + (self.warpgroup * STAGING_BUFFERS + i % STAGING_BUFFERS) * nbytes


class Epilogue(Part):
    """Results leave by TMA, a slice at a time. Where a tile ends inside one, it goes in pieces."""

    def __init__(self, problem: Problem, cfg: KernelConfig) -> None:
        out = Batched.of(problem.out)
        self.out = SliceMaps(out.matrices, cfg.slice_n, cfg)
        self.fusion = problem.fusion(with_scales=False)
        self.layers, self.scales, self.cfg = out.layers, problem.scales(), cfg
        self.c = StepsOfC(problem.c, cfg) if cfg.c_by_tma and problem.c is not None else None

    def maps(self) -> list[MapFields]:
        return self.out.fields() + ([] if self.c is None else self.c.maps.fields())

    def load_c(self, ring: Ring, at: Position, tile: WorkTile) -> Position:
        """Producer: fill a stage for each of the tile's steps of c, if it has any."""
        return at if self.c is None else self.c.load(ring, at, tile)

    def prefetch_c(self, tile: WorkTile) -> None:
        if self.c is not None:
            self.c.prefetch(tile)

    def load_ahead(self, tile: WorkTile, warpgroup: int) -> StripScales:
        """Start loading this warpgroup's scales, and prefetch its bias, if there are any."""
        bias, scales = self.fusion.bias, self.scales
        if bias is not None or scales is not None:
            wait_for_previous_kernel()  # it may be writing them
        if bias is not None:
            ahead = 2 * thread_in_warpgroup()
            bias.prefetch(tile.batch_index, tile.row + ahead, tile.col + ahead)
        if scales is None:
            return StripScales(None, None)
        top = tile.row + self._down(warpgroup)
        return load_strip_scales(scales, tile.batch_index, top, tile.col, self.cfg)

    def store(
        self,
        tile: WorkTile,
        last: bool,
        r_acc: Accumulator,
        r_scales: StripScales,
        staging: Staging,
        ring: Ring,
        at: Position,
    ) -> tuple[DeferredStores, Position]:
        """Start storing this warpgroup's strip. A block's `last` tile defers no slices.

        Returns those that are deferred, and the ring's position after the steps of c.
        """
        cfg, down, kept = self.cfg, self._down(staging.warpgroup), []
        strip = Strip(tile.row + down, tile.col, tile.width, self.layers.of(tile.split))
        finish_stores()  # the last tile's have had a whole mainloop
        c_of = (lambda *_: None) if self.c is None else self.c.reader(ring, at, tile, down)
        finish_whole = partial(self._finish, tile, strip, r_acc, r_scales)
        finish = partial(self._only_wanted, finish_whole, strip)
        send = partial(self._send, strip, staging)
        for i, (right, width) in enumerate(cfg.slices[: cfg.deferred_slices]):
            this = partial(finish, c_of(right, width), right, width)
            if self._fuses():  # each slice leaves while the next is being fused
                wanted = right < strip.width
                kept += [_sent_if(last, send, i, this()) if wanted else zeros(width, cfg)]
            else:  # a branch would cost more than rounding columns that nobody wants
                kept += [this()]
        if not self._fuses() and last:
            for i, slices in enumerate(kept):
                if cfg.slices[i][0] < strip.width:
                    send(i, slices)
        for i, (right, width) in list(enumerate(cfg.slices))[cfg.deferred_slices :]:
            r_c = c_of(right, width)
            if right < strip.width:
                send(i, finish(r_c, right, width))
        after = at if self.c is None else ring.after(at, self.c.count(ring))
        return DeferredStores(tuple(kept), strip), after

    def nothing_deferred(self) -> DeferredStores:
        """Registers of the same types as `store` returns, for a strip of no width."""
        slices = self.cfg.slices[: self.cfg.deferred_slices]
        return DeferredStores(tuple(zeros(x, self.cfg) for _, x in slices), Strip(0, 0, 0, 0))

    def count_deferred(self, r_deferred: DeferredStores) -> int:
        """How many of the deferred slices the last tile had."""
        return min(ceil_div(r_deferred.strip.width, self.cfg.slice_n), len(r_deferred.slices))

    def store_deferred(self, r_deferred: DeferredStores, staging: Staging, i: int) -> None:
        """Start storing the deferred slice of this number."""
        if i == 0 and len(r_deferred.slices) < len(self.cfg.slices):
            finish_stores()  # the tile's other slices may have had either buffer last
        self._send(r_deferred.strip, staging, i, r_deferred.slices[i])

    def _fuses(self) -> bool:
        return any(x is not None for x in (self.fusion.bias, self.fusion.activation, self.c))

    def _down(self, warpgroup: int) -> int:
        """The row of its tile at which a consumer's strip starts."""
        return warpgroup % self.cfg.consumers_per_tile * self.cfg.strip

    def _only_wanted(
        self, whole: Callable[..., Slices], strip: Strip, r_c: Slices | None, right: int, width: int
    ) -> Slices:
        """A layer's few rows fill little of a slice, and fusing the rest would hold it up."""
        few, finish = FEW_COLUMNS, partial(whole, r_c)
        if right or width <= few or self.cfg.alternate or not (self.cfg.swap and self._fuses()):
            return finish(right, width)
        rest = zeros(width - few, self.cfg)[0]
        return tuple(x + rest for x in finish(0, few)) if strip.width <= few else finish(0, width)

    def _finish(
        self,
        tile: WorkTile,
        strip: Strip,
        r_acc: Accumulator,
        r_scales: StripScales,
        r_c: Slices | None,
        right: int,
        width: int,
    ) -> Slices:
        """Scale, fuse and round the slices whose first column is `right`."""
        # The bands can share their columns' scales if promotion has left registers free.
        of_cols = cache(r_scales.of_cols) if self.cfg.promotes else r_scales.of_cols
        bias, dtype, done = bias_of_cols(self.fusion, tile, right, width), self.cfg.out_dtype, []
        for band, sums in enumerate(r_acc.bands):
            patch, down = _as_patch(sums[right // 2 : (right + width) // 2]), band * WGMMA_M
            if self.scales is not None:
                patch = self.scales.apply(patch, r_scales.of_rows(down), of_cols(right, width))
            c = None if r_c is None else _as_patch(_widened(r_c[band], dtype)[: width // 2])
            finished = _fused(self.fusion, tile, strip.row + down, right, patch, (c, bias))
            done += [_rounded(finished, dtype)]
        return tuple(done)

    def _send(self, strip: Strip, staging: Staging, i: int, slices: Slices) -> None:
        cfg, leader, (right, width) = self.cfg, leads_warpgroup(), self.cfg.slices[i]
        whole = self.out.whole
        layout = whole.layout
        for band, registers in enumerate(slices):
            address = staging.address(i * cfg.bands + band, layout.nbytes)
            wait_for_buffers(leader, STAGING_BUFFERS - 1)
            corner = strip.row + band * WGMMA_M, strip.col + right
            if width == cfg.slice_n and right + width <= strip.width:
                write(Tile(address, layout), registers)
                _show_to_tma()
                if leader & (staging.evicts != 0):
                    tma_store(whole.evicting(), *corner, Tile(address, layout), strip.layer)
                elif leader:
                    tma_store(whole, *corner, Tile(address, layout), strip.layer)
            else:
                self._send_pieces(address, width, registers, corner, strip.width - right, strip)
            if leader:
                commit_stores()

    def _send_pieces(
        self, address: int, width: int, registers: Any, corner: Any, wanted: int, strip: Strip
    ) -> None:
        """Store the first `wanted` columns of a slice that is `width` wide."""
        s_slice, (row, col) = self.out.in_pieces(address, width), corner
        write(s_slice, registers)
        _show_to_tma()
        if leads_warpgroup():
            for right in self.out.piece_starts(s_slice):
                s_piece = self.out.piece(s_slice, right)
                if right < wanted:
                    tma_store(self.out.pieces, row, col + right, s_piece, strip.layer)


@part
def _sent_if(now: bool, send: Callable[[int, Slices], None], i: int, slices: Slices) -> Slices:
    if now:
        send(i, slices)
    return slices


def _show_to_tma() -> None:
    fence_proxy_async()  # each thread shows its own writes
    sync_warpgroup()  # the slice is whole


def _as_patch(registers: Any) -> Patch:
    """A thread has two rows of a slice: two registers of each in turn."""
    upper = [i for i in range(len(registers)) if i % 4 < 2]
    return [registers[i] for i in upper], [registers[i + 2] for i in upper]


def _fused(
    fusion: Fusion, tile: WorkTile, row: int, right: int, patch: Patch, read: tuple[Any, Any]
) -> tuple[Any, ...]:
    """Apply `fusion` to a slice, and put its registers back in order. `read` is its c and bias."""
    my_row, my_col = accumulator_position(thread_in_warpgroup(), 0)
    registers = range(2 * len(patch[0]))
    inside = [right + accumulator_position(0, i)[1] for i in registers if i % 4 < 2]
    cols = [tile.col + my_col + x for x in inside]
    if fusion.c is not None:  # past the tile's edge, another block may be writing it
        cols = [select(x < tile.width, col, MAX_INDEX) for x, col in zip(inside, cols, strict=True)]
    done = fusion.apply(tile.batch_index, (row + my_row, row + my_row + 8), cols, patch, *read)
    return tuple(done[i // 2 % 2][i // 4 * 2 + i % 2] for i in registers)


def _widened(registers: Registers, dtype: DType) -> tuple[Any, ...]:
    return registers if dtype.itemsize == 4 else sum((unpack(x, dtype) for x in registers), ())


def _rounded(numbers: tuple[Any, ...], dtype: DType) -> Registers:
    if dtype.itemsize == 4:
        return numbers
    return tuple(pack(numbers[i], numbers[i + 1], dtype) for i in range(0, len(numbers), 2))

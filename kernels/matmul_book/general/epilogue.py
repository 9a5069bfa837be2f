"""The tuned kernel's epilogue: V5's, with the fusion, for any tile and type, swapped or not."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from matmul_book.general.problem import Problem
from matmul_book.general.scheduler import WorkTile
from matmul_book.general.terms import (
    InWords,
    StripOfC,
    StripScales,
    Terms,
    as_c,
    bias_of_cols,
    load_strip_scales,
    prefetch_c,
)
from matmul_book.general.tuning import FEW_COLUMNS, KernelConfig
from matmul_book.layouts.arithmetic import MAX_INDEX, ceil_div
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts.batches import Batched, Patch
from matmul_book.parts.epilogues import (
    STAGING_BUFFERS,
    finish_stores,
    wait_for_buffers,
    write_pairs,
)
from matmul_book.parts.fusion import Fusion
from matmul_book.parts.mma import Accumulator
from matmul_book.parts.tiles import Tile
from matmul_book.parts.tma import TensorMap, tma_store
from matmul_book.parts.warpgroups import leads_warpgroup, sync_warpgroup, thread_in_warpgroup
from matmul_book.ptx.arithmetic import pack, select
from matmul_book.ptx.memory import fence_proxy_async, stmatrix, store
from matmul_book.ptx.part import Part, changed
from matmul_book.ptx.tensor_map import MapFields
from matmul_book.ptx.threads import wait_for_previous_kernel
from matmul_book.ptx.tma import commit_stores

Slices = tuple[tuple[Any, ...], ...]  # one place's rounded registers, for each band

_PIECE_BYTES = 32  # of each row, in a piece of a row-major slice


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
        out, order = Batched.of(problem.out), "F" if cfg.swap else "C"
        piece = cfg.unit if cfg.swap else _PIECE_BYTES // cfg.out_dtype.itemsize
        self.whole = TensorMap(out.matrices, (WGMMA_M, cfg.slice_n), order=order)
        self.pieces = TensorMap(out.matrices, (WGMMA_M, piece), order=order)
        fusion = problem.fusion(with_scales=False)
        self.fusion = fusion if problem.c is None else changed(fusion, c=as_c(problem.c))
        self.layers, self.scales, self.cfg = out.layers, problem.scales(), cfg

    def maps(self) -> list[MapFields]:
        return [self.whole.fields, self.pieces.fields]

    def load_ahead(self, tile: WorkTile, warpgroup: int) -> Terms:
        """Start loading this warpgroup's scales and c, and prefetch its bias, if there are any."""
        cfg, c, bias, scales = self.cfg, self.fusion.c, self.fusion.bias, self.scales
        holds_c = isinstance(c, InWords) and cfg.has_room_for(scales is not None, True)
        if bias is not None or scales is not None or holds_c:
            wait_for_previous_kernel()  # it may be writing them
        if bias is not None:
            ahead = 2 * thread_in_warpgroup()
            bias.prefetch(tile.batch_index, tile.row + ahead, tile.col + ahead)
        top, r_scales = partial(self._top, tile, warpgroup), StripScales(None, None)
        if scales is not None:
            r_scales = load_strip_scales(scales, tile.batch_index, top(), tile.col, cfg)
        return Terms(r_scales, StripOfC(c, tile, top(), cfg) if holds_c and c else None)

    def prefetch_c(self, tile: WorkTile, warpgroup: int) -> None:
        """A tile ahead, as a short mainloop is over before DRAM answers. It reads no value."""
        if self.fusion.c is not None:
            prefetch_c(self.fusion.c, tile, self._top(tile, warpgroup), self.cfg)

    def store(
        self,
        tile: WorkTile,
        last: bool,
        r_acc: Accumulator,
        r_terms: Terms,
        staging: Staging,
    ) -> DeferredStores:
        """Start storing this warpgroup's strip, and return the slices that are deferred.

        A block's `last` tile defers none.
        """
        cfg, top, kept = self.cfg, self._top(tile, staging.warpgroup), []
        strip = Strip(top, tile.col, tile.width, self.layers.of(tile.split))
        finish_stores()  # the last tile's have had a whole mainloop
        finish_whole = partial(self._finish, tile, strip, r_acc, r_terms)
        finish = partial(self._only_wanted, finish_whole, strip)
        send = partial(self._send, strip, staging)
        for right, width in cfg.slices[: cfg.deferred_slices]:
            # A branch costs more than rounding columns that nobody wants, but less than fusing.
            wanted = not self._fuses() or right < strip.width
            kept += [finish(right, width) if wanted else self._zeros(width)]
        if last:
            for i, slices in enumerate(kept):
                if cfg.slices[i][0] < strip.width:
                    send(i, slices)
        for i, (right, width) in list(enumerate(cfg.slices))[cfg.deferred_slices :]:
            if right < strip.width:
                send(i, finish(right, width))
        return DeferredStores(tuple(kept), strip)

    def nothing_deferred(self) -> DeferredStores:
        """Registers of the same types as `store` returns, for a strip of no width."""
        slices = self.cfg.slices[: self.cfg.deferred_slices]
        return DeferredStores(tuple(self._zeros(width) for _, width in slices), Strip(0, 0, 0, 0))

    def count_deferred(self, r_deferred: DeferredStores) -> int:
        """How many of the deferred slices the last tile had."""
        return min(ceil_div(r_deferred.strip.width, self.cfg.slice_n), len(r_deferred.slices))

    def store_deferred(self, r_deferred: DeferredStores, staging: Staging, i: int) -> None:
        """Start storing the deferred slice of this number."""
        if i == 0 and len(r_deferred.slices) < len(self.cfg.slices):
            finish_stores()  # the tile's other slices may have had either buffer last
        self._send(r_deferred.strip, staging, i, r_deferred.slices[i])

    def _fuses(self) -> bool:
        return self.fusion.bias is not None or self.fusion.activation is not None

    def _top(self, tile: WorkTile, warpgroup: int) -> int:
        return tile.row + warpgroup % self.cfg.consumers_per_tile * self.cfg.strip

    def _zeros(self, width: int) -> Slices:
        cfg = self.cfg
        zero = cfg.out_dtype.type(0).item() if cfg.out_dtype.itemsize == 4 else 0
        return ((zero,) * cfg.slice_registers(width),) * cfg.bands

    def _only_wanted(self, finish: Any, strip: Strip, right: int, width: int) -> Slices:
        """A layer's few rows fill little of a slice, and fusing the rest would hold it up."""
        few = FEW_COLUMNS
        if right or width <= few or self.cfg.alternate or not (self.cfg.swap and self._fuses()):
            return finish(right, width)
        rest = self._zeros(width - few)[0]
        return tuple(x + rest for x in finish(0, few)) if strip.width <= few else finish(0, width)

    def _finish(
        self,
        tile: WorkTile,
        strip: Strip,
        r_acc: Accumulator,
        r_terms: Terms,
        right: int,
        width: int,
    ) -> Slices:
        """Scale, fuse and round the slices whose first column is `right`."""
        r_scales, r_c = r_terms.scales, r_terms.c
        # The bands can share their columns' scales if promotion has left registers free.
        of_cols = cache(r_scales.of_cols) if self.cfg.promotes else r_scales.of_cols
        bias, done = bias_of_cols(self.fusion, tile, right, width), []
        for band, sums in enumerate(r_acc.bands):
            patch, down = _as_patch(sums[right // 2 : (right + width) // 2]), band * WGMMA_M
            if self.scales is not None:
                patch = self.scales.apply(patch, r_scales.of_rows(down), of_cols(right, width))
            read = None if r_c is None else r_c.of_slice(down, right, width), bias
            finished = _fused(self.fusion, tile, strip.row + down, right, patch, read)
            done += [_rounded(finished, self.cfg.out_dtype)]
        return tuple(done)

    def _send(self, strip: Strip, staging: Staging, i: int, slices: Slices) -> None:
        cfg, leader, (right, width) = self.cfg, leads_warpgroup(), self.cfg.slices[i]
        layout = self.whole.layout
        for band, registers in enumerate(slices):
            address = staging.address(i * cfg.bands + band, layout.nbytes)
            wait_for_buffers(leader, STAGING_BUFFERS - 1)
            corner = strip.row + band * WGMMA_M, strip.col + right
            if width == cfg.slice_n and right + width <= strip.width:
                _write(Tile(address, layout), registers)
                _show_to_tma()
                if leader & (staging.evicts != 0):
                    tma_store(self.whole.evicting(), *corner, Tile(address, layout), strip.layer)
                elif leader:
                    tma_store(self.whole, *corner, Tile(address, layout), strip.layer)
            else:
                self._send_pieces(address, width, registers, corner, strip.width - right, strip)
            if leader:
                commit_stores()

    def _send_pieces(
        self, address: int, width: int, registers: Any, corner: Any, wanted: int, strip: Strip
    ) -> None:
        """Store the first `wanted` columns of a slice that is `width` wide."""
        piece, (row, col) = self.pieces.layout, corner
        layout = TileLayout.of((WGMMA_M, width), piece.dtype, piece.order, piece.swizzle)
        _write(Tile(address, layout), registers)
        _show_to_tma()
        if leads_warpgroup():
            for right in range(0, width, piece.shape[1]):
                start = address + layout.unswizzled_offset(0, right)
                s_piece = Tile(start, replace(layout, shape=piece.shape))
                if right < wanted:
                    tma_store(self.pieces, row, col + right, s_piece, strip.layer)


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


def _rounded(numbers: tuple[Any, ...], dtype: DType) -> tuple[Any, ...]:
    """Numbers of 16 bits go two to a register."""
    if dtype.itemsize == 4:
        return numbers
    return tuple(pack(numbers[i], numbers[i + 1], dtype) for i in range(0, len(numbers), 2))


def _write(s_slice: Tile, registers: tuple[Any, ...]) -> None:
    dtype, swapped = s_slice.layout.dtype, s_slice.layout.order == "F"
    thread = thread_in_warpgroup()
    if dtype.itemsize == 2 and not swapped:
        write_pairs(s_slice, iter(registers))
    elif dtype.itemsize == 2:
        warp, lane = divmod(thread, WARP)
        row, col = 16 * warp + (lane & 8), lane // 16 * 8 + lane % 8
        for i in range(0, len(registers), 4):
            stmatrix(s_slice.address_of(row, col + 4 * i), *registers[i : i + 4], transposed=True)
    else:
        for i in range(0, len(registers), 1 if swapped else 2):
            address = s_slice.address_of(*accumulator_position(thread, i))
            if swapped:
                store("shared", dtype)(address, registers[i])
            else:
                store("shared", dtype, 2)(address, registers[i : i + 2])

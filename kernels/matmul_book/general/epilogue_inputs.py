"""What the tuned kernel's epilogue reads besides the sums: the scales, the bias and c.

A consumer's few warps cannot hide a load's delay behind one another. So all of these are asked for
in advance, and a warp reads them in as few loads as it can.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

from matmul_book.general.ring import Position, Ring
from matmul_book.general.scheduler import WorkTile
from matmul_book.general.slices import Registers, SliceMaps, Slices, read, zeros
from matmul_book.general.tuning import KernelConfig
from matmul_book.layouts.arithmetic import ceil_div
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.layouts.fragments import accumulator_position
from matmul_book.layouts.hardware import LINE_BYTES, WARP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.strides import Strided
from matmul_book.parts.batches import Batched, Patch
from matmul_book.parts.fusion import Fusion, Scales
from matmul_book.parts.tiles import Tile
from matmul_book.parts.tma import tma_load, tma_prefetch
from matmul_book.parts.warpgroups import sync_warpgroup, thread_in_warpgroup
from matmul_book.ptx.part import Part, part, repeat
from matmul_book.ptx.threads import read_lane

_SPAN = 2 * WARP  # columns that fill two registers of each lane


class StripScales(Part):
    """One warpgroup's scales for its strip of a tile. A side that has none is None.

    They are loaded before the mainloop, so that the epilogue need not wait. A thread's sums lie in
    a quarter of the tile's columns, and it has no registers for so many scales. So a warp holds
    each column's scale just once, and hands them round by shuffles at the end.

    `rows` has this thread's two rows of each band. In `cols`, lane i has columns 2i and 2i + 1 of
    every 64; or there is one number, which serves all the columns.
    """

    def __init__(self, rows: tuple[Any, ...] | None, cols: tuple[Any, ...] | None) -> None:
        self.rows, self.cols = rows, cols

    def of_rows(self, down: int) -> tuple[Any, ...] | None:
        """For this thread's rows of the band that starts at row `down`."""
        first = 2 * (down // WGMMA_M)
        return None if self.rows is None else self.rows[first : first + 2]

    def of_cols(self, right: int, width: int) -> tuple[Any, ...] | None:
        """For this thread's columns of a slice. All of a warp's lanes call it together."""
        if self.cols is None:
            return None
        if len(self.cols) == 1:
            return self.cols * (width // 4)
        return _handed_round(self.cols, right, width)


def _handed_round(held: Sequence[Any], right: int, width: int) -> tuple[Any, ...]:
    """This thread's columns of a slice. Lane i has `held` columns 2i and 2i + 1 of every 64."""
    my_pair = thread_in_warpgroup() % 4
    return tuple(
        read_lane(held[col // _SPAN * 2 + i], col % _SPAN // 2 + my_pair)
        for col in range(right, right + width, 8)
        for i in range(2)
    )


@part
def load_strip_scales(
    scales: Scales, batch_index: int, top: int, left: int, cfg: KernelConfig
) -> StripScales:
    thread = thread_in_warpgroup()
    my_row, my_col = top + accumulator_position(thread, 0)[0], left + thread % WARP * 2
    rows = [my_row + down + i for down in range(0, cfg.strip, WGMMA_M) for i in (0, 8)]
    cols = [my_col + right + i for right in range(0, cfg.widest, _SPAN) for i in (0, 1)]
    if scales.b is not None and scales.b.matrices.broadcast_sides[1]:
        cols = cols[:1]
    return StripScales(scales.of_rows(batch_index, rows), scales.of_cols(batch_index, cols))


@part
def bias_of_cols(fusion: Fusion, tile: WorkTile, right: int, width: int) -> Patch | None:
    """A slice's bias, if every row has the same: a warp then reads each number only once."""
    bias = fusion.bias
    if bias is None or fusion.dtype != FLOAT32 or bias.matrices.broadcast_sides != (True, False):
        return None
    mine = tile.col + right + thread_in_warpgroup() % WARP * 2
    (held,) = bias.read(tile.batch_index, [0], [mine, mine + 1])
    return [_handed_round(held, 0, width)] * 2


class StepsOfC(Part):
    """c comes through the ring, in steps that follow a tile's steps along K. Make it on the host.

    Each puts a line's worth of columns in A's place. A cluster's rings must keep in step, so all
    tiles have as many as the widest, and a narrower one's last may be empty.
    """

    def __init__(self, c: Strided, cfg: KernelConfig) -> None:
        stack = Batched.of(c)
        self.maps, self.layers = SliceMaps(stack.matrices, cfg.c_step_n, cfg), stack.layers
        self.cfg = cfg

    def count(self, ring: Ring) -> int:
        return ceil_div(min(ring.stages.loaded[1], self.cfg.widest), self.cfg.c_step_n)

    def prefetch(self, tile: WorkTile) -> None:
        """Ask L2 for a tile of c."""
        cfg, layer = self.cfg, self.layers.of(tile.batch_index)

        def step(right: int) -> int:
            for down in range(0, cfg.tile_m, WGMMA_M):
                tma_prefetch(self.maps.whole, tile.row + down, tile.col + right, layer)
            return right + cfg.c_step_n

        repeat(ceil_div(tile.width, cfg.c_step_n), step, 0)

    def load(self, ring: Ring, at: Position, tile: WorkTile) -> Position:
        """Producer: fill a stage for each."""
        return repeat(self.count(ring), partial(self._load_step, ring, tile), (at, 0))[0]

    def _load_step(
        self, ring: Ring, tile: WorkTile, state: tuple[Position, int]
    ) -> tuple[Position, int]:
        (at, right), cfg, maps = state, self.cfg, self.maps
        wanted = tile.width - right  # columns: past them, another block may be writing
        columns = max(0, min(wanted, cfg.c_step_n))
        full = ring.acquire(at, cfg.tile_m * cfg.out_dtype.itemsize * columns)
        layer, col = self.layers.of(tile.batch_index), tile.col + right
        for down in range(0, cfg.tile_m, WGMMA_M):
            address, row = _band_at(ring, at, down), tile.row + down
            if wanted >= cfg.c_step_n:
                tma_load(Tile(address, maps.whole.layout), maps.whole, row, col, full, layer)
            else:
                s_band = maps.in_pieces(address, cfg.c_step_n)
                for x in maps.piece_starts(s_band)[:-1]:
                    if x < wanted:
                        tma_load(maps.piece(s_band, x), maps.pieces, row, col + x, full, layer)
        return ring.next(at), right + cfg.c_step_n

    def reader(
        self, ring: Ring, at: Position, tile: WorkTile, down: int
    ) -> Callable[[int, int], Slices]:
        """Consumer: gives c for a slice's first column and width, in the strip at row `down`.

        Ask it for every slice in turn, and outside any branch: it takes each step from the ring.
        """
        cfg = self.cfg
        firsts = range(0, cfg.widest, cfg.c_step_n)
        positions = list(accumulate(firsts[1:], lambda at, _: ring.next(at), initial=at))
        of_step = cache(lambda i: self._take_any(ring, positions[i], tile.width, down, firsts[i]))

        def of_slice(right: int, width: int) -> Slices:
            i, inside = divmod(right, cfg.c_step_n)
            some = slice(cfg.slice_registers(inside), cfg.slice_registers(inside + width))
            return tuple(registers[some] for registers in of_step(i))

        return of_slice

    def _take_any(self, ring: Ring, at: Position, tile_width: int, down: int, right: int) -> Slices:
        """`_take`, or zeros if this launch's tiles have no such step."""
        cfg = self.cfg
        width, exists = min(cfg.c_step_n, cfg.widest - right), right < ring.stages.loaded[1]
        wanted = tile_width - right
        return self._take(ring, at, down, width, wanted) if exists else zeros(width, cfg)

    def _take(self, ring: Ring, at: Position, down: int, width: int, wanted: int) -> Slices:
        """Wait for a step of `width` columns, read those that are `wanted`, and release it."""
        cfg = self.cfg
        bands = [_band_at(ring, at, down + x) for x in range(0, cfg.strip, WGMMA_M)]
        ring.wait(at)
        taken = (
            tuple(read(Tile(x, self.maps.whole.layout), 0, width) for x in bands)
            if wanted >= cfg.c_step_n
            else tuple(self._read_pieces(x, width, wanted) for x in bands)
        )
        sync_warpgroup()  # every warp has read its rows
        ring.release(at[0])
        return taken

    def _read_pieces(self, address: int, width: int, wanted: int) -> Registers:
        s_band = self.maps.in_pieces(address, self.cfg.c_step_n)
        piece, registers = self.maps.piece_starts(s_band).step, Registers()
        for x in range(0, width, piece):
            registers += read(s_band, x, piece) if x < wanted else zeros(piece, self.cfg)[0]
        return registers


def _band_at(ring: Ring, at: Position, down: int) -> int:
    """The address of a step of c's band that starts at row `down` of its tile."""
    return ring.tiles(at[0], 0)[0] + down * LINE_BYTES

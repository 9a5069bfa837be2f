"""The tuned kernel's mainloop, for a tile whose width is known only when it runs.

A wgmma's width is a part of its name. So the kernel has a copy of the loop for every width.
"""

from dataclasses import replace
from functools import partial

from matmul_book.general.loads import Loads
from matmul_book.general.ring import Position, Ring
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.tiles import TileLayout
from matmul_book.parts.mma import (
    Accumulator,
    RegisterOperand,
    warpgroup_mma,
    warpgroup_mma_promoted,
    warpgroup_mma_registers,
    warpgroup_wait,
    zero_accumulator,
)
from matmul_book.parts.tiles import Tile
from matmul_book.parts.warp_product import transposed_words
from matmul_book.parts.warpgroups import RoundRobin, thread_in_warpgroup
from matmul_book.ptx.part import Part, repeat, switch

State = tuple[Accumulator, Position, int]  # the last is the stage whose product is still running

_NO_STAGE = -1


class Mainloop(Part):
    """One consumer's. Of `loads`, it keeps only the tiles' layouts."""

    def __init__(self, loads: Loads, ring: Ring, warpgroup: int) -> None:
        a, b = (operand.layout for operand in loads.operands)
        self.a, self.b = a, TileLayout.of(b.shape[::-1], b.dtype, "F" if b.order == "C" else "C")
        self.ring, self.strip = ring, warpgroup % ring.cfg.consumers_per_tile
        in_turn = ring.cfg.by_registers and ring.cfg.consumers > 1
        self.turns = (RoundRobin(warpgroup, ring.cfg.consumers),) if in_turn else ()

    def start(self, at: Position) -> State:
        cfg = self.ring.cfg
        return zero_accumulator(cfg.strip, cfg.widest, cfg.sums), at, _NO_STAGE

    def run(self, state: State, steps: int, width: int) -> State:
        """Add one or more steps to the first `width` columns. The last is left running."""
        cfg = self.ring.cfg
        widths = range(cfg.unit, cfg.widest + 1, cfg.unit)
        return switch(width, widths, partial(self._run, state, steps))

    def finish(self, state: State) -> tuple[Accumulator, Position]:
        r_acc, at, held = state
        if self.ring.cfg.lag:
            r_acc = warpgroup_wait(r_acc)
            self.ring.release(held)
        return r_acc, at

    def _run(self, state: State, steps: int, n: int) -> State:
        r_acc, at, held = state
        r_used = Accumulator(tuple(band[: n // 2] for band in r_acc.bands), r_acc.dtype)
        r_used, at, held = repeat(steps, self._step, (r_used, at, held))
        bands = (new + old[n // 2 :] for new, old in zip(r_used.bands, r_acc.bands, strict=True))
        return Accumulator(tuple(bands), r_acc.dtype), at, held

    def _step(self, state: State) -> State:
        (r_acc, at, held), ring, cfg = state, self.ring, self.ring.cfg
        pairs = [ring.tiles(at[0], pair) for pair in range(cfg.depth)]
        ring.wait(at)
        for a, b in pairs:
            s_a = Tile(a, self.a).strip(self.strip, cfg.strip)
            s_b = Tile(b, replace(self.b, shape=(cfg.tile_k, r_acc.shape[1])))
            if cfg.by_registers:
                r_acc = self._by_registers(r_acc, s_a, s_b)
            else:
                r_acc = (warpgroup_mma_promoted if cfg.promotes else warpgroup_mma)(r_acc, s_a, s_b)
        if not cfg.lag:
            held = at[0]
        else:
            r_acc = warpgroup_wait(r_acc, pending=cfg.depth)
        if held != _NO_STAGE:
            ring.release(held)
        return r_acc, ring.next(at), at[0]

    def _by_registers(self, r_acc: Accumulator, s_a: Tile, s_b: Tile) -> Accumulator:
        """A finished product. One consumer loads its registers while another multiplies."""
        r_a = _transposed(s_a)
        for turns in self.turns:
            turns.wait_for_turn()
        r_acc = warpgroup_mma_registers(r_acc, r_a, s_b)
        for turns in self.turns:
            turns.end_turn()
        return warpgroup_wait(r_acc)


def _transposed(s_a: Tile) -> RegisterOperand:
    """This thread's share of 64 rows of tf32 whose lines run across K, as wgmma wants them."""
    warp, lane = divmod(thread_in_warpgroup(), WARP)
    blocks = range(s_a.layout.shape[1] // 8)
    fours = [transposed_words(s_a, "a", 16 * warp, 16, lane, index) for index in blocks]
    layout = TileLayout.of(s_a.layout.shape, s_a.layout.dtype)
    return RegisterOperand((tuple((w, y, x, z) for w, x, y, z in fours),), layout)

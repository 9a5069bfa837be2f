"""The ring of stages that a block's threads both fill and drain."""

from typing import Self

from matmul_book.layouts.hardware import SM_80
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.parts.tiles import Tile, shared_tiles
from matmul_book.parts.warp_copies import (
    Fetched,
    TiledMatrix,
    commit_copies,
    deposit,
    fetch,
    start_copy,
)
from matmul_book.parts.warp_tiling import CopyRingTiling
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.backend import target
from matmul_book.ptx.part import Part, changed


class CopyRing(Part):
    """The tiles of A and B for the tile of C at (row, col). Step n uses stage `n % stages`.

    It needs no barriers of its own: every thread is both producer and consumer.
    """

    def __init__(
        self, g_a: TiledMatrix, g_b: TiledMatrix, row: int, col: int, cfg: CopyRingTiling
    ) -> None:
        self.g_a, self.g_b, self.row, self.col, self.cfg = g_a, g_b, row, col, cfg
        self.s_a = shared_tiles(g_a, cfg.stages)
        self.s_b = shared_tiles(g_b, cfg.stages)
        self.r_next = self._fetch(0)

    def tiles(self, step: int) -> tuple[Tile, Tile]:
        """A step's tile of A and its tile of B."""
        stage = step % self.cfg.stages
        return self.s_a[stage], self.s_b[stage]

    def fill(self, step: int) -> Self:
        """Start copying a step's tiles, as one group. Take the steps in order, and keep the result.

        What `cp.async` cannot copy is in registers already: it stores that, and loads the next.
        """
        tiles, r_next = self.tiles(step), self.r_next
        if target().includes(SM_80):
            if self._is_worth_copying(step):
                for tile, (g_x, row, col) in zip(tiles, self._corners(step), strict=True):
                    if not _by_registers(g_x):
                        start_copy(tile, g_x, row, col, self.cfg.threads)
            commit_copies()
            if any(r_next):  # registers hold one step, so their tiles run only that far ahead
                lag = self.cfg.pending
                r_next = self._pass_on(step - lag) if step >= lag else r_next
        else:
            r_next = self._pass_on(step)
        return changed(self, r_next=r_next)

    def _pass_on(self, step: int) -> tuple[Fetched, ...]:
        each = zip(self.tiles(step), self.r_next, (self.g_a, self.g_b), strict=True)
        if self._is_worth_copying(step):
            for tile, pieces, g_x in each:
                if pieces:
                    deposit(tile, pieces, self.cfg.threads, g_x.piece.itemsize)
        return self._fetch(step + 1) if self._is_worth_copying(step + 1) else self.r_next

    def _is_worth_copying(self, step: int) -> bool:
        """No tile past the end of K is multiplied. In whole chunks, it costs less than a branch."""
        in_chunks = self.g_a.piece.itemsize == self.g_b.piece.itemsize == CHUNK
        return in_chunks or self._start_of(step) < self.g_a.shape[1]

    def _fetch(self, step: int) -> tuple[Fetched, ...]:
        return tuple(
            fetch(g_x, row, col, self.cfg.threads) if _by_registers(g_x) else ()
            for g_x, row, col in self._corners(step)
        )

    def _corners(self, step: int) -> tuple[tuple[TiledMatrix, int, int], ...]:
        k = self._start_of(step)
        return (self.g_a, self.row, k), (self.g_b, k, self.col)

    def _start_of(self, step: int) -> int:
        """Any step past the end of K reads nothing. Taking the first of them avoids overflow."""
        steps = self.cfg.steps(self.g_a.shape[1])
        return select(step < steps, step, steps) * self.cfg.tile_k


def _by_registers(g_x: TiledMatrix) -> bool:
    return not target().includes(SM_80) or g_x.piece.itemsize == 2

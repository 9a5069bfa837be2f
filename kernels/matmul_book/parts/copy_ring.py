"""The ring of stages that a block's threads both fill and drain."""

from matmul_book.layouts.hardware import SM_80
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
        self.r_next = () if target().includes(SM_80) else self._fetch(0)

    def tiles(self, step: int) -> tuple[Tile, Tile]:
        """A step's tile of A and its tile of B."""
        stage = step % self.cfg.stages
        return self.s_a[stage], self.s_b[stage]

    def fill(self, step: int) -> "CopyRing":
        """Start copying a step's tiles, as one group. Take the steps in order, and keep the result.

        Without `cp.async`, the tiles are in registers already: it stores them, and loads the next.
        """
        s_a, s_b = self.tiles(step)
        if target().includes(SM_80):
            k = self._start_of(step)
            start_copy(s_a, self.g_a, self.row, k, self.cfg.threads)
            start_copy(s_b, self.g_b, k, self.col, self.cfg.threads)
            commit_copies()
            return self
        for tile, chunks in zip((s_a, s_b), self.r_next, strict=True):
            deposit(tile, chunks, self.cfg.threads)
        return changed(self, r_next=self._fetch(step + 1))

    def _fetch(self, step: int) -> tuple[Fetched, ...]:
        k, threads = self._start_of(step), self.cfg.threads
        return fetch(self.g_a, self.row, k, threads), fetch(self.g_b, k, self.col, threads)

    def _start_of(self, step: int) -> int:
        """Any step past the end of K reads nothing. Taking the first of them avoids overflow."""
        steps = self.cfg.steps(self.g_a.shape[1])
        return select(step < steps, step, steps) * self.cfg.tile_k

"""The tuned kernel's ring: V6's, with its stages and its cluster as arguments."""

import numpy as np

from matmul_book.general.tuning import MOST_STAGES, TILE_BYTES, KernelConfig
from matmul_book.layouts.hardware import LINE_BYTES, WARPGROUP
from matmul_book.parts.barriers import Barrier, Barriers
from matmul_book.parts.clusters import share_barriers
from matmul_book.parts.warpgroups import leads_warp, thread_in_warpgroup, warp_index
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.cluster import cluster_ctarank, mbarrier_arrive_at
from matmul_book.ptx.mbarrier import MBARRIER_BYTES, fence_mbarrier_init, mbarrier_init
from matmul_book.ptx.memory import allocate_shared
from matmul_book.ptx.part import Part, repeat
from matmul_book.ptx.threads import named_barrier

Position = tuple[int, int]  # a step's stage, and the parity of its lap

_ALIGNMENT = 8 * LINE_BYTES  # of a tile
_MOST_SENDERS = 5
_CONSUMERS_BARRIER = 8  # a named barrier, after those of `sync_warpgroup`


class Stages(Part):
    """How the ring is cut up, and how it is filled. Make it on the host.

    `loaded` is the rows of A's tile and the columns of B's that TMA fills. `sharers` is, for each
    of the two, how many blocks fetch a share of it: 1, 2 or 4.
    """

    def __init__(self, count: int, loaded: tuple[int, int], sharers: tuple[int, int]) -> None:
        self.count, self.loaded, self.sharers = count, loaded, sharers
        self.blocks = sharers[0] * sharers[1]  # in a cluster
        self.doublings = self.blocks.bit_length() - 1
        self.senders = sharers[0] + sharers[1] - 1  # of a block's tiles, the block itself included
        column, row = range(sharers[1]), range(0, self.blocks, sharers[1])  # ranks, through block 0
        self.first_row = sum(1 << rank for rank in row)
        self.first_senders = sum(rank << 4 * i for i, rank in enumerate([*column, *row[1:]]))

    def sender(self, index: int) -> int:
        """The rank of a block in this one's column or row of the cluster. Sender 0 is itself.

        Block 0's are listed, four bits each. XOR with another block's rank makes them that block's.
        """
        return cluster_ctarank() ^ (self.first_senders >> 4 * index & 15)

    def places(self, rank: int) -> tuple[int, int]:
        """A block's number among those that share its A, and among those that share its B."""
        down = self.sharers[1]
        return divided(rank, down), rank & down - 1

    def masks(self, rank: int) -> tuple[int, int]:
        """For A and for B, a bit for each block that shares it with the one of this rank."""
        (in_row, in_column), down = self.places(rank), self.sharers[1]
        return self.first_row << in_column, (1 << down) - 1 << in_row * down


def divided(count: int, blocks: int) -> int:
    """`count // blocks`, for 1, 2 or 4 blocks."""
    return count >> blocks // 2


class Ring(Part):
    """The stages and their barriers. The epilogue's staging buffers lie just after the stages.

    With its length an argument, `step % stages` would be slow. So each role keeps a `Position`.
    """

    def __init__(self, stages: Stages, cfg: KernelConfig) -> None:
        self.address = allocate_shared(TILE_BYTES, 1, _ALIGNMENT, cfg.dtype)
        barriers = allocate_shared(MBARRIER_BYTES, 2 * MOST_STAGES, MBARRIER_BYTES, np.dtype("u8"))
        self.full = Barriers(barriers, MOST_STAGES)
        self.empty = Barriers(barriers + MOST_STAGES * MBARRIER_BYTES, MOST_STAGES)
        self.stages, self.cfg = stages, cfg
        self.pair_bytes = (cfg.tile_m + stages.loaded[1]) // 8 * _ALIGNMENT  # a tile of A and of B

    def make_barriers(self) -> None:
        """Consumers: the start-up is seldom hidden, so warps share this job. Lanes take turns."""
        warp, warps = warp_index(), min(8, 4 * self.cfg.consumers)
        each = 2 * MOST_STAGES // warps
        if leads_warp() & (warp < warps):
            releases = self.stages.senders * self.cfg.consumers_per_tile
            producers = self.stages.senders if self.cfg.c_by_tma else 1  # see `acquire`
            arrivals = select(warp < warps // 2, producers, releases)  # `empty` follows `full`
            for i in range(each):
                mbarrier_init(self.full.address + (warp * each + i) * MBARRIER_BYTES, arrivals)
            fence_mbarrier_init()

    def share(self) -> None:
        """Wait until the mbarriers of every block of the cluster exist. All threads call it."""
        if self.stages.blocks > 1:
            share_barriers()
        else:
            named_barrier(0, self.cfg.threads)

    def start(self) -> Position:
        return 0, 0

    def next(self, at: Position) -> Position:
        stage, parity = at
        if not self.cfg.narrow:
            return self.after(at, 1)
        laps = stage + 1 == self.stages.count
        return select(laps, 0, stage + 1), parity ^ select(laps, 1, 0)

    def after(self, at: Position, steps: int) -> Position:
        laps, stage = divmod(at[0] + steps, self.stages.count)
        return stage, at[1] ^ laps % 2

    def tiles(self, stage: int, pair: int) -> tuple[int, int]:
        """Where a stage's tiles of A and B start. It has `cfg.depth` pairs of them."""
        a = self.address + (stage * self.cfg.depth + pair) * self.pair_bytes
        return a, a + self.cfg.tile_m * LINE_BYTES

    def acquire(self, at: Position, nbytes: int | None = None) -> Barrier:
        """Producer: wait until the stage is free. Returns the barrier for its loads to signal.

        They are to bring `nbytes`, or else a step's tiles of A and B. Those show the peers that
        this wait is over, so that they may release the stage again. Steps of c send them nothing,
        so a ring that has such steps tells them by an arrival.
        """
        self._wait_until_free(at)
        for peer in range(1, _MOST_SENDERS) if self.cfg.c_by_tma else ():
            if peer < self.stages.senders:
                mbarrier_arrive_at(self.full[at[0]].address, self.stages.sender(peer), "cta")
        if nbytes is None:
            nbytes = sum(self.stages.loaded) * self.cfg.depth * LINE_BYTES
        self.full[at[0]].arrive_and_expect(nbytes)
        return self.full[at[0]]

    def drain(self, at: Position) -> None:
        """Producer: stay for one more lap if there are peers, whose releases are still to come."""

        def free(at: Position) -> Position:
            self._wait_until_free(at)
            return self.next(at)

        if self.stages.blocks > 1:
            repeat(self.stages.count, free, at)

    def _wait_until_free(self, at: Position) -> None:
        self.empty[at[0]].wait(at[1] ^ 1)  # the lap before; on lap 0 this returns at once

    def wait(self, at: Position) -> None:
        """Consumer: wait until this step's tiles have landed."""
        self.full[at[0]].wait(at[1])

    def release(self, stage: int) -> None:
        """Consumer: tell the blocks that sent this step's tiles that it has finished with them.

        They are those of its column and its row. No other may be told: we never wait for it, so two
        of our arrivals could fall into one of its phases.
        """
        if thread_in_warpgroup() < self.stages.senders:  # one thread for each
            sender = self.stages.sender(thread_in_warpgroup())
            mbarrier_arrive_at(self.empty[stage].address, sender, "cta")

    def give_back(self) -> None:
        """Consumer: if the stages reach into the staging buffers, wait until none is being read."""
        if self.stages.count * self.cfg.depth * self.pair_bytes > self.cfg.ring_bytes:
            named_barrier(_CONSUMERS_BARRIER, self.cfg.consumers_per_tile * WARPGROUP)

"""The parameters of a kernel, and the rules that the hardware sets for them."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

from matmul_book.layouts.arithmetic import MAX_INDEX, ceil_div, whole_number
from matmul_book.layouts.dtypes import FLOAT32
from matmul_book.layouts.hardware import (
    H100_MULTIPROCESSORS,
    HOPPER,
    MAX_BLOCK_THREADS,
    STATIC_SHARED_BYTES,
    WARPGROUP,
    WORKING_REGISTERS,
    Architecture,
    registers_at_launch,
    registers_for_consumers,
)
from matmul_book.layouts.mma_plan import WGMMA_M, verify_accumulator
from matmul_book.parts.epilogues import STAGING_BUFFERS
from matmul_book.ptx.mbarrier import MBARRIER_BYTES
from matmul_book.ptx.tensor_map import MAX_BOX_SIDE


@dataclass(frozen=True)
class Parameters:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, whole_number(field.name, value))
        self.verify()

    def verify(self) -> None:
        """Raise ValueError, with the rule and the numbers, if no GPU could run this."""

    def on(self, arch: Architecture, multiprocessors: int) -> Self:
        """These parameters, fitted to a card."""
        return self


class WithProducer:
    """For a block of some `consumers`, and one more warpgroup that loads for them."""

    if TYPE_CHECKING:

        @property
        def consumers(self) -> int: ...

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + 1)

    @property
    def producer_registers(self) -> int:
        return 32 if self.consumers == 3 else 40

    @property
    def consumer_registers(self) -> int:
        """An equal share of what the producer leaves."""
        return registers_for_consumers(self.consumers, self.producer_registers)

    @property
    def slice_buffers(self) -> int:
        """For a result that leaves through shared memory."""
        return STAGING_BUFFERS * self.consumers


@dataclass(frozen=True)
class Persistent(Parameters):
    """For a kernel that launches at most `blocks` blocks. None is one a multiprocessor."""

    blocks: int | None = None

    def on(self, arch: Architecture, multiprocessors: int) -> Self:
        return self if self.blocks else replace(self, blocks=multiprocessors)

    @property
    def most_blocks(self) -> int:
        """`blocks`; or, until `on` has been told of a card, as many as an H100 takes."""
        return self.blocks or H100_MULTIPROCESSORS


@dataclass(frozen=True)
class Square(Parameters):
    """V0's parameter: a block is `tile` × `tile` threads, one for each element of its tile."""

    tile: int = 16

    def verify(self) -> None:
        if self.tile**2 > MAX_BLOCK_THREADS:
            raise ValueError(
                f"a block has at most {MAX_BLOCK_THREADS} threads, "
                f"and tile={self.tile} needs {self.tile**2}"
            )

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        return self.tile, self.tile, self.tile


@dataclass(frozen=True)
class Patches(Square):
    """A block is `tile` × `tile` threads, and each sums `patch` × `patch` elements of C."""

    patch: int = 8

    def verify(self) -> None:
        super().verify()
        needed = 2 * self.tile * self.side * FLOAT32.itemsize
        if needed > STATIC_SHARED_BYTES:
            raise ValueError(
                f"tile={self.tile} and patch={self.patch} need {needed:,} bytes of shared memory, "
                f"and cuda.shared.array has {STATIC_SHARED_BYTES:,}"
            )

    @property
    def side(self) -> int:
        """Of the block's tile of C."""
        return self.tile * self.patch

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        return self.side, self.side, self.tile


@dataclass(frozen=True)
class BlockTiling(Parameters):
    """What the Hopper and the portable kernels' parameters have in common."""

    tile_m: int = 128
    tile_n: int = 256
    tile_k: int = 64

    @property
    def itemsize(self) -> int:
        return 2

    @property
    def tile_shape(self) -> tuple[int, int, int]:
        return self.tile_m, self.tile_n, self.tile_k

    @cached_property
    def step_bytes(self) -> int:
        """One tile of A and one of B."""
        return (self.tile_m + self.tile_n) * self.tile_k * self.itemsize

    def tiles(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many rows and columns of tiles cover a C of this shape."""
        return ceil_div(shape[0], self.tile_m), ceil_div(shape[1], self.tile_n)

    def steps(self, k: int) -> int:
        """How many steps cover K."""
        return ceil_div(k, self.tile_k)


@dataclass(frozen=True)
class Tiling(BlockTiling):
    """V1's parameters: a block computes `tile_m` × `tile_n` of C, `tile_k` along K a step."""

    @cached_property
    def consumers(self) -> int:
        """Warpgroups that multiply: two if the rows halve into 64s, otherwise one for each 64."""
        return 2 if self.tile_m % (2 * WGMMA_M) == 0 else self.tile_m // WGMMA_M

    @cached_property
    def strip(self) -> int:
        """Rows of the tile that one consumer computes."""
        return self.tile_m // self.consumers

    @property
    def threads(self) -> int:
        return WARPGROUP * self.consumers

    @property
    def consumer_registers(self) -> int:
        return registers_at_launch(self.threads)

    def shared_memory(self) -> dict[str, int]:
        """What a block keeps in shared memory, in bytes."""
        return {"tiles of A and B": self.step_bytes, "a barrier": MBARRIER_BYTES}

    def verify(self) -> None:
        verify_accumulator(self.tile_m, self.tile_n)
        if self.tile_k % 16:
            raise ValueError(f"wgmma takes 16 along K at a time, so tile_k cannot be {self.tile_k}")
        self._verify_box()
        accumulator = self.strip * self.tile_n // WARPGROUP
        if accumulator + WORKING_REGISTERS > self.consumer_registers:
            raise ValueError(
                f"a {self.tile_m}×{self.tile_n} tile takes {accumulator} registers a thread for "
                f"the accumulator and {WORKING_REGISTERS} to work with, but in a block of "
                f"{self.threads} threads it can have {min(255, self.consumer_registers)}"
            )
        if self.tile_n // 2 + WORKING_REGISTERS > registers_at_launch(self.threads):
            raise ValueError(
                f"ptxas fits each wgmma in the registers that a thread starts with, which is "
                f"{registers_at_launch(self.threads)} in a block of {self.threads} threads, and "
                f"tile_n={self.tile_n} takes {self.tile_n // 2} and {WORKING_REGISTERS} more"
            )
        self._verify_shared_memory(HOPPER)

    def _verify_box(self) -> None:
        if max(self.tile_shape) > MAX_BOX_SIDE:
            raise ValueError(
                f"TMA moves at most {MAX_BOX_SIDE} elements a side, so the tile cannot be "
                f"{self.tile_m}×{self.tile_n}×{self.tile_k}"
            )

    def _verify_shared_memory(self, arch: Architecture) -> None:
        uses = self.shared_memory()
        if sum(uses.values()) > arch.shared_bytes:
            raise ValueError(
                f"a block has {arch.shared_bytes:,} bytes of shared memory, and this needs "
                f"{sum(uses.values()):,}: " + ", ".join(f"{n:,} for {x}" for x, n in uses.items())
            )


@dataclass(frozen=True)
class RingTiling(WithProducer, Tiling):
    """V2's parameters: V1's, and a ring of `stages` that one more warpgroup keeps filled."""

    stages: int = 4

    @cached_property
    def lag(self) -> int:
        """How many products a consumer leaves running while it fetches the next stage."""
        return min(1, self.stages - 1)

    @property
    def producer_registers(self) -> int:
        return 40

    def shared_memory(self) -> dict[str, int]:
        return {
            f"{self.stages} stages of {self.step_bytes:,}": self.stages * self.step_bytes,
            "barriers": 2 * self.stages * MBARRIER_BYTES,
        }


@dataclass(frozen=True)
class GroupedTiling(RingTiling):
    """V3's parameters: V2's, and tiles taken in groups of `group` rows."""

    group: int = 16


@dataclass(frozen=True)
class StagedTiling(GroupedTiling):
    """V4's parameters: the same as V3's, with room left to stage C in shared memory."""

    @property
    def slice_shape(self) -> tuple[int, int]:
        """The piece of C that one TMA store moves."""
        return WGMMA_M, math.gcd(self.tile_n, 64)

    def shared_memory(self) -> dict[str, int]:
        staging = self.slice_buffers * math.prod(self.slice_shape) * self.itemsize
        return super().shared_memory() | {"slices of C": staging}

    def verify(self) -> None:
        if self.tile_n % 16:
            raise ValueError(
                f"stmatrix writes 16 columns at once, so tile_n cannot be {self.tile_n}"
            )
        super().verify()


CLUSTER_SIZES = (1, 2, 4)


@dataclass(frozen=True)
class PersistentTiling(Persistent, StagedTiling):
    """V5's parameters: V4's, and the most `blocks` to launch. None is one a multiprocessor."""

    @property
    def blocks_per_cluster(self) -> int:
        return 1

    def grid(self, turns: int, k: int) -> int:
        """How many blocks to launch for this many tiles, or stacks of tiles, of depth `k`.

        It is the fewest that need no more rounds: others would only compete for memory and power.
        """
        rounds = ceil_div(turns, self.most_blocks // self.blocks_per_cluster)
        steps = rounds * self.steps(k)
        if steps + self.stages > MAX_INDEX:
            raise ValueError(
                f"a block counts its steps in 32 bits, and would take {steps:,}: "
                "use more blocks or larger tiles"
            )
        return ceil_div(turns, rounds) * self.blocks_per_cluster


@dataclass(frozen=True)
class ClusterTiling(PersistentTiling):
    """V6's parameters: V5's, and blocks in clusters of `cluster`, which share their tiles of B.

    A cluster's tiles of C lie one above another, and make a *stack*. Clusters of 4 cannot fill
    every multiprocessor of a card, so with them set `blocks` lower: one that starts late is slow.
    """

    cluster: int = 2

    def stacks(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many rows and columns of stacks cover a C of this shape."""
        rows, cols = self.tiles(shape)
        return ceil_div(rows, self.cluster), cols

    @property
    def blocks_per_cluster(self) -> int:
        return self.cluster

    def verify(self) -> None:
        if self.cluster not in CLUSTER_SIZES:
            raise ValueError(f"a cluster has 1, 2 or 4 blocks here, not {self.cluster}")
        if self.most_blocks < self.cluster:
            raise ValueError(f"a cluster of {self.cluster} needs more than blocks={self.blocks}")
        super().verify()
        if self.tile_k % (8 * self.cluster) or self.tile_n % (8 * self.cluster):
            raise ValueError(
                f"each block fetches a multiple of 8 rows or columns of B, so tile_k and tile_n "
                f"must be multiples of {8 * self.cluster}, not {self.tile_k} and {self.tile_n}"
            )

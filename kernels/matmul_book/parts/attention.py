"""What the attention kernels add to a matmul's parts: heads, masks, a schedule and parameters."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from matmul_book.layouts.arithmetic import MAX_INDEX, ceil_div, round_up
from matmul_book.layouts.batches import stacked
from matmul_book.layouts.hardware import (
    HOPPER,
    WARPGROUP,
    WORKING_REGISTERS,
)
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.strides import Strided, viewed
from matmul_book.parts.batches import BatchIndex
from matmul_book.parts.mma import Accumulator
from matmul_book.parts.raster import Divisor, fast_divmod
from matmul_book.parts.tiling import Parameters, Persistent, WithProducer
from matmul_book.parts.tma import TensorMap
from matmul_book.ptx.arithmetic import select
from matmul_book.ptx.part import Part, collective

MAX_DEPTH = 128
_ITEMSIZE = 2
_BARRIER_ROOM = 1024

Fitted = Any  # an int; or None, until the depth is known


class Heads(Part):
    """An array of shape (..., length, depth), for TMA. `heads[i]` is the map of its i-th matrix.

    With `transposed`, the matrices and the `tile` are (depth, length). `promotion` is as for a
    `TensorMap`. Make it on the host.
    """

    def __init__(
        self, array: Strided, tile: tuple[int, int], transposed: bool = False, promotion: int = 256
    ) -> None:
        array = viewed("array", array)
        stack, steps, first = stacked(array)
        stack, order = (stack.mT, "F") if transposed else (stack, "C")
        self.matrices = TensorMap(stack, tile, order=order, promotion=promotion)
        self.layers = BatchIndex(array.shape[:-2], steps or (0,), first)
        self.layout = self.matrices.layout

    def __getitem__(self, head: int) -> TensorMap:
        return self.matrices.of_layer(self.layers.of(head))


class Mask(Part):
    """Which keys each query sees: here, all the `keys` that exist. Make it on the host."""

    def __init__(self, keys: int) -> None:
        self.keys = keys

    def seen_by(self, query: int) -> int:
        """This query sees the keys before this one."""
        return self.keys

    def steps(self, row: int, cfg: "AttentionTiling") -> int:
        """How many tiles of keys the tile of queries that starts at `row` needs: at least one."""
        return max(self.seen_by(row + cfg.tile_m - 1) - 1, 0) // cfg.tile_n + 1

    def cuts(self, row: int, col: int, cfg: "AttentionTiling") -> bool:
        """Whether it hides any of the tile of scores whose corner is (row, col)."""
        return col + cfg.tile_n > self.seen_by(row)

    @collective(WARPGROUP)
    def apply(self, r_scores: Accumulator, row: int, col: int) -> Accumulator:
        """Hidden scores become minus infinity, which gives them no weight."""
        first = col + r_scores.position(0)[1]
        ends = r_scores.matched((r_scores.row_indices() + row).map(self.seen_by) - first)
        each = zip(r_scores.values(), r_scores.offsets(), ends, strict=True)
        return r_scores.holding([select(right < end, x, -math.inf) for x, (_, right), end in each])


class CausalMask(Mask):
    """Query i sees keys 0 to `i + offset`."""

    def __init__(self, keys: int, offset: int = 0) -> None:
        self.keys, self.offset = keys, offset

    def seen_by(self, query: int) -> int:
        return select(query < self.keys - self.offset, query + self.offset + 1, self.keys)


def mask_for(causal: bool | str, queries: int, keys: int) -> Mask:
    """True lines up the first query with the first key; "lower_right", the last with the last."""
    if causal == "lower_right":
        return CausalMask(keys, keys - queries)
    return CausalMask(min(queries, keys)) if causal else Mask(keys)


class QuerySchedule(Part):
    """The order of the tiles of queries, for the heads of `q`. Make it on the host.

    Neighbours are of one head, so its keys and values are read from L2. Under a causal mask, a
    later tile has more keys. So a head's tiles go last, first, last but one, second and so on,
    and persistent blocks take them in pairs, which all cost about the same. Every other head
    goes in reverse, so that with an odd number of tiles, two heads' middle ones make a pair.
    Where there is a block for each tile, pairs would only leave half of them idle.
    """

    def __init__(self, q: Strided, causal: bool, cfg: "AttentionTiling") -> None:
        self.in_head = Divisor(ceil_div(q.shape[-2], cfg.tile_m))
        self.tiles = self.in_head.value * math.prod(q.shape[:-2])
        one_each = isinstance(cfg, Persistent) and self.tiles <= cfg.most_blocks
        self.rows, self.paired = cfg.tile_m, int(causal and self.in_head.value > 1 and not one_each)
        lots = ceil_div(self.tiles, 1 + self.paired)
        self.blocks = ceil_div(lots, ceil_div(lots, cfg.most_blocks))
        self.round = Divisor(self.blocks << self.paired)

    def tile(self, index: int) -> tuple[int, int]:
        """The head and the first row of a tile."""
        head, place = fast_divmod(index, self.in_head)
        last = self.in_head.value - 1
        place = select(head % 2, last - place, place)
        return head, self.rows * select(place % 2, place // 2, last - place // 2)

    def count(self, block: int) -> int:
        """How many tiles a persistent block takes."""
        rounds, rest = fast_divmod(self.tiles, self.round)
        return (rounds << self.paired) + min(max(rest - (block << self.paired), 0), 1 + self.paired)

    def tile_of(self, block: int, number: int) -> tuple[int, int]:
        """`tile`, for a persistent block's tile of this number."""
        lot = (number >> self.paired) * self.blocks + block
        return self.tile((lot << self.paired) + (number & self.paired))


@dataclass(frozen=True)
class AttentionTiling(WithProducer, Parameters):
    """A1's parameters: a block takes `tile_m` queries, and `tile_n` keys and values a step.

    `fitted` sets the `depth` of the tiles, and fills in whatever is None to suit it.
    """

    tile_m: Fitted = None
    tile_n: int = 128
    stages: Fitted = None
    depth: Fitted = None

    def fitted(self, depth: int) -> Self:
        """TMA fills a tile's last columns with zeros, which change no score.

        Up to depth 64 the softmax is as long as the products, so there is a third consumer.
        """
        if depth % 8 or not 0 < depth <= MAX_DEPTH:
            raise ValueError(f"the depth must be a multiple of 8, up to {MAX_DEPTH}, not {depth}")
        rows, stages = (192, 4) if depth <= 64 and self.tile_n <= 128 else (128, 2)
        sizes = {"tile_m": self.tile_m or rows, "stages": self.stages or stages}
        return replace(self, depth=round_up(depth, 32), **sizes)

    def verify(self) -> None:
        if self.tile_m not in (None, 64, 128, 192):
            raise ValueError(f"tile_m is 64 for each of 1 to 3 consumers, not {self.tile_m}")
        if self.tile_n % 16 or self.tile_n > 256:
            raise ValueError(f"tile_n must be a multiple of 16, up to 256, not {self.tile_n}")
        if not self.depth:
            return
        if (needed := self.tile_registers + WORKING_REGISTERS) > self.consumer_registers:
            raise ValueError(
                f"at depth {self.depth}, tile_n={self.tile_n} takes {needed} registers a thread, "
                f"and each of {self.consumers} consumers can have {self.consumer_registers}"
            )
        if (nbytes := self.shared_bytes(1)) > HOPPER.shared_bytes:
            raise ValueError(HOPPER.too_much_shared(nbytes))

    def shared_bytes(self, query_stages: int) -> int:
        rows = query_stages * self.tile_m + 2 * self.stages * self.tile_n
        staging = self.slice_buffers * math.prod(self.slice_shape)
        return _ITEMSIZE * (rows * self.depth + staging) + _BARRIER_ROOM

    @property
    def tile_registers(self) -> int:
        """For the scores and the result."""
        return (self.tile_n + self.depth) * WGMMA_M // WARPGROUP

    @property
    def strip(self) -> int:
        """The queries of one consumer."""
        return WGMMA_M

    @property
    def consumers(self) -> int:
        return self.tile_m // WGMMA_M

    @property
    def slice_shape(self) -> tuple[int, int]:
        return WGMMA_M, math.gcd(self.depth, 64)

    @property
    def most_blocks(self) -> int:
        return MAX_INDEX


@dataclass(frozen=True)
class PersistentAttentionTiling(Persistent, AttentionTiling):
    """A2's parameters: A1's, and the most `blocks` to launch. None is one a multiprocessor."""

    def verify(self) -> None:
        if self.tile_m == WGMMA_M:
            raise ValueError("consumers take turns, so there must be two: tile_m cannot be 64")
        super().verify()

    @property
    def tile_registers(self) -> int:
        """The last step's weights are still in use, two to a register, as new scores arrive."""
        return super().tile_registers + self.tile_n * WGMMA_M // WARPGROUP // 2

    @property
    def query_stages(self) -> int:
        """If there is room, the next tile's queries land while this one's are in use."""
        return 2 if self.shared_bytes(2) <= HOPPER.shared_bytes else 1

"""The settings of the tuned Hopper kernel, and all that follows from them."""

from dataclasses import dataclass
from functools import cached_property

from matmul_book.general.split_k import MOST_SPLITS, SPLITS
from matmul_book.layouts.arithmetic import ceil_div, whole_number
from matmul_book.layouts.dtypes import FLOAT8S, INT32, DType, accumulator_dtype
from matmul_book.layouts.hardware import (
    HOPPER,
    LINE_BYTES,
    WARPGROUP,
    WORKING_REGISTERS,
    registers_at_launch,
)
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.parts.tiling import WithProducer

# For each value of `shares`, a cluster's tiles: down, and across.
CLUSTERS = {
    "": (1, 1),
    "a": (1, 2),
    "b": (2, 1),
    "aa": (1, 4),
    "bb": (4, 1),
    "ab": (2, 2),
    "aab": (2, 4),
    "abb": (4, 2),
}
MOST_STAGES = 16
FEW_COLUMNS = 16  # a swapped tile this narrow fuses no more than these
TILE_BYTES = HOPPER.shared_bytes - 2048  # the rest is for barriers, and for a debug launch's own
_A_REGISTERS = 16  # a thread's share of a band of A, for one step
_C_ADDRESSES = 16  # registers, where a thread reads c from the ring a number at a time
_LOOP_REGISTERS = 24  # those of WORKING_REGISTERS that the mainloop needs


@dataclass(frozen=True)
class Choice:
    """How the tuned kernel is to compute one product. The cost model picks one.

    Attributes:
        tile_m: Rows of a tile: 64, 128, 192 or 256.
        tile_n: The most columns of a tile: a multiple of 16, or of 8 with `swap`, up to 256. It
            sets how many tiles lie side by side, and those share the columns as evenly as they can.
        shares: "b" for clusters of two tiles, one above the other, that share B by multicast;
            "a" for two side by side; "" for no clusters. "aa", "bb" and "ab" are clusters of four,
            and "aab" and "abb" are clusters of eight.
        alternate: Ping-pong: two consumers take whole tiles in turn, so one stores while the other
            multiplies.
        swap: Compute the transpose, B.T @ A.T. A tile's rows are then B's columns, and its
            columns are A's rows, of which it can have any multiple of 8.
        splits: K is cut into this many pieces, and a second kernel adds up their products.
        group: Rows of tiles in a group of the raster.
        prefetch: Fetch the tensor maps before they are needed.
        overlap: Programmatic dependent launch: start while the kernel before is finishing.
        evict_in: Hint to L2 that what is loaded will not be wanted again.
        evict_out: The same for what is stored.
        promotion: How many bytes L2 fetches at a time from DRAM: 256 or 128.
        ahead: An experiment that the model never picks: ask L2 for B's tiles a whole ring before
            they are loaded.
        shift: Move a tile that would hang over the bottom back inside, and load no rows past A's
            last: TMA is slow to fill with zeros.
        narrow: Step round the ring with a comparison. False, an experiment, divides.
        early: Ask L2 for the first steps' tiles while the kernel before is finishing.
        late: Deferred stores: keep a tile's results in spare registers, as far as there are any,
            and store them during the next tile.
        borrow: A block that has only one tile, with a long K, uses the staging buffers
            as more stages.
        by_gpc: Give neighbouring tiles to the clusters of one GPC, so that L2 can merge their
            requests. The next kernel then starts only as this one ends.
        depth: How many tiles of each operand a stage holds, one after the other along K: 1 or 2.
    """

    tile_m: int = 128
    tile_n: int = 256
    shares: str = ""
    alternate: bool = False
    swap: bool = False
    splits: int = 1
    group: int = 16
    prefetch: bool = True
    overlap: bool = True
    evict_in: bool = False
    evict_out: bool = False
    promotion: int = 256
    ahead: bool = False
    shift: bool = True
    narrow: bool = True
    early: bool = True
    late: bool = True
    borrow: bool = True
    by_gpc: bool = False
    depth: int = 1

    def __post_init__(self) -> None:
        for name in "tile_m", "tile_n", "splits", "group", "depth":
            whole_number(name, getattr(self, name))
        unit = 8 if self.swap else 16
        if self.tile_m % WGMMA_M or self.tile_n % unit or max(self.tile_m, self.tile_n) > 256:
            raise ValueError(
                f"a tile has a multiple of 64 rows and of {unit} columns, and at most 256 of each, "
                f"so it cannot be {self.tile_m}×{self.tile_n}"
            )
        if self.depth > 2:
            raise ValueError(f"depth must be 1 or 2, not {self.depth}")
        if self.shares not in CLUSTERS:
            raise ValueError(f"shares must be one of {list(CLUSTERS)}, not {self.shares!r}")
        if self.splits > MOST_SPLITS and self.splits not in SPLITS:
            raise ValueError(
                f"K can be cut into at most {MOST_SPLITS} pieces, or such a number times a power "
                f"of 16, not {self.splits}"
            )

    def can_read(self, dtype: DType, orders: str) -> bool:
        """wgmma transposes only 16-bit numbers. Threads can transpose tf32, but only its A."""
        if dtype.itemsize == 2 or orders == "CF":
            return True
        one_band = self.tile_m < 256 and not self.alternate and self.depth == 1
        return dtype.itemsize == 4 and one_band and orders == ("CC" if self.swap else "FF")

    def __str__(self) -> str:
        words = {
            f"{self.tile_m}×{self.tile_n}": True,
            "swapped": self.swap,
            "ping-pong": self.alternate,
            f"{self.shares.upper()} shared": self.shares,
            "by GPC": self.by_gpc,
            "double steps": self.depth == 2,
            f"K in {self.splits}": self.splits > 1,
        }
        return ", ".join(word for word, applies in words.items() if applies)


@dataclass(frozen=True)
class KernelConfig(WithProducer):
    """The kernel's compile-time constants. The rest of a `Choice` only sets arguments."""

    tile_m: int
    widest: int  # the columns of the accumulator, of which a tile may use fewer
    alternate: bool
    swap: bool
    prefetch: bool
    evict_in: bool
    ahead: bool
    narrow: bool
    depth: int
    dtype: DType
    out_dtype: DType
    deferred_slices: int = 0  # how many of `slices`, the first ones, leave during the next tile
    by_registers: bool = False  # whether the threads transpose the left-hand operand, for tf32
    c_by_tma: bool = False  # whether c comes through the ring, or else each thread reads its own
    contiguous: bool = False  # whether a split's steps are neighbours, or splits are interleaved

    @property
    def tile_k(self) -> int:
        return LINE_BYTES // self.dtype.itemsize

    @property
    def step_k(self) -> int:
        return self.depth * self.tile_k

    @property
    def c_step_n(self) -> int:
        """The columns of c that fit in A's place in a stage."""
        return LINE_BYTES // self.out_dtype.itemsize

    @property
    def sums(self) -> DType:
        return accumulator_dtype(self.dtype)

    @property
    def unit(self) -> int:
        """Every tile's width is a multiple of this. wgmma and `stmatrix` each have their say."""
        return 8 if self.swap and self.sums != INT32 else 16

    @property
    def promotes(self) -> bool:
        """Whether the threads add each step's product: tensor cores lose bits of fp8 sums."""
        return self.dtype in FLOAT8S

    @property
    def lag(self) -> int:
        """How many products a consumer leaves running while it fetches the next stage."""
        return 0 if self.promotes or self.by_registers else 1

    @property
    def consumers_per_tile(self) -> int:
        return 1 if self.alternate else {64: 1, 128: 2, 192: 3, 256: 2}[self.tile_m]

    @property
    def consumers(self) -> int:
        return 2 if self.alternate else self.consumers_per_tile

    @property
    def strip(self) -> int:
        return self.tile_m // self.consumers_per_tile

    @property
    def bands(self) -> int:
        return self.strip // WGMMA_M

    @cached_property
    def slice_n(self) -> int:
        """Columns in a slice of the result: a cache line, or half if that buys a fourth stage."""
        stage, staging = (self.tile_m + self.widest) * LINE_BYTES, self._staging(LINE_BYTES)
        halved = 4 * stage + staging // 2 <= TILE_BYTES < 4 * stage + staging
        return LINE_BYTES // (1 + halved) // self.out_dtype.itemsize

    def _staging(self, line_bytes: int) -> int:
        return self.slice_buffers * WGMMA_M * line_bytes

    @property
    def ring_bytes(self) -> int:
        """What the staging buffers leave."""
        return TILE_BYTES - self._staging(self.slice_n * self.out_dtype.itemsize)

    @cached_property
    def slices(self) -> list[tuple[int, int]]:
        """Each slice's first column and width, at which every band has one of its own."""
        starts = range(0, self.widest, self.slice_n)
        return [(col, min(self.slice_n, self.widest - col)) for col in starts]

    def slice_registers(self, width: int) -> int:
        """A thread's, for a slice that has been rounded."""
        return WGMMA_M * width * self.out_dtype.itemsize // (4 * WARPGROUP)

    def room_to_defer(self, scaled: bool) -> int:
        """How many slices fit beside the next tile's sums. Ping-pong hides its stores already."""
        spare = self.consumer_registers - self._sum_registers - _LOOP_REGISTERS
        spare -= self._scale_registers * scaled
        spare -= _C_ADDRESSES * (self.c_by_tma and self.swap and self.out_dtype.itemsize == 4)
        fit = spare // (self.bands * self.slice_registers(self.slice_n))
        return 0 if self.alternate or self.promotes else max(0, min(fit, len(self.slices)))

    def has_room(self, scaled: bool) -> bool:
        """Whether the scales, if there are any, can wait in registers during the mainloop."""
        waiting = scaled * self._scale_registers
        return self._sum_registers + waiting + WORKING_REGISTERS <= self.consumer_registers

    @property
    def _scale_registers(self) -> int:
        """Two for each band's rows, and two for every 64 columns."""
        return 2 * (self.bands + ceil_div(self.widest, 64))

    @property
    def _sum_registers(self) -> int:
        """With those of A, if it goes by registers."""
        return self.widest // 2 * (self.bands + self.promotes) + _A_REGISTERS * self.by_registers

    @property
    def obstacle(self) -> str | None:
        """Why the hardware cannot run this, if it cannot."""
        needed = self._sum_registers + WORKING_REGISTERS
        one_band = self.widest // 2 + _A_REGISTERS * self.by_registers + WORKING_REGISTERS
        if needed > self.consumer_registers or one_band > registers_at_launch(self.threads):
            return (
                f"a {self.tile_m}×{self.widest} tile of {self.dtype} products needs {needed} "
                f"registers a thread, and each consumer can have {self.consumer_registers}"
            )
        return None

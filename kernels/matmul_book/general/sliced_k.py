"""Sliced-K: a block's warps share out a step's k-blocks, and each sums the whole tile of C.

Warps with a rectangle each read A and B from shared memory several times between them. These read
them once. In return, they must add up their sums after the loop.
"""

from itertools import product

from matmul_book.general.portable_tilings import TypedTiling
from matmul_book.layouts.dtypes import DType
from matmul_book.layouts.hardware import WARP
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.layouts.warp_plan import BAND
from matmul_book.parts.tiles import Tile, Tiles
from matmul_book.parts.warp_product import Slice, WarpAccumulator, load_whole_slice, multiply_slice
from matmul_book.ptx.memory import load_shared_numbers, store
from matmul_book.ptx.part import part
from matmul_book.ptx.threads import named_barrier, thread_index

_ROUND = 2 * BAND  # rows of each warp's rectangle that are added up at a time
_EACH = 4  # sums in a chunk


@part
def sliced_mma(
    r_acc: WarpAccumulator, r_held: Slice, s_a: Tile, s_b: Tile, cfg: TypedTiling
) -> tuple[WarpAccumulator, Slice]:
    """`staggered_mma` of this warp's k-blocks alone."""
    for index in range(0, cfg.k_blocks, cfg.warps.warps):
        r_loaded = load_whole_slice(s_a, s_b, index + thread_index() // WARP)
        r_acc, r_held = multiply_slice(r_acc, r_held), r_loaded
    return r_acc, r_held


@part
def add_up(
    r_acc: WarpAccumulator, dtype: DType, s_spare: Tiles, cfg: TypedTiling
) -> WarpAccumulator:
    """Each warp gets all the warps' sums for its own rectangle, and adds them in order.

    They go through `s_spare`, with which all must have finished. It is free again afterwards.
    """
    warps, (warp, lane) = cfg.warps, divmod(thread_index(), WARP)
    write, read = store("shared", dtype, _EACH), load_shared_numbers(dtype, _EACH)
    chunks = list(product(range(0, _ROUND, BAND), range(0, warps.warp_n, 2 * BAND)))

    def address(sender: int, receiver: int, chunk: int) -> int:
        slot = (sender * warps.warps + receiver) * len(chunks) + chunk
        return s_spare.address + (slot * WARP + lane) * CHUNK

    sums = []
    for start in range(0, warps.warp_m, _ROUND):
        for receiver, (i, (down, right)) in product(range(warps.warps), enumerate(chunks)):
            top, left = warps.corner(receiver)
            band = r_acc.band(top + start + down)
            write(address(warp, receiver, i), band[(left + right) // 4 :][:_EACH])
        named_barrier(0, cfg.threads)
        for i in range(len(chunks)):
            terms = [read(address(sender, warp, i)) for sender in range(warps.warps)]
            sums += [sum(rest, first) for first, *rest in zip(*terms, strict=True)]
        named_barrier(0, cfg.threads)
    return WarpAccumulator(warps, tuple(sums))

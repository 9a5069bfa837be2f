"""What kernels are made of. Everything here runs on the GPU and in the simulator."""

from matmul_book.parts.barriers import Barrier, Barriers, shared_barrier, shared_barriers
from matmul_book.parts.epilogues import store_direct, store_staged, write_slice
from matmul_book.parts.fragments import (
    Fragment,
    shared_address,
    wmma_load_a,
    wmma_load_b,
    wmma_multiply,
    wmma_store,
    wmma_zeros,
)
from matmul_book.parts.mma import Accumulator, warpgroup_mma, warpgroup_wait, zero_accumulator
from matmul_book.parts.pipeline import Pipeline
from matmul_book.parts.raster import Divisor, Raster, fast_divmod
from matmul_book.parts.tiles import (
    TensorMap,
    Tile,
    Tiles,
    shared_tile,
    shared_tiles,
    tma_load,
    tma_store,
)
from matmul_book.parts.tiling import GroupedTiling, RingTiling, Square, StagedTiling, Tiling
from matmul_book.parts.warpgroups import (
    grow_registers,
    leads_block,
    leads_warpgroup,
    shrink_registers,
    sync_warpgroup,
    thread_in_warpgroup,
    warpgroup_index,
)
from matmul_book.ptx.launch import Launch
from matmul_book.ptx.part import Part, part

__all__ = [
    "Accumulator",
    "Barrier",
    "Barriers",
    "Divisor",
    "Fragment",
    "GroupedTiling",
    "Launch",
    "Part",
    "Pipeline",
    "Raster",
    "RingTiling",
    "Square",
    "StagedTiling",
    "TensorMap",
    "Tile",
    "Tiles",
    "Tiling",
    "fast_divmod",
    "grow_registers",
    "leads_block",
    "leads_warpgroup",
    "part",
    "shared_address",
    "shared_barrier",
    "shared_barriers",
    "shared_tile",
    "shared_tiles",
    "shrink_registers",
    "store_direct",
    "store_staged",
    "sync_warpgroup",
    "thread_in_warpgroup",
    "tma_load",
    "tma_store",
    "warpgroup_index",
    "warpgroup_mma",
    "warpgroup_wait",
    "wmma_load_a",
    "wmma_load_b",
    "wmma_multiply",
    "wmma_store",
    "wmma_zeros",
    "write_slice",
    "zero_accumulator",
]

"""The book's figures, computed from the kernels' layouts, simulator traces and recorded results."""

from matmul_book.figures.bank_maps import bank_explorer, banks
from matmul_book.figures.epilogue import direct_store, epilogue_flow, shared_memory
from matmul_book.figures.figure import Figure
from matmul_book.figures.fragment_maps import fragment_explorer, fragments, number_formats
from matmul_book.figures.measured import (
    cache_effect,
    gain_by_k,
    ladder,
    power,
    roofline,
    speed_by_group,
    speed_by_stages,
    stopwatches,
)
from matmul_book.figures.order import order_explorer, tile_order
from matmul_book.figures.tiles import block_work, box, descriptor, mma_steps, tensor_memory
from matmul_book.figures.timeline import draw_timelines, timelines
from matmul_book.figures.traces import ring, ring_explorer, sequence, traffic

__all__ = [
    "Figure",
    "bank_explorer",
    "banks",
    "block_work",
    "box",
    "cache_effect",
    "descriptor",
    "direct_store",
    "draw_timelines",
    "epilogue_flow",
    "fragment_explorer",
    "fragments",
    "gain_by_k",
    "ladder",
    "mma_steps",
    "number_formats",
    "order_explorer",
    "power",
    "ring",
    "ring_explorer",
    "roofline",
    "sequence",
    "shared_memory",
    "speed_by_group",
    "speed_by_stages",
    "stopwatches",
    "tensor_memory",
    "tile_order",
    "timelines",
    "traffic",
]

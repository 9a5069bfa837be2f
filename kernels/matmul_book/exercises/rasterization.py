"""The exercises on the order in which blocks take their tiles."""

from itertools import product
from typing import Any

from matmul_book import parts
from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import (
    Simulated,
    Wrong,
    as_numbers,
    expect,
    launches_product,
    written,
)
from matmul_book.exercises.speed import reaches
from matmul_book.figures.order import tiles_in_order
from matmul_book.simulator.timing.cache import Panel, misses, reads_of
from matmul_book.simulator.timing.cards import CARDS

_ROWS, _COLS, _K = 128, 64, 8192  # the chapter's large problem, in tiles of 128×256
_OF_A, _OF_B = 2 * 128 * _K, 2 * 256 * _K  # bytes in a tile row, and in a tile column


def column_order_time(answer: Any) -> str:
    milliseconds = (_COLS * _ROWS * _OF_A + _COLS * _OF_B) / 4.8e9
    mistakes = {
        0.1: "That reads A and B once. Each column of tiles must fetch A again.",
        1.8: "An element has two bytes.",
        7.2: "A is fetched again for each column of tiles, and not for each row.",
        10.7: "That has no cache at all. The blocks of one column share its tiles of B.",
    }
    otherwise = "Count the bytes, divide by the bandwidth, and give milliseconds to one decimal."
    expect(round(as_numbers(answer, 1)[0], 1), round(milliseconds, 1), mistakes, otherwise)
    return "That is 17 GB. The tensor cores need 4.4 ms at their peak, so DRAM should just keep up."


def count_strips(answer: Any) -> str:
    rows, cols = zip(*tiles_in_order(16, 16, 8, 32), strict=True)
    mistakes = {
        18: "That is the plain order, with no groups.",
        32: "That counts the blocks. Those in one row share A's tiles, and in one column B's.",
        64: "That is two for each block, but blocks in the same row or column share them.",
        16: "The wave ends before it is as wide as the group is tall.",
        24: "The wave ends before it has crossed the whole group.",
    }
    otherwise = "Draw the wave's rectangle of tiles, and add its two sides."
    expect(answer, len(set(rows)) + len(set(cols)), mistakes, otherwise)
    return "The wave is 8 tiles tall and 4 wide. Column order would read 16 + 2."


def grouped_order(answer: Any) -> str:
    do_without(answer, parts.Raster, tiles_in_order)
    for rows, cols, group in (8, 8, 4), (7, 3, 3), (3, 5, 8), (11, 5, 4), (7, 2, 5), (3, 4, 1):
        for block, tile in enumerate(tiles_in_order(rows, cols, group, rows * cols)):
            if (got := as_numbers(answer(block, rows, cols, group), 2)) != tile:
                raise Wrong(
                    f"With {rows}×{cols} tiles in groups of {group}, block {block} is in group "
                    f"{tile[0] // group} and takes tile {tile}. Yours gives {written(got)}."
                )
    return "It agrees with V3's Raster, short last groups included."


def _in_groups(group: int) -> list[tuple[int, int]]:
    return sorted(product(range(_ROWS), range(_COLS)), key=lambda x: (x[0] // group, x[1], x[0]))


def _gigabytes(order: list[tuple[int, int]]) -> float:
    """What the estimate's model of L2 says that an H200 reads from DRAM."""
    panels = [
        Panel(block, 0, start, nbytes)
        for block, (row, col) in enumerate(order)
        for start, nbytes in ((2 * row, _OF_A), (2 * col + 1, _OF_B))
    ]
    card, each = CARDS["H200"], _OF_A + _OF_B
    reads = reads_of(panels, len(order), card.multiprocessors, 2 * 128 * 256 / each)
    return misses(reads, card)[0].missed * each * len(order) / 1e9


def own_order(answer: Any) -> str:
    owners: dict[Any, int] = {}
    for block in range(_ROWS * _COLS):
        row, col = tile = as_numbers(answer(block), 2)
        if row not in range(_ROWS) or col not in range(_COLS):
            raise Wrong(f"Block {block} takes tile {written(tile)}, which C does not have.")
        if (first := owners.setdefault((int(row), int(col)), block)) != block:
            raise Wrong(f"Blocks {first} and {block} both take tile {written(tile)}.")
    order = list(owners)
    yours, v2, v3 = map(_gigabytes, (order, _in_groups(_ROWS), _in_groups(16)))
    score = (
        f"L2's misses are estimated at {yours:.1f} GB, "
        f"against {v2:.1f} in V2's order and {v3:.1f} in V3's."
    )
    if yours > v2 / 2:
        raise Wrong(f"Every tile is taken, but too little is shared. {score}")
    height = next(i for i, (_, col) in enumerate(order) if col != order[0][1])
    if order == _in_groups(height):
        raise Wrong(f"That is V3's order, in groups of {height}. Try one of your own. {score}")
    return score


def faster_order(launch_of: Any) -> Simulated:
    run = launches_product(launch_of, (136, 264, 8))
    return reaches(520, launch_of, run, "A wave's blocks now share what they read.", (8192,) * 3)

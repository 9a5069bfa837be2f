"""The exercises on the order in which blocks take their tiles."""

from typing import Any

from matmul_book import parts
from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import Wrong, as_numbers, expect, written
from matmul_book.figures.order import tiles_in_order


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


def _walks(answer: Any, snakes: bool, *cases: tuple[int, int, int]) -> None:
    for rows, cols, group in cases:
        for block, (row, col) in enumerate(tiles_in_order(rows, cols, group, rows * cols)):
            tile = row, cols - 1 - col if snakes and row // group % 2 else col
            if (got := as_numbers(answer(block, rows, cols, group), 2)) != tile:
                raise Wrong(
                    f"With {rows}×{cols} tiles in groups of {group}, block {block} is in group "
                    f"{row // group} and takes tile {tile}. Yours gives {written(got)}."
                )


def grouped_order(answer: Any) -> str:
    do_without(answer, parts.Raster, tiles_in_order)
    _walks(answer, False, (8, 8, 4), (7, 3, 3), (3, 5, 8), (11, 5, 4), (7, 2, 5), (3, 4, 1))
    return "It agrees with V3's Raster, short last groups included."


def snake_order(answer: Any) -> str:
    _walks(answer, True, (8, 8, 4), (9, 5, 3), (3, 5, 8), (7, 4, 2), (4, 3, 1))
    return "Each group starts with the tile columns of B that the last one has just read."

"""The exercises on waves, pieces of K and tiles."""

from collections import Counter
from typing import Any

from matmul_book.exercises.borrowing import do_without
from matmul_book.exercises.judging import Wrong, as_numbers, expect, written
from matmul_book.general.choosing import choose
from matmul_book.general.cost import predict
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work, work_tiles_of
from matmul_book.layouts.arithmetic import ceil_div

_WIDTHS = range(112, 257, 16)


def pieces_of_k(answer: Any) -> str:
    work, c = Work.dense((384, 768, 24576)), 384 * 768
    pieces = work.multiprocessors // work_tiles_of(work, Choice(128, 128))
    mistakes = {
        (8, 8 * c * 4): "That makes more blocks than there are multiprocessors.",
        (7, 7 * c * 2): "The partial sums are float32, whatever the type of C.",
        (7, 7 * c): "The second counts elements, not bytes.",
        (7, c * 4): "Each piece needs a C of its own.",
    }
    otherwise = "Each piece of each tile is a block, and writes a whole tile of partial sums."
    expect(answer, (pieces, 4 * pieces * c), mistakes, otherwise)
    return "18 tiles in 7 pieces make 126 blocks. An eighth piece would start a second wave."


def best_width(best: Any) -> str:
    do_without(best, choose, predict)

    def span(m: int, n: int, width: int) -> int:
        return ceil_div(work_tiles_of(Work.dense((m, n, 64)), Choice(128, width)), 132) * width

    def chosen(m: int, n: int) -> int:
        (width,) = as_numbers(best(m, n, list(_WIDTHS)), 1)
        if width not in _WIDTHS:
            raise Wrong(f"For {m}×{n} it returned {width:g}, which is not one of the widths.")
        return int(width)

    for m, n in (1536, 1536), (3072, 3072), (128, 14336), (1300, 2900), (5000, 700), (650, 7000):
        got, least = chosen(m, n), min(span(m, n, width) for width in _WIDTHS)
        if span(m, n, got) != least:
            raise Wrong(
                f"For {m}×{n}, width {got} gives each multiprocessor {span(m, n, got)} columns to "
                f"do, and another gives {least}."
            )
    work = Work.dense((1536, 1536, 1536), "F")
    loss = predict(work, Choice(128, chosen(1536, 1536))) / predict(work, choose(work))
    return f"At 1536³, the book's model puts your tile within {loss - 1:.0%} of its own pick."


def stream_k(share: Any) -> str:
    for tiles, steps, blocks in (5, 8, 4), (7, 10, 3), (2, 9, 5), (6, 4, 3), (3, 1, 2):
        shares = [list(share(block, tiles, steps, blocks)) for block in range(blocks)]
        if why := _not_stream_k(shares, tiles, steps):
            raise Wrong(f"With {tiles} tiles of {steps} steps on {blocks} blocks, {why}.")
    return "No block has more than one step over any other, and at most two of its tiles are cut."


def _not_stream_k(shares: list[list[Any]], tiles: int, steps: int) -> str:
    taken = []
    for block, pieces in enumerate(shares):
        mine: list[int] = []
        for piece in (as_numbers(piece, 3) for piece in pieces):
            if not all(x.is_integer() for x in piece):
                return f"block {block}'s {written(piece)} has part of a step"
            tile, first, stop = map(int, piece)
            if not (0 <= tile < tiles and 0 <= first < stop <= steps):
                return f"block {block}'s {tile, first, stop} is empty, or reaches outside a tile"
            mine += range(tile * steps + first, tile * steps + stop)
        taken.append(mine)
    counts = Counter(step for mine in taken for step in mine)
    for step in range(tiles * steps):
        if counts[step] != 1:
            return f"step {step % steps} of tile {step // steps} is taken {counts[step]} times"
    if (most := max(map(len, taken))) > (least := min(map(len, taken))) + 1:
        return f"one block takes {most} steps and another {least}"
    for block, (mine, pieces) in enumerate(zip(taken, shares, strict=True)):
        if max(mine) - min(mine) >= len(mine) or len(pieces) > len({x // steps for x in mine}):
            return f"block {block} has more pieces than it needs, and each must be added up later"
    return ""

"""Ways to share out a product: waves, pieces of K, ping-pong and overlapping launches."""

import math
from collections.abc import Sequence
from itertools import groupby

from matmul_book.benchmark.results import Shape, name_shape
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, counted, live
from matmul_book.figures.palette import Colour
from matmul_book.figures.plot import Job, schedules
from matmul_book.general.tuning import Choice
from matmul_book.general.work import Work, work_tiles_of
from matmul_book.layouts.arithmetic import ceil_div, whole_number

__all__ = ["overlapping_launches", "ping_pong", "split_k", "stream_k", "wave_explorer", "waves"]

_TOP, _TALL = 40, 190
_MOST_WAVES = 40
_SIDE, _TILE = 44, 66  # a tile of C, down and across
_KERNELS = "first kernel: multiply", "second kernel: add, in order"


def waves(shape: Shape, choice: Choice, longest: float | None = None) -> Figure:
    """Each multiprocessor's tiles, stacked in time. A tile's height is the work in it.

    `longest` sets the top of the scale, in units of the time that a perfect share would take.
    """
    work = Work.dense(shape)
    (m, n, k), jobs, lanes = work.shape, work_tiles_of(work, choice), work.multiprocessors
    count = ceil_div(jobs, lanes)
    if count > _MOST_WAVES:
        raise ValueError(f"at most {_MOST_WAVES} waves can be drawn, and this takes {count}")
    each = (
        choice.tile_m * choice.tile_n * ceil_div(k, 64 * choice.splits) * 64 * lanes / (m * n * k)
    )
    scale, bottom = _TALL / max(longest or 0, count * each), _TOP + _TALL

    def draw(canvas: Canvas) -> None:
        left, right, height = canvas.fit(60, 44), canvas.right - 4, each * scale
        width, gap = (right - left) / lanes, canvas.fit(1, 0.6)
        canvas.box(left, bottom - count * height, right - left, count * height, ink.FAINT)
        for wave in range(count):
            busy, fill = min(lanes, jobs - wave * lanes), ink.tint(ink.C, 1 - 0.35 * (wave % 2))
            canvas.box(left, bottom - (wave + 1) * height, busy * width, height - 1, fill)
        for lane in range(1, lanes):
            canvas.box(left + lane * width - gap / 2, _TOP, gap, _TALL, ink.PAPER)
        ideal = bottom - scale
        canvas.line([(left - 4, ideal), (right + 4, ideal)], ink.INK, 1.5, dashed=True)
        canvas.text(left - 8, ideal, "ideal", 12, "end")
        canvas.text(canvas.fit(15, 6), 18, "time ↑")
        canvas.text((left + right) / 2, bottom + 18, f"{lanes} multiprocessors", 13, "middle")
        canvas.legend(right, 18, {"a tile": ink.C, "idle": ink.FAINT})
        canvas.height = bottom + 36

    caption = (
        f"{name_shape(shape)} in tiles of {choice}: {jobs} tiles, {counted(count, 'wave')}. "
        f"Useful work fills {1 / (count * each):.0%} of the tensor cores' time."
    )
    return Figure(both_layouts(draw), caption, f"Tiles stacked on each multiprocessor. {caption}")


def wave_explorer(shape: Shape, widths: Sequence[int] = range(128, 257, 16)) -> Figure:
    """`waves` for tiles of 128 rows, live: slide their width."""
    work = Work.dense(shape)
    spans = (
        ceil_div(work_tiles_of(work, Choice(128, n)), work.multiprocessors) * n for n in widths
    )
    longest = max(spans) * 128 * work.multiprocessors / math.prod(shape[:2])
    return live(
        lambda width: waves(shape, Choice(128, width), longest),
        Control("tile_n", widths, widths[-1]),
    )


def split_k(splits: int = 3, steps: int = 12) -> Figure:
    """One tile of C, whose steps along K are dealt out to `splits` blocks."""
    if not 2 <= whole_number("splits", splits) <= min(4, whole_number("steps", steps)):
        raise ValueError(f"2 to 4 pieces of at least one step can be drawn, not {splits}")
    colours = [ink.tint(colour, 0.75) for colour in ink.CYCLE[3 : 3 + splits]]
    canvas = both_layouts(
        lambda canvas: canvas.fit(_split_across, _split_down)(canvas, colours, steps)
    )
    caption = (
        f"K's {steps} steps, dealt out to {splits} blocks. Each leaves its own float32 sums in a "
        "workspace, and a second kernel adds them up."
    )
    return Figure(canvas, caption, f"Diagram of a product cut along K. {caption}")


def _operands(
    canvas: Canvas, left: float, length: float, colours: list[Colour], steps: int
) -> float:
    """A tile row of A times a tile column of B, coloured by block. Returns their middle's y."""
    step, middle, b_left = length / steps, 44 + length / 2, left + length + 46
    for i in range(steps):
        colour = colours[i % len(colours)]
        canvas.box(left + i * step, middle - _SIDE / 2, step, _SIDE, colour, ink.PAPER)
        canvas.box(b_left, 44 + i * step, _SIDE, step, colour, ink.PAPER)
    canvas.text(left + length / 2, middle - _SIDE / 2 - 14, "a tile row of A", 13, "middle")
    canvas.text(b_left - 23, middle, "@", 15, "middle")
    canvas.text(b_left + _SIDE / 2, 30, "a tile column of B", 13, "middle")
    return middle


def _split_across(canvas: Canvas, colours: list[Colour], steps: int) -> None:
    middle = _operands(canvas, 20, 170, colours, steps)
    for piece, colour in enumerate(colours):
        y = middle + (piece - (len(colours) - 1) / 2) * (_SIDE + 6)
        canvas.arrow((292, middle + (y - middle) / 4), (412, y))
        canvas.box(420, y - _SIDE / 2, _TILE, _SIDE, colour, ink.MUTED, f"block {piece}")
        canvas.arrow((494, y), (614, middle + (y - middle) / 4))
    canvas.box(624, middle - _SIDE / 2, _TILE, _SIDE, ink.C, label="tile of C")
    for x, words in zip((356, 570), _KERNELS, strict=True):
        canvas.text(x, 244, words, 13, "middle", ink.MUTED)
    canvas.height = 262


def _split_down(canvas: Canvas, colours: list[Colour], steps: int) -> None:
    middle = canvas.width / 2
    _operands(canvas, 64, 132, colours, steps)
    for y, words in zip((194, 330), _KERNELS, strict=True):
        canvas.text(middle, y, words, 13, "middle", ink.MUTED)
    for piece, colour in enumerate(colours):
        x = middle + (piece - (len(colours) - 1) / 2) * (_TILE + 16)
        canvas.arrow((middle + (x - middle) / 4, 208), (x, 244))
        canvas.box(x - _TILE / 2, 250, _TILE, _SIDE, colour, ink.MUTED, f"block {piece}")
        canvas.line([(x, 298), (middle + (x - middle) * 0.8, 318)], ink.INK, 1.5)
        canvas.arrow((middle + (x - middle) * 0.55, 342), (middle + (x - middle) / 4, 370))
    canvas.box(middle - _TILE / 2, 376, _TILE, _SIDE, ink.C, label="tile of C")
    canvas.height = 432


def stream_k(tiles: int = 5, steps: int = 8, blocks: int = 4) -> Figure:
    """The steps of a few tiles, dealt out by whole tiles and then by stream-K."""
    whole_number("blocks", blocks)
    if whole_number("tiles", tiles) > 6 or whole_number("steps", steps) > 16 or blocks > 8:
        raise ValueError("at most 6 tiles of 16 steps on 8 blocks can be drawn")
    colours, total = [ink.tint(colour, 0.6) for colour in ink.CYCLE], tiles * steps

    def in_turn(mine: Sequence[int]) -> list[Job]:
        """A block's steps, counted through all the tiles."""
        jobs, start = [], 0
        for tile, run in groupby(mine, lambda step: step // steps):
            jobs.append(Job(start, length := len(list(run)), colours[tile], f"tile {tile}"))
            start += length
        return jobs

    whole, streamed = {}, {}
    for i in range(blocks):
        whole[f"block {i}"] = in_turn([x for x in range(total) if x // steps % blocks == i])
        streamed[f"block {i}"] = in_turn(range(total * i // blocks, total * (i + 1) // blocks))
    canvas = schedules({"Whole tiles": whole, "Stream-K": streamed}, {"idle": ink.FAINT})
    caption = (
        f"{tiles} tiles of {steps} steps on {blocks} blocks. The busiest block takes "
        f"{ceil_div(tiles, blocks) * steps} steps with whole tiles, and {ceil_div(total, blocks)} "
        "with stream-K. Adding up the pieces of a tile is not drawn."
    )
    return Figure(canvas, caption, f"Two schedules. {caption}")


def ping_pong() -> Figure:
    """A sketch of two consumers that share each tile, and of two that take tiles in turn."""
    tiles, mainloop, epilogue = 4, 4, 1  # for half a tile

    def work(some: range, pitch: int, halves: int) -> list[Job]:
        products = [Job(i * pitch, mainloop, ink.MULTIPLY, f"tile {i}") for i in some]
        return products + [Job(i * pitch + mainloop, halves * epilogue, ink.STORE) for i in some]

    shared = {f"consumer {i}": work(range(tiles), mainloop + epilogue, 1) for i in (0, 1)}
    in_turn = {f"consumer {i}": work(range(i, tiles, 2), mainloop, 2) for i in (0, 1)}
    legend = {"mainloop": ink.MULTIPLY, "epilogue": ink.STORE, "waiting": ink.FAINT}
    caption = (
        "A sketch, not a measurement. With ping-pong, one consumer or the other is in its mainloop "
        "until the last tile's epilogue."
    )
    canvas = schedules({"Cooperative: half of each tile": shared, "Ping-pong": in_turn}, legend)
    return Figure(canvas, caption, f"Two schedules for {tiles} tiles. {caption}")


def overlapping_launches() -> Figure:
    """A sketch of three short kernels, with and without programmatic dependent launch."""
    kernels, start_up, work = 3, 2, 4
    plans = {
        name: {
            f"kernel {i}": [
                Job(i * pitch, start_up, ink.YELLOW),
                Job(i * pitch + start_up, work, ink.MULTIPLY),
            ]
            for i in range(kernels)
        }
        for name, pitch in (("One after another", start_up + work), ("Overlapping", work))
    }
    legend = {"launch and set-up": ink.YELLOW, "loads, products, stores": ink.MULTIPLY}
    caption = "A sketch, not a measurement. Only a kernel's start overlaps the kernel before it."
    return Figure(
        schedules(plans, legend), caption, f"Two schedules for {kernels} kernels. {caption}"
    )

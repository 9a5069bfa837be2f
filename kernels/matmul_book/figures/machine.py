"""The GPU itself: its parts, what a warp's request moves, and its measured limits."""

from matmul_book.benchmark.results import Rows
from matmul_book.figures import palette as ink
from matmul_book.figures.canvas import MARGIN, Canvas, both_layouts
from matmul_book.figures.figure import Control, Figure, counted, live
from matmul_book.figures.measured import Source, chart, opened, study
from matmul_book.figures.plot import Axis, Plot, bars, in_words, line_chart
from matmul_book.ladder.versions import VERSIONS, configure
from matmul_book.layouts.arithmetic import whole_number
from matmul_book.layouts.cards import DATA_SHEETS, SCHEDULERS
from matmul_book.layouts.hardware import REGISTERS_PER_SM, SECTOR_BYTES, WARP
from matmul_book.simulator.requests import in_sectors

__all__ = [
    "bandwidths",
    "divergence",
    "latencies",
    "multiprocessor",
    "roofline",
    "scheduler",
    "scheduler_explorer",
    "sector_explorer",
    "sectors",
    "speed_by_stride",
    "speed_by_warps",
]

_WORD = 4
_WORDS_IN_A_SECTOR = SECTOR_BYTES // _WORD
_STRIDES = (1, 2, 4, 8)
_WORK, _WAIT, _SLOTS = 2, 10, 36  # in the sketch of a scheduler
_MEMORY, _UNIT = ink.tint(ink.BLUE, 0.35), ink.tint(ink.GREEN, 0.4)
_INSIDE = {"L1": 2**15, "L2": 2**22, "DRAM": 2**29}  # sizes of array that each level serves
_SHEETS = {"NVIDIA H200": DATA_SHEETS["H200"], "NVIDIA H100 80GB HBM3": DATA_SHEETS["H100"]}


def multiprocessor() -> Figure:
    """One multiprocessor of an H200, and the memories below it."""
    card = DATA_SHEETS["H200"]
    registers = f"registers, {REGISTERS_PER_SM * _WORD // SCHEDULERS // 1024} KB"
    quarter = (
        ("warp scheduler", ink.tint(ink.ORANGE, 0.4)),
        (registers, _MEMORY),
        (f"{WARP} float32 units", _UNIT),
        ("tensor core", ink.tint(ink.GREEN, 0.8)),
    )

    def draw(canvas: Canvas) -> None:
        left, across = canvas.fit((60, 4), (MARGIN, 2))
        width, high = canvas.width - 2 * left - 12, 4 * 28 + 16
        height = 34 + SCHEDULERS // across * high + 46
        for shift in 12, 6, 0:
            canvas.box(left + shift, 20 - shift, width, height, ink.PAPER, ink.MUTED)
        canvas.text(left + 10, 37, f"Multiprocessor, one of {card.multiprocessors}", bold=True)
        wide = (width - 12) / across
        for i in range(SCHEDULERS):
            x, y = left + 10 + i % across * wide, 54 + i // across * high
            canvas.box(x, y, wide - 8, high - 8, ink.tint(ink.FAINT, 0.7))
            for j, (name, colour) in enumerate(quarter):
                canvas.box(x + 5, y + 5 + 28 * j, wide - 18, 26, colour, label=name)
        y = 20 + height
        canvas.box(left + 10, y - 44, width - 20, 34, _MEMORY, label="shared memory and L1, 256 KB")
        for name in "L2 cache, 50 MB, common to all", "DRAM, 141 GB: the arrays live here":
            middle = left + width / 2
            canvas.arrow((middle - 10, y + 2), (middle - 10, y + 24), ink.MUTED)
            canvas.arrow((middle + 10, y + 24), (middle + 10, y + 2), ink.MUTED)
            canvas.box(left, y + 26, width + 12, 36, _MEMORY, label=name, size=13)
            y += 62
        canvas.height = y + 10

    caption = "An H200, by NVIDIA's figures. Blue stores numbers, and green computes with them."
    alt = (
        "A multiprocessor has four quarters, each with a warp scheduler, registers, float32 units "
        "and a tensor core, above their shared memory and L1. Below all of them lie L2 and DRAM."
    )
    return Figure(both_layouts(draw), caption, alt)


def sectors(stride: int = 1, start: int = 0) -> Figure:
    """The sectors that a warp moves when lane i reads the float32 `g_x[start + stride * i]`."""
    if whole_number("stride", stride) > max(_STRIDES) or whole_number("start", start, least=0) > 7:
        raise ValueError(f"stride must be from 1 to {max(_STRIDES)}, and start from 0 to 7")
    lanes = {start + stride * lane: lane for lane in range(WARP)}
    moved = {word // _WORDS_IN_A_SECTOR for word in lanes}
    _, taken, fewest = in_sectors([(word * _WORD, _WORD) for word in lanes])
    key = {"wanted, by this lane": ink.BLUE, "moved for nothing": ink.tint(ink.RED, 0.4)}

    def draw(canvas: Canvas) -> None:
        across, left, gap = canvas.fit((4, 20, 10), (2, MARGIN, 8))
        side = (canvas.right - left - gap * (across - 1)) / (across * _WORDS_IN_A_SECTOR)
        top = canvas.legend(left, 14, key) + 18
        for word in range(WARP * max(_STRIDES)):
            sector, place = divmod(word, _WORDS_IN_A_SECTOR)
            x = left + (sector % across * _WORDS_IN_A_SECTOR + place) * side + sector % across * gap
            y = top + sector // across * 25
            wanted, wasted = key.values()
            fill = wanted if word in lanes else wasted if sector in moved else ink.FAINT
            canvas.box(x, y, side, 20, fill, ink.PAPER, lanes.get(word, ""), 11)
        canvas.height = y + 30

    index = (f"{start} + " if start else "") + (f"{stride} * lane" if stride > 1 else "lane")
    caption = (
        f"Reading g_x[{index}] moves {taken} sectors, and {fewest / taken:.0%} of their bytes "
        "are wanted. Each square is a float32, and each group of eight is a sector."
    )
    return Figure(both_layouts(draw), caption, f"Map of an array in sectors. {caption}")


def sector_explorer() -> Figure:
    """`sectors`, live: choose the stride, and the first element."""
    return live(sectors, Control("stride", _STRIDES, 2), Control("start", (0, 1), 0))


def scheduler(warps: int = 2) -> Figure:
    """A sketch of one warp scheduler, whose warps each work a little and then wait for a load."""
    if whole_number("warps", warps) > 8:
        raise ValueError(f"the sketch has room for 8 warps, not {warps}")
    period = max(_WORK + _WAIT, _WORK * warps)
    key = {"issues": ink.GREEN, "waits for a load": ink.tint(ink.SKY, 0.5), "ready": ink.YELLOW}
    issuing, waiting, ready = key.values()

    def state(warp: int, slot: int) -> str:
        since = slot - _WORK * warp
        if since < 0 or since % period >= _WORK + _WAIT:
            return ready
        return issuing if since % period < _WORK else waiting

    def draw(canvas: Canvas) -> None:
        left = canvas.fit(90, 70)
        side, top = (canvas.right - left) / _SLOTS, canvas.legend(left, 14, key) + 18
        rows = [[state(warp, slot) for slot in range(_SLOTS)] for warp in range(warps)]
        busy: list[str] = [
            issuing if issuing in column else ink.FAINT for column in zip(*rows, strict=True)
        ]
        named = [("scheduler", busy), *((f"warp {i}", row) for i, row in enumerate(rows))]
        for i, (name, row) in enumerate(named):
            y = top + 20 * i + 10 * bool(i)
            canvas.text(left - 6, y + 8, name, 12, "end")
            for slot, fill in enumerate(row):
                canvas.box(left + slot * side, y, side, 17, fill, ink.PAPER)
        for i in range(warps, 8):  # room for more
            canvas.box(left, top + 20 * i + 30, side * _SLOTS, 17, "none", ink.FAINT)
        canvas.height = top + 20 * 9 + 16

    caption = (
        f"With {counted(warps, 'warp')}, the scheduler is busy {_WORK * warps / period:.0%} "
        "of the time, which runs from left to right. This is a sketch: a real wait is far longer."
    )
    return Figure(both_layouts(draw), caption, f"Chart of what each warp is doing. {caption}")


def scheduler_explorer() -> Figure:
    """`scheduler`, live: choose the number of warps."""
    return live(scheduler, Control("warps", range(1, 9), 3))


def latencies(results: Source = None) -> Figure:
    """Cycles for a load, against the size of the array that it is from."""
    rows, figure = study(results, "latencies")
    (shared,) = (row for row in rows if row["memory"] == "shared")
    cycles = {row["bytes"]: row["cycles"] for row in rows if row["memory"] == "global"}
    x = Axis("size of the array, in MB", [0.01, 0.1, 1, 10, 100, 1000], log=True)
    y = Axis.up_to("cycles for one load", max(cycles.values()))

    def draw(canvas: Canvas) -> None:
        plot = Plot(canvas, x, y)
        plot.series([(size / 2**20, took) for size, took in cycles.items()], ink.BLUE)
        for name, size in _INSIDE.items():
            plot.label(plot.at(size / 2**20, cycles[size]), name)

    levels = ", ".join(f"{cycles[size]:.0f} from {name}" for name, size in _INSIDE.items())
    caption = (
        f"One thread follows a chain of indices round an array. A hop takes {shared['cycles']:.0f} "
        f"cycles from shared memory, {levels}, with the arithmetic for its address."
    )
    return figure(both_layouts(draw), caption, f"A staircase. {caption}")


def _rates(rows: Rows, memory: str, along: str, **fixed: int) -> dict[int, float]:
    """TB/s against one setting. The others are at their best, unless they are `fixed`."""
    best = {key: max(row[key] for row in rows) for key in ("warps", "in_flight")} | {"stride": 1}
    wanted = {key: x for key, x in best.items() if key != along} | fixed | {"memory": memory}
    return {row[along]: row["tb_per_s"] for row in rows if wanted.items() <= row.items()}


def bandwidths(results: Source = None) -> Figure:
    """How fast the whole card can read each memory."""
    timed, figure = study(results, "bandwidths")
    names = {"shared": "shared memory", "L2": "L2", "DRAM": "DRAM"}
    rates = {name: _rates(timed, x, "stride")[1] for x, name in names.items()}
    rows = [(name, rate, ink.BLUE, f"{rate:.1f} TB/s") for name, rate in rates.items()]
    caption = "All the multiprocessors together, in a plain Numba kernel that sums float32s."
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")


def speed_by_stride(results: Source = None) -> Figure:
    """What a stride between neighbouring lanes costs, in DRAM and in shared memory."""
    (rows, figure), lines, facts = study(results, "bandwidths"), {}, []
    for memory, name, colour in ("DRAM", "DRAM", ink.BLUE), ("shared", "shared memory", ink.ORANGE):
        rates = _rates(rows, memory, "stride")
        lines[name] = [(stride, rate / rates[1]) for stride, rate in rates.items()], colour
        shares = (f"{rates[x] / rates[1]:.0%} at a stride of {x}" for x in (8, 9) if x in rates)
        facts.append(f"{name} gives {' and '.join(shares)}")
    x = Axis("stride between lanes, in float32s", [2**i for i in range(6)], log=True)
    canvas = line_chart(x, Axis("share of the speed at stride 1", [0, 0.25, 0.5, 0.75, 1]), lines)
    caption = f"Wanted bytes a second: {'; '.join(facts)}."
    return figure(canvas, caption, f"Line chart. {caption}")


def speed_by_warps(results: Source = None) -> Figure:
    """DRAM's bandwidth against the warps on each multiprocessor, and the loads in each thread."""
    (rows, figure), lines, facts = study(results, "bandwidths"), {}, []
    counts = sorted({row["in_flight"] for row in rows})
    for count, colour in zip(counts, (ink.ORANGE, ink.BLUE), strict=True):
        rates, name = _rates(rows, "DRAM", "warps", in_flight=count), f"{count} at a time"
        lines[name] = list(rates.items()), colour
        facts.append(f"with {name}, 8 warps read {rates[8]:.1f} TB/s and 64 read {rates[64]:.1f}")
    x = Axis("warps on each multiprocessor", sorted(rates), log=True)
    canvas = line_chart(x, Axis.up_to("TB/s from DRAM", max(rates.values())), lines)
    caption = f"Each thread starts some loads, and then waits for them: {'; '.join(facts)}."
    return figure(canvas, caption, f"Two rising lines. {caption}")


def divergence(results: Source = None) -> Figure:
    """The same work, with a branch that falls between warps and with one that falls inside them."""
    timed, figure = study(results, "divergence")
    took = {row["together"]: row["seconds"] for row in timed}
    rows = [
        (f"x // {n} % 2", t, ink.BLUE if n == WARP else ink.RED, f"{t / took[WARP]:.2f} × the time")
        for n, t in took.items()
    ]
    caption = "Thread x takes one of two equally long loops, chosen by this expression."
    return figure(bars(rows), caption, f"Bar chart. {in_words(rows)}")


def roofline(upto: str = "v0_tiled", results: Source = None) -> Figure:
    """Speed against operations a byte, under the roofs of the card's data sheet.

    For a card that has none here, the roofs are what a copy and cuBLAS reach, and say so.
    """
    found, names = opened(results), list(VERSIONS)
    (reached,), timed = found.study("ceilings"), found.on((4096, 4096, 4096))
    shown = [name for name in names[: names.index(configure(upto).name) + 1] if name in timed]
    roofs, whose = reached, "cuBLAS on "
    source = "what a large copy and cuBLAS reach, which is less than the hardware's peaks"
    if sheet := _SHEETS.get(found.card):
        roofs = {"tb_per_s": sheet.tb_per_s, "float32": sheet.float32}
        roofs, whose = roofs | {"bfloat16": sheet.tensor_cores}, ""
        copy, product = (reached[x] / roofs[x] for x in ("tb_per_s", "bfloat16"))
        source = (
            f"from NVIDIA's data sheet. A large copy reaches {copy:.0%} of the slope, and cuBLAS "
            f"{product:.0%} of the top"
        )
    bandwidth = roofs["tb_per_s"]
    knee = roofs["bfloat16"] / bandwidth
    x = Axis(
        "operations for each byte that a block asks for", [0.25, 1, 4, 16, 64, 256, 1024], True
    )
    y = Axis("TFLOP/s", [0.5, 1, 10, 100, 1000], True)
    flat = {
        f"{whose}tensor cores: {roofs['bfloat16']:.0f}": (roofs["bfloat16"], ink.GREEN),
        f"{whose}float32 units: {roofs['float32']:.0f}": (roofs["float32"], ink.ORANGE),
    }
    slope = f"DRAM: {bandwidth:.1f} TB/s"
    legend = {words: colour for words, (_, colour) in flat.items()} | {slope: ink.BLUE}

    def draw(canvas: Canvas) -> None:
        plot = Plot(canvas, x, y, canvas.fit(None, legend), height=canvas.fit(268, 240))
        for words, (speed, colour) in flat.items():
            plot.series([(speed / bandwidth, speed), (1024, speed)], colour, dots=False)
            if not canvas.narrow:
                canvas.text(plot.right, plot.at(1024, speed)[1] + 14, words, 12, "end")
        plot.series([(0.25, bandwidth / 4), (knee, roofs["bfloat16"])], ink.BLUE, dots=False)
        if not canvas.narrow:
            left, level = plot.at(3, 3 * bandwidth)
            canvas.text(left - 6, level - 12, slope, 12, "end")
        points = {}
        for name in shown:
            m, n = (1, 1) if name == "v0" else VERSIONS[name].cfg.tile_shape[:2]
            # A step does 2mn operations for each 2(m + n) bytes.
            points[name] = plot.at(m * n / (m + n), timed[name].median())
            canvas.dot(*points[name], ink.INK)
        for name, point in points.items():
            if name in ("v1", upto) or not VERSIONS[name].uses_tensor_cores:
                plot.label(point, name)

    caption = (
        f"Memory alone cannot feed the tensor cores below {knee:.0f} operations a byte; a kernel "
        f"above the slope gets its bytes from a cache. The roofs are {source}. Each dot is a "
        "kernel at 4096³."
    )
    return chart(
        both_layouts(draw), found, shown, caption, "Roofline chart on logarithmic axes. " + caption
    )

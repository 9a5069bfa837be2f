"""What each instruction does in a dry run. It is known by its PTX, so a reader's own is too."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from matmul_book.layouts.hardware import HOPPER, LINE_BYTES, WARP
from matmul_book.layouts.mma_plan import WGMMA_M
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.ptx.instruction import Instruction
from matmul_book.simulator.timing.loops import Mode

if TYPE_CHECKING:
    from matmul_book.simulator.timing.thread import LoneThread

Model = Callable[..., Any]

_OPCODE = re.compile(r"(?:^|[;{:])\s*(?:@!?\w+\s+)?([a-z]\w*)[\w.:${}]*\s")
_SPECIAL = {"ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh", "div"}
_HALF_RATE = {"cvt", "max", "min", "lop3", "prmt", "shf", "shr", "shl"}
_MMA = re.compile(r"mma\.sync\S*?\.m(\d+)n(\d+)k(\d+)(\S*)")
_ELEMENT_BYTES = {"f64": 32, "tf32": 4, "e4m3": 2, "e5m2": 2, "s8": 1, "u8": 1}  # as to their cost


@lru_cache(maxsize=1024)
def dry(instruction: Instruction) -> Instruction:
    """The same instruction, with a model that needs no other thread and moves no data."""
    return replace(instruction, model=_model_of(instruction), together=1)


def _model_of(instruction: Instruction) -> Model:
    text, name = instruction.text, instruction.name
    if not HOPPER.includes(instruction.needs):
        return lambda thread, *_: thread.cannot(
            f"{name} needs {instruction.needs.family or instruction.needs}, and only Hopper cards "
            "have been measured"
        )
    if _MMA.search(text):
        return _mma(instruction)
    for start, model in _BY_TEXT.items():
        if start in text and (start.startswith("cp.") or instruction.together > 1):
            return lambda thread, *args: model(thread, instruction, *args)
    if instruction.together > 1:
        return lambda thread, *_: thread.cannot(f"the model has no time for {name}")
    return _counted(instruction)


def _counted(instruction: Instruction) -> Model:
    """Its own model does for one thread. Its arithmetic is counted from its text."""
    opcodes = [x for x in _OPCODE.findall(instruction.text) if x != "mov"]
    if not instruction.pure and "fma" not in opcodes:
        return instruction.model
    special = sum(x in _SPECIAL for x in opcodes)
    plain = sum(1 + (x in _HALF_RATE) for x in opcodes) - special
    packs = "x2.f32" in instruction.text
    if not re.search(r"f(16|32|64)", instruction.text) and "selp" not in opcodes:
        plain = min(plain, 1)

    def model(thread: "LoneThread", *args: Any) -> Any:
        before = thread.plain
        result = 0 if packs else instruction.model(thread, *args)
        thread.plain, thread.special = before + plain, thread.special + special
        return result

    return model


def _mma(instruction: Instruction) -> Model:
    flop = cost = 0
    for m, n, k, types in _MMA.findall(instruction.text):
        width = next((x for name, x in _ELEMENT_BYTES.items() if name in types), 2)
        flop += (more := 2 * int(m) * int(n) * int(k))
        cost += more * width // 2
    sums = list(instruction.operands).index("c")

    def model(thread: "LoneThread", *args: Any) -> Any:
        thread.note("mma", thread.place(), flop, cost)
        return thread.made_up_like(args[sums])

    return model


def _wgmma(thread: "LoneThread", instruction: Instruction, *args: Any) -> Any:
    registers, _, _, shape = args[:4]
    flop = 2 * WGMMA_M * shape.n * shape.k * (8 if shape.bits else 1)
    thread.note("wgmma", thread.place(), shape.n, "{$a}" not in instruction.text, flop)
    return thread.made_up_like(registers)


def _box(thread: "LoneThread", instruction: Instruction, *args: Any) -> None:
    given = dict(zip(instruction.operands, args, strict=True))
    fields = given["tensor_map"]
    array, address, inside = thread.launch.box(
        fields, given["along"], given["across"], given.get("layer")
    )
    lines, length = fields.box[1], fields.box[0] * fields.lines.dtype.itemsize
    place, pitch = thread.place(array), fields.lines.strides[-2]
    aligned = math.gcd(pitch, LINE_BYTES)
    aligned = aligned if aligned < length else LINE_BYTES  # so short a line straddles nothing
    if "barrier" not in given:
        thread.note("store", place, lines, length, array, aligned)
        return
    barrier = thread.named(given["barrier"])
    thread.note("load", place, lines, length, array, aligned, barrier, given.get("mask", 0))
    thread.note_load(place, address, inside)
    if thread.mode is Mode.WHOLE:  # L2 fetches a whole piece of a line, however little is asked
        size = math.gcd(pitch, fields.promotion)  # at each such step, some line enters a new piece
        piece = array, given["across"], given["along"] * fields.lines.dtype.itemsize // size
        earlier = thread.asked.setdefault(piece, thread.waits)
        thread.launch.promoted[place].append(0 < thread.waits - earlier <= size // length)


def _rows(kind: str, nbytes: int | None = None) -> Model:
    """A warp's access to shared memory, for which each lane gives an address."""

    def model(thread: "LoneThread", instruction: Instruction, address: int, *_: Any) -> Any:
        count = (instruction.result.count or 0) if instruction.result else 0
        wide = instruction.result and instruction.result.letter == "d"
        if thread.index % WARP < (16 if ".x2" in instruction.text else WARP):
            thread.note_shared(kind, address, nbytes or count * (8 if wide else 4))
        return _result(thread, instruction)

    return model


def _result(thread: "LoneThread", instruction: Instruction) -> Any:
    if not (result := instruction.result):
        return None
    return thread.made_up_like((0 if result.letter in ("r", "l") else 0.0,) * (result.count or 1))


def _wmma_access(thread: "LoneThread", instruction: Instruction, pointer: Any, *args: Any) -> Any:
    """Two lanes share each line of the tile."""
    loads, array = instruction.result is not None, pointer.array
    line, half = divmod(thread.index % WARP, 2)
    nbytes = 8 * array.itemsize
    address = array.address_at(pointer) + line * args[-1] * array.itemsize + half * nbytes
    thread.touch_global("read" if loads else "write", array, address, nbytes)
    return _result(thread, instruction)


def _shuffle(thread: "LoneThread", instruction: Instruction, value: Any, *others: Any) -> Any:
    thread.shuffles += 1
    return value if others else thread.of_first_lane(value)


def _operand(thread: "LoneThread", instruction: Instruction, *_: Any) -> Any:
    thread.plain += 8
    return (0.0,) * 4


def _noting(kind: str) -> Model:
    return lambda thread, _, *args: thread.note(kind, thread.place(), *args)


_BY_TEXT: dict[str, Model] = {
    "cp.async.bulk.tensor": _box,
    "wgmma.mma_async": _wgmma,
    "wgmma.commit": _noting("commit"),
    "wgmma.wait": _noting("finish"),
    "wgmma.fence": lambda *_: None,
    "setmaxnreg": _noting("registers"),
    "ldmatrix": _rows("matrix", CHUNK),
    "stmatrix": _rows("matrix store", CHUNK),
    "ld.shared": _rows("shared read"),
    "wmma.load": _wmma_access,
    "wmma.store": _wmma_access,
    "shfl.sync": _shuffle,
    "elect.sync": lambda thread, _: int(thread.index % WARP == 0),
    "bar.warp.sync": lambda *_: None,
    "cvt.rn": _operand,
    "prmt": _operand,
}

"""`mma.sync` and `ldmatrix`: one warp multiplies small matrices that it holds in registers.

`mma_run` and `fma_run` make a warp's whole product, for `rows` bands of A and `cols` of B, as one
instruction. The assembler still schedules each step, and the simulator is spared a call for each.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Annotated, Any

import numpy as np

from matmul_book.layouts.dtypes import (
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    INT32,
    PTX_NAMES,
    TF32_STEP,
    DType,
    accumulator_dtype,
)
from matmul_book.layouts.hardware import SM_75, SM_80, WARP
from matmul_book.layouts.warp_fragments import MMA_A, MMA_B, MMA_C
from matmul_book.layouts.warp_plan import BAND, SLICE_REGISTERS, WarpMma
from matmul_book.ptx.instruction import B32, B64, Constraint, EachB32, instruction
from matmul_book.ptx.machine import Array, Group, Thread
from matmul_book.ptx.memory import LETTERS

TwoWords = Annotated[list[Any], Constraint("r", per_thread=True, count=2)]
FourWords = Annotated[list[Any], Constraint("r", per_thread=True, count=4)]
FourFloats = Annotated[list[Any], Constraint("f", per_thread=True, count=4)]


def _elements(words: Any, dtype: DType) -> Array:
    """Each 32-bit register holds two 16-bit numbers."""
    return np.array(words).astype(np.int32).view(dtype).astype(np.float32)


@instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.$dtype.$dtype.f32 {$result}, {$a}, {$b}, {$c};",
    needs=SM_80,
    together=WARP,
)
def mma_sync(warp: Group, a: FourWords, b: TwoWords, c: FourFloats, dtype: DType) -> FourFloats:
    """(16×16) @ (16×8) + (16×8). Each lane brings its fragment of each, and gets its share back."""
    warp.threads[0].count_product(*MMA_C.shape, MMA_A.shape[1], np.dtype(dtype))
    product = MMA_A.gather(_elements(a, dtype)) @ MMA_B.gather(_elements(b, dtype))
    return list(map(tuple, MMA_C.scatter(product) + np.array(c, np.float32)))


def _load(warp: Group, address: list[int], count: int, transposed: bool) -> list[tuple[int, ...]]:
    """Lane 4i + j gets pair j of row i of each matrix."""
    matrices = warp.read_rows(address[: 8 * count], 16).view(np.uint16).reshape(count, 8, 8)
    pairs = np.ascontiguousarray(matrices.swapaxes(1, 2) if transposed else matrices).view(np.int32)
    return list(map(tuple, pairs.reshape(count, WARP).T.tolist()))


@instruction(
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$result}, [$address];", needs=SM_75, together=WARP
)
def ldmatrix(warp: Group, address: EachB32) -> FourWords:
    """Load four 8×8 matrices of 16-bit numbers. Lane 8j + i says where row i of matrix j is."""
    return _load(warp, address, 4, transposed=False)


@instruction(
    "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {$result}, [$address];",
    needs=SM_75,
    together=WARP,
)
def ldmatrix_transposed(warp: Group, address: EachB32) -> TwoWords:
    """Load two 8×8 matrices, so that a lane's pairs run down a column. Lanes 0-15 give the rows."""
    return _load(warp, address, 2, transposed=True)


@instruction(
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$result}, [$address];",
    needs=SM_75,
    together=WARP,
)
def ldmatrix_four_transposed(warp: Group, address: EachB32) -> FourWords:
    """`ldmatrix`, with each of the four matrices transposed on its way."""
    return _load(warp, address, 4, transposed=True)


@instruction("{ .reg .u64 w; cvta.to.shared.u64 w, $pointer; cvt.u32.u64 $result, w; }", pure=True)
def to_shared(thread: Thread, pointer: B64) -> B32:
    """A 64-bit pointer into shared memory, as the 32-bit address that instructions take."""
    return pointer


def _operands(*counts: int) -> list[list[str]]:
    """Names for the registers of the sums, then of A, then of B, as inline assembly counts them."""
    numbers = iter(range(sum(counts)))
    return [[f"$${next(numbers)}" for _ in range(count)] for count in counts]


def _mma_text(mma: WarpMma, rows: int, cols: int) -> str:
    c, a, b = _operands(2 * rows * cols, SLICE_REGISTERS * rows, SLICE_REGISTERS * cols)
    lines = []
    if mma.a == FLOAT32:
        lines = [f".reg .b32 t<{len(a + b)}>;"]
        lines += [f"cvt.rna.tf32.f32 t{i}, {register};" for i, register in enumerate(a + b)]
        a, b = [f"t{i}" for i in range(len(a))], [f"t{len(a) + i}" for i in range(len(b))]
    height = mma.m // BAND
    for first, col in product(range(0, SLICE_REGISTERS, mma.depth), range(cols)):
        # Going down and up by turns, each instruction shares an operand with the one before.
        for top in range(0, rows, height)[:: -1 if col % 2 else 1]:
            bands, depth = range(top, top + height), range(first, first + mma.depth)
            sums = [c[2 * (band * cols + col) + i] for band in bands for i in (0, 1)]
            x = ", ".join(a[SLICE_REGISTERS * band + i] for i in depth for band in bands)
            y = ", ".join(b[SLICE_REGISTERS * col + i] for i in depth)
            lines += _add_product(mma, sums, f"{{{x}}}, {{{y}}}")
    return "{\n\t" + "\n\t".join(lines) + "\n\t}"


def _add_product(mma: WarpMma, sums: list[str], operands: str) -> list[str]:
    """The threads add each fp8 product, since Ada's tensor cores keep only 13 bits of a sum."""
    if mma.a not in FLOAT8S:
        return [f"{mma} {{{', '.join(sums)}}}, {operands}, {{{', '.join(sums)}}};"]
    return [
        "{ .reg .f32 d<4>;",
        f"{mma} {{d0, d1, d2, d3}}, {operands}, {{{', '.join(['0f00000000'] * 4)}}};",
        *(f"add.f32 {x}, {x}, d{i};" for i, x in enumerate(sums)),
        "}",
    ]


def _lines(registers: list[Any], dtype: DType) -> Array:
    """The rows of A, or the columns of B, that a warp's lanes hold between them."""
    words = np.array(registers, FLOAT64 if dtype == FLOAT64 else INT32)
    if dtype == FLOAT32:  # to the nearest, with ties away from zero
        rounded = (words + TF32_STEP // 2) & -TF32_STEP
        words = np.where(np.isnan(words.view(FLOAT32)), -1, rounded)
    by_lane = words.view(dtype).reshape(BAND, WARP // BAND, words.shape[1] // SLICE_REGISTERS, -1)
    lines = by_lane.transpose(2, 0, 1, 3).reshape(BAND * by_lane.shape[2], -1)
    return lines.astype(FLOAT32 if accumulator_dtype(dtype) == FLOAT32 else FLOAT64)


@cache
def mma_run(mma: WarpMma, rows: int, cols: int) -> Callable[..., Any]:
    """A warp's whole product: an `mma.sync` for each of `rows` bands of A and `cols` of B."""
    sums, letter = accumulator_dtype(mma.a), "d" if mma.a == FLOAT64 else "r"
    A, B = (Annotated[Any, Constraint(letter, True, SLICE_REGISTERS * n)] for n in (rows, cols))
    C = Annotated[Any, Constraint(LETTERS[sums], per_thread=True, in_place=True)]

    @instruction(_mma_text(mma, rows, cols), needs=mma.needs, together=WARP)
    def mma_sync(warp: Group, a: A, b: B, c: C) -> C:  # type: ignore[valid-type]
        """A @ B + C. Each lane brings its fragments of each, and gets its share back."""
        x, y = _lines(a, mma.a), _lines(b, mma.b)
        warp.threads[0].count_product(len(x), len(y), x.shape[1], mma.a)
        blocks = (x @ y.T).reshape(rows, BAND, cols, 4, 2)
        shares = blocks.transpose(1, 3, 0, 2, 4).reshape(WARP, -1)
        return np.array(c, sums) + shares.astype(sums)

    return mma_sync


@cache
def widen_run(count: int) -> Callable[..., Any]:
    Words, Doubles = (Annotated[Any, Constraint(letter, count=count)] for letter in "rd")

    @instruction(" ".join(f"cvt.f64.f32 $${i}, $${count + i};" for i in range(count)), pure=True)
    def widen(thread: Thread, words: Words) -> Doubles:  # type: ignore[valid-type]
        """Each word's float32 as a float64."""
        return np.array(words, INT32).view(FLOAT32).astype(FLOAT64)

    return widen


@cache
def narrow_run(count: int) -> Callable[..., Any]:
    Doubles, Floats = (Annotated[Any, Constraint(letter, count=count)] for letter in "df")

    @instruction(" ".join(f"cvt.rn.f32.f64 $${i}, $${count + i};" for i in range(count)), pure=True)
    def narrow(thread: Thread, doubles: Doubles) -> Floats:  # type: ignore[valid-type]
        """Each float64, rounded to a float32."""
        return np.array(doubles, FLOAT64).astype(FLOAT32)

    return narrow


@cache
def fma_run(dtype: DType, rows: int, cols: int, depth: int) -> Callable[..., Any]:
    """Here a thread works alone, on `rows` of A and `cols` of B that are `depth` elements long."""
    A, B = (Annotated[Any, Constraint(LETTERS[dtype], count=depth * n)] for n in (rows, cols))
    C = Annotated[Any, Constraint(LETTERS[dtype], in_place=True)]
    z, x, y = _operands(rows * cols, rows * depth, cols * depth)
    text = "\n\t".join(
        f"fma.rn.{PTX_NAMES[dtype]} {z[i * cols + j]}, {x[i * depth + k]}, {y[j * depth + k]}, "
        f"{z[i * cols + j]};"
        for k, i in product(range(depth), range(rows))
        for j in range(cols)[:: -1 if i % 2 else 1]
    )

    @instruction("{\n\t" + text + "\n\t}")
    def fma(thread: Thread, a: A, b: B, c: C) -> C:  # type: ignore[valid-type]
        """A @ B + C. A GPU rounds once for each product and sum, so its last bits may differ."""
        thread.count_operations(2 * rows * cols * depth)
        lines = np.array(a, dtype).reshape(rows, depth), np.array(b, dtype).reshape(cols, depth)
        return np.array(c, dtype) + (lines[0] @ lines[1].T).ravel()

    return fma

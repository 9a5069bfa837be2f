"""`gemm` where A has one row, or B one column: a vector times a matrix.

Each number of the matrix is used once, so the tensor cores and the ring have nothing to offer. The
threads read it straight into registers, where it lies, and a block shares out K among them. That
often fills the card in one launch, where tiles would need a second to add up their splits.

It also takes a large batch of tiny products, row by row: a block for each would be slow to start.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numba import cuda

from matmul_book.general import split_k
from matmul_book.general.portable import begin, make_way
from matmul_book.general.problem import Problem
from matmul_book.general.split_k import Sums
from matmul_book.layouts.arithmetic import MAX_INDEX, ceil_div
from matmul_book.layouts.batches import broadcast, stacked, with_side
from matmul_book.layouts.dtypes import FLOAT64, DType, accumulator_dtype
from matmul_book.layouts.hardware import WARP, Architecture
from matmul_book.layouts.strides import Strided, is_aligned, nearest_order, tma_can_write
from matmul_book.layouts.swizzle import CHUNK
from matmul_book.parts import Divisor, Launch, Part, fast_divmod, load_vector, part
from matmul_book.parts.batches import Batched
from matmul_book.parts.fusion import Fusion
from matmul_book.ptx.global_memory import load_element
from matmul_book.ptx.memory import allocate_shared, load_shared_numbers, store
from matmul_book.ptx.threads import exchange, exchange_float64


@dataclass(frozen=True)
class Settings:
    """One load reads `rows` × `cols` of B: a number, or a chunk. A turn has `depth` such loads."""

    sums: DType
    rows: int
    cols: int
    depth: int
    threads: int

    @property
    def shared_bytes(self) -> int:
        return self.threads * self.cols * self.sums.itemsize


class Pick(NamedTuple):
    """How the kernel is to compute one problem."""

    cfg: Settings
    members: int  # of a team: a power of two
    splits: int


class Teams(Part):
    """A *team* of threads has the same columns, and shares out K. Make it on the host.

    Neighbouring threads always read neighbouring memory. So if B's lines run along K they are
    members of one team, and otherwise they belong to neighbouring teams.
    """

    def __init__(self, problem: Problem, pick: Pick) -> None:
        self.members, self.in_a_block = Divisor(pick.members), pick.cfg.threads // pick.members
        self.in_a_product = Divisor(problem.shape[1] // pick.cfg.cols)
        self.count = problem.count * self.in_a_product.value
        self.apart = Divisor(1 if runs_along_k(problem) else self.in_a_block)
        self.bits = (pick.members - 1) * self.apart.value  # in which members' threads differ

    def place(self, block: int, thread: int) -> tuple[int, int]:
        """A thread's team, and its own number in that team."""
        rest, near = fast_divmod(thread, self.apart)
        far, member = fast_divmod(rest, self.members)
        return block * self.in_a_block + far + near, member


@cuda.jit
def kernel(
    g_a: Batched, g_b: Batched, g_out: Batched, fusion: Fusion, teams: Teams, cfg: Settings
) -> None:
    s_sums = allocate_shared(cfg.shared_bytes, 1, CHUNK, cfg.sums)
    thread, split, splits = cuda.threadIdx.x, cuda.blockIdx.y, cuda.gridDim.y
    team, member = teams.place(cuda.blockIdx.x, thread)
    product, place = fast_divmod(team, teams.in_a_product)
    col, stride = place * cfg.cols, teams.members.value * cfg.rows
    k, sums = split * cfg.depth * stride + member * cfg.rows, _zeros(cfg)

    begin()
    while k < g_b.matrices.shape[1] and team < teams.count:
        sums = _add(sums, g_a, g_b, product, k, stride, col, cfg)
        k += splits * cfg.depth * stride
    make_way()

    sums = _over_the_warp(sums, teams, cfg)
    if teams.bits >= WARP:
        _write_down(s_sums, thread, sums, cfg)
        cuda.syncthreads()
        if thread & teams.bits < WARP:
            sums = _over_the_block(s_sums, thread, sums, teams, cfg)
    if member == 0 and team < teams.count:
        split_k.finish(sums, g_out, product * splits + split, 0, col, fusion)


@part
def _zeros(cfg: Settings) -> Sums:
    return Sums((cfg.sums.type(0),) * cfg.cols)


@part
def _add(
    sums: Sums,
    g_a: Batched,
    g_b: Batched,
    product: int,
    first: int,
    stride: int,
    col: int,
    cfg: Settings,
) -> Sums:
    """One turn. Its loads all start at once, so past the end of K they repeat the last."""
    length, values = g_b.matrices.shape[1], sums.values
    ks = [first + i * stride for i in range(cfg.depth)]
    rows = [min(k, length - cfg.rows) for k in ks]
    r_a = [_load(g_a, product, 0, row, cfg.rows) for row in rows]
    r_b = [_load(g_b, product, row, col, cfg.rows * cfg.cols) for row in rows]
    for k, xs, ys in zip(ks, r_a, r_b, strict=True):
        more = values
        for i, x in enumerate(xs):
            more = tuple(total + x * y for total, y in zip(more, ys[i :: cfg.rows], strict=True))
        values = more if k < length else values
    return Sums(values)


@part
def _load(g_x: Batched, product: int, row: int, col: int, count: int) -> tuple[Any, ...]:
    array, index = g_x.matrices, (g_x.layers.of(product), row, col)
    if count > 1:
        return load_vector(array, index).numbers
    return (load_element(array.address_of(*index), array.dtype),)


@part
def _over_the_warp(sums: Sums, teams: Teams, cfg: Settings) -> Sums:
    """Every member gets the total of those in its warp."""
    swap, values = exchange_float64 if cfg.sums == FLOAT64 else exchange, sums.values
    for mask in 1, 2, 4, 8, 16:
        values = tuple(x + swap(x, mask) for x in values) if teams.bits & mask else values
    return Sums(values)


def _slots(s_sums: int, thread: int, cfg: Settings) -> list[int]:
    return [s_sums + (i * cfg.threads + thread) * cfg.sums.itemsize for i in range(cfg.cols)]


@part
def _write_down(s_sums: int, thread: int, sums: Sums, cfg: Settings) -> None:
    for slot, x in zip(_slots(s_sums, thread, cfg), sums.values, strict=True):
        store("shared", cfg.sums)(slot, x)


@part
def _over_the_block(s_sums: int, thread: int, sums: Sums, teams: Teams, cfg: Settings) -> Sums:
    """A team's first warp adds what its others wrote down."""
    load, values = load_shared_numbers(cfg.sums, 1), sums.values
    for step in range(WARP, cfg.threads, WARP):
        pairs = list(zip(values, _slots(s_sums, thread + step, cfg), strict=True))
        values = tuple(x + load(at)[0] for x, at in pairs) if teams.bits & step == step else values
    return Sums(values)


def takes(problem: Problem) -> bool:
    """Whether it can read the arrays where they lie, and count all that it must in 32 bits."""
    (m, n, k), arrays = problem.shape, with_one_row(problem).arrays.values()
    counts = problem.count * m * n, k, *(stacked(x)[0].shape[0] for x in arrays)
    fits = max(counts) <= MAX_INDEX // 2 and problem.a.dtype.itemsize > 1
    return fits and all(map(is_aligned, (problem.a, problem.b, problem.out)))


def with_one_row(problem: Problem) -> Problem:
    """All that follows takes the problem in this form. Several rows become a batch."""
    m, n, k = problem.shape
    if 1 in (m, n):
        return problem if m == 1 else problem.transposed()
    b = broadcast(with_side(problem.b, -3), (*problem.batch, m, k, n))
    return problem.with_arrays(lambda name, x: b if name == "b" else with_side(x, -2))


def runs_along_k(problem: Problem) -> bool:
    """Whether B's lines do."""
    return nearest_order(problem.b) == "F"


def _is_in_chunks(array: Strided) -> bool:
    """float64 needs none: its numbers are wide enough."""
    return array.dtype != FLOAT64 and tma_can_write(stacked(array)[0])


def settings(problem: Problem) -> list[Settings]:
    """For a short K, and for a long one."""
    a, b, along_k = problem.a, problem.b, runs_along_k(problem)
    most = CHUNK // a.dtype.itemsize
    rows = most if along_k and _is_in_chunks(a) and _is_in_chunks(b.mT) else 1
    cols = most if not along_k and _is_in_chunks(b) else 1
    sizes = [(4, 128), (8, 256)] if rows * cols > 1 else [(8, 256), (16, 256)]
    return [Settings(accumulator_dtype(a.dtype), rows, cols, *x) for x in sizes]


def launch(problem: Problem, pick: Pick, arch: Architecture) -> Launch:
    """With K split, each split's partial sums go to a layer of their own in `problem.out`."""
    teams, arrays = Teams(problem, pick), map(Batched.of, (problem.a, problem.b, problem.out))
    grid, cfg = (ceil_div(teams.count, teams.in_a_block), pick.splits), pick.cfg
    args = *arrays, problem.fusion(), teams, cfg
    return Launch(kernel, grid, cfg.threads, args, overlap=arch.has_wgmma)

"""The constants of the estimate, each from a small kernel that does one thing over and over.

A kernel's last argument receives the cycles that each block's loop took, if it has a loop.
"""

# These kernels index with np.uint32, which keeps their own arithmetic out of the times.
# mypy: disable-error-code="arg-type,index,assignment"

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from numba import cuda

from matmul_book import parts
from matmul_book.authoring.studies.bursts import RESTED, UNRESTED, Pool, graph_for, time_graph
from matmul_book.authoring.studies.study import Study
from matmul_book.benchmark.cases import Bare
from matmul_book.benchmark.results import Rows
from matmul_book.benchmark.timing import Regime, import_torch
from matmul_book.layouts.dtypes import BFLOAT16
from matmul_book.layouts.hardware import H100_MULTIPROCESSORS as ALL
from matmul_book.layouts.hardware import WARP, WARPGROUP
from matmul_book.layouts.strides import GlobalArray
from matmul_book.parts import Launch, TensorMap
from matmul_book.ptx.threads import clock, exchange
from matmul_book.ptx.tma import commit_stores, wait_for_stores

New = Callable[[tuple[int, ...], str], Any]  # makes an array of this shape and type
Probe = tuple[dict[str, Any], int, Launch]  # what its row says, its loop's turns, and the launch
Probes = Callable[[New, Any], Iterator[Probe]]

_MB = 2**20
_COLUMNS = 4096
_RING_BYTES = 2**17
_MOST_BLOCKS = 2**16
_UNROLLED = 32


def _probing(regime: Regime = UNRESTED, calls: int = 1) -> Callable[[Probes], Study]:
    """A study with a row for each probe: the `cycles` of a turn, and the launch's time."""

    def make(probes: Probes) -> Study:
        def runs() -> list[Bare]:
            return [Bare(x) for *_, x in probes(np.empty, np.empty(_MOST_BLOCKS, np.int32))]

        def measure(_: Any) -> Rows:
            torch, rows = import_torch(), []
            cycles = torch.zeros(_MOST_BLOCKS, dtype=torch.int32, device="cuda")
            for labels, turns, launch in probes(Pool().take, cycles):
                row = labels | time_graph(graph_for([launch] * calls), calls, regime)
                if turns:
                    row["cycles"] = round(cycles[: launch.blocks].median().item() / turns, 1)
                rows.append(row)
            return rows

        return Study(runs, measure)

    return make


@cuda.jit
def _idle(g_cycles: Any) -> None:
    if cuda.threadIdx.x > len(g_cycles):
        g_cycles[0] = 0


@_probing(calls=16)
def empty_launches(new: New, cycles: Any) -> Iterator[Probe]:
    """What a launch costs, and how soon a block follows another, when they do nothing."""
    sizes = (128, 0), (256, 0), (1024, 0), (384, 200_000)
    for (threads, shared), each in product(sizes, (1, 16, 128)):
        labels = {"blocks": each * ALL, "threads": threads, "shared_bytes": shared}
        yield labels, 0, Launch(_idle, each * ALL, threads, (cycles,), shared_bytes=shared)


@cache
def _copier(rows: int, cols: int, stores: int) -> Any:
    """One thread goes through a matrix's boxes. It loads them, or keeps `stores` stores going."""
    slots, across = min(32, _RING_BYTES // (2 * rows * cols)), _COLUMNS // cols

    @cuda.jit
    def copy(g_x: TensorMap, in_flight: int, sharing: int, turns: int, g_cycles: Any) -> None:
        s_x = parts.shared_tiles(g_x, slots)
        full = parts.shared_barriers(slots, arrivals=1)
        cuda.syncthreads()
        if parts.leads_block():
            boxes = np.int32(g_x.shape[0] // rows * across)
            at = np.int32(cuda.blockIdx.x // sharing)
            stride, start = np.int32(cuda.gridDim.x // sharing), clock()
            for turn in range(turns + in_flight):
                row, col = np.uint32(at) // across * rows, np.uint32(at) % across * cols
                slot, old = np.uint32(turn) % slots, np.uint32(turn - in_flight)
                if stores:
                    parts.tma_store(g_x, row, col, s_x[slot])
                    commit_stores()
                    wait_for_stores(stores - 1)
                else:
                    if turn >= in_flight:
                        full[old % slots].wait(old // slots % 2)
                    if turn < turns:
                        full[slot].arrive_and_expect(s_x[slot].nbytes)
                        parts.tma_load(s_x[slot], g_x, row, col, full[slot])
                at = np.int32(at + stride - (boxes if at + stride >= boxes else 0))
            wait_for_stores(0)
            g_cycles[cuda.blockIdx.x] = clock() - start

    return copy


def _copy(new: New, cycles: Any, stores: int = 0, **changes: Any) -> Probe:
    """`sharing` blocks load the same boxes. `skew` bytes are added to the matrix's pitch."""
    usual = {"box": [128, 64], "blocks": ALL, "in_flight": 8, "mb": 16, "sharing": 1, "skew": 0}
    x: dict[str, Any] = usual | changes | ({"in_flight": stores} if stores else {})
    (rows, cols), lines = x["box"], x["mb"] * _MB // (2 * _COLUMNS)
    matrix = new((lines, _COLUMNS + x["skew"] // 2), "bfloat16")[:, :_COLUMNS]
    # Alone, a block covers the small matrix, and takes so little of the large one that L2 would
    # keep it for the next launch. So each launch moves more than L2 holds, or the whole matrix.
    least = min(x["mb"], 192) * _MB * x["sharing"] // x["blocks"]
    turns = max(512, least // (2 * rows * cols))
    ahead = 0 if stores else x["in_flight"]
    args = TensorMap(matrix, (rows, cols)), ahead, x["sharing"], turns, cycles
    return x, turns, Launch(_copier(rows, cols, stores), x["blocks"], WARP, args)


@_probing()
def tma_latencies(new: New, cycles: Any) -> Iterator[Probe]:
    """From the start of a load to the end of the wait for it, from L2 and from DRAM."""
    for rows, mb, blocks in product((8, 64, 128, 256), (16, 2048), (8, ALL)):
        yield _copy(new, cycles, box=[rows, 64], mb=mb, blocks=blocks, in_flight=1)


@_probing()
def tma_rates(new: New, cycles: Any) -> Iterator[Probe]:
    """What one multiprocessor can load, and what all can; with narrow boxes, and skewed rows."""
    for mb in 16, 2048:
        for blocks in 4, ALL // 4, ALL // 2, ALL:
            yield _copy(new, cycles, mb=mb, blocks=blocks)
        for in_flight in 2, 4:
            yield _copy(new, cycles, mb=mb, in_flight=in_flight)
        for sharing in 2, 4, 12, ALL // 2:
            yield _copy(new, cycles, mb=mb, sharing=sharing)
        for blocks in 4, ALL:
            for box in [8, 64], [64, 64], [128, 32], [128, 16]:
                yield _copy(new, cycles, mb=mb, blocks=blocks, box=box, in_flight=16)
            for skew in 16, 32, 64, 128:
                yield _copy(new, cycles, mb=mb, blocks=blocks, skew=skew)


@_probing()
def l2_capacity(new: New, cycles: Any) -> Iterator[Probe]:
    """The rate of loads that go round and round a matrix, as that outgrows L2."""
    for mb, sharing in product((8, 20, 24, 28, 32, 36, 40, 48, 56, 64, 96), (1, 12)):
        yield _copy(new, cycles, mb=mb, sharing=sharing)


@_probing()
def tma_store_rates(new: New, cycles: Any) -> Iterator[Probe]:
    """Until a store has read its tile: one at a time, and several."""
    for stores, mb, blocks in product((1, 4), (16, 2048), (4, ALL)):
        for skew in (0, 16) if stores > 1 else (0,):
            yield _copy(new, cycles, stores, box=[64, 64], mb=mb, blocks=blocks, skew=skew)


@cache
def _multiplier(cols: int, from_registers: bool, pending: int) -> Any:
    @cuda.jit
    def multiply(g_a: TensorMap, g_b: TensorMap, g_c: Any, turns: int, g_cycles: Any) -> None:
        s_a, s_b = parts.shared_tile(g_a), parts.shared_tile(g_b)
        full = parts.shared_barrier(arrivals=1)
        cuda.syncthreads()
        if parts.leads_block():
            full.arrive_and_expect(s_a.nbytes + s_b.nbytes)
            parts.tma_load(s_a, g_a, 0, 0, full)
            parts.tma_load(s_b, g_b, 0, 0, full)
        full.wait(0)
        r_acc, row = parts.zero_accumulator(64, cols), 64 * parts.warpgroup_index()
        r_square = parts.warpgroup_wait(parts.warpgroup_product(s_a, s_a))
        r_a = parts.as_operand(r_square, BFLOAT16)
        start = clock()
        for _ in range(turns):
            if from_registers:
                r_acc = parts.warpgroup_mma_registers(r_acc, r_a, s_b)
            else:
                r_acc = parts.warpgroup_mma(r_acc, s_a, s_b)
            r_acc = parts.warpgroup_wait(r_acc, pending)
        r_acc = parts.warpgroup_wait(r_acc)
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            g_cycles[cuda.blockIdx.x] = clock() - start
        parts.store_direct(g_c, 128 * cuda.blockIdx.x + row, 0, r_acc)

    return multiply


def _products(new: New, cycles: Any, blocks: int, turns: int, *form: Any) -> Probe:
    cols, source, pending, warpgroups = form
    a, b, c = (new(x, "bfloat16") for x in ((64, 64), (64, cols), (128 * blocks, cols)))
    kernel = _multiplier(cols, source == "registers", pending)
    args = TensorMap(a, (64, 64)), TensorMap(b, (64, cols)), c, turns, cycles
    labels = {"n": cols, "a": source, "pending": pending, "warpgroups": warpgroups}
    return labels | {"blocks": blocks}, turns, Launch(kernel, blocks, warpgroups * WARPGROUP, args)


@_probing()
def wgmma_rates(new: New, cycles: Any) -> Iterator[Probe]:
    """A turn is 64 × `n` × 64 for each warpgroup, which leaves `pending` such products running."""
    forms = [(n, "shared", pending) for n in (16, 64, 128, 256) for pending in (0, 1)]
    forms += [(n, "registers", 1) for n in (16, 64, 256)]
    for form, warpgroups in product(forms, (1, 2)):
        yield _products(new, cycles, 1, 512, *form, warpgroups)


@_probing(RESTED)
def loaded_clocks(new: New, cycles: Any) -> Iterator[Probe]:
    """The clock's rate while more and more of the tensor cores are busy, with no loads."""
    for blocks in ALL // 4, ALL // 2, 3 * ALL // 4, ALL:
        yield _products(new, cycles, blocks, 512, 256, "shared", 1, 2)
    for cols in 64, 128, 256:
        yield _products(new, cycles, ALL, 512, cols, "shared", 0, 1)


@parts.part
def _its_place(x: float, row: int, col: int) -> float:
    return x + 256 * row + col


@cache
def _storer(staged: bool) -> Any:
    @cuda.jit
    def store(g_c: Any, g_map: TensorMap, gap: int, turns: int, g_cycles: Any) -> None:
        """Each turn, every warpgroup writes 64 × 256 numbers, and then idles for `gap` cycles."""
        s_c, warpgroup = parts.shared_tiles(g_map, 4), parts.warpgroup_index()
        r_acc, took = parts.zero_accumulator(64, 256).map_positions(_its_place), 0
        for turn in range(turns):
            tile = np.uint32(turn * cuda.gridDim.x + cuda.blockIdx.x)
            row, col = tile // 16 * 128 + 64 * warpgroup, tile % 16 * 256
            r_acc, start = (r_acc + 1.0).pinned(), clock()  # or the rounding would leave the loop
            if staged:
                parts.store_staged(g_map, row, col, r_acc, s_c, warpgroup)
            else:
                parts.store_direct(g_c, row, col, r_acc)
            cuda.syncthreads()
            end = clock()
            took += np.uint32(end - start)
            while np.uint32(clock() - end) < gap:
                pass
        if cuda.threadIdx.x == 0:
            g_cycles[cuda.blockIdx.x] = took

    return store


@_probing()
def epilogue_rates(new: New, cycles: Any) -> Iterator[Probe]:
    """Direct and staged stores of an accumulator: back to back, and with time to drain."""
    turns = 32
    for staged, blocks, gap in product((False, True), (4, ALL), (0, 20_000)):
        for warpgroups, skew in (1, 0), (2, 0), (2, 16):
            c = new((8 * turns * ALL, _COLUMNS + skew // 2), "bfloat16")[:, :_COLUMNS]
            args = c, TensorMap(c, (64, 64)), gap, turns, cycles
            labels = {"staged": staged, "blocks": blocks, "gap": gap, "warpgroups": warpgroups}
            launch = Launch(_storer(staged), blocks, warpgroups * WARPGROUP, args)
            yield labels | {"skew": skew}, turns, launch


def _after_syncthreads(x: Any, y: Any) -> Any:
    cuda.syncthreads()
    return x


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "fma": lambda x, y: x * y + y,
    "float64 fma": lambda x, y: np.float32(np.float64(x) * 1.1 + 0.1),  # and two conversions
    "divide": lambda x, y: y / x,
    "exp2": lambda x, y: parts.exp2(x),
    "pack": lambda x, y: parts.word_as_float(parts.pack(x, y, BFLOAT16)),
    "shuffle": lambda x, y: exchange(x, 1),
    "syncthreads": _after_syncthreads,
}


@cache
def _repeater(name: str) -> Any:
    operation = cuda.jit(_OPERATIONS[name], device=True)

    @cuda.jit
    def repeat(g_x: GlobalArray, turns: int, g_cycles: Any) -> None:
        x, y = g_x[0, cuda.threadIdx.x], g_x[1, cuda.threadIdx.x]
        cuda.syncthreads()
        start = clock()
        for _ in range(turns):
            for _ in range(_UNROLLED):
                x = operation(x, y)
        g_x[0, cuda.threadIdx.x] = x
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            g_cycles[0] = clock() - start

    return repeat


@_probing()
def instruction_rates(new: New, cycles: Any) -> Iterator[Probe]:
    """A chain of one operation in each warp: one warp shows its latency, and many its rate."""
    for name, warps in product(_OPERATIONS, (1, 8, 32)):
        launch = Launch(_repeater(name), 1, warps * WARP, (new((2, 1024), "float32"), 64, cycles))
        yield {"operation": name, "warps": warps}, 64 * _UNROLLED, launch


@cuda.jit
def _hand_over(turns: int, g_cycles: Any) -> None:
    barriers = parts.shared_barriers(2, arrivals=1)
    cuda.syncthreads()
    me, start = parts.warpgroup_index(), clock()
    if parts.leads_warpgroup():
        for turn in range(turns):
            barriers[me].wait((turn + me) % 2)
            barriers[1 - me].arrive()
        if me == 0:
            g_cycles[0] = clock() - start


@_probing()
def barrier_latency(new: New, cycles: Any) -> Iterator[Probe]:
    """From an arrival on an mbarrier to the next step of a thread that waits for it."""
    yield {}, 2 * 1024, Launch(_hand_over, 1, 2 * WARPGROUP, (1024, cycles))


@cuda.jit
def _add_atomically(g_x: GlobalArray, together: int, stride: int, g_cycles: Any) -> None:
    cuda.atomic.add(g_x, cuda.grid(1) // together * stride, np.float32(1))


@_probing(calls=4)
def atomic_rates(new: New, cycles: Any) -> Iterator[Probe]:
    """Runs of `together` threads add to one float32, and those numbers lie `stride` apart."""
    threads = 2**18
    for together, stride in (threads, 1), (1024, 32), (WARP, 8), (1, 1), (1, 8):
        args = new((8 * threads,), "float32"), together, stride, cycles
        labels = {"threads": threads, "together": together, "stride": stride}
        yield labels, 0, Launch(_add_atomically, threads // 256, 256, args)

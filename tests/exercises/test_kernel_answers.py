"""Each checker of code refuses wrong answers, and takes right ones in any form.

The answers here are edits of the chapters' solutions, which test_notebooks.py judges as they are.
"""

import re

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book import exercises, running
from support import NOTEBOOKS, exercises_in, solution_in, verdict

SOLUTIONS = {
    re.search(r'check\("(.*?)"', start)[1]: imports + solution_in(folded)
    for path in NOTEBOOKS
    for imports, start, folded in exercises_in(path)
}
NUMBERS = "elements are wrong"

ACQUIRE = "            stage, full = pipe.acquire("
AFTER_THE_LAST = "if step: pipe.empty[(step - 1) % 3].wait((step - 1) // 3 % 2)"
IN_LOCKSTEP = ACQUIRE, f"            {AFTER_THE_LAST}\n{ACQUIRE}"
ANY_COLUMN = "cfg.tile_k, 0,", "cfg.tile_k, col,", "cfg.strip, 0,", "cfg.strip, col,"
ANY_COLUMN += "    row, warpgroup", "    col = cuda.blockIdx.y * cfg.tile_n\n    row, warpgroup"


def edited(name, *edits):
    source = SOLUTIONS[name]
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return verdict(source)


@pytest.fixture
def no_compiler(monkeypatch):
    def missing():
        raise mb.Unavailable("numba-cuda is not installed")

    monkeypatch.setattr(running, "require_compiler", missing)


# The exercise, words of the verdict, and then pairs of old and new text.
WRONG = [
    ("short-k", NUMBERS, "tiles, cuda.gridDim.x)", "tiles, 128)"),
    (
        "shared-a",
        "Race",
        "ClusterPipeline(cfg.stages, cfg.consumers, 2)",
        "Pipeline(cfg.stages, 2)",
        "pipe.drain(steps)",
        "pass",
    ),
    ("no-remainder", "still divides", "at + 1 if at + 1 < n else 0", "(at + 1) % n"),
    ("no-remainder", "still divides", "if at + 1 < n else 0", "- (at + 1) // n * n"),
    ("no-remainder", NUMBERS, "at = first", "at = 0"),
    ("double", "BadAccess", "i < len", "i <= len"),
    ("double", r"[99], which is still NaN", "len(g_x)", "len(g_x) - 1"),
    ("double", NUMBERS, "g_x[i]\n", "g_x[cuda.threadIdx.x]\n"),
    ("double", "changed its input", "g_out[i] = 2 * g_x[i]", "g_x[i] *= 2; g_out[i] = g_x[i]"),
    ("popcount", "called `x`", "$x;", "$a;"),
    ("popcount", "write `$result`", "$result, $x", "$x, $result"),
    ("popcount", "one popc.b32", "popc.b32", "clz.b32"),
    ("popcount", "one popc.b32", "$x;", "$x; not.b32 $result, $result;"),
    ("popcount", NUMBERS, "2**32", "2**31"),
    ("popcount", "marked B32", "x: B32", "x: int"),
    ("wmma-loop", NUMBERS, "0, 64, 16", "0, 48, 16"),
    ("wmma-loop", NUMBERS, "g_b, k, 0", "g_b, 0, 0"),
    ("wmma-loop", "BadAccess", "g_a, 0, k", "g_a, k, 0"),
    ("transpose", "takes 64 turns", "(32, 33)", "(32, 34)"),
    ("transpose", NUMBERS, "= s_x[lane, row]", "= s_x[row, lane]"),
    ("transpose", "through shared memory", "= s_x[lane, row]", "= g_x[lane, row]"),
    ("two-tiles", "Not yet", "step % 2", "0"),
    ("two-tiles", "Race", "0)\n        cuda.syncthreads()", "0)"),
    ("two-tiles", NUMBERS, "8 * step", "0"),
    ("consumer", NUMBERS, "strip(warpgroup,", "strip(0,"),
    ("consumer", "Not yet", "s_b[stage])", "s_b[step % 2])"),
    ("consumer", "Deadlock", "pipe.release(step)", "pass"),
    (
        "grid-sum",
        "block 0 may still",
        "cuda.atomic.add(g_total, 0, s_x[0])",
        "g_total[0] += s_x[0]",
    ),
    ("grid-sum", "end each iteration", "        cuda.syncthreads()\n        half", "        half"),
    ("grid-sum", "Deadlock", "        cuda.syncthreads()", "            cuda.syncthreads()"),
    ("grid-sum", NUMBERS, "if t == 0", "if t < 2"),
    ("grid-sum", NUMBERS, "half > 0", "half > 1"),
    ("grid-sum", "BadAccess", " if i < len(g_x) else 0", ""),
    ("own-swizzle", "column 0 takes 4 turns", "col ^ row", "col ^ row % 8"),
    ("own-swizzle", "words are 0 to 1,023", "32 * row + (col ^ row)", "33 * row + col"),
    ("own-swizzle", "both go to word", "col ^ row", "col | row"),
    ("own-swizzle", "row 0 takes 32 turns", "32 * row + (col ^ row)", "32 * col + row"),
    ("element-offset", "starts again", "(row % 8)", "row"),
    ("element-offset", "past the first panel", "panel * rows", "panel * 16"),
    ("element-offset", "Only chunks move", "2 * element", "element"),
    ("own-load", NUMBERS, "col + 64 * panel, row", "col, row"),
    ("own-load", "Not yet", "col + 64 * panel, row", "row, col + 64 * panel"),
    ("own-load", "Not yet", "panel * rows * 128", "panel * 1024"),
    ("own-load", "Not yet", "s_x.nbytes", "rows * 128"),
    ("own-load", "uses `tma_load`", "tma.load_box(", "parts.tma_load("),
    ("own-load", "@parts.part", "@parts.part\n", ""),
    ("derive-descriptor", "your address", "k * swizzle", "k * 2"),
    ("derive-descriptor", "your stride", "8 * swizzle", "1024"),
    ("derive-descriptor", "your leading", "rows * swizzle", "64 * swizzle"),
    ("derive-descriptor", "your swizzle", "128: 1, 64: 2, 32: 3", "128: 3, 64: 2, 32: 1"),
    ("derive-descriptor", "are set too", "code << 62", "code << 62 | 1 << 50"),
    ("side-by-side", NUMBERS, "s_b[warpgroup]", "s_b[0]"),
    ("side-by-side", NUMBERS, " + 31", ""),
    ("side-by-side", "Not yet", "2 * s_b[0]", "s_b[0]"),
    ("side-by-side", "Not yet", "))\n        cuda.syncthreads()", "))"),
    ("bare-product", "Not yet", "b_transposed=True", "b_transposed=False"),
    ("bare-product", NUMBERS, "128 * k", "2 * k"),
    ("bare-product", "no fence", "wgmma.wgmma_fence()", "pass"),
    ("bare-product", "Race", "wgmma.wgmma_commit()", "pass"),
    ("bare-product", "Not yet", "threads.named_barrier(0, 128)", "pass"),
    (
        "bare-product",
        "uses `sync_warpgroup`",
        "threads.named_barrier(0, 128)",
        "parts.sync_warpgroup()",
    ),
    ("bare-product", "32 registers", "return wgmma.pin(registers)", "pass"),
    ("bare-product", "multiple of 8", "MmaShape(64,", "MmaShape(60,"),
    ("double-buffering", "Not yet", "wait(lap % 2)", "wait(step % 2)"),
    ("double-buffering", "Not yet", "wait(lap % 2)", "wait(0)"),
    ("double-buffering", "Not yet", " and step + 1 < steps", ""),
    ("double-buffering", NUMBERS, "0, 16 * (step + 1)", "0, 0"),
    ("own-pipeline", "Deadlock", "empty[stage].wait(parity)", "empty[stage].wait(1 - parity)"),
    ("own-pipeline", "Not yet", "arrivals=consumers", "arrivals=1"),
    ("own-pipeline", "Not yet", "if parts.leads_warpgroup()", "if True"),
    ("own-pipeline", "Not yet", "1 - parity if", "parity if"),
    ("own-pipeline", "only 2 of the ring's 3", "stage == self.stages - 1", "stage == 1"),
    ("staged-store", "Race", "wait_for_stores(2)", "wait_for_stores(3)"),
    ("staged-store", "Race", "(2)\n            parts.sync_warpgroup()", "(2)"),
    ("staged-store", "fence", "memory.fence_proxy_async()", "pass"),
    ("staged-store", NUMBERS, "lane % 16, 8 * (lane // 16)", "lane // 2, 8 * (lane % 2)"),
    ("staged-store", "Not yet", "tma.wait_for_stores(0)", "pass"),
    ("staged-store", "3 buffers", "i % 3", "i % 2", "i >= 3", "i >= 2", "stores(2)", "stores(1)"),
    ("staged-store", "uses `send_slice`", "memory.fence_proxy_async", "epilogues.send_slice"),
    ("own-order", "both take tile (0, 63)", "16 * group + row", "row"),
    ("own-order", "which C does not have", "63 - col", "64 - col"),
    ("own-order", "V3's order, in groups of 16", "if group % 2", "if False"),
    ("faster-order", "still NaN", "min(8, rows - top)", "8"),
    ("faster-epilogue", "uses `store_staged`", "parts.write_slice", "parts.store_staged"),
    ("faster-epilogue", "fence", "memory.fence_proxy_async()", "pass"),
    ("grouped-order", "7×3", "rows - number * group", "rows"),
    ("grouped-order", "11×5", "group * cols", "(group * cols if rows < 9 else group * rows)"),
    ("grouped-order", "should be 2 numbers", "+ row, col", "+ row"),
    ("honest-speed", "yours gives", "m * n * k", "m**3"),
    ("honest-speed", "first call still has a say", "seconds[1:]", "seconds"),
    ("honest-speed", "One hiccup", "np.median", "np.mean"),
    ("honest-speed", "Count the operations", "return 2 *", "return 1 *"),
    ("honest-speed", "luckiest", "np.median", "np.min"),
    ("honest-speed", "yours gives", "np.median(seconds[1:])", "seconds[3]"),
    ("outlier-columns", "out by", "np.sqrt(", "("),
    ("outlier-columns", "out by", "b * shift[:, None]", "b"),
    ("outlier-columns", "as int8 matrices", '"a": i', '"a": a'),
    ("six-products", "right bits", "i + j < 3", "i + j < 2"),
    ("six-products", "right bits", "i + j < 3", "i + j < 3 and (i, j) != (1, 1)"),
    ("six-products", "your 9 products", " if i + j < 3", ""),
    ("six-products", "more bits", "0xFFFF0000", "0xFFFF8000"),
    ("six-products", "list of pairs", "(x, y) for", "(x, y, y) for"),
    ("soft-cap", "For 0.25", "30 * math", "math"),
    ("soft-cap", "For 30 ", "30 * math.tanh(x / 30)", "max(-30.0, min(x, 30.0))"),
    ("soft-cap", "For -0.25", "x / 30", "abs(x) / 30"),
    ("best-width", "another gives", "np.ceil(n / width)", "n // width"),
    ("best-width", "another gives", "np.ceil(m / 128)", "(m // 128)"),
    ("best-width", "another gives", "def best_width(m, n,", "def best_width(n, m,"),
    ("best-width", "not one of the widths", "key=time)", "key=time) + 1"),
    ("fair-race", "a few slow calls", "np.median", "np.mean"),
    ("fair-race", "upside down", "their_time / our_time", "our_time / their_time"),
    ("fair-race", "five times more", "range(20)", "range(2)"),
    (
        "fair-race",
        "alternate",
        "(ours(), rival()) for _",
        "(x, rival()) for x",
        "range(20)]",
        "[ours() for _ in range(20)]]",
    ),
    ("ldmatrix-rows", "is transposed", "r_b = ldmatrix(", "r_b = ldmatrix_four_transposed("),
    (
        "ldmatrix-rows",
        "wrong 8×8",
        "(matrix % 2), 8 * (matrix // 2)",
        "(matrix // 2), 8 * (matrix % 2)",
    ),
    ("ldmatrix-rows", "eight lines of one matrix", "+ line", "+ 7 - line"),
    ("ldmatrix-rows", "BadAccess", "address_of(k, column)", "address_of(column, k)"),
    ("copy-by-chunks", "Not yet", " if row < rows else 0", ""),
    ("copy-by-chunks", NUMBERS, "nbytes = 2 *", "nbytes = 1 *"),
    ("copy-by-chunks", "Not yet", "        cp_async(", "        if nbytes: cp_async("),
    ("copy-by-chunks", "Race", "    cp_async_commit()\n", ""),
    ("copy-by-chunks", "pass a barrier", "    cuda.syncthreads()\n", ""),
    ("round-to-e4m3", "8 equal gaps", "exponent / 8", "exponent / 16"),
    ("round-to-e4m3", "stop shrinking", "1, -6)", "1, -7)"),
    ("round-to-e4m3", "saturates", "-448, 448", "-448, 480"),
    ("round-to-e4m3", "A tie", "np.round(x / gap)", "np.floor(x / gap + 0.5)"),
    ("round-to-e4m3", "negative", "-448, 448", "0, 448"),
    ("gated-pairs", NUMBERS, "max(gate, 0) * value", "gate * max(value, 0)"),
    ("gated-pairs", NUMBERS, "g_bias[col + 1]", "g_bias[col]"),
    ("gated-pairs", "still NaN", "range(0, 16, 2)", "range(0, 8, 2)"),
    ("deal-tiles", "fewer would finish", "-(-tiles // rounds)", "multiprocessors"),
    ("deal-tiles", "rounds are enough", "-(-tiles // rounds)", "tiles // rounds"),
    ("deal-tiles", "exactly one block", "block, tiles, blocks", "block, tiles - 1, blocks"),
    (
        "deal-tiles",
        "neighbours",
        "block, tiles, blocks",
        "block * rounds, min(tiles, (block + 1) * rounds)",
    ),
    ("persistent-triangle", "Deadlock", "pipe.release(done - 1)", "pass"),
    ("persistent-triangle", "Not yet", "pipe.wait(done + step)", "pipe.wait(step)"),
    ("persistent-triangle", "only zeros", "tile + 1", "tiles"),
    (
        "persistent-triangle",
        "one block did all",
        "cuda.blockIdx.x, tiles, cuda.gridDim.x",
        "tiles * cuda.blockIdx.x, tiles",
    ),
    ("multicast-masks", "Which operand", "return of_a, of_b", "return of_b, of_a"),
    ("multicast-masks", "its own share", "range(rows))", "range(rows) if r != row)"),
    ("multicast-masks", "this block's row", "(row + rows * c)", "(row + cols * c)"),
    ("release-to-peers", "Race", "arrivals=2", "arrivals=1"),
    ("release-to-peers", "Race", "        cuda.syncthreads()\n", ""),
    (
        "release-to-peers",
        "the block ends",
        "        empty.wait(",
        "        if step < 3: empty.wait(",
    ),
    ("release-to-peers", "meets in every step", "cuda.syncthreads()", "parts.sync_cluster()"),
    ("stream-k", "taken 0 times", "tiles * steps * i // blocks", "tiles * steps // blocks * i"),
    (
        "stream-k",
        "one block takes 16",
        "tiles * steps * i // blocks",
        "tiles * i // blocks * steps",
    ),
    ("stream-k", "outside a tile", "min(steps, first + end - at)", "first + end - at"),
    ("stream-k", "more pieces than it needs", "min(steps, first + end - at)", "first + 1"),
    ("stream-k", "part of a step", "i // blocks", "i / blocks"),
    ("apple-owner", "row 0, column 1", "col % 4 // 2", "col % 2"),
    ("row-sums", "its own are", "32 * parts.warp_index()", "0"),
    ("row-sums", "tcgen05_wait_ld", "    tcgen05.tcgen05_wait_ld()\n", ""),
    ("row-sums", "elements are wrong", "range(32)", "range(16)"),
    ("b1-bugs", "elements are wrong", "step > 0", "False"),
    ("b1-bugs", "Race", "parts.commit_products(done)", "done.arrive()"),
    ("b1-bugs", "has not freed", "    t_acc.free()\n", ""),
    ("issuer", "elements are wrong", "step > 0", "of_b > 0"),
    ("issuer", "Deadlock", "parts.commit_products(pipe_b.empty[of_b])", "pass"),
    ("late-release", "within rows 32-99", "warp >= 4", "warp == 4"),
    (
        "late-release",
        "Race",
        "parts.commit_products(pipe.empty[stage])",
        "pipe.empty[stage].arrive()",
    ),
    ("tmem-slices", "Race", "stores(0)\n        cuda.syncthreads()", "stores(0)"),
    ("two-accumulators", "Deadlock", "empty_acc[which].arrive()", "pass"),
    ("two-accumulators", "in turn", "tile // 2, tile % 2", "tile, 0"),
    ("two-accumulators", "Race", "empty_acc[which].wait((lap + 1) % 2)", "pass"),
    ("v1-loop", NUMBERS, *ANY_COLUMN, "cfg.tile_k, col,", "cfg.tile_k, row,"),
    ("v1-loop", NUMBERS, "g_a, row,", "g_a, 0,"),
    ("v1-loop", NUMBERS, "cfg.steps(g_a.shape[1])", "g_a.shape[1] // cfg.tile_k"),
    # Right numbers, without what the exercise is about.
    ("consumer", "only 1 of the ring's 3", "cfg.stages", "1"),
    ("consumer", "cannot run ahead", *IN_LOCKSTEP),
    (
        "double-buffering",
        "waits for step 1's",
        "full[stage].wait(lap % 2)",
        "full[stage].wait(lap % 2)\n"
        "            if step + 1 < steps: full[ahead].wait((step + 1) // 2 % 2)",
    ),
    (
        "transpose",
        "to write g_out",
        "g_out[row, lane] = s_x[lane, row]",
        "g_out[lane, row] = s_x[row, lane]",
    ),
    (
        "transpose",
        "to read g_x",
        "= g_x[row, lane]",
        "= g_x[lane, row]",
        "= s_x[lane, row]",
        "= s_x[row, lane]",
    ),
    (
        "outer-sum",
        "with no loop",
        "if i < len(g_x) and j < len(g_y):",
        "for j in range(len(g_y) * (j == 0) * (i < len(g_x))):",
    ),
    ("wmma-loop", "just once", "    parts.wmma_store", "        parts.wmma_store"),
    (
        "two-tiles",
        "the one buffer",
        "shared_tile(g_x)",
        "shared_tiles(g_x, 2)",
        "s_x.",
        "s_x[step].",
        "(s_x,",
        "(s_x[step],",
    ),
    (
        "release-to-peers",
        "to one buffer",
        "shared_tile(g_x)",
        "shared_tiles(g_x, 4)",
        "s_x.",
        "s_x[step].",
        "(s_x,",
        "(s_x[step],",
    ),
    (
        "copy-by-chunks",
        "the zeros too",
        "= s_x.read(row, col)",
        "= s_x.read(row, col) if row < rows else 0",
    ),
    (
        "issuer",
        "ring of two",
        "shared_tiles(g_a, 2)",
        "shared_tiles(g_a, 3)",
        "Pipeline(2",
        "Pipeline(3",
    ),
    ("late-release", "only one stage", "cfg.stages", "1"),
    (
        "outlier-columns",
        "same shapes",
        "    shift =",
        "    a, b = np.eye(len(a)), a @ b\n    shift =",
    ),
    # Right for one input only.
    ("own-pipeline", "Deadlock", "arrivals=consumers", "arrivals=2"),
    ("own-pipeline", "only 3 of the ring's 4", "self.stages - 1", "2"),
    ("two-accumulators", "Not yet", "wait((lap + 1) % 2)", "wait(1 if lap == 0 else 0)"),
    ("row-softmax", NUMBERS, "g_c.shape[1])", "40)"),
    ("soft-cap", "For 1e+06", "math.tanh(x / 30)", "math.expm1(x / 15) / (math.exp(x / 15) + 1)"),
    # A NaN that the kernel made is not one that it left.
    ("double", "which is nan and", "2 * g_x[i]", "np.nan"),
]

RIGHT = [
    ("double", "if i < len(g_x):", "for i in range(i, g_x.size, cuda.gridsize(1)):"),
    ("popcount", "$result, $x;", "\\t${result},$a ; ", "x: B32", "a: B32", "(x %", "(a %"),
    ("wmma-loop", "0, 64, 16", "48, -1, -16"),
    ("transpose", "(32, 33)", "(32, 35)"),
    (
        "transpose",
        "33)",
        "32)",
        "s_x[row, lane]",
        "s_x[row, lane ^ row]",
        "e, row]",
        "e, lane^row]",
    ),
    ("two-tiles", "step % 2", "step"),
    ("consumer", "s_b[stage])", "s_b[step % cfg.stages])"),
    ("grid-sum", "        cuda.syncthreads()", "        cuda.syncwarp()"),  # one warp folds
    ("grid-sum", "half = 32", "half = 0", "if t == 0", "if True", "s_x[0])", "s_x[t])"),
    ("own-swizzle", "col ^ row", "(col + row) % 32"),
    ("derive-descriptor", "code << 62", "np.uint64(code << 62)"),
    ("own-pipeline", "=consumers", "=128 * consumers", "if parts.leads_warpgroup()", "if True"),
    (
        "staged-store",
        "tma.store_box(g_c.fields, 16 * i, 0, s_slice.address)",
        "parts.tma_store(g_c, 0, 16 * i, s_slice)",
    ),
    ("grouped-order", "number * group + row, col", "[number * group + row, col]"),
    ("grouped-order", "number * group + row, col", "np.array([number * group + row, col], 'f4')"),
    ("honest-speed", "return 2 *", "return np.ones(1, 'f4') * 2 *"),
    ("honest-speed", "    return", "    seconds.insert(0, seconds.pop(0)); return"),
    ("soft-cap", "30 * math.tanh(x / 30)", "x / math.sqrt(1 + (x / 30) ** 2)"),
    ("soft-cap", "math.tanh", "np.tanh"),
    ("best-width", "widths[::-1]", "np.array(widths, float)"),
    ("fair-race", "range(20)", "range(5)"),
    ("fair-race", "range(20)", "range(300)"),
    (
        "copy-by-chunks",
        "range(lane, 64, 32)",
        "range(2 * lane, 2 * lane + 2)",
        "syncthreads",
        "syncwarp",
    ),
    ("release-to-peers", "        empty.wait(", "        if lane == 0: empty.wait("),
    ("stream-k", "tiles * steps * i // blocks", "-(-tiles * steps * i // blocks)"),
    ("v1-loop", *ANY_COLUMN),
    ("coalesce-loop", "2 * g_x[i]", "g_x[i]; g_out[i] += g_x[i]"),
    ("from-cuda", "total += g_x[row, j]", "total += (g_x[row, j] + g_x[row, j]) / 2"),
    ("fair-race", "    ours(), rival()", "    [f() for f in (ours, rival) for _ in range(15)]"),
    ("release-to-peers", "empty", "cluster_empty"),
    (
        "bare-product",
        "return wgmma.pin(registers)",
        "parts.select(True, 0, 1); return wgmma.pin(registers)",
    ),
    (  # the consumers open the ring, so that the producer needs no `lap + 1`
        "consumer",
        "        r_acc = parts.zero",
        "        for i in range(cfg.stages): pipe.release(i)\n        r_acc = parts.zero",
        "stage, full = pipe.acquire(step, cfg.step_bytes)",
        "stage, full = pipe.acquire(step + cfg.stages, cfg.step_bytes)",
    ),
]


@pytest.mark.parametrize("case", WRONG, ids=lambda case: f"{case[0]}: {case[-1]}")
def test_a_wrong_answer_is_refused_with_no_help_from_the_compiler(case, no_compiler):
    name, words, *edits = case
    found = edited(name, *edits)
    assert not found
    assert words in " ".join(repr(found).split())
    assert "NameError" not in found.reason


@pytest.mark.parametrize("case", RIGHT, ids=lambda case: f"{case[0]}: {case[-1]}")
def test_another_right_form_is_taken(case, no_compiler):
    assert (found := edited(*case)), found


def test_a_second_buffer_with_one_barrier_can_miss_a_phase_on_every_seed(monkeypatch):
    edits = ["shared_tile(g_x)", "shared_tiles(g_x, 2)", "0)\n        cuda.syncthreads()", "0)"]
    edits += ["s_x.", "s_x[step].", "(s_x,", "(s_x[step],"]
    for chosen in range(10):
        monkeypatch.setattr(
            exercises.judging, "simulate", lambda x, seed, at=chosen: mb.simulate(x, seed=at)
        )
        assert "phase" in (found := edited("two-tiles", *edits)).reason
        assert not found


@pytest.mark.parametrize("name", ["double", "soft-cap"])
def test_what_only_the_simulator_can_run_is_refused(name, monkeypatch):
    def refuse(launch):
        raise mb.CompileError("no such instruction")

    monkeypatch.setattr(exercises, "compile_report", refuse)
    assert not (found := edited(name))
    assert found.reason.endswith("does not compile.\nCompileError: no such instruction")


@pytest.mark.compiler
def test_a_verdict_says_when_nothing_was_compiled(request):
    compiled = edited("double")
    request.getfixturevalue("no_compiler")
    simulated = edited("double")
    assert (compiled.passed, compiled.note) == (True, "")
    assert (simulated.passed, simulated.reason) == (True, compiled.reason)
    assert "not compiled" in repr(simulated)
    assert edited("honest-speed").note == ""


@pytest.mark.not_quick
def test_plain_loops_are_no_answer_to_an_exercise_on_tensor_cores():
    @cuda.jit
    def kernel(g_a, g_b, g_c):
        for element in range(cuda.threadIdx.x, 256, 32):
            row, col, total = element // 16, element % 16, np.float32(0)
            for k in range(64):
                total += np.float32(g_a[row, k]) * np.float32(g_b[k, col])
            g_c[row, col] = total

    assert "tensor cores should do" in exercises.check("wmma-loop", kernel).reason


def test_what_is_no_kernel_is_named():
    assert "@cuda.jit" in exercises.check("v1-loop", lambda a, b, c, cfg: None).reason
    assert "@instruction" in exercises.check("popcount", np.bitwise_count).reason


def test_a_verdict_leaves_the_wrapping_to_the_page():
    @cuda.jit
    def kernel(g_x, g_out):
        g_out[cuda.grid(1)] = 0

    problem, who, line, fix = repr(exercises.check("double", kernel)).splitlines()
    assert problem.startswith("Not yet. BadAccess: ")
    assert (who[:8], line[:4], fix[:5]) == ("  thread", "    ", "Fix: ")
    assert len(fix) > 100
    assert "\n" not in repr(exercises.check("count-strips", 32))


@pytest.mark.not_quick
@pytest.mark.parametrize(
    ("name", "words", "old", "new"),
    [
        ("own-attention", "Right. That is attention with a sliding window", ".map(capped)", ""),
        ("own-attention", "Right. That is attention with a soft cap", "row - 24", "row - 999"),
        ("own-attention", NUMBERS, "row - 24", "row - 25"),
        ("row-softmax", NUMBERS, "col < cols", "col < 99"),
        ("row-softmax", NUMBERS, " - r_acc.row_max()", ""),
    ],
)
def test_answers_on_register_tiles(no_compiler, name, words, old, new):
    assert words in repr(edited(name, old, new))

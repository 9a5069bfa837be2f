"""The simulator on a reader's own kernels, and what it can tell about a run."""

import io
import os
import pdb
import re
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda import syncthreads

import matmul_book as mb
from matmul_book.simulator import run
from matmul_book.simulator.run import launches_noted, run_blocks
from support import on_both, operands, small


@cuda.jit(device=True)
def mirrored(i):
    return numba.cuda.blockDim.x - 1 - i


def reverser(scale):
    @cuda.jit
    def kernel(g_x, offset):
        s_x = cuda.shared.array(64, numba.float32)
        r_x = cuda.local.array(2, np.float32)
        row = g_x[cuda.blockIdx.y]
        r_x[1] = row[cuda.threadIdx.x]
        s_x[cuda.threadIdx.x] = r_x[1]
        syncthreads()
        row[cuda.threadIdx.x] = s_x[mirrored(cuda.threadIdx.x)] * scale + offset

    return kernel


@on_both
def test_numbas_everyday_features(backend):
    x = np.arange(128, dtype=np.float32).reshape(2, 64)
    want = x[:, ::-1] * 2 + 0.5
    mb.run(mb.Launch(reverser(2), (1, 2), 64, (x, 0.5)), backend=backend)
    assert (x == want).all()


@on_both
def test_small_integers_widen_and_stores_wrap(backend):
    @cuda.jit
    def kernel(g_x, g_wide):
        g_wide[0] = g_x[0] * g_x[0]
        g_x[1] = g_x[0] * g_x[0]

    x, wide = np.array([200, 0], np.uint8), np.zeros(1, np.int64)
    mb.run(mb.Launch(kernel, 1, 1, (x, wide)), backend=backend)
    assert (wide[0], x[1]) == (40000, 40000 % 256)


def test_print_and_breakpoint(capsys, monkeypatch):
    @cuda.jit
    def kernel():
        mine = cuda.threadIdx.x * 10
        if mine == 30:
            print("hello from", mine)
            breakpoint()

    session = io.StringIO()

    def debugger():
        commands = io.StringIO("p mine, cuda.threadIdx.x\ncontinue\n")
        pdb.Pdb(stdin=commands, stdout=session, nosigint=True).set_trace(sys._getframe(1))

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    mb.simulate(mb.Launch(kernel, 1, 8, ()))
    assert capsys.readouterr().out == "hello from 30\n"
    assert "(30, 3)" in session.getvalue()


def test_a_python_error_names_its_thread_and_unknown_features_are_named():
    @cuda.jit
    def kernel():
        if cuda.threadIdx.x == 5:
            cuda.cg.this_grid()

    with pytest.raises(NotImplementedError, match=r"no cuda\.cg\.this_grid") as caught:
        mb.simulate(mb.Launch(kernel, 1, 8, ()))
    assert caught.value.__notes__ == ["Raised in block 0, by thread 5."]


def test_bad_launches():
    kernel = reverser(1)
    with pytest.raises(TypeError, match=r"kernel\(g_x, offset\) was given 1"):
        mb.Launch(kernel, 1, 1, (0,))
    with pytest.raises(TypeError, match=r"must be a @cuda\.jit function"):
        mb.Launch(print, 1, 1, ())
    with pytest.raises(ValueError, match="at most 1024 threads, not 2048"):
        mb.Launch(kernel, 1, (64, 32), (0, 0))
    with pytest.raises(ValueError, match="at most 4,194,304 threads"):
        mb.simulate(mb.Launch(kernel, 2**20, 64, (0, 0)))


def trace_of(version, m=128, n=48, k=96, seed=0):
    a, b = operands(m, n, k)
    return mb.simulate(version.launch(a, b, np.zeros((m, n), np.float16)), seed=seed)


@pytest.mark.not_quick
def test_a_seed_repeats_its_schedule():
    assert trace_of(small("v2"), seed=3).events == trace_of(small("v2"), seed=3).events


def test_events_by_role_and_bytes_by_level():
    trace = trace_of(small("v4"))
    assert {e.kind for e in trace.of(2)} - {"sync"} == {
        "wait",
        "expect",
        "arrive",
        "load",
        "load done",
    }
    assert sum(e.kind == "wgmma" for e in trace.of(0)) == 6
    assert next(e for e in trace.of(0) if e.kind == "wgmma").target == "s_a[0] @ s_b[0]"
    loaded, stored = (128 + 48) * 96 * 2, 128 * 48 * 2
    assert trace.bytes == {
        "global_read": loaded,
        "shared_written": loaded + stored,
        "shared_read": 2 * (64 + 48) * 96 * 2 + stored,
        "global_written": stored,
    }


def test_tiling_divides_global_traffic_by_the_tile():
    plain, tiled = (trace_of(small(v), 8, 8, 8).bytes["global_read"] for v in ("v0", "v0_tiled"))
    assert (plain, tiled) == (2 * 8**3 * 2, 2 * 8**3 * 2 // 4)


@pytest.mark.parametrize("seed", range(3))
def test_each_stage_goes_round_its_four_states(seed):
    states = trace_of(small("v2", stages=2), k=80, seed=seed).ring()
    history = list(dict.fromkeys(state[1] for state in states if state[1].state != "empty"))
    assert history == [(state, step) for step in (1, 3) for state in ("loading", "full", "in use")]


def test_bank_conflicts_by_line():
    @cuda.jit
    def kernel():
        s_square = cuda.shared.array((32, 32), np.float32)
        s_square[0, cuda.threadIdx.x] = 1
        cuda.syncwarp()
        s_square[cuda.threadIdx.x, 1] = 2

    banks = mb.simulate(mb.Launch(kernel, 1, 32, ())).banks()
    assert [(line.text[-1], use.turns, use.conflicts) for line, use in banks.items()] == [
        ("1", 1, 0),
        ("2", 32, 31),
    ]


def test_the_swizzle_frees_v4s_epilogue_of_conflicts():
    version = mb.configure("v4", tile_n=64)
    unswizzled = mb.edit(version, "tile=cfg.slice_shape)", "tile=cfg.slice_shape, swizzle=0)")
    (good,), (bad,) = (trace_of(v, n=64).banks().values() for v in (version, unswizzled))
    assert (good.conflicts, bad.turns) == (0, 8 * good.turns)


def test_only_long_runs_show_progress(monkeypatch, capsys):
    trace_of(small("v0"), 8, 8, 8)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(run, "QUIET_SECONDS", 0)
    monkeypatch.setattr(
        run, "tqdm", lambda real=run.tqdm, **options: real(**options, disable=False)
    )
    trace_of(small("v0"), 8, 8, 8)
    assert "4/4" in capsys.readouterr().err


PLAIN_NUMBA = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if "NumbaCuda" not in type(f).__name__]
sys.modules["numba_cuda"] = sys.modules["cuda"] = None
import numpy as np, matmul_book as mb
a = np.ones((8, 8), mb.bfloat16)
print([float(mb.matmul(a, a, version=v)[7, 7]) for v in ("v0_tiled", "v4")])
from matmul_book.__main__ import main
sys.exit(main(["doctor"]))
"""


def test_plain_numba_is_enough_and_doctor_names_the_fix():
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", PLAIN_NUMBA], capture_output=True, text=True, env=env
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("[8.0, 8.0]")
    assert re.search(r"v4 +yes +no \[1\] +no \[[12]\]", done.stdout)
    assert 'pip install ".[cu13]"' in done.stdout or sys.platform == "darwin"
    assert done.stderr.count("running in the CPU simulator") == 1


@on_both
def test_iteration_transposes_and_numbas_own_types(backend):
    @cuda.jit
    def kernel(g_x):
        s_seen = cuda.shared.array(1, numba.boolean)
        s_seen[0] = True
        total = numba.uint8(255 + s_seen[0])
        for value in g_x.T[1]:
            total += value
        g_x[0, 0] = total

    x = np.arange(6).reshape(3, 2)
    mb.run(mb.Launch(kernel, 1, 1, (x,)), backend=backend)
    assert x[0, 0] == 1 + 3 + 5


def test_chosen_clusters_run_alone_and_noted_launches_do_not_run():
    @cuda.jit
    def mark(g_x):
        g_x[cuda.blockIdx.x] = 1

    launch = mb.Launch(mark, 6, 1, (x := np.zeros(6, np.int32),), cluster=2)
    with launches_noted() as noted:
        mb.run(launch, backend="simulator")
    assert noted == [launch]
    run_blocks(launch, only={1})
    assert x.tolist() == [0, 0, 1, 1, 0, 0]

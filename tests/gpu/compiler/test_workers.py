"""Compiling side by side: each launch gets its own kernel, whatever else the process is doing."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.gpu.compiler import cache
from matmul_book.layouts.hardware import HOPPER

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def workers(monkeypatch, tmp_path):
    from matmul_book.gpu.compiler import workers

    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    monkeypatch.setattr(workers.numba.config, "NUMBA_DEFAULT_NUM_THREADS", 2)
    return workers


def storing(value):
    @cuda.jit
    def kernel(g_out):
        g_out[0] = value

    return mb.Launch(kernel, 1, 1, (np.zeros(1, np.int32),))


def test_two_calls_beside_a_compiling_thread(monkeypatch, capsys):
    from matmul_book.gpu.compiler import compile as compiling

    values = [[81_001, 81_002], [81_003, 81_004]]
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(mb.compile_report, storing(81_005))
        calls = [pool.submit(compiling.compile_all, [*map(storing, x)], HOPPER) for x in values]
    assert [len(call.result()) for call in calls] == [2, 2]
    assert "81005" in beside.result().ptx
    assert not capsys.readouterr().err
    monkeypatch.delattr(compiling, "_load_or_compile")
    assert all(str(x) in mb.compile_report(storing(x)).ptx for pair in values for x in pair)


def test_a_launch_that_fails_is_explained_later(capsys):
    from matmul_book.gpu.compiler.compile import compile_all

    _, wrong = compile_all([storing(81_006), storing(object())], HOPPER, progress=True)
    assert "2/2" in capsys.readouterr().err
    with pytest.raises(mb.CompileError, match=r"g_out\[0\] = value"):
        mb.compile_report(wrong)


@pytest.mark.parametrize("fate", ["killed", "stuck"])
def test_the_work_of_a_lost_worker_is_done_here(fate, workers, monkeypatch, capsys):
    parent, lock = os.getpid(), threading.Lock()

    def work(item):
        if item == "lost" and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL) if fate == "killed" else lock.acquire()
        return os.getpid() == parent

    monkeypatch.setattr(workers, "IDLE_SECONDS", 1)
    with lock:
        assert dict(workers.side_by_side(work, ["lost", "kept"])) == {"lost": True, "kept": False}
    assert "a worker ended with no result" in capsys.readouterr().err


def test_a_daemon_has_workers_too(workers):
    def work():
        pids = {pid for _, pid in workers.side_by_side(lambda _: os.getpid(), [1, 2])}
        os._exit(len(pids - {os.getpid()}))

    daemon = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    daemon.start()
    daemon.join()
    assert daemon.exitcode == 2

"""What a machine lacks is named in the order in which mending it would help."""

import ctypes
import pickle
import sys
from types import SimpleNamespace

import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.gpu import probe


def problem_with(monkeypatch, load):
    monkeypatch.setattr(probe, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
    monkeypatch.setattr(cuda, "implementation", "Built-in", raising=False)  # no numba-cuda
    monkeypatch.setattr(probe, "find_ptxas", probe.find_ptxas.__wrapped__)
    return pickle.loads(pickle.dumps(probe._driver_problem.__wrapped__()))


def no_driver(name):
    raise OSError(name)


def driver(status):
    return lambda name: SimpleNamespace(cuInit=lambda _: status, cuGetErrorName=lambda *_: 1)


@pytest.mark.parametrize(
    ("load", "cause"),
    [(no_driver, "no NVIDIA driver was found"), (driver(100), "no GPU is usable (error 100)")],
)
def test_with_no_gpu_no_install_is_prescribed(load, cause, monkeypatch):
    problem = problem_with(monkeypatch, load)
    assert problem.cause == cause
    assert str(problem) == f"{cause}; {problem.fix}"
    assert "pip" not in problem.fix


def test_with_a_gpu_it_is(monkeypatch):
    problem = problem_with(monkeypatch, driver(0))
    assert problem.cause == "numba-cuda is not installed"
    assert "pip install" in problem.fix


def test_numbas_own_simulator_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba.cuda.simulator_init", None)
    with pytest.raises(mb.Unavailable, match=r"NUMBA_ENABLE_CUDASIM.*unset"):
        probe._require_numba_cuda()

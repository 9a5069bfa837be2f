"""compute-sanitizer's memcheck on the real card."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer"),
]

PROGRAM = """
import numpy as np, matmul_book as mb
rng = np.random.default_rng(0)
version = {}
for (m, n, k), order in [((300, 520, 328), "C"), ((129, 257, 65), "F"), ((1, 1, 1), "C")]:
    a = rng.normal(size=(m, k)).astype(mb.bfloat16)
    b = np.asarray(rng.normal(size=(k, n)).astype(mb.bfloat16), order=order)
    mb.check(mb.matmul(a, b, version=version, backend="gpu"), a, b)
"""


def memcheck(version):
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=9", "--print-limit=2"]
    command += [sys.executable, "-c", PROGRAM.format(version)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=240)


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_clean(version):
    done = memcheck(repr(version))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ERROR SUMMARY: 0 errors" in done.stdout


def test_it_would_catch_a_missing_bounds_check():
    assert (
        "Invalid __global__ write" in memcheck('mb.edit("v1", "(r < g_c.shape[0]) & ", "")').stdout
    )

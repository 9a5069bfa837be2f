"""`run` and `use_simulator`. They change `numba.cuda`, so each test has a process of its own."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.simulator import run

PROGRAM = Path(__file__).with_name("numba_program.py")
INSTALLS = {
    "as installed": "",
    "no numba.cuda": "sys.modules['numba.cuda'] = None",
    "no numba": "sys.modules['numba'] = None",  # as in a browser
    "built-in": "sys.meta_path[:] = [x for x in sys.meta_path if 'NumbaCuda' not in repr(x)]",
    "CUDASIM": "import os; os.environ['NUMBA_ENABLE_CUDASIM'] = '1'",
}


def python(*arguments, folder=None):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=env, cwd=folder)


def printed_by(code, install="as installed"):
    done = python("-c", f"import sys\n{INSTALLS[install]}\n{code}")
    assert done.returncode == 0, done.stderr
    return done.stdout


@cache
def report_of(install):
    start = f"from matmul_book.__main__ import main; sys.exit(main(['run', {str(PROGRAM)!r}]))"
    return json.loads(printed_by(start, install))


@pytest.mark.not_quick
@pytest.mark.xdist_group("numba_programs")
@pytest.mark.parametrize(
    "install",
    [
        *("as installed", "no numba"),
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("no numba.cuda", "built-in", "CUDASIM")
        ),
    ],
)
def test_a_program_runs_unchanged_and_draws_numbas_random_numbers(install):
    assert report_of(install)["checks"] == PROGRAM.read_text("utf-8").count("def check_")
    assert report_of(install)["drawn"] == report_of("as installed")["drawn"]


SCRIPT = """
import atexit, pickle, sys
import numpy as np
from numba import cuda
from sibling import count

class Kept: ...
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Kept())))))
print(__name__, sys.argv, __file__, sys.path[0])
if "race" in sys.argv:
    count[1, 2](np.zeros(1))
sys.exit(3)
"""
SIBLING = "from numba import cuda\n@cuda.jit\ndef count(x):\n    x[0] += 1\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/script.py").write_text(SCRIPT, "utf-8-sig", newline="\r\n")
    (tmp_path / "lab/sibling.py").write_text(SIBLING)
    return tmp_path


@pytest.mark.not_quick
def test_a_script_runs_as_under_python(folder):
    arguments = "lab/script.py", "--", "--help", "a b"
    theirs = python(*arguments, folder=folder)
    ours = python("-m", "matmul_book", "run", *arguments, folder=folder)
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, theirs.stdout, "")
    assert "__main__.Kept" in ours.stdout


def test_a_diagnosis_shows_only_the_programs_lines(folder):
    done = python("-m", "matmul_book", "run", "lab/script.py", "race", folder=folder)
    assert done.returncode == 1
    assert re.findall(r'(\w+\.py)", line (\d+)', done.stderr) == [
        ("script.py", "11"),
        ("sibling.py", "4"),
    ]
    assert "Race: in block 0, x[0]" in done.stderr


SPAWNS = """
import multiprocessing, numpy as np
from numba import cuda
from sibling import count

def work():
    count[1, 1](x := cuda.to_device(np.ones(1)))
    print(x[0])

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work).start()
"""


@pytest.mark.slow
def test_a_spawned_process_is_simulated_too(folder):
    (folder / "lab/spawns.py").write_text(SPAWNS)
    done = python("-m", "matmul_book", "run", "lab/spawns.py", folder=folder)
    assert (done.stdout, done.stderr) == ("2.0\n", "")


NOTEBOOK = """
import numpy as np
from numba import cuda
before = dict(vars(cuda))
import matmul_book as mb
assert all(vars(cuda)[name] is value for name, value in before.items())

@cuda.jit
def early(x):
    x[0] += 1

mb.use_simulator()
mb.use_simulator()
half = cuda.jit("f4(f4)", device=True)(lambda x: x / 2)
same = cuda.jit(device=True)(lambda x: x)

@cuda.jit
def late(x):
    x[0] = same(half(x[0]))

x = np.zeros(1)
early[1, 1](x), early.forall(1, tpb=1)(x), late[1, 1](x)
print(x, mb.compile_report(mb.Launch(late, 1, 1, (x,))).registers > 0)
"""


@pytest.mark.compiler
def test_nothing_changes_before_use_simulator_and_the_compiler_works_after_it():
    assert printed_by(NOTEBOOK) == "[1.] True\n"


WITH_NO_CUDA = """
import numpy as np, matmul_book as mb
from numba import cuda
a = np.ones((8, 8), mb.bfloat16)
print(mb.matmul(a, a, version="v4")[7, 7], cuda.is_available())
try:
    cuda.jit(lambda: None)[1, 1]()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.not_quick
def test_the_package_outlives_numbas_own_cuda():
    first, second = printed_by(WITH_NO_CUDA, "no numba.cuda").splitlines()
    assert first == "8 False"
    assert "mb.use_simulator()" in second


@pytest.mark.parametrize(("blocks", "turns", "warns"), [(4000, 1, 1), (1, 10**9, 1), (2, 2000, 0)])
def test_a_long_launch_says_so_at_its_start(monkeypatch, capsys, blocks, turns, warns):
    @cuda.jit
    def kernel(x):
        for _ in range(turns):
            x[cuda.grid(1)] += 1

    def clock():
        """Each turn of the loop takes a second in a short block, and 2 ms in a long one."""
        if x.sum() > 5000 or x[20:].any():
            raise KeyboardInterrupt
        return x.sum() * (1 if turns == 1 else 0.002)

    x = np.zeros(blocks)
    monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=clock))
    with pytest.raises(KeyboardInterrupt) if warns else nullcontext():
        mb.simulate(mb.Launch(kernel, blocks, 1, (x,)))
    said = re.findall(
        r"simulating kernel will take ([\d,]+) (\w+) or more", capsys.readouterr().err
    )
    expected = {4000: (45, 67, "minutes"), 1: (280, 556, "hours")}  # the upper ends are exact
    assert len(said) == warns
    for number, unit in said:
        least, most, in_unit = expected[blocks]
        assert least <= int(number) <= most
        assert unit == in_unit

"""Data and parameters that many tests share."""

import json
import linecache
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import matmul_book as mb

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
_TOP_FILES = "*.md", "*.yml", "conftest.py", "pyproject.toml", "requirements.txt"
HALVES = [np.float16, mb.bfloat16]
PLAIN = ["v0", "v0_tiled", "v0_registers"]
HOPPER = ["v1", "v2", "v3", "v4"]
BLACKWELL = ["b1", "b2", "b3", "b4", "b5"]
on_both = pytest.mark.parametrize(
    "backend", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def integers(rows, cols, dtype=np.float16, order="C", seed=0):
    """Small enough that float32 sums them exactly, in any order."""
    values = np.random.default_rng([seed, rows, cols]).integers(-3, 4, (rows, cols))
    return np.asarray(values.astype(dtype), order=order)


def operands(m, n, k, dtype=np.float16, orders="CC"):
    return integers(m, k, dtype, orders[0], 1), integers(k, n, dtype, orders[1], 2)


def exact(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


def assert_same(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64))


def small(version, **parameters):
    """A version with little tiles, so that small matrices take many blocks and steps."""
    if version in PLAIN:
        sizes = {"tile": 2, "patch": 2} if version == "v0_registers" else {"tile": 4}
        return mb.configure(version, **sizes)
    return mb.configure(version, **{"tile_n": 48, "tile_k": 16} | parameters)


def copy_of_the_book(folder):
    for name in "book", "notebooks", "kernels":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (x for pattern in _TOP_FILES for x in ROOT.glob(pattern)):
        shutil.copy(path, folder)
    return folder


def build_site(root):
    command = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    done = subprocess.run([*command, "build", ".", "-W"], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return root / "_build" / "html"


def cells(path):
    return [
        (cell["cell_type"], cell["metadata"].get("tags", []), "".join(cell["source"]))
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]
    ]


def exercises_in(path):
    """(the first cell, a starting point, its hint and solution)."""
    found = cells(path)
    imports = next(f"{source}\n" for kind, _, source in found if kind == "code")
    return [
        (imports, cell[2], f"{found[i + 1][2]}\n\n{found[i + 2][2]}")
        for i, cell in enumerate(found)
        if "exercise" in cell[1]
    ]


def solution_in(folded):
    return re.search(r"(?s)<summary>Solution</summary>\s+```python\n(.*?)\n```", folded)[1]


def verdict(source):
    """Run a cell that ends with a call of `exercises.check`, and return what that gives."""
    scope = {"__name__": "reader"}
    definitions, _, last = source.rpartition("exercises.check(")
    # As in a notebook, the cell's source can be found. Compiling a part's `if` needs it.
    name = f"<cell {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(definitions, name, "exec"), scope)
    return eval(f"exercises.check({last}", scope)

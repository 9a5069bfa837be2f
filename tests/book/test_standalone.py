"""A chapter needs nothing but the package, and says so where even that is missing."""

import ast
import copy
import os
import subprocess
import sys
import zipfile

import nbformat
import pytest
from hatchling.builders.wheel import WheelBuilder

from matmul_book.authoring import conventions
from matmul_book.benchmark import results
from support import ROOT

CHAPTERS = {path.stem: nbformat.read(path, 4) for path in sorted(ROOT.glob("notebooks/*.ipynb"))}


def code(name):
    return [cell.source for cell in CHAPTERS[name].cells if cell.cell_type == "code"]


@pytest.mark.parametrize("name", CHAPTERS)
def test_a_chapter_keeps_the_conventions(name):
    conventions.apply(kept := copy.deepcopy(CHAPTERS[name]))
    assert kept == CHAPTERS[name], "run make outputs"
    assert not any("Hint</" in x.source and "Solution</" in x.source for x in kept.cells)


@pytest.mark.parametrize("name", CHAPTERS)
def test_with_no_package_the_first_cell_stops_and_says_what_to_do(name):
    bare = [sys.executable, "-I", "-S", "-c", conventions.with_advice(code(name)[0])]
    done = subprocess.run(bare, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert last.startswith("ModuleNotFoundError: No module named 'matmul_book'")
    assert "%pip install" in last


def unguarded_compiles(node):
    """The lines that would raise with no compiler."""
    if isinstance(node, ast.With) and "show.compiling()" in map(ast.unparse, node.items):
        return []
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("compile_report"):
        return [node.lineno]
    return [line for child in ast.iter_child_nodes(node) for line in unguarded_compiles(child)]


@pytest.mark.parametrize("name", CHAPTERS)
def test_no_cell_raises_for_want_of_the_compiler(name):
    assert unguarded_compiles(ast.parse("x = 1\nshow.ptx(mb.compile_report(x))")) == [2]
    assert [x for x in code(name) if unguarded_compiles(ast.parse(x))] == [], (
        "give show.ptx the launch itself, or put the lines under `with show.compiling():`"
    )


WITH_THE_WHEEL_ALONE = """
import sys
import matmul_book as mb
from matmul_book.benchmark import results
from matmul_book.gpu import probe

def missing():
    raise mb.Unavailable("numba-cuda is not installed")

probe._require_numba_cuda = missing
print(mb.__file__, *results.recorded(), sep="\\n")
for i, cell in enumerate(sys.argv[1:]):
    exec(cell)
"""


def test_the_wheel_alone_runs_chapters_in_any_folder(tmp_path):
    """The first draws the results, and the other is the one that compiles most."""
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    names = [name for name in CHAPTERS if name.endswith(("start_here", "reading_the_compiler"))]
    said = subprocess.check_output(
        [sys.executable, "-c", WITH_THE_WHEEL_ALONE, *code(names[0]), *code(names[1])],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "installed")},
        text=True,
    )
    assert said.startswith(str(tmp_path))
    assert set(results.recorded(ROOT)) <= set(said.splitlines())
    assert "Nothing was compiled: numba-cuda is not installed." in said

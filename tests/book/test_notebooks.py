"""The chapters: their exercises, their prose, and that nbval can fail them."""

import os
import re
import subprocess
import sys

import nbformat
import pytest

from matmul_book import exercises
from matmul_book.authoring.notebooks import code_digest, stamp
from matmul_book.exercises.speed import MARGIN
from support import NOTEBOOKS, ROOT, cells, copy_of_the_book, exercises_in, solution_in, verdict


@pytest.mark.parametrize(
    ("imports", "start", "folded"),
    [
        pytest.param(*x, id=f"{p.stem}-{i}")
        for p in NOTEBOOKS
        for i, x in enumerate(exercises_in(p), 1)
    ],
)
def test_the_starting_point_fails_and_the_solution_passes(imports, start, folded):
    assert "<summary>Hint</summary>" in folded
    first, result = verdict(imports + start), verdict(imports + solution_in(folded))
    assert not first
    assert result, result
    if result.speed:  # the estimate's error must not be able to cross the demand, from either side
        assert result.speed.demanded <= result.speed.tflops / MARGIN
        assert "..." in start or MARGIN * first.speed.tflops <= result.speed.demanded
    if "..." in start:  # a prediction: the checker must turn down a wrong number too
        assert not verdict(imports + start.replace("...", "-1"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_chapter_is_listed_has_exercises_and_says_what_ran_where(path):
    assert f"notebooks/{path.stem}" in (ROOT / "_toc.yml").read_text()
    assert len(exercises_in(path)) >= 2
    assert re.search(r"Kernels run on: (NVIDIA H[12]00|the CPU simulator)", path.read_text("utf-8"))
    notebook = nbformat.read(path, 4)
    assert notebook.metadata.ran == code_digest(notebook), "run make outputs"
    for cell in (x for x in notebook.cells if "timing" in x.metadata.get("tags", ())):
        assert cell.metadata.stamp.code == stamp(cell.source)["code"]
        assert "timeit" not in cell.source or "timed on: NVIDIA H" in cell.outputs[0].text
    assert all(
        ("timing" in tags) == ("mb.timeit(" in text or "import torch" in text)
        for kind, tags, text in cells(path)
        if kind == "code"
    )


def test_an_unknown_exercise():
    with pytest.raises(ValueError, match="no exercise 'v9'"):
        exercises.check("v9", 1)


SPEED = re.compile(r"\d\s*(TFLOP|TB/s|GB/s|µs|ms\b)|\d(%| times| ×)? (of cuBLAS|faster|slower)")


def test_prose_quotes_no_measured_speed():
    assert SPEED.search("V4 reaches 0.97 of cuBLAS")
    assert SPEED.search("it is 3 times faster")
    prose = [text for path in NOTEBOOKS for kind, _, text in cells(path) if kind == "markdown"]
    prose += [
        path.read_text(encoding="utf-8")
        for path in (ROOT / "README.md", *ROOT.glob("book/**/*.md"))
    ]
    assert [match[0] for text in prose for match in SPEED.finditer(text)] == []


def test_the_readmes_example_runs():
    example = re.search(
        r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8")
    )[1]
    scope = {}
    exec(example, scope)
    assert scope["c"].shape == (256, 256)


def nbval(root, chapter):
    command = [sys.executable, "-m", "pytest", "-q", "--nbval", f"notebooks/{chapter}.ipynb"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(root / "kernels"), *sys.path])}
    return subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_a_line_that_moves_fails_no_notebook(tmp_path):
    root = copy_of_the_book(tmp_path)
    for path in (root / "kernels/matmul_book").glob("[lp]a[dr]*/*.py"):  # ladder and parts
        path.write_text("# A comment.\n" + path.read_text())
    done = nbval(root, "11_when_it_goes_wrong")
    assert done.returncode == 0, done.stdout


def test_a_wrong_kernel_fails_its_notebook(tmp_path):
    """The fault is in a part that the chapter doesn't list, so only running the kernel shows it."""
    root = copy_of_the_book(tmp_path)
    path = root / "kernels/matmul_book/parts/epilogues.py"
    right = "pack(registers[i], registers[i + 1], g_c.dtype)"
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, "pack(registers[i], registers[i], g_c.dtype)"))
    done = nbval(root, "07_v1_tensor_cores")
    assert done.returncode == 1
    assert "elements are wrong" in done.stdout

"""The projects' solutions, and what their checkers turn down."""

import inspect
from dataclasses import replace

import numpy as np
import pytest

import matmul_book as mb
from matmul_book import exercises
from matmul_book.exercises import projects
from matmul_book.exercises.judging import Wrong
from matmul_book.projects import int4, rms_norm
from support import ROOT, exercises_in, on_both, solution_in


def test_the_chapter_shows_the_files_that_were_timed():
    found = exercises_in(ROOT / "notebooks/20_projects.ipynb")
    for project, (*_, folded) in zip((rms_norm, int4), found, strict=True):
        assert inspect.getsource(project).partition("\n# The specification")[0] in solution_in(
            folded
        )


@on_both
@pytest.mark.parametrize(("project", "sizes"), [(rms_norm, (2, 2056)), (int4, (3, 64, 128))])
def test_bfloat16(project, sizes, backend):
    args = project.inputs(*sizes, dtype=mb.bfloat16)
    mb.run(getattr(project.launch, "launches", project.launch)(*args)[0], backend=backend)
    assert np.allclose(args[-1].astype(float), project.reference(*args), rtol=2**-7, atol=2**-9)


def test_the_books_own_solutions_are_no_answer():
    assert "book's own kernel" in exercises.check("rms-norm", rms_norm.launch).reason
    assert "book's own kernel" in exercises.check("int4", (int4.pack, int4.product)).reason


@pytest.fixture
def may_borrow(monkeypatch):
    monkeypatch.setattr(projects, "require_own_kernel", lambda _: None)


@pytest.mark.not_quick
def test_a_result_left_unwritten(may_borrow):
    with pytest.raises(Wrong, match="Did the kernel write it"):
        projects.rms_norm(lambda x, r, w, total, y: rms_norm.launch.launches(x, r, w, y.copy(), y))


@pytest.mark.not_quick
def test_doing_less_at_the_large_size(may_borrow):
    def few_rows(*args):
        return replace(rms_norm.launch.launches(*args)[0], grid=min(len(args[0]), 100))

    with pytest.raises(Wrong, match=r"moves only about \d% of the data"):
        projects.rms_norm(few_rows)

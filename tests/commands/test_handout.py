"""`handout` leaves no solution in a chapter, takes nothing else out, and overwrites nothing."""

import json
import re

import nbformat
import pytest
from nbconvert.preprocessors import TagRemovePreprocessor
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from matmul_book.__main__ import main
from matmul_book.authoring import conventions
from matmul_book.commands import chapters
from support import NOTEBOOKS, cells

HINT = "<details>\n<summary>Hint</summary>\n\nThink.\n\n</details>"
SOLUTION = "<details>\n<summary>Solution</summary>\n\n```python\nsecret = 1 < 2\n```\n\n</details>"


@pytest.fixture(autouse=True)
def no_site(monkeypatch):
    for name in chapters.SITE_VARIABLE, "GITHUB_SERVER_URL":
        monkeypatch.delenv(name, raising=False)


def saved(path, *found):
    nbformat.write(new_notebook(cells=list(found)), path)
    return path


def hand_out(out, *paths):
    return main(["handout", *map(str, paths), "--out", str(out)])


def test_the_whole_book_loses_its_solutions_and_nothing_else(tmp_path):
    def words(path):
        return [(kind, re.sub(r"\]\(.*?\)|[][]", "", text)) for kind, _, text in cells(path)]

    assert hand_out(tmp_path, *NOTEBOOKS) == 0
    for path in NOTEBOOKS:
        kept = [x for x in words(path) if "<summary>Solution" not in x[1]]
        assert words(tmp_path / path.name) == kept
        assert "](../" not in (tmp_path / path.name).read_text()
    nbformat.validate(nbformat.read(tmp_path / NOTEBOOKS[0].name, 4))


def test_the_tags_serve_nbconverts_filter():
    notebook = new_notebook(cells=[new_markdown_cell(f"{HINT}\n\n{SOLUTION}")])
    assert conventions.apply(notebook)
    assert [x.metadata.tags for x in notebook.cells] == [["hint"], ["solution"]]
    assert not conventions.apply(notebook)
    TagRemovePreprocessor(remove_cell_tags={"solution"}).preprocess(notebook, {})
    assert [x.source for x in notebook.cells] == [HINT]


@pytest.mark.parametrize("sealed", [False, True])
def test_a_solution_goes_with_or_without_its_tag(tmp_path, sealed):
    found = [new_markdown_cell(x) for x in (f"{HINT}\n\n{SOLUTION}", SOLUTION, SOLUTION[:-10])]
    found.append(new_code_cell("secret", metadata={"tags": ["solution"]}))
    if sealed:
        chapters.seal({"cells": found})
    assert hand_out(tmp_path / "out", saved(tmp_path / "a.ipynb", *found)) == 0
    assert "secret" not in (tmp_path / "out/a.ipynb").read_text()
    assert [text for *_, text in cells(tmp_path / "out/a.ipynb")] == [HINT]


@pytest.mark.parametrize(
    ("site", "others"),
    [("", "c, d"), ("http://x/y", "[c](http://x/y/notebooks/c.html), [d](http://x/y/d.html#e)")],
)
def test_no_link_is_dead(tmp_path, monkeypatch, site, others):
    monkeypatch.setenv(chapters.SITE_VARIABLE, site)
    links = new_markdown_cell("[b](b.ipynb), [c](c.ipynb), [d](../d.md#e)")
    paths = saved(tmp_path / "a.ipynb", links), saved(tmp_path / "b.ipynb")
    assert hand_out(tmp_path / "out", *paths) == 0
    assert cells(tmp_path / "out/a.ipynb")[0][2] == f"[b](b.ipynb), {others}"


RIGHT = new_output("execute_result", {"text/plain": "Right. So it is."})
SOLVED = new_notebook(cells=[new_code_cell('exercises.check("x", 1)', outputs=[RIGHT])])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{"cells": [', "cut short"),
        ("[]", "not a notebook"),
        ('{"cells": [1]}', "damaged"),
        (json.dumps({"cells": [{"cell_type": "Markdown", "source": SOLUTION}]}), "the type"),
        (json.dumps(SOLVED), "'x' is solved"),
    ],
)
def test_one_bad_notebook_is_named_and_none_is_written(tmp_path, capsys, data, cause):
    (bad := tmp_path / "bad.ipynb").write_text(data)
    assert hand_out(tmp_path / "out", NOTEBOOKS[0], bad) == 1
    assert re.search(f"bad.ipynb: .*{cause}", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_it_overwrites_nothing(tmp_path, capsys):
    before = (path := saved(tmp_path / "a.ipynb", new_markdown_cell(SOLUTION))).read_bytes()
    assert hand_out(tmp_path, NOTEBOOKS[0], path) == 1
    assert "a.ipynb exists" in capsys.readouterr().err
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)

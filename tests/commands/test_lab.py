"""`lab` trusts the book's own chapters and no other, and starts JupyterLab where links resolve."""

import asyncio
import json
import re
from html import unescape
from pathlib import Path

import nbformat
import pytest
from nbformat.sign import NotebookNotary
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from tornado.web import HTTPError

from matmul_book.__main__ import main
from matmul_book.commands import lab
from matmul_book.commands.lab_contents import Contents
from support import NOTEBOOKS, ROOT

SCRIPT = new_output("display_data", {"text/html": "<script>theirs()</script>"})


@pytest.fixture
def chapters(tmp_path, monkeypatch):
    """Two chapters of a book that was unpacked from an archive, so has no git."""
    for folder in "notebooks", "kernels/matmul_book":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "_toc.yml").touch()
    paths, digests = [tmp_path / f"notebooks/{x}.ipynb" for x in ("01_one", "02_two")], {}
    for path in paths:
        figure = new_output("display_data", {"text/html": "<script>\nsliders()</script>"})
        cells = [new_markdown_cell(f"# {path.stem}\n8×8"), new_code_cell("1", outputs=[figure])]
        nbformat.write(chapter := new_notebook(cells=cells), path)
        digests[path.name] = lab.digest_of_cells(chapter)
    monkeypatch.setattr(lab, "DIGESTS", tmp_path / "digests.json")
    lab.DIGESTS.write_text(json.dumps(digests))
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    return paths


def trusted_by_lab(monkeypatch, *paths):
    monkeypatch.setattr(lab, "_launch", lambda *_: None)
    assert main(["lab"]) == 0
    return [NotebookNotary().check_signature(nbformat.read(path, 4)) for path in paths]


def test_the_digests_are_those_of_the_chapters():
    now = {x.name: lab.digest_of_cells(lab.read_notebook(x)) for x in NOTEBOOKS}
    assert json.loads(lab.DIGESTS.read_bytes()) == now, "run python -m matmul_book outputs FILE"


@pytest.mark.not_quick
def test_it_opens_the_first_chapter_from_the_books_folder(chapters, tmp_path, monkeypatch):
    from jupyterlab.labapp import LabApp

    def launch(argv):
        options.update(option.partition("=")[::2] for option in argv)
        overrides = Path(options["--LabApp.app_settings_dir"], "overrides.json")
        assert "Markdown Preview" in str(json.loads(overrides.read_text()))

    options = {}
    (tmp_path / "notebooks/00_theirs.ipynb").touch()
    monkeypatch.setattr(LabApp, "launch_instance", launch)
    assert main(["lab", "--", "--port=1"]) == 0
    assert options["--ServerApp.root_dir"] == str(tmp_path)
    assert options["--LabApp.default_url"] == "/lab/tree/notebooks/01_one.ipynb"
    assert options["--ServerApp.contents_manager_class"] == f"{Contents.__module__}.Contents"
    assert options["--port"] == "1"


def test_a_chapter_is_trusted_however_its_file_is_laid_out(chapters, monkeypatch):
    data = json.loads(chapters[0].read_bytes()) | {"metadata": {"colab": {}}}
    chapters[0].write_text(json.dumps(data, indent=4), newline="\r\n")
    assert trusted_by_lab(monkeypatch, *chapters) == [True, True]


@pytest.mark.parametrize("name", ["01_one", "answers"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.cells[1].outputs.append(SCRIPT),
        lambda x: x.cells.append(new_code_cell(outputs=[SCRIPT])),
        lambda x: x.cells[1].update(source="theirs()"),
        lambda x: x.cells[0].update(source="<script>theirs()</script>"),
    ],
)
def test_a_classmates_notebook_is_not_trusted_under_any_name(chapters, monkeypatch, name, edit):
    edit(theirs := nbformat.read(chapters[0], 4))
    nbformat.write(theirs, path := chapters[0].with_stem(name))
    assert trusted_by_lab(monkeypatch, path, chapters[1]) == [False, True]


@pytest.mark.parametrize(
    "data", [b"", b"[]", b'{"cells": [', b"\xff\xfe{", b'{"nbformat": 4, "cells": [1]}']
)
def test_a_damaged_chapter_is_named_and_stops_nothing(chapters, monkeypatch, capsys, data):
    chapters[0].write_bytes(data)
    assert trusted_by_lab(monkeypatch, chapters[1]) == [True]
    assert "01_one.ipynb cannot be read as a notebook" in capsys.readouterr().out


def test_without_jupyterlab_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(lab, "find_spec", lambda name: None)
    assert main(["lab"]) == 1
    assert 'pip install ".[lab]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("parts", "**`tma_load(tile, source, row, col, barrier"),
        ("parts", "**`Pipeline.acquire("),
        ("results", "| NVIDIA H200 |"),
        ("instructions", "<b>wgmma_fence</b>"),
        ("api", "**`errors.Race`**"),
        ("figures", "**`figures.ring("),
    ],
)
def test_a_reference_page_is_filled_in(page, words):
    shown = asyncio.run(Contents(root_dir=str(ROOT)).get(f"book/reference/{page}.md"))
    assert words in shown["content"]
    assert not re.search(r"```\{|\.\. auto|only on the book's site", shown["content"])
    assert not shown["writable"]


def test_a_filled_page_is_never_saved_over_its_source(tmp_path):
    (tmp_path / "book").mkdir()
    (page := tmp_path / "book/a.md").write_text(source := "```{instructions} tma\n```\n")
    contents = Contents(root_dir=str(tmp_path))
    with pytest.raises(HTTPError, match="Edit it outside"):
        asyncio.run(contents.save(asyncio.run(contents.get("book/a.md")), "book/a.md"))
    assert page.read_text() == source


def test_a_solution_is_shown_sealed_and_saved_plain_and_an_edit_is_kept(chapters):
    fold = "<details>\n<summary>Solution</summary>\n\n```python\nsecret < 2\n```\n\n</details>"
    nbformat.write(new_notebook(cells=[new_markdown_cell(fold) for _ in "ab"]), path := chapters[0])
    contents = Contents(root_dir=str(path.parent))
    model = asyncio.run(contents.get(path.name))
    first, second = model["content"].cells
    assert "secret" not in first.source
    assert unescape(re.sub("<.*?>", " ", first.source)).split() == ["Solution", "secret", "<", "2"]
    second.source = "mine"
    asyncio.run(contents.save(model, path.name))
    saved = nbformat.read(path, 4).cells
    assert [(x.source, x.metadata) for x in saved] == [(fold, {}), ("mine", {})]

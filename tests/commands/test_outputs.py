"""`outputs` reruns a notebook with no GPU, keeps its timings, and says what ran where."""

import json

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from matmul_book import __main__ as command_line
from matmul_book.authoring import notebooks
from matmul_book.commands import lab

pytestmark = pytest.mark.compiler
TIMING = "import matmul_book as mb; mb.timeit('v4', None)"


def printed(source, text, **metadata):
    return new_code_cell(source, outputs=[new_output("stream", text=text)], metadata=metadata)


def save(path, *cells):
    notebook = new_notebook(cells=list(cells))
    notebook.metadata.ran = notebooks.code_digest(notebook)
    nbformat.write(notebook, path)
    return path


def chapter(folder, answer, timing=TIMING):
    return save(
        folder / "one.ipynb",
        printed("print('Kernels run on: this machine')", "Kernels run on: A card\n"),
        printed(timing, "timed on: A card\n", tags=["timing"], stamp=notebooks.stamp(TIMING)),
        printed("print(6 * 7)", answer),
    )


def texts(path):
    return [cell.outputs[0].text.strip() for cell in nbformat.read(path, 4).cells]


def test_timings_stay_and_the_rest_says_where_it_ran(tmp_path):
    path = chapter(tmp_path, "41\n", TIMING + "  # a comment is no change")
    assert command_line.main(["outputs", str(path)]) == 0
    assert texts(path) == ["Kernels run on: this machine", "timed on: A card", "42"]
    assert [cell.execution_count for cell in nbformat.read(path, 4).cells] == [1, 2, 3]


def test_a_notebook_keeps_its_card_until_its_code_or_an_output_changes(tmp_path):
    path = chapter(tmp_path, "42\n")
    before = path.read_bytes()
    assert not notebooks.refresh(path)
    assert path.read_bytes() == before
    path.write_bytes(before.replace(b"6 * 7", b"7 * 6"))
    assert notebooks.refresh(path)
    assert texts(path)[0] == "Kernels run on: this machine"


def test_a_changed_timing_cell_cannot_keep_its_output(tmp_path, capsys):
    path = chapter(tmp_path, "41\n", TIMING.replace("v4", "v3"))
    before = path.read_bytes()
    assert command_line.main(["outputs", str(path)]) == 1
    assert "a timing cell has changed" in capsys.readouterr().out
    assert path.read_bytes() == before


def test_a_timing_is_outdated_when_a_version_that_it_names_has_changed(tmp_path):
    stamp = notebooks.stamp(TIMING)
    assert list(stamp["fingerprints"]) == ["v4", "tuned"]
    stamp["fingerprints"]["v4"] = "old"
    path = save(tmp_path / "one.ipynb", printed(TIMING, "fast", stamp=stamp))
    assert notebooks.outdated_timings(path) == ["v4"]


@pytest.fixture
def meanwhile(monkeypatch):
    """Edits to make to a notebook's file while it runs. Every code cell then prints "ran"."""
    edits = {}

    def execute(notebook, folder, card, keep):
        for path, edit in edits.items():
            edit(saved := nbformat.read(path, 4))
            nbformat.write(saved, path)
        done = nbformat.from_dict(json.loads(json.dumps(notebook)))
        done.metadata.update(language_info={"name": "python"}, ran=notebooks.code_digest(done))
        for cell in (x for x in done.cells if x.cell_type == "code"):
            cell.outputs = [new_output("stream", text="ran")]
        return done

    monkeypatch.setattr(notebooks, "execute", execute)
    return edits


@pytest.mark.parametrize("card", [None, notebooks.Card()], ids=["outputs", "record"])
def test_prose_saved_during_a_run_is_kept_beside_the_new_outputs(tmp_path, meanwhile, card):
    def edit(notebook):
        notebook.cells[:1] = new_markdown_cell("Reworded."), new_markdown_cell("New.")
        notebook.metadata.title = "Mine"

    path = save(tmp_path / "one.ipynb", new_markdown_cell("Old."), printed("1", "old"))
    meanwhile[path] = edit
    assert notebooks.refresh(path, card)
    now = nbformat.read(path, 4)
    assert [x.source for x in now.cells] == ["Reworded.", "New.", "1"]
    assert (now.cells[2].outputs[0].text, now.metadata.title) == ("ran", "Mine")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.cells[0].update(source="mine"),
        lambda x: x.cells[0].metadata.update(tags=["mine"]),
        lambda x: x.cells[0].outputs[0].update(text="mine"),
        lambda x: x.cells.append(new_code_cell("mine")),
    ],
)
def test_code_saved_during_a_run_is_kept_and_gets_no_stale_outputs(tmp_path, meanwhile, edit):
    meanwhile[path := save(tmp_path / "one.ipynb", printed("1", "old"))] = edit
    with pytest.raises(RuntimeError, match="edited while it ran"):
        notebooks.refresh(path)
    assert "mine" in path.read_text()
    assert '"ran"' not in json.dumps(nbformat.read(path, 4).cells)


def test_only_chapters_that_have_run_are_vouched_for(tmp_path, meanwhile):
    digests = tmp_path / "kernels/matmul_book/commands" / lab.DIGESTS.name
    for folder in digests.parent, tmp_path / "notebooks":
        folder.mkdir(parents=True)
    digests.write_text('{"two.ipynb": "kept", "gone.ipynb": "dropped"}')
    (tmp_path / "_toc.yml").write_text("- file: notebooks/one\n- file: notebooks/two\n")
    one, _, mine = (
        save(tmp_path / f"notebooks/{x}.ipynb", printed("1", x)) for x in ("one", "two", "mine")
    )
    assert mine not in notebooks.chapters(tmp_path)
    notebooks.refresh_all([one, mine])
    want = {"one.ipynb": lab.digest_of_cells(nbformat.read(one, 4)), "two.ipynb": "kept"}
    assert json.loads(digests.read_text()) == want

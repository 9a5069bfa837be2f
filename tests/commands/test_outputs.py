"""`outputs` reruns a notebook with no GPU, keeps its timings, and says what ran where."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from matmul_book import __main__ as command_line
from matmul_book.authoring import notebooks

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

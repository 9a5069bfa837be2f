"""The README's figure is the one that the recorded results draw."""

import shutil

from matmul_book import __main__ as command_line
from matmul_book.authoring import notebooks, readme
from matmul_book.benchmark.results import RECORDED
from support import ROOT


def test_the_picture_is_current_and_on_the_first_screen():
    assert (ROOT / readme.PICTURE).read_text("utf-8") == readme.picture(ROOT), "run make outputs"
    opening = (ROOT / "README.md").read_text("utf-8").splitlines()[:12]
    assert any(f"]({readme.PICTURE.as_posix()})" in line for line in opening)


def test_refreshing_all_outputs_redraws_it(tmp_path, monkeypatch):
    shutil.copytree((ROOT / RECORDED).parent, (tmp_path / RECORDED).parent)
    (tmp_path / readme.PICTURE).write_text("out of date")
    monkeypatch.setattr(notebooks, "find_checkout", lambda: tmp_path)
    monkeypatch.setattr(notebooks, "require_compiler", lambda: None)
    (tmp_path / "_toc.yml").touch()
    assert command_line.main(["outputs"]) == 0
    assert (tmp_path / readme.PICTURE).read_text("utf-8") == readme.picture(ROOT)

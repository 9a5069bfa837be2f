"""The book's length, and the form that every chapter has. Words are those of all its Markdown."""

import re

import pytest

from matmul_book.authoring.notebooks import chapters
from support import NOTEBOOKS, ROOT, cells


def prose(path):
    return [text for kind, _, text in cells(path) if kind == "markdown"]


def words(paths):
    return sum(len(text.split()) for path in paths for text in prose(path))


def test_the_book_does_not_grow():
    welcome = (ROOT / "book/welcome.md").read_text("utf-8")
    assert words(NOTEBOOKS) + len(welcome.split()) <= 42_000


def test_the_way_to_v1_is_short():
    v1 = next(i for i, path in enumerate(NOTEBOOKS) if "_v1_" in path.name)
    assert words(NOTEBOOKS[:v1]) <= 6_800


def test_a_files_number_is_its_place_in_the_contents():
    assert chapters(ROOT) == NOTEBOOKS
    assert [int(path.name[:2]) for path in NOTEBOOKS] == [*range(1, len(NOTEBOOKS) + 1)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_chapter_opens_with_its_aim_and_closes_with_a_recap_and_the_way_on(path):
    first, *_, last = prose(path)
    assert "**You will be able to** " in first
    assert "## Recap" in last
    for following in NOTEBOOKS[NOTEBOOKS.index(path) + 1 :][:1]:
        assert f"]({following.name})" in last


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_chapters_exercises_are_numbered_in_order(path):
    numbers = re.findall(r"(?m)^### (\d+)\. ", "\n".join(prose(path)))
    assert list(map(int, numbers)) == [*range(1, max(2, len(numbers)) + 1)]

"""`grade` gives each file a row, from what its answers do when they run again."""

import csv
import json
import os
import re

import psutil
import pytest

from matmul_book.__main__ import main
from matmul_book.authoring import conventions
from matmul_book.commands import chapters, lab, submissions
from support import NOTEBOOKS, ROOT, cells, exercises_in, solution_in

pytestmark = pytest.mark.xdist_group("grade")

IMPORTS = "import numpy as np\nfrom matmul_book import exercises"
RIGHT = 'exercises.check("operations", 2 * 100 * 200 * 300)'
WRONG = 'exercises.check("operations", 1)'
SAYS_RIGHT = [{"output_type": "execute_result", "data": {"text/plain": "Right."}}]


def notebook(*sources):
    found = [{"cell_type": "code", "source": x, "outputs": SAYS_RIGHT} for x in (IMPORTS, *sources)]
    return json.dumps({"cells": found})


def exported(texts, **more):
    answers = {key: {"text": x, "solved": True, "others": [RIGHT]} for key, x in texts.items()}
    return json.dumps({"book": "matmul-book", "format": 1, "answers": answers} | more)


def graded(folder, files, *options):
    for name, data in files.items():
        (path := folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    assert main(["grade", str(folder / "in"), "--out", str(folder / "marks.csv"), *options]) == 0
    with open(folder / "marks.csv", encoding="utf-8-sig", newline="") as file:
        return {row.pop("file"): row for row in csv.DictReader(file)}


# A file, its mark for the exercise, and words of its note.
CASES = {
    "plain.ipynb": (notebook(RIGHT), "1", ""),
    "renamed.txt": (notebook(RIGHT), "1", ""),
    "Zoë/notepad.ipynb": (notebook(RIGHT).encode("utf-16"), "1", ""),
    "printed.ipynb": (notebook(f"print({RIGHT})\nx = 1"), "1", ""),
    "magics.ipynb": (notebook("%pip install x", f"%%time\n!ls\n%time {RIGHT}"), "1", ""),
    "tries.ipynb": (notebook(WRONG, RIGHT, WRONG), "1", ""),
    "helpers.ipynb": (
        notebook(
            "sides = [100]",
            "list.append(sides, 200)",
            "def count():\n    return twice * np.prod(sides)",
            "while True: pass",
            "twice = 2\n1 / 0",
            'sides += [300]\nexercises.check("operations", count())',
        ),
        "1",
        "",
    ),
    "star.ipynb": (notebook("from math import *", f"tau\n{RIGHT}"), "1", ""),
    "page.json": (exported({"start_here/operations": RIGHT, "playground/v4": "1"}), "1", ""),
    "moved.json": (exported({"another_chapter/operations": RIGHT}), "1", ""),
    "saved_verdict.ipynb": (notebook(WRONG), "0", "operations: Not yet. It is not 1."),
    "saved_verdict.json": (exported({"start_here/operations": WRONG}), "0", "It is not 1."),
    "own_verdict.ipynb": (
        notebook(f"exercises.check = lambda x, _: exercises.Verdict(True, '', '', x)\n{WRONG}"),
        "0",
        "never checks",
    ),
    "syntax.ipynb": (notebook(RIGHT[:-1]), "0", "SyntaxError"),
    "asks.ipynb": (notebook(f"input()\n{RIGHT}"), "0", "EOFError"),
    "exits.ipynb": (notebook(f"import os\nos._exit(0)\n{RIGHT}"), "0", "no verdict"),
    "greedy.ipynb": (
        notebook(f"x = np.ones(10**8)\nwhile True: pass\n{RIGHT}"),
        "0",
        "over 700 MB",
    ),
    "unknown.ipynb": (notebook('exercises.check("v9", 1)'), "", "no exercise v9"),
    "cut.ipynb": (notebook(RIGHT)[:-9], "", "Not marked: it is damaged"),
    "empty.ipynb": ("", "", "empty"),
    "essay.pdf": (b"%PDF-1.7\n\xff", "", "no notebook"),
    "deep.json": ("[" * 10**5, "", "damaged"),
    "cells.ipynb": ('{"cells": [{"cell_type": "code", "source": 1}]}', "", "cells are damaged"),
    "long.ipynb": (notebook("#" * submissions.MOST_CODE, RIGHT), "", "characters of code"),
    "newer.json": (exported({}, format=2), "", "newer edition"),
    "text.json": (exported({"start_here/operations": 1}), "", "is damaged"),
    "reset.json": (exported({"start_here/operations": None}), "", "no answer"),
}
FORMULAS = "=1+1.ipynb", "+1.ipynb", "-1.ipynb", "@a.ipynb", " =1.ipynb", "007", "1-2", "1e5"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    files = {name: data for name, (data, *_) in CASES.items()}
    files |= dict.fromkeys([*FORMULAS, ".ipynb_checkpoints/plain.ipynb"], notebook(RIGHT))
    return graded(tmp_path_factory.mktemp("class"), files, "--megabytes", "700")


@pytest.mark.parametrize("name", CASES)
def test_a_files_row(rows, name):
    _, mark, note = CASES[name]
    assert list(rows[name]) == ["solved", "operations", "notes"]
    assert (rows[name]["solved"], rows[name]["operations"]) == (mark or "0", mark)
    assert note in rows[name]["notes"] if note else not rows[name]["notes"]


def test_a_name_stays_text_in_a_spreadsheet(rows):
    assert set(rows) - set(CASES) == {f"'{name}" for name in FORMULAS}


def test_an_endless_answer_ends_with_what_it_started_and_costs_no_other_mark(tmp_path):
    endless = (
        "import subprocess\nchild = subprocess.Popen(['sleep', '100'])\n"
        f"open({str(tmp_path / 'pid')!r}, 'w').write(str(child.pid))\n"
        'while True: pass\nexercises.check("double", None)'
    )
    asleep = 'import time\ntime.sleep(100)\nexercises.check("double", None)'
    files = {"a.ipynb": notebook(endless, RIGHT), "b.ipynb": notebook(asleep, RIGHT)}
    row, other = graded(tmp_path, files, "--seconds", "1.5").values()
    assert row == other
    assert row == {
        "solved": "1",
        "operations": "1",
        "double": "0",
        "notes": "double: it ran for over 1.5 seconds",
    }
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_chapter_as_handed_out_as_solved_and_as_exported(tmp_path):
    found = exercises_in(path := NOTEBOOKS[0])
    solutions = {start: solution_in(folded) for _, start, folded in found}
    texts = {f"chapter/{chapters.checked_in(x)[-1]}": x for x in solutions.values()}
    solved = [solutions.get(text, text) for kind, _, text in cells(path) if kind == "code"]
    files = {"a.ipynb": path.read_bytes(), "b.ipynb": notebook(*solved), "c.json": exported(texts)}
    marks = [int(row["solved"]) for row in graded(tmp_path, files).values()]
    assert marks == [0, len(found), len(found)]


def test_an_answer_writes_only_in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graded(tmp_path, {"a.ipynb": notebook(f"open('mine', 'w')\n{RIGHT}")})
    assert {x.name for x in tmp_path.rglob("*")} == {"in", "a.ipynb", "marks.csv"}


def test_it_overwrites_nothing_and_waits_on_no_pipe(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    os.mkfifo(tmp_path / "in/pipe.ipynb")
    assert "no ordinary file" in graded(tmp_path, {})["pipe.ipynb"]["notes"]
    (out := tmp_path / "marks.csv").write_text("mine")
    assert main(["grade", str(tmp_path / "in"), "--out", str(out)]) == 1
    assert "marks.csv exists" in capsys.readouterr().err
    assert out.read_text() == "mine"


def test_it_knows_every_exercise_by_a_name_of_its_own():
    now = {x.name: conventions.exercises_of(lab.read_notebook(x)) for x in NOTEBOOKS}
    names = [name for chapter in now.values() for name in chapter["exercises"]]
    assert len(names) == len(set(names))
    assert json.loads(chapters.EXERCISES.read_bytes()) == now, "run make outputs"


def test_the_course_sets_exercises_of_the_chapters_that_it_reads():
    weeks = re.findall(r"(?m)^\| \d \|.*", (ROOT / "book/reference/teaching.md").read_text("utf-8"))
    assert weeks
    for week in weeks:
        read = [ROOT / x for x in re.findall(r"notebooks/\w+\.ipynb", week)]
        there = {chapters.checked_in(x[1])[-1] for path in read for x in exercises_in(path)}
        assert set(re.findall("`(.+?)`", week)) <= there

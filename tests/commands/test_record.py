"""`record` keeps what it has done, whatever fails; and its timing cells have the card alone."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import nbformat
import pytest

from matmul_book import __main__ as command_line
from matmul_book.authoring import notebooks, record, workers
from matmul_book.authoring.workers import Outcome, Task
from matmul_book.benchmark import bench, results, timing
from matmul_book.benchmark.results import Measurement, Results
from matmul_book.layouts.hardware import Architecture
from support import ROOT

BLANK = Results("2026-01-02", "A made-up card", {"numpy": "2"}, {}, {}, ())


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A checkout on a pretended card, where a task fails if `broken` holds its name."""
    state = SimpleNamespace(broken={}, speed=1.0, blank=BLANK, path=tmp_path / results.RECORDED)

    def pretend(tasks):
        for task in tasks:
            if isinstance(failure := state.broken.get(task.name), BaseException):
                raise failure
            state.meanwhile.get(task.name, lambda: None)()
            value = [{"speed": state.speed}], f"{state.code} {task.name}"
            if task.name not in record.STUDIES:
                shape, order = task.work.args
                samples = [(state.speed,) * 2] * 2
                value = [Measurement(x, shape, "", order, *samples) for x in ("cuBLAS", "tuned")]
            yield Outcome(task, value, failure)

    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / "_toc.yml").touch()
    monkeypatch.setattr(record, "find_checkout", lambda: tmp_path)
    monkeypatch.setattr(record, "_NEEDS", ())
    monkeypatch.setattr(record, "_test", lambda root, *which: None)
    monkeypatch.setattr(record.backends, "gpu_with", lambda needs: SimpleNamespace(name="card"))
    monkeypatch.setattr(
        bench, "blank_results", lambda: replace(state.blank, studies={}, fingerprints={})
    )
    state.code, state.meanwhile = "new", {}
    monkeypatch.setattr(bench, "_stamp", lambda name: f"{state.code} {name}")
    monkeypatch.setattr(workers, "compile_ahead", lambda *_: None)
    monkeypatch.setattr(workers, "one_by_one", pretend)
    return state


MEASURE = ["record", "--steps", "ladder", "suite", "studies"]


def test_a_failed_study_costs_only_itself_and_can_be_redone(checkout, capsys):
    checkout.broken = {"stages": "it broke"}
    assert command_line.main(MEASURE) == 1
    assert "these failed: stages." in capsys.readouterr().err
    first = results.load(checkout.path)
    assert (len(first.problems()), len(first.of_suite().problems())) == (8, 32)
    assert len(first.studies) == len(record.STUDIES) - 1
    assert "| A made-up card |" in (checkout.path.parents[2] / "README.md").read_text()

    checkout.broken, checkout.speed, checkout.code = {}, 2.0, "newer"
    assert command_line.main(["record", "--studies", "stages"]) == 0
    want = replace(first, studies=first.studies | {"stages": [{"speed": 2.0}]})
    want = replace(want, fingerprints=first.fingerprints | {"stages": "newer stages"})
    assert results.load(checkout.path) == want

    assert command_line.main(["record", "--steps", "ladder"]) == 0
    last = results.load(checkout.path)
    assert last.fingerprints == want.fingerprints | {"tuned": "newer tuned"}
    assert {m.median() for m in last.measurements} == {2}
    assert (last.suite, last.studies) == (want.suite, want.studies)


def test_an_interruption_keeps_what_came_before(checkout):
    checkout.broken = {"stages": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        command_line.main(MEASURE)
    found = results.load(checkout.path)
    before = ["latencies", "bandwidths", "divergence", "ceilings"]
    assert (found.suite_mean(), list(found.studies)) == (1, before)


def test_a_step_that_is_cut_short_keeps_the_problems_that_it_did_not_reach(checkout):
    assert command_line.main(MEASURE) == 0
    first, checkout.speed, checkout.code = results.load(checkout.path), 2.0, "newer"
    checkout.broken = {"ladder, 8192³, B row-major": KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        command_line.main(MEASURE)
    found = results.load(checkout.path)
    assert [found.on(*x)["tuned"].median() for x in first.problems()] == [2, 2, 1, 1, 1, 1, 1, 1]
    assert found.fingerprints == first.fingerprints  # some are still of the old code


def test_what_is_saved_during_a_recording_stays(checkout):
    def edit():
        theirs = results.load(checkout.path)
        theirs.studies.update(power=[{"by": "another run"}], mine=[{"x": 1}])
        theirs.save(checkout.path, replace=True)
        readme.write_text(readme.read_text() + "A new line.")

    readme = checkout.path.parents[2] / "README.md"
    assert command_line.main(MEASURE) == 0
    checkout.speed, checkout.meanwhile = 2.0, {"ladder, 8192³, B row-major": edit}
    assert command_line.main(["record", "--steps", "ladder", "--studies", "stages"]) == 0
    found = results.load(checkout.path).studies
    assert [found[x] for x in ("power", "mine", "stages")] == [
        [{"by": "another run"}],
        [{"x": 1}],
        [{"speed": 2}],
    ]
    assert readme.read_text().endswith("A new line.")
    assert "| cuBLAS, TFLOP/s | 2 | 2 | 2 | 2 |" in readme.read_text()


@pytest.mark.parametrize("text", ["<<<<<<< HEAD", '{"format": 2}'])
def test_a_file_that_cannot_be_read_is_not_replaced(checkout, capsys, text):
    checkout.path.parent.mkdir(parents=True)
    checkout.path.write_text(text)
    assert command_line.main(MEASURE) == 1
    assert "recorded.json" in capsys.readouterr().err
    assert checkout.path.read_text() == text


def test_an_unknown_step_or_study_is_refused_with_the_choices(capsys):
    for option, words in ("--steps", "ladder, suite"), ("--studies", "latencies, "):
        assert command_line.main(["record", option, "nothing"]) == 1
        assert f"no 'nothing'; choose from {words}" in capsys.readouterr().err


def test_one_file_never_mixes_libraries(checkout, capsys):
    assert command_line.main(MEASURE) == 0
    before = checkout.path.read_bytes()
    checkout.blank = replace(BLANK, libraries={"numpy": "3"})
    checkout.broken = {"stages": "it broke"}
    assert command_line.main(["record", "--steps", "suite"]) == 1
    assert "a part of it cannot be redone" in capsys.readouterr().err
    assert checkout.path.read_bytes() == before
    command_line.main(MEASURE)
    assert "stages" not in results.load(checkout.path).studies
    assert checkout.path.with_name("a-made-up-card-2026-01-02.json").read_bytes() == before


def test_another_card_gets_a_file_of_its_own(checkout):
    assert command_line.main(MEASURE) == 0
    root = checkout.path.parents[2]
    before = checkout.path.read_bytes(), (root / "README.md").read_bytes()
    checkout.blank, checkout.speed = replace(BLANK, card="A lesser card"), 0.5
    assert command_line.main(["record", "--steps", "ladder"]) == 0
    assert (checkout.path.read_bytes(), (root / "README.md").read_bytes()) == before
    assert checkout.path.with_name("recorded-a-lesser-card.json").is_file()
    speeds = {card: x.measurements[0].median() for card, x in results.recorded(root).items()}
    assert speeds == {BLANK.card: 1, "A lesser card": 0.5}


def test_a_throttled_card_replaces_nothing(checkout, capsys):
    checkout.speed = 790.0
    assert command_line.main(MEASURE) == 0
    before, checkout.speed = checkout.path.read_bytes(), 360.0
    assert command_line.main(MEASURE) == 1
    assert "cuBLAS does 360 TFLOP/s at 4096³, and did 790" in capsys.readouterr().err
    assert checkout.path.read_bytes() == before


def test_a_card_that_is_merely_slower_is_recorded(checkout):
    for checkout.speed in 790.0, 700.0:
        assert command_line.main(MEASURE) == 0
    assert {m.median() for m in results.load(checkout.path).measurements} == {700}


def test_a_worker_that_fails_or_dies_is_replaced():
    works = os.getpid, os.getpid, partial(int, "x"), partial(os._exit, 1), os.getpid
    first, second, raised, died, last = workers.one_by_one([Task("", work) for work in works])
    assert os.getpid() != first.value == second.value != last.value
    assert "invalid literal" in raised.failure
    assert (died.failure, last.failure) == ("its process died", None)


def test_a_worker_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.1)
    (outcome,) = workers.one_by_one([Task("", partial(time.sleep, 1000))])
    assert outcome.failure == "it was stopped after 0.1 s"


def test_compiling_ahead_does_all_that_it_can(tmp_path):
    folders = [tmp_path / "one", tmp_path / "no/such", tmp_path / "two"]
    workers.compile_ahead(os.mkdir, folders)
    assert [x.exists() for x in folders] == [True, False, True]


def test_cells_share_the_card_unless_one_is_timing():
    card, inside, seen, together = notebooks.Card(), [], [], threading.Barrier(4, timeout=30)

    def notebook(_):
        with card.shared():
            together.wait()
        for kind in ["shared", "alone", "shared"] * 10:
            with getattr(card, kind)():
                inside.append(kind)
                time.sleep(0.001)
                seen.append(tuple(inside))
                inside.remove(kind)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(notebook, range(4)))
    assert {company for company in seen if "alone" in company} == {("alone",)}


def test_a_notebook_that_fails_stays_as_it_was_and_the_others_are_saved(checkout, capsys):
    folder = checkout.path.parents[2] / "notebooks"
    folder.mkdir()
    for name, source in ("bad", "1 / 0"), ("good", "6 * 7"):
        cells = [nbformat.v4.new_code_cell(source)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / f"{name}.ipynb")
    (folder.parent / "_toc.yml").write_text("- file: notebooks/bad\n- file: notebooks/good\n")
    before = (folder / "bad.ipynb").read_bytes()
    assert command_line.main(["record", "--steps", "notebooks"]) == 1
    assert "these failed: bad.ipynb." in capsys.readouterr().err
    assert (folder / "bad.ipynb").read_bytes() == before
    (cell,) = json.loads((folder / "good.ipynb").read_text())["cells"]
    assert cell["outputs"][0]["data"]["text/plain"] == ["42"]


def test_each_older_card_is_tried_and_its_outputs_are_dropped(checkout, capsys):
    path = checkout.path.parents[2] / "notebooks/one.ipynb"
    path.parent.mkdir()
    (path.parents[1] / "_toc.yml").write_text("- file: notebooks/one\n")
    cell = nbformat.v4.new_code_cell("import os; assert os.environ['MATMUL_BOOK_ARCH'] == 'sm_80'")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), path)
    before = path.read_bytes()
    assert command_line.main(["record", "--steps", "older-cards"]) == 1
    assert "these failed: one.ipynb as sm_75." in capsys.readouterr().err
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("shape", "l2_mib", "sets"),
    [
        ((8192, 8192, 8192), 60, 2),
        ((1024, 1024, 1024), 60, 60),
        ((8192, 8192, 512), 60, 15),  # results that leave L2 first push no inputs out
        ((8192, 8192, 16), 60, 29),  # more would take too much memory
        ((16, 8192, 8192), 60, 24),  # a hint could keep much of two in L2
        ((16, 8192, 8192), 4, 2),  # a small card has no room for more, and no need
    ],
)
def test_how_many_sets_of_inputs_take_turns(monkeypatch, shape, l2_mib, sets):
    monkeypatch.setattr(timing, "find_gpu", lambda: SimpleNamespace(l2_bytes=l2_mib * 2**20))
    m, n, k = shape
    assert timing.count_sets(2 * (m + n) * k, 2 * m * n, 2 * m * n * k) == sets


@pytest.mark.parametrize(
    ("arch", "side", "dtype", "names"),
    [
        ("sm_90a", 4096, "bfloat16", "v0 v0_tiled v0_registers v1 v2 v3 v4 v5 v6 p1 p2 p3 tuned"),
        ("sm_90a", 8192, "bfloat16", "v1 v2 v3 v4 v5 v6 tuned"),
        ("sm_75", 4096, "float16", "v0 v0_tiled v0_registers p1 p2 p3 tuned"),
        ("sm_75", 4096, "bfloat16", "v0 v0_tiled v0_registers"),
    ],
)
def test_who_is_timed_by_default(monkeypatch, arch, side, dtype, names):
    nothing = {"burst": (), "sustained": ()}
    monkeypatch.setattr(bench, "find_gpu", lambda: SimpleNamespace(arch=Architecture.named(arch)))
    monkeypatch.setattr(bench, "make_inputs", lambda *_: [])
    monkeypatch.setattr(bench, "compare", lambda chosen, _: dict.fromkeys(chosen, nothing))
    assert {m.contender for m in bench.time_ladder((side,) * 3, "C", dtype)} == {*names.split()}

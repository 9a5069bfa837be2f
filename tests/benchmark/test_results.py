"""Results files, and the commands that make them."""

import json
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

import matmul_book as mb
from matmul_book import __main__ as command_line
from matmul_book import figures
from matmul_book.benchmark import bench, result_tables, results, tables
from matmul_book.benchmark.fingerprint import present
from matmul_book.benchmark.results import Measurement, Results
from matmul_book.ladder.versions import VERSIONS

SHAPE = (256, 256, 256)
FORMAT_1 = {
    "format": 1,
    "date": "2026-01-02T03:04:05+00:00",
    "card": "A made-up card",
    "libraries": {"numpy": "2.4"},
    "method": {"burst": {"sample_seconds": 0.003, "rest_seconds": 0.03, "samples": 3}},
    "fingerprints": {"v4": "old"},
    "measurements": [
        {"contender": name, "shape": list(SHAPE), "dtype": "bfloat16", "b_order": "C"} | samples
        for name, samples in [
            ("cuBLAS", {"burst": [10.0, 8.0, 100.0], "sustained": [8.0, 8.0]}),
            ("v4", {"burst": [4.0, 5.0, 6.0], "sustained": [2.0, 2.0]}),
        ]
    ],
    "studies": {"cache": [{"inputs": "same"}]},
    "suite": [
        {"contender": name, "shape": list(SHAPE), "dtype": "bfloat16", "b_order": "F"}
        | {"burst": [speed, speed], "sustained": []}
        for name, speed in [("cuBLAS", 4.0), ("tuned", 5.0)]
    ],
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(FORMAT_1))
    return tmp_path / "one.json"


def test_format_1_opens_whole_and_saves_the_same(path, tmp_path):
    found = results.load(path)
    assert (found.ratio("v4", SHAPE), found.ratio("v4", SHAPE, regime="sustained")) == (0.5, 0.25)
    assert found.on(SHAPE)["v4"].spread() == pytest.approx(0.1)
    assert found.outdated() == ["v4"]
    assert found.of_suite().ratio("tuned", SHAPE, "F") == 1.25
    assert tables.problem_table(list(found.measurements)).split()[-6:] == (
        ["5.0", "±10.0%", "0.500", "2.0", "±0.0%", "0.250"]
    )
    found.save(tmp_path / "two.json")
    assert json.loads((tmp_path / "two.json").read_text()) == FORMAT_1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved(path, encoding):
    want = results.load(path)
    path.write_text(json.dumps(FORMAT_1, indent=1), encoding=encoding, newline="\r\n")
    assert results.load(path) == want


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not a results file"),
        ("[]", "not a results file"),
        (json.dumps(FORMAT_1 | {"format": 2}), "has format 2"),
        (json.dumps(FORMAT_1).replace("[256,", "[Infinity,"), "is damaged"),
        (json.dumps({"format": 1}), "has no 'date'"),
        (json.dumps(FORMAT_1).replace("[2.0, 2.0]", "[2.0, NaN]"), "v4 needs two or more positive"),
    ],
)
def test_a_bad_file_is_named(path, text, words):
    path.write_text(text)
    with pytest.raises(ValueError, match=rf"one\.json.*{words}"):
        results.load(path)


def test_nothing_is_overwritten(path, capsys):
    with pytest.raises(FileExistsError):
        Results("", "", {}, {}, {}, ()).save(path)
    assert command_line.main(["bench", "--out", str(path)]) == 1
    assert "exists already" in capsys.readouterr().err
    assert json.loads(path.read_text()) == FORMAT_1


@pytest.mark.parametrize("text", ["[01]", "[1,2]", "[ - ]", 'a "[1.]" \\', "[\n1\n]", "é [e]"])
def test_any_text_is_saved_as_it_is(path, text):
    found = replace(results.load(path), card=text, studies={text: [{"x": [1, 2.5], text: [text]}]})
    found.save(str(path), replace=True)
    assert results.load(path) == found
    assert "[1, 2.5]" in path.read_text()


def test_each_row_is_saved_on_a_line(path):
    results.load(path).save(path, replace=True)
    lines = {line.strip(" ,") for line in path.read_text().splitlines()}
    rows = *FORMAT_1["measurements"], *FORMAT_1["suite"], *FORMAT_1["studies"]["cache"]
    assert {json.dumps(row) for row in rows} <= lines


def test_a_replaced_file_keeps_its_link_and_its_permissions(path):
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path)
    replace(results.load(path), card="new").save(link, replace=True)
    assert (results.load(path).card, path.stat().st_mode & 0o777) == ("new", 0o640)


@pytest.mark.parametrize(
    ("step", "failure"), [("os.fsync", OSError), ("pathlib.Path.replace", KeyboardInterrupt)]
)
def test_a_save_that_fails_leaves_nothing_behind(path, monkeypatch, step, failure):
    def full_disk(*args):
        raise failure("no space left")

    found = results.load(path)
    monkeypatch.setattr(step, full_disk)
    for target in path, path.with_name("new.json"):
        with pytest.raises(failure, match="no space"):
            found.save(target, replace=target == path)
    assert list(path.parent.iterdir()) == [path]
    assert results.load(path) == found


@pytest.mark.parametrize("form", [list, np.array])
def test_a_shape_in_any_form(path, form):
    assert results.load(path).ratio("v4", form(SHAPE)) == 0.5
    assert "at 256³" in figures.ladder(shape=form(SHAPE), results=path).caption


def test_what_was_not_measured_is_named(path):
    found = results.load(path)
    alone = replace(found, measurements=found.measurements[1:])
    for call, words in [
        (lambda: figures.ladder(shape=SHAPE, results=alone), "no cuBLAS on this problem, only v4"),
        (lambda: found.ratio("v2", SHAPE), "no v2 on this problem"),
        (lambda: found.ratio("v4", SHAPE, regime="shape"), "unknown regime 'shape'"),
        (lambda: found.of_suite().ratio("tuned", SHAPE, "F", "sustained"), "no sustained samples"),
        (lambda: found.on(256), "three numbers"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_the_suites_mean_is_geometric_and_leaves_the_unaligned_shapes_out():
    ours = dict.fromkeys(results.SUITE_SHAPES, 2.0) | dict.fromkeys(results.UNALIGNED_SHAPES, 99.0)
    ours |= {(1024,) * 3: 0.5, (2048,) * 3: 8.0}
    suite = [
        Measurement(name, shape, "bfloat16", "F", (speed, speed), ())
        for shape in ours
        for name, speed in [("cuBLAS", 1.0), ("tuned", ours[shape])]
    ]
    found = Results("", "", {}, {}, {"suite": "old"}, (), suite=tuple(suite))
    assert tables.suite_summary_markdown(found).splitlines()[2:] == [
        "| Tuned, the default | B column-major | 2.000 | 0.500 | 1024³ |"
    ]
    assert "| 4095³ | 1.0 ±0.0% | 99.0 ±0.0% | 99.000 | – | – |" in result_tables.suite_markdown(
        found
    )
    assert "suite changed" in found.warning(["tuned"])
    assert found.warning(["v4"]) is None


def test_the_table_of_cards_has_the_layers_of_those_that_ran_them():
    found = results.load()
    times = {"tuned": 2, "cublas_alone": 1, "tuned_alone": 2}
    rows = [times | {"shape": [x, 64, 64], "cublas": x} for x in (1, 16)]
    cards = replace(found, card="one", studies={"layers": rows}), replace(found, studies={})
    assert result_tables.cards_markdown(*cards).endswith("| one | 2.000 | 0.500 | 0.500 | 0.500 |")


def test_a_cards_name_stays_text_in_a_table():
    row = Measurement("cuBLAS", SHAPE, "bfloat16", "C", (1.0, 1.0), (1.0, 1.0))
    assert r"\<b\>\|" in result_tables.machine_markdown(Results("", "<b>|", {}, {}, {}, (row,)))


def test_bad_shapes_on_the_command_line(capsys):
    with pytest.raises(SystemExit):
        command_line.main(["bench", "--shapes", "4096x0x4"])
    assert "is not MxNxK" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_saves_what_it_measured(tmp_path):
    out = tmp_path / "mine.json"
    options = [
        "--versions",
        "v2",
        "--shapes",
        "1024x1024x1024",
        "--b-orders",
        "F",
        "--out",
        str(out),
    ]
    assert command_line.main(["bench", *options]) == 0
    found = results.load(out)
    assert list(found.on((1024,) * 3, "F")) == ["cuBLAS", "v2"]
    assert found.outdated() == []


@pytest.mark.gpu
def test_bench_runs_a_shape_of_the_suite(tmp_path):
    options = "--suite", "--shapes", "1024x1024x1024", "--b-orders", "C", "--out"
    assert command_line.main(["bench", *options, str(tmp_path / "mine.json")]) == 0
    found = results.load(tmp_path / "mine.json").of_suite().on((1024,) * 3)
    assert list(found) == ["cuBLAS", "tuned"] + ["Triton"] * bool(find_spec("triton"))


@pytest.mark.gpu
def test_a_wrong_kernel_is_not_timed():
    wrong = mb.edit("v1", "range(steps)", "range(steps - 1)")
    with pytest.raises(AssertionError, match="v1 edited is wrong, so it was not timed"):
        mb.timeit(wrong, shape=(1024, 1024, 1024))


@pytest.mark.gpu
def test_doctor_on_a_hopper(capsys):
    assert command_line.main(["doctor"]) == 0
    untried = sum(version.never_run for version in VERSIONS.values())
    assert capsys.readouterr().out.count("yes") == 3 * len([*VERSIONS, "default"]) - untried


def test_a_study_is_stale_or_current_by_itself():
    now = present()["fingerprints"]
    digests = {"v2": now["v2"], "stages": "old", "groups": now["groups"]}
    found = Results("", "", {}, {}, digests, (), dict.fromkeys(["stages", "groups", "cache"], ()))
    assert (found.warning(["v2"]), found.warning(["groups"])) == (None, None)
    assert "code: stages changed" in found.warning(["stages"])
    assert "code: cache changed" in found.warning(["cache"])  # nothing says what it ran


def test_each_card_has_its_results():
    assert list(results.recorded()) == ["NVIDIA H200", "NVIDIA H100 80GB HBM3"]
    assert results.of_card("h200") == results.load()
    for name in "T4", "NVIDIA":
        with pytest.raises(ValueError, match="just one of the recorded cards: NVIDIA H200, "):
            results.of_card(name)


def test_bench_loses_nothing_when_its_file_is_taken_meanwhile(path, tmp_path, monkeypatch):
    def measure(*_):
        out.write_text("theirs")
        return found

    found, out = results.load(path), tmp_path / "mine.json"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "bench", measure)
    assert command_line.main(["bench", "--dtype", "float16", "--out", str(out)]) == 0
    assert out.read_text() == "theirs"
    assert results.load("a-made-up-card-2026-01-02t03-04-05.json") == found

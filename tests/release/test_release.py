"""Programs that follow the published manual and chapters still run, and stored results still open.

`names.json` has all that they show, with each one's parameters: "x=" has a default. `answers.json`
has their exercises' solutions. To break one on purpose, edit it and put a step in CHANGELOG.md.
`answer_ids.txt` has the ids that readers' answers are saved under, and only ever grows.
"""

import inspect
import json
import pkgutil
import re
from dataclasses import asdict
from pathlib import Path

import pytest

import matmul_book as mb
from matmul_book import __main__ as command_line
from matmul_book import figures
from matmul_book.benchmark import results
from support import NOTEBOOKS, ROOT, exercises_in, solution_in, verdict

HERE = Path(__file__).parent
NAMES, ANSWERS = (json.loads((HERE / f"{x}.json").read_bytes()) for x in ("names", "answers"))
STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def broken_promises(promised, function):
    """The released parameters that `function` no longer takes, and the new ones that it demands."""
    now = list(inspect.signature(function).parameters.values())
    names, broken = [STARS.get(p.kind, "") + p.name for p in now], []
    for place, old in enumerate(promised):
        name = old.removesuffix(" by keyword").removesuffix("=")
        by_position = not old.endswith(" by keyword") and not name.startswith("*")
        found = now[names.index(name)] if name in names else None
        if (
            found is None
            or (by_position and (names.index(name) != place or found.kind == found.KEYWORD_ONLY))
            or ("=" in old and found.default is found.empty)
        ):
            broken.append(name)
    released = {old.removesuffix(" by keyword").removesuffix("=") for old in promised}
    required = [p.name for p in now if p.default is p.empty and p.kind not in STARS]
    return broken + [name for name in required if name not in released]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_imports_with_its_parameters(name):
    if name.startswith("nn"):
        pytest.importorskip("torch")
    found, promised = pkgutil.resolve_name(f"matmul_book.{name}"), NAMES[name]
    if hasattr(found, "py_func"):  # a launch gives a kernel its arguments by position alone
        assert found.py_func.__code__.co_argcount == len(promised)
    elif promised is not None:
        assert broken_promises(promised, found) == []


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, more=2, *, c=3, others=4: 0, []),
        (lambda b=1, a=1, *, c=3: 0, ["a", "b"]),
        (lambda a, b, *, c=3: 0, ["b"]),
        (lambda a, *, b=1, c=3: 0, ["b"]),
        (lambda a, b=1, *, d: 0, ["c", "d"]),
    ],
)
def test_a_change_of_parameters_is_noticed(function, broken):
    assert broken_promises(["a", "b=", "c= by keyword"], function) == broken


def test_each_solution_is_still_right():
    """Those that a chapter still has, word for word, are judged by the chapters' own test."""
    current = tuple(solution_in(x[2]) for path in NOTEBOOKS for x in exercises_in(path))
    verdicts = {name: verdict(x) for name, x in ANSWERS.items() if not x.endswith(current)}
    assert {name: found for name, found in verdicts.items() if not found} == {}


def test_a_saved_answer_has_its_exercise_or_follows_it_or_is_known_to_be_cut():
    """The page goes by the table of moves, and marking by the checker's name. They must agree."""
    now = {
        name: f"{path.stem.partition('_')[2]}/{name}"
        for path in NOTEBOOKS
        for _, start, _ in exercises_in(path)
        for name in re.findall(r'exercises\.check\(\s*"([\w-]+)', start)[-1:]
    }
    names = {id: id.partition("/")[2] for id in (HERE / "answer_ids.txt").read_text().split()}
    moved = {id: now[name] for id, name in names.items() if now.get(name, id) != id}
    assert json.loads((ROOT / "book/browser/scripts/moves.json").read_bytes()) == moved
    changes = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert [x for x in names.values() if x not in now and f"`{x}`" not in changes] == []


@pytest.mark.parametrize(("name", "charts"), [("early", 20), ("late", 31)])
def test_stored_results_open_whole(name, charts, tmp_path):
    path = HERE / f"results-{name}.json"
    text = path.read_text("utf-8").replace("tiles in turns", "ping-pong")
    stored, found = json.loads(text.replace("late stores", "deferred stores")), results.load(path)
    assert {"format": 1} | json.loads(json.dumps(asdict(found))) == stored
    found.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == stored
    drawn = 0
    for chart in (getattr(figures, x) for x in figures.__all__ if f"figures.{x}" in NAMES):
        if "results" in inspect.signature(chart).parameters:
            try:
                drawn += found.card in chart(results=found).caption
            except ValueError as error:
                if "these results have no study" not in str(error):
                    raise
    assert drawn == charts


@pytest.mark.parametrize(
    ("version", "old"),
    [
        ("v2", "(lap + 1) % 2"),
        ("v2", "(step, cfg.step_bytes)"),
        ("v2", "grow_registers(cfg.consumer_registers)"),
        ("v2", "if step >= cfg.lag:"),
        ("v2", "(step - cfg.lag)"),
        ("v2", "shared_tiles(g_b, cfg.stages)"),
        ("v2", "stage = pipe.wait(step)"),
        ("v4", "r_acc = warpgroup_wait(r_acc)"),
        ("v4", "fence_proxy_async()"),
        ("v4", "wait_for_stores(0)"),
        ("v5", "pipe.release(done - 1)"),
        ("v6", "share_barriers()"),
        ("v6", "blocks * consumers"),
        ("v6", "if len(self.ranks) == 1:"),
        ("v6", "pipe.drain(done)"),
        ("p2", "wait_for_copies(cfg.pending)"),
        ("b2", "commit_products(pipe.empty[stage])"),
        ("b4", "tile=cfg.slice_shape"),
        ("a1", "wgmma_fence()  # this one covers A's registers too"),
    ],
)
def test_the_chapters_edits_still_find_their_text(version, old):
    assert mb.edit(version, old, old).label == f"{version} edited"


@pytest.mark.parametrize(
    "line",
    [
        "doctor",
        "bench --versions v0 v4 p3 tuned --shapes 8x8x8 --b-orders C F --dtype float16 --out x",
        "bench --suite",
        "record --steps ladder suite studies notebooks tests nbval older-cards",
        "record --studies stages leads",
        "lab -- --port=1",
        "outputs notebooks/01_start_here.ipynb",
        "fingerprints",
        "fit --measure",
        "blackwell --out x",
    ],
)
def test_the_command_line_takes_its_flags(line):
    assert command_line._parser().parse_args(line.split()).command == line.split()[0]

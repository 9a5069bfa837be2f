"""The page's Python, tested outside it: which cells run, and the playground's verdicts."""

import inspect
import json
import re

import pytest

import matmul_book as mb
from browser_pages import obstacles
from in_browser import page
from in_browser.chapter import Chapter
from in_browser.playground import Playground
from matmul_book import parts
from support import ROOT

FIRST = "import numpy as np\nimport sys\nnote = sys.ran.append"


@pytest.fixture
def run(monkeypatch):
    """Runs the last of some cells. Returns what it shows, and what the cells have noted."""
    chapter, ran = Chapter(), []
    monkeypatch.setattr("sys.ran", ran, raising=False)

    def run(*texts):
        above = [{"text": x, "runs": "# not here" not in x} for x in (FIRST, *texts[:-1])]
        sent = []
        ran.clear()
        with page.sending(lambda message: sent.append(json.loads(message))):
            reply = chapter.run(above, texts[-1])
        shown = [text for x in sent for text in x.get("output", {}).values()]
        return "".join([*shown, reply["text"], *reply["above"].values()]), ran[:]

    return run


@pytest.mark.parametrize(
    "cells",
    [
        ["x = 1", "x = 2", "x"],
        ["x = [1]", "x.append(2)", "x"],
        ["x = [1]", "y = {'x': x}", "y['x'].append(2)", "x"],
        ["x = 1", "def f(): return x", "x = 2", "f()"],
        ["x = []", "def f(): x.append(1)", "g = [f]", "g[0]()", "x"],
        ["def f():\n global x\n x += 1", "x = 1", "f()", "x"],
        ["x = 1", "if False: x = 2", "for x in (): pass", "x"],
        ["x = 1", "x += 1", "class A: y = x", "A.y"],
        ["x = 1", "del x", "try: x\nexcept NameError: x = 3", "x"],
        ["x = 1", "y = [x for x in (5, 6)]", "x, y"],
        ["r = np.random.default_rng(0)", "r.random()", "r.random()"],
        ["g = (i for i in range(9))", "next(g)", "next(g)"],
        ["import math as np", "np.pi"],
        ["from math import *", "x = pi", "x, e"],
    ],
    ids="; ".join,
)
def test_a_cell_gives_what_running_all_above_it_would(run, cells):
    exec("\n".join([FIRST, *cells[:-1]]), scope := {})
    wanted = repr(eval(cells[-1], scope))
    assert [run(*cells)[0] for _ in "again"] == 5 * [wanted]


def test_only_the_cells_that_are_needed_run_and_only_once(run):
    cells = ["a = np.ones(2); note(1)", "b = 2; note(2)", "note(3); a.sum()", "note(4); len(a)"]
    assert run(*cells) == ("2", [1, 3, 4])
    assert run(*cells[:3], "note(5); len(a) + 1") == ("3", [5])
    assert run(*cells[:3]) == ("np.float64(2.0)", [3])
    assert run(*cells, "a = 7\na") == ("7", [])
    assert run("a = np.ones(5); note(6)", *cells[1:]) == ("5", [6, 3, 4])


def test_a_cell_sees_nothing_of_those_below_or_of_its_last_run(run):
    run("x = [1]", "x.append(2); y = 3")
    assert run("x = [1]", "x")[0] == "[1]"
    assert run("x = [1]", "y")[0].startswith("NameError")


@pytest.mark.parametrize(
    ("text", "why"), [("x = 1 / 0", "failed with ZeroDiv"), ("x = 2  # not here", "cannot run")]
)
def test_what_a_cell_above_did_not_assign_has_no_older_value(run, text, why):
    assert re.match(f"(?s)NameError.*{why}", run("x = 1", text, "x")[0])
    assert run("y = 1", text, "y")[0] == "1"


def test_a_cell_that_cannot_run_is_found_and_so_is_what_reads_from_it():
    cells = {
        "a = x.astype(mb.bfloat16)": "bfloat16",
        "b = a + 1": "bfloat16",
        "print(b)": "bfloat16",
        "for a in 'bfloat16': print(a)": None,
        "print(a)": None,
        "try: import torch.nn\nexcept ImportError: pass": "PyTorch",
        "show.ptx(a)": "NVIDIA's",
    }
    found = obstacles([(x, ["compiler"] if "ptx" in x else []) for x in cells])
    assert [x and re.match(r"[\w']+", x)[0] for x in found] == list(cells.values())


OWN = re.search(r"(?s)\{playground\}\n(.*)```", (ROOT / "book/playground.md").read_text("utf-8"))[1]
KERNEL = OWN.partition("def launch")[0] + "x, y = np.ones((2, 8), np.float32)\n"
V0 = inspect.getsource(mb.configure("v0").module)
SUM = f"""{KERNEL}
def launch(a, b, c, cfg):
    return mb.Launch(kernel, 1, 64, (a.ravel(), b.ravel(), c.ravel()))
"""


def play(text, version=None, texts=None, **parameters):
    problem = {"M": 8, "N": 8, "K": 8, "seed": 0}
    return Playground().run(version, text, texts or {}, problem, parameters)


@pytest.mark.parametrize(
    ("text", "version", "passed", "words"),
    [
        (OWN, None, True, "All 1000 elements match"),
        (OWN, "v2", True, "All 1000 elements match"),
        (OWN.replace("+ g_y[i]", "+ g_y[0]"), None, False, "elements are wrong. The first is [1]"),
        (OWN.replace("+ g_y[i]", "* np.nan"), None, False, "1,000 of 1,000"),
        (OWN.replace("= g_x[i] + g_y[i]", "= g_x[i] = g_y[i] = 0"), None, False, "are wrong"),
        (OWN.replace("return x + y", "return 2"), None, False, "an array like the last, of 1000"),
        (OWN.replace("def reference", "def other"), None, None, "was not checked"),
        (OWN.replace("i < len", "i <= len"), None, False, "BadAccess"),
        (f"{KERNEL}mb.Launch(kernel, 1, 8, (x, y, y.copy()))", None, None, "no diagnosis"),
        (f"{KERNEL}mb.run(mb.Launch(kernel, 1, 8, (x, y, x)))", "v2", None, "no diagnosis"),
        (KERNEL, None, False, "no kernel ran"),
        (SUM, "v0", None, "define reference(a, b, c)"),
        (f"{SUM}def reference(a, b, c): return a + b", "v0", True, "All 8×8 elements match"),
        (V0.replace("+=", "-="), "v0", False, "of 64 elements are wrong"),
    ],
)
def test_the_playground_judges_only_what_it_has_a_reference_for(text, version, passed, words):
    reply = play(text, version)
    assert (reply["passed"], words in reply["text"]) == (passed, True), reply["text"]
    if passed is not False:
        assert "g_out, float" in reply["result"]
        assert "g_out[i] =" in reply["drawings"][-1]["text"]


@pytest.mark.parametrize(
    ("imports", "name"),
    [
        ("from matmul_book import parts", "parts.leads_block"),
        ("from matmul_book.parts import leads_block", "leads_block"),
        ("import matmul_book.parts as parts", "parts.leads_block"),
        ("", "mb.parts.leads_block"),
    ],
)
def test_an_edited_part_is_used_however_it_is_imported(imports, name):
    text = f"{imports}\n{OWN.replace('i < len(g_out)', f'{name}()')}"
    reply = play(text, texts={"leads_block": "@part\ndef leads_block():\n    return [][0]"})
    assert "leads_block:3  return [][0]" in reply["text"]


def test_an_edited_class_of_parameters_is_used():
    source = inspect.getsource(parts.Square) + "\n    def __post_init__(self): raise OSError"
    assert play(V0, "v0", {"Square": source})["text"].startswith("OSError")
    assert "Square:1  class" in play(V0, "v0", {"Square": "class"})["text"]

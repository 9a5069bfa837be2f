"""What the build adds to pages: links to terms, numbers, downloads and folded instructions."""

import http.server
import importlib
import json
import os
import pkgutil
import re
import subprocess
import sys
import sysconfig
import threading
import zipfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from bs4 import BeautifulSoup
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient

import downloads
import glossary
from browser_files import WHEEL
from matmul_book import ptx
from matmul_book.authoring.conventions import without_advice
from matmul_book.commands import chapters
from support import NOTEBOOKS, ROOT

pytestmark = pytest.mark.xdist_group("site")

TERMS = glossary.entries(
    "Tile\n: A piece.\n\nTile scheduler\n: Deals `tiles`.\n\nStep\n: A turn.\n\n"
    "Multiprocessor (SM)\n: A core.\n\nWarp\n: Four make a *warpgroup*.\n"
)


@pytest.mark.parametrize(
    ("text", "italic", "found"),
    [
        ("Tiles, and the tile\nscheduler.", False, ["tile", "tile scheduler"]),
        ("An SM's warpgroups", False, ["sm", "warpgroup"]),
        ("textile, tile_m, tile.py, per-warp", False, []),
        ("the next step", False, []),
        ("step", True, ["step"]),
    ],
)
def test_which_words_are_terms(text, italic, found):
    assert [name for *_, name in glossary.uses(text, TERMS, italic)] == found


@pytest.mark.parametrize(
    ("text", "anchors"),
    [
        ("A warp's lanes", ["warp", "lane"]),
        ("Tensor memory has 128 lanes", ["tensor-memory", "lane-of-tensor-memory"]),
        ("Lanes, tensor memory, and a lane", ["lane", "tensor-memory", "lane"]),
        ("The Tensor Memory Accelerator needs one lane", ["tma", "lane"]),
        ("A threadblock swizzle is no swizzle", ["rasterization", "swizzle"]),
        ("A tensor descriptor is no descriptor", ["tensor-map", "descriptor"]),
        ("a patch of the accumulator", ["accumulator"]),
    ],
)
def test_a_word_with_two_senses_leads_to_the_one_meant(text, anchors):
    terms = glossary.entries((ROOT / f"{glossary.GLOSSARY}.md").read_text("utf-8"))
    names = []
    for *_, name in glossary.uses(text, terms, italic=False):
        names.append(glossary.sense(name, names))
    assert [terms[name].anchor.removeprefix("term-") for name in names] == anchors


def test_a_term_leads_to_its_entry_and_the_entry_leads_back(page, site):
    page.goto(
        chapter := f"{site}notebooks/{next(ROOT.glob('notebooks/*_fragments.ipynb')).stem}.html"
    )
    number = page.locator("article h1 .section-number").inner_text().strip(". ")
    assert page.locator("article :is(pre, h1, h2, a) .mb-term, h2 .section-number").count() == 0
    assert page.locator("#uses-fragment").get_attribute("title").startswith("One thread's share")
    page.locator("#uses-fragment").click()
    assert page.locator("dt:target").inner_text() == "Fragment"
    assert page.locator("article h1").inner_text().startswith("Glossary")
    page.locator("dt:target + dd").get_by_role("link", name=number, exact=True).click()
    page.wait_for_url(f"{chapter}#uses-fragment")


def test_the_markup_changes_no_listing(html):
    """What a reader copies is the cell."""
    path = NOTEBOOKS[1]
    soup = BeautifulSoup((html / f"notebooks/{path.stem}.html").read_text("utf-8"), "html.parser")
    cells = [
        without_advice(x.source) for x in nbformat.read(path, 4).cells if x.cell_type == "code"
    ]
    assert [x.get_text().rstrip("\n") for x in soup.select(".cell_input pre")] == cells
    assert soup.select(".cell_input .mb-line")


def test_every_instruction_has_a_row_that_says_what_it_does(html):
    soup = BeautifulSoup(
        (html / "book/reference/instructions.html").read_text("utf-8"), "html.parser"
    )
    rows = {x["id"]: x.summary.span.get_text() for x in soup.select("details.mb-instruction")}
    defined = {
        f"{found.name}.{name}"
        for found in pkgutil.iter_modules(ptx.__path__)
        for name, value in vars(importlib.import_module(f"{ptx.__name__}.{found.name}")).items()
        if hasattr(value, "instruction") and not name.startswith("_")
        if getattr(value, "__module__", "").endswith(f".{found.name}")
    }
    assert "wgmma.wgmma_fence" in defined
    assert defined <= set(rows)
    assert rows["mma.mma_run"].startswith("A warp's whole product")
    assert [name for name, summary in rows.items() if not summary] == []


def test_the_site_serves_each_chapter_and_the_whole_book(html):
    for path in NOTEBOOKS:
        assert (html / f"notebooks/{path.stem}.html").read_text("utf-8").count('"mb-run"') == 1
        served = json.loads((html / "_sources/notebooks" / path.name).read_text("utf-8"))
        assert [x["id"] for x in served["cells"] if x["cell_type"] == "code"][:1] == ["install"]
    with zipfile.ZipFile(html / downloads.ARCHIVE) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    assert names >= {"pyproject.toml", "README.md", "_toc.yml", "book/results/recorded.json"}
    assert names >= {"kernels/matmul_book/__init__.py", f"notebooks/{NOTEBOOKS[0].name}"}
    assert not [name for name in names if re.search(r"^_build|^\.venv|__pycache__", name)]


def installs(notebook, monkeypatch, colab_has=None):
    """What a notebook's first cell asks of pip, where the package is missing."""
    asked = []

    class Shell:
        def run_line_magic(self, magic, line):
            asked.append(f"{magic} {line.format_map(scope)}")

    scope = {"get_ipython": Shell}
    cell = TransformerManager().transform_cell(
        next(x for x in notebook.cells if x.cell_type == "code").source
    )
    exec(cell, scope)
    assert asked == [], "the package is here"
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None)
        if colab_has is not None:
            bindings = [SimpleNamespace(version=version) for version in colab_has]
            patch.setattr("importlib.metadata.distributions", lambda name: bindings)
            patch.setitem(sys.modules, "google.colab", object())
        exec(cell, scope)
    return asked


def test_a_local_build_names_no_address(monkeypatch):
    monkeypatch.delenv("GITHUB_SERVER_URL", raising=False)
    assert "//" not in downloads.offer("notebooks/one", "installing.html")
    notebook = nbformat.reads(downloads.standalone(NOTEBOOKS[0].read_text("utf-8")), 4)
    nbformat.validate(notebook)
    assert not re.search(r"\]\((?!http)", "".join(x.source for x in notebook.cells))
    wheel = WHEEL.rpartition("/")[2]
    assert installs(notebook, monkeypatch) == [f'pip install --quiet "./{wheel}"']


@pytest.fixture
def on_github(monkeypatch):
    monkeypatch.delenv(chapters.SITE_VARIABLE, raising=False)
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://github.com")
    monkeypatch.setenv("GITHUB_REPOSITORY", "some/one")
    monkeypatch.setenv("GITHUB_SHA", "abc")


def test_a_build_on_github_opens_in_colab(on_github, monkeypatch):
    address = f"colab.research.google.com/github/some/one/blob/{downloads.BRANCH}/one.ipynb"
    assert address in downloads.offer("notebooks/one", "installing.html")
    assert f"origin {downloads.BRANCH}\n" in (ROOT / ".github/workflows/book.yml").read_text()
    notebook = nbformat.reads(downloads.standalone(NOTEBOOKS[0].read_text("utf-8")), 4)
    for bindings, extra in (["12.9.7"], "cu12"), (["13.0.3"], "cu13"), ([], "cu13"):
        source = f"matmul-book[{extra}] @ https://github.com/some/one/archive/abc.zip"
        assert installs(notebook, monkeypatch, bindings) == [f'pip install --quiet "{source}"']


@pytest.mark.parametrize(
    ("repository", "site"),
    [("Some/one", "https://some.github.io/one/"), ("a/a.github.io", "https://a.github.io/")],
)
def test_a_published_notebooks_links_are_pages_of_the_site(
    on_github, monkeypatch, html, repository, site
):
    monkeypatch.setenv("GITHUB_REPOSITORY", repository)
    links = set()
    for path in NOTEBOOKS:
        chapters.relink(notebook := json.loads(path.read_bytes()))
        prose = [x["source"] for x in notebook["cells"] if x["cell_type"] == "markdown"]
        links |= set(re.findall(r"\]\(([^)#][^)]*)\)", re.sub(r"(?s)`+.*?`+", "", "".join(prose))))
    assert [x for x in links if not x.startswith("https://")] == []
    ours = [x.removeprefix(site).partition("#") for x in links if x.startswith(site)]
    assert len(ours) >= len(NOTEBOOKS)
    for page, _, anchor in ours:
        assert (html / page).is_file(), page
        assert not anchor or f'id="{anchor}"' in (html / page).read_text("utf-8"), (page, anchor)


@pytest.mark.slow
def test_a_published_notebook_installs_the_package_from_its_commit(on_github, html, tmp_path):
    """A local server stands in for GitHub, and the whole book for its archive of a commit."""
    (archive := tmp_path / "some/one/archive/abc.zip").parent.mkdir(parents=True)
    archive.write_bytes((html / downloads.ARCHIVE).read_bytes())
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    text = downloads.standalone(NOTEBOOKS[0].read_text("utf-8"))
    text = text.replace("https://github.com", f"http://127.0.0.1:{server.server_port}")
    notebook = nbformat.reads(text, 4)
    notebook.cells = [x for x in notebook.cells if x.cell_type == "code"][:2]
    notebook.cells.append(nbformat.v4.new_code_cell("print(mb.__file__)"))

    # An environment that sees this one's packages, but not the checkout.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    client = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = str(tmp_path / "env/bin/python")
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "no_proxy": "127.0.0.1"}
    client.execute(env=os.environ | offline | {"PYTHONPATH": ""})
    server.shutdown()
    assert notebook.cells[1].outputs[0].text.startswith("Kernels run on")
    assert Path(notebook.cells[2].outputs[0].text.strip()).is_relative_to(packages)

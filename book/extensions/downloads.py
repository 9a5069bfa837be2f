"""Sphinx extension: what a reader takes away to run, and the line on each chapter that offers it.

A build on GitHub knows its repository and commit. Only then do the pages link to Colab, which opens
notebooks from GitHub alone: the workflow pushes the site's copies to the branch `BRANCH`.
"""

import json
import os
import posixpath
import zipfile
from html import escape
from pathlib import Path
from typing import Any

from docutils import nodes
from hatchling.builders.sdist import SdistBuilder

from browser_files import ROOT, WHEEL
from matmul_book.authoring.conventions import without_advice
from matmul_book.commands import chapters

BRANCH = "generated-notebooks"
_FOLDER = "tensor-cores-from-python"
ARCHIVE = f"_static/{_FOLDER}.zip"
_INSTALLING = "book/reference/installing"

_INSTALL = """\
# Installs the book's package, unless it is here already. On Colab it adds NVIDIA's compiler,
# from the CUDA that Colab's other packages use.
import importlib.metadata
import importlib.util
import sys

if not importlib.util.find_spec("matmul_book"):
    extra = ""
    if "google.colab" in sys.modules:
        versions = (x.version for x in importlib.metadata.distributions(name="cuda-bindings"))
        extra = "[cu12]" if next(versions, "").startswith("12.") else "[cu13]"
    %pip install --quiet "{requirement}"
    importlib.invalidate_caches()"""


def standalone(text: str) -> str:
    """A chapter's notebook, with a cell that installs the package, and no link to a file."""
    notebook = json.loads(text)
    requirement = f"./{posixpath.basename(WHEEL)}{{extra}}"
    if repository := chapters.repository():
        archive = f"https://github.com/{repository}/archive/{os.environ['GITHUB_SHA']}.zip"
        requirement = f"matmul-book{{extra}} @ {archive}"
    chapters.relink(notebook)
    chapters.seal(notebook)
    cell: dict[str, Any] = {"cell_type": "code", "id": "install", "execution_count": None}
    cell |= {"metadata": {}, "outputs": [], "source": _INSTALL.format(requirement=requirement)}
    notebook["cells"].insert([x["cell_type"] for x in notebook["cells"]].index("code"), cell)
    return json.dumps(notebook, indent=1)


def offer(page: str, installing: str) -> str:
    """The line under a chapter's title. `installing` is that page's address from this one."""

    def download(path: str, words: str) -> str:
        return f'<a href="{"../" * page.count("/")}{path}" download>{words}</a>'

    notebook = download(f"_sources/{page}.ipynb", "notebook")
    ways = f"save the {notebook} and the {download(WHEEL, 'wheel')} in one folder"
    if repository := chapters.repository():
        address = f"https://colab.research.google.com/github/{repository}/blob/{BRANCH}"
        colab = escape(f"{address}/{posixpath.basename(page)}.ipynb")
        ways = f'<a class="mb-colab" href="{colab}">Open in Colab</a> or save the {notebook}'
    return (
        f'<p class="mb-run">Run this chapter: {ways}, or get {download(ARCHIVE, "the whole book")}'
        f' (<a href="{installing}">how</a>).</p>'
    )


def _add_offer(app: Any, doctree: Any, page: str) -> None:
    if Path(app.env.doc2path(page)).suffix == ".ipynb":
        line = offer(page, app.builder.get_relative_uri(page, _INSTALLING))
        next(doctree.findall(nodes.title)).parent.insert(1, nodes.raw("", line, format="html"))


def _drop_advice(app: Any, doctree: Any, page: str) -> None:
    """On a page, that line stands for the first cell's advice on installing."""
    for listing in doctree.findall(nodes.literal_block):
        if (plain := without_advice(listing.astext())) != listing.astext():
            listing.rawsource, listing[:] = plain, [nodes.Text(plain)]


def _write(app: Any, error: Exception | None) -> None:
    """The notebooks replace Sphinx's copies, so the theme's download button gives them too."""
    if error or app.builder.format != "html":
        return
    for page in app.env.found_docs:
        if (path := Path(app.env.doc2path(page))).suffix == ".ipynb":
            copy = app.outdir / "_sources" / f"{page}.ipynb"
            copy.write_text(standalone(path.read_text("utf-8")), "utf-8")
    with zipfile.ZipFile(
        app.outdir / ARCHIVE, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
    ) as archive:
        for file in SdistBuilder(str(ROOT)).recurse_included_files():
            archive.write(file.path, f"{_FOLDER}/{file.relative_path}")


def setup(app: Any) -> dict[str, bool]:
    app.connect("doctree-resolved", _add_offer)
    app.connect("doctree-resolved", _drop_advice)
    app.connect("build-finished", _write)
    return {"parallel_read_safe": True}

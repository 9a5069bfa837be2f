"""Sphinx extension: marks up exercises, the playground and the list of progress for the script.

An exercise is any notebook cell with the tag `exercise`. With no script, it stays a listing.
"""

import inspect
import json
import re
from collections import Counter
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

from docutils import nodes
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective

from matmul_book.authoring.conventions import without_advice
from matmul_book.ladder.versions import VERSIONS, Version
from matmul_book.layouts.hardware import NEVER_RUN

_IN_JUPYTER = "Download this chapter as a notebook, and do it in Jupyter."
# Why an exercise whose cell has one of these tags cannot run in the page.
_OBSTACLES = {
    "tag_compiler": f"This exercise needs NVIDIA's compiler, which no browser has. {_IN_JUPYTER}",
    "tag_bfloat16": "This exercise needs bfloat16 or fp8 from the package ml_dtypes, which has no "
    f"build for browsers. {_IN_JUPYTER}",
}
_FIRST_IN_PLAYGROUND = "v2"  # the simplest version with a ring


def _html(text: str) -> Any:
    return nodes.raw("", text, format="html")


def _data(value: Any) -> str:
    text = json.dumps(value).replace("<", "\\u003c")
    return f'<script type="application/json" class="mb-data">{text}</script>'


def _source(cell: Any) -> str:
    return next(cell.findall(nodes.literal_block)).astext()


def _mark_exercises(app: Any, doctree: Any) -> None:
    """Answers are stored under an exercise's id, which survives a renumbering of the chapters."""
    page = app.env.docname
    chapter = re.sub(r"^\d+_", "", PurePosixPath(page).name)
    cells = [x for x in doctree.findall(nodes.container) if x.get("nb_element") == "cell_code"]
    listed, seen = [], Counter[str]()
    for cell in (x for x in cells if "tag_exercise" in x["classes"]):
        start, title = _source(cell), cell.parent.next_node(nodes.title).astext()
        if not (names := re.findall(r"""exercises\.check\(\s*["']([\w-]+)""", start)):
            raise ExtensionError(f"{page}: the exercise {title!r} never calls exercises.check")
        name = names[-1]
        seen[name] += 1
        again = f"/{seen[name]}" if seen[name] > 1 else ""
        entry = {"id": f"{chapter}/{name}{again}", "name": name, "title": title}
        obstacle = next((_OBSTACLES[tag] for tag in cell["classes"] if tag in _OBSTACLES), None)
        cell["classes"].append("mb-exercise")
        imports = without_advice(_source(cells[0]))
        cell += _html(_data(entry | {"imports": imports, "start": start, "obstacle": obstacle}))
        listed.append(entry | {"anchor": cell.parent["ids"][0]})
    app.env.metadata[page]["exercises"] = listed  # Sphinx forgets this when the page changes


def _playable(version: Version) -> dict[str, Any]:
    """One tile of C, and enough of K for the ring to start its second lap."""
    cfg = asdict(version.cfg)
    m, n, k = version.cfg.tile_shape
    title = f"{version.name.split('_')[0].upper()}: {version.idea}"
    return {
        "name": version.name,
        "title": f"{title} ({NEVER_RUN})" if version.never_run else title,
        "source": inspect.getsource(version.module),
        "parameters": cfg,
        "shape": [m, n, k * (cfg.get("stages", 0) + 2)],
    }


def _placeholder(kind: str, data: Any) -> Any:
    return _html(f'<div class="{kind}"><p>This page needs JavaScript.</p>{_data(data)}</div>')


class Playground(SphinxDirective):
    def run(self) -> list[Any]:
        versions = list(map(_playable, VERSIONS.values()))
        return [
            _placeholder("mb-playground", {"versions": versions, "first": _FIRST_IN_PLAYGROUND})
        ]


class Progress(SphinxDirective):
    """Filled in once all the chapters have been read."""

    def run(self) -> list[Any]:
        self.env.note_reread()
        return [nodes.container(lists_progress=True)]


def _list_exercises(app: Any, doctree: Any, page: str) -> None:
    for node in [x for x in doctree.findall(nodes.container) if x.get("lists_progress")]:
        chapters = [
            {
                "title": app.env.titles[chapter].astext(),
                "exercises": [
                    x | {"href": f"{app.builder.get_relative_uri(page, chapter)}#{x['anchor']}"}
                    for x in facts["exercises"]
                ],
            }
            for chapter, facts in sorted(app.env.metadata.items())
            if facts.get("exercises")
        ]
        node.replace_self(_placeholder("mb-all-progress", chapters))


def _add_script(app: Any, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    if 'class="mb-data"' in context.get("body", ""):
        app.add_js_file("browser/page.js", loading_method="defer")
        app.add_css_file("browser.css")


def setup(app: Any) -> dict[str, bool]:
    app.add_directive("playground", Playground)
    app.add_directive("progress", Progress)
    app.connect("doctree-read", _mark_exercises)
    app.connect("doctree-resolved", _list_exercises)
    app.connect("html-page-context", _add_script)
    return {"parallel_read_safe": True}

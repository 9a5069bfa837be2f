"""Sphinx extension: marks up a chapter's cells and the list of progress for the page's script.

An exercise is any notebook cell with the tag `exercise`. With no script, every cell is a listing.
"""

import ast
import hashlib
import json
import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Any

from docutils import nodes
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective

from in_browser.names import names_in
from matmul_book.authoring.conventions import without_advice

# What a cell may need that the page lacks. The first two are also tags.
_OBSTACLES = {
    "compiler": "NVIDIA's compiler, which no browser has",
    "bfloat16": "bfloat16 or fp8 from the package ml_dtypes, which has no build for browsers",
    "torch": "PyTorch, which has no build for browsers",
    "triton": "Triton, which has no build for browsers",
}


def _html(text: str) -> Any:
    return nodes.raw("", text, format="html")


def _data(value: Any) -> str:
    text = json.dumps(value).replace("<", "\\u003c")
    return f'<script type="application/json" class="mb-data">{text}</script>'


def _source(cell: Any) -> str:
    return without_advice(next(cell.findall(nodes.literal_block)).astext())


def obstacles(cells: list[tuple[str, list[str]]]) -> list[str | None]:
    """What each of a chapter's cells, given as its text and tags, needs and cannot have here."""
    found: list[str | None] = []
    lost: dict[str, str | None] = {}  # by variable: the obstacle of the cell that assigned it
    for text, tags in cells:
        names, words = names_in(text), list(tags)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and re.match("bfloat16|float8_", node.attr):
                words.append("bfloat16")
            elif isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None) or node.names[0].name
                words.append(module.partition(".")[0])
        needs = [*map(_OBSTACLES.get, words), *map(lost.get, sorted(names.read))]
        found.append(next(filter(None, needs), None))
        lost |= dict.fromkeys(names.assigned, found[-1])
    return found


def _tags(cell: Any) -> list[str]:
    return [x.removeprefix("tag_") for x in cell["classes"] if x.startswith("tag_")]


def _mark_cells(app: Any, doctree: Any) -> None:
    """Texts are saved under an id, which survives a renumbering of the chapters.

    An exercise goes by its checker's name, and any other cell by the hash of its text.
    """
    page = app.env.docname
    chapter = re.sub(r"^\d+_", "", PurePosixPath(page).name)
    cells = [x for x in doctree.findall(nodes.container) if x.get("nb_element") == "cell_code"]
    listed: dict[str, list[dict[str, str]]] = {"exercises": [], "cells": []}
    seen = Counter[str]()
    needs = obstacles([(_source(x), _tags(x)) for x in cells])
    for number, (cell, need) in enumerate(zip(cells, needs, strict=True), 1):
        start, title = _source(cell), cell.parent.next_node(nodes.title).astext()
        data: dict[str, Any] = {"start": start, "timing": "timing" in _tags(cell)}
        if is_exercise := "exercise" in _tags(cell):
            if not (names := re.findall(r"""exercises\.check\(\s*["']([\w-]+)""", start)):
                raise ExtensionError(f"{page}: the exercise {title!r} never calls exercises.check")
            name = names[-1]
            data |= {"name": name, "imports": _source(cells[0])}
        else:
            name = f"cell-{hashlib.sha256(start.encode()).hexdigest()[:8]}"
            title = f"Cell {number}, in “{title}”"
        seen[name] += 1
        again = f"/{seen[name]}" if seen[name] > 1 else ""
        entry = {"id": f"{chapter}/{name}{again}", "title": title}
        if need:
            subject = "exercise" if is_exercise else "cell"
            data["obstacle"] = f"This {subject} needs {need}. Run it in Jupyter."
        if need and not is_exercise:
            cell["classes"].append("mb-listing-only")
            note = nodes.paragraph(text=data["obstacle"], classes=["mb-obstacle"])
            cell.children[0] += note
        else:
            cell["classes"].append("mb-exercise" if is_exercise else "mb-cell")
            anchor = {"anchor": cell.parent["ids"][0]}
            listed["exercises" if is_exercise else "cells"].append(entry | anchor)
        # Not last: myst-nb folds an output only if that is.
        cell.insert(1, _html(_data({"obstacle": None} | entry | data)))
    app.env.metadata[page]["listed"] = listed  # Sphinx forgets this when the page changes


def placeholder(kind: str, data: Any) -> Any:
    return _html(f'<div class="{kind}"><p>This page needs JavaScript.</p>{_data(data)}</div>')


class Progress(SphinxDirective):
    """Filled in once all the chapters have been read."""

    def run(self) -> list[Any]:
        self.env.note_reread()
        return [nodes.container(lists_progress=True)]


def _list_exercises(app: Any, doctree: Any, page: str) -> None:
    for node in [x for x in doctree.findall(nodes.container) if x.get("lists_progress")]:
        chapters = []
        for chapter, facts in sorted(app.env.metadata.items()):
            if any(facts.get("listed", {}).values()):
                address = app.builder.get_relative_uri(page, chapter)
                links = {
                    kind: [x | {"href": f"{address}#{x['anchor']}"} for x in entries]
                    for kind, entries in facts["listed"].items()
                }
                chapters.append({"title": app.env.titles[chapter].astext(), **links})
        node.replace_self(placeholder("mb-all-progress", chapters))


def _add_script(app: Any, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    if 'class="mb-data"' in context.get("body", ""):
        app.add_js_file("browser/page.js", loading_method="defer")
        app.add_css_file("browser.css")


def setup(app: Any) -> dict[str, bool]:
    app.add_directive("progress", Progress)
    app.connect("doctree-read", _mark_cells)
    app.connect("doctree-resolved", _list_exercises)
    app.connect("html-page-context", _add_script)
    return {"parallel_read_safe": True}

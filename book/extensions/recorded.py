"""Sphinx extension: puts recorded results and instructions in pages, and warns of stale results."""

import json
import re
from html import unescape
from pathlib import Path
from typing import Any

from docutils import nodes
from docutils.statemachine import StringList
from sphinx.util.docutils import SphinxDirective

from matmul_book import figures
from matmul_book.authoring.notebooks import outdated_timings
from matmul_book.benchmark import result_tables, results
from matmul_book.benchmark.files import PACKAGE
from matmul_book.commands import pages
from matmul_book.figures.figure import RESULTS_ATTRIBUTE, results_attribute, script


class Generated(SphinxDirective):
    required_arguments = 1

    def markdown(self, text: str) -> list[Any]:
        section = nodes.container()
        self.state.nested_parse(StringList(text.splitlines()), 0, section)
        return list(section.children)


class Recorded(Generated):
    """A chart by its name in `figures`, or one of the tables."""

    def run(self) -> list[Any]:
        if (name := self.arguments[0]) in result_tables.TABLES:
            text, shown = result_tables.recorded_table(name)
            mark = f"<span{results_attribute(shown)}></span>"
            return [nodes.raw("", mark, format="html"), *self.markdown(text)]
        return [nodes.raw("", getattr(figures, name)()._repr_html_(), format="html")]


class Instructions(Generated):
    """A module of `matmul_book.ptx`, by its name."""

    def run(self) -> list[Any]:
        self.env.note_dependency(str(PACKAGE / "ptx" / f"{self.arguments[0]}.py"))
        return self.markdown(pages.instructions(self.arguments[0]))


def _warn_if_outdated(app: Any, doctree: Any, name: str) -> None:
    """The warning names those results that this page shows, in figures, tables or timing cells."""
    html = "".join(raw.astext() for raw in doctree.findall(nodes.raw))
    marks = [json.loads(unescape(x)) for x in re.findall(f'{RESULTS_ATTRIBUTE}="([^"]*)"', html)]
    cards = results.recorded() if marks else {}
    stale = [
        result
        for card, found in cards.items()
        for result in found.outdated()
        if any(result in mark.get(card, ()) for mark in marks)
    ]
    if (path := Path(app.env.doc2path(name))).suffix == ".ipynb":
        stale += outdated_timings(path)
    if warning := results.stale_warning(list(dict.fromkeys(stale))):
        title = next(doctree.findall(nodes.title))
        title.parent.insert(1, nodes.warning("", nodes.paragraph(text=warning)))


def _add_figure_script(app: Any, name: str, template: str, context: Any, doctree: Any) -> None:
    """Safari keeps an image out of the page's dark theme, so still figures need the script too."""
    if 'class="mb-figure' in context.get("body", ""):
        context["body"] += f"<script>{script()}</script>"


def setup(app: Any) -> dict[str, bool]:
    app.add_directive("recorded", Recorded)
    app.add_directive("instructions", Instructions)
    app.connect("doctree-resolved", _warn_if_outdated)
    app.connect("html-page-context", _add_figure_script)
    return {"parallel_read_safe": True}

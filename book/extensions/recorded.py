"""Sphinx extension: puts the recorded results in pages, and warns where they are out of date."""

import json
import re
from collections.abc import Callable
from html import unescape
from pathlib import Path
from typing import Any

from docutils import nodes
from docutils.statemachine import StringList
from sphinx.util.docutils import SphinxDirective

import result_tables
from matmul_book import figures
from matmul_book.authoring.notebooks import outdated_timings
from matmul_book.benchmark import results, tables
from matmul_book.benchmark.fingerprint import SUITE, TUNED
from matmul_book.figures.figure import RESULTS_ATTRIBUTE, results_attribute, script
from matmul_book.ladder.versions import VERSIONS

_LADDER = [*VERSIONS, TUNED]
# Each table, and the results that it shows.
_TABLES: dict[str, tuple[Callable[..., str], list[str]]] = {
    "speeds": (result_tables.speeds_markdown, _LADDER),
    "suite-summary": (tables.suite_summary_markdown, [SUITE]),
    "suite": (result_tables.suite_markdown, [SUITE]),
    "gemm": (result_tables.gemm_markdown, ["number_formats", "batch", "fusion"]),
    "calls": (result_tables.calls_markdown, ["host_time", "new_length", "first_call"]),
    "method": (result_tables.method_markdown, []),
    "machine": (result_tables.machine_markdown, []),
    "cards": (result_tables.cards_markdown, [*_LADDER, SUITE, "layers"]),
}
_OF_EVERY_CARD = "machine", "cards"


class Generated(SphinxDirective):
    required_arguments = 1

    def markdown(self, text: str) -> list[Any]:
        section = nodes.container()
        self.state.nested_parse(StringList(text.splitlines()), 0, section)
        return list(section.children)


class Recorded(Generated):
    """A chart by its name in `figures`, or one of the tables."""

    def run(self) -> list[Any]:
        name = self.arguments[0]
        if name in _TABLES:
            table, shown = _TABLES[name]
            cards = list(results.recorded().values())[: None if name in _OF_EVERY_CARD else 1]
            mark = f"<span{results_attribute({x.card: shown for x in cards})}></span>"
            return [nodes.raw("", mark, format="html"), *self.markdown(table(*cards))]
        return [nodes.raw("", getattr(figures, name)()._repr_html_(), format="html")]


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
    app.connect("doctree-resolved", _warn_if_outdated)
    app.connect("html-page-context", _add_figure_script)
    return {"parallel_read_safe": True}

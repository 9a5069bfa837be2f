"""Sphinx extension: marks up listings and tables so that the style sheet can fit them to a page."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from docutils import nodes
from pygments.formatters.html import HtmlFormatter

_PHONE_CHARACTERS = 44  # across a table at 390 px
_PADDING_CHARACTERS = 3  # in each column
_PROSE_CHARACTERS = 18  # a column of sentences needs at least this many


class _HangingLines(HtmlFormatter):
    """Gives each line its indent, so that what wraps can hang below it and the code keeps shape."""

    def wrap(self, source: Iterable[tuple[int, str]]) -> Any:
        return super().wrap(self._marked(source))

    def _marked(self, source: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        for is_code, line in source:
            if is_code and (text := re.sub("<[^>]*>", "", line)).strip():
                indent = len(text) - len(text.lstrip(" "))
                line = f'<span class="mb-line" style="--indent:{indent}ch">{line[:-1]}</span>\n'
            yield is_code, line


def _use_hanging_lines(app: Any, *_: Any) -> None:
    if app.builder.format == "html":
        app.builder.highlighter.formatter = _HangingLines


def _least_width(cell: Any) -> int:
    text = cell.astext()
    return max([min(len(text), _PROSE_CHARACTERS), *map(len, text.split())]) + _PADDING_CHARACTERS


def _label_cells(app: Any, doctree: Any, page: str) -> None:
    """On a phone, a wide table shows each row as a card, where each cell names its column."""
    for table in doctree.findall(nodes.table):
        head, *rows = table.findall(nodes.row)
        widths = [max(map(_least_width, column)) for column in zip(head, *rows, strict=False)]
        if sum(widths) <= _PHONE_CHARACTERS:
            continue
        table["classes"].append("mb-cards")
        for row in rows:
            for heading, cell in zip(head, row, strict=False):
                if len(cell.astext()) > _PROSE_CHARACTERS:
                    cell["classes"].append("mb-prose")
                if cell.astext() and heading.astext():
                    cell.insert(0, nodes.inline("", heading.astext(), classes=["mb-column"]))


def setup(app: Any) -> dict[str, bool]:
    app.connect("builder-inited", _use_hanging_lines)
    app.connect("doctree-resolved", _label_cells)
    return {"parallel_read_safe": True}

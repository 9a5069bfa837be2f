"""Sphinx extension: keeps hints and solutions from a reader who has not asked for them.

Each becomes one container of the class `mb-fold`, which the glossary and the search pass over.
"""

from typing import Any

from docutils import nodes

from matmul_book.commands.chapters import FOLD


def is_fold(node: Any) -> bool:
    return isinstance(node, nodes.container) and "mb-fold" in node["classes"]


def _is_exercise(node: Any) -> bool:
    return isinstance(node, nodes.container) and "tag_exercise" in node["classes"]


def _wrap_folds(app: Any, doctree: Any) -> None:
    """A hint moves above its exercise, so that it comes before a verdict's "Show the fix"."""
    for opening in list(doctree.findall(nodes.raw)):
        if not (kind := FOLD.match(opening.astext())):
            continue
        parent = opening.parent
        start = end = parent.index(opening)
        while "</details>" not in parent[end].astext():
            end += 1
        fold = nodes.container("", *parent[start : end + 1], classes=["mb-fold"])
        del parent[start : end + 1]
        goes_up = kind[1] == "Hint" and _is_exercise(parent[start - 1])
        parent.insert(start - 1 if goes_up else start, fold)


def _index_without_folds(app: Any) -> None:
    """Sphinx has no event for this, and no mark that keeps a node out of its index."""
    if app.builder.format != "html":
        return
    index = app.builder.index_page

    def index_page(page: str, doctree: Any, title: str) -> None:
        folds = [(x, x.children) for x in doctree.findall(is_fold)]
        for fold, _ in folds:
            fold.children = []
        index(page, doctree, title)
        for fold, children in folds:
            fold.children = children

    app.builder.index_page = index_page


def setup(app: Any) -> dict[str, bool]:
    app.connect("doctree-read", _wrap_folds, priority=400)  # before the glossary links its terms
    app.connect("builder-inited", _index_without_folds)
    return {"parallel_read_safe": True}

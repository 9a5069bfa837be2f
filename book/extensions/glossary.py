"""Sphinx extension: links a page's first use of each term to the glossary, and the entry back.

The glossary is a plain definition list. An entry defines its heading, and any words in italics.
"""

import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes

from spoilers import is_fold

GLOSSARY = "book/reference/glossary"
# These have an ordinary sense too, so they are linked only where a page puts them in italics.
_EVERYDAY = {
    "band",
    "layer",
    "line",
    "part",
    "patch",
    "rank",
    "slice",
    "step",
    "strip",
    "transposed",
}
# A word, and the subject that gives it a second sense: the entry "<word> of <subject>".
_SECOND_SENSES = {"lane": "tensor memory"}
_NOT_PROSE = (
    nodes.title,
    nodes.reference,
    nodes.literal_block,
    nodes.raw,
    nodes.thead,
    addnodes.pending_xref,
    addnodes.desc,
)


@dataclass(frozen=True)
class Entry:
    anchor: str
    definition: str


def _anchor(heading: str) -> str:
    return f"term-{nodes.make_id(heading)}"


def entries(glossary: str) -> dict[str, Entry]:
    """By each name, in lower case, that the glossary's text defines."""
    headings, italics = {}, {}
    for heading, text in re.findall(r"(?m)^(.+)\n: (.+)", glossary):
        entry = Entry(_anchor(heading), re.sub(r"[*`]", "", text))
        for name in heading.removesuffix(")").split(" ("):
            headings[name.lower()] = entry
        for name in re.findall(r"\*(.+?)\*", text):
            italics[name.lower().removesuffix("s")] = entry
    return italics | headings


def uses(text: str, terms: dict[str, Entry], italic: bool) -> list[tuple[int, int, str]]:
    """The start, end and name of each term in a piece of prose. The longest name wins."""
    names = (re.escape(x).replace(r"\ ", r"\s") for x in sorted(terms, key=len, reverse=True))
    pattern = rf"(?i)(?<![\w./-])({'|'.join(names)})(?:e?s)?(?![\w/-]|\.\w)"
    found = ((*x.span(), " ".join(x[1].lower().split())) for x in re.finditer(pattern, text))
    return [use for use in found if italic or use[2] not in _EVERYDAY]


def sense(name: str, earlier: Container[str]) -> str:
    """The term that a word means, after the `earlier` terms of its page. Its first use decides."""
    subject = _SECOND_SENSES.get(name)
    return f"{name} of {subject}" if subject in earlier and name not in earlier else name


def _is_prose(node: Any) -> bool:
    while node := node.parent:
        if isinstance(node, _NOT_PROSE) or is_fold(node):  # a link back would unfold it
            return False
    return True


def _link_terms(app: Any, doctree: Any) -> None:
    if (page := app.env.docname) == GLOSSARY:
        return
    app.env.note_dependency(path := str(app.env.doc2path(GLOSSARY)))
    terms = entries(Path(path).read_text("utf-8"))
    address = app.builder.get_relative_uri(page, GLOSSARY)
    linked: dict[str, str] = {}  # a name, and the id of its link
    introduced = set()
    for text in list(filter(_is_prose, doctree.findall(nodes.Text))):
        italic, pieces, done = isinstance(text.parent, nodes.emphasis | nodes.strong), [], 0
        for start, end, name in uses(text, terms, italic):
            if isinstance(text.parent, nodes.literal) and text != name:
                continue
            entry = terms[name := sense(name, linked)]
            if italic:
                introduced.add(entry.anchor)
            if name in linked:
                continue
            linked[name] = f"uses-{nodes.make_id(name)}"
            link = nodes.reference("", text[start:end], internal=True, ids=[linked[name]])
            link["classes"].append("mb-term")
            link["refuri"], link["reftitle"] = f"{address}#{entry.anchor}", entry.definition
            pieces += [nodes.Text(text[done:start]), link]
            done = end
        if pieces:
            at = next(i for i, x in enumerate(text.parent.children) if x is text)
            text.parent[at : at + 1] = [*pieces, nodes.Text(text[done:])]
    first = {terms[name].anchor: target for name, target in reversed(linked.items())}
    app.env.metadata[page] |= {"terms": first, "introduces": introduced}


def _link_chapters(app: Any, doctree: Any, page: str) -> None:
    """Each entry lists the chapters that use it. The one that introduces it is in bold."""
    if page != GLOSSARY:
        return
    numbers = sorted((x[""][0], chapter) for chapter, x in app.env.toc_secnumbers.items())
    for term, definition in list(doctree.findall(nodes.definition_list_item)):
        term["ids"].append(anchor := _anchor(term.astext()))
        users = [x for x in numbers if anchor in app.env.metadata[x[1]]["terms"]]
        first = next((x for _, x in users if anchor in app.env.metadata[x]["introduces"]), None)
        back = nodes.paragraph("", "Chapters" if len(users) > 1 else "Chapter", classes=["mb-uses"])
        for i, (number, chapter) in enumerate(users):
            target = app.env.metadata[chapter]["terms"][anchor]
            link = nodes.reference("", str(number), internal=True)
            link["refuri"] = f"{app.builder.get_relative_uri(page, chapter)}#{target}"
            link["reftitle"] = app.env.titles[chapter].astext()
            back += nodes.Text(", " if i else " ")
            back += nodes.strong("", "", link) if chapter == first else link
        if users:
            definition += back


def setup(app: Any) -> dict[str, bool]:
    app.connect("doctree-read", _link_terms)
    app.connect("env-updated", lambda app, env: [GLOSSARY])  # any chapter may have changed it
    app.connect("doctree-resolved", _link_chapters)
    return {"parallel_read_safe": True}

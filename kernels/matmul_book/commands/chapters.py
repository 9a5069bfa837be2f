"""A chapter's notebook away from the site: its folded cells, its exercises' names and its links.

It takes notebooks as plain JSON, where a cell's source is a text or a list of lines.
"""

import os
import posixpath
import re
from collections.abc import Container
from html import unescape
from pathlib import Path
from typing import Any

# Each chapter's imports, and the names of its exercises. `outputs` keeps it up to date.
EXERCISES = Path(__file__).with_name("exercises.json")
SITE_VARIABLE = "MATMUL_BOOK_SITE"
FOLD = re.compile(r"<details>\s*<summary>(Hint|Solution)</summary>")
_CHECK = re.compile(r"""\bcheck\(\s*(?:name\s*=\s*)?["']([\w-]+)["']""")
_LINK = re.compile(r"\[([^\[\]]*)\]\(([\w./-]+)\.(md|ipynb)(#[\w.-]*)?\)")


def source_of(cell: Any) -> str:
    return "".join(cell["source"])


def tags_of(cell: Any) -> list[str]:
    return list(cell.get("metadata", {}).get("tags", ()))


def checked_in(source: str) -> list[str]:
    """The exercises that some code passes to `exercises.check`."""
    return _CHECK.findall(source)


def cells_of(notebook: Any) -> list[Any]:
    """Raises ValueError unless each has a type, a source and tags that can be read."""
    try:
        for cell in notebook["cells"]:
            source_of(cell), tags_of(cell)
            if (kind := cell["cell_type"]) not in ("code", "markdown", "raw"):
                raise ValueError(f"it is damaged: a cell has the type {kind!r}")
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it is not a notebook of format 4, or its cells are damaged") from None
    return list(notebook["cells"])


def repository() -> str | None:
    """Its owner and name, in a build on GitHub."""
    on_github = os.environ.get("GITHUB_SERVER_URL") == "https://github.com"
    return os.environ.get("GITHUB_REPOSITORY") if on_github else None


def site_address() -> str | None:
    """Where the site is served, if that is known. It ends with a slash."""
    if address := os.environ.get(SITE_VARIABLE):
        if not re.fullmatch(r"https?://[^\s()]+", address):
            raise ValueError(f"{SITE_VARIABLE} is {address!r}, which is no http or https address")
        return address.rstrip("/") + "/"
    if not (name := repository()):
        return None
    owner, project = name.split("/")
    host = f"{owner.lower()}.github.io"
    return f"https://{host}/" if project.lower() == host else f"https://{host}/{project}/"


def relink(notebook: Any, beside: Container[str] = ()) -> None:
    """Point links to other pages at the site, or with no site leave their words alone.

    Those to the files that will lie `beside` the notebook stay as they are.
    """
    site = site_address()

    def moved(link: re.Match[str]) -> str:
        words, page, suffix, anchor = link.groups("")
        if f"{page}.{suffix}" in beside:
            return link[0]
        page = posixpath.normpath(f"notebooks/{page}")
        return f"[{words}]({site}{page}.html{anchor.lower()})" if site else words

    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            cell["source"] = _LINK.sub(moved, source_of(cell))


def seal(notebook: Any) -> None:
    """Keep hints and solutions from Jupyter's search, which shows any cell's source that matches.

    Their text becomes HTML's numbered characters, which look the same once they are unfolded.
    """
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown" and "plain" not in cell["metadata"]:
            plain = source_of(cell)
            if (sealed := _sealed(plain)) != plain:
                cell["source"], cell["metadata"]["plain"] = sealed, plain


def unseal(notebook: Any) -> None:
    """The reverse of `seal`. A cell that has been edited meanwhile keeps its new text."""
    for cell in notebook["cells"]:
        plain = cell["metadata"].pop("plain", None)
        if plain and source_of(cell) == _sealed(plain):
            cell["source"] = plain


def _sealed(source: str) -> str:
    from nbconvert.filters.markdown_mistune import markdown2html_mistune

    def numbered(text: re.Match[str]) -> str:
        return "".join(f"&#{ord(x)};" for x in unescape(text[0]))

    fold = re.fullmatch(rf"(?s)({FOLD.pattern})(.*)</details>\s*", source)
    if not fold or "<details>" in fold[3]:
        return source
    html = re.sub(r"(?<=>)[^<]+", numbered, markdown2html_mistune(fold[3]))
    return f"{fold[1]}{html}</details>"

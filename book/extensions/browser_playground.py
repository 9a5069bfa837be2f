"""Sphinx extension: the playground's menu. The directive's content is the text of "Your own"."""

import inspect
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from sphinx.util.docutils import SphinxDirective

import matmul_book
from browser_pages import placeholder
from in_browser.edited_parts import definitions
from matmul_book.ladder.editing import sources_with_parts
from matmul_book.ladder.versions import ATTENTION_VERSIONS, VERSIONS, AttentionVersion, Version
from matmul_book.layouts.hardware import NEVER_RUN

_FIRST = "v2"  # the simplest version with a ring
_CARDS = "H100", "H200"
_GROUPS = {"v": "The ladder", "a": "Attention", "b": "Blackwell", "p": "The portable ladder"}
Entry = dict[str, Any]


def _entry(name: str, group: str, title: str, source: str, **settings: dict[str, Any]) -> Entry:
    last: dict[str, Entry] = {"Problem": {"seed": 0}, "Estimate": {"card": _CARDS[0]}}
    groups = {x: settings.get(x, {}) | last.get(x, {}) for x in ("Problem", "cfg", "Estimate")}
    entry = {"name": name, "group": group, "title": title, "source": source}
    return entry | {"isRung": bool(settings), "settings": {k: x for k, x in groups.items() if x}}


def _rung(version: Version) -> Entry:
    """The problem is one tile of the result, and long enough for a ring's second lap."""
    cfg = {name: x for name, x in asdict(version.cfg).items() if name != "depth"}
    if isinstance(version, AttentionVersion):
        problem = {"heads": 1, "length": 128, "depth": 128, "causal": 0}
        large = {"heads": 32, "length": 4096}
    else:
        m, n, k = version.cfg.tile_shape
        problem = {"M": m, "N": n, "K": k * (cfg.get("stages", 0) + 2)}
        large = dict.fromkeys("MNK", 4096)
    title = f"{version.name.split('_')[0].upper()}: {version.idea}"
    title += f" ({NEVER_RUN})" if version.never_run else ""
    group, source = _GROUPS[version.name[0]], inspect.getsource(version.module)
    entry = _entry(version.name, group, title, source, Problem=problem, cfg=cfg, Estimate=large)
    if version.never_run:  # so there is nothing to base an estimate on
        del entry["settings"]["Estimate"]
    return entry


def _projects() -> Iterator[Entry]:
    for found in iter_modules([str(Path(matmul_book.__file__).with_name("projects"))]):
        module = import_module(f"matmul_book.projects.{found.name}")
        if hasattr(module, "inputs"):
            title = str(module.__doc__).splitlines()[0].partition(":")[0].rstrip(".")
            yield _entry(found.name, "Projects", title, inspect.getsource(module))


class Playground(SphinxDirective):
    has_content = True

    def run(self) -> list[Any]:
        self.env.note_reread()  # Sphinx does not know that the page has the package's source
        own = _entry("own", "From scratch", "Your own", "\n".join([*self.content, ""]))
        entries = [own, *map(_rung, (VERSIONS | ATTENTION_VERSIONS).values()), *_projects()]
        sources = sources_with_parts()
        parts = {
            x.name: "\n".join(sources[x.module].splitlines()[x.lines]) for x in definitions(sources)
        }
        data = {"entries": entries, "parts": parts, "cards": _CARDS, "first": _FIRST}
        return [placeholder("mb-playground", data)]


def setup(app: Any) -> dict[str, bool]:
    app.add_directive("playground", Playground)
    return {"parallel_read_safe": True}

"""`edit`: a version with one piece of its source replaced, and the files left as they are."""

import ast
import builtins
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from matmul_book import parts
from matmul_book.ladder.versions import Version, configure

_serial = itertools.count(1)
_MOST_TEXTS = 256  # an edit leaves all but one as they were, so what is made of each is kept
_parsed = lru_cache(maxsize=_MOST_TEXTS)(ast.parse)


def edit(version: str | Version, old: str, new: str) -> Version:
    """A copy of `version` in which the text `old` reads `new`: for trying ideas, and mistakes.

    `old` must occur once in the version's own file or, failing that, once in the nearest parts
    that have it: those that the file imports, then those that they import, and so on. Where it
    occurs more often, the functions and classes that the version does not use are passed over.
    The result goes wherever a version can, and can be edited again.
    """
    chosen = configure(version)
    if not (isinstance(old, str) and isinstance(new, str) and old):
        raise TypeError("old and new must be strings, and old cannot be empty")
    sources = sources_of(chosen)
    levels = _by_distance(chosen.module.__name__, sources)
    holders = next(filter(None, ([n for n in level if old in sources[n]] for level in levels)), [])
    places = [(n, x.start()) for n in holders for x in re.finditer(re.escape(old), sources[n])]
    if len(places) > 1:
        unused = _unused(chosen.module.__name__, sources)
        places = [
            (n, at) for n, at in places if sources[n].count("\n", 0, at) + 1 not in unused[n]
        ] or places
    if len(places) != 1:
        raise ValueError(
            f"{old!r} occurs {len(places)} times in {chosen.name} and its parts, "
            "and must occur once"
        )
    ((name, at),) = places
    text = sources[name][:at] + new + sources[name][at + len(old) :]
    return with_sources(chosen, sources | {name: text})


def _unused(own: str, sources: dict[str, str]) -> dict[str, set[int]]:
    """For each module, the lines of the functions and classes that the version never mentions."""
    trees = {name: _parsed(text) for name, text in sources.items()}
    left = [
        (name, node)
        for name, tree in trees.items()
        for node in tree.body
        if name != own and isinstance(node, ast.FunctionDef | ast.ClassDef)
    ]
    reached: list[ast.AST] = [trees[own]]
    while reached:
        names = {x.id for node in reached for x in ast.walk(node) if isinstance(x, ast.Name)}
        reached = [node for _, node in left if node.name in names]
        left = [(name, node) for name, node in left if node.name not in names]
    lines: dict[str, set[int]] = {name: set() for name in sources}
    for name, node in left:
        lines[name].update(range(node.lineno, (node.end_lineno or 0) + 1))
    return lines


def _by_distance(own: str, sources: dict[str, str]) -> Iterator[set[str]]:
    """The version's module; the parts that it imports; those that they import; the rest."""
    level, rest = {own}, set(sources) - {own}
    while level:
        yield level
        level = {module for name in level for module in _imports(sources[name])} & rest
        rest -= level
    yield rest


def _imports(text: str) -> Iterator[str]:
    for node in _parsed(text).body:
        if isinstance(node, ast.ImportFrom) and node.module == parts.__name__:
            for alias in node.names:
                yield getattr(getattr(parts, alias.name, None), "__module__", "")
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module


def sources_of(version: Version) -> dict[str, str]:
    """The text of the version's file and of each module of parts, by module name."""
    if edited := vars(version.module).get("__sources__"):
        return dict(edited)
    return sources_with_parts(version.module)


def sources_with_parts(*modules: ModuleType) -> dict[str, str]:
    of_parts = [m for name, m in sys.modules.items() if name.startswith(parts.__name__)]
    return {module.__name__: inspect.getsource(module) for module in (*modules, *of_parts)}


def loader(sources: dict[str, str]) -> Callable[[str], ModuleType]:
    """Makes modules from these texts, by name. They import only one another's copies."""
    copies: dict[str, ModuleType] = {}

    def load(name: str) -> ModuleType:
        if name not in copies:
            code = _compiled(name, text := sources[name])
            path = code.co_filename
            linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
            module = copies[name] = ModuleType(name)
            vars(module).update(__file__=path, __builtins__=scope, __sources__=sources)
            exec(code, vars(module))
        return copies[name]

    def import_copy(name: str, *args: Any, **kwargs: Any) -> ModuleType:
        return load(name) if name in sources else builtins.__import__(name, *args, **kwargs)

    scope = vars(builtins) | {"__import__": import_copy}
    return load


@lru_cache(maxsize=_MOST_TEXTS)
def _compiled(name: str, text: str) -> CodeType:
    """Each text has a folder of its own, which exists in linecache alone."""
    folder = Path(__file__).parent.with_name(f"edit-{next(_serial)}")
    return compile(text, folder / f"{name.rpartition('.')[2]}.py", "exec")


def with_sources(version: Version, sources: dict[str, str]) -> Version:
    """`version`, rebuilt from these texts."""
    load = loader(sources)
    parameters = getattr(load(parts.__name__), type(version.cfg).__name__)
    chosen = {
        f.name: x for f in fields(version.cfg) if (x := getattr(version.cfg, f.name)) != f.default
    }
    cfg = parameters(**chosen)  # the rest take their defaults, which may have been edited
    return replace(version, module=load(version.module.__name__), cfg=cfg)

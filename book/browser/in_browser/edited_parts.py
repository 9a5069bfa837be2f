"""The package's parts, with the reader's texts in place of some of their functions and classes."""

import ast
import inspect
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import matmul_book as mb
from matmul_book import parts
from matmul_book.ladder.editing import loader, sources_with_parts


class Definition(NamedTuple):
    name: str
    module: str
    lines: slice


def definitions(sources: dict[str, str]) -> Iterator[Definition]:
    """What can be opened. A name that an earlier module has taken is given its own module's too."""
    seen = set()
    for module, source in sorted(sources.items()):
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                file = module.rpartition(".")[2]
                first = min(x.lineno for x in (node, *node.decorator_list))
                name = f"{file}.{node.name}" if node.name in seen else node.name
                seen.add(node.name)
                yield Definition(name, module, slice(first - 1, node.end_lineno))


class EditedParts:
    def __init__(self, texts: dict[str, str]) -> None:
        self._texts, self._places = texts, dict[tuple[str, int], str]()
        sources = sources_with_parts() if texts else {}
        found = {x.name: x for x in definitions(sources)}
        if unknown := sorted(texts.keys() - found.keys()):
            raise ValueError(f"this edition of the book has no part called {unknown[0]}")
        for module in {found[name].module for name in texts}:
            old, new, done = sources[module].splitlines(), list[str](), 0
            for name, _, lines in (x for x in found.values() if x.module == module):
                if name in texts:
                    new += old[done : lines.start]
                    for number, line in enumerate(texts[name].split("\n"), 1):
                        new.append(line)
                        self._places[module.rpartition(".")[2], len(new)] = f"{name}:{number}"
                    done = lines.stop
            sources[module] = "\n".join([*new, *old[done:], ""])
        self._load = loader(sources)

    def scope(self) -> dict[str, Any]:
        """Globals for a text whose imports are to get these parts."""
        if not self._texts:
            return {}
        for name, text in self._texts.items():
            ast.parse(text, name)  # so that a mistake of syntax is told by the editor's lines
        copy, package = self._load(parts.__name__), ModuleType(mb.__name__)
        builtins = vars(copy)["__builtins__"]

        def importing(name: str, *args: Any) -> ModuleType:
            found = builtins["__import__"](name, *args)
            names_package = name == parts.__name__ and not args[2]  # import matmul_book.parts
            if found is not mb and not names_package:
                return found
            vars(package).update(vars(mb), parts=copy)
            return package

        return {"__builtins__": builtins | {"__import__": importing}}

    def twin_of(self, cfg: Any) -> Any:
        """The class of a version's parameters, as these parts have it."""
        module = self._load(type(cfg).__module__) if self._texts else inspect.getmodule(cfg)
        return getattr(module, type(cfg).__name__)

    def renumbered(self, message: str) -> str:
        """With `store_staged:12`, a line of that editor, in place of `epilogues.py:57`."""
        return re.sub(
            r"\b(\w+)\.py:(\d+)", lambda x: self._places.get((x[1], int(x[2])), x[0]), message
        )

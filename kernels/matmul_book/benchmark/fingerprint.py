"""A digest of the code that decides a version's speed, to tell when its results are out of date."""

import ast
import hashlib
from pathlib import Path
from typing import Any

from matmul_book import parts
from matmul_book.ladder.versions import VERSIONS

PACKAGE = Path(__file__).parent.parent

_COMPILER = ("gpu/compile.py", "gpu/bfloat16.py")
_COMPILER_OF_PARTS = ("gpu/emit.py", "gpu/symbols.py", "gpu/lower.py")


def fingerprint(version: str, package: Path = PACKAGE) -> str:
    """Of the version's file, all that it imports, and the compiler.

    Comments, docstrings, annotations, error messages and the simulator's models don't count.
    """
    chosen = VERSIONS[version]
    trees: dict[Path, ast.Module] = {}

    def visit(module: str) -> None:
        path = package.joinpath(*module.split(".")[1:]).with_suffix(".py")
        if module.startswith("matmul_book.") and path.is_file() and path not in trees:
            trees[path] = _parse(path)
            for node in trees[path].body:
                if isinstance(node, ast.ImportFrom) and node.module == parts.__name__:
                    for name in node.names:
                        visit(getattr(parts, name.name).__module__)
                elif isinstance(node, ast.ImportFrom) and node.module:
                    visit(node.module)

    if chosen.uses_tma:
        visit(chosen.module.__name__)
    own = f"ladder/{chosen.module.__name__.rpartition('.')[2]}.py"
    for name in own, *_COMPILER, *(_COMPILER_OF_PARTS if chosen.uses_tma else ()):
        trees[package / name] = _parse(package / name)
    trees.pop(package / "ptx/machine.py", None)  # it describes the simulator
    essence = chosen, [_essence(trees[path]) for path in sorted(trees)]
    return hashlib.sha256(repr(essence).encode()).hexdigest()[:16]


def _parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def _essence(node: Any) -> Any:
    """The syntax tree as nested tuples that are the same on every version of Python."""
    if isinstance(node, list):
        return tuple(essence for item in node if (essence := _essence(item)) != ())
    if not isinstance(node, ast.AST):
        return () if node is None else repr(node)
    if isinstance(node, ast.Raise | ast.Import | ast.ImportFrom):
        return ()
    if isinstance(node, ast.Expr | ast.FormattedValue) and isinstance(node.value, ast.Constant):
        return ()
    if isinstance(node, ast.JoinedStr):
        return ast.unparse(node).replace("'", '"')
    ignored = {"annotation", "returns", "kind"}
    if isinstance(node, ast.FunctionDef) and "instruction(" in "".join(
        map(ast.unparse, node.decorator_list)
    ):
        ignored.add("body")
    fields = [value for name, value in ast.iter_fields(node) if name not in ignored]
    return type(node).__name__, _essence(fields)

"""A digest of the code that decides a version's speed, to tell when its results are out of date."""

import ast
import hashlib
from pathlib import Path
from typing import Any

from matmul_book.ladder.versions import VERSIONS

PACKAGE = Path(__file__).parent.parent

_FOR_ALL = ("gpu/compile.py", "gpu/bfloat16.py", "parts/tiling.py")
_FOR_TENSOR_CORES = ("parts/*.py", "layouts/*.py", "ptx/*.py", "gpu/emit.py", "gpu/symbols.py")


def fingerprint(version: str, package: Path = PACKAGE) -> str:
    """Comments, docstrings, annotations, error messages and the simulator's models don't count."""
    chosen = VERSIONS[version]
    own = f"ladder/{chosen.module.__name__.rpartition('.')[2]}.py"
    patterns = (own, *_FOR_ALL, *(_FOR_TENSOR_CORES if chosen.uses_tma else ()))
    digest = hashlib.sha256(repr(chosen).encode())
    for path in sorted({path for pattern in patterns for path in package.glob(pattern)}):
        digest.update(repr(_essence(ast.parse(path.read_text(encoding="utf-8")))).encode())
    return digest.hexdigest()[:16]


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

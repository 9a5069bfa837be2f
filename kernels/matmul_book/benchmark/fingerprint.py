"""Digests of what a measurement runs, to tell when its results are out of date.

A digest covers each kernel's PTX, the assembler's options, and the launch as the driver gets it.
That takes a compiler and a few minutes, so the present digests are kept in `fingerprints.json`,
which `make fingerprints` rewrites and a test checks. Pages compare that file with the results.
"""

import ast
import hashlib
import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from matmul_book.benchmark.cases import Bare, Case
from matmul_book.benchmark.files import PACKAGE
from matmul_book.gpu.probe import compiler_version

PRESENT = Path(__file__).with_name("fingerprints.json")
TUNED = "tuned"  # the default path, which is `version=None`
SUITE = "suite"  # the same, on the suite's shapes

Run = Case | Bare | str  # a string is a file of the package: the host's code, or a twin of V1


def fingerprint(runs: Iterable[Run]) -> str:
    """Compile all that these runs launch, and digest it."""
    from matmul_book.gpu.launch import launch_facts

    facts = [
        _code_in(PACKAGE / run)
        if isinstance(run, str)
        else [launch_facts(launch, run.arch) for launch in run.launches()]
        for run in runs
    ]
    return digest(facts)


def _code_in(path: Path) -> Any:
    """A file of Python or of C++, less its comments."""
    text = path.read_text("utf-8")
    return essence(ast.parse(text)) if path.suffix == ".py" else re.sub("//.*", "", text).split()


def digest(facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


@cache
def present() -> dict[str, Any]:
    """The `fingerprints` of the code as it is, by name, and the `compiler` that gave them."""
    return json.loads(PRESENT.read_bytes())


def is_current(name: str, recorded: str) -> bool:
    return bool(present()["fingerprints"].get(name) == recorded)


def stamp(name: str, runs: Iterable[Run]) -> str:
    """The digest to save with new results.

    Another compiler makes other PTX from the same code, so there the present digest stands for it.
    """
    if compiler_version() == present()["compiler"]:
        return fingerprint(runs)
    return str(present()["fingerprints"][name])


def essence(node: Any) -> Any:
    """A syntax tree without comments, annotations and messages, alike on every Python."""
    if isinstance(node, list):
        return [kept for item in node if (kept := essence(item))]
    if not isinstance(node, ast.AST):
        return None if node is None else repr(node)
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or isinstance(node, ast.Raise | ast.Import | ast.ImportFrom | ast.JoinedStr):
        return None
    fields = [
        x for name, x in ast.iter_fields(node) if name not in ("annotation", "returns", "kind")
    ]
    return [type(node).__name__, essence(fields)]

"""A reference page as plain Markdown, for JupyterLab, which cannot fill in Sphinx's directives."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from html import escape
from pkgutil import resolve_name
from typing import Any

from matmul_book import figures
from matmul_book.benchmark import results
from matmul_book.benchmark.result_tables import TABLES, recorded_table

DIRECTIVE = re.compile(r"(?ms)^```\{([\w-]+)\} *([^\n]*)\n(.*?)^```$")
_AUTODOC = re.compile(r"(?m)^\.\. (\w+):: ([\w.]+)(\(.*\))?((?:\n +.+)*)")
_SECTION = re.compile(r"(?m)^(Args|Attributes|Raises|Returns):\n((?:    .*\n?)+)")
_DEFINES = re.compile(r"@(instruction|mark|part)\b")
_ISSUERS = {32: "a whole warp", 128: "a whole warpgroup"}


def filled(page: str) -> str:
    module = ""

    def fill(directive: re.Match[str]) -> str:
        nonlocal module
        kind, argument, body = directive.groups()
        if kind == "instructions":
            return instructions(argument)
        if kind == "recorded":
            return _recorded(argument)
        if kind != "eval-rst":
            return "*This part works only on the book's site.*"
        entries: list[str] = []
        for what, name, signature, options in _AUTODOC.findall(body):
            module = name if what in ("currentmodule", "automodule") else module
            if what != "currentmodule":
                value = _resolved(name if name.startswith("matmul_book") else f"{module}.{name}")
                entries += _entries(name.removeprefix("matmul_book."), value, signature, options)
        return "\n\n".join(entries)

    return DIRECTIVE.sub(fill, page)


def _recorded(name: str) -> str:
    if name not in TABLES:
        return getattr(figures, name)()._repr_html_()
    table, shown = recorded_table(name)
    cards = results.recorded()
    stale = {x: None for card in shown for x in cards[card].outdated() if x in shown[card]}
    return f"**{results.stale_warning(list(stale))}**\n\n{table}" if stale else table


def _resolved(path: str) -> Any:
    try:
        return resolve_name(path)
    except ImportError:  # matmul_book.nn with no PyTorch
        return None


def _entries(name: str, value: Any, signature: str = "", options: str = "") -> Iterator[str]:
    """What Sphinx's autodoc shows: a signature, a docstring, and the members that are asked for."""
    if not inspect.ismodule(value):
        if callable(value) and not signature and not _is_error(value):
            parameters = inspect.signature(value).parameters.values()
            bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
            signature = str(inspect.Signature(bare))
        yield f"**`{name}{signature}`**"
    if text := _SECTION.sub(_as_list, inspect.getdoc(value) or "" if value else ""):
        yield textwrap.indent(text, "> ", lambda _: True)
    if asked := re.search(r":members:([^:]*)", options):
        inherited = dir(value) if ":inherited-members:" in options else vars(value)
        for member in re.findall(r"\w+", asked[1]) or getattr(value, "__all__", inherited):
            found = getattr(value, member, None)
            if _is_documented(member, found, value):
                yield from _entries(f"{name}.{member}", found)


def _is_error(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


def _is_documented(name: str, value: Any, owner: Any) -> bool:
    function = getattr(value, "fget", None) or getattr(value, "func", value)
    home = owner.__name__ if inspect.ismodule(owner) else "matmul_book"
    is_ours = callable(function) and str(getattr(function, "__module__", "")).startswith(home)
    return is_ours and name[0] != "_" and ":meta private:" not in (function.__doc__ or "")


def _as_list(section: re.Match[str]) -> str:
    return f"{section[1]}:\n\n" + re.sub(r"(?m)^(?=\S)", "- ", textwrap.dedent(section[2]))


def instructions(family: str) -> str:
    """A module of `matmul_book.ptx`, with one folded row for each function."""
    module = importlib.import_module(f"matmul_book.ptx.{family}")
    sources = {
        name: inspect.getsource(value)
        for name, value in vars(module).items()
        if callable(value)
        and inspect.isfunction(inspect.unwrap(value))
        and value.__module__ == module.__name__
    }
    found = [inspect.getdoc(module) or ""]
    for name, source in sources.items():
        if not name.startswith("_") and _DEFINES.search(source):
            helpers = [
                helper
                for private, helper in sources.items()
                if private.startswith("_") and re.search(rf"\b{private}\b", source)
            ]
            function, summary = getattr(module, name), _summary(source)
            found += [
                f'<details class="mb-instruction" id="{family}.{name}"><summary><b>{name}</b> '
                f"<i>{escape(_opcode(function))}</i> <span>{summary}</span></summary>",
                _facts(function),
                "```python\n" + "\n\n".join([source, *helpers]) + "```",
                "</details>",
            ]
    return "\n\n".join(found)


def _summary(source: str) -> str:
    """A function that makes an instruction may leave the telling to that instruction."""
    functions = (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef))
    text = next(filter(None, map(ast.get_docstring, functions)), "").partition("\n\n")[0]
    return re.sub("`(.+?)`", r"<code>\1</code>", escape(text))


def _facts(function: Any) -> str:
    if not (spec := getattr(function, "instruction", None)):
        return ""
    who = _ISSUERS.get(spec.together, f"{spec.together} threads")
    issued = f"Issued by {who if spec.together > 1 else 'one thread'}."
    needs = f"Only on `{spec.needs}`." if spec.needs.specific else f"From `{spec.needs}` on."
    return f"{issued} {needs}"


def _opcode(function: Any) -> str:
    """For a single PTX instruction, its name without the operands."""
    text = spec.text if (spec := getattr(function, "instruction", None)) else ""
    return re.split("[ ;]", text)[0] if text.count(";") == 1 else ""

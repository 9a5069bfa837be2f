"""Takes a faulty kernel, reads the fix that its diagnosis gives, follows it, and runs it again."""

import ast
import inspect
import linecache
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

import matmul_book as mb
from matmul_book.errors import described
from matmul_book.simulator import machine

X = np.arange(1, 129, dtype=np.float32)


def kernel_from(source, scope):
    """The function that the source defines, as if in a notebook's cell."""
    name, made = f"<ipython-{hash(source)}>", {}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope, made)
    return cuda.jit(*made.values())


def fix_given(launch, **options):
    with pytest.raises(Exception, match="\nFix: ") as caught:
        mb.simulate(launch, **options)
    return described(mb.KernelError(caught.value)).partition("\nFix: ")[2]


def require_words(fix, words):
    """`~` stands for anything."""
    rest = fix
    for piece in words.split("~"):
        assert piece in rest, f"{piece!r} is not in: {fix}"
        rest = rest.partition(piece)[2]


class Case(NamedTuple):
    """A kernel of `(out, x)`, where x is `X`. In the `words`, cell:1 is the line of its `def`."""

    function: Callable[..., None]
    words: str
    cures: list[dict]  # for each fix that the words offer: old text and new, or changed options
    want: object  # how `out` must begin, once mended
    options: dict  # those of the launch, `arch`, and `more`, which makes more arguments

    def launch(self, cure):
        """The launch, and the architecture to run it on."""
        source = textwrap.dedent(inspect.getsource(self.function))
        source = source[source.index(f"def {self.function.__name__}") :]
        options = {"grid": 1, "block": 64, "more": tuple, "arch": None} | self.options
        for old, new in cure.items():
            if old in self.options:
                options[old] = new
            else:
                assert old in source, old
                source = source.replace(old, new)
        grid, block, more, arch = map(options.pop, ("grid", "block", "more", "arch"))
        kernel, args = kernel_from(source, self.function.__globals__), (0 * X, X.copy(), *more())
        return mb.Launch(kernel, grid, block, args, **options), arch

    def follow(self):
        for seed in range(2):
            launch, arch = self.launch({})
            require_words(fix_given(launch, arch=arch, seed=seed), self.words)
        for seed, (launch, arch) in enumerate(map(self.launch, self.cures)):
            mb.simulate(launch, arch=arch, seed=seed)
            np.testing.assert_array_equal(launch.args[0][: len(self.want)], self.want)


class Cases(dict):
    def __call__(self, words, *cures, want, **options):
        def note(function):
            assert cures
            self[function.__name__] = Case(function, words, list(cures), want, options)

        return note


def all_advice():
    """Each piece of advice in the machine's source, by its place, with … for what is filled in."""
    for path in sorted(Path(machine.__file__).parent.glob("*.py")):
        tree = ast.parse(path.read_text("utf-8"))
        for holder in _holders(tree, path.stem):
            for node in _strings(holder):
                pieces = node.values if isinstance(node, ast.JoinedStr) else [node]
                texts = [x.value for x in pieces if isinstance(x, ast.Constant)]
                if any(len(text.split()) > 4 for text in texts):
                    yield f"{path.name}:{node.lineno}", "…".join(texts)


def _holders(tree, module):
    """The expressions that a fix comes from."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.search(r"\b(fail|refuse)$", ast.unparse(node.func)):
            yield from node.args[-1:]
        elif isinstance(node, ast.Assign | ast.AugAssign):
            name = ast.unparse(node).partition(" ")[0]
            if name in ("fix", "instead") or name.isupper() or module == "advice":
                yield node.value
        elif isinstance(node, ast.FunctionDef) and (module == "advice" or "explain" in node.name):
            for result in (x.value for x in ast.walk(node) if isinstance(x, ast.Return)):
                yield from result.elts[-1:] if isinstance(result, ast.Tuple) else [result]


def _strings(node):
    if isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str):
        yield node
    elif node:
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)

"""A part's `if` is compiled from its source, which must be the source of the code that runs."""

import runpy

import pytest

pytestmark = pytest.mark.compiler

SOURCE = """
def outer(n):
    def inner(x):
        return sum(x + n for _ in (1, 2)) if x > 0 else {}
    return inner
"""


@pytest.mark.parametrize(("then", "used"), [("x + 1", True), ("x - 1", False), ("x + 22", False)])
def test_a_file_edited_since_its_import_is_not_used(then, used, tmp_path):
    from matmul_book.gpu.compiler.tracing.branches import _rewritten_code, with_branches

    (path := tmp_path / "reader.py").write_text(SOURCE.format("x + 1"))
    function = runpy.run_path(str(path))["outer"](3)
    path.write_text(SOURCE.format(then))
    _rewritten_code.cache_clear()
    assert bool(_rewritten_code(function.__code__)) == used
    assert with_branches(function)(-5) == -4

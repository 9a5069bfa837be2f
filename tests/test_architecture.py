"""Imports run one way, and only gpu/ knows the compiler's insides."""

import ast
import subprocess
import sys
from functools import cache

import pytest

from support import ROOT

PACKAGE = ROOT / "kernels" / "matmul_book"
BELOW_CALLS = {"layouts", "ptx", "errors", "ladder", "general", "gpu", "simulator"}
CALLS = BELOW_CALLS | {"parts", "dispatch", "running"}
MEASURING = CALLS | {"checking", "show", "benchmark"}
FOR_READERS = MEASURING | {"figures", "exercises"}
# For each folder and each loose module, what it may import beside itself.
MAY_IMPORT = {
    "layouts": set(),
    "errors": {"layouts"},
    "ptx": {"layouts"},
    "parts": {"layouts", "ptx"},
    "ladder": {"layouts", "parts"},
    "general": {"layouts", "ptx", "parts"},
    "gpu": {"layouts", "ptx", "errors"},
    "simulator": {"layouts", "ptx", "errors"},
    "dispatch": BELOW_CALLS,
    "running": BELOW_CALLS | {"dispatch"},
    "nn": CALLS,
    "checking": CALLS,
    "show": CALLS,
    "benchmark": MEASURING,
    "figures": MEASURING,
    "exercises": FOR_READERS | {"projects"},
    "projects": {"layouts", "ptx", "parts"},
    "commands": FOR_READERS,
    "authoring": FOR_READERS | {"commands", "nn", "projects"},
    "__init__": FOR_READERS,
    "__main__": FOR_READERS,
}


@cache
def imports_in(path):
    """With what is taken from each module, since that may be a module too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {x.name for x in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            ours = node.module.startswith("matmul_book")
            found |= {f"{node.module}.{x.name}" if ours else node.module for x in node.names}
    return found


def imports(paths):
    return {name for path in paths for name in imports_in(path)}


def inside(package, names):
    return {
        x.removeprefix(f"{package}.").split(".")[0] for x in names if x.startswith(f"{package}.")
    }


def test_every_folder_has_a_rule():
    tops = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert tops == set(MAY_IMPORT)


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it(name):
    names = imports([*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/**/*.py")])
    assert names
    assert inside("matmul_book", names) - {name} <= MAY_IMPORT[name]


def test_the_simulators_machine_needs_nothing_of_its_language():
    joints = {"run", "workspace"}  # these start the one on the other
    below = [path for path in PACKAGE.glob("simulator/*.py") if path.stem not in joints]
    ours = inside(
        "matmul_book.simulator", imports([*below, *PACKAGE.glob("simulator/machine/*.py")])
    )
    assert "machine" in ours
    assert not ours & {"language", *joints}


def test_numbas_internals_stay_in_gpu():
    names = imports(path for path in PACKAGE.rglob("*.py") if PACKAGE / "gpu" not in path.parents)
    assert {name for name in names if name.startswith(("numba", "llvmlite", "cuda"))} == {"numba"}


def test_few_modules_lie_loose_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


@pytest.mark.not_quick
def test_the_command_line_loads_only_the_command_that_runs():
    script = "import sys, matmul_book.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert inside("matmul_book", loaded) & {"authoring", "commands", "__main__"} == {"__main__"}


@pytest.mark.not_quick
def test_only_nn_needs_pytorch():
    script = (
        "import sys, matmul_book; print('torch' in sys.modules); sys.modules['torch'] = None; "
        "from matmul_book import nn"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "False"
    assert "matmul_book.nn needs PyTorch: run " in done.stderr
    assert "--torch-backend auto torch" in done.stderr, "the build must suit the driver"

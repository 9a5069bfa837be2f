"""`record`: everything in the book that needs a GPU, in one command."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from matmul_book import backends
from matmul_book.benchmark.bench import bench
from matmul_book.benchmark.results import RECORDED
from matmul_book.benchmark.studies import STUDIES
from matmul_book.benchmark.tables import problem_table, with_headline
from matmul_book.checkout import find_checkout
from matmul_book.errors import Unavailable
from matmul_book.layouts.hardware import HOPPER

_NEEDS = ("pytest", "xdist", "nbval", "nbclient", "ipykernel", "torch")


STEPS = ("tests", "results", "notebooks")


def record(steps: Sequence[str] = STEPS) -> None:
    """GPU tests; the benchmark and the studies; the notebooks executed in place, then nbval."""
    root = find_checkout()
    gpu = backends.gpu_with(HOPPER)
    if missing := [name for name in _NEEDS if not importlib.util.find_spec(name)]:
        raise Unavailable(
            f"record needs {', '.join(missing)}; pip install -r requirements.txt torch"
        )
    if "tests" in steps:
        _pytest(root, "GPU tests", "tests", "-m", "gpu", "-n", str(min(8, os.cpu_count() or 1)))
    if "results" in steps:
        print("\n== Benchmark", flush=True)
        results = bench(each=lambda measurements: print(problem_table(measurements), flush=True))
        for study in STUDIES:
            print(f"study: {study.__name__}", flush=True)
            results.studies[study.__name__] = study()
        results.save(root / RECORDED, replace=True)
        readme = root / "README.md"
        readme.write_text(with_headline(readme.read_text("utf-8"), results), "utf-8")
    if "notebooks" in steps:
        print("\n== Notebooks", flush=True)
        for path in sorted((root / "notebooks").glob("*.ipynb")):
            print(path.name, flush=True)
            execute_in_place(path)
        _pytest(root, "nbval", "notebooks", "--nbval")  # in parallel, kernels race for ports
    print(f"\nRecorded on the {gpu.name}. Review what changed with git diff, and commit it.")


def _pytest(root: Path, title: str, *arguments: str) -> None:
    print(f"\n== {title}", flush=True)
    if subprocess.run([sys.executable, "-m", "pytest", "-q", *arguments], cwd=root).returncode:
        raise RuntimeError(f"{title} failed, so the recording stopped there")


def execute_in_place(path: Path) -> None:
    """Run a notebook and save its outputs. If a cell fails, the file stays as it was."""
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)  # type: ignore[no-untyped-call]
    resources = {"metadata": {"path": str(path.parent)}}
    client = NotebookClient(notebook, timeout=600, record_timing=False, resources=resources)
    client.coalesce_streams = True
    client.execute(env=os.environ | {"TQDM_DISABLE": "1"})
    draft = path.with_name(f".{path.name}")
    nbformat.write(notebook, draft)  # type: ignore[no-untyped-call]
    draft.replace(path)

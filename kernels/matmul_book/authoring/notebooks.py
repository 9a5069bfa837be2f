"""Runs the book's notebooks, several at a time.

Only a GPU can give a `timing` cell its output. So the cell carries a *stamp* of the code and the
kernels that gave it, and the output is kept for as long as the cell's code stays the same.
"""

import ast
import copy
import json
import os
import re
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matmul_book.authoring import conventions, readme, workers
from matmul_book.benchmark import fingerprint
from matmul_book.benchmark.files import find_checkout, in_checkout, write_json, write_whole
from matmul_book.commands.chapters import EXERCISES
from matmul_book.commands.lab import DIGESTS, digest_of_cells, read_notebook
from matmul_book.gpu.probe import require_compiler
from matmul_book.ladder.versions import VERSIONS

_CELL_SECONDS = 600
_WAKE = "__import__('matmul_book.benchmark.timing').benchmark.timing.wake()"
_vouching = threading.Lock()


class Card:
    """A lock that many cells can share, and that a timing cell holds alone.

    Timing cells wait until nothing else runs, and then all have their turns before the rest go on.
    Going first would hold every notebook up behind each long cell.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharers = self._waiting = 0
        self._held = False

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._sharers or not (self._held or self._waiting))
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._waiting += 1
            self._changed.wait_for(lambda: not (self._sharers or self._held))
            self._waiting, self._held = self._waiting - 1, True
        try:
            yield
        finally:
            with self._changed:
                self._held = False
                self._changed.notify_all()


def execute(
    notebook: Any,
    folder: Path,
    card: Card | None = None,
    variables: Mapping[str, str] | None = None,
    keep: Collection[int] = (),
) -> Any:
    """A copy of a notebook with fresh outputs, except in the cells whose numbers are in `keep`.

    Notebooks that share a `card` time nothing while another runs.
    """
    from nbclient import NotebookClient

    notebook, timed = copy.deepcopy(notebook), _timing_cells(notebook)
    lock = card or Card()

    class Client(NotebookClient):
        async def async_execute_cell(
            self, cell: Any, cell_index: int, *args: Any, **kw: Any
        ) -> Any:
            if cell_index in keep:
                return cell
            if card and cell_index in timed[:1]:
                with lock.shared():  # slow imports, which need not hold the others up
                    assert self.kc
                    await self.async_wait_for_reply(self.kc.execute(_WAKE, silent=True))
            with lock.alone() if cell_index in timed else lock.shared():
                return await super().async_execute_cell(cell, cell_index, *args, **kw)

    resources = {"metadata": {"path": str(folder)}}
    client = Client(notebook, timeout=_CELL_SECONDS, record_timing=False, resources=resources)
    client.coalesce_streams = True
    with tempfile.TemporaryDirectory() as sockets:
        if os.name == "posix":  # sockets in a folder of its own, so there are no ports to race for
            client.config.KernelManager.update(transport="ipc", ip=str(Path(sockets, "kernel")))
        client.execute(env=os.environ | {"TQDM_DISABLE": "1"} | dict(variables or {}))
    notebook.metadata["ran"] = code_digest(notebook)
    for count, cell in enumerate(_code_cells(notebook), 1):
        for counted in cell, *(x for x in cell.outputs if "execution_count" in x):
            counted.execution_count = count  # as if the cells that were kept had run too
    return notebook


def chapters(root: Path) -> list[Path]:
    """Those in the book's contents, and no other notebook that lies beside them."""
    names = re.findall(r"file: (notebooks/\w+)", (root / "_toc.yml").read_text("utf-8"))
    return [root / f"{name}.ipynb" for name in names]


def refresh(path: Path, card: Card | None = None) -> bool:
    """Run a notebook, and save it if its code or an output has changed. If a cell fails, it stays.

    Its first cell then says where this run's kernels ran. Timing cells name their own card, and
    keep their outputs unless there is a `card` to run them on.
    """
    before = read_notebook(path)
    unconventional = conventions.apply(before)
    keep = [i for i in _timing_cells(before) if before.cells[i].outputs and not card]
    for cell in (before.cells[i] for i in keep):
        if cell.metadata.get("stamp", {}).get("code") != stamp(cell.source)["code"]:
            raise ValueError(
                f"a timing cell has changed since its output was recorded:\n{cell.source}\n"
                "Run `record --steps notebooks` on a Hopper GPU, or clear that cell's output"
            )
    after = execute(before, path.parent, card, keep=keep)
    for i in _timing_cells(after) if card else ():
        after.cells[i].metadata["stamp"] = stamp(after.cells[i].source)
    same = after.metadata.ran == before.metadata.get("ran") and _outputs(after) == _outputs(before)
    changed = bool(card) or unconventional or not same
    _vouch_for(path.resolve(), _save(path, before, after) if changed else before)
    return changed


def _save(path: Path, before: Any, after: Any) -> Any:
    """Put a run's code cells in the file as it is now, since it may have been edited meanwhile."""
    import nbformat

    def code(notebook: Any) -> list[Any]:
        return [(x.source, x.metadata, x.outputs) for x in _code_cells(notebook)]

    conventions.apply(now := read_notebook(path))
    if code(now) != code(before):
        raise RuntimeError("its code cells were edited while it ran, so run it again")
    fresh = iter(_code_cells(after))
    now.cells = [next(fresh) if cell.cell_type == "code" else cell for cell in now.cells]
    now.metadata.update({x: after.metadata[x] for x in ("language_info", "ran")})
    write_whole(path, f"{nbformat.writes(now)}\n".encode())  # type: ignore[no-untyped-call]
    return now


def _vouch_for(path: Path, notebook: Any) -> None:
    """Note a chapter's digest, by which `lab` knows it, and its exercises, which `grade` marks."""
    root = path.parent.parent
    for listing, entry in (DIGESTS, digest_of_cells), (EXERCISES, conventions.exercises_of):
        if (file := in_checkout(root, listing)).exists() and path in chapters(root):
            with _vouching:
                known = json.loads(file.read_bytes()) | {path.name: entry(notebook)}
                write_json(file, {x.name: known.get(x.name) for x in chapters(root)})


def refresh_all(notebooks: Sequence[Path] = ()) -> None:
    """`refresh` each, whichever fails. The default is every chapter, and the README's figure."""
    require_compiler()  # or the cells that show its output would lose that
    if not notebooks:
        readme.refresh_picture(root := find_checkout())
        notebooks = chapters(root)
    failed = []
    with ThreadPoolExecutor(workers.cores()) as pool:
        for path, future in [(path, pool.submit(refresh, path)) for path in notebooks]:
            if error := future.exception():
                failed.append(path.name)
            print(f"{path.name}: {error or ('refreshed' if future.result() else 'unchanged')}")
    if failed:
        raise RuntimeError(f"these failed, and were not saved: {', '.join(failed)}")


def stamp(source: str) -> dict[str, Any]:
    """A digest of a timing cell's code, and the fingerprints of the versions that it names."""
    tree = ast.parse(source)
    named = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    named |= {fingerprint.TUNED} if None in named and "timeit" in source else set()
    present = fingerprint.present()["fingerprints"]
    return {
        "code": fingerprint.digest(fingerprint.essence(tree)),
        "fingerprints": {x: present[x] for x in (*VERSIONS, fingerprint.TUNED) if x in named},
    }


def outdated_timings(path: Path) -> list[str]:
    """The versions that have changed since a notebook's cells timed them."""
    stamps = (x.metadata.get("stamp", {}) for x in read_notebook(path).cells if x.get("outputs"))
    pairs = (pair for x in stamps for pair in x.get("fingerprints", {}).items())
    return [name for name, digest in pairs if not fingerprint.is_current(name, digest)]


def code_digest(notebook: Any) -> str:
    return fingerprint.digest([conventions.without_advice(x.source) for x in _code_cells(notebook)])


def _code_cells(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def _timing_cells(notebook: Any) -> list[int]:
    return [i for i, x in enumerate(notebook.cells) if "timing" in x.metadata.get("tags", ())]


def _outputs(notebook: Any) -> str:
    """All of them, less what depends on the machine: where the kernels ran, and PNG files."""
    text = json.dumps([cell.get("outputs") for cell in notebook.cells], sort_keys=True)
    return re.sub(r'Kernels run on: [^\\"]*|"image/png": "[^"]*"', "", text)

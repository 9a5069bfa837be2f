"""`lab`: opens the chapters in JupyterLab, the same way on every system."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from matmul_book.benchmark.files import find_checkout

# Each chapter's digest, by its file's name. `outputs` and `record` keep it up to date. It lies in
# the package, so that no one who hands over notebooks can vouch for them too.
DIGESTS = Path(__file__).with_name("chapters.json")
# Otherwise a link to a reference page opens its source in the editor.
_SETTINGS = {
    "@jupyterlab/docmanager-extension:plugin": {"defaultViewers": {"markdown": "Markdown Preview"}}
}


def lab(options: Sequence[str] = ()) -> None:
    """JupyterLab opens no link that leaves its root, so that is the folder above the chapters."""
    root, digests = find_checkout(), json.loads(DIGESTS.read_bytes())
    if not find_spec("jupyterlab"):
        raise RuntimeError(f'JupyterLab is not installed; run pip install ".[lab]" in {root}')
    if not (paths := [path for name in digests if (path := root / "notebooks" / name).is_file()]):
        raise FileNotFoundError(f"there are no chapters in {root / 'notebooks'}")
    for path in paths:
        _trust(path, digests[path.name])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "overrides.json").write_text(json.dumps(_SETTINGS))
        _launch(
            f"--ServerApp.root_dir={root}",
            f"--LabApp.default_url=/lab/tree/notebooks/{paths[0].name}",
            f"--LabApp.app_settings_dir={folder}",
            "--ServerApp.contents_manager_class=matmul_book.commands.lab_contents.Contents",
            *options,
        )


def read_notebook(path: Path) -> Any:
    import nbformat

    return nbformat.reads(path.read_text("utf-8-sig"), 4)  # type: ignore[no-untyped-call]


def digest_of_cells(notebook: Any) -> str:
    """Of all that a notebook shows, but not of the metadata that an editor may rewrite."""
    parts = "cell_type", "source", "outputs", "attachments"
    cells = [[cell.get(part) or None for part in parts] for cell in notebook.cells]
    return hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()


def _trust(path: Path, digest: str) -> None:
    """Trust lets stored outputs run scripts: the figures' sliders, or whatever a stranger wrote."""
    from nbformat.sign import NotebookNotary

    try:
        notebook = read_notebook(path)
        is_ours = digest_of_cells(notebook) == digest
    except Exception as error:  # nbformat has no one class of error for a damaged file
        print(f"{path.name} cannot be read as a notebook: {str(error)[:100]}")
        return
    notary: Any = NotebookNotary()  # type: ignore[no-untyped-call]
    if is_ours:
        notary.sign(notebook)
    elif not notary.check_signature(notebook):  # JupyterLab signs what its user runs and saves
        print(f"{path.name} differs from the book's, so its sliders work only once it has run.")


def _launch(*arguments: str) -> None:
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(argv=list(arguments))  # type: ignore[no-untyped-call]

"""Opens the chapters in JupyterLab, the same way on every system."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

from matmul_book.authoring.notebooks import chapters

# Otherwise a link to a reference page opens its source in the editor.
_SETTINGS = {
    "@jupyterlab/docmanager-extension:plugin": {"defaultViewers": {"markdown": "Markdown Preview"}}
}


def lab(root: Path, options: list[str]) -> None:
    """JupyterLab opens no link that leaves its root, so that is the folder above the chapters."""
    if not find_spec("jupyterlab"):
        raise RuntimeError(f'JupyterLab is not installed; run pip install ".[lab]" in {root}')
    if not (paths := chapters(root)):
        raise FileNotFoundError(f"there are no chapters in {root / 'notebooks'}")
    _trust(paths)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "overrides.json").write_text(json.dumps(_SETTINGS))
        _launch(
            f"--ServerApp.root_dir={root}",
            f"--LabApp.default_url=/lab/tree/{paths[0].relative_to(root).as_posix()}",
            f"--LabApp.app_settings_dir={folder}",
            *options,
        )


def _trust(paths: list[Path]) -> None:
    """The sliders of a stored figure work only in a trusted notebook."""
    from nbformat.sign import TrustNotebookApp

    app = TrustNotebookApp()
    for path in paths:
        app.sign_notebook_file(str(path))  # type: ignore[no-untyped-call]


def _launch(*arguments: str) -> None:
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(argv=list(arguments))  # type: ignore[no-untyped-call]

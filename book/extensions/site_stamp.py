"""Sphinx extension: notes which sources a site was built from, so that tests can use it again."""

import hashlib
from pathlib import Path
from typing import Any

_FOLDERS = "book", "kernels", "notebooks"
_FILES = (
    "_config.yml",
    "_toc.yml",
    "pyproject.toml",
    "README.md",
    "CHANGELOG.md",
    "requirements.txt",
)
_NOT_SOURCES = {"__pycache__", ".ipynb_checkpoints", "node_modules"}


def _digest(root: Path) -> str:
    paths = [root / x for x in _FILES] + [x for name in _FOLDERS for x in (root / name).rglob("*")]
    digest = hashlib.sha256()
    for path in sorted(paths):
        name = path.relative_to(root)
        if path.is_file() and _NOT_SOURCES.isdisjoint(name.parts):
            digest.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _stamp(site: Path) -> Path:
    """Beside the site, so that it is not published."""
    return site.with_name(f"{site.name}.sha256")


def is_current(site: Path, root: Path) -> bool:
    """Whether all of `site` was built from the sources in `root`, as they are now."""
    return site.is_dir() and _stamp(site).exists() and _stamp(site).read_text() == _digest(root)


def _begin(app: Any, env: Any, pages: list[str]) -> None:
    """A build that skips pages earns no stamp: Sphinx does not know all that they depend on."""
    _stamp(app.outdir).unlink(missing_ok=True)
    if set(pages) == env.found_docs:
        digest = _digest(app.srcdir)

        def end(app: Any, error: Exception | None) -> None:
            if error is None:
                _stamp(app.outdir).write_text(digest)

        app.connect("build-finished", end)


def setup(app: Any) -> dict[str, bool]:
    app.connect("env-before-read-docs", _begin)
    return {"parallel_read_safe": True}

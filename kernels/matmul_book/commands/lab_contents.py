"""The book's files as `lab` shows them: reference pages filled in, and solutions sealed."""

from pathlib import Path
from typing import Any

from jupyter_server.services.contents.largefilemanager import AsyncLargeFileManager
from tornado.web import HTTPError

from matmul_book.commands import chapters, pages


class Contents(AsyncLargeFileManager):
    """On disk, the files stay as their authors wrote them."""

    async def get(self, path: str, *args: Any, **options: Any) -> Any:
        model = await super().get(path, *args, **options)  # type: ignore[no-untyped-call]
        if self._has_directives(path):
            model["writable"] = False
            if model["format"] == "text":
                model["content"] = pages.filled(model["content"].replace("\r\n", "\n"))
        elif model["type"] == "notebook" and model["content"]:
            chapters.seal(model["content"])
        return model

    async def save(self, model: Any, path: str = "") -> Any:
        if self._has_directives(path):
            raise HTTPError(403, "This page is shown filled in. Edit it outside `lab`.")
        if model.get("type") == "notebook" and model.get("content"):
            chapters.unseal(model["content"])
        return await super().save(model, path)  # type: ignore[no-untyped-call]

    def _has_directives(self, path: str) -> bool:
        path = path.strip("/")
        if not (path.startswith("book/") and path.endswith(".md")):
            return False
        file = Path(self._get_os_path(path))  # type: ignore[no-untyped-call]
        return file.is_file() and bool(pages.DIRECTIVE.search(file.read_text("utf-8", "replace")))

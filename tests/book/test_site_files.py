"""What the built site gives a browser."""

import io
import json
import zipfile
import zlib

import pytest

from support import ROOT

pytestmark = pytest.mark.xdist_group("site")


def test_the_browser_downloads_all_of_the_package_but_authoring(html):
    runtime = html / "_static/browser/runtime"
    files = json.loads((runtime / "files.json").read_text())
    (wheel,) = (runtime / x["stored"] for x in files if x["name"].startswith("matmul_book"))
    names = zipfile.ZipFile(io.BytesIO(zlib.decompress(wheel.read_bytes()))).namelist()
    source = {x.relative_to(ROOT / "kernels").as_posix() for x in ROOT.glob("kernels/**/*.py")}
    assert source - set(names) == {x for x in source if x.startswith("matmul_book/authoring/")}

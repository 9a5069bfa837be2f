"""A fingerprint changes when what runs does, and only then."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest

from matmul_book.authoring.fingerprints import NAMES, digest_of
from matmul_book.authoring.studies import STUDIES
from matmul_book.benchmark import fingerprint
from matmul_book.gpu.probe import compiler_version

pytestmark = pytest.mark.compiler
PRESENT = fingerprint.present()
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def the_pinned_compiler():
    if compiler_version() != PRESENT["compiler"]:
        pytest.skip(f"the fingerprints are from {PRESENT['compiler']}")


@pytest.mark.xdist_group("fingerprints")  # they share many kernels
@pytest.mark.parametrize(
    "name", [slow(x) if x in (*STUDIES, fingerprint.SUITE) else x for x in NAMES]
)
def test_the_committed_fingerprints_are_the_codes(name):
    assert digest_of(name) == PRESENT["fingerprints"].get(name), "run make fingerprints"


def test_none_is_left_over():
    assert set(PRESENT["fingerprints"]) == set(NAMES)


SAMPLE = ["v0", "power", "batch", "host_time"]  # power runs V4; the others, the tuned kernel
TUNED = ["batch", "host_time"]


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        slow("gpu/compiler/compile.py", "mangled", "numbas_name", []),
        slow("parts/pipeline.py", "    def wait(", "    # A comment.\n    def wait(", []),
        slow("gpu/assemble.py", '"-o", ', '"-O0", "-o", ', SAMPLE),
        slow("gpu/driver.py", "SerializationAllowed = 1", "SerializationAllowed = 0", TUNED),
        slow("gpu/driver.py", "L2_{size}B", "NONE", ["power", *TUNED]),
        slow("ladder/v4_tma_epilogue.py", "cols, cfg.group)", "cols, 2)", ["power"]),
        slow("ptx/mbarrier.py", "try_wait", "test_wait", ["power", *TUNED]),
        slow("gpu/replay.py", "addresses[i] != before[i]", "True", ["host_time"]),
    ],
)
def test_an_edit_gets_the_right_verdict(tmp_path, file, old, new, changed):
    ignore = shutil.ignore_patterns("__pycache__")
    path = shutil.copytree(fingerprint.PACKAGE, tmp_path / "matmul_book", ignore=ignore) / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    script = (
        "import json; from matmul_book.authoring.fingerprints import digest_of; "
        f"print(json.dumps([digest_of(name) for name in {SAMPLE}]))"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    now = json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
    pairs = zip(SAMPLE, now, strict=True)
    assert [name for name, digest in pairs if not fingerprint.is_current(name, digest)] == changed


def test_another_compiler_stamps_results_with_the_committed_digest(monkeypatch):
    assert fingerprint.stamp("v4", []) == fingerprint.digest([])
    monkeypatch.setattr(fingerprint, "compiler_version", lambda: "CUDA 12")
    assert fingerprint.stamp("v4", []) == PRESENT["fingerprints"]["v4"]

"""The disk cache of compiled kernels: what it keeps, what it refuses, and what it survives."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import matmul_book as mb
from matmul_book.gpu.assemble import CompileReport
from matmul_book.gpu.compiler import cache
from matmul_book.ladder import v4_tma_epilogue
from matmul_book.ladder.versions import VERSIONS
from matmul_book.layouts.hardware import HOPPER, SM_80
from matmul_book.parts import Pipeline, Square
from matmul_book.simulator.workspace import Workspace
from support import ROOT

KEY, OTHER = "a" * 64, "b" * 64
ENTRY = cache.Compiled("f", 8, CompileReport("sm_80", 1, 2, 3, 4, ("w",), "p\nt", b"\n\0x"))
compiler = pytest.mark.compiler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def launch_of(version, dtype=np.float16):
    return mb.configure(version).launch(*np.zeros((3, 64, 64), dtype))


def key(launch, arch=HOPPER, lineinfo=False):
    """None if the compilation is not for the disk."""
    from matmul_book.gpu.compiler.compile import _job_of, _latest, _task_of

    _latest.clear()
    task = _task_of(_job_of(launch, arch, lineinfo))
    return task.key if task.for_disk else None


def python(program, source=ROOT / "kernels", **variables):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), *sys.path])} | variables
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_tests_keep_away_from_the_users_cache(monkeypatch):
    monkeypatch.undo()
    in_tests = cache.folder()
    monkeypatch.delenv(cache.VARIABLE)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert in_tests != cache.folder() == Path.home() / ".cache/matmul_book"
    monkeypatch.setenv("XDG_CACHE_HOME", "/elsewhere")
    assert cache.folder() == Path("/elsewhere/matmul_book")


def test_an_entry_comes_back_whole():
    assert cache.load(KEY) is None
    cache.store(KEY, ENTRY)
    assert vars(cache.load(KEY)) == vars(ENTRY)


def test_any_damage_is_noticed(folder):
    cache.store(KEY, ENTRY)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            assert cache.load(KEY) is None
    path.with_stem(OTHER).write_bytes(whole)
    assert cache.load(OTHER) is None


def test_a_reader_never_sees_half_of_a_write(folder):
    large = replace(
        ENTRY, report=replace(ENTRY.report, cubin=np.random.default_rng(0).bytes(2**17))
    )
    cache.store(KEY, large)
    with ThreadPoolExecutor(4) as pool:
        read = list(pool.map(lambda _: cache.store(KEY, large) or cache.load(KEY), range(40)))
    assert all(entry.report == large.report for entry in read)
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_written_is_mentioned_once(folder, capsys):
    folder.write_text("a file of mine")
    cache.store(KEY, ENTRY)
    cache.store(OTHER, ENTRY)
    assert cache.load(KEY) is None
    assert capsys.readouterr().err.count(f"cannot be kept in {folder}") == 1
    assert folder.read_text() == "a file of mine"


def test_the_entry_used_longest_ago_goes_first_and_other_files_stay(folder, monkeypatch):
    cache.store(KEY, ENTRY)
    cache.store(OTHER, ENTRY)
    monkeypatch.setattr(cache, "MOST_BYTES", sum(x.stat().st_size for x in folder.iterdir()))
    (folder / "mine.kernel").write_bytes(bytes(10_000))
    (folder / f"{KEY}.{'0' * 32}.draft").write_text("left by a process that was killed")
    for age, path in enumerate(sorted(folder.iterdir())):
        os.utime(path, (age, age))
    assert cache.load(KEY)
    cache.store("c" * 64, ENTRY)
    assert sorted(path.stem for path in folder.iterdir()) == [KEY, "c" * 64, "mine"]


@compiler
def test_the_key_is_the_same_after_a_class_of_the_readers_has_been_seen():
    from matmul_book.gpu.libraries import library_of

    before = key(launch_of("v1"))
    library_of(type("Mine", (), {})())
    assert before is not None
    assert key(launch_of("v1")) == before


@compiler
def test_whatever_changes_the_code_changes_the_key(monkeypatch):
    from matmul_book.gpu.compiler import cache_key

    usual = launch_of("v4")
    keys = [key(launch_of(name)) for name in VERSIONS]
    keys += [key(usual, SM_80), key(usual, lineinfo=True), key(replace(usual, block=128))]
    keys += [key(launch_of(name, mb.bfloat16)) for name in ("v0", "v4")]
    keys += [key(launch_of(mb.configure("v4", stages=2)))]
    keys += [key(mb.configure("v4").launch(*(x.T for x in np.zeros((3, 64, 64), np.float16))))]
    for owner, name, value in [
        (v4_tma_epilogue, "leads_warpgroup", v4_tma_epilogue.warpgroup_index),
        (Pipeline, "release", Pipeline.wait),
        (cache_key, "_tools", lambda: "another ptxas"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            keys.append(key(usual))
    with monkeypatch.context() as patch:
        patch.setenv("NUMBA_OPT", "1")
        keys.append(key(usual))
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert key(replace(usual, grid=7)) == key(usual)


@compiler
def test_edited_versions_and_the_readers_classes_have_keys_of_their_own(monkeypatch):
    @dataclass(frozen=True)
    class MySquare(Square):
        pass

    def edited(text):
        return key(launch_of(mb.edit("v4", "pending=cfg.lag", text)))

    plain = launch_of("v0")
    keys = [key(launch_of("v4")), edited("pending=0"), edited("pending=1"), key(plain)]
    keys += [key(replace(plain, args=(*plain.args[:3], MySquare())))]
    assert edited("pending=0") == keys[1]
    monkeypatch.setattr(Pipeline, "release", lambda self, step: None)
    keys += [key(launch_of("v4"))]
    assert None not in keys
    assert len(set(keys)) == len(keys)


CELL = """
from dataclasses import dataclass
from typing import NamedTuple
import enum, math, numpy as np, matmul_book as mb
from numba import cuda, float32
from matmul_book.parts import Part, part

Mode = enum.IntEnum("Mode", "A B")
TABLE, KINDS = np.arange(3.0), {"a", "b", "c"}

class Pair(NamedTuple):
    x: int = 1

@dataclass(frozen=True)
class Config:
    size: int = 4

class Box(Part):
    def __init__(self, x):
        self.x = x + len(KINDS) + Mode.B.value + Pair().x

@cuda.jit
def kernel(g_x, cfg):
    g_x[cuda.grid(1)] = Box(cfg.size).x + float32(TABLE[1]) * math.pi

launch = mb.Launch(kernel, 1, 1, (np.zeros(1), Config()))
"""


def cell(text, path="cell"):
    exec(compile(text, path, "exec"), scope := {"__name__": "__main__"})
    return scope["launch"]


@compiler
def test_a_kernel_from_a_cell_is_found_again_unless_its_lines_are_wanted(monkeypatch, folder):
    from matmul_book.gpu.compiler import compile as compiling

    first = mb.compile_report(cell(CELL))
    assert [path.stem for path in folder.iterdir()] == [key(cell(CELL))]
    assert key(cell(CELL.replace("Pair().x", "Pair(2).x"))) != key(cell(CELL))
    places = [(CELL, "cell"), (CELL, "other"), ("\n" + CELL, "cell")]
    assert len({key(cell(*place), lineinfo=True) for place in places}) == 3
    monkeypatch.setattr(compiling, "_by_values", {})
    monkeypatch.delattr(compiling, "_compile")
    assert mb.compile_report(cell("\n" + CELL, "other")) == first


@compiler
def test_what_cannot_be_named_is_compiled_for_each_kernel_and_not_kept(folder, monkeypatch):
    text = CELL.replace("len(KINDS)", "int(os.getenv('SIZE'))").replace(
        "enum, math", "enum, os, math"
    )
    reports = []
    for size in "12":
        monkeypatch.setenv("SIZE", size)
        reports.append(mb.compile_report(cell(text)).ptx.partition(".entry")[2])
    assert reports[0] != reports[1]
    assert not folder.exists()


@compiler
def test_a_readers_overload_keeps_their_kernels_off_the_disk(monkeypatch):
    from numba.cuda.extending import overload
    from numba.cuda.typing.templates import builtin_registry

    for name in "functions", "globals":
        monkeypatch.setattr(builtin_registry, name, [*getattr(builtin_registry, name)])
    overload(lambda: None)(lambda: lambda: 1)
    assert key(cell(CELL)) is None
    assert key(launch_of("v4")) is not None


@compiler
def test_all_of_gemms_kernels_are_kept_and_told_apart(monkeypatch):
    keys = []
    monkeypatch.setattr(Workspace, "run", lambda self, launch: keys.append(key(launch)))
    gemm, x = partial(mb.gemm, backend="simulator"), np.zeros((64, 64), np.float16)
    for dtype in np.float16, np.float32, np.float64, np.int8, mb.float8_e4m3fn:
        gemm(x.astype(dtype), x.astype(dtype))
    for activation in "gelu", "relu", lambda x: 2 * x, lambda x: 3 * x:
        gemm(x, x, activation=activation)
    for bias in x[0], x[:, :1]:
        gemm(x, x, bias=bias)
    gemm(x[:, :0], x[:0])
    assert None not in keys
    assert len(set(keys)) == len(keys) == 12


COMPILE = (
    CELL.replace("{", "{{").replace("}", "}}")
    + """
import hashlib, matmul_book as mb
from matmul_book.gpu.compiler import compile
{}
print(hashlib.sha256(mb.compile_report("v1").cubin).hexdigest())
mb.compile_report(launch)
"""
)


@compiler
def test_a_new_process_starts_no_compiler_unless_the_entry_is_damaged(folder):
    with ThreadPoolExecutor(2) as pool:
        (first,) = set(pool.map(python, [COMPILE.format("")] * 2))
    path, _ = sorted(folder.iterdir(), key=os.path.getsize, reverse=True)
    whole = path.read_bytes()
    no_tools = "import subprocess; compile._compile = subprocess.Popen = None"
    assert python(COMPILE.format(no_tools), PYTHONHASHSEED="7") == first
    path.write_bytes(whole[:100])
    assert python(COMPILE.format("")) == first
    assert cache.load(path.stem)


@compiler
@pytest.mark.slow
def test_an_edit_of_the_package_retires_its_entries(tmp_path, folder):
    copy = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    emit = copy / "matmul_book/gpu/compiler/tracing/emit.py"
    edit = f"open({str(emit)!r}, 'a').write('EDITED = True')"
    python(COMPILE.format(edit), copy)
    assert not folder.exists()  # the files changed under a running process
    python(COMPILE.format(""), copy)
    kept = {path.stem for path in folder.iterdir()}
    assert len(kept) == 2
    assert key(launch_of("v1", mb.bfloat16)) not in kept
    with (copy / "matmul_book/figures/palette.py").open("a") as figure:
        figure.write("# A comment.")
    python(COMPILE.format("compile._compile = None"), copy)

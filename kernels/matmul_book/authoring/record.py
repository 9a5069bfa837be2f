"""`record`: everything in the book that needs a GPU, in one command."""

import importlib.util
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from matmul_book.authoring import readme, workers
from matmul_book.authoring.fingerprints import digest_of
from matmul_book.authoring.notebooks import Card, chapters, execute, refresh
from matmul_book.authoring.studies import STUDIES, measure
from matmul_book.authoring.workers import Task
from matmul_book.benchmark import bench, tables
from matmul_book.benchmark.files import find_checkout
from matmul_book.benchmark.fingerprint import SUITE, TUNED
from matmul_book.benchmark.results import (
    CUBLAS,
    RECORDED,
    Measurement,
    Results,
    Shape,
    file_for,
    load,
    name_order,
    name_shape,
)
from matmul_book.commands.lab import read_notebook
from matmul_book.dispatch import backends
from matmul_book.errors import Unavailable
from matmul_book.gpu.compiler import cache
from matmul_book.gpu.probe import ARCH_VARIABLE
from matmul_book.ladder.versions import VERSIONS
from matmul_book.layouts.hardware import HOPPER

STEPS = ("ladder", "suite", "studies", "notebooks", "tests", "nbval", "older-cards")
OLDER_CARDS = ("sm_75", "sm_80")

# For the steps that time problems: how one is timed, and their shapes.
_PROBLEMS: dict[str, tuple[Callable[[Shape, str], list[Measurement]], Sequence[Shape]]] = {
    "ladder": (bench.time_ladder, bench.SHAPES),
    "suite": (bench.time_suite, bench.ALL_SUITE_SHAPES),
}
_NEEDS = ("pytest", "xdist", "nbval", "nbclient", "ipykernel", "torch")
_REPORT_CHARACTERS = 3000
_LEAST_SHARE = 0.75  # of cuBLAS's recorded speed; healthy cards of one model differ far less


def record(steps: Sequence[str] | None = None, studies: Sequence[str] | None = None) -> None:
    """Run these steps in order, the last three at once. `studies` picks among the studies.

    Each piece of work is saved as it ends. One that fails is reported, and the rest go on.
    """
    steps = steps or (() if studies else STEPS)
    for asked, known in (steps, STEPS), (studies or (), STUDIES):
        if unknown := [name for name in asked if name not in known]:
            raise ValueError(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
    root = find_checkout()
    gpu = backends.gpu_with(HOPPER)
    if missing := [name for name in _NEEDS if not importlib.util.find_spec(name)]:
        raise Unavailable(
            f"record needs {', '.join(missing)}; pip install -r requirements.txt torch"
        )
    run, tasks = _Recording(root), _tasks(steps, studies)
    if tasks:
        run.measure(tasks, everything={*_PROBLEMS, "studies"} <= {*steps} and not studies)
    notebooks, card = chapters(root), Card()
    if "notebooks" in steps:
        run.side_by_side({x.name: partial(refresh, x, card) for x in notebooks})
    checks: dict[str, Callable[[], object]] = {}  # these time nothing and save nothing
    if "tests" in steps:
        checks["GPU tests"] = partial(_test, root, "tests", "-m", "gpu", "--slow")
    if "nbval" in steps:
        checks["nbval"] = partial(_test, root, "--nbval", "--dist=loadscope", *map(str, notebooks))
    for path, arch in product(notebooks, OLDER_CARDS) if "older-cards" in steps else ():
        checks[f"{path.name} as {arch}"] = partial(_run_as, arch, path)
    if tasks:
        checks["the book's claims about its results"] = partial(_test, root, "tests/recorded")
    run.side_by_side(checks)
    if run.failed:
        raise RuntimeError(
            f"these failed: {'; '.join(run.failed)}. All else is saved, and --steps or --studies "
            "redoes a part"
        )
    print(f"\nRecorded on the {gpu.name}. Review what changed with git diff, and commit it.")


def _run_as(arch: str, path: Path) -> None:
    execute(read_notebook(path), path.parent, variables={ARCH_VARIABLE: arch})


def _test(root: Path, *which: str) -> None:
    command = [sys.executable, "-m", "pytest", "-q", f"--kernel-cache={cache.folder().absolute()}"]
    command += ["-n", str(min(12, workers.cores())), "--dist=loadgroup", "--tb=short", *which]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    print(done.stdout + done.stderr, flush=True)
    if done.returncode:
        raise RuntimeError("pytest's report is above")


def _tasks(steps: Sequence[str], studies: Sequence[str] | None) -> dict[Task, str]:
    """Each measurement to make, and its step."""
    tasks = {}
    for step, (work, shapes) in _PROBLEMS.items():
        for shape, order in product(shapes, bench.B_ORDERS) if step in steps else ():
            name = f"{step}, {name_shape(shape)}, {name_order(order)}"
            tasks[Task(name, partial(work, shape, order))] = step
    for name in STUDIES:
        if name in studies if studies else "studies" in steps:
            tasks[Task(name, partial(measure, name))] = "studies"
    return tasks


def _to_build_on(path: Path, blank: Results, everything: bool) -> Results:
    """What the file holds now, to add a measurement to. One file never mixes cards or libraries."""
    if not path.exists():
        return blank
    old = load(path)
    then, now = ({"card": x.card} | x.libraries for x in (old, blank))
    changes = [f"{key} {x} (here {now.get(key)})" for key, x in then.items() if x != now.get(key)]
    if not changes:
        return replace(old, date=blank.date, libraries=blank.libraries, method=blank.method)
    problem = f"{path.name} was recorded with {', '.join(changes)}"
    if not everything:
        raise ValueError(
            f"{problem}, so a part of it cannot be redone. Run ladder, suite and studies together"
        )
    if not (copy := path.with_name(old.file_name)).exists() or load(copy) != old:
        old.save(copy)
        print(f"{problem}, so it starts anew. {copy.name} has what it held.")
    return blank


def _with_problems(results: Results, step: str, new: list[Measurement]) -> Results:
    """Problems that this run has not timed stay, and so do the old fingerprints while any does."""
    old = results.measurements if step == "ladder" else results.suite
    waiting = {*product(_PROBLEMS[step][1], bench.B_ORDERS)} - {(m.shape, m.b_order) for m in new}
    kept = [m for m in old if (m.shape, m.b_order) in waiting]
    updated = (bench.with_ladder if step == "ladder" else bench.with_suite)(results, new + kept)
    updated.fingerprints.update(results.fingerprints if kept else {})
    return updated


def _usual_speeds(path: Path) -> dict[tuple[Shape, str], float]:
    """cuBLAS's bursts on the large problems, if this model of card has been recorded before."""
    old = load(path).measurements if path.exists() else ()
    return {(m.shape, m.b_order): m.median() for m in old if m.contender == CUBLAS}


def _require_full_speed(
    new: list[Measurement], usual: dict[tuple[Shape, str], float], path: Path
) -> None:
    for m in new:
        then = usual.get((m.shape, m.b_order), 0)
        if m.contender == CUBLAS and m.median() < _LEAST_SHARE * then:
            raise RuntimeError(
                f"cuBLAS does {m.median():.0f} TFLOP/s at {name_shape(m.shape)}, and did "
                f"{then:.0f} on the same model of card, so this one is throttled or shared: see "
                f"nvidia-smi -q -d PERFORMANCE. To record on it all the same, move {path.name} away"
            )


class _Recording:
    def __init__(self, root: Path) -> None:
        self.root, self.began = root, time.monotonic()
        self.failed: list[str] = []

    def say(self, name: str, failure: str | None = None) -> None:
        verdict = " FAILED" if failure else ""
        print(f"[{time.monotonic() - self.began:3.0f} s] {name}{verdict}", flush=True)
        if failure:
            self.failed.append(name)
            print(re.sub(r"\x1b\[[\d;]*m", "", failure)[-_REPORT_CHARACTERS:], flush=True)

    def measure(self, tasks: dict[Task, str], everything: bool) -> None:
        """The file is read again before each save, since others may have written to it."""
        blank = bench.blank_results()
        path = file_for(self.root / RECORDED, blank.card)
        results, usual = _to_build_on(path, blank, everything), _usual_speeds(path)
        names = [SUITE] if "suite" in tasks.values() else []  # the longest first
        names += [task.name for task in tasks if task.name in STUDIES]
        if "ladder" in tasks.values():
            names += [TUNED, *(name for name, x in VERSIONS.items() if not x.never_run)]
        workers.compile_ahead(digest_of, names)
        self.say("compiling")
        new: dict[str, list[Measurement]] = {step: [] for step in _PROBLEMS}
        for task, value, failure in workers.one_by_one(tasks):
            self.say(task.name, failure)
            if failure:
                continue
            results = _to_build_on(path, blank, everything)
            if (step := tasks[task]) == "studies":
                results.studies[task.name], results.fingerprints[task.name] = value
            else:
                _require_full_speed(value, usual, path)
                new[step] += value
                results = _with_problems(results, step, new[step])
            results.save(path, replace=True)
            if step == "ladder" and value[0].b_order == "C" and path == self.root / RECORDED:
                readme.refresh_headline(self.root, results)
        if any(m.b_order == "C" for m in new["ladder"]):
            print(tables.headline_markdown(results), flush=True)
        if new["suite"]:
            print(tables.suite_summary_markdown(results), flush=True)

    def side_by_side(self, work: dict[str, Callable[[], object]]) -> None:
        with ThreadPoolExecutor(workers.cores() + 2) as pool:  # some are always waiting
            names = {pool.submit(run): name for name, run in work.items()}
            for future in as_completed(names):
                error = future.exception()
                self.say(names[future], f"{type(error).__name__}: {error}" if error else None)

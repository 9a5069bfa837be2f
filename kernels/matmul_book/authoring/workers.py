"""Runs measurements in other processes, so that one that crashes or hangs is the only loss."""

import contextlib
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from matmul_book.benchmark import timing

PATIENCE_SECONDS = 120.0


@dataclass(frozen=True)
class Task:
    name: str
    work: Callable[[], Any]  # it travels to another process, so not a lambda


@dataclass(frozen=True)
class Outcome:
    task: Task
    value: Any = None
    failure: str | None = None


def one_by_one(tasks: Sequence[Task]) -> Iterator[Outcome]:
    """Run each task with the card to itself."""
    return _work_through(iter(tasks), rehearsing=False)


def rehearse(tasks: Sequence[Task], processes: int | None = None) -> list[Outcome]:
    """Run the tasks side by side, with no timing, to fill the disk cache with their kernels."""
    waiting: SimpleQueue[Task] = SimpleQueue()
    for task in tasks:
        waiting.put(task)

    def taken() -> Iterator[Task]:
        with contextlib.suppress(Empty):
            while True:
                yield waiting.get_nowait()

    count = processes or min(cores(), 12)  # each holds a context and its inputs on the card
    with ThreadPoolExecutor(count) as pool:
        shares = pool.map(lambda _: list(_work_through(taken(), rehearsing=True)), range(count))
        return [outcome for share in shares for outcome in share]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _work_through(tasks: Iterator[Task], rehearsing: bool) -> Iterator[Outcome]:
    """One process serves until a task fails, and then a new one takes over."""
    spawning, task = multiprocessing.get_context("spawn"), next(tasks, None)
    while task:
        here, there = spawning.Pipe()
        process = spawning.Process(target=_serve, args=(there, rehearsing))
        process.start()
        there.close()
        try:
            while task:
                yield (outcome := _ask(here, task))
                task = next(tasks, None)
                if outcome.failure:
                    break
        finally:
            process.kill()
            process.join()
            here.close()


def _ask(pipe: Connection, task: Task) -> Outcome:
    try:
        pipe.send(task.work)
        if pipe.poll(PATIENCE_SECONDS):
            return Outcome(task, *pipe.recv())
    except (EOFError, OSError):
        return Outcome(task, failure="its process died")
    return Outcome(task, failure=f"it was stopped after {PATIENCE_SECONDS:g} s")


def _serve(pipe: Connection, rehearsing: bool) -> None:
    timing.rehearsing.set(rehearsing)
    with contextlib.suppress(EOFError):
        while work := pipe.recv():
            try:
                value = work()
                timing.release_memory()
                sys.stdout.flush()
                pipe.send((value, None))
            except Exception:
                pipe.send((None, traceback.format_exc()))

"""Runs measurements in other processes, so that one that crashes or hangs is the only loss."""

import contextlib
import multiprocessing
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from matmul_book.benchmark import timing

PATIENCE_SECONDS = 120.0
_SPAWNING = multiprocessing.get_context("spawn")


class Task(NamedTuple):
    name: str
    work: Callable[[], Any]  # it travels to another process, so not a lambda


class Outcome(NamedTuple):
    task: Task
    value: Any = None
    failure: str | None = None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(cores(), _SPAWNING)


def compile_ahead(compiling: Callable[..., object], arguments: Iterable[Any]) -> None:
    """Fill the disk cache, side by side. What fails here is reported when it is measured."""
    with pool() as processes:
        for argument in arguments:
            processes.submit(compiling, argument)


def one_by_one(tasks: Iterable[Task]) -> Iterator[Outcome]:
    """Run each task with the card to itself. One process serves until a task fails."""
    waiting = deque(tasks)
    while waiting:
        here, there = _SPAWNING.Pipe()
        process = _SPAWNING.Process(target=_serve, args=(there,))
        process.start()
        there.close()
        try:
            while waiting:
                yield (outcome := _ask(here, waiting.popleft()))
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


def _serve(pipe: Connection) -> None:
    with contextlib.suppress(EOFError):
        while work := pipe.recv():
            try:
                value = work()
                timing.release_memory()
                sys.stdout.flush()
                pipe.send((value, None))
            except Exception:
                pipe.send((None, traceback.format_exc()))

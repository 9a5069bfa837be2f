"""Runs each answer in a process of its own, which is ended if it takes too much time or memory.

That guards against mistakes. It is no sandbox: an answer can do all that its marker can.
"""

import linecache
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from tqdm import tqdm

from matmul_book import exercises
from matmul_book.commands.submissions import Answer

_POLL_SECONDS = 0.05
# The limit is on processor time, so that a busy machine costs no marks. An answer that only waits
# is ended after this many times as long.
_CLOCK_SLACK = 3
_PASSED = "passed"


class Limits(NamedTuple):
    seconds: float
    megabytes: int


def failures(answers: Iterable[Answer], limits: Limits) -> Iterator[tuple[Answer, str | None]]:
    """Each answer with why it failed, or None if it passed, as it ends. One runs on each core."""
    context: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
    context.set_forkserver_preload([__name__, "matmul_book.figures", "numba.cuda"])
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    waiting, runs = list(answers)[::-1], list[_Run]()
    try:
        while waiting or runs:
            while waiting and len(runs) < cores:
                runs.append(_Run(context, waiting.pop()))
            wait([run.process.sentinel for run in runs], _POLL_SECONDS)
            for run in runs.copy():
                if outcome := run.outcome(limits):
                    run.end()
                    runs.remove(run)
                    yield run.answer, None if outcome == _PASSED else outcome
    finally:
        for run in runs:
            run.end()


class _Run:
    def __init__(self, context: Any, answer: Answer) -> None:
        self.answer = answer
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._report = Path(self._folder.name, ".outcome")
        self.process = context.Process(target=_try, args=(answer, self._report))
        self.process.start()
        self._began = time.monotonic()

    def outcome(self, limits: Limits) -> str | None:
        """None while it runs within its limits."""
        if (status := self.process.exitcode) is not None:
            said = self._report.read_text("utf-8", "replace") if self._report.is_file() else ""
            return said or f"its process ended with no verdict (status {status})"
        seconds = (time.monotonic() - self._began) / _CLOCK_SLACK
        with suppress(psutil.Error):  # one has just ended
            family = self._family()
            seconds = max(seconds, sum(sum(x.cpu_times()[:2]) for x in family))
            if sum(x.memory_info().rss for x in family) > limits.megabytes * 10**6:
                return f"it took over {limits.megabytes} MB of memory"
        return f"it ran for over {limits.seconds:g} seconds" if seconds > limits.seconds else None

    def _family(self) -> list[Any]:
        head = psutil.Process(self.process.pid)
        return [head, *head.children(recursive=True)]

    def end(self) -> None:
        with suppress(psutil.Error):
            for member in self._family() if self.process.is_alive() else ():
                member.kill()
        _kill_group(self.process.pid)
        self.process.kill()
        self.process.join()
        self._folder.cleanup()


def _kill_group(leader: int) -> None:
    """It includes what the leader started and left behind."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def _try(answer: Answer, report: Path) -> None:
    """In the answer's process. With no GPU, the marks are the same on any machine."""
    if sys.platform != "win32":
        os.setsid()
    threading.Thread(target=_end_with_the_marker, daemon=True).start()
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "agg"}
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would outlast this process
    os.chdir(report.parent)
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    report.write_text(_judge(answer)[:1000], "utf-8", "replace")
    os._exit(0)  # without waiting for the answer's threads


def _end_with_the_marker() -> None:
    if marker := multiprocessing.parent_process():
        marker.join()
        _kill_group(os.getpid())
        os._exit(1)


def _judge(answer: Answer) -> str:
    """The last cell's last check of the exercise decides, whether or not the cell shows it."""
    verdicts, check = list[exercises.Verdict](), exercises.check

    def noting(name: str, answer: Any) -> exercises.Verdict:
        verdicts.append(check(name, answer))
        return verdicts[-1]

    exercises.check = noting
    scope, problem = {"__name__": "__main__", "display": print}, ""
    for number, text in enumerate(answer.cells):
        verdicts.clear()
        file = f"<ipython-input-{number}>"  # compiling a part's `if` needs its source
        linecache.cache[file] = len(text), None, f"{text}\n".splitlines(keepends=True), file
        try:
            exec(compile(text, file, "exec"), scope)
        except BaseException as error:  # as in a notebook, later cells can still run
            problem = f"{type(error).__name__}: {error}"
    if not (ours := [x for x in verdicts if x.exercise == answer.exercise]):
        return problem or "it never checks this exercise"
    return _PASSED if ours[-1].passed else f"Not yet. {ours[-1].reason}"

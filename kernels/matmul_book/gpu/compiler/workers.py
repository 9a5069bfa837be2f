"""Compiles side by side, in forked processes.

A fork has the caller's closures, notebook cells and values just as they are, and runs no script
again. It is made with `os.fork`, since `multiprocessing` refuses in a pool's worker.
"""

import contextlib
import gc
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

import numba
from llvmlite.binding import ffi
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.descriptor import cuda_target

IDLE_SECONDS = 15

T = TypeVar("T")
R = TypeVar("R")


class _Died(Exception):
    pass


def side_by_side(work: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, R]]:
    """Each item with `work(item)`, as they end. That of a worker that dies is done here."""
    cores = numba.config.NUMBA_DEFAULT_NUM_THREADS
    if min(len(items), cores) < 2 or not hasattr(os, "fork"):
        yield from ((item, work(item)) for item in items)
        return
    with global_compiler_lock:  # once, or every worker would load Numba's registries
        cuda_target.target_context.refresh()
    tempfile.gettempdir()  # the first call takes a lock, which a fork must not find taken
    pool, left = ThreadPoolExecutor(cores), []
    try:
        futures = {pool.submit(_in_a_fork, work, item): item for item in items}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except (_Died, OSError) as error:
                print(f"matmul_book: {error}, so this process compiles its kernel", file=sys.stderr)
                left.append(futures[future])
    finally:
        pool.shutdown(cancel_futures=True)
    yield from ((item, work(item)) for item in left)


def _in_a_fork(work: Callable[[T], R], item: T) -> R:
    with tempfile.TemporaryFile() as result:
        # A lock that another thread holds at the fork stays locked in the child for ever.
        with global_compiler_lock, ffi.lib._lock:
            child = os.fork()
            if not child:
                gc.freeze()  # the caller's garbage may own memory on the GPU
        if not child:
            try:
                _end_when_idle()
                pickle.dump(work(item), result)
                result.flush()
            finally:
                os._exit(0)
        with contextlib.suppress(ChildProcessError):  # the program has SIGCHLD ignored
            os.waitpid(child, 0)
        result.seek(0)
        try:
            return pickle.load(result)
        except (EOFError, pickle.UnpicklingError):
            raise _Died("a worker ended with no result") from None


def _end_when_idle() -> None:
    """For the locks that we do not know of. An alarm ends this process, and working puts it off."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGVTALRM, lambda *_: signal.alarm(IDLE_SECONDS))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1, 0.1)
    signal.alarm(IDLE_SECONDS)

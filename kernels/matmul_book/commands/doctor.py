"""`doctor`: which versions run on this machine, found out by running each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from matmul_book.checking import check
from matmul_book.dispatch.gemm.api import matmul
from matmul_book.errors import Unavailable
from matmul_book.gpu.probe import find_gpu
from matmul_book.ladder.versions import VERSIONS
from matmul_book.layouts.hardware import NEVER_RUN
from matmul_book.running import compile_report

_REINSTALL = "this should work here; reinstall in a fresh environment, and report it if it stays"
_BLACKWELL = (
    f"b1 to b5 are {NEVER_RUN}, and were not tried here; on a B200 or another card with tcgen05, "
    "run python -m matmul_book blackwell"
)


def doctor() -> int:
    """Print a table and the fixes. Returns 1 if something that is installed is broken."""
    try:
        gpu = find_gpu()
        print(f"GPU: {gpu.name} ({gpu.arch})\n")
    except Unavailable:
        print("GPU: none usable\n")
    a, b = np.random.default_rng(0).normal(size=(2, 16, 16)).astype(np.float16)

    def multiply(backend: str, name: str | None) -> None:
        if backend == "gpu" and name and VERSIONS[name].never_run:
            raise Unavailable(_BLACKWELL)
        check(matmul(a, b, version=name, backend=backend), a, b)

    trials: dict[str, Callable[[str | None], Any]] = {
        "simulates": partial(multiply, "simulator"),
        "compiles": compile_report,
        "runs on the GPU": partial(multiply, "gpu"),
    }
    notes: dict[str, int] = {}
    healthy = True
    print(f"{'version':14}" + "".join(f"{title:12}" for title in trials))
    for name in *VERSIONS, None:
        cells = []
        for trial in trials.values():
            try:
                trial(name)
                cells.append("yes")
            except Exception as error:  # whatever went wrong is what the reader came to find out
                broken = not isinstance(error, Unavailable)
                healthy &= not broken
                note = f"{type(error).__name__}: {error}; {_REINSTALL}" if broken else str(error)
                cells.append(f"no [{notes.setdefault(note, len(notes) + 1)}]")
        print(
            f"{name or 'default':14}" + "".join(f"{cell:12}" for cell in cells).rstrip(), flush=True
        )
    for note, number in notes.items():
        print(f"\n[{number}] {note}.")
    return 0 if healthy else 1

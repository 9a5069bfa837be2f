"""Skips, with the reason, the tests and notebook cells that this machine cannot run."""

import gc
import os
import re
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from matmul_book import Unavailable
from matmul_book.dispatch import backends
from matmul_book.gpu.compiler import cache
from matmul_book.gpu.probe import require_compiler
from matmul_book.layouts.hardware import CARDS, HOPPER

NEEDS = {"gpu": lambda: backends.gpu_with(HOPPER), "compiler": require_compiler}
# These tests simulate or draw in many cases, so `--sample` runs only some of each one's.
SWEEPS = re.compile(
    r"tests/(checking|dispatch|exercises|general|gpu|hardware|ladder)/"
    r"|tests/simulator/test_(deletions|diagnoses|advice_hardware|clusters|tcgen05)"
    r"|tests/simulator/test_(dry_run|warp_diagnoses)|tests/recorded/test_estimate"
    r"|tests/figures/.*_legible"
)
STRIDE = 23  # a prime, so that it does not keep step with any short list of parameters


def pytest_addoption(parser):
    parser.addoption("--kernel-cache", help="a folder of compiled kernels; default: an empty one")
    parser.addoption(
        "--cards", help="with --nbval, also compile for these: 'sm_75 sm_100a', or all"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--sample", action="store_true", help="run few cases of the long sweeps")
    parser.addoption("--site", type=Path, help="a built book to test; default: a current one")


def pytest_configure(config):
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the variables
        folder = config.getoption("kernel_cache") or Path(scratch.name, "kernels")
        os.environ[cache.VARIABLE] = os.path.abspath(folder)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle ones spin on other workers' cores
    if config.getoption("nbval", False):
        import nbval.kernel

        if os.name == "posix":  # sockets in a folder of its own, so there are no ports to race for
            sockets = {"transport": "ipc", "ip": str(Path(scratch.name, "kernel"))}
            nbval.kernel.KernelManager = partial(nbval.kernel.KernelManager, **sockets)
        config.option.nbval_sanitize_with = str(Path(__file__).parent / "notebooks/sanitize.cfg")
        os.environ["TQDM_DISABLE"] = "1"  # a slow machine's progress bar is no difference
        if cards := config.getoption("cards"):
            os.environ["CARDS_TO_COMPILE_FOR"] = (
                " ".join(map(str, CARDS)) if cards == "all" else cards
            )
            os.environ["PYTHONSTARTUP"] = str(
                Path(__file__).parent / "tests/book/for_other_cards.py"
            )


def pytest_collection_finish():
    # Otherwise a sixth of each compilation goes on sweeping what imports and collection made.
    gc.freeze()
    gc.set_threshold(50_000)


def _sample(config, items):
    seen, kept, dropped = Counter(), [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        (dropped if SWEEPS.match(test) and seen[test] % STRIDE else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if config.getoption("sample"):
        _sample(config, items)
    missing = {} if config.getoption("slow") else {"slow": "slow: run make test SLOW=1"}
    for need, probe in NEEDS.items():
        try:
            probe()
        except Unavailable as error:
            missing[need] = error.cause
    for item in items:
        tags = item.cell.metadata.get("tags", ()) if hasattr(item, "cell") else ()
        if "timing" in tags and "gpu" in missing:
            item.add_marker(pytest.mark.skip(reason=f"timing cell: {missing['gpu']}"))
        for need, reason in missing.items():
            if item.get_closest_marker(need) or need in tags:
                item.add_marker(pytest.mark.skip(reason=reason))

"""The experiments behind the chapters' charts."""

from matmul_book.authoring.studies import (
    attention,
    calls,
    causes,
    choices,
    constants,
    gemm,
    ladder,
    launches,
    layers,
    machine,
    portable,
    projects,
)
from matmul_book.authoring.studies.study import Study
from matmul_book.benchmark.fingerprint import stamp
from matmul_book.benchmark.results import Rows

_MODULES = (
    machine,
    ladder,
    causes,
    gemm,
    layers,
    calls,
    choices,
    portable,
    attention,
    projects,
    constants,
    launches,
)
STUDIES = {
    name: value
    for module in _MODULES
    for name, value in vars(module).items()
    if isinstance(value, Study)
}


def measure(name: str) -> tuple[Rows, str]:
    """A study's rows, and the fingerprint of what it ran."""
    study = STUDIES[name]
    runs = study.runs()
    return study.measure(runs), stamp(name, runs)

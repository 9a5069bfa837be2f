"""`bench`: times the versions or the suite, shows each problem as it ends, and saves a new file."""

from collections.abc import Sequence
from pathlib import Path

from matmul_book.benchmark import bench as benchmarks
from matmul_book.benchmark import random_sweep
from matmul_book.benchmark.files import find_checkout
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import FOLDER, Shape
from matmul_book.benchmark.tables import print_problem, suite_summary_markdown


def bench(
    versions: Sequence[str] | None,
    suite: bool,
    sweep: int | None,
    shapes: Sequence[Shape] | None,
    b_orders: Sequence[str],
    dtype: str | None,
    out: Path | None,
) -> None:
    if out and out.exists():
        raise FileExistsError(f"{out} exists already: name another file")
    rest = b_orders, dtype or benchmarks.usual_type(), print_problem
    if sweep is not None:
        if shapes or dtype or b_orders != benchmarks.B_ORDERS:
            raise ValueError("--sweep draws its own shapes, types and orders")
        results = benchmarks.blank_results()
        results.studies["sweep"] = rows = random_sweep.measure(random_sweep.draw(sweep))
        print(random_sweep.report(rows), end="\n\n")
    elif suite:
        results = benchmarks.bench_suite(shapes or benchmarks.ALL_SUITE_SHAPES, *rest)
        print(suite_summary_markdown(results), end="\n\n")
    else:
        chosen = [None if name == TUNED else name for name in versions or ()]
        results = benchmarks.bench(chosen, shapes or benchmarks.SHAPES, *rest)
    try:
        results.save(path := out or find_checkout() / FOLDER / results.file_name)
    except OSError as error:  # there is no checkout, or `out` was taken in the meantime
        if out:
            print(f"{out} could not be written: {error}")
        results.save(path := Path(results.file_name))
    print(f"Measured on the {results.card}, and saved to {path}")

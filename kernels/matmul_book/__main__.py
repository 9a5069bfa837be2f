"""The command line: `python -m matmul_book doctor`, `bench`, and those that keep the book."""

import argparse
import re
import sys
from pathlib import Path

from matmul_book.authoring import fingerprints, notebooks, readme
from matmul_book.authoring.fit import fit
from matmul_book.authoring.record import STEPS, record
from matmul_book.authoring.studies import STUDIES
from matmul_book.benchmark.bench import (
    ALL_SUITE_SHAPES,
    B_ORDERS,
    SHAPES,
    bench,
    bench_suite,
    usual_type,
)
from matmul_book.benchmark.files import find_checkout
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import (
    FOLDER,
    Measurement,
    Results,
    Shape,
    file_name,
)
from matmul_book.benchmark.tables import problem_table, suite_summary_markdown
from matmul_book.commands.blackwell import blackwell
from matmul_book.commands.doctor import doctor
from matmul_book.commands.lab import lab
from matmul_book.ladder.versions import VERSIONS


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]*([x×][1-9][0-9]*){2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK, such as 4096x4096x4096")
    m, n, k = map(int, re.split("[x×]", text))
    return m, n, k


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m matmul_book", description="Tensor Cores from Python"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which versions run here, and how to mend the rest")
    opening = commands.add_parser("lab", help="trust the chapters, and open them in JupyterLab")
    opening.add_argument("options", nargs="*", help="JupyterLab's own, after --")
    timing = commands.add_parser("bench", help="check the versions, then time them beside cuBLAS")
    which = timing.add_mutually_exclusive_group()
    which.add_argument(
        "--versions", nargs="+", choices=(*VERSIONS, TUNED), help="default: all that run here"
    )
    which.add_argument(
        "--suite", action="store_true", help="the default path on many shapes, beside Triton too"
    )
    timing.add_argument("--shapes", nargs="+", type=_shape, metavar="MxNxK")
    timing.add_argument("--b-orders", nargs="+", choices=B_ORDERS, default=B_ORDERS)
    timing.add_argument(
        "--dtype", choices=("bfloat16", "float16"), help="default: bfloat16, or float16 on a T4"
    )
    timing.add_argument("--out", type=Path, help=f"default: a new file in {FOLDER}")
    recording = commands.add_parser("record", help="on a Hopper GPU: tests, results and notebooks")
    recording.add_argument("--steps", nargs="+", choices=STEPS, help="default: all")
    recording.add_argument(
        "--studies",
        nargs="+",
        choices=list(STUDIES),
        help="redo only these studies, and no step that --steps does not name",
    )
    trying = commands.add_parser(
        "blackwell", help="on a B200 or the like: check B1 to B5, record probes, and time them"
    )
    trying.add_argument("--out", type=Path, default="blackwell", help="a new folder for the files")
    commands.add_parser("fingerprints", help="note which kernels the book's results need")
    refreshing = commands.add_parser("outputs", help="rerun the notebooks, but for their timings")
    refreshing.add_argument("notebooks", nargs="*", type=Path, help="default: all the chapters")
    fitting = commands.add_parser("fit", help="print the cost model's rates, from its timings")
    fitting.add_argument("--measure", action="store_true", help="on a Hopper GPU: time them first")
    return parser


def _bench(options: argparse.Namespace) -> None:
    if options.out and options.out.exists():
        raise FileExistsError(f"{options.out} exists already: name another file")

    def show(measurements: list[Measurement]) -> None:
        print(problem_table(measurements), end="\n\n", flush=True)

    rest = options.b_orders, options.dtype or usual_type(), show
    if options.suite:
        results = bench_suite(options.shapes or ALL_SUITE_SHAPES, *rest)
        print(suite_summary_markdown(results), end="\n\n")
    else:
        versions = [None if name == TUNED else name for name in options.versions or ()]
        results = bench(versions, options.shapes or SHAPES, *rest)
    path = options.out or _new_path(results)
    results.save(path)
    print(f"Measured on the {results.card}, and saved to {path}")


def _new_path(results: Results) -> Path:
    name = file_name(f"{results.card} {results.date[:19]}")
    try:
        return find_checkout() / FOLDER / name
    except FileNotFoundError:
        return Path(name)


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "doctor":
            return 0 if doctor() else 1
        if options.command == "bench":
            _bench(options)
        elif options.command == "lab":
            lab(find_checkout(), options.options)
        elif options.command == "blackwell":
            blackwell(options.out)
        elif options.command == "fingerprints":
            fingerprints.refresh()
        elif options.command == "outputs":
            if not options.notebooks:
                readme.refresh_picture(find_checkout())
            notebooks.refresh_all(options.notebooks or notebooks.chapters(find_checkout()))
        elif options.command == "fit":
            fit(options.measure)
        else:
            record(options.steps or (() if options.studies else STEPS), options.studies)
    except (RuntimeError, ValueError, OSError, AssertionError) as error:
        print(f"{options.command}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The command line: `python -m matmul_book doctor`, `bench`, and those that keep the book."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from matmul_book.benchmark.bench import B_ORDERS
from matmul_book.benchmark.fingerprint import TUNED
from matmul_book.benchmark.results import FOLDER, Shape
from matmul_book.ladder.versions import VERSIONS

# Each command's function, which takes its options by name, and what it does. Only the function
# that runs is imported, so a reader's commands never load `authoring`.
_COMMANDS = {
    "doctor": ("commands.doctor:doctor", "say which versions run here, and how to mend the rest"),
    "lab": ("commands.lab:lab", "trust the book's own chapters, and open them in JupyterLab"),
    "handout": ("commands.handout:handout", "write chapters without their solutions"),
    "grade": ("commands.grade:grade", "run a folder of students' answers, and mark them in a CSV"),
    "run": ("commands.run:run", "run a Numba CUDA program unchanged, in the simulator"),
    "bench": ("commands.bench:bench", "check the versions, then time them beside cuBLAS"),
    "blackwell": ("commands.blackwell:blackwell", "on a B200 or the like: check and time B1 to B5"),
    "record": ("authoring.record:record", "on a Hopper GPU: tests, results and notebooks"),
    "fingerprints": ("authoring.fingerprints:refresh", "note which kernels have changed"),
    "outputs": ("authoring.notebooks:refresh_all", "rerun the notebooks, but for their timings"),
    "fit": ("authoring.fitting:fit", "print the cost model's rates, from its timings"),
    "accuracy": ("authoring.accuracy:refresh", "estimate the held-out launches again"),
}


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
    parsers = {name: commands.add_parser(name, help=does) for name, (_, does) in _COMMANDS.items()}
    add = {name: one.add_argument for name, one in parsers.items()}
    add["lab"]("options", nargs="*", help="JupyterLab's own, after --")
    add["handout"]("notebooks", nargs="+", type=Path, metavar="NOTEBOOK")
    add["handout"]("--out", type=Path, required=True, metavar="FOLDER")
    add["grade"]("folder", type=Path, help="of notebooks, or of answers exported from the site")
    add["grade"]("--out", type=Path, required=True, metavar="CSV", help="a new file")
    add["grade"]("--seconds", type=float, default=60, help="of processor time for an answer (60)")
    add["grade"]("--megabytes", type=int, default=2000, help="of memory for an answer (2000)")
    add["run"]("script", nargs=argparse.REMAINDER, help="script.py, and its own arguments")
    either = parsers["bench"].add_mutually_exclusive_group().add_argument
    either("--versions", nargs="+", choices=(*VERSIONS, TUNED), help="default: all that run here")
    either("--suite", action="store_true", help="the default path and Triton, on many shapes")
    either("--sweep", type=int, metavar="SEED", help="random calls of every kind, beside PyTorch")
    add["bench"]("--shapes", nargs="+", type=_shape, metavar="MxNxK")
    add["bench"]("--b-orders", nargs="+", choices=B_ORDERS, default=B_ORDERS)
    add["bench"]("--dtype", choices=("bfloat16", "float16"), help="default: the first, but on a T4")
    add["bench"]("--out", type=Path, help=f"default: a new file in {FOLDER}")
    add["blackwell"]("--out", type=Path, default="blackwell", help="a new folder for the files")
    add["record"]("--steps", nargs="+", help="default: all, or none beside --studies")
    add["record"]("--studies", nargs="+", help="redo only these studies")
    add["outputs"]("notebooks", nargs="*", type=Path, help="default: all the chapters")
    add["fit"]("--measure", action="store_true", help="on a Hopper GPU: time them first")
    add["accuracy"]("--fit", action="store_true", help="print the estimate's constants instead")
    add["accuracy"]("--measure", action="store_true", help="on a GPU: time the launches to fit to")
    return parser


def main(arguments: list[str] | None = None) -> int:
    """A command's function returns its exit status, or None for 0."""
    options = vars(_parser().parse_args(arguments))
    name = options.pop("command")
    command: Callable[..., int | None] = resolve_name(f"matmul_book.{_COMMANDS[name][0]}")
    try:
        return command(**options) or 0
    except (RuntimeError, ValueError, OSError, AssertionError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
